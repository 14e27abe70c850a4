"""A fit as an ArviZ DataTree."""

from contextlib import nullcontext, suppress
from functools import partial
from importlib.metadata import version

import numpy as np
import xarray as xr

from bayespe.errors import Unavailable
from bayespe.estimates.derived import LARGEST_SAMPLE
from bayespe.labels import Layout, dataset, for_arviz, layout_of
from bayespe.laws.joint import Points
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.pipeline.route import Fit
from bayespe.solvers.prior import draw_prior, replicate

#: A group with more numbers than this is added only on request.
CHEAP = 10**7
_PRIOR_DRAWS = 1000


def to_tree(
    fit: Fit,
    *,
    log_likelihood: bool | None,
    prior: bool | None,
    log_prior: bool,
    predictive: bool,
    draws: int,
    seed: int,
) -> xr.DataTree:
    source, rng = fit.source, np.random.default_rng(seed)
    log_likelihood = True if log_prior and log_likelihood is None else log_likelihood
    if log_prior and source.exact is None:
        raise Unavailable("The log prior needs the model, which this posterior does not have.")
    if (stored := source.stored_tree) is not None:
        if (log_likelihood and "log_likelihood" not in stored) or (prior and "prior" not in stored) or predictive:
            raise Unavailable(
                "That group needs the model, which a loaded posterior does not have. Fit the model again."
            )
        return stored.copy()
    shape = fit.shape if fit.draws else (4, draws)
    count = shape[0] * shape[1]
    points = fit.draws.points if fit.draws else source.draws(count, rng)

    def everything(points: Points, shape: tuple[int, int]) -> xr.Dataset:
        fitting = {
            name: q for name, q in source.quantities.items() if q.variable or q.layout.size * count <= LARGEST_SAMPLE
        }
        return _sampled(
            {name: q.compute(points) for name, q in fitting.items()},
            {name: q.layout for name, q in fitting.items()},
            shape,
        )

    groups = {"posterior": everything(points, shape)}
    if fit.draws and (stats := fit.draws.stats):
        groups["sample_stats"] = _sampled(stats, dict.fromkeys(stats, Layout((), ())), shape)
    if source.exact is not None:
        spec = source.exact.spec
        groups |= _data_groups(spec)
        layouts = {f.name: layout_of(spec, f.name, spec.evaluate.shape(f.logp)) for f in spec.observed}
        if layouts and (
            log_likelihood or (log_likelihood is None and count * sum(x.size for x in layouts.values()) <= CHEAP)
        ):
            values = spec.run([factor.logp for factor in spec.observed], points)
            groups["log_likelihood"] = _sampled(dict(zip(layouts, values, strict=True)), layouts, shape)
            for factor in spec.observed:
                if factor.present is not None:
                    for group in ("log_likelihood", "observed_data"):
                        groups[group] = _without_missing(groups[group], factor.name, factor.present)
        if log_prior:
            groups["log_prior"] = _log_prior(spec, points, shape)
        if prior or (prior is None and _PRIOR_DRAWS * sum(q.layout.size for q in source.quantities.values()) <= CHEAP):
            with nullcontext() if prior else suppress(Unavailable):
                groups["prior"] = everything(
                    draw_prior(spec, _PRIOR_DRAWS, rng, "prior" if prior else None), (1, _PRIOR_DRAWS)
                )
        if predictive:
            drawn = replicate(spec, points, rng, count)
            groups["posterior_predictive"] = _sampled(
                drawn, {name: layout_of(spec, name, x.shape[:-1]) for name, x in drawn.items()}, shape
            )
        for title in groups.keys() - {"sample_stats", "log_likelihood", "log_prior"}:
            groups[title] = groups[title].map(partial(_as_declared, spec))
    groups["posterior"].attrs = {"inference_library": "bayespe", "inference_library_version": version("bayespe")}
    return xr.DataTree.from_dict(for_arviz(groups))


def _sampled(arrays: dict[str, Array], layouts: dict[str, Layout], shape: tuple[int, int]) -> xr.Dataset:
    found = dataset(arrays, layouts, {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])})
    return found.assign_coords({dim: np.arange(size) for dim, size in found.sizes.items() if dim not in found.coords})


def _log_prior(spec: Spec, points: Points, shape: tuple[int, int]) -> xr.Dataset:
    """As PyMC computes it: in the declared parameters, element by element, and without Potentials."""
    priors = [factor for factor in spec.factors if factor.role == "prior"]
    layouts = {f.name: layout_of(spec, f.name, spec.evaluate.shape(f.logp)) for f in priors}
    return _sampled(dict(zip(layouts, spec.run([f.logp for f in priors], points), strict=True)), layouts, shape)


def _without_missing(group: xr.Dataset, name: str, present: Array) -> xr.Dataset:
    """The elements that were observed, along one dimension."""
    dims = group[name].dims[group[name].ndim - present.ndim :]
    places = {dim: xr.Variable(f"{name}_present", at) for dim, at in zip(dims, np.nonzero(present), strict=True)}
    kept = group[name].isel(places)
    names = {dim: f"{name}_present" + f"_{dim}" * (len(dims) > 1) for dim in dims if dim in kept.coords}
    kept = kept.drop_vars(names).assign_coords(
        {new: kept[dim].variable.to_base_variable() for dim, new in names.items()}
    )
    return group.drop_vars(name).assign({name: kept})


def _data_groups(spec: Spec) -> dict[str, xr.Dataset]:
    whole = spec.origin or spec
    observed = {
        factor.name: whole.data[factor.source] if factor.source else spec.evaluate(factor.value)
        for factor in whole.observed
        if factor.value is not None
    }
    constant = {name: values for name, values in whole.data.items() if name not in observed}
    return {
        title: dataset(
            {name: x.copy() for name, x in arrays.items()},
            {name: layout_of(spec, name, x.shape[:-1]) for name, x in arrays.items()},
        )
        for title, arrays in (("observed_data", observed), ("constant_data", constant))
        if arrays
    }


def _as_declared(spec: Spec, values: xr.DataArray) -> xr.DataArray:
    """In the model's own type, which PyMC's functions insist on, unless a whole number would not survive it."""
    dtype = np.dtype(spec.dtypes.get(str(values.name), values.dtype))
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype, copy=False)
    return cast if dtype.kind == "f" or (cast == values).all() else values
