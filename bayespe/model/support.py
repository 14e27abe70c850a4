"""Where the density is not zero: checks the data, and reads each variable's bounds from the log density.

Bounds come from the graph and not from a list of families, so that those set by data (the upper end of a Uniform),
by a Potential or by a custom density are found as well.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayespe.errors import ModelError
from bayespe.graph.links import Link, Linker
from bayespe.graph.nodes import Node, is_number, uncovered, walk
from bayespe.graph.operations import fits
from bayespe.model.breakpoints import find_breakpoints
from bayespe.model.gaps import unknown_elements, unknown_leaves
from bayespe.model.records import Factor
from bayespe.model.shapes import misfit
from bayespe.model.spec import Spec, bad_value, position, require_whole
from bayespe.numbers import Array

type Element = tuple[str, int]

_EVERYWHERE = np.ones(1, bool)
#: The order of longer vectors is not recorded: quadrature could not use it, and the pairs grow with the square.
_MOST_ORDERED = 64
_WRAPS = {"w", "lower", "upper"}
_NEVER_AFFINE = {"exp", "sigmoid", "sqrt", "softplus"}
_COMPARISONS = {"ge": (1, False), "gt": (1, True), "le": (-1, False), "lt": (-1, True)}


@dataclass(frozen=True, slots=True, eq=False)
class Support:
    """Bounds with a row for each element and a column for each data set, and pairs of elements that keep an order."""

    lower: Mapping[str, Array]
    upper: Mapping[str, Array]
    ordered: frozenset[tuple[Element, Element]]

    @property
    def positive(self) -> set[str]:
        return {name for name, bound in self.lower.items() if (bound >= 0).all()}


def find_support(spec: Spec) -> Support:
    """The support. Raises ModelError for data that have zero density whatever the parameters."""
    if problem := misfit(spec):
        raise ModelError(problem)
    reader = _Reader(spec)
    for factor in spec.factors:
        _check_values(spec, factor)
        reader.read(factor)
    return reader.support()


def _check_values(spec: Spec, factor: Factor) -> None:
    for node, gap in unknown_leaves(spec, factor.logp).items():
        is_value = node.kind == "Data" and node.payload == factor.source
        # PyMC's own formulas have NaN for cases that they do not reach.
        if not is_value and (node.kind == "Data" or gap.size > 1 or node in walk(factor.arguments)):
            _require_unused(spec, factor, node, gap)
    if factor.role != "data" or factor.value is None:
        return
    if factor.value.kind == "cast" and factor.value.dtype == "int64":
        require_whole(factor.name, spec.evaluate(factor.value.args[0]))
    if factor.distribution.family in ("Binomial", "Multinomial") and not (trials := factor.distribution.args["n"]).free:
        require_whole(min(trials.data, default=f"n of {factor.name}"), spec.evaluate(trials))
    values = spec.evaluate(factor.value)
    if not (finite := np.isfinite(values)).all():
        raise bad_value(factor.name, ~finite, values, "; observations must be finite")


def _require_unused(spec: Spec, factor: Factor, leaf: Node, gap: Array) -> None:
    if (lost := unknown_elements(spec, factor.logp, {leaf: gap})) is not None:
        what = leaf.payload if leaf.kind == "Data" else "a constant"
        used = gap & lost if lost.shape == gap.shape and (gap & lost).any() else gap
        raise ModelError(f"An argument of '{factor.name}' uses {what}{position(used)[1]}, which is NaN.")


def blame(spec: Spec, factor: Factor, bad: Array, cause: str) -> ModelError:
    """The error for the first element of a factor at which ``bad`` holds."""
    if factor.role == "data" and factor.value is not None:
        values = spec.evaluate(factor.value)
        rows = values.shape[: bad.ndim - 1]
        if fits(bad.shape[:-1], rows) and (bad.ndim > 1 or values.ndim == 1):
            return bad_value(factor.name, np.broadcast_to(bad, (*rows, bad.shape[-1])), values, f", {cause}")
    return ModelError(f"'{factor.name}' has a value {cause}.")


class _Reader:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.evaluate, self.linker = spec, spec.evaluate, Linker(spec.evaluate)
        self.lower = {name: np.full((spec.size(name), spec.batch), -np.inf) for name in spec.parameters}
        self.upper = {name: np.full((spec.size(name), spec.batch), np.inf) for name in spec.parameters}
        self.ordered: set[tuple[Element, Element]] = set()
        self.checking = False
        for name, parameter in spec.parameters.items():
            own = self.linker(parameter.node)
            for bound in parameter.lower:
                self._limit(own - self.linker(bound), False, _EVERYWHERE)
            for bound in parameter.upper:
                self._limit(self.linker(bound) - own, False, _EVERYWHERE)
            if parameter.constraint == "ordered" and spec.size(name) <= _MOST_ORDERED:
                for row in np.arange(spec.size(name)).reshape(-1, spec.shape(name)[-1]).tolist():
                    self.ordered |= {((name, i), (name, j)) for i in row for j in row if i < j}

    def read(self, factor: Factor) -> None:
        self.factor = factor
        self._finite(factor.logp, _EVERYWHERE)
        alone = factor.role == "prior" and factor.logp.free == {factor.name}
        if alone and not factor.distribution.args.keys() - _WRAPS:
            self._hull(factor)
        for name in factor.logp.free:
            if (empty := self.lower[name] > self.upper[name]).any():
                index, _ = position(empty)
                cause = (
                    f"which '{name}' cannot produce: it would have to be at least {self.lower[name][index]:g} "
                    f"and at most {self.upper[name][index]:g}"
                )
                raise blame(self.spec, factor, self._impossible(name), cause)

    def _hull(self, factor: Factor) -> None:
        """Bound a prior that is zero beyond its outermost steps, as a mixture of bounded components is."""
        name, spec = factor.name, self.spec
        lower, upper = self.lower[name].reshape(-1), self.upper[name].reshape(-1)
        scalars = factor.logp.ndim == len(spec.shape(name))
        if np.isfinite(upper - lower).all() or spec.parameters[name].discrete or not scalars:
            return
        steps = find_breakpoints(spec, [name], [factor]).kinks[name]
        if not steps.size or np.isnan(steps).all(axis=1).any():
            return
        steps = np.where(np.isnan(steps), steps[:, :1], steps)
        offsets = np.geomspace(1e-12, 1e12, 25)
        probes = steps[..., None] + np.abs(steps[..., None] + (steps[..., None] == 0)) * [*offsets, *-offsets]
        probes = probes.reshape(len(steps), -1)
        valid = spec.run([factor.logp], {name: probes})[0] > -np.inf
        for bound, side in ((lower, 1), (upper, -1)):
            outermost = np.where(valid, side * probes, np.inf).min(axis=1, keepdims=True)
            beside = np.isclose(side * steps, outermost, rtol=1e-11, atol=1e-11) & (side * steps < outermost)
            bound[:] = side * np.maximum(side * bound, np.where(beside, side * steps, -np.inf).max(axis=1))

    def _impossible(self, name: str) -> Array:
        """The observations that have zero density at both ends of a variable's empty range."""
        ends = [bound[name].reshape(*self.spec.shape(name), -1) for bound in (self.lower, self.upper)]
        program = self.spec.program([self.factor.logp])
        low, high = (~(program({name: end})[0] > -np.inf) for end in ends)
        return low if low.any() and (not high.any() or low.sum() < high.sum()) else high

    def support(self) -> Support:
        return Support(self.lower, self.upper, frozenset(self.ordered))

    def _finite(self, node: Node, active: Array, added: bool = True) -> None:
        """Record what must hold at the active elements for a term to be a number, and above -inf if it is added."""
        if not active.any():
            return
        kind, args = node.kind, node.args
        if kind == "Alloc" or (kind == "Check" and not added):
            self._finite(args[0], active, added)
        elif kind == "Check":
            self._finite(args[0], active)
            self.checking = True
            for condition in args[1:]:
                self._holds(condition, True, _EVERYWHERE)
            self.checking = False
        elif not node.free:
            if added:
                self._refuse(active & (self.evaluate(node) == -np.inf))
        elif kind == "switch" and added:
            true, false = self._decided(args[0])
            for branch, other, sure, want in ((args[1], args[2], true, True), (args[2], args[1], false, False)):
                walled = is_number(other, -np.inf)
                if walled:
                    self._holds(args[0], want, active)
                self._finite(branch, active if walled else active & sure)
        elif kind in ("add", "sub", "neg"):
            for place, arg in enumerate(args):
                self._finite(arg, active, added and (kind == "add" or (kind == "sub" and place == 0)))
        elif kind == "mul":
            known = [self.evaluate(arg) for arg in args if not arg.free]
            plain = len(known) == len(args) - 1 and all((value > 0).all() for value in known)
            for arg in args:
                self._finite(arg, active, added and plain)
        elif kind in ("Sum", "DimShuffle") and active.all():
            self._finite(args[0], _EVERYWHERE, added)
        elif kind in ("log", "log1p"):
            self._limit(self.linker.affine(args[0]) + Link.known(np.array([kind == "log1p"])), False, active)
        elif kind in ("pow", "sqr", "truediv", "abs"):
            self._finite(args[0], active, False)

    def _decided(self, condition: Node) -> tuple[Array, Array]:
        """Where a condition is true, and where it is false, whatever the parameters."""
        if not condition.free:
            value = self.evaluate(condition).astype(bool)
            return value, ~value
        if condition.kind in ("and", "mul", "or") and len(condition.args) == 2:
            (a, not_a), (b, not_b) = map(self._decided, condition.args)
            return (a | b, not_a & not_b) if condition.kind == "or" else (a & b, not_a | not_b)
        return ~_EVERYWHERE, ~_EVERYWHERE

    def _holds(self, condition: Node, want: bool, active: Array) -> None:
        kind, args = condition.kind, condition.args
        if not condition.free:
            self._refuse(active & (self.evaluate(condition).astype(bool) != want))
        elif kind in (("and", "mul") if want else ("or",)):
            for arg in args:
                self._holds(arg, want, active)
        elif kind == "isnan" and not want:
            self._finite(args[0], active, False)
        elif kind == "invert":
            self._holds(args[0], not want, active)
        elif kind in ("DimShuffle", "MakeVector", "All" if want else "Any") and active.all():
            for arg in args:
                self._holds(arg, want, _EVERYWHERE)
        elif kind in _COMPARISONS:
            sign, strict = _COMPARISONS[kind]
            high, low = args if (sign > 0) == want else args[::-1]
            if all(not side.free or uncovered(side).kind not in _NEVER_AFFINE for side in (high, low)):
                self._limit(self._each(high, 1) - self._each(low, -1), strict == want, active)

    def _each(self, node: Node, side: int) -> Link:
        """The link of a node or, if it is the least (side 1) or the greatest of an array, of all that array."""
        if node.free and node.ndim == 0 and node.kind == "neg":
            return self._each(node.args[0], -side) * -1.0
        if node.free and node.ndim == 0 and node.kind == ("Min" if side > 0 else "Max"):
            return self.linker.affine(node.args[0])
        return self.linker.affine(node)

    def _refuse(self, bad: Array) -> None:
        if not bad.any():
            return
        family = self.factor.distribution.family
        if self.checking:
            raise ModelError(f"'{self.factor.name}' has an argument that is not valid for a {family} distribution.")
        raise blame(self.spec, self.factor, bad, f"outside the support of its {family} distribution")

    def _limit(self, link: Link, strict: bool, active: Array) -> None:
        """Record that a link is at least zero."""
        if not link.direct:
            return
        if len(link.terms) == 2 and not link.offset.any() and active.all() and np.prod(link.shape) <= _MOST_ORDERED:
            small, large = sorted(link.terms, key=lambda term: term.coef.min())
            if (small.coef == -large.coef).all() and (large.coef > 0).all():
                pairs = np.broadcast(small.index, large.index)
                self.ordered |= {((small.atom.payload, int(i)), (large.atom.payload, int(j))) for i, j in pairs}
        if len(link.terms) != 1:
            return
        term = link.terms[0]
        name = term.atom.payload
        with np.errstate(all="ignore"):
            root = -link.offset / term.coef + 0.0
        for bounds, side, tighter in ((self.lower[name], 1, np.fmax), (self.upper[name], -1, np.fmin)):
            if (applies := active & (side * term.coef > 0)).any():
                bound = np.where(applies, root, np.nan)
                if term.atom.dtype != "float64":
                    bound = side * (np.floor(side * bound) + 1 if strict else np.ceil(side * bound))
                if term.index.size == 1:
                    row = term.index.item()
                    bounds[row] = tighter(
                        bounds[row], tighter.reduce(bound.reshape(-1, bound.shape[-1]), initial=np.nan)
                    )
                else:
                    index, bound, columns = np.broadcast_arrays(term.index, bound, np.arange(bounds.shape[1]))
                    tighter.at(bounds, (index, columns), bound)
