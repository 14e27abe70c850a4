"""The mean direction of angles, in radians.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0.6, 1.1, 0.2, 0.9, 1.5), kappa: float = 3.0) -> pm.Model:
    with pm.Model() as model:
        pm.VonMises("y", pm.VonMises("direction", 0, 0.5), kappa, observed=y)
    return model
