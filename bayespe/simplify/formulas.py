"""Graphs of log densities in terms of sufficient statistics."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node
from bayespe.graph.stable import Stabiliser
from bayespe.model.families import Family
from bayespe.numbers import Array

#: For a family's ``log_normaliser``.
PYTENSOR = SimpleNamespace(log=pt.log, gammaln=pt.gammaln, betaln=pt.special.betaln)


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


def features(family: Family, values: Array) -> list[Array]:
    """The functions of each observation that the terms of its kernel multiply."""
    kernel = family.kernels["value"](1.0, 1.0)
    with np.errstate(all="ignore"):  # The caller refuses what is not finite.
        return [
            np.log(values),
            *(-(values**k) for k in kernel.powers),
            *[np.log1p(-values)] * (kernel.log1m is not None),
        ]


def from_sums(family: Family, args: Sequence[Node], count: Node, sums: Sequence[Node]) -> Node:
    """The log density of a family with two positive arguments, given the sums of its ``features``."""

    def density(a: Any, b: Any, count: Any, *sums: Any) -> Any:
        assert family.log_normaliser is not None
        kernel = family.kernels["value"](a, b)
        terms = map(pt.mul, (kernel.log, *kernel.powers.values(), kernel.log1m), sums)
        return pt.switch((a > 0) & (b > 0), pt.add(*terms) - count * family.log_normaliser(PYTENSOR, a, b), -np.inf)

    return apply(density, *args, count, *sums)
