"""Makes the DensityTable that suits a line."""

import numpy as np

from bayespe.numerics.integrate.continuous import ContinuousTable
from bayespe.numerics.integrate.density_table import DensityTable
from bayespe.numerics.integrate.discrete import DiscreteTable
from bayespe.numerics.line import Line


@np.errstate(all="ignore")
def tabulate(line: Line, tolerance: float = 1e-11) -> DensityTable:
    return (DiscreteTable if line.discrete else ContinuousTable)(line, tolerance)
