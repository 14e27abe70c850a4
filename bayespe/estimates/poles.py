"""Finds where a function of the parameters blows up inside the support, as a ratio does at a zero denominator.

Draws rarely come near such a place, so their tails do not show it.
"""

from collections.abc import Callable

import numpy as np

from bayespe.estimates.quantity import Quantity
from bayespe.estimates.region import Region
from bayespe.graph.nodes import walk
from bayespe.laws.joint import Points
from bayespe.numbers import Array
from bayespe.numerics.line import from_real, to_real

#: In posterior sds. Beyond 40, a Normal density is zero in floating point.
_STEPS = np.sinh(np.linspace(-1, 1, 96) * np.arcsinh(40))
_MOST_VALUES = 2**21
_MAY_BLOW_UP = {"truediv", "reciprocal", "pow", "tan"}

#: Values at steps along a line, for some elements: a row of steps for each.
type Along = Callable[[Array, Array], Array]


def may_have_poles(quantity: Quantity) -> bool:
    if quantity.variable or quantity.discrete or not quantity.needs:
        return False
    return quantity.node is None or any(
        node.kind in _MAY_BLOW_UP and node.args[-1 if node.kind == "truediv" else 0].free
        for node in walk([quantity.node])
    )


@np.errstate(all="ignore")
def pole_orders(quantity: Quantity, region: Region, draws: Points, discrete: set[str]) -> Array:
    """For each element, the highest order of a pole toward -inf and toward +inf, along lines through one draw."""
    start, rng = {name: x[:, :1] for name, x in draws.items()}, np.random.default_rng(0)
    orders = np.zeros((len(quantity.compute(start)), 2))
    for name in sorted(quantity.needs - discrete):
        x = draws[name]
        # Without bounds, only the stretch that the draws cover is known to be possible.
        bounds = region.bounds.get(name, np.stack([x.min(axis=1), x.max(axis=1)])[..., None])
        if straight := name in region.tied or name not in region.bounds:
            directions = [x[:, [k]] - start[name] for k in range(1, x.shape[1] if name in region.tied else 3)]
        else:
            # All elements together, which finds a zero of each or of their sum; then at odds, for their differences.
            sd = to_real(x, *bounds).std(axis=1, keepdims=True)
            directions = [sd] + [sd * rng.uniform(-1, 1, sd.shape)] * (len(sd) > 1)
            directions += [0 * sd + sd.max()] * any(name == own for (own, _), _ in region.ordered)
        for direction in directions:
            along = _line(quantity, region, start, name, direction, bounds, straight)
            orders = np.maximum(orders, _orders(along, len(orders)))
    return orders


def _line(
    quantity: Quantity, region: Region, start: Points, name: str, direction: Array, bounds: Array, straight: bool
) -> Along:
    """A line in the unconstrained coordinates, or a ``straight`` one, which keeps the sums that both its ends keep."""
    lower, upper = bounds
    origin = to_real(start[name], lower, upper)

    def compute(steps: Array) -> Array:
        x = start[name] + direction * steps if straight else from_real(origin + direction * steps, lower, upper)
        points = {other: np.repeat(value, x.shape[1], axis=1) for other, value in start.items()}
        points[name] = np.where((lower < x) & (x < upper), x, np.nan)
        return np.where(region.in_order(points), quantity.compute(points), np.nan)

    def along(element: Array, steps: Array) -> Array:
        if steps.ndim == 1:  # For all elements.
            return compute(steps)
        distinct, place = np.unique(steps, return_inverse=True)
        if len(distinct) <= len(_STEPS) or len(distinct) * max(element.max() + 1, len(direction)) <= _MOST_VALUES:
            return compute(distinct)[element[:, None], place]
        if element.max() >= len(direction):
            return np.full(steps.shape, np.nan)
        # Too many to take in turn, so each element moves the input in its own place.
        own = np.zeros((len(direction), steps.shape[1]))
        own[element] = steps
        return compute(own)[element]

    return along


def _sharp(values: Array) -> Array:
    left, middle, right = values[:, :-2], values[:, 1:-1], values[:, 2:]
    return (middle >= left) & (middle >= right) & (np.minimum(left, right) < 0.9 * middle) & (left + right < np.inf)


def _peaked(along: Along, size: int) -> Array:
    """The elements that have a sharp peak. A few steps at a time, which keeps many elements within the cache."""
    found, last, count = np.zeros(size, bool), np.empty((0, size)), max(1, 2**16 // size)
    for start in range(0, len(_STEPS), count):
        last = np.vstack([last[-2:], np.abs(along(found, _STEPS[start : start + count])).T])
        found |= _sharp(last.T).any(axis=1)
    return np.flatnonzero(found)


def _orders(along: Along, size: int) -> Array:
    """Close in on each element's sharpest peak. A smooth one flattens, and a pole grows as a power of the distance."""
    element, orders = _peaked(along, size), np.zeros((size, 2))
    if not element.size:
        return orders
    steps = np.tile(_STEPS, (len(element), 1))
    for _ in range(11):
        values = np.abs(along(element, steps))
        middle, sharp = values[:, 1:-1], _sharp(values)
        peak, kept = np.where(sharp, middle, -1).argmax(axis=1), np.flatnonzero(sharp.any(axis=1))
        if not kept.size:
            return orders
        element, low, high = element[kept], steps[kept, peak[kept]], steps[kept, peak[kept] + 2]
        steps = np.linspace(low, high, 10, axis=1)
    for side in (-1, 1):
        near, far = along(element, ((low + high) / 2)[:, None] + side * (high - low)[:, None] * [300, 3000]).T
        order = np.round(np.nan_to_num(np.log10(near / far), posinf=0), 2)
        np.maximum.at(orders, (element, (near > 0).astype(int)), order)
    return orders
