"""Records whose fields all have a row for each item."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np


class Rows:
    """Gives a dataclass with slots the indexing and joining of its fields, which are arrays or other such records."""

    __slots__: tuple[str, ...] = ()

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(getattr(self, field)[index] for field in self.__slots__))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = ([getattr(part, field) for part in parts] for field in cls.__slots__)
        return cls(*(x[0].join(x) if isinstance(x[0], Rows) else np.concatenate(x) for x in columns))
