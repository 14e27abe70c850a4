"""The kernel density estimate."""

import numpy as np
import scipy

from bayespe.numbers import Array


def kernel_density(counts: Array, width: float) -> Array:
    """Counts in even bins, smoothed along the last axis over ``width`` bins. No mass leaks past the outer bins."""
    length, reach = counts.shape[-1], int(4 * width + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / width) ** 2)
    size = scipy.fft.next_fast_len(length + 2 * reach, real=True)
    both = np.vstack([counts.reshape(-1, length), np.ones(length)])
    # The kernel is hundreds of bins wide, and a summary smooths once for each element.
    smooth = scipy.fft.irfft(scipy.fft.rfft(both, size) * scipy.fft.rfft(kernel, size), size)[:, reach : reach + length]
    return (np.maximum(smooth[:-1], 0) / smooth[-1]).reshape(counts.shape)
