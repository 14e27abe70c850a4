"""A probability under an expert's triangular prior, which is not conjugate.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (7,), n: ArrayLike = (12,)) -> pm.Model:
    with pm.Model() as model:
        p = pm.Triangular("p", lower=0, c=0.25, upper=0.9)
        pm.Binomial("y", pm.Data("n", np.asarray(n)), p, observed=y)
    return model
