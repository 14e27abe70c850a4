"""Forward draws of one variable, given many values of its parents at once."""

from typing import Any

import numpy as np
from pymc.distributions.shape_utils import change_dist_size

from bayespe.errors import Unavailable
from bayespe.model.evaluate import Values
from bayespe.model.graph import Importer, Node, walk
from bayespe.model.kernels import kernel
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array

_REJECTION_ROUNDS = 2000


def simulate(spec: Spec, factor: Factor, points: Values, rng: np.random.Generator, count: int) -> Array:
    """Draws with the shape of the factor's value and a last axis of ``count``. ``points`` are flat, as in Spec.run."""
    assert factor.value is not None
    if factor.variable is None or factor.distribution.family in ("Flat", "HalfFlat", "MinibatchRandomVariable"):
        raise Unavailable(f"'{factor.name}' is a {factor.distribution.family}, from which nothing can be drawn.")
    shape, rv = spec.evaluate.shape(factor.value), factor.variable
    values = {name: x.reshape(*spec.shape(name), -1) for name, x in points.items()}
    try:
        if hasattr(rv.owner.op, "ndim_supp"):
            rv = change_dist_size(rv, shape[: len(shape) - rv.owner.op.ndim_supp])
        if factor.distribution.family == "Truncated":
            return _truncated(spec, factor, rv, values, rng, count)
        return np.broadcast_to(_run(spec, [rv], factor, values, rng, count)[0], (*shape, count))
    except NotImplementedError as error:
        raise Unavailable(f"Nothing can be drawn from '{factor.name}': {error}") from None


def _run(
    spec: Spec, variables: list[Any], factor: Factor, points: Values, rng: np.random.Generator, count: int
) -> list[Array]:
    copy = Importer({variable: node for variable, node in spec.sources.items() if variable is not factor.variable})
    roots = [copy(variable) for variable in variables]
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for node in walk(roots):
            args = [values[arg] for arg in node.args]
            if node.kind == "Random":
                values[node] = _draw(node, args, rng, count) if node.dtype else None
            elif node.kind == "Free" and node.payload in points:
                values[node] = points[node.payload]
            else:
                values[node] = kernel(node)(*args) if node.args else spec.evaluate(node)
    return [values[root] for root in roots]


def _draw(node: Node, args: list[Any], rng: np.random.Generator, count: int) -> Array:
    _, size, *params = args
    params = [np.moveaxis(param, -1, 0) for param in params]
    batch = [param.shape[1 : param.ndim - core] for param, core in zip(params, node.op.ndims_params, strict=True)]
    shape = np.broadcast_shapes(*batch) if size is None else tuple(size[:, 0])
    return np.moveaxis(np.asarray(node.op.rng_fn(rng, *params, (count, *shape)), node.dtype), 0, -1)


def _truncated(spec: Spec, factor: Factor, rv: Any, points: Values, rng: np.random.Generator, count: int) -> Array:
    _, size, *params, lower, upper = rv.owner.inputs
    variables = [rv.owner.op.base_rv_op(*params, size=size), lower, upper]
    draws, low, high = _run(spec, variables, factor, points, rng, count)
    for _ in range(_REJECTION_ROUNDS):
        outside = (draws < low) | (draws > high)
        if not outside.any():
            return draws
        draws = np.where(outside, _run(spec, variables[:1], factor, points, rng, count)[0], draws)
    raise Unavailable(f"The bounds of '{factor.name}' leave too little of its distribution to draw from.")
