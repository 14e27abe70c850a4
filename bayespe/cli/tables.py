"""Reads a table as people save it: CSV, TSV, xlsx or Parquet."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayespe.errors import InputError
from bayespe.numbers import Array

LARGEST_FILE = 500 * 10**6
_HEADER_WITHIN = 200
_DELIMITERS = ",;\t|"
_MISSING = ["", "na", "n/a", "nan", "#n/a", "null", "none"]
_TRUTH = {"true": "1", "false": "0"}
_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?|[+-]?inf"
_STYLES = {".": _NUMBER.format(mark=".", group=","), ",": _NUMBER.format(mark=",", group=".")}
_TOTALS = r"(?:grand |sub)?(?:totals?|sum|mean|average)\s*:?"


def key(name: object) -> str:
    """Names match whatever their case, surrounding spaces or Unicode form."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


@dataclass(frozen=True, eq=False)
class Table:
    """The rows under the header, indexed by their number in the file."""

    path: str
    cells: pd.DataFrame
    headers: list[str]
    delimiter: str | None = None
    decimal: str | None = None

    def has(self, column: str) -> bool:
        return key(column) in map(key, self.headers)

    def _column(self, column: str) -> pd.Series:
        places = [place for place, header in enumerate(self.headers) if key(header) == key(column)]
        exact = [place for place in places if self.headers[place].strip() == column]
        if len(places := exact or places) != 1:
            found = ", ".join(header for header in self.headers if header.strip())
            raise InputError(
                f"{self.path} has {len(places) or 'no'} columns named '{column}'. Its columns are: {found}."
            )
        return self.cells[places[0]]

    def text(self, column: str) -> pd.Series:
        values = self._column(column)
        if not isinstance(values.dtype, pd.StringDtype):
            values = values.map(
                lambda x: "" if pd.isna(x) else str(int(x)) if isinstance(x, float) and x.is_integer() else str(x)
            ).astype(str)
        return values.fillna("").str.strip().str.normalize("NFC")

    def where(self, column: str, row: int) -> str:
        return f"{self.path}, row {self.cells.index[row]}, column '{column}'"

    def numbers(self, column: str) -> Array:
        """NaN where a cell is empty."""
        values = self._column(column)
        if values.dtype.kind in "iufb":
            return values.to_numpy(float, na_value=np.nan)
        stored = (
            values.map(lambda x: isinstance(x, int | float)).to_numpy(bool)
            if values.dtype == object
            else np.zeros(len(values), bool)
        )
        text = _tidy(values.mask(stored, ""))
        result, typed = np.full(len(text), np.nan), ~text.isin(_MISSING).to_numpy()
        result[stored] = values[stored].to_numpy(float)
        fits = {mark: text.str.fullmatch(pattern).to_numpy(bool) | ~typed for mark, pattern in _STYLES.items()}
        mark = self.decimal or self._mark(column, text, fits)
        for row in np.flatnonzero(~fits[mark])[:1]:
            other = f" with '{mark}' as the decimal mark" if any(fit[row] for fit in fits.values()) else ""
            raise InputError(f"{self.where(column, row)}: {values.iloc[row]!r} is not a number{other}.")
        result[typed] = (
            text[typed]
            .str.replace(f"[ '{',' if mark == '.' else '.'}]", "", regex=True)
            .str.replace(",", ".")
            .astype("double[pyarrow]")
        )
        return result

    def _mark(self, column: str, text: pd.Series, fits: dict[str, Array]) -> str:
        """The decimal mark, from this column if it can tell, else from the others, else from the delimiter."""
        if fits["."].sum() != fits[","].sum():
            return max(fits, key=lambda mark: fits[mark].sum())
        if not (doubtful := (text.str.contains("[.,]") & fits["."]).to_numpy()).any():
            return "."
        others = _tidy(self.cells.head(10_000).stack())
        point, comma = (others.str.fullmatch(pattern) for pattern in _STYLES.values())
        if (point & ~comma).any() != (comma & ~point).any():
            return "." if (point & ~comma).any() else ","
        row = int(doubtful.argmax())
        seen = "." if "." in text.iloc[row] else ","
        if (seen == ",") == (self.delimiter == ";"):
            return seen
        raise InputError(
            f"{self.where(column, row)}: the '{seen}' in {text.iloc[row]!r} may mark decimals or thousands. Say which "
            "with --decimal . or --decimal ,"
        )

    def refuse_totals(self, columns: Collection[str]) -> None:
        """A last row that sums up the others would pass for an observation."""
        for row in range(max(len(self.cells) - 3, 1), len(self.cells)):
            for place, cell in enumerate(self.cells.iloc[row]):
                once = (
                    isinstance(cell, str)
                    and re.fullmatch(_TOTALS, key(cell))
                    and (self.cells[place] == cell).sum() == 1
                )
                if once and any(self.text(column).iloc[row] for column in columns):
                    raise InputError(
                        f"{self.path}, row {self.cells.index[row]}: '{cell}' looks like a summary and not an "
                        "observation. Delete or rename that row."
                    )


def _tidy(values: pd.Series) -> pd.Series:
    text = values.astype(str).fillna("").str.strip().str.lower()
    return text.str.replace("[\u00a0\u202f]", " ", regex=True).str.replace("\u2212", "-").replace(_TRUTH)


def checked_path(path: str) -> Path:
    file = Path(path)
    if not file.exists() or file.is_dir():
        raise InputError(f"There is no file {path}.")
    if file.stat().st_size > LARGEST_FILE:
        raise InputError(
            f"{path} has {file.stat().st_size / 1e6:.0f} MB, and the limit is {LARGEST_FILE / 1e6:.0f} MB. Pass "
            "larger data as arrays, from Python."
        )
    return file


def text_of(path: str) -> str:
    from charset_normalizer import from_bytes

    if (
        found := from_bytes(
            checked_path(path).read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
        ).best()
    ) is None:
        raise InputError(f"{path} is not text. Save it as CSV (UTF-8), or as xlsx.")
    return str(found).lstrip("\ufeff")


def read_table(
    path: str,
    is_wanted: Callable[[str], bool],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    text: str | None = None,
) -> Table:
    """The header is the first row to name the most wanted columns. Rows above it and empty rows are skipped."""
    suffix = checked_path(path).suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            frame = pd.read_parquet(path)
            frame = frame.reset_index(drop=not any(frame.index.names))
            return Table(
                path,
                frame.set_axis(range(frame.shape[1]), axis=1).set_axis(range(1, len(frame) + 1)),
                list(map(str, frame.columns)),
                None,
                decimal,
            )
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            from python_calamine import CalamineWorkbook

            book = CalamineWorkbook.from_path(path)
            sheets = [
                book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in ([sheet] if sheet else book.sheet_names)
            ]
            readings: list[tuple[str | None, Any]] = [(None, lambda rows=rows: iter(rows)) for rows in sheets]
        else:
            content = text_of(path) if text is None else text
            readings = [
                (d, lambda d=d: csv.reader(io.StringIO(content, newline=None), delimiter=d, skipinitialspace=True))
                for d in _DELIMITERS
            ]
        (_, _, _, header), delimiter, rows = max(
            ((_fit(rows(), is_wanted), d, rows) for d, rows in readings), key=lambda found: found[0][:3]
        )
        return _table(path, list(rows()), header, delimiter, decimal)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _filled(row: list[object]) -> int:
    """The length of a row, less its trailing empty cells."""
    return max((place + 1 for place, cell in enumerate(row) if str(cell).strip()), default=0)


def _fit(rows: Iterator[list[object]], is_wanted: Callable[[str], bool]) -> tuple[int, bool, int, int]:
    """How well a reading suits (wanted names in its header, rows that fit under it, width), and its place."""
    top = list(islice(rows, _HEADER_WITHIN)) or [[]]
    scores = [(len({key(cell) for cell in row if is_wanted(key(cell))}), _filled(row)) for row in top]
    most = max(scores)[0]
    # A title may happen to be a column's name, but it is narrower than the header.
    header = (
        scores.index(max(scores))
        if most
        else next((i for i, (_, width) in enumerate(scores) if width == max(scores)[1]), 0)
    )
    return most, all(_filled(row) <= len(top[header]) for row in top[header:]), len(top[header]), header


def _table(path: str, rows: list[list[object]], header: int, delimiter: str | None, decimal: str | None) -> Table:
    if not any(map(_filled, rows[:_HEADER_WITHIN])):
        raise InputError(f"{path} is empty.")
    headers = list(map(str, rows[header]))
    width = max(map(len, rows[header:]))
    body = [row if len(row) == width else [*row, *[""] * (width - len(row))] for row in rows[header + 1 :]]
    cells = pd.DataFrame(body, range(header + 2, len(rows) + 1), range(width), object if delimiter is None else str)
    filled = cells.apply(lambda column: column.astype(str).str.strip() != "") if len(cells) else cells.astype(bool)
    for row in cells.index[filled.iloc[:, len(headers) :].any(axis=1)][:1]:
        raise InputError(
            f"{path}, row {row} has more cells than the header. If commas mark decimals, separate the columns by "
            "semicolons."
        )
    cells = cells.loc[filled.any(axis=1), : len(headers) - 1]
    if not len(cells):
        raise InputError(f"{path} has no rows under its header.")
    return Table(path, cells, headers, ";" if len(headers) == 1 and delimiter != "," else delimiter, decimal)
