"""The posterior over new observations."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayespe.conjugate.predictive import closed_predictive
from bayespe.errors import InputError, Unavailable
from bayespe.estimates.derived import LARGEST_SAMPLE, from_marginals
from bayespe.estimates.quantity import Quantity, of_variable
from bayespe.estimates.region import Region
from bayespe.estimates.sampled import SampledSource
from bayespe.estimates.source import Ask, Source
from bayespe.graph.evaluate import Misfit
from bayespe.graph.links import Linker
from bayespe.graph.nodes import reads
from bayespe.labels import layout_of
from bayespe.laws.density import Density
from bayespe.laws.draws import Chains, Replicates
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law
from bayespe.model.data import as_inputs, with_data
from bayespe.model.gaps import unpredictable
from bayespe.model.records import Factor
from bayespe.model.shapes import misfit
from bayespe.model.simulate import draws_at_once, simulate
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers, Status
from bayespe.pipeline.route import Fit
from bayespe.solvers.prior import replicate

_ANYWHERE = {"Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "Gumbel", "SkewNormal", "MvNormal", "MvStudentT"}


def predictive_fit(fit: Fit, data: Mapping[str, Any] | None) -> Fit:
    assert fit.source.exact is not None
    spec = fit.source.exact.spec
    if not spec.observed:
        raise Unavailable("The model has no observed variable to predict.")
    return Fit(source=PredictiveSource(fit.source, *_for_new_rows(spec, {} if data is None else data)))


def _for_new_rows(old: Spec, data: Mapping[str, Any]) -> tuple[Spec, list[str]]:
    """The model with the new covariates and stand-ins for the observations, and the variables that go with the rows."""
    arrays = {key: x[..., 0] for key, x in as_inputs(old, data).items()}
    sources = {factor.name: str(factor.source) for factor in old.observed}
    # An observed variable that is given is a stand-in, unless another variable is to be predicted from it.
    held = {
        name
        for factor in old.observed
        if factor.forward and factor.source not in arrays
        for name in factor.forward.follows
        if sources[name] in arrays and np.isfinite(arrays[sources[name]]).all()
    }
    arrays |= {key: np.ones(arrays[key].shape) for name, key in sources.items() if key in arrays and name not in held}
    new, changed = with_data(old, arrays), set(arrays)
    latent = _per_row(old, new, arrays)

    def is_affected(factor: Factor) -> bool:
        return bool(changed & factor.logp.data or factor.logp.free.intersection(latent))

    for factor in (factor for factor in old.observed if factor.forward):
        if factor.source is not None and factor.source not in arrays and is_affected(factor):
            new = with_data(new, {factor.source: np.ones(_implied_shape(new, factor.name))})
            changed.add(factor.source)

    def wanted(factor: Factor) -> bool:
        return bool(factor.forward and factor.name not in held and (is_affected(factor) or changed <= set(arrays)))

    new = replace(new, factors=tuple(factor for factor in new.factors if factor.role != "data" or wanted(factor)))
    if problem := misfit(replace(new, factors=tuple(new.observed), deterministics={})):
        raise InputError(problem)
    return new, latent


def _per_row(old: Spec, new: Spec, arrays: Mapping[str, Array]) -> list[str]:
    """The free variables whose prior or number follows the new data. The posterior says nothing of the new ones."""
    fresh = [key for key, x in arrays.items() if not np.array_equal(x, old.data[key][..., 0])]
    longer = with_data(old, {key: np.concatenate([arrays[key]] * 2) for key in fresh if arrays[key].ndim})
    found: list[str] = []
    for name in (name for name in new.parameters if name in old.parameters):
        logp = new.prior(name).logp
        if reads(logp, fresh) or logp.free.intersection(found):
            found.append(name)
        elif new.parameters[name].start.data.intersection(fresh):
            start = old.parameters[name].start
            found += [name] * any(spec.evaluate.shape(start) != old.shape(name) for spec in (new, longer))
    return found


def _implied_shape(spec: Spec, name: str) -> tuple[int, ...]:
    """The shape to which the arguments of an observed variable broadcast a single observation."""
    factor = next(factor for factor in spec.observed if factor.name == name)
    declared = spec.data[str(factor.source)].shape[:-1]
    rank = len(declared) - factor.support_rank
    single = with_data(spec, {name: np.ones((1,) * rank + declared[rank:])})
    try:
        shape = single.evaluate.shape(next(factor.logp for factor in single.observed if factor.name == name))
    except Misfit as error:
        raise InputError(f"The new data do not fit together in '{name}' ({error}). Give every covariate.") from None
    return shape[:rank] + declared[rank:] if len(shape) >= rank else declared


class PredictiveSource(Source):
    def __init__(self, parent: Source, spec: Spec, latent: list[str]) -> None:
        super().__init__()
        assert parent.exact is not None
        self.parent, self.spec, self.latent = parent, spec, latent
        linker, self.closed = Linker(spec.evaluate, parent.exact.support.positive), {}
        self.quantities = {}
        for factor in spec.observed:
            assert factor.value is not None
            layout = layout_of(spec, factor.name, spec.evaluate.shape(factor.value))
            self.quantities[factor.name] = of_variable(factor.name, layout, factor.value.dtype != "float64")
            follows = factor.forward and any(other.name in factor.forward.follows for other in spec.observed)
            direct = not (follows or factor.logp.free.intersection(latent)) and unpredictable(spec, factor) is None
            sound = not (isinstance(parent, SampledSource) and parent.disowned)
            if direct and sound and (law := closed_predictive(spec, linker, parent.exact.joints, factor)) is not None:
                self.closed[factor.name] = law
        self.method = "closed_form" if len(self.closed) == len(self.quantities) else "simulation"
        self._size = sum(quantity.layout.size for quantity in self.quantities.values())

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        law = self.law(quantity)
        route = "draws" if isinstance(law, Chains) else "simulation" if isinstance(law, Replicates) else "closed_form"
        return super().answer(quantity, ask).by(route)

    def _observations(self, points: Points, rng: np.random.Generator) -> Points:
        count = next(iter(points.values())).shape[1]
        points = dict(points)
        for name in self.latent:
            points[name] = simulate(self.spec, self.spec.prior(name), points, rng, count).reshape(-1, count)
        return {name: x.reshape(-1, count) for name, x in replicate(self.spec, points, rng, count).items()}

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        return self._observations(self.parent.draws(count, rng), rng)

    @cached_property
    def _sample(self) -> tuple[Points, tuple[int, int], Any]:
        parent, rng = self.parent, np.random.default_rng(0)
        assert parent.exact is not None
        most = 2**17 if all(map(draws_at_once, self.spec.observed)) else 2**14
        wanted = int(np.clip(2**22 // self._size, 2**12, most))
        if isinstance(parent, SampledSource) and parent.exact.unsolved:
            repeats = max(1, wanted // parent.sample.count // 4)
            points = {name: np.repeat(x, repeats, axis=1) for name, x in parent.sample.points.items()}
            return self._observations(points, rng), (parent.sample.shape[0], parent.sample.shape[1] * repeats), "chains"
        count = 2 ** int(np.log2(wanted // 16))
        points, weights = parent.exact.even_sample(16, count)
        return self._observations(points, rng), (16, count), weights

    def _log_density(self, points: Points) -> Array:
        return self.spec.logp(points, self.spec.observed)[None]

    def _law(self, quantity: Quantity) -> Law:
        if quantity.variable in self.closed:
            return self.closed[quantity.variable]
        if not quantity.needs:
            return Known(Numbers.of(quantity.compute({})[:, 0]))
        law = from_marginals(quantity, self.closed, partial(self._simulated, quantity))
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
        bounds = {name: law.bounds() for name, law in self.closed.items() if isinstance(law, Density)}
        for factor in (factor for factor in self.spec.observed if factor.distribution.family in _ANYWHERE):
            bounds[factor.name] = np.outer([-1, 1], np.full(self.quantities[factor.name].layout.size, np.inf))  # type: ignore[assignment]
        return Region({name: np.reshape(ends, (2, -1, 1)) for name, ends in bounds.items()})

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        """Each new observation's own mode."""
        return {name: self.law(quantity).mode() for name, quantity in self.quantities.items()}
