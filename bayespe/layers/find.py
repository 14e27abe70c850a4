"""Chooses which layers of a model to integrate."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

from bayespe.graph.nodes import Node, varying
from bayespe.layers.conjugate import MOST_TANGLED, ConjugateLayer, may_be_conjugate
from bayespe.layers.continuous import ContinuousLayer
from bayespe.layers.gaussian import GaussianLayer, may_be_gaussian
from bayespe.layers.layer import Layer, NotALayer
from bayespe.layers.summed import SummedLayer
from bayespe.model.problem import Problem
from bayespe.model.records import Distribution, Factor
from bayespe.model.spec import Spec

#: A funnel in so few dimensions does not trouble a sampler.
_FEW_ROWS = 3


def hierarchical(spec: Spec) -> set[str]:
    """The vectors through which alone another variable reaches the data, as their parent or their scale."""
    data = [factor.logp for factor in spec.factors if factor.role != "prior"]
    in_data = frozenset().union(*(node.free for node in data))
    used = in_data.union(*(f.logp.free - {f.name} for f in spec.factors if f.role == "prior"))
    vectors = {name for name in used if spec.size(name) > 1}
    beside = {name: frozenset().union({name}, *(node.free for node in data if name in node.free)) for name in vectors}
    found = {name for name in vectors if spec.prior(name).logp.free - beside[name]}
    standard = {name for name in vectors - found if spec.prior(name).distribution.family in _STANDARDISED}
    # A density divides its residuals by its scale, which makes no layer of them: so look only at its arguments.
    for node in varying(arg for factor in spec.factors for arg in _arguments(factor.distribution) or [factor.logp]):
        if node.kind in ("mul", "Dot", "truediv") and node.free & standard:
            for own in (arg.free for arg in node.args if len(arg.free) == 1 and arg.free <= standard):
                scales = frozenset().union(*(arg.free for arg in node.args if not arg.free & own))
                if any(spec.parameters[name].lower or spec.parameters[name].bijection for name in scales):
                    found |= own
    return found


def interpolating(spec: Spec, factor: Factor) -> list[str]:
    """The vectors with an element for each observation of unknown noise. As that shrinks, they make a funnel."""
    args, rows = factor.distribution.args, spec.evaluate.size(factor.logp)
    if factor.role != "data" or not {"mu", "sigma"} <= args.keys() or not args["sigma"].free or rows <= _FEW_ROWS:
        return []
    return sorted(name for name in args["mu"].free - args["sigma"].free if spec.size(name) >= rows)


def _arguments(distribution: Distribution) -> list[Node]:
    return [*distribution.args.values(), *(arg for part in distribution.parts for arg in _arguments(part))]


_STANDARDISED = ("Normal", "StudentT", "Laplace", "ZeroSumNormal", "MvNormal", "RandomWalk", "AutoRegressive", "ICAR")


def find_layers(problem: Problem, names: Collection[str], *, for_sampler: bool = False) -> list[Layer]:
    """Layers among these variables that are independent given the rest: discrete ones first, then the largest."""
    spec, layers, free = problem.spec, list[Layer](), [name for name in problem.spec.parameters if name in names]

    def take(layer: Layer) -> None:
        layers.append(layer)
        free[:] = [name for name in free if name not in (*layer.names, *layer.given)]

    for name in sorted((name for name in free if spec.parameters[name].discrete), key=spec.size, reverse=True):
        if name in free and spec.size(name) > 1 and (layer := _tried(partial(SummedLayer, problem, [name]))):
            take(layer)
    # A sampler cannot step between values, so it sums the scalars too. Quadrature enumerates them on top of the layers.
    scalars = [name for name in free if spec.parameters[name].discrete]
    if for_sampler and scalars and (layer := _tried(partial(SummedLayer, problem, scalars, together=True))):
        take(layer)
    while found := list(
        _continuous(problem, [name for name in free if not spec.parameters[name].discrete], for_sampler)
    ):
        take(max(found, key=lambda layer: layer.size))
    return layers


def _tried(make: Callable[[], Layer]) -> Layer | None:
    with suppress(NotALayer):
        return make()
    return None


def _continuous(problem: Problem, free: list[str], for_sampler: bool) -> Iterator[Layer]:
    """The layers that could come next, the cheapest kinds first."""
    spec, size = problem.spec, 0
    if gaussian := _gaussian(problem, [name for name in free if may_be_gaussian(problem, name)]):
        size = gaussian.size
        yield gaussian
    conjugate = [name for name in free if may_be_conjugate(problem, name)]
    few = [
        name
        for name in conjugate
        if not any(name in spec.prior(other).logp.free for other in conjugate if other != name)
    ]
    for names in [few] * (len(few) > 1 and sum(map(spec.size, few)) <= MOST_TANGLED) + [[name] for name in conjugate]:
        if sum(map(spec.size, names)) > size and (layer := _tried(partial(ConjugateLayer, problem, names))):
            size = layer.size
            yield layer
    if for_sampler:
        return
    for name in sorted(free, key=spec.size, reverse=True):
        plain = spec.size(name) > max(size, 1) and not spec.parameters[name].constraint
        if plain and (layer := _tried(partial(ContinuousLayer, problem, name))):
            size = layer.size
            yield layer


def _gaussian(problem: Problem, names: list[str]) -> Layer | None:
    """The variables that are jointly Gaussian, after those that stand in the way have been left on top."""
    while names:
        try:
            return GaussianLayer(problem, names)
        except NotALayer as refusal:
            if refusal.culprits.isdisjoint(names):
                return None
            names = [name for name in names if name not in refusal.culprits]
    return None
