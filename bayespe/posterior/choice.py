"""The choice among named actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pandas as pd
import xarray as xr

from bayespe.errors import InputError
from bayespe.estimates.quantity import Compute, Quantity, count_of
from bayespe.estimates.source import Source
from bayespe.labels import Layout, dataset, with_error
from bayespe.laws.joint import Points
from bayespe.laws.mapped import Combine, are_outlined, joint_mean
from bayespe.numbers import Array, Numbers


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Decision:
    """The choice among named actions. Where the losses are vectors, every member is a DataArray.

    Attributes
    ----------
    expected_loss, error : DataArray
        Each action's expected loss and its error, along a dimension named ``action``.
    best : str
        The name of the action with the least expected loss; empty where an expected loss does not exist.
    too_close : bool
        Whether the best leads another by less than three errors of the difference.
    value_of_information, value_of_information_error : float
        The expected loss that knowing the parameters would save, and its error.
    """

    expected_loss: xr.DataArray
    error: xr.DataArray
    best: "str | xr.DataArray"
    too_close: "bool | xr.DataArray"
    value_of_information: "float | xr.DataArray"
    value_of_information_error: "float | xr.DataArray"

    def __repr__(self) -> str:
        actions = self.expected_loss[self.expected_loss.dims[0]].to_index()
        if isinstance(self.best, str):
            rows = [
                f"  {name}: {with_error(value, error)}"
                for name, value, error in zip(actions, self.expected_loss.values, self.error.values, strict=True)
            ]
            verdict = f"Best: {self.best or 'none'}" + (" (too close to call)" if self.too_close else "")
            worth = with_error(float(self.value_of_information), float(self.value_of_information_error))
            return "\n".join([verdict, "Expected loss:", *rows, f"Value of perfect information: {worth}"])
        counts = ", ".join(f"{name}: {int((self.best == str(name)).sum())}" for name in actions)
        best = self.best.to_series()
        table = pd.DataFrame(self.expected_loss.values.reshape(len(actions), -1).T, best.index, actions)
        table.insert(len(actions), "best", best.to_numpy(), allow_duplicates=True)
        heading = f"Best of {self.best.size}: {counts}; {int(np.sum(self.too_close))} too close to call"
        return f"{heading}\nExpected loss:\n{table.to_string(max_rows=20, float_format='{:.4g}'.format)}"


@np.errstate(all="ignore")
def decide(source: Source, losses: Mapping[str, Quantity]) -> Decision:
    layout = max((quantity.layout for quantity in losses.values()), key=lambda layout: (len(layout.shape), layout.size))
    if any(quantity.layout.shape not in ((), layout.shape) for quantity in losses.values()):
        raise InputError(f"The losses have different shapes: { {name: q.layout.shape for name, q in losses.items()} }.")
    needs, rows = frozenset().union(*(quantity.needs for quantity in losses.values())), np.arange(layout.size)

    margins = tuple(margin for q in losses.values() if q.layout.size == layout.size for margin in q.margins)

    def on_points(combine: Combine, points: Points) -> Array:
        shape = layout.size, count_of(points)
        return combine([np.broadcast_to(q.compute(points), shape) for q in losses.values()], rows[:, None])

    def excess(x: Sequence[Array], element: Array, *, over: Array | None = None) -> Array:
        """The loss of the best action, less that of another for each element or else the least."""
        return _picked(x, best[element]) - (reduce(np.minimum, x) if over is None else _picked(x, over[element]))

    def mean(combine: Combine) -> Numbers:
        # A regret has its corners where a rival meets the best. These also show what a regret of zero depends on.
        rivals = [partial(excess, over=(best + k) % len(losses)) for k in range(1, len(losses))]
        if outlined:
            return joint_mean(laws, combine, rivals)
        own: tuple[Compute, ...] = (*margins, *(partial(on_points, rival) for rival in rivals))
        quantity = Quantity(layout=layout, needs=needs, compute=partial(on_points, combine), may_jump=True, margins=own)
        return source.answer(quantity, lambda law: law.mean())

    each = [
        source.answer(quantity, lambda law: law.mean())[rows % quantity.layout.size] for quantity in losses.values()
    ]
    value, error = np.array([found.value for found in each]), np.array([found.error for found in each])
    best = np.fmin(value, np.inf).argmin(axis=0)
    known = ~np.isnan(value).any(axis=0) & (value < np.inf).any(axis=0)
    close, unmet = ~known, error * np.array([[q.discrete] for q in losses.values()])
    # Where no pole spoils a mean, all that was learned of the losses holds for their differences too.
    laws = [source.law(quantity) for quantity in losses.values()]
    outlined = bool(np.isfinite(value).all()) and are_outlined(laws, layout.size)
    for index in range(len(each)):
        lead = value[index] - value[best, rows]
        doubtful = (best != index) & (lead <= 3 * (error[index] + error[best, rows]))
        if outlined:
            close |= doubtful
        elif doubtful.any():
            # The errors of two losses are mostly shared, so only the error of their difference can tell.
            paired = mean(partial(excess, over=np.where(doubtful, index, best)))
            # Where the difference never varies, it has not met the event that a loss's own error allows for.
            doubt = np.where(
                paired.error > 1e-13 * np.abs(paired.value), paired.error, unmet[index] + unmet[best, rows]
            )
            close |= doubtful & ~(-paired.value > 3 * doubt + 1e-12 * np.abs(value[index]))
    regret = mean(excess)
    names = np.array([*map(str, losses), ""])[np.where(known, best, -1)]
    return Decision(
        expected_loss=_labelled(value.T, layout, list(losses)),
        error=_labelled(error.T, layout, list(losses)),
        best=_plain(names, layout),
        too_close=_plain(close, layout),
        value_of_information=_plain(np.where(known, np.maximum(regret.value, 0), np.nan), layout),
        value_of_information_error=_plain(regret.error, layout),
    )


def _picked(x: Sequence[Array], index: Array) -> Array:
    return reduce(lambda found, k: np.where(index == k, x[k], found), range(1, len(x)), x[0])


def _labelled(values: Array, layout: Layout, actions: list[str] | None = None) -> xr.DataArray:
    return dataset({"": values}, {"": layout}, {"action": actions} if actions else None)[""].rename(None)


def _plain(values: Array, layout: Layout) -> "xr.DataArray":
    return _labelled(values, layout) if layout.shape else values.item()
