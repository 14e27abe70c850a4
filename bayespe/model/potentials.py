"""Which Potentials belong to the prior, and which to the likelihood."""

from collections.abc import Mapping

from bayespe.arguments import Potentials, one_of
from bayespe.errors import ModelError, Unavailable
from bayespe.graph.nodes import is_number, reads
from bayespe.model.records import Factor
from bayespe.model.spec import Spec


class AmbiguousPotential(ModelError, Unavailable):
    """The answer depends on which part of the model a Potential belongs to, and the model does not say."""


def is_wall(factor: Factor) -> bool:
    """Whether the factor only rules values out."""
    logp = factor.logp
    return logp.kind == "switch" and all(is_number(arg, 0) or is_number(arg, -float("inf")) for arg in logp.args[1:])


def likelihood_factors(spec: Spec, potentials: Potentials, *, walls_matter: bool = True) -> list[Factor]:
    """The observed variables, and the Potentials that stand for data. All other factors are the prior.

    A Potential that reads observed values is likelihood. Where ``potentials`` is silent, a wall that reads no pm.Data
    is a constraint of the prior, and the other Potentials of a model that observes nothing are its only data.
    """
    own = {factor.name: factor for factor in spec.factors if factor.role == "potential"}
    stated: dict[str, str | None]
    if isinstance(potentials, Mapping):
        stated = {one_of("A name in potentials", name, own): role for name, role in potentials.items()}
    else:
        stated = dict.fromkeys(own, one_of("potentials", potentials, (None, "prior", "likelihood")))
    observed = frozenset().union(*(factor.value.data for factor in spec.observed if factor.value is not None))

    def belongs(factor: Factor) -> bool:
        role = one_of("A role in potentials", stated.get(factor.name), (None, "prior", "likelihood"))
        if role == "likelihood" or reads(factor.logp, observed):
            return True
        if role == "prior" or (is_wall(factor) and not (walls_matter and reads(factor.logp, spec.data))):
            return False
        if not spec.observed:
            return True
        raise AmbiguousPotential(
            f"The Potential '{factor.name}' may be part of the prior or of the likelihood. Say which, with "
            "potentials='prior' or 'likelihood'."
        )

    return [*spec.observed, *filter(belongs, own.values())]
