"""The marginal likelihood under the normalised prior. Transforms and Potentials change its mass without saying so."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from bayespe.arguments import Potentials, one_of
from bayespe.errors import ModelError, Unavailable
from bayespe.estimates.source import Source
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.pipeline.route import run
from bayespe.sampling.bridge import Evidence
from bayespe.sampling.request import Request
from bayespe.solvers.prior import is_cut, prior_of, require_proper_prior
from bayespe.solvers.quadrature import SECOND_OPINION


def evidence(source: Source, potentials: Potentials = None) -> Evidence:
    if source.exact is None:
        if potentials is not None:
            raise Unavailable("potentials= needs the model, which this posterior does not have. Fit the model again.")
        return source.evidence()
    prior = prior_of(source.exact.spec, potentials)
    log_mass, error = _prior_mass(prior, has_data=prior.factors != source.exact.spec.factors)
    whole = source.evidence()
    return Evidence(whole.log - log_mass, float(np.hypot(whole.error, error)), whole.method)


def evidences(sources: Sequence[Source], potentials: Potentials) -> list[Evidence]:
    """Of several models, each of which takes from a dict of roles the Potentials that it has."""
    if not isinstance(potentials, Mapping):
        return [evidence(source, potentials) for source in sources]
    names = [{f.name for f in s.exact.spec.factors if f.role == "potential"} if s.exact else set() for s in sources]
    for name in potentials:
        one_of("A name in potentials", name, set().union(*names))
    roles = [{name: role for name, role in potentials.items() if name in own} for own in names]
    return [evidence(source, own or None) for source, own in zip(sources, roles, strict=True)]


def _prior_mass(prior: Spec, has_data: bool) -> tuple[float, float]:
    """The log integral of the prior, and its error. What has a known mass is integrated out, children first."""
    log, left = 0.0, list(prior.factors)
    for factor in reversed(prior.factors):
        if _has_known_mass(prior, factor, has_data) and not any(
            factor.name in f.logp.free for f in left if f is not factor
        ):
            left.remove(factor)
            if prior.parameters[factor.name].constraint == "ordered":
                length = prior.shape(factor.name)[-1]
                log -= prior.size(factor.name) // length * float(special.gammaln(length + 1))
    tilted = frozenset().union(*(factor.variables for factor in left if factor.role == "potential"))
    require_proper_prior(prior.only(f for f in prior.factors if f.name not in tilted), "The evidence")
    if not left:
        return log, 0.0
    names = ", ".join(f"'{name}'" for name in prior.only(left).parameters)
    try:
        rest = run(prior.only(left), SECOND_OPINION, Request(seed=0)).source.evidence()
    except ModelError:
        raise Unavailable(f"The evidence needs a proper prior, and that of {names} does not integrate.") from None
    except Unavailable as error:
        raise Unavailable(
            f"The evidence needs the mass of the prior of {names}, which was not found. {error}"
        ) from None
    return log + rest.log, rest.error


def _has_known_mass(prior: Spec, factor: Factor, has_data: bool) -> bool:
    """A user's own density of a scalar is integrated too, unless with no data it stands for a whole posterior."""
    family = factor.distribution.family
    own = has_data and family == "CustomDist" and factor.variables == {factor.name} and not factor.support_rank
    return factor.role == "prior" and family not in ("Flat", "HalfFlat") and not own and not is_cut(prior, factor.name)
