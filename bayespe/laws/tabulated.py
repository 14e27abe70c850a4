"""A marginal known by a table of its quantiles, which is how an exact one is saved."""

from functools import cached_property

import numpy as np
import scipy
from scipy import special

from bayespe.laws.density import Density
from bayespe.laws.families import Normal
from bayespe.laws.law import Function, Law
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.breaks import crossings
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.line import finite_or

#: A table has the quantiles at evenly spaced Normal scores, this far on each side.
_REACH = 6.4
#: A variable with more elements gets a coarser table.
_MOST_FINE = 1000
#: The probability beyond the table on each side.
_BEYOND = special.ndtr(-_REACH)
#: An expectation that may owe a larger part of itself to the tails beyond the table is withheld.
_LARGEST_RIM = 0.01
#: The most probabilities of a discrete quantity that are saved.
_MOST_PROBABILITIES = 2**20


def table_of(law: Law) -> Array:
    levels = 257 if law.size <= _MOST_FINE or law.discrete else 65
    return law.spread(special.ndtr(np.linspace(-_REACH, _REACH, levels)))


def probabilities_of(law: Law, table: Array) -> Array | None:
    """For a discrete density, the probabilities of the whole numbers from each row's first entry on."""
    if not (isinstance(law, Density) and law.discrete and np.isfinite(table).all()):
        return None
    count = int(np.ptp(table, axis=1).max()) + 1
    if count * law.size > _MOST_PROBABILITIES:
        return None
    x, upper = table[:, :1] + np.arange(count), law.bounds()[1][:, None]
    return np.exp(law.logpdf(np.minimum(x, upper), law.rows)) * (x <= upper)


class Tabulated(Law):
    """Errors are the difference that using only every other entry makes, and at least ``floor``, that of the table.

    ``noise`` is the ``unseen`` of a law that was itself simulated.
    """

    def __init__(self, table: Array, floor: Array, discrete: bool, noise: Array | float = 0.0) -> None:
        self.table, self.floor, self.discrete, self.size = table, finite_or(floor, 0), discrete, len(table)
        self.noise, self.rows = np.broadcast_to(noise, self.size), np.arange(self.size)[:, None]
        self.levels = np.linspace(-_REACH, _REACH, table.shape[1])

    @property
    def unseen(self) -> Array:
        return self.noise + 2 * _BEYOND

    def coarser(self) -> "Tabulated":
        return Tabulated(self.table[:, ::2], self.floor, self.discrete, self.noise)

    @cached_property
    def _cubics(self) -> dict[int, Array]:
        table = np.nan_to_num(self.table)
        return {k: scipy.interpolate.PchipInterpolator(self.levels[::k], table[:, ::k], axis=1).c for k in (1, 2)}

    def _at(self, z: Array, element: Array, step: int = 1) -> Array:
        z, knots = np.clip(z, -_REACH, _REACH), self.levels[::step]
        index = np.clip(np.searchsorted(knots, z) - 1, 0, len(knots) - 2)
        values = np.polyval(self._cubics[step][:, index, element], z - knots[index])
        return np.rint(values) if self.discrete else values

    def ppf(self, q: Array, element: Array) -> Array:
        return self._at(special.ndtri(q), element)

    draw = ppf

    def bounds(self) -> tuple[Array, Array]:
        return self.table[:, 0], self.table[:, -1]

    def spread(self, q: Array) -> Array:
        return self.ppf(q, self.rows)

    def spread_error(self, q: Array) -> Array:
        # The two tables meet at every other entry, and by chance between, so the gap is taken over a whole cell.
        cell = self.levels[1] - self.levels[0]
        z, doubt = special.ndtri(q)[:, None] + np.linspace(-cell, cell, 5), np.sqrt(q * (1 - q) * self.noise)
        fine = self._at(z, self.rows)
        gap = np.ptp(fine, axis=1) / 2 if self.discrete else np.abs(fine - self._at(z, self.rows, 2)).max(axis=1)
        scatter = np.ptp(self.spread(np.clip(q[:, None] + doubt[:, None] * [-2, 2], 0, 1)), axis=1) / 4
        return gap + scatter + self.floor

    def quantile(self, q: float) -> Numbers:
        found = Numbers.of(self.spread(np.array([q]))[:, 0], self.spread_error(np.full(self.size, q)))
        return found.without(min(q, 1 - q) < np.maximum(self.noise, _BEYOND), Status.NOT_CONVERGED)

    @cached_property
    def _scores(self) -> Density:
        line = Normal(mu=np.zeros(self.size), sigma=1).line
        # The cubics are no more accurate, and a finer integral would only trace their knots.
        return Density(line, tabulate(line, 1e-8))

    def _within(self, g: Function, breaks: Array | None) -> Numbers:
        """E[g], with the tails beyond the table drawn in to its ends."""
        grid, cuts = np.tile(self.levels, (self.size, 1)), [np.tile(self.levels[[0, -1]], (self.size, 1))]
        if self.discrete:  # The steps are not known to better than a cell, which moving them by as much shows.
            z = np.linspace(-_REACH, _REACH, 2049)
            sums = [g(self._at(z + k, self.rows), self.rows) @ special.softmax(-(z**2) / 2) for k in (0, -0.025, 0.025)]
            return Numbers.of(sums[0], np.ptp(sums, axis=0))

        def integral(step: int, shift: Array) -> Numbers:
            own = [
                crossings(lambda z, e, at=at: self._at(z, e, step) + shift[e] - at[e], grid)  # type: ignore[misc]
                for at in (() if breaks is None else breaks.T)
            ]
            return self._scores.expect(lambda z, e: g(self._at(z, e, step) + shift[e], e), np.hstack(cuts + own))

        fine, coarse = integral(1, 0 * self.floor), integral(2, self.floor)
        return Numbers.of(fine.value, fine.error + 2 * np.abs(fine.value - coarse.value), fine.code)

    @np.errstate(all="ignore")  # The function is the user's.
    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        found, weights = self._within(g, breaks), special.softmax(-(self.levels**2) / 2)
        values = np.broadcast_to(g(self.table, self.rows), self.table.shape)
        # A tail that grows as fast as the probability falls does not add up.
        step = len(self.levels) // 32
        ends, inner = np.abs(values[:, [0, -1]]), np.abs(values[:, [step, -step - 1]])
        fall = np.log(special.ndtr(self.levels[step]) / _BEYOND)
        growth = np.where(inner > 0, np.log(ends / inner) / fall, 0).clip(0, 0.999)
        rim = (3 * _BEYOND * ends / (1 - growth)).sum(axis=1)
        scatter = np.sqrt(self.noise * ((values - found.value[:, None]) ** 2 @ weights))
        heavy = (rim > _LARGEST_RIM * np.abs(values) @ weights) & (growth.max(axis=1) > 0.5)
        error = found.error + rim + np.fmax(scatter, 0)
        return Numbers.of(found.value, error, found.code).without(heavy, Status.HEAVY_TAILS)

    def mode(self) -> Numbers:
        if self.discrete:
            values = self.spread((np.arange(4096) + 0.5) / 4096)
            found = [np.unique(row, return_counts=True) for row in values]
            return Numbers.of([x[n.argmax()] for x, n in found], [np.ptp(x[n >= 0.9 * n.max()]) / 2 for x, n in found])
        with np.errstate(divide="ignore", invalid="ignore"):  # Entries may be equal.
            best = finite_or(np.diff(special.ndtr(self.levels)) / np.diff(self.table), 0).argmax(axis=1)
        ends = self.table[self.rows, best[:, None] + np.arange(2)]
        return Numbers.of(ends.mean(axis=1), np.ptp(ends, axis=1) + self.floor, Status.INTERIOR)


class TabulatedCounts(Tabulated):
    """A discrete marginal that was saved with the probability of each of its values."""

    def __init__(self, table: Array, probabilities: Array) -> None:
        super().__init__(table, np.zeros(len(table)), True)
        self.probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)

    def ppf(self, q: Array, element: Array) -> Array:
        cumulative, count = np.cumsum(self.probabilities, axis=1) + 2 * self.rows, self.probabilities.shape[1]
        place = np.searchsorted(cumulative.ravel(), q - 1e-12 + 2 * element) - count * element
        return np.clip(self.table[element, 0] + place, self.table[element, 0], self.table[element, -1])

    draw = ppf

    def spread_error(self, q: Array) -> Array:
        return np.ptp(self.spread(q[:, None] + [-2 * _BEYOND, 2 * _BEYOND]), axis=1) / 2

    def _within(self, g: Function, breaks: Array | None) -> Numbers:
        x = np.minimum(self.table[:, :1] + np.arange(self.probabilities.shape[1]), self.table[:, -1:])
        terms = np.where(self.probabilities > 0, g(x, self.rows) * self.probabilities, 0)
        return Numbers.of(terms.sum(axis=1), 1e-8 * np.abs(terms).sum(axis=1))

    def mode(self) -> Numbers:
        return Numbers.of(self.table[:, 0] + self.probabilities.argmax(axis=1), status=Status.INTERIOR)
