"""Copies PyTensor graphs into nodes.

Only dense, real arrays of fixed shape become nodes. A part of a graph that holds anything else (a sparse matrix, a
shape that depends on a parameter, a loop, a user's own operation) becomes one opaque node, which PyTensor runs.
"""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor import config
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.random.type import RandomType

from bayespe.errors import ModelError
from bayespe.graph.nodes import DTYPES, SHAPE_ONLY, Node, constant, operation

#: These pass their first argument on, as do all that only change its type or what is known of it.
_TRANSPARENT = {
    "ScalarFromTensor", "TensorFromScalar", "DeepCopyOp", "SpecifyShape", "identity", "CheckAndRaise", "Assert",
}  # fmt: skip
#: Operations that mean the same on a stack of matrices as on one.
_STACKABLE = {"Dot", "Cholesky", "SolveTriangular", "MatrixInverse"}
#: Given floats, these give a shape that follows from the shapes alone. Others are asked.
_STEADY = {
    "DimShuffle", "Subtensor", "AdvancedSubtensor", "Reshape", "Alloc", "MakeVector", "Join", "Sum", "Max", "Blockwise",
    *_STACKABLE,
}  # fmt: skip
#: Building a graph costs far more than copying it.
_GRAPHS: dict[Any, tuple[list[Any], Any]] = {}


def apply(function: Callable[..., Any], *args: Any) -> Node:
    """Call a function of PyTensor variables on nodes; other arguments become constants."""
    nodes = [arg if isinstance(arg, Node) else constant(arg) for arg in args]
    types = tuple((node.dtype, node.ndim) for node in nodes)
    key = _identity(function), types, config.floatX
    if (graph := _GRAPHS.get(key)) is None:
        inputs = [pt.tensor(dtype=dtype, shape=(None,) * ndim) for dtype, ndim in types]
        graph = inputs, function(*inputs)
        if key[0] is not None:
            _GRAPHS[key] = graph
    return Importer(dict(zip(graph[0], nodes, strict=True)))(graph[1])


def _identity(function: Callable[..., Any]) -> Any:
    """What stands for a function that captures nothing, and so always builds the same graph. None for any other."""
    if not isinstance(function, FunctionType):
        return function if isinstance(function, Op) else None
    return None if function.__closure__ or function.__defaults__ or function.__kwdefaults__ else function.__code__


def is_random(call: Any) -> bool:
    return any(isinstance(x.type, RandomType) for x in call.inputs)


def is_dense(variable: Any) -> bool:
    kind = variable.type
    return hasattr(kind, "dtype") and not hasattr(kind, "format") and np.dtype(kind.dtype).kind in DTYPES


def _kind(op: Any) -> str:
    """The name of one of PyTensor's or PyMC's own operations. That of anyone else's says nothing of its meaning."""
    core = op.scalar_op if isinstance(op, Elemwise) else op.core_op if isinstance(op, Blockwise) else op
    name = type(core).__name__
    if not type(core).__module__.startswith(("pytensor.", "pymc.")) or name == "FromFunctionOp":
        return "Opaque"
    if isinstance(op, Elemwise):
        return name.lower()
    if isinstance(core, TypeCastingOp):
        return "identity"
    if isinstance(core, HasInnerGraph):
        return "Opaque"
    return "Blockwise" if core is not op and name not in _STACKABLE else name


class Importer:
    """Copies PyTensor variables into nodes, stopping at given leaves and merging repeated work."""

    def __init__(self, leaves: Mapping[Variable, Node]) -> None:
        self.nodes = dict(leaves)
        #: Variables whose shape may depend on the value of a free variable.
        self.ragged: set[Variable] = set()
        #: The variables inside opaque parts, and whether each depends on a free variable.
        self._hidden: dict[Variable, bool] = {}
        self._merged: dict[tuple[Any, ...], Node] = {}

    def __call__(self, variable: Any) -> Node:
        if not isinstance(variable, Variable):
            return constant(variable)
        if variable not in self.nodes:
            for call in toposort([variable], blockers=self.nodes):
                self._copy(call)
        return self._node(variable)

    def _is_hidden(self, variable: Any) -> bool:
        return variable in self._hidden or not is_dense(variable)

    def _is_free(self, variable: Any) -> bool:
        return self._hidden.get(variable, False) if self._is_hidden(variable) else bool(self._node(variable).free)

    def _node(self, variable: Any) -> Node:
        if variable in self._hidden:
            return self._opaque([variable])[0]
        if variable not in self.nodes:
            if not is_dense(variable):
                raise ModelError(f"'{variable}' must be an array of real numbers, but it is a {variable.type}.")
            self.nodes[variable] = constant(_value(variable))
        return self.nodes[variable]

    def _copy(self, call: Any) -> None:
        op = Elemwise(call.op) if isinstance(call.op, ps.ScalarOp) else call.op
        kind, dense = _kind(op), [x for x in call.outputs if is_dense(x)]
        found: list[Node] | None
        if is_random(call) and isinstance(op, OpFromGraph):
            pairs = zip(op.inner_inputs, call.inputs, strict=True)
            inner = Importer({own: self._node(x) for own, x in pairs if is_dense(x)})
            found = [inner(output) for output in op.inner_outputs if is_dense(output)]
        elif is_random(call):
            args = tuple(self._node(x) for x in call.inputs if not self._is_hidden(x))
            found = [operation("Random", _dtype(x), x.ndim, op, args) for x in dense]
        else:
            hidden = len(dense) < len(call.outputs) or any(map(self._is_hidden, call.inputs))
            found = None if hidden else self._plain(call, op, kind)
        if found is None:
            ragged = not self.ragged.isdisjoint(call.inputs) or self._sized_by_values(call, kind)
            self.ragged |= {x for x in call.outputs if ragged and None in getattr(x.type, "shape", ())}
            dense = [x for x in dense if x not in self.ragged]
            self._hidden |= dict.fromkeys(call.outputs, any(map(self._is_free, call.inputs)))
            found = self._opaque(dense) if dense else []
        for output, node in zip(dense, found, strict=True):
            self._hidden.pop(output, None)
            self.nodes.setdefault(output, node)

    def _plain(self, call: Any, op: Any, kind: str) -> list[Node] | None:
        """The nodes of an operation on nodes, or None if it must be opaque."""
        args = tuple(map(self._node, call.inputs))
        if kind in _TRANSPARENT or (kind == "cast" and _dtype(call.outputs[0]) == args[0].dtype):
            return [args[0]]
        if isinstance(op, OpFromGraph):
            inner = Importer(dict(zip(op.inner_inputs, args, strict=True)))
            found = [inner(output) for output in op.inner_outputs]
            return found if inner.ragged.isdisjoint(op.inner_outputs) else None
        if kind == "SplineWrapper":
            return [_interpolated(args[0], op.spline.get_knots(), op.spline.get_coeffs())]
        if kind == "CheckParameterValue":
            kind, op, args = "Check", None, (args[0], *(part for arg in args[1:] for part in _conjuncts(arg)))
        elif kind == "second":
            args = (operation("Zeros", "bool", args[0].ndim, None, args[:1]), args[1])
        elif kind == "Opaque" or self._sized_by_values(call, kind):
            return None
        return [self._operation(kind, op, args, index, output) for index, output in enumerate(call.outputs)]

    def _operation(self, kind: str, op: Any, args: tuple[Node, ...], index: int, output: Any) -> Node:
        key = (kind, op, args, index)
        if key not in self._merged:
            self._merged[key] = operation(kind, _dtype(output), getattr(output.type, "ndim", 0), op, args, index)
        return self._merged[key]

    def _sized_by_values(self, call: Any, kind: str) -> bool:
        """Whether the shape of an output may depend on the value of a free variable, as PyTensor infers it."""
        if isinstance(call.op, Elemwise | ps.ScalarOp) or kind in SHAPE_ONLY:
            return False
        free = {x for x in call.inputs if self._is_free(x)}
        if not free or all(None not in getattr(x.type, "shape", ()) for x in call.outputs):
            return False
        if kind in _STEADY and all(is_dense(x) and _dtype(x) == "float64" for x in free):
            return False
        stand_ins = {x: x.type() for x in free}
        call = Apply(call.op, [stand_ins.get(x, x) for x in call.inputs], [x.type() for x in call.outputs])
        shapes = [[pt.lscalar() for _ in range(getattr(x.type, "ndim", 0))] for x in call.inputs]
        try:
            inferred = call.op.infer_shape(call, [tuple(shape) for shape in shapes])
        except (AttributeError, NotImplementedError, ShapeError):
            # Anyone's own operation is taken to be steady, as most do not say. The first evaluation checks it.
            return kind != "Opaque" or isinstance(call.op, HasInnerGraph)
        lengths = [x for shape in inferred for x in shape or () if isinstance(x, Variable)]
        return not set(stand_ins.values()).isdisjoint(ancestors(lengths, blockers=call.inputs))

    def _opaque(self, outputs: Sequence[Any]) -> list[Node]:
        """One operation for all the hidden variables that lead to these outputs."""
        ends: dict[Variable, Any] = {}
        inputs, args, pending, seen = [], [], list(outputs), set(outputs)
        while pending:
            for x in (x for x in pending.pop().owner.inputs if x not in seen):
                seen.add(x)
                if x in self._hidden:
                    pending.append(x)
                elif not is_dense(x) or (isinstance(x, Constant) and x.type.ndim == 0 and _dtype(x) != "float64"):
                    # An operation may need to see an axis or a count.
                    ends[x] = x.type.make_constant(_value(x, copy=True))
                else:
                    args.append(self._node(x))
                    inputs.append(pt.tensor(dtype=args[-1].dtype, shape=(None,) * args[-1].ndim))
                    ends[x] = converted(inputs[-1], x.type)
        op = OpFromGraph(inputs, [pt.as_tensor(x) for x in clone_replace(list(outputs), ends)], inline=True)
        return [self._operation("Opaque", op, tuple(args), index, output) for index, output in enumerate(outputs)]


def converted(tensor: Any, kind: Any) -> Any:
    """The tensor as a variable of another type, with its narrower numbers and its static shape."""
    tensor = tensor.astype(kind.dtype)
    return pt.scalar_from_tensor(tensor) if isinstance(kind, ps.ScalarType) else pt.specify_shape(tensor, kind.shape)


def _dtype(variable: Any) -> str:
    return DTYPES[np.dtype(variable.type.dtype).kind]


def _value(variable: Any, copy: bool = False) -> Any:
    if isinstance(variable, SharedVariable):
        return variable.get_value()
    if not isinstance(variable, Constant):
        raise ModelError(f"The model depends on '{variable}', which has no value.")
    return variable.data.copy() if copy and hasattr(variable.data, "copy") else variable.data


def _conjuncts(condition: Node) -> list[Node]:
    """Undo PyMC's reduction of its checks to one flag, so that one bad element spoils only itself."""
    if condition.kind in ("All", "MakeVector"):
        return [part for arg in condition.args for part in _conjuncts(arg)]
    return [condition]


def _interpolated(x: Node, knots: Any, heights: Any) -> Node:
    """pm.Interpolated's linear spline, which as an operation would only run in Python."""

    def spline(x: Any, place: Any, knots: Any, heights: Any) -> Any:
        right = pt.clip(place, 1, knots.shape[0] - 1)
        share = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
        inside = (x >= knots[0]) & (x <= knots[-1])
        return pt.switch(inside, heights[right - 1] * (1 - share) + heights[right] * share, 0.0)

    return apply(spline, x, apply(lambda knots, x: pt.searchsorted(knots, x, side="right"), knots, x), knots, heights)
