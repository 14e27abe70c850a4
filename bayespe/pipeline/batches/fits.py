"""One model, fitted to many data sets."""

import hashlib
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayespe.errors import BayespeError, InputError, ModelError
from bayespe.estimates.derived import derived_law
from bayespe.estimates.quantity import of_model
from bayespe.labels import Layout, dataset, our_dim
from bayespe.names import match
from bayespe.numbers import Array, Numbers
from bayespe.pipeline.batches.checkpoint import Checkpoint
from bayespe.pipeline.batches.collection import Collection, from_frame, from_mapping
from bayespe.pipeline.batches.fingerprint import fingerprint
from bayespe.pipeline.batches.placeholders import in_model, no_data_for
from bayespe.pipeline.batches.tasks import Portable, run_tasks
from bayespe.pipeline.batches.worker import ROUTES, Plan, built, fit_batch, spec_for
from bayespe.posterior.summary import frame
from bayespe.progress import progress_bar
from bayespe.sampling.request import Request, whole_seed
from bayespe.solvers.quadrature import MANY
from bayespe.solvers.solution import solve


class Fits:
    """Estimates along a leading ``dataset`` dimension. A failed data set has NaN, and its reason in ``reasons``."""

    def __init__(self, plan: Plan, labels: pd.Index, results: Mapping[str, Array], reasons: Mapping[int, str]) -> None:
        self._layouts, self._titles, self._labels, self._results = (
            plan.layouts,
            plan.titles,
            labels.rename("dataset"),
            results,
        )
        self.reasons: dict[Any, str] = {labels[position]: reason for position, reason in sorted(reasons.items())}
        self.seed = plan.request.seed

    def _dataset(self, title: str, error: bool) -> xr.Dataset:
        if title not in self._titles:
            raise InputError(f"That quantile was not computed. Ask for it with fit_many(..., quantiles=[{title[1:]}]).")
        rows = np.split(
            self._results["error" if error else "value"][self._titles.index(title)],
            np.cumsum([x.size for x in self._layouts.values()])[:-1],
        )
        return dataset(dict(zip(self._layouts, rows, strict=True)), self._layouts, {"dataset": self._labels})

    def map(self, *, error: bool = False) -> xr.Dataset:
        """The MAP of each data set or, with ``error``, its error. The next four methods are alike."""
        return self._dataset("map", error)

    def mean(self, *, error: bool = False) -> xr.Dataset:
        return self._dataset("mean", error)

    def median(self, *, error: bool = False) -> xr.Dataset:
        return self._dataset("median", error)

    def sd(self, *, error: bool = False) -> xr.Dataset:
        return self._dataset("sd", error)

    def quantile(self, q: float, *, error: bool = False) -> xr.Dataset:
        return self._dataset(f"q{q:g}", error)

    @cached_property
    def method(self) -> xr.DataArray:
        """The route of each data set: "closed_form", "quadrature", "nuts", "mcmc" or "failed"."""
        dim = our_dim("dataset", self._layouts)
        return xr.DataArray(np.array(ROUTES)[self._results["route"]], {dim: self._labels.rename(dim)})

    def summary(self) -> pd.DataFrame:
        """A row for each data set and element, with the route and the reason for any failure."""
        elements = [label for name, layout in self._layouts.items() for label in layout.labels(name)]
        codes = (
            np.repeat(np.arange(len(self._labels)), len(elements)),
            np.tile(np.arange(len(elements)), len(self._labels)),
        )
        places, distinct = pd.factorize(pd.Index(elements))
        index = pd.MultiIndex(
            [self._labels, distinct],
            (codes[0], places[codes[1]]),
            names=["dataset", "parameter"],
            verify_integrity=False,
        )
        columns = {
            title: {"all": Numbers(*(self._results[field][row].T.ravel() for field in Numbers.ARRAYS))}
            for row, title in enumerate(self._titles)
        }
        reasons = np.full(len(self._labels), "", object)
        reasons[self._labels.get_indexer(pd.Index(list(self.reasons), tupleize_cols=False)) if self.reasons else []] = (
            list(self.reasons.values())
        )
        table = frame(columns, index).assign(
            method=pd.Categorical.from_codes(self._results["route"][codes[0]], ROUTES), reason=reasons[codes[0]]
        )
        table.loc[table["method"] == "failed", "status"] = "failed"
        return table

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        counts = np.bincount(self._results["route"], minlength=len(ROUTES))
        routes = ", ".join(
            f"{count} {route.replace('_', ' ')}" for route, count in zip(ROUTES, counts, strict=True) if count
        )
        table = self.summary()[[*self._titles, "method"]].to_string(max_rows=30, float_format="{:.6g}".format)
        return "\n".join(
            [
                f"{len(self)} data sets: {routes}",
                table,
                *(f"{label}: {reason}" for label, reason in islice(self.reasons.items(), 10)),
            ]
        )


def fit_many(
    model: Any,
    datasets: Mapping[Any, Mapping[str, Any]] | pd.DataFrame,
    *,
    by: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    executor: Any = None,
    progress: bool = True,
    seed: int | None = None,
    draws: int = 1000,
    chains: int = 4,
    quantiles: Sequence[float] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    sample: bool = True,
) -> Fits:
    """Fit a model to each of many data sets: in closed form or by quadrature as array operations, else by NUTS.

    Parameters
    ----------
    model : pm.Model, or a function that builds one from a data set
        A function is the way for data that the model uses other than as observed values or pm.Data. It is slower.
    datasets : dict or DataFrame
        Labels mapped to ``data`` dicts, or a table with ``by`` naming the column to group by.
    columns : dict, optional
        For a table, the column of each name in the model, where the two differ. Every observed variable needs data,
        unless it is mapped to None: then all data sets share the values in the model.
    executor : concurrent.futures.Executor or distributed.Client, optional
        The results do not depend on it.
    quantiles : list, optional
        Further quantiles to compute.
    checkpoint : folder, optional
        Finished work is kept there, and a run with the same model and data takes it up.
    sample : bool
        If false, a data set with no exact posterior fails, and NUTS is never run.
    """
    if not all(0 < q < 1 for q in quantiles):
        raise InputError(f"Quantiles must lie strictly between 0 and 1, not {list(quantiles)}.")
    shared = [name for name, column in (columns or {}).items() if column is None]
    job = Portable(model, extras=shared)
    collection = _without_placeholders(job, _collect(job, datasets, by, columns or {}))
    layouts, step, seeded = _survey(job, collection)
    plan = Plan(layouts, tuple(quantiles), Request(draws=draws, chains=chains, seed=whole_seed(seed)), sample)
    store = None
    if checkpoint is not None:
        identity = {
            "data": collection.fingerprint(),
            "model": _models_fingerprint(job, collection),
            "options": [draws, chains, sample, step, *quantiles],
        }
        store = Checkpoint(checkpoint, identity, seed, plan.request.seed)  # type: ignore[arg-type]
        plan = replace(plan, request=replace(plan.request, seed=store.seed))
    chunks, results, reasons = (
        list(collection.chunks(step)),
        plan.blank(len(collection.labels)),
        dict(collection.unreadable),
    )
    done = len(reasons)

    def take(number: int, found: Mapping[str, Array]) -> int:
        positions = chunks[number].positions
        for field, values in results.items():
            values[..., positions] = found[field]
        reasons.update(zip(positions[found["failed"]].tolist(), found["reasons"].tolist(), strict=True))
        return len(positions)

    todo = []
    for number in range(len(chunks)):
        if store and (found := store.load(number)) is not None:
            done += take(number, found)
        else:
            todo.append(number)
    tasks = ((job, plan, chunks[n], list(collection.labels[chunks[n].positions]) if seeded else None) for n in todo)
    with progress_bar("Fitting", len(collection.labels), progress) as update:
        for index, result in run_tasks(fit_batch, tasks, executor):
            if store:
                store.store(todo[index], result)
            done += take(todo[index], result)
            update(done)
    return Fits(plan, collection.labels, results, reasons)


def _collect(job: Portable, datasets: Any, by: str | None, columns: Mapping[str, str | None]) -> Collection:
    if isinstance(datasets, pd.DataFrame):
        if by is None:
            raise InputError("For a DataFrame, by= must name the column that tells the data sets apart.")
        if callable(job.model):
            names = list(inspect.signature(job.model).parameters)
        else:
            observed = [factor.name for factor in job.spec.observed]
            names = list(dict.fromkeys([*job.spec.inputs, *observed]))
        headers = [column for column in datasets.columns if column != by]
        found = match(names, headers, "The table") | dict(columns)
        if not (supplied := {name: column for name, column in found.items() if column is not None}):
            raise InputError(f"No column is named after the model's data ({', '.join(names)}). Map them with columns=.")
        collection = from_frame(datasets, by, supplied, numeric=not callable(job.model))
    elif isinstance(datasets, Mapping | list | tuple):
        labelled = datasets if isinstance(datasets, Mapping) else dict(enumerate(datasets))
        collection = from_mapping(labelled, numeric=not callable(job.model))
    else:
        raise InputError(f"datasets must be a dict of data dicts or a DataFrame, not a {type(datasets).__name__}.")
    if not len(collection.labels):
        raise InputError("There are no data sets.")
    return collection


def _without_placeholders(job: Portable, collection: Collection) -> Collection:
    """A data set that leaves an observed variable as it was declared fails."""
    if callable(job.model):
        return collection
    batches, failed, reason = [], dict(collection.unreadable), ""
    for batch in collection.batches:
        if lacking := in_model(job.model, [*batch.data, *job.extras]):
            failed |= dict.fromkeys(batch.positions.tolist(), reason := no_data_for(lacking[0]))
        else:
            batches.append(batch)
    if reason and not batches:
        raise InputError(reason)
    return Collection(collection.labels, batches, failed)


def _models_fingerprint(job: Portable, collection: Collection) -> str:
    """A function may change for one data set alone, so each of its models counts."""
    if not callable(job.model):
        everywhere = set.intersection(*(set(batch.data) for batch in collection.batches))
        return fingerprint(job.model, everywhere)
    digest = hashlib.sha256()
    for one in collection.chunks(1):
        try:
            digest.update(fingerprint(built(job, one)).encode())
        except BayespeError:
            digest.update(b"no model")
    return digest.hexdigest()


def _survey(job: Portable, collection: Collection) -> tuple[dict[str, Layout], int, bool]:
    """From the first data set that works: the quantities, the size of a task, and whether to sample."""
    problem: Exception = ModelError(next(iter(collection.unreadable.values()), ""))
    for one in collection.chunks(1):
        try:
            exact = solve(spec := spec_for(job, one), MANY)
            break
        except BayespeError as error:
            problem = error
    else:
        if (
            callable(job.model)
            or not collection.batches
            or not set(one.data) <= {*job.spec.inputs, *(f.name for f in job.spec.observed)}
        ):
            raise ModelError(f"No data set could be fitted. {problem}")
        exact = solve(spec := job.spec, MANY)
    given = set(spec.data) if callable(job.model) else {spec.input_name(name) for name in one.data}
    # A Deterministic with an element for each row would differ in length between data sets.
    quantities = {
        name: quantity
        for name, quantity in of_model(spec).items()
        if not name.endswith("_unobserved")
        and (
            quantity.variable or not quantity.layout.shape or not (spec.node(name).data & given or callable(job.model))
        )
    }
    layouts = {name: quantity.layout for name, quantity in quantities.items()}
    if (
        callable(job.model)
        or exact.unsolved
        or any(derived_law(exact, q, may_sample=False) is None for q in quantities.values())
    ):
        return layouts, 1, True
    size = sum(layout.size for layout in layouts.values())
    by_formula = (
        exact.method == "closed_form"
        and len(quantities) == len(spec.parameters)
        and all(hasattr(law, "parameters") for law in exact.laws.values())
    )
    return (
        layouts,
        max(1, (200_000 if by_formula else 4096 if all(joint.independent for joint in exact.joints) else 128) // size),
        False,
    )
