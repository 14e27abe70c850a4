"""Loops over time whose state is a few numbers, as in GARCH, ARMA and exponential smoothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.scalar.basic import Cast
from pytensor.scan.op import Scan
from pytensor.tensor.shape import SpecifyShape

from bayespe.graph.importer import Importer, is_dense
from bayespe.graph.nodes import Node, constant, leaf, walk
from bayespe.numbers import Array


@dataclass(frozen=True, slots=True, eq=False)
class Recurrence:
    """A Scan of elementwise operations on scalars."""

    #: Each of the Scan's own arguments is one of the node's, or a constant.
    sources: tuple[int | Node, ...]
    #: A step's inputs are an element of each sequence, the taps, and the shared numbers. Its results extend the states.
    inputs: tuple[Node, ...]
    results: tuple[Node, ...]
    order: tuple[Node, ...]
    sequences: int
    #: How many given values each state starts with.
    leads: tuple[int, ...]
    #: Each is a state, and the place in it that the first step reads.
    taps: tuple[tuple[int, int], ...]
    #: The state that each output of the operation is.
    outputs: tuple[int, ...]

    def parts[T](self, args: Sequence[T], convert: Callable[[Node], T]) -> tuple[T, list[T], list[T], list[T]]:
        """The number of steps, the sequences, the arrays that the states start as, and the shared numbers."""
        own, first = [args[x] if isinstance(x, int) else convert(x) for x in self.sources], 1 + self.sequences
        return own[0], own[1:first], own[first : first + np.count_nonzero(self.leads)], own[first + len(self.leads) :]

    def step[T](
        self, inputs: Sequence[T], function: Callable[[Node], Callable[..., T]], number: Callable[[Array], T]
    ) -> list[T]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.order:
            values[node] = function(node)(*map(values.get, node.args)) if node.args else number(node.payload)
        return [values[node] for node in self.results]

    def run(self, implementation: Callable[[Node], Callable[..., Array]], output: int, *args: Array) -> Array:
        steps, sequences, initial, shared = self.parts(args, lambda node: node.payload)
        count, width = int(steps[0]), max(x.shape[-1] for x in args)
        states = [np.empty((lead + count, width), x.dtype) for lead, x in zip(self.leads, self.results, strict=True)]
        for state, given, lead in zip(states, initial, self.leads, strict=False):
            state[:lead] = given[:lead]
        functions = {node: implementation(node) for node in self.order if node.args}
        for time in range(count):
            inputs = [*(x[time] for x in sequences), *(states[k][time + start] for k, start in self.taps), *shared]
            values = self.step(inputs, functions.__getitem__, np.asarray)
            for state, lead, value in zip(states, self.leads, values, strict=True):
                state[lead + time] = value
        return states[self.outputs[output]]


def recurrence_of(node: Node) -> Recurrence | None:
    return _recurrence(node.op) if node.kind == "Opaque" else None


def _source(x: Any, inputs: Sequence[Any]) -> int | Node | None:
    while x.owner and (
        isinstance(x.owner.op, SpecifyShape) or isinstance(getattr(x.owner.op, "scalar_op", None), Cast)
    ):
        x = x.owner.inputs[0]
    return inputs.index(x) if x in inputs else constant(x.data) if isinstance(x, Constant) and is_dense(x) else None


@lru_cache(maxsize=256)
def _recurrence(op: Any) -> Recurrence | None:
    call = op.inner_outputs[0].owner
    if call is None or not isinstance(scan := call.op, Scan) or any(x.owner is not call for x in op.inner_outputs):
        return None
    info, sources = scan.info, [_source(x, op.inner_inputs) for x in call.inputs]
    plain = not (info.as_while or info.n_mit_mot or info.n_untraced_sit_sot) and None not in sources
    if not plain or not all(is_dense(x) and x.type.ndim == 0 for x in (*scan.inner_inputs, *scan.inner_outputs)):
        return None
    inputs = tuple(leaf("Free", str(number), x.dtype, 0) for number, x in enumerate(scan.inner_inputs))
    results = tuple(map(Importer(dict(zip(scan.inner_inputs, inputs, strict=True))), scan.inner_outputs))
    order = tuple(node for node in walk(results) if node.kind != "Free")
    if not all(node.ndim == 0 and (node.kind == "Constant" or node.elementwise) for node in order):
        return None
    lags = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    return Recurrence(
        sources=tuple(x for x in sources if x is not None),
        inputs=inputs,
        results=results,
        order=order,
        sequences=info.n_seqs,
        leads=(*(-min(own) for own in lags), *[0] * info.n_nit_sot),
        taps=tuple((state, lag - min(own)) for state, own in enumerate(lags) for lag in own),
        outputs=tuple(x.index for x in op.inner_outputs),
    )
