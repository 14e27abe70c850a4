"""A posterior at a glance, for a terminal, a notebook and the report."""

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape

import numpy as np

from bayespe.estimates.quantity import Quantity
from bayespe.labels import with_error
from bayespe.numbers import Array, Numbers, Status
from bayespe.pipeline.route import Fit
from bayespe.posterior.angles import around_the_mean
from bayespe.posterior.outline import LARGEST, outline
from bayespe.posterior.summary import glance

#: A longer vector takes one line.
MOST_ROWS = 12
_COLUMNS = ("map", "mean", "median", "sd", "2.5%", "97.5%")
_MOST_DESCRIBED, _WIDTH = 8, 120
_TITLES = {"nuts": "NUTS", "mcmc": "MCMC", "closed_form": "closed form"}


@dataclass(frozen=True, slots=True)
class Printout:
    heading: str
    #: A label and a cell for each column, or a label and one cell across them all.
    rows: list[list[str]]
    remarks: list[str]

    def text(self) -> str:
        rows = [["", *_COLUMNS], *self.rows]
        widths = [max(len(row[i]) for row in rows if i == 0 or len(row) > 2) for i in range(len(rows[0]))]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        wrapped = [textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_long_words=False) for line in self.remarks]
        return "\n".join([self.heading, *table, *wrapped])

    def html(self) -> str:
        left = ' style="text-align: left"'
        lines = ["<thead><tr><th></th>", *(f"<th{left}>{title}</th>" for title in _COLUMNS), "</tr></thead><tbody>"]
        for label, *cells in self.rows:
            span = f' colspan="{len(_COLUMNS)}"' * (len(cells) == 1)
            lines += [
                f"<tr><th{left}>{escape(label)}</th>",
                *(f"<td{left}{span}>{escape(x)}</td>" for x in cells),
                "</tr>",
            ]
        below = "<br>".join(map(escape, self.remarks))
        return f"<div><b>{escape(self.heading)}</b><table>{''.join(lines)}</tbody></table>{below}</div>"


def printout(fit: Fit) -> Printout:
    source, rows, shown = fit.source, list[list[str]](), dict[str, dict[str, Numbers]]()
    plan, shortened = outline(source), False
    for name in plan.names:
        quantity, size = source.quantities[name], source.quantities[name].layout.size
        places = plan.new.get(name, list(range(size)) if size <= MOST_ROWS else [])
        # A long forecast is shown at evenly spaced times.
        places = [places[round(i)] for i in np.linspace(0, len(places) - 1, min(len(places), MOST_ROWS))]
        shortened |= len(places) < size
        if size > LARGEST or (name in plan.angles and not places):
            rows.append([name, f"{size} elements"])
        elif not places:
            shown[name] = {"median": source.estimate("median", quantity)}
            rows.append([name, f"{size} elements, {_range(shown[name]['median'])}"])
        else:
            found = (
                around_the_mean(source, name)
                if name in plan.angles
                else {"map": source.at_mode(quantity)} | glance(source, quantity)
            )
            shown[name] = {title: x[places] for title, x in found.items()}
            rows += _rows(name, quantity, found, places)
    remarks = _described(fit)
    if any((x.error > 1e-3 * _width(found)).any() for found in shown.values() if "sd" in found for x in found.values()):
        remarks.append("Errors that are not shown are at most about 1 in the last digit.")
    remarks += ["Every element is in summary(), or in --csv on the command line."] * shortened
    if source.marginal_map and any(np.isfinite(x["map"].value).any() for x in shown.values() if "map" in x):
        remarks.append("map is each element's own mode, not the joint one.")
    if plan.angles:
        remarks.append(
            f"Angles: {_listed(plan.angles)}. The mean is under losses.Circular(); the rest is taken around it."
        )
    remarks += _reasons(shown, explained=any("withheld" in note for note in fit.notes))
    if fit.validation is not None:
        remarks.append(f"Validation {fit.validation.headline}")
    if fit.diagnostics is not None:
        remarks += f"Diagnostics: {fit.diagnostics}".splitlines()
    withheld = any(x["median"].has(Status.UNRELIABLE).any() for x in shown.values())
    return Printout(_heading(fit, plan.title), rows, [*remarks, *fit.notes, *[_advice(fit)] * withheld])


def _advice(fit: Fit) -> str:
    if fit.diagnostics is None:
        return "Print the posterior that this prediction came from, to see what to try."
    if fit.diagnostics.trusted() and fit.validation is not None:
        return (
            "The chains mix, but not over this posterior; post.validation.plot() shows where they differ. Check that "
            "the draws are of this model and these data, with the variables as it declares them."
        )
    return (
        "post.plot() shows the chains. Try more draws, narrower priors, centred and scaled predictors, or an ordered "
        "transform where parameters can swap roles."
    )


def _heading(fit: Fit, kind: str) -> str:
    method, (chains, draws) = fit.source.method, fit.shape
    if method == "given":
        return f"Posterior from {chains} chains of {draws} given draws"
    title = f"{kind} by {_TITLES.get(method, method)}"
    if fit.request is None or method not in ("nuts", "mcmc"):
        return title
    return f"{title}: {chains} chains of {draws} draws, seed {fit.request.seed}"


@np.errstate(invalid="ignore")
def _width(found: Mapping[str, Numbers]) -> Array:
    """The sd, for which the interval stands where that is larger or does not exist."""
    half = (found["97.5%"].value - found["2.5%"].value) / 2
    return np.fmin(found["sd"].value, np.where(half > 0, half, np.nan))


def _rows(name: str, quantity: Quantity, found: Mapping[str, Numbers], places: list[int]) -> list[list[str]]:
    if all(x.has(Status.UNRELIABLE).all() for x in found.values()):
        return [[name, "withheld"]]
    if quantity.layout.size == 1 and found["sd"].value[0] == 0 < found["sd"].error[0]:
        return [[name, f"{with_error(found['median'].value[0], 0)} in every draw"]]
    labels, width = quantity.layout.labels(name), _width(found)
    # What is fixed among other elements was observed, or is the diagonal of a correlation matrix.
    places = [i for i in places if quantity.discrete or found["sd"].value[i] != 0] or places
    return [
        [labels[i].replace(" 00:00:00", ""), *(with_error(x.value[i], x.error[i], width[i]) for x in found.values())]
        for i in places
    ]


def _range(medians: Numbers) -> str:
    known = np.flatnonzero(np.isfinite(medians.value))
    if not known.size:
        return "withheld"
    ends = known[[medians.value[known].argmin(), medians.value[known].argmax()]]
    low, high = (with_error(medians.value[i], medians.error[i], np.ptp(medians.value[ends])) for i in ends)
    return f"with medians from {low} to {high}"


def _described(fit: Fit) -> list[str]:
    lines = fit.source.description[:_MOST_DESCRIBED]
    if fit.diagnostics is None:
        return lines
    return [
        line if line.startswith("Integrated") else ("       " if i else "Exact: ") + line
        for i, line in enumerate(lines)
    ]


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def _reasons(shown: Mapping[str, Mapping[str, Numbers]], explained: bool) -> list[str]:
    """A line for each reason that a number is not an ordinary one, less that which the notes have ``explained``."""
    found: dict[tuple[Status, str], list[str]] = {}
    for name, columns in shown.items():
        for status in dict.fromkeys(x.status for x in columns.values() if x.status.code > Status.INTERIOR.code):
            titles = [title for title, x in columns.items() if x.status == status]
            titles = [title for title in titles if title != "sd" or "mean" not in titles]
            found.setdefault((status, "Estimates" if status == Status.UNRELIABLE else ", ".join(titles)), []).append(
                name
            )
    return [
        f"{titles} of {_listed(names)}: {status.reason}."
        for (status, titles), names in found.items()
        if not (explained and status == Status.UNRELIABLE)
    ]
