"""One model, fitted to many data sets."""

import hashlib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from bayespe.arguments import Data, Executor, Model, Seed, check_executor, file_path, flag, probabilities, refusal
from bayespe.errors import BayespeError, InputError, ModelError
from bayespe.estimates.derived import derived_law
from bayespe.estimates.quantity import of_model
from bayespe.labels import Layout
from bayespe.names import match
from bayespe.numbers import Array
from bayespe.pipeline.batches.checkpoint import Checkpoint
from bayespe.pipeline.batches.collection import Collection, from_frame, from_mapping
from bayespe.pipeline.batches.fingerprint import fingerprint
from bayespe.pipeline.batches.fits import Fits
from bayespe.pipeline.batches.placeholders import in_model, no_data_for
from bayespe.pipeline.batches.tasks import Portable, run_tasks
from bayespe.pipeline.batches.worker import Plan, built, fit_batch, spec_for
from bayespe.progress import progress_bar
from bayespe.sampling.request import Request, whole_seed
from bayespe.solvers.quadrature import MANY
from bayespe.solvers.solution import solve


def fit_many(
    model: Model | Callable[..., Model],
    datasets: Mapping[Any, Data] | Sequence[Data] | pd.DataFrame,
    *,
    by: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    seed: Seed = None,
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
        Labels mapped to ``data`` dicts, a list of such dicts, or a table.
    by : str, optional
        For a table, the column to group by.
    columns : dict, optional
        For a table, the column of each name in the model, where the two differ. Every observed variable needs data,
        unless it is mapped to None: then all data sets share the values in the model.
    executor : concurrent.futures.Executor or distributed.Client, optional
        The results do not depend on it.
    progress : bool
        Whether to show a progress bar.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same numbers.
    draws, chains : int
        For each data set that is sampled.
    quantiles : list, optional
        Further quantiles to compute.
    checkpoint : folder, optional
        Finished work is kept there, and a run with the same model and data takes it up.
    sample : bool
        If false, a data set with no exact posterior fails, and NUTS is never run.

    Returns
    -------
    Fits
        The estimates of all data sets, and the reason for each failure.
    """
    levels, sample = tuple(probabilities("quantiles", quantiles).tolist()), flag("sample", sample)
    request, progress = Request(draws=draws, chains=chains, seed=whole_seed(seed)), flag("progress", progress)
    check_executor(executor)
    if columns is not None and not isinstance(columns, Mapping):
        raise refusal("columns", "a dict of the model's names, each mapped to a column or None", columns)
    shared = [name for name, column in (columns or {}).items() if column is None]
    job = Portable(model, extras=shared)
    collection = _without_placeholders(job, _collect(job, datasets, by, columns or {}))
    layouts, step, seeded = _survey(job, collection)
    plan = Plan(layouts, levels, request, sample)
    store = None
    if checkpoint is not None:
        identity: dict[str, object] = {
            "data": collection.fingerprint(),
            "model": _models_fingerprint(job, collection),
            "options": [request.draws, request.chains, sample, step, *levels],
        }
        store = Checkpoint(
            file_path("checkpoint", checkpoint), identity, None if seed is None else request.seed, request.seed
        )
        plan = replace(plan, request=replace(plan.request, seed=store.seed))
    chunks, reasons = list(collection.chunks(step)), dict(collection.unreadable)
    results = plan.blank(len(collection.labels))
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
        raise refusal("datasets", "a dict of data dicts or a DataFrame", datasets)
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
        known = () if callable(job.model) else {*job.spec.inputs, *(factor.name for factor in job.spec.observed)}
        if callable(job.model) or not collection.batches or set(one.data).difference(known):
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
    needs_draws = (derived_law(exact, quantity, may_sample=False) is None for quantity in quantities.values())
    if callable(job.model) or exact.unsolved or any(needs_draws):
        return layouts, 1, True
    named = exact.method == "closed_form" and all(hasattr(law, "parameters") for law in exact.laws.values())
    by_formula, independent = (
        named and len(quantities) == len(spec.parameters),
        all(j.independent for j in exact.joints),
    )
    elements = 200_000 if by_formula else 4096 if independent else 128  # to a task, so that each takes a like time
    return layouts, max(1, elements // sum(layout.size for layout in layouts.values())), False
