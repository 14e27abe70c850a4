"""Gamma prior on the rate of a Gamma with known shape.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (3.1, 1.7, 4.4, 2.6), shape: float = 3.0) -> pm.Model:
    with pm.Model() as model:
        pm.Gamma("y", shape, pm.Gamma("rate", 2, 2), observed=y)
    return model
