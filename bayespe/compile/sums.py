"""Terms of a log density, added up by label at many points: in NumPy at first, and as machine code once that pays."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from bayespe.compile.native.expressions import Unlisted
from bayespe.compile.native.machine import NativeSums
from bayespe.graph.evaluate import Values
from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node, substitute, varying, with_args
from bayespe.graph.operations import GAMMALN_LIMIT
from bayespe.model.spec import Spec
from bayespe.numbers import Array

#: Arrays, each with the sum that each of its elements goes to, or -1 for none.
type Terms = Sequence[tuple[Node, Array]]

#: In array elements: what NumPy takes for the smallest batch, and for as long as compiling does.
_CALL, _COMPILING = 10**5, 10**7
#: So far below the best of a batch, two ways to round may part.
_FAR_BELOW = 1e3


class Sums:
    """Values have a row for each element of the named variables, and a column for each point."""

    def __init__(self, spec: Spec, names: Sequence[str], terms: Terms, count: int) -> None:
        self.spec, self.names, self.terms, self.count = spec, names, terms, count
        self.program = spec.program([node for node, _ in terms])
        #: The work that is left to NumPy.
        self._patience: float = _COMPILING if spec.batch == 1 else np.inf
        self._native: NativeSums | None = None

    def hasten(self) -> None:
        """Compile after the next batch, as many more are sure to come."""
        self._patience -= _COMPILING

    def __call__(self, values: Values, data_sets: Array | None = None) -> Array:
        """A row for each sum."""
        widths = {values[name].shape[1] for name in self.names}
        if len(widths) > 1:  # NumPy computes only once what the points share.
            return self._by_numpy(values, data_sets)
        if self._native is not None:
            return self._native(values)
        found = self._by_numpy(values, data_sets)
        self._patience -= _CALL + max(widths) * self.program.cost
        if self._patience < 0 and np.isfinite(found).all(axis=0).sum() > 1:
            self._patience = np.inf
            with suppress(Unlisted):
                native = self._compiled()
                # The sampler's code comes from the same compiler, so NumPy has to vouch for this.
                self._native = native if _agree(native(values), found) else None
        return found

    def _compiled(self) -> NativeSums:
        nodes, labels = zip(*self.terms, strict=True)
        limited = {x: with_args(x, [apply(_limited, x.args[0])]) for x in varying(nodes) if x.kind == "gammaln"}
        terms = list(zip(substitute(nodes, limited), labels, strict=True))
        return NativeSums(self.spec.evaluate, {name: self.spec.node(name) for name in self.names}, terms, self.count)

    def _by_numpy(self, values: Values, data_sets: Array | None) -> Array:
        spec = self.spec
        shaped = {
            name: x.reshape(*spec.shape(name), -1).astype(spec.node(name).dtype, copy=False)
            for name, x in values.items()
        }
        return self.program.map(shaped, data_sets, self._added)[0]

    @cached_property
    def _adders(self) -> list[slice | sparse.csr_array]:
        """For each term the sums that it goes to, if that is one sum or each in turn; or else a matrix."""
        found: list[slice | sparse.csr_array] = []
        for _, labels in self.terms:
            if len(labels) and (labels.min() == labels.max() >= 0 or np.array_equal(labels, np.arange(len(labels)))):
                found.append(slice(labels[0], labels[-1] + 1))
            else:
                own = np.flatnonzero(labels >= 0)
                found.append(sparse.csr_array((np.ones(len(own)), (labels[own], own)), (self.count, len(labels))))
        return found

    def _added(self, outputs: list[Array]) -> list[Array]:
        total = np.zeros((self.count, max((x.shape[-1] for x in outputs), default=1)))
        for adder, x in zip(self._adders, (x.reshape(-1, x.shape[-1]) for x in outputs), strict=True):
            if isinstance(adder, slice):
                total[adder] += x if len(x) == adder.stop - adder.start else x.sum(axis=0)
            else:
                total += adder @ x
        return [total]


def _limited(x: pt.TensorVariable) -> pt.TensorVariable:
    """The argument of gammaln, as NumPy's version of a graph takes it."""
    return pt.switch(x > GAMMALN_LIMIT, np.nan, x)


@np.errstate(all="ignore")
def _agree(found: Array, expected: Array) -> bool:
    found, expected = (np.where(np.isfinite(x), x, -np.inf) for x in (found, expected))
    matters = np.maximum(found, expected) > expected.max(axis=1, keepdims=True) - _FAR_BELOW
    return np.allclose(found[matters], expected[matters], rtol=1e-11, atol=1e-9)
