"""Saved posteriors: ArviZ's groups, and one more named ``bayespe``. docs/files.md describes the format."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from bayespe.errors import InputError, Unavailable
from bayespe.estimates.derived import from_marginals
from bayespe.estimates.quantity import Quantity, of_variable
from bayespe.estimates.region import Region
from bayespe.estimates.sampled import SampledSource
from bayespe.estimates.source import Ask, Source
from bayespe.files import replacing
from bayespe.labels import Layout, name_in_draws
from bayespe.laws.controls import Controls
from bayespe.laws.density import Density
from bayespe.laws.draws import Chains
from bayespe.laws.families import NAMED, Gamma, NamedDensity
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law
from bayespe.laws.mapped import Mapped
from bayespe.laws.tabulated import Tabulated, TabulatedCounts, probabilities_of, table_of
from bayespe.numbers import STATUSES, Array, Numbers, Status
from bayespe.pipeline.route import Fit
from bayespe.posterior.angles import to_save
from bayespe.posterior.evidence import evidence
from bayespe.posterior.outline import outline
from bayespe.posterior.stored_draws import fewer_draws, redrawable
from bayespe.posterior.stored_labels import decoded, encoded, for_netcdf, from_netcdf
from bayespe.sampling.bridge import Evidence
from bayespe.sampling.diagnostics import Diagnostics
from bayespe.sampling.request import Request
from bayespe.validation.result import EXACT, Validation

FORMAT_VERSION = 2
#: The most numbers that a loaded posterior draws afresh, where its file has few draws.
_MOST_REDRAWN = 10**8
_PER_ELEMENT = ("r_hat", "ess_bulk", "ess_tail")
_VERDICT = ("verdict", "p_value", "alpha", "findings", "detectable_shift", "detectable_scale", "tested", "unseen")


def stored_tree(fit: Fit, tree: xr.DataTree, answers: Mapping[str, Mapping[str, Numbers]]) -> xr.DataTree:
    """ArviZ's groups, with all else that a Posterior needs as plain arrays and JSON."""
    source = fit.source
    if isinstance(source, StoredSource):
        return source.whole
    arrays: dict[str, Array] = {}
    variables: list[dict[str, Any]] = []
    layouts = {name: quantity.layout for name, quantity in source.quantities.items()}
    fewer, independent, exact_draws = fewer_draws(fit), redrawable(source), None
    if fit.draws and not isinstance(source, SampledSource):
        exact_draws = source.draws(4 * (fewer or 1000), np.random.default_rng(0))
    for number, (name, quantity) in enumerate(source.quantities.items()):
        layout = quantity.layout
        variables.append(
            {
                "name": name,
                "shape": layout.shape,
                "dims": layout.dims,
                "free": bool(quantity.variable),
                "discrete": bool(quantity.discrete),
                "draws_hold": source.draws_hold(quantity),
                "routes": [found[name].route for found in answers.values()],
            }
        )
        for field in Numbers.ARRAYS:
            arrays[f"{field}_{number}"] = np.stack([getattr(found[name], field) for found in answers.values()])
        if isinstance(law := source.law(quantity), NamedDensity) and type(law) in NAMED.values():
            options = {"power": law.power} if isinstance(law, Gamma) else {}
            variables[-1]["family"] = {"name": type(law).__name__, "parameters": list(law.parameters), **options}
            variables[-1]["independent"], arrays[f"parameters_{number}"] = name in independent, np.stack(law.at())
        elif not isinstance(law, Chains):
            arrays[f"quantiles_{number}"], arrays[f"unseen_{number}"] = table_of(law), law.unseen
            if (probabilities := probabilities_of(law, arrays[f"quantiles_{number}"])) is not None:
                arrays[f"probabilities_{number}"] = probabilities
        if (bounds := law.bounds() if isinstance(law, Density) else source.region.bounds.get(name)) is not None:
            arrays[f"bounds_{number}"] = np.reshape(bounds, (2, -1))
        if exact_draws is not None and name_in_draws(name, layouts) in tree["posterior"]:
            arrays[f"draws_{number}"] = quantity.compute(exact_draws).reshape(layout.size, 4, -1)
        if fit.diagnostics is not None and name in fit.diagnostics.r_hat:
            arrays[f"mixing_{number}"] = np.stack([getattr(fit.diagnostics, title)[name] for title in _PER_ELEMENT])
    record: dict[str, Any] = {
        "method": source.method,
        "description": source.description,
        "notes": fit.notes,
        "marginal_map": source.marginal_map,
        "outline": asdict(plan := outline(source)),
        "angles": to_save(source, plan.angles),
        "ordered": source.region.ordered,
        "tied": sorted(source.region.tied),
        "variables": variables,
        "labels": {dim: encoded(labels) for layout in layouts.values() for dim, labels in layout.coords.items()},
        "answers": list(answers),
        "statuses": list(STATUSES),
        "request": fit.request and asdict(fit.request),
        "shape": fit.shape,
        "diagnostics": fit.diagnostics
        and {f.name: getattr(fit.diagnostics, f.name) for f in fields(Diagnostics) if f.name not in _PER_ELEMENT},
    }
    try:
        record["evidence"] = asdict(evidence(source))
    except Unavailable as error:
        record["evidence"] = str(error)
    if isinstance(source, SampledSource) and not fewer and (controls := source.sample.controls) is not None:
        arrays["controls"], record["lost"] = np.stack([controls.draws, controls.gradients]), controls.lost
    if (validation := fit.validation) is not None:
        table = validation.table
        record["validation"] = {key: getattr(validation, key) for key in _VERDICT} | {
            "rows": list(table.index),
            "columns": list(table.columns),
            "times": {k: time for k, (_, time) in validation.ranks.items()},
        }
        arrays["validation"], arrays["ranks"] = table.to_numpy(), np.array([u for u, _ in validation.ranks.values()])
    own = {name: ([f"{name}_axis_{axis}" for axis in range(x.ndim)], x) for name, x in arrays.items()}
    attrs = {
        "format_version": FORMAT_VERSION,
        "bayespe_version": version("bayespe"),
        "record": json.dumps(record, default=lambda x: x.item()),
    }
    return tree.assign(bayespe=xr.DataTree(xr.Dataset(own, attrs=attrs)))


def write(tree: xr.DataTree, path: str | os.PathLike[str]) -> None:
    tree = tree.map_over_datasets(for_netcdf)
    checked = {
        node.path: {name: {"fletcher32": True} for name, x in node.data_vars.items() if x.size and x.ndim}
        for node in tree.subtree
        if node.data_vars
    }
    with replacing(path) as draft:
        tree.to_netcdf(draft, engine="h5netcdf", encoding=checked)


def read(path: str | os.PathLike[str]) -> Fit:
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise InputError(f"There is no file {path}.")
    try:
        tree = xr.load_datatree(path, engine="h5netcdf")
        if "bayespe" not in tree.children:
            raise InputError(f"{path} is netCDF, but bayespe did not save it. To test its draws, use bayespe.validate.")
        if (found := int(tree["bayespe"].attrs["format_version"])) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {found}, and this bayespe reads up to {FORMAT_VERSION}. Upgrade bayespe."
            )
        return from_tree(tree.map_over_datasets(from_netcdf))
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError) as error:
        raise InputError(f"{path} is damaged, or is not a saved posterior ({error}).") from None


def from_tree(tree: xr.DataTree) -> Fit:
    source = StoredSource(tree)
    record, own = source.record, tree["bayespe"].to_dataset()
    diagnostics = validation = None
    if record["diagnostics"]:
        mixing = {
            v["name"]: own[f"mixing_{i}"].values for i, v in enumerate(record["variables"]) if f"mixing_{i}" in own
        }
        columns = {title: {name: x[i] for name, x in mixing.items()} for i, title in enumerate(_PER_ELEMENT)}
        diagnostics = Diagnostics(**columns | record["diagnostics"])
    if found := record.get("validation"):
        import pandas as pd

        table = pd.DataFrame(own["validation"].values, found["rows"], found["columns"])
        ranks = {label: (u, time) for (label, time), u in zip(found["times"].items(), own["ranks"].values, strict=True)}
        # Earlier releases tested against the exact posterior alone, and did not record it.
        found = {"tested": {row.partition("[")[0]: EXACT for row in found["rows"]}, "unseen": []} | found
        validation = Validation(**{key: found[key] for key in _VERDICT}, ranks=ranks, tabulate=lambda: table)
    return Fit(
        source=source,
        request=record["request"] and Request(**record["request"]),
        shape=tuple(record["shape"]),
        diagnostics=diagnostics,
        validation=validation,
        notes=tuple(record["notes"]),
    )


def _layouts(record: Mapping[str, Any], coords: Mapping[Any, Any]) -> dict[str, Layout]:
    """A record with no labels leaves them to the file's coords, which also number the dims that have none."""
    labels = {dim: decoded(items) for dim, items in record.get("labels", {}).items()}
    layouts = {}
    for variable in record["variables"]:
        name, dims = variable["name"], tuple(variable["dims"])
        if "labels" not in record:
            labels = {dim: tuple(x) for dim, x in coords.items() if not dim.startswith(f"{name}_dim_")}
        layouts[name] = Layout(tuple(variable["shape"]), dims, {dim: labels[dim] for dim in dims if dim in labels})
    return layouts


class StoredSource(Source):
    """Saved answers as they were; new ones from saved quantiles or draws."""

    def __init__(self, tree: xr.DataTree) -> None:
        super().__init__()
        own, posterior = tree["bayespe"].to_dataset(), tree["posterior"].to_dataset()
        self.whole, self.stored_tree, self.record = tree, tree.drop_nodes("bayespe"), json.loads(own.attrs["record"])
        self.method, codes = (
            self.record["method"],
            np.array([Status(name).code for name in self.record["statuses"]], np.int8),
        )
        layouts = _layouts(self.record, {**posterior.indexes, **own.indexes})
        self.quantities, self._draws, bounds = {}, {}, {}
        self._marginals: dict[str, Law] = {}
        self._answers: dict[tuple[Any, str | None], Numbers] = {}
        for number, (variable, (name, layout)) in enumerate(
            zip(self.record["variables"], layouts.items(), strict=True)
        ):
            self.quantities[name] = of_variable(name, layout, variable["discrete"])
            value, error, code = (own[f"{field}_{number}"].values for field in Numbers.ARRAYS)
            keys, routes = self.record["answers"], variable.get("routes") or [""] * len(value)
            self._answers |= {
                (key, name): Numbers(value[i], error[i], codes[code[i]], routes[i]) for i, key in enumerate(keys)
            }
            if family := dict(variable.get("family", {})):
                parameters = dict(zip(family.pop("parameters"), own[f"parameters_{number}"].values, strict=True))
                self._marginals[name] = NAMED[family.pop("name")](**parameters, **family)
            elif f"quantiles_{number}" in own:
                self._marginals[name] = self._marginal(own, number, name)
            if f"bounds_{number}" in own:
                bounds[name] = own[f"bounds_{number}"].values[..., None]
            if variable["draws_hold"] and name_in_draws(name, layouts) in posterior:
                chains = posterior[name_in_draws(name, layouts)].values
                self._draws[name] = (
                    own[f"draws_{number}"].values
                    if f"draws_{number}" in own
                    else np.moveaxis(chains.reshape(*chains.shape[:2], -1), 2, 0)
                )
        self._independent = [v["name"] for v in self.record["variables"] if v.get("independent")]
        ordered = tuple((tuple(a), tuple(b)) for a, b in self.record.get("ordered", ()))
        self.region = Region(bounds, ordered, frozenset(self.record.get("tied", ())))
        self._controls = (
            Controls(own["controls"].values[0], own["controls"].values[1], self.record["lost"])
            if "controls" in own
            else None
        )

    @property
    def description(self) -> list[str]:
        return list(self.record["description"])

    @property
    def has_joint_mode(self) -> bool:
        return not self.record.get("marginal_map")

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        if quantity.variable or not quantity.needs or isinstance(law := self.law(quantity), Chains):
            saved = self._answers.get(("median", quantity.variable))
            return super().answer(quantity, ask).by(saved.route if saved else "draws")
        # A table is coarse across a gap between modes, where the draws may do better.
        tabled = super().answer(quantity, ask).by(self._answers["median", min(quantity.needs)].route)
        if all(isinstance(self._marginals.get(name), NamedDensity) for name in quantity.needs) and isinstance(
            law, Mapped
        ):
            return tabled
        drawn = ask(self.with_tails(self._sampled(quantity, np.ones(quantity.layout.size, bool)), quantity))
        return drawn.by("draws") if drawn.error.sum() < tabled.error.sum() else tabled

    def recalled(self, key: Any, quantity: Quantity) -> Numbers | None:
        return self._answers.get((key, quantity.variable))

    def _marginal(self, own: xr.Dataset, number: int, name: str) -> Law:
        median, table = self._answers["median", name], own[f"quantiles_{number}"].values
        if np.isnan(median.value).any():
            return Known(median)
        if f"probabilities_{number}" in own:
            return TabulatedCounts(table, own[f"probabilities_{number}"].values)
        # Older files give the error of the draws' median beside an exact table.
        floor = 0 * median.error if not median.route and self.method in ("nuts", "mcmc") else median.error
        return Tabulated(table, floor, self.quantities[name].discrete, np.asarray(own.get(f"unseen_{number}", 0.0)))

    def _law(self, quantity: Quantity) -> Law:
        if quantity.variable in self._marginals:
            return self._marginals[quantity.variable]
        if not quantity.needs:
            return Known(Numbers.of(quantity.compute({})[:, 0]))
        law = from_marginals(quantity, self._marginals, partial(self._sampled, quantity))
        assert law is not None
        return law

    def _sampled(self, quantity: Quantity, wanted: Array) -> Law:
        if (fresh := self._redrawn(quantity)) is not None:
            return Chains(quantity.compute(fresh)[wanted].reshape(wanted.sum(), 4, -1), discrete=quantity.discrete)
        if not quantity.needs <= set(self._draws):
            return Known(Numbers.withheld(int(wanted.sum()), Status.UNRELIABLE))
        shape = self._draws[min(quantity.needs)].shape[1:]
        values = quantity.compute({name: self._draws[name].reshape(-1, shape[0] * shape[1]) for name in quantity.needs})
        return Chains(values[wanted].reshape(-1, *shape), self._controls, discrete=quantity.discrete)

    def _redrawn(self, quantity: Quantity) -> Points | None:
        """New draws of what the quantity needs, if they can be made and would be more than the file has."""
        size = max(quantity.layout.size, sum(self.quantities[name].layout.size for name in quantity.needs))
        count, saved = 4 * min(1000, _MOST_REDRAWN // (4 * size)), self._draws.get(min(quantity.needs))
        if not quantity.needs <= set(self._independent) or count <= (0 if saved is None else saved[0].size):
            return None
        return self._fresh(count, np.random.default_rng(0), quantity.needs)

    def _fresh(self, count: int, rng: np.random.Generator, names: frozenset[str]) -> Points:
        return {name: self._marginals[name].random(count, rng) for name in sorted(names)}  # type: ignore[attr-defined]

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        if names and names <= set(self._independent):
            return self._fresh(count, rng, names)
        flat = {name: x.reshape(len(x), -1) for name, x in self._draws.items()}
        blank = {name: np.ones((quantity.layout.size, count)) for name, quantity in self.quantities.items()}
        # Without draws only functions of one element are answered, for which the marginals will do.
        for name in set(self._marginals) - set(flat):
            blank[name] = self._marginals[name].spread(rng.random(blank[name].shape))
        return blank | {
            name: x[:, np.linspace(0, x.shape[1], count, endpoint=False).astype(int)] for name, x in flat.items()
        }

    @property
    def joint_mode(self) -> Mapping[str, Numbers]:
        return {name: self._answers["map", name] for name in self.quantities}

    def evidence(self) -> Evidence:
        if isinstance(found := self.record["evidence"], str):
            raise Unavailable(found)
        return Evidence(**found)
