"""A factor's sufficient statistics, for each element of what it depends on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bayespe.graph.links import Link, Linker
from bayespe.graph.nodes import Node
from bayespe.model.families import Family, family_of
from bayespe.model.kernel import Kernel, NotConjugate
from bayespe.model.records import Distribution, Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array


def match(factor: Factor, distribution: Distribution) -> tuple[Family, str, dict[str, Node]]:
    """The family, the name of the one argument that is unknown and has a kernel, and all the arguments."""
    if factor.value is None:
        raise NotConjugate(f"the Potential '{factor.name}' changes the density")
    name, arguments = distribution.family, {"value": factor.value, **distribution.args}
    family, unknown = family_of(name), [key for key, node in arguments.items() if node.free]
    if not family.kernels:
        raise NotConjugate(f"no rule covers the {name} distribution of '{factor.name}'")
    if len(unknown) != 1 or unknown[0] not in family.kernels:
        raise NotConjugate(f"no rule covers '{factor.name}', a {name} with unknown {' and '.join(unknown)}")
    return family, unknown[0], arguments


def row_kernel(spec: Spec, factor: Factor, distribution: Distribution) -> tuple[Kernel, Node]:
    """The kernel of each observation, and the expression that it is a function of."""
    wrapper = distribution.family if distribution.family in ("Truncated", "Censored") else None
    if wrapper and any(bound.free for bound in distribution.args.values()):
        raise NotConjugate(f"the bounds of '{factor.name}' are unknown")
    inner = distribution.parts[0] if wrapper else distribution
    family, unknown, arguments = match(factor, inner)
    argument = arguments.pop(unknown)
    known = {name: spec.evaluate(node).astype(float) for name, node in arguments.items()}
    if inner.family == "Categorical":
        known["value"] = known["value"][..., None, :] == np.arange(spec.evaluate.shape(argument)[-1])[:, None]
    with np.errstate(all="ignore"):  # A value on the edge of the support gives a statistic that ``gather`` refuses.
        kernel = family.kernels[unknown](**known)
    if wrapper is None:
        return kernel, argument
    lower, upper = (spec.evaluate(distribution.args[side]) for side in ("lower", "upper"))
    if wrapper == "Truncated" and unknown == "value":
        return kernel + Kernel(lower=lower, upper=upper), argument
    if wrapper == "Truncated" or unknown == "value":
        raise NotConjugate(f"'{factor.name}' is {wrapper.lower()}, which adds a term in '{min(argument.free)}'")
    survived = known["value"] >= upper
    if (known["value"] <= lower).any() or (survived.any() and not family.censorable):
        raise NotConjugate(f"'{factor.name}' has censored values, whose probability is not conjugate")
    return replace(kernel, log=np.where(survived, 0.0, kernel.log)) if family.censorable else kernel, argument


def counted(spec: Spec, factor: Factor, link: Link) -> Array:
    """True for each row of the factor that is not missing."""
    assert factor.value is not None
    shape, present = spec.evaluate.shape(factor.value), True if factor.present is None else factor.present[..., None]
    if factor.distribution.family == "Categorical":
        shape, present = (*shape, 1), np.expand_dims(present, -1)
    return np.broadcast_to(present, (*np.broadcast_shapes(shape, link.shape), spec.batch))


def gather(spec: Spec, factor: Factor, kernel: Kernel, link: Link) -> list[tuple[Node, Kernel]]:
    """For each atom of the link, the sum of the rows' kernels in that atom."""
    used = [term.coef != 0 for term in link.terms]
    names = " and ".join(f"'{name}'" for name in sorted(frozenset().union(*(term.atom.free for term in link.terms))))
    if len(used) > 1 and np.any(sum(used) > 1):
        raise NotConjugate(f"'{factor.name}' depends on a sum of several elements of {names}")
    rows, found = counted(spec, factor, link), []
    if np.any(fixed := sum(used) == 0) and (rows & fixed & (kernel(link.offset) == -np.inf)).any():
        raise NotConjugate(f"'{factor.name}' has an impossible observation")
    for term, nonzero in zip(link.terms, used, strict=True):
        moved = kernel.through(link.offset, term.coef, link.power)
        size = int(np.prod(spec.evaluate.shape(term.atom)))
        total = moved and moved.gathered(term.index, rows if nonzero.all() else rows & nonzero, size)
        if total is None or not _is_finite(total):
            raise NotConjugate(f"the way in which {names} enters '{factor.name}' is not conjugate")
        found.append((term.atom, total))
    return found


def statistics(
    spec: Spec, linker: Linker, factor: Factor, vet: Callable[[list[Node]], None] = lambda atoms: None
) -> list[tuple[Node, Kernel]]:
    """``vet`` may refuse the atoms before any sum is taken."""
    kernel, argument = row_kernel(spec, factor, factor.distribution)
    if len(kernel.powers) > 1:
        raise NotConjugate(f"the shape of '{factor.name}' differs between observations")
    link = linker(argument)
    vet([term.atom for term in link.terms])
    return gather(spec, factor, kernel, link)


def by_variable(factor: Factor, found: list[tuple[Node, Kernel]]) -> list[tuple[str, Kernel]]:
    """The statistics by the name of their variable; any other atom is an expression that no rule covers."""
    for atom, _ in found:
        if atom.kind != "Free":
            raise not_linear(factor, atom)
    return [(atom.payload, kernel) for atom, kernel in found]


def not_linear(factor: Factor, atom: Node) -> NotConjugate:
    names = " and ".join(f"'{name}'" for name in sorted(atom.free))
    return NotConjugate(
        f"'{factor.name}' depends on {names} through {atom.kind.lower()}(), which is neither affine nor a power"
    )


def _is_finite(kernel: Kernel) -> bool:
    parts: list[Any] = [kernel.log, kernel.log1m, kernel.precision, kernel.centre, kernel.wave, *kernel.powers.values()]
    return all(np.isfinite(part).all() for part in parts if part is not None)
