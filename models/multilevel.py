"""A regression with an intercept for each group. The data are made up."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

GROUP = np.repeat(list("abcdef"), [6, 2, 5, 1, 4, 6])
X = np.tile([0.0, 1, 2, 3], 6)
Y = (
    1.9,
    2.1,
    3.2,
    3.3,
    1.2,
    2.4,
    1.1,
    1.9,
    0.8,
    1.6,
    1.7,
    2.9,
    1.3,
    3.1,
    2.2,
    3.0,
    1.5,
    1.4,
    1.0,
    1.2,
    -0.2,
    0.9,
    0.7,
    1.8,
)


def model(y: ArrayLike = Y, x: ArrayLike = X, group: ArrayLike = GROUP) -> pm.Model:
    labels, index = np.unique(group, return_inverse=True)
    with pm.Model(coords={"group": labels}) as model:
        intercept = pm.Normal("intercept", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 1), dims="group")
        pm.Normal(
            "y", intercept[index] + pm.Normal("slope", 0, 5) * np.asarray(x), pm.HalfNormal("sigma", 1), observed=y
        )
    return model
