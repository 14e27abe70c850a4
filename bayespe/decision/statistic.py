"""A scalar sufficient statistic: its distribution, and a data set for each of its values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayespe.classical.observation import Observation
from bayespe.conjugate.statistics import by_variable, match, statistics
from bayespe.errors import ModelError
from bayespe.graph.links import Linker
from bayespe.model.families import family_of
from bayespe.model.kernel import Kernel, NotConjugate
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array

MOST_NODES = 10**6


class Statistic(ABC):
    """Its values lie on a lattice of whole numbers, which for a continuous statistic is a trapezoid rule."""

    discrete = False

    def __init__(self, factor: Factor, name: str, shape: tuple[int, ...]) -> None:
        """``name`` is that of the parameter, and ``shape`` that of the observations."""
        self.name, self.factor, self.shape = name, factor, shape

    @abstractmethod
    def window(self, theta: Array) -> tuple[Array, Array]:
        """The values between which all but a negligible probability lies."""

    @abstractmethod
    def density(self, t: Array, theta: Array) -> Array: ...

    def survival(self, t: Array, theta: Array) -> Array:
        """For a continuous statistic of a known family, the probability above t."""
        raise NotImplementedError

    @abstractmethod
    def observations(self, t: Array) -> Array:
        """A data set for each value, along the last axis."""

    @abstractmethod
    def of(self, observations: Array) -> Array: ...

    @property
    def is_the_observation(self) -> bool:
        """Whether there is one observation, and the statistic loses nothing of it."""
        return bool(np.prod(self.shape) == 1)

    def is_possible(self, observations: Array) -> Array:
        """Whether each data set could be observed."""
        return np.isfinite(self.of(observations))

    #: A typical width of the distribution.
    width = 1.0

    def lattice(self, theta: Array, per_width: int) -> tuple[Array, float] | None:
        """The nodes that these parameter values need, and their spacing. None if there are too many."""
        step = 1.0 if self.discrete else self.width / per_width
        low, high = (
            np.sort(rounding(end / step)) for rounding, end in zip((np.floor, np.ceil), self.window(theta), strict=True)
        )
        low = np.maximum(low, np.append(-np.inf, high[:-1] + 1))
        if not np.maximum(high - low + 1, 0).sum() <= MOST_NODES:
            return None
        return np.concatenate([np.arange(a, b + 1) for a, b in zip(low, high, strict=True)]) * step, step

    def data(self, t: Array) -> dict[str, Array]:
        return {self.factor.name: np.broadcast_to(self.observations(t), (*self.shape, len(t)))}


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Sample:
    """Observations of one family, whose unknown argument is ``offset + coef * theta**power`` for a scalar theta."""

    factor: Factor
    name: str
    shape: tuple[int, ...]
    unknown: str
    #: The other arguments.
    known: Mapping[str, Array]
    offset: Array
    coef: Array
    power: float = 1.0

    def statistic(self) -> Statistic:
        """Raises NotConjugate if no scalar is known to be sufficient."""
        family = family_of(self.factor.distribution.family)
        if self.unknown == "mu" and self.factor.distribution.family in ("Normal", "LogNormal"):
            return _Mean(self)
        if family.observe is None and family.total is None:
            raise NotConjugate
        return _LogRate(self) if family.observe is not None else _Count(self)


class _Kernelled(Statistic):
    def __init__(self, sample: Sample) -> None:
        super().__init__(sample.factor, sample.name, sample.shape)
        self.sample, self.known, self.family = sample, sample.known, family_of(sample.factor.distribution.family)

    @np.errstate(all="ignore")  # An observation may be impossible.
    def kernel(self, observations: Array) -> Kernel:
        sample, rows = self.sample, (*self.shape, observations.shape[-1])
        own = self.family.kernels[sample.unknown](value=np.broadcast_to(observations * 1.0, rows), **self.known)
        if len(own.powers) > 1 or (moved := own.through(sample.offset, sample.coef, sample.power)) is None:
            raise NotConjugate
        return moved.gathered(np.zeros(1, int), np.broadcast_to(sample.coef != 0, rows), 1)

    def argument(self, theta: Array) -> Array:
        return self.sample.offset + self.sample.coef * theta**self.sample.power


class _Mean(_Kernelled):
    """The weighted mean of Normal observations, or of the logs of LogNormal ones."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample)
        self.width = float(self.kernel(self.observations(np.zeros(1))).precision[0] ** -0.5)

    def window(self, theta: Array) -> tuple[Array, Array]:
        return theta - 9 * self.width, theta + 9 * self.width

    def density(self, t: Array, theta: Array) -> Array:
        return np.exp(-0.5 * ((t - theta) / self.width) ** 2) / (self.width * np.sqrt(2 * np.pi))

    def survival(self, t: Array, theta: Array) -> Array:
        return special.ndtr((theta - t) / self.width)

    def observations(self, t: Array) -> Array:
        return np.exp(self.argument(t)) if self.factor.distribution.family == "LogNormal" else self.argument(t)

    def of(self, observations: Array) -> Array:
        return self.kernel(observations).centre


class _LogRate(_Kernelled):
    """The log of the kernel's rate. The rate times a power of theta has a Gamma distribution."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample)
        assert self.family.observe is not None
        self.observe = self.family.observe
        kernel = self.kernel(self.observe(rate=np.ones(1), **self.known))
        ((self.power, rate),) = kernel.powers.items()
        self.unit, self.gamma = float(rate[0]), float(kernel.log[0] / self.power)
        self.width = float(special.polygamma(1, self.gamma) ** 0.5)

    @property
    def is_the_observation(self) -> bool:
        # A distance from the centre loses the side.
        return super().is_the_observation and self.factor.distribution.family not in ("Normal", "LogNormal", "Laplace")

    def window(self, theta: Array) -> tuple[Array, Array]:
        low = max(special.gammaincinv(self.gamma, 1e-30), 1e-14 if "mu" in self.known or "m" in self.known else 1e-100)
        return np.log(low) - self.power * np.log(theta), np.log(
            special.gammainccinv(self.gamma, 1e-20)
        ) - self.power * np.log(theta)

    def density(self, t: Array, theta: Array) -> Array:
        z = t + self.power * np.log(theta)
        return np.exp(self.gamma * z - np.exp(z) - special.gammaln(self.gamma))

    def survival(self, t: Array, theta: Array) -> Array:
        return special.gammaincc(self.gamma, np.exp(t) * theta**self.power)

    def observations(self, t: Array) -> Array:
        return self.observe(rate=np.exp(t) / self.unit, **self.known)

    def of(self, observations: Array) -> Array:
        return np.log(self.kernel(observations).powers[self.power])


class _Count(_Kernelled):
    """The sum of counts, whose distribution is of the same family."""

    discrete = True

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample)
        coef = sample.coef
        if ("p" in self.family.kernels and np.ptp(coef)) or not coef.all():
            raise NotConjugate
        self.n = np.broadcast_to(self.known.get("n", 1.0), (*self.shape, 1))
        self.lower, self.upper = self.family.support(**self.known)
        self.least = self.lower * self.n.size

    def _law(self, theta: Array) -> Any:
        assert self.family.total is not None
        own = self.sample
        return self.family.total(self.n.sum(), own.offset.mean() + own.coef.mean() * theta**own.power)

    def window(self, theta: Array) -> tuple[Array, Array]:
        law = self._law(theta)
        mean, sd = law.mean, np.sqrt(law.variance)
        reach = 10 * sd + 30 * (1 + np.nan_to_num(sd**2 / mean))
        return np.maximum(np.floor(mean - reach), self.least), np.minimum(np.ceil(mean + reach), law.upper)

    def density(self, t: Array, theta: Array) -> Array:
        return self._law(theta).mass(t)

    def observations(self, t: Array) -> Array:
        """The total spread over the rows in proportion to their trials."""
        shares = np.append(0, np.cumsum(self.n) / self.n.sum())[:, None]
        return np.diff(np.floor(shares * t + 1e-9), axis=0).reshape(*self.shape, -1)

    def of(self, observations: Array) -> Array:
        return observations.reshape(-1, observations.shape[-1]).sum(axis=0)

    def is_possible(self, observations: Array) -> Array:
        inside = (observations >= self.lower) & (observations <= self.upper)
        return (inside & (observations % 1 == 0)).all(axis=tuple(range(len(self.shape))))


class _Itself(Statistic):
    """A single observation of any family with light tails."""

    def __init__(self, spec: Spec, name: str) -> None:
        super().__init__(spec.observed[0], name, _shape_of(spec))
        self.observation = Observation(spec, "")
        self.discrete = self.observation.discrete

    def window(self, theta: Array) -> tuple[Array, Array]:
        low, left, right, high = (
            self.observation.law({self.name: theta[None]}, theta[:, None])
            .spread(np.array([1e-11, 0.16, 0.84, 1 - 1e-11]))
            .T
        )
        self.width = float((right - left).min() / 2)
        return low, high

    def lattice(self, theta: Array, per_width: int) -> tuple[Array, float] | None:
        self.window(theta)
        found = super().lattice(theta, per_width) if self.width > 0 or self.discrete else None
        inside = found and (
            self.discrete or ((found[0] > self.observation.lower) & (found[0] < self.observation.upper)).all()
        )
        return found if inside else None

    def density(self, t: Array, theta: Array) -> Array:
        t, theta = np.broadcast_arrays(t, theta)
        return np.exp(self.observation.logpdf(t.ravel(), {self.name: theta.reshape(1, -1)}, np.arange(t.size))).reshape(
            t.shape
        )

    def observations(self, t: Array) -> Array:
        return t

    def of(self, observations: Array) -> Array:
        return observations.ravel()

    def is_possible(self, observations: Array) -> Array:
        y = observations.ravel()
        return (y >= self.observation.lower) & (y <= self.observation.upper) & ((y % 1 == 0) | (not self.discrete))


def _shape_of(spec: Spec) -> tuple[int, ...]:
    assert spec.observed[0].value is not None
    return spec.evaluate.shape(spec.observed[0].value)


def find_statistic(spec: Spec, support: Support) -> Statistic | None:
    """For a model whose data are one observed variable that depends on one scalar."""
    if len(spec.observed) != 1 or len((factor := spec.observed[0]).logp.free) != 1 or factor.present is not None:
        return None
    (name,), linker = factor.logp.free, Linker(spec.evaluate, support.positive)
    if spec.size(name) != 1 or spec.parameters[name].discrete:
        return None
    try:
        by_variable(factor, statistics(spec, linker, factor))  # Refuses what has no kernel in the variable itself.
        _, unknown, others = match(factor, factor.distribution)
        link = linker(others.pop(unknown))
        return Sample(
            factor=factor,
            name=name,
            shape=_shape_of(spec),
            unknown=unknown,
            known={key: spec.evaluate(node) * 1.0 for key, node in others.items() if key != "value"},
            offset=link.offset,
            coef=link.terms[0].coef,
            power=link.power,
        ).statistic()
    except NotConjugate:
        pass
    try:
        return (
            _Itself(spec, name)
            if spec.evaluate(factor.logp).size == 1 and factor.distribution.family != "Censored"
            else None
        )
    except ModelError:
        return None
