"""Transcendental functions as branch-free arithmetic, which runs on a whole vector of elements at once.

Each is good to a few units in the 16th digit: of its value, or of 1 near a zero of gammaln or digamma.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from bayespe.compile.native.expressions import Expr, call, literal, switch

#: The first has 32 bits, so that its product with an exponent is exact.
_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10
#: Stirling's series holds from here on, and a smaller argument is raised by as much.
_LARGE = 10
_ORDERS = np.arange(2, 16, 2)


def _polynomial(x: Expr, coefficients: Sequence[float] | np.ndarray) -> Expr:
    """The even and the odd powers go apart, so that the processor can overlap them."""
    square, halves = x * x, []
    for own in (coefficients[::2], coefficients[1::2]):
        total = literal(own[-1])
        for coefficient in own[-2::-1]:
            total = total * square + coefficient
        halves.append(total)
    return halves[1] * x + halves[0]


def _small_expm1(x: Expr) -> Expr:
    return x * _polynomial(x, 1 / special.factorial(np.arange(1, 14)))


def _exp(x: Expr) -> Expr:
    x = call("clip", x, -746, 710)
    k = call("roundhalftoeven", x * (1 / np.log(2)))
    half = call("floor", k * 0.5)  # Two factors reach the subnormal numbers, and infinity.
    return (1 + _small_expm1(x - k * _LOG_2[0] - k * _LOG_2[1])) * call("two_to", half) * call("two_to", k - half)


def _log(x: Expr) -> Expr:
    tiny = x < 2.0**-1000
    normal = switch(tiny, x * 2.0**100, x)
    m, k = call("mantissa", normal), call("exponent", normal) - switch(tiny, 100, 0)
    s = (m - 1) / (m + 1)
    value = k * _LOG_2[0] + (s * _polynomial(s * s, 2 / np.arange(1, 22, 2)) + k * _LOG_2[1])
    return switch((x > 0) & (x < np.inf), value, switch(call("eq", x, 0), -np.inf, switch(x < 0, np.nan, x)))


def _log1p(x: Expr) -> Expr:
    rounded = 1 + x
    return call("log", rounded) + switch((rounded > 0) & (rounded < 4), (x - (rounded - 1)) * (1 / rounded), 0)


def _sigmoid(x: Expr) -> Expr:
    small = call("exp", -abs(x))
    return switch(x < 0, small, 1) * (1 / (1 + small))


def _tanh(x: Expr) -> Expr:
    gap = call("expm1", -2 * abs(x))
    return switch(x < 0, gap, -gap) / (gap + 2)


def _pow(x: Expr, y: Expr) -> Expr:
    size = switch(call("eq", y, 0) | call("eq", abs(x), 1), 1, call("exp", y * call("log", abs(x))))
    even, whole = call("eq", call("floor", y * 0.5), y * 0.5), call("eq", call("floor", y), y)
    return switch(x < 0, switch(even, size, switch(whole, -size, np.nan)), size)


@cache
def _erfcx_series() -> np.ndarray:
    """Of (1 + 2x) erfcx(x) in (x - 4) / (x + 4), after Shepherd and Laframboise (1981)."""

    def scaled(t: np.ndarray) -> np.ndarray:
        x = 4 * (1 + t) / (1 - t)
        return (1 + 2 * x) * special.erfcx(x)

    return Chebyshev.interpolate(scaled, 22).convert(kind=Polynomial).coef


def _erfcx(x: Expr) -> Expr:
    above = _polynomial(1 - 8 / (abs(x) + 4), _erfcx_series()) / (1 + 2 * abs(x))
    return switch(x < 0, 2 * call("exp", x * x) - above, above)


def _erfc(x: Expr) -> Expr:
    above = call("exp", -x * x) * call("erfcx", abs(x))
    return switch(x < 0, 2 - above, above)


def _erf(x: Expr) -> Expr:
    n = np.arange(12)
    near_zero = x * _polynomial(x * x, 2 / np.sqrt(np.pi) * (-1.0) ** n / special.factorial(n) / (2 * n + 1))
    return switch(abs(x) < 0.5, near_zero, 1 - call("erfc", x))


def _raised(x: Expr) -> tuple[Expr, Expr, Expr]:
    """For x or its reflection: an argument that is large, the product of the steps to it, and that product's slope."""
    x = switch(x > 0, x, 1 - x)
    product, slope = x, literal(1)
    for step in range(1, _LARGE):
        product, slope = product * (x + step), slope * (x + step) + product
    return switch(x < _LARGE, x + _LARGE, x), switch(x < _LARGE, product, 1), switch(x < _LARGE, slope, 0)


def _half_turn(x: Expr) -> tuple[Expr, Expr]:
    """The sine and cosine of pi x, up to one sign."""
    angle, n = np.pi * (x - call("roundhalftoeven", x)), np.arange(22)
    series = (-1.0) ** (n // 2) / special.factorial(n)
    return angle * _polynomial(angle * angle, series[1::2]), _polynomial(angle * angle, series[::2])


def _gammaln(x: Expr) -> Expr:
    large, product, _ = _raised(x)
    series = _polynomial((1 / large) * (1 / large), special.bernoulli(14)[_ORDERS] / (_ORDERS * (_ORDERS - 1)))
    stirling = (large - 0.5) * (call("log", large) - 1) + series * (1 / large) + (np.log(2 * np.pi) - 1) / 2
    rest = call("log", switch(x > 0, 1 / product, product * np.pi / abs(_half_turn(x)[0])))
    return switch(x > 0, stirling, -stirling) + rest


def _digamma(x: Expr) -> Expr:
    (large, product, slope), (sine, cosine) = _raised(x), _half_turn(x)
    square = (1 / large) * (1 / large)
    series = 0.5 * (1 / large) + square * _polynomial(square, special.bernoulli(14)[_ORDERS] / _ORDERS)
    return call("log", large) - series - slope / product - switch(x > 0, 0, np.pi * cosine / sine)


#: These are written out where they occur, so that two of them can share an exponential or a logarithm.
INLINE: dict[str, Callable[..., Expr]] = {
    "softplus": lambda x: switch(x > 0, x, 0) + call("log1p", call("exp", -abs(x))),
    "log1mexp": lambda x: switch(x < -0.7, call("log1p", -call("exp", x)), call("log", -call("expm1", x))),
    "expm1": lambda x: switch(abs(x) < 0.35, _small_expm1(x), call("exp", x) - 1),
    "sigmoid": _sigmoid,
    "log1p": _log1p,
    "tanh": _tanh,
    "pow": _pow,
    "erfc": _erfc,
}
#: These are compiled once for a model, and called.
CALLED: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp, "log": _log, "erfcx": _erfcx, "erf": _erf, "gammaln": _gammaln, "digamma": _digamma,
}  # fmt: skip
