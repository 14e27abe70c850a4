"""Layers whose elements are independent given the top, and the log density of each element by itself."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt

from bayespe.compile.pruning import Pruner
from bayespe.compile.sums import Sums, Terms
from bayespe.graph.importer import apply
from bayespe.graph.nodes import Node, constant
from bayespe.laws.joint import Points
from bayespe.layers.layer import Layer, NotALayer
from bayespe.model.blocks import Block, Tracer, summands
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array


def labelled(spec: Spec, name: str, nodes: Sequence[Node]) -> Terms:
    """With the element of the variable that each of theirs reads, or -1. Raises NotALayer if any reads two."""
    tracer = Tracer(spec, Block((name,), ()))
    for other in spec.parameters.keys() - {name}:
        tracer.labels[spec.node(other)] = np.full((*spec.shape(other), 1), -1)
    found = tracer.trace(nodes)
    if tracer.edges[0]:
        raise NotALayer
    return [(node, labels.ravel()) for node, labels in zip(nodes, found, strict=True)]


def terms_of(spec: Spec, name: str, factors: Sequence[Factor]) -> tuple[Terms, Node]:
    """The factors' terms, and the constant that those leave out."""
    nodes, left_out = [], 0.0
    for factor in factors:
        own = summands(spec, factor.logp) if factor.role == "potential" else [factor.logp] * bool(factor.logp.free)
        if own != [factor.logp]:
            left_out += np.nan_to_num(spec.evaluate(factor.logp).sum() - sum(spec.evaluate(x).sum() for x in own))
        nodes += own
    return labelled(spec, name, nodes), constant(float(left_out))


def by_element(terms: Terms, size: int, leading: int = 0) -> Node:
    """Each element's sum, and last that of the terms that read none. The nodes may have further axes in front."""

    def added(x: pt.TensorVariable, places: pt.TensorVariable) -> pt.TensorVariable:
        front = [x.shape[axis] for axis in range(leading)]
        flat = x.reshape([*front, -1], ndim=leading + 1).T * 1.0
        return pt.zeros([size + 1, *front])[places].inc(flat).T

    parts = [apply(added, node, places % (size + 1)) for node, places in terms]
    return apply(pt.add, *parts, np.zeros(size + 1))


@np.errstate(divide="ignore", invalid="ignore")  # At a point of zero density.
def shares(logs: Array, axis: int = -1) -> tuple[Array, Array]:
    """Along an axis: each term's share of the sum, and the log of the sum."""
    top = np.maximum(logs.max(axis=axis, keepdims=True), -1e300)
    terms = np.exp(logs - top)
    total = terms.sum(axis=axis, keepdims=True)
    terms /= np.maximum(total, 1e-300)
    return terms, (top + np.log(total)).squeeze(axis)


class Separate(Layer):
    """One variable's elements, or a few scalars taken together as one element."""

    def __init__(self, spec: Spec, names: Sequence[str], *, together: bool = False) -> None:
        super().__init__(spec, names)
        self.count = 1 if together else self.size
        if together:
            self.terms: Terms = [(f.logp, np.zeros(spec.evaluate(f.logp).size, int)) for f in self.factors]
            self.constant = constant(0.0)
        else:
            self.terms, self.constant = terms_of(spec, names[0], self.factors)
        nodes = Pruner(spec.evaluate).rewritten([node for node, _ in self.terms])
        pruned = [(node, places % (self.count + 1)) for node, (_, places) in zip(nodes, self.terms, strict=True)]
        self._heights_of = Sums(spec, (*self.names, *self.given), pruned, self.count + 1)
        self.cost = self._heights_of.program.cost

    def heights(self, values: Mapping[str, Array], top: Points, column: Array) -> Array:
        """``by_element`` at many points. Each column of the layer's values meets the top's point in ``column``."""
        found = self._heights_of({name: top[name][:, column] for name in self.given} | dict(values))
        return np.where(found < np.inf, found, -np.inf)

    def in_parts(self, top: Points, count: int, width: int) -> list[tuple[slice, Points]]:
        """The points in batches, of which ``width`` values for each element fit in memory."""
        step = max(1, 2**21 // (width * self.count))
        parts = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        return [(part, {name: top[name][:, part] for name in self.given}) for part in parts]
