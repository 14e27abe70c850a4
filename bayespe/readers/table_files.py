"""Finds the table in a file as people save it: CSV, TSV, xlsx or Parquet."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from bs4.dammit import UnicodeDammit
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from bayespe.errors import InputError
from bayespe.names import key
from bayespe.numbers import Array
from bayespe.readers.tables import Table, is_number, is_value

type Row = list[Any]
type IsWanted = Callable[[str], bool]

LARGEST_FILE = 500 * 10**6
_HEADER_WITHIN = 200
_DELIMITERS = ",;\t|"
_PARQUET, _WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls", ".ods")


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


def read_table(
    path: str,
    is_wanted: IsWanted,
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    prepare: Callable[[str], str] = str,
) -> Table:
    """The header is the first row to name the most wanted columns. ``prepare`` edits a text file before it is split."""
    suffix = checked_path(path).suffix.lower()
    try:
        if suffix in _PARQUET:
            table = _from_parquet(path)
        elif suffix in _WORKBOOKS:
            table = _from_workbook(path, sheet, is_wanted)
        else:
            table = _from_text(path, prepare(_text_of(path)), is_wanted)
    except (OSError, csv.Error, CalamineError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not len(table.rows):
        raise InputError(f"{path} has no rows under its header.")
    return replace(table, decimal=decimal)


def _from_parquet(path: str) -> Table:
    frame = pd.read_parquet(path)
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    columns = [
        x.to_numpy()
        if isinstance(x.dtype, np.dtype) and x.dtype.kind in "iufb"
        else x.astype(object).where(x.notna(), "").to_numpy()
        for _, x in frame.items()
    ]
    return Table(path=path, headers=list(map(str, frame.columns)), columns=columns, rows=np.arange(len(frame)) + 1)


def _from_workbook(path: str, sheet: str | None, is_wanted: IsWanted) -> Table:
    def rows_of(name: str) -> list[Row]:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(False, preserve_errors=True)
        return [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in rows]

    with CalamineWorkbook.from_path(path) as book:
        shown = [
            about.name
            for about in book.sheets_metadata
            if about.visible == SheetVisibleEnum.Visible and about.typ == SheetTypeEnum.WorkSheet
        ]
        names = [name for name in book.sheet_names if key(name) == key(sheet)] if sheet else shown
        if not names:
            raise InputError(
                f"{path} has no {f'sheet named {sheet!r}' if sheet else 'visible sheet'}. --sheet takes one of: "
                f"{', '.join(book.sheet_names)}."
            )
        sheets = [rows_of(name) for name in names]
    return _table(path, max(sheets, key=lambda rows: len(_header(rows, is_wanted)[1])), is_wanted, None)


def _text_of(path: str) -> str:
    text = UnicodeDammit(Path(path).read_bytes(), user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    # DOS ends a file with Ctrl-Z.
    return text.rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _long_fields() -> Iterator[None]:
    """Split at the wrong delimiter, a wide table's whole line is one field."""
    usual = csv.field_size_limit(LARGEST_FILE)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


@_long_fields()
def _from_text(path: str, text: str, is_wanted: IsWanted) -> Table:
    def split(delimiter: str, strict: bool = False) -> Iterator[Row]:
        lines.seek(0)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def suitability(delimiter: str) -> tuple[int, int, bool, int]:
        top = list(islice(split(delimiter), _HEADER_WITHIN)) or [[]]
        header, wanted = _header(top, is_wanted)
        width, under = len(top[header]), top[header + 1 :]
        numbers = sum(
            is_number(row[place]) for place in islice(wanted.values(), 5) for row in under if place < len(row)
        )
        return len(wanted), numbers, all(_filled(row) <= width for row in under), width

    lines = io.StringIO(text)
    rows = list(split(delimiter := max(_DELIMITERS, key=suitability)))
    if "\0" in text and not _header(rows, is_wanted)[1]:
        raise InputError(f"{path} is not text. Save it as CSV (UTF-8), or as xlsx.")
    if len(rows) < text.count("\n") + (not text.endswith("\n")):
        # Some cell spans lines. If a stray quote is why, it has swallowed rows.
        number = 0
        try:
            for number, _ in enumerate(split(delimiter, strict=True), 1):  # noqa: B007
                pass
        except csv.Error:
            raise InputError(f'{path}, row {number + 1} has a " that is not closed at the end of its cell.') from None
    return _table(path, rows, is_wanted, delimiter)


def _filled(row: Row) -> int:
    """The length of a row, less its trailing empty cells."""
    length = len(row)
    while length and not str(row[length - 1]).strip():
        length -= 1
    return length


def _header(rows: Iterable[Row], is_wanted: IsWanted) -> tuple[int, dict[str, int]]:
    """The header's place, and the places of the wanted names in it."""
    header, width = 0, 0
    wanted: dict[str, int] = {}
    for place, row in enumerate(islice(rows, _HEADER_WITHIN)):
        # A row with a number under a wanted name is data, whatever words its other cells hold.
        if not any(column < len(row) and is_number(row[column]) for column in wanted.values()):
            names = {str(cell).strip(): column for column, cell in enumerate(row) if is_wanted(str(cell))}
            # A title may happen to be a column's name, but it is narrower than the header.
            if (len(names), _filled(row)) > (len(wanted), width):
                header, wanted, width = place, names, _filled(row)
    return header, wanted


def _table(path: str, rows: list[Row], is_wanted: IsWanted, delimiter: str | None) -> Table:
    header, wanted = _header(rows, is_wanted)
    if not rows or not _filled(rows[header]):
        raise InputError(f"{path} is empty.")
    width, body = len(rows[header]), [place for place in range(header + 1, len(rows)) if _filled(rows[place])]
    end = _end_of_table(rows, body, width, list(wanted.values()))
    notes = [f"Row {place + 1} is not part of the table, and was passed over." for place in body[end : end + 1]]
    if len(body) > end + 1:
        notes = [f"Rows {body[end] + 1} to {body[-1] + 1} are not part of the table, and were passed over."]
    body = body[:end]
    if len(body) > 1 and 1 == len(rows[body[-1]]) < width == min(len(rows[place]) for place in body[:-1]):
        raise InputError(
            f"{path}, row {body[-1] + 1} has one cell, and every other row has {width}. Delete it if it is no "
            f"observation, or else end it with {delimiter!r}."
        )
    cells = np.full((len(body), width), "", object)
    for line, place in zip(cells, body, strict=True):
        if len(row := rows[place]) > width and _filled(row) > width:
            raise InputError(
                f"{path}, row {place + 1} has more cells than the header. If commas mark decimals, separate the "
                "columns by semicolons."
            )
        line[: len(row)] = row[:width]
    columns: list[Array] = list(cells.T)
    return Table(
        path=path,
        headers=list(map(str, rows[header])),
        columns=columns,
        rows=np.array(body, int) + 1,
        delimiter=";" if width == 1 and delimiter not in (",", None) else delimiter,
        notes=notes,
    )


def _end_of_table(rows: list[Row], body: Sequence[int], width: int, wanted: Sequence[int]) -> int:
    """How many rows come before any footnotes: lone cells at the end, which lack delimiters or follow an empty row."""
    end = len(body)
    for count in range(len(body) - 1, 0, -1):
        row = rows[body[count]]
        unsplit = len(row) == 1 < width
        if _filled(row) > 1 or (0 in wanted and (is_number if unsplit else is_value)(row[0])):
            break
        if body[count] > body[count - 1] + 1 or (unsplit and len(rows[body[0]]) > 1):
            end = count
    return end
