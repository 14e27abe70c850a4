"""The kernel density estimate."""

import numpy as np
import scipy

from bayespe.numbers import Array


def kernel_density(counts: Array, width: float) -> Array:
    """Counts in even bins, smoothed along the last axis over ``width`` bins. No mass leaks past the outer bins."""
    both = counts * 1.0, np.ones(counts.shape[-1])
    smooth, cover = (scipy.ndimage.gaussian_filter1d(x, width, mode="constant") for x in both)
    return smooth / cover
