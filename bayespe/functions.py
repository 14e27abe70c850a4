"""Calls users' functions. What they return is checked; what they raise is theirs."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import numpy as np

from bayespe.arguments import real_array, refusal
from bayespe.numbers import Array

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.maximum, np.minimum}


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """A ufunc takes its inputs only, or it would write into the next. A builtin that will not say takes anything."""
    if isinstance(function, np.vectorize):
        return parameters_of(function.pyfunc)
    if isinstance(function, np.ufunc):
        return [Parameter(f"argument_{i + 1}", Parameter.POSITIONAL_ONLY) for i in range(function.nin)]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("arguments", Parameter.VAR_POSITIONAL)]


def check_function(name: str, function: Any, count: int, wanted: str) -> None:
    """Refuse what cannot be called with this many arguments."""
    if not callable(function) or isinstance(function, type):
        raise refusal(name, wanted, function)
    try:
        inspect.Signature(parameters_of(function)).bind(*range(count))
    except TypeError:
        raise refusal(name, wanted, function) from None


def by_name(function: Callable[..., Any]) -> Callable[[Mapping[str, Any]], Any]:
    """The function, made to take a dict of its arguments even if it wants some of them by position."""
    placed = [p.name for p in parameters_of(function) if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)]
    return lambda given: function(
        *(given[name] for name in placed if name in given), **{k: x for k, x in given.items() if k not in placed}
    )


def margins_in(function: Callable[[Mapping[str, Array]], Any], arrays: Mapping[str, Array]) -> list[Array]:
    """For each comparison that a function makes of its arguments, the difference of the two sides.

    An event can be too narrow or too rare for any scan to meet, but the difference crosses zero at its edges.
    """
    found = []

    class Watched(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
            plain = [np.asarray(x) if isinstance(x, Watched) else x for x in inputs]
            if "out" in options:
                options["out"] = tuple(map(np.asarray, options["out"]))
            if ufunc in _COMPARISONS and method == "__call__":
                found.append(np.subtract(*plain, dtype=float))
            result = getattr(ufunc, method)(*plain, **options)
            return result.view(Watched) if isinstance(result, np.ndarray) else result

    try:
        function({name: x.view(Watched) for name, x in arrays.items()})
    except Exception:  # It works on plain arrays, so it is these that it cannot take.
        return []
    return found


class Elementwise:
    """Applies a function to each element of arrays, even if it was written for plain numbers.

    A ValueError marks a point outside the function's domain, as it does in ``math``, unless the function has never
    done anything else.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._result, self._function, self._has_answered = f"The result of {name}", function, False

    def __call__(self, *args: Any) -> Array:
        args = np.broadcast_arrays(*args)
        try:
            # Copies, because a function may work in place.
            result = self._function(*(x.copy() for x in args))
        except (TypeError, ValueError):
            pass
        else:
            if (values := real_array(self._result, result, "a real number")).shape == args[0].shape:
                self._has_answered = True
                return values.astype(float, copy=False)
        return self._one_by_one(args)

    def margins(self, *args: Any) -> list[Array]:
        """Those of ``margins_in`` that have the shape of the arguments."""
        arrays = {str(i): x * 1.0 for i, x in enumerate(np.broadcast_arrays(*args))}
        found = margins_in(lambda given: self._function(*given.values()), arrays)
        return [x for x in found if x.shape == arrays["0"].shape]

    def _one_by_one(self, args: tuple[Array, ...]) -> Array:
        values, failure = np.full(args[0].size, np.nan), None
        for i, numbers in enumerate(zip(*(x.ravel().tolist() for x in args), strict=True)):
            try:
                result = self._function(*numbers)
            except OverflowError:
                values[i] = np.inf
            except (ValueError, ZeroDivisionError) as error:
                failure = error
            else:
                values[i], self._has_answered = result if isinstance(result, float) else self._single(result), True
        if failure is not None and not self._has_answered:
            raise failure
        return values.reshape(args[0].shape)

    def _single(self, result: Any) -> float:
        if (x := real_array(self._result, result, "a real number")).size != 1:
            raise refusal(self._result, "one number for each value that it is given", result)
        return x.item()
