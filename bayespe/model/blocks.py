"""Splits a model into parts that are independent in the posterior."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.elemwise import CAReduce
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayespe.graph.importer import apply
from bayespe.graph.links import compact
from bayespe.graph.nodes import MOVES, Node, constant, varying
from bayespe.graph.operations import fits, implementation, reduced_axes
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array

#: Known arrays, each with the power 1 or -1.
type Scales = tuple[tuple[Node, int], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """Free variables that share factors, with those factors."""

    names: tuple[str, ...]
    factors: tuple[Factor, ...]

    def __str__(self) -> str:
        return ", ".join(f"'{name}'" for name in self.names)


@dataclass(frozen=True, slots=True, eq=False)
class Groups:
    """Independent sets of elements that are alike, and so can be handled as one array."""

    #: For each coordinate of a group, the variable that it belongs to.
    names: tuple[str, ...]
    #: The flat position within that variable: a row for each group, a column for each coordinate.
    elements: Array
    #: Terms of the log density, each with the group of its every element, or -1 for none.
    terms: tuple[tuple[Node, Array], ...]


def components(size: int, left: Array, right: Array) -> Array:
    """The connected component of each of ``size`` items, given the two ends of each edge."""
    edges = sparse.coo_array((np.ones(len(left), bool), (left, right)), shape=(size, size))
    return connected_components(edges, directed=False)[1]


def find_blocks(spec: Spec) -> list[Block]:
    sets = [{name} for name in spec.parameters]
    for factor in spec.factors:
        if joined := [names for names in sets if names & factor.variables]:
            sets = [names for names in sets if names not in joined] + [set().union(*joined)]
    blocks = [
        Block(tuple(n for n in spec.parameters if n in names), tuple(f for f in spec.factors if f.variables & names))
        for names in sets
    ]
    return sorted(blocks, key=lambda block: list(spec.parameters).index(block.names[0]))


def one_group(spec: Spec, block: Block) -> Groups:
    names = tuple(name for name in block.names for _ in range(spec.size(name)))
    elements = np.concatenate([np.arange(spec.size(name)) for name in block.names])
    terms = tuple((f.logp, np.broadcast_to(0, spec.evaluate.size(f.logp))) for f in block.factors)
    return Groups(names, elements[None], terms)


def find_groups(spec: Spec, block: Block) -> list[Groups]:
    """Split a block further, element by element."""
    whole = one_group(spec, block)
    scalars = len(whole.names) == len(block.names)
    if scalars or any(spec.parameters[name].constraint for name in block.names):
        return [whole]
    terms = [term for factor in block.factors for term in summands(spec, factor.logp)]
    tracer = Tracer(spec, block)
    labels = tracer.trace(terms)
    group = components(len(whole.names), *(np.concatenate([np.zeros(0, int), *ends]) for ends in tracer.edges))
    if not group.any():
        return [whole]
    variable = np.repeat(np.arange(len(block.names)), [spec.size(name) for name in block.names])
    counts = np.zeros((group.max() + 1, len(block.names)), int)
    np.add.at(counts, (group, variable), 1)
    signatures, kind = np.unique(counts, axis=0, return_inverse=True)
    order, found = np.argsort(group, kind="stable"), []
    for number, signature in enumerate(signatures):
        members = order[kind[group[order]] == number].reshape(-1, signature.sum())
        row = np.full(len(group) + 1, -1)
        row[members] = np.arange(len(members))[:, None]
        names = tuple(whole.names[member] for member in members[0])
        placed = [(term, row[label].ravel()) for term, label in zip(terms, labels, strict=True)]
        found.append(Groups(names, whole.elements[0][members], tuple(pair for pair in placed if pair[1].max() >= 0)))
    return found


def summands(spec: Spec, node: Node) -> list[Node]:
    """Arrays whose elements add up to the sum of the node's, less a constant: a Potential often sums its own terms."""
    return [
        reduce(lambda x, scale: apply(pt.mul if scale[1] > 0 else pt.true_div, x, scale[0]), scales, term)
        for term, scales in scaled_summands(spec, node, fully=False)
    ]


def scaled_summands(spec: Spec, node: Node, scales: Scales = (), *, fully: bool) -> Iterator[tuple[Node, Scales]]:
    """The same, each with the known arrays that scale it.

    It stops where no Sum lies beneath. ``fully`` goes on, and also past the checks on a distribution's arguments.
    """
    kind, shape, args = node.kind, spec.evaluate.shape, node.args
    if not node.free or 0 in shape(node):
        return
    free, parts = [arg for arg in args if arg.free], []
    if kind in ("add", "sub", "neg") and all(shape(arg) == shape(node) for arg in free):
        last = scales if kind == "add" else (*scales, (constant(-1.0), 1))
        parts = [*((arg, scales) for arg in args[:-1]), (args[-1], last)]
    elif len(args) == 2 and len(free) == 1 and (kind == "mul" or (kind == "truediv" and args[0].free)):
        parts = [(free[0], (*scales, (args[args[0] is free[0]], 1 if kind == "mul" else -1)))]
    elif kind in ("Sum", "DimShuffle", "Join") and all(np.prod(shape(scale)) == 1 for scale, _ in scales):
        parts = [(arg, scales) for arg in free]
    elif (kind == "Alloc" or (kind == "Check" and fully)) and np.prod(shape(args[0])) == np.prod(shape(node)):
        parts = [(args[0], scales)]
    if not parts or not (fully or any(step.kind == "Sum" for step in varying([node]))):
        yield node, scales
        return
    for arg, further in parts:
        yield from scaled_summands(spec, arg, further, fully=fully)


class Tracer:
    """Labels each array element with one coordinate that it depends on, and joins coordinates that meet."""

    def __init__(self, spec: Spec, block: Block) -> None:
        self.evaluate, self.names = spec.evaluate, frozenset(block.names)
        self.edges: tuple[list[Array], list[Array]] = ([], [])
        self.labels: dict[Node, Array] = {}
        first = 0
        for name in block.names:
            self.labels[spec.node(name)] = first + np.arange(spec.size(name)).reshape(*spec.shape(name), 1)
            first += spec.size(name)

    def trace(self, terms: Sequence[Node]) -> list[Array]:
        for node in varying(terms):
            if node not in self.labels:
                self.labels[node] = np.broadcast_to(self._label(node), (*self.evaluate.shape(node), 1))
        return [self.labels[term] for term in terms]

    def _label(self, node: Node) -> Array:
        if not node.free & self.names:  # Other variables are held fixed, at any value.
            return np.full(1, -1)
        labels = [self.labels[arg] for arg in node.args if arg.free]
        if node.elementwise:
            return reduce(self._join, labels)
        if node.kind == "Check":
            shape = self.evaluate.shape(node)
            return reduce(self._join, [x if fits(x.shape[:-1], shape) else self._collapse(x) for x in labels])
        if isinstance(node.op, CAReduce):
            return self._collapse(labels[0], reduced_axes(node))
        if node.kind in MOVES and getattr(node.op, "set_instead_of_inc", True):
            count = MOVES[node.kind] or len(node.args)
            rest = [self.evaluate(arg) for arg in node.args[count:]]
            if not any(arg.free for arg in node.args[count:]) and all(x.shape[-1] == 1 for x in rest):
                moved = [self.labels.get(arg, np.full((*self.evaluate.shape(arg), 1), -1)) for arg in node.args[:count]]
                return implementation(replace(node, dtype="int64"))(*moved, *rest)
        table_is_known = not node.args[0].free or labels[0].max(initial=-1) < 0
        others = [self.labels[arg] for arg in node.args[1:] if arg.free]
        if node.kind == "SearchsortedOp" and table_is_known and others:
            return others[0]
        if (
            node.kind == "AdvancedSubtensor"
            and table_is_known
            and others
            and all(type(x) is int for x in node.op.idx_list)
        ):
            picked = reduce(self._join, others)  # The table's further axes follow those of the indices.
            further = node.args[0].ndim - len(node.op.idx_list)
            return picked.reshape(*picked.shape[:-1], *[1] * (further + 1))
        if node.kind == "SolveTriangular" and node.ndim > 1 and getattr(node.op, "core_op", node.op).b_ndim == 1:
            cores = [(arg, (arg.ndim - 2, arg.ndim - 1)[place:]) for place, arg in enumerate(node.args) if arg.free]
            return reduce(self._join, [self._collapse(self.labels[arg], axes) for arg, axes in cores])[..., None, :]
        return reduce(self._join, map(self._collapse, labels))

    def _join(self, a: Array, b: Array) -> Array:
        shape, (a, b) = np.broadcast_shapes(a.shape, b.shape), np.broadcast_arrays(compact(a), compact(b))
        if (meet := (a != b) & (a >= 0) & (b >= 0)).any():
            self.edges[0].append(a[meet])
            self.edges[1].append(b[meet])
        return np.broadcast_to(np.maximum(a, b), shape)

    def _collapse(self, labels: Array, axes: tuple[int, ...] | None = None) -> Array:
        axes = tuple(range(labels.ndim - 1)) if axes is None else axes
        top = labels.max(axis=axes, keepdims=True, initial=-1)
        self._join(labels, top)
        return top.squeeze(axes)
