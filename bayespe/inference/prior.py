"""The prior as the density defines it. Forward draws alone would ignore Potentials and restricting transforms."""

import numpy as np

from bayespe.errors import ModelError, NoExactPosterior, Unavailable
from bayespe.inference.exact import Exact
from bayespe.laws.joint import Points
from bayespe.model.simulate import simulate
from bayespe.model.spec import Spec
from bayespe.numbers import Array


def prior_of(spec: Spec) -> Spec:
    """The model without its data. A Potential belongs to the prior unless it reads observed values."""
    observed = frozenset().union(*(factor.value.data for factor in spec.observed if factor.value is not None))
    for factor in spec.factors:
        if factor.role == "potential" and factor.logp.data & observed:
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
                Exact(spec.only([factor]))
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
        return Exact(prior).require_complete().draws(count, rng)
    except ModelError:
        raise Unavailable("Nothing can be drawn from the prior, because it is improper.") from None
    except NoExactPosterior as error:
        raise Unavailable(
            f"The prior cannot be drawn from, because forward draws would ignore a part of its density. {error}"
        ) from None


def draw_data(spec: Spec, points: Points, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """New values of each observed variable at each point, along a last axis."""
    prior_of(spec)
    drawn = {}
    for factor in spec.observed:
        earlier = {
            other.name
            for other in spec.observed
            if other is not factor
            and other.value is not None
            and other.value.data & factor.logp.data - factor.value.data  # type: ignore[union-attr]
        }
        if earlier:
            raise Unavailable(
                f"'{factor.name}' depends on the observed values of '{min(earlier)}', which simulation does not follow."
            )
        drawn[factor.name] = simulate(spec, factor, points, rng, count)
    return drawn
