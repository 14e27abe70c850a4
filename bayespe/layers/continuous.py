"""Independent elements of any density, each integrated by a trapezoid rule about its own mode.

The rule is stretched in the tails, and is made finer and wider until it settles. Unlike Gauss-Hermite rules, each holds
the last one, so the error comes free, and its nodes also give the conditional's CDF.
"""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node
from bayespe.laws.conditionals import ByNodes, Conditionals
from bayespe.laws.joint import Points
from bayespe.layers.layer import NotALayer, count_of
from bayespe.layers.separate import Separate, labelled, shares
from bayespe.model.breakpoints import has_corners
from bayespe.model.problem import Problem
from bayespe.numbers import Array
from bayespe.numerics.line import from_real, log_jacobian, to_real

#: The step and the reach of each rule, in sds before the stretch.
_RULES = ((0.5, 7.0), (0.25, 10.0), (0.125, 14.0), (1 / 32, 14.0))
#: The error of one element's integral at which a rule has settled.
_TOLERANCE = 1e-6
#: Where second modes are sought, in widths of the prior.
_SCAN = 2 * np.sinh(np.linspace(-3, 3, 81))
_FAR_BELOW = 60
_FINEST = 1e-11
_RANGES = {"sigmoid": (0.0, 1.0), "exp": (0.0, np.inf), "softplus": (0.0, np.inf)}


class ContinuousLayer(Separate):
    title = "by quadrature"
    suits_sampler = False

    def __init__(self, problem: Problem, name: str) -> None:
        super().__init__(problem.spec, [name])
        self.name, self.lower, self.upper = name, problem.support.lower[name], problem.support.upper[name]
        self.smooth = not has_corners(problem.spec, self.factors, problem.support.positive)
        # What the data say of each element at the start, as a Normal measurement, is a good guess at any other point.
        start = {name: self.spec.evaluate.point[name].reshape(-1, 1) for name in self.given}
        self._precision = self._pull = np.zeros((self.count, 1))
        (centre, width), (mode, sd) = self._prior(start, 1), self._modes(start, 1, 60)
        informed = sd < 0.99 * width
        self._precision, self._pull = np.where(informed, [sd**-2 - width**-2, mode / sd**2 - centre / width**2], 0)
        # A density that needs a finer rule near the start will need it at many nodes too.
        top = problem.scattered(8)
        errors = self._rule(top, np.arange(8), *self._modes(top, 8), 0)[3]
        self._evaluations = 50 * (1 + 2 * min((errors > _TOLERANCE).any(axis=0).mean(), 0.5))

    @np.errstate(all="ignore")  # Trial points overflow, and then count as zero density.
    def _heights(self, u: Array, top: Points, points: Array) -> tuple[Array, Array]:
        """The log density in u, of shape (element, point, node), and the terms that read no element."""
        x = from_real(u.reshape(self.count, -1), self.lower, self.upper)
        found = self.heights({self.name: x}, top, np.repeat(points, u.shape[2]))
        own = found[:-1] + (
            log_jacobian(x, self.lower, self.upper) if np.isfinite([self.lower, self.upper]).any() else 0
        )
        return np.where(own < np.inf, own, -np.inf).reshape(u.shape), found[-1, :: u.shape[2]]

    @np.errstate(all="ignore")
    def _prior(self, top: Points, count: int) -> tuple[Array, Array]:
        """A rough centre and width in u."""
        parameter, args = self.spec.parameters[self.name], self.spec.prior(self.name).distribution.args
        centre, *width = self.at([parameter.centres[0], *([args["sigma"]] if "sigma" in args else [])], top, count)
        u = np.nan_to_num(to_real(centre, self.lower, self.upper), posinf=0, neginf=0)
        return u, np.broadcast_to(1.0 * width[0] if width and len(width[0]) in (1, self.count) else 1.0, u.shape)

    @np.errstate(all="ignore")
    def _modes(self, top: Points, count: int, rounds: int = 16) -> tuple[Array, Array]:
        """Each element's mode and sd at each point, roughly."""
        centre, width = self._prior(top, count)
        sd = width / np.sqrt(1 + self._precision * width**2)
        return self._climbed(top, centre + sd**2 * (self._pull - self._precision * centre), sd, rounds)

    def _climbed(self, top: Points, u: Array, sd: Array, rounds: int) -> tuple[Array, Array]:
        """The nearest modes and their sds, by parabolas. The starts are overwritten."""
        best, where, todo = np.full(sd.shape, -np.inf), u.copy(), np.arange(u.shape[1])
        for _ in range(rounds):
            here, width = u[:, todo], sd[:, todo]
            left, middle, right = np.moveaxis(
                self._heights(here[..., None] + width[..., None] * [-1, 0, 1], top, todo)[0], 2, 0
            )
            bend, overshot = 2 * middle - left - right, middle < best[:, todo] - 0.5
            usable = np.isfinite(bend)
            ratio = np.where(usable, np.clip(np.where(bend > 0, bend, 1e-9) ** -0.5, 1 / 30, 10), 0.1)
            move = np.where(usable, np.clip((right - left) / np.maximum(2 * bend, 1e-9), -8, 8), 0)
            where[:, todo], best[:, todo] = (
                np.where(overshot, where[:, todo], here),
                np.where(overshot, best[:, todo], middle),
            )
            u[:, todo] = np.where(overshot, (here + where[:, todo]) / 2, here + width * move)
            sd[:, todo] = np.where(overshot, width, width * ratio)
            settled = (width < _FINEST * np.abs(here) / 10) | ~overshot & (np.abs(move) < 1) & (ratio > 0.5) & (
                ratio < 2
            )
            if not len(todo := todo[~(settled | (middle == -np.inf)).all(axis=0)]):
                break
        return u, sd

    @np.errstate(all="ignore")
    def _rule(self, top: Points, points: Array, u: Array, sd: Array, level: int) -> tuple[Array, Array, Array, Array]:
        """The nodes, their shares, and at each point the log of the integral and its error."""
        step, reach = _RULES[level]
        t = np.arange(-reach, reach + step / 2, step)
        nodes = u[:, points, None] + sd[:, points, None] * 2 * np.sinh(t / 2)
        heights, rest = self._heights(nodes, top, points)
        mass, totals = shares(heights + np.log(np.cosh(t / 2)))
        # Every other node alone is off by this. For a smooth density, halving the step at least squares the error.
        coarse = np.abs(mass[..., ::2].sum(axis=2) - mass[..., 1::2].sum(axis=2))
        error = (coarse**2 if self.smooth else coarse) + 3 * (mass[..., 0] + mass[..., -1])
        return nodes, mass, (totals + np.log(step * sd[:, points])).sum(axis=0) + rest, error

    def _integrals(self, top: Points) -> tuple[Array, Array]:
        values, errors = np.full((2, count_of(top)), np.nan)
        for part, own in self.in_parts(top, len(values), 64):
            todo = np.arange(part.stop - part.start)
            u, sd = self._modes(own, len(todo))
            # A conditional narrower than floating point can resolve has no integral to speak of.
            todo = todo[(sd > _FINEST * np.abs(u)).all(axis=0)]
            for level in range(len(_RULES)):
                unsettled = []
                for some in np.array_split(todo, -(-len(todo) * self.count * 4**level // 2**16)) if len(todo) else ():
                    if len(some):
                        _, _, values[part.start + some], error = self._rule(own, some, u, sd, level)
                        errors[part.start + some] = error.sum(axis=0)
                        unsettled.append(some[(error > _TOLERANCE).any(axis=0)])
                todo = np.concatenate([todo[:0], *unsettled])
                # Far below the best point, a rough value will do.
                todo = todo[values[part.start + todo] > np.fmax.reduce(values[: part.stop]) - _FAR_BELOW]
        return values, errors

    @cached_property
    def log_marginal(self) -> Node:
        integral = self.by_numpy(lambda top: self._integrals(top)[0], self._evaluations * self.cost)
        return apply(pt.add, self.constant, integral)

    def error(self, top: Points) -> Array:
        parts = self.in_parts(top, count_of(top), 4 * len(_SCAN))
        return self._integrals(top)[1] + np.concatenate([self._missed(own, p.stop - p.start) for p, own in parts])

    @np.errstate(all="ignore")  # Far out, the densities are zero.
    def _missed(self, top: Points, count: int) -> Array:
        """The relative mass of second modes that would slip between the nodes, found by a scan over the prior."""
        (u, sd), (centre, width), points = self._modes(top, count), self._prior(top, count), np.arange(count)
        grid = centre[..., None] + np.maximum(width, np.abs(u - centre) / 4)[..., None] * _SCAN
        heights = self._heights(grid, top, points)[0]
        peak = (heights[..., 1:-1] > heights[..., :-2]) & (heights[..., 1:-1] > heights[..., 2:])
        peak &= (grid[..., :-2] > (u + 3 * sd)[..., None]) | (grid[..., 2:] < (u - 3 * sd)[..., None])
        if not (has := peak.any(axis=2)).any():
            return np.zeros(count)
        best = np.where(peak, heights[..., 1:-1], -np.inf).argmax(axis=2)[..., None]
        before, start = (np.take_along_axis(grid, best + k, axis=2)[..., 0] for k in (0, 1))
        other, spread = self._climbed(top, np.where(has, start, u), np.where(has, (start - before) / 2, sd), 30)
        rise = np.diff(self._heights(np.stack([u, other], axis=2), top, points)[0], axis=2)[..., 0]
        (step, reach), away = _RULES[0], np.abs(other - u)
        slips = (away > 2 * np.sinh(reach / 2) * sd) | (4 * spread < step * np.hypot(sd, away / 2))
        return np.where(has & slips, np.nan_to_num(np.exp(np.minimum(rise, 30)) * spread / sd), 0).sum(axis=0)

    def _resolved(self, top: Points, count: int) -> tuple[Array, Array]:
        """Values and shares on a rule that is fine enough to interpolate at nearly all the points."""
        points, (u, sd) = np.arange(count), self._modes(top, count)
        for level in range(1, len(_RULES)):
            nodes, mass, _, error = self._rule(top, points, u, sd, level)
            if np.quantile(error.max(axis=0), 0.7) < _TOLERANCE / 100 or mass.size > 2**22:
                break
        with np.errstate(over="ignore"):
            return from_real(nodes, self.lower[..., None], self.upper[..., None]), mass

    def conditionals(self, top: Points, node: Node) -> Conditionals | None:
        """A Deterministic is covered if each of its elements rises or falls with one element of the layer."""
        if not node.free <= {self.name, *self.given} or node.dtype != "float64":
            return None
        try:
            ((_, source),) = labelled(self.spec, self.name, [node])
        except NotALayer:
            return None
        if source.min(initial=0) < 0 or len(source) > 4 * self.count:
            return None
        count = count_of(top)
        x, mass = self._resolved(top, count)
        if node.kind == "Free":
            return ByNodes(x, mass, (self.lower[:, 0], self.upper[:, 0]))
        repeated = {name: np.repeat(top[name], x.shape[2], axis=1) for name in self.given}
        y = self.spec.run([node], repeated | {self.name: x.reshape(self.count, -1)})[0].reshape(-1, *x.shape[1:])
        # Where there is no mass the function may overflow, and takes the nearest value that has some.
        live = mass[source] > 1e-18
        places = np.clip(
            np.arange(x.shape[2]),
            live.argmax(axis=2)[..., None],
            x.shape[2] - 1 - live[..., ::-1].argmax(axis=2)[..., None],
        )
        y = np.take_along_axis(y, places, axis=2)
        falls = y[..., -1:] < y[..., :1]
        y, mass = np.where(falls, y[..., ::-1], y), np.where(falls, mass[source, :, ::-1], mass[source])
        if not (np.diff(y, axis=2) >= 0).all():
            return None
        lower, upper = _RANGES.get(node.kind, (-np.inf, np.inf))
        return ByNodes(y, mass, (np.full(len(y), lower), np.full(len(y), upper)))

    def draw(self, top: Points, u: Array) -> Points:
        drawn = np.empty(u.shape)
        for part, own in self.in_parts(top, u.shape[1], 128):
            # Points that come from a lattice repeat.
            rows = np.vstack([np.zeros(part.stop - part.start), *own.values()])
            _, first, point = np.unique(rows, axis=1, return_index=True, return_inverse=True)
            resolved = self._resolved({name: x[:, first] for name, x in own.items()}, len(first))
            drawn[:, part] = ByNodes(*resolved, (self.lower[:, 0], self.upper[:, 0])).draw(u[:, part], point)
        return {self.name: drawn}
