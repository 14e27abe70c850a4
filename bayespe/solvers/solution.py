"""Solves each block of a model exactly, where it can be."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce

import numpy as np

from bayespe.compile.density import Compiled
from bayespe.conjugate.predictive import closed_predictive
from bayespe.conjugate.solve import closed_form
from bayespe.errors import NoExactPosterior
from bayespe.graph.links import Linker
from bayespe.laws.joint import Joint, Points
from bayespe.laws.law import Law
from bayespe.layers.find import hierarchical, interpolating
from bayespe.model.blocks import Block, find_blocks
from bayespe.model.kernel import NotConjugate
from bayespe.model.problem import Problem
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers
from bayespe.simplify.leaves import find_leaves, with_leaves, without_leaves
from bayespe.simplify.step import Simplified
from bayespe.simplify.sufficient import sufficient
from bayespe.solvers.integrated import Integrated, integrate
from bayespe.solvers.layered import solve_layered
from bayespe.solvers.mode import block_mode
from bayespe.solvers.quadrature import FULL, Effort


@dataclass(frozen=True, eq=False)
class Solution:
    """What is known exactly of a problem's posterior: all blocks, some, or none."""

    problem: Problem
    effort: Effort
    solved: tuple[tuple[Block, Joint], ...] = ()
    #: The blocks that are not solved, with the reason.
    unsolved: tuple[tuple[Block, str], ...] = ()
    #: Priors of variables on which nothing depends, and the marginals of those that have a closed form.
    leaves: tuple[Factor, ...] = ()
    leaf_laws: Mapping[str, Law] = field(default_factory=dict)
    #: The problem in terms of sufficient statistics, which is computed on first use.
    short: Callable[[], Simplified] = field(kw_only=True)

    @property
    def spec(self) -> Spec:
        return self.problem.spec

    @property
    def support(self) -> Support:
        return self.problem.support

    @cached_property
    def core(self) -> Simplified:
        """What a sampler has to cover."""
        return self.short().then(lambda problem: without_leaves(problem, self.leaves))

    @cached_property
    def hierarchical(self) -> set[str]:
        """The variables that form layers, whether or not they can be integrated."""
        return hierarchical(self.spec)

    @cached_property
    def funnelled(self) -> set[str]:
        """The variables that a sampler is better off without."""
        return self.hierarchical.union(*(interpolating(self.spec, factor) for factor in self.spec.factors))

    def shortened(self, block: Block) -> Block:
        """The block in terms of sufficient statistics."""
        names, factors = set(block.names), self.short().problem.spec.factors
        return Block(block.names, tuple(f for f in factors if f.variables and f.variables <= names))

    @property
    def joints(self) -> list[Joint]:
        return [joint for _, joint in self.solved]

    @property
    def laws(self) -> dict[str, Law]:
        return {name: law for joint in self.joints for name, law in joint.laws.items()} | dict(self.leaf_laws)

    @property
    def method(self) -> str:
        return max((joint.method for joint in self.joints), default="closed_form")

    def route(self, names: Iterable[str]) -> str:
        """How these variables were solved, if they were."""
        methods = {joint.method for joint in self._needed(names)[0]} if self.covers(names) else {""}
        return max(methods, default="closed_form")

    def require_complete(self) -> "Solution":
        if self.unsolved:
            raise NoExactPosterior(" ".join(reason for _, reason in self.unsolved))
        return self

    def covers(self, names: Iterable[str]) -> bool:
        """Whether these variables can be drawn exactly."""
        known = {name for block, _ in self.solved for name in block.names}
        for factor in self.leaves:
            known |= {factor.name} if factor.logp.free - {factor.name} <= known else set()
        return set(names) <= known

    def _needed(self, names: Iterable[str] | None) -> tuple[list[Joint], list[Factor]]:
        wanted = set(self.spec.parameters if names is None else names)
        leaves = [factor for factor in self.leaves if factor.name in wanted]
        wanted = wanted.union(*(factor.logp.free for factor in leaves))
        return [joint for joint in self.joints if wanted & set(joint.laws)], leaves

    def draws(self, count: int, rng: np.random.Generator, names: Iterable[str] | None = None) -> Points:
        """Independent draws of these variables and the rest of their blocks."""
        joints, leaves = self._needed(names)
        points: Points = {}
        for joint in joints:
            points |= joint.random(count, rng)
        return with_leaves(self.spec, leaves, points, rng)

    def even_sample(self, runs: int, count: int, names: Iterable[str] | None = None) -> tuple[Points, Array | None]:
        """Independent runs of scrambled Sobol points, end to end, and their weights by run if these differ."""
        from scipy.stats import qmc

        joints, leaves = self._needed(names)
        rng, width = np.random.default_rng(0), sum(joint.width for joint in joints)
        if 0 < width <= 200:
            net = np.rint(qmc.Sobol(width, rng=rng).random(count).T * 2**30).astype(int)
            shifted = net[:, None] ^ rng.integers(2**30, size=(width, runs, 1))
            u = (shifted.reshape(width, -1) + 0.5) / 2**30
        else:
            u = rng.uniform(1e-16, 1, (width, runs * count))
        points: Points = {}
        weights = None
        for joint in joints:
            own, u = np.split(u, [joint.width])
            more, weight = joint.weighted(own)
            points |= more
            weights = weights if weight is None else weight.reshape(runs, count) * (1 if weights is None else weights)
        return with_leaves(self.spec, leaves, points, rng), weights

    def log_evidence(self) -> tuple[float, float]:
        """The solved blocks' share of the log evidence, with all constant factors, and its error."""
        total, error, spec = 0.0, 0.0, self.spec
        for block, joint in self.solved:
            u = (
                np.full((joint.width, 1), 0.5)
                if joint.method == "closed_form"
                else np.random.default_rng(0).uniform(0.3, 0.7, (joint.width, 1))
            )
            point = {name: x.astype(spec.node(name).dtype) for name, x in joint.transform(u).items()}
            own, claimed = spec.logp(point, block.factors)[0], joint.logpdf(point)[0]
            total += own - claimed
            error += (
                1e-14 * (abs(own) + abs(claimed) + 1)
                + joint.error
                + 1e-14 * sum(float(np.abs(x).sum()) for x in spec.data.values() if x.dtype.kind == "i")
            )
        return total + sum(float(spec.evaluate(f.logp).sum()) for f in spec.factors if not f.variables), error


def solve(spec: Spec, effort: Effort = FULL) -> Solution:
    """Raises ModelError if the model has no posterior."""
    problem = Problem.of(spec)
    return reduce(_with_block, find_blocks(spec), Solution(problem, effort, short=cache(lambda: sufficient(problem))))


def solve_harder(exact: Solution, effort: Effort) -> Solution:
    """With more effort on the blocks that are not solved."""
    return reduce(_with_block, [block for block, _ in exact.unsolved], replace(exact, effort=effort, unsolved=()))


def _with_block(exact: Solution, block: Block) -> Solution:
    try:
        joint = closed_form(exact.spec, exact.support, block)
    except NotConjugate as refusal:
        if without := _without_leaves(exact, block):
            return without
        try:
            joint = _integrated(exact, block)
        except NoExactPosterior as error:
            reason = f"There is no closed form for {block}: {refusal}. And {error}."
            return replace(exact, unsolved=(*exact.unsolved, (block, reason)))
    return replace(exact, solved=(*exact.solved, (block, joint)))


def _integrated(exact: Solution, block: Block) -> Joint:
    """By plain quadrature where the block is small, and otherwise with its layers integrated out."""
    short, block, effort = exact.short().problem, exact.shortened(block), exact.effort
    routes = [partial(integrate, short.spec, short.support, block, effort)]
    discrete = sum(short.spec.parameters[name].discrete for name in block.names)
    wanted = effort.fixed_effects or discrete or exact.funnelled.intersection(block.names)
    if wanted and effort.dimensions and exact.spec.batch == 1:
        # Nested quadrature is slow over a discrete variable and two others, which a lattice takes in its stride.
        slow = discrete and sum(map(short.spec.size, block.names)) > 2
        routes.insert(0 if slow else 1, partial(solve_layered, short, block, effort))
    reasons = []
    for route in routes:
        try:
            return route()
        except NoExactPosterior as error:
            reasons.append(str(error))
    raise NoExactPosterior("; ".join(reasons))


def _without_leaves(exact: Solution, block: Block) -> Solution | None:
    """None if there are no leaves, or if quadrature would give them better marginals than forward draws do."""
    spec, leaves = exact.spec, find_leaves(exact.spec, block.factors)
    if not leaves or spec.batch > 1:
        return None
    rest = spec.only(factor for factor in block.factors if factor not in leaves)
    core = reduce(_with_block, find_blocks(rest), exact)
    linker = Linker(spec.evaluate, exact.support.positive)
    laws = {factor.name: closed_predictive(spec, linker, core.joints, factor) for factor in leaves}
    if None in laws.values() and sum(map(spec.size, block.names)) <= min(exact.effort.dimensions, 2):
        return None
    known = {name: law for name, law in laws.items() if law is not None}
    return replace(core, leaves=(*core.leaves, *leaves), leaf_laws={**core.leaf_laws, **known})


def joint_mode(exact: Solution, draws: Points | None = None, compiled: Compiled | None = None) -> dict[str, Numbers]:
    """``draws`` and ``compiled`` help with the blocks whose mode must be searched for."""
    joints = {block.names: joint for block, joint in exact.solved}
    modes: dict[str, Numbers] = {}
    for block in find_blocks(exact.spec):
        usable = compiled if compiled and set(block.names) <= set(compiled.space.shapes) else None
        joint = joints.get(block.names)
        if joint is not None and not (usable and isinstance(joint, Integrated)):
            modes |= joint.mode()
        else:
            points = draws or exact.draws(8, np.random.default_rng(0), block.names)
            modes |= block_mode(exact.short().problem.spec, exact.support, exact.shortened(block), points, usable)
    return modes
