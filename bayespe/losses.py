"""Loss functions. Any function ``loss(theta, action)`` is a loss too; these know their Bayes action by formula.

A loss applies to each element of a vector by itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayespe.arguments import number, probability
from bayespe.errors import InputError
from bayespe.functions import Elementwise, check_function
from bayespe.laws.law import Law
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.breaks import all_crossings

__all__ = [
    "Absolute", "Circular", "Huber", "Linex", "Loss", "Pinball", "RelativeSquared", "Squared", "Stein",
    "WeightedSquared", "ZeroOne",
]  # fmt: skip


class Loss(ABC):
    """Subclass this to give a loss of your own a formula."""

    #: Whether the expected loss has a single valley in the action, so that a confined action is the nearest allowed.
    convex = True

    @abstractmethod
    def __call__(self, theta: Array, action: Array) -> Array: ...

    def action(self, law: Law) -> Numbers | None:
        """The Bayes action by formula.

        Parameters
        ----------
        law : Law
            The marginal posterior of each element.

        Returns
        -------
        Numbers or None
            None has the expected loss minimised instead.
        """
        return None

    def corners(self, action: Array) -> Array:
        """The values of theta at which the loss is not smooth.

        Parameters
        ----------
        action : array
            An action for each element.

        Returns
        -------
        array
            A row for each action.
        """
        return action[:, None]

    def expected(self, law: Law, action: Array) -> Numbers:
        """The posterior expected loss.

        Parameters
        ----------
        law : Law
            The marginal posterior of each element.
        action : array
            An action for each element.

        Returns
        -------
        Numbers
            Its value, error and status for each element.
        """
        return law.expect(lambda theta, element: self(theta, action[element]), breaks_of(self, law, action))


def margins_of(loss: Loss, theta: Array, action: Array) -> list[Array]:
    """Differences that cross zero where a user's function within the loss may jump."""
    if isinstance(loss, WeightedSquared):
        return Elementwise("weight", loss.weight).margins(theta + 0 * action)
    return loss.function.margins(theta, action) if isinstance(loss, _Function) else []


def breaks_of(loss: Loss, law: Law, action: Array) -> Array:
    """For each element, the values of theta between which the loss is to be integrated."""
    with np.errstate(all="ignore"):  # The function is the user's.
        if law.discrete or not margins_of(loss, action, action):
            return loss.corners(action)
        # The usual comparison is of theta with the action, which is a corner already.
        some, corners = law.sketch(np.linspace(-7, 7, 8)), loss.corners(action)
        slopes = [margin / (some - action[:, None]) for margin in margins_of(loss, some, action[:, None])]
        usual = [(np.ptp(slope, axis=1) <= 1e-6 * np.abs(slope[:, 0])).all() for slope in slopes]
    if isinstance(loss, _Function) and usual and all(usual):
        return corners
    grid = law.sketch(np.linspace(-7, 7, 57))
    return np.hstack([corners, all_crossings(lambda x, e: margins_of(loss, x, action[e]), grid)])


def _check_field(loss: Loss, field: str, wanted: str, holds: Callable[[Array], Any]) -> None:
    checked = number(f"The {field} of {type(loss).__name__}", getattr(loss, field), wanted, holds)
    object.__setattr__(loss, field, checked)


@dataclass(frozen=True, slots=True)
class Squared(Loss):
    """(action - theta)**2. The Bayes action is the mean."""

    def __call__(self, theta: Array, action: Array) -> Array:
        return (action - theta) ** 2

    def action(self, law: Law) -> Numbers:
        return law.mean()

    def expected(self, law: Law, action: Array) -> Numbers:
        sd, mean = law.sd(), law.mean()
        bias = np.abs(action - mean.value)
        return Numbers.of(sd.value**2 + bias**2, 2 * (sd.value * sd.error + bias * mean.error), sd.code)


@dataclass(frozen=True, slots=True)
class Absolute(Loss):
    """abs(action - theta). The Bayes action is the median."""

    def __call__(self, theta: Array, action: Array) -> Array:
        return np.abs(action - theta)

    def action(self, law: Law) -> Numbers:
        return law.quantile(0.5)


@dataclass(frozen=True, slots=True)
class ZeroOne(Loss):
    """0 within ``tolerance`` of theta, else 1. With no tolerance the action is the MAP.

    Parameters
    ----------
    tolerance : float
        Half the width of the window, at least 0.
    """

    tolerance: float = 0.0
    convex = False

    def __post_init__(self) -> None:
        _check_field(self, "tolerance", "a finite number of at least 0", lambda x: 0 <= x < np.inf)

    def __call__(self, theta: Array, action: Array) -> Array:
        return (np.abs(action - theta) > self.tolerance) * 1.0

    def corners(self, action: Array) -> Array:
        return action[:, None] + [-self.tolerance, self.tolerance]


@dataclass(frozen=True, slots=True)
class Pinball(Loss):
    """q for each unit too little, and 1 - q for each unit too much. The Bayes action is the q quantile.

    Parameters
    ----------
    q : float
        Strictly between 0 and 1.
    """

    q: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", probability("The q of Pinball", self.q))

    def __call__(self, theta: Array, action: Array) -> Array:
        return np.maximum(self.q * (theta - action), (1 - self.q) * (action - theta))

    def action(self, law: Law) -> Numbers:
        return law.quantile(self.q)


@dataclass(frozen=True, slots=True)
class Linex(Loss):
    """exp(c d) - c d - 1, with d = action - theta. The Bayes action is -log E[exp(-c theta)] / c.

    Parameters
    ----------
    c : float
        Above 0 it makes too much costlier than too little, and below 0 the reverse.
    """

    c: float

    def __post_init__(self) -> None:
        _check_field(self, "c", "a finite number other than 0", lambda x: 0 < abs(x) < np.inf)

    def __call__(self, theta: Array, action: Array) -> Array:
        return np.expm1(self.c * (action - theta)) - self.c * (action - theta)

    def action(self, law: Law) -> Numbers:
        centre = law.centre()
        found = law.log_expect(lambda theta, element: -self.c * (theta - centre[element]))
        return Numbers.of(centre - found.value / self.c, found.error / abs(self.c), found.code).without(
            np.isinf(found.value), Status.INFINITE
        )

    def expected(self, law: Law, action: Array) -> Numbers:
        best, mean = self.action(law), law.mean()
        value = np.expm1(self.c * (action - best.value)) - self.c * (action - mean.value)
        return Numbers.of(value, abs(self.c) * (best.error + mean.error), np.maximum(best.code, mean.code))


def _ratio(top: Numbers, bottom: Numbers) -> Numbers:
    with np.errstate(all="ignore"):  # Either may be zero or infinite.
        value = top.value / bottom.value
        error = (top.error + np.abs(value) * bottom.error) / np.abs(bottom.value)
    found = Numbers.of(value, error, np.maximum(top.code, bottom.code))
    return found.without(np.isinf(top.value) | np.isinf(bottom.value), Status.INFINITE)


@dataclass(frozen=True, slots=True)
class WeightedSquared(Loss):
    """weight(theta) (action - theta)**2. The Bayes action is E[weight theta] / E[weight].

    Parameters
    ----------
    weight : function
        From theta to a positive weight.
    """

    weight: Callable[[Any], ArrayLike]

    def __post_init__(self) -> None:
        check_function("weight", self.weight, 1, "a function weight(theta)")

    def __call__(self, theta: Array, action: Array) -> Array:
        return Elementwise("weight", self.weight)(theta) * (action - theta) ** 2

    def action(self, law: Law) -> Numbers:
        weight = Elementwise("weight", self.weight)
        breaks = breaks_of(self, law, centre := law.centre())[:, 1:]
        total = law.expect(lambda theta, element: weight(theta), breaks)
        if (total.value < 0).any():
            raise InputError(f"weight must be positive, but its posterior mean is {np.nanmin(total.value):g}.")
        # The second pass is about the answer of the first, so that its error is that of the ratio.
        for _ in range(2):
            shift = _ratio(law.expect(lambda theta, e: weight(theta) * (theta - centre[e]), breaks), total)  # noqa: B023
            centre = centre + np.nan_to_num(shift.value)
        return Numbers.of(centre + 0 * shift.value, shift.error, shift.code)


class RelativeSquared(WeightedSquared):
    """((action - theta) / theta)**2. The Bayes action is E[1 / theta] / E[1 / theta**2]."""

    def __init__(self) -> None:
        super().__init__(_inverse_square)

    def __repr__(self) -> str:
        return "RelativeSquared()"


def _inverse_square(theta: Array) -> Array:
    return 1 / np.square(theta * 1.0)


@dataclass(frozen=True, slots=True)
class Stein(Loss):
    """Stein's or entropy loss, r - log(r) - 1 with r = action / theta. The Bayes action is 1 / E[1 / theta]."""

    def __call__(self, theta: Array, action: Array) -> Array:
        return action / theta - np.log(action / theta) - 1

    def action(self, law: Law) -> Numbers:
        inverse = law.expect(lambda theta, element: np.where(theta < 0, np.nan, 1 / theta))
        return _ratio(Numbers.of(np.ones(law.size)), inverse)


@dataclass(frozen=True, slots=True)
class Circular(Loss):
    """1 - cos(action - theta), for an angle in radians. The Bayes action is the mean direction."""

    convex = False

    def __call__(self, theta: Array, action: Array) -> Array:
        return 1 - np.cos(action - theta)

    def action(self, law: Law) -> Numbers:
        sine, cosine = law.expect(lambda theta, e: np.sin(theta)), law.expect(lambda theta, e: np.cos(theta))
        direction, length = np.arctan2(sine.value, cosine.value), np.hypot(sine.value, cosine.value)
        across = law.expect(lambda theta, element: np.sin(theta - np.nan_to_num(direction)[element]))
        low, high = law.spread(np.array([1e-6, 1 - 1e-6])).T
        direction = np.where((low >= 0) & (high > np.pi), direction % (2 * np.pi), direction)
        found = Numbers.of(direction, across.error / np.maximum(length, 1e-300), np.maximum(sine.code, cosine.code))
        return found.without(length <= 3 * np.hypot(sine.error, cosine.error) + 1e-12, Status.NOT_UNIQUE)


@dataclass(frozen=True, slots=True)
class Huber(Loss):
    """d**2 / 2 where abs(d) is at most ``delta``, and linear beyond, with d = action - theta.

    Parameters
    ----------
    delta : float
        Where the loss turns from quadratic to linear, above 0.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        _check_field(self, "delta", "a finite number above 0", lambda x: 0 < x < np.inf)

    def __call__(self, theta: Array, action: Array) -> Array:
        size = np.abs(action - theta)
        return np.where(size <= self.delta, size**2 / 2, self.delta * (size - self.delta / 2))

    def corners(self, action: Array) -> Array:
        return action[:, None] + [-self.delta, self.delta]


@dataclass(frozen=True, slots=True)
class _Function(Loss):
    function: Elementwise
    convex = False

    def __call__(self, theta: Array, action: Array) -> Array:
        return self.function(theta, action)


#: One of the losses above, or a function ``loss(theta, action)`` of numbers or of arrays.
type LossLike = Loss | Callable[[Any, Any], ArrayLike]


def as_loss(loss: LossLike) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise InputError(f"loss must be an instance: write {loss.__name__}(...).")
    check_function("loss", loss, 2, "one from bayespe.losses, such as Squared(), or a function loss(theta, action)")
    return _Function(Elementwise("loss", loss))
