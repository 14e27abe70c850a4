"""Looks for all the maxima of a function of several variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayespe.numbers import Array
from bayespe.numerics.line import Line, group_max, leaders, ranks
from bayespe.numerics.optimise.newton import Height, Maxima, Slope, climb
from bayespe.numerics.optimise.univariate import scan
from bayespe.numerics.rows import Rows

#: Points, and the problem that each belongs to.
type Starts = tuple[Array, Array]

_MOST_MAXIMA = 12
#: A maximum this far below the best holds about 1e-11 of the mass, which is less than any error that is stated.
_FAR_BELOW = 25


@dataclass(frozen=True, eq=False, kw_only=True)
class Surface:
    """A function of an unconstrained vector for each of several problems. Arrays have a row for each problem."""

    height: Height
    #: Maps rows of unconstrained coordinates to the parameters as declared.
    declared: Callable[[Array, Array], Array]
    start: Array
    limits: tuple[Array, Array]
    discrete: Array
    #: For each coordinate, tables of where a narrow maximum may sit, and of where there may be a corner.
    spots: Sequence[Array]
    kinks: Sequence[Array]
    #: Array elements touched by one evaluation.
    cost: float
    slope: Slope | None = None

    def clip(self, u: Array, problem: Array) -> Array:
        return np.clip(u, self.limits[0][problem], self.limits[1][problem])

    def climb(
        self,
        u: Array,
        problem: Array,
        frame: Array | None = None,
        *,
        precise: bool = False,
        rounds: int = 100,
        compete: bool = False,
    ) -> Maxima:
        """Starts that ``compete`` are given up once they are sure to add no maximum that matters to their problem."""
        frame = np.broadcast_to(np.diag(~self.discrete * 1.0), (*u.shape, u.shape[1])) if frame is None else frame
        limits = self.limits[0][problem], self.limits[1][problem]
        return climb(
            lambda u, i: self.height(u, problem[i]),
            u,
            frame,
            limits,
            slope=self.slope,
            precise=precise,
            rounds=rounds,
            rivals=problem if compete else None,
            margin=_FAR_BELOW,
            merge=True,
        )


@dataclass(frozen=True, slots=True, eq=False)
class RankedMaxima(Rows):
    """Distinct maxima, by problem and best first. ``score`` is the height, or the log mass of a fitted Normal."""

    maxima: Maxima
    problem: Array
    score: Array

    @property
    def best(self) -> "RankedMaxima":
        return self[np.flatnonzero(np.diff(self.problem, prepend=-1))]

    @property
    def shortfall(self) -> Array:
        """How far each score is below the best of its problem."""
        return self.score[np.searchsorted(self.problem, self.problem)] - self.score


@np.errstate(all="ignore")
def search(surface: Surface, *, by_mass: bool, hints: Starts | None = None, seed: int = 0) -> RankedMaxima:
    """Climb from scattered starts, then from whatever scans and reflections of the maxima suggest.

    A problem that has no point of positive density has no maximum. ``hints`` are further starts and their problems.
    """
    size, dim = surface.start.shape
    rng, everyone = np.random.default_rng(seed), np.arange(size)
    # Each Newton step costs about this; large problems get fewer starts.
    effort = int(np.clip(3e6 / (dim * (surface.cost + dim**2)), 1, 8))
    offsets = rng.standard_normal((effort, dim)) * np.resize([1.0, 2.0, 5.0, 10.0], (effort, 1))
    starts = [(surface.start, everyone), _around(surface.start, everyone, offsets), *([hints] if hints else [])]
    starts.append(_scanned(surface, surface.start, everyone, together=True))
    found = _distinct(surface, _climbed(surface, starts, by_mass))
    if len(lost := np.setdiff1d(everyone, found.problem)):
        found = _distinct(surface, found, _climbed(surface, [_anywhere_valid(surface, lost, rng)], by_mass))
    fresh = found
    for _ in range(40 if surface.discrete.any() else 3):
        fresh = fresh[ranks(fresh.problem, size) < 2]
        if not len(fresh.problem):
            break
        before, starts = found, [_scanned(surface, fresh.maxima.u, fresh.problem, together=False)]
        starts += _reflected(surface, fresh, rng, effort)
        starts += [(fresh.maxima.u, fresh.problem)] * (effort > 1)  # For the others to merge with.
        found = _distinct(surface, found, _climbed(surface, starts, by_mass))
        more = np.bincount(found.problem, minlength=size) > np.bincount(before.problem, minlength=size)
        higher = group_max(found.score, found.problem, size) > group_max(before.score, before.problem, size) + 0.1
        fresh = found[(higher | (more & ~surface.discrete.any()))[found.problem]]
    return found


def _around(u: Array, problem: Array, offsets: Array) -> Starts:
    return (u[:, None] + offsets).reshape(-1, u.shape[1]), np.repeat(problem, offsets.shape[-2])


def _scanned(surface: Surface, u: Array, problem: Array, together: bool) -> Starts:
    """Starts at the other peaks along each axis through ``u``, or with all coordinates at their highest peaks."""
    count, dim = u.shape

    def curve(t: Array, axis: Array) -> Array:
        points = u[axis // dim]
        points[np.arange(len(t)), axis % dim] = t
        return surface.height(points, problem[axis // dim])

    spots = np.full((count, dim, max(table.shape[1] for table in surface.spots)), np.nan)
    for j, table in enumerate(surface.spots):
        spots[:, j, : table.shape[1]] = table[problem]
    near = u[..., None] + np.array([-16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16])
    hints = np.concatenate([spots, near, -u[..., None]], axis=2).reshape(count * dim, -1)
    far = np.full(count * dim, np.inf)
    reach = surface.limits[0][problem].ravel(), surface.limits[1][problem].ravel()
    peaks = scan(Line(curve=curve, lower=-far, upper=far, reach=reach, hints=hints), 1 if together else 4)
    owner, axis = np.divmod(peaks.group, dim)
    if together:
        moved = u.copy()
        moved[owner, axis] = peaks.x[:, 1]
        return moved, problem
    other = np.flatnonzero((u[owner, axis] < peaks.x[:, 0]) | (u[owner, axis] > peaks.x[:, 2]))
    other = other[leaders(peaks.value[other, 1], owner[other], 8)]
    moved = u[owner[other]]
    moved[np.arange(len(other)), axis[other]] = peaks.x[other, 1]
    return moved, problem[owner[other]]


def _reflected(surface: Surface, found: RankedMaxima, rng: np.random.Generator, effort: int) -> list[Starts]:
    """Starts where a symmetry would put another maximum, and far out in each maximum's own frame."""
    u, problem, dim = found.maxima.u, found.problem, found.maxima.u.shape[1]
    far = rng.standard_normal((effort // 2, dim)) * np.resize([8.0, 40.0], (effort // 2, 1))
    starts = [_around(u, problem, far @ found.maxima.frame.mT)]
    if effort > 1:
        starts.append((np.where(np.abs(surface.limits[0][problem]) > 1e3, -u, u), problem))
    if 1 < dim <= 3:
        starts += [(u[:, order], problem) for order in ([1, 0, 2][:dim], [0, 2, 1], [2, 1, 0])[: 2 * dim - 3]]
    for j in np.flatnonzero(surface.discrete)[:4]:
        starts.append(_around(u, problem, np.outer([-64, -16, -4, -1, 1, 4, 16, 64], np.arange(dim) == j)))
    return starts


def _anywhere_valid(surface: Surface, problems: Array, rng: np.random.Generator) -> Starts:
    count, dim = int(np.clip(2e5 / len(problems), 64, 4096)), surface.start.shape[1]
    offsets = rng.standard_normal((count, dim))
    offsets *= 10 ** rng.uniform(-1, 3, (count, 1)) ** rng.choice([1, 1, 2], (count, 1))
    offsets = np.where(rng.random((count, 1)) < 0.2, np.abs(offsets) * np.sign(offsets[:, :1]), offsets)
    u, problem = _around(surface.start[problems], problems, offsets)
    u = surface.clip(u, problem)
    values = surface.height(u, problem)
    order = leaders(values, problem, 8)
    order = order[np.isfinite(values[order])]
    return u[order], problem[order]


def _climbed(surface: Surface, starts: list[Starts], by_mass: bool) -> RankedMaxima:
    u, problem = (np.concatenate(part) for part in zip(*starts, strict=True))
    maxima = surface.climb(np.where(surface.discrete, np.rint(u), u), problem, rounds=60, compete=True)
    volume = np.linalg.slogdet(maxima.frame + np.diag(surface.discrete * 1.0))[1] if by_mass else np.zeros(len(u))
    # The frame of a climb that did not settle says little, so it earns no more room than the best that did.
    size = len(surface.start)
    top = maxima.value >= group_max(np.where(maxima.settled, maxima.value, -np.inf), problem, size)[problem]
    usual = group_max(np.where(maxima.settled & top, volume, -np.inf), problem, size)[problem]
    volume = np.where(maxima.settled, volume, np.where(np.isfinite(usual), np.minimum(volume, usual) - 1, 0.0))
    return RankedMaxima(maxima, problem, maxima.value + volume)[np.isfinite(maxima.value + volume)]


def _distinct(surface: Surface, *parts: RankedMaxima) -> RankedMaxima:
    """Each problem's maxima, less those within one frame's length of a better one and those far below the best."""
    found = RankedMaxima.join(parts)
    found = found[leaders(found.score, found.problem)]
    left = np.flatnonzero(found.shortfall < _FAR_BELOW)
    kept = [left[:0]]
    for _ in range(_MOST_MAXIMA):
        if not len(left):
            break
        first = np.diff(found.problem[left], prepend=-1) != 0
        kept.append(left[first])
        leader = np.cumsum(first) - 1
        frames = found.maxima.frame[left[first]] + np.diag(surface.discrete * 0.5)
        inverse = np.linalg.pinv(balanced(frames))
        gap = (found.maxima.u[left] - found.maxima.u[left[first]][leader]) / np.abs(frames).max(axis=2)[leader]
        left = left[np.linalg.norm(inverse[leader] @ gap[..., None], axis=(1, 2)) > 1]
    return found[np.sort(np.concatenate(kept))]


def balanced(frames: Array) -> Array:
    """The frames with the units of the coordinates taken out."""
    return np.nan_to_num(frames / np.abs(frames).max(axis=2, keepdims=True))
