"""What a prior is worth in observations: the expected local information ratio, or ELIR.

It is the prior's mean of its own curvature over the Fisher information of one observation (Neuenschwander, Weber,
Schmidli and O'Hagan 2020, Biometrics 76).
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayespe.errors import BayespeError
from bayespe.graph.links import Linker
from bayespe.laws.families import Beta, Gamma, NamedDensity, Normal
from bayespe.model.read import read
from bayespe.model.records import Factor
from bayespe.model.support import find_support
from bayespe.numbers import Array


@dataclass(frozen=True, slots=True, kw_only=True)
class Measure:
    """Formulas take the arguments in the order in which PyMC stores them."""

    unit: str
    #: The likelihoods whose observations it counts: the argument, and the power of the variable in that.
    counts: Mapping[str, tuple[str, float]]
    law: Callable[..., NamedDensity]
    #: The ELIR of one component. NaN where its integral diverges.
    own: Callable[..., Array]
    #: The slope of a component's log density, over the root of the Fisher information.
    slope: Callable[..., Array]


def _above_one(shape: Array) -> Array:
    """A shape of exactly 1 has no curvature to add."""
    return np.where(shape < 1, np.nan, shape > 1)


MEASURES = {
    "Beta": Measure(
        unit="observations",
        counts=dict.fromkeys(("Bernoulli", "Binomial"), ("p", 1)),
        law=lambda a, b: Beta(alpha=a, beta=b),
        own=lambda a, b: b * _above_one(a) + a * _above_one(b),
        slope=lambda x, a, b: ((a - 1) * (1 - x) - (b - 1) * x) / np.sqrt(x * (1 - x)),
    ),
    "Gamma": Measure(
        unit="units of exposure",
        counts={"Poisson": ("mu", 1), "Exponential": ("scale", -1)},
        law=lambda shape, scale: Gamma(shape=shape, rate=1 / scale),
        own=lambda shape, scale: _above_one(shape) / scale,
        slope=lambda x, shape, scale: (shape - 1 - x / scale) / np.sqrt(x),
    ),
    "Normal": Measure(
        unit="observations with an sd of 1",
        counts=dict.fromkeys(("Normal", "LogNormal"), ("mu", 1)),
        law=lambda mu, sigma: Normal(mu=mu, sigma=sigma),
        own=lambda mu, sigma: sigma**-2.0,
        slope=lambda x, mu, sigma: (mu - x) / sigma**2,
    ),
}


def elir(family: str, weights: Array, arguments: Array) -> float | None:
    """For a mixture with a row of arguments for each component. None for other families, or if it diverges."""
    if (measure := MEASURES.get(family)) is None or np.isnan(total := weights @ measure.own(*arguments.T)):
        return None
    law = measure.law(*arguments.T)

    def disagreement(x: Array, element: Array) -> Array:
        """The variance of the components' slopes, which a mixture's curvature lacks."""
        shares = special.softmax(np.log(weights) + law.logpdf(x[..., None], np.arange(law.size)), axis=-1)
        slopes = measure.slope(x[..., None], *arguments.T)
        return (shares * (slopes - (shares * slopes).sum(axis=-1, keepdims=True)) ** 2).sum(axis=-1)

    total -= weights @ law.expect(disagreement).value if len(weights) > 1 else 0
    return float(total) if total >= 0 else None


def has_meaning(family: str, model: Any, name: str) -> bool:
    """False if the model uses the variable, but never as the parameter whose observations the worth counts."""
    with suppress(BayespeError):  # The model may be half built.
        spec = read(model)
        linker = Linker(spec.evaluate, find_support(spec).positive)

        def is_counted(factor: Factor) -> bool:
            own = factor.distribution.parts[0] if factor.distribution.family == "Censored" else factor.distribution
            if own.family not in MEASURES[family].counts:
                return False
            argument, power = MEASURES[family].counts[own.family]
            link = linker(own.args[argument])
            return link.power == power and any(term.atom is spec.node(name) for term in link.terms)

        users = [factor for factor in spec.factors if name in factor.logp.free and factor.name != name]
        return not users or any(map(is_counted, users))
    return True
