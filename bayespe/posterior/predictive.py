"""The posterior over new observations."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayespe.conjugate.predictive import closed_predictive
from bayespe.errors import Unavailable
from bayespe.estimates.derived import LARGEST_SAMPLE, from_marginals
from bayespe.estimates.quantity import Quantity, of_node, of_variable
from bayespe.estimates.region import Region
from bayespe.estimates.sampled import SampledSource
from bayespe.estimates.source import Ask, Source
from bayespe.graph.links import Linker
from bayespe.graph.nodes import constant, reads, substitute
from bayespe.labels import layout_of
from bayespe.laws.density import Density
from bayespe.laws.draws import Chains, Replicates
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law
from bayespe.model.gaps import unpredictable
from bayespe.model.simulate import Continued, draws_at_once, evaluated
from bayespe.numbers import Array, Numbers, Status
from bayespe.pipeline.route import Fit
from bayespe.posterior.extension import shapes_in, with_new_elements
from bayespe.posterior.new_data import Design, design
from bayespe.solvers.prior import replicate

_ANYWHERE = {"Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "Gumbel", "SkewNormal", "MvNormal", "MvStudentT"}
#: How far these families go on either side of zero.
_REACH = dict.fromkeys(_ANYWHERE, np.inf) | {"VonMises": np.pi}


def predictive_fit(fit: Fit, data: Mapping[str, Any] | None, extend: Any = None) -> Fit:
    assert fit.source.exact is not None
    points = fit.source.draws(16, np.random.default_rng(0))
    found = design(fit.source.exact.spec, {} if data is None else data, extend, points)
    if not (found.spec.observed or found.spec.deterministics or found.grown):
        raise Unavailable(" ".join(["The model has no observed variable to predict.", *found.notes]))
    source = PredictiveSource(fit.source, found)
    if extend:  # What cannot be drawn is refused here, and not by the first estimate.
        with_new_elements(fit.source.exact.spec, found.spec, source.drawn, points, np.random.default_rng(0))
    return Fit(source=source, notes=tuple(found.notes))


class PredictiveSource(Source):
    """Its points hold each quantity under its name, the Deterministics too."""

    def __init__(self, parent: Source, design: Design) -> None:
        super().__init__()
        assert parent.exact is not None
        spec, self.fitted = design.spec, parent.exact.spec
        self.parent, self.spec, self.drawn = parent, spec, {*design.latent, *design.grown}
        linker, self.closed = Linker(spec.evaluate, parent.exact.support.positive), dict[str, Law]()
        self.quantities = {
            name: of_variable(name, layout_of(spec, name), spec.parameters[name].discrete) for name in design.grown
        }
        #: Deterministics of the fitted variables alone, as quantities of the posterior, which knows them best.
        self._inherited: dict[Quantity, Quantity] = {}
        new_data = {node: constant(spec.data[key][..., 0]) for key, node in spec.inputs.items()}
        for name, node in spec.deterministics.items():
            own = of_variable(name, layout_of(spec, name), node.dtype != "float64")
            self.quantities[name] = own = replace(own, variable=None)
            known = node.free <= self.fitted.parameters.keys() - self.drawn
            if known and not reads(node, [str(factor.source) for factor in spec.observed]):
                self._inherited[own] = of_node(self.fitted, substitute([node], new_data)[0], own.layout)
        for factor in spec.observed:
            assert factor.value is not None
            layout = layout_of(spec, factor.name, spec.evaluate.shape(factor.value))
            self.quantities[factor.name] = of_variable(factor.name, layout, factor.value.dtype != "float64")
            follows = factor.forward and any(other.name in factor.forward.follows for other in spec.observed)
            direct = not (follows or factor.logp.free & self.drawn or isinstance(factor.forward, Continued))
            sound = unpredictable(spec, factor) is None and not (isinstance(parent, SampledSource) and parent.disowned)
            if direct and sound and (law := closed_predictive(spec, linker, parent.exact.joints, factor)) is not None:
                self.closed[factor.name] = law
        order = [*(factor.name for factor in spec.observed), *spec.deterministics, *design.grown]
        self.quantities = {name: self.quantities[name] for name in order}
        before = shapes_in(self.fitted)
        #: For what has grown, the flat places of its new elements.
        self.new_elements = {
            name: np.flatnonzero((before[name] <= np.indices(q.layout.shape).T).T.any(axis=0)).tolist()
            for name, q in self.quantities.items()
            if q.layout.shape != before[name]
            and set(zip(before[name], q.layout.shape, strict=True)) - {(n, n) for n in before[name]} <= design.growth
        }
        self.method = (
            "closed_form" if self.closed and len(self.closed) == len(spec.observed) and not self.drawn else "simulation"
        )
        self._size = sum(quantity.layout.size for quantity in self.quantities.values())

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        if quantity in self._inherited:
            return self.parent.answer(self._inherited[quantity], ask)
        law = self.law(quantity)
        route = "draws" if isinstance(law, Chains) else "simulation" if isinstance(law, Replicates) else "closed_form"
        return super().answer(quantity, ask).by(route)

    def _observations(self, points: Points, rng: np.random.Generator) -> Points:
        count = next(iter(points.values())).shape[1]
        spec, points = self.spec, with_new_elements(self.fitted, self.spec, self.drawn, points, rng)
        drawn = replicate(spec, points, rng, count)
        known = points | {name: x for name, x in drawn.items() if name in spec.data}
        for name, x in zip(
            spec.deterministics, evaluated(spec, list(spec.deterministics.values()), known, rng, count), strict=True
        ):
            drawn[name] = np.broadcast_to(x, (*x.shape[:-1], count))
        return {name: (points | drawn)[name].reshape(-1, count) for name in self.quantities}

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        return self._observations(self.parent.draws(count, rng), rng)

    @cached_property
    def _sample(self) -> tuple[Points, tuple[int, int], Any]:
        parent, rng = self.parent, np.random.default_rng(0)
        assert parent.exact is not None
        most = 2**17 if all(map(draws_at_once, [*self.spec.observed, *map(self.spec.prior, self.drawn)])) else 2**14
        wanted = int(np.clip(2**22 // self._size, 2**12, most))
        if isinstance(parent, SampledSource) and parent.exact.unsolved:
            repeats = int(np.clip(min(wanted, most // 4) // parent.sample.count, 1, 8))
            points = {name: np.repeat(x, repeats, axis=1) for name, x in parent.sample.points.items()}
            return self._observations(points, rng), (parent.sample.shape[0], parent.sample.shape[1] * repeats), "chains"
        count = 2 ** int(np.log2(wanted // 16))
        points, weights = parent.exact.even_sample(16, count)
        return self._observations(points, rng), (16, count), weights

    def _log_density(self, points: Points) -> Array:
        if not self.drawn:
            return self.spec.logp(points, self.spec.observed)[None]
        return np.concatenate(list(points.values()))  # New elements take their labels from the old.

    def _law(self, quantity: Quantity) -> Law:
        if quantity in self._inherited:
            return self.parent.law(self._inherited[quantity])
        if quantity.variable in self.closed:
            return self.closed[quantity.variable]
        if not quantity.needs:
            return Known(Numbers.of(quantity.compute({})[:, 0]))
        laws = {name: self.law(own) for name in quantity.needs if (own := self.quantities[name]) in self._inherited}
        law = from_marginals(quantity, self.closed | laws, partial(self._simulated, quantity))
        assert law is not None
        return law

    def _simulated(self, quantity: Quantity, wanted: Array) -> Law:
        size = int(wanted.sum())
        if isinstance(self.parent, SampledSource) and not (
            self.parent.trusted or self.parent.ignores_labels(self._log_density)
        ):
            return Known(Numbers.withheld(size, Status.UNRELIABLE))
        if self._size * 2**12 > LARGEST_SAMPLE:
            return Known(Numbers.withheld(size, Status.TOO_LARGE))
        points, shape, weights = self._sample
        values = quantity.compute(points)[wanted].reshape(size, *shape)
        if not isinstance(weights, str):
            return Replicates(values, weights, discrete=quantity.discrete)
        law = Chains(values, discrete=quantity.discrete)
        law.count = self.parent.sample.count  # type: ignore[attr-defined]
        return law

    @cached_property
    def region(self) -> Region:
        bounds: dict[str, Any] = {name: law.bounds() for name, law in self.closed.items() if isinstance(law, Density)}
        for factor in self.spec.observed:
            if reach := _REACH.get(factor.distribution.family):
                bounds[factor.name] = np.outer([-1, 1], np.full(self.quantities[factor.name].layout.size, reach))
        return Region({name: np.reshape(ends, (2, -1, 1)) for name, ends in bounds.items()})

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        """Each new observation's own mode."""
        return {name: self.estimate("mode", quantity) for name, quantity in self.quantities.items()}

    def at_mode(self, quantity: Quantity, marginal: bool | None = None) -> Numbers:
        return super().at_mode(quantity, quantity in self.quantities.values() or marginal)
