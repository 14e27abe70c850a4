"""Checks at the door. Each returns the argument in the form that the code needs, or says what it should have been."""

import os
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bayespe.errors import InputError
from bayespe.numbers import Array

if TYPE_CHECKING:
    from concurrent import futures

    import distributed
    import pymc as pm

type Model = pm.Model
type Data = Mapping[str, ArrayLike]
type Seed = int | np.random.Generator | np.random.SeedSequence | None
type Bounds = tuple[float | None, float | None]
type Names = str | Sequence[str]
#: "prior" or "likelihood", for all Potentials or for each by name.
type Potentials = str | Mapping[str, str] | None
type Executor = futures.Executor | distributed.Client

_BRIEF = reprlib.Repr(maxstring=60, maxother=60, maxlevel=2)


def refusal(name: str, wanted: str, value: object) -> InputError:
    shown = f"the class {value.__name__}" if isinstance(value, type) else " ".join(_BRIEF.repr(value).split())
    return InputError(f"{name} must be {wanted}, not {shown}.")


def real_array(name: str, value: Any, wanted: str = "an array of real numbers") -> Array:
    """Booleans and integers keep their type. NumPy's own cast would also take None, text, dates and complex numbers."""
    try:
        x = np.asarray(value)
    except (TypeError, ValueError):
        raise refusal(name, wanted, value) from None
    if x.dtype == object and all(isinstance(item, Real | Decimal) for item in x.flat):
        x = x.astype(float)
    if x.dtype.kind not in "biuf":
        raise refusal(name, wanted, value)
    return np.where(value.mask, np.nan, x) if np.ma.is_masked(value) else x


def number_list(name: str, value: Any, wanted: str, holds: Callable[[Array], Any]) -> Array:
    """One number or several, as a flat array."""
    x = real_array(name, list(value) if isinstance(value, set | Iterator) else value, wanted)
    if x.ndim > 1 or x.dtype == bool or not np.all(holds(x)):
        raise refusal(name, wanted, value)
    return np.atleast_1d(x).astype(float)


def number(name: str, value: Any, wanted: str, holds: Callable[[Array], Any]) -> float:
    return number_list(name, value, wanted, lambda x: x.ndim == 0 and holds(x)).item()


def whole_number(name: str, value: Any, least: int) -> int:
    number(name, value, f"a whole number of at least {least}", lambda x: least <= x < np.inf and x == np.floor(x))
    return int(value)


def probability(name: str, value: Any) -> float:
    return number(name, value, "a number strictly between 0 and 1", lambda x: 0 < x < 1)


def probabilities(name: str, value: Any) -> Array:
    return number_list(name, value, "numbers strictly between 0 and 1", lambda x: (x > 0) & (x < 1))


def flag(name: str, value: Any) -> bool:
    if value is not None and not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise refusal(name, "True or False", value)
    return bool(value)


def one_of[Option](name: str, value: Any, options: Collection[Option]) -> Option:
    if not isinstance(value, str | None) or value not in options:
        raise refusal(name, f"one of {reprlib.Repr(maxlist=50, maxstring=60).repr(list(options))}", value)
    return value  # type: ignore[return-value]


def some_of(name: str, value: Any, options: Collection[str]) -> list[str]:
    """One name or several, without repeats."""
    given = value.tolist() if isinstance(value, np.ndarray) else value
    listed = list(given) if isinstance(given, Collection | Iterator) and not isinstance(given, str | bytes) else [given]
    return list(dict.fromkeys(one_of(name, item, options) for item in listed or [value]))


def labelled(name: str, value: Any, wanted: str, least: int = 1) -> Mapping[Any, Any]:
    """A dict whose keys can label a row of a table."""
    if not isinstance(value, Mapping) or len(value) < least or not all(isinstance(key, str | Real) for key in value):
        raise refusal(name, wanted, value)
    return value


def ends(name: str, value: Any, default: tuple[float, float] = (-np.inf, np.inf)) -> tuple[float, float]:
    """A lower and an upper end. None stands for the default, of either or of both."""
    if value is None:
        return default
    wanted = "a pair (lower, upper) of numbers or None"
    pair = np.asarray(value).tolist() if hasattr(value, "to_numpy") or isinstance(value, np.ndarray) else value
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise refusal(name, wanted, value)
    lower, upper = (
        usual if end is None else number(f"Each end of {name}", end, "a number or None", lambda x: ~np.isnan(x))
        for end, usual in zip(pair, default, strict=True)
    )
    return lower, upper


def file_path(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise refusal(name, "the name of a file, as a string or a Path", value)
    return text


def check_executor(value: Any) -> None:
    if value is not None and (isinstance(value, type) or not hasattr(value, "submit")):
        raise refusal("executor", "an instance of a concurrent.futures executor or of a Dask Client", value)
