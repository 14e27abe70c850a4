"""The global maximum of a function of several variables, and what kind of maximum it is."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import finite_or, group_max, leader_of, leaders
from bayespe.numerics.optimise.multistart import RankedMaxima, Starts, Surface, balanced, search
from bayespe.numerics.optimise.newton import Maxima, Slope
from bayespe.numerics.optimise.univariate import chosen, noise

#: Above this many coordinates no Hessian is formed.
LARGEST_HESSIAN = 300
#: Two maximisers are the same within this many standard deviations.
_SAME = 1e-3
#: A coarse climb ends well within this of its maximum, so one that is farther below the best cannot overtake it.
_CONTENDER = 3
#: Along a level ridge the frame grows until rounding passes for curvature, which takes a condition number above this.
_RIDGE = 1e11
#: Heights this close are level: it is what a search without derivatives resolves.
_LEVEL = 1e-9
#: A climb that has gained this much over so many units, and does not fall beyond, is running off to infinity.
_RUNAWAY_GAIN, _RUNAWAY_DISTANCE = 1e-6, 10
#: At a bound a finite density has stopped changing. One that still rises by this over three log units has a pole.
_POLE_RISE = 1e-2
#: Stands for an infinite fall, which SciPy's minimisers cannot take.
_WALL = 1e100
#: So many rival maxima suggest that there are more. Two coarse climbs of one maximum end closer in height than this.
_CROWD, _SAME_HEIGHT = 6, 0.1


@np.errstate(all="ignore")
def global_maximum(surface: Surface, hints: Starts | None = None) -> Numbers:
    """Each problem's maximiser in the declared parameters: arrays with a row for each problem."""
    size, height = len(surface.start), surface.height
    # Next to a bound, +inf is a normaliser that has rounded to zero.
    surface = replace(surface, height=lambda u, problem: finite_or(height(u, problem), -np.inf))
    if surface.start.shape[1] > LARGEST_HESSIAN:
        assert hints is not None
        return _without_hessian(surface, hints[0])
    found = search(surface, by_mass=False, hints=hints)
    unsure = _unconfirmed(surface, found)
    found = found[found.shortfall < _CONTENDER]
    u, problem, frame = found.maxima.u, found.problem, _usable(surface, found.maxima)
    u, value, code = _polish(surface, u, problem, frame)
    for _ in range(200 if surface.discrete.any() else 0):
        before = group_max(value, problem, size)
        u, problem, frame, value, code = _with_neighbours(surface, u, problem, frame, value)
        if (group_max(value, problem, size) <= before + noise(before)).all():
            break
    x, first, best = surface.declared(u, problem), found.best, leader_of(value, problem, size)
    slopes = declared_slopes(surface, first.maxima.u, first.problem, _usable(surface, first.maxima), 0.5)
    sd = np.nan_to_num(np.linalg.norm(slopes, axis=2))[np.searchsorted(first.problem, problem)]
    top = best[problem]
    apart = (np.abs(x - x[top]) > 10 * _SAME * sd + 1e-12 * np.abs(x)).any(axis=1)
    tied = top[apart & (value >= value[top] - 100 * noise(value)) & (code <= Status.BOUNDARY.code)]
    code[tied] = np.maximum(code[tied], Status.NOT_UNIQUE.code)
    condition = np.linalg.cond(balanced(first.maxima.frame + np.diag(surface.discrete * 1.0)))
    ridged = best[first.problem[first.maxima.settled & (condition > _RIDGE)]]
    code[ridged[code[ridged] != Status.UNBOUNDED.code]] = Status.NOT_UNIQUE.code
    code[unsure[problem] & (code <= Status.BOUNDARY.code)] = Status.NOT_CONVERGED.code
    return chosen(x, 0.1 * _SAME * sd, code, best)


def _unconfirmed(surface: Surface, found: RankedMaxima) -> Array:
    """Where higher maxima may well remain: many are about as high, and other starts find another best."""
    size = len(surface.start)
    crowded = np.bincount(found.problem[found.maxima.settled], minlength=size) >= _CROWD
    if surface.discrete.any() or not crowded.any():
        return np.zeros(size, bool)
    elsewhere = surface.start + np.random.default_rng(1).standard_normal(surface.start.shape[1])
    again = search(replace(surface, start=elsewhere), by_mass=False, seed=1)
    gap = group_max(again.score, again.problem, size) - group_max(found.score, found.problem, size)
    return crowded & (np.abs(gap) > _SAME_HEIGHT)


def _usable(surface: Surface, maxima: Maxima) -> Array:
    """The frames, with the axes of those that did not settle kept from growing without end."""
    sd = np.linalg.norm(maxima.frame, axis=2)
    limit = np.where(np.abs(surface.limits[0][:1]) < 1e3, 1.0, 1 + np.abs(maxima.u))
    shrink = np.where(maxima.settled[:, None], 1.0, np.minimum(1, limit / np.maximum(sd, 1e-300)))
    return np.where(maxima.settled[:, None, None], maxima.frame, (sd * shrink)[..., None] * np.eye(sd.shape[1]))


def declared_slopes(surface: Surface, u: Array, problem: Array, frame: Array, step: float) -> Array:
    """The frames in the declared parameters, of shape (problem, parameter, direction)."""
    count, dim = u.shape
    points = u[:, None] + step * np.concatenate([frame.mT, -frame.mT], axis=1)
    moved = surface.declared(points.reshape(-1, dim), np.repeat(problem, 2 * dim)).reshape(count, 2, dim, -1)
    return (moved[:, 0] - moved[:, 1]).mT / (2 * step)


def _each_moved(surface: Surface, u: Array, problem: Array, to: Array, declared: bool = False) -> Array:
    """The height, or the declared point, with one coordinate at a time set to its entry of ``to``."""
    count, dim = u.shape
    points = np.where(np.eye(dim, dtype=bool) & ~np.isnan(to)[:, None], to[:, None], u[:, None]).reshape(-1, dim)
    result = (surface.declared if declared else surface.height)(points, np.repeat(problem, dim))
    return result.reshape(count, dim, *result.shape[1:])


def _edges(surface: Surface, u: Array, problem: Array) -> list[Array]:
    """For each side, where a coordinate has all but reached a bound of the support; NaN if there is none."""
    edges = []
    for side, limit in zip((-1, 1), surface.limits, strict=True):
        edge = surface.clip(np.where(np.abs(limit[problem]) < 1e3, side * 200, u + side * 60), problem)
        inner, at, outer = (_each_moved(surface, u, problem, edge + side * step, True) for step in (-20, 0, 20))
        saturates = np.abs(outer - at).max(axis=2) <= 1e-6 * np.abs(at - inner).max(axis=2)
        edges.append(np.where(saturates & ~surface.discrete, edge, np.nan))
    return edges


def _polish(surface: Surface, u: Array, problem: Array, frame: Array) -> tuple[Array, Array, Array]:
    """Newton steps in the smooth coordinates, with the others held at their corner or bound while that is best."""
    sd, dim = np.linalg.norm(frame, axis=2), u.shape[1]
    edges, held = _edges(surface, u, problem), np.zeros(u.shape, bool)
    banned, released = held.copy(), held.copy()
    for _ in range(30):
        value = surface.height(u, problem)
        corner = np.stack([_nearest(table[problem], u[:, j]) for j, table in enumerate(surface.kinks)], axis=1)
        newly = np.zeros(u.shape, bool)
        corner[~(np.abs(corner - u) < sd)] = np.nan
        for place, slack in ((edges[0], 1e-6), (edges[1], 1e-6), (corner, 0.05)):
            if not np.isnan(place).all():
                no_worse = _each_moved(surface, u, problem, place) >= value[:, None] - slack * ~released
                snap = no_worse & ~(held | newly | banned | np.isnan(place))
                u, newly = np.where(snap, place, u), newly | snap
        if _ and not newly.any() and not banned.any():
            break
        held |= newly
        axes = np.where(held.any(axis=1)[:, None, None], (sd * ~held)[..., None] * np.eye(dim), frame)
        maxima = surface.climb(u, problem, axes, precise=True, rounds=25)
        u, value, banned = maxima.u, maxima.value, np.zeros(u.shape, bool)
        at_edge = held & ((u == edges[0]) | (u == edges[1]))
        for step in (-1, 1, -3, 3, -8, 8, -16, 16) if held.any() else ():
            # Off a corner by a little; off a bound to where it makes a difference.
            place = np.where(at_edge, step - 0.0, u + step * 1e-6 * sd)
            better = held & ~banned & (_each_moved(surface, u, problem, place) > (value + noise(value) / 10)[:, None])
            banned |= better
            u = np.where(better, place + np.where(at_edge, 0, 1e-2 * np.sign(step) * sd), u)
        held, released = held & ~banned, released | banned
    value, code = maxima.value, np.where(at_edge.any(axis=1), Status.BOUNDARY.code, Status.INTERIOR.code)
    inward = np.where(u == edges[0], u + 3, u - 3)
    rise = value[:, None] - _each_moved(surface, u, problem, inward)
    pole, leading = (at_edge & (rise > _POLE_RISE)).any(axis=1) | (value == np.inf), leaders(value, problem, 3)
    code[~maxima.settled] = Status.NOT_CONVERGED.code
    for i in leading[~(maxima.settled | pole)[leading]]:
        axes = frame[i] * ~held[i, :, None] if at_edge[i].any() else frame[i]
        u[i], value[i], status = _without_newton(surface, u[i], problem[i : i + 1], axes)
        code[i] = max(status.code, Status.BOUNDARY.code * at_edge[i].any())
    code[pole], value[pole] = Status.UNBOUNDED.code, np.inf
    return np.where(at_edge, np.where(u == edges[0], -1e3, 1e3), u), value, code


def _nearest(table: Array, u: Array) -> Array:
    table = np.column_stack([table, np.full(len(u), np.nan)])
    return table[np.arange(len(u)), finite_or(np.abs(table - u[:, None]), np.inf).argmin(axis=1)]


def _without_newton(surface: Surface, u: Array, problem: Array, frame: Array) -> tuple[Array, float, Status]:
    """Where Newton's method does not settle: a ridge, a wall, a plateau, or no maximum at all."""
    value = surface.height(u[None], problem)[0]
    ray = frame.any(axis=1) * (u - surface.start[problem[0]])
    beyond = surface.height(surface.clip(u + np.outer([0.5, 3, 30], ray), problem), np.repeat(problem, 3))
    gain = value - surface.height((u - ray)[None], problem)[0]
    if (beyond >= value - _LEVEL).all() and gain > _RUNAWAY_GAIN and np.abs(ray).max() > _RUNAWAY_DISTANCE:
        return u, np.inf, Status.UNBOUNDED
    fall, slope = _objective(surface, problem, value, lambda z: u + frame @ z, lambda gradient: gradient @ frame)
    dim, ends, rng = len(u), [], np.random.default_rng(0)
    for start in 0.3 * rng.standard_normal((3, dim)) * [[0], [1], [1]]:
        z = start if fall(start) < _WALL else -start if fall(-start) < _WALL else 0 * start
        for size in (0.3, 0.1, 0.03, 0.01, 0.01, 1e-3):
            if surface.slope is not None and dim > 6:
                z = scipy.optimize.minimize(fall, z, jac=slope, method="BFGS", options={"gtol": 1e-9}).x
            else:
                simplex = z + size * np.vstack([np.zeros(dim), np.linalg.qr(rng.standard_normal((dim, dim)))[0]])
                options = {"initial_simplex": simplex, "xatol": 1e-7, "fatol": 1e-11, "maxfev": 300 * dim}
                z = scipy.optimize.minimize(fall, z, method="Nelder-Mead", options=options).x
        ends.append(z)
    heights = np.array([-fall(z) for z in ends])
    best = ends[heights.argmax()]
    apart = np.array([np.linalg.norm((z - best) * frame.any(axis=0)) > _SAME for z in ends])
    walled = any(fall(best + step) == _WALL for step in 1e-4 * np.vstack([np.eye(dim), -np.eye(dim)]))
    status = Status.NOT_CONVERGED if apart.sum() > 1 else Status.BOUNDARY if walled else Status.INTERIOR
    tied = (apart & (heights > heights.max() - _LEVEL)).any()
    return u + frame @ best, value + heights.max(), Status.NOT_UNIQUE if tied else status


def _objective(surface: Surface, problem: Array, top: float, place: Slope, pull: Slope) -> tuple[Callable, Slope]:
    """For SciPy: the fall from ``top`` at ``place(z)``, and its gradient, which ``pull`` takes back to z."""
    return (
        lambda z: float(np.fmin(top - surface.height(place(z)[None], problem)[0], _WALL)),
        lambda z: -np.nan_to_num(pull(surface.slope(place(z)[None])[0])),  # type: ignore[misc]
    )


def _with_neighbours(
    surface: Surface, u: Array, problem: Array, frame: Array, value: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Each problem's best point and those one step away in a discrete coordinate, all polished."""
    best = leaders(value, problem, 1)
    steps = np.eye(u.shape[1])[surface.discrete]
    steps = np.vstack([0 * steps[:1], steps, -steps, steps.sum(axis=0), -steps.sum(axis=0)])
    problem, frame = np.repeat(problem[best], len(steps)), np.repeat(frame[best], len(steps), axis=0)
    u = surface.clip((u[best, None] + steps).reshape(len(problem), -1), problem)
    valid = np.isfinite(surface.height(u, problem))
    u, value, code = _polish(surface, u[valid], problem[valid], frame[valid])
    return u, problem[valid], frame[valid], value, code


def _without_hessian(surface: Surface, draws: Array) -> Numbers:
    """L-BFGS from several draws, in units of their spread. It counts only if they end in one place."""
    centre, sd, zero = draws.mean(axis=0), draws.std(axis=0), np.zeros(1, int)
    top = surface.height(draws[:1], zero)[0]
    fall, slope = _objective(surface, zero, top, lambda z: centre + sd * z, lambda gradient: gradient * sd)
    options, starts = {"maxiter": 3000, "ftol": 0, "gtol": 1e-8, "maxcor": 30}, (draws[:3] - centre) / sd
    ends = np.array([scipy.optimize.minimize(fall, z, jac=slope, method="L-BFGS-B", options=options).x for z in starts])
    x = surface.declared(centre + sd * ends, np.zeros(len(ends), int))
    error = _SAME * surface.declared(draws, np.zeros(len(draws), int)).std(axis=0)
    agreed = (np.ptp(x, axis=0) <= error).all() and np.abs(ends).max() < 10 * _RUNAWAY_DISTANCE
    return Numbers.of(x[:1], error, Status.INTERIOR).without(np.array(not agreed), Status.NOT_CONVERGED)
