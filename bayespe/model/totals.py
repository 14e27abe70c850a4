"""The distributions of sums of counts. SciPy has them, but scipy.stats takes longer to import than a sum over them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaln, gammaln, xlog1py, xlogy

from bayespe.numbers import Array


@dataclass(frozen=True, slots=True, eq=False)
class Total:
    mean: Array
    variance: Array
    lower: Any
    upper: Any
    log_mass: Callable[[Array], Array]

    @np.errstate(all="ignore")
    def mass(self, t: Array) -> Array:
        return np.where((t < self.lower) | (t > self.upper), 0.0, np.exp(self.log_mass(t)))


def binomial(n: float, p: Array) -> Total:
    def log_mass(t: Array) -> Array:
        return xlogy(t, p) + xlog1py(n - t, -p) - betaln(t + 1, n - t + 1) - np.log1p(n)

    return Total(n * p, n * p * (1 - p), 0, n, log_mass)


def poisson(n: float, mu: Array) -> Total:
    return Total(n * mu, n * mu, 0, np.inf, lambda t: xlogy(t, n * mu) - n * mu - gammaln(t + 1))


def failures(n: float, p: Array, first: float = 0) -> Total:
    """Before the n-th success, counted from ``first``."""

    def log_mass(t: Array) -> Array:
        return xlogy(n, p) + xlog1py(t - first, -p) - betaln(n, t - first + 1) - np.log(n + t - first)

    return Total(first + n * (1 - p) / p, n * (1 - p) / p**2, first, np.inf, log_mass)
