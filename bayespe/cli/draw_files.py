"""Reads draws from ArviZ netCDF, CmdStan CSV and plain CSV."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from bayespe.cli.table_files import checked_path, read_table
from bayespe.cli.tables import Table, is_number
from bayespe.errors import InputError
from bayespe.labels import Layout, layout_of
from bayespe.model.spec import Spec
from bayespe.names import key, match
from bayespe.numbers import Array

#: For each index of a variable, its column.
type Elements = dict[tuple[str, ...], str]

_BOOKKEEPING = {"", "chain", "draw", "iteration", "iter", "sample", "index", "unnamed: 0"}
#: Columns that only Stan and its interfaces write.
_STANS = {"lp__", "chain__", ".chain"}
_DOTTED = re.compile(r"(?:\.\d+)+$")


def expanded(patterns: Sequence[str]) -> list[str]:
    """Windows' shells leave ``chain-*.csv`` to the program."""
    return [
        path for given in patterns for path in ([] if Path(given).exists() else sorted(glob.glob(given))) or [given]
    ]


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


def _split(header: str, known: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """``theta[0, 1]`` and ``theta.1.2`` as a name and an index, unless they are a variable's whole name."""
    if (header := header.strip()) in known:
        return header, ()
    if header.endswith("]") and "[" in header:
        start = max((len(name) for name in known if header.startswith(name + "[")), default=header.index("["))
        return header[:start].strip(), tuple(part.strip() for part in header[start + 1 : -1].split(","))
    dotted = _DOTTED.search(header)
    return (header[: dotted.start()], tuple(dotted[0].split(".")[1:])) if dotted else (header, ())


def _kept_draws(text: str) -> str:
    """Blanks CmdStan's comments, its warm-up draws, and a last line that it was stopped from finishing."""
    lines = text.split("\n")
    adapted = next((i for i, line in enumerate(lines) if line.startswith("# Adaptation terminated")), 0)
    header = next((i for i, line in enumerate(lines) if line.startswith("lp__")), adapted)
    if lines[header].startswith("lp__") and lines[-1].count(",") < lines[header].count(","):
        lines[-1] = ""
    return "\n".join("" if line.startswith("#") or header < i < adapted else line for i, line in enumerate(lines))


def _chains(path: str, spec: Spec, decimal: str | None, ignore_extra: bool) -> list[dict[str, Array]]:
    known, wanted = [*spec.parameters, *spec.deterministics], {*map(key, spec.parameters), "chain"}
    table = read_table(path, lambda cell: key(_split(cell, known)[0]) in wanted, decimal=decimal, prepare=_kept_draws)
    found: dict[str, Elements] = defaultdict(dict)
    for title in table.headers:
        name, index = _split(title, known)
        found[name][index] = title
    by_stan = bool(_STANS & found.keys())
    titles = {name: name for name in known if name in found} if by_stan else match(known, found, path)
    own = {name: found.pop(title) for name, title in titles.items()}
    for name, elements in found.items():
        passed_over = ignore_extra or key(name).lstrip(".") in _BOOKKEEPING or name.endswith("__")
        if not passed_over and any(map(is_number, table.text(next(iter(elements.values()))))):
            raise InputError(
                f"{path} has a variable '{name}', which the model lacks. It has: {', '.join(spec.parameters)}. To "
                "pass over it, add --ignore-extra."
            )
    for name in spec.parameters:
        if name not in own and not name.endswith("_unobserved"):
            raise InputError(f"{path} lacks the variable '{name}'. Its columns are: {table.listing}.")
    arrays = {
        name: _variable(table, name, layout_of(spec, name), own[name], by_stan)
        for name in spec.parameters
        if name in own
    }
    others = {key(name): elements[()] for name, elements in found.items() if () in elements}
    chain, step = (
        next((others[name] for name in names if name in others), None)
        for names in (("chain", ".chain", "chain__"), ("draw", ".iteration", "iteration"))
    )
    labels = table.text(chain).to_numpy(str) if chain else np.zeros(len(table.rows))
    order = np.argsort(table.numbers(step)[0], kind="stable") if step and chain else np.arange(len(labels))
    return [{name: x[order[labels[order] == label]] for name, x in arrays.items()} for label in np.unique(labels)]


def _variable(table: Table, name: str, layout: Layout, found: Elements, by_stan: bool) -> Array:
    """Elements are counted from 1 or from 0. In brackets they may be labels, which Stan does not have."""
    namings = [[tuple(str(i + base) for i in index) for index in np.ndindex(layout.shape)] for base in (1, 0)]
    if all(title.strip().endswith("]") for title in found.values()):
        namings.insert(int(by_stan), [_split(label, [name])[1] for label in layout.labels(name)])
    for indices in namings:
        if sorted(indices) == sorted(found):
            values = table.numbers(*(found[index] for index in indices)).T
            for row, column in np.argwhere(np.isnan(values))[:1]:
                raise InputError(f"{table.where(found[indices[column]], row)}: the draw of '{name}' is missing or NaN.")
            return values.reshape(len(values), *layout.shape)
    raise InputError(
        f"'{name}' has the shape {layout.shape} in the model, which its {len(found)} column(s) in {table.path} do not "
        "match."
    )
