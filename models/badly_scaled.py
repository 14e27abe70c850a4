"""Three means whose posterior sds run from 0.2 to 6.

The default data are made up. The sampler suite uses it.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0.1, -1.0, 5.0), sigma: ArrayLike = (0.2, 1.0, 8.0)) -> pm.Model:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 10, shape=np.shape(y)), np.asarray(sigma), observed=y)
    return model
