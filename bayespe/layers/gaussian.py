"""Gaussian variables under a Gaussian likelihood: one sparse Cholesky factor integrates them all.

A variable with a Normal prior is first written as its mean plus its sd times a standard Normal, as lme4 does (Bates and
others 2015). Then a scale of zero is no singularity, and it makes no difference how the user spelled it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import sparse, special

from bayespe.graph.importer import apply
from bayespe.graph.links import Linker
from bayespe.graph.nodes import Node, constant, leaf, operation, substitute
from bayespe.graph.stable import Stabiliser
from bayespe.laws.conditionals import ByFormula, Conditionals
from bayespe.laws.families import LogNormal, Normal
from bayespe.laws.joint import Points
from bayespe.layers.forms import MOST_ENTRIES, Form, Forms
from bayespe.layers.integral import GaussianIntegral
from bayespe.layers.layer import Layer, NotALayer, count_of
from bayespe.model.problem import Problem
from bayespe.model.records import Factor
from bayespe.numbers import Array
from bayespe.numerics.threads import side_by_side

#: The most multiplications in one factorisation: those of some 500 unknowns that all meet.
MOST_UPDATES = 2.5e7
#: A gradient may take this many more multiplications than that of the model as it stands, and still save time.
_WORTHWHILE = 10**5
#: A Deterministic whose variances take more terms is left to simulation.
_MOST_PAIRS = 3 * 10**6
_STANDARD = ("Normal", "LogNormal", "MvNormal", "ZeroSumNormal")


def may_be_gaussian(problem: Problem, name: str) -> bool:
    parameter, family = problem.spec.parameters[name], problem.spec.prior(name).distribution.family
    lowest = 0 if family == "LogNormal" else -np.inf
    unbounded = (problem.support.lower[name] == lowest).all() and np.isinf(problem.support.upper[name]).all()
    own_constraint = "zero_sum" if family == "ZeroSumNormal" else None
    return bool(unbounded) and not parameter.discrete and parameter.constraint == own_constraint


class GaussianLayer(Layer):
    title = "Gaussian"
    cdf_cost = 1

    def __init__(self, problem: Problem, names: Sequence[str]) -> None:
        super().__init__(spec := problem.spec, names)
        ends = np.cumsum([0, *map(spec.size, names)])
        self._declared: dict[Node, Node] = {}
        terms, self._stable = [], Stabiliser()
        for factor in self.factors:
            if factor.role == "prior" and factor.name in names and factor.distribution.family in _STANDARD:
                z = leaf("Free", factor.name, "float64", spec.node(factor.name).ndim)
                self._declared[spec.node(factor.name)] = substitute([_from_standard(factor, z)], self._declared)[0]
                terms.append(apply(lambda z: -(z**2) / 2 - np.log(2 * np.pi) / 2, z))
            else:
                terms.append(factor.logp)
        self._terms = list(map(self._standard, terms))
        first = dict(zip(names, ends.tolist(), strict=False))
        self.forms = Forms(spec.evaluate, Linker(spec.evaluate, problem.support.positive), first)
        parts = [part for term in self._terms for part in self.forms.quadratic(term, np.ones(spec.evaluate.size(term)))]
        self._products = [part for part in parts if isinstance(part, tuple)]
        rest = [part for part in parts if isinstance(part, Node)]
        self._rest = apply(pt.add, self.size * np.log(2 * np.pi) / 2, 0.0, *rest)
        self._outputs = self._affine_outputs()
        self._centre, self._adders = np.zeros(self.size), dict[Node, sparse.csr_array]()
        self._prepare(problem.scattered(3))

    def _standard(self, node: Node) -> Node:
        return self._stable(substitute([node], self._declared)[0]) if self._declared else node

    def _affine_outputs(self) -> dict[Node, tuple[Form, bool]]:
        """The variables, and the Deterministics that are Normal or LogNormal: each one's form, and which of the two."""
        spec, found = self.spec, {}
        known = {*self.names, *self.given}
        deterministics = [
            x for x in spec.deterministics.values() if x.free <= known and not x.free.isdisjoint(self.names)
        ]
        for node in [*map(spec.node, self.names), *deterministics]:
            standard = self._standard(node)
            positive = standard.kind == "exp"
            try:
                form = self.forms(standard.args[0] if positive else standard)
            except NotALayer:
                if node.kind == "Free":
                    raise
                continue
            if node.kind == "Free" or (np.bincount(form.row) ** 2).sum() <= _MOST_PAIRS:
                found[node] = form, positive
        return found

    def _prepare(self, points: Points) -> None:
        from bayespe.numerics.elimination import Pattern

        first, second, *_ = gram = self._gram()
        pairs = {node: _pairs(form) for node, (form, _) in self._outputs.items()}
        everyone = np.arange(self.size)
        ends = [
            (first, second),
            (everyone, 0 * everyone + self.size),
            *((a.column, b.column) for a, b in pairs.values()),
        ]
        first, second = map(np.concatenate, zip(*ends, strict=True))
        pattern = Pattern.of(self.size, first, second, MOST_UPDATES)
        if pattern is None:
            raise NotALayer
        self.pattern, self._pairs = pattern, pairs
        used = np.concatenate([[0], *gram[2:4], *(form.feature for form, _ in self._outputs.values())])
        used = np.concatenate([used, *(form.feature for pair in self._products for form in pair)])
        wanted = np.flatnonzero(np.bincount(used))
        self._features, self._renumbered = (
            self.forms.features(wanted),
            np.searchsorted(wanted, np.arange(used.max() + 1)),
        )
        self._use(gram)
        self._confirm(points)
        # Sums of squares about a rough fit keep their digits for data far from zero.
        rough = self._solve(self._feature_rows(points), 0.0)[0]
        self._centre = next((z[:-1] for z in rough if np.isfinite(z).all()), self._centre)
        for form in (form for pair in self._products for form in pair):
            offsets = form.feature[form.column < 0]
            if len(offsets):  # An unknown that the top scales fits at one point only, and would be far off at others.
                self._centre[form.column[~np.isin(form.feature, offsets)]] = 0
        self._use(self._gram())
        self.cost = len(self._system[1]) + len(pattern.targets)
        own_cost = self.spec.program([factor.logp for factor in self.factors]).cost
        self.suits_sampler = self.cost < _WORTHWHILE + 5 * own_cost

    def _gram(self) -> tuple[Array, ...]:
        """The terms of minus twice the log density: two unknowns, two features and a gain for each."""
        parts = []
        for pair in self._products:
            (a, *left), (b, *right) = (
                (form.shifted(self._centre) if self._centre.any() else form).matrix(self.size) for form in pair
            )
            if np.diff(a.indptr) @ np.diff(b.indptr).astype(float) > 25 * MOST_ENTRIES:
                raise NotALayer
            product = (a.T @ b).tocoo()
            i, j = product.coords
            parts.append((left[0][i], right[0][j], left[1][i], right[1][j], -2 * product.data))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def _use(self, gram: tuple[Array, ...]) -> None:
        first, second, left, right, gain = gram
        left, right, count = self._renumbered[left], self._renumbered[right], self._renumbered[-1] + 1
        pairs, pair = np.unique(np.minimum(left, right) * count + np.maximum(left, right), return_inverse=True)
        halved = np.where(first == second, gain, gain / 2)
        merged = sparse.coo_array((halved, (self.pattern.place(first, second), pair))).tocsr().tocoo()
        entries = np.stack([merged.coords[0], *np.divmod(pairs[merged.coords[1]], count)], axis=1)
        self._system = entries, merged.data, self.pattern.starts, self.pattern.rows, self.pattern.targets

    def _confirm(self, points: Points) -> None:
        """The quadratic, and the way back to the declared variables, must give the model's own density."""
        z = np.random.default_rng(0).standard_normal((3, self.size))
        features, whole = self._feature_rows(points), np.c_[z, np.ones(3)]
        first, second, left, right, gain = self._gram()
        parts = (
            gain
            * whole[:, first]
            * whole[:, second]
            * features[:, self._renumbered[left]]
            * features[:, self._renumbered[right]]
        )
        claimed = self.at([self._rest], points, 3)[0][0] - self.size * np.log(2 * np.pi) / 2 - parts.sum(axis=1) / 2
        declared = points | {name: self._value(self.spec.node(name), features, whole) for name in self.names}
        others = [
            f for f in self.factors if not (f.role == "prior" and self.spec.parameters[f.name].node in self._declared)
        ]
        own = self.spec.logp(declared, others) if others else np.zeros(3)
        for name in (name for name in self.names if self.spec.node(name) in self._declared):
            block = z[:, self.forms.first[name] :][:, : self.spec.size(name)]
            own = own - (block**2 + np.log(2 * np.pi)).sum(axis=1) / 2
        with np.errstate(invalid="ignore"):
            agree = np.abs(own - claimed) <= 1e-9 * (1 + np.abs(own) + np.abs(parts).sum(axis=1))
        if not (agree | ~(np.isfinite(own) | np.isfinite(claimed))).all() or not agree.any():
            raise NotALayer

    def _feature_rows(self, top: Points) -> Array:
        return np.ascontiguousarray(self.at([self._features], top, count_of(top))[0].T)

    def _value(self, node: Node, features: Array, z: Array, exponential: bool = True) -> Array:
        """An output, with a column for each row of features and of unknowns."""
        form, positive = self._outputs[node]
        if node not in self._adders:
            self._adders[node] = sparse.csr_array(
                (form.coef, (form.row, np.arange(len(form.row)))), (form.size, len(form.row))
            )
        adder = self._adders[node]
        step = max(1, 2**22 // max(len(form.row), 1))
        parts = [
            adder @ (features[i : i + step, self._renumbered[form.feature]] * z[i : i + step, form.column]).T
            for i in range(0, len(z), step)
        ]
        return np.exp(np.hstack(parts)) if positive and exponential else np.hstack(parts)

    def _solve(self, features: Array, noise: Array | float, pairs: Array | None = None) -> tuple[Array, Array]:
        """In a row for each point: the unknowns and the constant; and some covariances, each times two features."""
        from bayespe.numerics.elimination import solve

        pairs = np.zeros((0, 3), int) if pairs is None else pairs
        z, products = np.ones((len(features), self.size + 1)), np.empty((len(features), len(pairs)))
        z[:, :-1] = noise
        solve(features, self._system, z, pairs, products)
        return np.take(z, self.pattern.rank, axis=1) + np.append(self._centre, 0), products

    def _batches(self, count: int) -> list[slice]:
        """Of points: enough for a thread, and so few that their arrays are not fresh memory each time."""
        step = max(1, 2**22 // self.cost)
        return [slice(start, start + step) for start in range(0, count, step)]

    @cached_property
    def log_marginal(self) -> Node:
        from bayespe.numerics.elimination import log_integrals

        program, (entries, gain, starts, _, targets) = self.spec.program([self._features]), self._system

        def integrals(outputs: list[Array]) -> list[Array]:
            batches = (np.ascontiguousarray(outputs[0][:, own].T) for own in self._batches(outputs[0].shape[1]))
            return [np.concatenate(side_by_side(lambda f: log_integrals(f, entries, gain, starts, targets), batches))]

        def at(top: Points) -> Array:
            return program.map(
                {name: x.reshape(*self.spec.shape(name), -1) for name, x in top.items()}, None, integrals
            )[0]

        return apply(pt.add, self._rest, self.by_numpy(at, self.cost))

    @cached_property
    def graph(self) -> Node:
        entries, gain, starts, _, targets = map(constant, self._system)
        value = operation(
            "Integral", "float64", 1, GaussianIntegral(), (self._features, entries, gain, starts, targets)
        )
        return apply(lambda rest, value: rest + value[0], self._rest, value)

    def _variance_terms(self, node: Node) -> tuple[Array, sparse.csr_array]:
        """The distinct terms of an output's variances, for ``_solve``, and the weight of each in each element."""
        (a, b), count = self._pairs[node], self._renumbered[-1] + 1
        terms = self.pattern.place(a.column, b.column), self._renumbered[a.feature], self._renumbered[b.feature]
        keys = (terms[0] * count + terms[1]) * count + terms[2]
        _, first, term = np.unique(keys, return_index=True, return_inverse=True)
        return np.stack(terms, axis=1)[first], sparse.csr_array((a.coef * b.coef, (a.row, term)), (a.size, len(first)))

    def conditionals(self, top: Points, node: Node) -> Conditionals | None:
        if node not in self._outputs:
            return None
        features, (pairs, adder) = self._feature_rows(top), self._variance_terms(node)
        family, (mu, sigma) = (
            LogNormal if self._outputs[node][1] else Normal,
            np.empty((2, adder.shape[0], len(features))),
        )

        def fill(own: slice) -> None:
            z, products = self._solve(features[own], 0.0, pairs)
            mu[:, own] = self._value(node, features[own], z, exponential=False)
            sigma[:, own] = np.sqrt(np.maximum(adder @ products.T, 0))

        side_by_side(fill, self._batches(len(features)))
        return ByFormula(family(mu=mu, sigma=sigma), len(features))

    def draw(self, top: Points, u: Array) -> Points:
        features = np.ascontiguousarray(self.at([self._features], top, u.shape[1])[0].T)
        drawn = {name: np.empty((self.spec.size(name), len(features))) for name in self.names}

        def fill(own: slice) -> None:
            z = self._solve(features[own], special.ndtri(u[:, own]).T)[0]
            for name, x in drawn.items():
                x[:, own] = self._value(self.spec.node(name), features[own], z)

        side_by_side(fill, self._batches(len(features)))
        return drawn


def _pairs(form: Form) -> tuple[Form, Form]:
    """Each two unknowns that meet in an element, once, with the pairs of unlike ones counted double."""
    moving = form[np.flatnonzero(form.column >= 0)]
    left, right = moving.meetings(moving.row)
    left, right = left[left <= right], right[left <= right]
    return replace(moving[left], coef=moving.coef[left] * (1 + (left < right))), moving[right]


def _from_standard(prior: Factor, z: Node) -> Node:
    family, args = prior.distribution.family, list(prior.distribution.args.values())
    if family == "ZeroSumNormal":

        def centred(sigma: Any, z: Any) -> Any:
            return sigma * reduce(lambda x, axis: x - x.mean(axis, keepdims=True), range(-prior.support_rank, 0), z)

        assert prior.forward is not None
        return apply(centred, prior.forward.parents[prior.forward.variable.owner.inputs[2]], z)
    if family == "MvNormal":
        return apply(lambda mu, root, z: mu + (root @ z[..., None])[..., 0], args[0], _root(args[1]), z)
    normal = apply(lambda mu, sigma, z: mu + sigma * z, *args, z)
    return apply(pt.exp, normal) if family == "LogNormal" else normal


def _root(covariance: Node) -> Node:
    """PyMC multiplies out a factor that it is given."""
    inner = covariance
    while inner.kind == "DimShuffle" and list(inner.op.shuffle) == sorted(inner.op.shuffle):
        inner = inner.args[0]
    if inner.kind == "Dot" and inner.ndim == 2 and inner.args[1].kind == "DimShuffle":
        left, right = inner.args
        if right.args[0] is left and tuple(right.op.new_order) == (1, 0) and left.free:
            return left
    return apply(pt.linalg.cholesky, covariance)
