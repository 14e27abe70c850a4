"""Graphs of log densities in terms of sufficient statistics."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node
from bayespe.graph.stable import Stabiliser
from bayespe.numbers import Array


def total(terms: Sequence[Node]) -> Node:
    return terms[0] if len(terms) == 1 else apply(pt.add, *terms)


def log_term(x: Node, times: Node, complement: bool = False) -> Node:
    log = Stabiliser().logarithm(apply(lambda x: pt.log1p(-x) if complement else pt.log(x), x))
    return apply(lambda log, a: pt.switch(pt.eq(a, 0), 0.0, a * log), log, times)


def power_term(x: Node, rate: Node, power: float) -> Node:
    return apply(lambda x, rate: -rate * (x if power == 1 else x**power), x, rate)


def square_term(x: Node, precision: Node, centre: Node) -> Node:
    return apply(lambda x, precision, centre: -0.5 * precision * (x - centre) ** 2, x, precision, centre)


def wave_term(x: Node, size: Node, angle: Node) -> Node:
    return apply(lambda x, size, angle: size * pt.cos(x - angle), x, size, angle)


def walled(logp: Node, x: Node, lower: Node, upper: Node) -> Node:
    return apply(lambda logp, x, a, b: pt.switch((x >= a) & (x <= b), logp, -np.inf), logp, x, lower, upper)


def _flat(x: Any) -> Any:
    return x if x.ndim == 1 else x[None] if x.ndim == 0 else x.ravel()


def elements(x: Node, index: Array) -> Node:
    """The elements of x at flat positions; a scalar stands for itself."""
    return x if x.ndim == 0 else apply(lambda x, index: _flat(x)[index], x, index)


def gathered(x: Node, index: Array, coef: Node) -> Node:
    return apply(pt.mul, elements(x, index), coef)


def product(matrix: Node, x: Node) -> Node:
    """A matrix times the flattened x."""
    if x.ndim == 0:
        return apply(lambda matrix, x: matrix[:, 0] * x, matrix, x)
    return apply(lambda matrix, x: (matrix * _flat(x)).sum(axis=1), matrix, x)


def gaussian(residual: Node, noise: Node | None, power: float, count: Node) -> Node:
    if noise is None:
        return apply(lambda r: -0.5 * r**2, residual)
    return apply(lambda r, s, n: -0.5 * r**2 * s ** (-2 * power) - power * n * pt.log(s), residual, noise, count)


def _gamma(a: Any, scale: Any, n: Any, logs: Any, values: Any) -> Any:
    return a * logs - values / scale - n * (pt.gammaln(a) + a * pt.log(scale))


def _inverse_gamma(a: Any, b: Any, n: Any, logs: Any, inverses: Any) -> Any:
    return -a * logs - b * inverses - n * (pt.gammaln(a) - a * pt.log(b))


def _beta(a: Any, b: Any, n: Any, logs: Any, complements: Any) -> Any:
    return a * logs + b * complements - n * (pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b))


#: For each family, the functions of an observation whose sums suffice, and the log density given the count and those.
TWO_PARAMETER: dict[str, tuple[Callable[[Array], Any], Callable[..., Any]]] = {
    "Gamma": (lambda y: (np.log(y), y), _gamma),
    "InverseGamma": (lambda y: (np.log(y), 1 / y), _inverse_gamma),
    "Beta": (lambda y: (np.log(y), np.log1p(-y)), _beta),
}


def from_sums(density: Callable[..., Any], args: Sequence[Node], sums: Sequence[Node]) -> Node:
    return apply(lambda a, b, *sums: pt.switch((a > 0) & (b > 0), density(a, b, *sums), -np.inf), *args, *sums)
