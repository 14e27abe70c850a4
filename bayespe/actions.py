"""The Bayes action for one marginal: by the loss's formula, or by minimising the expected loss."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import special

from bayespe.arguments import Bounds, ends, flag
from bayespe.errors import InputError
from bayespe.laws.draws import Draws
from bayespe.laws.families import NamedDensity
from bayespe.laws.law import Law
from bayespe.laws.outline import Outline
from bayespe.losses import Loss, breaks_of, margins_of
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import Line, finite_or, leaders, padded, ranks
from bayespe.numerics.optimise.univariate import noise, scan, zoom

_SCORES = np.linspace(-7, 7, 561)
_VALLEYS = 3
#: Actions that are tried outside the posterior, in its sds.
_BEYOND = np.array([-100, -30, -10, -5, 5, 10, 30, 100])
#: The nodes and the actions of a first look at many elements.
_FEW_SCORES, _FEW_HINTS = np.linspace(-6, 6, 25), np.linspace(-4, 4, 33)
#: In sds: the step of each of Newton's differences, and the error at which it stops.
_NEWTON_STEPS, _SETTLED = (0.1, 0.01, 0.002, 0.001, 0.001), 1e-5
#: A search that ends beyond this has followed a loss that falls without end.
_RUNAWAY = 1e30


@dataclass(frozen=True, slots=True)
class Allowed:
    """The actions that may be taken."""

    lower: float = -np.inf
    upper: float = np.inf
    integer: bool = False

    @classmethod
    def of(cls, bounds: Bounds | None, integer: bool) -> "Allowed":
        (lower, upper), integer = ends("bounds", bounds), flag("integer", integer)
        lower, upper = (np.ceil(lower), np.floor(upper)) if integer else (lower, upper)
        if lower > upper or lower == np.inf or upper == -np.inf:
            raise InputError(f"No action lies within bounds={bounds}. Give (lower, upper), and widen them.")
        return cls(float(lower), float(upper), integer)

    def clip(self, action: Array) -> Array:
        return np.clip(action, self.lower, self.upper)


@np.errstate(all="ignore")
def bayes_action(loss: Loss, law: Law, allowed: Allowed = Allowed()) -> Numbers:
    found = loss.action(law) if loss.convex or allowed == Allowed() else None
    if found is None:
        found = _searched(loss, law, allowed)
    elif allowed.integer:
        found = _rounded(loss, law, found, allowed)
    value = allowed.clip(found.value)
    confined = ((value == allowed.lower) | (value == allowed.upper)) & np.isfinite(value) & np.isfinite(found.value)
    error = np.where(np.abs(value - found.value) > 3 * found.error, 0.0, found.error)
    return found.where(confined, Numbers.of(value, error, Status.BOUNDARY))


def _gain(loss: Loss, law: Law, action: Array, other: Array) -> tuple[Any, ...]:
    """The arguments for the expected excess of one action's loss over another's, which may exist where neither does."""
    action, other = finite_or(action, 0), finite_or(other, 0)

    def excess(theta: Array, element: Array) -> Array:
        first, second = loss(theta, action[element]), loss(theta, other[element])
        return np.where(first == second, 0.0, first - second)

    if isinstance(getattr(law, "base", law), Draws):  # An average has no use for breaks.
        return (excess,)
    return excess, np.hstack([breaks_of(loss, law, action), breaks_of(loss, law, other)])


def _better(loss: Loss, law: Law, first: Numbers, second: Numbers) -> Numbers:
    """The better of two actions. If the expected losses are too close to call, the error covers the other."""
    lead = law.expect(*_gain(loss, law, second.value, first.value))
    best = first.where(law.rough(*_gain(loss, law, second.value, first.value)) < 0, second)
    distance = np.nan_to_num(np.abs(first.value - second.value))
    close = np.abs(lead.value) <= 3 * lead.error
    return Numbers.of(best.value, np.where(close, np.maximum(best.error, distance / 2), best.error), best.code)


def _rounded(loss: Loss, law: Law, found: Numbers, allowed: Allowed) -> Numbers:
    down, up = (
        Numbers.of(allowed.clip(f(found.value)), np.where(found.error > 0.25, found.error, 0), found.code)
        for f in (np.floor, np.ceil)
    )
    return _better(loss, law, down, up) if (down.value < up.value).any() else down


def _valleys(loss: Loss, law: Law, allowed: Allowed) -> tuple[Array, Array]:
    """Where the expected loss over a fixed set of quantiles is lowest: a column for each valley, and their widths."""
    nodes, weights = law.spread(special.ndtr(_SCORES)), special.softmax(-(_SCORES**2) / 2)

    def curve(action: Array, element: Array) -> Array:
        parts = np.array_split(np.arange(len(action)), 1 + len(action) // 2048)
        return -np.concatenate([loss(nodes[element[part]], action[part, None]) @ weights for part in parts])

    lower, upper = np.full(law.size, allowed.lower), np.full(law.size, allowed.upper)
    beyond = law.centre()[:, None] + law.scale()[:, None] * _BEYOND
    hints, density = np.hstack([nodes[:, 120:-120:4], beyond]), 8 if law.size < 50 else 1
    line = Line(curve=curve, lower=lower, upper=upper, discrete=allowed.integer, hints=hints, density=density)
    coarse = scan(line, 2 * _VALLEYS)
    peaks = zoom(line, coarse, 0.0)
    order = leaders(peaks.value[:, 1], peaks.group, _VALLEYS)
    table = padded(np.c_[peaks.x[:, 1], np.ptp(coarse.x, axis=1)][order], peaks.group[order], law.size)
    table = np.moveaxis(table, 2, 0) if len(order) else np.full((2, law.size, 1), np.nan)
    # The scan's step is a measure of width wherever the action is on another scale than theta.
    inside = (table[0] >= nodes[:, :1]) & (table[0] <= nodes[:, -1:])
    return table[0], np.where(inside, np.minimum(law.scale()[:, None], 20 * table[1]), table[1])


def _only_valley(loss: Loss, law: NamedDensity, outline: Outline, allowed: Allowed) -> Array:
    """A first look, on few nodes. NaN unless the expected loss falls to one place in the posterior, and only rises."""
    (nodes, weights), scale, rows = outline.rule(_FEW_SCORES), law.scale()[:, None], np.arange(law.size)
    body, lower, upper = law.sketch(_FEW_HINTS), np.full(law.size, allowed.lower), np.full(law.size, allowed.upper)
    hints = np.hstack([body, law.centre()[:, None] + scale * _BEYOND])
    grid = Line(curve=loss, lower=lower, upper=upper, hints=hints).grid()
    curve = np.empty(grid.shape)
    for part in np.array_split(rows, 1 + grid.size * len(_FEW_SCORES) // 2**15):
        each = loss(nodes[part, None], finite_or(grid[part], body[part, :1])[..., None])
        curve[part] = (each @ weights[part, :, None])[..., 0]
    curve = np.where(np.isnan(grid + curve), np.inf, curve)
    lowest, step = curve.argmin(axis=1), np.diff(curve)
    turns = np.where(np.arange(step.shape[1]) < lowest[:, None], step, -step) > noise(curve[:, 1:])
    start = grid[rows, lowest]
    plain = ~turns.any(axis=1) & (start > body[:, 0]) & (start < body[:, -1]) & outline.holds
    # A well between two close corners may lie between the nodes, and a step in the action alone between the actions.
    gaps = np.diff(np.sort(breaks_of(loss, law, start), axis=1)) / scale
    plain &= ~((gaps > 1e-9) & (gaps < 1)).any(axis=1)
    for margin in margins_of(loss, body[:, [0, -1]], start[:, None]):
        plain &= margin[:, 0] != margin[:, 1]
    return np.where(plain, start, np.nan)


def _newton(loss: Loss, law: Law, start: Array, allowed: Allowed) -> Numbers:
    """NaN where the expected loss is not finite and smooth, or the steps do not settle within the bounds."""
    action, width, bend = start, law.scale(), np.full(law.size, np.nan)
    for number, step in enumerate(np.outer(_NEWTON_STEPS, width)):
        below, above = (law.expect(*_gain(loss, law, action + side * step, action)) for side in (-1, 1))
        before, bend = bend, (below.value + above.value) / step**2
        move = np.where(bend > 0, (below.value - above.value) / (2 * step * bend), np.nan)
        action = action + np.clip(move, -width / 2, width / 2)
        # At a corner the bend grows as the step shrinks, and the minimum may be anywhere within the step.
        unsettled = step * np.abs(before / bend - 1) + np.abs(move) / 10
        if number and not (unsettled > _SETTLED * width).any():
            break
    settled = (unsettled <= 10 * _SETTLED * width) & (np.abs(action - start) < width) & (allowed.clip(action) == action)
    error = (below.error + above.error) / (step * bend) + unsettled
    settled &= np.isfinite(loss.expected(law, finite_or(action, 0)).value)
    return Numbers.of(np.where(settled, action, np.nan), error + 1e-6 * width)


def _searched(loss: Loss, law: Law, allowed: Allowed) -> Numbers:
    """Of many elements, only those that a first look leaves in doubt get the full search."""
    if not isinstance(law, NamedDensity) or law.outline is None or allowed.integer:
        return _minimised(loss, law, allowed)
    if np.isnan(start := _only_valley(loss, law, law.outline, allowed)).all():
        return _minimised(loss, law, allowed)
    found = _newton(loss, law, start, allowed)
    if (rest := np.isnan(found.value)).any():
        found = found.where(rest, _minimised(loss, law.take(np.flatnonzero(rest)), allowed)[np.cumsum(rest) - 1])
    return found


def _minimised(loss: Loss, law: Law, allowed: Allowed) -> Numbers:
    starts, widths = _valleys(loss, law, allowed)
    lost, refine = np.isnan(starts[:, 0]), _stepped if allowed.integer else _descended
    # An element with fewer valleys repeats its first.
    starts, widths = finite_or(starts, finite_or(starts[:, :1], 0)), finite_or(widths, finite_or(widths[:, :1], 1))
    found = (refine(loss, law, start, width, allowed) for start, width in zip(starts.T, widths.T, strict=True))
    best = reduce(partial(_better, loss, law), found)
    # With a convex loss the action that minimises differences stands even if the loss itself is infinite.
    total = loss.expected(law, np.nan_to_num(best.value))
    hopeless = ~np.isfinite(total.value) & (not loss.convex)
    best = best.without(np.abs(best.value) > _RUNAWAY, Status.UNBOUNDED)
    return best.where(hopeless, Numbers.of(np.nan * best.value, status=total.code)).without(lost, Status.INFINITE)


def _stepped(loss: Loss, law: Law, start: Array, width: Array, allowed: Allowed) -> Numbers:
    action, step = start, np.maximum(np.floor(width / 8), 1)
    for _ in range(200):
        gains = np.array([law.rough(*_gain(loss, law, allowed.clip(action + side * step), action)) for side in (-1, 1)])
        moves = np.where((gains < 0).any(axis=0), np.nan_to_num(gains).argmin(axis=0) * 2 - 1, 0)
        if not moves.any() and (step == 1).all():
            break
        action, step = allowed.clip(action + moves * step), np.where(moves == 0, np.maximum(step // 2, 1), step)
    rival = allowed.clip(action + np.nan_to_num(gains, nan=np.inf).argmin(axis=0) * 2 - 1)
    return _better(loss, law, Numbers.of(action), Numbers.of(rival))


def _descended(loss: Loss, law: Law, start: Array, width: Array, allowed: Allowed) -> Numbers:
    from scipy.optimize import elementwise

    def objective(z: Array, element: Array) -> Array:
        action, element = start.copy(), element.astype(int)
        wanted = start[element] + z * width[element]
        action[element] = allowed.clip(wanted)
        # Beyond the bounds it rises, so that a minimum on one is bracketed like any other.
        gain = np.nan_to_num(law.rough(*_gain(loss, law, action, start))[element], nan=1e300, posinf=1e300)
        return gain + np.abs(wanted - action[element]) / width[element]

    def each(z: Array, element: Array) -> Array:
        rank, values = ranks(element.astype(int).ravel(), law.size).reshape(z.shape), np.empty(z.shape)
        for layer in range(rank.max(initial=0) + 1):
            values[rank == layer] = objective(z[rank == layer], element[rank == layer])
        return values

    everyone = (np.arange(law.size) * 1.0,)
    bracket = elementwise.bracket_minimum(each, np.zeros(law.size), xl0=-0.03, xr0=0.03, args=everyone, maxiter=12)
    found = elementwise.find_minimum(
        each, bracket.bracket, args=everyone, tolerances={"xatol": 1e-7, "xrtol": 0, "fatol": 0, "frtol": 0}, maxiter=60
    )
    action = allowed.clip(start + finite_or(found.x, 0) * width)
    for bound in (allowed.lower, allowed.upper):
        action = np.where(np.abs(action - bound) < 1e-5 * width, bound, action)
    # The error of the slope over the curvature, at a step that grows to match the error itself.
    error = np.zeros(law.size)
    for again in (False, True):
        if again and not (error > 0.01 * width).any():
            break
        step = np.minimum(np.maximum(2 * error, 0.02 * width), 2 * width)
        slope = law.expect(*_gain(loss, law, action + step, action - step)).error / (2 * step)
        bend = sum(law.rough(*_gain(loss, law, action + side * step, action)) for side in (-1, 1)) / step**2
        error = np.where(bend > 0, np.fmin(1.5 * slope / bend, 2 * width), step)
    on_bound = (action == allowed.lower) | (action == allowed.upper)
    return Numbers.of(action, np.where(on_bound, 0, error + 1e-6 * width)).without(
        bracket.status == -2, Status.NOT_CONVERGED
    )
