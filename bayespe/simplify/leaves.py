"""Drops the variables on which nothing depends, such as missing values. They follow from the rest by forward draws."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from bayespe.laws.joint import Points
from bayespe.model.problem import Problem
from bayespe.model.records import Factor
from bayespe.model.simulate import simulate
from bayespe.model.spec import Spec
from bayespe.simplify.step import Simplified


def find_leaves(spec: Spec, factors: Sequence[Factor]) -> list[Factor]:
    """The priors of missing or discrete values that have parents and no children."""

    def is_leaf(factor: Factor) -> bool:
        parameter = spec.parameters[factor.name]
        unused = not any(factor.name in other.logp.free for other in factors if other is not factor)
        return unused and not parameter.restricted and (parameter.discrete or factor.name.endswith("_unobserved"))

    return [f for f in factors if f.role == "prior" and f.distribution.args and f.logp.free - {f.name} and is_leaf(f)]


def without_leaves(problem: Problem, leaves: Sequence[Factor]) -> Simplified:
    core = problem.only(factor for factor in problem.spec.factors if factor not in leaves)
    return Simplified(core, partial(with_leaves, problem.spec, leaves), as_declared=not leaves)


def with_leaves(spec: Spec, leaves: Sequence[Factor], points: Points, rng: np.random.Generator) -> Points:
    points = {name: x.astype(spec.node(name).dtype, copy=False) for name, x in points.items()}
    for factor in leaves:
        count = next(iter(points.values())).shape[1]
        points[factor.name] = simulate(spec, factor, points, rng, count).reshape(-1, count)
    return points
