"""Diagnostics of Markov chains, for arrays of shape (quantity, chain, draw).

The estimators are ArviZ's (Vehtari and others 2021, Bayesian Analysis 16), which loops over quantities in Python;
a fit needs hundreds of them, and a validation thousands. The tests hold the two together.
"""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, special

from bayespe.numbers import Array

_FEW_LAGS = 24


def halves(draws: Array) -> Array:
    """Each chain cut in two, so that a drift counts as disagreement."""
    length = draws.shape[-1] // 2
    if 2 * length == draws.shape[-1]:
        return draws.reshape(*draws.shape[:-2], 2 * draws.shape[-2], length)
    return np.concatenate([draws[..., :length], draws[..., draws.shape[-1] - length :]], axis=-2)


def normal_scores(draws: Array) -> Array:
    order = np.argsort(flat := draws.reshape(len(draws), -1), axis=1)
    return scores_of_sorted(np.take_along_axis(flat, order, axis=1), order).reshape(draws.shape)


def scores_of_sorted(ordered: Array, order: Array) -> Array:
    """From rows that ``order`` has sorted, the Normal quantiles of their ranks in place. Ties share their mean rank."""
    rows, count = ordered.shape
    begins = np.ones(ordered.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=begins[:, 1:])
    first = np.flatnonzero(begins)
    lengths, starts = np.diff(first, append=begins.size), np.arange(rows) * count
    twice = 2 * (first - np.repeat(starts, begins.sum(axis=1))) + lengths - 1
    scores = np.empty(ordered.size, np.float32)
    scores[(order + starts[:, None]).ravel()] = np.repeat(_half_rank_scores(count)[twice], lengths)
    return scores.reshape(ordered.shape)


@lru_cache(maxsize=4)
def _half_rank_scores(count: int) -> Array:
    return special.ndtri((np.arange(2 * count - 1) / 2 + 0.625) / (count + 0.25)).astype(np.float32)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")  # Draws may be constant or infinite.
def rhat(draws: Array) -> Array:
    """Split R-hat. It is NaN for a constant."""
    draws = halves(draws)
    length = draws.shape[-1]
    between, within = draws.mean(axis=-1).var(axis=-1, ddof=1), draws.var(axis=-1, ddof=1).mean(axis=-1)
    return np.sqrt((length - 1) / length + between / within)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")  # Draws may be constant or infinite.
def autocorrelation_time(draws: Array) -> tuple[Array, Array]:
    """Draws per effective draw, by Geyer's initial monotone sequence, and the number of lags that went into it."""
    shape, draws = draws.shape[:-2], halves(draws.reshape(-1, *draws.shape[-2:]))
    chains, length = draws.shape[-2:]
    means = draws.mean(axis=-1, keepdims=True, dtype=np.float32 if draws.dtype.itemsize <= 4 else float)
    scale = np.maximum(1.0 * draws.max(axis=(1, 2), keepdims=True) - draws.min(axis=(1, 2), keepdims=True), 1e-300)
    scale, centred = np.where(scale > 1e-300, scale, 1), np.zeros((len(draws), chains, length + _FEW_LAGS), np.float32)
    np.multiply(draws - means, (1 / scale).astype(means.dtype), out=centred[..., :length])
    between = (means / scale).var(axis=1, ddof=1)
    # Most sequences end within a few lags, which cost less than a transform does.
    flat = centred.reshape(len(draws), chains * (length + _FEW_LAGS))
    lagged = sliding_window_view(flat, flat.shape[1] - _FEW_LAGS + 1, axis=1)[:, :length]
    time, lags = _geyer(np.vecdot(lagged, lagged[:, :1]) / chains, between, length)
    if len(longer := np.flatnonzero(lags == _FEW_LAGS)):
        spectrum = fft.rfft(centred[longer, :, :length], size := fft.next_fast_len(2 * length, real=True))
        sums = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), size)[:, :length]
        time[longer], lags[longer] = _geyer(sums, between[longer], length)
    time = np.maximum(time, 1 / np.log10(chains * length))
    return np.where(np.isnan(time), 1.0, time).reshape(shape), lags.reshape(shape)


def _geyer(sums: Array, between: Array, length: int) -> tuple[Array, Array]:
    """From a chain's sum of products at each lag, and the variance between the chains' means."""
    covariance = sums.astype(float) / length
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / (covariance[:, :1] + between)
    correlation[:, 0] = 1
    pairs = np.maximum(np.minimum.accumulate(correlation[:, :-1:2] + correlation[:, 1::2], axis=1), 0)
    return 2 * pairs.sum(axis=1) - 1, 2 * (pairs > 0).sum(axis=1)


def effective_size(draws: Array) -> Array:
    return draws.shape[-1] * draws.shape[-2] / autocorrelation_time(draws)[0]


def standard_error(draws: Array) -> Array:
    """The Monte Carlo standard error of each mean."""
    return draws.std(axis=(-1, -2)) / np.sqrt(effective_size(draws))


def cautious_error(draws: Array) -> Array:
    """The standard error, and what two more draws like the most extreme would change.

    A mean that rests on a few draws has a variance that is too small just when they were too few.
    """
    mean, count = draws.mean(axis=(-1, -2)), draws.shape[-1] * draws.shape[-2]
    farthest = np.maximum(draws.max(axis=(-1, -2)) - mean, mean - draws.min(axis=(-1, -2)))
    return np.hypot(standard_error(draws), 2 * farthest / count)


@np.errstate(all="ignore")
def tail_shape(draws: Array) -> Array:
    """The Pareto shape of the heavier tail (Zhang and Stephens 2009). Moments from order 1 / shape are infinite."""
    flat = draws.reshape(len(draws), -1)
    count = int(min(0.2 * flat.shape[1], 3 * np.sqrt(flat.shape[1])))
    if count < 5:
        return np.zeros(len(flat))
    flat = np.sort(flat, axis=1)
    excess = np.stack([flat[:, -count:] - flat[:, -count - 1, None], flat[:, count, None] - flat[:, count - 1 :: -1]])
    grid = 1 - np.sqrt(20 / (np.arange(20) + 0.5))
    slopes = 1 / excess[..., -1:] + grid / (3 * excess[..., (count + 2) // 4 - 1, None])
    # These only weigh the slopes, for which single precision will do. They are most of the cost of a mean.
    top = excess[..., -1:]
    scaled = (slopes * top).clip(-1e37).astype(np.float32)[..., None] * (excess / top).astype(np.float32)[..., None, :]
    shapes = np.log1p(-scaled).mean(axis=-1).astype(float)
    weights = special.softmax(count * (np.log(-slopes / shapes) - shapes - 1), axis=-1)
    shape = np.log1p(-(weights * slopes).sum(axis=-1, keepdims=True) * excess).mean(axis=-1)
    # Many ties mean a discrete quantity, or one that is mostly constant, to which the fit does not apply.
    tied = (np.diff(excess) > 1e-5 * (excess[..., 1:] + 1e-3 * excess[..., count // 2, None])).mean(axis=-1) < 0.2
    short = excess[..., -1] < 0.5 * flat.std(axis=1)
    return np.where(tied | short | np.isnan(shape), 0.0, shape).max(axis=0)
