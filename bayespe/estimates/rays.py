"""Follows a quantity out beyond the draws."""

import numpy as np

from bayespe.estimates.quantity import Quantity
from bayespe.estimates.region import Region
from bayespe.laws.joint import Points
from bayespe.laws.unseen import Rays
from bayespe.numerics import chains
from bayespe.numerics.line import from_real, inside, to_real

_CHANCES = np.geomspace(0.3, 1e-15, 32)
#: The lightest Pareto shape that a tail is credited with. A Normal or an exponential tail has 0.
_LIGHTEST_TAIL = 0.03
_MOST_RAYS, _MOST_VALUES = 128, 2**20


def rays_through(quantity: Quantity, draws: Points, region: Region, discrete: set[str]) -> Rays:
    """Stretches some draws about their median until the outermost lies at each chance of a generalised Pareto tail."""
    rows = quantity.layout.size + sum(map(len, draws.values()))
    count, points, time = int(np.clip(_MOST_VALUES // (len(_CHANCES) * rows), 4, _MOST_RAYS)), {}, 1.0
    with np.errstate(all="ignore"):  # Draws may lie on a bound, and the rays overflow.
        for name, x in draws.items():
            lower, upper = region.bounds.get(name, np.array([[[-np.inf]], [[np.inf]]]))
            (floor, ceiling), whole = inside(lower, upper), name in discrete
            u = x * 1.0 if whole else to_real(x.clip(floor, ceiling), lower, upper)
            # The mixing of a few elements stands for that of all.
            time = max(time, chains.autocorrelation_time(u[:: len(u) // 8 + 1, None])[0].mean())
            shape, centre = np.maximum(chains.tail_shape(u), _LIGHTEST_TAIL)[:, None], np.median(u, axis=1)[:, None]
            stretch = (_CHANCES**-shape - 1) / (count**shape - 1)
            offsets = u[:, np.linspace(0, u.shape[1] - 1, count).astype(int)] - centre
            u = centre + (offsets[..., None] * stretch[:, None]).reshape(len(u), -1)
            far = np.rint(u).clip(lower, upper) if whole else from_real(u, lower, upper)
            points[name] = far if whole else np.where((far > floor) & (far < ceiling), far, np.nan)
        try:
            values = np.where(region.in_order(points), quantity.compute(points), np.nan)
        except Exception:  # A user's function need not work where the posterior never goes.
            values = np.full((quantity.layout.size, count * len(_CHANCES)), np.nan)
    return Rays(values.reshape(len(values), count, -1), _CHANCES, time)
