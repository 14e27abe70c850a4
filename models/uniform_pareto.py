"""Pareto prior on the upper end of a Uniform.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (3.2, 7.9, 1.4, 6.1, 4.4)) -> pm.Model:
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 2, 5), observed=y)
    return model
