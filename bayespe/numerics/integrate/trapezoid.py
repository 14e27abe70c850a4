"""Trapezoid rules fitted to the peaks of smooth densities of one or two variables. They converge geometrically."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import special

from bayespe.numbers import Array
from bayespe.numerics.line import finite_or
from bayespe.numerics.optimise.newton import Height, Maxima

#: Each rule's step, and how far it reaches before the sinh map.
LEVELS = ((0.4, 6.4), (0.2, 9.6), (0.1, 14.4))
_FREEDOM = 30
#: In sds, the stretch over which nodes gather toward a corner.
_GATHERING = 1.2


@cache
def _grid(dim: int, level: int) -> tuple[Array, Array, Array, Array]:
    """Nodes, log weights, which nodes belong to the grid of twice the step, and which lie on the rim."""
    step, reach = LEVELS[level]
    count = round(reach / step)
    index = np.stack(np.meshgrid(*[np.arange(-count, count + 1)] * dim, indexing="ij"), axis=-1).reshape(-1, dim)
    index = index[np.linalg.norm(index, axis=1) <= count]
    t, rim = index * step / 2, np.linalg.norm(index, axis=1) > count - 1
    return 2 * np.sinh(t), np.log(step * np.cosh(t)).sum(axis=1), (index % 2 == 0).all(axis=1), rim


def _gathered(level: int, corner: Array) -> tuple[Array, Array]:
    """For each corner, nodes of one variable that come to rest on it, and their log weights.

    The map is cubic there, so the error of a corner falls with the sixth power of the step.
    """
    step, reach = LEVELS[level]
    at = 2 * np.arcsinh(np.clip(corner, -1e4, 1e4) / 2)[:, None]
    s = (np.arange(-round(reach / step), round(reach / step) + 1) - np.rint(at / step)) * step
    slowing = np.tanh(s / _GATHERING)
    t = (at + s - _GATHERING * slowing) / 2
    return 2 * np.sinh(t)[..., None], np.log(step * np.cosh(t) * slowing**2)


class TrapezoidRules:
    """Several maxima for each problem. Smooth weights that add up to one share the density out between them.

    A density of one variable may have one corner, which is given for each problem.
    """

    def __init__(self, maxima: Sequence[Maxima], corner: Array | None = None) -> None:
        each = Maxima.join([one[None] for one in maxima])
        self.u, self.frame, self.corner = each.u, each.frame, corner
        self.dim, self.volume = self.u.shape[2], np.linalg.slogdet(self.frame)[1]
        self.value = np.where(np.isfinite(each.value + self.volume), each.value, -np.inf)
        self.inverse = np.linalg.inv(np.where(np.isfinite(self.value)[..., None, None], self.frame, np.eye(self.dim)))
        for later in range(1, len(maxima)):  # Two climbs may have reached one maximum.
            gaps = np.linalg.norm(self.inverse[:later] @ (self.u[later] - self.u[:later])[..., None], axis=(2, 3))
            self.value[later, ((gaps < 1) & np.isfinite(self.value[:later])).any(axis=0)] = -np.inf
        masses = self.value + finite_or(self.volume, 0) + self.dim * np.log(2 * np.pi) / 2
        #: The log of each integral by Laplace's method.
        self.laplace = np.logaddexp.reduce(masses, axis=0)
        self.value[masses < self.laplace - 30] = -np.inf
        self.settled = (each.settled | np.isinf(self.value)).all(axis=0)

    def integrate(self, f: Height, rows: Array, level: int, smooth: bool) -> tuple[Array, Array]:
        """The log of these problems' integrals, and their relative errors."""
        nodes, log_weights, coarse, rim = _grid(self.dim, level)
        smooth &= self.corner is None
        logs, errors = np.full((len(self.u), len(rows)), -np.inf), np.zeros((len(self.u), len(rows)))
        for peak in range(len(self.u)):
            present = np.flatnonzero(np.isfinite(self.value[peak, rows]))
            for part in np.array_split(present, 1 + len(present) * len(nodes) // 2**17) if len(present) else ():
                own = rows[part]
                z, spacing = nodes, log_weights
                if self.corner is not None:
                    z, spacing = _gathered(
                        level, (self.corner[own] - self.u[peak, own, 0]) / self.frame[peak, own, 0, 0]
                    )
                u = self.u[peak, own, None] + z @ self.frame[peak, own].mT
                values = f(u.reshape(-1, self.dim), np.repeat(own, len(nodes))).reshape(len(own), -1) + spacing
                values += self._log_share(peak, own, u)
                weights = special.softmax(values, axis=1)
                logs[peak, part] = values.max(axis=1) - np.log(weights.max(axis=1)) + self.volume[peak, own]
                gap = np.abs(weights[:, coarse].sum(axis=1) * 2**self.dim - 1)
                # With no corner and no wall, halving the step squares the error.
                analytic = smooth & np.isfinite(values[:, np.abs(nodes).max(axis=1) < 5]).all(axis=1)
                errors[peak, part] = np.where(analytic, 10 * gap**2, gap) + 3 * weights[:, rim].sum(axis=1)
        return np.logaddexp.reduce(logs, axis=0), (special.softmax(logs, axis=0) * errors).sum(axis=0)

    def _log_share(self, peak: int, rows: Array, u: Array) -> Array | float:
        if np.isfinite(self.value[:, rows]).sum(axis=0).max() == 1:
            return 0.0
        z = (u - self.u[:, rows, None]) @ self.inverse[:, rows].mT
        claims = self.value[:, rows, None] - _FREEDOM / 2 * np.log1p((z**2).sum(axis=3) / _FREEDOM)
        return claims[peak] - np.logaddexp.reduce(finite_or(claims, -np.inf), axis=0)
