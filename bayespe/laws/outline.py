"""Many densities with one peak each, integrated on a few fixed panels.

Adaptive quadrature spends most of its time on finding where the mass is, which three quantiles already tell.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from bayespe.laws.law import Function
from bayespe.numbers import Array, Numbers
from bayespe.numerics.breaks import subdivided
from bayespe.numerics.integrate.panels import FRACTIONS, ORDER, TO_SERIES, WEIGHTS
from bayespe.numerics.line import distinct, inside, log_jacobian, to_real

type OnLine = Callable[[Array], tuple[Array, Array]]

#: The Normal scores of the three quantiles. Beyond 8 a probability is too near 1 for floating point.
ANCHORS = np.array([-7.5, 0.0, 7.5])
#: The scores that bound the panels on each side. No two nodes of the body are more than a quarter of an sd apart.
_EDGES = np.array([0.0, 2.5, 5.0, 9.0])
#: Where the tails are probed, from the panels' ends to those of floating point.
_FAR = np.array([9.0, 11.0, 16.0, 40.0, 1e60])
#: The largest error, as a part of E|g|: on plain panels, and on graded ones, after which quadrature is very slow.
_TOLERANCES = 1e-5, 3e-4
#: Or this part of g, where that is zero in all but a far tail.
_NEGLIGIBLE = 1e-9
#: Arrays of this many numbers stay in the processor's cache.
_BLOCK = 2**15
#: Nodes that crowd toward both ends of a panel, and the slope of the map to them.
_GRADED = FRACTIONS**2 * (3 - 2 * FRACTIONS), 6 * FRACTIONS * (1 - FRACTIONS)
#: From a panel's values to its integral and its two last Chebyshev coefficients.
_MEASURES = np.vstack([WEIGHTS, TO_SERIES[:, -2:].T])


class Outline:
    """A smooth map from Normal scores to about the quantiles: on the real line, a parabola on each side of the median.

    ``on_line`` takes points of the real line to their values, and to their own log density but for a constant.
    ``height`` is the log density at the median. Inside this class, the elements run along the last axis.
    """

    @np.errstate(all="ignore")  # A quantile may round onto a bound.
    def __init__(self, on_line: OnLine, quantiles: Array, height: Array, bounds: Array) -> None:
        self.on_line, self.bounds, self.size = on_line, bounds, len(height)
        self.ends, self.rows = inside(*bounds), np.arange(self.size)[:, None]
        low, self.middle, high = to_real(quantiles, *bounds)
        height = height + log_jacobian(quantiles[1], *bounds)
        self.offset, slope = height - on_line(self.middle)[1], np.exp(-height) / np.sqrt(2 * np.pi)
        reach = np.array([self.middle - low, high - self.middle]) / ANCHORS[-1]
        self.slopes = np.minimum(slope, 1.5 * reach)
        self.bends = (reach - self.slopes) / ANCHORS[-1]
        #: The elements for which the map holds. It fails where they differ by rounding, or have power tails.
        self.holds = ((reach > 0) & (reach < 10 * slope)).all(axis=0) & np.isfinite(self.offset)

    def _at(self, z: Array, side: int) -> tuple[Array, Array, Array]:
        """At scores of at least 0 on one side: the values, and the log density and the slope on the real line."""
        near = np.minimum(z, _EDGES[-1])  # Farther out a parabola might turn back.
        bent = self.bends[side] * near
        rate = self.slopes[side] + 2 * bent
        away = rate * z - bent * near
        x, logs = self.on_line(self.middle + away if side else self.middle - away)
        return np.minimum(np.maximum(x, self.ends[0]), self.ends[1]), logs + self.offset, rate

    @np.errstate(all="ignore")
    def values(self, z: Array) -> Array:
        """The values at some scores, a row for each element."""
        return np.array([self._at(abs(score), int(score > 0))[0] for score in z]).T

    @np.errstate(all="ignore")
    def rule(self, z: Array) -> tuple[Array, Array]:
        """Rough nodes and weights for evenly spaced scores, a row for each element."""
        x, logs, rate = np.array([self._at(abs(score), int(score > 0)) for score in z]).transpose(1, 2, 0)
        return np.ascontiguousarray(x), np.ascontiguousarray(special.softmax(logs + np.log(rate), axis=1))

    def _edges(self, breaks: Array, side: int) -> Array:
        """The scores that bound one side's panels."""
        gap = (2 * side - 1) * (to_real(breaks.T, *self.bounds) - self.middle)
        slope, bend = self.slopes[side], self.bends[side]
        z = 2 * gap / (slope + np.sqrt(slope**2 + 4 * bend * gap))
        # A corner that was found in two ways is one corner.
        z = np.where((z > 0) & (z < _EDGES[-1]), z.round(12), np.nan)
        fixed = np.broadcast_to(_EDGES, (self.size, len(_EDGES)))
        if np.isnan(z).all():
            return _EDGES[:, None]
        return np.nan_to_num(distinct(np.hstack([fixed, z.T])).T, nan=_EDGES[-1]).copy()

    @np.errstate(all="ignore")  # The function is the user's.
    def expect(self, g: Function, breaks: Array, graded: bool = False) -> tuple[Numbers, Array]:
        """E[g], and the elements for which it is accurate. ``graded`` suits a root at a break, as in abs(x) ** 1.5."""
        fractions, stretch = _GRADED if graded else (FRACTIONS, np.ones(ORDER))
        value, error, size, mass, tail = np.zeros((5, self.size))
        step, terms = max(1, _BLOCK // self.size), np.empty((ORDER, self.size))

        def values_at(x: Array) -> Array:
            return np.broadcast_to(np.asarray(g(x.T, self.rows), float), x.T.shape).T

        for side in (0, 1):
            edges = self._edges(breaks, side)
            if graded:
                edges = subdivided(edges.T, 2).T
            for start, length in zip(edges[:-1], np.diff(edges, axis=0), strict=True):
                for part in (slice(i, i + step) for i in range(0, ORDER, step)):
                    x, logs, rate = self._at(start + length * fractions[part, None], side)
                    weights = np.exp(logs) * rate * (length * stretch[part, None])
                    terms[part] = values_at(x) * weights
                    mass += WEIGHTS[part] @ weights
                integral, *last = _MEASURES @ terms
                value, error = value + integral, error + np.abs(last).sum(axis=0)
                size += WEIGHTS @ np.abs(terms)
            # Between two probes, g is taken to be as large as at either, with the mass beyond the inner one.
            x, logs, rate = self._at(_FAR[:, None], side)
            far, logs = np.abs(values_at(x)), np.fmax(logs + np.log(rate), -_FAR[-1])
            far = np.where(np.isnan(far) & (logs < -40), 0, far)
            far[-1, np.isinf(far[-1]) & (logs[-1] < -700)] = 0  # An overflow.
            rims = np.exp(np.log(np.maximum(far[:-2], far[1:-1])) + logs[:-2]).sum(axis=0)
            error += rims + np.exp(np.log(far[-2:]) + logs[-2:]).sum(axis=0)
            tail = np.maximum(tail, far[(far > 0).argmax(axis=0), self.rows[:, 0]])
        error += np.abs(mass - 1) * size
        allowed = _TOLERANCES[graded] * size + _NEGLIGIBLE * tail * (
            values_at(self._at(np.zeros((1, 1)), 0)[0])[0] == 0
        )
        return Numbers.of(value, error), self.holds & (error <= allowed) & (error < np.inf)
