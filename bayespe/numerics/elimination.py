"""Gaussian integrals of exp(-z'Qz / 2), where the last element of z is 1 and Q is sparse with a fixed pattern.

Q's entries are sums of ``gain * f[left] * f[right]`` for a vector of features f. One LDL' factorisation gives the
integral, and the recursion of Takahashi, Fagan and Chin (1973) gives the covariances on the factor's own pattern.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba import carray, cfunc, njit, types

from bayespe.numbers import Array

#: A pivot that is a smaller share of its diagonal entry has only some three digits left.
_LEAST_PIVOT = 1e-13
#: Numba tests a signed index for counting from the end, which doubles the time of a tight loop.
_at = np.uintp


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    """The factor by columns, each starting with its diagonal."""

    #: Where each of the caller's unknowns comes in the order of elimination.
    rank: Array
    starts: Array
    rows: Array
    #: For each column and each pair of its entries below the diagonal, the entry that their product updates.
    targets: Array

    @classmethod
    def of(cls, size: int, first: Array, second: Array, most_updates: float) -> "Pattern | None":
        """For ``size`` unknowns and the constant, with entries at these pairs. None if the factor is too dense.

        Unknowns with the fewest neighbours go first, which leaves nested groups and chains without fill.
        """
        # Asking for counts makes NumPy sort, which is far quicker here than its hashing.
        keys, _ = np.unique(np.minimum(first, second) * (size + 1) + np.maximum(first, second), return_counts=True)
        low, high = np.divmod(keys, size + 1)
        degree = np.bincount(np.concatenate([low, high]), minlength=size + 1)[:size]
        rank = np.append(np.argsort(np.argsort(degree, kind="stable")), size)
        keys = np.sort(np.minimum(rank[low], rank[high]) * (size + 1) + np.maximum(rank[low], rank[high]))
        own = np.searchsorted(keys, np.arange(size + 2) * (size + 1))
        starts, rows, targets = _symbolic(own, keys % (size + 1), int(most_updates))
        return cls(rank, starts, rows, targets) if len(starts) else None

    def place(self, first: Array, second: Array) -> Array:
        size, a, b = len(self.rank), self.rank[first], self.rank[second]
        keys = np.repeat(np.arange(size), np.diff(self.starts)) * size + self.rows
        return np.searchsorted(keys, np.minimum(a, b) * size + np.maximum(a, b))


@njit(cache=True)
def _symbolic(own: Array, given: Array, most_updates: int) -> tuple[Array, Array, Array]:
    size, updates = len(own) - 1, 0
    starts, rows = np.zeros(size + 1, np.int64), np.empty(2 * (len(given) + size), np.int64)
    child, sibling, seen = np.full(size, -1), np.full(size, -1), np.full(size, -1)
    for j in range(size):
        end = starts[j]
        if end + size - j > len(rows):
            rows = np.concatenate((rows, np.empty(len(rows) + size, np.int64)))
        rows[end], seen[j], end, below = j, j, end + 1, child[j]
        source, first, last = given, own[j], own[j + 1]
        while True:  # The column's own entries, then those of each column that was eliminated into it.
            for p in range(first, last):
                if seen[source[p]] != j:
                    place, seen[source[p]] = end, j
                    while rows[place - 1] > source[p]:
                        rows[place], place = rows[place - 1], place - 1
                    rows[place], end = source[p], end + 1
            if below < 0:
                break
            source, first, last, below = rows, starts[below] + 1, starts[below + 1], sibling[below]
        starts[j + 1], length = end, end - starts[j] - 1
        updates += length * (length + 1) // 2
        if updates > most_updates:
            return starts[:0], rows[:0], rows[:0]
        if length:
            sibling[j], child[rows[starts[j] + 1]] = child[rows[starts[j] + 1]], j
    targets, count = np.empty(updates, np.int64), 0
    for j in range(size):
        for a in range(starts[j] + 1, starts[j + 1]):
            place = starts[rows[a]]
            for b in range(a, starts[j + 1]):
                while rows[place] != rows[b]:
                    place += 1
                targets[count], count = place, count + 1
    return starts, rows[: starts[size]].copy(), targets


@njit(cache=True, error_model="numpy", fastmath={"contract"})
def _factorise(
    f: Array, entries: Array, gain: Array, starts: Array, targets: Array, factor: Array, scale: Array
) -> float:
    """The log of the integral, less the powers of 2 pi. It is NaN where rounding has eaten a pivot."""
    size, count, log_det, product = len(starts) - 2, 0, 0.0, 1.0
    for p in range(len(factor)):
        factor[p] = 0.0
    for e in range(len(gain)):
        factor[_at(entries[e, 0])] += gain[e] * f[_at(entries[e, 1])] * f[_at(entries[e, 2])]
    for j in range(size + 1):
        scale[j] = factor[_at(starts[j])]
    for j in range(size):
        pivot, end = factor[_at(starts[j])], starts[j + 1]
        if not pivot > _LEAST_PIVOT * scale[j]:
            return np.nan
        if not 1e-100 < product < 1e100 or not 1e-100 < pivot < 1e100:  # One logarithm serves many pivots.
            log_det, product = log_det + np.log(product), 1.0
        product, inverse = product * pivot, 1 / pivot
        for a in range(starts[j] + 1, end):
            ratio, first = factor[_at(a)] * inverse, targets[_at(count)]
            if _is_run(targets, count, end - a):
                for b in range(end - a):
                    factor[_at(first + b)] -= ratio * factor[_at(a + b)]
            else:
                for b in range(end - a):
                    factor[_at(targets[_at(count + b)])] -= ratio * factor[_at(a + b)]
            factor[_at(a)], count = ratio, count + end - a
    if scale[size] > 1e11 * max(factor[starts[size]], 1.0):  # The sum of squares that remains is all rounding.
        return np.nan
    return -(log_det + np.log(product) + factor[starts[size]]) / 2


@njit(cache=True, inline="always")
def _is_run(targets: Array, first: int, length: int) -> bool:
    """Whether many rising targets lie side by side, as in a dense corner. A loop over them can then use vectors."""
    return length > 7 and targets[_at(first + length - 1)] - targets[_at(first)] == length - 1


@njit(cache=True, error_model="numpy", fastmath={"contract", "reassoc"})
def _invert(factor: Array, starts: Array, targets: Array, constant: float, moments: Array) -> None:
    """Second moments on the pattern if ``constant`` is 1, and covariances if it is 0."""
    count = len(targets)
    moments[len(moments) - 1] = constant
    for j in range(len(starts) - 3, -1, -1):
        start, end = starts[_at(j)], starts[_at(j + 1)]
        for a in range(end - 1, start, -1):
            count, ratio = count - (end - a), factor[_at(a)]
            first = targets[_at(count)]
            total = ratio * moments[_at(first)]
            if _is_run(targets, count, end - a):
                for b in range(1, end - a):
                    total += factor[_at(a + b)] * moments[_at(first + b)]
                    moments[_at(a + b)] -= ratio * moments[_at(first + b)]
            else:
                for b in range(1, end - a):
                    known = moments[_at(targets[_at(count + b)])]
                    total += factor[_at(a + b)] * known
                    moments[_at(a + b)] -= ratio * known
            moments[_at(a)] = -total
        own = 1 / factor[_at(start)]
        for a in range(start + 1, end):
            own -= factor[_at(a)] * moments[_at(a)]
        moments[_at(start)] = own


@njit(cache=True, error_model="numpy", nogil=True)
def log_integrals(features: Array, entries: Array, gain: Array, starts: Array, targets: Array) -> Array:
    """For each row of features. ``entries`` has the place in the factor, and the two features, of each gain."""
    factor, scale, values = np.empty(starts[-1]), np.empty(len(starts)), np.empty(len(features))
    for k in range(len(features)):
        values[k] = _factorise(features[k], entries, gain, starts, targets, factor, scale)
    return values


@njit(cache=True, error_model="numpy")
def log_integral_and_slope(f: Array, entries: Array, gain: Array, starts: Array, targets: Array) -> tuple[Array, Array]:
    factor, moments, slope = np.empty(starts[-1]), np.empty(starts[-1]), np.zeros(len(f))
    value = np.full(1, _factorise(f, entries, gain, starts, targets, factor, np.empty(len(starts))))
    _invert(factor, starts, targets, 1.0, moments)
    for j in range(len(starts) - 1):  # An entry off the diagonal stands for two.
        moments[starts[j]] /= 2
    for e in range(len(gain)):
        pull, left, right = gain[e] * moments[_at(entries[e, 0])], _at(entries[e, 1]), _at(entries[e, 2])
        slope[left] -= pull * f[right]
        slope[right] -= pull * f[left]
    return value, slope


def _by_addresses(
    lengths: Any, entries: Any, gain: Any, starts: Any, targets: Any, f: Any, value: Any, slope: Any
) -> None:
    system = carray(entries, (lengths[1], 3)), carray(gain, lengths[2]), carray(starts, lengths[3])
    found, gradient = log_integral_and_slope(carray(f, lengths[0]), *system, carray(targets, lengths[4]))
    value[0] = found[0]
    for k in range(lengths[0]):
        slope[k] = gradient[k]


@cache
def as_c_function() -> Any:
    """``log_integral_and_slope``, for the addresses of the arrays' lengths, the arrays, and room for the results."""
    whole, real = types.CPointer(types.int64), types.CPointer(types.float64)
    return cfunc(types.void(whole, whole, real, whole, whole, real, real, real), cache=True)(_by_addresses)


@njit(cache=True, error_model="numpy", nogil=True)
def solve(
    features: Array, system: tuple[Array, Array, Array, Array, Array], z: Array, pairs: Array, products: Array
) -> None:
    """For each row of features, turn a row of standard Normal ``z`` into a draw; zeros give the mean.

    A row of ``pairs`` has the place of a covariance and two features, and ``products`` gets the three multiplied.
    """
    entries, gain, starts, rows, targets = system
    factor, moments, scale = np.empty(starts[-1]), np.empty(starts[-1]), np.empty(len(starts))
    for k in range(len(features)):
        f, own = features[k], z[k]
        lost = 0.0 * _factorise(f, entries, gain, starts, targets, factor, scale)
        own[len(own) - 1] = 1.0
        for j in range(len(own) - 2, -1, -1):
            value = own[j] / np.sqrt(factor[starts[j]]) + lost
            for a in range(starts[j] + 1, starts[j + 1]):
                value -= factor[_at(a)] * own[_at(rows[_at(a)])]
            own[j] = value
        if len(pairs):
            _invert(factor, starts, targets, 0.0, moments)
        for e in range(len(pairs)):
            products[k, e] = moments[_at(pairs[e, 0])] * f[_at(pairs[e, 1])] * f[_at(pairs[e, 2])]
