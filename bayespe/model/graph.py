"""A light, immutable copy of a PyTensor graph, with three data types and no static shapes.

The copy is what lets one reading of a model serve data of any length, and it never touches the user's graph.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from bayespe.errors import ModelError

_TRANSPARENT = {
    "ScalarFromTensor", "TensorFromScalar", "TensorFromXTensor", "XTensorFromTensor", "ViewOp", "DeepCopyOp",
    "SpecifyShape", "identity", "CheckAndRaise", "Assert", "ZeroGrad", "DisconnectedGrad",
}  # fmt: skip
#: The side with which the search of a table marks its entries as corners of the density.
CORNERS = "right"
SHAPE_ONLY = {"Shape", "Shape_i", "Zeros"}
_DTYPES = {"f": "float64", "i": "int64", "u": "int64", "b": "bool"}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """One array of a graph.

    ``kind`` is "Free", "Data" or "Constant" for a leaf, the lower-case name of an elementwise operation, or the
    class name of any other. ``free`` and ``data`` name the leaves on whose values the array depends.
    """

    kind: str
    dtype: str
    ndim: int
    op: Any = None
    args: tuple["Node", ...] = ()
    payload: Any = None  # a leaf's name, a constant's value, or which output of the operation this is
    free: frozenset[str] = frozenset()
    data: frozenset[str] = frozenset()

    @property
    def elementwise(self) -> bool:
        return isinstance(self.op, Elemwise)


def plain(value: Any) -> Any:
    """The array in the widest type of its kind."""
    value = np.asarray(value)
    return value.astype(_DTYPES[value.dtype.kind], copy=False)


def constant(value: Any) -> Node:
    value = plain(value)
    return Node("Constant", value.dtype.name, value.ndim, payload=value[..., None])


def per_data_set(value: Any) -> Node:
    """A constant whose last axis runs over data sets."""
    value = plain(value)
    return Node("Constant", value.dtype.name, value.ndim - 1, payload=value)


def leaf(kind: str, name: str, dtype: str, ndim: int) -> Node:
    names, none = frozenset({name}), frozenset[str]()
    free, data = (names, none) if kind == "Free" else (none, names)
    return Node(kind, _DTYPES[np.dtype(dtype).kind], ndim, payload=name, free=free, data=data)


def walk(roots: Iterable[Node], descend: Callable[[Node], Any] = lambda node: True) -> list[Node]:
    """The nodes under the roots, each after its arguments."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if node in order:
            continue
        if ready or not node.args or not descend(node):
            order[node] = None
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(order)


def varying(roots: Iterable[Node]) -> list[Node]:
    """The nodes under the roots that depend on a free variable."""
    return [node for node in walk(roots, lambda node: node.free) if node.free]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for node in walk(roots, lambda node: node not in replacements):
        if node not in new and any(arg in new for arg in node.args):
            args = tuple(new.get(arg, arg) for arg in node.args)
            new[node] = _make(node.kind, node.dtype, node.ndim, node.op, args, node.payload)
    return [new.get(root, root) for root in roots]


def apply(function: Callable[..., Any], *args: Any) -> Node:
    """Call a function of PyTensor variables on nodes; other arguments become constants."""
    nodes = [arg if isinstance(arg, Node) else constant(arg) for arg in args]
    inputs = [pt.tensor(dtype=node.dtype, shape=(None,) * node.ndim) for node in nodes]
    return Importer(dict(zip(inputs, nodes, strict=True)))(function(*inputs))


def uncovered(node: Node) -> Node:
    """The node beneath any added or swapped axes."""
    while node.kind == "DimShuffle":
        node = node.args[0]
    return node


def is_number(node: Node, number: float) -> bool:
    node = uncovered(node)
    return node.kind == "Constant" and node.payload.size == 1 and node.payload.item() == number


def _make(kind: str, dtype: str, ndim: int, op: Any, args: tuple[Node, ...], output: int = 0) -> Node:
    if kind in ("log", "log1p") and (stable := _stable_log(kind, args[0])):
        return stable
    free = frozenset() if kind in SHAPE_ONLY else frozenset().union(*(arg.free for arg in args))
    return Node(kind, dtype, ndim, op, args, output, free, frozenset().union(*(arg.data for arg in args)))


def _stable_log(kind: str, x: Node, complement: bool = False) -> Node | None:
    """log(x) or log(1 - x) in a form that survives where x rounds to 0 or 1, if there is one."""
    if x.kind == "DimShuffle":
        inner = _stable_log(kind, x.args[0], complement)
        return inner and _make(x.kind, x.dtype, x.ndim, x.op, (inner,))
    if kind == "log1p":
        return _stable_log("log", x.args[0], True) if x.kind == "neg" else None
    if x.kind == "sub" and is_number(x.args[0], 1):
        return _stable_log(kind, x.args[1], not complement)
    if x.kind == "sigmoid":
        return apply(lambda z: -pt.softplus(z if complement else -z), x.args[0])
    if x.kind == "exp":
        return apply(pt.log1mexp, x.args[0]) if complement else x.args[0]
    return None


class Importer:
    """Copies PyTensor variables into nodes, stopping at given leaves and merging repeated work."""

    def __init__(self, leaves: Mapping[Variable, Node]) -> None:
        self.nodes = dict(leaves)
        self._merged: dict[tuple[Any, ...], Node] = {}

    def __call__(self, variable: Any) -> Node:
        if not isinstance(variable, Variable):
            return constant(variable)
        if variable not in self.nodes:
            for call in toposort([variable], blockers=self.nodes):
                args = tuple(self._input(arg) for arg in call.inputs)
                for output, node in zip(call.outputs, self._outputs(call, args), strict=True):
                    self.nodes.setdefault(output, node)
        return self._input(variable)

    def _input(self, variable: Any) -> Node:
        if variable not in self.nodes:
            if not isinstance(variable, Constant | SharedVariable):
                raise ModelError(f"The model depends on '{variable}', which has no value.")
            value = variable.data if isinstance(variable, Constant) else variable.get_value()
            numeric = isinstance(value, np.ndarray | np.generic | int | float)
            self.nodes[variable] = constant(value) if numeric else Node("Object", "", 0, variable.type, payload=value)
        return self.nodes[variable]

    def _outputs(self, call: Any, args: tuple[Node, ...]) -> list[Node]:
        op = Elemwise(call.op) if isinstance(call.op, ps.ScalarOp) else call.op
        core = op.core_op if isinstance(op, Blockwise) else op
        kind = type(op.scalar_op).__name__.lower() if isinstance(op, Elemwise) else type(core).__name__
        if kind in _TRANSPARENT:
            return [args[0]]
        if isinstance(op, RandomVariable):
            kind = "Random"
        elif isinstance(op, OpFromGraph):
            inner = Importer(dict(zip(op.inner_inputs, args, strict=True)))
            return [inner(output) for output in op.inner_outputs]
        elif kind == "SplineWrapper":
            return [apply(_interpolate, args[0], op.spline.get_knots(), op.spline.get_coeffs())]
        elif kind == "CheckParameterValue":
            kind, op, args = "Check", None, (args[0], *(part for arg in args[1:] for part in _conjuncts(arg)))
        elif kind == "second":
            args = (_make("Zeros", "bool", args[0].ndim, None, args[:1]), args[1])
        nodes = []
        for index, output in enumerate(call.outputs):
            dtype = _DTYPES[np.dtype(output.dtype).kind] if hasattr(output.type, "dtype") else ""
            if kind == "cast" and dtype == args[0].dtype:
                return [args[0]]
            key = (kind, op, args, index)
            if key not in self._merged:
                self._merged[key] = _make(kind, dtype, getattr(output.type, "ndim", 0), op, args, index)
            nodes.append(self._merged[key])
        return nodes


def _conjuncts(condition: Node) -> list[Node]:
    """Undo PyMC's reduction of its checks to one flag, so that one bad element spoils only itself."""
    if condition.kind in ("All", "MakeVector"):
        return [part for arg in condition.args for part in _conjuncts(arg)]
    return [condition]


def _interpolate(x: Any, knots: Any, heights: Any) -> Any:
    """pm.Interpolated's linear spline, which as an operation would only run in Python."""
    right = pt.clip(pt.searchsorted(knots, x, side=CORNERS), 1, knots.shape[0] - 1)
    share = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
    inside = (x >= knots[0]) & (x <= knots[-1])
    return pt.switch(inside, heights[right - 1] * (1 - share) + heights[right] * share, 0.0)
