"""Makes the Table that suits a line."""

import numpy as np

from bayespe.numerics.continuous import ContinuousTable
from bayespe.numerics.discrete import DiscreteTable
from bayespe.numerics.line import Line
from bayespe.numerics.table import Table


@np.errstate(all="ignore")
def tabulate(line: Line, tolerance: float = 1e-11) -> Table:
    return (DiscreteTable if line.discrete else ContinuousTable)(line, tolerance)
