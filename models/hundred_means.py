"""A hundred independent Normal means.

The default data are made up. The sampler suite uses it.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = tuple(i / 25 - 2 for i in range(100))) -> pm.Model:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 2, shape=np.shape(y)), 1, observed=y)
    return model
