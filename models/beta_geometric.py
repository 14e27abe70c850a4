"""Beta prior, trials until the first success.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (2, 6, 1, 3, 4)) -> pm.Model:
    with pm.Model() as model:
        pm.Geometric("y", pm.Beta("p", 2, 2), observed=y)
    return model
