"""Integrates log densities of one variable, and keeps what CDFs, quantiles and expectations need."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from bayespe.numbers import EPSILON, Array
from bayespe.numerics import panels as quadrature
from bayespe.numerics.line import Line, along, fraction, group_max, padded, ranks, spans
from bayespe.numerics.panels import Panels, Sums, Weight, series_at, weighted
from bayespe.numerics.peaks import NEGLIGIBLE, heavy_peaks

_OUTWARD = np.array([3.0, 9.0, 40.0, 1e3, 1e6, 1e12, 1e24, 1e48])
_CELLS = 64
_TO_BOUND = np.array([0.05, 1e-3, 1e-8, 1e-20, 1e-50])
#: The most values of a discrete variable that are visited between two neighbouring edges, for all groups together.
MOST_ATOMS = 2**20


@dataclass(frozen=True, slots=True, eq=False)
class Integral:
    """``value * exp(shift)`` for each group; infinite or NaN where the integral diverges."""

    shift: Array
    value: Array
    error: Array
    #: The integral of the absolute value.
    size: Array
    #: Whether the integral diverges at the lower end, and at the upper.
    diverges: Array

    @property
    def relative_error(self) -> Array:
        return np.divide(self.error, self.size, out=np.zeros_like(self.error), where=self.size > 0)


class Table(ABC):
    """A normalised density for each group of a line."""

    def __init__(self, line: Line, tolerance: float) -> None:
        self.line, self.tolerance, self.size = line, tolerance, len(line)
        self.log_total = np.zeros(self.size)
        self._locate()
        self._fill()
        total = self.integral(None)
        self.diverges, self.error = total.diverges, total.relative_error
        self.log_total = np.where(self.diverges.any(axis=1), np.inf, total.shift + np.log(total.value))
        self._normalise()

    def _locate(self) -> None:
        """Cut each line at its peaks and kinks, and at growing distances from its peaks and bounds."""
        line, rows = self.line, np.arange(self.size)[:, None]
        peaks, width = heavy_peaks(line)
        first = ranks(peaks.group, self.size) == 0
        self.centre, self.width = line.clip(np.zeros(self.size), rows[:, 0]), np.ones(self.size)
        self.centre[peaks.group[first]], self.width[peaks.group[first]] = peaks.x[first, 1], width[first].max(axis=1)
        self.peaks = padded(peaks.x[:, 1], peaks.group, self.size)
        steps = np.where(first[:, None] | (_OUTWARD < 100), _OUTWARD, np.nan)
        around = peaks.x[:, 1:2] + np.concatenate([-width[:, :1] * steps, width[:, 1:] * steps], axis=1)
        toward = [bound[:, None] + (self.centre - bound)[:, None] * _TO_BOUND for bound in (line.lower, line.upper)]
        self.edges = line.table(
            self.peaks, padded(around, peaks.group, self.size).reshape(self.size, -1), line.kinks, *toward
        )
        # Three points at each end give the power of the tail, and with it the mass beyond floating point.
        bounds, ends = np.stack([line.lower, line.upper], axis=1), np.stack(line.ends, axis=1)
        away = np.abs(ends - self.centre[:, None])
        at_bound = np.abs(bounds - ends) <= away + 1e-6 * np.abs(ends) + 1e-9
        # An improper density peaks at the end itself.
        middle = np.where(away > np.abs(ends) / 2, self.centre[:, None], line.clip(np.zeros((1, 2)), rows))
        anchor = np.where(at_bound, bounds, middle)[..., None]
        ratio = np.where(at_bound, 8.0, np.where(np.abs(ends - anchor[..., 0]) > 1e5 * self.width[:, None], 0.1, 0.8))
        self.probes = line.clip(anchor + (ends[..., None] - anchor) * ratio[..., None] ** np.arange(3), rows[..., None])
        self.probes[at_bound & line.discrete] = np.nan
        self._probe_gaps = np.log(np.abs(self.probes - anchor))
        values = line(np.concatenate([self.edges, self.probes.reshape(self.size, -1)], axis=1), rows)
        self._edge_logs, self._probe_logs = values[:, :-6], values[:, -6:].reshape(self.probes.shape)
        self._probe_logs[self._probe_logs == np.inf] = -np.inf

    def _live(self, weight: Weight | None) -> Array:
        """Which intervals between edges may matter, judged at their ends: no peak lies inside one."""
        lengths = np.diff(self.edges, axis=1)
        beside = np.pad(lengths, ((0, 0), (1, 1)), constant_values=np.nan)
        logs = self._edge_logs - self.log_total[:, None]
        if weight is not None:
            logs = weighted(
                logs + np.log(self.width)[:, None],
                weight(np.fmin(self.edges, self.line.ends[1][:, None]), np.arange(self.size)[:, None])[0],
            )
        room = (
            np.fmin(self.edges - self.line.lower[:, None], self.line.upper[:, None] - self.edges) + self.line.discrete
        )
        gaps = np.fmin(np.abs(self.edges - self.centre[:, None]) + self.width[:, None], room)
        shortest = np.fmin(gaps, np.fmin(beside[:, 1:], beside[:, :-1]))
        top = np.fmax.reduce(np.where(np.isfinite(logs), logs + np.log(shortest), -np.inf), axis=1, keepdims=True)
        matters = ~(logs + np.log(gaps) < top - NEGLIGIBLE + 5) & (logs != -np.inf)
        return (matters[:, 1:] | matters[:, :-1]) & ~np.isnan(lengths)

    def _beyond(self, weight: Weight | None) -> tuple[Array, Array, Array, Array]:
        """For each end: the log size of the integrand, its sign, and two estimates of the rate at which it falls."""
        logs, sign = self._probe_logs - self.log_total[:, None, None], np.ones(1)
        step = np.diff(self._probe_logs, axis=2) + np.diff(self._probe_gaps, axis=2)
        if weight is not None:
            log_size, sign = weight(
                np.nan_to_num(self.probes, nan=self.centre[:, None, None]), np.arange(self.size)[:, None, None]
            )
            logs, step = weighted(logs, log_size), step + np.diff(log_size, axis=2)
        rates = step / np.abs(np.diff(self._probe_gaps, axis=2))
        sign = np.broadcast_to(sign, logs.shape)
        return (
            np.nan_to_num(logs[..., 0] + self._probe_gaps[..., 0], nan=-np.inf, posinf=np.inf, neginf=-np.inf),
            sign[..., 0],
            rates[..., 0],
            rates[..., 1],
        )

    @np.errstate(all="ignore")
    def integral(self, weight: Weight | None, breaks: Array | None = None) -> Integral:
        """The integral of a weight against each density. ``breaks`` has a row of known corners for each group."""
        logs, sign, rate, other_rate = self._beyond(weight)
        typical = np.fmax.reduce(np.where(self.edges == self.centre[:, None], self._edge_logs, np.nan), axis=1)
        typical += np.log(self.width) - self.log_total
        if weight is not None:
            typical += np.fmax.reduce(
                weight(
                    self.line.clip(
                        self.centre[:, None] + self.width[:, None] * [-0.9, 1.1], np.arange(self.size)[:, None]
                    ),
                    np.arange(self.size)[:, None],
                )[0],
                axis=1,
            )
        # The slowest fall that can be told from none, as in the pole of a Gamma(0.001, 0.001) prior.
        level = np.clip(3 * np.nan_to_num(np.abs(rate - other_rate)), 1e-4 if self.line.costly else 1e-7, 1e-3)
        rises = (
            (logs > np.minimum(typical, 0 if weight else np.inf)[:, None] - 300) & (logs > -np.inf) & ~(rate > level)
        )
        # A rise that is bending over may yet fall: that is a limit of floating point, and not a divergence.
        diverges = rises & ~(rate > other_rate + 0.05 + 0.1 * np.abs(rate))
        sums = self._sums(weight, breaks, ~diverges.any(axis=1))
        ends = np.where(rate > level, np.exp(logs - sums.shift[:, None]), 0.0)
        rest = np.nan_to_num(ends / rate)
        doubt = np.nan_to_num(np.abs(rest - ends / np.maximum(other_rate, level)))
        doubt += np.where(rises & ~diverges, 10 * np.exp(logs - sums.shift[:, None]), 0)
        if weight is None:
            self._rest = rest / (sums.size + rest.sum(axis=1))[:, None]
        value = sums.value + (rest * sign).sum(axis=1)
        value = np.where(diverges.any(axis=1), np.where(diverges, sign * np.inf, 0).sum(axis=1), value)
        value = np.where(sums.shift == np.inf, np.sign(sums.value) * np.inf, value)
        error = sums.error + doubt.sum(axis=1)
        shift = np.where(np.isfinite(sums.shift), sums.shift, 0.0)
        return Integral(shift, value, error, sums.size + rest.sum(axis=1), diverges)

    @property
    def grain(self) -> Array:
        """The spacing of floating-point numbers as a part of the width: no result can be finer."""
        return EPSILON * np.abs(self.centre) / self.width

    def _find(self, cumulative: Array, first: Array, last: Array, target: Array) -> Array:
        """Within each range of a rising array, the first position that reaches the target."""
        first, last = first.copy(), last.copy()
        while (open_ := first < last).any():
            middle = (first + last) // 2
            short = cumulative[middle] < target
            first, last = np.where(open_ & short, middle + 1, first), np.where(open_ & ~short, middle, last)
        return first

    def _index(self, group: Array, mass: Array) -> tuple[Array, Array, Array]:
        """For items sorted by group: each group's first and last item, and the mass up to and with each item."""
        counts = np.bincount(group, minlength=self.size)
        rank = np.arange(len(group)) - np.repeat(np.cumsum(counts) - counts, counts)
        table = np.zeros((self.size, counts.max(initial=0)))
        table[group, rank] = mass
        cumulative = self._rest[group, 0] + np.cumsum(table, axis=1)[group, rank]
        return np.minimum(np.cumsum(counts) - counts, len(group) - 1), np.maximum(np.cumsum(counts) - 1, 0), cumulative

    @abstractmethod
    def _fill(self) -> None: ...

    @abstractmethod
    def _normalise(self) -> None: ...

    @abstractmethod
    def _sums(self, weight: Weight | None, breaks: Array | None, wanted: Array) -> Sums: ...

    @abstractmethod
    def cdf(self, x: Array, group: Array) -> Array:
        """For flat arrays."""

    @abstractmethod
    def quantile(self, q: Array, group: Array) -> Array:
        """For flat arrays."""

    def draw(self, q: Array, group: Array) -> Array:
        """Quantiles that are good enough for draws, to about 1e-5 sd, and many times faster."""
        return self.quantile(q, group)

    @np.errstate(all="ignore")
    def logpdf(self, x: Array, group: Array) -> Array:
        """For flat arrays."""
        return self.line(x, group) - self.log_total[group]


class _Continuous(Table):
    def _fill(self) -> None:
        self._filled = self._live(None)
        self.panels = self._evaluate(self.line, self._filled)

    def _evaluate(self, line: Line, intervals: Array) -> Panels:
        group, place = np.nonzero(intervals)
        anchors = np.stack([line.lower, line.upper, self.centre], axis=1)[group]
        return quadrature.evaluate(line, group, spans(self.edges[group, place], self.edges[group, place + 1], anchors))

    def _normalise(self) -> None:
        panels = quadrature.normalised(self.panels, self.log_total)
        self.panels = panels[np.lexsort((along(panels.span, np.full(1, 0.5))[:, 0], panels.group))]
        self._normal = replace(self.line, curve=lambda x, group: self.line.curve(x, group) - self.log_total[group])
        self._tails = self.panels[np.zeros(0, int)]

    def _sums(self, weight: Weight | None, breaks: Array | None, wanted: Array) -> Sums:
        if weight is None:
            self.panels, sums = quadrature.refine(self.line, self.panels[wanted[self.panels.group]], self.tolerance)
            return sums
        if (needed := self._live(weight) & ~self._filled & wanted[:, None]).any():
            self._filled |= needed
            self._tails = Panels.join([self._tails, self._evaluate(self._normal, needed)])
        panels = Panels.join([self.panels, self._tails])
        panels = panels[wanted[panels.group]]
        for column in () if breaks is None else breaks.T:
            start, stop = along(panels.span, np.array([0.0, 1.0])).T
            x = column[panels.group]
            at = fraction(panels.span, x)
            within = (start < x) & (x < stop) & (at > 1e-12) & (at < 1 - 1e-12)
            panels = Panels.join([panels[~within], panels[within].cut(self._normal, self.tolerance, at[within])])
        return quadrature.refine(self._normal, panels, self.tolerance, weight)[1]

    @cached_property
    def _lookup(self) -> tuple[Array, Array, Array, Array, Array]:
        """Each group's first and last panel; each panel's CDF at its end, and its series for the CDF and density."""
        density = np.exp(self.panels.logs)
        integral = density @ quadrature.TO_INTEGRAL
        first, last, cumulative = self._index(self.panels.group, integral.sum(axis=1))
        integral[:, 0] += cumulative - integral.sum(axis=1)
        return first, last, cumulative, integral, density @ quadrature.TO_SERIES

    def _place(self, x: Array, group: Array) -> tuple[Array, Array, Array]:
        """The panel of each point, how far along it the point is, and whether it is inside."""
        first, last = self._lookup[:2]
        starts, stops = along(self.panels.span, np.array([0.0, 1.0])).T
        panel = self._find(stops, first[group], last[group], x)
        nearest = np.clip(x, starts[panel], stops[panel])
        return panel, np.clip(fraction(self.panels.span[panel], nearest), 0, 1), nearest == x

    @np.errstate(all="ignore")
    def cdf(self, x: Array, group: Array) -> Array:
        panel, t, _ = self._place(x, group)
        return np.clip(series_at(self._lookup[3][panel], t), 0, 1)

    @np.errstate(all="ignore")
    def logpdf(self, x: Array, group: Array) -> Array:
        if not self.line.costly:
            return super().logpdf(x, group)
        panel, t, inside = self._place(x, group)
        series = self.panels.logs @ quadrature.TO_SERIES
        smooth = np.abs(series[:, -2:]).sum(axis=1) < 1e-4
        logs = np.where(
            smooth[panel], series_at(series[panel], t), np.log(series_at(self._lookup[4][panel], t).clip(1e-300))
        )
        logs -= quadrature.log_stretch(self.panels.span[panel], x[:, None])[:, 0]
        logs[~inside] = super().logpdf(x[~inside], group[~inside])
        return logs

    @cached_property
    def _cells(self) -> tuple[Array, Array]:
        """At even steps along each panel: the group plus the CDF, which rises throughout, and the density."""
        t = np.linspace(-1, 1, _CELLS + 1)
        cdf, density = (series @ chebvander(t, series.shape[1] - 1).T for series in self._lookup[3:])
        return np.maximum.accumulate((cdf.clip(0, 1) + self.panels.group[:, None]).ravel()), density.clip(
            1e-300
        ).ravel()

    @np.errstate(all="ignore")
    def draw(self, q: Array, group: Array) -> Array:
        keys, density = self._cells
        first, last = ((_CELLS + 1) * end[group] for end in self._lookup[:2])
        cell = np.clip(np.searchsorted(keys, q + group) - 1, first, last + _CELLS - 1)
        share = np.clip(np.nan_to_num((q + group - keys[cell]) / (keys[cell + 1] - keys[cell])), 0, 1)
        # Within a cell the density is taken as a straight line.
        left, right = (
            density[cell] / (density[cell] + density[cell + 1]),
            density[cell + 1] / (density[cell] + density[cell + 1]),
        )
        within = np.nan_to_num(share / (left + np.sqrt(left**2 + share * (right - left))))
        panel, place = np.divmod(cell, _CELLS + 1)
        return self.line.clip(
            along(self.panels.span[panel], np.minimum((place + within) / _CELLS, 1)[:, None])[:, 0], group
        )

    @np.errstate(all="ignore")
    def quantile(self, q: Array, group: Array) -> Array:
        first, last, cumulative, integral, series = self._lookup
        panel = self._find(cumulative, first[group], last[group], q)
        integral, series = integral[panel], series[panel]
        t, low, high = np.full(len(q), 0.5), np.zeros(len(q)), np.ones(len(q))
        active = np.arange(len(q))
        for _ in range(60):
            now = t[active]
            excess = series_at(integral[active], now) - q[active]
            low[active], high[active] = np.where(excess < 0, now, low[active]), np.where(excess < 0, high[active], now)
            newton = now - excess / series_at(series[active], now)
            safe = (newton >= low[active]) & (newton <= high[active])
            t[active] = np.where(safe, newton, (low[active] + high[active]) / 2)
            active = active[np.abs(t[active] - now) > np.where(safe, 1e-8, 1e-14)]
            if not len(active):
                break
        return self.line.clip(along(self.panels.span[panel], t[:, None])[:, 0], group)


class _Discrete(Table):
    """Sums over integers. In an interval too long for that, each visited value stands for its neighbours."""

    def _fill(self) -> None:
        self._filled = self._live(None)
        self._only = np.flatnonzero(np.isnan(self.edges[:, 1:]).all(axis=1))
        self.group, self.x, self.count, self.logs = self._evaluate(self._filled, self._only)

    def _evaluate(self, intervals: Array, single: Array) -> tuple[Array, Array, Array, Array]:
        group, place = np.nonzero(intervals)
        start, stop = self.edges[group, place], self.edges[group, place + 1]
        stop = stop + (stop == self.line.ends[1][group])
        group, start, stop = (
            np.append(a, b)
            for a, b in ((group, single), (start, self.edges[single, 0]), (stop, self.edges[single, 0] + 1))
        )
        visits = np.minimum(stop - start, max(MOST_ATOMS // (4 * self.size), 4096)).astype(int)
        interval = np.repeat(np.arange(len(group)), visits)
        rank = np.arange(len(interval)) - np.repeat(np.cumsum(visits) - visits, visits)
        span = spans(start, stop, self.centre[group, None] + 0.5)[interval]
        cell = np.rint(along(span, (rank[:, None] + [0, 1]) / visits[interval, None]))
        cell = np.where((stop - start == visits)[interval, None], (start[interval] + rank)[:, None] + [0, 1], cell)
        used = cell[:, 1] > cell[:, 0]
        group, count = group[interval][used], np.diff(cell[used])[:, 0]
        x = cell[used, 0] + (count - 1) // 2
        logs = self.line(x, group)
        even = count % 2 == 0
        logs[even] = np.logaddexp(logs[even], self.line(x[even] + 1, group[even])) - np.log(2)
        return group, x, count, logs + np.log(count)

    def _normalise(self) -> None:
        order = np.lexsort((self.x, self.group))
        self.group, self.x, self.count, self.logs = (a[order] for a in (self.group, self.x, self.count, self.logs))
        self._lookup = self._index(self.group, np.exp(self.logs - self.log_total[self.group]))

    def _sums(self, weight: Weight | None, breaks: Array | None, wanted: Array) -> Sums:
        if weight is not None and (needed := self._live(weight) & ~self._filled & wanted[:, None]).any():
            self._filled |= needed
            known = (self.group, self.x, self.count, self.logs)
            more = self._evaluate(needed, np.zeros(0, int))
            self.group, self.x, self.count, self.logs = map(np.concatenate, zip(known, more, strict=True))
            self._normalise()
        logs, sign = self.logs - self.log_total[self.group], np.ones(1)
        if weight is not None:
            log_size, sign = weight(self.x, self.group)
            logs = weighted(logs, log_size)
        shift = group_max(logs, self.group, self.size)
        sizes = np.where(logs == shift[self.group], logs > -np.inf, np.exp(logs - shift[self.group]))
        stride = (self.count - 1) / (np.abs(self.x - self.centre[self.group]) + self.width[self.group])
        parts = (sizes * sign, sizes, sizes * (stride**2 + stride / self.count + 8 * EPSILON))
        return Sums(shift, *(np.bincount(self.group, part, self.size) for part in parts))

    def cdf(self, x: Array, group: Array) -> Array:
        first, last, cumulative = self._lookup
        atom = self._find(self.x, first[group], last[group], np.floor(x) + 1)
        atom = np.where(self.x[atom] <= x, atom, atom - 1)
        return np.where(atom < first[group], 0.0, np.minimum(cumulative[atom], 1.0))

    def quantile(self, q: Array, group: Array) -> Array:
        first, last, cumulative = self._lookup
        return self.x[self._find(cumulative, first[group], last[group], q - 1e-12)]


@np.errstate(all="ignore")
def tabulate(line: Line, tolerance: float = 1e-11) -> Table:
    return (_Discrete if line.discrete else _Continuous)(line, tolerance)
