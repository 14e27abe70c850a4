"""Where the sampler starts, and the frame in which the posterior is nearly a standard Normal."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from bayespe.compile.density import Compiled
from bayespe.conjugate.scalars import improper
from bayespe.model.blocks import Block
from bayespe.numbers import Array
from bayespe.numerics.line import from_real
from bayespe.numerics.optimise.multistart import RankedMaxima, Surface, search
from bayespe.numerics.optimise.newton import Maxima, climb
from bayespe.numerics.threads import single_blas
from bayespe.sampling.modes import Modes, ascend, in_frame, large_modes, relabelled
from bayespe.solvers.mode import compiled_surface, component_centres, start_point
from bayespe.solvers.quadrature import MAYBE_IMPROPER, no_density

#: Above so many coordinates a dense frame costs more than it saves: from the curvature at a mode, and from draws.
LARGEST_DENSE, _LARGEST_REFITTED = 100, 300
#: A direction is stretched only if its variance is off by more than this factor, which noise would not make it.
_MISFIT = 2
_STARTS = 32
#: In log mass. A mode this far below the best holds less than Monte Carlo error shows. One that is farther below a
#: climb that did not settle is a side matter, and no guide to the frame.
_NEGLIGIBLE, _OUTCLIMBED = 7, 12


@dataclass(frozen=True, slots=True, eq=False)
class Start:
    centre: Array
    #: Lower triangular, or the diagonal alone.
    frame: Array
    #: Valid points in units of the frame, spread wider than the posterior and over all its modes.
    starts: Array
    #: The separate modes whose mass matters.
    modes: Modes | None = None
    #: Whether the frame fits the posterior, so that a short warm-up will do.
    fitted: bool = False

    @property
    def multimodal(self) -> bool:
        return self.modes is not None and len(self.modes.u) > 1

    def points(self) -> Array:
        return self.centre + (self.starts @ self.frame.T if self.frame.ndim == 2 else self.starts * self.frame)

    def beginning_at(self, u: Array) -> "Start":
        return replace(self, starts=in_frame(u - self.centre, self.frame))

    def refitted(self, u: Array, slope: Array) -> "Start":
        """With the frame that brings draws and their gradients nearest to a standard Normal's, as nutpie chooses it.

        The chains go on from the draws, unless they must be spread over several modes.
        """
        with np.errstate(all="ignore"):
            frame = sd = np.sqrt(u.std(axis=0) / slope.std(axis=0))
        if not (np.isfinite(sd) & (sd > 0)).all():
            sd = frame = np.where(u.std(axis=0) > 0, u.std(axis=0), 1)
        elif 1 < len(sd) <= min(_LARGEST_REFITTED, len(u) * 0.75):
            spread, sharpness = (np.cov(x.T) + 1e-5 * np.eye(len(sd)) for x in (u / sd, slope * sd))
            root, inverse = (_of_eigenvalues(sharpness, lambda x, p=p: x**p) for p in (0.5, -0.5))
            mean = inverse @ _of_eigenvalues(root @ spread @ root, np.sqrt) @ inverse
            kept = _of_eigenvalues(mean, lambda x: np.where((x < 1 / _MISFIT) | (x > _MISFIT), x, 1))
            frame = sd[:, None] * np.linalg.cholesky(kept)
        begin = self.points() if self.multimodal else u[np.linspace(0, len(u) - 1, _STARTS).astype(int)]
        return replace(self, centre=u.mean(axis=0), frame=frame).beginning_at(begin)


def _of_eigenvalues(matrix: Array, function: Callable[..., Array]) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(np.maximum(values, 1e-14 * values[-1]))) @ vectors.T


def typical(density: Compiled, u: Array) -> Array:
    """The last draws of some chains, the highest first, as starts for the search."""
    last = np.nan_to_num(u[:8, -1], posinf=0, neginf=0)
    return last[np.argsort(-density(last)[0])]


@single_blas()
@np.errstate(all="ignore")
def find_start(
    compiled: Compiled, rng: np.random.Generator, hints: Array | None = None, solved: Collection[str] = ()
) -> Start:
    """``hints`` are unconstrained points of the posterior. That of the ``solved`` variables is known to be proper."""
    space, dim = compiled.space, compiled.dim
    start = np.nan_to_num(space.unconstrain(start_point(space.spec))[0], posinf=0, neginf=0)
    if dim > LARGEST_DENSE:
        return _large(compiled, start if hints is None else hints[0], rng)
    surface = compiled_surface(compiled, list(space.shapes), start, jacobian=True)[0]
    hints = np.empty((0, dim)) if hints is None else hints
    centres = component_centres(space.spec)
    if any(x.size for x in centres.values()):
        hints = np.vstack([hints, np.nan_to_num(space.unconstrain(centres))])
    found = search(surface, by_mass=True, hints=(hints, np.zeros(len(hints), int)))
    if not len(found.problem):
        raise no_density(space.spec, Block(tuple(space.shapes), space.spec.factors))
    _require_proper(compiled, surface, found, solved)
    settled = found[found.maxima.settled & (found.score > found.score[0] - _OUTCLIMBED)]
    if not len(settled.problem):
        # A funnel's neck or a wall: neither the place nor the curvature is typical.
        centre = (
            start
            if np.isfinite(compiled(start[None])[0][0]) and np.abs(found.maxima.u[0] - start).max() > 10
            else found.maxima.u[0]
        )
        return Start(centre, np.eye(dim), _valid(compiled, centre[None], np.eye(dim)[None] / 2, rng) - centre)
    maxima = settled[settled.score > settled.score[0] - _NEGLIGIBLE].maxima
    if len(images := _images(compiled, maxima)):
        maxima = Maxima.join([maxima, surface.climb(images, np.zeros(len(images), int))])
    modes = Modes(maxima.u, maxima.value, maxima.frame)
    if len(maxima.u) > 1:
        exact = surface.climb(maxima.u, np.zeros(len(maxima.u), int), maxima.frame, precise=True, rounds=12)
        modes = Modes(exact.u, exact.value, maxima.frame)
    return _over(compiled, modes, rng)


@np.errstate(all="ignore")
def start_near(compiled: Compiled, u: Array, rng: np.random.Generator) -> Start | None:
    """For a posterior whose one mode is known to be near a point. None if that is no smooth, single peak."""
    limits = np.full(u.shape, -np.inf), np.full(u.shape, np.inf)
    found = climb(lambda u, _: compiled(u)[0], u, np.eye(compiled.dim)[None], limits, slope=lambda u: compiled(u)[1])
    if not found.settled[0] or len(_images(compiled, found)):
        return None
    return _over(compiled, Modes(found.u, found.value, found.frame), rng)


def _images(compiled: Compiled, maxima: Maxima) -> Array:
    """The other places to which a change of labels takes the first maximum."""
    images = relabelled(compiled, maxima.u[0])
    return images[np.linalg.norm(in_frame(images - maxima.u[0], maxima.frame[0]), axis=1) > 1]


def _over(compiled: Compiled, modes: Modes, rng: np.random.Generator) -> Start:
    centre, frame = modes.u[0], np.linalg.qr(modes.frame[0].T, mode="r").T
    return Start(
        centre, frame, in_frame(_valid(compiled, modes.u, modes.frame, rng) - centre, frame), modes, fitted=True
    )


def _valid(compiled: Compiled, centres: Array, frames: Array, rng: np.random.Generator) -> Array:
    """Points about two sds from the centres, drawn in where the density there is zero or far below a Normal's."""
    which, dim = np.arange(_STARTS) % len(centres), centres.shape[1]
    z = 2 * rng.standard_normal((_STARTS, dim))
    offsets = (frames[which] @ z[..., None])[..., 0] if frames.ndim == 3 else frames[which] * z
    least = compiled(centres)[0][which] - 20 - 6 * dim
    for _ in range(60):
        value, slope = compiled(centres[which] + offsets)
        if not (bad := ~((value > least) & np.isfinite(slope).all(axis=1))).any():
            break
        offsets[bad] *= -0.5
    return centres[which] + offsets


def _large(compiled: Compiled, start: Array, rng: np.random.Generator) -> Start:
    """A few L-BFGS steps bring the start to the right scale; the mode itself may be the neck of a funnel."""
    tries = start + np.vstack([0 * start, rng.standard_normal((32, len(start))) * np.geomspace(0.1, 10, 32)[:, None]])
    if not (valid := np.isfinite(compiled(tries)[0])).any():
        raise no_density(compiled.space.spec, Block(tuple(compiled.space.shapes), compiled.space.spec.factors))
    start, ones = tries[valid.argmax()], np.ones(len(start))
    if np.abs(compiled(start[None])[1]).max() > 1e4:
        start = ascend(compiled, start, 30)
    moved, modes = large_modes(compiled, start)
    if modes is not None:
        return Start(modes.u[0], ones, _valid(compiled, modes.u, modes.frame, rng) - modes.u[0], modes)
    # The spread of the starts must not undo the search.
    spread = np.where(moved != start, 0, ones / 3)
    return Start(moved, ones, _valid(compiled, moved[None], spread[None], rng) - moved)


def _require_proper(compiled: Compiled, surface: Surface, found: RankedMaxima, solved: Collection[str]) -> None:
    """Look for a ray from the best maximum along which the density does not fall. Only an improper prior allows one."""
    space = compiled.space
    suspects = [
        name
        for name in space.shapes
        if space.spec.prior(name).distribution.family in MAYBE_IMPROPER and name not in solved and space.is_boxed(name)
    ]
    if not suspects:
        return
    u, frame = found.maxima.u[0], found.maxima.frame[0]
    loose = np.zeros(space.dim, bool)
    for name in suspects:
        loose[space.places[name]] = True
    widest = np.linalg.svd(np.nan_to_num(frame[loose]))
    rays = np.zeros((2 * loose.sum() + 1, space.dim))
    rays[:, loose] = np.vstack(
        [np.diag(np.linalg.norm(frame[loose], axis=1)), (widest[0] * widest[1]).T, (u - surface.start[0])[loose]]
    )
    rays = np.vstack([rays, -rays])
    rays = rays[np.abs(rays).max(axis=1) > 0]
    room = np.where(rays > 0, surface.limits[1] - u, surface.limits[0] - u) / rays
    length = np.minimum(
        np.where(rays == 0, np.inf, room).min(axis=1), 1e4 * np.maximum(1, 0.1 / np.abs(rays).max(axis=1))
    )
    near, far = (compiled(u + rays * length[:, None] * part)[0] for part in (0.5, 1.0))
    level = (far >= near - 0.6) & (far > found.maxima.value[0] - 50)
    # A ray that meets the limit of floating point early shows little, unless the maximum itself is there.
    telling = (length > 50) | (length <= 0) | ((far >= near) & (np.abs(rays).max(axis=1) * length > 20))
    for ray in rays[level & telling][:1]:
        j = int(np.abs(ray).argmax())
        name = next(name for name in suspects if space.places[name].start <= j < space.places[name].stop)
        lower, upper = (
            bound[name][j - space.places[name].start] for bound in (space.support.lower, space.support.upper)
        )
        raise improper(name, f"{from_real(np.sign(ray[j : j + 1]) * np.inf, lower, upper)[0]:g}")
