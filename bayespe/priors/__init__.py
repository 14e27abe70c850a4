"""Priors from what people have: a curve, an expert's quantiles, past results, a posterior, or many similar units."""

from bayespe.priors.curve import from_density
from bayespe.priors.empirical import EmpiricalBayes, empirical_bayes
from bayespe.priors.fitting import Report, report
from bayespe.priors.history import from_posterior
from bayespe.priors.mixture import from_samples
from bayespe.priors.quantiles import from_quantiles

__all__ = [
    "EmpiricalBayes",
    "Report",
    "empirical_bayes",
    "from_density",
    "from_posterior",
    "from_quantiles",
    "from_samples",
    "report",
]
