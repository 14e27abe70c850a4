"""Discrete variables, summed out: labels and counts element by element, or a few scalars in all combinations."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from bayespe.compile.structure import separate
from bayespe.graph.importer import Importer, apply
from bayespe.graph.nodes import Node, constant, substitute
from bayespe.laws.conditionals import ByMass, Conditionals
from bayespe.laws.joint import Points
from bayespe.layers.layer import NotALayer, count_of
from bayespe.layers.separate import Separate, by_element, shares
from bayespe.model.problem import Problem
from bayespe.numbers import Array
from bayespe.numerics.threads import side_by_side

#: The most values of one element, or combinations of scalars.
MOST_VALUES = 4096
#: Up to this many values, the sampler's graph has a copy for each, which runs faster than a loop.
_MOST_COPIES = 8
#: A sum over counts with no upper end stops where its last term is this share of it.
_NEGLIGIBLE = 1e-13
#: Terms that still rise so far out are first summed with a stride: an odd one, to show gaps at every other value.
_FAR, _STRIDE = 256, 9
#: The array elements from which a value is worth a pass of its own.
_LONG = 3 * 10**5


class SummedLayer(Separate):
    title = "discrete"

    def __init__(self, problem: Problem, names: Sequence[str], *, together: bool = False) -> None:
        super().__init__(problem.spec, names, together=together)
        self.first, last = (
            np.concatenate([x[name][:, 0] for name in names]) for x in (problem.support.lower, problem.support.upper)
        )
        self.lengths = last - self.first + 1
        if not np.isfinite(self.first).all() or (together and self.lengths.prod() > MOST_VALUES):
            raise NotALayer
        self.together, self.most = together, self.lengths.prod() if together else self.lengths.max()
        #: How many values of each element the sampler sums.
        self.width = int(self.most if together else min(self.most, 64))
        self.adaptive = self.width < self.most

    def _values(self, width: int) -> tuple[dict[str, Array], Array]:
        """Each variable with a column for each value, and which of those lie within each element's bounds."""
        if not self.together:
            return {self.names[0]: self._at(np.arange(width))}, np.arange(width) < self.lengths[:, None]
        values = (self.first[:, None] + np.indices(self.lengths.astype(int)).reshape(self.size, -1)).astype(int)
        ends = np.cumsum([self.spec.size(name) for name in self.names])[:-1]
        return dict(zip(self.names, np.split(values, ends), strict=True)), np.ones((1, width), bool)

    def _at(self, offsets: Array) -> Array:
        """Each element's values so far past its first, or else its last."""
        return (self.first[:, None] + np.minimum(offsets, self.lengths[:, None] - 1)).astype(int)

    def _sums(self, top: Points, count: int) -> Iterator[tuple[Array, Array, Array, Array]]:
        """In batches: points, shares by (element, value, point), the log of the sum, and the share cut off."""
        todo, width = np.arange(count), self.width
        while len(todo):
            values, valid = self._values(width)
            unsettled = [todo[:0]]
            for points in np.array_split(todo, min(len(todo), 1 + len(todo) * width * self.count // 2**21)):
                heights = self._table(values, top, points)
                heights[:-1][~valid] = -np.inf
                mass, totals = shares(heights[:-1], axis=1)
                cut = mass[:, -1].max(axis=0) * (width < self.most)
                done = (cut < _NEGLIGIBLE) | (width >= MOST_VALUES)
                unsettled.append(points[~done])
                yield (
                    points[done],
                    mass if done.all() else mass[..., done],
                    (totals.sum(axis=0) + heights[-1, 0])[done],
                    np.minimum(cut * width, 1)[done],
                )
            todo, width = np.concatenate(unsettled), int(min(2 * width, self.most, MOST_VALUES))

    def _table(self, values: Points, top: Points, points: Array) -> Array:
        """The heights by (element, value, point)."""
        width = count_of(values)
        if len(points) * self.cost < _LONG:
            spread = {name: np.repeat(x, len(points), axis=1) for name, x in values.items()}
            return self.heights(spread, top, np.tile(points, width)).reshape(-1, width, len(points))
        found = np.empty((self.count + 1, width, len(points)))

        def fill(k: int) -> None:  # What depends on the value alone is then computed once.
            found[:, k] = self.heights({name: x[:, [k]] for name, x in values.items()}, top, points)

        side_by_side(fill, range(width))
        return found

    def _totals(self, top: Points) -> Array:
        """The log of the sum and the share cut off. A sum whose terms still rise at the last value is not a number."""
        wanted = np.arange(count_of(top))
        found = np.tile([[np.nan], [1.0]], len(wanted))
        if self.most > MOST_VALUES:
            probes = self._at(np.array([0, _FAR - 1, _FAR, MOST_VALUES - 2, MOST_VALUES - 1]))
            heights = self._table({self.names[0]: probes}, top, wanted)[:-1]
            rising = (heights[:, 2::2] >= np.maximum(heights[:, 1::2], heights[:, :1])) & (heights[:, 2::2] > -np.inf)
            far, beyond = rising[self.lengths > MOST_VALUES].any(axis=0)
            if (far := wanted[far & ~beyond]).size and (self.lengths > MOST_VALUES).all():
                found[:, far] = self._strided(self._at(np.arange(0, MOST_VALUES, _STRIDE)), top, far)
            wanted = wanted[~beyond & (found[1] > 0)]
        for points, _, *rest in self._sums({name: x[:, wanted] for name, x in top.items()}, len(wanted)):
            found[:, wanted[points]] = rest
        return found

    def _strided(self, values: Array, top: Points, points: Array) -> Array:
        """The log of a smooth, wide sum from every few terms; and 0, or 1 where that will not do."""
        found = []
        for some in np.array_split(points, min(len(points), 1 + len(points) * values.size // 2**21)):
            heights = self._table({self.names[0]: values}, top, some)
            mass, totals = shares(heights[:-1], axis=1)
            coarse = mass[:, ::2].sum(axis=1) - mass[:, 1::2].sum(axis=1)
            rough = ~(coarse**2 + mass[:, 0] + mass[:, -1] < _NEGLIGIBLE).all(axis=0)
            found.append([(totals + np.log(_STRIDE)).sum(axis=0) + heights[-1, 0], rough])
        return np.hstack(found)

    @cached_property
    def log_marginal(self) -> Node:
        return apply(pt.add, self.constant, self.by_numpy(lambda top: self._totals(top)[0], self.cost * self.width))

    def error(self, top: Points) -> Array:
        return self._totals(top)[1]

    @property
    def graph(self) -> Node:
        values, valid = self._values(self.width)
        grids = {self.spec.node(name): x.T.reshape(-1, *self.spec.shape(name)) for name, x in values.items()}
        nodes, places = zip(*self.terms, strict=True)
        if self.width <= _MOST_COPIES:
            copies = [substitute(nodes, {x: constant(grid[k]) for x, grid in grids.items()}) for k in range(self.width)]
            stacked = [apply(lambda *x: pt.stack(x), *versions) for versions in zip(*copies, strict=True)]
        else:
            stacked = self._vectorised(nodes, grids)
        heights = by_element(list(zip(stacked, places, strict=True)), self.count, leading=1)

        def total(x: pt.TensorVariable, valid: pt.TensorVariable, rest: pt.TensorVariable) -> pt.TensorVariable:
            return pt.logsumexp(pt.switch(valid, x[:, :-1], -np.inf), axis=0).sum() + x[0, -1] + rest

        return apply(total, heights, valid.T, self.constant)

    def _vectorised(self, nodes: Sequence[Node], grids: dict[Node, Array]) -> list[Node]:
        """The terms with an axis in front that runs over the values."""
        leaves = [*grids, *map(self.spec.node, self.given)]
        structure, arrays = separate(leaves, [nodes], self.spec.evaluate)
        inputs, (outputs,) = structure.build()
        wide = {x: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in inputs[: len(grids)]}
        known = [
            constant(x.reshape(x.shape if y.type.ndim else ()))
            for x, y in zip(arrays, inputs[len(leaves) :], strict=True)
        ]
        known = [*map(constant, grids.values()), *leaves[len(grids) :], *known]
        copy = Importer(dict(zip([wide.get(x, x) for x in inputs], known, strict=True)))
        return [
            copy(pt.atleast_Nd(x, n=node.ndim + 1))
            for x, node in zip(vectorize_graph(outputs, wide), nodes, strict=True)
        ]

    def conditionals(self, top: Points, node: Node) -> Conditionals | None:
        if self.together or node is not self.spec.node(self.names[0]):
            return None
        parts = [(points, mass) for points, mass, *_ in self._sums(top, count_of(top)) if len(points)]
        whole = np.zeros((self.count, parts[-1][1].shape[1], count_of(top)))
        for points, mass in parts:
            whole[:, : mass.shape[1], points] = mass
        return ByMass(self.first, whole)

    def draw(self, top: Points, u: Array) -> Points:
        drawn = {name: np.empty((self.spec.size(name), u.shape[1]), int) for name in self.names}
        repeated = {name: np.broadcast_to(top[name], (len(top[name]), u.shape[1])) for name in self.given}
        for points, mass, *_ in self._sums(repeated, u.shape[1]):
            chosen = (mass[:, :-1].cumsum(axis=1) < u[: self.count, None, points]).sum(axis=1)
            for name, values in self._values(mass.shape[1])[0].items():
                drawn[name][:, points] = np.take_along_axis(values, chosen + 0 * values[:, :1], axis=1)
        return drawn

    def widened(self, top: Points) -> bool:
        """Whether ``graph`` left out some of the sum at these points. If so, it will not the next time."""
        if self.width == min(self.most, MOST_VALUES):
            return False
        masses = (mass.max(axis=(0, 2)) for points, mass, *_ in self._sums(top, count_of(top)) if len(points))
        if (needed := max(int(np.flatnonzero(mass > 1e-9)[-1]) for mass in masses)) < self.width:
            return False
        self.width = int(min(2 * needed, self.most, MOST_VALUES))
        return True
