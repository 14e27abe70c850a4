"""Normal with unknown mean and variance (Normal-InverseGamma).

The default data are made up.
"""

import pymc as pm
from numpy.typing import ArrayLike


def model(y: ArrayLike = (9.8, 11.2, 10.4, 8.9, 10.9, 10.1, 9.5, 11.6)) -> pm.Model:
    with pm.Model() as model:
        variance = pm.InverseGamma("variance", 2, 2)
        sigma = pm.Deterministic("sigma", pm.math.sqrt(variance))
        mu = pm.Normal("mu", 10, 5 * sigma)
        pm.Normal("y", mu, sigma, observed=y)
    return model
