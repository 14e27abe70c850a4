"""Beta prior, Binomial counts.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (1, 0, 2), n: ArrayLike = (10, 8, 12), alpha: float = 1.0, beta: float = 1.0) -> pm.Model:
    with pm.Model() as model:
        p = pm.Beta("p", alpha, beta)
        pm.Binomial("y", pm.Data("n", np.asarray(n)), p, observed=y)
    return model
