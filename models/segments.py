"""A conversion rate for each segment, under one Beta prior.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(
    segment: ArrayLike = ("north", "south", "west"),
    y: ArrayLike = (12, 30, 4),
    n: ArrayLike = (200, 350, 120),
    alpha: float = 2.0,
    beta: float = 30.0,
) -> pm.Model:
    names, index = np.unique(segment, return_inverse=True)
    with pm.Model(coords={"segment": names}) as model:
        p = pm.Beta("p", alpha, beta, dims="segment")
        pm.Binomial("y", np.asarray(n), p[index], observed=y)
    return model
