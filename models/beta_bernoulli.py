"""Beta prior, Bernoulli trials.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (1, 0, 0, 1, 1, 0, 1, 1, 1, 1), alpha: float = 2.0, beta: float = 2.0) -> pm.Model:
    with pm.Model() as model:
        p = pm.Beta("p", alpha, beta)
        pm.Bernoulli("y", p, observed=y)
    return model
