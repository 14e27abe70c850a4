"""A trapezoid rule in a few dimensions that grows outward from its seeds, for as long as the density matters.

It is sheared and scaled by a Normal approximation and stretched in the tails, so a smooth density needs only a point or
two for each sd (Trefethen and Weideman 2014). The shear is triangular, and may bend. Each slice of the first axis
lies at one value of the first coordinate, and so gives its marginal density.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy
from scipy import special

from bayespe.numbers import Array

#: The rule is even out to about this many sds, and then widens.
_EVEN = 3.5
#: Half the side of the cells of a thinned rule is at most this, in sds.
_COARSE = 0.8
#: In sds along an axis.
KNOTS = np.array([-300.0, -60, -20, -8, -4, -2, 0, 2, 4, 8, 20, 60, 300])


class TooManyNodes(Exception):
    """The rule would go past its budget."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Lattice:
    """The discrete coordinates are the last ones, and have a node at each whole number."""

    centre: Array
    #: Lower triangular, over the continuous coordinates.
    frame: Array
    step: float
    #: The shift of the nodes, in steps.
    offset: float
    #: For some of the first axes, in place of the shear: how far the later coordinates lie off centre at each of KNOTS.
    bends: tuple[Array, ...] = ()
    #: The nodes as whole numbers, and the log of each one's part of the integral.
    index: Array = field(default_factory=lambda: np.zeros((0, 0), int))
    logs: Array = field(default_factory=lambda: np.zeros(0))

    @property
    def dim(self) -> int:
        return len(self.frame)

    def place(self, index: Array) -> tuple[Array, Array]:
        """The points at some positions, which need not be whole, and the log of the volume of a cell there."""
        t = (index[:, : self.dim] + self.offset) * self.step / _EVEN
        along = sum((self.along(axis, _EVEN * np.sinh(t[:, axis])) for axis in range(self.dim)), np.zeros(t.shape))
        u = np.hstack([self.centre[: self.dim] + along, index[:, self.dim :]])
        return u, np.log(np.cosh(t) * self.step * np.diag(self.frame)).sum(axis=1)

    def along(self, axis: int, z: Array) -> Array:
        """Where so many sds along one axis lead from the centre."""
        moves = np.outer(z, self.frame[:, axis])
        for later in range(axis + 1, self.dim) if axis < len(self.bends) else ():
            moves[:, later] = np.interp(z, KNOTS, self.bends[axis][:, later])
        return moves

    def position(self, u: Array) -> Array:
        left, found = (u - self.centre)[:, : self.dim], u * 1.0
        for axis in range(self.dim):
            z = left[:, axis] / self.frame[axis, axis]
            left, found[:, axis] = left - self.along(axis, z), np.arcsinh(z / _EVEN) * _EVEN / self.step - self.offset
        return found

    def grown(
        self, height: Callable[[Array], Array], seeds: Array, limits: tuple[Array, Array], depth: float, most: float
    ) -> "Lattice":
        """With every node that touches one within ``depth`` of the highest, in logs. Raises TooManyNodes."""
        total = len(self.centre)
        moves = np.vstack([np.eye(total, dtype=int), -np.eye(total, dtype=int)])
        if self.dim == total:  # Diagonal steps fill a ball in fewer rounds.
            moves = np.indices((3,) * total).reshape(total, -1).T - 1
        mix = np.random.default_rng(0).integers(2**62, size=total) | 1  # To hash the nodes.
        fresh, parts, seen, top = np.rint(self.position(seeds)).astype(int), [], np.zeros(0, int), -np.inf
        while len(fresh):
            keys, first = np.unique(fresh @ mix, return_index=True)
            new = ~np.isin(keys, seen, assume_unique=True)
            fresh, seen = fresh[first[new]], np.concatenate([seen, keys[new]])
            if len(seen) > most:
                raise TooManyNodes
            u, volume = self.place(fresh)
            inside, logs = ((u >= limits[0]) & (u <= limits[1])).all(axis=1), np.full(len(u), -np.inf)
            logs[inside] = height(u[inside]) + volume[inside] if inside.any() else 0
            parts.append((fresh, logs))
            top = max(top, logs.max(initial=-np.inf))
            fresh = (fresh[logs > top - depth, None] + moves).reshape(-1, total)
        index, logs = map(np.concatenate, zip(*parts, strict=True))
        return replace(self, index=index[logs > -np.inf], logs=logs[logs > -np.inf])

    @cached_property
    def log_total(self) -> float:
        return float(special.logsumexp(self.logs))

    @cached_property
    def weights(self) -> Array:
        return np.exp(self.logs - self.log_total)

    def slices(self, axis: int) -> tuple[Array, Array]:
        """The positions along an axis, and the share of each."""
        low = self.index[:, axis].min()
        shares = np.bincount(self.index[:, axis] - low, self.weights)
        return low + np.arange(len(shares)), shares

    @cached_property
    def thinned(self) -> Array:
        """The nodes at the corners and centres of coarser cells, which are enough for a smooth density."""
        stride = max(1, int(_COARSE / self.step))
        rest = self.index % (2 * stride)
        return (rest == 0).all(axis=1) | (rest == stride).all(axis=1)

    def compressed(self, degree: int) -> tuple[Array, Array]:
        """A few nodes and positive weights that integrate polynomials up to a degree as all the nodes do.

        By Caratheodory's theorem there need be no more nodes than polynomials, and NNLS finds them.
        """
        powers = np.indices((degree + 1,) * self.dim).reshape(self.dim, -1).T
        powers, kept = powers[powers.sum(axis=1) <= degree], np.flatnonzero(self.weights > 1e-8 * self.weights.max())
        index, weights = self.index[kept], self.weights[kept] / self.weights[kept].sum()
        t = (index - weights @ index) / np.sqrt(weights @ (index - weights @ index) ** 2 + 1e-12)
        values = np.stack(
            [np.polynomial.hermite_e.hermevander(x, degree)[:, p] for x, p in zip(t.T, powers.T, strict=True)]
        )
        basis = np.linalg.qr(values.prod(axis=0) * np.sqrt(weights)[:, None])[0].T / np.sqrt(weights)
        chances = np.random.default_rng(0).exponential(size=len(kept)) / weights**0.3
        chosen = np.argsort(chances)[: 8 * len(powers)]
        sizes = np.linalg.norm(basis[:, chosen], axis=0)
        try:
            found = scipy.optimize.nnls(basis[:, chosen] / sizes, basis @ weights, maxiter=30 * len(powers))[0] / sizes
        except RuntimeError:
            return kept, weights
        return kept[chosen[found > 0]], found[found > 0] / found.sum()

    def sample(self, u: Array) -> tuple[Array, Array]:
        """Positions spread evenly over cells that are chosen by their weights, and the log of each cell's weight.

        ``u`` has a row of uniform numbers for each axis. Taking the axes in turn keeps a Sobol net even.
        """
        order = np.lexsort(self.index.T[::-1])
        index, edges = self.index[order], np.append(0, np.cumsum(self.weights[order]))
        low, high, positions = np.zeros(u.shape[1], int), np.full(u.shape[1], len(index)), []
        for axis, levels in enumerate(u):
            starts = np.flatnonzero(np.append(True, (index[1:, : axis + 1] != index[:-1, : axis + 1]).any(axis=1)))
            starts, mass = np.append(starts, len(index)), edges[low] + levels * (edges[high] - edges[low])
            group = np.clip(
                np.searchsorted(edges[starts], mass) - 1,
                np.searchsorted(starts, low),
                np.searchsorted(starts, high) - 1,
            )
            low, high = starts[group], starts[group + 1]
            within = np.clip((mass - edges[low]) / np.maximum(edges[high] - edges[low], 1e-300), 0, 1)
            positions.append(index[low, axis] + (within - 0.5) * (axis < self.dim))
        return np.stack(positions, axis=1), self.logs[order][low] - self.log_total
