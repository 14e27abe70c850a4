"""One self-contained HTML page about a posterior."""

import base64
import io
from collections.abc import Sequence
from html import escape
from importlib.metadata import version
from typing import Any

import matplotlib.pyplot as plt

from bayespe.labels import with_error

_MOST_ROWS = 2000
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1a1a1a }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5rem 0 }
table { display: block; overflow-x: auto }
th, td { padding: .2rem .8rem; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
pre { background: #f5f5f5; padding: .8rem; overflow-x: auto } img { max-width: 100% }
footer { color: #555; margin-top: 2rem }
"""


def _picture(figure: Any, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    plt.close(figure)
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


def _every_element(summary: Any) -> str:
    """The printout gives a long vector one line, and a reader of the page cannot ask for more."""
    shown = summary.head(_MOST_ROWS)
    cells = {
        title: list(map(with_error, shown[title], shown[f"{title}_error"]))
        for title in ("map", "mean", "median", "sd", "lower", "upper")
    }
    table = shown.assign(**cells)[[*cells, "status"]].rename(columns={"lower": "2.5%", "upper": "97.5%"})
    title = "Every element" if len(summary) <= _MOST_ROWS else f"The first {_MOST_ROWS} of {len(summary)} elements"
    return f"<details><summary>{title}, with errors</summary>{table.to_html(border=0)}</details>"


def page(title: str, model: str, posterior: Any, seed: int | None, notes: Sequence[str]) -> str:
    parts = [
        f"<h1>{escape(title)}</h1>",
        *(f"<p>{escape(note)}</p>" for note in notes),
        *["<h2>Model</h2>", f"<pre>{escape(model)}</pre>"] * bool(model),
    ]
    parts += [
        "<h2>Estimates</h2>",
        posterior._repr_html_(),
        _picture(posterior.plot(), "Prior, likelihood and posterior"),
        _every_element(posterior.summary()),
    ]
    if (validation := posterior.validation) is not None:
        table = validation.table.head(100).to_html(border=0, float_format="{:.5g}".format)
        parts += [
            "<h2>Validation</h2>",
            f"<p>{escape(validation.headline)}</p>",
            table,
            *(f"<p>{escape(line)}</p>" for line in validation.scope),
            _picture(validation.plot(), "The draws against the model"),
        ]
    if posterior.diagnostics is not None:
        parts += [
            "<h2>Diagnostics</h2>",
            *(f"<p>{escape(line)}</p>" for line in str(posterior.diagnostics).splitlines()),
        ]
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("bayespe", "pymc", "pytensor", "nutpie", "arviz", "numpy", "scipy")
    )
    parts.append(f"<footer>{'No random numbers were used' if seed is None else f'Seed {seed}'}. {versions}.</footer>")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"
