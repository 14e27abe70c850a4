"""Calls users' functions, and tells their faults from ours."""

import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

from bayespe.errors import BayespeError

#: The catalogue's models and the named samplers stand where a user's function would.
_STAND_INS = ("bayespe.models.", "bayespe.validation.samplers.")


def guarded(function: Callable[..., Any], kind: type[BayespeError], subject: str) -> Callable[..., Any]:
    """The function, raising ``kind`` for its own faults. A bug in bayespe, which it may call, stays what it is."""

    @wraps(function, updated=())
    def call(**arguments: Any) -> Any:
        try:
            return function(**arguments)
        except BayespeError as error:
            raise kind(str(error)) from error
        except Exception as error:
            _, *modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
            if any(name.startswith("bayespe.") and not name.startswith(_STAND_INS) for name in modules):
                raise
            first_line = str(error).strip().partition("\n")[0]
            raise kind(f"{subject} crashed with {type(error).__name__}: {first_line}") from error

    return call
