"""Marginals whose density is known."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from bayespe.laws.law import Function, Law, Stitched
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.integrate.density_table import DensityTable, Integral
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.line import Line
from bayespe.numerics.optimise.univariate import maximise

#: An integral less accurate than this is withheld. It is what a pole inside the support leaves.
_WORST_ERROR = 1e-3
#: How far off the log density of an integral may be in the far tails, where Laplace's method gives it.
_ROUGH_DENSITY = 0.05


def _flat(method: Callable[[Array, Array], Array], x: Array, element: Array) -> Array:
    x, element = np.broadcast_arrays(np.asarray(x, float), element)
    # In parts, because each point takes a row of series coefficients.
    parts = [slice(start, start + 2**16) for start in range(0, max(x.size, 1), 2**16)]
    flat_x, flat_element = x.ravel(), element.ravel()
    return np.concatenate([method(flat_x[part], flat_element[part]) for part in parts]).reshape(x.shape)


class Density(Law):
    """Summarises a density by quadrature. Subclasses use formulas where they have them."""

    #: Fixed panels that serve most integrals, where a subclass has them.
    outline: Any = None

    def __init__(self, line: Line, table: DensityTable | None = None, error: Array | float = 0.0) -> None:
        self.line, self.size, self.discrete = line, len(line), line.discrete
        #: The relative error of the density itself.
        self.error = error
        if table is not None:
            self.table = table

    @cached_property
    def table(self) -> DensityTable:
        return tabulate(self.line)

    @property
    def rows(self) -> Array:
        return np.arange(self.size)[:, None]

    def logpdf(self, x: Array, element: Array) -> Array:
        return _flat(self.table.logpdf, x, element)

    def cdf(self, x: Array, element: Array) -> Array:
        return _flat(self.table.cdf, x, element)

    @property
    def cdf_error(self) -> Array:
        """For each element. A formula needs no table, and so has none of its error."""
        return np.zeros(self.size) + self.error + (self.table.error if "table" in vars(self) else 0.0)

    def ppf(self, q: Array, element: Array) -> Array:
        return _flat(self.table.quantile, q, element)

    def draw(self, u: Array, element: Array) -> Array:
        """``ppf``, to the accuracy that draws need."""
        return _flat(self.table.draw, u, element) if u.shape[-1] > 100 else self.ppf(u, element)

    def random(self, count: int, rng: np.random.Generator) -> Array:
        return self.draw(rng.uniform(1e-16, 1, (self.size, count)), self.rows)

    def bounds(self) -> tuple[Array, Array]:
        return self.line.lower, self.line.upper

    def spread(self, q: Array) -> Array:
        return self.ppf(q, self.rows)

    def sketch(self, z: Array, element: Array | None = None) -> Array:
        return super().sketch(z) if element is None else self.ppf(special.ndtr(z), element[:, None])

    def centre(self) -> Array:
        return self.table.centre

    def _checked(self, value: Array, error: Array, integral: Integral) -> Numbers:
        rough = (integral.relative_error > _WORST_ERROR + 8 * self.table.grain) & np.isfinite(value)
        return Numbers.of(value, error).without(rough, Status.NOT_CONVERGED)

    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        def weight(x: Array, element: Array) -> tuple[Array, Array]:
            values = np.broadcast_to(np.asarray(g(x, element), float), np.broadcast_shapes(x.shape, element.shape))
            return np.log(np.abs(values)), np.sign(np.nan_to_num(values))

        integral = self.table.integral(weight, breaks)
        with np.errstate(over="ignore", invalid="ignore"):  # The integral may be infinite.
            scale = np.exp(integral.shift)
            error = integral.error + integral.size * (self.table.error + self.error)
            return self._checked(integral.value * scale, error * scale, integral)

    def log_expect(self, log_g: Function) -> Numbers:
        integral = self.table.integral(lambda x, element: (log_g(x, element), np.ones(1)))
        error = integral.relative_error + self.table.error + self.error
        with np.errstate(divide="ignore", invalid="ignore"):  # The integral may be zero.
            found = self._checked(integral.shift + np.log(integral.value), error, integral)
        return found.without(self.table.cancels(log_g) & np.isfinite(found.value), Status.NOT_CONVERGED)

    def quantile(self, q: float) -> Numbers:
        doubt = (self.table.error + self.error + 1e-15)[:, None]
        low, value, high = self.ppf(np.clip(q + doubt * [-1, 0, 1], 0, 1), self.rows).T
        # Beyond the table, a quantile is somewhere between its end and the bound.
        gap = np.where(self.table.beyond(q), np.abs(np.transpose(self.bounds()) - value[:, None]), 0).sum(axis=1)
        found = Numbers.of(value, gap + (0.0 if self.discrete and doubt.max() < 1e-9 else (high - low) / 2))
        return found.without(gap == np.inf, Status.NOT_CONVERGED)

    def mode(self) -> Numbers:
        if not self.line.costly:
            found = maximise(replace(self.line, hints=self.table.peaks))
        else:
            found = maximise(replace(self.line, curve=self.table.logpdf, hints=self.table.edges, density=0))
        return found if self.discrete or not np.any(self.error) else self._or_bound(found)

    def _or_bound(self, peak: Numbers) -> Numbers:
        """The bound in place of a peak that the table cannot tell from it: little mass has only a rough density."""
        x = np.where(np.isnan(peak.value), self.centre(), peak.value)[:, None]
        below, ends = self.cdf(x, self.rows), np.transpose(self.line.ends)
        slack = np.minimum(self.cdf_error[:, None] / np.hstack([below, 1 - below]).clip(1e-300), _ROUGH_DENSITY)
        level = self.logpdf(ends, self.rows) > self.logpdf(x, self.rows) - slack
        for bound, near in zip(self.bounds(), level.T, strict=True):
            edge = Numbers.of(bound, np.abs(peak.value - bound) + peak.error, Status.BOUNDARY)
            peak = peak.where(near & np.isfinite(bound) & peak.has(Status.INTERIOR), edge)
        return peak


def _scattered(method: str) -> Any:
    """The method of a Scattered that hands each point to the part that has its element."""

    def dispatch(self: "Scattered", x: Array, element: Array) -> Array:
        x, element = np.broadcast_arrays(x, element)
        result, position, first = np.empty(x.shape), self.order[element], 0
        for _, law in self.parts:
            own = (position >= first) & (position < first + law.size)
            result[own], first = getattr(law, method)(x[own], position[own] - first), first + law.size
        return result

    return dispatch


class Scattered(Stitched, Density):
    """Several densities that each supply some of the elements."""

    parts: Sequence[tuple[Array, Density]]

    @staticmethod
    def of(parts: Sequence[tuple[Array, Density]]) -> Density:
        in_order = len(parts) == 1 and (np.diff(parts[0][0]) > 0).all()
        return parts[0][1] if in_order else Scattered(parts)

    logpdf, cdf, ppf, draw = (_scattered(method) for method in ("logpdf", "cdf", "ppf", "draw"))

    @property
    def cdf_error(self) -> Array:
        return np.concatenate([law.cdf_error for _, law in self.parts])[self.order]

    def bounds(self) -> Any:
        return tuple(np.concatenate([law.bounds() for _, law in self.parts], axis=1)[:, self.order])
