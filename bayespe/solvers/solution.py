"""Solves each block of a model exactly, where it can be."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property

import numpy as np

from bayespe.compile.density import Compiled
from bayespe.conjugate.predictive import closed_predictive
from bayespe.conjugate.solve import closed_form
from bayespe.errors import NoExactPosterior
from bayespe.graph.links import Linker
from bayespe.laws.joint import Joint, Points
from bayespe.laws.law import Law
from bayespe.model.blocks import Block, find_blocks
from bayespe.model.kernel import NotConjugate
from bayespe.model.records import Factor
from bayespe.model.simulate import simulate
from bayespe.model.spec import Spec
from bayespe.model.support import Support, find_support
from bayespe.numbers import Array, Numbers
from bayespe.simplify.sufficient import reduced
from bayespe.solvers.integrated import integrate
from bayespe.solvers.mode import block_mode
from bayespe.solvers.quadrature import FULL, Effort


class Exact:
    """What is known exactly of a model's posterior: all blocks, some, or none."""

    def __init__(self, spec: Spec, effort: Effort = FULL, support: Support | None = None) -> None:
        self.spec, self.support, self.effort = spec, support or find_support(spec), effort
        self.solved: list[tuple[Block, Joint]] = []
        #: The blocks that are not solved, with the reason.
        self.unsolved: list[tuple[Block, str]] = []
        #: Why a block that quadrature solved has no closed form.
        self.not_conjugate: list[str] = []
        #: Priors of missing values, on which nothing depends. They follow from the rest by forward draws.
        self.leaves: list[Factor] = []
        self._leaf_laws: dict[str, Law] = {}
        for block in find_blocks(spec):
            self._solve(block)

    def _solve(self, block: Block) -> None:
        try:
            self.solved.append((block, closed_form(self.spec, self.support, block)))
        except NotConjugate as refusal:
            if not self._solve_without_leaves(block):
                self._integrate(block, str(refusal))

    def _integrate(self, block: Block, refusal: str) -> None:
        try:
            joint = integrate(self.reduced, self.support, self.shortened(block), self.effort)
        except NoExactPosterior as error:
            self.unsolved.append((block, f"There is no closed form for {block}: {refusal}. And {error}."))
        else:
            self.solved.append((block, joint))
            self.not_conjugate.append(refusal)

    def _solve_without_leaves(self, block: Block) -> bool:
        spec = self.spec
        leaves = [factor for factor in block.factors if _is_leaf(spec, block, factor)]
        if not leaves or spec.batch > 1:
            return False
        core = Exact(spec.only(factor for factor in block.factors if factor not in leaves), self.effort, self.support)
        linker = Linker(spec.evaluate, self.support.positive)
        laws = {factor.name: closed_predictive(spec, linker, core.joints, factor) for factor in leaves}
        if None in laws.values() and sum(map(spec.size, block.names)) <= min(self.effort.dimensions, 2):
            return False
        self.solved += core.solved
        self.unsolved += core.unsolved
        self.not_conjugate += core.not_conjugate
        self.leaves += core.leaves + leaves
        self._leaf_laws |= core._leaf_laws | {name: law for name, law in laws.items() if law is not None}
        return True

    def harder(self, effort: Effort = FULL) -> "Exact":
        """With more effort on the blocks that are not solved."""
        other = copy(self)
        other.effort, other.solved, other.unsolved, other.not_conjugate = (
            effort,
            list(self.solved),
            [],
            list(self.not_conjugate),
        )
        other.leaves, other._leaf_laws = list(self.leaves), dict(self._leaf_laws)
        for block, _ in self.unsolved:
            other._solve(block)
        return other

    @cached_property
    def reduced(self) -> Spec:
        return reduced(self.spec, self.support)

    def shortened(self, block: Block) -> Block:
        """The block in terms of sufficient statistics."""
        names = set(block.names)
        return Block(block.names, tuple(f for f in self.reduced.factors if f.variables and f.variables <= names))

    @property
    def core(self) -> Spec:
        """What a sampler has to cover."""
        return self.reduced.only(factor for factor in self.reduced.factors if factor not in self.leaves)

    @property
    def joints(self) -> list[Joint]:
        return [joint for _, joint in self.solved]

    @property
    def laws(self) -> dict[str, Law]:
        return {name: law for joint in self.joints for name, law in joint.laws.items()} | self._leaf_laws

    @property
    def method(self) -> str:
        return "quadrature" if any(joint.method == "quadrature" for joint in self.joints) else "closed_form"

    def require_complete(self) -> "Exact":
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

    def with_leaves(self, points: Points, rng: np.random.Generator, leaves: list[Factor] | None = None) -> Points:
        points = {name: x.astype(self.spec.node(name).dtype) for name, x in points.items()}
        for factor in self.leaves if leaves is None else leaves:
            count = next(iter(points.values())).shape[1]
            points[factor.name] = simulate(self.spec, factor, points, rng, count).reshape(-1, count)
        return points

    def draws(self, count: int, rng: np.random.Generator, names: Iterable[str] | None = None) -> Points:
        """Independent draws of these variables and the rest of their blocks."""
        joints, leaves = self._needed(names)
        points: Points = {}
        for joint in joints:
            points |= joint.random(count, rng)
        return self.with_leaves(points, rng, leaves)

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
        return self.with_leaves(points, rng, leaves), weights

    def mode(self, draws: Points | None = None, compiled: Compiled | None = None) -> dict[str, Numbers]:
        """The joint mode. ``draws`` and ``compiled`` help with the blocks that are not solved."""
        joints = {block.names: joint for block, joint in self.solved}
        modes: dict[str, Numbers] = {}
        for block in find_blocks(self.spec):
            if block.names in joints:
                modes |= joints[block.names].mode()
            else:
                points = draws or self.draws(8, np.random.default_rng(0), block.names)
                usable = compiled if compiled and set(block.names) <= set(compiled.space.shapes) else None
                modes |= block_mode(self.reduced, self.support, self.shortened(block), points, usable)
        return modes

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


def _is_leaf(spec: Spec, block: Block, factor: Factor) -> bool:
    if factor.role != "prior" or not factor.distribution.args or not factor.logp.free - {factor.name}:
        return False
    parameter = spec.parameters[factor.name]
    unused = not any(factor.name in other.logp.free for other in block.factors if other is not factor)
    return unused and not parameter.restricted and (parameter.discrete or factor.name.endswith("_unobserved"))
