"""The DensityTable of a continuous variable: a Chebyshev series on each panel."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from bayespe.numbers import Array
from bayespe.numerics.integrate import panels as quadrature
from bayespe.numerics.integrate.density_table import DensityTable
from bayespe.numerics.integrate.panels import Panels, Sums, Weight, series_at
from bayespe.numerics.line import Line, along, fraction, spans

_CELLS = 64


class ContinuousTable(DensityTable):
    def _fill(self) -> None:
        self.panels = self._evaluate(self.line, self._filled)

    def _evaluate(self, line: Line, intervals: Array) -> Panels:
        group, place = np.nonzero(intervals)
        anchors = np.stack([line.lower, line.upper, self.centre], axis=1)[group]
        return quadrature.evaluate(line, group, spans(self.edges[group, place], self.edges[group, place + 1], anchors))

    def _normalise(self) -> None:
        panels = replace(self.panels, logs=self.panels.logs - self.log_total[self.panels.group, None])
        self.panels = panels[np.lexsort((along(panels.span, np.full(1, 0.5))[:, 0], panels.group))]
        self._normal = replace(self.line, curve=lambda x, group: self.line.curve(x, group) - self.log_total[group])
        self._tails, density = self.panels[:0], np.exp(self.panels.logs)
        #: Each panel's series for the CDF and for the density.
        self._cdf, self._pdf = density @ quadrature.TO_INTEGRAL, density @ quadrature.TO_SERIES
        self._index(self.panels.group, mass := self._cdf.sum(axis=1))
        self._cdf[:, 0] += self._cumulative - mass

    def _sums(self, weight: Weight | None, breaks: Array | None, wanted: Array) -> Sums:
        if weight is None:
            self.panels, sums = quadrature.refine(self.line, self.panels[wanted[self.panels.group]], self.tolerance)
            return sums
        if (needed := self._newly_live(weight, wanted)).any():
            self._tails = Panels.join([self._tails, self._evaluate(self._normal, needed)])
        panels = Panels.join([self.panels, self._tails])
        panels = panels[wanted[panels.group]]
        for column in () if breaks is None else breaks.T:
            start, stop = panels.ends
            x = column[panels.group]
            at = fraction(panels.span, x)
            within = (start < x) & (x < stop) & (at > 1e-12) & (at < 1 - 1e-12)
            panels = Panels.join([panels[~within], panels[within].cut(self._normal, self.tolerance, at[within])])
        return quadrature.refine(self._normal, panels, self.tolerance, weight)[1]

    def _place(self, x: Array, group: Array) -> tuple[Array, Array, Array]:
        """The panel of each point, how far along it the point is, and whether it is inside."""
        starts, stops = self.panels.ends
        panel = self._find(stops, x, group)
        nearest = np.clip(x, starts[panel], stops[panel])
        return panel, np.clip(fraction(self.panels.span[panel], nearest), 0, 1), nearest == x

    def cdf(self, x: Array, group: Array) -> Array:
        panel, t, _ = self._place(x, group)
        return np.clip(series_at(self._cdf[panel], t), 0, 1)

    def logpdf(self, x: Array, group: Array) -> Array:
        if not self.line.costly:
            return super().logpdf(x, group)
        panel, t, inside = self._place(x, group)
        with np.errstate(divide="ignore", invalid="ignore"):  # A panel or a point may have no density.
            series = self.panels.logs @ quadrature.TO_SERIES
            smooth = np.abs(series[:, -2:]).sum(axis=1) < 1e-4
            logs = np.where(
                smooth[panel], series_at(series[panel], t), np.log(series_at(self._pdf[panel], t).clip(1e-300))
            )
            logs -= quadrature.log_stretch(self.panels.span[panel], x[:, None])[:, 0]
        logs[~inside] = super().logpdf(x[~inside], group[~inside])
        return logs

    @cached_property
    def _cells(self) -> tuple[Array, Array]:
        """At even steps along each panel: the group plus the CDF, which rises throughout, and the density."""
        t = np.linspace(-1, 1, _CELLS + 1)
        cdf, density = (series @ chebvander(t, series.shape[1] - 1).T for series in (self._cdf, self._pdf))
        keys = np.maximum.accumulate((cdf.clip(0, 1) + self.panels.group[:, None]).ravel())
        return keys, density.clip(1e-300).ravel()

    def draw(self, q: Array, group: Array) -> Array:
        keys, density = self._cells
        first, last = ((_CELLS + 1) * end[group] for end in (self._first, self._last))
        cell = np.clip(np.searchsorted(keys, q + group) - 1, first, last + _CELLS - 1)
        with np.errstate(divide="ignore", invalid="ignore"):  # A cell may have no mass.
            share = np.clip(np.nan_to_num((q + group - keys[cell]) / (keys[cell + 1] - keys[cell])), 0, 1)
            # Within a cell the density is taken as a straight line.
            left = density[cell] / (density[cell] + density[cell + 1])
            within = np.nan_to_num(share / (left + np.sqrt(left**2 + share * (1 - 2 * left))))
        panel, place = np.divmod(cell, _CELLS + 1)
        return self._point(panel, np.minimum((place + within) / _CELLS, 1), group)

    def _point(self, panel: Array, t: Array, group: Array) -> Array:
        return self.line.clip(along(self.panels.span[panel], t[:, None])[:, 0], group)

    def quantile(self, q: Array, group: Array) -> Array:
        # Newton's method, as the density is at hand. SciPy's find_root cannot use it.
        panel = self._find(self._cumulative, q, group)
        integral, series = self._cdf[panel], self._pdf[panel]
        t, low, high = np.full(len(q), 0.5), np.zeros(len(q)), np.ones(len(q))
        active = np.arange(len(q))
        for _ in range(60):
            now = t[active]
            excess = series_at(integral[active], now) - q[active]
            low[active], high[active] = np.where(excess < 0, now, low[active]), np.where(excess < 0, high[active], now)
            with np.errstate(all="ignore"):  # Where the density is zero, bisection takes over.
                newton = now - excess / series_at(series[active], now)
            safe = (newton >= low[active]) & (newton <= high[active])
            t[active] = np.where(safe, newton, (low[active] + high[active]) / 2)
            active = active[np.abs(t[active] - now) > np.where(safe, 1e-8, 1e-14)]
            if not len(active):
                break
        return self._point(panel, t, group)
