"""Variations on a model that has been read: other priors, and variables held fixed."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pymc as pm
from pymc.distributions.shape_utils import change_dist_size

from bayespe.arguments import Potentials
from bayespe.errors import InputError
from bayespe.graph.importer import apply
from bayespe.graph.nodes import constant, leaf
from bayespe.model.potentials import likelihood_factors
from bayespe.model.read import read
from bayespe.model.records import Distribution, Factor, Parameter
from bayespe.model.spec import Spec, rewired


def powered(spec: Spec, power: float, potentials: Potentials) -> Spec:
    """The model with the beliefs that its user stated raised to a power: not the levels of a hierarchy, or the data."""
    likelihood = likelihood_factors(spec, potentials, walls_matter=False)

    def is_belief(factor: Factor) -> bool:
        return factor not in likelihood and (factor.role == "potential" or factor.variables == {factor.name})

    def raised(factor: Factor) -> Factor:
        logp = apply(lambda x, a: a * x, factor.logp, power)
        return replace(factor, logp=logp, distribution=Distribution("Powered"), forward=None)

    return spec.only(raised(factor) if is_belief(factor) and factor.logp.free else factor for factor in spec.factors)


def with_prior(spec: Spec, name: str, prior: Any) -> Spec:
    """``prior`` is a PyMC ``.dist()``, a PreliZ distribution, or a function that declares a variable given its name."""
    if name not in spec.parameters:
        raise InputError(f"The model has no free variable '{name}'. It has: {', '.join(spec.parameters)}.")
    with pm.Model(model=None) as model:
        if hasattr(prior, "to_pymc"):
            prior.to_pymc(name, shape=spec.shape(name))
        elif hasattr(prior, "owner"):
            model.register_rv(
                change_dist_size(prior, spec.shape(name)[: len(spec.shape(name)) - prior.owner.op.ndim_supp]), name
            )
        elif callable(prior):
            prior(name)
    if [rv.name for rv in model.free_RVs] != [name]:
        raise InputError(
            f"The new prior of '{name}' must be a distribution such as pm.Gamma.dist(2, 1), or a function that "
            "declares one."
        )
    new = read(model)
    if new.shape(name) != spec.shape(name) or new.node(name).dtype != spec.node(name).dtype:
        raise InputError(f"The new prior of '{name}' has another shape or type than the old one.")
    moved = {new.node(name): spec.node(name)}
    old = spec.prior(name)
    factors = tuple(rewired(new.prior(name), moved) if factor is old else factor for factor in spec.factors)
    return replace(spec, factors=factors, parameters={**spec.parameters, name: rewired(new.parameters[name], moved)})


def held_fixed(spec: Spec, names: Collection[str]) -> Spec:
    """The model with some free variables turned into data, and their priors dropped."""
    moved = {spec.node(name): leaf("Data", name, spec.node(name).dtype, spec.node(name).ndim) for name in names}
    fixed = spec.rewired(moved)
    return replace(
        fixed,
        parameters={name: parameter for name, parameter in fixed.parameters.items() if name not in names},
        factors=tuple(f for f in fixed.factors if not (f.role == "prior" and f.name in names)),
        inputs={**spec.inputs, **{node.payload: node for node in moved.values()}},
        data={**spec.data, **{name: spec.evaluate.point[name] for name in names}},
    )


def one_observation(spec: Spec, factor: Factor) -> Spec:
    """A model whose further free variable, of the factor's name, is a single new observation."""
    assert factor.value is not None
    node = leaf("Free", factor.name, factor.value.dtype, factor.value.ndim)
    first = constant(spec.evaluate(factor.value).ravel()[:1].reshape((1,) * node.ndim))
    unmasked = replace(factor, logp=factor.unmasked, present=None)
    own = replace(rewired(unmasked, {factor.value: node}), role="prior")
    own = (
        replace(own, logp=apply(lambda x: x[(slice(0, 1),) * x.ndim], own.logp))
        if any(n > 1 for arg in own.distribution.args.values() for n in spec.evaluate.shape(arg)[: node.ndim])
        else own
    )
    parameters = {**spec.parameters, factor.name: Parameter(name=factor.name, node=node, start=first, centres=(first,))}
    return replace(spec, parameters=parameters, factors=(own,))
