"""The posterior over new observations."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayespe.conjugate.predictive import closed_predictive
from bayespe.errors import InputError, Unavailable
from bayespe.inference.prior import draw_data
from bayespe.labels import layout_of
from bayespe.laws.density import Density
from bayespe.laws.draws import Chains, Replicates
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law
from bayespe.laws.mapped import Mapped
from bayespe.model.links import Linker
from bayespe.model.spec import Spec
from bayespe.numbers import Numbers, Status
from bayespe.posterior.derived import LARGEST_SAMPLE
from bayespe.posterior.quantity import Quantity, of_variable
from bayespe.posterior.solve import Fit
from bayespe.posterior.source import SampledSource, Source


def predictive_fit(fit: Fit, data: Mapping[str, Any] | None) -> Fit:
    assert fit.source.exact is not None
    spec = fit.source.exact.spec
    if not spec.observed:
        raise Unavailable("The model has no observed variable to predict.")
    return Fit(source=PredictiveSource(fit.source, _for_new_rows(spec, data or {})))


def _for_new_rows(spec: Spec, data: Mapping[str, Any]) -> Spec:
    """The model with the new covariates, and with stand-in observations of the shape that those imply."""
    spec = spec.only(factor for factor in spec.factors if factor.variable is not None or factor.role != "data")
    new, given, stand_ins = spec.with_data(data), {spec.input_name(name) for name in data}, {}
    for factor in new.observed:
        assert factor.value is not None
        if given & factor.logp.data and not given & factor.value.data:
            try:
                shape = _implied_shape(new, factor)
            except ValueError as error:
                raise InputError(
                    f"The new data do not fit together in '{factor.name}' ({error}). Give every covariate."
                ) from None
            stand_ins[factor.name] = np.ones(shape)
    new = new.with_data(stand_ins)
    return replace(
        new,
        factors=tuple(
            f for f in new.factors if f.role != "data" or not stand_ins or f.name in stand_ins or given & f.logp.data
        ),
    )


def _implied_shape(spec: Spec, factor: Any) -> tuple[int, ...]:
    declared = spec.evaluate.shape(factor.value)

    def shapes(distribution: Any) -> list[tuple[int, ...]]:
        own = [spec.evaluate.shape(node) for node in distribution.args.values()]
        return own + [shape for part in distribution.parts for shape in shapes(part)]

    rows = [
        shape[: factor.logp.ndim]
        for shape in shapes(factor.distribution)
        if len(shape) >= factor.logp.ndim + (factor.distribution.family == "Mixture" and len(shape) == 1)
    ]
    if not rows:
        inputs = [
            spec.sources[x]
            for x in factor.variable.owner.inputs
            if x in spec.sources and spec.sources[x].dtype == "float64"
        ]
        rows = [spec.evaluate.shape(node)[: factor.logp.ndim] for node in inputs]
    batch = np.broadcast_shapes((1,) * factor.logp.ndim, *rows)
    return (*batch, *declared[factor.logp.ndim :])


class PredictiveSource(Source):
    def __init__(self, parent: Source, spec: Spec) -> None:
        super().__init__()
        assert parent.exact is not None
        self.parent, self.spec = parent, spec
        linker, self.closed = Linker(spec, parent.exact.support.positive), {}
        self.quantities = {}
        for factor in spec.observed:
            assert factor.value is not None
            layout = layout_of(spec, factor.name, spec.evaluate.shape(factor.value))
            self.quantities[factor.name] = of_variable(factor.name, layout, factor.value.dtype != "float64")
            if (law := closed_predictive(spec, linker, parent.exact.joints, factor)) is not None:
                self.closed[factor.name] = law
        self.method = "closed_form" if len(self.closed) == len(self.quantities) else "simulation"
        self._size = sum(quantity.layout.size for quantity in self.quantities.values())

    def _observations(self, points: Points, rng: np.random.Generator) -> Points:
        count = next(iter(points.values())).shape[1]
        return {name: x.reshape(-1, count) for name, x in draw_data(self.spec, points, rng, count).items()}

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        return self._observations(self.parent.draws(count, rng), rng)

    @cached_property
    def _sample(self) -> tuple[Points, tuple[int, int], Any]:
        parent, rng = self.parent, np.random.default_rng(0)
        assert parent.exact is not None
        wanted = int(np.clip(2**22 // self._size, 2**12, 2**17))
        if isinstance(parent, SampledSource) and parent.exact.unsolved:
            repeats = max(1, wanted // int(np.prod(parent.run.shape)) // 4)
            points = {name: np.repeat(x, repeats, axis=1) for name, x in parent.points.items()}
            return self._observations(points, rng), (parent.run.shape[0], parent.run.shape[1] * repeats), "chains"
        count = 2 ** int(np.log2(wanted // 16))
        points, weights = parent.exact.even_sample(16, count)
        return self._observations(points, rng), (16, count), weights

    def _law(self, quantity: Quantity) -> Law:
        size = quantity.layout.size
        if quantity.variable in self.closed:
            return self.closed[quantity.variable]
        if not quantity.needs:
            return Known(Numbers.of(quantity.compute({})[:, 0]))
        only = self.closed.get(min(quantity.needs)) if len(quantity.needs) == 1 else None
        if isinstance(only, Density) and only.size == size == 1:
            name = min(quantity.needs)
            return Mapped(
                only,
                np.zeros(1, int),
                lambda x, e: quantity.compute({name: np.reshape(x, (1, -1))}).reshape(np.shape(x)),
                quantity.discrete,
            )
        if isinstance(self.parent, SampledSource) and not self.parent.trusted:
            return Known(Numbers.withheld(size, Status.UNRELIABLE))
        if self._size * 2**12 > LARGEST_SAMPLE:
            return Known(Numbers.withheld(size, Status.TOO_LARGE))
        points, shape, weights = self._sample
        values = quantity.compute(points).reshape(size, *shape)
        return (
            Chains(values, discrete=quantity.discrete)
            if isinstance(weights, str)
            else Replicates(values, weights, discrete=quantity.discrete)
        )

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        """Each new observation's own mode."""
        return {name: self.law(quantity).mode() for name, quantity in self.quantities.items()}
