"""A location whose posterior has the tails of Student's t.

The default data are made up. The sampler suite uses it.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (1.0,)) -> pm.Model:
    with pm.Model() as model:
        pm.StudentT("y", nu=3, mu=pm.StudentT("mu", nu=3, mu=0, sigma=2), sigma=2, observed=y)
    return model
