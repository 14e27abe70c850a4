"""Finds the peaks of functions of one variable, at any scale and without derivatives."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from bayespe.numbers import EPSILON, Array, Numbers, Status
from bayespe.numerics.line import Line, along, finite_or, group_max, leader_of, leaders, log_jacobian, padded, spans
from bayespe.numerics.rows import Rows

_QUARTERS = np.array([0.25, 0.5, 0.75])
#: A peak this far below the highest, in log mass, does not matter.
NEGLIGIBLE = 40.0
#: A dip in the log density of this much parts a peak from a bound. It is far above rounding, and below any real dip.
_VALLEY = 1e-6
#: The least rise of the log density, over a 16-fold approach to a bound, that is a pole: a power of 0.0004.
_POLE_RISE = 1e-3
#: Equal peaks closer than this part of their width are one peak, found twice.
_SAME_PEAK = 0.01
#: Noise turns at six of nine points, and a wave that the grid follows at three or fewer. Smaller swings are rounding.
_TURNS, _WINDOW, _SWING = 4, 9, 0.5
#: A rough curve is scanned at up to this many points for each unit of its line's density.
_MOST_POINTS = 4096


@dataclass(frozen=True, slots=True, eq=False)
class Brackets(Rows):
    """For each peak its group, and three points with their values, the highest in the middle."""

    group: Array
    x: Array
    value: Array

    @property
    def drops(self) -> Array:
        return self.value[:, 1:2] - self.value[:, ::2]


def noise(value: Array) -> Array:
    """Differences below this are rounding."""
    return 1e-10 + 1e-13 * np.abs(finite_or(value, 0))


def _resolved(line: Line) -> tuple[Array, Array]:
    """The line's grid and the values there, with its steps halved wherever the curve is rough, as for a frequency."""
    rows, grid = np.arange(len(line))[:, None], line.grid()
    values = _hints_first(line, grid) if line.costly and not line.density else line(grid, rows)
    while not line.costly and line.density and (rough := _rough_steps(values)).any():
        middles = line.clip((grid[:, 1:] + grid[:, :-1]) / 2, rows)
        rough &= (middles > grid[:, :-1]) & (middles < grid[:, 1:])
        rough &= (~np.isnan(grid)).sum(axis=1, keepdims=True) < _MOST_POINTS * line.density
        if not rough.any():
            break
        fresh = padded(middles[rough], np.nonzero(rough)[0], len(line))
        grid, values = np.hstack([grid, fresh]), np.hstack([values, line(fresh, rows)])
        order = np.argsort(grid, axis=1)[:, : (~np.isnan(grid)).sum(axis=1).max()]
        grid, values = grid[rows, order], values[rows, order]
    return grid, values


def _hints_first(line: Line, grid: Array) -> Array:
    """The ends of a line are the hardest points to compute, so they are left out while the hints enclose a peak."""
    rows, at_end = np.arange(len(line))[:, None], (grid == line.ends[0][:, None]) | (grid == line.ends[1][:, None])
    values = line(np.where(at_end, np.nan, grid), rows)
    best = values.argmax(axis=1)[:, None]
    open_ = at_end[rows, np.clip(best + [-1, 0, 1], 0, grid.shape[1] - 1)].any(axis=1, keepdims=True)
    return np.maximum(values, line(np.where(at_end & open_, grid, np.nan), rows))


def _rough_steps(values: Array) -> Array:
    """The steps around which the curve turns at most of the points, so that a peak may well lie between two of them."""
    step = np.diff(finite_or(values, np.nan), axis=1)
    turns = (step[:, 1:] * step[:, :-1] < 0) & (np.maximum(np.abs(step[:, 1:]), np.abs(step[:, :-1])) > _SWING)
    if turns.sum(axis=1).max(initial=0) < _TURNS:
        return np.zeros(step.shape, bool)
    padded_turns = np.pad(turns, ((0, 0), (1, 1))) * 1
    rough = scipy.ndimage.convolve1d(padded_turns, np.ones(_WINDOW, int), mode="constant") >= _TURNS
    crest, trough = scipy.ndimage.maximum_filter1d(values, _WINDOW), scipy.ndimage.minimum_filter1d(values, _WINDOW)
    # The ripples say nothing of how high a peak among them is. Only where they all sink, as the prior does, is none.
    rough &= crest > np.where(rough, trough, -np.inf).max(axis=1, keepdims=True) - NEGLIGIBLE
    return scipy.ndimage.maximum_filter1d(rough, _WINDOW)[:, 1:]


def scan(line: Line, most: int) -> Brackets:
    """The highest local maxima on the line's grid."""
    grid, values = _resolved(line)
    last = (~np.isnan(grid)).sum(axis=1) - 1
    walled = np.pad(values, ((0, 0), (1, 1)), constant_values=-np.inf)
    step = np.diff(walled, axis=1)
    slope = np.where(np.abs(step) > 10 * noise(walled[:, 1:]), np.sign(step), 0)
    # A plateau belongs to the slope before it.
    latest = np.maximum.accumulate(np.where(slope != 0, np.arange(slope.shape[1]), 0), axis=1)
    group, middle = np.nonzero((np.take_along_axis(slope, latest, axis=1)[:, :-1] > 0) & (slope[:, 1:] < 0))
    index = np.stack([np.maximum(latest[group, middle] - 1, 0), middle, np.minimum(middle + 1, last[group])], axis=1)
    found = Brackets(group, grid[group[:, None], index], values[group[:, None], index])
    return found[leaders(found.value[:, 1], group, most)]


def zoom(line: Line, found: Brackets, tolerance: float) -> Brackets:
    """Shrink each bracket until both its ends are within ``tolerance`` of its top, or it cannot shrink."""
    x, value = found.x.copy(), found.value.copy()
    for _ in range(60):
        smallest = 1.0 if line.discrete else 4 * EPSILON * np.abs(x[:, 1:2])
        steep = value[:, 1:2] - value[:, ::2] > tolerance + noise(value[:, 1:2])
        active = np.flatnonzero((steep & (np.diff(x, axis=1) > smallest)).any(axis=1))
        if not len(active):
            break
        group = found.group[active]
        anchors = np.stack([line.lower[group], line.upper[group], np.zeros(len(group))], axis=1)
        sides = [along(spans(x[active, i], x[active, i + 1], anchors), _QUARTERS) for i in (0, 1)]
        fresh = line.clip(np.concatenate(sides, axis=1), group[:, None])
        points = np.concatenate([x[active][:, [1, 0, 2]], fresh], axis=1)
        values = np.concatenate([value[active][:, [1, 0, 2]], line(fresh, group[:, None])], axis=1)
        rows = np.arange(len(active))[:, None]
        top = values.argmax(axis=1)[:, None]
        offset = points - points[rows, top]
        before, after = np.where(offset < 0, offset, -np.inf), np.where(offset > 0, offset, np.inf)
        left = np.where(np.isfinite(before.max(axis=1)), before.argmax(axis=1), top[:, 0])
        right = np.where(np.isfinite(after.min(axis=1)), after.argmin(axis=1), top[:, 0])
        index = np.stack([left, top[:, 0], right], axis=1)
        x[active], value[active] = points[rows, index], values[rows, index]
    return Brackets(found.group, x, value)


def every_peak(line: Line, tolerance: float) -> Brackets:
    """Scan and zoom. Where there are several peaks there may be more between and beside them, so look closer."""
    found = zoom(line, scan(line, 8 * max(line.density, 1) + line.hints.shape[1]), tolerance)
    count, points = 1, 128 * min(line.density, 16)
    for _ in range(0 if line.costly or not line.density else 5):
        high = found[found.value[:, 1] > group_max(found.value[:, 1], found.group, len(line))[found.group] - NEGLIGIBLE]
        counts = np.bincount(high.group, minlength=len(line))
        if counts.max(initial=0) <= max(count, 2 if line.density == 1 else 1):
            break
        right, left = (side * group_max(side * high.x[:, 1], high.group, len(line))[:, None] for side in (1, -1))
        closer = np.where(counts[:, None] > 1, left + (right - left) * np.linspace(-0.5, 1.5, points), np.nan)
        given = np.broadcast_to(line.hints, (len(line), line.hints.shape[1]))
        hints = np.hstack([closer, padded(high.x[:, 1], high.group, len(line)), given])
        found = zoom(line, scan(replace(line, hints=hints), points), tolerance)
        count, points = int(counts.max()), 2 * points
    return found


def widths(line: Line, found: Brackets) -> Array:
    """On each side of each peak, about the sd of a Normal that falls as fast."""
    centre, group, side = found.x[:, 1:2], found.group[:, None], np.array([-1.0, 1.0])
    room = np.abs(np.stack(line.ends, axis=1)[found.group] - centre)
    distance, drop = np.abs(found.x[:, ::2] - centre), np.nan_to_num(found.drops, posinf=1e9)
    smallest = 1.0 if line.discrete else np.maximum(4 * EPSILON * np.abs(centre), 1e-200)
    shrunk = np.zeros(distance.shape, int)  # At a step no distance gives a moderate drop.
    for attempt in range(40):
        steep = (drop > 12) & (distance > smallest) & (shrunk < 12)
        poor, shrunk = steep | ((drop < 0.1) & (distance < room) & (shrunk < 12)), shrunk + steep
        if not poor.any():
            break
        largest = np.where((shrunk > 0) | (attempt < 2), 30.0, np.inf)
        factor = np.clip(np.sqrt(2 / np.maximum(drop, 1e-12)), 0.1, largest)
        distance = np.where(poor, np.minimum(np.maximum(distance * factor, smallest), room), distance)
        values = line(np.where(poor, line.clip(centre + side * distance, group), np.nan), group)
        drop = np.where(poor, np.nan_to_num(found.value[:, 1:2] - values, posinf=1e9), drop)
    return np.maximum(distance / np.sqrt(2 * np.clip(drop, 0.1, 12)), smallest)


def heavy_peaks(line: Line) -> tuple[Brackets, Array]:
    """The peaks that hold mass, each group's heaviest first, and their widths. A pole at a bound is not a peak."""
    if not line.discrete:
        curve, lower, upper = line.curve, line.lower, line.upper
        line = replace(line, curve=lambda x, g: finite_or(curve(x, g), -np.inf) + log_jacobian(x, lower[g], upper[g]))
    found = every_peak(line, 2.0)
    width = widths(line, found)
    stretch = 0 if line.discrete else log_jacobian(found.x[:, 1], line.lower[found.group], line.upper[found.group])
    mass = found.value[:, 1] + np.log(width.sum(axis=1)) - stretch
    order = leaders(mass, found.group)
    order = order[(mass > group_max(mass, found.group, len(line))[found.group] - NEGLIGIBLE)[order]]
    return found[order], width[order]


@np.errstate(all="ignore")
def maximise(line: Line) -> Numbers:
    """The global maximiser of each curve, or NaN with the reason."""
    size, curve = len(line), line.curve

    def without_overflow(x: Array, group: Array) -> Array:
        """A pole is infinite at one point. A stretch of infinite values is a normaliser that has rounded to zero."""
        values = curve(x, group)
        if len(at := np.flatnonzero(values == np.inf)):
            step = np.maximum(1e-9 * np.abs(x[at]), 1e-120)
            stretch = (curve(x[at] + step, group[at]) == np.inf) | (curve(x[at] - step, group[at]) == np.inf)
            values[at[stretch]] = -np.inf
        return values

    line = replace(line, curve=without_overflow)
    found = every_peak(line, 0.0 if line.discrete else 1e-8)
    group, x, value = found.group, found.x[:, 1].copy(), found.value[:, 1].copy()
    code = np.where(np.isinf(found.value[:, ::2]).any(axis=1), Status.BOUNDARY.code, Status.INTERIOR.code)
    width = widths(line, found)
    if line.discrete:
        beside = np.where(line.clip(x[:, None] + [-1, 1], group[:, None]) != x[:, None], x[:, None] + [-1, 1], np.nan)
        error = np.zeros(len(x))
    else:
        x, error = _vertex(line, found)
        beside = x[:, None] + 0.05 * width * [-1, 1]
        narrow = width < np.maximum(1e-6 * width.max(axis=1, keepdims=True), 1e4 * EPSILON * np.abs(x[:, None]))
        beside[(line.clip(beside, group[:, None]) != beside) | narrow] = np.nan
    flat = (np.abs(line(beside, group[:, None]) - value[:, None]) <= noise(value)[:, None] / 100).any(axis=1)
    code[flat] = Status.NOT_UNIQUE.code
    for bound, end, inward in zip((line.lower, line.upper), line.ends, (1, -1), strict=True):
        bound, end = bound[group], end[group]
        inner = np.where(np.isfinite(bound), bound + [[1], [16], [256]] * (end - bound), end)
        at_end, near, farther = line(line.clip(inner, group), group)
        valley = line(line.clip((x + end) / 2, group), group) < value - _VALLEY
        reached = (at_end >= value - noise(value)) & ~valley & ((inward * (x - end) <= 0) | (not line.discrete))
        unbounded = reached & np.isinf(bound)
        code[unbounded] = Status.UNBOUNDED.code
        reached &= ~unbounded & ~flat
        x[reached], error[reached], code[reached] = bound[reached], 0.0, Status.BOUNDARY.code
        # Toward a pole the density rises by equal steps in the log of the distance.
        value[reached & (at_end - near > _POLE_RISE) & (near - farther < 4 * (at_end - near))] = np.inf
    best = leader_of(value, group, size)
    top = best[group]
    apart = np.abs(x - x[top]) > (0.5 if line.discrete else _SAME_PEAK * np.minimum(width, width[top]).max(axis=1))
    code[top[apart & (value >= value[top] - noise(value))]] = Status.NOT_UNIQUE.code
    return chosen(x, error, code, best)


def chosen(x: Array, error: Array, code: Array, best: Array) -> Numbers:
    """Each problem's best candidate, withheld unless it is a maximum. A place of -1 means that there was none."""
    blank = np.zeros((1, *x.shape[1:]))
    code = np.append(code, Status.NOT_CONVERGED.code)[best].reshape(-1, *[1] * (x.ndim - 1))
    x, error = (np.concatenate([part, blank])[best] for part in (x, error))
    return Numbers.of(np.where(code > Status.BOUNDARY.code, np.nan, x), error, code)


def _vertex(line: Line, found: Brackets) -> tuple[Array, Array]:
    """The top of the parabola through each bracket where the curve is smooth, else the middle; and the error."""
    (left, right), (fall_left, fall_right) = np.diff(found.x, axis=1).T, found.drops.T
    shift = (fall_left * right**2 - fall_right * left**2) / (2 * (fall_left * right + fall_right * left))
    x = found.x[:, 1] + np.clip(np.nan_to_num(shift), -left, right)
    better = line(x, found.group) >= found.value[:, 1] - noise(found.value[:, 1]) / 100
    return np.where(better, x, found.x[:, 1]), (left + right) / 4
