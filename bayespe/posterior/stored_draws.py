"""How much of a posterior's draws a file holds."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from bayespe.estimates.source import Source
from bayespe.laws.families import NAMED
from bayespe.pipeline.route import Fit

#: The most numbers that a file spends on the draws of an exact posterior, if the fewest draws allow it.
_MOST_EXACT = 4 * 10**6
#: For each chain: where a loaded posterior can draw afresh, and where its functions of several elements need them.
_FEWEST_SHOWN, _FEWEST_NEEDED = 4, 250
#: A larger group that no estimate rests on is thinned or rounded.
_LARGEST_EXTRA = 10**6


def redrawable(source: Source) -> set[str]:
    """The variables whose elements are independent of all others, and of a named family."""
    joints = source.exact.joints if source.exact else []
    laws = {name: law for joint in joints if joint.independent for name, law in joint.laws.items()}
    return {
        name for name, law in laws.items() if type(law) in NAMED.values() and source.law(source.quantities[name]) is law
    }


def fewer_draws(fit: Fit) -> int | None:
    """How many draws of each chain to save, if not all. Only an exact posterior can spare any."""
    source, (chains, length) = fit.source, fit.shape
    if source.exact is None or source.exact.unsolved:
        return None
    size = chains * sum(quantity.layout.size for quantity in source.quantities.values())
    if size * length <= _MOST_EXACT:
        return None
    if redrawable(source) == set(source.quantities):
        return max(_MOST_EXACT // (4 * size), _FEWEST_SHOWN)
    count = max(_MOST_EXACT // size, _FEWEST_NEEDED)
    return count if count < length else None


def saved_groups(fit: Fit, whole: Callable[[], xr.DataTree], to_arviz: Callable[..., xr.DataTree]) -> xr.DataTree:
    """ArviZ's groups, cut down where they are large."""
    if (count := fewer_draws(fit)) is not None:
        tree = to_arviz(log_likelihood=False, prior=False, draws=count)
        return tree.map_over_datasets(lambda group: _thinned(group, count))
    tree = whole().copy()
    if "prior" in tree and (excess := _numbers(tree["prior"]) / _LARGEST_EXTRA) > 1:
        tree["prior"] = _thinned(tree["prior"].to_dataset(), int(tree["prior"].sizes["draw"] / excess))
    if "log_likelihood" in tree and _numbers(tree["log_likelihood"]) > _LARGEST_EXTRA:
        tree["log_likelihood"] = tree["log_likelihood"].to_dataset().astype(np.float32)
    return tree


def _numbers(group: xr.DataTree | xr.DataArray) -> int:
    return sum(x.size for x in group.data_vars.values())


def _thinned(group: xr.Dataset, count: int) -> xr.Dataset:
    if "draw" not in group.dims:
        return group
    return group.isel(draw=np.linspace(0, group.sizes["draw"], count, endpoint=False).astype(int))
