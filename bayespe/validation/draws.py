"""Brings a user's draws into the shape that the tests take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayespe.arguments import real_array
from bayespe.errors import InputError
from bayespe.labels import layout_of
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.solvers.solution import Exact

if TYPE_CHECKING:
    from bayespe.posterior.posterior import Posterior

type DrawsLike = xr.DataTree | xr.Dataset | Mapping[str, ArrayLike] | Posterior

_FEWEST_DRAWS = 4


def arrange(draws: DrawsLike, exact: Exact) -> dict[str, Array]:
    """Arrays of shape (element, chain, draw) for the variables that are known exactly."""
    return arrange_for(draws, exact.spec, [name for joint in exact.joints for name in joint.laws])


def arrange_for(draws: Any, spec: Spec, names: list[str]) -> dict[str, Array]:
    draws = getattr(draws, "idata", draws)
    if isinstance(draws, xr.DataTree):
        draws = (draws["posterior"] if "posterior" in draws.children else draws).to_dataset()
    if not isinstance(draws, Mapping):
        raise InputError(f"Draws must be a DataTree, a Dataset or a dict of arrays, not a {type(draws).__name__}.")
    for name in names:
        if name not in draws:
            raise InputError(
                f"The draws lack the variable '{name}'. They have: {', '.join(map(str, draws)) or 'nothing'}."
            )
    for name in draws:
        if name not in spec.parameters and name not in spec.deterministics and not str(name).endswith("__"):
            raise InputError(
                f"The draws have a variable '{name}', which the model lacks. It has: {', '.join(spec.parameters)}."
            )
    arrays = {name: _checked(name, draws[name], spec) for name in names}
    for name, x in arrays.items():
        if x.shape[1:] != arrays[names[0]].shape[1:]:
            raise InputError(
                f"'{name}' has {x.shape[1:]} chains and draws, but '{names[0]}' has {arrays[names[0]].shape[1:]}."
            )
    return arrays


def _checked(name: str, values: Any, spec: Spec) -> Array:
    shape, layout = spec.shape(name), layout_of(spec, name)
    if isinstance(values, xr.DataArray) and {"chain", "draw"} <= set(values.dims):
        values = values.transpose("chain", "draw", *(layout.dims if set(layout.dims) <= set(values.dims) else [...]))
        for dim, labels in layout.coords.items():
            if (
                dim in values.coords
                and sorted(map(str, labels)) == sorted(map(str, values[dim].values))
                and len(set(labels)) == len(labels)
            ):
                values = values.isel({dim: [list(map(str, values[dim].values)).index(str(label)) for label in labels]})
    x = real_array(f"The draws of '{name}'", values).astype(float, copy=False)
    if x.ndim != len(shape) + 2 or x.shape[2:] != shape or x.shape[1] < _FEWEST_DRAWS or not len(x):
        wanted = ", ".join(["chain", "draw", *map(str, shape)])
        raise InputError(
            f"The draws of '{name}' have shape {x.shape}, but should have ({wanted}), with at least {_FEWEST_DRAWS} "
            "draws."
        )
    for chain, draw, *_ in np.argwhere(np.isnan(x))[:1]:
        raise InputError(f"The draws of '{name}' contain NaN, first in chain {chain} at draw {draw}.")
    return np.moveaxis(x.reshape(*x.shape[:2], -1), 2, 0)
