"""Where the variables can go, for searches that leave the draws behind."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bayespe.laws.density import Density
from bayespe.laws.joint import Points
from bayespe.model.support import Element
from bayespe.numbers import Array
from bayespe.solvers.solution import Solution


@dataclass(frozen=True, eq=False)
class Region:
    #: Lower and upper bounds, of shape (2, element, 1), for the variables whose bounds are known.
    bounds: Mapping[str, Array] = field(default_factory=dict)
    #: Pairs of elements that keep an order.
    ordered: tuple[tuple[Element, Element], ...] = ()
    #: Variables whose elements cannot move by themselves, as those of a simplex cannot.
    tied: frozenset[str] = frozenset()

    @classmethod
    def of(cls, exact: Solution) -> "Region":
        bounds, laws, support, parameters = {}, exact.laws, exact.support, exact.spec.parameters
        # These have more to keep than bounds, as a matrix that must be positive definite has.
        unknown = {"other", "interval"} | ({"ordered"} if exact.spec.batch > 1 else set())
        for name in (name for name, own in parameters.items() if own.constraint not in unknown):
            law = laws.get(name)
            ends = law.bounds() if isinstance(law, Density) else (support.lower[name], support.upper[name])
            bounds[name] = np.reshape(ends, (2, -1, 1))
        tied = frozenset(name for name, own in parameters.items() if own.constraint not in (None, "ordered"))
        return cls(bounds, tuple(sorted(support.ordered)) * (exact.spec.batch == 1), tied)

    def in_order(self, points: Points) -> Array:
        """Whether each point keeps the order, as far as it has the variables."""
        pairs = [(a, i, b, j) for (a, i), (b, j) in self.ordered if a in points and b in points]
        return np.all([points[a][i] < points[b][j] for a, i, b, j in pairs], axis=0)
