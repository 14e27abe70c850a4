"""Exponential lifetimes, some still running when the test ended.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(
    time: ArrayLike = (410.0, 1000.0, 730.0, 1000.0, 150.0, 1000.0), failed: ArrayLike = (1, 0, 1, 0, 1, 0)
) -> pm.Model:
    stopped = np.where(np.asarray(failed) == 1, np.inf, np.asarray(time))
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 3000)
        pm.Deterministic("mtbf", 1 / rate)
        pm.Censored("time", pm.Exponential.dist(rate), lower=None, upper=stopped, observed=time)
    return model
