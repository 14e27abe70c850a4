"""Pictures of validation, risk, power and sensitivity."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from scipy import special

from bayespe.numbers import Array
from bayespe.plots.canvas import COLOURS, literal, panels, shared_legend


def plot_ecdf(ranks: Mapping[str, tuple[Array, float]], alpha: float, title: str) -> Any:
    """``ranks`` has values that should be uniform, and the draws per effective draw."""
    figure, axes = panels(len(ranks), 2.6)
    x = np.linspace(0, 1, 201)
    # The ECDF's excursions behave like some twenty independent ones.
    reach = -special.ndtri(alpha / (40 * len(ranks)))
    for (name, (u, time)), panel in zip(ranks.items(), axes, strict=True):
        band = reach * np.sqrt(x * (1 - x) * max(time, 1) / len(u))
        panel.fill_between(x, -band, band, color="0.87", label=f"about {100 * (1 - alpha):g}% band")
        panel.plot(
            x, np.searchsorted(np.sort(u), x, "right") / len(u) - x, color=COLOURS[0], label="ECDF less the exact CDF"
        )
        panel.axhline(0, color="0.5", lw=0.7)
        panel.set(title=literal(name), xlabel="exact CDF")
    figure.suptitle(title)
    shared_legend(figure)
    return figure


def plot_shifts(table: Any, title: str) -> Any:
    """``table`` has the shift and the detectable shift of some elements."""
    figure, (panel,) = panels(1, 1.2 + 0.22 * len(table))
    rows, reach = np.arange(len(table))[::-1], table["detectable_shift"].fillna(0)
    panel.barh(rows, 2 * reach, left=-reach, color="0.87", label="smallest shift that would show")
    panel.plot(table["shift"], rows, "o", color=COLOURS[0], label="estimated shift")
    panel.axvline(0, color="0.5", lw=0.7)
    panel.set(yticks=rows, yticklabels=list(map(literal, table.index)), xlabel="posterior sds")
    figure.suptitle(title)
    shared_legend(figure)
    return figure


def plot_risk(table: Any, rules: Sequence[str], dominance: Sequence[tuple[str, str]]) -> Any:
    figure, (panel,) = panels(1, 3.8)
    if varying := [name for name in table.columns[: -2 * len(rules)] if table[name].nunique() > 1]:
        table = table.sort_values(varying[0])
        for rule, colour, dashes in zip(rules, cycle(COLOURS), cycle(("-", "--", "-.", ":"))):
            x, y, error = table[varying[0]], table[rule], table[f"{rule} error"]
            panel.plot(x, y, dashes, color=colour, label=literal(rule))
            panel.fill_between(x, y - 2 * error, y + 2 * error, color=colour, alpha=0.2, lw=0)
        panel.set(xlabel=literal(varying[0]), ylabel="risk", ylim=(min(0, panel.get_ylim()[0]), None))
        shared_legend(figure)
    else:
        panel.barh(
            list(map(literal, rules)),
            table[list(rules)].iloc[0],
            xerr=[2 * table[f"{rule} error"].iloc[0] for rule in rules],
            color=COLOURS[0],
        )
        panel.set_xlabel("risk")
    if len(rules) > 1:
        panel.set_title(
            literal("; ".join(f"{a} dominates {b}" for a, b in dominance[:3]) or "No rule dominates another"),
            fontsize="medium",
        )
    return figure


def plot_power(table: Any, level: float) -> Any:
    """``table`` has the true values, and then the power and its error."""
    figure, (panel,) = panels(1, 3.8)
    (*names, value, error), counts = table.columns, table.nunique()
    varying = sorted((name for name in names if counts[name] > 1), key=lambda name: -counts[name])
    # Others that take a few values tell curves apart, unless they only move along with the first.
    apart = varying[1:] if varying and counts[varying[0]] < len(table) else []
    few = apart and len(table.groupby(apart)) <= len(COLOURS)
    curves = table.groupby(apart) if few else [((), table)]
    for (key, rows), colour in zip(curves, COLOURS, strict=False):
        label = literal(", ".join(f"{name} = {x:.4g}" for name, x in zip(apart, key, strict=False))) or None
        rows = rows.sort_values(varying[:1])
        x, y, doubt = rows[varying[0]] if varying else np.zeros(len(rows)), rows[value], 2 * rows[error]
        if len(rows) > 12 and (few or not apart):
            panel.plot(x, y, color=colour, label=label)
            panel.fill_between(x, y - doubt, y + doubt, color=colour, alpha=0.2, lw=0)
        else:
            panel.errorbar(x, y, doubt, fmt="o-" if few or not apart else "o", color=colour, label=label)
    panel.axhline(1 - level, color="0.5", lw=0.8, ls=":", label=f"1 \u2212 level = {1 - level:.3g}")
    fixed = ", ".join(f"{name} = {table[name].iloc[0]:.4g}" for name in names[:6] if name not in varying)
    along = " = ".join(name for name in varying if table[name].equals(table[varying[0]]))
    panel.set(xlabel=literal(along and f"true {along}"), ylabel="chance of success", ylim=(0, None))
    panel.set_title(literal(fixed or ("" if names else "averaged over the prior")), fontsize="medium")
    if not varying:
        panel.set_xticks([])
    shared_legend(figure)
    return figure


def plot_sensitivity(table: Any) -> Any:
    """The elements that move most, each with its estimates under every prior."""
    moved = table["shift"].abs().groupby("parameter", sort=False).max()
    names = moved.index[moved.index.isin(moved.nlargest(6).index)]
    figure, axes = panels(len(names), 2.6)
    for name, panel in zip(names, axes, strict=True):
        rows = table.xs(name, level="parameter")
        y = -np.arange(len(rows))
        panel.axvline(rows["mean"].iloc[0], color="0.8", lw=1)
        panel.errorbar(
            rows["mean"], y, xerr=rows["sd"].replace(np.inf, np.nan), fmt="o", color=COLOURS[2], label="mean ± sd"
        )
        panel.plot(rows["median"], y, "|", ms=12, mew=1.5, color=COLOURS[3], label="median")
        panel.plot(rows["map"], y, "^", ms=5, color=COLOURS[1], label="MAP")
        panel.set_yticks(y, list(map(literal, rows.index)))
        panel.set(xlabel=literal(name), ylim=(y[-1] - 0.5, 0.5))
    shared_legend(figure)
    return figure
