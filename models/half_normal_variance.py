"""InverseGamma prior on the variance of a HalfNormal.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0.4, 1.9, 0.2, 1.1, 0.6)) -> pm.Model:
    with pm.Model() as model:
        pm.HalfNormal("y", pm.math.sqrt(pm.InverseGamma("variance", 3, 2)), observed=y)
    return model
