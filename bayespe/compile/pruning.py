"""Leaves out of a density the checks that the data or the transforms have settled."""

from collections.abc import Sequence

import numpy as np

from bayespe.graph.evaluate import Evaluator
from bayespe.graph.nodes import Node, is_number, uncovered, varying, with_args
from bayespe.graph.signs import is_positive


class Pruner:
    def __init__(self, evaluate: Evaluator) -> None:
        self.evaluate = evaluate
        self._simplest: dict[Node, Node] = {}

    def simplest(self, node: Node) -> Node:
        """The node, or one under it that has the same value."""
        if node not in self._simplest:
            same = self._same(node) if node.free else None
            self._simplest[node] = node if same is None else self.simplest(same)
        return self._simplest[node]

    def rewritten(self, roots: Sequence[Node]) -> list[Node]:
        """The nodes with all that is settled left out."""
        new: dict[Node, Node] = {}
        for node in varying(roots):
            args = (node.args[0], *self.conditions(node)) if node.kind == "Check" else node.args
            args, same = tuple(new.get(arg, arg) for arg in args), self.simplest(node)
            new[node] = (
                new.get(same, same) if same is not node else node if args == node.args else with_args(node, args)
            )
        return [new.get(root, root) for root in roots]

    def conditions(self, check: Node) -> list[Node]:
        """Those that could fail."""
        return [arg for arg in check.args[1:] if not self._sure(arg, True)]

    def _same(self, node: Node) -> Node | None:
        args, shape = node.args, self.evaluate.shape
        if node.kind == "Check" and (node.dtype != "float64" or not self.conditions(node)):
            return args[0]
        if node.kind == "neg" and args[0].kind == "neg":
            return args[0].args[0]
        if node.kind == "switch":
            for kept, other, truth in ((args[1], args[2], True), (args[2], args[1], False)):
                wall = args[0].free or is_number(other, -np.inf)
                if wall and shape(kept) == shape(node) and kept.dtype == node.dtype and self._sure(args[0], truth):
                    return kept
        unchanged = node.kind == "Alloc" or (node.kind == "abs" and is_positive(args[0], self.evaluate, or_zero=True))
        if unchanged and shape(args[0]) == shape(node):
            return args[0]
        return args[1] if node.kind == "second" and shape(args[1]) == shape(node) else None

    def _sure(self, condition: Node, truth: bool) -> bool:
        """Whether a condition has this truth wherever the density is a number: the transforms see to most."""
        if not condition.free:
            return bool((self.evaluate(condition).astype(bool) == truth).all())
        condition = uncovered(condition)
        kind, args = condition.kind, condition.args
        if kind in ("and", "or", "mul"):
            every = (kind != "or") == truth
            return (all if every else any)(self._sure(arg, truth) for arg in args if arg.free or every)
        if kind in (("ge", "gt") if truth else ("lt", "le", "eq")) and is_number(args[1], 0):
            return is_positive(args[0], self.evaluate)
        if kind in (("le", "lt") if truth else ("gt", "ge")) and is_number(args[1], 1):
            return uncovered(args[0]).kind == "sigmoid"
        return kind == "eq" and not truth and is_number(args[1], -np.inf) and uncovered(args[0]).kind in ("Free", "neg")
