"""The exact posterior of a hierarchy: quadrature over its top, with the layers integrated out."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from bayespe.errors import NoExactPosterior
from bayespe.graph.nodes import Node
from bayespe.laws.blend import Blend
from bayespe.laws.density import Density, Scattered
from bayespe.laws.joint import Joint, Points
from bayespe.layers.find import find_layers
from bayespe.layers.layer import Layer
from bayespe.model.blocks import Block, one_group
from bayespe.model.problem import Problem
from bayespe.numbers import Array, Numbers
from bayespe.simplify.layers import without_layers
from bayespe.solvers.coordinates import GroupDensity, has_coordinates, sum_constraints
from bayespe.solvers.mode import block_mode
from bayespe.solvers.quadrature import MOST_DIMENSIONS, Effort
from bayespe.solvers.top import Top

#: The most discrete numbers on top, whose combinations are enumerated.
MOST_DISCRETE = 12
#: The error, as a probability or in sds, that the lattices aim for; and the largest that is accepted.
_AIM, _WORST = 1e-4, 3e-3
#: The steps of the lattices that are tried, in sds.
_STEPS = 0.75 * 0.65 ** np.arange(7)
#: The conditional CDFs, in units of a Normal's, that one pass over a variable's elements may take before the rules are
#: compressed; and the degrees of those, for one to three dimensions.
_PASS = 3 * 10**5
_DEGREES = {1: (14, 24), 2: (7, 11, 16), 3: (4, 6, 8)}
#: In place of a degree: every node of every lattice, and the thinned nodes of two.
_WHOLE, _THINNED = 0, -1
#: Only a very large model may spend more array elements on one lattice.
_USUAL_BUDGET = 2e9
#: Beside a sampler, a costly kind of integral is only worth about the sampler's time. It is tried when the budget
#: covers so many points, times three for each dimension.
_SPARE = 8000
#: A node with a smaller share adds nothing to a mixture.
_NEGLIGIBLE = 1e-10


def solve_layered(problem: Problem, block: Block, effort: Effort) -> Joint:
    """Raises NoExactPosterior, saying what is left, unless that is at most three continuous parameters."""
    own = problem.only(block.factors)
    layers = find_layers(own, block.names)
    spec = without_layers(own, layers, compiled=False).problem.spec
    coordinates = [name for name in spec.parameters for _ in range(spec.size(name))]
    discrete = sum(spec.parameters[name].discrete for name in coordinates)
    dim = len(coordinates) - discrete - len(sum_constraints(spec, coordinates))
    mapped = all(has_coordinates(spec, name) for name in spec.parameters)
    if not (layers or discrete):
        raise NoExactPosterior("no layer can be integrated out")
    if dim > MOST_DIMENSIONS or discrete > MOST_DISCRETE or not mapped:
        left = ", ".join(f"'{name}'" + f" ({spec.size(name)})" * (spec.size(name) > 1) for name in spec.parameters)
        done = f"with {_listed(layers)} integrated out, " if layers else ""
        raise NoExactPosterior(f"{done}{dim + discrete} parameters are left: {left}")
    return Layered(own, block, layers, Problem(spec, problem.support), effort)


def _listed(layers: Sequence[Layer]) -> str:
    return " and ".join(f"{', '.join(layer.names)} ({layer.title})" for layer in layers)


def integrated_out(layers: Sequence[Layer]) -> str:
    return f"Integrated out: {_listed(layers)}"


class Layered(Joint):
    method = "quadrature"

    def __init__(self, problem: Problem, block: Block, layers: Sequence[Layer], rest: Problem, effort: Effort) -> None:
        self.problem, self.block, self.layers, spec = problem, block, layers, rest.spec
        self.top: Top | None = None
        self._rules: dict[int, tuple[Points, Array, Array]] = {}
        self._laws: dict[Node, Blend | None] = {}
        laws: dict[str, Density] = {}
        if spec.parameters:
            above = Block(tuple(spec.parameters), spec.factors)
            density = GroupDensity(spec, rest.support, above, one_group(spec, above))
            most = min(effort.budget, max(_USUAL_BUDGET, 5000 * density.cost)) / (density.cost + 1000)
            dim = (~density.discrete).sum()
            spare = not effort.fixed_effects and any(x.adaptive or not x.suits_sampler for x in layers)
            if most < 150 * 2.0**dim or (spare and effort.budget < _SPARE * 3.0**dim * density.cost):
                raise NoExactPosterior(f"integrating {_listed(layers)} would take too long")
            self.top = Top(density)
            self.only_peak = self.top.only_peak
            self._refine(self.top, most)
            each, names = self.top.laws(self.error), np.array(self.top.density.names)
            for name in spec.parameters:
                laws[name] = Scattered.of(
                    [(np.array([i]), each[j]) for i, j in enumerate(np.flatnonzero(names == name))]
                )
        self.log_total = self.top.log_total if self.top else float(spec.logp({})[0])
        if not np.isfinite(self.log_total):
            raise NoExactPosterior(f"the integral over {block} is not a number")
        self.laws = {name: laws.get(name) or self._own_law(name) for name in block.names}
        over = f"quadrature over {', '.join(spec.parameters)}" if spec.parameters else "nothing is left"
        self.description = [f"{integrated_out(layers)}; {over}" if layers else f"{', '.join(block.names)}: quadrature"]

    @property
    def has_discrete_top(self) -> bool:
        """Then independent draws are far cheaper than a sampler that sums over every combination at each step."""
        return self.top is not None and bool(self.top.density.discrete.any())

    def _refine(self, top: Top, most: float) -> None:
        """Make the lattices finer until they agree on the top and on the layers, or the budget is spent."""
        costly = most < 1000 * 3 ** len(top.continuous)
        for step in _STEPS * (1.4 if costly else 1):
            top.lay(step, most)
            self._rules, self._laws = {}, {}
            first = top.lattices[0]
            some = np.argsort(-first.logs)[:: len(first.logs) // 50 + 1]
            inner = sum(layer.error(top.nodes(0, some)) for layer in self.layers) * np.ones(len(some))
            self.error = top.disagreement() + float(np.average(inner, weights=first.weights[some])) + 1e-7
            worst = max(self.error, top.interpolation_error())
            nodes = len(first.logs)
            if worst < _AIM or step == _STEPS[-1] or 3**first.dim * nodes > most:
                worst = max([worst, *(self._own_law(name).error.max() for x in self.layers for name in x.names)])
            if worst < 2 * _AIM or not first.dim or 1.6**first.dim * nodes > most / 2:
                break
        if not worst < _WORST:
            raise NoExactPosterior(f"quadrature over {top.density.block} reached an error of only {worst:.1g}")

    def _rule(self, degree: int) -> tuple[Points, Array, Array]:
        """The lattices' nodes, compressed to a degree or else chosen; each lattice's weights; and the far weights."""
        if self.top is None:
            return {}, np.ones((1, 1)), np.zeros(1)
        if degree not in self._rules:
            parts, weights = [], []
            for number, lattice in enumerate(self.top.lattices[: None if degree == _WHOLE else 2]):
                kept = np.flatnonzero((lattice.weights > _NEGLIGIBLE) & (degree != _THINNED or lattice.thinned))
                chosen, own = lattice.compressed(degree + number) if degree > 0 else (kept, lattice.weights[kept])
                parts.append(self.top.nodes(number, chosen))
                weights.append(own[None] / own.sum())
            far, far_weights = self.top.far_points()
            table = block_diag(*weights, far_weights[None])
            points = {name: np.hstack([part[name] for part in (*parts, *far)]) for name in parts[0]}
            self._rules[degree] = points, table[:-1], table[-1]
        return self._rules[degree]

    def _own_law(self, name: str) -> Blend:
        law = self.law_of(self.problem.spec.node(name))
        assert law is not None
        return law

    def law_of(self, node: Node) -> Blend | None:
        owners = [layer for layer in self.layers if not node.free.isdisjoint(layer.names)]
        if node not in self._laws and len(owners) == 1:
            self._laws[node] = self._blend(owners[0], node)
        return self._laws.get(node)

    def _candidates(self, size: int) -> list[int]:
        """The rules to try, from the smallest, for so many conditional CDFs at each node."""
        if not self.top or not (dim := self.top.lattices[0].dim) or self.top.density.discrete.any():
            return [_WHOLE]
        whole = size * sum(len(lattice.logs) for lattice in self.top.lattices)
        thinned = 2 * size * self.top.lattices[0].thinned.sum()
        found = list(_DEGREES[dim][: None if thinned > 3 * _PASS else int(thinned > _PASS / 2)])
        found += [_THINNED] * bool((dim == 3 or (dim == 2 and whole > _PASS)) and thinned < 100 * _PASS)
        return found + [_WHOLE] * (whole < 100 * _PASS) or list(_DEGREES[dim])

    def _blend(self, layer: Layer, node: Node) -> Blend | None:
        """On the smallest rule that is accurate enough."""
        law = None
        for degree in self._candidates(self.problem.spec.evaluate.size(node) * layer.cdf_cost):
            points, rules, far = self._rule(degree)
            if (given := layer.conditionals({name: points[name] for name in layer.given}, node)) is None:
                return None
            if not layer.given:
                rules, far = np.ones((1, 1)), np.zeros(1)
            law = Blend(given, rules, far, self.error)
            if law.error.max() < 2 * _AIM:
                break
        return law

    @property
    def cost(self) -> float:
        return self.top.density.cost if self.top else 0

    @property
    def width(self) -> int:
        return (self.top.lattices[0].index.shape[1] if self.top else 0) + sum(layer.size for layer in self.layers)

    def _proposed(self, u: Array) -> tuple[Array, Array]:
        """Points of the top from the cells of a lattice, and their log importance weights."""
        assert self.top is not None
        lattice = self.top.lattices[0]
        positions, log_chance = lattice.sample(u[: lattice.index.shape[1]])
        points, volume = lattice.place(positions)
        return points, self.top.height(0, points) + volume - log_chance if lattice.dim else np.zeros(len(points))

    def _completed(self, top: Array | None, u: Array) -> Points:
        points = {} if self.top is None or top is None else self.top.points(0, top)
        start = self.width - sum(layer.size for layer in self.layers)
        for layer in self.layers:
            points |= layer.draw(points, u[start : (start := start + layer.size)])
        return points

    def weighted(self, u: Array) -> tuple[Points, Array | None]:
        if self.top is None:
            return self._completed(None, u), None
        top, logs = self._proposed(u)
        top[logs == -np.inf] = top[logs.argmax()]
        return self._completed(top, u), np.exp(logs - logs.max()) if self.top.lattices[0].dim else None

    def typical(self, count: int, rng: np.random.Generator) -> Points:
        """With the top at the lattice's own nodes, whose weights are known already."""
        u, top = rng.uniform(1e-16, 1, (self.width, count)), None
        if self.top is not None:
            lattice = self.top.lattices[0]
            top = lattice.place(rng.choice(lattice.index, count, p=lattice.weights))[0]
        return self._completed(top, u)

    def transform(self, u: Array) -> Points:
        """A few independence Metropolis steps remove what little separates the cells from the density."""
        if self.top is None:
            return self._completed(None, u)
        rng, (top, logs) = np.random.default_rng(u[0, :1].view(np.uint64)), self._proposed(u)
        for _ in range(4 * bool(self.top.lattices[0].dim)):
            other, other_logs = self._proposed(rng.random((top.shape[1], len(top))))
            taken = other_logs + rng.exponential(size=len(top)) > logs
            top[taken], logs[taken] = other[taken], other_logs[taken]
        return self._completed(top, u)

    def logpdf(self, points: Points) -> Array:
        return self.problem.spec.logp({name: points[name] for name in self.block.names}) - self.log_total

    def mode(self) -> dict[str, Numbers]:
        spec, draws = self.problem.spec, self.random(8, np.random.default_rng(0))
        typed = {name: x.astype(spec.node(name).dtype) for name, x in draws.items()}
        return block_mode(spec, self.problem.support, self.block, typed)
