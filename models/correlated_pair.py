"""Two effects whose sum alone is measured, so that their correlation is -0.9.

The default data are made up. The sampler suite uses it.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (1.0,)) -> pm.Model:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b"), 1 / 3, observed=y)
    return model
