"""Fits one batch of data sets by the cheapest route that is right."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

import numpy as np

from bayespe.errors import BayespeError, ModelError
from bayespe.estimates.source import Source
from bayespe.foreign import guarded
from bayespe.graph.evaluate import total
from bayespe.labels import Layout
from bayespe.model.data import with_data, with_data_sets
from bayespe.model.read import read, resolve
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers, Status
from bayespe.pipeline.batches.collection import Batch
from bayespe.pipeline.batches.placeholders import in_defaults, no_data_for
from bayespe.pipeline.batches.tasks import Portable
from bayespe.pipeline.route import run
from bayespe.sampling.request import Request
from bayespe.solvers.quadrature import MANY

ROUTES = ("failed", "closed_form", "quadrature", "nuts", "mcmc")


@dataclass(frozen=True, slots=True)
class Plan:
    layouts: Mapping[str, Layout]
    quantiles: tuple[float, ...]
    request: Request
    may_sample: bool = True

    @property
    def titles(self) -> list[str]:
        return ["map", "mean", "median", "sd", *(f"q{q:g}" for q in self.quantiles)]

    def blank(self, count: int) -> dict[str, Array]:
        """The results of data sets that failed: arrays of shape (estimate, element, data set)."""
        shape = (len(self.titles), sum(layout.size for layout in self.layouts.values()), count)
        return {
            "value": np.full(shape, np.nan), "error": np.full(shape, np.nan),
            "code": np.full(shape, Status.FAILED.code, np.int8), "route": np.zeros(count, np.int8),
        }  # fmt: skip


def built(job: Portable, one: Batch) -> Any:
    """The model that a function builds for one data set."""
    data = {name: x[..., 0].copy() for name, x in one.data.items()}
    model = guarded(job.model, ModelError, "The function that builds the model")(**data)
    if model is None:
        raise ModelError("The function that builds the model must return it.")
    for name in in_defaults(job.model, resolve(model), [*data, *job.extras])[:1]:
        raise ModelError(no_data_for(name))
    return model


def spec_for(job: Portable, batch: Batch) -> Spec:
    """A model that is a function is called with each data set; any other has its data replaced."""
    if callable(job.model):
        return read(built(job, batch))
    if len(batch) > 1:
        return with_data_sets(job.spec, batch.data)
    return with_data(job.spec, {name: x[..., 0] for name, x in batch.data.items()})


def fit_batch(job: Portable, plan: Plan, batch: Batch, labels: Sequence[Any] | None) -> dict[str, Array]:
    """``labels`` seed the sampler; None says that no data set is expected to need it."""
    results, reasons = plan.blank(len(batch)), {}
    pending = [np.arange(len(batch))]
    while pending:
        members = pending.pop()
        part = batch if len(members) == len(batch) else batch[members]
        try:
            source = _source(job, plan, part, None if labels is None else labels[members[0]])
            found = _estimates(source, plan, callable(job.model))
        except BayespeError as error:
            if len(members) == 1:
                reasons[int(members[0])] = str(error)
            else:
                pending += [members[group] for group in _split(job, part) if len(group)]
            continue
        for field in Numbers.ARRAYS:
            results[field][..., members] = np.stack([getattr(numbers, field) for numbers in found]).reshape(
                len(found), -1, len(members)
            )
        results["route"][members] = ROUTES.index(source.method)
        if any(numbers.has(Status.UNRELIABLE).any() for numbers in found):
            reasons[int(members[0])] = Status.UNRELIABLE.reason
    return results | {"failed": np.array(list(reasons), int), "reasons": np.array(list(reasons.values()), str)}


def _source(job: Portable, plan: Plan, batch: Batch, label: Any) -> Source:
    if len(batch) > 1 and any(x.dtype.kind == "f" and np.isnan(x).any() for x in batch.data.values()):
        raise ModelError("Missing values take a data set at a time.")
    own = repr(str(label)).encode() if label is not None else b"".join(x[..., 0].tobytes() for x in batch.data.values())
    seed = int.from_bytes(hashlib.sha256(b"%d " % plan.request.seed + own).digest()[:7])
    return run(spec_for(job, batch), MANY, replace(plan.request, seed=seed) if plan.may_sample else None).source


def _estimates(source: Source, plan: Plan, own_labels: bool) -> list[Numbers]:
    for name, layout in plan.layouts.items():
        if name not in source.quantities or source.quantities[name].layout.shape != layout.shape:
            raise ModelError(f"'{name}' has another shape for this data set than for the first.")
    chosen = {name: source.quantities[name] for name in plan.layouts}
    columns = list(source.point_estimates(chosen).values())
    columns += [
        {name: source.answer(quantity, methodcaller("quantile", q)) for name, quantity in chosen.items()}
        for q in plan.quantiles
    ]
    if own_labels:
        orders = {name: _order(name, chosen[name].layout, layout) for name, layout in plan.layouts.items()}
        columns = [{name: numbers[orders[name]] for name, numbers in found.items()} for found in columns]
    return [Numbers.join(list(found.values())) for found in columns]


def _order(name: str, own: Layout, shared: Layout) -> Any:
    """Where this data set's model has each element of the first's."""
    labels, wanted = own.labels(name), shared.labels(name)
    if labels == wanted:
        return slice(None)
    places = {label: place for place, label in enumerate(labels)}
    if len(places) < len(labels) or places.keys() != set(wanted):
        raise ModelError(f"'{name}' has other labels for this data set than for the first.")
    return [places[label] for label in wanted]


@np.errstate(all="ignore")
def _split(job: Portable, batch: Batch) -> list[Array]:
    """Each suspect data set by itself and the rest together; halves, if there are no suspects."""
    everyone, suspect = np.arange(len(batch)), np.zeros(len(batch), bool)
    try:
        for name, x in batch.data.items():
            whole = job.spec.inputs[job.spec.input_name(name)].dtype != "float64"
            suspect |= (~np.isfinite(x) | (whole & (x != np.rint(x)))).reshape(-1, len(batch)).any(axis=0)
        if not suspect.any():
            spec = spec_for(job, batch)
            suspect |= ~np.isfinite(total([spec.evaluate(factor.logp) for factor in spec.observed])[0])
    except (BayespeError, ValueError, IndexError):
        pass  # Shapes that do not fit name no suspect. Each data set meets its own error when it is fitted alone.
    if suspect.any() and (not suspect.all() or len(batch) <= 64):
        return [everyone[~suspect], *everyone[suspect, None]]
    return np.array_split(everyone, 2)
