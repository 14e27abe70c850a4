"""Beta prior, failures before a set number of successes.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (4, 9, 2, 6), successes: int = 3) -> pm.Model:
    with pm.Model() as model:
        pm.NegativeBinomial("y", n=successes, p=pm.Beta("p", 2, 2), observed=y)
    return model
