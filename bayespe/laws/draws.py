"""Marginals known through draws, with Monte Carlo errors."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property

import numpy as np
from scipy import special

from bayespe.laws.controls import Controls
from bayespe.laws.law import Function, Law
from bayespe.numbers import Array, Numbers, Status, is_constant
from bayespe.numerics import chains
from bayespe.numerics.smoothing import peaks
from bayespe.numerics.threads import side_by_side

#: A mean exists for Pareto shapes below 1 and has a standard error below 0.5. The estimate from 4000 draws is good
#: to about 0.14, so this lets very few infinite means through, and keeps LogNormal-like tails.
HEAVIEST_TAIL = 0.6
#: With fewer draws than this beyond a quantile, its error cannot be estimated.
_FEWEST_BEYOND = 2
#: With fewer effective draws than this beyond a quantile, it is far: its neighbours say little of the density there.
_FAR_QUANTILE = 50
#: With more numbers than this in its draws, a quantity has control variates for no quantile but the median.
_MANY = 2 * 10**6
#: A value with this share of the draws leads by over five errors, even at the least ESS that is trusted.
_OVERWHELMING = 0.75


class Draws(Law):
    """``values`` has the shape (element, run, draw); ``weights``, if any, that of one element."""

    #: Gives the order below which the moments are known to exist, whatever the tails of the draws look like.
    moments: Callable[[], float] = staticmethod(lambda: 0.0)
    _judges_tails = True

    def __init__(self, values: Array, weights: Array | None = None, *, discrete: bool = False) -> None:
        self.size, self.discrete = len(values), discrete or values.dtype.kind != "f"
        fixed = is_constant(values[:, :, :16]) if self.size else np.zeros(0, bool)
        if not self.discrete and fixed.any():  # Rounding noise would pass for a distribution with odd tails.
            fixed[fixed] = is_constant(values[fixed])
            values = np.where(fixed[:, None, None], np.median(values[:, :1, :15], axis=2, keepdims=True), values)
        self.values = values
        self.weights = None if weights is None else weights / weights.mean(axis=1, keepdims=True)
        #: How many draws of the parameters lie behind the values.
        self.count = values[0].size / (1 if self.weights is None else (self.weights**2).mean()) if self.size else 1

    @property
    def unseen(self) -> Array:
        # Five times this escapes every draw once in 20,000 runs.
        return np.full(self.size, 2 / self.count)

    @abstractmethod
    def _average(self, values: Array) -> tuple[Array, Array]:
        """The mean of each row, and its error."""

    def _parts(self) -> Iterator[tuple[Array, Array]]:
        step = max(1, 2**17 // self.values[0].size)
        for start in range(0, self.size, step):
            yield self.values[start : start + step].astype(float), np.arange(start, min(start + step, self.size))

    def _judged(self, values: Array) -> Numbers:
        finite = np.isfinite(values).all(axis=(1, 2))
        clean = np.where(finite[:, None, None], values, 0.0)
        found, heavy = Numbers.of(*self._average(clean)), self._tail_shape(clean) > HEAVIEST_TAIL
        if self._judges_tails:
            found = found.without(heavy, Status.HEAVY_TAILS)
        else:
            found = Numbers.of(found.value, found.error + np.where(heavy, _tail_share(clean), 0))
        return found.where(~finite, Numbers.of(values.mean(axis=(1, 2))))

    def _tail_shape(self, values: Array) -> Array:
        return chains.tail_shape(values)

    def _moment(self, ask: Callable[[Law], Numbers], order: int) -> Numbers:
        found = ask(self)
        if not found.has(Status.HEAVY_TAILS).any() or self.moments() <= order:
            return found
        trusting = copy(self)
        trusting._judges_tails = False
        return ask(trusting)

    @cached_property
    def _first_moment(self) -> Numbers:
        return self._moment(Law.mean, 1)

    def mean(self) -> Numbers:
        return self._first_moment

    def sd(self) -> Numbers:
        return self._moment(Law.sd, 2)

    def _applied(self, g: Function) -> Iterator[Array]:
        return (np.broadcast_to(np.asarray(g(x, rows[:, None, None]), float), x.shape) for x, rows in self._parts())

    @np.errstate(all="ignore")
    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        return Numbers.join(side_by_side(self._judged, self._applied(g)))

    @np.errstate(all="ignore")
    def rough(self, g: Function, breaks: Array | None = None) -> Array:
        return np.concatenate([self._plain(values) for values in self._applied(g)])

    def _plain(self, values: Array) -> Array:
        return (values if self.weights is None else values * self.weights).mean(axis=(1, 2))

    @cached_property
    def _sorted(self) -> tuple[Array, Array | None]:
        flat = self.values.reshape(self.size, -1).astype(float)
        if self.weights is None:
            return np.sort(flat, axis=1), None
        order = np.argsort(flat, axis=1)
        return np.take_along_axis(flat, order, axis=1), np.cumsum(self.weights.ravel()[order], axis=1)

    def spread(self, q: Array) -> Array:
        ordered, cumulative = self._sorted
        count = ordered.shape[1]
        targets = np.broadcast_to(q, (self.size, q.shape[-1])) * count
        if cumulative is None:
            index = np.ceil(targets - 1e-9).astype(int) - 1
        else:
            index = np.stack([np.searchsorted(row, target) for row, target in zip(cumulative, targets, strict=True)])
        return np.take_along_axis(ordered, np.clip(index, 0, count - 1), axis=1)

    def _level_error(self, below: Array) -> Array:
        """The error of the plain share of draws below a value."""
        return self._average(below)[1]

    def spread_error(self, q: Array) -> Array:
        count, value = self.values[0].size, self.spread(q[:, None])
        doubt = np.concatenate([self._level_error((x <= value[rows, None]) * 1.0) for x, rows in self._parts()])
        doubt, tail, inward = np.maximum(doubt, 1 / count), np.minimum(q, 1 - q), np.where(q < 0.5, 1, -1)
        with np.errstate(invalid="ignore"):  # Draws may be infinite.
            error = np.ptp(self.spread(q[:, None] + 3 * doubt[:, None] * [-1, 1]), axis=1) / (3 if self.discrete else 6)
            if (far := (doubt > tail / np.sqrt(_FAR_QUANTILE)) & (tail < 0.1)).any():
                # The outermost draws crowd together just when they fall short. Farther in they give the tail's scale.
                tail, start = np.maximum(tail, 1 / count), np.clip(3 * tail, 10 / count, 0.12)
                levels = (q > 0.5)[:, None] + (inward * start)[:, None] * [1, 4]
                scale = np.ptp(self.spread(levels), axis=1) / np.log(4)
                growth = (2 * start / tail) ** chains.tail_shape(self.values * 1.0).clip(0, 1)
                error = np.where(far, np.maximum(error, scale * growth * np.minimum(doubt / tail, 1)), error)
        return error

    def quantile(self, q: float) -> Numbers:
        found = Numbers.of(self.spread(np.array([q]))[:, 0], self.spread_error(np.full(self.size, q)))
        found = found.without(np.isnan(self._sorted[0][:, -1]), Status.UNDEFINED)
        return found.without(np.array(min(q, 1 - q) * self.values[0].size < _FEWEST_BEYOND), Status.NOT_CONVERGED)

    @np.errstate(all="ignore")  # Draws may be infinite.
    def mode(self) -> Numbers:
        """From a kernel density. The error covers the spread over runs and the change with the bandwidth."""
        ends, scale, centre = self.spread(np.array([5e-4, 1 - 5e-4])), self.scale(), self.centre()
        if self.discrete:
            value, error = np.transpose([self._commonest(row) for row in self.values])
        else:
            value, error = np.hstack(
                [self._peaks(x, ends[rows], scale[rows], centre[rows]) for x, rows in self._parts()]
            )
        return Numbers.of(value, error, np.where(np.isnan(value), Status.NOT_UNIQUE.code, Status.INTERIOR.code))

    def _commonest(self, values: Array) -> tuple[float, float]:
        levels, counts = np.unique(values, return_counts=True)
        order = np.argsort(-counts)[:64]
        levels = levels[order].astype(float)
        if self.weights is None and counts[order[0]] > _OVERWHELMING * values.size:
            return levels[0], 0.0
        hits = (values == levels[:, None, None]) * 1.0
        best = int(self._average(hits)[0].argmax())
        lead, doubt = self._average(hits[best] - hits)
        return levels[best], float(np.abs(levels - levels[best])[lead <= 3 * doubt].max()) / 2

    def _peaks(self, values: Array, ends: Array, scale: Array, centre: Array) -> Array:
        found = np.where(ends[:, 0] == ends[:, 1], [ends[:, 0], np.zeros(len(ends))], np.nan)
        ends = np.clip(ends, *(centre + scale * [[-12], [12]])[..., None]) + np.where(np.isfinite(ends), 0, np.nan)
        if (own := ends[:, 0] < ends[:, 1]).any():
            bandwidth = 0.8 * scale[own] * values[0].size ** (-1 / 7)
            found[:, own] = peaks(np.nan_to_num(values[own], nan=np.inf), self.weights, ends[own], bandwidth)
        return found


def _tail_share(values: Array) -> Array:
    """What the mean owes to the last 0.1% of each side, if the tail goes on as a LogNormal's does."""
    z = np.array([1.3, 2.7])
    low, centre, high = np.split(np.quantile(values, special.ndtr([*-z, 0, *z]), axis=(1, 2)), [2, 3])
    inner, outer = np.log(np.maximum(np.abs([low - centre, high - centre]), 1e-300)).swapaxes(0, 1)
    slope = np.minimum((outer - inner) / np.ptp(z), 5)
    return np.exp(outer - slope * z[1] + slope**2 / 2 + special.log_ndtr(slope - 3.1)).sum(axis=0)


class Replicates(Draws):
    """Independent runs of a randomised rule. The error comes from the spread of the runs."""

    def _average(self, values: Array) -> tuple[Array, Array]:
        terms = values if self.weights is None else values * self.weights
        means, flat = terms.mean(axis=2), terms.reshape(len(terms), -1)
        # The runs can agree by chance on the few points that stand out from the rest.
        ends = np.partition(flat, [15, -16], axis=1)
        lumps = np.maximum(ends[:, 15] - ends[:, :16].min(axis=1), ends[:, -16:].max(axis=1) - ends[:, -16])
        scatter = means.std(axis=1, ddof=1) / np.sqrt(means.shape[1])
        return means.mean(axis=1), np.hypot(scatter, 2 * lumps / flat.shape[1])

    def _tail_shape(self, values: Array) -> Array:
        return chains.tail_shape(values if self.weights is None else values * self.weights)


class Reweighted(Draws):
    """Markov chains with importance weights."""

    def _average(self, values: Array) -> tuple[Array, Array]:
        mean = self._plain(values)
        return mean, chains.cautious_error((values - mean[:, None, None]) * self.weights)


class Chains(Draws):
    """Markov chains, with control variates where they help."""

    def __init__(self, values: Array, controls: Controls | None = None, *, discrete: bool = False) -> None:
        super().__init__(values, discrete=discrete)
        self.controls = controls

    def _plain(self, values: Array) -> Array:
        if self.controls is None or not np.isfinite(values).all():
            return super()._plain(values)
        return self.controls.adjusted_mean(values)

    def _average(self, values: Array) -> tuple[Array, Array]:
        mean, error = values.mean(axis=(1, 2)), chains.cautious_error(values)
        if self.controls is None:
            return mean, error
        shift, smaller = self.controls.average(values - mean[:, None, None])
        better = (smaller < error) & (np.abs(shift) < 5 * error)
        return np.where(better, mean + shift, mean), np.where(better, smaller, error)

    def _level_error(self, below: Array) -> Array:
        return chains.standard_error(below)

    @np.errstate(all="ignore")
    def quantile(self, q: float) -> Numbers:
        plain = super().quantile(q)
        far = min(q, 1 - q) * self.count < _FAR_QUANTILE or (q != 0.5 and self.values.size > _MANY)
        if self.controls is None or self.discrete or far:
            return plain
        step = min(0.05, q / 2, (1 - q) / 2)
        slope = np.diff(self.spread(np.array([q - step, q + step])))[:, 0] / (2 * step)
        controlled = self.controls.quantile
        found = Numbers.join(
            side_by_side(lambda part: controlled(part[0], q, plain.value[part[1]], slope[part[1]]), self._parts())
        )
        better = (found.error < plain.error) & (np.abs(found.value - plain.value) < 5 * plain.error)
        return plain.where(better, found)
