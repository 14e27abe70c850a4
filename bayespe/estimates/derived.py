"""The law of a function of exactly known variables, by the most exact route that serves each of its elements."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from bayespe.conjugate.gaussian import student
from bayespe.conjugate.predictive import linear_form, matrices_of
from bayespe.estimates.moments import guaranteed_moments
from bayespe.estimates.quantity import Compute, Quantity
from bayespe.graph.links import Linker
from bayespe.laws.density import Density
from bayespe.laws.draws import Replicates
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law, Stitched
from bayespe.laws.mapped import Mapped
from bayespe.laws.tabulated import Tabulated
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import ranks
from bayespe.solvers.solution import Solution

_CONSTANT, _SEVERAL = -1, -2
_MOST_OUTPUTS_EACH = 32
_RUNS = 16
#: The array elements that the draws for one quantity may take.
_BUDGET = 4e8
#: The most numbers held for one quantity: its elements times the draws.
LARGEST_SAMPLE = 2 * 10**8

type Marginals = Mapping[str, Density | Tabulated]


def derived_law(exact: Solution, quantity: Quantity, *, may_sample: bool = True) -> Law | None:
    """None if some element would need sampling, and that is not allowed."""
    laws = exact.laws
    if quantity.variable in laws:
        return laws[quantity.variable]
    if not quantity.needs:
        return Known(Numbers.of(quantity.compute({})[:, 0]))
    for joint in (joint for joint in exact.joints if quantity.node and quantity.needs <= joint.laws.keys()):
        if (known := joint.law_of(quantity.node)) is not None:  # type: ignore[arg-type]
            return known
    link = Linker(exact.spec.evaluate)(quantity.node) if quantity.node is not None else None
    if link is not None and (form := linear_form(exact.spec, exact.joints, link, link.shape)) is not None:
        centre, variance, nu = form
        fixed = variance == 0
        varying = student(centre[~fixed], np.sqrt(variance[~fixed]), nu[~fixed])
        return _stitched([(fixed, Known(Numbers.of(centre[fixed]))), (~fixed, varying)])

    def sampled(rest: Array) -> Law | None:
        law = _sampled(exact, quantity, rest) if may_sample else None
        if not isinstance(law, Replicates):
            return law
        law.moments = lambda: guaranteed_moments(exact, quantity)
        if link is None or not link.direct or link.power != 1 or not quantity.needs <= set(laws):
            return law
        offset, matrices = matrices_of(exact.spec, link, link.shape)
        means = {name: laws[name].mean() for name in matrices}
        value = offset + sum(matrix @ means[name].value for name, matrix in matrices.items())
        error = sum(abs(matrix) @ means[name].error for name, matrix in matrices.items())
        return _WithMean(law, Numbers.of(value, error)[rest])

    return from_marginals(quantity, laws, sampled, exact.spec.batch)


def from_marginals(
    quantity: Quantity, laws: Mapping[str, Law], otherwise: Callable[[Array], Law | None], batch: int = 1
) -> Law | None:
    """Each output that depends on one element is taken from its marginal. ``otherwise`` gets a mask of the rest."""
    known = {name: law for name in sorted(quantity.needs) if isinstance(law := laws.get(name), Density | Tabulated)}
    source = np.full(quantity.layout.size * batch, _SEVERAL)
    parts: list[tuple[Array, Law]] = []
    if len(known) == len(quantity.needs):
        source, values = _sources(quantity, known, len(source))
        parts.append((source == _CONSTANT, Known(Numbers.of(values[source == _CONSTANT]))))
        first = 0
        for name, marginal in known.items():
            if (own := (source >= first) & (source < first + marginal.size)).any():
                parts.append((own, _mapped(quantity, known, name, np.flatnonzero(own), source[own] - first)))
            first += marginal.size
    if (rest := source == _SEVERAL).any():
        if (other := otherwise(rest)) is None:
            return None
        parts.append((rest, other))
    return _stitched(parts)


def _stitched(parts: list[tuple[Array, Law]]) -> Law:
    used = [(np.flatnonzero(mask), law) for mask, law in parts if mask.any()]
    return used[0][1] if len(used) == 1 else Stitched(used)


class _WithMean(Replicates):
    """An affine function, whose mean follows from those of its arguments."""

    def __init__(self, sampled: Replicates, mean: Numbers) -> None:
        super().__init__(sampled.values, sampled.weights)
        self._mean, self.moments = mean, sampled.moments

    def mean(self) -> Numbers:
        return self._mean


def _sampled(exact: Solution, quantity: Quantity, wanted: Array) -> Law:
    rows = len(wanted) + sum(exact.spec.size(name) * exact.spec.batch for name in quantity.needs)
    if rows * _RUNS * 256 > LARGEST_SAMPLE:
        return Known(Numbers.withheld(int(wanted.sum()), Status.TOO_LARGE))
    cost = sum(joint.cost for joint in exact.joints if not quantity.needs.isdisjoint(joint.laws))
    count = 2 ** int(np.clip(np.log2(min(2**22 / rows, _BUDGET / (cost + 1)) / _RUNS), 8, 13))
    points, weights = exact.even_sample(_RUNS, count, quantity.needs)
    return Replicates(quantity.compute(points)[wanted].reshape(-1, _RUNS, count), weights, discrete=quantity.discrete)


def _sources(quantity: Quantity, laws: Marginals, size: int) -> tuple[Array, Array]:
    """The one element on which each output depends, if there is one; and the outputs at some point.

    Half of the elements are changed at a time, by the bits of their position. The points reach far into the tails,
    so that a dependence that shows only there is seen.
    """
    total = sum(law.size for law in laws.values())
    count = int(np.clip(2**18 // (size + total), 4, 256))
    rng, ends = np.random.default_rng(0), np.cumsum([law.size for law in laws.values()])[:-1]
    scores = np.linspace(-6.5, 6.5, 2 * count)
    spread = rng.permuted(np.concatenate([law.sketch(scores) for law in laws.values()]), axis=1)
    base, other = spread[:, :count], spread[:, count:]

    def at(x: Array) -> Array:
        points = dict(zip(laws, np.split(x, ends), strict=True))
        return np.stack([compute(points) for compute in (quantity.compute, *quantity.margins)])

    before = at(base)

    def changes(moved: Array) -> Array:
        after = at(np.where(moved[:, None], other, base))
        return ((after != before) & ~(np.isnan(after) & np.isnan(before))).any(axis=(0, 2))

    source, several = np.zeros(size, int), ~changes(np.ones(total, bool)) & (total > 1)
    # What may jump is not constant for having looked so.
    constant = several & (not quantity.may_jump)
    for bit in range(int(total - 1).bit_length()):
        has_bit = (np.arange(total) >> bit) % 2 == 1
        with_bit, without = changes(has_bit), changes(~has_bit)
        source |= with_bit << bit
        several |= with_bit == without
    source = np.where(several, _SEVERAL, source)
    crowded = np.bincount(source[~several], minlength=total + 1)[np.where(several, total, source)] > _MOST_OUTPUTS_EACH
    return np.where(constant, _CONSTANT, np.where(crowded, _SEVERAL, source)), before[0, :, 0] * 1.0


def _mapped(quantity: Quantity, laws: Marginals, name: str, outputs: Array, source: Array) -> Mapped:
    centres = {key: law.centre()[:, None] for key, law in laws.items()}
    # Each column holds every element, so one that needs many points must not widen the arrays without bound.
    width = max(1, 2**23 // (quantity.layout.size + sum(map(len, centres.values()))))
    one_to_one = len(laws) == 1 and len(outputs) == quantity.layout.size == laws[name].size
    one_to_one = one_to_one and (source == outputs).all()

    def f(compute: Compute, x: Array, output: Array) -> Array:
        if one_to_one and np.ndim(x) == 2 and x.shape[1] <= width and np.array_equal(output, source[:, None]):
            return compute({name: np.broadcast_to(x, (len(source), x.shape[1]))}) * 1.0
        x, output = np.broadcast_arrays(x, output)
        element, flat, rows = source[output.ravel()], x.ravel(), outputs[output.ravel()]
        part, column = np.divmod(ranks(element, laws[name].size), width)
        values = np.empty(x.size)
        for number in range(part.max(initial=-1) + 1):
            own = np.flatnonzero(part == number)
            points: Points = {key: np.repeat(centre, column[own].max() + 1, axis=1) for key, centre in centres.items()}
            points[name][element[own], column[own]] = flat[own]
            values[own] = compute(points)[rows[own], column[own]]
        return values.reshape(x.shape)

    value, *margins = (partial(f, compute) for compute in (quantity.compute, *quantity.margins))
    return Mapped(laws[name], source, value, quantity.discrete, may_jump=quantity.may_jump, margins=margins)
