"""The parameters along which a density may have modes that lie far apart, such as a position or a frequency."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from bayespe.errors import Unavailable
from bayespe.graph.nodes import MOVES, Node, varying
from bayespe.graph.signs import is_positive
from bayespe.model.records import Factor
from bayespe.model.simulate import draws_at_once, simulate
from bayespe.model.spec import Spec
from bayespe.numbers import Array

#: A longer vector is a layer, whose elements the search does not take one by one.
LONGEST = 64
_PRIOR_DRAWS, _QUANTILES = 4096, 256
_LINEAR = {"add", "sub", "neg", "mul", "truediv", "cast", "switch", "second", "Check", "Dot", "Sum", "CumOp", *MOVES}
_MONOTONE = {"exp", "expm1", "log", "log1p", "sqrt", "sigmoid", "softplus", "tanh", "erf", "erfc", "Softmax"}
_MONOTONE_IF_POSITIVE = {"pow", "sqr", "abs", "sign", "reciprocal"}


def nonlinear_variables(spec: Spec, factors: Sequence[Factor]) -> set[str]:
    """Those that reach a distribution other than through a linear predictor and a monotone link."""
    positive = [name for name, p in spec.parameters.items() if any((spec.evaluate(x) >= 0).all() for x in p.lower)]

    def is_monotone(node: Node) -> bool:
        if node.kind in _MONOTONE_IF_POSITIVE:
            return is_positive(node.args[0], spec.evaluate, positive, or_zero=True)
        return node.kind in _MONOTONE or node.kind in _LINEAR

    def predictor(node: Node) -> Node:
        while is_monotone(node) and len(free := [arg for arg in node.args if arg.free]) == 1:
            node = free[0]
        return node

    plain = [factor for factor in factors if factor.nonlinear is None]
    roots = [x for f in plain for x in ([f.logp] if f.role == "potential" else f.arguments) if x.free]
    names = {name for factor in factors for name in factor.nonlinear or ()}
    for node in varying(map(predictor, roots)):
        if node.args and node.kind not in _LINEAR:
            # A monotone function of a parameter by itself only renames it. One for each row is a curve.
            spread = np.prod(spec.evaluate.shape(node)) > max(
                map(spec.size, node.free & spec.parameters.keys()), default=0
            )
            names |= node.free if spread or not is_monotone(node) else set()
    return {name for name in names & spec.parameters.keys() if spec.size(name) <= LONGEST}


def prior_grid(spec: Spec, name: str) -> Array:
    """For each element and data set, points that cover its prior: quantiles, and even steps between the extremes."""
    prior = next((factor for factor in spec.factors if factor.role == "prior" and factor.name == name), None)
    if prior is not None and draws_at_once(prior):
        with suppress(Unavailable):
            first = spec.take(np.zeros(1, int)) if spec.batch > 1 else spec
            draws = np.sort(
                simulate(first, prior, {}, np.random.default_rng(0), _PRIOR_DRAWS).reshape(-1, _PRIOR_DRAWS)
            )
            even = np.linspace(draws[:, 0], draws[:, -1], _QUANTILES // 2, axis=1)
            return np.repeat(np.hstack([draws[:, :: _PRIOR_DRAWS // _QUANTILES], even]), spec.batch, axis=0)
    return np.empty((spec.size(name) * spec.batch, 0))
