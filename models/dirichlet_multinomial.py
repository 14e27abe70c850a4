"""Dirichlet prior, a count for each category.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (9, 4, 2, 1)) -> pm.Model:
    counts = np.asarray(y)
    with pm.Model() as model:
        p = pm.Dirichlet("p", np.ones(len(counts)))
        pm.Multinomial("y", counts.sum(), p, observed=counts)
    return model
