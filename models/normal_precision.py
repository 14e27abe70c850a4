"""Gamma prior on the precision of a Normal with known mean.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0.3, -1.1, 0.8, 1.9, -0.4, -0.7), mean: float = 0.0) -> pm.Model:
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 2)
        pm.Normal("y", mean, tau=tau, observed=y)
    return model
