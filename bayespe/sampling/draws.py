"""Draws, from any sampler, a file or a reweighting."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bayespe.compile.density import Compiled
from bayespe.labels import Layout
from bayespe.laws.controls import Controls
from bayespe.laws.joint import Points
from bayespe.model.breakpoints import may_hide_a_jump, switches
from bayespe.numbers import Array
from bayespe.sampling.diagnostics import Diagnostics
from bayespe.simplify.step import Simplified

#: Array elements spent on looking for jumps among the draws.
_JUMP_BUDGET = 2e7


@dataclass(frozen=True, slots=True, eq=False)
class Gradients:
    """The draws in the unconstrained coordinates of a simplified problem, and the gradient of its log density."""

    simplified: Simplified
    density: Compiled
    #: Both of shape (chain, draw, coordinate).
    u: Array
    slope: Array
    #: From those two, with a row for each draw, to terms of mean zero that the form of the model suggests.
    controls: Callable[[Array, Array], list[Array]] = lambda u, slope: []


@dataclass(frozen=True, eq=False, kw_only=True)
class Draws:
    #: How they were made: "nuts", "mcmc", "given", "reweighted", or "quadrature" for independent ones.
    method: str
    #: Every free variable, with the chains end to end.
    points: Points
    #: The number of chains, and of draws in each.
    shape: tuple[int, int]
    diagnostics: Diagnostics
    #: The sampler's statistics, by ArviZ's names.
    stats: dict[str, Array] = field(default_factory=dict)
    gradients: Gradients | None = None
    weights: Array | None = None
    #: The shapes and labels of the variables, where no model gives them.
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    #: The modes that the search found, the heaviest first, and whether they differ only as labels would make them.
    modes: Points | None = None
    mirrored: bool = False

    @property
    def multimodal(self) -> bool:
        return self.modes is not None and any(x.shape[1] > 1 for x in self.modes.values())

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]

    def by_chain(self, values: Array) -> Array:
        return values.reshape(len(values), *self.shape)

    def evenly(self, count: int) -> Points:
        chosen = np.linspace(0, self.count, count, endpoint=False).astype(int)
        return {name: x[:, chosen] for name, x in self.points.items()}

    @cached_property
    def smooth(self) -> bool:
        """Whether there are gradients, and no wall or jump is known among the draws to break Stein's identity."""
        if self.gradients is None or self.diagnostics.at_walls:
            return False
        space, u = self.gradients.density.space, self.gradients.u
        if may_hide_a_jump(space.spec.factors):
            return False
        if not (nodes := switches(space.spec.factors)):
            return True
        every = max(1, int(self.count * space.spec.program(nodes).cost / _JUMP_BUDGET))
        points = space.constrain(u.reshape(-1, space.dim)[::every])
        first = space.spec.run(nodes, {name: x[:, :1] for name, x in points.items()})

        def changed(values: list[Array]) -> list[Array]:
            return [(x.reshape(len(y), x.shape[-1]) != y).any(axis=0) for x, y in zip(values, first, strict=True)]

        return not np.any(space.spec.run(nodes, points, changed))

    @cached_property
    def controls(self) -> Controls | None:
        found = self.diagnostics
        if self.gradients is None or not found.trusted() or not self.smooth:
            return None
        u, slope = self.gradients.u, self.gradients.slope
        further = self.gradients.controls(u.reshape(self.count, -1), slope.reshape(self.count, -1))
        return Controls.if_valid(u, slope, found.divergences / found.draws, further)
