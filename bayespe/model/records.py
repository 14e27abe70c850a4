"""The parts of a model, as read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from bayespe.model.graph import Node
from bayespe.numbers import Array


@dataclass(frozen=True, slots=True, eq=False)
class Distribution:
    """A family with its arguments as PyMC stores them. ``parts`` are the distributions that it wraps."""

    family: str
    args: Mapping[str, Node] = field(default_factory=dict)
    parts: tuple["Distribution", ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Bijection:
    """A transform of PyMC's that is more than a bound on each element."""

    unconstrained: Node
    backward: Node
    log_jacobian: Node
    forward: Node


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
    #: The PyMC variable, for forward draws.
    variable: Any = None

    @property
    def variables(self) -> frozenset[str]:
        """The free variables that the factor speaks of; a Flat prior's density does not mention its own."""
        return self.logp.free | {self.name} if self.role == "prior" else self.logp.free
