"""Normal mean with known sd.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(
    y: ArrayLike = (5.1, 4.8, 5.6, 5.3, 4.9, 5.4), sigma: float = 0.5, prior_mean: float = 4.0, prior_sd: float = 1.0
) -> pm.Model:
    with pm.Model() as model:
        mu = pm.Normal("mu", prior_mean, prior_sd)
        pm.Normal("y", mu, pm.Data("sigma", sigma), observed=y)
    return model
