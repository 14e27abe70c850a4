"""The exact posterior of the few variables on top of a hierarchy, on lattices.

Each continuous coordinate has a lattice of its own, which gives its marginal. The lattices are shifted against each
other, so their disagreement is the error of all that is computed from them.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bayespe.errors import NoExactPosterior
from bayespe.laws.density import Density
from bayespe.laws.joint import Points
from bayespe.numbers import Array
from bayespe.numerics.integrate.lattice import KNOTS, Lattice, TooManyNodes
from bayespe.numerics.line import Line
from bayespe.numerics.optimise.multistart import search
from bayespe.numerics.optimise.newton import Maxima, climb
from bayespe.solvers.coordinates import Coordinates, GroupDensity
from bayespe.solvers.marginal import DEPTH, MARGIN, Marginal
from bayespe.solvers.quadrature import no_density

#: The knots of a bend up to this one are measured before the others.
_FIRST_KNOTS = 8
#: Up to this many combinations of discrete values are all seeds, since a likelihood may be rough in them.
_MOST_SEEDS = 2 * 10**5
#: A slighter shear keeps a peak within the even part of a lattice, however long the tail.
_SLIGHT_SHEAR = 0.15
#: So far below the peak, a log density has too few digits left to climb by.
_ABYSS = 1e8


class Top:
    @np.errstate(all="ignore")  # The searches try points that overflow.
    def __init__(self, density: GroupDensity) -> None:
        self.density, self.continuous = density, np.flatnonzero(~density.discrete).tolist()
        discrete = np.flatnonzero(density.discrete).tolist()
        orders = [[j, *(k for k in self.continuous if k != j), *discrete] for j in self.continuous] or [discrete]
        self.systems = [Coordinates(density, order) for order in orders * (1 + (len(self.continuous) == 1))]
        lengths = (density.upper - density.lower + 1)[0, discrete]
        states = np.zeros((0, len(discrete)))
        if discrete and lengths.prod() <= _MOST_SEEDS:
            states = density.lower[0, discrete] + np.indices(lengths.astype(int)).reshape(len(discrete), -1).T
        modes = density.start
        if self.continuous or not len(states):
            found = search(self.systems[0].surface(jacobian=True), by_mass=True)
            if not len(found.problem):
                raise no_density(density.spec, density.block)
            modes = self.systems[0].constrain(found.maxima.u, found.problem)[0][found.score > found.score[0] - DEPTH]
        self._enumerated = not discrete or bool(len(states))
        self.only_peak = density.points(modes) if len(modes) == 1 and not discrete else None
        self._seeds = np.vstack([modes, np.repeat(modes[:1], len(states), axis=0)])
        self._seeds[len(modes) :, discrete] = states
        self._empty = [self._fitted(number) for number in range(len(self.systems))]
        self.lattices: list[Lattice] = []

    def _fitted(self, number: int) -> Lattice:
        """A lattice with no nodes yet, in the frame of the highest mode."""
        system = self.systems[number]
        u, dim = self._unconstrained(system, self._seeds[:1]), len(system.order) - int(self.density.discrete.sum())
        root = np.eye(dim)
        if dim:
            best = system.surface(jacobian=True).climb(u, np.zeros(1, int))
            u, root = best.u, np.linalg.qr((best.frame[0, :dim] if best.settled[0] else root).T, mode="r").T
        lattice = Lattice(centre=u[0], frame=root * np.sign(np.diag(root)), step=1, offset=number / len(self.systems))
        correlated = np.abs(np.tril(root, -1) / np.diag(root)[:, None]).max(initial=0) > _SLIGHT_SHEAR
        return (
            lattice
            if not correlated
            else replace(lattice, bends=tuple(self._bend(number, lattice, k) for k in range(dim - 1)))
        )

    def _bend(self, number: int, lattice: Lattice, axis: int) -> Array:
        """Where the later coordinates peak along an axis. In a long tail they leave the straight line."""
        moves, middle = lattice.along(axis, KNOTS), len(KNOTS) // 2
        u = np.tile(lattice.centre, (len(KNOTS), 1))
        u[:, axis] += moves[:, axis]
        offsets, heights = np.full(moves.shape, np.nan), np.full(len(KNOTS), -np.inf)
        knots = np.flatnonzero(np.abs(KNOTS) <= _FIRST_KNOTS)
        while len(knots):  # A farther knot is only visited while the tail matters.
            found = self.peaks(number, lattice, axis, u[knots], moves[knots])
            heights[knots], usable = found.value, found.settled | (knots == middle)
            offsets[knots[usable]] = (found.u - lattice.centre)[usable, : lattice.dim]
            knots = knots[(np.abs(KNOTS[knots]) >= _FIRST_KNOTS) & (found.value > heights.max() - DEPTH - MARGIN)]
            knots = knots + np.sign(knots - middle)
            knots = knots[(knots >= 0) & (knots < len(KNOTS))]
        for outward in (range(middle + 1, len(KNOTS)), range(middle - 1, -1, -1)):
            for knot in (knot for knot in outward if np.isnan(offsets[knot]).any()):
                offsets[knot] = offsets[knot - outward.step]
        return offsets

    def peaks(self, number: int, lattice: Lattice, axis: int, u: Array, moves: Array) -> Maxima:
        """The highest points over the coordinates after an axis, climbing from u or from u moved in those."""
        rest, limits = slice(axis + 1, lattice.dim), [x.repeat(len(u), axis=0) for x in self.systems[number].limits]
        inside = (u[:, axis] >= limits[0][:, axis]) & (u[:, axis] <= limits[1][:, axis])
        starts = np.array([u, u])
        starts[1][:, rest] += moves[:, rest]
        starts = np.clip(starts, *limits)
        heights = self.height(number, starts.reshape(2 * len(u), -1)).reshape(2, -1)
        u = starts[heights.argmax(axis=0), np.arange(len(u))]
        if rest.start == rest.stop:
            return Maxima(u, heights[0], np.zeros((len(u), 0, 0)), inside & np.isfinite(heights[0]))

        def height(v: Array, row: Array) -> Array:
            points = u[row]
            points[:, rest] = v
            return self.height(number, points)

        frames = np.repeat(lattice.frame[None, rest, rest], len(u), axis=0)
        ends, together = (limits[0][:, rest], limits[1][:, rest]), np.zeros(len(u), int)
        found = climb(height, u[:, rest], frames, ends, rounds=12, rivals=together, margin=_ABYSS)
        u[:, rest] = found.u
        return replace(found, u=u, settled=found.settled & inside & np.isfinite(found.value))

    @staticmethod
    def _unconstrained(system: Coordinates, x: Array) -> Array:
        return np.nan_to_num(system.unconstrain(x, np.zeros(len(x), int)), posinf=30, neginf=-30)

    def height(self, number: int, u: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.systems[number].height(u, np.zeros(len(u), int))

    def points(self, number: int, u: Array) -> Points:
        with np.errstate(all="ignore"):
            return self.density.points(self.systems[number].constrain(u, np.zeros(len(u), int))[0])

    def lay(self, step: float, most: float) -> None:
        """Lay out the lattices with a given step, in sds."""
        self.lattices = []
        for number, system in enumerate(self.systems):
            empty = replace(self._empty[number], step=step)
            with np.errstate(all="ignore"):
                seeds = self._unconstrained(system, self._seeds)
            try:
                limits = system.limits[0][0], system.limits[1][0]
                lattice = empty.grown(lambda u, n=number: self.height(n, u), seeds, limits, DEPTH, most)  # type: ignore[misc]
            except TooManyNodes:
                raise NoExactPosterior(f"quadrature for {self.density.block} would take too long") from None
            if not len(lattice.logs):
                raise no_density(self.density.spec, self.density.block)
            if not self._enumerated and self._has_holes(number, lattice):
                raise NoExactPosterior(f"the values that {self.density.block} can take may not be next to each other")
            self.lattices.append(lattice)
        self.__dict__.pop("_marginals", None)

    def _has_holes(self, number: int, lattice: Lattice) -> bool:
        """Whether a step in a discrete coordinate meets zero density, as under a fixed sum. A lattice stops there."""
        steps, (floor, ceiling) = np.eye(len(lattice.centre))[lattice.dim :], self.systems[number].limits
        heavy = lattice.place(lattice.index[np.argsort(-lattice.logs)[:64]])[0]
        beside = (heavy[:, None] + np.vstack([steps, -steps])).reshape(-1, heavy.shape[1])
        return bool(np.isinf(self.height(number, beside[((beside >= floor) & (beside <= ceiling)).all(axis=1)])).any())

    @property
    def log_total(self) -> float:
        return float(np.mean([lattice.log_total for lattice in self.lattices]))

    def nodes(self, number: int, chosen: Array | slice = slice(None)) -> Points:
        lattice = self.lattices[number]
        return self.points(number, lattice.place(lattice.index[chosen])[0])

    def disagreement(self) -> float:
        """Between the lattices, in the integral and in bounded functions of the coordinates."""
        centre, frame = self._empty[0].centre, self._empty[0].frame
        found = []
        for number, lattice in enumerate(self.lattices):
            x = np.vstack(list(self.nodes(number).values())).T
            with np.errstate(all="ignore"):
                u = self._unconstrained(self.systems[0], x)[:, : len(frame)]
            z = np.tanh((u - centre[: len(frame)]) / np.linalg.norm(frame, axis=1) / 3)
            found.append([lattice.log_total, *(3 * lattice.weights @ z), *(3 * lattice.weights @ z**2)])
        return float(np.ptp(found, axis=0).max() / 2)

    @cached_property
    def _marginals(self) -> list[Marginal]:
        return [
            Marginal(self.systems[k], self.lattices[k], partial(self.peaks, k, self.lattices[k], 0))
            for k in range(len(self.continuous))
        ]

    def interpolation_error(self) -> float:
        return max((marginal.error for marginal in self._marginals), default=0.0)

    def far_points(self) -> tuple[list[Points], Array]:
        """Points in the tails beyond the lattices, with rough weights."""
        parts = [(self.points(k, u), weights) for k, m in enumerate(self._marginals) for u, weights in m.far if len(u)]
        return [points for points, _ in parts], np.concatenate([np.zeros(0), *(weights for _, weights in parts)])

    def laws(self, error: float) -> list[Density]:
        """The marginal of each coordinate."""
        density, found = self.density, {}
        for j, marginal in zip(self.continuous, self._marginals, strict=True):
            found[j] = Density(marginal.table.line, marginal.table, error + marginal.error)
        for axis, j in enumerate(np.flatnonzero(density.discrete).tolist(), self.lattices[0].dim):
            found[j] = _discrete(*self.lattices[0].slices(axis), error)
        return [found[j] for j in range(density.dim)]


def _discrete(values: Array, shares: Array, error: float) -> Density:
    logs, (lower, upper) = np.log(shares + 1e-300), values[[0, -1], None] * 1.0
    hints = values[None, np.argsort(-shares)[:64]] * 1.0
    return Density(
        Line(curve=lambda x, _: logs[(x - lower).astype(int)], lower=lower, upper=upper, discrete=True, hints=hints),
        error=error,
    )
