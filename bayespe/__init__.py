"""Bayesian point estimation on PyMC, checked against the exact posterior.

Names load on first use, so that the command line can answer without importing PyMC.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayespe import losses, priors, testing
    from bayespe.api import exact, fit, from_draws, load, validate
    from bayespe.classical.estimators import compare_estimators, mle, moments
    from bayespe.decision.least_favourable import Minimax, minimax
    from bayespe.decision.powers import Power, power
    from bayespe.decision.risks import Risk, bayes_risk, risk
    from bayespe.errors import BayespeError, InputError, ModelError, NoExactPosterior, Unavailable
    from bayespe.labels import Estimate
    from bayespe.numbers import Status
    from bayespe.pipeline.batches.fits import Fits
    from bayespe.pipeline.batches.many import fit_many
    from bayespe.posterior.choice import Decision
    from bayespe.posterior.posterior import Posterior
    from bayespe.sampling.bridge import Evidence
    from bayespe.validation.result import Validation
    from bayespe.validation.samplers.calibration import Calibration, calibrate
    from bayespe.validation.samplers.suite import SamplerReport, check_sampler

_HOMES = {
    "api": "exact fit from_draws load validate",
    "validation.samplers.calibration": "Calibration calibrate",
    "validation.samplers.suite": "SamplerReport check_sampler",
    "errors": "BayespeError InputError ModelError NoExactPosterior Unavailable",
    "classical.estimators": "compare_estimators mle moments",
    "decision.least_favourable": "Minimax minimax",
    "decision.powers": "Power power",
    "decision.risks": "Risk bayes_risk risk",
    "sampling.bridge": "Evidence",
    "labels": "Estimate",
    "pipeline.batches.fits": "Fits",
    "pipeline.batches.many": "fit_many",
    "numbers": "Status",
    "posterior.choice": "Decision",
    "posterior.posterior": "Posterior",
    "validation.result": "Validation",
}

__all__ = [
    "BayespeError", "Calibration", "Decision", "Estimate", "Evidence", "Fits", "InputError", "Minimax", "ModelError",
    "NoExactPosterior", "Posterior", "Power", "Risk", "SamplerReport", "Status", "Unavailable", "Validation",
    "bayes_risk", "calibrate", "check_sampler", "compare_estimators", "exact", "fit", "fit_many", "from_draws", "load",
    "losses", "minimax", "mle", "moments", "power", "priors", "risk", "testing", "validate",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("losses", "priors", "testing", "models"):
        return import_module(f"bayespe.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("bayespe")
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(import_module(f"bayespe.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'bayespe' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
