"""Reads draws from ArviZ netCDF, CmdStan CSV and plain CSV."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from bayespe.cli.tables import Table, checked_path, key, read_table, text_of
from bayespe.errors import InputError
from bayespe.labels import Layout, layout_of
from bayespe.model.spec import Spec
from bayespe.numbers import Array

_BOOKKEEPING = {"", "chain", "draw", "iteration", "iter", "sample", "index", "unnamed: 0"}
_ELEMENT = re.compile(r"(.+?)(?:\[(.*)\]|((?:\.\d+)+))?")


def read_draws(paths: Sequence[str], spec: Spec, decimal: str | None, ignore_extra: bool) -> Any:
    if Path(paths[0]).suffix.lower() in (".nc", ".netcdf", ".nc4", ".h5"):
        if len(paths) > 1:
            raise InputError("Give one netCDF file, which holds all the chains.")
        try:
            tree = xr.load_datatree(checked_path(paths[0]), engine="h5netcdf")
        except OSError as error:
            raise InputError(f"{paths[0]} is not a netCDF file that ArviZ wrote ({error}).") from None
        draws = (tree["posterior"] if "posterior" in tree.children else tree).to_dataset()
        return draws[[name for name in draws if name in spec.parameters]] if ignore_extra else draws
    chains = [chain for path in paths for chain in _chains(path, spec, decimal, ignore_extra)]
    if len(lengths := {len(x) for chain in chains for x in chain.values()}) > 1:
        raise InputError(f"The chains have different lengths: {sorted(lengths)}.")
    return {
        name: np.stack([chain[name] for chain in chains])
        for name in chains[0]
        if all(name in chain for chain in chains)
    }


def _split(header: str) -> tuple[str, tuple[str, ...]]:
    """``theta[0, 1]`` and ``theta.1.2`` as a name and an index."""
    match = _ELEMENT.fullmatch(header.strip())
    name, bracketed, dotted = match.groups() if match else ("", None, None)
    return name, tuple(
        part.strip() for part in (bracketed.split(",") if bracketed else dotted.split(".")[1:] if dotted else ())
    )


def _chains(path: str, spec: Spec, decimal: str | None, ignore_extra: bool) -> list[dict[str, Array]]:
    names = {key(name): name for name in spec.parameters} | {name: name for name in spec.parameters}
    text = None
    if Path(path).suffix.lower() not in (".xlsx", ".parquet"):
        # CmdStan writes comments, and any warm-up draws before the one that ends the adaptation. Line numbers are kept.
        lines = text_of(path).splitlines()
        adapted = next((i for i, line in enumerate(lines) if line.startswith("# Adaptation terminated")), 0)
        header = next((i for i, line in enumerate(lines) if line.startswith("lp__")), adapted)
        text = "\n".join("" if line.startswith("#") or header < i < adapted else line for i, line in enumerate(lines))
    table = read_table(path, lambda header: _split(header)[0] in names or header == "chain", decimal=decimal, text=text)
    columns: dict[str, dict[tuple[str, ...], str]] = {}
    for title in table.headers:
        name, index = _split(title)
        if name in names or key(name) in names:
            columns.setdefault(names.get(name) or names[key(name)], {})[index] = title.strip()
        elif ignore_extra or key(title).lstrip(".") in _BOOKKEEPING or name.endswith("__"):
            continue
        elif name not in spec.deterministics and table.text(title).str.fullmatch(r"[-+\d.,eE]*\d").any():
            raise InputError(
                f"{path} has a variable '{name}', which the model lacks. It has: {', '.join(spec.parameters)}. To "
                "pass over it, add --ignore-extra."
            )
    for name in spec.parameters:
        if name not in columns and not name.endswith("_unobserved"):
            raise InputError(f"{path} lacks the variable '{name}'. Its columns are: {', '.join(table.headers[:20])}.")
    arrays = {name: _variable(table, name, layout_of(spec, name), found) for name, found in columns.items()}
    chain, step = (
        next((title for title in titles if table.has(title)), None)
        for titles in (("chain", ".chain", "chain__"), ("draw", ".iteration", "iteration"))
    )
    labels = table.text(chain).to_numpy(str) if chain else np.zeros(len(table.cells))
    order = np.argsort(table.numbers(step), kind="stable") if step and chain else np.arange(len(labels))
    return [{name: x[order[labels[order] == label]] for name, x in arrays.items()} for label in np.unique(labels)]


def _variable(table: Table, name: str, layout: Layout, found: dict[tuple[str, ...], str]) -> Array:
    """Elements may be named by their labels, or counted from 0 or from 1."""
    counted = [[tuple(str(i + base) for i in index) for index in np.ndindex(layout.shape)] for base in (0, 1)]
    for indices in ([_split(label)[1] for label in layout.labels(name)], *counted):
        if set(indices) == set(found):
            values = np.stack([table.numbers(found[index]) for index in indices], axis=1)
            for row, column in np.argwhere(np.isnan(values))[:1]:
                raise InputError(f"{table.where(found[indices[column]], row)}: the draw of '{name}' is missing or NaN.")
            return values.reshape(len(values), *layout.shape)
    raise InputError(
        f"'{name}' has the shape {layout.shape} in the model, which its {len(found)} column(s) in {table.path} do not "
        "match."
    )
