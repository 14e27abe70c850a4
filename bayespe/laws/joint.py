"""The exact joint posterior of one block of variables."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayespe.graph.nodes import Node
from bayespe.laws.density import Density
from bayespe.laws.families import Normal
from bayespe.numbers import Array, Numbers

#: For each variable, an array with a row for each element and a column for each point.
type Points = dict[str, Array]


class Joint(ABC):
    method = "closed_form"
    #: The marginals.
    laws: Mapping[str, Density]
    #: Lines that say what the posterior is.
    description: list[str]
    #: Whether all elements are independent.
    independent = False
    #: The error of the log of the normalising constant.
    error = 0.0
    #: Where a search over some of the variables, with the rest integrated out, found their one maximum.
    only_peak: Points | None = None

    @property
    def width(self) -> int:
        """How many uniform numbers one draw takes."""
        return sum(law.size for law in self.laws.values())

    @property
    def cost(self) -> float:
        """The array elements that one draw takes, where those are far more than it has."""
        return 0

    @abstractmethod
    def transform(self, u: Array) -> Points:
        """Independent draws from uniform numbers, a column for each."""

    def random(self, count: int, rng: np.random.Generator) -> Points:
        return self.transform(rng.uniform(1e-16, 1, (self.width, count)))

    def typical(self, count: int, rng: np.random.Generator) -> Points:
        """Independent points at which smooth functions have their right means, and that may cost less than draws."""
        return self.random(count, rng)

    def weighted(self, u: Array) -> tuple[Points, Array | None]:
        """Points that keep the evenness of ``u``, and their weights if these differ."""
        return self.transform(u), None

    @abstractmethod
    def logpdf(self, points: Points) -> Array: ...

    @abstractmethod
    def mode(self) -> dict[str, Numbers]: ...

    def linear(self, matrices: Mapping[str, Any]) -> tuple[Array, Array, Array] | None:
        """The centre, squared scale and degrees of freedom of a linear function, if it is Normal or Student's t.

        ``matrices`` has a sparse matrix for each variable that the function uses.
        """
        return None

    def law_of(self, node: Node) -> Density | None:
        """The marginals of a function of the block's variables, if it has a way of its own to them."""
        return None

    def _rows(self, u: Array) -> Points:
        ends = np.cumsum([law.size for law in self.laws.values()])
        return dict(zip(self.laws, np.split(u[: ends[-1]], ends[:-1]), strict=True))


class Independent(Joint):
    """A block whose elements are independent."""

    independent = True

    def __init__(self, laws: Mapping[str, Density], description: list[str], method: str = "closed_form") -> None:
        self.laws, self.description, self.method = laws, description, method

    def transform(self, u: Array) -> Points:
        return {name: self.laws[name].draw(rows, self.laws[name].rows) for name, rows in self._rows(u).items()}

    def random(self, count: int, rng: np.random.Generator) -> Points:
        return {name: law.random(count, rng) for name, law in self.laws.items()}

    def logpdf(self, points: Points) -> Array:
        return np.sum([law.logpdf(points[name], law.rows).sum(axis=0) for name, law in self.laws.items()], axis=0)

    def mode(self) -> dict[str, Numbers]:
        return {name: law.mode() for name, law in self.laws.items()}

    def linear(self, matrices: Mapping[str, Any]) -> tuple[Array, Array, Array] | None:
        if not all(isinstance(self.laws[name], Normal) for name in matrices):
            return None
        centre = np.sum([matrix @ self.laws[name].mean().value for name, matrix in matrices.items()], axis=0)
        variance = np.sum([matrix**2 @ self.laws[name].sd().value ** 2 for name, matrix in matrices.items()], axis=0)
        return centre, variance, np.full(len(centre), np.inf)
