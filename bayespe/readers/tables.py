"""A table's columns, as text or as numbers."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa

from bayespe.errors import InputError
from bayespe.names import key, match
from bayespe.numbers import Array

_MISSING = ["", "na", "n/a", "nan", "#n/a", "null", "none"]
_TRUTH = {"true": "1", "false": "0"}
_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?|[+-]?inf"
_NUMBER = _NUMBER.replace(r"\d", "[0-9]")  # Not the digits of other scripts.
_STYLES = {".": _NUMBER.format(mark=".", group=","), ",": _NUMBER.format(mark=",", group=".")}
_TOTALS = r"(?:grand |sub)?(?:totals?|sum|mean|average)\s*:?"
_TYPED = (Real, Decimal, np.bool_)
_SPELLINGS = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u2212": "-", "\u2019": "'"})
_MOST_LISTED = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    path: str
    headers: list[str]
    #: The cells under each header: text, or values that the file stores with a type.
    columns: Sequence[Array]
    #: Each row's number in the file.
    rows: Array
    delimiter: str | None = None
    decimal: str | None = None
    notes: Sequence[str] = ()

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, header in enumerate(self.headers):
            places[key(header)].append(place)
        return dict(places)

    @property
    def listing(self) -> str:
        named = [header for header in self.headers if header.strip()]
        return ", ".join(named[:_MOST_LISTED] + ["..."] * (len(named) > _MOST_LISTED))

    def _column(self, column: str) -> Array:
        places = self._places.get(key(column), [])
        headers = [self.headers[place] for place in places]
        if not (found := match([column], headers, self.path)):
            raise InputError(f"{self.path} has no columns named '{column}'. Its columns are: {self.listing}.")
        return self.columns[places[headers.index(found[column])]]

    def text(self, column: str) -> pd.Series:
        return pd.Series(map(_as_text, self._column(column)), dtype=str).str.strip().str.normalize("NFC")

    def where(self, column: str, row: int) -> str:
        return f"{self.path}, row {self.rows[row]}, column '{column}'"

    def numbers(self, *columns: str) -> Array:
        """A row of numbers for each of the columns, which share a decimal mark. NaN where a cell is empty."""
        cells = np.concatenate([self._column(column) for column in columns])
        return (cells.astype(float) if cells.dtype.kind in "iufb" else self._parsed(cells, columns)).reshape(
            len(columns), -1
        )

    def _parsed(self, cells: Array, columns: Sequence[str]) -> Array:
        def where(index: int) -> str:
            return self.where(columns[index // len(self.rows)], index % len(self.rows))

        if self.delimiter and (self.decimal == "." or not (self.decimal or self.delimiter == ";")):
            with suppress(pa.ArrowInvalid):  # Most files hold plain numbers, which need none of the rest.
                return np.array(pa.array(cells, pa.large_string()).cast(pa.float64()))
        typed = np.array([not isinstance(cell, str) and isinstance(cell, _TYPED) for cell in cells])
        text = pd.Series(map(_tidy, np.where(typed, "", cells)), dtype=str)
        result, written = np.full(len(text), np.nan), ~text.isin(_MISSING).to_numpy()
        result[typed] = cells[typed].astype(float)
        fits = {mark: text.str.fullmatch(pattern).to_numpy(bool) | ~written for mark, pattern in _STYLES.items()}
        mark = self.decimal or max(fits, key=lambda mark: fits[mark].sum())
        if not self.decimal and fits["."].sum() == fits[","].sum():
            # The cells cannot tell. Semicolons go with decimal commas, and other delimiters with points.
            for index in np.flatnonzero(text.str.contains("[.,]").to_numpy(bool) & fits["."] & fits[","])[:1]:
                mark = "." if "." in text[index] else ","
                if (mark == ",") != (self.delimiter == ";"):
                    raise InputError(
                        f"{where(index)}: the '{mark}' in {text[index]!r} may mark decimals or thousands. Say which "
                        "with --decimal . or --decimal ,"
                    )
        for index in np.flatnonzero(~fits[mark])[:1]:
            other = f" with '{mark}' as the decimal mark" if any(fit[index] for fit in fits.values()) else ""
            raise InputError(f"{where(index)}: {_as_text(cells[index])!r} is not a number{other}.")
        result[written] = (
            text[written]
            .str.replace(f"[ '{',' if mark == '.' else '.'}]", "", regex=True)
            .str.replace(",", ".")
            .astype("double[pyarrow]")
        )
        return result

    def refuse_totals(self, columns: Collection[str]) -> None:
        """A last row that sums up the others would pass for an observation."""
        for row in range(max(len(self.rows) - 3, 1), len(self.rows)):
            for cells in self.columns:
                once = (
                    isinstance(cell := cells[row], str)
                    and re.fullmatch(_TOTALS, key(cell))
                    and (cells == cell).sum() == 1
                )
                if once and any(_as_text(self._column(column)[row]).strip() for column in columns):
                    raise InputError(
                        f"{self.path}, row {self.rows[row]}: '{cell}' looks like a summary and not an observation. "
                        "Delete or rename that row."
                    )


def is_number(cell: object) -> bool:
    return isinstance(cell, _TYPED) or any(re.fullmatch(pattern, _tidy(cell)) for pattern in _STYLES.values())


def is_value(cell: object) -> bool:
    """Whether a cell starts as a number does, marks a missing one, or is a spreadsheet's error."""
    return is_number(cell) or _tidy(cell) in _MISSING or bool(re.match(r"[-+<>.,]?\d|#\w\S*$", _tidy(cell)))


def _as_text(cell: object) -> str:
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(int(cell)) if cell.is_integer() else str(cell)
    return str(cell)


def _tidy(cell: object) -> str:
    text = str(cell).strip().lower().translate(_SPELLINGS)
    return _TRUTH.get(text, text)
