"""Marginals that are weighted mixtures of conditionals: over the nodes of a quadrature rule, or over draws."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy
from scipy import special

from bayespe.laws.conditionals import Conditionals
from bayespe.laws.controls import Controls
from bayespe.laws.density import Density
from bayespe.laws.draws import Chains
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import Line, from_real, to_real
from bayespe.numerics.threads import side_by_side

#: Where a mode is sought, in sds. A pole that is narrower than these steps holds too little to count.
_SCAN = np.array([-12, -6, -3, -2, -1.2, -0.6, 0, 0.6, 1.2, 2, 3, 6, 12])
#: A moment of which the top's far tails hold a larger share may not exist.
_FAR_SHARE = 0.02
#: The Normal scores at which quantiles are tabulated, to draw or to plot with.
_LEVELS = np.linspace(-6.4, 6.4, 65)


class Blend(Density):
    """``rules`` has a row of weights for each of some equally good rules, whose disagreement is the error.

    ``far`` has rough weights for points beyond those rules, which show whether a moment exists.
    """

    costly = True

    def __init__(self, given: Conditionals, rules: Array, far: Array, floor: float) -> None:
        self.given, self.rules, self.far, self.weights = given, rules, far, rules.mean(axis=0)
        self.size, self.discrete, self.floor = len(given.mean), given.discrete, floor + given.error
        # Elements with the same data have the same law.
        used = np.flatnonzero(self.weights)
        marks = np.c_[given.mean[:, used[:: len(used) // 3 + 1]], given.sd[:, used[:: len(used) // 3 + 1]]]
        _, self._distinct, self._kind = np.unique(marks, axis=0, return_index=True, return_inverse=True)

    def _mixed(self, values: Callable[[Array, Array], Array], x: Array, element: Array, weights: Array) -> Array:
        x, element = np.broadcast_arrays(np.asarray(x, float), element)
        flat, own, step = x.ravel(), element.ravel(), max(1, 2**16 // len(self.weights))
        parts = side_by_side(
            lambda i: np.nan_to_num(values(flat[i : i + step], own[i : i + step])) @ weights,
            range(0, x.size or 1, step),
        )
        return np.concatenate(parts).reshape(x.shape + weights.shape[1:])

    def cdf(self, x: Array, element: Array) -> Array:
        return self._mixed(self.given.cdf, x, element, self.weights)

    @np.errstate(divide="ignore")
    def logpdf(self, x: Array, element: Array) -> Array:
        return np.log(np.maximum(self._mixed(self.given.pdf, x, element, self.weights), 0))

    def bounds(self) -> tuple[Array, Array]:
        return self.given.lower, self.given.upper

    @cached_property
    def line(self) -> Line:  # type: ignore[override]
        hints = self.spread(np.array([0.02, 0.16, 0.5, 0.84, 0.98]))
        lower, upper = self.bounds()
        return Line(curve=self.logpdf, lower=lower, upper=upper, discrete=self.discrete, hints=hints, density=0)

    @cached_property
    def error(self) -> Array:  # type: ignore[override]
        """That of a CDF. The rules may agree on one element by chance, so each takes a share of the worst."""
        some = self._distinct[:: len(self._distinct) // 64 + 1, None]
        x = self.centre()[some] + self._rough[1][some] * [-1, 0, 1]
        return np.full(
            self.size, np.ptp(self._mixed(self.given.cdf, x, some, self.rules.T), axis=-1).max() / 2 + self.floor
        )

    @cached_property
    def _rough(self) -> tuple[Array, Array]:
        """A centre and a width that heavy tails do not spoil."""
        (centre, width), step = np.empty((2, self.size)), max(1, 2**16 // len(self.weights))
        for rows in (slice(start, start + step) for start in range(0, self.size, step)):
            mean, sd = (np.nan_to_num(x[rows], posinf=0) for x in (self.given.mean, self.given.sd))
            trusted = self.weights / (sd + 1e-3 * (sd @ self.weights)[:, None] + 1e-300)
            centre[rows] = (mean * trusted).sum(axis=1) / trusted.sum(axis=1)
            width[rows] = np.hypot(sd, mean - centre[rows, None]) @ self.weights
        return centre, width

    def centre(self) -> Array:
        return self._rough[0]

    @cached_property
    @np.errstate(all="ignore")  # At a bound, or for an element that is fixed.
    def _frame(self) -> tuple[Array, Array]:
        """The same on the real line."""
        (centre, width), (lower, upper) = self._rough, self.bounds()
        room = np.minimum(centre - lower, upper - centre)
        step = np.where(np.isfinite(room), np.sqrt(np.log1p((width / room) ** 2)), width)
        return np.nan_to_num(to_real(centre, lower, upper), posinf=30, neginf=-30), np.nan_to_num(step, posinf=5)

    def _at(self, z: Array, element: Array) -> Array:
        (centre, step), (lower, upper) = self._frame, self.bounds()
        with np.errstate(all="ignore"):
            return from_real(centre[element] + step[element] * z, lower[element], upper[element])

    @cached_property
    def _steps(self) -> Array:
        """A discrete law's CDF at each of its values."""
        lower, upper = self.bounds()
        return self.cdf(lower[:, None] + np.arange(int((upper - lower).max()) + 1), self.rows)

    def ppf(self, q: Array, element: Array) -> Array:
        q, element = np.broadcast_arrays(np.asarray(q, float), element)
        if self.discrete:
            table, width = self._steps, self._steps.shape[1]
            places = np.searchsorted((table + 2 * self.rows).ravel(), np.clip(q - 1e-11, 0, 1) + 2 * element)
            return self.given.lower[element] + np.minimum(places - width * element, width - 1)
        pairs, back = np.unique(self._kind[element].ravel() + 1j * q.ravel(), return_inverse=True)
        return self._solved(pairs.imag, self._distinct[pairs.real.astype(int)])[back].reshape(q.shape)

    def _solved(self, q: Array, element: Array) -> Array:
        """The secant method on Normal scores, in which the CDF is nearly straight, kept within a bracket."""
        target = special.ndtri(np.clip(q, 1e-15, 1 - 1e-15))
        z, slope, low, high = target.copy(), np.ones(len(q)), np.full(len(q), -np.inf), np.full(len(q), np.inf)
        last, last_gap, todo = np.full(len(q), np.nan), np.zeros(len(q)), np.flatnonzero(self._frame[1][element] > 0)
        for _ in range(80):
            if not len(todo):
                break
            now = z[todo]
            gap = (
                special.ndtri(np.clip(self.cdf(self._at(now, element[todo]), element[todo]), 1e-17, 1 - 1e-16))
                - target[todo]
            )
            low[todo], high[todo] = np.where(gap < 0, now, low[todo]), np.where(gap < 0, high[todo], now)
            with np.errstate(all="ignore"):
                secant = (gap - last_gap[todo]) / (now - last[todo])
                slope[todo] = np.where(secant > 0, secant, np.where(np.isnan(secant), slope[todo], slope[todo] / 4))
                ahead = now - np.clip(gap / slope[todo], -4 - 2 * np.abs(now), 4 + 2 * np.abs(now))
                z[todo] = np.where((ahead >= low[todo]) & (ahead <= high[todo]), ahead, (low[todo] + high[todo]) / 2)
            settled = (np.abs(gap) < 1e-7) | (
                (np.abs(gap * last_gap[todo]) < 1e-6) & (secant > 0) & (np.abs(gap) < 1e-4)
            )
            last[todo], last_gap[todo] = now, gap
            todo = todo[~settled & (high[todo] - low[todo] > 1e-12)]
        return np.where(self._frame[1][element] > 0, self._at(z, element), self.centre()[element])

    def spread(self, q: Array) -> Array:
        if q.shape[-1] <= len(_LEVELS):
            return self.ppf(q, self.rows)
        return self.draw(np.broadcast_to(q, (self.size, q.shape[-1])), self.rows)

    @cached_property
    def _inverse(self) -> Array:
        return scipy.interpolate.PchipInterpolator(_LEVELS, self.ppf(special.ndtr(_LEVELS), self.rows), axis=1).c

    def draw(self, u: Array, element: Array) -> Array:
        if self.discrete:
            return self.ppf(u, element)
        z = np.clip(special.ndtri(u), _LEVELS[0], _LEVELS[-1])
        piece = np.clip(np.searchsorted(_LEVELS, z) - 1, 0, len(_LEVELS) - 2)
        return np.polyval(self._inverse[:, piece, element], z - _LEVELS[piece])

    def quantile(self, q: float) -> Numbers:
        if self.discrete:
            return super().quantile(q)
        x, own = self.ppf(np.asarray(q), self._distinct), self._distinct
        doubt = np.ptp(self._mixed(self.given.cdf, x, own, self.rules.T), axis=-1) / 2
        doubt = np.maximum(doubt, self.error[own] * max(2 * np.sqrt(q * (1 - q)), 0.1)) + 1e-6 * min(q, 1 - q)
        with np.errstate(all="ignore"):
            error = np.where(self._frame[1][own] > 0, doubt / np.exp(self.logpdf(x, own)), 0)
        return Numbers.of(x, error).without(doubt > min(q, 1 - q) / 2, Status.NOT_CONVERGED)[self._kind]

    def _moment(self, values: Array, scale: Array) -> Numbers:
        each, far = (
            np.where(self.weights > 0, values, 0) @ self.rules.T,
            np.abs(values[:, self.far > 0]) @ self.far[self.far > 0],
        )
        doubt = np.ptp(each, axis=1) / 2 + 3 * far
        found = Numbers.of(each.mean(axis=1), np.maximum(doubt, self.error * scale))
        return found.without(~(far <= _FAR_SHARE * scale) & np.isfinite(found.value), Status.HEAVY_TAILS)

    @np.errstate(invalid="ignore")  # A conditional's own moment may be infinite.
    def mean(self) -> Numbers:
        centre, width = self._rough
        offset = self._moment(self.given.mean - centre[:, None], width)
        return Numbers.of(centre + offset.value, offset.error, offset.code)

    @np.errstate(all="ignore")
    def sd(self) -> Numbers:
        mean = self.mean()
        squares = self.given.sd**2 + (self.given.mean - np.nan_to_num(mean.value, posinf=0)[:, None]) ** 2
        variance = self._moment(squares, 2 * np.where(self.weights > 0, squares, 0) @ self.weights)
        sd = np.sqrt(variance.value)
        return Numbers.of(sd, np.nan_to_num(variance.error / (2 * sd)), variance.code).where(np.isnan(mean.value), mean)

    def mode(self) -> Numbers:
        if self.discrete:
            return super().mode()
        own = self._distinct[:, None]
        best = self.logpdf(self._at(_SCAN, own), own).argmax(axis=1)
        z, step = _SCAN[best], np.gradient(_SCAN)[best]
        for shrink in (2, 3, 3):  # Parabolas through ever closer points.
            step = step / shrink
            heights = self._mixed(
                self.given.pdf, self._at(z[:, None] + step[:, None] * [-1, 0, 1], own), own, self.rules.T
            )
            with np.errstate(all="ignore"):
                left, middle, right = np.log(np.moveaxis(np.dstack([heights.mean(axis=2), heights]), 1, 0))
                bend = 2 * middle - left - right
                moves = np.clip(
                    np.nan_to_num(np.where(bend > 0, (right - left) / bend / 2, 9 * (right - left))), -1.5, 1.5
                )
            z = z + step * moves[:, 0]
        doubt = step * (np.ptp(moves, axis=1) + np.abs(moves[:, 0]) / 3 + step / 3)
        low, value, high = self._at(z[:, None] + doubt[:, None] * [-1, 0, 1], own).T
        found = Numbers.of(value, (high - low) / 2, Status.INTERIOR)
        for end, bound in zip((0, len(_SCAN) - 1), self.bounds(), strict=True):
            edge = Numbers.of(bound[self._distinct], status=Status.BOUNDARY)
            found = found.where(
                (best == end) & (self._frame[1][self._distinct] > 0),
                edge.without(np.isinf(edge.value), Status.NOT_CONVERGED),
            )
        return found[self._kind]


class Averaged(Chains):
    """Draws of a layer, whose means and CDFs are averages of its conditionals (Gelfand and Smith 1990)."""

    def __init__(self, values: Array, given: Conditionals, controls: Controls | None) -> None:
        super().__init__(values, discrete=given.discrete)
        self.given, self._smooth = given, Chains(given.mean.reshape(values.shape), controls)

    def mean(self) -> Numbers:
        self._smooth.moments = self.moments
        return self._smooth.mean()

    def sd(self) -> Numbers:
        mean = self.mean()
        squares = self.given.sd**2 + (self.given.mean - np.nan_to_num(mean.value)[:, None]) ** 2
        spread = Chains(squares.reshape(self.values.shape), self._smooth.controls)
        spread.moments = lambda: self.moments() / 2
        variance = spread.mean()
        sd = np.sqrt(np.maximum(variance.value, 1e-300))
        return Numbers.of(sd, variance.error / (2 * sd), variance.code).where(np.isnan(mean.value), mean)

    def quantile(self, q: float) -> Numbers:
        """Newton's steps from the draws' own quantile."""
        plain = super().quantile(q)
        if self.discrete or np.isnan(plain.value).any():
            return plain
        x, rows = plain.value, np.arange(self.size)
        for _ in range(2):
            slope = self.given.pdf(x, rows).mean(axis=1) + 1e-300
            below, doubt = self._smooth._average(np.nan_to_num(self.given.cdf(x, rows)).reshape(self.values.shape))
            step = np.clip((q - below) / slope, -5 * plain.error, 5 * plain.error)
            x = x + step
        found = Numbers.of(x, (doubt + self.given.error) / slope + np.abs(step) / 3)
        return plain.where(found.error < plain.error, found)
