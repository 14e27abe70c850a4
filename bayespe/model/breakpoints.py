"""Values of each variable at which the density may do something that no coarse scan would see."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from bayespe.graph.evaluate import Evaluator
from bayespe.graph.fallback import inner_calls
from bayespe.graph.links import Link, Linker
from bayespe.graph.nodes import MOVES, Node, is_number, uncovered, varying, walk
from bayespe.graph.operations import is_listed
from bayespe.graph.signs import is_positive
from bayespe.model.nonlinear import nonlinear_variables, prior_grid
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.numerics.line import distinct

_MOST_SPOTS, _MOST_NONLINEAR_SPOTS, _MOST_KINKS = 48, 512, 1024
_JOINS = {"ge", "gt", "le", "lt", "maximum", "minimum"}
_JUMPS = {"floor", "ceil", "sign", "roundhalftoeven", "roundhalfawayfromzero", "trunc", "intdiv", "Argmax"}
_NEVER_LEVEL = {"Free", "add", "sub", "neg", "mul", "exp", "Dot", *MOVES}


@dataclass(frozen=True, slots=True, eq=False)
class Breakpoints:
    """Tables with a row for each element and data set, padded with NaN."""

    #: Where a narrow mode may sit: the centres of priors and of their components, the data, and for a
    #: parameter that enters non-linearly, all of its prior.
    spots: Mapping[str, Array]
    #: Where the density may have a corner or a step.
    kinks: Mapping[str, Array]


#: Quadrature, the sampler's start and the MAP all ask for the same ones.
_FOUND = WeakKeyDictionary[Evaluator, dict[tuple[frozenset[str], tuple[Factor, ...]], Breakpoints]]()


def find_breakpoints(spec: Spec, names: Collection[str], factors: Sequence[Factor]) -> Breakpoints:
    known, key = _FOUND.setdefault(spec.evaluate, {}), (frozenset(names), tuple(factors))
    if key not in known:
        known[key] = _breakpoints(spec, names, factors)
    return known[key]


def _breakpoints(spec: Spec, names: Collection[str], factors: Sequence[Factor]) -> Breakpoints:
    linker = Linker(spec.evaluate)
    spots: dict[str, list[Array]] = defaultdict(list)
    kinks: dict[str, list[Array]] = defaultdict(list)
    nonlinear = nonlinear_variables(spec, factors).intersection(names)
    for name in nonlinear:
        spots[name].append(prior_grid(spec, name))

    def record(found: dict[str, list[Array]], link: Link, most: int) -> None:
        if len(link.terms) == 1 and link.direct and link.terms[0].atom.payload in names:
            name = link.terms[0].atom.payload
            found[name].append(_roots(link, spec.size(name), spec.batch, most))

    for node in _shaping(factors):
        args = node.args
        if node.kind in ("add", "sub") and len(node.free) == 1 and _is_simple(node):
            record(spots, linker.affine(node), _MOST_NONLINEAR_SPOTS if node.free <= nonlinear else _MOST_SPOTS)
        elif node.kind in ("abs", "sign"):
            record(kinks, linker.affine(args[0]), _MOST_KINKS)
        elif node.kind in _JOINS and len(args) == 2 and _is_simple(node):
            record(kinks, linker.affine(args[0]) - linker.affine(args[1]), _MOST_KINKS)
        elif node.kind == "SearchsortedOp" and not args[0].free:
            knots = spec.evaluate(args[0]).reshape(-1, *[1] * (args[1].ndim + 1))
            x = args[1].args[0] if args[1].kind == "clip" else args[1]
            record(kinks, linker.affine(x) - Link.known(knots), _MOST_KINKS)
    for name in names:
        own = linker(spec.parameters[name].node)
        for centre in spec.parameters[name].centres:
            values = spec.evaluate(centre)
            if values.ndim > len(own.shape) + 1:  # mixture components along the last axis
                values = np.moveaxis(values, -2, 0)
            record(spots, own - Link.known(values), _MOST_SPOTS)
    tables = [{name: _merged(found[name], spec.size(name) * spec.batch) for name in names} for found in (spots, kinks)]
    return Breakpoints(*tables)


def _is_simple(node: Node) -> bool:
    """Whether the node could be affine, judged without touching any data."""
    return all(not step.elementwise or step.kind in ("add", "sub", "mul", "neg", "truediv", "cast", "second")
               for step in varying(node.args))  # fmt: skip


def _roots(link: Link, size: int, batch: int, most: int) -> Array:
    """The values at which the link is zero, thinned evenly to ``most`` for each element."""
    term = link.terms[0]
    with np.errstate(all="ignore"):  # A coefficient of zero gives no root.
        roots = -link.offset / term.coef
    rows, roots = map(np.ravel, np.broadcast_arrays(term.index * batch + np.arange(batch), roots))
    rows, roots = rows[np.isfinite(roots)], roots[np.isfinite(roots)]
    order = np.lexsort((roots, rows))
    counts = np.bincount(rows, minlength=size * batch)[:, None]
    width = min(most, int(counts.max(initial=0)))
    ranks = np.where(counts > width, np.arange(width) * (counts - 1) // max(width - 1, 1), np.arange(width))
    places = np.where(ranks < counts, np.cumsum(counts)[:, None] - counts + ranks, -1)
    return np.append(roots[order], np.nan)[places]


def _merged(tables: list[Array], rows: int) -> Array:
    return distinct(np.concatenate([np.empty((rows, 0)), *tables], axis=1))


def switches(factors: Sequence[Factor]) -> list[Node]:
    """The nodes whose change marks a possible jump in the density: truths or whole numbers that enter a wider type."""
    nodes = varying(factor.logp for factor in factors)
    arithmetic = [node for node in nodes if node.elementwise and node.dtype != "bool"]
    entering = [
        arg for node in arithmetic for arg in node.args if arg.free and arg.dtype not in ("float64", node.dtype)
    ]
    found = dict.fromkeys([*entering, *(node for node in nodes if node.kind in _JUMPS)])
    return [node for node in found if not _holds_by_chance(node)]


def _holds_by_chance(node: Node) -> bool:
    """Whether a truth needs a linear predictor, or its exponential, to hit one value exactly."""
    node = uncovered(node)
    if node.dtype == "bool" and node.kind in ("and", "mul"):
        return any(map(_holds_by_chance, node.args))
    below = varying(node.args) if node.kind == "eq" and len([arg for arg in node.args if arg.free]) == 1 else []
    return bool(below) and all(x.dtype == "float64" and x.kind in _NEVER_LEVEL for x in below)


def may_hide_a_jump(factors: Sequence[Factor]) -> bool:
    """Whether the density has an operation that we cannot see into, and that makes or takes a choice."""

    def chooses(node: Node) -> bool:
        made = (x for call in inner_calls(node.op) for x in call.outputs)
        return any(arg.free and arg.dtype != "float64" for arg in node.args) or any(
            getattr(x.type, "dtype", "") == "bool" for x in made
        )

    nodes = varying(factor.logp for factor in factors)
    return any(chooses(node) for node in nodes if node.args and not (node.elementwise or is_listed(node)))


def _is_guard(node: Node) -> bool:
    """Whether the node is PyMC's test for zero to a power, which holds at single points only."""
    return node.kind == "and" and any(
        uncovered(arg).kind == "eq" and is_number(uncovered(arg).args[1], -np.inf) for arg in node.args
    )


def _shaping(factors: Sequence[Factor]) -> list[Node]:
    """The nodes that shape the density."""
    nodes = walk((factor.logp for factor in factors), lambda node: node.free and not _is_guard(node))
    return [node for node in nodes if node.free]


def has_corners(spec: Spec, factors: Sequence[Factor], positive: Collection[str]) -> bool:
    """Whether the density may fail to be smooth anywhere but at its walls."""
    for node in _shaping(factors):
        if node.kind in ("abs", "sign"):
            if not is_positive(node.args[0], spec.evaluate, positive, or_zero=True):
                return True
        elif node.kind in {"maximum", "minimum", "clip", "SearchsortedOp", "SortOp", *_JUMPS}:
            return True
        elif node.kind == "switch" and not any(is_number(arg, -np.inf) for arg in node.args[1:]):
            tests = walk(node.args[:1], lambda part: part.dtype == "bool" and not _is_guard(part))
            if any(test.free and test.kind in _JOINS for test in tests):
                return True
    return may_hide_a_jump(factors)
