"""The kernel density estimate."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from bayespe.numbers import Array


def kernel_density(counts: Array, width: float) -> Array:
    """Counts in even bins, smoothed along the last axis over ``width`` bins. No mass leaks past the outer bins."""
    smooth, cover = (gaussian_filter1d(x * 1.0, width, mode="constant") for x in (counts, np.ones(counts.shape[-1])))
    return smooth / cover
