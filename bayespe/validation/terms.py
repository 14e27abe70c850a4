"""Turns functions of the draws that should have mean zero into tests of location, spread and dependence.

Arrays have the shape (coordinate, chain, draw). Every term is positive where draws are too high or too wide.
"""

import numpy as np

from bayespe.numbers import Array
from bayespe.validation.moments import Checks, spaced, zero_mean

#: Standard scores are cut here wherever a few far draws must not decide a variance.
FARTHEST = 4.0
_MOST_PAIRS = 12


def centre_and_scale(x: Array) -> tuple[Array, Array]:
    """The median, and an sd that heavy tails do not inflate, ready to broadcast."""
    flat = x.reshape(len(x), -1)
    ordered = np.sort(flat[:, spaced(flat.shape[1], 500)], axis=1)
    low, centre, high = ordered[:, (np.array([0.16, 0.5, 0.84]) * ordered.shape[1]).astype(int)].T
    scale = np.where(high > low, (high - low) / 2, ordered.std(axis=1))
    return centre[:, None, None], np.where(scale > 0, scale, 1.0)[:, None, None]


def standard_scores(x: Array) -> Array:
    centre, scale = centre_and_scale(x)
    return (x - centre) / scale


def own_checks(
    kinds: tuple[str, str], coordinates: Array, z: Array, location: Array, spread: Array, pull: Array | None = None
) -> Checks:
    """Faults are sized as tilts along ``z`` or its square, in which all else follows the coordinate.

    Moving or stretching the coordinate alone is easier to see. Given minus its gradient, ``pull``, the fault that was
    seen is sized as the smaller of the two.
    """
    z, found = z.reshape(len(z), -1).clip(-FARTHEST, FARTHEST), []
    z, count = z - z.mean(axis=1, keepdims=True), z.shape[1]
    variance = np.vecdot(z, z) / count
    square = z * z - variance[:, None]
    moves = np.sqrt(variance), np.vecdot(square, square) / count / (2 * variance)
    for power, (kind, term, tilt, move) in enumerate(zip(kinds, (location, spread), (z, square), moves, strict=True)):
        (mean, error, p), flat = zero_mean(term), term.reshape(z.shape)
        fault = move * count / np.abs(np.vecdot(flat, tilt))
        least = fault = np.where(fault > 0, fault, np.inf)
        if pull is not None:
            alone = count / np.abs(np.vecdot(flat, pull.reshape(z.shape) * z**power - power))
            least = np.fmin(fault, alone if power else alone / move)
        found.append(Checks.of(kind, coordinates, mean * least, 0, p, unit=error * fault))
    return Checks.join(found)


def pair_checks(coordinates: Array, location: Array, partners: Array, z: Array) -> Checks:
    """That no partner, of standard score ``z``, predicts a coordinate's term of location.

    Only the pairs that look worst are tested, and their p-values allow for that choice.
    """
    flat, bounded = location.reshape(len(location), -1), np.tanh(z / 2).reshape(len(z), -1)
    distinct = coordinates[:, None] != partners
    crude = np.nan_to_num(np.abs(flat @ bounded.T) / np.sqrt(flat**2 @ bounded.T**2)) * distinct
    if not (count := min(_MOST_PAIRS, distinct.sum())):
        return Checks.join([])
    own, other = np.unravel_index(np.argpartition(distinct * -1.0 - crude, count - 1, axis=None)[:count], crude.shape)
    mean, _, p = zero_mean((flat[own] * bounded[other]).reshape(-1, *z.shape[1:]))
    return Checks.of("pair", coordinates[own], mean, 0, p * distinct.sum() / count, partners[other])
