"""Matches names as people write them, and keeps ours out of their way."""

import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

from bayespe.errors import InputError


def key(name: object) -> str:
    """Names match whatever their case, surrounding spaces or Unicode form."""
    return _spelling(name).casefold()


def _spelling(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip()


def match(names: Iterable[str], columns: Iterable[Any], source: str) -> dict[str, Any]:
    """The column of each name that has one. Case is ignored only among those that have no exact partner."""
    found: dict[str, Any] = {}
    names, columns = list(names), list(columns)
    for form in (_spelling, key):
        asking, offered = defaultdict(list), defaultdict(list)
        for name in names:
            asking[form(name)].append(name)
        for column in columns:
            offered[form(column)].append(column)
        for shared in (shared for shared in asking if shared in offered):
            (name, *rivals), (column, *copies) = asking[shared], offered[shared]
            if copies:
                raise InputError(f"{source} has {1 + len(copies)} columns named '{name}'. Rename all but one.")
            if rivals:
                raise InputError(
                    f"{source} has a column '{column}', which may be '{name}' or '{rivals[0]}'. Rename it."
                )
            found[name] = column
        names = [name for name in names if name not in found]
        columns = [column for column in columns if form(column) not in asking]
    return found


def unused(name: str, taken: Container[Any]) -> str:
    """The name, with as many underscores after it as make it new."""
    while name in taken:
        name += "_"
    return name
