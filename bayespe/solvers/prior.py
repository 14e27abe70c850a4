"""The prior as the density defines it. Forward draws alone would ignore Potentials and restricting transforms."""

from itertools import permutations

import numpy as np

from bayespe.errors import ModelError, NoExactPosterior, Unavailable
from bayespe.graph.nodes import reads
from bayespe.laws.joint import Points
from bayespe.model.gaps import unpredictable
from bayespe.model.simulate import simulate
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.solvers.solution import solve


def prior_of(spec: Spec) -> Spec:
    """The model without its data. A Potential belongs to the prior unless it reads observed values."""
    observed = frozenset().union(*(factor.value.data for factor in spec.observed if factor.value is not None))
    for factor in spec.factors:
        if factor.role == "potential" and reads(factor.logp, observed):
            raise Unavailable(
                f"The Potential '{factor.name}' reads the data, so the model does not say how data arise."
            )
    return spec.only(factor for factor in spec.factors if factor.role != "data")


def require_proper_prior(spec: Spec, purpose: str) -> None:
    priors = [factor for factor in spec.factors if factor.role == "prior"]
    for factor in priors:
        family = factor.distribution.family
        if family in ("Flat", "HalfFlat") and not (
            spec.parameters[factor.name].lower and spec.parameters[factor.name].upper
        ):
            raise Unavailable(f"{purpose} needs a proper prior, and the {family} prior of '{factor.name}' is not one.")
    for factor in priors:
        if factor.distribution.family == "CustomDist" and factor.variables == {factor.name}:
            try:
                solve(spec.only([factor]))
            except ModelError:
                raise Unavailable(
                    f"{purpose} needs a proper prior, and that of '{factor.name}' does not integrate."
                ) from None


def draw_prior(spec: Spec, count: int, rng: np.random.Generator) -> Points:
    prior = prior_of(spec)
    potentials = [factor for factor in prior.factors if factor.role == "potential"]
    if not potentials and not any(parameter.restricted for parameter in prior.parameters.values()):
        try:
            points: Points = {}
            for name in prior.parameters:
                points[name] = simulate(prior, prior.prior(name), points, rng, count).reshape(-1, count)
            return points
        except Unavailable:
            pass
    try:
        return solve(prior).require_complete().draws(count, rng)
    except ModelError:
        raise Unavailable("Nothing can be drawn from the prior, because it is improper.") from None
    except NoExactPosterior as error:
        raise Unavailable(
            f"The prior cannot be drawn from, because forward draws would ignore a part of its density. {error}"
        ) from None


def draw_data(spec: Spec, points: Points, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Data sets that could stand in place of the model's own, along a last axis."""
    prior_of(spec)
    for factor, other in permutations(spec.observed, 2):
        shared = other.source and any(reads(x, [other.source]) for x in factor.arguments)
        if shared and not (factor.forward and other.name in factor.forward.follows):
            raise Unavailable(
                f"'{factor.name}' takes the data of '{other.name}' as a covariate, so the model does not say how both "
                f"arise. Let it depend on the variable '{other.name}' itself."
            )
    return replicate(spec, points, rng, count)


def replicate(spec: Spec, points: Points, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """New values of each observed variable at each point, as PyMC draws them. A gap in a covariate gives NaN."""
    drawn: dict[str, Array] = {}
    for factor in spec.observed:
        follows = factor.forward.follows if factor.forward else ()
        earlier = {str(f.source): drawn[f.name] for f in spec.observed if f.name in follows}
        drawn[factor.name] = simulate(spec, factor, points | earlier, rng, count)
    for factor in spec.observed:
        if (lost := unpredictable(spec, factor)) is not None:
            shape = lost.shape[:-1] + (1,) * (drawn[factor.name].ndim - lost.ndim + 1)
            drawn[factor.name] = np.where(lost.reshape(shape), np.nan, drawn[factor.name])
    return drawn
