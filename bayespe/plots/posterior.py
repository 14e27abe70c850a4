"""Pictures of a posterior."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bayespe.arguments import Potentials
from bayespe.errors import BayespeError
from bayespe.estimates.quantity import Quantity
from bayespe.labels import Layout
from bayespe.laws.density import Density
from bayespe.laws.law import Law
from bayespe.losses import Loss
from bayespe.model.potentials import AmbiguousPotential
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers
from bayespe.numerics.smoothing import kernel_density
from bayespe.pipeline.route import Fit
from bayespe.plots.canvas import COLOURS, literal, panels, shared_legend
from bayespe.posterior.summary import Columns
from bayespe.solvers.prior import draw_prior, prior_of
from bayespe.solvers.quadrature import QUICK
from bayespe.solvers.solution import solve

_MARKS = {
    "map": ("MAP", COLOURS[1], "--", "^"),
    "mean": ("mean", COLOURS[2], "-", "o"),
    "median": ("median", COLOURS[3], ":", "|"),
}
_MOST_PANELS, _MOST_ROWS = 12, 40
_ZERO = np.zeros((), int)


@np.errstate(all="ignore")
def plot_posterior(fit: Fit, quantities: Mapping[str, Quantity], columns: Columns, potentials: Potentials) -> Any:
    prior, note = None, ""
    try:
        prior = prior_of(fit.source.exact.spec, potentials) if fit.source.exact else None
    except AmbiguousPotential:
        note = "To see the prior, say what the Potentials are with potentials=."
    names = list(quantities)[:_MOST_PANELS]
    rows = max(min(quantities[name].layout.size, _MOST_ROWS) for name in names)
    figure, axes = panels(len(names), max(3.2, 0.17 * rows))
    for name, panel in zip(names, axes, strict=True):
        quantity, marks = quantities[name], {title: columns[title][name].value for title in _MARKS}
        law = fit.source.law(quantity)
        if np.isnan(marks["median"]).all():
            panel.text(0.5, 0.5, "withheld", ha="center", transform=panel.transAxes)
        elif quantity.layout.size == 1 and not quantity.discrete and not np.ptp(law.spread(np.array([5e-4, 1 - 5e-4]))):
            panel.text(0.5, 0.5, f"always {marks['median'][0]:g}", ha="center", transform=panel.transAxes)
        elif quantity.layout.size == 1:
            _curves(panel, fit, prior, quantity, law, marks)
        else:
            _forest(panel, quantity.layout.labels(name), law, marks)
        panel.set_xlabel(literal(name))
    if note:
        figure.supxlabel(note, fontsize="small")
    shared_legend(figure)
    return figure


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


def _forest(panel: Any, labels: list[str], law: Law, marks: Mapping[str, Array]) -> None:
    """A long vector is shown by evenly spaced ranks of its medians."""
    rows = np.arange(law.size)
    if law.size > _MOST_ROWS:
        rows = np.argsort(marks["median"])[np.linspace(0, law.size - 1, _MOST_ROWS).astype(int)]
        panel.set_title(f"{_MOST_ROWS} of {law.size}, by rank", fontsize="small")
    ends, y = law.spread(np.array([0.025, 0.25, 0.75, 0.975]))[rows], -np.arange(len(rows))
    panel.hlines(y, ends[:, 0], ends[:, 3], color=COLOURS[0], lw=1, label="95% and 50%")
    panel.hlines(y, ends[:, 1], ends[:, 2], color=COLOURS[0], lw=4, alpha=0.5)
    for title, (label, colour, _, marker) in _MARKS.items():
        panel.plot(marks[title][rows], y, marker, color=colour, ms=9 if marker == "|" else 4, mew=1.5, label=label)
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
