"""The joint mode of a block, in the parameters as declared and with no Jacobian."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayespe.compile.by_pytensor import NoGradient
from bayespe.compile.density import Compiled
from bayespe.compile.unconstrained import Unconstrained
from bayespe.graph.importer import apply
from bayespe.laws.joint import Points
from bayespe.layers.find import interpolating
from bayespe.model.blocks import Block, find_groups
from bayespe.model.breakpoints import find_breakpoints
from bayespe.model.problem import Problem
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import FAR, from_real, to_real
from bayespe.numerics.optimise.global_maximum import LARGEST_HESSIAN, global_maximum
from bayespe.numerics.optimise.multistart import Surface
from bayespe.numerics.optimise.univariate import maximise
from bayespe.numerics.threads import single_blas
from bayespe.solvers.coordinates import Coordinates, GroupDensity, has_coordinates, trusted_range

#: Groups up to this size are searched without compiling anything.
_SMALL = 8
_MOST_DISCRETE = 60
_MOST_CENTRES = 16
_LARGEST_JACOBIAN = 4 * 10**6


def start_point(spec: Spec) -> Points:
    return {
        name: np.broadcast_to(spec.evaluate.point[name], (*spec.shape(name), spec.batch)).reshape(-1, 1)
        for name in spec.parameters
    }


def component_centres(spec: Spec) -> Points:
    """Starts at which the mixture priors are at the centres of their first components, their second, and so on."""
    centres = {}
    for prior in (factor for factor in spec.factors if factor.role == "prior"):
        if len((parameter := spec.parameters[prior.name]).centres) > 1 and spec.batch == 1:
            name, rank, shape = prior.name, prior.support_rank, spec.shape(prior.name)
            parts = [spec.evaluate(centre)[..., 0] for centre in parameter.centres[1:]]
            parts = parts if len(parts) > 1 else list(np.moveaxis(parts[0], -1 - rank, 0))
            centres[name] = np.stack([np.broadcast_to(part, shape).ravel() for part in parts[:_MOST_CENTRES]], axis=1)
    count = max((x.shape[1] for x in centres.values()), default=0)
    points = start_point(spec) | centres
    return {name: x[:, np.arange(count) % x.shape[1]] for name, x in points.items()}


@single_blas()
@np.errstate(all="ignore")
def block_mode(
    spec: Spec, support: Support, block: Block, draws: Points, compiled: Compiled | None = None
) -> dict[str, Numbers]:
    """``draws`` are a few typical points. ``compiled`` is the whole model's density, if there is one already."""
    sizes = {name: spec.size(name) * spec.batch for name in block.names}
    classes = find_groups(spec, block)
    largest = max(len(groups.names) for groups in classes)
    probes = _funnels(spec, support, block, draws) if largest > 1 and spec.batch == 1 else {}
    if probes is None:
        return {name: Numbers.withheld(size, Status.UNBOUNDED) for name, size in sizes.items()}
    starts = [{name: x[:, : 4 if largest > 12 else 8] for name, x in draws.items()}, probes, component_centres(spec)]
    hints = {name: np.hstack([points[name] for points in starts if points]) for name in block.names}
    discrete = any(spec.parameters[name].discrete for name in block.names)
    has_map = all(has_coordinates(spec, name) for name in block.names)
    if discrete and (largest > _MOST_DISCRETE or not has_map):
        return {name: Numbers.withheld(size, Status.NOT_CONVERGED) for name, size in sizes.items()}
    if not has_map or (
        not discrete and (largest > _SMALL or (compiled and len(classes[0].elements) == 1 and largest > 1))
    ):
        try:
            compiled = compiled or Compiled(Unconstrained(Problem(spec.only(block.factors), support)))
            return _by_gradient(compiled, block, draws, hints)
        except NoGradient:
            if not has_map or largest > _MOST_DISCRETE:
                return {name: Numbers.withheld(size, Status.NOT_CONVERGED) for name, size in sizes.items()}
    placed: dict[str, list[tuple[Array, Numbers]]] = defaultdict(list)
    for groups in classes:
        density = GroupDensity(spec, support, block, groups)
        if density.dim == 1:
            found = maximise(density.line(24 if density.size <= 16 and spec.batch == 1 else 1))[:, None]
        else:
            coordinates, count = Coordinates(density, range(density.dim)), next(iter(hints.values())).shape[1]
            x = np.stack([density.columns({name: x[:, i] for name, x in hints.items()}) for i in range(count)]).reshape(
                -1, density.dim
            )
            problem = np.tile(np.arange(density.size), count)
            found = global_maximum(
                coordinates.surface(jacobian=False), (np.nan_to_num(coordinates.unconstrain(x, problem)), problem)
            )
        for j, name in enumerate(density.names):
            placed[name].append((density.rows[:, j], found[:, j]))
    return {
        name: Numbers.join([part for _, part in placed[name]])[
            np.argsort(np.concatenate([rows for rows, _ in placed[name]]))
        ]
        for name in block.names
    }


@np.errstate(all="ignore")
def compiled_surface(compiled: Compiled, names: Sequence[str], base: Array, jacobian: bool) -> tuple[Surface, Array]:
    """The compiled density over the coordinates of some variables, the rest held at ``base``; and those coordinates."""
    space = compiled.space
    spec, support = space.spec, space.support
    own = np.concatenate([np.arange(space.dim)[space.places[name]] for name in names])
    floor, ceiling = [], []
    spots: list[Any] = []
    kinks: list[Any] = []
    marks = find_breakpoints(
        spec, [name for name in names if space.is_boxed(name)] if len(own) <= LARGEST_HESSIAN else [], spec.factors
    )
    for name in names:
        size, lower, upper = np.prod(space.shapes[name], dtype=int), support.lower[name], support.upper[name]
        ends = np.full((size, 2), [-FAR, FAR])
        if space.is_boxed(name):
            ends = to_real(
                np.stack(trusted_range(spec, support, Block((name,), spec.factors), name), axis=1), lower, upper
            )
        floor.append(ends[:, 0])
        ceiling.append(ends[:, 1])
        for tables, known in ((spots, marks.spots), (kinks, marks.kinks)):
            tables += list((to_real(known[name], lower, upper) if name in known else np.zeros((size, 0)))[:, None])

    def whole(u: Array) -> Array:
        if len(own) == space.dim:
            return u
        points = np.tile(base, (len(u), 1))
        points[:, own] = u
        return points

    def declared(u: Array, problem: Array) -> Array:
        points = space.constrain(whole(u))
        return np.concatenate([points[name] for name in names]).T

    surface = Surface(
        height=lambda u, problem: compiled(whole(u), jacobian)[0],
        slope=lambda u: compiled(whole(u), jacobian)[1][:, own],
        declared=declared,
        start=base[None, own],
        limits=(np.concatenate(floor)[None], np.concatenate(ceiling)[None]),
        discrete=np.zeros(len(own), bool),
        spots=spots,
        kinks=kinks,
        cost=compiled.cost,
    )
    return surface, own


def _by_gradient(compiled: Compiled, block: Block, draws: Points, hints: Points) -> dict[str, Numbers]:
    space = compiled.space
    typical = {name: draws[name] for name in space.spec.parameters}
    u = np.nan_to_num(space.unconstrain(typical))
    surface, own = compiled_surface(compiled, block.names, u[0], jacobian=False)
    if len(own) <= LARGEST_HESSIAN:
        count = hints[block.names[0]].shape[1]
        points = {name: hints.get(name, np.repeat(x[:, :1], count, axis=1)) for name, x in typical.items()}
        u = np.nan_to_num(space.unconstrain(points))
    found = global_maximum(surface, (u[:, own], np.zeros(len(u), int)))[0]
    return found.split({name: space.spec.size(name) for name in block.names})


def _funnels(spec: Spec, support: Support, block: Block, draws: Points) -> Points | None:
    """None if the density grows without end along a path that no local search would take.

    Otherwise the best point on such a path, from which a search may find a higher maximum.
    """
    base = {name: draws[name][:, :1] for name in block.names}
    best: tuple[float, Points] = (-np.inf, {})
    for path in _paths(spec, support, block, base):
        values = spec.logp(path, block.factors)
        first, second = np.diff(values[1:])
        if first > 0.5 and second > 0.9 * first and np.isfinite(second):
            return None
        if np.nanmax([values[0], -np.inf]) > best[0]:
            best = (values[0], {name: x[:, :1] for name, x in path.items()})
    return best[1]


def _through_the_data(spec: Spec, factor: Factor, name: str, base: Points) -> Array | None:
    """The vector that leaves no residual, if the mean is linear in it."""
    if (size := spec.size(name)) ** 2 > _LARGEST_JACOBIAN or factor.value is None:
        return None
    gap = apply(pt.sub, factor.value, factor.distribution.args["mu"])
    (gaps,) = spec.run([gap], {key: x + np.eye(len(x), size + 1, 1) * (key == name) for key, x in base.items()})
    return base[name] + np.linalg.lstsq(gaps[:, :1] - gaps[:, 1:], gaps[:, :1])[0] if np.isfinite(gaps).all() else None


def _paths(spec: Spec, support: Support, block: Block, base: Points) -> Iterator[Points]:
    """Sequences of four points, along which spreads vanish while what they spread about stays at its centre."""
    steps = np.array([3.0, 8.0, 14.0, 20.0])

    def pushed(points: Points, name: str, by: Array | float) -> Points:
        lower, upper = support.lower[name], support.upper[name]
        return points | {name: from_real(to_real(points[name], lower, upper) + by * steps, lower, upper)}

    still = {name: np.repeat(x, len(steps), axis=1) for name, x in base.items()}
    movable = [name for name in block.names if not (spec.parameters[name].discrete or spec.parameters[name].constraint)]
    priors = [factor for factor in block.factors if factor.role == "prior"]
    for prior in priors:
        parents = [name for name in movable if name in prior.logp.free - {prior.name}]
        for chosen in dict.fromkeys([*((name,) for name in parents), tuple(parents)]) if parents else ():
            for side in (-1, 1):
                points = still
                for name in chosen:
                    points = pushed(points, name, side)
                for child in priors:
                    if set(chosen) & (child.logp.free - {child.name}):
                        points = points | {child.name: spec.run(spec.parameters[child.name].centres[:1], points)[0]}
                yield points
        if parents and prior.name in movable and np.isfinite(support.lower[prior.name]).all():
            # A small shape puts a pole at the bound, unless the data keep every element away from it.
            small = still | {name: pushed(still, name, -1)[name][:, [1] * len(steps)] for name in parents}
            yield pushed(small, prior.name, -(base[prior.name] == base[prior.name].min()).astype(float))
    for factor in block.factors:
        for name in (name for name in interpolating(spec, factor) if name in movable):
            if (fitted := _through_the_data(spec, factor, name, base)) is not None:
                points = still | {name: np.repeat(fitted, len(steps), axis=1)}
                for spread in sorted(factor.distribution.args["sigma"].free & set(movable)):
                    yield pushed(points, spread, -1)
        if factor.distribution.family == "Mixture" and factor.role == "data" and factor.value is not None:
            # One component shrinks onto the least observation.
            for args in (part.args for part in factor.distribution.parts if {"mu", "sigma"} <= set(part.args)):
                for centre, spread in product(sorted(args["mu"].free), sorted(args["sigma"].free & set(movable))):
                    moved = np.vstack([np.full(len(steps), spec.evaluate(factor.value).min()), still[centre][1:]])
                    yield pushed(still | {centre: moved}, spread, -np.eye(spec.size(spread), 1))
