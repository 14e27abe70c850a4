"""Counts whose rate changes once, at an unknown time. The data are made up."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (4, 5, 2, 6, 3, 4, 7, 3, 4, 2, 1, 2, 0, 1, 3, 0, 1, 1, 2, 0)) -> pm.Model:
    time = np.arange(np.size(y))
    with pm.Model() as model:
        change, rate = pm.DiscreteUniform("change", 1, len(time) - 1), pm.Exponential("rate", 0.3, shape=2)
        pm.Poisson("y", pm.math.switch(time < change, rate[0], rate[1]), observed=y)
    return model
