"""The model's density over one unconstrained vector, as a sampler needs it."""

from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayespe.graph.evaluate import Program, Values
from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node, leaf, substitute
from bayespe.graph.stable import Stabiliser
from bayespe.model.problem import Problem
from bayespe.numbers import Array, is_constant
from bayespe.numerics.line import to_real

_FIXED_TOTAL = ("Multinomial", "DirichletMultinomial")


class Unconstrained:
    """Maps each continuous variable onto real numbers. Discrete ones stay as they are.

    The bounds are those of the support, so a wall that PyMC's transform does not know of is hidden too.
    """

    def __init__(self, problem: Problem) -> None:
        self.spec, self.support = spec, support = problem.spec, problem.support
        self.leaves: dict[str, Node] = {}
        declared: dict[Node, Node] = {}
        jacobians, logps = [], [factor.logp for factor in spec.factors]
        for name, parameter in spec.parameters.items():
            if parameter.discrete:
                self.leaves[name] = parameter.node
                if (prior := spec.prior(name).distribution).family in _FIXED_TOTAL:
                    self.leaves[name] = leaf("Free", name + "__", "int64", parameter.node.ndim)
                    counts = _with_total(self.leaves[name], prior.args["n"], spec.evaluate.point[name])
                    declared[parameter.node] = substitute([counts], declared)[0]
                continue
            u = self.leaves[name] = leaf("Free", name + "__", "float64", parameter.node.ndim)
            jacobian: Node | None
            if (bijection := parameter.bijection) is not None:
                self.leaves[name], x, jacobian = bijection.unconstrained, bijection.backward, bijection.log_jacobian
            else:
                x, jacobian = _boxed(
                    u, *(bound[name].reshape(spec.shape(name)) for bound in (support.lower, support.upper))
                )
            declared[parameter.node] = substitute([x], declared)[0]
            jacobians += [jacobian] if jacobian else []
        self._declared = {
            name: declared.get(parameter.node, parameter.node) for name, parameter in spec.parameters.items()
        }
        nodes = list(map(Stabiliser(thorough=False), substitute([*logps, *jacobians], declared)))
        self.logps, self.jacobians = nodes[: len(logps)], nodes[len(logps) :]
        self.shapes = {
            name: spec.evaluate.shape(p.bijection.forward if p.bijection else p.node)
            for name, p in spec.parameters.items()
        }
        ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self.shapes.values())])
        self.places = {name: slice(int(a), int(b)) for name, a, b in zip(self.shapes, ends, ends[1:], strict=False)}
        self.dim = int(ends[-1])
        self.evaluate = spec.evaluate.extended(
            {
                u.payload: spec.evaluate.point[name] if u.dtype != "float64" else np.zeros((*self.shapes[name], 1))
                for name, u in self.leaves.items()
            }
        )

    @cached_property
    def _backward(self) -> Program:
        return Program(list(self._declared.values()), self.evaluate)

    def constrain(self, u: Array) -> dict[str, Array]:
        """The declared variables at each row of ``u``, with a row for each element."""
        values = {
            x.payload: u[:, self.places[name]].T.reshape(*self.shapes[name], -1).astype(x.dtype)
            for name, x in self.leaves.items()
        }
        return {name: x.reshape(-1, len(u)) for name, x in zip(self._declared, self._backward.map(values), strict=True)}

    @np.errstate(all="ignore")
    def unconstrain(self, points: Values) -> Array:
        parts, points = [], {name: points[name] for name in self.spec.parameters}
        for name, parameter in self.spec.parameters.items():
            if parameter.bijection is not None:
                parts.append(self.spec.run([parameter.bijection.forward], points)[0])
            else:
                x = points[name]
                parts.append(
                    x if parameter.discrete else to_real(x, self.support.lower[name], self.support.upper[name])
                )
        return np.concatenate(parts).T

    @cached_property
    def constant_elements(self) -> dict[str, Array]:
        """The elements that a transform holds at one value, such as the zeros of a Cholesky factor."""
        names = [name for name, parameter in self.spec.parameters.items() if parameter.bijection]
        points = self.constrain(np.random.default_rng(0).uniform(-1, 1, (4, self.dim))) if names else {}
        return {name: is_constant(points[name]) for name in names}

    def is_boxed(self, name: str) -> bool:
        """Whether each coordinate of the variable is ``to_real`` of one element."""
        parameter = self.spec.parameters[name]
        return not (parameter.bijection or parameter.discrete)


def _with_total(counts: Node, total: Node, start: Array) -> Node:
    """Counts in which the largest makes up the total, so that a step may change any other by itself."""
    pivot = np.arange(start.shape[-2]) == start[..., 0].argmax(axis=-1)[..., None]
    return apply(
        lambda x, n, pivot: pt.switch(pivot, (n - (x * ~pivot).sum(-1))[..., None], x).astype("int64"),
        counts,
        total,
        pivot,
    )


def _boxed(u: Node, lower: Array, upper: Array) -> tuple[Node, Node | None]:
    """``from_real`` and its log Jacobian as a graph, in the simplest form that serves these bounds."""
    below, above = np.isfinite(lower), np.isfinite(upper)
    if not (below.any() or above.any()):
        return u, None
    if below.all() and not above.any():
        return apply(lambda u, a: a + pt.exp(u), u, lower) if lower.any() else apply(pt.exp, u), u
    if (lower == 0).all() and (upper == 1).all():
        return apply(pt.sigmoid, u), apply(_log_logistic, u)
    both = below & above
    width, base = np.where(both, upper - lower, 1.0), np.where(below, lower, np.where(above, upper, 0.0))
    if both.all():
        return apply(lambda u, a, w: a + w * pt.sigmoid(u), u, base, width), apply(
            lambda u, c: _log_logistic(u) + c, u, np.log(width)
        )
    side = below * 1.0 - above
    x = apply(
        lambda u, a, w, s, both: a + pt.switch(both, w * pt.sigmoid(u), s * pt.exp(s * u) + (1 - s**2) * u),
        u,
        base,
        width,
        side,
        both,
    )
    return x, apply(lambda u, c, s, both: pt.switch(both, _log_logistic(u) + c, s * u), u, np.log(width), side, both)


def _log_logistic(u: Any) -> Any:
    return u - 2 * pt.softplus(u)
