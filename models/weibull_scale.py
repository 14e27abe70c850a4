"""Weibull lifetimes with known shape.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (1.4, 2.2, 0.9, 1.8, 2.9), shape: float = 2.0) -> pm.Model:
    with pm.Model() as model:
        theta = pm.InverseGamma("theta", 3, 8)
        pm.Weibull("y", shape, pm.Deterministic("scale", theta ** (1 / shape)), observed=y)
    return model
