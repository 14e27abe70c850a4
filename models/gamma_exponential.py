"""Gamma prior, Exponential waiting times.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (1.2, 0.4), alpha: float = 1.0, beta: float = 1.0) -> pm.Model:
    with pm.Model() as model:
        rate = pm.Gamma("rate", alpha, beta)
        pm.Exponential("y", rate, observed=y)
    return model
