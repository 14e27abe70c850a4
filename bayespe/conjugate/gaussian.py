"""Linear-Gaussian systems, with known noise or one unknown noise for each connected part."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from bayespe.conjugate.scalars import improper, kernels_of, law_of
from bayespe.conjugate.squares import GAUSSIAN, Rows, Squares, require_direct, rows_of, squares_of, triangles
from bayespe.graph.links import Linker
from bayespe.laws.density import Density
from bayespe.laws.families import Gamma, Normal, StudentT
from bayespe.laws.joint import Joint, Points
from bayespe.model.blocks import Block, components
from bayespe.model.kernel import Kernel, NotConjugate
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import ranks

#: The most coefficients in one connected part, whose factor is a dense matrix.
LARGEST_SYSTEM = 3000


def solve_gaussian(spec: Spec, support: Support, linker: Linker, block: Block) -> Joint:
    spreads = [
        node
        for f in block.factors
        if f.distribution.family in GAUSSIAN
        for key, node in f.distribution.args.items()
        if key != "mu"
    ]
    noises = sorted(frozenset().union(*(node.free for node in spreads)))
    names = [name for name in block.names if name not in noises]
    if len(noises) > 1:
        raise NotConjugate(f"there is more than one unknown spread: {', '.join(map(repr, noises))}")
    parts: list[Squares] = []
    for factor in block.factors:
        if factor.variables - set(noises) or factor.distribution.family == "MvNormal":
            for part in squares_of(spec, linker, factor):
                require_direct(factor, part)
                if any(term.atom.payload in noises for term in part.residual.terms):
                    raise NotConjugate(f"'{noises[0]}' is in a spread and in the mean of '{factor.name}'")
                parts.append(part)
    if not parts:
        raise NotConjugate(f"nothing about {block} is Gaussian")
    for name in names:
        if spec.parameters[name].discrete or np.isfinite([support.lower[name], support.upper[name]]).any():
            raise NotConjugate(f"'{name}' is bounded or discrete, and tied to other unknowns")
    others = [f for f in block.factors if f.variables <= set(noises) and f.distribution.family != "MvNormal"]
    kernel = kernels_of(spec, support, linker, others, noises)[noises[0]] if noises else None
    return Gaussian(spec, names, parts, noises[0] if noises else None, kernel)


class Gaussian(Joint):
    """theta | s ~ Normal(centre, s**2 inv(R' R)), where s = noise**power, or 1 for a part with known noise."""

    def __init__(
        self, spec: Spec, names: Sequence[str], parts: Sequence[Squares], noise: str | None, kernel: Kernel | None
    ) -> None:
        ends = np.cumsum([0, *(spec.size(name) for name in names)])
        self.places = {
            name: slice(a * spec.batch, b * spec.batch) for name, a, b in zip(names, ends, ends[1:], strict=False)
        }
        self.size, self.noise = int(ends[-1]) * spec.batch, noise
        first = {spec.node(name): int(start) for name, start in zip(names, ends, strict=False)}
        powers = {part.power for part in parts if part.noise}
        if len(powers) > 1:
            raise NotConjugate(f"'{noise}' scales the Gaussian factors by different powers")
        self.power = powers.pop() if powers else 0.0
        rows = [rows_of(part, first) for part in parts]
        scaled = [np.where(part.noise is not None, row.noise, -1) for part, row in zip(parts, rows, strict=True)]
        residuals = self._factorise(rows, np.concatenate(scaled))
        laws: dict[str, Density] = {}
        self.nu, self.unit = np.full(self.size, np.inf), np.ones(self.size)
        if noise is not None and kernel is not None:
            laws[noise] = self._solve_noise(
                noise, kernel, np.concatenate(scaled), np.concatenate([row.count for row in rows]), residuals
            )
        scale = np.sqrt((self.inverse**2).sum(axis=1) * self.unit)
        for name, place in self.places.items():
            laws[name] = student(self.centre[place], scale[place], self.nu[place])
        self.laws = laws
        title = "linear-Gaussian" + (" with unknown noise" if noise else "")
        self.description = [f"{', '.join(laws)}: {title}", *(f"{name}: {law}" for name, law in laws.items())]

    def _factorise(self, rows: Sequence[Rows], noise: Array) -> tuple[Array, Array]:
        """Solve each connected part by QR. Returns the sums of squares that remain, and the noise of each."""
        starts = np.cumsum([0, *(len(row.matrix) for row in rows)])
        row_of = np.concatenate(
            [
                np.repeat(start + np.arange(len(r.matrix)), r.index.shape[1])
                for start, r in zip(starts, rows, strict=False)
            ]
        )
        column, coef = (
            np.concatenate([r.index.ravel() for r in rows]),
            np.concatenate([r.matrix[:, :-1].ravel() for r in rows]),
        )
        row_of, column, coef = (x[coef != 0] for x in (row_of, column, coef))
        offset = np.concatenate([r.matrix[:, -1] for r in rows])
        leader = np.full(len(offset), -1)
        leader[row_of] = column
        part = components(self.size, leader[row_of], column)
        sizes, local, used = np.bincount(part), ranks(part, self.size), leader >= 0
        row_part = np.append(part, -1)[leader]
        noise_of = np.full(len(sizes), -1)
        noise_of[row_part[used]] = noise[used]
        if (noise_of[row_part[used]] != noise[used]).any():
            raise NotConjugate(
                f"'{self.noise}' scales some of the Gaussian factors of {', '.join(map(repr, self.places))} but not all"
            )
        if sizes.max(initial=0) > LARGEST_SYSTEM or len(offset) * sizes.max(initial=0) > 2e8 * len(sizes):
            raise NotConjugate(
                f"a linear-Gaussian system of {sizes.max()} connected unknowns is beyond the limit of {LARGEST_SYSTEM}"
            )
        self.centre, self.source, self.log_det = np.zeros(self.size), noise_of[part], 0.0
        squares, entries, order = np.zeros(len(sizes)), [], np.argsort(part, kind="stable")
        for dim in np.unique(sizes):
            members, own = np.flatnonzero(sizes == dim), used & (sizes[row_part] == dim)
            within = own[row_of]
            matrix = np.zeros((own.sum(), dim + 1))
            np.add.at(matrix, ((np.cumsum(own) - 1)[row_of[within]], local[column[within]]), coef[within])
            matrix[:, -1] = -offset[own]
            full = triangles(matrix, np.searchsorted(members, row_part[own]), len(members))
            root, columns = full[:, :-1, :-1], order[sizes[part[order]] == dim].reshape(-1, dim)
            diagonal = np.abs(root.diagonal(axis1=1, axis2=2))
            for element in columns[diagonal <= 1e-13 * np.linalg.norm(root, axis=1)][:1]:
                name = next(name for name, place in self.places.items() if place.start <= element < place.stop)
                raise improper(name, "infinity" + (", with other coefficients making up for it" if dim > 1 else ""))
            inverse = np.linalg.inv(root)
            self.centre[columns] = np.linalg.solve(root, full[:, :-1, -1:])[..., 0]
            squares[members], self.log_det = full[:, -1, -1] ** 2, self.log_det + np.log(diagonal).sum()
            i, j = np.triu_indices(dim)
            entries.append(
                [columns[:, i].ravel(), columns[:, j].ravel(), root[:, i, j].ravel(), inverse[:, i, j].ravel()]
            )
        i, j, *values = (np.concatenate(x) for x in zip(*entries, strict=True)) if entries else (np.zeros(0, int),) * 4
        self.root, self.inverse = (sparse.csr_array((x, (i, j)), shape=(self.size, self.size)) for x in values)
        return np.concatenate([squares, offset[~used] ** 2]), np.concatenate([noise_of, noise[~used]])

    def _solve_noise(
        self, name: str, kernel: Kernel, noise: Array, count: Array, residuals: tuple[Array, Array]
    ) -> Gamma:
        def total(values: Any, element: Array) -> Array:
            return np.bincount(element + 1, values, len(kernel.lower) + 1)[1:]

        self.kernel = kernel + Kernel(
            log=-self.power * np.rint(total(count, noise)), powers={-2 * self.power: total(*residuals) / 2}
        )
        law = law_of(self.kernel + Kernel(log=self.power * total(None, self.source)), name)
        if not isinstance(law, Gamma) or law.power != -2 * self.power:
            raise NotConjugate(
                f"the prior of '{name}' is bounded or not conjugate, so the coefficients have no closed form"
            )
        shape, rate = law.at()
        self.nu, self.unit = np.append(2 * shape, np.inf)[self.source], np.append(rate / shape, 1.0)[self.source]
        return law

    def _spread(self, points: Points) -> Array:
        if self.noise is None:
            return np.ones((self.size, 1))
        return np.where(self.source[:, None] < 0, 1.0, points[self.noise][self.source] ** self.power)

    def transform(self, u: Array) -> Points:
        points = {}
        if self.noise is not None:
            law = self.laws[self.noise]
            points[self.noise], u = law.ppf(u[: law.size], law.rows), u[law.size :]
        theta = self.centre[:, None] + self._spread(points) * (self.inverse @ special.ndtri(u))
        return points | {name: theta[place] for name, place in self.places.items()}

    def logpdf(self, points: Points) -> Array:
        theta, spread = (
            np.concatenate([points[name] for name in self.places] or [np.zeros((0, 1))]),
            self._spread(points),
        )
        z = self.root @ (theta - self.centre[:, None]) / spread
        value = self.log_det - (z**2 / 2 + np.log(spread * np.sqrt(2 * np.pi))).sum(axis=0)
        if self.noise is None:
            return value
        return value + self.laws[self.noise].logpdf(points[self.noise], self.laws[self.noise].rows).sum(axis=0)

    def mode(self) -> dict[str, Numbers]:
        modes = {name: Numbers.of(self.centre[place], status=Status.INTERIOR) for name, place in self.places.items()}
        if self.noise is not None:
            modes[self.noise] = law_of(self.kernel, self.noise).mode()
        return modes

    @cached_property
    def _common_noise(self) -> bool:
        return np.ptp(self.source) == 0

    def linear(self, matrices: Mapping[str, Any]) -> tuple[Array, Array, Array] | None:
        if self.noise in matrices or not self._common_noise:
            return None
        rows = next(iter(matrices.values())).shape[0]
        blocks = [
            matrices.get(name, sparse.csr_array((rows, place.stop - place.start)))
            for name, place in self.places.items()
        ]
        matrix = sparse.hstack(blocks, format="csr")
        return (
            matrix @ self.centre,
            ((matrix @ self.inverse) ** 2).sum(axis=1) * self.unit[0],
            np.full(rows, self.nu[0]),
        )


def student(centre: Array, scale: Array, nu: Array) -> Density:
    """Student's t, which is the Normal where the noise is known."""
    if np.isinf(nu).all():
        return Normal(mu=centre, sigma=scale)
    return StudentT(nu=np.minimum(nu, 1e15), mu=centre, sigma=scale)
