"""Log densities on intervals of the real line, many at once, and the maps between intervals and the whole line."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bayespe.numbers import Array

#: ``f(x, group)``: flat arrays of points, and of the problem that each belongs to.
type Curve = Callable[[Array, Array], Array]

#: No point is visited farther out than this, or closer to a bound at zero than its inverse. Squares stay finite.
FAR = 1e100
#: The largest count that is visited. Floating point holds every whole number up to nine times this.
LARGEST_COUNT = 1e15


def finite_or(values: Array, other: Array | float) -> Array:
    return np.where(np.isfinite(values), values, other)


def inside(lower: Array, upper: Array) -> tuple[Array, Array]:
    """The outermost points that floating point tells apart from the bounds."""
    below, above = (np.maximum(np.abs(finite_or(bound, 0)) * 2.0**-46, 1 / FAR) for bound in (lower, upper))
    return np.maximum(lower + below, -FAR), np.minimum(upper - above, FAR)


def _finite(bound: Array) -> Array | bool:
    """Where a bound is finite; a plain truth if that is everywhere or nowhere, which saves most of the work."""
    finite = np.isfinite(bound)
    count = np.count_nonzero(finite)
    return bool(count) if count in (0, finite.size) else finite


def from_real(u: Array, lower: Array, upper: Array) -> Array:
    """A rising map of the real line onto the interval."""
    below, above = _finite(lower), _finite(upper)
    if above is False and isinstance(below, bool):
        return lower + np.exp(u) if below else u + np.zeros(np.shape(lower))
    gap = (upper - lower) * ((small := np.exp(-np.abs(u))) / (1 + small))
    between = np.where(u < 0, lower + gap, upper - gap)
    if below is True and above is True:
        return between
    return np.where(below, np.where(above, between, lower + np.exp(u)), np.where(above, upper - np.exp(-u), u))


def _log_gap(gap: Array, finite: Array | bool) -> Array:
    if isinstance(finite, bool):
        return np.log(gap) if finite else np.zeros(np.shape(gap))
    return np.log(np.where(finite, gap, 1.0))


def to_real(x: Array, lower: Array, upper: Array) -> Array:
    below, above = _finite(lower), _finite(upper)
    return np.where(below | above, _log_gap(x - lower, below) - _log_gap(upper - x, above), x)


def log_jacobian(x: Array, lower: Array, upper: Array) -> Array:
    """log dx/du of ``from_real``, taken at x as it was rounded."""
    below, above = _finite(lower), _finite(upper)
    if above is False:
        return _log_gap(x - lower, below)
    return _log_gap(x - lower, below) + _log_gap(upper - x, above) - _log_gap(upper - lower, below & above)


def ladder(density: int) -> Array:
    """Distances of every order of magnitude, with ``density`` to a decade around one."""
    near, middle = np.arange(-3 * density, 3 * density + 1) / density, np.arange(4, 12.1, max(2 / density, 0.25))
    return 10.0 ** np.concatenate([[-64, -32, -16], -middle[::-1], near, middle, [16, 32, 64]])


@dataclass(frozen=True, eq=False, kw_only=True)
class Line:
    """One log density for each group. Tables have a row for each group and are padded with NaN."""

    curve: Curve
    lower: Array
    upper: Array
    #: Beyond these the curve cannot be trusted, and its tails are extrapolated.
    reach: tuple[Any, Any] = (-FAR, FAR)
    discrete: bool = False
    #: Points that may lie near a mode.
    hints: Array = field(default_factory=lambda: np.empty((1, 0)))
    kinks: Array = field(default_factory=lambda: np.empty((1, 0)))
    #: Points per decade in the search for modes; with 0 the hints are trusted.
    density: int = 1
    #: Whether the curve is itself an integral, and so worth interpolating.
    costly: bool = False

    @cached_property
    def ends(self) -> tuple[Array, Array]:
        if self.discrete:
            floor, ceiling = np.maximum(self.lower, -LARGEST_COUNT), np.minimum(self.upper, LARGEST_COUNT)
            return np.maximum(floor, np.ceil(self.reach[0])), np.minimum(ceiling, np.floor(self.reach[1]))
        floor, ceiling = inside(self.lower, self.upper)
        return np.maximum(floor, self.reach[0]), np.minimum(ceiling, self.reach[1])

    def __len__(self) -> int:
        return len(self.lower)

    def __call__(self, x: Array, group: Array) -> Array:
        """The log density, for arrays that broadcast. It is -inf at NaN, which pads tables."""
        x, group = np.broadcast_arrays(x, group)
        values, wanted = np.full(x.shape, -np.inf), ~np.isnan(x)
        if wanted.any():
            values[wanted] = self.curve(x[wanted], group[wanted])
        return np.where(np.isnan(values), -np.inf, values)

    def clip(self, x: Array, group: Array) -> Array:
        floor, ceiling = self.ends
        return np.clip(np.rint(x) if self.discrete else x, floor[group], ceiling[group])

    def points(self, *parts: Array) -> Array:
        """The points of all parts and the two ends: distinct, inside, and in order."""
        parts = (*parts, *(end[:, None] for end in self.ends))
        points = np.concatenate([np.broadcast_to(part, (len(self), part.shape[-1])) for part in parts], axis=1)
        return distinct(self.clip(points, np.arange(len(self))[:, None]))

    def grid(self) -> Array:
        """Where to look for modes."""
        if not self.density:
            return self.points(self.hints)
        lower, upper, steps = self.lower[:, None], self.upper[:, None], ladder(self.density)
        bounded = np.isfinite(lower) | np.isfinite(upper)
        parts = [self.hints, self.kinks, np.where(bounded, from_real(np.log(steps), lower, upper), np.nan)]
        if (lower < 0).any():
            around = np.concatenate([-steps, [0.0], steps])
            parts.append(np.where((lower < 0) & (lower < around) & (around < upper), around, np.nan))
        if np.isfinite(upper - lower).any():
            parts.append(lower + (upper - lower) * np.linspace(0, 1, 12 * self.density + 1)[1:-1])
        if self.density > 1 and (marks := self.points(self.hints, self.kinks)).shape[1] > 2:
            parts.append((marks[:, 1:] + marks[:, :-1]) / 2)
        return self.points(*parts)


def distinct(table: Array) -> Array:
    """Each row's distinct values in rising order, padded with NaN."""
    table = np.sort(table, axis=1)
    table[:, 1:][table[:, 1:] == table[:, :-1]] = np.nan
    table.sort(axis=1)
    return table[:, : (~np.isnan(table)).sum(axis=1).max(initial=0)]


def ranks(group: Array, size: int) -> Array:
    """For each item, how many earlier items are of its group."""
    order = np.argsort(group, kind="stable")
    counts = np.bincount(group, minlength=size)
    rank = np.empty(len(group), int)
    rank[order] = np.arange(len(group)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank


def padded(values: Array, group: Array, size: int) -> Array:
    """Flat values as a table with a row for each group."""
    rank = ranks(group, size)
    table = np.full((size, rank.max(initial=-1) + 1, *values.shape[1:]), np.nan)
    table[group, rank] = values
    return table


def group_max(values: Array, group: Array, size: int) -> Array:
    top = np.full(size, -np.inf)
    np.fmax.at(top, group, values)
    return top


def leaders(values: Array, group: Array, most: float = np.inf) -> Array:
    """The places of each group's highest values: by group, and within a group by falling value."""
    order = np.lexsort((-values, group))
    return order[np.arange(len(order)) - np.searchsorted(group[order], group[order]) < most]


def leader_of(values: Array, group: Array, size: int) -> Array:
    """For each group the place of its highest value, or -1 if it has none."""
    best, places = np.full(size, -1), leaders(values, group, 1)
    best[group[places]] = places
    return best


def spans(a: Array, b: Array, anchors: Array) -> Array:
    """Coordinates for intervals: rows of (anchor, sign, start, stop).

    An interval that covers very different distances from an anchor is logarithmic in that distance, so that poles
    and power tails become smooth. With sign 0 it is linear.
    """
    ratio = (b[:, None] - anchors) / (a[:, None] - anchors)
    stretch = finite_or(np.abs(np.log(ratio)), 0)
    anchor = np.take_along_axis(anchors, stretch.argmax(axis=1)[:, None], axis=1)[:, 0]
    curved = stretch.max(axis=1) > 1.2
    start, stop = (np.where(curved, np.log(np.abs(x - anchor)), x) for x in (a, b))
    return np.stack([np.where(curved, anchor, 0), np.where(curved, np.sign(a - anchor), 0), start, stop], axis=1)


def along(span: Array, t: Array) -> Array:
    """The points at fractions ``t`` of each interval."""
    anchor, sign, start, stop = span.T[..., None]
    x = start + (stop - start) * t
    curved = sign[:, 0] != 0
    x[curved] = anchor[curved] + sign[curved] * np.exp(x[curved])
    return x


def fraction(span: Array, x: Array) -> Array:
    """The inverse of ``along``, for one point in each interval."""
    anchor, sign, start, stop = span.T
    with np.errstate(divide="ignore", invalid="ignore"):  # The point may be the anchor, or the interval empty.
        return np.nan_to_num((np.where(sign == 0, x, np.log(np.abs(x - anchor))) - start) / (stop - start))
