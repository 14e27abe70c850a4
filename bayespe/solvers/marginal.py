"""The marginal of a lattice's first coordinate: a spline through the log sums of its slices, continued by Laplace's
method far into each tail."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from bayespe.conjugate.scalars import improper
from bayespe.errors import NoExactPosterior
from bayespe.numbers import Array
from bayespe.numerics.integrate.lattice import Lattice
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.line import Line, from_real, log_jacobian, to_real
from bayespe.numerics.optimise.newton import Maxima
from bayespe.solvers.coordinates import Coordinates

#: In logs, how far below its peak the density is followed, and how much of that a slice needs to be whole.
DEPTH, MARGIN = 20.0, 5.0
#: Steps beyond the lattice, in the logarithm of a coordinate, at which its tail is measured.
_PROBES = np.array([0.0, 1, 2, 4, 8, 16, 24])
#: The probes up to this one are measured before the others.
_FIRST_PROBES = 2
#: Nearer ones, as shares of the way to the next slice, for a tail that falls off a cliff between two slices.
_NEAR = np.array([0.15, 0.3, 0.5, 0.75])
#: A tail that falls faster than this power of a coordinate has every moment that matters, and is not measured far out.
_STEEP = 25

#: Distances and log densities along one tail, and its points with their weights.
type _Tail = tuple[Array, Array, tuple[Array, Array]]


def _is_cliff(probes: Array, found: Maxima) -> bool:
    return len(probes) > 1 and bool(found.settled.all() and np.diff(found.value)[-1] < -_STEEP * np.diff(probes)[-1])


class Marginal:
    """``peaks(u, moves)`` climbs over the later coordinates, from each point or from that point moved."""

    @np.errstate(all="ignore")
    def __init__(self, system: Coordinates, lattice: Lattice, peaks: Callable[[Array, Array], Maxima]) -> None:
        self.lattice, self._peaks, name = lattice, peaks, system.density.names[system.order[0]]
        self.bounds = system.bounds(0, system.density.start, np.zeros(1, int))
        places, shares = lattice.slices(0)
        highest = np.full(len(places), -np.inf)
        np.maximum.at(highest, lattice.index[:, 0] - places[0], lattice.logs)
        whole = highest > lattice.logs.max() - DEPTH + MARGIN * (lattice.index.shape[1] > 1) - 3 * (
            lattice.index.shape[1] == 1
        )
        if whole.sum() < 8:
            whole = highest > np.sort(highest)[-9:][0]
        places, logs = places[whole], np.log(shares[whole])
        if len(places) < 6:
            raise NoExactPosterior(f"the density of '{name}' is too rough for quadrature")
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
            raise improper(name, f"{self.bounds[side][0]:g}")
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
            found = self._peaks(*starts)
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
        if slope < -_STEEP and self._spline(place) < MARGIN - DEPTH + 2:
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
