"""A mixture of two Beta priors, for a coin that may be biased.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (14,), n: ArrayLike = (20,)) -> pm.Model:
    with pm.Model() as model:
        p = pm.Mixture("p", [0.8, 0.2], [pm.Beta.dist(30, 30), pm.Beta.dist(8, 2)])
        pm.Binomial("y", pm.Data("n", np.asarray(n)), p, observed=y)
    return model
