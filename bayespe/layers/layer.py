"""What all layers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayespe.graph.evaluate import Program
from bayespe.graph.nodes import Node, operation
from bayespe.laws.conditionals import Conditionals
from bayespe.laws.joint import Points
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array


class NotALayer(Exception):
    """These variables cannot be integrated in this way. ``culprits`` stand in the way, if only some do."""

    def __init__(self, culprits: frozenset[str] = frozenset()) -> None:
        self.culprits = culprits


class Layer(ABC):
    """Some variables with all their factors. ``top`` is flat values of the other variables that those factors read."""

    #: What kind of layer it is, in a word or two.
    title: str
    #: Whether a sampler can use ``graph``, and gains by it.
    suits_sampler = True
    #: Whether the integral takes far more work at some points than at most.
    adaptive = False
    #: What one value of a conditional CDF costs, against a Normal's.
    cdf_cost = 8

    def __init__(self, spec: Spec, names: Sequence[str]) -> None:
        self.spec, self.names = spec, tuple(names)
        self.factors: tuple[Factor, ...] = tuple(f for f in spec.factors if not f.variables.isdisjoint(names))
        read = frozenset().union(*(factor.variables for factor in self.factors))
        self.given = tuple(name for name in spec.parameters if name in read and name not in names)
        self.size = sum(map(spec.size, names))
        self._programs: dict[tuple[Node, ...], Program] = {}

    @property
    @abstractmethod
    def log_marginal(self) -> Node:
        """The log of the integral of the factors, to be evaluated with NumPy."""

    @property
    def graph(self) -> Node:
        """The same in a form that compiles."""
        return self.log_marginal

    def error(self, top: Points) -> Array | float:
        """The error of ``log_marginal`` at each point."""
        return 0.0

    @abstractmethod
    def conditionals(self, top: Points, node: Node) -> Conditionals | None:
        """The law at each point of each element of a variable or Deterministic, if the layer knows it."""

    @abstractmethod
    def draw(self, top: Points, u: Array) -> Points:
        """One draw at each point, from a row of uniform numbers for each element."""

    def at(self, nodes: Sequence[Node], top: Points, count: int) -> list[Array]:
        """The nodes at each point, with a row for each element."""
        if (key := tuple(nodes)) not in self._programs:
            self._programs[key] = self.spec.program(nodes)
        shaped = {
            name: top[name].reshape(*self.spec.shape(name), -1).astype(self.spec.node(name).dtype)
            for name in self.given
        }
        found = [x.reshape(-1, x.shape[-1]) for x in self._programs[key].map(shaped)]
        return [np.broadcast_to(x, (len(x), count)) for x in found]

    def by_numpy(self, function: Callable[[Points], Array], cost: float) -> Node:
        """A node whose value is a function of the given variables."""

        def batched(*arrays: Array) -> Array:
            count = max((x.shape[-1] for x in arrays), default=1)
            flat = (np.broadcast_to(x, (*x.shape[:-1], count)).reshape(-1, count) for x in arrays)
            return function(dict(zip(self.given, flat, strict=True)))

        return operation("Integral", "float64", 0, _Batched(batched, cost), tuple(map(self.spec.node, self.given)))


@dataclass(frozen=True, eq=False)
class _Batched:
    batched: Callable[..., Array]
    cost: float


def count_of(top: Points) -> int:
    return max((x.shape[1] for x in top.values()), default=1)
