"""The effect of coaching in eight schools, as a Normal hierarchy.

Data: Rubin (1981), as in Gelman and others, Bayesian Data Analysis, section 5.5.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (28, 8, -3, 7, -1, 1, 18, 12), sigma: ArrayLike = (15, 10, 16, 11, 9, 11, 10, 18)) -> pm.Model:
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, shape=np.shape(y))
        pm.Normal("y", theta, np.asarray(sigma), observed=y)
    return model
