"""The Gaussian integral as an operation of the compiled density."""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from bayespe.compile.native.expressions import Buffer, read
from bayespe.compile.native.lowering import Lowering
from bayespe.compile.native.tape import Call, adjoint
from bayespe.graph.nodes import Node
from bayespe.numbers import Array


class GaussianIntegral(Op):
    """From features and a system to the log of the integral, as a vector of one element, and to its gradient."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Any:
        _teach_numba()
        return Apply(self, list(map(pt.as_tensor, inputs)), [pt.tensor(shape=(1,), dtype="float64"), pt.dvector()])

    def perform(self, node: Any, inputs: list[Array], outputs: list[list[Array]]) -> None:
        from bayespe.numerics.elimination import log_integral_and_slope

        outputs[0][0], outputs[1][0] = log_integral_and_slope(*inputs)

    def on_tape(self, lowering: Lowering, node: Node) -> Buffer:
        from bayespe.numerics.elimination import as_c_function

        tape, features, system = lowering.tape, node.args[0], [lowering.evaluate(x)[..., 0] for x in node.args[1:]]
        size, lengths = lowering.size(features), [len(x) for x in system]
        f, value, slope = tape.stored(lowering.whole(features), size), Buffer(1), Buffer(size)
        arrays = [np.array([size, *lengths]), *map(np.ascontiguousarray, system)]
        tape.steps.append(Call(as_c_function().address, [*arrays, f, value, slope]))
        every = range(size)
        tape.on_reverse(value, lambda: tape.add(adjoint(f), every, read(adjoint(value)) * read(slope, every), size))
        return value

    def infer_shape(self, node: Any, shapes: list[Any]) -> list[Any]:
        return [(1,), shapes[0]]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[place == 0, False] for place in range(len(node.inputs))]

    def pullback(self, inputs: list[Any], outputs: list[Any], output_grads: list[Any]) -> list[Any]:
        return [output_grads[0] * outputs[1], *(DisconnectedType()() for _ in inputs[1:])]


@cache
def _teach_numba() -> None:
    from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

    from bayespe.numerics import elimination

    integral, version = elimination.log_integral_and_slope, zlib.crc32(Path(elimination.__file__).read_bytes())

    @register_funcify_default_op_cache_key(GaussianIntegral)
    def funcify(op: Any, **options: Any) -> Any:
        def gaussian_integral(f: Array, entries: Array, gain: Array, starts: Array, targets: Array) -> Any:
            return integral(f, entries, gain, starts, targets)

        return numba_njit(gaussian_integral), version
