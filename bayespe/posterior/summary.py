"""The table of all a posterior's estimates, with the diagnostics of each quantity."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from bayespe.estimates.derived import LARGEST_SAMPLE
from bayespe.estimates.quantity import Quantity
from bayespe.estimates.source import Source
from bayespe.labels import name_in_draws
from bayespe.laws.interval import interval_ends
from bayespe.numbers import STATUSES, Array, Numbers, Status, is_constant
from bayespe.pipeline.route import Fit
from bayespe.sampling.diagnostics import mixing

if TYPE_CHECKING:
    import pandas as pd

#: For each column, each variable's numbers.
type Columns = Mapping[str, Mapping[str, Numbers]]

MIXING = ("r_hat", "ess_bulk", "ess_tail")
_MOST_DIAGNOSED = 2000


def frame(columns: Columns, labels: "list[str] | pd.Index") -> "pd.DataFrame":
    """Each column with its error, and a last one that names whatever is not an ordinary number."""
    import pandas as pd

    joined = {title: Numbers.join(list(found.values())) for title, found in columns.items()}
    table = pd.DataFrame(
        {
            key: values
            for title, found in joined.items()
            for key, values in ((title, found.value), (f"{title}_error", found.error))
        },
        index=labels,
    )
    combined = np.zeros(len(table), np.int64)
    for found in joined.values():
        combined = combined * len(STATUSES) + np.where(found.code > Status.INTERIOR.code, found.code, 0)
    _, first, which = np.unique(combined, return_index=True, return_inverse=True)
    notes = [
        "; ".join(
            f"{title}: {STATUSES[found.code[row]]}"
            for title, found in joined.items()
            if found.code[row] > Status.INTERIOR.code
        )
        or "ok"
        for row in first
    ]
    table["status"] = np.array(notes, object)[which]
    return table


def interval(source: Source, quantity: Quantity, prob: float, kind: str) -> list[Numbers]:
    """The lower and the upper ends."""
    return [source.kept(f"{kind} {prob} {side}", quantity, interval_ends(prob, kind, side)) for side in (0, 1)]


def glance(source: Source, quantity: Quantity, mean: Numbers | None = None) -> dict[str, Numbers]:
    """The printout's columns after the MAP."""
    found = {"mean": mean or source.estimate("mean", quantity)}
    found |= {title: source.estimate(title, quantity) for title in ("median", "sd")}
    return found | dict(zip(("2.5%", "97.5%"), interval(source, quantity, 0.95, "eti"), strict=True))


def chains_of(fit: Fit, quantity: Quantity) -> Array | None:
    """The sampler's own draws of a quantity, trusted or not, by element, chain and draw."""
    if fit.diagnostics is None or quantity.layout.size * fit.diagnostics.draws > LARGEST_SAMPLE:
        return None
    if fit.draws is not None:
        return fit.draws.by_chain(quantity.compute(fit.draws.points))
    saved, layouts = fit.source.stored_tree["posterior"], {n: q.layout for n, q in fit.source.quantities.items()}
    whole = (saved.sizes.get("chain"), saved.sizes.get("draw")) == fit.shape
    if not (whole and all(name_in_draws(name, layouts) in saved for name in quantity.needs)):
        return None
    count = fit.shape[0] * fit.shape[1]
    points = {name: saved[name_in_draws(name, layouts)].values.reshape(count, -1).T for name in quantity.needs}
    return np.broadcast_to(quantity.compute(points), (quantity.layout.size, count)).reshape(-1, *fit.shape)


def mixing_of(fit: Fit, quantity: Quantity) -> Array:
    """R-hat, bulk ESS and tail ESS, as rows. They are NaN without chains, and for what the draws leave constant."""
    if fit.diagnostics is not None and quantity.variable in fit.diagnostics.r_hat:
        return np.array([getattr(fit.diagnostics, title)[quantity.variable] for title in MIXING])
    found = np.full((3, quantity.layout.size), np.nan)
    if quantity.needs and (draws := chains_of(fit, quantity)) is not None:
        varies = ~is_constant(draws) & np.isfinite(draws).all(axis=(1, 2))
        if varies.any():
            found[:, varies] = mixing(draws[varies])
    return found


def table(fit: Fit, quantities: Mapping[str, Quantity], prob: float, kind: str, *, chosen: bool) -> "pd.DataFrame":
    """A long Deterministic is diagnosed only if it was ``chosen``, as that costs a third as much again."""
    columns = fit.source.point_estimates(quantities)
    ends = {name: interval(fit.source, quantity, prob, kind) for name, quantity in quantities.items()}
    columns |= {title: {name: x[side] for name, x in ends.items()} for side, title in enumerate(("lower", "upper"))}
    found = frame(columns, [label for name, quantity in quantities.items() for label in quantity.layout.labels(name)])
    if fit.diagnostics is not None:
        parts = [
            mixing_of(fit, q)
            if chosen or q.layout.size <= _MOST_DIAGNOSED or q.variable in fit.diagnostics.r_hat
            else np.full((3, q.layout.size), np.nan)
            for q in quantities.values()
        ]
        for title, values in zip(MIXING, np.hstack(parts), strict=True):
            found.insert(found.shape[1] - 1, title, values)
    return found
