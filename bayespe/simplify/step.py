"""What every simplification returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayespe.laws.joint import Points
from bayespe.layers.layer import Layer
from bayespe.model.problem import Problem


@dataclass(frozen=True, eq=False)
class Simplified:
    """A smaller or easier problem with the same posterior, and the way back."""

    problem: Problem
    #: From draws of this problem to draws of the one that it came from.
    restore: Callable[[Points, np.random.Generator], Points] = lambda points, rng: points
    #: The other way.
    project: Callable[[Points], Points] = lambda points: points
    #: The constant that was left out of the log density, measured at a point of the original.
    dropped: Callable[[Points], float] = lambda point: 0.0
    #: Whether the variables that remain have the density that the user declared, and so its joint mode.
    as_declared: bool = True
    #: The layers that were integrated out.
    layers: tuple[Layer, ...] = ()

    def then(self, simplify: Callable[[Problem], "Simplified"]) -> "Simplified":
        later = simplify(self.problem)
        return Simplified(
            later.problem,
            lambda points, rng: self.restore(later.restore(points, rng), rng),
            lambda points: later.project(self.project(points)),
            lambda point: self.dropped(point) + later.dropped(self.project(point)),
            self.as_declared and later.as_declared,
            self.layers + later.layers,
        )
