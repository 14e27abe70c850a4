"""A model together with its data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayespe.errors import ModelError
from bayespe.model.evaluate import Evaluator, Program, Values, total
from bayespe.model.graph import Node, apply, leaf, substitute, walk
from bayespe.model.records import Distribution, Factor, Parameter
from bayespe.numbers import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Spec:
    """One reading of a model. It may hold a batch of equally shaped data sets, along the data's last axis."""

    parameters: Mapping[str, Parameter]
    factors: tuple[Factor, ...]
    deterministics: Mapping[str, Node]
    inputs: Mapping[str, Node]
    data: Values
    #: The nodes of the model's PyTensor variables, for forward draws.
    sources: Mapping[Any, Node]
    dims: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    coords: Mapping[str, Any] = field(default_factory=dict)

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

    def prior(self, name: str) -> Factor:
        return next(factor for factor in self.factors if factor.role == "prior" and factor.name == name)

    def node(self, name: str) -> Node:
        return self.parameters[name].node if name in self.parameters else self.deterministics[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.evaluate.shape(self.node(name))

    def size(self, name: str) -> int:
        return int(np.prod(self.shape(name)))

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

    def with_data(self, data: Mapping[str, Any] | None, *, batched: bool = False) -> "Spec":
        """Replace observed values or pm.Data by name. NaN among observed values means missing."""
        if data is None:
            return self
        if not hasattr(data, "items"):
            raise ModelError(f"data must map names to values, but it is a {type(data).__name__}.")
        new, factors = dict(self.data), list(self.factors)
        for name, given in data.items():
            key = self.input_name(name)
            values = self._as_array(name, given, batched)
            readers = [index for index, factor in enumerate(factors) if _source(factor) == key]
            missing = np.isnan(values) if values.dtype.kind == "f" else np.False_
            if readers and not batched:
                for index in readers:
                    factors[index] = _masked(factors[index], ~np.asarray(missing)[..., 0] if missing.any() else None)
                if missing.any():
                    values = np.where(missing, values[~missing][0] if not missing.all() else 1, values)
            if self.inputs[key].dtype != "float64":
                require_whole(name, values)
            new[key] = values.astype(self.inputs[key].dtype, copy=False)
        return replace(self, data=new, factors=tuple(factors))

    def _as_array(self, name: str, given: Any, batched: bool) -> Array:
        try:
            values = np.ma.filled(given.astype(float), np.nan) if np.ma.isMaskedArray(given) else np.array(given)
            values = values if values.dtype.kind in "iufb" else values.astype(float)
        except (TypeError, ValueError) as error:
            raise ModelError(f"The data for '{name}' are not an array of numbers: {error}.") from None
        values = values if batched else values[..., None]
        ndim = self.inputs[self.input_name(name)].ndim
        if values.ndim == 1 and ndim == 1:
            return values[None]
        if values.ndim == 2 and ndim == 0 and len(values) == 1:
            return values[0]
        if values.ndim - 1 != ndim:
            raise ModelError(
                f"The model declares '{name}' with {ndim} dimensions, but its new data have {values.ndim - 1}. "
                "Declare it with values of that kind."
            )
        return values

    def input_name(self, name: str) -> str:
        """The data that a name stands for: an observed variable may take its values from pm.Data."""
        sources = {factor.name: source for factor in self.observed if (source := _source(factor))}
        if name in self.inputs or name in sources:
            return sources.get(name, name)
        if f"{name}_observed" in sources:
            raise ModelError(f"'{name}' was declared with missing values, so its data cannot be replaced.")
        known = ", ".join(sorted({*self.inputs, *sources})) or "none"
        raise ModelError(f"The model has no data named '{name}'. Its observed variables and pm.Data are: {known}.")

    def extended(self, data: Mapping[str, Any]) -> "Spec":
        """The model with further observations beside those that it has."""
        later = self.with_data(data)
        given = {self.input_name(name) for name in data}
        repeated = [factor for factor in later.observed if _source(factor) in given]
        if not repeated:
            raise ModelError("The new data hold no observed variable, so there is nothing to learn from them.")
        suffix = f"_{len(self.observed) + 1}"
        renamed = {self.inputs[n]: leaf("Data", n + suffix, self.inputs[n].dtype, self.inputs[n].ndim) for n in given}
        added = [replace(rewired(factor, renamed), name=factor.name + suffix) for factor in repeated]
        return replace(
            self,
            factors=(*self.factors, *added),
            inputs={**self.inputs, **{node.payload: node for node in renamed.values()}},
            data={**self.data, **{name + suffix: later.data[name] for name in given}},
        )


def position(mask: Array) -> tuple[tuple[int, ...], str]:
    """The index of the first true element of an array with a batch axis, and that index as a subscript."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))
    return index, f"[{', '.join(map(str, index[:-1]))}]" if index[:-1] else ""


def require_whole(name: str, values: Array) -> None:
    """Refuse what PyMC would silently truncate."""
    if values.dtype.kind == "f" and (bad := ~np.isfinite(values) | (values != np.rint(values))).any():
        index, subscript = position(bad)
        raise ModelError(f"{name}{subscript} is {values[index]:g}, but '{name}' takes whole numbers only.")


def rewired(factor: Factor, replacements: Mapping[Node, Node]) -> Factor:
    """The factor with some nodes replaced, wherever it mentions them."""

    def new(node: Any) -> Any:
        return node and substitute([node], replacements)[0]

    def renew(old: Distribution) -> Distribution:
        return Distribution(old.family, {n: new(arg) for n, arg in old.args.items()}, tuple(map(renew, old.parts)))

    return replace(
        factor, logp=new(factor.logp), value=new(factor.value), distribution=renew(factor.distribution), variable=None
    )


def _source(factor: Factor) -> str | None:
    """The name of the data that the factor observes, if they come as they are."""
    if factor.role != "data" or factor.value is None:
        return None
    first, *rest = walk([factor.value])
    return first.payload if first.kind == "Data" and all(node.kind == "cast" for node in rest) else None


def _masked(factor: Factor, present: Array | None) -> Factor:
    logp = factor.logp if factor.present is None else factor.logp.args[1]
    if present is None:
        return replace(factor, logp=logp, present=None)
    if present.ndim != logp.ndim:
        raise ModelError(f"'{factor.name}' is multivariate, so its missing values must be declared in the model.")
    return replace(factor, logp=apply(lambda keep, x: pt.switch(keep, x, 0.0), present, logp), present=present)
