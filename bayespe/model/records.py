"""The parts of a model, as read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from bayespe.graph.nodes import Node, walk
from bayespe.numbers import Array


@dataclass(frozen=True, slots=True, eq=False)
class Distribution:
    """A family with its arguments as PyMC stores them. ``parts`` are the distributions that it wraps."""

    family: str
    args: Mapping[str, Node] = field(default_factory=dict)
    parts: tuple["Distribution", ...] = ()
    #: For a chain along the last axis: each element is about shift + gain * the one before, give or take sigma.
    steps: tuple[Node, Node, Node] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Bijection:
    """A transform of PyMC's that is more than a bound on each element."""

    unconstrained: Node
    backward: Node
    log_jacobian: Node
    forward: Node


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Forward:
    """How PyMC draws a variable."""

    variable: Any
    #: The PyTensor variables at which the random part of its graph begins, and their nodes.
    parents: Mapping[Any, Node]
    #: The observed variables among its ancestors. New draws of those replace their data.
    follows: frozenset[str] = frozenset()
    #: The elements that are wanted, if not all.
    part: Array | None = None


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Parameter:
    """A free variable."""

    name: str
    node: Node
    start: Node
    #: Where its prior is centred, given its parents: PyMC's support point, and those of mixture components.
    centres: tuple[Node, ...]
    lower: tuple[Node, ...] = ()
    upper: tuple[Node, ...] = ()
    #: "ordered", "simplex", "zero_sum", "interval" (bounds set by other variables) or "other".
    constraint: str | None = None
    bijection: Bijection | None = None
    #: Whether the user chose the transform, which forward draws would ignore.
    restricted: bool = False

    @property
    def discrete(self) -> bool:
        return self.node.dtype != "float64"


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Factor:
    """One term of the log density."""

    name: str
    role: Literal["prior", "data", "potential"]
    logp: Node
    value: Node | None = None
    distribution: Distribution = Distribution("Potential")
    #: Which observations count, where some are missing.
    present: Array | None = None
    forward: Forward | None = None
    #: For an integral of other factors, whose graph no longer shows it: the variables that entered those non-linearly.
    nonlinear: frozenset[str] | None = None

    @property
    def arguments(self) -> list[Node]:
        """What the distribution is given, whatever its family."""
        return list((self.forward.parents if self.forward else self.distribution.args).values())

    @property
    def support_rank(self) -> int:
        """How many axes one draw has."""
        return (self.forward and getattr(self.forward.variable.owner.op, "ndim_supp", 0)) or 0

    @property
    def unmasked(self) -> Node:
        """The log density of every observation, missing or not."""
        return self.logp if self.present is None else self.logp.args[1]

    @property
    def source(self) -> str | None:
        """The name of the data that the factor observes, if they come as they are."""
        if self.role != "data" or self.value is None:
            return None
        first, *rest = walk([self.value])
        return first.payload if first.kind == "Data" and all(node.kind == "cast" for node in rest) else None

    @property
    def variables(self) -> frozenset[str]:
        """The free variables that the factor speaks of; a Flat prior's density does not mention its own."""
        return self.logp.free | {self.name} if self.role == "prior" else self.logp.free
