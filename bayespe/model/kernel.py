"""The part of a log density that depends on one scalar. Its coefficients are the sufficient statistics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from bayespe.numbers import Array


class NotConjugate(Exception):
    """There is no closed form. The message says which variable or factor prevents it."""


def _share(part: Any, whole: Any) -> Any:
    """The part is zero where the whole is: nothing has been observed."""
    return part / np.where(whole == 0, 1, whole)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Kernel:
    """Between ``lower`` and ``upper``::

        log * log(x) + log1m * log(1 - x) - sum(rate * x**k for k, rate in powers)
        - precision / 2 * (x - centre)**2 + Re(wave * exp(-i x))

    None means that the family has no such term, whatever its data.
    """

    log: Any = None
    log1m: Any = None
    powers: Mapping[float, Any] = field(default_factory=dict)
    precision: Any = None
    centre: Any = 0.0
    wave: Any = None
    lower: Any = -np.inf
    upper: Any = np.inf

    def _scaled(self, change: Callable[[Any], Any]) -> "Kernel":
        """Apply a linear map to the coefficients that add."""
        linear = {
            name: change(value)
            for name in ("log", "log1m", "precision", "wave")
            if (value := getattr(self, name)) is not None
        }
        return replace(self, powers={k: change(rate) for k, rate in self.powers.items()}, **linear)

    def mapped(self, move: Callable[[Any], Any]) -> "Kernel":
        """Rearrange the elements of every array."""
        return replace(self._scaled(move), centre=move(self.centre), lower=move(self.lower), upper=move(self.upper))

    def __getitem__(self, index: Any) -> "Kernel":
        return self.mapped(lambda value: value[index] if np.ndim(value) else value)

    def __add__(self, other: "Kernel") -> "Kernel":
        def total(a: Any, b: Any) -> Any:
            return b if a is None else a if b is None else a + b

        precision = total(self.precision, other.precision)
        centre = other.centre if self.precision is None else self.centre
        if self.precision is not None and other.precision is not None:
            first = self.precision > other.precision  # Starting from the heavier keeps the digits.
            heavy, light = np.where(first, self.centre, other.centre), np.where(first, other.centre, self.centre)
            centre = heavy + _share(np.minimum(self.precision, other.precision), precision) * (light - heavy)
        return Kernel(
            log=total(self.log, other.log),
            log1m=total(self.log1m, other.log1m),
            wave=total(self.wave, other.wave),
            powers={k: total(self.powers.get(k), other.powers.get(k)) for k in {**self.powers, **other.powers}},
            precision=precision,
            centre=centre,
            lower=np.maximum(self.lower, other.lower),
            upper=np.minimum(self.upper, other.upper),
        )

    @np.errstate(all="ignore")  # x may lie outside the bounds, or overflow.
    def __call__(self, x: Array) -> Array:
        value = np.zeros(np.shape(x)) - sum(np.where(rate == 0, 0, rate * x**k) for k, rate in self.powers.items())
        if self.log is not None:
            value = value + special.xlogy(self.log, x)
        if self.log1m is not None:
            value = value + special.xlog1py(self.log1m, -x)
        if self.precision is not None:
            value = value - self.precision / 2 * (x - self.centre) ** 2
        if self.wave is not None:
            value = value + np.abs(self.wave) * (np.cos(x - np.angle(self.wave)) - 1)
        return np.where((x < self.lower) | (x > self.upper), -np.inf, value)

    @np.errstate(all="ignore")  # Every step divides by, or takes powers of, a coef that may be zero.
    def through(self, offset: Array, coef: Array, power: float) -> "Kernel | None":
        """The kernel in theta, where x = offset + coef * theta**power, or None if it is of no known kind.

        Where ``coef`` is zero the result is meaningless, and the caller gives it no weight.
        """
        unused = coef == 0
        ends = [(end - offset) / coef for end in (self.lower, self.upper)]
        if power != 1:
            ends = [np.maximum(end, 0) ** (1 / power) for end in ends]
        bounds = {"lower": np.fmin(*ends), "upper": np.fmax(*ends)}
        if self.precision is not None:
            moved = Kernel(precision=self.precision * coef**2, centre=(self.centre - offset) / coef, **bounds)
            return moved if power == 1 else None
        if self.wave is not None:
            shifted = power == 1 and (unused | (coef == 1)).all()
            return Kernel(wave=self.wave * np.exp(-1j * offset), **bounds) if shifted else None
        plain, flipped = unused | ((offset == 0) & (coef > 0)), (offset == -coef) & (coef < 0)
        if self.log is None and self.log1m is None and not self.powers:
            return Kernel(**bounds) if power == 1 or plain.all() else None
        if not (plain | flipped).all() or (
            self.log1m is not None and (power != 1 or not (unused | (np.abs(coef) == 1)).all())
        ):
            return None
        if plain.all():
            powers = {k * power: rate * coef**k for k, rate in self.powers.items()}
            return Kernel(log=None if self.log is None else self.log * power, log1m=self.log1m, powers=powers, **bounds)
        log, log1m = (0.0 if value is None else value for value in (self.log, self.log1m))
        swapped = Kernel(log=np.where(plain, log, log1m), log1m=np.where(plain, log1m, log), **bounds)
        return None if self.powers else swapped

    @np.errstate(invalid="ignore", over="ignore")  # Rows that do not count may hold anything.
    def gathered(self, index: Array, counts: Array, size: int) -> "Kernel":
        """Add up the rows that count, by the element that each speaks of. The last axis runs over data sets."""
        batch = counts.shape[-1]
        axes, everywhere = tuple(range(counts.ndim - 1)), counts.all()
        places = None if size == 1 else np.broadcast_to(index * batch + np.arange(batch), counts.shape).ravel()

        def rows(values: Any, neutral: float = 0.0) -> Array:
            return np.broadcast_to(values if everywhere else np.where(counts, values, neutral), counts.shape)

        def total(values: Any) -> Array:
            if np.iscomplexobj(values):
                return total(values.real) + 1j * total(values.imag)
            if places is None:
                return rows(values).sum(axis=axes, dtype=float)
            return np.bincount(places, rows(values).ravel(), size * batch)

        def tightest(values: Any, neutral: float, tighter: np.ufunc) -> Array:
            if places is None:
                return tighter.reduce(rows(values, neutral), axis=axes, initial=neutral)
            bound = np.full(size * batch, neutral)
            tighter.at(bound, places, rows(values, neutral).ravel())
            return bound

        summed = self._scaled(total)
        centre = np.zeros(size * batch)
        for _ in range(0 if self.precision is None else 2):  # The second pass restores digits lost far from zero.
            so_far = centre if places is None else centre[places].reshape(counts.shape)
            centre = centre + _share(total(self.precision * (self.centre - so_far)), summed.precision)
        lower, upper = tightest(self.lower, -np.inf, np.fmax), tightest(self.upper, np.inf, np.fmin)
        return replace(summed, centre=centre, lower=lower, upper=upper)
