"""Credible intervals."""

from collections.abc import Callable

import numpy as np

from bayespe.laws.law import Law
from bayespe.numbers import Numbers


def interval_ends(prob: float, kind: str, side: int) -> Callable[[Law], Numbers]:
    """The function that gives the lower (0) or upper (1) end of an equal-tailed or a shortest interval."""
    level = (1 - prob) / 2 + side * prob
    return (lambda law: law.quantile(level)) if kind == "eti" else (lambda law: _shortest(law, prob, side))


@np.errstate(all="ignore")
def _shortest(law: Law, prob: float, side: int) -> Numbers:
    rows = np.arange(law.size)[:, None]
    low, high = np.full((law.size, 1), 1e-15), np.full((law.size, 1), 1 - prob - 1e-15)
    doubt = law.quantile((1 - prob) / 2 + side * prob).error[:, None]
    for zoom in range(8):
        starts = low + (high - low) * np.linspace(0, 1, 33)
        ends = np.stack([law.spread(starts), law.spread(starts + prob)])
        widths = ends[1] - ends[0]
        best = np.nan_to_num(widths, nan=np.inf).argmin(axis=1)[:, None]
        if zoom == 0:  # Any interval that is as short within the error of a quantile might be the shortest.
            rivals = np.where(widths <= widths[rows, best] + doubt, ends[side], ends[side][rows, best])
            spread = np.ptp(rivals, axis=1) / 2 * (doubt[:, 0] > 1e-6 * widths[rows, best][:, 0])
        low, high = starts[rows, np.maximum(best - 1, 0)], starts[rows, np.minimum(best + 1, 32)]
    return Numbers.of(
        ends[side][rows, best][:, 0], doubt[:, 0] + spread + 1e-6 * widths[rows, best][:, 0] * (not law.discrete)
    )
