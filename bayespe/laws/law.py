"""What all marginal posteriors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from bayespe.numbers import Array, Numbers
from bayespe.numerics.line import finite_or

#: ``g(x, element)``, for arrays that broadcast.
type Function = Callable[[Array, Array], Array]


class Law(ABC):
    """The marginal distribution of each element of a flattened array."""

    size: int
    discrete: bool = False

    @abstractmethod
    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        """E[g]. ``breaks`` has a row for each element, of points where g has a corner or a step."""

    def log_expect(self, log_g: Function) -> Numbers:
        """log E[exp(log_g)], without overflow."""
        with np.errstate(all="ignore"):
            top = log_g(self.spread(np.array([0, 0.5, 1])), np.arange(self.size)[:, None]).max(axis=1)
            found = self.expect(lambda x, element: np.exp(log_g(x, element) - top[element]))
            return Numbers.of(top + np.log(found.value), found.error / found.value, found.code)

    @abstractmethod
    def quantile(self, q: float) -> Numbers:
        """The least value at which the CDF reaches q."""

    @abstractmethod
    def mode(self) -> Numbers:
        """The marginal mode."""

    @abstractmethod
    def spread(self, q: Array) -> Array:
        """Plain quantiles, a row for each element: good enough to scan or draw with."""

    def sketch(self, z: Array, element: Array | None = None) -> Array:
        """About the quantiles at these Normal scores, for a scan: a row for each element, or for each of some."""
        return self.spread(special.ndtr(z))[slice(None) if element is None else element]

    def spread_error(self, q: Array) -> Array:
        """The error of ``spread`` at one level for each element."""
        return self.quantile(float(np.clip(np.median(q), 1e-3, 1 - 1e-3))).error

    @property
    def unseen(self) -> Array:
        """For each element, the probability of a region that the law may know nothing of."""
        return np.zeros(self.size)

    def rough(self, g: Function, breaks: Array | None = None) -> Array:
        """E[g] alone, for a search: no error, and no judgement of the tails."""
        return self.expect(g, breaks).value

    def mean(self) -> Numbers:
        centre = self.centre()
        offset = self.expect(lambda x, element: x - centre[element])
        return Numbers.of(centre + offset.value, offset.error, offset.code)

    def sd(self) -> Numbers:
        mean = self.mean()
        centre = finite_or(mean.value, self.centre())
        variance = self.expect(lambda x, element: (x - centre[element]) ** 2)
        sd = np.sqrt(np.maximum(variance.value, 0))
        error = variance.error / np.fmax(np.fmax(2 * sd, np.sqrt(variance.error)), 1e-300)
        return Numbers.of(sd, error, variance.code).where(np.isnan(mean.value), mean)

    def centre(self) -> Array:
        """Some central value, to subtract before sums lose digits."""
        return finite_or(self.spread(np.array([0.5]))[:, 0], 0)

    def scale(self) -> Array:
        """A positive measure of width that exists whatever the tails: the sd, for a Normal."""
        low, high, least, most = self.spread(np.array([0.1587, 0.8413, 1e-4, 1 - 1e-4])).T
        return np.where(high > low, (high - low) / 2, np.where(most > least, (most - least) / 4, 1.0))


class Stitched(Law):
    """Several laws that each supply the elements at some places."""

    def __init__(self, parts: Sequence[tuple[Array, Law]]) -> None:
        self.parts, self.discrete = parts, all(law.discrete for _, law in parts)
        self.order = np.argsort(np.concatenate([places for places, _ in parts]))
        self.size = len(self.order)

    def _gather(self, ask: Callable[[Array, Law], Numbers]) -> Numbers:
        return Numbers.join([ask(places, law) for places, law in self.parts])[self.order]

    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        rows = np.empty((self.size, 0)) if breaks is None else breaks
        return self._gather(lambda at, law: law.expect(lambda x, e: g(x, at[e]), rows[at]))

    def rough(self, g: Function, breaks: Array | None = None) -> Array:
        rows = np.empty((self.size, 0)) if breaks is None else breaks
        return self._gather(lambda at, law: Numbers.of(law.rough(lambda x, e: g(x, at[e]), rows[at]))).value

    def log_expect(self, log_g: Function) -> Numbers:
        return self._gather(lambda at, law: law.log_expect(lambda x, e: log_g(x, at[e])))

    def quantile(self, q: float) -> Numbers:
        return self._gather(lambda at, law: law.quantile(q))

    def mean(self) -> Numbers:
        return self._gather(lambda at, law: law.mean())

    def sd(self) -> Numbers:
        return self._gather(lambda at, law: law.sd())

    def mode(self) -> Numbers:
        return self._gather(lambda at, law: law.mode())

    def spread(self, q: Array) -> Array:
        return np.concatenate([law.spread(q if q.ndim == 1 else q[at]) for at, law in self.parts])[self.order]

    def spread_error(self, q: Array) -> Array:
        return np.concatenate([law.spread_error(q[at]) for at, law in self.parts])[self.order]

    @property
    def unseen(self) -> Array:
        return np.concatenate([law.unseen for _, law in self.parts])[self.order]

    def centre(self) -> Array:
        return np.concatenate([law.centre() for _, law in self.parts])[self.order]


class Known(Law):
    """Numbers that are not in doubt, or that are withheld."""

    def __init__(self, numbers: Numbers) -> None:
        self.numbers, self.size = numbers, len(numbers.value)

    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        with np.errstate(all="ignore"):  # The function is the user's.
            values = np.broadcast_to(g(self.numbers.value, np.arange(self.size)), self.size)
        return Numbers.of(values).where(np.isnan(self.numbers.value), self.numbers)

    def log_expect(self, log_g: Function) -> Numbers:
        return self.expect(log_g)

    def quantile(self, q: float) -> Numbers:
        return self.numbers

    def mode(self) -> Numbers:
        return self.numbers

    def spread(self, q: Array) -> Array:
        return self.numbers.value[:, None] + 0 * q
