"""The table of a posterior, and its forms for a terminal and a notebook."""

from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from bayespe.labels import Layout, with_error
from bayespe.numbers import STATUSES, Numbers, Status
from bayespe.pipeline.route import Fit

if TYPE_CHECKING:
    import pandas as pd

#: For each column, each variable's numbers.
type Columns = Mapping[str, Mapping[str, Numbers]]

MOST_ROWS_SHOWN = 12
_TITLES = {
    "nuts": "NUTS",
    "mcmc": "MCMC",
    "closed_form": "closed form",
    "quadrature": "quadrature",
    "simulation": "simulation",
}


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


def heading(fit: Fit) -> str:
    if fit.source.method == "given":
        return f"Posterior from {fit.shape[0]} chains of {fit.shape[1]} given draws"
    title = f"Posterior by {_TITLES[fit.source.method]}"
    if fit.request is None or fit.source.method not in ("nuts", "mcmc"):
        return title
    return f"{title}: {fit.shape[0]} chains of {fit.shape[1]} draws, seed {fit.request.seed}"


def cells(columns: Columns, layouts: Mapping[str, Layout]) -> list[list[str]]:
    rows = [["", *columns]]
    for name, layout in layouts.items():
        if name not in columns["sd"]:
            rows.append([f"{name} ({layout.size} elements: see summary())"])
            continue
        for index, label in enumerate(layout.labels(name)[:MOST_ROWS_SHOWN]):
            sd = columns["sd"][name].value[index]
            row = [label]
            for title, found in columns.items():
                error = 0 if title == "map" else found[name].error[index]
                row.append(f"{sd:.4g}" if title == "sd" else with_error(found[name].value[index], error, sd))
            rows.append(row)
        rows += [[f"... {layout.size - MOST_ROWS_SHOWN} more"]] * (layout.size > MOST_ROWS_SHOWN)
    return rows


def remarks(fit: Fit, columns: Columns) -> list[str]:
    lines = [
        ("" if fit.diagnostics is None else "       " if index else "Exact: ") * (not line.startswith("Integrated"))
        + line
        for index, line in enumerate(fit.source.description[:8])
    ]
    if fit.source.marginal_map:
        lines.append("map is each element's own mode, not the joint one.")
    for title, found in columns.items():
        for status in dict.fromkeys(
            numbers.status for numbers in found.values() if numbers.status.code > Status.INTERIOR.code
        ):
            if title != "sd" or not any(numbers.status == status for numbers in columns["mean"].values()):
                lines.append(
                    f"{title} of {', '.join(name for name, numbers in found.items() if numbers.status == status)}: "
                    f"{status.reason}."
                )
    if fit.validation is not None:
        lines.append(f"Validation {fit.validation.headline}")
    if fit.diagnostics is not None:
        lines += f"Diagnostics: {fit.diagnostics}".splitlines()
    return [*lines, *fit.notes]


def aligned(rows: list[list[str]]) -> str:
    widths = [max(len(row[i]) for row in rows if len(row) == len(rows[0])) for i in range(len(rows[0]))]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in rows
    )


def html_table(rows: list[list[str]]) -> str:
    body = "".join(
        "<tr>"
        + "".join(
            f"<{'td' if i and j else 'th'}>{escape(cell)}</{'td' if i and j else 'th'}>" for j, cell in enumerate(row)
        )
        + "</tr>"
        for i, row in enumerate(rows)
    )
    return f"<table>{body}</table>"
