"""Proves that a user's rule sees the data only through the sufficient statistic.

Trying the rule on simulated data proves nothing, as it may differ on data that are rare. So the rule is handed data
that it can only transform smoothly and add up, and each such sum is shown to be a function of the statistic.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from bayespe.numbers import Array

_LINEAR = {np.add, np.subtract, np.negative}
#: A sum of analytic functions that is the same for random pairs of data sets is the same for all.
_ANALYTIC = _LINEAR | {np.multiply, np.divide, np.power, np.square, np.sqrt, np.reciprocal, np.log, np.exp}
_MOST_BRANCHING_CALLS = 20_000


class _Sum(np.ndarray):
    """A sum, and whatever is computed from it. It notes when the rule's path may turn on its value."""

    seen: list[bool]

    def __array_finalize__(self, source: Any) -> None:
        self.seen = getattr(source, "seen", [])

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    __index__ = __int__

    def item(self, *index: Any) -> Any:
        self.seen.append(True)
        return np.asarray(self).item(*index)


class _Sealed(NDArrayOperatorsMixin):
    """One data set, in the first row of ``rows``. The others come in pairs with equal statistics."""

    def __init__(self, rows: Array, discrete: bool, seen: list[bool]) -> None:
        self._rows, self._discrete, self._seen = rows, discrete, seen
        self.shape, self.size, self.ndim = rows.shape[1:], rows[0].size, rows.ndim - 1

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: Any, **options: Any) -> Array:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "_Sealed":
        sealed = [isinstance(x, _Sealed) for x in inputs]
        scales = (ufunc is np.multiply and not all(sealed)) or (ufunc is np.divide and not sealed[1])
        # On counts even a polynomial can vanish at all the likely values.
        if method != "__call__" or options or not (scales or ufunc in (_LINEAR if self._discrete else _ANALYTIC)):
            raise TypeError
        if any(np.ndim(x) > self.ndim for x in inputs if not isinstance(x, _Sealed)):
            raise TypeError
        # What is done to the data now depends on the value of an earlier sum.
        self._seen += [True for x in inputs if isinstance(x, _Sum)]
        rows = ufunc(*(x._rows if isinstance(x, _Sealed) else np.asarray(x) for x in inputs))
        return _Sealed(rows, self._discrete, self._seen)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        found = getattr(self, function.__name__)
        return found(*args[1:], **options) if callable(found) else found

    def sum(self, axis: int | None = None) -> Array:
        flat = self._rows.reshape(len(self._rows), -1)
        sums, sizes = flat.sum(axis=1), np.abs(flat).sum(axis=1)
        if (axis is not None and self.ndim > 1) or not (np.abs(sums[1::2] - sums[2::2]) <= 1e-12 * sizes[1::2]).all():
            raise TypeError
        total = np.array(sums[0]).view(_Sum)
        total.seen = self._seen
        return total

    def mean(self, axis: int | None = None) -> Array:
        return self.sum(axis) / self.size


def sees_only_statistic(rule: Callable[[Any], list[Any]], wanted: Array, pairs: Array, discrete: bool) -> bool:
    """``wanted`` has the data sets that the rule will get, and ``pairs`` others, in pairs with equal statistics.

    Both have the data sets along their first axis.
    """
    seen: list[bool] = []
    try:
        for data in wanted:
            for result in rule(_Sealed(np.concatenate([data[None], pairs]), discrete, seen)):
                np.asarray(result)  # Fails if it is still the data.
            # A rule that does not branch treats all data alike.
            if not seen or len(wanted) > _MOST_BRANCHING_CALLS:
                return not seen
    except Exception:
        return False
    return True
