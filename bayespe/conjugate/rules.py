"""The table of conjugate rules.

A rule says how a family's log density depends on one of its arguments when the others are known. A prior is a rule
for the argument ``value``. Kernels add, so any priors and likelihoods whose terms are of one kind are conjugate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln, xlogy

from bayespe.conjugate.kernel import Kernel

_ANYWHERE, _POSITIVE = (-np.inf, np.inf), (0.0, np.inf)


@dataclass(frozen=True, slots=True)
class Rule:
    family: str
    argument: str
    #: Takes the other arguments by name.
    kernel: Callable[..., Kernel]
    #: For the predictive: the rest of the log density that depends on ``value``, and the bounds of ``value``.
    base: Callable[..., Any] | None = None
    support: Callable[..., tuple[Any, Any]] = lambda **known: _POSITIVE
    #: Whether the log survival function is the kernel without its logarithm.
    censorable: bool = False
    #: For risk: an observation whose kernel has a given rate. The rate is then Gamma distributed.
    observe: Callable[..., Any] | None = None


def _beta(log: Any, log1m: Any) -> Kernel:
    return Kernel(log=log, log1m=log1m, lower=0.0, upper=1.0)


def _gamma(log: Any, power: float, rate: Any) -> Kernel:
    return Kernel(log=log, powers={power: rate}, lower=0.0)


def _normal(centre: Any, sigma: Any, lower: Any = -np.inf, upper: Any = np.inf) -> Kernel:
    return Kernel(precision=sigma**-2.0, centre=centre, lower=lower, upper=upper)


def _weibull(value: Any, alpha: Any) -> Kernel:
    shapes = np.unique(alpha)  # Two are enough to show that they differ, which rules out a closed form.
    return Kernel(log=-alpha, powers={-float(k): np.where(alpha == k, value**alpha, 0) for k in shapes[:2]}, lower=0.0)


def _one_sd_off(rate: Any, mu: Any) -> Any:
    return mu + np.sqrt(2 * rate)


def _nothing(**known: Any) -> float:
    return 0.0


PRIORS = (
    Rule("Beta", "value", lambda alpha, beta: _beta(alpha - 1, beta - 1)),
    Rule("Uniform", "value", lambda lower, upper: Kernel(lower=lower, upper=upper)),
    Rule("Dirichlet", "value", lambda a: Kernel(log=a - 1, lower=0.0)),
    Rule("Gamma", "value", lambda alpha, scale: _gamma(alpha - 1, 1, 1 / scale)),
    Rule("Exponential", "value", lambda scale: _gamma(0.0, 1, 1 / scale)),
    Rule("InverseGamma", "value", lambda alpha, beta: _gamma(-alpha - 1, -1, beta)),
    Rule("Pareto", "value", lambda alpha, m: Kernel(log=-alpha - 1, lower=m)),
    Rule("Normal", "value", lambda mu, sigma: _normal(mu, sigma)),
    Rule("HalfNormal", "value", lambda mu, sigma: _normal(mu, sigma, mu)),
    Rule("TruncatedNormal", "value", lambda mu, sigma, lower, upper: _normal(mu, sigma, lower, upper)),
    Rule("VonMises", "value", lambda mu, kappa: Kernel(wave=kappa * np.exp(1j * mu), lower=-np.pi, upper=np.pi)),
    Rule("Flat", "value", Kernel),
    Rule("HalfFlat", "value", lambda: Kernel(lower=0.0)),
)

LIKELIHOODS = (
    Rule("Bernoulli", "p", lambda value: _beta(value, 1 - value), _nothing, lambda: (0, 1)),
    Rule(
        "Binomial",
        "p",
        lambda value, n: _beta(value, n - value),
        lambda value, n: -gammaln(value + 1) - gammaln(n - value + 1),
        lambda n: (0, n),
    ),
    Rule("Geometric", "p", lambda value: _beta(1.0, value - 1), _nothing, lambda: (1, np.inf)),
    Rule(
        "NegativeBinomial",
        "p",
        lambda value, n: _beta(n, value),
        lambda value, n: gammaln(value + n) - gammaln(value + 1),
    ),
    Rule("Categorical", "p", lambda value: Kernel(log=value, lower=0.0)),
    Rule("Multinomial", "p", lambda value, n: Kernel(log=value, lower=0.0)),
    Rule("Poisson", "mu", lambda value: _gamma(value, 1, 1.0), lambda value: -gammaln(value + 1)),
    Rule(
        "Exponential",
        "scale",
        lambda value: _gamma(-1.0, -1, value),
        _nothing,
        censorable=True,
        observe=lambda rate: rate,
    ),
    Rule(
        "Gamma",
        "scale",
        lambda value, alpha: _gamma(-alpha, -1, value),
        lambda value, alpha: xlogy(alpha - 1, value),
        observe=lambda rate, alpha: rate,
    ),
    Rule(
        "InverseGamma",
        "beta",
        lambda value, alpha: _gamma(alpha, 1, 1 / value),
        lambda value, alpha: -xlogy(alpha + 1, value),
        observe=lambda rate, alpha: 1 / rate,
    ),
    Rule(
        "Weibull",
        "beta",
        _weibull,
        lambda value, alpha: xlogy(alpha - 1, value),
        censorable=True,
        observe=lambda rate, alpha: rate ** (1 / alpha),
    ),
    Rule(
        "Pareto",
        "alpha",
        lambda value, m: _gamma(1.0, 1, np.log(value / m)),
        lambda value, m: -np.log(value),
        lambda m: (m, np.inf),
        censorable=True,
        observe=lambda rate, m: m * np.exp(rate),
    ),
    Rule(
        "Laplace",
        "b",
        lambda value, mu: _gamma(-1.0, -1, np.abs(value - mu)),
        _nothing,
        lambda mu: _ANYWHERE,
        observe=lambda rate, mu: mu + rate,
    ),
    Rule(
        "HalfNormal", "sigma", lambda value, mu: _gamma(-1.0, -2, (value - mu) ** 2 / 2), _nothing, observe=_one_sd_off
    ),
    Rule(
        "Normal",
        "sigma",
        lambda value, mu: _gamma(-1.0, -2, (value - mu) ** 2 / 2),
        _nothing,
        lambda mu: _ANYWHERE,
        observe=_one_sd_off,
    ),
    Rule(
        "LogNormal",
        "sigma",
        lambda value, mu: _gamma(-1.0, -2, (np.log(value) - mu) ** 2 / 2),
        lambda value, mu: -np.log(value),
        observe=lambda rate, mu: np.exp(_one_sd_off(rate, mu)),
    ),
    Rule("Normal", "mu", lambda value, sigma: _normal(value, sigma)),
    Rule("LogNormal", "mu", lambda value, sigma: _normal(np.log(value), sigma)),
    Rule(
        "Uniform", "upper", lambda value, lower: Kernel(log=np.where(lower == 0, -1.0, np.nan), lower=value), _nothing
    ),
    Rule("VonMises", "mu", lambda value, kappa: Kernel(wave=kappa * np.exp(1j * value))),
)

RULES = {(rule.family, rule.argument): rule for rule in PRIORS + LIKELIHOODS}
