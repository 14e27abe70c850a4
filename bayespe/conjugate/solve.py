"""Finds the closed form of a block, and confirms it against the model's own density."""

import numpy as np

from bayespe.conjugate.gaussian import solve_gaussian
from bayespe.conjugate.scalars import solve_scalars
from bayespe.conjugate.squares import GAUSSIAN
from bayespe.conjugate.wishart import solve_wishart
from bayespe.graph.links import Linker
from bayespe.laws.joint import Joint
from bayespe.model.blocks import Block
from bayespe.model.kernel import NotConjugate
from bayespe.model.spec import Spec
from bayespe.model.support import Support, find_support
from bayespe.numbers import EPSILON

_OWN_CONSTRAINT = {"Dirichlet": "simplex", "Wishart": "other"}
_CONFIRMED_DATA_SETS = 16
#: In the log density, beyond rounding. A closed form that is off by less moves no estimate by more than this many sds.
_AGREEMENT = 1e-7


def closed_form(spec: Spec, support: Support, block: Block) -> Joint:
    """The block's posterior. Raises NotConjugate, with the reason, if it has no closed form."""
    joint = _match(spec, support, block)
    if spec.batch > _CONFIRMED_DATA_SETS:  # They share the graph, so some speak for all.
        some = spec.take(np.linspace(0, spec.batch - 1, _CONFIRMED_DATA_SETS).astype(int))
        closed_form(some, find_support(some), block)
    else:
        confirm(spec, block, joint)
    return joint


def _match(spec: Spec, support: Support, block: Block) -> Joint:
    families = {name: spec.prior(name).distribution.family for name in block.names}
    for name, family in families.items():
        if spec.parameters[name].constraint != _OWN_CONSTRAINT.get(family):
            raise NotConjugate(f"the transform of '{name}' restricts its support")
    linker = Linker(spec.evaluate, support.positive)
    for name, family in families.items():
        if family == "Wishart":
            return solve_wishart(spec, linker, block, name)
    try:
        return solve_scalars(spec, support, linker, block)
    except NotConjugate as refusal:
        try:
            return solve_gaussian(spec, support, linker, block)
        except NotConjugate:
            if sum(map(spec.size, block.names)) > 1 and any(
                f.distribution.family in GAUSSIAN and f.role == "data" for f in block.factors
            ):
                raise
            raise refusal from None


def confirm(spec: Spec, block: Block, joint: Joint) -> None:
    """The model's log density and the posterior's must differ by one constant, at points from centre to tails."""
    levels = np.array([0.5, 0.03, 0.97, 1e-3, 1 - 1e-3])
    points = joint.transform(np.random.default_rng(0).permuted(np.tile(levels, (joint.width, 1)), axis=1))
    own, claimed = spec.logp(points, block.factors), joint.logpdf(points)
    usable = np.isfinite(claimed)  # A point may round onto a pole.
    # Rounding grows with the size of the terms that cancel, for which these stand.
    with np.errstate(all="ignore"):  # An element may be the same at all points.
        ratios = np.concatenate([np.abs(x).max(axis=1) / np.ptp(x, axis=1) for x in points.values()])
    ratios = ratios[np.isfinite(ratios)]
    counts = sum(float(np.abs(x).sum()) for x in spec.data.values() if x.dtype.kind == "i")
    squares = 0.0 if any(f.distribution.family in GAUSSIAN for f in block.factors) else 1e3 * (ratios**2).sum()
    rows = sum(x.size for x in spec.data.values())
    tolerance = _AGREEMENT + 100 * EPSILON * (
        np.abs(own[usable]).max(initial=0) + (10 + rows**0.5) * ratios.sum() + 30 * counts + squares
    )
    if usable.sum() < 2 or not np.ptp(own[usable] - claimed[usable]) <= tolerance:
        raise NotConjugate(f"the closed form that {block} seemed to have does not match the model's density")
