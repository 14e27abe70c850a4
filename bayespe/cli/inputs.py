"""Passes a file's columns and the user's constants to a model function."""

import argparse
import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bayespe import catalogue
from bayespe.errors import InputError, ModelError
from bayespe.graph.nodes import walk
from bayespe.model.read import read
from bayespe.model.support import find_support
from bayespe.names import key, match
from bayespe.numbers import Array
from bayespe.pipeline.batches.placeholders import in_defaults, is_rows

if TYPE_CHECKING:
    from bayespe.readers.tables import Table


def pairs(items: list[str], option: str) -> dict[str, str]:
    for item in items:
        if "=" not in item:
            raise InputError(f"{option} takes NAME=VALUE, not '{item}'.")
    return {name.strip(): value.strip() for name, _, value in (item.partition("=") for item in items)}


def constant(text: str) -> Any:
    """A number, a list of numbers, or else the text itself."""
    try:
        value = json.loads(f"[{text}]") if "," in text and not text.startswith("[") else json.loads(text)
    except ValueError:
        try:
            return float(text)
        except ValueError:
            return text
    return np.array(value) if isinstance(value, list) else value


@dataclass
class Inputs:
    build: Callable[..., Any]
    constants: dict[str, Any]
    table: "Table | None" = None
    #: For each argument that the file supplies, its column and its values.
    columns: dict[str, str] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    missing: dict[str, int] = field(default_factory=dict)

    def __call__(self, **values: Array) -> Any:
        """The model for some rows."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole = {
                name: x.astype(int)
                for name, x in values.items()
                if x.dtype.kind == "f" and (np.abs(x) < 2**31).all() and (x == np.rint(x)).all()
            }
            model = self.build(**self.constants, **(values | whole))
        if not hasattr(model, "free_RVs"):
            raise ModelError(f"model(...) must return the pm.Model, but it returned {model!r}.")
        for name in in_defaults(self.build, model, [*self.constants, *values])[:1] if values else ():
            raise InputError(
                f"The model needs '{name}', as its default is only a placeholder. Give it with --column {name}=COLUMN "
                f"or --set {name}=VALUE."
            )
        return model

    def model(self) -> Any:
        if self.table is None:
            return self._checked({}, np.zeros(0, int))
        model, left_out = self.complete(self.values)
        if len(left_out):
            self.notes.append(
                f"{len(left_out)} row(s) with a missing value were left out, the first being row "
                f"{self.table.rows[left_out[0]]}."
            )
        return model

    def complete(self, values: Mapping[str, Array]) -> tuple[Any, Array]:
        """The model, and the rows left out: those with empty cells, unless PyMC treats every such cell as missing."""
        cells = np.array([_empty(x) for x in values.values()])
        rows, empty = np.arange(cells.shape[1]), cells.any(axis=0)
        if empty.all() and cells.all(axis=1).any():
            raise InputError(f"The column for '{list(values)[cells.all(axis=1).argmax()]}' is empty.")
        if empty.any():
            with suppress(Exception):  # NaN can go wrong in a model in any number of ways.
                model = self._checked(values, rows)
                if (
                    sum(rv.type.shape[0] or 0 for rv in model.free_RVs if rv.name.endswith("_unobserved"))
                    == cells.sum()
                ):
                    return model, rows[:0]
        return self._checked(values, rows[~empty]), rows[empty]

    def _where(self, name: str, row: int) -> str:
        return self.table.where(self.columns[name], row) if self.table and name in self.columns else f"{name}[{row}]"

    def _checked(self, values: Mapping[str, Array], rows: Array) -> Any:
        values = {name: x[rows] for name, x in values.items()}
        spec = read(model := self(**values))
        nodes = [
            node for node in walk(factor.logp for factor in spec.factors) if not node.free and node.dtype == "int64"
        ]
        counts = [spec.evaluate(node).ravel() for node in nodes if node.kind in ("Data", "Constant", "cast")]
        lists = {
            name: x
            for name, x in self.constants.items()
            if isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind == "f"
        }
        for name, x in (values | lists).items():
            known = np.flatnonzero(~_empty(x))
            for row in known[x[known] != np.rint(x[known])][:1] if x.dtype.kind == "f" else ():
                if any(np.array_equal(other, np.trunc(x[known])) for other in counts):
                    raise InputError(
                        f"{self._where(name, rows[row] if name in values else row)}: {x[row]:g} is not a whole "
                        "number, and the model takes it as a count."
                    )
        try:
            find_support(spec)
        except ModelError as error:
            name, index = error.place or ("", ())
            if name in values and len(index) == 1 and self.table:
                raise ModelError(f"{self._where(name, rows[index[0]])}: {error}") from None
            raise
        return model


def _empty(x: Array) -> Array:
    return np.isnan(x) if x.dtype.kind == "f" else x == ""


def gather(options: argparse.Namespace) -> Inputs:
    build = catalogue.builder(options.model)
    parameters = {
        name: p
        for name, p in inspect.signature(build).parameters.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    mapped = _by_argument(pairs(options.column, "--column"), parameters)
    inputs = Inputs(
        build, {name: constant(text) for name, text in _by_argument(pairs(options.set, "--set"), parameters).items()}
    )
    for name, value in inputs.constants.items():
        if isinstance(parameters[name].default, int | float) and not isinstance(value, int | float):
            raise InputError(f"--set {name} takes one number, with a point as its decimal mark.")
    open_ = [name for name in parameters if name not in inputs.constants]
    if options.data is None:
        if mapped or getattr(options, "by", None):
            raise InputError("--column and --by need a data file.")
        needed = [name for name in open_ if parameters[name].default is inspect.Parameter.empty]
    else:
        _read_columns(inputs, options, {name: mapped.get(name, name) for name in open_}, parameters, mapped)
        # The default data belong together, so none of them may stay when a file replaces the others.
        needed = [
            name
            for name in open_
            if name not in inputs.values
            and (parameters[name].default is inspect.Parameter.empty or is_rows(parameters[name]))
        ]
    if needed or (options.data is not None and not inputs.values):
        name = needed[0] if needed else next(iter(open_), "ARG")
        found = f" The columns of {options.data} are: {inputs.table.listing}." if inputs.table else ""
        raise InputError(
            f"The model needs '{name}'.{found} Give it with "
            f"{'--column ' + name + '=COLUMN' if inputs.table else 'a data file'} or --set {name}=VALUE."
        )
    return inputs


def _by_argument(given: Mapping[str, str], parameters: Mapping[str, Any]) -> dict[str, str]:
    names = {name.casefold(): name for name in parameters} | {name: name for name in parameters}
    for name in given:
        if name not in names and name.casefold() not in names:
            raise InputError(f"The model has no argument '{name}'. It has: {', '.join(parameters) or 'none'}.")
    return {names.get(name) or names[name.casefold()]: value for name, value in given.items()}


def _read_columns(
    inputs: Inputs,
    options: argparse.Namespace,
    columns: Mapping[str, str],
    parameters: Mapping[str, inspect.Parameter],
    mapped: Mapping[str, str],
) -> None:
    from bayespe.readers.table_files import read_table

    wanted = {key(column) for column in [*columns.values(), getattr(options, "by", None)] if column}
    table = inputs.table = read_table(
        options.data, lambda cell: key(cell) in wanted, sheet=options.sheet, decimal=options.decimal
    )
    # An argument that is given otherwise still keeps its column from another that differs only in case.
    named = match([name for name in parameters if key(name) in wanted], table.headers, table.path)
    inputs.columns = {name: column for name, column in columns.items() if name in named or name in mapped}
    table.refuse_totals(inputs.columns.values())
    for name, column in inputs.columns.items():
        default = parameters[name].default
        words = default is inspect.Parameter.empty or default is None
        if (is_rows(parameters[name]) and np.asarray(default).dtype.kind in "UO") or (
            words
            and not table.text(column).str.match(r"[-+.,\u2212]?\d").any()
            and not table.text(column).str.lower().isin(["true", "false", ""]).all()
        ):
            inputs.values[name] = table.text(column).to_numpy(str)
        else:
            inputs.values[name] = table.numbers(column)[0]
        inputs.missing[name] = int(_empty(inputs.values[name]).sum())
    counted = "".join(
        f", {count} missing in '{inputs.columns[name]}'" for name, count in inputs.missing.items() if count
    )
    inputs.notes += [f"Data: {len(table.rows)} rows of {', '.join(inputs.columns.values())}{counted}", *table.notes]
