"""Deaths at four doses, by logistic regression.

Data: Racine and others (1986), as in Gelman and others, Bayesian Data Analysis, section 3.7. The dose is in log
g/ml.
"""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def model(
    dose: ArrayLike = (-0.86, -0.30, -0.05, 0.73), n: ArrayLike = (5, 5, 5, 5), deaths: ArrayLike = (0, 1, 3, 5)
) -> pm.Model:
    with pm.Model() as model:
        alpha, beta = pm.Flat("alpha"), pm.Flat("beta")
        logit = alpha + beta * pm.Data("dose", np.asarray(dose, float))
        pm.Binomial("deaths", pm.Data("n", np.asarray(n)), logit_p=logit, observed=deaths)
    return model
