"""Writes each element of a Normal layer as its approximate conditional mean, plus that sd times a new variable.

The approximation takes the data for one Normal measurement of the element. With no information that is the non-centred
form, and with much it is the centred one (Gorinova, Moore and Hoffman 2020; Kleppe 2019). Either way it is an exact
change of variables.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node, constant, leaf
from bayespe.laws.joint import Points
from bayespe.model.problem import Problem
from bayespe.model.records import Distribution
from bayespe.numbers import Array
from bayespe.simplify.step import Simplified

#: For each variable, the precision and the value of the measurement of each element.
type Measurements = Mapping[str, tuple[Array, Array]]

_LOWEST = {"Normal": -np.inf, "LogNormal": 0.0}


def funnel_prone(problem: Problem) -> list[str]:
    """Normal and LogNormal variables whose spread is unknown and reaches the data only through them."""
    spec, support = problem.spec, problem.support
    in_data = frozenset().union(*(factor.logp.free for factor in spec.observed))
    return [
        name
        for name, parameter in spec.parameters.items()
        if (prior := spec.prior(name).distribution).family in _LOWEST
        and prior.args["sigma"].free - in_data
        and not parameter.constraint
        and (support.lower[name] == _LOWEST[prior.family]).all()
        and np.isinf(support.upper[name]).all()
    ]


def standardised(problem: Problem, measurements: Measurements) -> Simplified:
    simplified = Simplified(problem)
    for name, (precision, value) in measurements.items():
        shape = problem.spec.shape(name)
        known = constant(precision.reshape(shape)), constant(value.reshape(shape))
        simplified = simplified.then(lambda earlier, name=name, known=known: _one(earlier, name, *known))  # type: ignore[misc]
    return simplified


def _one(problem: Problem, name: str, precision: Node, value: Node) -> Simplified:
    spec, support, prior = problem.spec, problem.support, problem.spec.prior(name)
    (mu, sigma), positive = prior.distribution.args.values(), prior.distribution.family == "LogNormal"
    old, new = spec.node(name), leaf("Free", name, "float64", spec.node(name).ndim)
    kept = apply(lambda w, s: 1 / (1 + w * s**2), precision, sigma)  # The prior's share in the conditional.
    mean, sd = apply(lambda k, m, c: c + k * (m - c), kept, mu, value), apply(lambda k, s: s * pt.sqrt(k), kept, sigma)
    x = apply(lambda m, s, z: (pt.exp if positive else pt.identity)(m + s * z), mean, sd, new)
    z = apply(lambda m, s, x: ((pt.log(x) if positive else x) - m) / s, mean, sd, old)

    def density(z: Any, k: Any, w: Any, c: Any, m: Any, s: Any) -> Any:
        return (pt.log(k / (2 * np.pi)) - (w * s * k * (c - m) + pt.sqrt(k) * z) ** 2) / 2

    logp = apply(density, new, kept, precision, value, mu, sigma)
    own = replace(prior, logp=logp, value=new, distribution=Distribution("Standardised"), forward=None)
    changed, zeros = spec.rewired({old: x}), constant(np.zeros(spec.shape(name)))
    parameter = replace(spec.parameters[name], node=new, start=zeros, centres=(zeros,), lower=())
    changed = replace(
        changed,
        parameters={**changed.parameters, name: parameter},
        factors=tuple(own if before is prior else f for before, f in zip(spec.factors, changed.factors, strict=True)),
    )

    def restore(points: Points, rng: np.random.Generator) -> Points:
        return points | {name: changed.run([x], {key: points[key] for key in x.free})[0]}

    def project(points: Points) -> Points:
        return points | {name: spec.run([z], {key: points[key] for key in z.free})[0]}

    unbounded = replace(support, lower={**support.lower, name: -support.upper[name]})
    return Simplified(Problem(changed, unbounded), restore, project, as_declared=False)
