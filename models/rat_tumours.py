"""Tumours in 71 groups of rats, with a hierarchical Beta prior.

Data: Tarone (1982), as in Gelman and others, Bayesian Data Analysis, table 5.1.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

# fmt: off
TUMOURS = (
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 5, 2, 5, 3,
    2, 7, 7, 3, 3, 2, 9, 10, 4, 4, 4, 4, 4, 4, 4, 10, 4, 4, 4, 5, 11, 12, 5, 5, 6, 5, 6, 6, 6, 6, 16, 15, 15, 9, 4,
)
RATS = (
    20, 20, 20, 20, 20, 20, 20, 19, 19, 19, 19, 18, 18, 17, 20, 20, 20, 20, 19, 19, 18, 18, 25, 24,
    23, 20, 20, 20, 20, 20, 20, 10, 49, 19, 46, 27, 17, 49, 47, 20, 20, 13, 48, 50, 20, 20, 20, 20,
    20, 20, 20, 48, 19, 19, 19, 22, 46, 49, 20, 20, 23, 19, 22, 20, 20, 20, 52, 46, 47, 24, 14,
)
# fmt: on


def model(tumours: ArrayLike = TUMOURS, rats: ArrayLike = RATS) -> pm.Model:
    with pm.Model() as model:
        alpha, beta = pm.HalfNormal("alpha", 5), pm.HalfNormal("beta", 30)
        p = pm.Beta("p", alpha, beta, shape=np.shape(rats))
        pm.Binomial("tumours", np.asarray(rats), p, observed=tumours)
    return model
