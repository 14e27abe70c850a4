"""The prior as the density defines it. Forward draws alone would ignore Potentials and restricting transforms."""

from contextlib import suppress
from dataclasses import replace
from itertools import permutations

import numpy as np

from bayespe.arguments import Potentials
from bayespe.errors import ModelError, NoExactPosterior, Unavailable
from bayespe.graph.nodes import Node, reads
from bayespe.laws.joint import Points
from bayespe.model.gaps import unpredictable
from bayespe.model.potentials import likelihood_factors
from bayespe.model.records import Factor
from bayespe.model.simulate import simulate
from bayespe.model.spec import Spec
from bayespe.model.support import find_support
from bayespe.numbers import Array
from bayespe.solvers.solution import solve


def prior_of(spec: Spec, potentials: Potentials = "prior") -> Spec:
    """The model without its likelihood."""
    likelihood = likelihood_factors(spec, potentials)
    return spec.only(factor for factor in spec.factors if factor not in likelihood)


def require_generative(spec: Spec) -> None:
    for factor in likelihood_factors(spec, "prior")[len(spec.observed) :]:
        raise Unavailable(f"The Potential '{factor.name}' reads the data, so the model does not say how data arise.")


def is_cut(spec: Spec, name: str) -> bool:
    """Whether the variable's transform takes mass from its distribution, other than by sorting alike elements."""
    parameter, prior = spec.parameters[name], spec.prior(name)
    if not parameter.restricted:
        return False
    if parameter.constraint and not (parameter.constraint == "ordered" and _is_exchangeable(spec, prior)):
        return True
    alone = spec.only([prior])
    bare = replace(alone, parameters={**alone.parameters, name: replace(parameter, lower=(), upper=())})
    with_bounds, without = find_support(alone), find_support(bare)
    return bool(
        (with_bounds.lower[name] > without.lower[name]).any() or (with_bounds.upper[name] < without.upper[name]).any()
    )


def _is_exchangeable(spec: Spec, prior: Factor) -> bool:
    """Whether the elements along the last axis are independent and alike, given the arguments."""

    def is_shared(arg: Node) -> bool:
        values = np.atleast_2d(spec.evaluate(arg))
        return values.shape[-2] == 1 or (not arg.free and (values == values[..., :1, :]).all())

    args = prior.distribution.args.values()
    return bool(args) and not (prior.distribution.parts or prior.support_rank) and all(map(is_shared, args))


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


def draw_prior(spec: Spec, count: int, rng: np.random.Generator, potentials: Potentials = "prior") -> Points:
    prior = prior_of(spec, potentials)
    if all(factor.role == "prior" and not is_cut(prior, factor.name) for factor in prior.factors):
        with suppress(Unavailable):
            points: Points = {}
            for name in prior.parameters:
                points[name] = draw_variable(prior, name, points, rng, count)
            return points
    try:
        return solve(prior).require_complete().draws(count, rng)
    except ModelError:
        raise Unavailable("Nothing can be drawn from the prior, because it is improper.") from None
    except NoExactPosterior as error:
        raise Unavailable(
            f"The prior cannot be drawn from, because forward draws would ignore a part of its density. {error}"
        ) from None


def draw_variable(spec: Spec, name: str, parents: Points, rng: np.random.Generator, count: int) -> Array:
    """Draws of a variable that is not cut, given its parents."""
    x = simulate(spec, spec.prior(name), parents, rng, count)
    return (np.sort(x, axis=-2) if spec.parameters[name].constraint == "ordered" else x).reshape(-1, count)


def draw_data(spec: Spec, points: Points, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Data sets that could stand in place of the model's own, along a last axis."""
    require_generative(spec)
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
