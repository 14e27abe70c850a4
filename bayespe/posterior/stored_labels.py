"""Labels of any common type as JSON, since netCDF holds only numbers, text and plain dates."""

import datetime as dt
import json
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayespe.labels import as_coordinate, plain_label, with_numpy_coords

#: The attribute of a coordinate that holds its labels as they were.
_ATTRIBUTE = "bayespe_labels"


def encoded(labels: Iterable[Any]) -> list[Any]:
    return [_encoded(plain_label(label)) for label in labels]


def decoded(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(_TYPES[item[0]][2](*item[1:]) if isinstance(item, list) else item for item in items)


def _encoded(label: Any) -> Any:
    """JSON's own value, or a list of a type's name and its parts. Any other object is kept as its text."""
    for name, (kind, parts, _) in _TYPES.items():
        if isinstance(label, kind):
            return [name, *parts(label)]
    return label if label is None or (isinstance(label, int | float) and not isinstance(label, Enum)) else str(label)


def _timestamp(text: str, unit: str, zone: str | None) -> pd.Timestamp:
    stamp = pd.Timestamp(text).as_unit(unit)
    return stamp.tz_convert(zone) if zone else stamp


def _timestamp_parts(label: dt.datetime) -> list[Any]:
    return [label.isoformat(), getattr(label, "unit", "us"), getattr(label.tzinfo, "key", None)]


#: For each name: the type, its parts, and the way back. A subclass comes before its base.
_TYPES: dict[str, tuple[type, Callable[..., Any], Callable[..., Any]]] = {
    "tuple": (tuple, encoded, lambda *items: decoded(items)),
    "NaT": (type(pd.NaT), lambda x: [], lambda: pd.NaT),
    "NA": (type(pd.NA), lambda x: [], lambda: pd.NA),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "numpy": (
        np.generic,
        lambda x: [x.dtype.str, x.tobytes().hex()],
        lambda dtype, text: np.frombuffer(bytes.fromhex(text), dtype)[0],
    ),
    "timestamp": (dt.datetime, _timestamp_parts, _timestamp),
    "date": (dt.date, lambda x: [x.isoformat()], dt.date.fromisoformat),
    "time": (dt.time, lambda x: [x.isoformat()], dt.time.fromisoformat),
    "duration": (pd.Timedelta, lambda x: encoded([x.to_timedelta64()]), lambda *items: pd.Timedelta(*decoded(items))),
    "timedelta": (dt.timedelta, lambda x: [x.days, x.seconds, x.microseconds], dt.timedelta),
    "period": (pd.Period, lambda x: [x.ordinal, x.freqstr], lambda n, freq: pd.Period(ordinal=n, freq=freq)),
    "interval": (
        pd.Interval,
        lambda x: encoded([x.left, x.right, x.closed]),
        lambda *items: pd.Interval(*decoded(items)),
    ),
    "decimal": (Decimal, lambda x: [str(x)], Decimal),
}


def for_netcdf(group: xr.Dataset) -> xr.Dataset:
    """Other readers get dates where they can decode them, and else text."""
    coords = {}
    for dim, index in group.indexes.items():
        if (kind := group[dim].dtype.kind) not in "iufbU":
            decodable = kind == "m" or (
                kind == "M" and pd.Timestamp.min <= index.min() <= index.max() <= pd.Timestamp.max
            )
            shown = index.to_numpy() if decodable else np.array([str(plain_label(label)) for label in index])
            coords[dim] = (dim, shown, {_ATTRIBUTE: json.dumps(encoded(index))})
    return group.assign_coords(coords)


def from_netcdf(group: xr.Dataset) -> xr.Dataset:
    kept = {dim: json.loads(x.attrs[_ATTRIBUTE]) for dim, x in group.coords.items() if _ATTRIBUTE in x.attrs}
    return with_numpy_coords(group.assign_coords({dim: (dim, as_coordinate(decoded(x))) for dim, x in kept.items()}))
