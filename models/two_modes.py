"""A mean with two modes of unequal weight, and a valley that a sampler can cross.

The default data are made up. The sampler suite uses it.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0.0,)) -> pm.Model:
    with pm.Model() as model:
        mu = pm.Mixture("mu", [0.3, 0.7], [pm.Normal.dist(-1.8, 0.8), pm.Normal.dist(1.8, 0.8)])
        pm.Normal("y", mu, 5, observed=y)
    return model
