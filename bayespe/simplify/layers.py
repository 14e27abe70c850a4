"""Integrates layers out. They come back as draws from their conditionals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayespe.graph.nodes import constant
from bayespe.laws.joint import Points
from bayespe.layers.layer import Layer, count_of
from bayespe.model.nonlinear import nonlinear_variables
from bayespe.model.problem import Problem
from bayespe.model.records import Distribution, Factor
from bayespe.simplify.step import Simplified


def without_layers(problem: Problem, layers: Sequence[Layer], *, compiled: bool) -> Simplified:
    """``compiled`` asks for densities that a sampler can use, and not for those that NumPy evaluates best."""
    absorbed = {factor for layer in layers for factor in layer.factors}
    integrals = [
        Factor(
            name=layer.names[0],
            role="potential",
            logp=layer.graph if compiled else layer.log_marginal,
            nonlinear=frozenset(nonlinear_variables(problem.spec, layer.factors)),
        )
        for layer in layers
    ]
    gone = {name for layer in layers for name in layer.names}
    # A variable on top keeps its prior's record, though a layer that it depends on may have taken the density.
    kept = [
        replace(f, logp=constant(0.0), distribution=Distribution("Integrated"), forward=None) if f in absorbed else f
        for f in problem.spec.factors
        if f not in absorbed or (f.role == "prior" and f.name not in gone)
    ]

    def restore(points: Points, rng: np.random.Generator) -> Points:
        count = count_of(points)
        for layer in layers:
            points = points | layer.draw(points, rng.uniform(1e-16, 1, (layer.size, count)))
        return points

    return Simplified(problem.only([*kept, *integrals]), restore, as_declared=not layers, layers=tuple(layers))
