"""``--by``: one fit for each group of a file's rows."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pandas as pd

from bayespe.cli.inputs import Inputs
from bayespe.errors import BayespeError, InputError, ModelError
from bayespe.foreign import guarded
from bayespe.model.read import read
from bayespe.pipeline.batches.fingerprint import fingerprint
from bayespe.pipeline.batches.fits import Fits
from bayespe.pipeline.batches.many import fit_many
from bayespe.pipeline.batches.placeholders import in_defaults, in_model


def fit_groups(inputs: Inputs, options: argparse.Namespace) -> Fits:
    assert inputs.table is not None
    labels = inputs.table.text(options.by)
    for row in np.flatnonzero((labels == "").to_numpy())[:1]:
        raise InputError(f"{inputs.table.where(options.by, row)} is empty, so the row belongs to no group.")
    order = pd.unique(labels)
    frame = pd.DataFrame({**inputs.values, "": pd.Categorical(labels, order)})
    model, columns = _one_model(inputs, frame) or (_Builder(inputs), {name: name for name in inputs.values})
    with _executor(options.scheduler) as executor:
        return fit_many(
            model,
            frame,
            by="",
            columns=columns,
            executor=executor,
            seed=options.seed,
            draws=options.draws,
            chains=options.chains,
            checkpoint=options.checkpoint,
            quantiles=(0.025, 0.975),
            sample=options.command == "fit",
        )


class _Builder:
    """Builds each group's model, with the checks that a whole file gets."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = Inputs(_guarded(inputs), inputs.constants)

    def __call__(self, **values: Any) -> Any:
        return self.inputs.complete(values)[0]


def _guarded(inputs: Inputs) -> Any:
    return guarded(inputs.build, ModelError, "model(...)")


def _one_model(inputs: Inputs, frame: pd.DataFrame) -> tuple[Any, dict[str, Any]] | None:
    """One model for all groups, and the column for each of its data; None if it uses a column in any other way.

    The model is built for several sets of rows. Each column must be some data of the model, unchanged, and nothing
    else may differ between them.
    """
    complete = frame.dropna().drop(columns="")
    if len(complete) < 6 or any(x.dtype.kind != "f" for x in inputs.values.values()):
        return None
    rng = np.random.default_rng(0)
    # Rows from all over the file, and each column's extremes, so that no two columns agree by accident.
    extremes = [*complete.to_numpy().argmax(axis=0), *complete.to_numpy().argmin(axis=0)]
    samples = [
        complete.iloc[[*rng.choice(len(complete), size), *extra]]
        for size, extra in ((20 + len(extremes), []), (20, extremes), (20 + len(extremes), []))
    ]
    found = []
    for rows in samples:
        values = {name: rows[name].to_numpy() for name in rows}
        try:
            spec = read(model := _guarded(inputs)(**inputs.constants, **values))
        except BayespeError:
            return None
        columns = {
            key: name
            for key, x in spec.data.items()
            for name in values
            if x.shape == (len(rows), 1)
            and np.array_equal(x[:, 0], np.trunc(values[name]) if x.dtype.kind == "i" else values[name])
            and (key == name or key not in values)
        }
        found.append((model, columns))
    model, columns = found[0]
    if (
        set(columns.values()) != set(inputs.values)
        or in_defaults(inputs.build, model, [*inputs.constants, *inputs.values])
        or any(other != columns for _, other in found)
        or len({fingerprint(each, columns) for each, _ in found}) > 1
    ):
        return None
    # Observations that no argument supplies are the same for every group.
    return model, dict.fromkeys(in_model(model, columns)) | columns


def _executor(address: str | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    try:
        from distributed import Client

        return Client(address, timeout=10)
    except ImportError:
        raise InputError("--scheduler needs Dask, which comes with bayespe's extra named 'dask'.") from None
    except OSError:
        raise InputError(f"No Dask scheduler answered at {address}.") from None
