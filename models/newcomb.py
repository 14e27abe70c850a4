"""Newcomb's passage times of light, with Student's t for the outliers.

Data: Simon Newcomb, 1882, as in Gelman and others, Bayesian Data Analysis. Times are in nanoseconds above 24,800.
"""

import pymc as pm
from numpy.typing import ArrayLike

# fmt: off
TIMES = (
    28, 26, 33, 24, 34, -44, 27, 16, 40, -2, 29, 22, 24, 21, 25, 30, 23, 29, 31, 19, 24, 20,
    36, 32, 36, 28, 25, 21, 28, 29, 37, 25, 28, 26, 30, 32, 36, 26, 30, 22, 36, 23, 27, 27,
    28, 27, 31, 27, 26, 33, 26, 32, 32, 24, 39, 28, 24, 25, 32, 25, 29, 27, 28, 29, 16, 23,
)
# fmt: on


def model(y: ArrayLike = TIMES) -> pm.Model:
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 20)
        pm.StudentT("y", nu=4, mu=mu, sigma=sigma, observed=y)
    return model
