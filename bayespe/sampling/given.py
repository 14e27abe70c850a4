"""Makes Draws of what another sampler gave."""

from collections.abc import Mapping

import numpy as np

from bayespe.compile.density import NoGradient
from bayespe.numbers import Array, is_constant
from bayespe.sampling.diagnostics import diagnose
from bayespe.sampling.draws import Draws, Gradients
from bayespe.sampling.run import prepared
from bayespe.solvers.solution import Solution


def as_draws(arrays: Mapping[str, Array], stats: dict[str, Array], exact: Solution | None) -> Draws:
    """``arrays`` have the shape (element, chain, draw). With a model, its gradient is computed at each draw."""
    _, chains, length = next(iter(arrays.values())).shape
    points, gradients = {name: x.reshape(len(x), -1) for name, x in arrays.items()}, None
    constant = {name: is_constant(x) for name, x in points.items()}
    if all(mask.all() for mask in constant.values()):
        constant = {}  # Nothing moved, so the chains are stuck.
    if exact is not None:
        rng, spec = np.random.default_rng(0), exact.spec
        points = {name: _as_declared(x, spec.node(name).dtype) for name, x in points.items()}
        points = exact.core.restore(points, rng) | points
        constant = {name: mask for name, mask in constant.items() if spec.parameters[name].bijection}
        gradients = _gradients(exact, points, (chains, length)) if exact.unsolved else None
    diagnostics = diagnose({name: points[name] for name in arrays}, (chains, length), stats, constant=constant)
    return Draws(
        method="given", points=points, shape=(chains, length), diagnostics=diagnostics, stats=stats, gradients=gradients
    )


def _as_declared(x: Array, dtype: str) -> Array:
    """A fraction stays one, so that the verdict can name it."""
    return x.astype(dtype) if np.isfinite(x).all() and (x == np.rint(x)).all() else x


def _gradients(exact: Solution, points: dict[str, Array], shape: tuple[int, int]) -> Gradients | None:
    try:
        simplified, density = prepared(exact)
    except NoGradient:
        return None
    u = density.space.unconstrain(simplified.project(points))
    return Gradients(simplified, density, u.reshape(*shape, -1), density(u)[1].reshape(*shape, -1))
