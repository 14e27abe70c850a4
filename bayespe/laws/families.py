"""Named families, by formula. Parameters are flat arrays with an entry for each element."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special

from bayespe.laws.density import Density
from bayespe.laws.law import Function, Law
from bayespe.laws.outline import ANCHORS, Outline
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import Line, from_real, log_jacobian

# What SciPy's special functions and their inverses keep to, as a part of the value.
_ACCURACY = 1e-14
#: From this many elements on, fixed panels go before adaptive quadrature, which gives more digits in more time.
_MANY = 1000


def _number(values: Array) -> str:
    first = values.flat[0]
    if (values == first).all():
        return f"{first:.6g}"
    return "[" + ", ".join(f"{value:.6g}" for value in values[:4]) + (", ...]" if len(values) > 4 else "]")


class NamedDensity(Density):
    """A subclass declares its support and its formulas, which take any point and then the parameters."""

    name: str
    error = 0.0
    lower: Any = -np.inf
    upper: Any = np.inf
    logpdf_of: Callable[..., Array]
    cdf_of: Callable[..., Array]
    _ppf: Callable[..., Array]
    _mean: Callable[..., Array]
    _sd: Callable[..., Array]
    _mode: Callable[..., Array]

    def __init__(self, **parameters: Any) -> None:
        arrays = np.broadcast_arrays(*(np.asarray(value, float) for value in parameters.values()))
        self.parameters = {name: np.ravel(array) for name, array in zip(parameters, arrays, strict=True)}
        self.size = arrays[0].size

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={_number(values)}' for name, values in self.shown().items())})"

    def shown(self) -> dict[str, Array]:
        return self.parameters

    def at(self, element: Any = slice(None)) -> list[Array]:
        return [values[element] for values in self.parameters.values()]

    @cached_property
    def line(self) -> Line:  # type: ignore[override]
        (lower, upper), hints = self.bounds(), self.spread(np.array([0.16, 0.5, 0.84]))
        return Line(curve=self.logpdf, lower=lower, upper=upper, hints=hints, density=0)

    def take(self, element: Array) -> Self:
        """The law of some elements."""
        part = copy(self)
        for cached in ("line", "table", "outline", "_median"):
            vars(part).pop(cached, None)
        NamedDensity.__init__(part, **dict(zip(self.parameters, self.at(element), strict=True)))
        part.lower, part.upper = (bound[element] for bound in self.bounds())
        return part

    @cached_property
    def _median(self) -> Array:
        return Law.centre(self)

    def centre(self) -> Array:
        return self._median

    def scale(self) -> Array:
        if self.outline is None or not self.outline.holds.all():
            return super().scale()
        return np.ptp(self.outline.values(np.array([-1.0, 1.0])), axis=1) / 2

    def on_line(self, u: Array) -> tuple[Array, Array]:
        """The values at points of the real line, and the log density of those points but for a constant."""
        x = from_real(u, *self.bounds())
        return x, self.logpdf_of(x, *self.at()) + log_jacobian(x, *self.bounds())

    @cached_property
    def outline(self) -> Outline | None:
        """None for a few elements."""
        if self.size < _MANY:
            return None
        (low, high), median = self.spread(special.ndtr(ANCHORS[::2])).T, self.centre()
        height = self.logpdf(median, self.rows[:, 0])
        return Outline(self.on_line, np.array([low, median, high]), height, np.array(self.bounds()))

    def sketch(self, z: Array, element: Array | None = None) -> Array:
        if (element is not None and len(element) < _MANY) or self.outline is None:
            return super().sketch(z, element)
        values, rest = self.outline.values(z), np.flatnonzero(~self.outline.holds)
        values[rest] = super().sketch(z, rest)
        return values if element is None else values[element]

    def rough(self, g: Function, breaks: Array | None = None) -> Array:
        # Not on fixed panels: a search among values misses by the root of their error.
        return super().expect(g, breaks).value

    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        if self.outline is None:
            return super().expect(g, breaks)
        breaks = np.empty((self.size, 0)) if breaks is None else breaks
        found, accurate = self.outline.expect(g, breaks)
        if breaks.size and accurate.mean() < 0.9:
            other, better = self.outline.expect(g, breaks, graded=True)
            found, accurate = other.where(accurate, found), accurate | better
        if len(rest := np.flatnonzero(~accurate)) > self.size // 2:
            return super().expect(g, breaks)  # Its table is kept for the next time.
        if len(rest):
            others = Density.expect(self.take(rest), lambda x, e: g(x, rest[e]), breaks[rest])
            found = found.where(~accurate, others[np.cumsum(~accurate) - 1])
        return found

    def _formula(self, formula: Callable[..., Array], *x: Array, element: Any = slice(None)) -> Array:
        # A formula reaches its limits through infinities, and np.where computes the branch that it does not take.
        with np.errstate(all="ignore"):
            return formula(*x, *self.at(element))

    def moments(self) -> tuple[Array, Array]:
        """The mean and the sd as plain arrays."""
        return self._formula(self._mean), self._formula(self._sd)

    def mean(self) -> Numbers:
        return _exact(self._formula(self._mean))

    def sd(self) -> Numbers:
        return _exact(self._formula(self._sd))

    def quantile(self, q: float) -> Numbers:
        return _exact(self._formula(self._ppf, np.asarray(q)))

    def mode(self) -> Numbers:
        mode, (lower, upper) = self._formula(self._mode), self.bounds()
        code = np.where((mode == lower) | (mode == upper), Status.BOUNDARY.code, Status.INTERIOR.code)
        return Numbers.of(mode, status=np.where(np.isnan(mode), Status.NOT_UNIQUE.code, code))

    def logpdf(self, x: Array, element: Array) -> Array:
        lower, upper = (bound[element] for bound in self.bounds())
        return np.where((x < lower) | (x > upper), -np.inf, self._formula(self.logpdf_of, x, element=element))

    def cdf(self, x: Array, element: Array) -> Array:
        return self._formula(self.cdf_of, np.clip(x, *(bound[element] for bound in self.bounds())), element=element)

    def ppf(self, q: Array, element: Array) -> Array:
        return self._formula(self._ppf, q, element=element)

    def draw(self, u: Array, element: Array) -> Array:
        return self.ppf(u, element)

    def bounds(self) -> tuple[Array, Array]:
        return np.broadcast_to(self.lower, self.size), np.broadcast_to(self.upper, self.size)


def _exact(values: Array) -> Numbers:
    return Numbers.of(values, _ACCURACY * np.abs(values))


class Normal(NamedDensity):
    name = "Normal"

    def __init__(self, *, mu: Any, sigma: Any) -> None:
        super().__init__(mu=mu, sigma=sigma)

    def logpdf_of(self, x: Array, mu: Array, sigma: Array) -> Array:
        return -0.5 * ((x - mu) / sigma) ** 2 - np.log(sigma * np.sqrt(2 * np.pi))

    def cdf_of(self, x: Array, mu: Array, sigma: Array) -> Array:
        return special.ndtr((x - mu) / sigma)

    def _ppf(self, q: Array, mu: Array, sigma: Array) -> Array:
        return mu + sigma * special.ndtri(q)

    def _mean(self, mu: Array, sigma: Array) -> Array:
        return mu

    def _sd(self, mu: Array, sigma: Array) -> Array:
        return sigma

    _mode = _mean


class LogNormal(NamedDensity):
    name, lower = "LogNormal", 0.0

    def __init__(self, *, mu: Any, sigma: Any) -> None:
        super().__init__(mu=mu, sigma=sigma)

    def logpdf_of(self, x: Array, mu: Array, sigma: Array) -> Array:
        return -0.5 * ((np.log(x) - mu) / sigma) ** 2 - np.log(x * sigma * np.sqrt(2 * np.pi))

    def cdf_of(self, x: Array, mu: Array, sigma: Array) -> Array:
        return special.ndtr((np.log(x) - mu) / sigma)

    def _ppf(self, q: Array, mu: Array, sigma: Array) -> Array:
        return np.exp(mu + sigma * special.ndtri(q))

    def _mean(self, mu: Array, sigma: Array) -> Array:
        return np.exp(mu + sigma**2 / 2)

    def _sd(self, mu: Array, sigma: Array) -> Array:
        return self._mean(mu, sigma) * np.sqrt(np.expm1(sigma**2))

    def _mode(self, mu: Array, sigma: Array) -> Array:
        return np.exp(mu - sigma**2)


class StudentT(NamedDensity):
    name = "StudentT"

    def __init__(self, *, nu: Any, mu: Any, sigma: Any) -> None:
        super().__init__(nu=nu, mu=mu, sigma=sigma)

    def logpdf_of(self, x: Array, nu: Array, mu: Array, sigma: Array) -> Array:
        log_normaliser = special.betaln(nu / 2, 0.5) + np.log(sigma * nu**0.5)
        return -(nu + 1) / 2 * np.log1p(((x - mu) / sigma) ** 2 / nu) - log_normaliser

    def cdf_of(self, x: Array, nu: Array, mu: Array, sigma: Array) -> Array:
        return special.stdtr(nu, (x - mu) / sigma)

    def _ppf(self, q: Array, nu: Array, mu: Array, sigma: Array) -> Array:
        return mu + sigma * np.where(q == 0.5, 0.0, special.stdtrit(nu, q))

    def _mean(self, nu: Array, mu: Array, sigma: Array) -> Array:
        return np.where(nu > 1, mu, np.nan)

    def _sd(self, nu: Array, mu: Array, sigma: Array) -> Array:
        return np.where(nu > 2, sigma * np.sqrt(nu / (nu - 2)), np.where(nu > 1, np.inf, np.nan))

    def _mode(self, nu: Array, mu: Array, sigma: Array) -> Array:
        return mu


class Gamma(NamedDensity):
    """x ** power has a Gamma distribution. With a power of -1 this is the InverseGamma."""

    def __init__(self, *, shape: Any, rate: Any, power: float = 1.0) -> None:
        super().__init__(shape=shape, rate=rate)
        self.power, self.lower = power, 0.0
        self.name = {1.0: "Gamma", -1.0: "InverseGamma"}.get(power, f"x**{power:g} ~ Gamma")

    def random(self, count: int, rng: np.random.Generator) -> Array:
        shape, rate = self.at(self.rows)
        return (np.maximum(rng.gamma(shape, size=(self.size, count)), 1e-300) / rate) ** (1 / self.power)

    def shown(self) -> dict[str, Array]:
        return dict(zip(("shape", "scale" if self.power == -1 else "rate"), self.at(), strict=True))

    def logpdf_of(self, x: Array, shape: Array, rate: Array) -> Array:
        # Taken about the mode of the logarithm, so that a large shape costs no digits of the variation.
        log_ratio = self.power * np.log(x * (rate / shape) ** (1 / self.power))
        at_mode = shape * (np.log(shape) - 1) - special.gammaln(shape) + np.log(abs(self.power))
        return shape * (log_ratio - np.expm1(log_ratio)) - np.log(x) + at_mode

    def on_line(self, u: Array) -> tuple[Array, Array]:
        shape, rate = self.at()
        log_ratio = self.power * u + np.log(rate / shape)
        return np.exp(u), shape * (log_ratio - np.expm1(log_ratio))

    def cdf_of(self, x: Array, shape: Array, rate: Array) -> Array:
        return (special.gammainc if self.power > 0 else special.gammaincc)(shape, rate * x**self.power)

    def _ppf(self, q: Array, shape: Array, rate: Array) -> Array:
        return ((special.gammaincinv if self.power > 0 else special.gammainccinv)(shape, q) / rate) ** (1 / self.power)

    def _mean(self, shape: Array, rate: Array) -> Array:
        step = 1 / self.power
        return np.where(shape + step > 0, special.poch(shape, step) / rate**step, np.inf)

    def _sd(self, shape: Array, rate: Array) -> Array:
        step = 1 / self.power
        # The variance over the squared mean, which by ratios of gamma functions would cancel for a large shape.
        middle = shape + step
        series = step**2 * special.polygamma(1, middle) + step**4 * special.polygamma(3, middle) / 12
        relative = np.where(shape > 300, np.expm1(series), special.poch(middle, step) / special.poch(shape, step) - 1)
        return np.where(shape + 2 * step > 0, self._mean(shape, rate) * np.sqrt(relative), np.inf)

    def _mode(self, shape: Array, rate: Array) -> Array:
        return (np.maximum(shape - 1 / self.power, 0) / rate) ** (1 / self.power)


class Beta(NamedDensity):
    name, lower, upper = "Beta", 0.0, 1.0

    def __init__(self, *, alpha: Any, beta: Any) -> None:
        super().__init__(alpha=alpha, beta=beta)

    def random(self, count: int, rng: np.random.Generator) -> Array:
        a, b = self.at(self.rows)
        return rng.beta(a, b, (self.size, count))

    def logpdf_of(self, x: Array, a: Array, b: Array) -> Array:
        return special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b)

    def on_line(self, u: Array) -> tuple[Array, Array]:
        (a, b), odds = self.at(), np.exp(np.minimum(u, 700))
        return odds / (1 + odds), a * np.minimum(u, 700) - (a + b) * np.log1p(odds)

    def cdf_of(self, x: Array, a: Array, b: Array) -> Array:
        return special.betainc(a, b, x)

    def _ppf(self, q: Array, a: Array, b: Array) -> Array:
        return special.betaincinv(a, b, q)

    def _mean(self, a: Array, b: Array) -> Array:
        return a / (a + b)

    def _sd(self, a: Array, b: Array) -> Array:
        return np.sqrt(a * b / (a + b + 1)) / (a + b)

    def _mode(self, a: Array, b: Array) -> Array:
        tied = ((a < 1) & (b < 1)) | ((a == 1) & (b == 1))
        return np.where(tied, np.nan, np.where((a > 1) & (b > 1), (a - 1) / (a + b - 2), (a > b) * 1.0))


class Pareto(NamedDensity):
    name = "Pareto"

    def __init__(self, *, alpha: Any, m: Any) -> None:
        super().__init__(alpha=alpha, m=m)
        self.lower = self.parameters["m"]

    def logpdf_of(self, x: Array, alpha: Array, m: Array) -> Array:
        return np.log(alpha / x) - alpha * np.log(x / m)

    def cdf_of(self, x: Array, alpha: Array, m: Array) -> Array:
        return -np.expm1(-alpha * np.log(x / m))

    def _ppf(self, q: Array, alpha: Array, m: Array) -> Array:
        return m * np.exp(-np.log1p(-q) / alpha)

    def _mean(self, alpha: Array, m: Array) -> Array:
        return np.where(alpha > 1, m * alpha / (alpha - 1), np.inf)

    def _sd(self, alpha: Array, m: Array) -> Array:
        return np.where(alpha > 2, m / (alpha - 1) * np.sqrt(alpha / (alpha - 2)), np.inf)

    def _mode(self, alpha: Array, m: Array) -> Array:
        return m


#: By the names under which they are saved.
NAMED = {family.__name__: family for family in (Normal, LogNormal, StudentT, Gamma, Beta, Pareto)}
