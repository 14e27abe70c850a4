"""Brings a user's draws into the shape that the tests take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayespe.arguments import real_array
from bayespe.errors import InputError
from bayespe.labels import Layout, layout_of
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.solvers.solution import Solution

if TYPE_CHECKING:
    from bayespe.posterior.posterior import Posterior

type DrawsLike = xr.DataTree | xr.Dataset | Mapping[str, ArrayLike] | Posterior

_FEWEST_DRAWS = 4
_RENAMED = {"maxdepth_reached": "reached_max_treedepth", "divergent": "diverging"}


def arrange(draws: DrawsLike, exact: Solution, *, strict: bool = True) -> dict[str, Array]:
    """Arrays of shape (element, chain, draw) for the free variables. Those on which nothing depends may be absent."""
    optional = {factor.name for factor in exact.leaves} - _posterior_of(draws).keys()
    return arrange_for(draws, exact.spec, [name for name in exact.spec.parameters if name not in optional], strict)


def arrange_alone(draws: DrawsLike) -> tuple[dict[str, Array], dict[str, Layout]]:
    """The same with no model to go by, and the layout that the draws themselves give each variable."""
    given = {str(name): x for name, x in _posterior_of(draws).items() if not str(name).endswith("__")}
    if not given:
        raise InputError("The draws have no variable.")
    arrays, layouts = {}, {}
    for name, values in given.items():
        if isinstance(values, xr.DataArray) and {"chain", "draw"} <= set(values.dims):
            values = values.transpose("chain", "draw", ...)
            dims = tuple(map(str, values.dims[2:]))
            labels = {dim: tuple(values.indexes[dim]) for dim in dims if dim in values.indexes}
            layouts[name] = Layout(values.shape[2:], dims, labels)
        x = real_array(f"The draws of '{name}'", values)
        layouts.setdefault(name, Layout.plain(name, x.shape[2:]))
        arrays[name] = _by_element(name, x if np.asarray(values).dtype.kind == "f" else x.astype(int), x.shape[2:])
    return _of_one_length(arrays), layouts


def statistics_of(draws: DrawsLike) -> dict[str, Array]:
    """What the sampler recorded of each draw."""
    tree = getattr(draws, "idata", draws)
    if not isinstance(tree, xr.DataTree) or "sample_stats" not in tree.children:
        return {}
    return {
        _RENAMED.get(str(name), str(name)): x.transpose("chain", "draw").values
        for name, x in tree["sample_stats"].data_vars.items()
        if set(x.dims) == {"chain", "draw"} and x.dtype.kind in "biuf"
    }


def _posterior_of(draws: Any) -> Mapping[Any, Any]:
    draws = getattr(draws, "idata", draws)
    if isinstance(draws, xr.DataTree):
        draws = (draws["posterior"] if "posterior" in draws.children else draws).to_dataset()
    if not isinstance(draws, Mapping):
        raise InputError(f"Draws must be a DataTree, a Dataset or a dict of arrays, not a {type(draws).__name__}.")
    return draws


def arrange_for(draws: Any, spec: Spec, names: list[str], strict: bool = True) -> dict[str, Array]:
    """If ``strict``, a variable that the model lacks is an error."""
    draws = _posterior_of(draws)
    for name in names:
        if name not in draws:
            raise InputError(
                f"The draws lack the variable '{name}'. They have: {', '.join(map(str, draws)) or 'nothing'}."
            )
    for name in draws if strict else ():
        if name not in spec.parameters and name not in spec.deterministics and not str(name).endswith("__"):
            raise InputError(
                f"The draws have a variable '{name}', which the model lacks. It has: {', '.join(spec.parameters)}."
            )
    return _of_one_length({name: _checked(name, draws[name], spec) for name in names})


def _of_one_length(arrays: dict[str, Array]) -> dict[str, Array]:
    names = list(arrays)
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
    for chain, draw, *_ in np.argwhere(np.isnan(np.atleast_2d(x)))[:1]:
        raise InputError(f"The draws of '{name}' contain NaN, first in chain {chain} at draw {draw}.")
    return _by_element(name, x, shape)


def _by_element(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    if x.ndim != len(shape) + 2 or x.shape[2:] != shape or x.shape[1] < _FEWEST_DRAWS or not len(x):
        wanted = ", ".join(["chain", "draw", *map(str, shape)])
        raise InputError(
            f"The draws of '{name}' have shape {x.shape}, but should have ({wanted}), with at least {_FEWEST_DRAWS} "
            "draws."
        )
    return np.moveaxis(x.reshape(*x.shape[:2], -1), 2, 0)
