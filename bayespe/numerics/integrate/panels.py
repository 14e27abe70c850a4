"""Adaptive Chebyshev quadrature of log densities.

SciPy's integrators return only totals, one problem at a time or with shared nodes. A posterior needs thousands of
problems with nodes of their own, and the panels kept for CDFs, quantiles and further expectations.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from bayespe.numbers import EPSILON, Array
from bayespe.numerics.line import Line, along, finite_or, group_max
from bayespe.numerics.rows import Rows

#: ``g(x, group)`` as the log of its size, and its sign.
type Weight = Callable[[Array, Array], tuple[Array, Array]]

ORDER = 17
# The end nodes sit just inside, so that a step at an edge belongs to neither panel.
_NODES = -np.cos(np.pi * np.arange(ORDER) / (ORDER - 1)) * (1 - 1e-11)
FRACTIONS = (_NODES + 1) / 2
TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, ORDER - 1)).T
TO_INTEGRAL = chebyshev.chebint(TO_SERIES, lbnd=-1, scl=0.5, axis=1)
WEIGHTS = TO_INTEGRAL.sum(axis=1)
_HALVES = [TO_SERIES @ chebyshev.chebvander((_NODES + side) / 2, ORDER - 1).T for side in (-1, 1)]
MOST_PANELS = 6000
_LOG_LARGEST = np.log(np.finfo(float).max)


def series_at(series: Array, t: Array) -> Array:
    """Each row's Chebyshev series at fractions ``t`` of its panel."""
    return chebyshev.chebval(
        2 * t - 1, np.ascontiguousarray(series.T).reshape(series.shape[::-1] + (1,) * (t.ndim - 1)), tensor=False
    )


@dataclass(frozen=True, slots=True, eq=False)
class Panels(Rows):
    """Intervals, with the log of density times dx/dt at their nodes."""

    group: Array
    span: Array
    logs: Array

    @property
    def x(self) -> Array:
        return along(self.span, FRACTIONS)

    @property
    def ends(self) -> Array:
        return along(self.span, np.array([0.0, 1.0])).T

    def cut(self, line: Line, tolerance: float, at: Array | None = None) -> "Panels":
        """The two parts of each panel. Where its log density is already a polynomial, nothing is evaluated."""
        start, stop = self.span[:, 2], self.span[:, 3]
        middle = start + (stop - start) * (0.5 if at is None else at)
        left, right = self.span.copy(), self.span.copy()
        left[:, 3] = right[:, 2] = middle
        base = self.logs[:, ORDER // 2, None]
        series = (self.logs - base) @ TO_SERIES
        if at is None:
            logs = np.concatenate([(self.logs - base) @ half + base - np.log(2) for half in _HALVES])
        else:
            at = at[:, None]
            logs = np.concatenate([series_at(series, first + size * FRACTIONS) + base + np.log(size)
                                   for first, size in ((0, at), (at, 1 - at))])  # fmt: skip
        parts = Panels(np.tile(self.group, 2), np.concatenate([left, right]), logs)
        rough = np.tile(~(np.abs(series[:, -2:]).sum(axis=1) < tolerance), 2)
        parts.logs[rough] = evaluate(line, parts.group[rough], parts.span[rough]).logs
        return parts


def log_stretch(span: Array, x: Array) -> Array:
    """log dx/dt, taken at x as it was rounded."""
    anchor, sign, start, stop = span.T[..., None]
    return np.log(np.abs(stop - start) * np.where(sign == 0, 1.0, np.abs(x - anchor)))


def evaluate(line: Line, group: Array, span: Array) -> Panels:
    x = along(span, FRACTIONS)
    logs = line(x, group[:, None]) + log_stretch(span, x)
    return Panels(group, span, finite_or(logs, -np.inf))


@dataclass(frozen=True, slots=True, eq=False)
class Sums:
    """For each group an integral, the integral of the absolute value and the error, all times exp(-shift)."""

    shift: Array
    value: Array
    size: Array
    error: Array
    #: The part of the size from where the weight overflows, and is counted as the largest number that there is.
    overflow: Array

    @classmethod
    def of(cls, logs: Array, parts: Array, group: Array, size: int) -> tuple["Sums", Array]:
        """Adds up four columns that are each times exp(logs). Also gives the factor that each row got."""
        shift = group_max(logs, group, size)
        scale = np.where(logs == shift[group], logs > -np.inf, np.exp(logs - shift[group]))
        return cls(shift, *(np.bincount(group, scale * part, size) for part in parts.T)), scale


def _measure(panels: Panels, weight: Weight | None) -> Array:
    """Rows of a log scale and the four columns of Sums."""
    logs, log_size, sign = panels.logs, np.zeros(1), np.ones(1)
    if weight is not None:
        log_size, sign = weight(panels.x, panels.group[:, None])
        logs = weighted(logs, log_size)
    top = logs.max(axis=1, initial=-np.inf)
    sizes = np.where(logs == top[:, None], 1.0, np.exp(logs - top[:, None]))
    values = sizes * sign
    error, overflow = np.abs(values @ TO_SERIES[:, -2:]).sum(axis=1), (sizes * (log_size == np.inf)) @ WEIGHTS
    return np.stack([top, values @ WEIGHTS, sizes @ WEIGHTS, error, overflow], axis=1)


def weighted(logs: Array, log_size: Array, overflow: float = _LOG_LARGEST) -> Array:
    """log(p |g|) for a normalised p. Where p is next to nothing, an infinite g is an overflow and a NaN is ignored."""
    log_size = np.where((log_size == np.inf) & (logs < -700), overflow, log_size)
    return np.where((np.isnan(log_size) & (logs < -40)) | (logs == -np.inf), -np.inf, logs + log_size)


def refine(line: Line, panels: Panels, tolerance: float, weight: Weight | None = None) -> tuple[Panels, Sums]:
    """Halve panels until the error of each is a small part of its group's integral."""
    size = len(line)
    parts, measures = [panels], [_measure(panels, weight)]
    open_ = np.ones(len(panels.group), bool)
    for _ in range(80):
        panels, measure = parts[-1], measures[-1]
        group, every = np.concatenate([part.group for part in parts]), np.concatenate(measures)
        sums, scale = Sums.of(every[:, 0], every[:, 1:], group, size)
        own = scale[len(scale) - len(panels.group) :] * measure[:, 3]
        able = np.isfinite(sums.shift) & (
            np.bincount(group, minlength=size) < MOST_PANELS // (20 if line.costly else 1)
        )
        able &= len(group) < 2**17 + 100 * size  # Bounds the memory, where many groups never settle.
        split = open_ & able[panels.group] & (own > tolerance * sums.size[panels.group])
        if not split.any():
            break
        parents = panels[split]
        children = parents.cut(line, tolerance)
        parts[-1], measures[-1] = panels[~split], measure[~split]
        parts.append(children)
        measures.append(_measure(children, weight))
        open_ = np.tile(~_is_noise(parents, measure[split], measures[-1], 1e-4 if line.costly else 1e-5), 2)
    return Panels.join(parts), sums


def _is_noise(parents: Panels, before: Array, after: Array, small: float) -> Array:
    """Whether halving left a small relative error on both sides; at a corner one side comes out clean."""
    relative = before[:, 3] / before[:, 2]
    left, right = (after[:, 3] / after[:, 2]).reshape(2, -1)
    first, last = parents.ends
    grain = 8 * EPSILON * np.abs(first) / np.abs(last - first)
    return ((np.minimum(left, right) > relative / 8) & (relative < np.maximum(small, 8 * grain))) | ~(grain < 0.1)
