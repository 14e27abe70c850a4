"""The joint posterior of a block, by quadrature."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bayespe.errors import NoExactPosterior
from bayespe.laws.density import Density, Scattered
from bayespe.laws.joint import Independent, Joint, Points
from bayespe.model.blocks import Block, Groups, find_groups
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers
from bayespe.numerics.line import finite_or
from bayespe.solvers.coordinates import Coordinates, GroupDensity, has_coordinates, sum_constraints
from bayespe.solvers.mode import block_mode
from bayespe.solvers.quadrature import Effort, Nested, integrate_line

_COPULA_FREEDOM = 4


def dimension(spec: Spec, groups: Groups) -> int:
    return len(groups.names) - len(sum_constraints(spec, groups.names))


def integrate(spec: Spec, support: Support, block: Block, effort: Effort) -> Joint:
    """Raises NoExactPosterior where the block is too large, or the accuracy is not reached within the budget."""
    for name in block.names:
        if not has_coordinates(spec, name):
            raise NoExactPosterior(f"quadrature does not cover the transform of '{name}'")
    classes = find_groups(spec, block)
    if (largest := max(dimension(spec, groups) for groups in classes)) > effort.dimensions:
        raise NoExactPosterior(
            f"{largest} parameters depend on each other, and quadrature takes at most {effort.dimensions}"
        )
    densities = [GroupDensity(spec, support, block, groups, effort.budget) for groups in classes]
    for density in densities if effort.thorough and largest > 1 else ():
        density.terms.hasten()
    parts = [
        integrate_line(density, effort) if density.dim == 1 else _Copula(Nested(density, effort.tolerance))
        for density in densities
    ]
    placed: dict[str, list[tuple[Array, Density]]] = defaultdict(list)
    for density, part in zip(densities, parts, strict=True):
        density.budget = np.inf
        for name, rows, law in zip(
            density.names, density.rows.T, part.nested.laws if isinstance(part, _Copula) else [part], strict=True
        ):
            placed[name].append((rows, law))
    laws = {name: Scattered.of(placed[name]) for name in block.names}
    count = sum(len(groups.elements) for groups in classes)
    description = [
        f"{', '.join(block.names)}: quadrature in {largest} dimension{'s' * (largest > 1)}"
        + f", {count} times" * (count > 1)
    ]
    joint: Joint = Independent(laws, description, "quadrature")
    if any(density.dim > 1 for density in densities):
        joint = Integrated(spec, support, block, laws, description, list(zip(densities, parts, strict=True)))
    joint.error = sum(
        float((part.nested.error if isinstance(part, _Copula) else part.table.error).sum()) for part in parts
    )
    return joint


class _Copula:
    """Importance sampling for a group: its exact marginals, tied by a Student copula."""

    def __init__(self, nested: Nested) -> None:
        self.nested, self.density = nested, nested.density
        self.coordinates = Coordinates(self.density, range(self.density.dim))
        self.dim = len(self.coordinates.order)

    @cached_property
    def _root(self) -> Array:
        """The factor of the copula's correlation, from the curvature and then from weighted points."""
        best = self.nested.found.best.maxima
        frame = best.frame + np.diag(self.density.discrete[self.coordinates.order] * 1.0)
        frame = np.where(best.settled[:, None, None], frame, np.eye(self.dim))
        several = np.bincount(self.nested.found.problem) > 1
        root = _correlation_root(np.where(several[:, None, None], np.eye(self.dim), frame @ frame.mT))
        if self.density.size == 1 and (
            several.any() or self.density.pairs or self.density.sums or self.density.discrete.any()
        ):
            _, weights, t = self._propose(np.random.default_rng(0).random((1, self.dim + 1, 8192)), root)
            scores = special.ndtri(special.stdtr(_COPULA_FREEDOM, t).clip(1e-12, 1 - 1e-12))
            root = _correlation_root((scores * weights[:, None]) @ scores.mT)
        return root

    @np.errstate(all="ignore")
    def _propose(self, u: Array, root: Array) -> tuple[Array, Array, Array]:
        """Points (problem, coordinate, point) from uniform numbers (problem, dim + 1, point), weights and scores."""
        size, count, nu = len(u), u.shape[2], _COPULA_FREEDOM
        white = special.ndtri(u[:, :-1]) / np.sqrt(2 * special.gammaincinv(nu / 2, u[:, -1:]) / nu)
        t = root @ white
        logs = (nu + self.dim) / 2 * np.log1p((white**2).sum(axis=1) / nu)
        logs -= (nu + 1) / 2 * np.log1p(t**2 / nu).sum(axis=1)
        x, problem = np.zeros((size, count, self.density.dim)), np.repeat(np.arange(size), count)
        for j, scores in zip(self.coordinates.order, np.moveaxis(t, 1, 0), strict=True):
            law = self.nested.laws[j]
            x[..., j] = law.draw(special.stdtr(nu, scores).clip(1e-10, 1 - 1e-10), law.rows)
            logs -= law.logpdf(x[..., j], law.rows)
        flat = self.coordinates.constrain(np.zeros((size * count, 0)), problem, x.reshape(size * count, -1))[0]
        logs += self.logpdf(flat, problem).reshape(size, count)
        return flat.reshape(x.shape).mT, special.softmax(finite_or(logs, -np.inf), axis=1), t

    def logpdf(self, x: Array, problem: Array) -> Array:
        valid = np.ones(len(x), bool)
        for small, large in self.density.pairs:
            valid &= x[:, small] <= x[:, large]
        for members, value in self.density.sums:
            valid &= np.abs(x[:, members].sum(axis=1) - value) <= 1e-9 * np.abs(x[:, members]).sum(axis=1)
        return np.where(valid, self.density(x, problem), -np.inf) - self.nested.log_total[problem]

    def weighted(self, u: Array) -> tuple[Array, Array]:
        return self._propose(u, self._root)[:2]

    def draws(self, u: Array) -> Array:
        """Resampled from enough weighted points that few repeat."""
        rng, (size, _, count) = np.random.default_rng(u[0, 0, :1].view(np.uint64)), u.shape
        pool = max(4 * count, 256)
        while True:
            x, weights = self.weighted(rng.random((size, self.dim + 1, pool)))
            if count * np.median((weights**2).sum(axis=1)) < 0.5 or size * pool >= 2**19:
                break
            pool *= 4
        marks = (np.arange(count) + rng.random((size, 1))) / count
        picks = np.stack(
            [np.searchsorted(np.cumsum(w), m).clip(max=pool - 1) for w, m in zip(weights, marks, strict=True)]
        )
        return np.take_along_axis(x, rng.permuted(picks, axis=1)[:, None], axis=2)


def _correlation_root(covariance: Array) -> Array:
    sd = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
    return np.linalg.cholesky((covariance / sd[:, None] / sd[..., None] + 1e-12 * np.eye(sd.shape[1])) / (1 + 1e-12))


@dataclass(eq=False, repr=False)
class Integrated(Joint):
    spec: Spec
    support: Support
    block: Block
    laws: dict[str, Density]
    description: list[str]
    parts: list[tuple[GroupDensity, Density | _Copula]]
    method = "quadrature"

    def __post_init__(self) -> None:
        density, part = self.parts[0]
        if len(self.parts) == 1 and isinstance(part, _Copula) and len(part.nested.modes) == 1:
            self.only_peak = density.points(part.nested.modes)

    @property
    def width(self) -> int:
        return sum(density.size * (density.dim + 1) for density, _ in self.parts)

    def _points(self, u: Array, weighted: bool) -> tuple[Points, Array | None]:
        points, weights = {name: np.empty((law.size, u.shape[1])) for name, law in self.laws.items()}, None
        for density, part in self.parts:
            own, u = np.split(u, [density.size * (density.dim + 1)])
            own = own.reshape(density.size, density.dim + 1, -1)
            if not isinstance(part, _Copula):
                x = part.draw(own[:, 0], part.rows)[:, None]
            elif weighted and density.size == 1 and weights is None:
                x, (weights,) = part.weighted(own[:, : part.dim + 1])
            else:
                x = part.draws(own)
            for j, name in enumerate(density.names):
                points[name][density.rows[:, j]] = x[:, j]
        return points, weights

    def transform(self, u: Array) -> Points:
        return self._points(u, False)[0]

    def weighted(self, u: Array) -> tuple[Points, Array | None]:
        return self._points(u, True)

    def logpdf(self, points: Points) -> Array:
        value = np.zeros(1)
        for density, part in self.parts:
            x = np.stack(
                [points[name][rows] for name, rows in zip(density.names, density.rows.T, strict=True)], axis=-1
            )
            problem, flat = np.repeat(np.arange(density.size), x.shape[1]), x.reshape(-1, density.dim)
            with np.errstate(all="ignore"):  # The points may lie outside the support.
                logs = part.logpdf(flat if isinstance(part, _Copula) else flat[:, 0], problem)
            value = value + logs.reshape(x.shape[:2]).sum(axis=0)
        return value

    def mode(self) -> dict[str, Numbers]:
        return block_mode(
            self.spec, self.support, self.block, self.transform(np.random.default_rng(0).random((self.width, 4)))
        )
