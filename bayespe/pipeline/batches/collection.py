"""Sorts many data sets into batches of one shape, in an order that does not depend on how they were given."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayespe.errors import InputError
from bayespe.numbers import Array


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Data sets along the last axis of each array, and their positions among all."""

    positions: Array
    data: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> "Batch":
        return Batch(self.positions[index], {name: x[..., index] for name, x in self.data.items()})


@dataclass(frozen=True, slots=True, eq=False)
class Collection:
    labels: pd.Index
    batches: Sequence[Batch]
    #: Data sets that could not be read, by position.
    unreadable: Mapping[int, str]

    def chunks(self, most_sets: int) -> Iterator[Batch]:
        for batch in self.batches:
            step = int(np.clip(2 * 10**6 // max(sum(x[..., 0].size for x in batch.data.values()), 1), 1, most_sets))
            yield from (batch[start : start + step] for start in range(0, len(batch), step))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for batch in self.batches:
            digest.update(
                pd.util.hash_pandas_object(pd.Index(map(str, self.labels[batch.positions].tolist())))
                .to_numpy()
                .tobytes()
            )
            for name, x in sorted(batch.data.items()):
                digest.update(
                    repr((name, x.shape, x.dtype.str)).encode()
                    + (str(x.tolist()).encode() if x.dtype == object else np.ascontiguousarray(x).tobytes())
                )
        return digest.hexdigest()


def _as_array(values: Any, numeric: bool) -> Array:
    """Masked values are missing. NumPy would make numbers of dates, and drop imaginary parts."""
    array = np.asarray(np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else values)
    if not numeric and array.dtype != object:
        return array
    if array.dtype.kind in "cmM":
        raise TypeError(f"it has values of type {array.dtype}")
    try:
        return np.asarray(array, float)
    except (TypeError, ValueError):
        if numeric:
            raise
        return array


def from_mapping(datasets: Mapping[Any, Mapping[str, Any]], numeric: bool = True) -> Collection:
    labels, given = pd.Index(list(datasets), tupleize_cols=False), list(datasets.values())
    alike: dict[Any, list[tuple[int, dict[str, Array]]]] = defaultdict(list)
    unreadable = {}
    for position in sorted(range(len(given)), key=lambda position: str(labels[position])):
        try:
            arrays = {str(name): _as_array(values, numeric) for name, values in given[position].items()}
        except (AttributeError, TypeError, ValueError) as error:
            unreadable[position] = f"The data set is not a dict of arrays of numbers: {error}."
        else:
            alike[tuple(sorted((name, x.shape, x.dtype.str) for name, x in arrays.items()))].append((position, arrays))
    batches = [
        Batch(
            np.array([position for position, _ in members]),
            {name: np.stack([arrays[name] for _, arrays in members], axis=-1) for name, *_ in key},
        )
        for key, members in sorted(alike.items())
    ]
    return Collection(labels, batches, unreadable)


def from_frame(frame: pd.DataFrame, by: str, columns: Mapping[str, str], numeric: bool = True) -> Collection:
    """``columns`` maps each name in the model to its column."""
    for column in (by, *columns.values()):
        if (count := list(frame.columns).count(column)) != 1:
            raise InputError(
                f"The table has {f'{count} columns' if count else 'no column'} '{column}'. It has: "
                f"{', '.join(map(str, frame.columns))}."
            )
    codes, labels = pd.factorize(frame[by], sort=True, use_na_sentinel=False)
    # A stable argsort, but several times faster: each row's number rides in the low part of its key.
    total = len(codes)
    order = np.sort(codes * total + np.arange(total)) % total if (np.diff(codes) < 0).any() else slice(None)
    counts, unreadable, values = np.bincount(codes), {}, {}
    for name, column in columns.items():
        if numeric and frame[column].dtype.kind in "cmM":
            raise InputError(f"Column '{column}' has values of type {frame[column].dtype}, not real numbers.")
        numbers = pd.to_numeric(frame[column], errors="coerce") if numeric else frame[column]
        for row in (
            np.flatnonzero((numbers.isna() & frame[column].notna()).to_numpy())[::-1]
            if numbers.dtype != frame[column].dtype
            else ()
        ):
            unreadable[int(codes[row])] = (
                f"Row {frame.index[row]} of column '{column}' is {frame[column].iloc[row]!r}, which is not a number."
            )
        values[name] = (
            numbers.to_numpy(float, na_value=np.nan)
            if numeric and not isinstance(numbers.dtype, np.dtype)
            else numbers.to_numpy()
        )[order]
    starts, readable, batches = np.cumsum(counts) - counts, np.ones(len(counts), bool), []
    readable[list(unreadable)] = False
    for length in np.flatnonzero(np.bincount(counts[readable])):
        members = np.flatnonzero((counts == length) & readable)
        rows = starts[members] + np.arange(length)[:, None]
        batches.append(Batch(members, {name: x[rows] for name, x in values.items()}))
    return Collection(pd.Index(labels, tupleize_cols=False), batches, unreadable)
