"""How the estimates depend on the prior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from bayespe.arguments import Potentials, labelled, number_list, one_of, refusal
from bayespe.errors import InputError, ModelError
from bayespe.estimates.sampled import SampledSource
from bayespe.estimates.source import Source
from bayespe.functions import check_function
from bayespe.laws.joint import Points
from bayespe.model.edit import powered, with_prior
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics import chains
from bayespe.pipeline.route import Fit, run
from bayespe.posterior.summary import frame
from bayespe.sampling.draws import Draws
from bayespe.sampling.request import Request
from bayespe.solvers.quadrature import FULL, QUICK
from bayespe.solvers.solution import Solution

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_LARGEST = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """The estimates under other priors.

    Attributes
    ----------
    table : DataFrame
        A row for each prior and element: the estimates and their errors, ``shift`` (how far the mean moved, in sds of
        the original posterior; the median, where there is no mean), and the route taken.
    """

    table: "pd.DataFrame"

    @property
    def largest_shift(self) -> float:
        """The largest ``shift`` in the table, whatever its sign."""
        return float(self.table["shift"].abs().max())

    def __repr__(self) -> str:
        shown = self.table[["map", "mean", "median", "shift", "route"]].to_string(
            max_rows=40, float_format="{:.5g}".format
        )
        return f"The largest shift is {self.largest_shift:.2g} posterior sds.\n{shown}"

    def plot(self) -> "Figure":
        """The table as a picture.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.checks import plot_sensitivity

        return plot_sensitivity(self.table)


@np.errstate(all="ignore")
def sensitivity(fit: Fit, priors: Mapping[str, Any], powers: Sequence[float], potentials: Potentials) -> Sensitivity:
    import pandas as pd

    assert fit.source.exact is not None
    spec = fit.source.exact.spec
    variants = _variants(spec, priors, powers, potentials)
    names = [
        name
        for name, quantity in fit.source.quantities.items()
        if quantity.layout.size <= _LARGEST or quantity.variable
    ]
    labels = [label for name in names for label in fit.source.quantities[name].layout.labels(name)]
    tables = {
        "original": frame(
            fit.source.point_estimates({name: fit.source.quantities[name] for name in names}), labels
        ).assign(route=fit.source.method)
    }
    for label, variant in variants.items():
        try:
            source = _solved(fit, variant)
            tables[label] = frame(
                source.point_estimates({name: source.quantities[name] for name in names}), labels
            ).assign(route=source.method)
        except ModelError as error:
            nothing = {"all": Numbers.withheld(len(labels), Status.FAILED)}
            tables[label] = frame(dict.fromkeys(("map", "mean", "median", "sd"), nothing), labels).assign(
                route="none", status=str(error)
            )
    before = tables["original"]
    width = np.where(
        np.isfinite(before["sd"]),
        before["sd"],
        np.concatenate([fit.source.law(fit.source.quantities[name]).scale() for name in names]),
    )
    for table in tables.values():
        moved = (table["mean"] - before["mean"]).where(
            np.isfinite(table["mean"] - before["mean"]), table["median"] - before["median"]
        )
        table.insert(len(table.columns) - 2, "shift", moved / width)
    return Sensitivity(pd.concat(tables, names=["prior", "parameter"]))


def _variants(
    spec: Spec, priors: Mapping[str, Any], powers: Sequence[float], potentials: Potentials
) -> dict[str, Spec]:
    exponents = number_list("powers", powers, "finite numbers above 0", lambda x: (x > 0) & (x < np.inf))
    variants = {f"power {power:g}": powered(spec, power, potentials) for power in exponents.tolist()}
    for label, swap in labelled("priors", priors, "a dict of labels, each mapped to {variable: prior}", 0).items():
        if label == "original" or label in variants:
            raise InputError(f"The label '{label}' in priors is that of another row of the table. Choose another.")
        if not isinstance(swap, Mapping):
            swap = {label if len(spec.parameters) > 1 else next(iter(spec.parameters)): swap}
        variants[label] = spec
        for name, prior in labelled(f"priors[{label!r}]", swap, "a dict of variables, each mapped to a prior").items():
            _check_prior(one_of("A variable in priors", name, spec.parameters), prior, spec)
            variants[label] = with_prior(variants[label], name, prior)
    return variants


def _check_prior(name: str, prior: Any, spec: Spec) -> None:
    title, wanted = f"The new prior of '{name}'", "a distribution such as pm.Gamma.dist(2, 1), or a function of a name"
    if hasattr(prior, "owner"):
        if prior.owner is None or not hasattr(prior.owner.op, "ndim_supp"):
            raise refusal(title, wanted, prior)
        own, shape = prior.type.shape, spec.shape(name)
        if len(own) > len(shape) or any(n not in (None, 1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)):
            raise InputError(f"{title} must fit the shape {shape}, but has the shape {own}.")
    elif getattr(prior, "__name__", None) == "dist":
        raise InputError(f"{title} lacks its parameters: call it, as in pm.Gamma.dist(2, 1).")
    elif isinstance(prior, type) or not getattr(prior, "is_frozen", hasattr(prior, "to_pymc")):
        check_function(title, prior, 1, wanted)


def _solved(fit: Fit, spec: Spec) -> Source:
    source = fit.source
    if not isinstance(source, SampledSource):
        return run(spec, FULL, Request(seed=0)).source

    def reweighted(exact: Solution) -> Draws | None:
        weights = _weights(source, exact) if source.trusted else None
        return None if weights is None else replace(source.sample, method="reweighted", weights=weights, gradients=None)

    return run(spec, QUICK, fit.request or Request(seed=0), given=reweighted).source


def _weights(source: SampledSource, exact: Solution) -> Array | None:
    """Importance weights for the new prior, if the draws cover it well."""
    old, new, draws = source.exact, exact, source.sample
    assert old is not None
    for name in old.spec.parameters:
        if (new.support.lower[name] < old.support.lower[name]).any() or (
            new.support.upper[name] > old.support.upper[name]
        ).any():
            return None

    def log_prior(spec: Spec, points: Points) -> Array:
        return spec.logp(points, [factor for factor in spec.factors if factor.role != "data"])

    weights = special.softmax(log_prior(new.spec, draws.points) - log_prior(old.spec, draws.points)).reshape(
        draws.shape
    )
    even = 1 / (weights**2).sum() > 0.5 * weights.size
    return weights if even and chains.tail_shape(weights[None])[0] < 0.4 else None
