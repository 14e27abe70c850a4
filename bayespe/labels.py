"""Puts flat arrays back into the model's shapes, dims and coords."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayespe.model.spec import Spec
from bayespe.names import unused
from bayespe.numbers import Array, Numbers, Status

#: ArviZ needs these two dims as they are named, so a variable gives way to them.
_SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coords: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def plain(cls, name: str, shape: tuple[int, ...]) -> "Layout":
        return cls(shape, tuple(f"{name}_dim_{axis}" for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def labels(self, name: str) -> list[str]:
        """A name for each element, as ArviZ writes them."""
        if not self.shape:
            return [name]
        axes = [
            [str(plain_label(label)) for label in self.coords.get(dim, range(size))]
            for dim, size in zip(self.dims, self.shape, strict=True)
        ]
        return [f"{name}[{', '.join(index)}]" for index in product(*axes)]


def layout_of(spec: Spec, name: str, shape: tuple[int, ...] | None = None) -> Layout:
    """A dim is dropped where new data have changed its length, or where a variable repeats it."""
    shape = spec.shape(name) if shape is None else shape
    declared = spec.dims.get(name, ())[: len(shape)]
    dims = [unused(dim, declared) for dim in Layout.plain(name, shape).dims]
    coords: dict[str, Any] = {}
    for axis, dim in enumerate(declared):
        if dim is not None and dim not in dims and len(spec.coords.get(dim, range(shape[axis]))) == shape[axis]:
            dims[axis] = dim
            coords |= {dim: spec.coords[dim]} if dim in spec.coords else {}
    return Layout(shape, tuple(dims), coords)


def our_dim(dim: str, layouts: Mapping[str, Layout]) -> str:
    """A dim that bayespe adds gives way to the model's names: ``quantile`` becomes ``quantile_``."""
    return dim if dim in _SAMPLE_DIMS else unused(dim, _names(layouts))


def name_in_draws(name: str, layouts: Mapping[str, Layout]) -> str:
    return unused(name, _names(layouts)) if name in _SAMPLE_DIMS else name


def _names(layouts: Mapping[str, Layout]) -> set[str]:
    return {*layouts, *(dim for layout in layouts.values() for dim in layout.dims)}


def dataset(
    arrays: Mapping[str, Array], layouts: Mapping[str, Layout], leading: Mapping[str, Any] | None = None
) -> xr.Dataset:
    """Arrays have a row for each element, then the axes of the ``leading`` dims, which come first in the result."""
    leading = {our_dim(dim, layouts): labels for dim, labels in (leading or {}).items()}
    lengths, taken = [len(labels) for labels in leading.values()], {*_names(layouts), *leading}
    variables, coords = {}, dict(leading)
    for name, values in arrays.items():
        layout = layouts[name]
        shaped = np.moveaxis(values.reshape(layout.size, *lengths), 0, -1).reshape((*lengths, *layout.shape))
        # xarray has one namespace for dims and variables, and a quantity may have been named after a dim.
        dims = {dim: unused(dim, taken) if dim in layouts else dim for dim in layout.dims}
        variables[unused(name, taken) if name in leading else name] = ((*leading, *dims.values()), shaped)
        coords |= {dims[dim]: labels for dim, labels in layout.coords.items()}
    return xr.Dataset(variables, {dim: (dim, as_coordinate(labels)) for dim, labels in coords.items()})


def plain_label(label: Any) -> Any:
    """NumPy's ordinary scalars as Python's, which print inside a tuple as they were written."""
    if isinstance(label, tuple):
        return tuple(map(plain_label, label))
    is_ordinary = isinstance(label, np.generic) and (label.dtype.kind in "iubU" or label.dtype == float)
    return label.item() if is_ordinary else label


def as_coordinate(labels: Any) -> Any:
    """Labels with their own types. NumPy would make text of mixed ones, and a second axis of tuples."""
    if isinstance(labels, np.ndarray | pd.Index):
        return labels
    kinds = set(map(type, labels))
    if all(issubclass(kind, str) and not issubclass(kind, Enum) for kind in kinds):
        return np.array(labels)
    return pd.Index(labels, dtype=object if type(None) in kinds else None, tupleize_cols=False)


def for_arviz(groups: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """A DataTree, like netCDF, reads a slash or a lone dot in a dim's name as a path; they become underscores."""
    taken = {str(name) for group in groups.values() for name in (*group.variables, *group.dims)}
    renamed = {}
    for name in sorted(name for name in taken if "/" in name or name == "."):
        taken.add(new := unused(re.sub(r"/|^\.$", "_", name), taken))
        renamed[name] = new
    return {
        title: with_numpy_coords(group).rename({old: new for old, new in renamed.items() if old in group.dims})
        for title, group in groups.items()
    }


def with_numpy_coords(group: xr.Dataset) -> xr.Dataset:
    """ArviZ cannot stack pandas' own types, such as periods and dates with a zone, unless they are plain objects."""
    return group.assign_coords(
        {dim: x.astype(object) for dim, x in group.indexes.items() if not isinstance(group[dim].dtype, np.dtype)}
    )


class Estimate:
    """Point estimates.

    Attributes
    ----------
    value, error : xarray.Dataset
        ``error`` is a standard error for results from draws or simulation, and a numerical bound for the others. For
        ``mle`` and ``moments`` it is the sampling standard error. It is never the posterior sd.
    expected_loss : xarray.Dataset
        The posterior expected loss of the action, computed on first use. It may be infinite.
    status : dict
        Each variable's Status, the worst among its elements.
    reason : dict
        The same in words.
    route : dict
        Where each variable's numbers come from: "closed_form", "quadrature", "simulation" (points from an exact
        posterior), "draws", or for a joint mode "search".
    """

    def __init__(
        self,
        numbers: Mapping[str, Numbers],
        layouts: Mapping[str, Layout],
        expected: Callable[[], Mapping[str, Numbers]] | None = None,
        leading: Mapping[str, Any] | None = None,
    ) -> None:
        self.numbers, self.layouts, self._expected, self._leading = numbers, layouts, expected, leading
        self.route = {name: found.route for name, found in numbers.items()}
        self.status: dict[str, Status] = {name: found.status for name, found in numbers.items()}

    @cached_property
    def value(self) -> xr.Dataset:
        return dataset({name: found.value.copy() for name, found in self.numbers.items()}, self.layouts, self._leading)

    @cached_property
    def error(self) -> xr.Dataset:
        return dataset({name: found.error.copy() for name, found in self.numbers.items()}, self.layouts, self._leading)

    @cached_property
    def expected_loss(self) -> xr.Dataset:
        if self._expected is None:
            return self.value * np.nan
        return dataset({name: found.value for name, found in self._expected().items()}, self.layouts, self._leading)

    @property
    def reason(self) -> dict[str, str]:
        return {name: status.reason for name, status in self.status.items()}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"expected_loss": self.expected_loss, "_expected": None}

    def __repr__(self) -> str:
        lines = []
        for name, found in self.numbers.items():
            labels = (
                self.layouts[name].labels(name)
                if not self._leading
                else [f"{name}[{i}]" for i in range(len(found.value))]
            )
            for index, label in enumerate(labels[:12]):
                one = found[index : index + 1]
                note = f"  ({one.status}: {one.status.reason})" if one.status.code > Status.INTERIOR.code else ""
                lines.append(f"{label} = {with_error(one.value[0], one.error[0])}{note}")
            lines += [f"... and {len(labels) - 12} more of {name}"] * (len(labels) > 12)
        return "\n".join(lines)


def with_error(value: float, error: float, width: float = np.nan) -> str:
    """As many digits as the error supports, up to six or as many as show a ``width``; then the error, if it shows."""
    if not np.isfinite(value):
        return str(value)
    magnitude = np.floor(np.log10(abs(value))) if value else 0
    most = int(np.clip(magnitude - np.floor(np.log10(width)) + 3, 6, 15)) if 0 < width < np.inf else 6
    digits = magnitude - np.floor(np.log10(error)) + 1 if error > 0 and value else np.inf
    return (
        f"{value:.{most}g}"
        if digits > most and not (value == 0 and error > 1e-9 * width)
        else f"{value:.{int(np.clip(digits + 1, 1, most))}g} ± {error:.1g}"
    )
