"""Numbers that carry their error and, where they are withheld, the reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]

EPSILON = float(np.finfo(float).eps)


class Status(StrEnum):
    """What kind of answer a number is. Members run from the best to the worst."""

    OK = "ok"
    INTERIOR = "interior"
    BOUNDARY = "boundary"
    INFINITE = "infinite"
    UNDEFINED = "undefined"
    NOT_UNIQUE = "not_unique"
    UNBOUNDED = "unbounded"
    NO_SOLUTION = "no_solution"
    HEAVY_TAILS = "heavy_tails"
    NOT_CONVERGED = "not_converged"
    UNRELIABLE = "unreliable"
    TOO_LARGE = "too_large"
    FAILED = "failed"

    @property
    def code(self) -> int:
        """The place of this status among all, as arrays store it."""
        return STATUSES.index(self)

    @property
    def reason(self) -> str:
        """What this status means, in words."""
        return _REASONS[self]


STATUSES = tuple(Status)

_REASONS = {
    Status.OK: "the value holds to within its error",
    Status.INTERIOR: "the maximum lies inside the support",
    Status.BOUNDARY: "the optimum lies on the boundary of the support",
    Status.INFINITE: "the expectation is infinite; the median always exists",
    Status.UNDEFINED: "the expectation does not exist; the median always does",
    Status.NOT_UNIQUE: "several values are equally good",
    Status.UNBOUNDED: "the density has no maximum: it keeps growing, as in a funnel; try map(marginal=True)",
    Status.NO_SOLUTION: "no value inside the support solves the equations",
    Status.HEAVY_TAILS: "the tails of the draws are too heavy for this expectation to be trusted; use the median",
    Status.NOT_CONVERGED: "the computation did not reach its accuracy",
    Status.UNRELIABLE: "the chains cannot be trusted; see the diagnostics",
    Status.TOO_LARGE: "the quantity has too many elements to hold its draws; ask for a part of it with of=",
    Status.FAILED: "the data set has no posterior",
}


@dataclass(frozen=True, slots=True, eq=False)
class Numbers:
    """Flat arrays of values, their errors and their status codes."""

    value: Array
    error: Array
    code: Array
    #: Where they come from: "closed_form", "quadrature", "simulation", "draws" or "search".
    route: str = ""

    ARRAYS: ClassVar = ("value", "error", "code")

    @classmethod
    def of(cls, value: ArrayLike, error: ArrayLike = 0.0, status: Status | Array = Status.OK) -> "Numbers":
        """Broadcast the parts. A value that is not finite gets a status that says so, and no error."""
        value = np.atleast_1d(np.asarray(value, float))
        code = np.broadcast_to(status.code if isinstance(status, Status) else status, value.shape)
        code, error = code.astype(np.int8), np.maximum(error, 4 * EPSILON * np.abs(value))
        if not (finite := np.isfinite(value)).all():
            unexplained = np.where(np.isnan(value), Status.UNDEFINED.code, Status.INFINITE.code)
            code = np.where(~finite & (code <= Status.INTERIOR.code), unexplained, code).astype(np.int8)
            error = np.where(finite, error, np.nan)
        return cls(value, error, code)

    @classmethod
    def withheld(cls, size: int, status: Status) -> "Numbers":
        return cls.of(np.full(size, np.nan), status=status)

    @classmethod
    def join(cls, parts: Sequence["Numbers"]) -> "Numbers":
        value, error, code = (np.concatenate([getattr(part, field) for part in parts]) for field in cls.ARRAYS)
        return cls(value, error, code, " and ".join(dict.fromkeys(part.route for part in parts if part.route)))

    def by(self, route: str) -> "Numbers":
        return Numbers(self.value, self.error, self.code, route)

    def __getitem__(self, index: Any) -> "Numbers":
        return Numbers(self.value[index], self.error[index], self.code[index], self.route)

    def split(self, sizes: Mapping[str, int]) -> dict[str, "Numbers"]:
        """Consecutive parts of these sizes."""
        ends = np.cumsum(list(sizes.values()))
        return {name: self[end - size : end] for (name, size), end in zip(sizes.items(), ends, strict=True)}

    def where(self, mask: Array, other: "Numbers") -> "Numbers":
        """Take ``other`` where the mask holds."""
        return Numbers(*(np.where(mask, getattr(other, field), getattr(self, field)) for field in self.ARRAYS))

    def without(self, mask: Array, status: Status) -> "Numbers":
        return self.where(mask, Numbers.withheld(1, status))

    def has(self, status: Status) -> Array:
        return self.code == status.code

    @property
    def status(self) -> Status:
        """The worst status of any element."""
        return STATUSES[int(self.code.max(initial=0))]


@np.errstate(invalid="ignore")
def is_constant(rows: Array) -> Array:
    """Whether each row is one number but for rounding, as the diagonal of a correlation matrix is."""
    flat = rows.reshape(len(rows), -1)
    low, high = flat.min(axis=1) * 1.0, flat.max(axis=1) * 1.0
    return high - low <= 16 * EPSILON * np.minimum(np.abs(low), np.abs(high))
