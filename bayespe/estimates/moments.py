"""Which moments of a quantity the prior guarantees. A bounded likelihood cannot take them away.

An order says that all moments below it exist. Three large orders stand for lighter tails still; Hölder's inequality
then gives the right order for products of all of them.
"""

from functools import cache

import numpy as np

from bayespe.estimates.quantity import Quantity
from bayespe.graph.nodes import MOVES, Node
from bayespe.solvers.solution import Solution

#: Every moment exists; so does that of every exponential, as for a Normal; the quantity is bounded.
_EVERY, _GAUSSIAN, _BOUNDED = 1e6, 1e12, np.inf
_BOUNDED_KINDS = {"sigmoid", "tanh", "sin", "cos", "erf", "arctan", "sign", "Softmax"}
#: Operations that grow no faster than the largest of their arguments.
_LINEAR_KINDS = {*MOVES, "add", "sub", "neg", "abs", "cast", "second", "switch", "maximum", "minimum", "clip"}
_LINEAR_KINDS |= {"softplus", "sqrt", "Sum", "CumOp", "Max", "Min", "Check"}
#: For families with a scale: the order of the standard member, and the arguments that shift it and that scale it.
_SCALED = {
    "Normal": (_GAUSSIAN, "mu", "sigma"), "HalfNormal": (_GAUSSIAN, "mu", "sigma"), "Laplace": (_EVERY, "mu", "b"),
    "LogNormal": (_GAUSSIAN, "mu", "sigma"), "Exponential": (_EVERY, "", "scale"), "Gamma": (_EVERY, "alpha", "scale"),
    "Weibull": (_EVERY, "", "beta"), "StudentT": ("nu", "mu", "sigma"), "HalfStudentT": ("nu", "", "sigma"),
    "InverseGamma": ("alpha", "", "beta"), "Pareto": ("alpha", "", "m"), "Poisson": (_EVERY, "", "mu"),
}  # fmt: skip


def _product(*orders: float) -> float:
    return 1 / total if (total := sum(1 / max(order, 1e-9) for order in orders)) else _BOUNDED


def _exponential(order: float) -> float:
    return _BOUNDED if order == _BOUNDED else _EVERY if order > 0.9 * _GAUSSIAN else 0.0


def guaranteed_moments(exact: Solution | None, quantity: Quantity) -> float:
    """The order below which a variable or a Deterministic is sure to have moments; 0 where nothing is known."""
    if exact is None or not (quantity.variable or quantity.node):
        return 0.0
    spec, support = exact.spec, exact.support
    bounded = {name for name in spec.parameters if np.isfinite(support.upper[name] - support.lower[name]).all()}

    def of_prior(name: str) -> float:
        prior = spec.prior(name).distribution
        if prior.family not in _SCALED or any(factor.role == "potential" for factor in spec.factors):
            return 0.0
        (standard, shift, scale), args = _SCALED[prior.family], prior.args
        if scale not in args or (prior.family == "Weibull" and args["alpha"].free):
            return 0.0
        if isinstance(standard, str):
            standard = 0.0 if args[standard].free else float(spec.evaluate(args[standard]).min())
        moved = order(args[shift]) if shift in args else _BOUNDED
        stretched = _product(standard, order(args[scale]))  # type: ignore[arg-type]
        found = _product(stretched, moved) if prior.family == "Gamma" else min(stretched, moved)
        return _exponential(found) if prior.family == "LogNormal" else found

    @cache
    def order(node: Node) -> float:
        kind, args = node.kind, node.args
        if not node.free or node.dtype == "bool" or kind in _BOUNDED_KINDS:
            return _BOUNDED
        if kind == "Free":
            return _BOUNDED if node.payload in bounded else of_prior(node.payload)
        if kind in _LINEAR_KINDS or (kind == "truediv" and not args[1].free):
            return min(map(order, args))
        if kind in ("mul", "Dot", "sqr"):
            return _product(*map(order, args * (1 + (kind == "sqr"))))
        if kind == "pow" and not args[1].free and (power := spec.evaluate(args[1])).min() > 0:
            return order(args[0]) / float(power.max())
        if kind == "exp" or (kind == "pow" and not args[0].free):
            return _exponential(order(args[-1]))
        return 0.0

    return order(quantity.node or spec.node(str(quantity.variable)))
