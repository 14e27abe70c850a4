"""Normal prior on the log median of LogNormal data.

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (12.0, 7.5, 21.0, 9.1), sigma: float = 0.5) -> pm.Model:
    with pm.Model() as model:
        mu = pm.Normal("mu", 2, 1)
        pm.Deterministic("median", pm.math.exp(mu))
        pm.LogNormal("y", mu, sigma, observed=y)
    return model
