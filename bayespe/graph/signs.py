"""What can be told of an expression's sign from its graph."""

from collections.abc import Collection

from bayespe.graph.evaluate import Evaluator
from bayespe.graph.nodes import Node

_KEEP_SIGN = {"DimShuffle", "Subtensor", "AdvancedSubtensor", "Alloc", "Sum", "pow", "reciprocal"}
_KEEP_SIGN |= {"sqrt", "sqr", "abs", "sign"}


def is_positive(node: Node, evaluate: Evaluator, positive: Collection[str] = (), *, or_zero: bool = False) -> bool:
    """Whether every element is sure to be above zero. ``positive`` names the free variables that count as such."""
    if not node.free:
        return bool((evaluate(node) >= 0 if or_zero else evaluate(node) > 0).all())
    if node.kind in ("exp", "sigmoid", "softplus") or (or_zero and node.kind in ("sqrt", "sqr", "abs")):
        return True
    if node.kind in _KEEP_SIGN or node.kind in ("add", "mul", "truediv"):
        deciding = node.args[:1] if node.kind in _KEEP_SIGN else node.args
        return all(is_positive(arg, evaluate, positive, or_zero=or_zero) for arg in deciding)
    return node.kind == "Free" and node.payload in positive
