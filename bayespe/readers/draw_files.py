"""Reads draws from ArviZ netCDF, CmdStan CSV and plain CSV."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from bayespe.errors import InputError
from bayespe.labels import Layout, layout_of
from bayespe.model.spec import Spec
from bayespe.names import key, match
from bayespe.numbers import Array
from bayespe.readers.table_files import checked_path, read_table
from bayespe.readers.tables import Table, is_number

#: For each index of a variable, its column.
type Elements = dict[tuple[str, ...], str]

_BOOKKEEPING = {"", "chain", "draw", "iteration", "iter", "sample", "index", "unnamed: 0"}
#: Columns that only Stan and its interfaces write.
_STANS = {"lp__", "chain__", ".chain"}
_STATISTICS = {"divergent__": "diverging", "energy__": "energy", "lp__": "lp", "treedepth__": "tree_depth"}
_DOTTED = re.compile(r"(?:\.\d+)+$")


def expanded(patterns: Sequence[str]) -> list[str]:
    """Windows' shells leave ``chain-*.csv`` to the program."""
    return [
        path for given in patterns for path in ([] if Path(given).exists() else sorted(glob.glob(given))) or [given]
    ]


def read_draws(paths: Sequence[str], spec: Spec | None, decimal: str | None, ignore_extra: bool) -> xr.DataTree:
    """ArviZ's groups. Without a model, every column that is not the sampler's own is a variable."""
    if not paths:
        raise InputError("No file of draws was given.")
    if Path(paths[0]).suffix.lower() in (".nc", ".netcdf", ".nc4", ".h5"):
        if len(paths) > 1:
            raise InputError("Give one netCDF file, which holds all the chains.")
        try:
            tree = xr.load_datatree(checked_path(paths[0]), engine="h5netcdf")
        except OSError as error:
            raise InputError(f"{paths[0]} is not a netCDF file that ArviZ wrote ({error}).") from None
        draws = (tree["posterior"] if "posterior" in tree.children else tree).to_dataset()
        recorded = tree["sample_stats"].to_dataset() if "sample_stats" in tree.children else None
        kept = draws[[name for name in draws if name in spec.parameters]] if spec and ignore_extra else draws
        return xr.DataTree.from_dict({"posterior": kept, "sample_stats": recorded})
    layouts = {name: layout_of(spec, name) for name in spec.parameters} if spec else {}
    chains = [chain for path in paths for chain in _chains(path, spec, layouts, decimal, ignore_extra)]
    if len(lengths := {len(x) for chain in chains for x in chain.values()}) > 1:
        raise InputError(f"The chains have different lengths: {sorted(lengths)}.")
    shared = [name for name in chains[0] if all(name in chain for chain in chains)]
    stacked = {name: np.stack([chain[name] for chain in chains]) for name in shared}
    stats = {ours: (("chain", "draw"), stacked.pop(name)) for name, ours in _STATISTICS.items() if name in stacked}
    variables = {}
    for name, x in stacked.items():
        plain = Layout.plain(name, x.shape[2:]).dims
        labels = {} if spec else {dim: list(labels) for dim, labels in layouts[name].coords.items()}
        whole = not spec and np.isfinite(x).all() and (x == np.rint(x)).all() and np.abs(x).max() < 2**53
        variables[name] = xr.DataArray(x.astype(int) if whole else x, labels, ("chain", "draw", *plain))
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables), "sample_stats": xr.Dataset(stats)})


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


def _chains(
    path: str, spec: Spec | None, layouts: dict[str, Layout], decimal: str | None, ignore_extra: bool
) -> list[dict[str, Array]]:
    """Without a model, the first file fills in ``layouts``."""
    known, wanted = [*layouts, *(spec.deterministics if spec else ())], {*map(key, layouts), "chain"}

    def is_title(cell: str) -> bool:
        return key(_split(cell, known)[0]) in wanted if layouts else bool(cell.strip()) and not is_number(cell)

    table = read_table(path, is_title, decimal=decimal, prepare=_kept_draws)
    found: dict[str, Elements] = defaultdict(dict)
    for title in table.headers:
        name, index = _split(title, known)
        found[name][index] = title
    by_stan = bool(_STANS & found.keys())
    variables = {name: elements for name, elements in found.items() if _is_variable(table, name, elements)}
    if not layouts:
        layouts |= {name: _layout(name, elements) for name, elements in variables.items()}
        known = list(layouts)
    if not layouts:
        raise InputError(f"{path} has no column of draws. Its columns are: {table.listing}.")
    titles = {name: name for name in known if name in found} if by_stan else match(known, found, path)
    own = {name: found.pop(title) for name, title in titles.items()}
    for name in found:
        if name in variables and not ignore_extra:
            raise InputError(
                f"{path} has a variable '{name}', which the model lacks. It has: {', '.join(layouts)}. To "
                "pass over it, add --ignore-extra."
            )
    for name in layouts:
        if name not in own and not name.endswith("_unobserved"):
            raise InputError(f"{path} lacks the variable '{name}'. Its columns are: {table.listing}.")
    arrays = {
        name: _variable(table, name, layout, own[name], by_stan, complete=spec is not None)
        for name, layout in layouts.items()
        if name in own
    }
    arrays |= {name: table.numbers(found[name][()])[0] for name in _STATISTICS if () in found.get(name, ())}
    others = {key(name): elements[()] for name, elements in found.items() if () in elements}
    chain, step = (
        next((others[name] for name in names if name in others), None)
        for names in (("chain", ".chain", "chain__"), ("draw", ".iteration", "iteration"))
    )
    labels = table.text(chain).to_numpy(str) if chain else np.zeros(len(table.rows))
    order = np.argsort(table.numbers(step)[0], kind="stable") if step and chain else np.arange(len(labels))
    return [{name: x[order[labels[order] == label]] for name, x in arrays.items()} for label in np.unique(labels)]


def _is_variable(table: Table, name: str, elements: Elements) -> bool:
    passed_over = key(name).lstrip(".") in _BOOKKEEPING or name.endswith("__")
    return not passed_over and any(map(is_number, table.text(next(iter(elements.values())))))


def _layout(name: str, elements: Elements) -> Layout:
    """Indices that count from 0 or 1 are positions, and any others are labels."""
    if len(set(map(len, elements))) > 1:
        raise InputError(f"The columns of '{name}' have different numbers of indices.")
    axes = [tuple(dict.fromkeys(labels)) for labels in zip(*elements, strict=True)]
    layout = Layout.plain(name, tuple(map(len, axes)))
    counted = any(all(set(x) == {str(i + base) for i in range(len(x))} for x in axes) for base in (0, 1))
    return layout if counted else Layout(layout.shape, layout.dims, dict(zip(layout.dims, axes, strict=True)))


def _variable(table: Table, name: str, layout: Layout, found: Elements, by_stan: bool, complete: bool) -> Array:
    """Elements are counted from 1 or from 0. In brackets they may be labels, which Stan does not have."""
    namings = [[tuple(str(i + base) for i in index) for index in np.ndindex(layout.shape)] for base in (1, 0)]
    if all(title.strip().endswith("]") for title in found.values()):
        namings.insert(int(by_stan), [_split(label, [name])[1] for label in layout.labels(name)])
    for indices in namings:
        if sorted(indices) == sorted(found):
            values = table.numbers(*(found[index] for index in indices)).T
            for row, column in np.argwhere(np.isnan(values))[:complete]:
                raise InputError(f"{table.where(found[indices[column]], row)}: the draw of '{name}' is missing or NaN.")
            return values.reshape(len(values), *layout.shape)
    raise InputError(
        f"'{name}' has the shape {layout.shape}, which its {len(found)} column(s) in {table.path} do not match."
    )
