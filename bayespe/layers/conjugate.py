"""Conjugate elements, integrated by the ratio of two normalising constants.

The likelihood's coefficients are read off its own graph at a few values of the layer. So they may depend on the top in
any way, and no rule need know the likelihood's family. The density at other values confirms them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node, constant, substitute
from bayespe.laws.conditionals import ByFormula, Conditionals
from bayespe.laws.families import Beta, Gamma, NamedDensity
from bayespe.laws.joint import Points
from bayespe.layers.layer import Layer, NotALayer, count_of
from bayespe.layers.separate import by_element, terms_of
from bayespe.model.problem import Problem
from bayespe.numbers import Array
from bayespe.numerics.threads import side_by_side


@dataclass(frozen=True, slots=True, kw_only=True)
class _Prior:
    """A density whose logarithm is its parameters times some functions of x, give or take a fixed term."""

    functions: Callable[[Array], list[Array]]
    #: From the arguments as PyMC stores them.
    parameters: Callable[..., list[Any]]
    log_normaliser: Callable[..., Any]
    marginals: Callable[..., NamedDensity]
    upper: float = np.inf


def _gamma_normaliser(shape: Any, rate: Any) -> Any:
    return pt.gammaln(shape) - shape * pt.log(rate)


def _gamma(parameters: Callable[..., list[Any]], power: int = 1) -> _Prior:
    return _Prior(
        functions=lambda x: [power * np.log(x), -(x**power)],
        parameters=parameters,
        log_normaliser=_gamma_normaliser,
        marginals=lambda shape, rate: Gamma(shape=shape, rate=rate, power=power),
    )


PRIORS = {
    "Beta": _Prior(
        functions=lambda x: [np.log(x), np.log1p(-x)],
        parameters=lambda a, b: [a, b],
        log_normaliser=lambda a, b: pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b),
        marginals=lambda a, b: Beta(alpha=a, beta=b),
        upper=1.0,
    ),
    "Gamma": _gamma(lambda shape, scale: [shape, 1 / scale]),
    "Exponential": _gamma(lambda scale: [pt.ones_like(scale), 1 / scale]),
    "InverseGamma": _gamma(lambda shape, scale: [shape, scale], -1),
    "Dirichlet": _Prior(
        functions=lambda x: [np.log(x)],
        parameters=lambda a: [a],
        log_normaliser=lambda a: pt.gammaln(a).sum(-1) - pt.gammaln(a.sum(-1)),
        marginals=lambda a: Beta(alpha=a, beta=a.sum(axis=-2, keepdims=True) - a),
        upper=1.0,
    ),
}
#: Elements that the graph does not show to be independent are probed one at a time, up to this many.
MOST_TANGLED = 6
#: Coefficients are differences of log densities, and those of larger ones are mostly rounding.
_LARGEST_PROBE = 1e11
_MOST_INVERTED = 4 * 10**5


def may_be_conjugate(problem: Problem, name: str) -> bool:
    family, support = problem.spec.prior(name).distribution.family, problem.support
    own_constraint = "simplex" if family == "Dirichlet" else None
    if family not in PRIORS or problem.spec.parameters[name].constraint != own_constraint:
        return False
    return bool((support.lower[name] == 0).all() and (support.upper[name] == PRIORS[family].upper).all())


class ConjugateLayer(Layer):
    title = "conjugate"

    def __init__(self, problem: Problem, names: Sequence[str]) -> None:
        super().__init__(spec := problem.spec, names)
        priors = [spec.prior(name) for name in names]
        if any(len(prior.variables.intersection(names)) > 1 for prior in priors):
            raise NotALayer
        self._others = [factor for factor in self.factors if factor not in priors]
        self._kinds = {name: PRIORS[prior.distribution.family] for name, prior in zip(names, priors, strict=True)}
        self._base = {
            name: np.full(spec.size(name), 0.4) if self._kinds[name].upper == 1 else spec.evaluate.point[name].ravel()
            for name in names
        }
        try:
            self._terms = terms_of(spec, names[0], self._others) if len(names) == 1 else None
        except NotALayer:
            self._terms = None
        if self._terms is None and self.size > MOST_TANGLED:
            raise NotALayer
        self._gains = {name: self._probed(name) for name in names}
        self._before = {name: self._parameters(name) for name in names}
        explained = [
            apply(lambda gain, f: -(gain * f).sum(), gain, f.reshape(spec.shape(name)))
            for name in names
            for gain, f in zip(self._gains[name], self._kinds[name].functions(self._base[name]), strict=True)
        ]
        self._rest = apply(pt.add, self._total(self._base), *explained)
        self._confirm(problem)

    def _parameters(self, name: str) -> list[Node]:
        args, kind = self.spec.prior(name).distribution.args.values(), self._kinds[name]
        return [apply(lambda *args, i=i: kind.parameters(*args)[i] * 1.0, *args) for i in range(len(self._gains[name]))]

    def _held(self, nodes: Sequence[Node], values: dict[str, Array]) -> list[Node]:
        spec = self.spec
        return substitute(nodes, {spec.node(name): constant(x.reshape(spec.shape(name))) for name, x in values.items()})

    def _total(self, values: dict[str, Array]) -> Node:
        logps = self._held([factor.logp for factor in self._others], values)
        return apply(lambda *terms: pt.add(0.0, *(term.sum() for term in terms)), *logps)

    def _each(self, name: str, x: Array) -> Node:
        """What each element adds to the log likelihood at x, give or take a constant."""
        if self._terms is not None:
            nodes, places = zip(*self._terms[0], strict=True) if self._terms[0] else ((), ())
            return apply(
                lambda x: x[:-1], by_element(list(zip(self._held(nodes, {name: x}), places, strict=True)), len(x))
            )
        one_moved = np.where(np.eye(len(x), dtype=bool), x, self._base[name])
        return apply(lambda *x: pt.stack(x), *(self._total(self._base | {name: row}) for row in one_moved))

    def _probed(self, name: str) -> list[Node]:
        """What the likelihood adds to each of the prior's parameters."""
        kind, base, shape = self._kinds[name], self._base[name], self.spec.shape(name)
        probes = [base * ratio for ratio in (1, 0.25, 2)[: 1 + len(kind.functions(base))]]
        changes = np.array([kind.functions(x) for x in probes[1:]]) - np.array(kind.functions(base))
        inverse = np.moveaxis(np.linalg.inv(np.moveaxis(changes, 2, 0)), 0, 2)
        first, *heights = (self._each(name, x) for x in probes)
        rises = apply(lambda first, *heights: pt.stack(heights) - first, first, *heights)
        gains = [apply(lambda row, rises: (row * rises).sum(0).reshape(shape), row, rises) for row in inverse]
        # Rounding must not turn no successes into slightly fewer than none, nor make equal elements differ.
        return [x if x.free else constant(_snapped(self.spec.evaluate(x)[..., 0])) for x in gains]

    def _confirm(self, problem: Problem) -> None:
        reaches = np.array([0.3, 1, 2, 4, 8, 14])
        count, rng = len(reaches), np.random.default_rng(0)
        points = problem.scattered(count)
        claimed = self.at([self._rest], points, count)[0][0]
        size = np.abs(claimed)
        for name, kind in self._kinds.items():
            odds = np.exp(reaches * rng.uniform(-1, 1, (self.spec.size(name), count)))
            points[name] = odds / (1 + odds) if kind.upper == 1 else odds * self._base[name][:, None]
            parts = np.array(self.at(self._gains[name], points, count)) * kind.functions(points[name])
            claimed, size = claimed + parts.sum(axis=(0, 1)), size + np.abs(parts).sum(axis=(0, 1))
        own = self.spec.logp(points, self._others) if self._others else 0 * claimed
        with np.errstate(invalid="ignore"):
            agree = np.abs(own - claimed) <= 1e-8 * (1 + size)
        if not (agree | ~(np.isfinite(own) | np.isfinite(claimed))).all() or agree.sum() < 3:
            raise NotALayer

    @cached_property
    def log_marginal(self) -> Node:
        parts = [self._rest]
        if any(gain.free for gains in self._gains.values() for gain in gains):
            parts.append(apply(lambda x: pt.switch(abs(x) < _LARGEST_PROBE, 0.0, -np.inf), self._total(self._base)))
        for name, kind in self._kinds.items():
            before, gains = self._before[name], self._gains[name]
            repeats: Array = np.ones(())
            alike = all(self.spec.evaluate(x).size == 1 for x in before) and not any(x.free for x in gains)
            if alike and len(gains) == 2:  # Elements with the same data are computed once.
                rows, repeats = np.unique([self.spec.evaluate(x).ravel() for x in gains], axis=1, return_counts=True)
                before, gains = [apply(pt.sum, x) for x in before], list(map(constant, rows))

            def ratio(repeats: Any, *args: Any, kind: _Prior = kind) -> Any:
                before, gains = args[: len(args) // 2], args[len(args) // 2 :]
                after = kind.log_normaliser(*(a + b for a, b in zip(before, gains, strict=True)))
                positive = pt.all([(x > 0).all() for x in before])
                return pt.switch(positive, (repeats * (after - kind.log_normaliser(*before))).sum(), -np.inf)

            parts.append(apply(ratio, repeats, *before, *gains))
        return apply(pt.add, *parts)

    @cached_property
    def _updated(self) -> dict[str, list[Node]]:
        pairs = {name: zip(self._before[name], self._gains[name], strict=True) for name in self.names}
        return {name: [apply(pt.add, a, b) for a, b in own] for name, own in pairs.items()}

    def _after(self, name: str, top: Points, count: int) -> list[Array]:
        return [x.reshape(*self.spec.shape(name), count) for x in self.at(self._updated[name], top, count)]

    def conditionals(self, top: Points, node: Node) -> Conditionals | None:
        if node.kind != "Free":
            return None
        return ByFormula(
            self._kinds[node.payload].marginals(*self._after(node.payload, top, count_of(top))), count_of(top)
        )

    def draw(self, top: Points, u: Array) -> Points:
        ends = np.cumsum([self.spec.size(name) for name in self.names])[:-1]
        return {name: self._drawn(name, top, own) for name, own in zip(self.names, np.split(u, ends), strict=True)}

    def _drawn(self, name: str, top: Points, u: Array) -> Array:
        drawn, step = np.empty(u.shape), max(1, _MOST_INVERTED // len(u))
        top = {key: np.broadcast_to(top[key], (len(top[key]), u.shape[1])) for key in self.given}

        def fill(start: int) -> None:
            levels = u[:, (own := slice(start, start + step))]
            after = self._after(name, {key: x[:, own] for key, x in top.items()}, levels.shape[1])
            law = Gamma(shape=after[0], rate=1.0) if len(after) == 1 else self._kinds[name].marginals(*after)
            # Inverse CDFs keep Sobol points even, but take fifty times as long as other draws.
            rng = np.random.default_rng(levels[:2, 0].copy().view(np.uint64))
            x = law.random(1, rng) if u.size > _MOST_INVERTED else law.ppf(levels.ravel(), np.arange(law.size))
            x = np.maximum(x, 1e-300).reshape(after[0].shape)
            drawn[:, own] = (x / x.sum(axis=-2, keepdims=True) if len(after) == 1 else x).reshape(levels.shape)

        side_by_side(fill, range(0, u.shape[1], step))
        return drawn


def _snapped(gains: Array) -> Array:
    mantissa, exponent = np.frexp(np.where(np.abs(gains) < 1e-11 * np.abs(gains).max(initial=0), 0.0, gains))
    return np.ldexp(np.round(mantissa * 2**36) / 2**36, exponent)
