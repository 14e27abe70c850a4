"""A straight line with unknown noise (Normal-InverseGamma).

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(x: ArrayLike = (1.0, 2.0, 3.0, 4.0, 5.0, 6.0), y: ArrayLike = (2.3, 2.9, 4.4, 4.8, 6.3, 6.6)) -> pm.Model:
    with pm.Model() as model:
        sigma = pm.math.sqrt(pm.InverseGamma("variance", 2, 0.5))
        intercept, slope = pm.Normal("intercept", 0, 20 * sigma), pm.Normal("slope", 0, 10 * sigma)
        pm.Normal("y", intercept + slope * pm.Data("x", np.asarray(x, float)), sigma, observed=y)
    return model
