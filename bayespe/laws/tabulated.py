"""A marginal known by a table of its quantiles, which is how an exact one is saved."""

import numpy as np
import scipy
from scipy import special

from bayespe.laws.law import Function, Law
from bayespe.numbers import Array, Numbers, Status

#: The table has the quantiles at the Normal CDF of these.
SCORES = np.linspace(-6.4, 6.4, 257)


class Tabulated(Law):
    """Errors are the difference that using only every other entry makes, and at least ``floor``, that of the table."""

    def __init__(self, table: Array, floor: Array, discrete: bool) -> None:
        self.table, self.floor, self.discrete, self.size = table, np.nan_to_num(floor), discrete, len(table)

    def _at(self, z: Array, step: int = 1, rows: slice = slice(None)) -> Array:
        """Quantiles at scores, a row of them for all elements or one for each."""
        table, z = np.nan_to_num(self.table[rows, ::step]), np.clip(z, SCORES[0], SCORES[-1])
        index = np.clip(np.searchsorted(SCORES[::step], z) - 1, 0, table.shape[1] - 2) + np.zeros((len(table), 1), int)
        pieces = scipy.interpolate.PchipInterpolator(SCORES[::step], table, axis=1).c
        values = np.polyval(pieces[:, index, np.arange(len(table))[:, None]], z - SCORES[::step][index])
        return np.rint(values) if self.discrete else values

    def spread(self, q: Array) -> Array:
        return self._at(special.ndtri(q))

    def quantile(self, q: float) -> Numbers:
        z = special.ndtri(np.array([q]))
        error = np.ptp(self._at(z + [-0.05, 0.05]) / 2 if self.discrete else np.c_[self._at(z), self._at(z, 2)], axis=1)
        return Numbers.of(self._at(z)[:, 0], error + self.floor).without(np.abs(z) > SCORES[-1], Status.NOT_CONVERGED)

    @np.errstate(all="ignore")
    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        z = np.linspace(SCORES[0], SCORES[-1], 4097)
        weights, parts = special.softmax(-(z**2) / 2), []
        for start in range(0, self.size, 256):
            rows = slice(start, start + 256)
            element, x = np.arange(self.size)[rows, None], self._at(z, 1, rows)
            terms, coarse, shifted = (
                g(y, element) * weights for y in (x, self._at(z, 2, rows), x + self.floor[rows, None])
            )
            value, rim = terms.sum(axis=1), 1000 * np.abs(terms[:, [0, -1]]).sum(axis=1)
            error = np.abs(coarse.sum(axis=1) - value) + np.abs(shifted.sum(axis=1) - value) + rim
            error += np.ptp([4 * terms[:, k::4].sum(axis=1) for k in range(4)], axis=0) * (3 if self.discrete else 0.25)
            parts.append(Numbers.of(value, error).without(rim > 0.01 * np.abs(terms).sum(axis=1), Status.HEAVY_TAILS))
        return Numbers.join(parts)

    @np.errstate(all="ignore")
    def mode(self) -> Numbers:
        if self.discrete:
            values = self.spread((np.arange(4096) + 0.5) / 4096)
            found = [np.unique(row, return_counts=True) for row in values]
            return Numbers.of([x[n.argmax()] for x, n in found], [np.ptp(x[n >= 0.9 * n.max()]) / 2 for x, n in found])
        best = np.nan_to_num(np.diff(special.ndtr(SCORES)) / np.diff(self.table), posinf=0).argmax(axis=1)
        ends = np.take_along_axis(self.table, best[:, None] + [0, 1], axis=1)
        return Numbers.of(ends.mean(axis=1), np.ptp(ends, axis=1) + self.floor, Status.INTERIOR)
