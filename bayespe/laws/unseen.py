"""A law known through draws, whose errors allow for a jump in a tail that no draw reached."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayespe.laws.law import Function, Law, Stitched
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import finite_or

#: Along a ray, the growth of a smooth function does not quicken by this factor and then ease.
_ABRUPT = 10


@dataclass(frozen=True, slots=True, eq=False)
class Rays:
    """A quantity along rays that run from the centre of the posterior out beyond the draws."""

    #: Of shape (element, ray, step).
    values: Array
    #: A generous probability of lying beyond each step.
    chance: Array
    #: Draws per effective draw.
    time: float
    #: The values on the two sides of the jumps that lie among the draws: (element, jump, side).
    sides: Array

    def jumps(self, g: Function) -> Array:
        """For each element and each step but the first two and the last, the largest jump of g just past it."""
        with np.errstate(all="ignore"):  # The function is the user's, and the points are far out.
            values = np.broadcast_to(g(self.values, np.arange(len(self.values))[:, None, None]), self.values.shape)
            change = np.abs(np.diff(np.where(np.isnan(self.values), np.nan, values)))
            before, here, after = np.fmax.accumulate(change, axis=2)[..., :-2], change[..., 1:-1], change[..., 2:]
            abrupt = (here / before > _ABRUPT * np.maximum(1, after / here)) & (here < np.inf)
        # Only from a level stretch is a step to infinity sure to be no overflow.
        return np.where(abrupt | ((before == 0) & (here == np.inf)), here, 0).max(axis=1)


class Unseen(Stitched):
    """``may_jump`` says whether the quantity itself may, and not only a loss that is taken of it."""

    def __init__(self, base: Law, rays: Callable[[], Rays], may_jump: bool) -> None:
        super().__init__([(np.arange(base.size), base)])
        self.base, self.rays, self.may_jump = base, rays, may_jump

    def _missed(self, g: Function, search: bool) -> Array:
        """What E[g] may owe to places that the draws did not visit."""
        unseen, missed = self.base.unseen, np.zeros(self.size)
        if search:
            rays = self.rays()
            unseen = unseen * rays.time
            chance = np.minimum(rays.chance[1:-2], unseen[:, None])
            missed = (np.where(chance > 0, rays.jumps(g), 0) * chance).max(axis=1)
            with np.errstate(all="ignore"):  # What lies between two jumps may be too narrow for any draw.
                steps = np.diff(g(rays.sides, np.arange(self.size)[:, None, None]) + 0 * rays.sides)
            missed = np.maximum(missed, unseen * finite_or(np.abs(steps), 0).max(axis=(1, 2), initial=0))
        if self.discrete:  # Wherever it may lie, another value is at least one away.
            with np.errstate(all="ignore"):
                beside = g(self.centre()[:, None] + [-1.0, 0.0, 1.0], np.arange(self.size)[:, None])
                missed = np.maximum(missed, unseen * finite_or(np.abs(np.diff(beside)), 0).max(axis=1))
        return missed

    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        return _widened(self.base.expect(g, breaks), self._missed(g, search=True))

    def mean(self) -> Numbers:
        found = self.base.mean()
        if self.may_jump and (heavy := found.has(Status.HEAVY_TAILS)).any():
            found = found.where(heavy, self._mean_in_two_parts())
        return _widened(found, self._missed(lambda x, element: x, self.may_jump))

    def _mean_in_two_parts(self) -> Numbers:
        """A few draws beyond a large jump pass for a heavy tail. The draws on each side are judged by themselves."""
        centre, half = self.centre(), self.rays().jumps(lambda x, element: x).max(axis=1) / 2
        near, far = (
            self.base.expect(lambda x, e, side=side: (x - centre[e]) * ((np.abs(x - centre[e]) > half[e]) == side))  # type: ignore[misc]
            for side in (False, True)
        )
        found = Numbers.of(centre + near.value + far.value, near.error + far.error, np.maximum(near.code, far.code))
        # Part of a tail that is heavy in its own right could pass, so the jump must account for the farthest draw.
        farthest = np.abs(self.spread(np.array([0.0, 1.0])) - centre[:, None]).max(axis=1)
        return found.without(~(farthest < 4 * half) | (farthest < half), Status.HEAVY_TAILS)

    def sd(self) -> Numbers:
        found = self.base.sd()
        if not (self.may_jump or self.discrete):
            return found
        centre, sd = self.centre(), finite_or(found.value, 0)
        variance = self._missed(lambda x, element: (x - centre[element]) ** 2, self.may_jump)
        return _widened(found, np.sqrt(sd**2 + variance) - sd)


def _widened(found: Numbers, missed: Array) -> Numbers:
    return Numbers.of(found.value, np.hypot(found.error, missed), found.code)
