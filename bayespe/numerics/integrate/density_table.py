"""Integrates log densities of one variable, and keeps what CDFs, quantiles and expectations need."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bayespe.numbers import EPSILON, Array
from bayespe.numerics.integrate.panels import Sums, Weight, weighted
from bayespe.numerics.line import Line, padded, ranks
from bayespe.numerics.optimise.univariate import NEGLIGIBLE, heavy_peaks

_OUTWARD = np.array([3.0, 9.0, 40.0, 1e3, 1e6, 1e12, 1e24, 1e48])
_TO_BOUND = np.array([0.05, 1e-3, 1e-8, 1e-20, 1e-50])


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


class DensityTable(ABC):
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
        self.edges = line.points(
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
                np.where(np.isnan(self.probes), self.centre[:, None, None], np.nan_to_num(self.probes)),
                np.arange(self.size)[:, None, None],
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
