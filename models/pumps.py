"""Failures of ten power plant pumps, with a hierarchical Gamma prior.

Data: Gaver and O'Muircheartaigh (1987), as in the BUGS examples. Time is in thousands of hours.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(
    failures: ArrayLike = (5, 1, 5, 14, 3, 19, 1, 1, 4, 22),
    time: ArrayLike = (94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5),
) -> pm.Model:
    with pm.Model() as model:
        alpha, beta = pm.Exponential("alpha", 1), pm.Gamma("beta", 0.1, 1)
        rate = pm.Gamma("rate", alpha, beta, shape=np.shape(time))
        pm.Poisson("failures", rate * np.asarray(time), observed=failures)
    return model
