"""Variations on a model that has been read: other priors, and variables held fixed."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size

from bayespe.errors import InputError
from bayespe.model.graph import Node, apply, constant, leaf, substitute, walk
from bayespe.model.read import read
from bayespe.model.records import Bijection, Distribution, Factor, Parameter
from bayespe.model.spec import Spec, rewired


def is_top_level(factor: Factor) -> bool:
    """Whether the factor is a belief that the user stated, and not a level of a hierarchy or the data."""
    return factor.role == "potential" or (factor.role == "prior" and factor.variables == {factor.name})


def powered(spec: Spec, power: float) -> Spec:
    """The model with its top-level priors raised to a power."""

    def raised(factor: Factor) -> Factor:
        return replace(
            factor,
            logp=apply(lambda x, a: a * x, factor.logp, power),
            distribution=Distribution("Powered"),
            variable=None,
        )

    return spec.only(raised(factor) if is_top_level(factor) and factor.logp.free else factor for factor in spec.factors)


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
    return replace(spec, factors=factors, parameters={**spec.parameters, name: _rewired(new.parameters[name], moved)})


def _rewired(parameter: Parameter, moved: Mapping[Node, Node]) -> Parameter:
    def each(nodes: Any) -> Any:
        return tuple(substitute(list(nodes), moved))

    old = parameter.bijection
    bijection = old and Bijection(*each(getattr(old, field) for field in Bijection.__slots__))
    node, start = each([parameter.node, parameter.start])
    return replace(parameter, node=node, start=start, centres=each(parameter.centres), bijection=bijection)


def held_fixed(spec: Spec, names: Collection[str]) -> Spec:
    """The model with some free variables turned into data, and their priors dropped."""
    moved = {spec.node(name): leaf("Data", name, spec.node(name).dtype, spec.node(name).ndim) for name in names}
    return replace(
        spec,
        parameters={
            name: _rewired(parameter, moved) for name, parameter in spec.parameters.items() if name not in names
        },
        factors=tuple(
            replace(rewired(f, moved), variable=f.variable)
            for f in spec.factors
            if not (f.role == "prior" and f.name in names)
        ),
        deterministics=dict(
            zip(spec.deterministics, substitute(list(spec.deterministics.values()), moved), strict=True)
        ),
        inputs={**spec.inputs, **{node.payload: node for node in moved.values()}},
        data={**spec.data, **{name: spec.evaluate.point[name] for name in names}},
        sources=dict(zip(spec.sources, substitute(list(spec.sources.values()), moved), strict=True)),
    )


def one_observation(spec: Spec, factor: Factor) -> Spec:
    """A model whose further free variable, of the factor's name, is a single new observation."""
    assert factor.value is not None
    node = leaf("Free", factor.name, factor.value.dtype, factor.value.ndim)
    first = constant(spec.evaluate(factor.value).ravel()[:1].reshape((1,) * node.ndim))
    unmasked = factor if factor.present is None else replace(factor, logp=factor.logp.args[1], present=None)
    own = replace(rewired(unmasked, {factor.value: node}), role="prior")
    own = (
        replace(own, logp=apply(lambda x: x[(slice(0, 1),) * x.ndim], own.logp))
        if any(n > 1 for arg in own.distribution.args.values() for n in spec.evaluate.shape(arg)[: node.ndim])
        else own
    )
    parameters = {**spec.parameters, factor.name: Parameter(name=factor.name, node=node, start=first, centres=(first,))}
    return replace(spec, parameters=parameters, factors=(own,))


def fingerprint(spec: Spec, ignoring: Collection[str] = ()) -> str:
    """A hash of the density, the Deterministics and the data, less the data named in ``ignoring``."""
    digest = hashlib.sha256(
        repr([(name, p.constraint) for name, p in spec.parameters.items()] + list(spec.deterministics)).encode()
    )
    bounds = [bound for parameter in spec.parameters.values() for bound in (*parameter.lower, *parameter.upper)]
    nodes = walk([*(factor.logp for factor in spec.factors), *spec.deterministics.values(), *bounds])
    number = {node: index for index, node in enumerate(nodes)}
    for node in nodes:
        digest.update(repr((node.kind, str(node.op) if node.args else "", [number[arg] for arg in node.args])).encode())
        if node.kind == "Constant" or (node.kind == "Data" and node.payload not in ignoring):
            values = spec.evaluate(node)
            digest.update(repr(values.shape).encode() + np.ascontiguousarray(values, float).tobytes())
    return digest.hexdigest()
