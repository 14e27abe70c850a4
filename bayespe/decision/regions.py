"""The probability of an event of one or two scalars, under many posteriors at once.

Where the event holds does not depend on the data, so its boundary is found once for all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bayespe.estimates.quantity import Compute, Quantity
from bayespe.laws.density import Density
from bayespe.laws.joint import Points
from bayespe.numbers import Array
from bayespe.numerics.breaks import crossings
from bayespe.numerics.integrate.panels import FRACTIONS, TO_SERIES, WEIGHTS
from bayespe.numerics.line import distinct, finite_or, from_real, inside, log_jacobian, padded, to_real

#: A free variable's name, and a flat place in it.
type Element = tuple[str, int]

_SCORES = np.linspace(-7, 7, 9)
#: The error of a probability that each panel may add, and the most panels and halvings spent on reaching it.
_TOLERANCE, _MOST_PANELS, _MOST_HALVINGS = 1e-7, 600, 30


@dataclass(frozen=True, eq=False)
class Marginals:
    """One element's posterior for each of some data sets: these ``rows`` of a law."""

    element: Element
    law: Density
    rows: Array

    def cdf(self, x: Array) -> Array:
        """With the data sets along a last axis."""
        return self.law.cdf(x[..., None], self.rows)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        lower, upper = self.law.bounds()
        return lower[self.rows].min(keepdims=True), upper[self.rows].max(keepdims=True)

    @cached_property
    def _pooled(self) -> Array:
        return np.sort(self.law.ppf(special.ndtr(_SCORES), self.rows[:, None]).clip(*inside(*self.bounds)), axis=None)

    def grid(self, count: int) -> Array:
        """Points from the least to the greatest plausible value, which are close where the posteriors are."""
        return np.interp(np.linspace(0, len(self._pooled) - 1, count), np.arange(len(self._pooled)), self._pooled)

    @property
    def error(self) -> Array:
        """That of a CDF, with the probability beyond the grid."""
        return self.law.cdf_error[self.rows] + 4 * special.ndtr(_SCORES[0])


def elements_of(points: Points, names: frozenset[str]) -> list[Element]:
    return [(name, place) for name in sorted(names) for place in range(len(points[name]))]


def moved_by(compute: Compute, points: Points, elements: Sequence[Element]) -> list[Element]:
    """The elements whose value changes the result at some of the points."""
    before, found = compute(points), []
    for name, place in elements:
        other = points[name].copy()
        other[place] = np.roll(other[place], 1)
        if not np.array_equal(compute(points | {name: other}), before, equal_nan=True):
            found.append((name, place))
    return found


def deciding(event: Quantity, points: Points) -> list[Element]:
    """The elements that the event, or any comparison within it, is seen to turn on."""

    def signs(points: Points) -> Array:
        return np.vstack([event.compute(points), *(margin(points) > 0 for margin in event.margins)])

    elements = elements_of(points, event.needs)
    return elements if len(elements) == 1 or len(elements) > 50 else moved_by(signs, points, elements) or elements


@np.errstate(all="ignore")
def _along(event: Quantity, base: Points, last: Marginals) -> Array:
    """The event's probability over ``last``, with the rest as in each column of ``base``: (column, data set)."""
    name, place = last.element

    def sliced(compute: Compute) -> Callable[[Array, Array], Array]:
        def f(y: Array, column: Array) -> Array:
            y, column = np.broadcast_arrays(y, column)
            points = {key: x[:, column.ravel()] for key, x in base.items()}
            points[name][place] = y.ravel()
            return compute(points).reshape(y.shape)

        return f

    holds, size = sliced(event.compute), base[name].shape[1]
    # Without its comparisons to go by, only a fine scan meets a narrow event.
    grid, rows = np.tile(last.grid(64 if event.margins else 512), (size, 1)), np.arange(size)[:, None]
    zeros = np.sort(np.hstack([grid[:, :0], *(crossings(sliced(margin), grid) for margin in event.margins)]), axis=1)
    grid = distinct(np.hstack([grid, (zeros[:, 1:] + zeros[:, :-1]) / 2]))
    grid = finite_or(grid, np.nanmax(grid))
    state = holds(grid, rows) > 0
    row, cell = np.nonzero(np.diff(state))
    found = np.zeros((size, len(last.rows))) + state[:, -1:]
    if len(row):
        low, high, before = (
            to_real(grid[row, cell], *last.bounds),
            to_real(grid[row, cell + 1], *last.bounds),
            state[row, cell],
        )
        for _ in range(45):
            middle = (low + high) / 2
            same = (holds(from_real(middle, *last.bounds), row) > 0) == before
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        below = last.cdf(from_real(low, *last.bounds)) * np.where(before, 1, -1)[:, None]
        found += np.nansum(padded(below, row, size), axis=1)
    return found


def of_one(event: Quantity, base: Points, own: Marginals) -> tuple[Array, Array]:
    """The probability and its error for each data set. ``base`` has one value for each of the other elements."""
    return _along(event, base, own)[0], own.error


@np.errstate(all="ignore")
def of_two(event: Quantity, base: Points, first: Marginals, last: Marginals) -> tuple[Array, Array]:
    """The same for independent elements, with a row for each posterior of the first and a column for the last's."""
    (name, place), edges = first.element, np.unique(to_real(first.grid(25), *first.bounds))
    start, stop = edges[:-1], edges[1:]
    value, error = np.zeros((2, len(first.rows), len(last.rows)))
    for halvings in range(_MOST_HALVINGS + 1):
        x = from_real(start[:, None] + (stop - start)[:, None] * FRACTIONS, *first.bounds)
        points = {key: np.repeat(values, x.size, axis=1) for key, values in base.items()}
        points[name][place] = x.ravel()
        given = _along(event, points, last).reshape(*x.shape, -1)
        logs = first.law.logpdf(x[..., None], first.rows) + log_jacobian(x, *first.bounds)[..., None]
        density = finite_or(np.exp(logs), 0) * (stop - start)[:, None, None]
        # A posterior that lies between the nodes shows in the panel's mass.
        missed = np.abs(WEIGHTS @ density - np.diff(first.cdf(x[:, [0, -1]]), axis=1)[:, 0])
        rough = np.zeros(len(x), bool)
        for panel, (own, inner) in enumerate(zip(density.mT, given, strict=True)):
            doubt = sum(np.abs(own * series @ inner) for series in TO_SERIES[:, -2:].T) + missed[panel, :, None]
            allowed = _TOLERANCE + 10 * first.error[:, None] + 10 * last.error
            rough[panel] = (doubt > allowed).any() and halvings < _MOST_HALVINGS and len(x) < _MOST_PANELS
            if not rough[panel]:
                value, error = value + own * WEIGHTS @ inner, error + doubt
        if not rough.any():
            break
        middle = (start + stop)[rough] / 2
        start, stop = np.r_[start[rough], middle], np.r_[middle, stop[rough]]
    return value, error + first.error[:, None] + last.error
