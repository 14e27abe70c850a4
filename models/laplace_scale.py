"""InverseGamma prior on the scale of Laplace errors.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0.4, -1.9, 0.2, 1.1, -0.6)) -> pm.Model:
    with pm.Model() as model:
        pm.Laplace("y", 0, pm.InverseGamma("scale", 3, 2), observed=y)
    return model
