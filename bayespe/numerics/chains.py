"""Diagnostics of Markov chains, for arrays of shape (quantity, chain, draw).

The estimators are ArviZ's (Vehtari and others 2021, Bayesian Analysis 16), which loops over quantities in Python;
a fit needs hundreds of them, and a validation thousands. The tests hold the two together.
"""

import numpy as np
from scipy import fft, special

from bayespe.numbers import Array


def halves(draws: Array) -> Array:
    """Each chain cut in two, so that a drift counts as disagreement."""
    length = draws.shape[-1] // 2
    return np.concatenate([draws[..., :length], draws[..., draws.shape[-1] - length :]], axis=-2)


def normal_scores(draws: Array) -> Array:
    """The draws replaced by the Normal quantiles of their ranks; ties share their mean rank."""
    flat = draws.reshape(len(draws), -1)
    count = flat.shape[1]
    order = np.argsort(flat, axis=1)
    rises = np.diff(np.take_along_axis(flat, order, axis=1), axis=1) != 0
    places, edge = np.arange(count), np.ones((len(flat), 1), bool)
    first = np.maximum.accumulate(np.where(np.hstack([edge, rises]), places, 0), axis=1)
    last = np.minimum.accumulate(np.where(np.hstack([rises, edge]), places, count)[:, ::-1], axis=1)[:, ::-1]
    quantiles = special.ndtri((np.arange(2 * count - 1) / 2 + 0.625) / (count + 0.25))
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, quantiles[first + last], axis=1)
    return scores.reshape(draws.shape)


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
    draws = halves(draws)
    chains, length = draws.shape[-2:]
    means = draws.mean(axis=-1, keepdims=True)
    centred = draws - means
    centred /= np.maximum(scale := np.abs(centred).max(axis=(-1, -2), keepdims=True), 1e-300)
    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(centred.astype(np.float32), size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=-2)
    covariance = fft.irfft(power, size)[..., :length].astype(float) / length
    within = covariance[..., :1] * length / (length - 1)
    total = covariance[..., :1] + (means / np.maximum(scale, 1e-150)).var(axis=-2, ddof=1)
    correlation = 1 - (within - covariance) / total
    correlation[..., 0] = 1
    pairs = correlation[..., : length // 2 * 2].reshape(*correlation.shape[:-1], -1, 2).sum(axis=-1)
    pairs = np.maximum(np.minimum.accumulate(pairs, axis=-1), 0)
    time = np.maximum(2 * pairs.sum(axis=-1) - 1, 1 / np.log10(chains * length))
    return np.where(np.isnan(time), 1.0, time), 2 * (pairs > 0).sum(axis=-1)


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
