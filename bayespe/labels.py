"""Puts flat arrays back into the model's shapes, dims and coords."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers, Status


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
            [str(label) for label in self.coords.get(dim, range(size))]
            for dim, size in zip(self.dims, self.shape, strict=True)
        ]
        return [f"{name}[{', '.join(index)}]" for index in product(*axes)]


def layout_of(spec: Spec, name: str, shape: tuple[int, ...] | None = None) -> Layout:
    """A dim is dropped where new data have changed its length, or where a variable repeats it."""
    shape = spec.shape(name) if shape is None else shape
    dims = list(Layout.plain(name, shape).dims)
    coords: dict[str, Any] = {}
    for axis, dim in enumerate(spec.dims.get(name, ())[: len(shape)]):
        if dim is not None and dim not in dims and len(spec.coords.get(dim, range(shape[axis]))) == shape[axis]:
            dims[axis] = dim
            coords |= {dim: spec.coords[dim]} if dim in spec.coords else {}
    return Layout(shape, tuple(dims), coords)


def dataset(
    arrays: Mapping[str, Array], layouts: Mapping[str, Layout], leading: Mapping[str, Any] | None = None
) -> xr.Dataset:
    """Arrays have a row for each element, then the axes of the ``leading`` dims, which come first in the result."""
    leading = leading or {}
    lengths, variables, coords = [len(labels) for labels in leading.values()], {}, dict(leading)
    for name, values in arrays.items():
        layout = layouts[name]
        shaped = np.moveaxis(values.reshape(layout.size, *lengths), 0, -1).reshape((*lengths, *layout.shape))
        variables[name] = ((*leading, *layout.dims), shaped)
        coords |= {dim: _index(labels) for dim, labels in layout.coords.items()}
    return xr.Dataset(variables, coords)


def _index(labels: Any) -> Any:
    """xarray would read a tuple as (dims, values), and tuples within it as a second axis."""
    return (
        [str(label) if isinstance(label, tuple) else label for label in labels] if isinstance(labels, tuple) else labels
    )


class Estimate:
    """Point estimates.

    Attributes
    ----------
    value, error : xarray.Dataset
        ``error`` is a Monte Carlo standard error for sampled results, and a numerical bound for exact ones. For
        ``mle`` and ``moments`` it is the sampling standard error. It is never the posterior sd.
    expected_loss : xarray.Dataset
        The posterior expected loss of the action, computed on first use. It may be infinite.
    status : dict
        Each variable's Status, the worst among its elements. ``reason`` has the same in words.
    """

    def __init__(
        self,
        numbers: Mapping[str, Numbers],
        layouts: Mapping[str, Layout],
        expected: Callable[[], Mapping[str, Numbers]] | None = None,
        leading: Mapping[str, Any] | None = None,
    ) -> None:
        self.numbers, self.layouts, self._expected, self._leading = numbers, layouts, expected, leading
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
