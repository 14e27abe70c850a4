"""All that is known of each family of distributions, in one record.

A family's kernels say how its log density depends on one argument when the others are known; a prior depends on
``value``. Kernels add, so any priors and likelihoods whose terms are of one kind are conjugate.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy
from scipy.special import betaln, gammaln, xlogy

from bayespe.model import totals
from bayespe.model.kernel import Kernel
from bayespe.numbers import Array

type Formula = Callable[..., Any]

_NUMPY = SimpleNamespace(log=np.log, gammaln=gammaln, betaln=betaln)


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """Formulas take the arguments that they need under PyMC's stored names, and an observation as ``value``."""

    #: In the order in which PyMC stores them, which is not always how its users give them.
    arguments: str
    #: For each argument that may be the unknown one, its kernel given all the others.
    kernels: Mapping[str, Callable[..., Kernel]] = field(default_factory=dict)
    #: The log integral of the kernel in ``value``. It first takes a namespace with log, gammaln and betaln,
    #: so the arguments may be graphs that depend on other parameters.
    log_normaliser: Formula | None = None
    #: The bounds of ``value``.
    support: Formula = lambda **_: (0.0, np.inf)
    #: For the predictive: the part of the log density that depends on ``value`` and is in no kernel.
    base: Formula = lambda **_: 0.0
    #: Whether the log survival function is the kernel without its logarithm.
    censorable: bool = False
    #: For risk: an observation whose kernel has a given ``rate``. The rate is then Gamma distributed.
    observe: Formula | None = None
    #: For risk: the distribution of a sum of counts, given the total trials and the mean unknown argument.
    total: Formula | None = None
    #: Whether the sample mean is sufficient.
    mean_suffices: bool = False
    #: For fitting a prior: SciPy's distribution, given the arguments.
    scipy: Formula | None = None
    #: The arguments, given roughly the mean and sd that ``value`` has when its support is mapped onto the real line.
    from_spread: Formula = lambda m, s: (m, s)
    #: What users give PyMC for these arguments, where that differs.
    keywords: Formula | None = None
    #: The arguments of a component that says next to nothing, given samples. Only conjugate priors have one.
    vague: Formula | None = None

    def logpdf(self, x: Array, *arguments: Array) -> Array:
        assert self.log_normaliser is not None
        return self.kernels["value"](*arguments)(x) - self.log_normaliser(_NUMPY, *arguments)


def _stats(name: str) -> Formula:
    """SciPy's distribution, looked up when it is used: scipy.stats is slow to import."""
    return lambda *arguments: getattr(scipy.stats, name)(*arguments)


def _beta(log: Any, log1m: Any) -> Kernel:
    return Kernel(log=log, log1m=log1m, lower=0.0, upper=1.0)


def _gamma(log: Any, power: float, rate: Any) -> Kernel:
    return Kernel(log=log, powers={power: rate}, lower=0.0)


def _normal(mu: Any, sigma: Any, lower: Any = -np.inf, upper: Any = np.inf) -> Kernel:
    return Kernel(precision=sigma**-2.0, centre=mu, lower=lower, upper=upper)


def _spread(value: Any, mu: Any) -> Kernel:
    return _gamma(-1.0, -2, (value - mu) ** 2 / 2)


def _weibull(value: Any, alpha: Any) -> Kernel:
    shapes = np.unique(alpha)  # Two are enough to show that they differ, which rules out a closed form.
    return Kernel(log=-alpha, powers={-float(k): np.where(alpha == k, value**alpha, 0) for k in shapes[:2]}, lower=0.0)


def _anywhere(**_: Any) -> tuple[float, float]:
    return -np.inf, np.inf


FAMILIES = {
    "Bernoulli": Family(
        arguments="p",
        kernels={"p": lambda value: _beta(value, 1 - value)},
        support=lambda: (0, 1),
        total=totals.binomial,
        mean_suffices=True,
    ),
    "Beta": Family(
        arguments="alpha beta",
        kernels={"value": lambda alpha, beta: _beta(alpha - 1, beta - 1)},
        log_normaliser=lambda math, alpha, beta: math.betaln(alpha, beta),
        support=lambda: (0.0, 1.0),
        scipy=_stats("beta"),
        from_spread=lambda m, s: ((1 + np.exp(m)) / s**2, (1 + np.exp(-m)) / s**2),
        vague=lambda x: (1.0, 1.0),
    ),
    "Binomial": Family(
        arguments="n p",
        kernels={"p": lambda value, n: _beta(value, n - value)},
        support=lambda n: (0, n),
        base=lambda value, n: -gammaln(value + 1) - gammaln(n - value + 1),
        total=totals.binomial,
        mean_suffices=True,
    ),
    "Categorical": Family(arguments="p", kernels={"p": lambda value: Kernel(log=value, lower=0.0)}),
    "Cauchy": Family(
        arguments="mu sigma",
        support=_anywhere,
        scipy=_stats("cauchy"),
        keywords=lambda mu, sigma: {"alpha": mu, "beta": sigma},
    ),
    "Dirichlet": Family(arguments="a", kernels={"value": lambda a: Kernel(log=a - 1, lower=0.0)}),
    "DirichletMultinomial": Family(arguments="n a"),
    "Exponential": Family(
        arguments="scale",
        kernels={"value": lambda scale: _gamma(0.0, 1, 1 / scale), "scale": lambda value: _gamma(-1.0, -1, value)},
        censorable=True,
        observe=lambda rate: rate,
        mean_suffices=True,
    ),
    "Flat": Family(arguments="", kernels={"value": Kernel}, support=_anywhere),
    "Gamma": Family(
        arguments="alpha scale",
        kernels={
            "value": lambda alpha, scale: _gamma(alpha - 1, 1, 1 / scale),
            "scale": lambda value, alpha: _gamma(-alpha, -1, value),
        },
        log_normaliser=lambda math, alpha, scale: math.gammaln(alpha) + alpha * math.log(scale),
        base=lambda value, alpha: xlogy(alpha - 1, value),
        observe=lambda rate, alpha: rate,
        mean_suffices=True,
        scipy=lambda alpha, scale: scipy.stats.gamma(alpha, scale=scale),
        from_spread=lambda m, s: (s**-2, s**2 * np.exp(m)),
        keywords=lambda alpha, scale: {"alpha": alpha, "beta": 1 / scale},
        vague=lambda x: (1.0, x.mean()),
    ),
    "Geometric": Family(
        arguments="p",
        kernels={"p": lambda value: _beta(1.0, value - 1)},
        support=lambda: (1, np.inf),
        total=lambda n, p: totals.failures(n, p, first=n),
        mean_suffices=True,
    ),
    "HalfFlat": Family(arguments="", kernels={"value": lambda: Kernel(lower=0.0)}),
    "HalfNormal": Family(
        arguments="mu sigma",
        kernels={"value": lambda mu, sigma: _normal(mu, sigma, mu), "sigma": _spread},
        observe=lambda rate, mu: mu + np.sqrt(2 * rate),
    ),
    "InverseGamma": Family(
        arguments="alpha beta",
        kernels={
            "value": lambda alpha, beta: _gamma(-alpha - 1, -1, beta),
            "beta": lambda value, alpha: _gamma(alpha, 1, 1 / value),
        },
        log_normaliser=lambda math, alpha, beta: math.gammaln(alpha) - alpha * math.log(beta),
        base=lambda value, alpha: -xlogy(alpha + 1, value),
        observe=lambda rate, alpha: 1 / rate,
        scipy=lambda alpha, beta: scipy.stats.invgamma(alpha, scale=beta),
        from_spread=lambda m, s: (s**-2, s**-2 * np.exp(m)),
        vague=lambda x: (1.0, 1 / (1 / x).mean()),
    ),
    "Laplace": Family(
        arguments="mu b",
        kernels={"b": lambda value, mu: _gamma(-1.0, -1, np.abs(value - mu))},
        support=_anywhere,
        observe=lambda rate, mu: mu + rate,
    ),
    "Logistic": Family(arguments="mu s", support=_anywhere, scipy=_stats("logistic")),
    "LogNormal": Family(
        arguments="mu sigma",
        kernels={
            "mu": lambda value, sigma: _normal(np.log(value), sigma),
            "sigma": lambda value, mu: _spread(np.log(value), mu),
        },
        base=lambda value, mu: -np.log(value),
        observe=lambda rate, mu: np.exp(mu + np.sqrt(2 * rate)),
        scipy=lambda mu, sigma: scipy.stats.lognorm(sigma, scale=np.exp(mu)),
    ),
    "Multinomial": Family(arguments="n p", kernels={"p": lambda value, n: Kernel(log=value, lower=0.0)}),
    "MvNormal": Family(arguments="mu cov", support=_anywhere),
    "NegativeBinomial": Family(
        arguments="n p",
        kernels={"p": lambda value, n: _beta(n, value)},
        base=lambda value, n: gammaln(value + n) - gammaln(value + 1),
        total=totals.failures,
        mean_suffices=True,
    ),
    "Normal": Family(
        arguments="mu sigma",
        kernels={"value": _normal, "mu": lambda value, sigma: _normal(value, sigma), "sigma": _spread},
        log_normaliser=lambda math, mu, sigma: math.log(sigma * np.sqrt(2 * np.pi)),
        support=_anywhere,
        observe=lambda rate, mu: mu + np.sqrt(2 * rate),
        scipy=_stats("norm"),
        vague=lambda x: (x.mean(), 10 * x.std()),
    ),
    "Pareto": Family(
        arguments="alpha m",
        kernels={
            "value": lambda alpha, m: Kernel(log=-alpha - 1, lower=m),
            "alpha": lambda value, m: _gamma(1.0, 1, np.log(value / m)),
        },
        support=lambda m: (m, np.inf),
        base=lambda value, m: -np.log(value),
        censorable=True,
        observe=lambda rate, m: m * np.exp(rate),
    ),
    "Poisson": Family(
        arguments="mu",
        kernels={"mu": lambda value: _gamma(value, 1, 1.0)},
        base=lambda value: -gammaln(value + 1),
        total=totals.poisson,
        mean_suffices=True,
    ),
    "StudentT": Family(arguments="nu mu sigma", support=_anywhere),
    "TruncatedNormal": Family(arguments="mu sigma lower upper", kernels={"value": _normal}),
    "Uniform": Family(
        arguments="lower upper",
        kernels={
            "value": Kernel,
            "upper": lambda value, lower: Kernel(log=np.where(lower == 0, -1.0, np.nan), lower=value),
        },
    ),
    "VonMises": Family(
        arguments="mu kappa",
        kernels={
            "value": lambda mu, kappa: Kernel(wave=kappa * np.exp(1j * mu), lower=-np.pi, upper=np.pi),
            "mu": lambda value, kappa: Kernel(wave=kappa * np.exp(1j * value)),
        },
    ),
    "Weibull": Family(
        arguments="alpha beta",
        kernels={"beta": _weibull},
        base=lambda value, alpha: xlogy(alpha - 1, value),
        censorable=True,
        observe=lambda rate, alpha: rate ** (1 / alpha),
        scipy=lambda alpha, beta: scipy.stats.weibull_min(alpha, scale=beta),
        from_spread=lambda m, s: (1 / s, np.exp(m)),
    ),
    "Wishart": Family(arguments="nu cholesky"),
}


def family_of(name: str) -> Family:
    """The record of a distribution's family, which is empty if nothing is known of it."""
    return FAMILIES.get(name, _UNKNOWN)


_UNKNOWN = Family(arguments="", support=_anywhere)
