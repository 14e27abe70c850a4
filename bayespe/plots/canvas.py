"""What all the plots share."""

import math
from typing import Any

import matplotlib.pyplot as plt

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def panels(count: int, height: float | list[float] = 3.2) -> tuple[Any, list[Any]]:
    """With a height for each panel, each row is as high as its highest."""
    columns = min(count, 2 if count == 4 else 3)
    rows = math.ceil(count / columns)
    each = height if isinstance(height, list) else [height] * count
    heights = [max(each[row * columns : (row + 1) * columns]) for row in range(rows)]
    figure, grid = plt.subplots(
        rows,
        columns,
        figsize=(7 if count == 1 else 4.2 * columns, sum(heights) + 0.6),
        height_ratios=heights,
        layout="constrained",
        squeeze=False,
    )
    for axes in grid.flat[count:]:
        axes.remove()
    for axes in grid.flat[:count]:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat[:count])


def literal(text: object) -> str:
    """Users' names are not mathtext, and a leading underscore would hide them from a legend."""
    return str(text).replace("$", r"\$").replace("_", "\u200b_", str(text).startswith("_"))


def shared_legend(figure: Any) -> None:
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(),
        entries.keys(),
        loc="outside lower center",
        ncols=min(len(entries), int(figure.get_figwidth() / 1.1)),
        frameon=False,
        fontsize="small",
    )
