"""Exact posteriors of groups of up to three parameters, whatever their density.

Each coordinate's marginal is an adaptive integral of an integral over the others. The inner one is tried on a
trapezoid grid fitted to the conditional density, and is itself adaptive where that does not converge. Every
coordinate thus gives the evidence by a route of its own, and their disagreement enters the error.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayespe.conjugate.scalars import improper
from bayespe.errors import ModelError, NoExactPosterior
from bayespe.laws.density import Density
from bayespe.model.blocks import Block
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.model.support import blame
from bayespe.numbers import Array
from bayespe.numerics.integrate.density_table import DensityTable
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.integrate.trapezoid import LEVELS, TrapezoidRules
from bayespe.numerics.line import Line, from_real, log_jacobian, padded, to_real
from bayespe.numerics.optimise.multistart import RankedMaxima, search
from bayespe.numerics.optimise.newton import Height, Maxima, climb
from bayespe.solvers.coordinates import Coordinates, GroupDensity

MOST_DIMENSIONS = 3
#: Quadrature whose relative error is larger is refused.
ACCURACY = 1e-5
MAYBE_IMPROPER = ("Flat", "HalfFlat", "CustomDist")
_MOST_MODES = 6
_SIGMAS = np.array([-6.0, -3.0, -1.2, 0.0, 1.2, 3.0, 6.0])


@dataclass(frozen=True, slots=True)
class Effort:
    """How far quadrature goes. ``budget`` counts array elements, of which a core does about 5e8 a second."""

    dimensions: int
    budget: float
    tolerance: float
    #: Whether to scan finely for modes, where the groups are few.
    thorough: bool = True
    #: Whether to integrate fixed effects out too. Not worth it where a sampler is going to run anyway.
    fixed_effects: bool = False


FULL = Effort(MOST_DIMENSIONS, 6e10, 1e-7, fixed_effects=True)
#: Enough to judge a sampler by.
QUICK = Effort(2, 1e9, 1e-5)
#: For another sampler's draws, which may be poorer than ours.
BESIDE_GIVEN = Effort(2, 1e9, 1e-5, fixed_effects=True)
#: For a third dimension, where the chains leave doubt: some ten seconds.
SECOND_OPINION = Effort(MOST_DIMENSIONS, 6e9, 1e-5, fixed_effects=True)
#: For batches of data sets, each of which must get the same treatment whatever it is batched with.
MANY = Effort(2, 6e11, 1e-6, thorough=False)


def no_density(spec: Spec, block: Block) -> ModelError:
    """The error for a block in which no point with a positive density was found."""
    for factor in (factor for factor in block.factors if factor.role == "data"):
        if factor.value is not None and (bad := ~(spec.evaluate(factor.logp) > -np.inf)).any():
            return blame(spec, factor, bad, f"which has zero density at every value of {block} that was tried")
    return ModelError(
        f"The density is zero or NaN at every value of {block} that was tried. Check the data, or give an initval."
    )


def may_be_improper(factor: Factor) -> bool:
    return factor.role == "potential" or factor.distribution.family in MAYBE_IMPROPER


def _vetted(density: GroupDensity, j: int, table: DensityTable, accuracy: float) -> DensityTable:
    for problem, side in np.argwhere(table.diverges)[:1]:
        raise improper(density.names[j], f"{(table.line.lower, table.line.upper)[side][problem]:g}")
    if not np.isfinite(table.log_total).all():
        raise no_density(density.spec, density.block)
    if not (table.error <= accuracy + 8 * table.grain).all():
        raise NoExactPosterior(
            f"quadrature over '{density.names[j]}' reached a relative error of only {table.error.max():.1g}"
        )
    return table


def integrate_line(density: GroupDensity, effort: Effort) -> Density:
    """The posterior of groups of one coordinate."""
    few = effort.thorough and density.size <= 16
    line = density.line(int(np.clip(1e5 / density.cost, 1, 24)) if few else 1)
    table = _vetted(density, 0, tabulate(line, 1e-10 if few else 1e-8), ACCURACY)
    return Density(line, table)


class Nested:
    """The marginals of groups of two or three coordinates."""

    def __init__(self, density: GroupDensity, tolerance: float) -> None:
        self.density, self.tolerance = density, tolerance
        self.coordinates = Coordinates(density, range(density.dim))
        self.found = search(self.coordinates.surface(jacobian=True), by_mass=True)
        if len(self.found.best.problem) < density.size:
            raise no_density(density.spec, density.block)
        try:
            self._integrate(careful=False)
        except NoExactPosterior:
            # A single joint mode does not rule out several in a conditional, as across a banana.
            self._integrate(careful=True)

    def _integrate(self, careful: bool) -> None:
        tables = [_Marginal(self, j, careful).table() for j in range(self.density.dim)]
        totals = np.array([table.log_total for table in tables])
        self.log_total, self.error = np.median(totals, axis=0), np.ptp(totals, axis=0) + self.tolerance
        grain = np.max([table.grain for table in tables], axis=0)
        if not (self.error <= max(ACCURACY, 10 * self.tolerance) + 8 * grain).all():
            raise NoExactPosterior(
                f"integrating {self.density.block} in different orders gives results {self.error.max():.1g} apart"
            )
        self.laws = [Density(table.line, table, self.error) for table in tables]

    @cached_property
    def modes(self) -> Array:
        with np.errstate(all="ignore"):
            return self.coordinates.constrain(self.found.maxima.u, self.found.problem)[0]


class _Marginal:
    """Integrates out all coordinates but one."""

    def __init__(self, nested: Nested, j: int, careful: bool) -> None:
        density = self.density = nested.density
        self.tolerance = nested.tolerance
        order = [j, *sorted((k for k in range(density.dim) if k != j), key=lambda k: not density.discrete[k])]
        coordinates = self.coordinates = Coordinates(density, order)
        found = nested.found
        with np.errstate(divide="ignore", invalid="ignore"):  # A mode may lie on a bound.
            u = coordinates.unconstrain(nested.modes, found.problem)
        if density.pairs or density.sums:
            maxima = coordinates.surface(jacobian=True).climb(np.nan_to_num(u, posinf=30, neginf=-30), found.problem)
        else:
            maxima = replace(found.maxima, u=u, frame=found.maxima.frame[:, order][:, :, order])
        self.found = RankedMaxima(maxima, found.problem, found.score)
        self.single = (np.bincount(found.problem[found.shortfall < 20]) == 1) & (not careful)
        self.careful = careful or np.bincount(found.problem).max() > _MOST_MODES
        # For each rank, each problem's mode of that rank, or its last.
        counts = np.bincount(found.problem)
        first = np.cumsum(counts) - counts
        self.leading = [first + np.minimum(rank, counts - 1) for rank in range(min(int(counts.max()), _MOST_MODES))]
        self.sd = np.where(maxima.settled[:, None], np.linalg.norm(maxima.frame, axis=2), 1.0)
        self.modes = nested.modes
        #: Values of the coordinate, and the conditional maxima there. Only the first table adds to them, so that no
        #: answer depends on the questions before it.
        self._ridge, self._learning = list[tuple[Array, Maxima]](), True
        # A lower triangular frame gives each coordinate's mean and spread, given those before it.
        frame = np.where(maxima.settled[:, None, None], maxima.frame, np.eye(u.shape[1]))
        self.root = np.linalg.qr((frame + np.diag(density.discrete[coordinates.order] * 1.0)).mT, mode="r").mT

    @np.errstate(all="ignore")
    def table(self) -> DensityTable:
        density, j, problems = self.density, self.coordinates.order[0], np.arange(self.density.size)
        line = self._line(0, np.zeros((density.size, density.dim)), problems, None)
        if not density.discrete[j]:
            # Much farther out the inner integrals are beyond floating point, and the tail is extrapolated.
            lower, upper = line.lower[:, None], line.upper[:, None]
            u, sd = (
                np.nanmax(np.abs(padded(x[:, 0], self.found.problem, density.size)), axis=1, keepdims=True)
                for x in (self.found.maxima.u, self.sd)
            )
            far = np.where(np.isfinite(lower) | np.isfinite(upper), u + 25 + 12 * sd, 1e7 * (u + sd))
            floor, ceiling = from_real(far * [-1, 1], lower, upper).T
            line = replace(line, reach=(np.maximum(floor, line.reach[0]), np.minimum(ceiling, line.reach[1])))
        table, self._learning = tabulate(line, self.tolerance), False
        if table.diverges.any() and not self.careful and not any(map(may_be_improper, density.block.factors)):
            raise NoExactPosterior("a rough inner integral may be what makes the tail rise")
        return _vetted(density, j, table, max(ACCURACY, 10 * self.tolerance))

    def _line(self, step: int, x: Array, problem: Array, guess: Array | None) -> Line:
        """The coordinate at this step, with those before it known and those after it integrated out."""
        density, j = self.density, self.coordinates.order[step]
        lower, upper = self.coordinates.bounds(step, x, problem)

        def curve(t: Array, row: Array) -> Array:
            points = x[row]
            points[:, j] = t
            return self._inner(step + 1, points, problem[row])

        around = self.found.maxima.u[:, step, None] + self.sd[:, step, None] * (_SIGMAS if step == 0 else _SIGMAS[2:5])
        hints = padded(around, self.found.problem, density.size).reshape(density.size, -1)[problem]
        hints = hints if guess is None else np.concatenate([hints, guess], axis=1)
        hints = hints if density.discrete[j] else from_real(hints, lower[:, None], upper[:, None])
        last = step == len(self.coordinates.order) - 1
        return Line(
            curve=curve,
            lower=lower,
            upper=upper,
            reach=(density.floor[problem, j], density.ceiling[problem, j]),
            discrete=bool(density.discrete[j]),
            hints=hints,
            kinks=density.kinks[j][problem],
            costly=not last,
            density=int(density.discrete[j] or (last and not self.single.all()) or (self.careful and step > 0)),
        )

    def _inner(self, step: int, x: Array, problem: Array) -> Array:
        """The log of the integral over the coordinates from this step on."""
        coordinates, density = self.coordinates, self.density
        rest = coordinates.order[step:]
        if not rest:
            return coordinates.height(np.zeros((len(x), 0)), problem, x)
        if len(x) > 4096:
            return np.concatenate(
                [self._inner(step, x[i : i + 4096], problem[i : i + 4096]) for i in range(0, len(x), 4096)]
            )
        value, todo, guess = np.full(len(x), -np.inf), np.ones(len(x), bool), None
        if not density.discrete[rest].any():
            value, todo, guess = self._on_grids(step, x, problem)
        if todo.any():
            table = tabulate(
                self._line(step, x[todo], problem[todo], None if guess is None else guess[todo]), self.tolerance / 10
            )
            for _, side in np.argwhere(table.diverges)[:1]:
                # Far out in the other coordinates, rounding may be all that is left of the density.
                known = self.coordinates.order[:step]
                typical = self.modes[self.leading[0]]
                if not (x[todo][:, known] == typical[problem[todo]][:, known]).all():
                    self._inner(step, typical, np.arange(density.size))
                    raise NoExactPosterior(f"the integral over '{density.names[rest[0]]}' does not settle in the tails")
                raise improper(density.names[rest[0]], ("its lower end", "its upper end")[side])
            value[todo] = np.fmax(table.log_total, -np.inf)
        return value

    def _on_grids(self, step: int, x: Array, problem: Array) -> tuple[Array, Array, Array]:
        """Trapezoid estimates, which of them matter and are not yet good, and where the next coordinate peaks."""
        coordinates, density = self.coordinates, self.density
        known = np.nan_to_num(coordinates.unconstrain(x, problem)[:, :step])

        def height(u: Array, row: Array) -> Array:
            return coordinates.height(u, problem[row], x[row])

        maxima = [self._conditional(height, mode[problem], known, problem) for mode in self.leading]
        if step == len(self.modes) == 1 and self._learning and (found := maxima[0].settled).any():
            self._ridge.append((known[found, 0], maxima[0][found]))
        corners = np.hstack([np.sort(density.kinks[j][problem]) for j in coordinates.order[step:]])
        count = (~np.isnan(corners)).sum(axis=1)
        corner, last = None, step == len(coordinates.order) - 1
        if last and (count == 1).all():
            corner, count = to_real(corners[:, 0], *coordinates.bounds(step, x, problem)), 0 * count
        rules = TrapezoidRules(maxima, corner)
        # What a point can add at most is its density, times the length of the stretch that it stands for.
        best = self.leading[0][problem]
        least = self.sd[best, :step] + density.discrete[coordinates.order[:step]]
        stretch = np.log(np.abs(known - self.found.maxima.u[best, :step]) + least).sum(axis=1)
        for k in np.flatnonzero(~density.discrete[coordinates.order[:step]]):
            stretch += log_jacobian(x[:, coordinates.order[k]], *coordinates.bounds(int(k), x, problem))
        negligible = self.found.score[best] - 24 - stretch
        todo = (rules.laplace > negligible - 10 * ~rules.settled) | ~np.isfinite(rules.laplace) | self.careful
        value = rules.laplace.copy()
        # Where points cost less than calls, the coarsest rule is not worth trying.
        levels = range(int(last and density.size * density.cost < 1000), len(LEVELS) - (not last))
        for level in () if self.careful else levels:
            if not len(rows := np.flatnonzero(todo & (count == 0) & np.isfinite(value))):
                break
            value[rows], error = rules.integrate(height, rows, level, density.smooth)
            todo[rows] = ~(error < self.tolerance * np.exp(np.clip((negligible[rows] + 22 - value[rows]) / 2, 0, 8)))
        peaks = [found.u[:, :1] + np.linalg.norm(found.frame[:, :1], axis=2) * _SIGMAS[2:5] for found in maxima]
        return value, todo, np.hstack(peaks)

    def _conditional(self, height: Height, mode: Array, known: Array, problem: Array) -> Maxima:
        """The maximum of the conditional density, climbed from where a joint mode's Normal or the ridge puts it."""
        step, rows = known.shape[1], np.arange(len(known))
        centre, root = self.found.maxima.u[mode], self.root[mode]
        limits = self.coordinates.limits[0][problem, step:], self.coordinates.limits[1][problem, step:]
        z = np.linalg.solve(root[:, :step, :step], (known - centre[:, :step])[..., None])
        starts = [centre[:, step:] + (root[:, step:, :step] @ z)[..., 0], centre[:, step:]]
        frames = [root[:, step:, step:]] * 2
        if step == 1 and self._ridge:
            at, ridge = np.concatenate([at for at, _ in self._ridge]), Maxima.join([x for _, x in self._ridge])
            order = np.argsort(at)
            starts.append(np.stack([np.interp(known[:, 0], at[order], u) for u in ridge.u[order].T], axis=1))
            frames.append(ridge.frame[order[np.searchsorted(at[order], known[:, 0]).clip(max=len(at) - 1)]])
        tried = np.clip(starts, *limits)
        best = (
            height(tried.reshape(-1, tried.shape[2]), np.tile(rows, len(tried))).reshape(len(tried), -1).argmax(axis=0)
        )
        return climb(height, tried[best, rows], np.array(frames)[best, rows], limits, rounds=14)
