"""Two Normal clusters with a label for each observation. The data are made up."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

Y = (-2.3, -1.1, -1.8, -2.9, -0.7, -1.5, -2.0, -1.3, -2.4, -0.2, -1.7, -2.6, 1.4, 2.8, 0.6, 2.1, 1.7, 3.2, 2.4, 1.1)


def model(y: ArrayLike = Y) -> pm.Model:
    with pm.Model() as model:
        centre = pm.Normal("centre", [-2, 2], 1, transform=pm.distributions.transforms.ordered)
        label = pm.Bernoulli("label", pm.Beta("share", 2, 2), shape=np.shape(y))
        pm.Normal("y", centre[label], 0.8, observed=y)
    return model
