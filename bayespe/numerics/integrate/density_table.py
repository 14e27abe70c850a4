"""Integrates log densities of one variable, and keeps what CDFs, quantiles and expectations need."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bayespe.numbers import EPSILON, Array
from bayespe.numerics.integrate.panels import Sums, Weight, weighted
from bayespe.numerics.line import Curve, Line, finite_or, padded, ranks
from bayespe.numerics.optimise.univariate import NEGLIGIBLE, heavy_peaks

_OUTWARD = np.array([3.0, 9.0, 40.0, 1e3, 1e6, 1e12, 1e24, 1e48])
_TO_BOUND = np.array([0.05, 1e-3, 1e-8, 1e-20, 1e-50])
#: The slowest fall of a tail, as a power, that can be told from none. The pole of a Gamma(0.001, 0.001) prior has the
#: last; the others are what rounding leaves of a density that is computed directly, or is itself an integral.
_SLOWEST_FALL, _SLOWEST_COSTLY_FALL, _SURE_FALL = 1e-7, 1e-4, 1e-3
#: A tail this far below the typical integrand, in logs, adds nothing over all of floating point even if it is level.
_IGNORED_TAIL = 300
#: A tail whose power steepens by this much, and a tenth of itself, between two probes is bending over.
_BENDING = 0.05
#: Where a weight overflows, the integral is only known from below. It is this many times more if the weight grows
#: within 0.1% as fast as the density falls.
_OVERFLOW_DOUBT = 1e3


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
        self.log_total, self._rows = np.zeros(self.size), np.arange(self.size)[:, None]
        self._locate()
        self._filled = self._live(None)
        if line.costly:  # Each batch has its overhead, and the mean is nearly always wanted.
            self._filled |= self._live(lambda x, _: (np.log(np.abs(x)), np.ones(1)))
        self._fill()
        total = self.integral(None)
        self.diverges, self.error = total.diverges, total.relative_error
        self.log_total = np.where(self.diverges.any(axis=1), np.inf, total.shift + np.log(total.value))
        self._normalise()

    def _locate(self) -> None:
        """Cut each line at its peaks and kinks, and at growing distances from its peaks and bounds."""
        line, rows = self.line, self._rows
        peaks, width = heavy_peaks(line)
        first = ranks(peaks.group, self.size) == 0
        self.centre, self.width = line.clip(np.zeros(self.size), rows[:, 0]), np.ones(self.size)
        self.centre[peaks.group[first]], self.width[peaks.group[first]] = peaks.x[first, 1], width[first].max(axis=1)
        self.peaks = padded(peaks.x[:, 1], peaks.group, self.size)
        steps = np.where(first[:, None] | (_OUTWARD < 100), _OUTWARD, np.nan)
        around = peaks.x[:, 1:2] + np.concatenate([-width[:, :1] * steps, width[:, 1:] * steps], axis=1)
        toward = [bound[:, None] + (self.centre - bound)[:, None] * _TO_BOUND for bound in (line.lower, line.upper)]
        around = padded(around, peaks.group, self.size).reshape(self.size, -1)
        self.edges = line.points(self.peaks, around, line.kinks, *toward)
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
            log_size = weight(np.fmin(self.edges, self.line.ends[1][:, None]), self._rows)[0]
            logs = weighted(logs + np.log(self.width)[:, None], log_size)
        room = np.fmin(self.edges - self.line.lower[:, None], self.line.upper[:, None] - self.edges)
        gaps = np.fmin(np.abs(self.edges - self.centre[:, None]) + self.width[:, None], room + self.line.discrete)
        shortest = np.fmin(gaps, np.fmin(beside[:, 1:], beside[:, :-1]))
        top = np.fmax.reduce(np.where(np.isfinite(logs), logs + np.log(shortest), -np.inf), axis=1, keepdims=True)
        matters = ~(logs + np.log(gaps) < top - NEGLIGIBLE + 5) & (logs != -np.inf)
        return (matters[:, 1:] | matters[:, :-1]) & ~np.isnan(lengths)

    def _newly_live(self, weight: Weight, wanted: Array) -> Array:
        """The intervals that only this weight makes matter. The caller fills them."""
        needed = self._live(weight) & ~self._filled & wanted[:, None]
        self._filled |= needed
        return needed

    def _beyond(self, weight: Weight | None) -> tuple[Array, Array, Array, Array]:
        """For each end: the log size of the integrand, its sign, and two estimates of the rate at which it falls."""
        logs, sign = self._probe_logs - self.log_total[:, None, None], np.ones(1)
        step = np.diff(self._probe_logs, axis=2) + np.diff(self._probe_gaps, axis=2)
        if weight is not None:
            log_size, sign = weight(finite_or(self.probes, self.centre[:, None, None]), self._rows[..., None])
            logs, step = weighted(logs, log_size, overflow=-np.inf), step + np.diff(log_size, axis=2)
        rates = step / np.abs(np.diff(self._probe_gaps, axis=2))
        at_end = np.fmax(logs[..., 0] + self._probe_gaps[..., 0], -np.inf)
        return at_end, np.broadcast_to(sign, logs.shape)[..., 0], rates[..., 0], rates[..., 1]

    @np.errstate(all="ignore")
    def integral(self, weight: Weight | None, breaks: Array | None = None) -> Integral:
        """The integral of a weight against each density. ``breaks`` has a row of known corners for each group."""
        logs, sign, rate, other_rate = self._beyond(weight)
        typical = np.fmax.reduce(np.where(self.edges == self.centre[:, None], self._edge_logs, np.nan), axis=1)
        typical += np.log(self.width) - self.log_total
        if weight is not None:
            beside = self.line.clip(self.centre[:, None] + self.width[:, None] * [-0.9, 1.1], self._rows)
            typical = np.minimum(typical + np.fmax.reduce(weight(beside, self._rows)[0], axis=1), 0)
        slowest = _SLOWEST_COSTLY_FALL if self.line.costly else _SLOWEST_FALL
        level = np.minimum(np.fmax(3 * np.abs(rate - other_rate), slowest), _SURE_FALL)
        rises = (logs > typical[:, None] - _IGNORED_TAIL) & (logs > -np.inf) & ~(rate > level)
        # A rise that is bending over may yet fall: that is a limit of floating point, and not a divergence.
        diverges = rises & ~(rate > other_rate + _BENDING + 0.1 * np.abs(rate))
        sums = self._sums(weight, breaks, ~diverges.any(axis=1))
        ends = np.where(rate > level, np.exp(logs - sums.shift[:, None]), 0.0)
        rest = np.nan_to_num(ends / rate)
        doubt = np.nan_to_num(np.abs(rest - ends / np.maximum(other_rate, level)))
        doubt += np.where(rises & ~diverges, 10 * np.exp(logs - sums.shift[:, None]), 0)
        if weight is None:
            self._rest = rest / (sums.size + rest.sum(axis=1))[:, None]
        value = sums.value + (rest * sign).sum(axis=1)
        value = np.where(diverges.any(axis=1), np.where(diverges, sign * np.inf, 0).sum(axis=1), value)
        infinite = sums.shift == np.inf
        value = np.where(infinite, np.sign(sums.value) * np.inf, value)
        error = sums.error + doubt.sum(axis=1) + _OVERFLOW_DOUBT * sums.overflow
        if weight is not None and infinite.any():
            unknown = infinite & self._falls_to_overflow(weight)
            value, error = np.where(unknown, 0.0, value), np.where(unknown, np.inf, error)
        shift = np.where(np.isfinite(sums.shift), sums.shift, 0.0)
        return Integral(shift, value, error, sums.size + rest.sum(axis=1), diverges)

    def _falls_to_overflow(self, weight: Weight) -> Array:
        """Whether a weight is infinite only far out, beside an integrand that falls. The integral may be finite."""
        log_size = weight(finite_or(self.edges, self.centre[:, None]), self._rows)[0]
        logs, infinite = self._edge_logs - self.log_total[:, None], log_size == np.inf
        mass = finite_or(logs + log_size + np.log(np.abs(self.edges - self.centre[:, None])), -np.inf)
        padding = np.pad(infinite, ((0, 0), (1, 1)))
        beside = np.where(padding[:, 2:] | padding[:, :-2], mass, -np.inf).max(axis=1)
        far = infinite.any(axis=1) & ~(infinite & (logs > -_IGNORED_TAIL)).any(axis=1)
        return far & np.isfinite(beside) & (beside < mass.max(axis=1))

    def cancels(self, log_weight: Curve) -> Array:
        """Whether a weight grows just as the density falls, so far out that rounding is all that is left of both."""
        with np.errstate(all="ignore"):
            ratio = log_weight(finite_or(self.edges, self.centre[:, None]), self._rows) / self._edge_logs
        return ((self._edge_logs < -1e9) & (np.abs(ratio + 1) < 1e-7)).any(axis=1)

    def beyond(self, q: float) -> Array:
        """Whether a quantile lies beyond the lower end of what was integrated, and beyond the upper."""
        return self._rest > [q, 1 - q]

    @property
    def grain(self) -> Array:
        """The spacing of floating-point numbers as a part of the width: no result can be finer."""
        return EPSILON * np.abs(self.centre) / self.width

    def _index(self, group: Array, mass: Array) -> None:
        """For items sorted by group, notes each group's first and last, and the mass up to and with each item."""
        first, after = (np.searchsorted(group, self._rows[:, 0], side) for side in ("left", "right"))
        self._group, self._first, self._last = group, np.minimum(first, len(group) - 1), np.maximum(after - 1, 0)
        table = np.cumsum(padded(mass, group, self.size), axis=1)
        self._cumulative = self._rest[group, 0] + table[group, np.arange(len(group)) - first[group]]

    def _find(self, rising: Array, target: Array, group: Array) -> Array:
        """In each group the first item that reaches the target, or else the last."""
        first, last = self._first[group], self._last[group]
        while (open_ := first < last).any():
            middle = (first + last) // 2
            short = rising[middle] < target
            first, last = np.where(open_ & short, middle + 1, first), np.where(open_ & ~short, middle, last)
        return first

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
