"""Dirichlet prior, categories numbered from 0.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (0, 2, 1, 0, 0, 2, 0, 1, 0), categories: int = 3) -> pm.Model:
    with pm.Model() as model:
        pm.Categorical("y", pm.Dirichlet("p", np.ones(categories)), observed=y)
    return model
