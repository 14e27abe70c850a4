"""The mean and precision matrix of paired measurements.

The default data are made up.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(a: ArrayLike = (1.2, 0.4, 2.1, 1.6, 0.9, 1.8), b: ArrayLike = (0.8, 0.1, 1.9, 1.0, 1.1, 1.5)) -> pm.Model:
    with pm.Model() as model:
        precision = pm.Wishart("precision", nu=4, V=np.eye(2))
        mu = pm.MvNormal("mu", np.zeros(2), tau=0.5 * precision)
        pm.MvNormal("y", mu, tau=precision, observed=np.column_stack([np.asarray(a), np.asarray(b)]))
    return model
