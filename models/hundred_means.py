"""A hundred independent Normal means.

The default data are made up. The sampler suite uses it.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

OBSERVED = np.arange(100) / 25 - 2


def model(y: ArrayLike = OBSERVED) -> pm.Model:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 2, shape=np.shape(y)), 1, observed=y)
    return model
