"""The separate modes of a posterior that is sampled, and whether draws have visited them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from bayespe.compile.density import Compiled
from bayespe.model.nonlinear import LONGEST, nonlinear_variables
from bayespe.numbers import Array
from bayespe.numerics.optimise.multistart import search
from bayespe.solvers.mode import compiled_surface

#: Modes that a symmetry maps onto each other are equally high to within this, after a precise climb.
SAME_HEIGHT = 0.01
#: The top of a large model is its shortest variables, up to this many elements.
_TOP = 12
#: A mode's log mass by its diagonal curvature is rough, so only one that is this far below the best is left out.
_FAR_BELOW = 15
#: A climb has arrived if a Newton step along any axis is shorter than this many sds.
_ARRIVED = 0.05
_MOST_LABELS, _MOST_PROBES, _MOST_RIVALS = 12, 64, 4


@dataclass(frozen=True, slots=True, eq=False)
class Modes:
    """The modes whose mass matters, the heaviest first, in a density's unconstrained coordinates."""

    u: Array
    value: Array
    #: For each a factor of its covariance, or the diagonal alone.
    frame: Array

    @property
    def mirrored(self) -> bool:
        """Whether there are several, and all are images of one another, as when only labels differ."""
        return len(self.u) > 1 and bool(np.ptp(self.value) < SAME_HEIGHT)

    def missed(self, compiled: Compiled, u: Array) -> int:
        """How many are near no draw. A lone mode may just be atypical, so it counts only if it beats the draws' own."""
        u = u.reshape(-1, u.shape[-1])
        gaps = (u - centre for centre in self.u)
        distances = [np.linalg.norm(in_frame(gap, frame), axis=1) for gap, frame in zip(gaps, self.frame, strict=True)]
        far = int((np.min(distances, axis=1) > 4 + np.sqrt(u.shape[1])).sum())
        if len(self.u) > 1 or not far:
            return far
        frame = self.frame[0] if self.frame.ndim == 2 else np.linalg.norm(self.frame[0], axis=1)
        own = ascend(compiled, u[np.argmin(distances[0])], 2000, frame)
        return int(compiled(own[None])[0][0] < self.value[0] - 1 and _is_parted(compiled, own, self.u[0]))


def in_frame(offsets: Array, frame: Array) -> Array:
    return offsets / frame if frame.ndim == 1 else np.linalg.solve(frame, offsets.T).T.copy()


def ascend(compiled: Compiled, start: Array, steps: int, scale: Array | float = 1.0) -> Array:
    """L-BFGS, in units of ``scale``. A zero there holds a coordinate still."""

    def objective(z: Array) -> tuple[float, Array]:
        value, slope = compiled((start + scale * z)[None])
        return min(-value[0], 1e300), -np.nan_to_num(slope[0]) * scale

    options = {"maxiter": steps, "ftol": 1e-11}
    return start + scale * scipy.optimize.minimize(objective, 0 * start, jac=True, method="L-BFGS-B", options=options).x


def _is_parted(compiled: Compiled, a: Array, b: Array) -> bool:
    """Whether a valley lies on the straight way between two points."""
    heights = compiled(np.linspace(a, b, 33))[0]
    return bool(heights.min() < min(heights[0], heights[-1]) - 1)


def relabelled(compiled: Compiled, u: Array) -> Array:
    """Other points of equal density that differ from this one by the order of labels. Such moves generate all orders.

    Labels run along all axes of one length. With two, a scalar between 0 and 1 may be the weight of one.
    """
    space, images = compiled.space, []
    shapes = {name: space.spec.shape(name) for name in space.shapes if not space.spec.parameters[name].constraint}
    shapes |= {name: space.spec.shape(name) for name, p in space.spec.parameters.items() if p.constraint == "simplex"}
    for length in sorted({n for shape in shapes.values() for n in shape if 1 < n <= _MOST_LABELS}):
        for order in ([1, 0, *range(2, length)], [*range(1, length), 0]):
            image = space.constrain(u[None])
            for name, shape in shapes.items():
                x = image[name].reshape(shape)[np.ix_(*(order if n == length else range(n) for n in shape))]
                is_weight = not shape and (space.support.lower[name], space.support.upper[name]) == (0, 1)
                image[name] = np.reshape(1 - x if is_weight and length == 2 else x, (-1, 1))
            images.append(space.unconstrain(image)[0])
    points = np.array([u, *images])
    heights = compiled(points)[0]
    return points[1:][np.abs(heights[1:] - heights[0]) < SAME_HEIGHT / 100]


def large_modes(compiled: Compiled, start: Array) -> tuple[Array, Modes | None]:
    """A better start, and the modes if the climbs end apart and the best is no funnel's neck. For any size.

    The few variables that could make modes are searched with the rest held still, and each find is climbed in full.
    """
    space, spec = compiled.space, compiled.space.spec
    short = sorted((name for name in space.shapes if spec.size(name) <= LONGEST), key=spec.size)
    top = [name for name, end in zip(short, np.cumsum([*map(spec.size, short)]), strict=True) if end <= _TOP]
    nonlinear = nonlinear_variables(spec, spec.factors)
    mixed = any(factor.distribution.family == "Mixture" for factor in spec.factors)
    scanned = [name for name in short if name in nonlinear or (mixed and name in top)]
    if not (top or scanned):
        return start, None
    ends, upper = [ascend(compiled, start, 300)], _mask(compiled, top)
    for side in (-2, 2) if top else ():  # The layers follow the top before it may move.
        ends.append(ascend(compiled, ascend(compiled, start + side * upper, 20, 1.0 - upper), 300))
    bases = [start, max(ends, key=lambda u: compiled(u[None])[0][0])]
    for base in bases if scanned else ():  # At its start, a layer has not yet taken up what the curve should explain.
        surface, own = compiled_surface(compiled, scanned, base, jacobian=True)
        rivals = np.tile(base, (_MOST_RIVALS, 1))[: len(found := search(surface, by_mass=True).maxima.u)]
        rivals[:, own] = found[:_MOST_RIVALS]
        ends += [ascend(compiled, u, 300) for u in rivals]
    best = max(ends, key=lambda u: compiled(u[None])[0][0])
    return np.where(_mask(compiled, sorted(nonlinear)), best, start), _distinct(
        compiled, [*ends, *relabelled(compiled, best)], upper + _mask(compiled, scanned) > 0
    )


def _mask(compiled: Compiled, names: Sequence[str]) -> Array:
    mask = np.zeros(compiled.dim)
    for name in names:
        mask[compiled.space.places[name]] = 1
    return mask


def _distinct(compiled: Compiled, ends: Sequence[Array], coupled: Array) -> Modes | None:
    """Those of the climbs that arrived at modes of their own. ``coupled`` coordinates bear on all the others."""
    kept: list[Array] = []
    for u in sorted(ends, key=lambda u: -compiled(u[None])[0][0]):
        kept += [u] * all(_is_parted(compiled, u, other) for other in kept)
    if len(kept) == 1:
        return None
    probe = np.where(coupled, _MOST_PROBES + np.cumsum(coupled), np.arange(compiled.dim) % _MOST_PROBES)
    moves, found = 1e-6 * (probe == np.arange(probe.max() + 2)[:, None]), []
    for u in kept:
        slopes = compiled(u + moves)[1]
        with np.errstate(all="ignore"):  # Where the density does not bend down, there is no mode.
            sd = ((slopes[-1] - slopes[probe, np.arange(len(u))]) / 1e-6) ** -0.5
        if np.isfinite(sd).all() and (sd > 0).all():
            u = ascend(compiled, u, 300, sd)
            (value,), (slope,) = compiled(u[None])
            found += [(value + np.log(sd).sum(), u, value, sd)] * bool((np.abs(slope * sd) < _ARRIVED).all())
        if not found:
            return None
    mass, *parts = map(np.array, zip(*found, strict=True))
    order = np.argsort(-mass)[: (mass > mass.max() - _FAR_BELOW).sum()]
    return Modes(*(part[order] for part in parts))
