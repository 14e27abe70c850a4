"""A random-effects meta-analysis of estimates with known standard errors. The data are made up."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(
    estimate: ArrayLike = (-0.51, -0.12, -0.88, 0.09, -0.35, -0.27, -0.64),
    error: ArrayLike = (0.21, 0.15, 0.34, 0.18, 0.12, 0.26, 0.29),
) -> pm.Model:
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu", 0, 1), pm.HalfNormal("tau", 0.5), shape=np.shape(estimate))
        pm.Normal("estimate", effect, np.asarray(error), observed=estimate)
    return model
