"""Gamma prior, Poisson counts.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (3, 1, 4, 2, 2, 5), alpha: float = 2.0, beta: float = 1.0) -> pm.Model:
    with pm.Model() as model:
        rate = pm.Gamma("rate", alpha, beta)
        pm.Poisson("y", rate, observed=y)
    return model
