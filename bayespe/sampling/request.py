"""What the user asks of the sampler."""

from dataclasses import dataclass

import numpy as np

from bayespe.arguments import Seed, flag, number, whole_number

FEWEST_DRAWS = 10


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

    def __post_init__(self) -> None:
        for name, least in (("draws", FEWEST_DRAWS), ("chains", 1), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        object.__setattr__(self, "progress", flag("progress", self.progress))
        if self.precision is not None:
            wanted = "a fraction of the posterior sd, between 0 and 1"
            object.__setattr__(self, "precision", number("precision", self.precision, wanted, lambda x: 0 < x < 1))
