"""Separates a graph into its structure, which decides the compiled code, and the arrays that are its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.op import HasInnerGraph, Op

from bayespe.compile.pruning import Pruner
from bayespe.graph.evaluate import Evaluator
from bayespe.graph.nodes import Node
from bayespe.graph.operations import fits
from bayespe.numbers import Array


@dataclass(frozen=True, slots=True)
class Step:
    """One line of a structure. ``args`` are the numbers of earlier steps; ``single`` marks axes of length one."""

    kind: str
    op: Any
    args: tuple[int, ...]
    dtype: str
    single: tuple[bool, ...]
    payload: Any = None


@dataclass(frozen=True, slots=True)
class Structure:
    """Equal structures compute the same function of their inputs. The first steps are the free variables."""

    steps: tuple[Step, ...]
    free: int
    outputs: tuple[tuple[int, ...], ...]

    def build(self, given: Sequence[Any] | None = None) -> tuple[list[Any], list[list[Any]]]:
        """The PyTensor inputs and outputs. ``given`` stands in for the inputs."""
        built: list[Any] = []
        inputs: list[Any] = []
        for step in self.steps:
            args = [built[arg] for arg in step.args]
            if step.kind == "Input":
                scalar = all(step.single) and len(inputs) >= self.free
                shape = [1 if single else None for single in step.single]
                fresh = ps.ScalarType(step.dtype)() if scalar else pt.tensor(dtype=step.dtype, shape=shape)
                inputs.append(fresh if given is None else given[len(inputs)])
                variable = pt.atleast_Nd(pt.as_tensor(inputs[-1]), n=len(step.single))
            elif step.kind == "Literal":
                variable = pt.constant(np.full((1,) * len(step.single), step.payload, step.dtype))
            elif step.kind == "Check":
                holds = [x if fitting else x.all() for x, fitting in zip(args[1:], step.payload, strict=True)]
                variable = pt.switch(reduce(pt.and_, holds), args[0], -np.inf)
            else:
                variable = args[0] if step.kind == "cast" else step.op(*args, return_list=True)[step.payload]
            variable = pt.as_tensor(variable).astype(step.dtype)
            # An axis broadcasts only if known to have length one. SpecifyShape takes a second to compile.
            unknown = [axis for axis, single in enumerate(step.single) if single and variable.type.shape[axis] != 1]
            if unknown:
                first = tuple(0 if axis in unknown else slice(None) for axis in range(variable.ndim))
                variable = pt.expand_dims(variable[first], unknown)
            built.append(variable)
        return inputs, [[built[index] for index in group] for group in self.outputs]

    def text(self) -> str | None:
        """A description that holds in any process, or None if an operation carries state of its own."""
        try:
            return repr(([replace(step, op=_describe(step.op)) for step in self.steps], self.free, self.outputs))
        except LookupError:
            return None


def _describe(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if hasattr(value, "items"):
        return sorted((key, _describe(item)) for key, item in value.items())
    if value is None or isinstance(value, bool | int | float | str | slice | np.integer):
        return value
    if kind.__module__.startswith(("pytensor.", "bayespe.")) and not isinstance(value, HasInnerGraph):
        if isinstance(value, ps.ScalarOp):
            return kind.__qualname__, str(value)
        if isinstance(value, Op) and hasattr(value, "__props__"):
            return kind.__qualname__, [_describe(getattr(value, name)) for name in value.__props__]
    raise LookupError(kind)


def separate(
    free: Sequence[Node], outputs: Sequence[Sequence[Node]], evaluate: Evaluator
) -> tuple[Structure, list[Array]]:
    """The structure of the outputs, and the values of its inputs after the free variables."""
    splitter = _Splitter(evaluate)
    for node in free:
        splitter.numbers[node] = splitter.add(node, "Input")
    numbers = tuple(tuple(map(splitter.number, group)) for group in outputs)
    return Structure(tuple(splitter.steps), len(free), numbers), splitter.values


class _Splitter:
    def __init__(self, evaluate: Evaluator) -> None:
        self.evaluate, self.pruner = evaluate, Pruner(evaluate)
        self.steps: list[Step] = []
        self.values: list[Array] = []
        self.numbers: dict[Node, int] = {}

    def add(self, node: Node, kind: str, op: Any = None, args: Sequence[int] = (), payload: Any = None) -> int:
        single = tuple(size == 1 for size in self.evaluate.shape(node))
        self.steps.append(Step(kind, op, tuple(args), node.dtype, single, payload))
        return len(self.steps) - 1

    def number(self, node: Node) -> int:
        if (node := self.pruner.simplest(node)) not in self.numbers:
            self.numbers[node] = self._step(node)
        return self.numbers[node]

    def _step(self, node: Node) -> int:
        args, shape = node.args, self.evaluate.shape
        if not node.free:
            self.values.append(np.array(self.evaluate(node)[..., 0], order="C"))
            return self.add(node, "Input")
        if node.kind == "Check":
            conditions = self.pruner.conditions(node)
            fitting = tuple(fits(shape(arg), shape(node)) for arg in conditions)
            return self.add(node, "Check", None, [self.number(arg) for arg in (args[0], *conditions)], fitting)
        numbers = [self._literal(node, place) or self.number(arg) for place, arg in enumerate(args)]
        return self.add(node, node.kind, None if node.kind == "cast" else node.op, numbers, node.payload)

    def _literal(self, node: Node, place: int) -> int | None:
        """Exponents and small indices stay in the code, which is much slower without them."""
        arg = node.args[place]
        if arg.free or arg.data or (value := self.evaluate(arg)).size != 1:
            return None
        exponent = node.kind == "pow" and place == 1 and value.item() in (-2, -1, -0.5, 0.5, 2, 3, 4)
        index = node.kind.endswith("Subtensor") and arg.dtype == "int64" and arg.ndim == 0 and abs(value.item()) <= 16
        return self.add(arg, "Literal", payload=value.item()) if exponent or index else None
