"""Tests that functions of Markov chains have their known means.

Against an exact posterior, each statistic uses the variance that it implies, and only the autocorrelation from the
draws. Every reference distribution allows for the skew of the function and for the noise in that autocorrelation.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from bayespe.numbers import Array
from bayespe.numerics import chains

#: Chains enter a tail in rare, long visits, so a run that saw few of them underestimates their autocorrelation.
TAIL_CAUTION = 1.5
#: A run that missed a function's rare large values underestimates its error, just when its mean is farthest off.
_ERROR_CAUTION = 1.1
#: Neighbouring draws are averaged into about so many batches, in which a slow drift stands out from fast noise.
_BATCHES = 1000


@dataclass(frozen=True, slots=True, eq=False)
class Checks:
    """Flat arrays with an entry for each test."""

    kind: Array
    element: Array
    #: The second element of a pair, or -1.
    other: Array
    seen: Array
    expected: Array
    p: Array
    #: The shift in sds, or the relative error of an sd, that moves the test by one standard error.
    unit: Array

    @classmethod
    def of(
        cls, kind: Any, element: Any, seen: Array, expected: Any, p: Array, other: Any = -1, unit: Any = np.inf
    ) -> "Checks":
        columns = np.broadcast_arrays(np.asarray(kind, "U16"), element, other, seen, expected, p, unit)
        return cls(*map(np.ravel, columns))

    @classmethod
    def join(cls, parts: list["Checks"]) -> "Checks":
        parts = [cls.of("", 0, np.zeros(0), 0, np.zeros(0)), *parts]
        return cls(*(np.concatenate([getattr(part, field) for part in parts]) for field in cls.__slots__))

    def renumbered(self, elements: Array) -> "Checks":
        return replace(self, element=elements[self.element], other=np.where(self.other < 0, -1, elements[self.other]))


def spaced(size: int, most: int) -> Array:
    """At most so many of the numbers below ``size``, evenly spread."""
    return np.linspace(0, size - 1, min(size, most)).round().astype(int)


def scores(u: Array) -> Array:
    return special.ndtri(np.clip(u, 1e-9, 1 - 1e-9))


@np.errstate(all="ignore")
def zero_mean(terms: Array) -> tuple[Array, Array, Array]:
    """The mean, its error and its p-value, for terms of shape (term, chain, draw) whose variance is not known."""
    count, chain_count, length = terms.shape
    width = max(1, min(chain_count * length // _BATCHES, length // 4))
    batches = terms[..., : length // width * width].reshape(count, chain_count, -1, width) @ np.full(width, 1 / width)
    mean, (time, lags) = batches.mean(axis=(1, 2)), chains.autocorrelation_time(batches)
    centred = batches.reshape(count, -1) - mean[:, None]
    square = centred * centred
    variance, effective = square.mean(axis=1), centred.shape[1] / np.maximum(time, 1)
    error = _ERROR_CAUTION * np.sqrt(variance / effective)
    # Hall's (1992) correction for skew, used only where it makes the score smaller.
    score, bend = mean / error, (square * centred).mean(axis=1) / variance**1.5 / (3 * np.sqrt(effective))
    straight = score + bend * score**2 + bend**2 * score**3 / 3 + bend / 2
    return mean, error, p_value(np.minimum(np.abs(score), np.abs(straight)), lags, centred.shape[1])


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
