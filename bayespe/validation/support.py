"""Finds draws that the model cannot produce."""

from collections.abc import Mapping

import numpy as np

from bayespe.compile.unconstrained import Unconstrained
from bayespe.labels import Layout
from bayespe.numbers import Array
from bayespe.sampling.draws import Draws
from bayespe.solvers.solution import Solution
from bayespe.validation.moments import spaced

#: Array elements spent on looking for draws of zero density.
_BUDGET = 1e8


def outside(draws: Mapping[str, Array], exact: Solution, layouts: Mapping[str, Layout]) -> list[str]:
    found, support, count = [], exact.support, 0
    for name, layout in layouts.items():
        x = draws[name].reshape(len(draws[name]), -1)
        bad, count = (x < support.lower[name]) | (x > support.upper[name]) | np.isinf(x), x.shape[1]
        if exact.spec.parameters[name].discrete:
            bad |= x != np.rint(x)
        if exact.spec.parameters[name].constraint == "simplex":
            rows = x.reshape(-1, layout.shape[-1], count)
            bad |= np.broadcast_to(np.abs(rows.sum(axis=1, keepdims=True) - 1) > 1e-4, rows.shape).reshape(x.shape)
        for element in np.flatnonzero(bad.any(axis=1))[:1]:
            found.append(
                f"{bad[element].sum()} draws of {layout.labels(name)[element]} are outside its support, such as "
                f"{x[element][bad[element]][0]:g}"
            )
    for (a, i), (b, j) in sorted(support.ordered):
        if a in layouts and b in layouts and (wrong := (draws[a][i] > draws[b][j]).sum()):
            found.append(
                f"{wrong} draws are outside the support: {layouts[a].labels(a)[i]} exceeds {layouts[b].labels(b)[j]}"
            )
    return found


def impossible(draws: Draws, exact: Solution) -> list[str]:
    """Draws beyond a wall that is more than a bound. A draw on its very bound may only have been rounded."""
    suspects = np.arange(draws.count)
    if draws.gradients is not None and set(exact.spec.parameters) <= set(draws.gradients.density.space.shapes):
        suspects = np.flatnonzero(np.isnan(draws.gradients.slope).any(axis=2))
    if not len(suspects):
        return []
    space = Unconstrained(exact.short().problem)
    spec = space.spec
    suspects = suspects[spaced(len(suspects), max(10, int(_BUDGET / spec.program(spec.outputs).cost)))]
    u = space.unconstrain({name: x[:, suspects] for name, x in draws.points.items()})
    if not (inside := np.isfinite(u).all(axis=1)).any():
        return []
    points = space.constrain(u[inside])  # This undoes the rounding of a fixed sum.
    return [
        f"{lost} draws of {', '.join(sorted(factor.variables))} have zero density under '{factor.name}'"
        for factor in spec.factors
        if factor.variables and (lost := (spec.logp(points, [factor]) == -np.inf).sum())
    ]
