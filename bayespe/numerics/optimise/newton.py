"""Newton's method from many starts at once. Each start keeps a frame of its own, so units do not matter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from bayespe.numbers import Array
from bayespe.numerics.line import finite_or, leader_of
from bayespe.numerics.rows import Rows

#: ``f(u, problem)``: the value at each row of ``u``.
type Height = Callable[[Array, Array], Array]
#: ``gradient(u)``: the gradient at each row of ``u``.
type Slope = Callable[[Array], Array]

_STEPS = np.array([1.0, 0.5, 0.15, 0.02, 1e-3, 1e-5, 2.0, 6.0, 40.0])
#: A frame that fits has a curvature of 1 in every direction. Below this, some direction is still too short to trust.
_LEAST_CURVATURE = 0.3
#: A climb may be given up when it closes less than this share of its gap in a round, and so many have settled for each
#: that has not.
_CRAWL, _SETTLED_FOR_EACH = 0.1, 2
#: So many sds from a maximum, a climb that is coming closer over the slopes of that maximum's Normal is bound for it.
_BASIN = 4
#: A rough climb ends with a step that gains less than this.
_TRUSTED = 1e-2


@dataclass(frozen=True, slots=True, eq=False)
class Maxima(Rows):
    """Local maxima. Near one, ``u + frame @ z`` with standard Normal ``z`` approximates the density."""

    u: Array
    value: Array
    frame: Array
    #: Whether the frame fits the curvature, which it cannot on a plateau or at a wall.
    settled: Array


@cache
def _pairs(dim: int) -> tuple[Array, Array]:
    return np.triu_indices(dim, 1)


def _diagonal(matrices: Array) -> Array:
    """A view that can be written to."""
    return np.einsum("nii->ni", matrices)


def _derivatives(
    f: Height, slope: Slope | None, u: Array, value: Array, steps: Array, problem: Array
) -> tuple[Array, Array]:
    """The gradient and the Hessian in units of the rows of ``steps``."""
    count, dim = u.shape
    if slope is not None:
        points = u[:, None] + np.concatenate([steps, -steps, 0 * steps[:, :1]], axis=1)
        slopes = slope(points.reshape(-1, dim)).reshape(count, -1, dim) @ steps.mT
        hessian = (slopes[:, :dim] - slopes[:, dim:-1]) / 2
        lost = ~np.isfinite(hessian).all(axis=2)
        hessian = np.where(lost[:, None] | lost[..., None], 0, hessian + hessian.mT) / 2
        _diagonal(hessian)[lost] = np.nan
        return slopes[:, -1], hessian
    i, j = _pairs(dim)
    moves = np.concatenate([steps, steps[:, i] + steps[:, j]], axis=1)
    points = u[:, None] + np.concatenate([moves, -moves], axis=1)
    values = f(points.reshape(-1, dim), np.repeat(problem, points.shape[1])).reshape(count, 2, -1)
    bends = (values - value[:, None, None]).sum(axis=1)
    hessian = np.empty((count, dim, dim))
    _diagonal(hessian)[:] = bends[:, :dim]
    hessian[:, i, j] = hessian[:, j, i] = (bends[:, dim:] - bends[:, i] - bends[:, j]) / 2
    return (values[:, 0, :dim] - values[:, 1, :dim]) / 2, hessian


def _newton(gradient: Array, hessian: Array, idle: Array, damped: Array) -> tuple[Array, Array, Array]:
    """A step that leaves saddles, the change of frame that makes the curvature one, and whether that is small."""
    dim = gradient.shape[1]
    diagonal = hessian.diagonal(axis1=1, axis2=2)
    blocked = ~np.isfinite(diagonal) | ~np.isfinite(gradient)
    size = np.where(idle, 1.0, np.where(blocked, 100.0, np.abs(diagonal)))
    scale = size.clip(1e-4, 1e60) ** -0.5
    # Steps far from the right size give curvatures that are only good for resizing them.
    trusted = ~(blocked | idle) & (size > 1e-4)
    usable = trusted[:, None] & trusted[..., None] & np.isfinite(hessian)
    unit = np.where(usable, -hessian * scale[:, None] * scale[..., None], 0).clip(-1e3, 1e3)
    _diagonal(unit)[:] = np.where(trusted, -np.sign(diagonal), 1.0)
    curvature, axes = np.linalg.eigh(unit) if dim > 1 else (unit[:, 0], np.ones(unit.shape))
    stretch = np.maximum(np.abs(curvature), 1e-5) ** -0.5
    pull = (np.where(blocked, 0, gradient * scale)[:, None] @ axes)[:, 0] * stretch
    pull = np.where(curvature < 0, np.where(pull < 0, -1, 1) * np.maximum(np.abs(pull), 0.5), pull)
    step = scale * (axes @ (pull * stretch)[..., None])[..., 0]
    # Across a corner the measured curvature depends on the step, and a full change would overshoot back and forth.
    power = np.where(damped, 0.5, 1.0)[:, None]
    change = (np.maximum(scale, 1e-3) ** power)[..., None] * (axes * (stretch**power)[:, None]) @ axes.mT
    fits = (np.abs(np.log(size)) < 1).all(axis=1) & (curvature > _LEAST_CURVATURE).all(axis=1)
    return step, change * ~idle[:, None], fits


def _bound_for(peak: Array, frame: Array, before: Array, now: Array, gap: Array) -> Array:
    """Whether each step came much closer to a maximum, to about the height that its Normal has there."""
    _diagonal(frame)[~frame.any(axis=1)] = 1e-9  # A coordinate that is held still must be the same.
    steps = np.stack([before - peak, now - peak], axis=2)
    try:
        far, near = (np.linalg.solve(frame, steps) ** 2).sum(axis=1).T / 2
    except np.linalg.LinAlgError:  # Along an endless ridge, rounding flattens a frame.
        return np.zeros(len(gap), bool)
    return (near < _BASIN**2 / 2) & (near < far / 2) & (np.abs(gap - near) < 0.1 + near / 2)


@np.errstate(all="ignore")
def climb(
    f: Height,
    start: Array,
    frame: Array,
    limits: tuple[Array, Array],
    *,
    slope: Slope | None = None,
    precise: bool = False,
    rounds: int = 100,
    rivals: Array | None = None,
    margin: float = np.inf,
    merge: bool = False,
) -> Maxima:
    """Go uphill from each start, along the columns of its frame; a zero column holds a coordinate still.

    The default measures curvature over half a standard deviation, which sees past corners and suits a sampler or
    a grid. ``precise`` locates the maximum itself. Starts with the same number in ``rivals`` compete: once most have
    settled, one that crawls along more than ``margin`` below the best is given up. With ``merge``, so is one that
    is plainly bound for the best, and its value is -inf.
    """
    floor, ceiling = (limit[:, None] + np.zeros((len(start), 1, 1)) for limit in limits)
    u, frame = start.clip(*limits), frame.copy()
    value = f(u, np.arange(len(u)))
    settled, stalls = np.zeros(len(u), bool), np.zeros(len(u), int)
    active = np.flatnonzero(np.isfinite(value))
    tolerance, spacing = (1e-11, 2e-3) if precise else (_TRUSTED, 0.5)
    for _ in range(rounds):
        if not len(active):
            break
        here, axes, height = u[active], frame[active], value[active]
        h = np.maximum(spacing, np.sqrt(1e-12 * np.abs(height)))[:, None]
        gradient, hessian = _derivatives(f, slope, here, height, axes.mT * h[..., None], active)
        step, change, fits = _newton(gradient / h, hessian / h[..., None] ** 2, ~axes.any(axis=1), stalls[active] >= 3)
        trials = (here[:, None] + _STEPS[:, None] * (axes @ step[..., None]).mT).clip(floor[active], ceiling[active])
        # The last, short step of a rough climb is taken on trust.
        hoped = (gradient * step).sum(axis=1) / (2 * h[:, 0])
        tried = ~(fits & (hoped < _TRUSTED) & (hoped >= 0)) | precise
        values = np.full(trials.shape[:2], -np.inf)
        values[:, 0] = height + hoped
        if tried.any():
            found = f(trials[tried].reshape(-1, u.shape[1]), active[tried].repeat(len(_STEPS)))
            values[tried] = finite_or(found, -np.inf).reshape(-1, len(_STEPS))
        best = (np.arange(len(active)), values.argmax(axis=1))
        gain = values[best] - height
        u[active] = np.where(gain[:, None] > 0, trials[best], here)
        value[active], frame[active] = np.maximum(values[best], height), (axes @ change).clip(-1e120, 1e120)
        stalled = gain <= tolerance + 1e-15 * np.abs(height)
        stalls[active], settled[active] = (stalls[active] + 1) * stalled, fits
        going = ~(stalled & fits) & (stalls[active] < 10)
        active = active[going]
        if rivals is None or not len(active):
            continue
        done = settled.copy()
        done[active] = False
        if not len(done := np.flatnonzero(done)):
            continue
        size, own = rivals.max() + 1, rivals[active]
        leader = leader_of(value[done], rivals[done], size)[own]
        gap = np.where(leader < 0, -np.inf, value[done[leader]] - value[active])
        few = np.bincount(rivals[done], minlength=size) >= _SETTLED_FOR_EACH * np.bincount(own, minlength=size)
        lost = few[own] & (gap > margin) & (gain[going] < _CRAWL * gap)
        if merge and (close := np.flatnonzero((gap > -_TRUSTED) & (gap < _BASIN**2))).size:
            top, rows = done[leader[close]], active[close]
            close = close[_bound_for(u[top], frame[top], here[going][close], u[rows], gap[close])]
            value[active[close]], lost[close] = -np.inf, True
        settled[active[lost]], active = False, active[~lost]
    return Maxima(u, value, frame, settled)
