"""What risk and power share: true values, data drawn at them, and the posteriors of many data sets."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bayespe.arguments import Executor, Seed, check_executor, labelled, one_of, real_array, refusal, whole_number
from bayespe.errors import InputError
from bayespe.estimates.quantity import count_of
from bayespe.estimates.source import Source
from bayespe.graph.nodes import walk
from bayespe.laws.joint import Points
from bayespe.model.data import with_data_sets
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.pipeline.batches.tasks import Portable, run_tasks
from bayespe.pipeline.route import OneAtATime, run
from bayespe.sampling.request import Request, whole_seed
from bayespe.solvers.prior import draw_data, draw_prior, draw_variable
from bayespe.solvers.quadrature import MANY, Effort

AT = "a dict of each parameter's points, such as {'p': [0.1, 0.5]}"
_FEWEST_SIMULATIONS = 20
#: The simulations at each point are split into this many tasks, whatever runs them.
_TASKS = 4

#: The seed, the number of data sets if the user chose it, and the executor.
type Simulation = tuple[int, int | None, Executor | None]


def simulation_of(seed: Seed, simulations: int | None, executor: Executor | None) -> Simulation:
    """Checked whether or not a simulation turns out to be needed."""
    check_executor(executor)
    count = None if simulations is None else whole_number("simulations", simulations, _FEWEST_SIMULATIONS)
    return whole_seed(seed), count, executor


def true_values(spec: Spec, at: Any, names: Sequence[str] = (), groups: Collection[str] = ()) -> Points:
    """The points of ``at``. They must cover all that the data and these variables depend on, but for the ``groups``."""
    points = {}
    for name in labelled("at", at, AT):
        one_of("A name in at", name, spec.parameters)
    needed = frozenset().union(
        *(factor.logp.free for factor in spec.observed), *(spec.node(name).free for name in names)
    )
    for name in reversed(list(spec.parameters)):
        if name in needed and name in groups and name not in at:
            needed = (needed | spec.prior(name).variables) - {name}
    for name in sorted(needed - set(at)):
        raise InputError(f"at needs a value for '{name}' too.")
    for name, given in at.items():
        x, shape = real_array(f"at['{name}']", given).astype(float), spec.shape(name)
        if x.shape != shape and x.shape[1:] != shape:
            raise InputError(
                f"Each point of '{name}' must have the shape {shape}, but at gives an array of shape {x.shape}."
            )
        points[name] = x.reshape(-1, spec.size(name)).T
        if not np.isfinite(x).all() or not x.size:
            raise refusal(f"at['{name}']", "one or more finite numbers", given)
        if spec.parameters[name].discrete and (x != np.rint(x)).any():
            raise refusal(f"at['{name}']", "whole numbers, as the variable is discrete", given)
    if len(counts := {x.shape[1] for x in points.values()} - {1}) > 1:
        raise InputError(f"The parameters in at have different numbers of points: {sorted(counts)}.")
    points = {name: np.broadcast_to(x, (len(x), max(counts, default=1))) for name, x in points.items()}
    # The true value may lie outside the prior's support, but not outside the likelihood's.
    for factor in spec.observed:
        checks = [
            c
            for node in walk([factor.logp])
            if node.kind == "Check"
            for c in node.args[1:]
            if c.free and not c.data & factor.value.data  # type: ignore[union-attr]
        ]
        checks = [check for check in checks if check.free <= points.keys()]
        for holds in spec.run(checks, points) if checks and factor.distribution.family != "Uniform" else ():
            for index in np.flatnonzero(~holds.all(axis=0))[:1]:
                raise InputError(f"Point {index} of at is not a valid parameter for '{factor.name}'.")
    return points


def as_given(spec: Spec, points: Points) -> dict[str, Array]:
    """In each variable's shape, with the points along the first axis."""
    return {name: np.moveaxis(x.reshape(*spec.shape(name), -1), -1, 0) for name, x in points.items()}


def affordable(spec: Spec, points: Points | None, usual: int) -> int:
    """The data sets for each point: fewer than usual where the points or the rows are many."""
    usual //= int(np.clip(count_of(points or {}) / 10, 1, 10))
    return max(200, min(usual, 4 * 10**7 // sum(spec.evaluate(f.logp).size for f in spec.observed)))


def repeated[Result](
    task: Callable[..., Result], job: Portable, points: Points | None, seed: int, count: int, executor: Executor | None
) -> list[list[Result]]:
    """For each point, the results of ``task(job, point, count, seed)``. All points get the same random numbers."""
    grid = [points and {k: x[:, i : i + 1] for k, x in points.items()} for i in range(count_of(points or {}))]
    counts = [len(part) for part in np.array_split(range(count), _TASKS)]
    tasks = [(job, point, own, (seed, part)) for point in grid for part, own in enumerate(counts)]
    done = dict(run_tasks(task, tasks, executor))
    return [[done[_TASKS * point + part] for part in range(_TASKS)] for point in range(len(grid))]


def drawn(
    spec: Spec, point: Points | None, count: int, rng: np.random.Generator, groups: Collection[str] = ()
) -> tuple[Points, dict[str, Array]]:
    """True values, from the prior unless one is given, and a data set for each. Groups come from their population."""
    points = {k: np.repeat(x, count, axis=1) for k, x in point.items()} if point else draw_prior(spec, count, rng)
    for name in spec.parameters:
        if name not in points and name in groups and spec.prior(name).variables - {name} <= points.keys():
            points[name] = draw_variable(spec, name, points, rng, count)
    return points, draw_data(spec, points, rng, count)


def batches(spec: Spec, data: Mapping[str, Array], most: int = 20_000) -> Iterator[tuple[int, Spec]]:
    """The data sets in parts that fit in memory, each with the place of its first."""
    step = max(1, min(most, 2 * 10**6 // sum(x[..., 0].size for x in data.values())))
    for first in range(0, next(iter(data.values())).shape[-1], step):
        yield first, with_data_sets(spec, {name: x[..., first : first + step] for name, x in data.items()})


def posteriors(spec: Spec, seed: int, alone: Effort = MANY) -> Iterator[tuple[Spec, Source]]:
    """A batch's posteriors in order: together where they are exact, and else each by itself, with this effort."""
    try:
        source = run(spec, MANY if spec.batch > 1 else alone, Request(seed=seed, chains=2)).source
    except OneAtATime:
        for part in np.array_split(np.arange(spec.batch), 2):
            yield from posteriors(spec.take(part), seed + int(part[0]), alone)
    else:
        yield spec, source
