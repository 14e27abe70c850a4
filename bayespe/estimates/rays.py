"""Follows a quantity out beyond the draws."""

from functools import partial

import numpy as np

from bayespe.estimates.quantity import Compute, Quantity
from bayespe.estimates.region import Region
from bayespe.laws.joint import Points
from bayespe.laws.unseen import Rays
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.numerics.breaks import crossings
from bayespe.numerics.line import finite_or, from_real, inside, to_real

_CHANCES = np.geomspace(0.3, 1e-15, 32)
#: The lightest Pareto shape that a tail is credited with. A Normal or an exponential tail has 0.
_LIGHTEST_TAIL = 0.03
_MOST_RAYS, _MOST_VALUES, _CHORDS = 128, 2**20, 12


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
            if whole:  # An element that never moved gets a ray up and a ray down.
                stuck = np.flatnonzero(~offsets.any(axis=1))
                offsets[stuck, 2 * stuck % count], offsets[stuck, (2 * stuck + 1) % count] = 0.35, -0.35
            u = centre + (offsets[..., None] * stretch[:, None]).reshape(len(u), -1)
            far = np.rint(u).clip(lower, upper) if whole else from_real(u, lower, upper)
            points[name] = far if whole else np.where((far > floor) & (far < ceiling), far, np.nan)
        try:
            values = np.where(region.in_order(points), quantity.compute(points), np.nan)
        except Exception:  # A user's function need not work where the posterior never goes.
            values = np.full((quantity.layout.size, count * len(_CHANCES)), np.nan)
    return Rays(values.reshape(len(values), count, -1), _CHANCES, time, _sides(quantity, draws, discrete))


def _sides(quantity: Quantity, draws: Points, discrete: set[str]) -> Array:
    """The values just before and after each zero of a margin, on chords from the draws that come nearest to one."""
    size, found = len(quantity.compute({name: x[:, :1] for name, x in draws.items()})), []
    if size * (size + sum(map(len, draws.values()))) * _CHORDS * 17 > 8 * _MOST_VALUES:
        return np.empty((size, 0, 2))
    for margin in quantity.margins:
        with np.errstate(all="ignore"):
            ends = np.argsort(np.abs(margin(draws)), axis=1)[:, : 2 * _CHORDS].reshape(-1, 2)

        def along(compute: Compute, t: Array, chord: Array, ends: Array = ends) -> Array:
            shape, (t, chord) = np.broadcast(t, chord).shape, map(np.ravel, np.broadcast_arrays(t, chord))
            a, b = ends[chord].T
            points = {k: x[:, a] if k in discrete else x[:, a] + t * (x[:, b] - x[:, a]) for k, x in draws.items()}
            return compute(points)[chord // _CHORDS, np.arange(len(t))].reshape(shape)

        # A draw may lie next to the zero, so the ends of a chord get nodes of their own.
        grid = np.tile(np.r_[0, 1e-6, 1e-3, np.linspace(0, 1, 12)[1:-1], 1 - 1e-3, 1 - 1e-6, 1], (len(ends), 1))
        if (zeros := crossings(partial(along, margin), grid)).size:
            t = finite_or(zeros, 0.5)[..., None] + [-1e-9, 1e-9]
            found.append(along(quantity.compute, t, np.arange(len(ends))[:, None, None]).reshape(size, -1, 2))
    return np.concatenate([np.empty((size, 0, 2)), *found], axis=1)
