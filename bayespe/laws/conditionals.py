"""The laws of some elements, each given every one of a number of points."""

from abc import ABC, abstractmethod
from functools import cache

import numpy as np
from scipy import special

from bayespe.laws.families import NamedDensity
from bayespe.numbers import Array


class Conditionals(ABC):
    """``mean`` and ``sd`` have a row for each element and a column for each point."""

    mean: Array
    sd: Array
    lower: Array
    upper: Array
    discrete = False
    #: The error of a CDF.
    error = 0.0

    @abstractmethod
    def cdf(self, x: Array, element: Array) -> Array:
        """For flat values and their elements: a row for each, with a column for each point."""

    @abstractmethod
    def pdf(self, x: Array, element: Array) -> Array: ...


class ByFormula(Conditionals):
    """A named family whose elements run over the points fastest."""

    def __init__(self, family: NamedDensity, points: int) -> None:
        self.family, self.parameters = family, [values.reshape(-1, points) for values in family.at()]
        self.mean, self.sd = (x.reshape(-1, points) for x in family.moments())
        self.lower, self.upper = (bound[::points] for bound in family.bounds())

    @np.errstate(all="ignore")  # Far in a tail, or for an element that is fixed.
    def cdf(self, x: Array, element: Array) -> Array:
        inside = np.clip(x, self.lower[element], self.upper[element])[:, None]
        return self.family.cdf_of(inside, *(values[element] for values in self.parameters))

    @np.errstate(all="ignore")
    def pdf(self, x: Array, element: Array) -> Array:
        values = np.exp(self.family.logpdf_of(x[:, None], *(values[element] for values in self.parameters)))
        return np.where(np.isnan(values), 0.0, values)


class ByMass(Conditionals):
    """Whole numbers from ``first`` on. ``mass`` has the shape (element, value, point)."""

    discrete = True

    def __init__(self, first: Array, mass: Array) -> None:
        offsets = np.arange(mass.shape[1], dtype=float)
        self.below = np.pad(mass.cumsum(axis=1), ((0, 0), (1, 0), (0, 0)))
        self.lower, self.upper, rise = first * 1.0, first + offsets[-1], offsets @ mass
        self.mean, self.sd = first[:, None] + rise, np.sqrt(np.maximum(offsets**2 @ mass - rise**2, 0))

    def cdf(self, x: Array, element: Array) -> Array:
        place = np.clip(np.floor(x) - self.lower[element] + 1, 0, self.below.shape[1] - 1)
        return self.below[element, place.astype(int)]

    def pdf(self, x: Array, element: Array) -> Array:
        return self.cdf(x, element) - self.cdf(x - 1, element)


class ByNodes(Conditionals):
    """A smooth law, known at the nodes of a trapezoid rule. Arrays have the shape (element, point, node)."""

    #: That of cubic pieces between nodes a quarter of an sd apart.
    error = 2e-5

    def __init__(self, values: Array, mass: Array, bounds: tuple[Array, Array]) -> None:
        """``values`` rise along the nodes, and ``mass`` is each node's share."""
        self.values, (self.lower, self.upper) = values, bounds
        self.mean = (mass * values).sum(axis=2)
        self.sd = np.sqrt((mass * (values - self.mean[..., None]) ** 2).sum(axis=2))
        self.below = np.maximum.accumulate(np.clip(mass @ _integrator(mass.shape[2]), 0, 1), axis=2)
        steps = np.gradient(values, axis=2)
        steps[..., 2:-2] = np.maximum(
            (4 * steps[..., 2:-2] - (values[..., 4:] - values[..., :-4]) / 4) / 3, steps[..., 2:-2] / 2
        )
        self.height = np.divide(mass, steps, out=np.zeros_like(mass), where=steps > 0)

    def _piece(self, table: Array, x: Array, element: Array, point: Array) -> tuple[Array, Array]:
        """The flat place of the node below x in a rising table, and where x lies between it and the next."""
        _, points, nodes = table.shape
        low = (element[:, None] * points + point) * nodes
        flat, last = table.ravel(), low + nodes - 2
        for step in 2 ** np.arange(int(np.log2(nodes)), -1, -1):
            ahead = np.minimum(low + step, last)
            low = np.where(flat[ahead] <= x, ahead, low)
        gap = flat[low + 1] - flat[low]
        return low, np.clip(np.divide(x - flat[low], gap, out=(x > flat[low]) * 1.0, where=gap > 0), 0, 1)

    def _cubic(self, x: Array, element: Array) -> tuple[Array, ...]:
        low, t = self._piece(self.values, x[:, None], element, np.arange(self.values.shape[1]))
        values, below, height = self.values.ravel(), self.below.ravel(), self.height.ravel()
        width, rise = values[low + 1] - values[low], below[low + 1] - below[low]
        first, second = (np.minimum(height[low + side] * width, 3 * rise) for side in (0, 1))
        return t, width, below[low], first, 3 * rise - 2 * first - second, first + second - 2 * rise

    def cdf(self, x: Array, element: Array) -> Array:
        t, _, a, b, c, d = self._cubic(x, element)
        return a + t * (b + t * (c + t * d))

    def pdf(self, x: Array, element: Array) -> Array:
        t, width, _, b, c, d = self._cubic(x, element)
        return np.divide(b + t * (2 * c + 3 * t * d), width, out=np.zeros_like(t), where=(t > 0) & (t < 1))

    def draw(self, u: Array, point: Array) -> Array:
        """One draw of each element at each of these points."""
        low, share = self._piece(self.below, u, np.arange(len(u)), point)
        values, below, height = self.values.ravel(), self.below.ravel(), self.height.ravel()
        width, rise = values[low + 1] - values[low], below[low + 1] - below[low] + 1e-300
        first, second = (np.minimum(height[low + side] * width / rise, 3) for side in (0, 1))
        t, c, d = share, 3 - 2 * first - second, first + second - 2
        for _ in range(4):
            t = np.clip(
                t - (t * (first + t * (c + t * d)) - share) / np.maximum(first + t * (2 * c + 3 * t * d), 0.1), 0, 1
            )
        return values[low] + t * width


@cache
def _integrator(count: int) -> Array:
    """From the shares of the nodes to the CDF at each, for a density that the nodes resolve (Stenger 1993)."""
    return 0.5 + special.sici(np.pi * (np.arange(count) - np.arange(count)[:, None]))[0] / np.pi
