"""The exact posterior of the few variables on top of a hierarchy, on lattices.

Each continuous coordinate has a lattice of its own, which gives its marginal. The lattices are shifted against each
other, so their disagreement is the error of all that is computed from them.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy

from bayespe.conjugate.scalars import improper
from bayespe.errors import NoExactPosterior
from bayespe.laws.density import Density
from bayespe.laws.joint import Points
from bayespe.numbers import Array
from bayespe.numerics.integrate.lattice import KNOTS, Lattice, TooManyNodes
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.line import Line, from_real, log_jacobian, to_real
from bayespe.numerics.optimise.multistart import search
from bayespe.numerics.optimise.newton import Maxima, climb
from bayespe.solvers.coordinates import Coordinates, GroupDensity
from bayespe.solvers.quadrature import no_density

#: In logs, how far below its peak the density is followed, and how much of that a slice needs to be whole.
_DEPTH, _MARGIN = 20.0, 5.0
#: Steps beyond the lattice, in the logarithm of a coordinate, at which its tail is measured.
_PROBES = np.array([0.0, 1, 2, 4, 8, 16, 24])
#: The probes up to the first number, and the knots of a bend up to the second, are measured before the others.
_FIRST_PROBES, _FIRST_KNOTS = 2, 8
#: Nearer ones, as shares of the way to the next slice, for a tail that falls off a cliff between two slices.
_NEAR = np.array([0.15, 0.3, 0.5, 0.75])
#: Up to this many combinations of discrete values are all seeds, since a likelihood may be rough in them.
_MOST_SEEDS = 2 * 10**5
#: A tail that falls faster than this power of a coordinate has every moment that matters, and is not measured far out.
_STEEP = 25
#: A slighter shear keeps a peak within the even part of a lattice, however long the tail.
_SLIGHT_SHEAR = 0.15
#: So far below the peak, a log density has too few digits left to climb by.
_ABYSS = 1e8


#: Distances and log densities along one tail, and its points with their weights.
type _Tail = tuple[Array, Array, tuple[Array, Array]]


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
            modes = self.systems[0].constrain(found.maxima.u, found.problem)[0][found.score > found.score[0] - _DEPTH]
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
            knots = knots[(np.abs(KNOTS[knots]) >= _FIRST_KNOTS) & (found.value > heights.max() - _DEPTH - _MARGIN)]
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
                lattice = empty.grown(lambda u, n=number: self.height(n, u), seeds, limits, _DEPTH, most)  # type: ignore[misc]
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
    def _marginals(self) -> list["_Marginal"]:
        return [_Marginal(self, number) for number in range(len(self.continuous))]

    def interpolation_error(self) -> float:
        return max((marginal.error for marginal in self._marginals), default=0.0)

    def far_points(self) -> tuple[list[Points], Array]:
        """Points in the tails beyond the lattices, with rough weights."""
        parts = [(self.points(m.number, u), weights) for m in self._marginals for u, weights in m.far if len(u)]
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


def _is_cliff(probes: Array, found: Maxima) -> bool:
    return len(probes) > 1 and bool(found.settled.all() and np.diff(found.value)[-1] < -_STEEP * np.diff(probes)[-1])


class _Marginal:
    """A spline through the log sums of one lattice's slices, continued by Laplace's method far into each tail."""

    @np.errstate(all="ignore")
    def __init__(self, top: Top, number: int) -> None:
        self.top, self.number, self.lattice = top, number, top.lattices[number]
        lattice, j = self.lattice, top.systems[number].order[0]
        self.bounds = top.systems[number].bounds(0, top.density.start, np.zeros(1, int))
        places, shares = lattice.slices(0)
        peaks = np.full(len(places), -np.inf)
        np.maximum.at(peaks, lattice.index[:, 0] - places[0], lattice.logs)
        whole = peaks > lattice.logs.max() - _DEPTH + _MARGIN * (lattice.index.shape[1] > 1) - 3 * (
            lattice.index.shape[1] == 1
        )
        if whole.sum() < 8:
            whole = peaks > np.sort(peaks)[-9:][0]
        places, logs = places[whole], np.log(shares[whole])
        if len(places) < 6:
            raise NoExactPosterior(f"the density of '{top.density.names[j]}' is too rough for quadrature")
        self._spline, other = (
            scipy.interpolate.make_interp_spline(places, logs, k) for k in (min(7, len(places) - 1) - 1 | 1, 5)
        )
        if len(places) < 8:
            other = scipy.interpolate.make_interp_spline(places, logs, 3)
        fine = np.linspace(places[0], places[-1], 4 * (places[-1] - places[0]) + 1)
        self.error = float(np.abs(np.cumsum(np.exp(self._spline(fine)) - np.exp(other(fine)))).max() / 4)
        self.ends = self._u(places[[0, -1]])
        self._hints = self._u(places[np.argsort(-logs)[:9]])
        tails = self._measured_tails(places[[0, -1]])
        self._tails, self.far = [tail[:2] for tail in tails], [tail[2] for tail in tails]
        self._curved = [scipy.interpolate.PchipInterpolator(*tail) for tail in self._tails]
        self.table = tabulate(self.line, 1e-8)
        for _, side in np.argwhere(self.table.diverges)[:1]:
            raise improper(top.density.names[j], f"{self.bounds[side][0]:g}")
        # The slices add up to 1. What the curve has more or less lies in a tail, where it weighs on the sd tenfold.
        self.error += 10 * abs(float(self.table.log_total[0]))

    def _u(self, places: Array) -> Array:
        index = np.zeros((len(places), self.lattice.index.shape[1]))
        index[:, 0] = places
        return self.lattice.place(index)[0][:, 0]

    def _body(self, u: Array) -> Array:
        """The log density of the unconstrained coordinate."""
        lattice = self.lattice
        line = replace(lattice, centre=lattice.centre[:1], frame=lattice.frame[:1, :1], bends=())
        places = line.position(u[:, None])
        return self._spline(places[:, 0]) - line.place(places)[1]

    def _beyond(self, side: int, u: Array) -> Array:
        """The distance past an end of the lattice, on a scale on which a power's logarithm is straight."""
        end, centre = self.ends[(side + 1) // 2], self.lattice.centre[0]
        return side * (u - end) if np.isfinite(self.bounds).any() else np.log((u - centre) / (end - centre))

    def _outward(self, side: int, distance: Array) -> Array:
        end, centre = self.ends[(side + 1) // 2], self.lattice.centre[0]
        return end + side * distance if np.isfinite(self.bounds).any() else centre + (end - centre) * np.exp(distance)

    def _measured_tails(self, places: Array) -> list[_Tail]:
        """The far probes are climbed only on a side where the near ones do not show a cliff."""
        straight, probes, u, moves = zip(*map(self._probes, (-1, 1), places), strict=True)

        def climbed(wanted: list[Array]) -> list[Maxima]:  # Both sides go as one, since each step has its overhead.
            starts = (np.concatenate([x[own] for x, own in zip(both, wanted, strict=True)]) for both in (u, moves))
            found = self.top.peaks(self.number, self.lattice, 0, *starts)
            return [found[own] for own in np.split(np.arange(len(found.u)), [wanted[0].sum()])]

        if not any(map(len, probes)):
            return list(straight)
        parts = climbed(near := [x <= _FIRST_PROBES for x in probes])
        far = [~own & (not _is_cliff(x[own], part)) for x, own, part in zip(probes, near, parts, strict=True)]
        if any(map(np.any, far)):
            parts = list(map(Maxima.join, zip(parts, climbed(far), strict=True)))
        return [self._tail(2 * k - 1, straight[k], probes[k][: len(parts[k].u)], parts[k]) for k in (0, 1)]

    def _probes(self, side: int, place: int) -> tuple[_Tail, Array, Array, Array]:
        """The tail if it runs straight on; and the distances at which to measure it, with starts for ``peaks``."""
        lattice, inner = self.lattice, self._u(np.array([place - side]))
        before, last = self._body(np.append(inner, self.ends[(side + 1) // 2]))
        slope = (before - last) / self._beyond(side, inner)[0]
        straight = _PROBES[[0, -1]], last + slope * _PROBES[[0, -1]], (np.zeros((0, 0)), np.zeros(0))
        if slope < -_STEEP and self._spline(place) < _MARGIN - _DEPTH + 2:
            return straight, np.zeros(0), (none := np.zeros((0, len(lattice.centre)))), none
        gap = min(self._beyond(side, self._u(np.array([place + side])))[0], 1)
        own, probes = (
            np.flatnonzero(lattice.index[:, 0] == place),
            np.sort([*(_PROBES if slope > -_STEEP else [0, gap]), *(gap * _NEAR)]),
        )
        u = np.repeat(lattice.place(lattice.index[own[[lattice.logs[own].argmax()]]])[0], len(probes), axis=0)
        along = self._outward(side, probes)
        moves = np.outer(along - u[:, 0], lattice.frame[:, 0] / lattice.frame[0, 0])
        u[:, 0] = along
        return straight, probes, u, moves

    def _tail(self, side: int, straight: _Tail, probes: Array, found: Maxima) -> _Tail:
        lattice, last, along = self.lattice, straight[1][0], self._outward(side, probes)
        u, logs, kept = (
            found.u,
            found.value + np.linalg.slogdet(found.frame)[1],
            np.logical_and.accumulate(found.settled),
        )
        if kept.sum() < 2:
            return straight
        distances, logs = probes[kept], (logs - logs[0] + last)[kept]
        # The weights need only show whether a moment dies away, so each stands for a unit of distance.
        weights = np.exp(
            logs + (0 if np.isfinite(self.bounds).any() else np.log(np.abs(along[kept] - lattice.centre[0])))
        )
        slope = (logs[-1] - logs[-2]) / (distances[-1] - distances[-2])
        # Whole powers are the common ones, and on them turns whether a moment exists.
        further = logs[-1] + 30 * (round(slope) if abs(slope - round(slope)) < 0.005 else slope)
        far = distances >= 1
        return np.append(distances, distances[-1] + 30), np.append(logs, further), (u[kept][far], weights[far])

    @np.errstate(all="ignore")  # At the bounds.
    def _curve(self, x: Array, _: Array) -> Array:
        u = to_real(x, *self.bounds)
        logs = self._body(np.clip(u, *self.ends))
        for side, end, (distances, tail), curved in zip((-1, 1), self.ends, self._tails, self._curved, strict=True):
            if (outside := side * (u - end) > 0).any():
                distance = self._beyond(side, u[outside])
                logs[outside] = np.where(
                    distance < distances[-2], curved(distance), np.interp(distance, distances, tail)
                )
        return logs - log_jacobian(x, *self.bounds)

    @property
    @np.errstate(all="ignore")
    def line(self) -> Line:
        lower, upper = self.bounds
        reach = [
            from_real(self._outward(side, tail[0][-1:]), lower, upper)
            for side, tail in zip((-1, 1), self._tails, strict=True)
        ]
        hints, kinks = (from_real(u[None], lower, upper) for u in (self._hints, self.ends))
        return Line(curve=self._curve, lower=lower, upper=upper, reach=(reach[0], reach[1]), hints=hints, kinks=kinks)
