"""What the user asks of the sampler."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayespe.arguments import Seed, flag, number, probability, whole_number
from bayespe.numbers import Array

FEWEST_DRAWS = 10


class OutOfTime(Exception):
    """The time limit came before a run had draws."""


def whole_seed(seed: Seed) -> int:
    """A seed that can be shown and used again."""
    if seed is None or isinstance(seed, np.random.Generator | np.random.SeedSequence):
        return int(np.random.default_rng(seed).integers(2**31))
    return whole_number("seed", seed, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    draws: int = 1000
    chains: int = 4
    seed: int
    precision: float | None = None
    progress: bool = False
    target_accept: float | None = None
    tune: int | None = None
    time_limit: float | None = None
    #: These two hold for one call, and are not kept. The values are flat, and the deadline is on the monotonic clock.
    initvals: tuple[Mapping[str, Array], ...] | None = None
    deadline: float | None = None

    def __post_init__(self) -> None:
        for name, least in (("draws", FEWEST_DRAWS), ("chains", 1), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        object.__setattr__(self, "progress", flag("progress", self.progress))
        if self.precision is not None:
            wanted = "a fraction of the posterior sd, between 0 and 1"
            object.__setattr__(self, "precision", number("precision", self.precision, wanted, lambda x: 0 < x < 1))
        if self.target_accept is not None:
            object.__setattr__(self, "target_accept", probability("target_accept", self.target_accept))
        if self.tune is not None:
            object.__setattr__(self, "tune", whole_number("tune", self.tune, 0))
        if self.time_limit is not None:
            limit = number("time_limit", self.time_limit, "a positive number of seconds", lambda x: x > 0)
            object.__setattr__(self, "time_limit", limit if limit < np.inf else None)

    def started(self) -> "Request":
        if self.time_limit is None or self.deadline is not None:
            return self
        return replace(self, deadline=time.monotonic() + self.time_limit)

    @property
    def time_left(self) -> float:
        return np.inf if self.deadline is None else self.deadline - time.monotonic()

    def require_time(self) -> None:
        if self.time_left <= 0:
            raise OutOfTime
