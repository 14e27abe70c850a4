"""Pictures of a posterior."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from bayespe.arguments import Potentials
from bayespe.errors import BayespeError
from bayespe.estimates.quantity import Quantity
from bayespe.labels import Layout, as_coordinate
from bayespe.laws.density import Density
from bayespe.laws.law import Law
from bayespe.losses import Loss
from bayespe.model.potentials import AmbiguousPotential
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers
from bayespe.numerics.smoothing import kernel_density
from bayespe.pipeline.route import Fit
from bayespe.plots.canvas import COLOURS, literal, panels, shared_legend
from bayespe.posterior.angles import around_the_mean, unwrapped
from bayespe.posterior.outline import outline
from bayespe.posterior.printout import MOST_ROWS
from bayespe.posterior.summary import chains_of, mixing_of
from bayespe.solvers.prior import draw_prior, prior_of
from bayespe.solvers.quadrature import QUICK
from bayespe.solvers.solution import solve

_MARKS = {
    "map": ("MAP", COLOURS[1], "--", "^"),
    "mean": ("mean", COLOURS[2], "-", "o"),
    "median": ("median", COLOURS[3], ":", "|"),
}
_MOST_PANELS, _MOST_ROWS, _LARGEST = 12, 40, 5000
_TIME = re.compile(r"t|(time|date|step|period|year|quarter|month|week|day|hour)s?", re.IGNORECASE)
_ZERO = np.zeros((), int)


@np.errstate(all="ignore")
def plot_posterior(fit: Fit, quantities: Mapping[str, Quantity] | None, potentials: Potentials) -> Any:
    """Without ``quantities``, those of the printout."""
    source, prior, note = fit.source, None, ""
    try:
        prior = prior_of(source.exact.spec, potentials) if source.exact else None
    except AmbiguousPotential:
        note = "To see the prior, say what the Potentials are with potentials=."
    plan = outline(source)
    if quantities is None:
        small = [name for name in plan.names if source.quantities[name].layout.size <= _LARGEST]
        quantities = {name: source.quantities[name] for name in small or plan.names[:1]}
    names = list(quantities)[:_MOST_PANELS]
    times = {
        name: _times(quantities[name].layout, source.estimate("median", quantities[name]).value, name in plan.new)
        for name in names
    }
    rows = [min(quantities[name].layout.size, _MOST_ROWS) if times[name] is None else 1 for name in names]
    figure, axes = panels(len(names), [max(3.2, 0.17 * count) for count in rows])
    for name, panel in zip(names, axes, strict=True):
        quantity = quantities[name]
        own = quantity is source.quantities.get(name)
        new, median = plan.new.get(name, []) if own else [], source.estimate("median", quantity).value
        panel.set_xlabel(literal(name))
        if np.isnan(median).all():
            _chains(panel, fit, name, quantity)
        elif (along := times[name]) is not None:
            _band(panel, along, source.law(quantity), median, new)
            panel.set(xlabel=literal(quantity.layout.dims[0]) * bool(quantity.layout.coords), ylabel=literal(name))
        elif quantity.layout.size == 1 and source.estimate("sd", quantity).value[0] == 0:
            panel.text(0.5, 0.5, f"always {median[0]:g}", ha="center", transform=panel.transAxes)
        else:
            if own and name in plan.angles:
                found = around_the_mean(source, name)
                quantity = unwrapped(quantity, found["mean"])
                marks = {title: found[title].value for title in _MARKS}
            else:
                marks = {title: x[name].value for title, x in source.point_estimates({name: quantity}).items()}
            if quantity.layout.size == 1:
                _curves(panel, fit, prior, quantity, source.law(quantity), marks)
            else:
                _forest(panel, quantity.layout.labels(name), source.law(quantity), marks, new)
    if note:
        figure.supxlabel(note, fontsize="small")
    if any(panel.get_legend_handles_labels()[0] for panel in axes):
        shared_legend(figure)
    return figure


def _chains(panel: Any, fit: Fit, name: str, quantity: Quantity) -> None:
    """The trace of the element that mixes worst, with the divergences."""
    if (draws := chains_of(fit, quantity)) is None:
        panel.text(0.5, 0.5, "withheld", ha="center", transform=panel.transAxes)
        return
    r_hat = mixing_of(fit, quantity)[0]
    worst, step = int(np.nan_to_num(r_hat).argmax()), max(1, draws.shape[2] // 2000)
    for chain, colour in zip(draws[worst], cycle(COLOURS)):
        panel.plot(np.arange(len(chain))[::step], chain[::step], color=colour, lw=0.6, alpha=0.7)
    if fit.draws is not None and (diverged := np.asarray(fit.draws.stats.get("diverging", False), bool)).any():
        panel.plot(np.nonzero(diverged)[1], draws[worst][diverged], "k|", ms=5, label="divergence")
    panel.set(xlabel="draw in each chain", ylabel=literal(quantity.layout.labels(name)[worst]))
    panel.set_title("withheld" + f": R-hat {r_hat[worst]:.2f}" * bool(r_hat[worst] > 0), fontsize="small")


def _times(layout: Layout, median: Array, is_extended: bool) -> Any:
    """The axis of a long vector that runs along dates, or along numbers under a name that means time."""
    if len(layout.shape) != 1 or layout.size <= MOST_ROWS:
        return None
    labels = pd.Index(as_coordinate(layout.coords.get(layout.dims[0], np.arange(layout.size))))
    labels = labels.to_timestamp() if isinstance(labels, pd.PeriodIndex) else labels
    dated = labels.inferred_type in ("datetime64", "datetime", "date")
    # Of what was extended, a series differs from groups in that neighbours are alike.
    is_forecast = is_extended and np.var(np.diff(median)) < np.var(median)
    counted = labels.dtype.kind in "iuf" and (is_forecast or _TIME.fullmatch(layout.dims[0]))
    return labels if (dated or counted) and labels.is_monotonic_increasing else None


def _band(panel: Any, times: Any, law: Law, median: Array, new: list[int]) -> None:
    ends = law.spread(np.array([0.025, 0.25, 0.75, 0.975])).T
    panel.fill_between(times, ends[0], ends[3], color=COLOURS[0], alpha=0.2, lw=0, label="95% and 50%")
    panel.fill_between(times, ends[1], ends[2], color=COLOURS[0], alpha=0.35, lw=0)
    panel.plot(times, median, color=COLOURS[3], lw=1.2, label="median")
    if new:
        panel.axvline(times[new[0] - 1], color="0.45", lw=0.8, ls="--", label="last fitted")
    if times.dtype.kind not in "iuf":
        panel.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def _heights(law: Law, x: Array) -> Array:
    """The density or the probabilities at x, from quantiles where they are not known."""
    if isinstance(law, Density):
        return np.exp(law.logpdf(x, _ZERO))
    return _smoothed(law.spread((np.arange(4000) + 0.5) / 4000)[0], x, law.discrete)


def _smoothed(values: Array, x: Array, discrete: bool) -> Array:
    """The density of sorted values at evenly spaced x. It spreads no mass beyond them, where a bound may lie."""
    step = 1.0 if discrete else x[1] - x[0]
    counts = (np.searchsorted(values, x + step / 2) - np.searchsorted(values, x - step / 2)) / len(values) / step
    if discrete:
        return counts
    inside = (x >= values[0]) & (x <= values[-1])
    quartiles = np.quantile(values, [0.25, 0.75])
    width = np.clip(np.ptp(quartiles) * len(values) ** -0.2 / step, 1, len(x) / 20)
    counts[inside] = kernel_density(counts[inside], width)
    return counts * inside


def _curves(
    panel: Any, fit: Fit, model_prior: Spec | None, quantity: Quantity, law: Law, marks: Mapping[str, Array]
) -> None:
    (low, high), centre, scale = law.spread(np.array([5e-4, 1 - 5e-4]))[0], law.centre()[0], law.scale()[0]
    low, high = max(low, centre - 8 * scale), min(high, centre + 8 * scale)
    low, high = low - 0.3 * (high - low), high + 0.3 * (high - low)
    if isinstance(law, Density):
        low, high = max(low, law.bounds()[0][0]), min(high, law.bounds()[1][0])
    x = np.linspace(low, high, 401)[1:-1]
    x = np.unique(np.rint(x)) if quantity.discrete else x
    style = {"drawstyle": "steps-mid"} if quantity.discrete else {}
    heights = _heights(law, x)
    top = np.nanquantile(heights, 0.99)
    if fit.draws is not None:
        draws = quantity.compute(fit.draws.points)[0]
        edges = (
            np.arange(x[0] - 0.5, x[-1] + 1, max(1, np.ptp(x) // 100))
            if quantity.discrete
            else np.linspace(low, high, 61)
        )
        panel.stairs(
            np.histogram(draws, edges)[0] / len(draws) / np.diff(edges),
            edges,
            fill=True,
            color=COLOURS[0],
            alpha=0.2,
            label="draws",
        )
    panel.plot(x, heights, color=COLOURS[0], lw=2, label="posterior", **style)
    if model_prior and (prior := _prior(model_prior, quantity, x)):
        panel.plot(x, prior[0], color="0.45", label="prior", **style)
        if (
            prior[1]
            and isinstance(law, Density)
            and fit.source.exact
            and fit.source.exact.spec.factors != model_prior.factors
        ):
            ratio = np.nan_to_num(heights / prior[0], nan=np.nan, posinf=np.nan)
            panel.plot(
                x, ratio / np.nanmax(ratio) * top, color=COLOURS[4], lw=1.2, label="likelihood (scaled)", **style
            )
    for title, (label, colour, dashes, _) in _MARKS.items():
        if low <= marks[title][0] <= high:
            panel.axvline(marks[title][0], color=colour, ls=dashes, label=label, clip_on=False)
    panel.set(ylim=(0, 1.25 * top if top > 0 else 1), yticks=[])
    panel.spines["left"].set_visible(False)


def _prior(spec: Spec, quantity: Quantity, x: Array) -> tuple[Array, bool] | None:
    """The marginal prior at x, and whether it is exact."""
    with suppress(BayespeError):
        if quantity.variable and isinstance(law := solve(spec, QUICK).laws.get(quantity.variable), Density):
            return _heights(law, x), True
    with suppress(BayespeError):
        if sum(map(spec.size, spec.parameters)) <= 500:
            draws = quantity.compute(draw_prior(spec, 20_000, np.random.default_rng(0)))[0]
            return _smoothed(np.sort(draws), x, quantity.discrete), False
    return None


def _forest(panel: Any, labels: list[str], law: Law, marks: Mapping[str, Array], new: list[int]) -> None:
    """A long vector is shown by evenly spaced ranks of its medians, and then some of its new elements."""
    rows = np.arange(law.size)
    if law.size > _MOST_ROWS:
        added, ranked = new[: _MOST_ROWS // 2], np.argsort(marks["median"])
        ranked = ranked[~np.isin(ranked, added)]
        rows = np.r_[ranked[np.linspace(0, len(ranked) - 1, _MOST_ROWS - len(added)).astype(int)], added].astype(int)
        panel.set_title(f"{_MOST_ROWS} of {law.size}, by rank", fontsize="small")
    ends, y = law.spread(np.array([0.025, 0.25, 0.75, 0.975]))[rows], -np.arange(len(rows))
    panel.hlines(y, ends[:, 0], ends[:, 3], color=COLOURS[0], lw=1, label="95% and 50%")
    panel.hlines(y, ends[:, 1], ends[:, 2], color=COLOURS[0], lw=4, alpha=0.5)
    for title, (label, colour, _, marker) in _MARKS.items():
        panel.plot(marks[title][rows], y, marker, color=colour, ms=9 if marker == "|" else 4, mew=1.5, label=label)
    panel.set_ylim(y[-1] - 0.7, 0.7)
    panel.locator_params(axis="x", nbins=5)  # The labels of the rows leave little width.
    panel.set_yticks(y, [literal(labels[row]) for row in rows], fontsize="small")


@np.errstate(all="ignore")
def plot_loss(loss: Loss, laws: Mapping[str, tuple[Law, Layout]], actions: Mapping[str, Numbers]) -> Any:
    names = list(laws)[:_MOST_PANELS]
    figure, axes = panels(len(names))
    for name, panel in zip(names, axes, strict=True):
        (law, layout), best = laws[name], actions[name].value
        grid = np.where(np.isfinite(best), best, law.centre())[:, None] + law.scale()[:, None] * np.linspace(-3, 3, 49)
        values = np.transpose(
            [law.rough(lambda x, e, a=a: loss(x, a[e]), loss.corners(a)) for a in np.nan_to_num(grid.T)]  # type: ignore[misc]
        )
        for row, colour in zip(range(min(law.size, len(COLOURS))), COLOURS, strict=False):
            panel.plot(
                grid[row], values[row], color=colour, label=literal(layout.labels(name)[row]) if law.size > 1 else None
            )
            panel.plot(best[row], values[row, 24], "o", color=colour, label="Bayes action" if row == 0 else None)
        panel.set(xlabel=f"action for {literal(name)}", ylabel="expected loss")
    shared_legend(figure)
    return figure
