"""Gamma prior on the scale of an InverseGamma with known shape.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0.9, 1.7, 0.6, 2.8), shape: float = 3.0) -> pm.Model:
    with pm.Model() as model:
        pm.InverseGamma("y", shape, pm.Gamma("scale", 2, 1), observed=y)
    return model
