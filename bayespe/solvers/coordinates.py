"""The density of small groups of parameters, and coordinates in which their support is all of space."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from bayespe.compile.sums import Sums
from bayespe.errors import NoExactPosterior
from bayespe.graph.nodes import varying
from bayespe.graph.operations import GAMMALN_LIMIT
from bayespe.laws.joint import Points
from bayespe.model.blocks import Block, Groups
from bayespe.model.breakpoints import find_breakpoints, has_corners
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array
from bayespe.numerics.line import FAR, LARGEST_COUNT, Line, finite_or, from_real, inside, log_jacobian, ranks, to_real
from bayespe.numerics.optimise.multistart import Surface


@np.errstate(all="ignore")
def trusted_range(spec: Spec, support: Support, block: Block, name: str) -> tuple[Array, Array]:
    """How far a variable can go before log-gamma terms lose their digits."""
    lower, upper = support.lower[name].reshape(-1, 1), support.upper[name].reshape(-1, 1)
    floor, ceiling = inside(lower, upper)
    nodes = [n.args[0] for n in varying(f.logp for f in block.factors) if n.kind == "gammaln" and name in n.free]
    if nodes:
        steps = np.concatenate([np.arange(1.0, 32), np.geomspace(32, 1e13, 24)])
        x = np.clip(from_real(np.concatenate([-steps[::-1], [0], steps]), lower, upper), floor, ceiling)
        whole = np.rint(x).clip(-LARGEST_COUNT, LARGEST_COUNT).astype(int) if spec.parameters[name].discrete else x
        sizes = spec.run(
            nodes, {name: whole}, lambda outputs: [sum(y.reshape(-1, y.shape[-1]).max(axis=0) for y in outputs)]
        )
        size = sizes[0].max(axis=0)
        fine = np.flatnonzero(size < max(GAMMALN_LIMIT / 100, 4 * np.nanmin(size)))
        # A density that is a number beyond the limit has taken a limiting form, as PyMC's NegativeBinomial does.
        if len(beyond := np.flatnonzero(size > 2 * len(nodes) * GAMMALN_LIMIT)):
            nearest = beyond[size[beyond].argmin()]
            if np.isfinite(spec.logp({name: whole[:, [nearest]]}, block.factors)[0]):
                fine = np.arange(len(size))
        if len(fine) > 1:
            floor = x[:, fine[:1]] if fine[0] > 0 else floor
            ceiling = x[:, fine[-1:]] if fine[-1] < x.shape[1] - 1 else ceiling
    return floor[:, 0], ceiling[:, 0]


class GroupDensity:
    """The log density of each problem: one group of elements under one data set.

    Arrays have a row for each problem and a column for each coordinate.
    """

    def __init__(self, spec: Spec, support: Support, block: Block, groups: Groups, budget: float = np.inf) -> None:
        self.spec, self.block, self.groups, self.names, self.budget = spec, block, groups, groups.names, budget
        count, self.dim = groups.elements.shape
        self.size = count * spec.batch
        #: The row of each coordinate within its variable's flat elements and data sets.
        self.rows = (groups.elements[:, None] * spec.batch + np.arange(spec.batch)[:, None]).reshape(
            self.size, self.dim
        )
        self.terms = Sums(spec, list(dict.fromkeys(self.names)), groups.terms, count)
        self.cost = self.terms.program.cost
        self.discrete = np.array([spec.parameters[name].discrete for name in self.names])
        self.lower, self.upper = self.columns(support.lower), self.columns(support.upper)
        ranges = {name: trusted_range(spec, support, block, name) for name in set(self.names)}
        self.floor, self.ceiling = (
            self.columns({name: ends[side] for name, ends in ranges.items()}) for side in (0, 1)
        )
        for end, bound, tighter in ((self.floor, self.lower, np.maximum), (self.ceiling, self.upper, np.minimum)):
            end[:, self.discrete] = tighter(np.rint(end), bound).clip(-LARGEST_COUNT, LARGEST_COUNT)[:, self.discrete]
        self.start = self.columns(
            {n: np.broadcast_to(spec.evaluate.point[n], (*spec.shape(n), spec.batch)) for n in ranges}
        )
        self._starts = {name: spec.evaluate.point[name][..., :1].reshape(-1, 1) for name in ranges}
        marks = find_breakpoints(spec, list(ranges), block.factors)
        self.spots, self.kinks = (
            [table[name][rows] for name, rows in zip(self.names, self.rows.T, strict=True)]
            for table in (marks.spots, marks.kinks)
        )
        self.kinks = [
            np.where((k > lo[:, None]) & (k < hi[:, None]), k, np.nan)
            for k, lo, hi in zip(self.kinks, self.lower.T, self.upper.T, strict=True)
        ]
        self.smooth = not has_corners(spec, block.factors, support.positive)
        place = {element: j for j, element in enumerate(zip(self.names, groups.elements[0].tolist(), strict=True))}
        self.pairs = [
            (place[a], place[b]) for a, b in sorted(support.ordered) if a in place and b in place and count == 1
        ]
        self.sums = sum_constraints(spec, self.names)

    def columns(self, arrays: Mapping[str, Array]) -> Array:
        """Each coordinate's entries of arrays that are given by variable."""
        return np.stack(
            [np.ravel(arrays[name])[rows] for name, rows in zip(self.names, self.rows.T, strict=True)], axis=1
        ).astype(float)

    def __call__(self, x: Array, problem: Array) -> Array:
        if not len(x):
            return np.zeros(0)
        batch, single = self.spec.batch, len(self.groups.elements) == 1
        group: Array | int
        column: Array | slice
        if single:
            group, column, data_sets = 0, slice(None), problem
        else:
            group, column = problem // batch, ranks(problem, self.size) * batch + problem % batch
            data_sets = np.arange((column.max() // batch + 1) * batch) % batch
        self.budget -= len(data_sets) * self.cost
        if self.budget < 0:
            raise NoExactPosterior(f"quadrature for {self.block} would take too long")
        values = {name: start.repeat(len(data_sets), axis=1) for name, start in self._starts.items()}
        for j, name in enumerate(self.names):
            values[name][self.groups.elements[group, j], column] = x[:, j]
        return np.fmax(self.terms(values, data_sets)[group, column], -np.inf)

    def points(self, x: Array) -> Points:
        """Rows of coordinates by variable, for a density of one group."""
        names = np.array(self.names)
        return {name: x[:, names == name].T for name in dict.fromkeys(self.names)}

    def line(self, density: int) -> Line:
        """The density of groups of one coordinate."""
        return Line(
            curve=lambda x, problem: self(x[:, None], problem),
            lower=self.lower[:, 0],
            upper=self.upper[:, 0],
            reach=(self.floor[:, 0], self.ceiling[:, 0]),
            discrete=bool(self.discrete[0]),
            hints=self.spots[0],
            kinks=self.kinks[0],
            density=density,
        )


def sum_constraints(spec: Spec, names: Sequence[str]) -> list[tuple[list[int], float]]:
    """The sets of coordinates whose sum is fixed, with that sum."""
    sums = []
    for name in dict.fromkeys(names):
        if (constraint := spec.parameters[name].constraint) in ("simplex", "zero_sum"):
            rows = np.flatnonzero(np.array(names) == name).reshape(-1, spec.shape(name)[-1])
            sums += [(row.tolist(), float(constraint == "simplex")) for row in rows]
    return sums


def has_coordinates(spec: Spec, name: str) -> bool:
    constraint = spec.parameters[name].constraint
    return constraint != "other" and (constraint != "zero_sum" or len(spec.shape(name)) == 1)


class Coordinates:
    """Takes the coordinates in an order, each bounded given those before it. The last of a fixed sum follows."""

    def __init__(self, density: GroupDensity, order: Sequence[int]) -> None:
        self.density = density
        self._fixed = [(max(members, key=list(order).index), members, value) for members, value in density.sums]
        self.order = [j for j in order if j not in [last for last, _, _ in self._fixed]]
        # PyMC's density of a zero-sum vector is with respect to length within the plane.
        self._constant = float(sum(np.log(len(members)) / 2 for members, value in density.sums if value == 0))

    def bounds(self, step: int, x: Array, problem: Array) -> tuple[Array, Array]:
        """The bounds of the coordinate at this step, given the earlier ones in ``x``."""
        density, j, known = self.density, self.order[step], self.order[:step]
        lower, upper = density.lower[problem, j], density.upper[problem, j]
        for small, large in density.pairs:
            if j == large:
                lower = np.maximum(lower, x[:, small] if small in known else density.lower[problem, small])
            if j == small:
                upper = np.minimum(upper, x[:, large] if large in known else density.upper[problem, large])
        for members, value in density.sums:
            if j in members and value:
                upper = np.minimum(upper, value - x[:, [k for k in members if k in known]].sum(axis=1))
        return lower, upper

    def constrain(self, u: Array, problem: Array, known: Array | None = None) -> tuple[Array, Array]:
        """The point and the log Jacobian, where ``u`` holds the last steps and ``known`` the coordinates before."""
        x = np.zeros((len(u), self.density.dim)) if known is None else known.copy()
        jacobian = np.full(len(u), self._constant)
        problem = problem if self.density.size > 1 else problem[:1]  # Its bounds then broadcast.
        for column, step in zip(u.T, range(len(self.order) - u.shape[1], len(self.order)), strict=True):
            j, (lower, upper) = self.order[step], self.bounds(step, x, problem)
            if self.density.discrete[j]:
                x[:, j] = np.rint(column).clip(lower, upper).clip(-LARGEST_COUNT, LARGEST_COUNT)
            else:
                x[:, j] = from_real(column, lower, upper)
                jacobian += log_jacobian(x[:, j], lower, upper)
        for last, members, value in self._fixed:
            x[:, last] = 0
            x[:, last] = np.maximum(value - x[:, members].sum(axis=1), 0 if value else -np.inf)
        return x, jacobian

    def unconstrain(self, x: Array, problem: Array) -> Array:
        columns = [
            x[:, j] if self.density.discrete[j] else to_real(x[:, j], *self.bounds(step, x, problem))
            for step, j in enumerate(self.order)
        ]
        return np.stack(columns, axis=1)

    def height(self, u: Array, problem: Array, known: Array | None = None) -> Array:
        """The log density with respect to ``u``."""
        x, jacobian = self.constrain(u, problem, known)
        return finite_or(self.density(x, problem) + jacobian, -np.inf)

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        density, ends = self.density, np.array([self.density.floor, self.density.ceiling])
        tied = {j for pair in density.pairs for j in pair} | {j for m, value in density.sums for j in m if value}
        with np.errstate(divide="ignore", invalid="ignore"):  # A discrete end is its bound.
            floor, ceiling = np.where(density.discrete, ends, to_real(ends, density.lower, density.upper))
        for step, j in enumerate(self.order):
            if j in tied and not density.discrete[j]:
                below, above = np.isfinite(self.bounds(step, density.start, np.arange(density.size)))
                floor[:, j] = np.where(below | above, -200, -FAR)
                ceiling[:, j] = np.where(below & above, 32, -floor[:, j])
        return floor[:, self.order], ceiling[:, self.order]

    @np.errstate(all="ignore")
    def surface(self, jacobian: bool) -> Surface:
        density, problems = self.density, np.arange(self.density.size)

        def marks(tables: list[Array]) -> list[Array]:
            lower, upper = density.lower.T[..., None], density.upper.T[..., None]
            return [tables[j] if density.discrete[j] else to_real(tables[j], lower[j], upper[j]) for j in self.order]

        def declared(u: Array, problem: Array) -> Array:
            return self.constrain(u, problem)[0]

        return Surface(
            height=self.height if jacobian else lambda u, problem: density(declared(u, problem), problem),
            declared=declared,
            start=finite_or(self.unconstrain(density.start, problems), 0),
            limits=self.limits,
            discrete=density.discrete[self.order],
            spots=marks(density.spots),
            kinks=marks(density.kinks),
            cost=density.cost / len(density.groups.elements),
        )
