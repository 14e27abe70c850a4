"""Runs graphs in NumPy, on a whole batch of parameter values at once and with nothing to compile."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from bayespe.errors import ModelError
from bayespe.graph.fallback import CALL_COST
from bayespe.graph.nodes import Node, walk
from bayespe.graph.operations import implementation, is_listed
from bayespe.graph.recurrence import recurrence_of
from bayespe.numbers import Array
from bayespe.numerics.threads import side_by_side

type Values = Mapping[str, Array]

#: The array elements from which threads pay.
_THREADED = 3 * 10**6


class Misfit(ModelError):
    """An operation was given arrays that do not fit together."""


class Evaluator:
    """Evaluates nodes for given data. Arrays end in a batch axis; the data's runs over data sets.

    ``point`` holds some value of each free variable, for what depends on shapes alone.
    """

    def __init__(self, data: Values, point: Values) -> None:
        self.data, self.point = data, point
        self._known: dict[Node, Any] = {}
        self._shapes: dict[Node, tuple[int, ...]] = {}

    def __call__(self, node: Node) -> Array:
        """The node's value, at ``point`` if it depends on a free variable."""
        known = self._known
        if node not in known:
            with np.errstate(all="ignore"):
                for step in walk([node], lambda step: step not in known):
                    if step not in known:
                        known[step] = self._compute(step)
        return known[node]

    def _compute(self, node: Node) -> Any:
        match node.kind:
            case "Constant":
                return node.payload
            case "Data":
                return self.data[node.payload]
            case "Free":
                return self.point[node.payload]
            case "Random":
                raise ModelError(
                    f"The model's density is itself random: it contains a draw from {node.op} that is not a variable "
                    "of the model, as with pm.Minibatch, pm.Simulator or a stray .dist()."
                )
        try:
            return implementation(node)(*(self._known[arg] for arg in node.args))
        except (ValueError, IndexError, AssertionError) as error:  # How NumPy and PyTensor refuse shapes and indices.
            raise Misfit(str(error).partition("\n")[0].strip()) from error

    def shape(self, node: Node) -> tuple[int, ...]:
        """What works element by element is not computed for it, as that is most of the work on a long table."""
        shapes = self._shapes

        def follows(step: Node) -> bool:
            return bool(step.free) and (step.elementwise or step.kind == "Check") and step not in self._known

        for step in walk([node], lambda step: step not in shapes and follows(step)) if node not in shapes else ():
            if step not in shapes and not follows(step):
                shapes[step] = self(step).shape[:-1]
            elif step not in shapes:
                shapes[step] = _broadcast({shapes[arg] for arg in step.args[: 1 if step.kind == "Check" else None]})
        return shapes[node]

    def size(self, node: Node) -> int:
        return prod(self.shape(node))

    def extended(self, point: Values) -> "Evaluator":
        """An evaluator that knows further free variables, and all that this one has computed."""
        other = Evaluator(self.data, {**self.point, **point})
        other._known, other._shapes = dict(self._known), dict(self._shapes)
        return other


def _broadcast(shapes: set[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
    except ValueError:
        raise Misfit(f"arrays of the shapes {' and '.join(map(str, sorted(shapes)))} do not broadcast") from None


class Program:
    """Some nodes as a function of the free variables, with all else computed beforehand."""

    def __init__(self, outputs: Sequence[Node], evaluator: Evaluator) -> None:
        nodes = walk(outputs, lambda node: node.free)
        slot = {node: index for index, node in enumerate(nodes)}
        self._outputs = [slot[node] for node in outputs]
        self._initial = [evaluator(node) if not node.free or node.kind == "Free" else None for node in nodes]
        self._inputs = [(slot[node], node.payload) for node in nodes if node.kind == "Free"]
        self._per_data_set = [
            index
            for index, node in enumerate(nodes)
            if (initial := self._initial[index]) is not None and initial.shape[-1] > 1
        ]
        steps = [node for node in nodes if node.free and node.args]
        last_use = {arg: node for node in steps for arg in node.args if arg not in outputs}
        self._steps = [
            (
                slot[node],
                implementation(node),
                [slot[arg] for arg in node.args],
                [slot[arg] for arg in node.args if last_use.get(arg) is node],
            )
            for node in steps
        ]
        sizes = [evaluator.size(node) for node in nodes if node.free] or [1]
        #: Array elements computed for one point.
        self.cost = sum(sizes) + sum(
            getattr(node.op, "cost", CALL_COST) for node in steps if not (node.elementwise or is_listed(node))
        )
        # Batches that stay in the processor's cache; a short last axis is slower than none.
        self.chunk = 1 if max(sizes) >= 8192 else max(32, 2**17 // max(*sizes, 1))
        if any(map(recurrence_of, steps)):  # Its steps take their time in Python, whatever the batch.
            self.chunk = max(self.chunk, 2**20 // max(sizes))
        # Threads only wait for each other where the arrays are short, or Python does the work.
        self._shared = self.chunk * max(sizes) >= 2**15 and all(map(is_listed, steps))

    def __call__(self, values: Values, data_sets: Array | None = None) -> list[Array]:
        """The outputs for one batch. ``data_sets`` says whose data each member of the batch meets."""
        slots: list[Any] = self._initial.copy()
        if data_sets is not None:
            for index in self._per_data_set:
                slots[index] = slots[index][..., data_sets]
        for index, name in self._inputs:
            slots[index] = values.get(name, slots[index])
        with np.errstate(all="ignore"):
            for index, function, args, spent in self._steps:
                slots[index] = function(*[slots[arg] for arg in args])
                for arg in spent:
                    slots[arg] = None
        return [slots[index] for index in self._outputs]

    def map(
        self,
        values: Values,
        data_sets: Array | None = None,
        combine: Callable[[list[Array]], list[Array]] | None = None,
    ) -> list[Array]:
        """The outputs for any number of points. ``combine`` may shrink them, batch by batch."""
        count = len(data_sets) if data_sets is not None else max((x.shape[-1] for x in values.values()), default=1)
        results: list[Array] = []

        def fill(start: int) -> None:
            part = slice(start, start + self.chunk)
            own = {name: x[..., part] if x.shape[-1] > 1 else x for name, x in values.items()}
            outputs = self(own, None if data_sets is None else data_sets[part])
            if combine is not None:
                with np.errstate(all="ignore"):
                    outputs = combine(outputs)
            if not start:
                results.extend(np.empty((*output.shape[:-1], count), output.dtype) for output in outputs)
            for result, output in zip(results, outputs, strict=True):
                result[..., part] = output

        side_by_side(fill, range(0, count, self.chunk), threaded=self._shared and count * self.cost > _THREADED)
        return results


def total(outputs: list[Array]) -> list[Array]:
    """The sum of all elements of all outputs."""
    return [sum((x if x.ndim == 1 else x.sum(axis=tuple(range(x.ndim - 1))) for x in outputs), np.zeros(1))]
