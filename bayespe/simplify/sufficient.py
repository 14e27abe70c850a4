"""Replaces likelihoods by functions of their sufficient statistics, whatever the prior. Constants are dropped."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayespe.conjugate.squares import Squares, rows_of, squares_of
from bayespe.conjugate.statistics import statistics
from bayespe.graph.evaluate import total
from bayespe.graph.links import Linker
from bayespe.graph.nodes import Node, constant, per_data_set
from bayespe.laws.joint import Points
from bayespe.layers.find import interpolating
from bayespe.model.families import family_of
from bayespe.model.kernel import Kernel, NotConjugate
from bayespe.model.problem import Problem
from bayespe.model.records import Distribution, Factor
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array
from bayespe.simplify import formulas
from bayespe.simplify.step import Simplified

_DENSE_LIMIT = 256
#: Rounding in a sum of millions of terms stays below this share of it.
_AGREEMENT = 1e-7


def sufficient(problem: Problem) -> Simplified:
    short = reduced(problem.spec, problem.support)

    def dropped(point: Points) -> float:
        own = {name: point[name] for name in problem.spec.parameters}
        return float(problem.spec.logp(own)[0] - short.logp(own)[0])

    return Simplified(Problem(short, problem.support), dropped=dropped)


def reduced(spec: Spec, support: Support) -> Spec:
    """The model with the same posterior, at a cost that does not grow with the rows of an exponential family."""
    linker = Linker(spec.evaluate, support.positive)
    problem = Problem(spec, support)
    return spec.only(part for factor in spec.factors for part in _reduce(problem, linker, factor))


def _reduce(problem: Problem, linker: Linker, factor: Factor) -> list[Factor]:
    spec = problem.spec
    if factor.role != "data" or interpolating(spec, factor):  # Its statistics would outnumber its rows.
        return [factor]
    if not factor.logp.free:
        return []
    for attempt in (_by_kernel, _by_squares, _by_moments):
        try:
            terms = attempt(spec, linker, factor)
        except NotConjugate:
            continue
        if not _agree(problem, factor, terms):
            break
        return [
            replace(factor, logp=term, value=None, distribution=Distribution("Reduced"), present=None) for term in terms
        ]
    return [factor]


def _agree(problem: Problem, factor: Factor, terms: Sequence[Node]) -> bool:
    """Whether the terms differ from the factor by one constant, at the start and at a point beside it."""
    spec, point = problem.spec, problem.scattered(1)
    with np.errstate(invalid="ignore"):
        own, short = (
            np.array([spec.run(nodes, at, total)[0].sum() for at in ({}, point)]) for nodes in ([factor.logp], terms)
        )
        if not np.isfinite(own).all():  # The statistics know nothing of checks, such as that shares sum to one.
            return factor.distribution.family not in ("Categorical", "Multinomial") or bool(np.isfinite(own).any())
        return bool(np.ptp(own - short) <= _AGREEMENT * (1 + np.abs([own, short]).max()))


def _require_small(spec: Spec, factor: Factor, atoms: Sequence[Node]) -> None:
    rows = spec.evaluate.size(factor.logp)
    for atom in atoms:
        size = spec.evaluate.size(atom)
        if atom.kind != "Free" and size > 1 and size >= rows:
            raise NotConjugate("each row has an argument of its own")


def _by_kernel(spec: Spec, linker: Linker, factor: Factor) -> list[Node]:
    found = statistics(spec, linker, factor, lambda atoms: _require_small(spec, factor, atoms))
    return [_kernel_node(spec, atom, kernel) for atom, kernel in found]


def _kernel_node(spec: Spec, atom: Node, kernel: Kernel) -> Node:
    def node(values: Array) -> Node:
        return per_data_set(values.reshape(*spec.evaluate.shape(atom), spec.batch))

    terms = [formulas.power_term(atom, node(rate), power) for power, rate in kernel.powers.items()]
    if kernel.log is not None:
        terms.append(formulas.log_term(atom, node(kernel.log)))
    if kernel.log1m is not None:
        terms.append(formulas.log_term(atom, node(kernel.log1m), complement=True))
    if kernel.precision is not None:
        terms.append(formulas.square_term(atom, node(kernel.precision), node(kernel.centre)))
    if kernel.wave is not None:
        terms.append(formulas.wave_term(atom, node(np.abs(kernel.wave)), node(np.angle(kernel.wave))))
    # The bounds of a free variable are in the support already.
    return (
        formulas.total(terms)
        if atom.kind == "Free"
        else formulas.walled(formulas.total(terms), atom, node(kernel.lower), node(kernel.upper))
    )


def _by_squares(spec: Spec, linker: Linker, factor: Factor) -> list[Node]:
    if factor.distribution.family not in ("Normal", "LogNormal", "MvNormal"):
        raise NotConjugate("not Gaussian")
    (part,) = squares_of(spec, linker, factor)
    atoms = list(dict.fromkeys(term.atom for term in part.residual.terms))
    _require_small(spec, factor, [*atoms, *([part.noise] if part.noise else [])])
    return _squares_nodes(spec, part, atoms)


def _squares_nodes(spec: Spec, part: Squares, atoms: Sequence[Node]) -> list[Node]:
    batch = spec.batch
    if batch > 1 and any(np.size(index) > 1 for index in [part.index, *(term.index for term in part.residual.terms)]):
        raise NotConjugate("the data sets would need statistics of different shapes")
    ends = np.cumsum([0, *(np.prod(spec.evaluate.shape(atom), dtype=int) for atom in atoms)])
    rows = rows_of(part, dict(zip(atoms, ends.tolist(), strict=False)))
    order = np.argsort(rows.noise % batch, kind="stable")

    def table(values: Array) -> Array:
        """With the data sets along the last axis."""
        return np.moveaxis(values[order].reshape(batch, len(order) // batch, *values.shape[1:]), 0, -1)

    index, matrix = table(rows.index // batch)[..., 0], table(rows.matrix)
    indexed = any(term.index.size > 1 for term in part.residual.terms)
    if indexed or ends[-1] > _DENSE_LIMIT:
        terms = part.residual.terms
        columns = [
            (term.atom, index[:, k] - ends[atoms.index(term.atom)], per_data_set(matrix[:, k]))
            for k, term in enumerate(terms)
        ]
        parts = [formulas.gathered(*column) for column in columns]
    else:
        dense = np.zeros((len(matrix), ends[-1], batch))
        np.add.at(dense, (np.arange(len(matrix))[:, None], index), matrix[:, :-1])
        parts = [
            formulas.product(per_data_set(dense[:, a:b]), atom)
            for atom, a, b in zip(atoms, ends, ends[1:], strict=False)
        ]
    residual = formulas.total([*parts, per_data_set(matrix[:, -1])])
    noise = part.noise and formulas.elements(part.noise, table(rows.noise // batch)[:, 0])
    return [formulas.gaussian(residual, noise, part.power, per_data_set(table(rows.count)))]


def _by_moments(spec: Spec, linker: Linker, factor: Factor) -> list[Node]:
    """Families with two unknown arguments, each the same for all rows."""
    family, args = family_of(factor.distribution.family), list(factor.distribution.args.values())
    alike = not any(set(spec.evaluate.shape(arg)) - {1} for arg in args)
    if not (family.log_normaliser and alike) or factor.distribution.family == "Normal" or factor.value is None:
        raise NotConjugate("no statistics are known")
    values = spec.evaluate(factor.value).reshape(-1, spec.evaluate(factor.value).shape[-1])
    values = values if factor.present is None else values[factor.present.ravel()]
    sums = np.array([feature.sum(axis=0) for feature in formulas.features(family, values * 1.0)])
    if not np.isfinite(sums).all():
        raise NotConjugate("an observation is on the edge of the support")
    return [formulas.from_sums(family, args, constant(float(len(values))), [per_data_set(row) for row in sums])]
