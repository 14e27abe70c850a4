"""A model with its data and its support: all that is needed to solve it, and nothing of the solution."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.model.support import Support, find_support
from bayespe.numbers import Array
from bayespe.numerics.line import from_real, to_real


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    spec: Spec
    support: Support

    @classmethod
    def of(cls, spec: Spec) -> "Problem":
        """Raises ModelError for data that have zero density whatever the parameters."""
        return cls(spec, find_support(spec))

    def only(self, factors: Iterable[Factor]) -> "Problem":
        return Problem(self.spec.only(factors), self.support)

    def scattered(self, count: int) -> dict[str, Array]:
        """Points around the start, at which to confirm that two densities agree."""
        spec, rng, points = self.spec, np.random.default_rng(0), {}
        for name, parameter in spec.parameters.items():
            start = np.broadcast_to(spec.evaluate.point[name], (*spec.shape(name), spec.batch)).reshape(-1, 1)
            lower, upper = (bound[name].reshape(-1, 1) for bound in (self.support.lower, self.support.upper))
            steps = rng.uniform(-0.7, 0.7, (len(start), count))
            if parameter.constraint:
                points[name] = np.repeat(start, count, axis=1)
            elif parameter.discrete:
                points[name] = np.clip(start + np.rint(2 * steps), lower, upper).astype(start.dtype)
            else:
                with np.errstate(all="ignore"):  # The start may lie beyond a bound that the data set.
                    u = np.nan_to_num(to_real(start, lower, upper), posinf=0, neginf=0)
                points[name] = from_real(u + steps, lower, upper)
        return points
