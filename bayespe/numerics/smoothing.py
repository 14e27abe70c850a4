"""The kernel density estimate."""

import numpy as np
import scipy

from bayespe.numbers import Array

_BINS = 512


def kernel_density(counts: Array, width: float | Array) -> Array:
    """Counts in even bins, smoothed along the last axis over ``width`` bins. No mass leaks past the outer bins."""
    length = counts.shape[-1]
    size = scipy.fft.next_fast_len(length + int(5 * np.max(width)) + 1, real=True)
    kernel = scipy.fft.rfft(np.exp(-0.5 * (scipy.fft.fftfreq(size, 1 / size) / width) ** 2))
    smooth, cover = (scipy.fft.irfft(scipy.fft.rfft(x, size) * kernel, size) for x in (counts, np.ones(length)))
    return np.maximum(smooth[..., :length], 0) / cover[..., :length]


def peaks(values: Array, weights: Array | None, ends: Array, bandwidth: Array) -> tuple[Array, Array]:
    """Where each element's kernel density is highest between its ends, for values by element, run and draw.

    The error covers the spread over the runs and the change with the bandwidth.
    """
    size, runs, _ = values.shape
    step = np.diff(ends) / _BINS
    place = np.clip((values - ends[:, :1, None]) / step[..., None] + 1, 0, _BINS + 1).astype(int)
    place += (_BINS + 2) * np.arange(size * runs).reshape(size, runs, 1)
    heavy = None if weights is None else np.broadcast_to(weights, values.shape).ravel()
    counts = np.bincount(place.ravel(), heavy, size * runs * (_BINS + 2)).reshape(size, runs, -1)[..., 1:-1]
    width = np.minimum(bandwidth[:, None] / step, _BINS / 4)[..., None]
    each, wider = kernel_density(counts, width), kernel_density(counts.sum(axis=1, keepdims=True), 1.5 * width)
    value, wider, each = (
        ends[:, :1] + step * (x.argmax(axis=2) + 0.5) for x in (each.sum(axis=1, keepdims=True), wider, each)
    )
    scatter = ((each - value) ** 2).mean(axis=1) / runs
    return value[:, 0], np.sqrt(scatter + (wider - value)[:, 0] ** 2 + (bandwidth / 3) ** 2)
