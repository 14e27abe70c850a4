"""Puts flat arrays back into the model's shapes, dims and coords."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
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


def layout_from(name: str, shape: tuple[int, ...], sources: list[Layout]) -> Layout:
    """The dims of a function's result, from those of its arguments: for each axis whose length tells which it is."""
    named = [own for own in sources if not all(re.search(r"_dim_\d+$", dim) for dim in own.dims)]
    alike = [own for own in named if own.shape == shape] or [own for own in sources if own.shape == shape][:1]
    if len({own.dims for own in alike}) == 1:
        return alike[0]
    dims, coords = list(Layout.plain(name, shape).dims), dict[str, Any]()
    for axis, length in enumerate(shape):
        found = {dim: own for own in named for dim, n in zip(own.dims, own.shape, strict=True) if n == length}
        if len(found) == 1:
            ((dim, own),) = found.items()
            dims[axis] = unused(dim, dims)  # Pairs of groups have the dim twice.
            coords |= {dims[axis]: own.coords[dim]} if dim in own.coords else {}
    return Layout(shape, tuple(dims), coords)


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
    status : dict
        Each variable's Status, the worst among its elements.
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
        mixing: Callable[[], Mapping[str, Array]] | None = None,
    ) -> None:
        self._diagnose = mixing
        self.numbers, self.layouts, self._expected, self._leading = numbers, layouts, expected, leading
        self.route = {name: found.route for name, found in numbers.items()}
        self.status: dict[str, Status] = {name: found.status for name, found in numbers.items()}

    @cached_property
    def value(self) -> xr.Dataset:
        """The estimates, with the dims and coords of the model."""
        return dataset({name: found.value.copy() for name, found in self.numbers.items()}, self.layouts, self._leading)

    @cached_property
    def error(self) -> xr.Dataset:
        """A standard error for results from draws or simulation, and a numerical bound for the others.

        For ``mle`` and ``moments`` it is the sampling standard error. It is never the posterior sd.
        """
        return dataset({name: found.error.copy() for name, found in self.numbers.items()}, self.layouts, self._leading)

    @cached_property
    def expected_loss(self) -> xr.Dataset:
        """The posterior expected loss of the action, computed on first use. It may be infinite."""
        if self._expected is None:
            return self.value * np.nan
        return dataset({name: found.value for name, found in self._expected().items()}, self.layouts, self._leading)

    @cached_property
    def _mixing(self) -> list[xr.Dataset]:
        blank = {name: np.full((3, self.layouts[name].size), np.nan) for name in self.numbers}
        found = self._diagnose() if self._diagnose else blank
        return [dataset({name: x[row] for name, x in found.items()}, self.layouts) for row in range(3)]

    @property
    def r_hat(self) -> xr.Dataset:
        """That of each quantity's own draws, computed on first use. It is NaN where there are no chains."""
        return self._mixing[0]

    @property
    def ess_bulk(self) -> xr.Dataset:
        """The effective sample size for the centre, from the same draws as ``r_hat``."""
        return self._mixing[1]

    @property
    def ess_tail(self) -> xr.Dataset:
        """The effective sample size for the 5% and 95% quantiles."""
        return self._mixing[2]

    @property
    def reason(self) -> dict[str, str]:
        """Each variable's ``status`` in words."""
        return {name: status.reason for name, status in self.status.items()}

    def __getstate__(self) -> dict[str, Any]:
        computed = {"expected_loss": self.expected_loss, "_mixing": self._mixing}
        return self.__dict__ | computed | {"_expected": None, "_diagnose": None}

    def __repr__(self) -> str:
        lines = []
        for name, found in self.numbers.items():
            labels = self.layouts[name].labels(name)
            for levels in (self._leading or {}).values():
                labels = [f"{label} ({level})" for label in labels for level in levels]
            for index, label in enumerate(labels[:12]):
                one = found[index : index + 1]
                note = f"  ({one.status}: {one.status.reason})" if one.status.code > Status.INTERIOR.code else ""
                lines.append(f"{label} = {with_error(one.value[0], one.error[0])}{note}")
            lines += [f"... and {len(labels) - 12} more of {name}"] * (len(labels) > 12)
        return "\n".join(lines)


def with_error(value: float, error: float, width: float = np.nan) -> str:
    """A number as people write it: 0.934182, 6460 ± 10, (3.54 ± 0.02)e-8.

    It has six digits. If the error reaches them it is shown, and both end at its first digit. Beside a ``width``, such
    as an sd, the number ends at the width's third digit, or at its second if that hides an error of about 1 there.
    """
    if not np.isfinite(value):
        return str(value)
    error, has_width = error if np.isfinite(error) else 0.0, 0 < width < np.inf
    if abs(value) <= error < (1e-6 * width if has_width else 1e-15):  # Rounding noise about zero.
        return "0"
    lead = _power(max(abs(value), error))
    whole = 0 if lead < 9 else lead  # Digits before the point are written in any case.
    if has_width:
        finest = _power(min(width, abs(value)) if abs(value) > 1e3 * error else width) - 2
        places = [min(place, whole) for place in range(max(finest, lead - 14), _power(width))]
        last = next((place for place in places if error < 1.5 * 10.0**place), None)
    else:
        last = min(lead - 5, whole) if error <= 10.0 ** min(lead - 5, whole) / 2 else None
    doubtful = last is None
    last = _power(float(f"{error:.0e}")) if last is None else last
    rounded = [round(float(x), -last) + 0.0 for x in (value, error * doubtful)]
    shift = 0 if -4 <= (lead := _power(max(map(abs, rounded)))) < 9 else lead
    text, error_text = (f"{Decimal(repr(x)).scaleb(-shift):.{max(shift - last, 0)}f}" for x in rounded)
    if doubtful:
        return f"({text} ± {error_text})e{shift}" if shift else f"{text} ± {error_text}"
    if "." in text and (not has_width or abs(value - rounded[0]) + error < 1e-4 * 10.0**last):
        text = text.rstrip("0").rstrip(".")
    return text + f"e{shift}" * bool(shift)


def _power(x: float) -> int:
    """That of the first digit."""
    return int(f"{x:e}".partition("e")[2])
