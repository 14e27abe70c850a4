"""Finds where functions of one variable cross zero or jump, so that they can be integrated between those places.

A grid has a rising row for each function. So has each result, which is padded with NaN.
"""

from collections.abc import Callable

import numpy as np

from bayespe.numbers import Array
from bayespe.numerics.line import Curve, finite_or, leaders, padded

#: For each function. Adaptive quadrature finds further ones by itself, unless they come in close pairs.
_MOST_BREAKS = 64
#: Between the cells of a fine grid, the change of a smooth function does not grow by this factor.
_ABRUPT = 4


def subdivided(grid: Array, parts: int) -> Array:
    inner = grid[:, :-1, None] + np.diff(grid)[..., None] * np.arange(parts) / parts
    return np.hstack([inner.reshape(len(grid), -1), grid[:, -1:]])


def _scanned(f: Curve, grid: Array) -> Array:
    """A few columns at a time, which keeps many functions within the cache."""
    rows, step = np.arange(len(grid))[:, None], max(1, 2**16 // max(len(grid), 1))
    if step >= grid.shape[1]:
        return f(grid, rows)
    return np.vstack([f(grid[:, i : i + step], rows).T for i in range(0, grid.shape[1], step)]).T


def _largest(sizes: Array) -> tuple[Array, Array]:
    """The rows and columns of each row's largest positive entries."""
    row, column = np.nonzero(sizes > 0)
    kept = leaders(1.0 * sizes[row, column], row, _MOST_BREAKS)
    return row[kept], column[kept]


def _where_reached(f: Curve, level: Array, low: Array, high: Array, row: Array, size: int) -> Array:
    if not len(row):
        return np.empty((size, 0))
    from scipy.optimize import elementwise  # Slow to import.

    found = elementwise.find_root(
        lambda x, row, level: f(x, row.astype(int)) - level, (low, high), args=(row, level), maxiter=60
    )
    return padded(found.x, row, size)


@np.errstate(all="ignore")  # The function is the user's, and the grid reaches far out.
def crossings(f: Curve, grid: Array) -> Array:
    """The zeros of each function, also the pairs between two nodes where it dips through zero and back."""
    values = _scanned(f, grid)
    above, known = values > 0, ~np.isnan(values)
    row, cell = _largest((flips := np.diff(above)) & known[:, 1:] & known[:, :-1])
    low, high, size = grid[row, cell], grid[row, cell + 1], np.abs(values)
    left, middle, right = size[:, :-2], size[:, 1:-1], size[:, 2:]
    at, node = np.nonzero((middle < left) & (middle <= right) & ~flips[:, 1:] & ~flips[:, :-1])
    deep = (middle[at, node] > 0) & (middle[at, node] < np.maximum(left[at, node], right[at, node]) * 0.9)
    if deep.any():
        kept = np.flatnonzero(deep)[leaders(np.zeros(deep.sum()), at[deep], _MOST_BREAKS)]
        at, node = at[kept], node[kept]
        bracket, sign = grid[at, node + np.arange(3)[:, None]], np.sign(values[at, node])
        from scipy.optimize import elementwise  # Slow to import.

        dip = elementwise.find_minimum(
            lambda x, at, sign: sign * f(x, at.astype(int)),
            tuple(bracket),
            args=(at, sign),
            tolerances={"xrtol": 1e-14},
        )
        through = dip.f_x < 0
        row = np.r_[row, at[through], at[through]]
        low, high = np.r_[low, bracket[0, through], dip.x[through]], np.r_[high, dip.x[through], bracket[2, through]]
    return _where_reached(f, np.zeros(len(row)), low, high, row, len(grid))


@np.errstate(all="ignore")  # The same.
def jumps(f: Curve, grid: Array) -> Array:
    """Where each function changes far more within one cell than in a cell beside it, as at a step or a narrow peak."""
    values = _scanned(f, grid)
    change = np.abs(np.diff(values))
    slopes = np.pad(change / np.diff(grid), ((0, 0), (1, 1)), mode="edge")
    before, here, after = slopes[:, :-2], slopes[:, 1:-1], slopes[:, 2:]
    # Steep growth has a steeper cell on one side, and rounding is no change.
    abrupt = (here > _ABRUPT * np.minimum(before, after)) & (here >= 0.99 * np.maximum(before, after))
    row, cell = _largest(finite_or(change, 0) * (abrupt & (change > 1e-9 * np.abs(values[:, 1:]))))
    level = (values[row, cell] + values[row, cell + 1]) / 2
    return _where_reached(f, level, grid[row, cell], grid[row, cell + 1], row, len(grid))


def all_crossings(margins: Callable[[Array, Array], list[Array]], grid: Array) -> Array:
    """The zeros of each of the functions whose values ``margins`` lists."""
    with np.errstate(all="ignore"):  # The same.
        count = len(margins(grid, np.arange(len(grid))[:, None]))

    def one(number: int) -> Curve:
        return lambda x, row: found[number] if len(found := margins(x, row)) == count else np.nan * x

    return np.hstack([np.empty((len(grid), 0)), *(crossings(one(number), grid) for number in range(count))])
