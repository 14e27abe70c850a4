"""Reads an event and true values from the command line."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from bayespe.cli.inputs import pairs
from bayespe.errors import InputError
from bayespe.labels import layout_of
from bayespe.model.read import read
from bayespe.numbers import Array

#: What an event may use besides the model's variables.
_FUNCTIONS = {
    "np": np, "abs": abs, "log": np.log, "exp": np.exp, "sqrt": np.sqrt, "logit": special.logit, "max": max, "min": min,
}  # fmt: skip


def event_of(text: str, model: Any) -> Callable[..., Any]:
    """A Python expression, as a function of the variables that it names."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError as error:
        raise InputError(f"--event must be a condition such as 'a > b', not '{text}': {error.msg}.") from None
    spec, names = read(model), sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
    variables = [*spec.parameters, *spec.deterministics]
    spellings = {x for name in variables for x in (name.rpartition("::")[2], name.replace("::", "__"))}
    for name in sorted(set(names) - spellings - _FUNCTIONS.keys())[:1]:
        raise InputError(f"--event uses '{name}', but the variables are: {', '.join(variables)}.")
    arguments = ", ".join(name for name in names if name in spellings)
    # The text is the user's own code, as the model's file is.
    return eval(f"lambda {arguments}: {ast.unparse(tree)}", {**_FUNCTIONS})


def true_values(items: list[str], model: Any) -> dict[str, Array]:
    """The points of each variable. Those of a vector are given element by element, by index or by label."""
    given, spec = {name: _points(text) for name, text in pairs(items, "--at").items()}, read(model)
    for name in sorted({key.partition("[")[0] for key in given if "[" in key} & spec.parameters.keys()):
        labels, shape = layout_of(spec, name).labels(name), spec.shape(name)
        places = [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)]
        keys = labels if given.keys() >= set(labels) else places
        if not given.keys() >= set(keys):
            raise InputError(f"--at needs each element of '{name}': {', '.join(labels[:8])}.")
        columns = [given.pop(key) for key in keys]
        if len(counts := {len(x) for x in columns} - {1}) > 1:
            raise InputError(f"The elements of '{name}' in --at have different numbers of points: {sorted(counts)}.")
        given[name] = np.transpose(np.broadcast_arrays(*columns)).reshape(-1, *shape)
    return given


def _points(text: str) -> Array:
    try:
        if ":" not in text:
            return np.array([float(part) for part in text.split(",")])
        start, stop, count = text.split(":")
        if int(count) > 10**5:
            raise ValueError
        return np.linspace(float(start), float(stop), int(count))
    except ValueError:
        raise InputError(
            f"--at takes START:STOP:COUNT, with up to 100000 points, or a list of numbers; not '{text}'."
        ) from None
