"""Runs a node in PyTensor itself, for every operation that has no implementation of ours."""

import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import applys_between
from pytensor.scan.op import Scan

from bayespe.errors import ModelError
from bayespe.graph.nodes import Node
from bayespe.numbers import Array

#: What one call of PyTensor costs, in the time of an operation on so many array elements.
CALL_COST = 10_000
#: PyTensor and PyMC change global settings while they rewrite or compile, and restore them rightly only in one thread.
PYTENSOR_LOCK = threading.RLock()
#: From this many points, compiling a loop pays.
_COMPILED_FROM = 4


def by_pytensor(node: Node, *args: Array) -> Array:
    """The node's value, one member of the batch at a time. It is NaN where a matrix cannot be factorised."""
    width = max((x.shape[-1] for x in args), default=1)
    if node.elementwise:
        return _run(node, np.broadcast_arrays(*args), False)
    compiled, results = width >= _COMPILED_FROM and has_loop(node.op), {}
    for member in range(width):
        try:
            result = _run(node, [x[..., member % x.shape[-1]] for x in args], compiled)
        except np.linalg.LinAlgError:
            continue
        if not (result.size and np.isnan(result).all()):  # A singular solve gives NaN, in a shape of its own.
            results[member] = result
    shapes = {result.shape for result in results.values()} or {_shape(node, args)}
    if len(shapes) > 1:
        raise ModelError(
            f"The model has an array whose shape is {' or '.join(map(str, sorted(shapes)[:2]))}, depending on the "
            "parameters or the data set, where it must be fixed."
        )
    values = np.full((*shapes.pop(), width), np.nan if node.dtype == "float64" else 0, node.dtype)
    for member, result in results.items():
        values[..., member] = result
    return values


def _run(node: Node, args: Any, compiled: bool) -> Array:
    types = tuple(
        (arg.dtype, tuple(1 if n == 1 else None for n in x.shape)) for arg, x in zip(node.args, args, strict=True)
    )
    copies = [np.array(x, arg.dtype) for arg, x in zip(node.args, args, strict=True)]
    with PYTENSOR_LOCK:  # A function also keeps its arguments in storage of its own.
        return np.asarray(_function(node.op, node.payload, types, compiled)(*copies), node.dtype)


@lru_cache(maxsize=256)
def _function(op: Any, output: int, types: tuple[tuple[str, Any], ...], compiled: bool) -> Callable[..., Any]:
    inputs = [pt.tensor(dtype=dtype, shape=shape) for dtype, shape in types]
    mode = "NUMBA" if compiled else Mode(get_mode("FAST_COMPILE").linker, "minimum_compile")
    result = op(*inputs, return_list=True)[output]
    return pytensor.function(inputs, result, mode=mode, on_unused_input="ignore", trust_input=True)


def _shape(node: Node, args: tuple[Array, ...]) -> tuple[int, ...]:
    """The shape of a result that cannot be computed."""
    inputs = [pt.tensor(dtype=arg.dtype, shape=x.shape[:-1]) for arg, x in zip(node.args, args, strict=True)]
    shape = node.op(*inputs, return_list=True)[node.payload].shape
    function = pytensor.function(inputs, shape, mode=Mode("py", "fast_run"), on_unused_input="ignore")
    return tuple(function(*(x[..., 0] for x in args)))


def inner_calls(op: Any) -> Iterator[Any]:
    """The calls inside an operation that holds a graph, at any depth."""
    op = getattr(op, "core_op", op)
    if isinstance(op, HasInnerGraph):
        for call in applys_between(op.inner_inputs, op.inner_outputs):
            yield call
            yield from inner_calls(call.op)


@lru_cache(maxsize=256)
def has_loop(op: Any) -> bool:
    return isinstance(op, Scan) or any(isinstance(call.op, Scan) for call in inner_calls(op))
