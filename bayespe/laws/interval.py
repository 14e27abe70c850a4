"""Credible intervals."""

from collections.abc import Callable

import numpy as np

from bayespe.laws.law import Law
from bayespe.numbers import Numbers

#: An interval that is longer than the shortest by this part of the error of its length is 1 / e as likely to be the
#: true one. Neighbours share most of their error, so it is less than 1.
_RIVALRY = 0.5


def interval_ends(prob: float, kind: str, side: int) -> Callable[[Law], Numbers]:
    """The function that gives the lower (0) or upper (1) end of an equal-tailed or a shortest interval."""
    level = (1 - prob) / 2 + side * prob
    return (lambda law: law.quantile(level)) if kind == "eti" else (lambda law: _shortest(law, prob, side))


@np.errstate(all="ignore")  # Ends may be infinite, and their errors zero.
def _shortest(law: Law, prob: float, side: int) -> Numbers:
    """The error is that of the quantile, and the distance to the intervals that are as short within their error."""
    rows, scans = np.arange(law.size)[:, None], []
    low, high = np.full((law.size, 1), 1e-15), np.full((law.size, 1), 1 - prob - 1e-15)
    for _ in range(8):
        starts = low + (high - low) * np.linspace(0, 1, 33)
        scans.append(np.stack([law.spread(starts), law.spread(starts + prob)]))
        best = np.fmin(scans[-1][1] - scans[-1][0], np.inf).argmin(axis=1)[:, None]
        low, high = starts[rows, np.maximum(best - 1, 0)], starts[rows, np.minimum(best + 1, 32)]
    ends, start = scans[-1][:, rows, best], starts[rows, best][:, 0]
    doubts, width = [law.spread_error(start), law.spread_error(start + prob)], ends[1] - ends[0]
    noise, distance = _RIVALRY * np.hypot(*doubts)[:, None], np.zeros(law.size)
    for scan in scans:
        weights = np.fmax(np.exp(np.minimum(width - (scan[1] - scan[0]), 0) / noise), 0)
        squares = np.fmax(weights * (scan[side] - ends[side]) ** 2, 0).sum(axis=1) / np.maximum(weights.sum(axis=1), 1)
        distance = np.maximum(distance, np.sqrt(squares))
    if law.discrete:  # Known counts often have several shortest intervals, and any one is right.
        distance *= noise[:, 0] > 1e-6 * width[:, 0]
    error = np.hypot(doubts[side], distance) + 1e-6 * width[:, 0] * (not law.discrete)
    found = Numbers.of(ends[side, :, 0], error)
    return found.where(np.isnan(error), law.quantile((1 - prob) / 2 + side * prob)) if np.isnan(error).any() else found
