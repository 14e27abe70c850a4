"""Finds the stand-in data that a model was declared with, where no data set replaces them."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors


def is_rows(parameter: inspect.Parameter) -> bool:
    """Whether the default is a column of data. A keyword-only argument is a constant of the model."""
    return (
        parameter.kind is not parameter.KEYWORD_ONLY
        and not isinstance(parameter.default, str)
        and hasattr(parameter.default, "__len__")
    )


def observed_sources(model: Any) -> dict[str, set[str]]:
    """For each observed variable, the names that can supply its values: its own, and its pm.Data's."""
    data = set(model.data_vars)
    return {
        rv.name: {rv.name, *(x.name for x in ancestors([model.rvs_to_values[rv]]) if x in data)}
        for rv in model.observed_RVs
    }


def in_model(model: Any, given: Collection[str]) -> list[str]:
    """The observed variables that would keep the values that they were declared with."""
    return [name for name, sources in observed_sources(model).items() if sources.isdisjoint(given)]


def in_defaults(build: Callable[..., Any], model: Any, given: Collection[str]) -> list[str]:
    """The arguments whose defaults ``build`` has taken as observations, or as rows beside those that were given."""
    parameters = inspect.signature(build).parameters
    sources = {name for names in observed_sources(model).values() for name in names}
    observed = [getattr(model.rvs_to_values[rv], "data", np.nan) for rv in model.observed_RVs]
    lengths = {np.shape(p.default)[:1] for name, p in parameters.items() if name in given and is_rows(p)}
    return [
        name
        for name, p in parameters.items()
        if name not in given
        and p.kind is p.POSITIONAL_OR_KEYWORD
        and (
            name in sources
            or (is_rows(p) and ((len(p.default),) in lengths or any(np.array_equal(p.default, x) for x in observed)))
        )
    ]


def no_data_for(name: str) -> str:
    return (
        f"There are no data for '{name}', and the model's own values may be a placeholder. Supply them, or name their "
        f"column with columns=. If every data set shares the model's values, pass columns={{'{name}': None}}."
    )
