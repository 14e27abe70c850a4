"""NumPy versions of graph operations. Every array has one more axis, the last, that runs over a batch."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.lib.array_utils import normalize_axis_tuple
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.subtensor import unflatten_index_variables
from scipy import special

from bayespe.model.graph import Node, plain
from bayespe.numbers import Array

type Kernel = Callable[..., Array]

# Beyond this, differences of log-gamma terms are rounding noise, which would pass for modes.
GAMMALN_LIMIT = 1e12


class _NotBatched(Exception):
    """The operation has to run once for each member of the batch."""


def kernel(node: Node) -> Kernel:
    """The function that computes the node from the values of its arguments."""
    if node.elementwise:
        return _elementwise(node)
    fast = _reduce if isinstance(node.op, CAReduce) else _KERNELS.get(node.kind)
    if fast is None:
        return _one_by_one(node)

    def run(*args: Array) -> Array:
        try:
            return fast(node, *args)
        except (_NotBatched, np.linalg.LinAlgError):
            return _one_by_one(node)(*args)

    return run


def _switch(condition: Array, a: Array, b: Array) -> Array:
    # Most switches guard against a case that does not arise, and a test costs far less than a selection.
    if condition.size > 256 or max(a.size, b.size) > 256:
        chosen = b if not condition.any() else a if condition.all() else None
        if chosen is not None:
            shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
            return np.broadcast_to(chosen.astype(np.result_type(a, b), copy=False), shape)
    return np.where(condition, a, b)


def _power(x: Array, y: Array) -> Array:
    return x ** y.item() if y.size == 1 else x**y


_ELEMENTWISE: dict[str, Kernel] = {
    "add": lambda *args: reduce(np.add, args),
    "mul": lambda *args: reduce(np.multiply, args),
    "switch": _switch,
    "pow": _power,
    "second": lambda a, b: np.broadcast_to(b, np.broadcast_shapes(a.shape, b.shape)),
    "clip": np.clip,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "log1mexp": lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}


def _elementwise(node: Node) -> Kernel:
    scalar = node.op.scalar_op
    function: Kernel
    if node.kind == "cast":
        return lambda x: x.astype(node.dtype)
    if node.kind == "gammaln" and node.free:
        return lambda x: np.where(x > GAMMALN_LIMIT, np.nan, special.gammaln(x))
    if node.kind in _ELEMENTWISE:
        function = _ELEMENTWISE[node.kind]
    elif spec := getattr(scalar, "nfunc_spec", None):
        function = getattr(special if spec[0].startswith("scipy") else np, spec[0].rpartition(".")[2])
    elif scalar.nout == 1:
        function = np.vectorize(scalar.impl, otypes=[node.dtype])
    else:
        return _one_by_one(node)
    convert = [node.dtype != "bool" and arg.dtype != node.dtype for arg in node.args]
    if node.kind in ("switch", "second"):
        convert[0] = False
    if not any(convert):
        return function
    return lambda *args: function(*(x.astype(node.dtype) if c else x for x, c in zip(args, convert, strict=True)))


def _single(value: Array) -> Array:
    if value.shape[-1] != 1:
        raise _NotBatched
    return value[..., 0]


def _widen(values: tuple[Array, ...]) -> list[Array]:
    width = max(value.shape[-1] for value in values)
    return [np.broadcast_to(value, (*value.shape[:-1], width)) for value in values]


def _dimshuffle(node: Node, x: Array) -> Array:
    shape = [1 if axis == "x" else x.shape[axis] for axis in node.op.new_order]
    return x.transpose(*node.op.shuffle, *node.op.drop, x.ndim - 1).reshape(*shape, x.shape[-1])


_REDUCERS: dict[str, Any] = {
    "Sum": np.sum, "Prod": np.prod, "All": np.all, "Any": np.any, "Max": np.max, "Min": np.min,
}  # fmt: skip


def reduced_axes(node: Node) -> tuple[int, ...]:
    return normalize_axis_tuple(range(node.args[0].ndim) if node.op.axis is None else node.op.axis, node.args[0].ndim)


def _reduce(node: Node, x: Array) -> Array:
    if node.kind not in _REDUCERS:
        raise _NotBatched
    return _REDUCERS[node.kind](x, axis=reduced_axes(node))


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether an array of the first shape broadcasts to the second."""
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _check(node: Node, x: Array, *conditions: Array) -> Array:
    for holds in conditions:
        if not holds.all():
            if not fits(holds.shape[:-1], x.shape[:-1]):
                holds = holds.all(axis=tuple(range(holds.ndim - 1)))
            x = np.where(holds, x, -np.inf if x.dtype.kind == "f" else x)
    return x


def _indices(node: Node, indices: tuple[Array, ...]) -> tuple[Any, ...]:
    if isinstance(node.op, Blockwise):
        raise _NotBatched
    return tuple(unflatten_index_variables([_single(index)[()] for index in indices], node.op.idx_list))


def _take(node: Node, x: Array, *indices: Array) -> Array:
    batched = any(index.shape[-1] > 1 for index in indices)
    if batched and len(indices) == x.ndim - 1 and all(isinstance(entry, int) for entry in node.op.idx_list):
        return x[(*indices, np.arange(x.shape[-1]))]
    return x[_indices(node, indices)]


def _put(node: Node, x: Array, y: Array, *indices: Array) -> Array:
    where = _indices(node, indices)
    result = np.array(_widen((x, y))[0], dtype=node.dtype)
    if node.op.set_instead_of_inc:
        result[where] = y
    else:
        np.add.at(result, where, y)
    return result


def _dot(node: Node, a: Array, b: Array) -> Array:
    if a.ndim == b.ndim == 3 and a.shape[-1] == 1:
        return np.tensordot(a[..., 0], b, 1)
    return np.einsum("...ijb,...jkb->...ikb", a, b)


def _linear_algebra(function: Callable[..., Array], node: Node, *args: Array) -> Array:
    return np.moveaxis(function(node.op.core_op if isinstance(node.op, Blockwise) else node.op, *(
        np.moveaxis(arg, -1, 0) for arg in args
    )), 0, -1)  # fmt: skip


def _cholesky(op: Any, a: Array) -> Array:
    return np.linalg.cholesky(a, upper=not op.lower)


def _solve_triangular(op: Any, a: Array, b: Array) -> Array:
    if op.unit_diagonal:
        raise _NotBatched
    a = np.tril(a) if op.lower else np.triu(a)
    if op.b_ndim == 2:
        return np.linalg.solve(a, b)
    if a.ndim == 4 and a.shape[1] == 1:  # many vectors against one matrix
        return np.linalg.solve(a[:, 0], b.mT).mT
    return np.linalg.solve(a, b[..., None])[..., 0]


def _search(node: Node, table: Array, x: Array, *sorter: Array) -> Array:
    if sorter:
        raise _NotBatched
    return np.searchsorted(_single(table), x, side=node.op.side)


def _sizes(*sizes: Array) -> list[int]:
    return [int(_single(size)) for size in sizes]


_KERNELS: dict[str, Kernel] = {
    "DimShuffle": _dimshuffle,
    "Check": _check,
    "Shape": lambda node, x: np.array(x.shape[:-1], int)[:, None],
    "Shape_i": lambda node, x: np.array([x.shape[node.op.i]]),
    "Zeros": lambda node, x: np.broadcast_to(False, (*x.shape[:-1], 1)),
    "Alloc": lambda node, x, *shape: np.broadcast_to(x, (*_sizes(*shape), x.shape[-1])),
    "AllocEmpty": lambda node, *shape: np.zeros((*_sizes(*shape), 1), node.dtype),
    "Reshape": lambda node, x, shape: x.reshape(*_single(shape), x.shape[-1]),
    "MakeVector": lambda node, *args: np.stack(_widen(args)) if args else np.zeros((0, 1), node.dtype),
    "Join": lambda node, *args: np.concatenate(_widen(args), axis=node.op.axis),
    "Split": lambda node, x, sizes: np.split(x, np.cumsum(_single(sizes))[:-1], axis=node.op.axis)[node.payload],
    "Subtensor": _take,
    "AdvancedSubtensor": _take,
    "IncSubtensor": _put,
    "AdvancedIncSubtensor": _put,
    "CumOp": lambda node, x: (np.cumsum if node.op.mode == "add" else np.cumprod)(x, axis=node.op.axis),
    "ExtractDiag": lambda node, x: x.diagonal(node.op.offset, node.op.axis1, node.op.axis2).swapaxes(-1, -2),
    "ARange": lambda node, *args: np.arange(*map(_single, args), dtype=node.dtype)[:, None],  # type: ignore[call-overload]
    "SearchsortedOp": _search,
    "Dot": _dot,
    "Cholesky": partial(_linear_algebra, _cholesky),
    "SolveTriangular": partial(_linear_algebra, _solve_triangular),
    "MatrixInverse": partial(_linear_algebra, lambda op, a: np.linalg.inv(a)),
}


def _one_by_one(node: Node) -> Kernel:
    """PyTensor's own Python implementation, looped over the batch."""
    inputs = [pt.tensor(dtype=arg.dtype, shape=(None,) * arg.ndim) if arg.dtype else arg.op() for arg in node.args]
    call = node.op.make_node(*inputs)

    def perform(*args: Any) -> Any:
        storage: list[list[Any]] = [[None] for _ in call.outputs]
        node.op.perform(call, list(args), storage)
        return storage[node.payload][0]

    function = perform
    if isinstance(node.op, HasInnerGraph | Elemwise) or isinstance(getattr(node.op, "core_op", None), HasInnerGraph):
        function = pytensor.function(inputs, call.outputs[node.payload], mode="FAST_COMPILE", on_unused_input="ignore")

    def once(args: tuple[Any, ...], member: int) -> Array | None:
        pairs = zip(args, node.args, strict=True)
        try:
            return plain(function(*(x[..., member % x.shape[-1]] if arg.dtype else x for x, arg in pairs)))
        except np.linalg.LinAlgError:
            return None

    def run(*args: Any) -> Array:
        width = max((x.shape[-1] for x, arg in zip(args, node.args, strict=True) if arg.dtype), default=1)
        results = [once(args, member) for member in range(width)]
        shape = next((result.shape for result in results if result is not None), None)
        failed = np.full(args[-1].shape[: node.ndim] if shape is None else shape, np.nan)
        return np.stack([failed if result is None else result for result in results], axis=-1)

    return run
