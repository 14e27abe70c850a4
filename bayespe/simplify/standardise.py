"""Writes each element of a layer as its approximate conditional mean, plus that sd times a new variable.

The approximation takes the data for one Normal measurement of each element. With no information that is the non-centred
form, and with much it is the centred one (Gorinova, Moore and Hoffman 2020; Kleppe 2019). In a random walk or an
autoregression, an element is conditioned on the one before it and on all measurements from its own on. Either way it is
an exact change of variables.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node, constant, leaf
from bayespe.laws.joint import Points
from bayespe.model.nonlinear import nonlinear_variables
from bayespe.model.problem import Problem
from bayespe.model.records import Distribution
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.simplify.step import Simplified


@dataclass(frozen=True, slots=True, eq=False)
class Measurement:
    """For each element x, the data's log likelihood is taken to be ``pull * x - precision * x**2 / 2``."""

    precision: Array
    pull: Array


#: The families that a shift and a scale describe, each with the name of its scale.
_SCALES = {"Normal": "sigma", "LogNormal": "sigma", "StudentT": "sigma", "Laplace": "b", "Logistic": "s"}


def funnel_prone(problem: Problem) -> list[str]:
    """Chains, and variables whose spread is unknown and reaches the data only through them."""
    spec, support = problem.spec, problem.support
    in_data = frozenset().union(*(factor.logp.free for factor in spec.observed))
    return [
        name
        for name, parameter in spec.parameters.items()
        if (prior := spec.prior(name).distribution).steps
        or (prior.family in _SCALES and scale_of(spec, name).free - in_data)
        if not parameter.constraint
        and (support.lower[name] == (0 if prior.family == "LogNormal" else -np.inf)).all()
        and np.isinf(support.upper[name]).all()
    ]


def scale_of(spec: Spec, name: str) -> Node:
    prior = spec.prior(name).distribution
    return prior.steps[2] if prior.steps else prior.args[_SCALES[prior.family]]


class _Conditional:
    """Each element is ``kept`` times ``mu + sigma**2 * pull``, give or take ``sigma * sqrt(kept)``."""

    def __init__(self, spec: Spec, name: str, measurement: Measurement) -> None:
        prior, self.old = spec.prior(name).distribution, spec.node(name)
        self.positive, self.sigma = prior.family == "LogNormal", scale_of(spec, name)
        self.x = apply(pt.log, self.old) if self.positive else self.old
        self.precision, self.pull = (
            constant(x.reshape(spec.shape(name))) for x in (measurement.precision, measurement.pull)
        )
        self.gain: Node | None = None
        if prior.steps:
            self.shift, self.gain, _ = prior.steps
            both = apply(_filtered, self.precision, self.pull, *prior.steps)
            self.precision, self.pull = (apply(lambda both, row=row: both[row], both) for row in (0, 1))
            self.mu = apply(lambda m, g, x: m + g * pt.roll(x, 1, axis=-1), self.shift, self.gain, self.x)
        else:
            self.shift = self.mu = prior.args["mu"]
        self.kept = apply(lambda w, s: 1 / (1 + w * s**2), self.precision, self.sigma)
        self.sd = apply(lambda k, s: s * pt.sqrt(k), self.kept, self.sigma)

    def mean(self, mu: Node) -> Node:
        return apply(lambda k, m, s, h: k * (m + s**2 * h), self.kept, mu, self.sigma, self.pull)

    def declared(self, z: Node) -> Node:
        x = apply(lambda m, s, z: m + s * z, self.mean(self.shift), self.sd, z)
        if self.gain is not None:
            x = apply(_accumulated, x, apply(pt.mul, self.kept, self.gain))
        return apply(pt.exp, x) if self.positive else x


def _filtered(precision: Any, pull: Any, shift: Any, gain: Any, sigma: Any) -> Any:
    """The precision and the pull on each element of a chain, from its own measurement and all later ones."""

    def step(w: Any, h: Any, m: Any, g: Any, s: Any, later_w: Any, later_h: Any) -> Any:
        w, h = w + later_w, h + later_h
        share = g / (1 + w * s**2)
        return share * g * w, share * (h - w * m), w, h

    sequences, none = [x.ravel()[::-1] for x in (precision, pull, shift, gain, sigma)], pt.zeros((), "float64")
    found = pytensor.scan(step, sequences, [none, none, None, None], return_updates=False)
    return pt.stack([x[::-1].reshape(precision.shape) for x in found[2:]])


def _accumulated(own: Any, gain: Any) -> Any:
    sequences, none = [own.ravel(), gain.ravel()], pt.zeros((), "float64")
    return pytensor.scan(lambda a, g, last: a + g * last, sequences, [none], return_updates=False).reshape(own.shape)


def standardised(problem: Problem, measurements: Mapping[str, Measurement]) -> Simplified:
    spec = problem.spec
    if measurements:  # A change of variables makes no modes, though it multiplies parameters.
        factors = [replace(f, nonlinear=frozenset(nonlinear_variables(spec, [f]))) for f in spec.factors]
        problem = problem.only(factors)
    simplified = Simplified(problem)
    for name, measurement in measurements.items():
        simplified = simplified.then(partial(_one, name, measurement))
    return simplified


def _one(name: str, measurement: Measurement, problem: Problem) -> Simplified:
    spec, support, prior = problem.spec, problem.support, problem.spec.prior(name)
    given, new = _Conditional(spec, name, measurement), leaf("Free", name, "float64", spec.node(name).ndim)
    x, z = given.declared(new), apply(lambda x, m, s: (x - m) / s, given.x, given.mean(given.mu), given.sd)

    def density(z: Any, k: Any, w: Any, h: Any, m: Any, s: Any) -> Any:
        return (pt.log(k / (2 * np.pi)) - (s * k * (h - w * m) + pt.sqrt(k) * z) ** 2) / 2

    changed, zeros = spec.rewired({given.old: x}), constant(np.zeros(spec.shape(name)))
    if prior.distribution.family in ("Normal", "LogNormal"):  # This keeps its digits as the scale vanishes.
        logp = apply(density, new, given.kept, given.precision, given.pull, given.mu, given.sigma)
    else:
        logp = apply(lambda own, sd: own.sum() + pt.log(sd).sum(), changed.prior(name).logp, given.sd)
    own = replace(prior, logp=logp, value=new, distribution=Distribution("Standardised"), forward=None)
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


@np.errstate(all="ignore")  # An element that did not move, or overflowed, is not measured.
def remeasured(spec: Spec, name: str, old: Measurement, points: Points, slopes: Array) -> Measurement:
    """From some points as declared, and the gradient at each by the variable as ``old`` standardised it."""
    given = _Conditional(spec, name, old)
    nodes = [given.x, given.mu, given.sigma, given.sd, given.kept, given.gain or constant(0.0)]
    nodes = [apply(pt.second, given.old, node) for node in nodes]
    x, mu, sigma, sd, kept, gain = spec.run(nodes, {key: points[key] for key in spec.parameters})
    whole, prior = slopes / sd, (mu - x) / sigma**2
    score = whole - prior - np.roll(gain * (kept * whole - prior), -1, axis=0)
    precision = score.std(axis=1) / x.std(axis=1)
    pull = score.mean(axis=1) + precision * x.mean(axis=1)
    return Measurement(*np.where(np.isfinite(precision + pull), [precision, pull], 0))
