"""NumPy versions of common operations, as a fast path. Every array has one more axis, the last, that runs over a batch.

A test holds each entry of ELEMENTWISE and ARRAY_OPERATIONS to PyTensor. Any other operation is run by PyTensor itself.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from pytensor.tensor.subtensor import unflatten_index_variables
from scipy import special

from bayespe.graph.fallback import by_pytensor
from bayespe.graph.nodes import Node
from bayespe.graph.recurrence import recurrence_of
from bayespe.numbers import Array

type Implementation = Callable[..., Array]

# Beyond this, differences of log-gamma terms are rounding noise, which would pass for modes.
GAMMALN_LIMIT = 1e12


class _NotCovered(Exception):
    """Our implementation does not cover this form of its operation."""


def is_listed(node: Node) -> bool:
    return node.kind in (ELEMENTWISE if node.elementwise else ARRAY_OPERATIONS)


def implementation(node: Node) -> Implementation:
    """The function that computes the node from the values of its arguments."""
    if hasattr(node.op, "batched"):
        return node.op.batched
    if (recurrence := recurrence_of(node)) is not None:
        return partial(recurrence.run, implementation, node.payload)
    if not is_listed(node):
        return partial(by_pytensor, node)
    if node.elementwise:
        return _elementwise(node)
    fast = ARRAY_OPERATIONS[node.kind]

    def run(*args: Array) -> Array:
        try:
            return fast(node, *args).astype(node.dtype, copy=False)
        except (_NotCovered, np.linalg.LinAlgError):
            return by_pytensor(node, *args)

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


ELEMENTWISE: dict[str, Implementation] = {
    "add": lambda *args: reduce(np.add, args),
    "mul": lambda *args: reduce(np.multiply, args),
    "switch": _switch,
    "pow": _power,
    "second": lambda a, b: np.broadcast_to(b, np.broadcast_shapes(a.shape, b.shape)),
    "clip": lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    "cast": lambda x: x,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "log1mexp": lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "sub": np.subtract, "truediv": np.divide, "intdiv": np.floor_divide, "mod": np.mod, "neg": np.negative,
    "abs": np.abs, "sign": np.sign, "sqr": np.square, "sqrt": np.sqrt, "reciprocal": np.reciprocal,
    "maximum": np.maximum, "minimum": np.minimum, "shift": np.maximum, "floor": np.floor, "ceil": np.ceil,
    "roundhalftoeven": np.rint, "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "log2": np.log2,
    "log10": np.log10, "sin": np.sin, "cos": np.cos, "tan": np.tan, "arctan": np.arctan, "sinh": np.sinh,
    "cosh": np.cosh, "tanh": np.tanh, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "neq": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or, "invert": np.invert,
    "isnan": np.isnan, "isinf": np.isinf, "sigmoid": special.expit, "erf": special.erf, "erfc": special.erfc,
    "erfcx": special.erfcx, "gammaln": special.gammaln, "gammainc": special.gammainc, "gammaincc": special.gammaincc,
    "betainc": special.betainc, "i0": special.i0, "ive": special.ive,
}  # fmt: skip


def _elementwise(node: Node) -> Implementation:
    function = ELEMENTWISE[node.kind]
    if node.kind == "gammaln" and node.free:
        return lambda x: np.where(x > GAMMALN_LIMIT, np.nan, special.gammaln(x))
    convert = [(node.dtype != "bool" or node.kind == "cast") and arg.dtype != node.dtype for arg in node.args]
    if node.kind in ("switch", "second"):
        convert[0] = False
    if not any(convert):
        return function
    return lambda *args: function(*(x.astype(node.dtype) if c else x for x, c in zip(args, convert, strict=True)))


def _single(value: Array) -> Array:
    if value.shape[-1] != 1:
        raise _NotCovered
    return value[..., 0]


def _widen(values: tuple[Array, ...]) -> list[Array]:
    width = max(value.shape[-1] for value in values)
    return [np.broadcast_to(value, (*value.shape[:-1], width)) for value in values]


def _dimshuffle(node: Node, x: Array) -> Array:
    shape = [1 if axis == "x" else x.shape[axis] for axis in node.op.new_order]
    return x.transpose(*node.op.shuffle, *node.op.drop, x.ndim - 1).reshape(*shape, x.shape[-1])


def reduced_axes(node: Node) -> tuple[int, ...]:
    ndim = node.args[0].ndim  # PyTensor lets a scalar be reduced along an axis.
    return normalize_axis_tuple(range(ndim) if node.op.axis is None or not ndim else node.op.axis, ndim)


def _reduce(function: Callable[..., Array], node: Node, x: Array) -> Array:
    if not x.size and node.kind in ("Max", "Min"):
        raise _NotCovered
    return function(x, axis=reduced_axes(node))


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


def indices_of(node: Node, indices: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(unflatten_index_variables([_single(index)[()] for index in indices], node.op.idx_list))


def _take(node: Node, x: Array, *indices: Array) -> Array:
    batched = any(index.shape[-1] > 1 for index in indices) and all(index.dtype != bool for index in indices)
    if batched and len(indices) == x.ndim - 1 and all(isinstance(entry, int) for entry in node.op.idx_list):
        return x[(*indices, np.arange(x.shape[-1]))]
    return x[indices_of(node, indices)]


def _put(node: Node, x: Array, y: Array, *indices: Array) -> Array:
    where = indices_of(node, indices)
    result = np.array(_widen((x, y))[0], dtype=node.dtype)
    if node.op.set_instead_of_inc:
        result[where] = y
    elif getattr(node.op, "ignore_duplicates", True):
        result[where] += y
    else:
        np.add.at(result, where, y)
    return result


def _dot(node: Node, a: Array, b: Array) -> Array:
    if a.ndim == b.ndim == 3 and a.shape[-1] == 1:
        return np.tensordot(a[..., 0], b, 1)
    return np.einsum("...ijb,...jkb->...ikb", a, b)


def _linear_algebra(function: Callable[..., Array], node: Node, *args: Array) -> Array:
    return np.moveaxis(function(getattr(node.op, "core_op", node.op), *(
        np.moveaxis(arg, -1, 0) for arg in args
    )), 0, -1)  # fmt: skip


def _cholesky(op: Any, a: Array) -> Array:
    return np.linalg.cholesky(a, upper=not op.lower)


def _solve_triangular(op: Any, a: Array, b: Array) -> Array:
    if op.unit_diagonal:
        raise _NotCovered
    a = np.tril(a) if op.lower else np.triu(a)
    if op.b_ndim == 2:
        return np.linalg.solve(a, b)
    if a.ndim == 4 and a.shape[1] == 1:  # many vectors against one matrix
        return np.linalg.solve(a[:, 0], b.mT).mT
    return np.linalg.solve(a, b[..., None])[..., 0]


def _search(node: Node, table: Array, x: Array, *sorter: Array) -> Array:
    if sorter:
        raise _NotCovered
    return np.searchsorted(_single(table), x, side=node.op.side)


def _sizes(*sizes: Array) -> list[int]:
    return [int(_single(size)) for size in sizes]


ARRAY_OPERATIONS: dict[str, Implementation] = {
    "DimShuffle": _dimshuffle,
    "Check": _check,
    "Shape": lambda node, x: np.array(x.shape[:-1], int)[:, None],
    "Shape_i": lambda node, x: np.array([x.shape[node.op.i]]),
    "Zeros": lambda node, x: np.broadcast_to(False, (*x.shape[:-1], 1)),
    "Alloc": lambda node, x, *shape: np.broadcast_to(x, (*_sizes(*shape), x.shape[-1])),
    "AllocEmpty": lambda node, *shape: np.zeros((*_sizes(*shape), 1), node.dtype),
    "Reshape": lambda node, x, shape: x.reshape(*_single(shape), x.shape[-1]),
    "MakeVector": lambda node, *args: np.stack(_widen(args)) if args else np.zeros((0, 1), node.dtype),
    "Join": lambda node, *args: np.concatenate(_widen(args), axis=node.op.axis % node.ndim),
    "Split": lambda node, x, sizes: np.split(x, np.cumsum(_single(sizes))[:-1], axis=node.op.axis % node.ndim)[
        node.payload
    ],
    "Subtensor": _take,
    "AdvancedSubtensor": _take,
    "IncSubtensor": _put,
    "AdvancedIncSubtensor": _put,
    "CumOp": lambda node, x: (np.cumsum if node.op.mode == "add" else np.cumprod)(x, axis=node.op.axis % node.ndim),
    "ExtractDiag": lambda node, x: x.diagonal(node.op.offset, node.op.axis1, node.op.axis2).swapaxes(-1, -2),
    "ARange": lambda node, *args: np.arange(*map(_single, args), dtype=node.dtype)[:, None],  # type: ignore[call-overload]
    "SearchsortedOp": _search,
    "Sum": partial(_reduce, np.sum),
    "Prod": partial(_reduce, np.prod),
    "All": partial(_reduce, np.all),
    "Any": partial(_reduce, np.any),
    "Max": partial(_reduce, np.max),
    "Min": partial(_reduce, np.min),
    "Dot": _dot,
    "Cholesky": partial(_linear_algebra, _cholesky),
    "SolveTriangular": partial(_linear_algebra, _solve_triangular),
    "MatrixInverse": partial(_linear_algebra, lambda op, a: np.linalg.inv(a)),
}
