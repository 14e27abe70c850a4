"""Tests that functions of Markov chains have their known means.

Each statistic uses the variance that the exact posterior implies, and only the autocorrelation from the draws. Its
reference distribution allows for the skew of the function and for the noise in that autocorrelation.
"""

import numpy as np
from scipy import special

from bayespe.numbers import Array

#: Chains enter a tail in rare, long visits, so a run that saw few of them underestimates their autocorrelation.
TAIL_CAUTION = 1.5


def p_value(score: Array, lags: Array, draws: int) -> Array:
    """Two-sided, from Student's t with the degrees of freedom of a sum of so many autocorrelations."""
    return 2 * special.stdtr(np.maximum(draws / (2 * lags + 1), 2), -np.abs(score))


def plain_score(mean: Array, expected: Array | float, variance: Array | float, effective: Array) -> Array:
    return (mean - expected) / np.sqrt(variance / effective)


def positive_score(mean: Array, expected: Array | float, variance: Array | float, effective: Array) -> Array:
    """For a positive function, whose mean is nearly Gamma (Wilson and Hilferty 1931)."""
    shape = effective * expected**2 / variance
    return (np.cbrt(mean / expected) - 1 + 1 / (9 * shape)) * 3 * np.sqrt(shape)


def count_score(mean: Array, expected: Array | float, effective: Array) -> Array:
    """For a rare event, whose effective count is nearly Poisson."""
    seen, usual = mean * effective, expected * effective
    tail = np.where(seen < usual, special.gammaincc(seen + 1, usual), special.gammainc(np.maximum(seen, 1e-9), usual))
    return np.sign(usual - seen) * special.ndtri(np.clip(tail, 1e-300, 0.5))
