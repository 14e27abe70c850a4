"""The one compiled function: log density and gradient, in the form that nutpie calls.

Data, constants and the sampler's frame reach it through a table of addresses, so it serves other data too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from bayespe.compile.by_pytensor import ByPyTensor
from bayespe.compile.native.expressions import Unlisted
from bayespe.compile.native.machine import Native, evaluated
from bayespe.compile.unconstrained import Unconstrained
from bayespe.graph.nodes import varying
from bayespe.numbers import Array


class Compiled:
    """The compiled density of one model and its data. Raises NoGradient if there is none."""

    def __init__(self, space: Unconstrained) -> None:
        self.space, self.dim = space, space.dim
        self.machine: Native | ByPyTensor
        try:
            self.machine = Native(space)
        except Unlisted:
            self.machine = ByPyTensor(space)
        nodes = varying([*space.logps, *space.jacobians])
        given = {arg for node in nodes for arg in node.args if not arg.free}
        factored = [space.evaluate.shape(node) for node in nodes if node.kind in ("Cholesky", "MatrixInverse")]
        #: Roughly the array elements that one evaluation touches.
        self.cost = self.dim + sum(space.evaluate(node).size for node in given)
        self.cost += sum(prod(shape) * shape[-1] // 2 for shape in factored)
        self._watch: Callable[[], None] = lambda: None
        self._plain = {
            jacobian: self.machine.table(np.zeros(self.dim), np.ones(self.dim), jacobian) for jacobian in (True, False)
        }

    @contextmanager
    def watched(self, watch: Callable[[], None]) -> Iterator[None]:
        """Calls a function before each evaluation, which may end a search by raising."""
        before, self._watch = self._watch, watch
        try:
            yield
        finally:
            self._watch = before

    def __call__(self, u: Array, jacobian: bool = True) -> tuple[Array, Array]:
        """The log density and its gradient at each row. Where the density is not a number it is -inf."""
        self._watch()
        value, slope = evaluated(self.machine.density, self._plain[jacobian][0], u, self.dim, self.cost)
        lost = ~np.isfinite(value)
        value[lost], slope[lost] = -np.inf, np.nan
        return value, slope
