"""A model together with its data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayespe.errors import ModelError
from bayespe.graph.evaluate import Evaluator, Program, Values, total
from bayespe.graph.nodes import Node, walk, with_args
from bayespe.model.records import Bijection, Distribution, Factor, Forward, Parameter
from bayespe.numbers import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Spec:
    """One reading of a model. It may hold a batch of equally shaped data sets, along the data's last axis."""

    parameters: Mapping[str, Parameter]
    factors: tuple[Factor, ...]
    deterministics: Mapping[str, Node]
    inputs: Mapping[str, Node]
    data: Values
    dims: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    coords: Mapping[str, Any] = field(default_factory=dict)
    #: The constant that holds the length of each dim, where the graph reads one.
    lengths: Mapping[str, Node] = field(default_factory=dict)
    #: The types that the model gives its variables and data, which may be narrower than those of their nodes.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    #: Where data have gaps: the model with its data as they were given, and the gaps in each covariate.
    origin: "Spec | None" = None
    unknown: Values = field(default_factory=dict)

    @cached_property
    def batch(self) -> int:
        return max((values.shape[-1] for values in self.data.values()), default=1)

    @cached_property
    def evaluate(self) -> Evaluator:
        """Evaluates any node for these data, with the free variables at PyMC's starting point."""
        point: dict[str, Array] = {}
        evaluator = Evaluator(self.data, point)
        for name, parameter in self.parameters.items():
            point[name] = np.nan_to_num(evaluator(parameter.start)).astype(parameter.node.dtype)
        return evaluator

    @property
    def observed(self) -> list[Factor]:
        return [factor for factor in self.factors if factor.role == "data"]

    @property
    def outputs(self) -> list[Node]:
        return [*(factor.logp for factor in self.factors), *self.deterministics.values()]

    def prior(self, name: str) -> Factor:
        return next(factor for factor in self.factors if factor.role == "prior" and factor.name == name)

    def node(self, name: str) -> Node:
        return self.parameters[name].node if name in self.parameters else self.deterministics[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.evaluate.shape(self.node(name))

    def size(self, name: str) -> int:
        return self.evaluate.size(self.node(name))

    def program(self, outputs: Sequence[Node]) -> Program:
        return Program(outputs, self.evaluate)

    def run(self, outputs: Sequence[Node], values: Values, combine: Any = None) -> list[Array]:
        """Evaluate nodes at many points. Values and results have one row per element and data set."""
        count = max((x.shape[-1] for x in values.values()), default=1)
        shaped = {name: x.reshape(*self.shape(name), self.batch * count) for name, x in values.items()}
        data_sets = np.repeat(np.arange(self.batch), count)
        return [x.reshape(-1, count) for x in self.program(outputs).map(shaped, data_sets, combine)]

    def logp(self, values: Values, factors: Iterable[Factor] | None = None) -> Array:
        """The log density at each point, summed over the data sets."""
        nodes = [factor.logp for factor in (self.factors if factors is None else factors)]
        return self.run(nodes, values, total)[0].sum(axis=0)

    def only(self, factors: Iterable[Factor]) -> "Spec":
        """The model with other factors, less the variables that none of them has. It shares what has been computed."""
        factors = tuple(factors)
        kept = frozenset().union(*(factor.variables for factor in factors))
        other = replace(self, factors=factors, parameters={n: p for n, p in self.parameters.items() if n in kept})
        other.__dict__["evaluate"] = self.evaluate
        return other

    def take(self, data_sets: Array) -> "Spec":
        return replace(self, data={n: x[..., data_sets] if x.shape[-1] > 1 else x for n, x in self.data.items()})

    def input_name(self, name: str) -> str:
        """The data that a name stands for: an observed variable may take its values from pm.Data."""
        sources = {factor.name: source for factor in self.observed if (source := factor.source)}
        if name in self.inputs or name in sources:
            return sources.get(name, name)
        if f"{name}_observed" in sources:
            raise ModelError(f"'{name}' was declared with missing values, so its data cannot be replaced.")
        known = ", ".join(sorted({*self.inputs, *sources})) or "none"
        raise ModelError(f"The model has no data named '{name}'. Its observed variables and pm.Data are: {known}.")

    def rewired(self, replacements: Mapping[Node, Node]) -> "Spec":
        """The model with some nodes replaced, wherever it mentions them."""
        new = _replacer(replacements)
        return replace(
            self,
            parameters={name: _renewed(parameter, new) for name, parameter in self.parameters.items()},
            factors=tuple(_renewed(factor, new) for factor in self.factors),
            deterministics={name: new(node) for name, node in self.deterministics.items()},
        )


def position(mask: Array) -> tuple[tuple[int, ...], str]:
    """The index of the first true element of an array with a batch axis, and that index as a subscript."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))
    return index, f"[{', '.join(map(str, index[:-1]))}]" if index[:-1] else ""


def bad_value(name: str, bad: Array, values: Array, complaint: str) -> ModelError:
    """The error for the first of the values at which ``bad`` holds. A value may have more axes than ``bad``."""
    index, subscript = position(bad)
    error = ModelError(f"{name}{subscript} is {values[..., index[-1] % values.shape[-1]][index[:-1]]}{complaint}.")
    error.place = name, index[:-1]
    return error


def require_whole(name: str, values: Array) -> None:
    """Refuse what PyMC would silently truncate."""
    if values.dtype.kind == "f" and (bad := ~(np.abs(values) < 2**63) | (values != np.rint(values))).any():
        raise bad_value(name, bad, values, f", but '{name}' takes whole numbers only")


def rewired[Record: (Factor, Parameter)](record: Record, replacements: Mapping[Node, Node]) -> Record:
    """The record with some nodes replaced, wherever it mentions them."""
    return _renewed(record, _replacer(replacements))


def _replacer(replacements: Mapping[Node, Node]) -> Callable[[Node], Node]:
    known = dict(replacements)

    def new(root: Node) -> Node:
        for node in walk([root], lambda node: node not in known):
            if node not in known:
                args = tuple(known[arg] for arg in node.args)
                known[node] = node if args == node.args else with_args(node, args)
        return known[root]

    return new


def _renewed(value: Any, new: Callable[[Node], Node]) -> Any:
    if isinstance(value, Node):
        return new(value)
    if isinstance(value, tuple):
        return tuple(_renewed(item, new) for item in value)
    if isinstance(value, dict):
        return {key: _renewed(item, new) for key, item in value.items()}
    if isinstance(value, Factor | Parameter | Distribution | Bijection | Forward):
        return replace(value, **{f.name: _renewed(getattr(value, f.name), new) for f in fields(value)})
    return value
