"""A Poisson rate that is known to lie between two limits.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (4, 6, 3, 5)) -> pm.Model:
    with pm.Model() as model:
        pm.Poisson("y", pm.Truncated("rate", pm.Gamma.dist(2, 0.5), lower=1, upper=5), observed=y)
    return model
