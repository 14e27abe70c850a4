"""Gamma prior on the tail index of a Pareto.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (1.3, 2.9, 1.1, 6.4, 1.7), minimum: float = 1.0) -> pm.Model:
    with pm.Model() as model:
        pm.Pareto("y", pm.Gamma("index", 2, 1), minimum, observed=y)
    return model
