"""The distribution of one observation, for many values of the parameters at once."""

from typing import Any

import numpy as np

from bayespe.errors import ModelError
from bayespe.laws.density import Density
from bayespe.laws.joint import Points
from bayespe.model.edit import one_observation
from bayespe.model.records import Distribution, Factor
from bayespe.model.spec import Spec
from bayespe.model.support import find_support
from bayespe.numbers import Array
from bayespe.numerics.line import Line


class Observation:
    """For a model with one observed variable whose rows are independent and alike."""

    def __init__(self, spec: Spec, purpose: str) -> None:
        if len(spec.observed) != 1:
            raise ModelError(f"{purpose} needs one observed variable, and the model has {len(spec.observed)}.")
        self.factor = factor = spec.observed[0]
        spec = spec.take(np.zeros(1, int))
        assert factor.value is not None
        if factor.value.ndim != factor.logp.ndim or not _alike(spec, factor):
            raise ModelError(
                f"{purpose} needs scalar observations with one common distribution, and those of '{factor.name}' "
                "differ."
            )
        self.spec = one_observation(spec, factor)
        self.program, support = self.spec.program([self.spec.factors[0].logp]), find_support(self.spec)
        self.lower, self.upper = support.lower[factor.name].item(), support.upper[factor.name].item()
        self.discrete = factor.value.dtype != "float64"

    def logpdf(self, y: Array, points: Points, column: Array) -> Array:
        """The log density of each y at its column of the points."""
        spec, name = self.spec, self.factor.name
        values = {
            key: x[:, column].reshape(*spec.shape(key), -1).astype(spec.node(key).dtype) for key, x in points.items()
        }
        return self.program.map(values | {name: y.reshape(*spec.shape(name), -1).astype(spec.node(name).dtype)})[
            0
        ].ravel()

    def law(self, points: Points, hints: Array) -> Density:
        """A law with an element for each point. ``hints`` are plausible observations."""
        parameters = np.concatenate(list(points.values())).T
        ones = np.ones(len(parameters))
        return Density(
            Line(
                curve=lambda y, column: self.logpdf(y, points, column),
                lower=self.lower * ones,
                upper=self.upper * ones,
                reach=(-1e9, 1e9) if self.discrete else (-1e100, 1e100),
                discrete=self.discrete,
                kinks=parameters[:, :4],
                hints=np.broadcast_to(hints, (len(ones), hints.shape[-1])),
            )
        )


def _alike(spec: Spec, factor: Factor) -> bool:
    """Whether all rows have the same log density at one value, for generic parameters and not only at the start."""
    assert factor.value is not None
    if spec.evaluate(factor.logp).size == 1:
        return True
    rng = np.random.default_rng(0)
    values = {
        name: x * rng.uniform(0.9, 1, x.shape) + 1e-3 * rng.random(x.shape) if x.dtype.kind == "f" else x
        for name, x in spec.evaluate.point.items()
    }

    def arguments(distribution: Distribution) -> list[Any]:
        return [*distribution.args.values(), *(node for part in distribution.parts for node in arguments(part))]

    nodes = arguments(factor.distribution) or [node for node in factor.arguments if node.dtype == "float64"]
    rows = tuple(range(factor.logp.ndim))
    core = int(factor.distribution.family in ("Mixture", "Categorical"))
    return all(x.ndim - 1 <= core or not np.ptp(x, axis=rows[: x.ndim - 1]).any() for x in spec.program(nodes)(values))
