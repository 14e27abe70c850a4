"""Makes Draws of what another sampler gave."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayespe.compile.by_pytensor import NoGradient
from bayespe.numbers import Array, is_constant
from bayespe.sampling.diagnostics import diagnose
from bayespe.sampling.draws import Draws, Gradients
from bayespe.sampling.form import prepared
from bayespe.sampling.start import find_start, typical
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
    draws = Draws(
        method="given", points=points, shape=(chains, length), diagnostics=diagnostics, stats=stats, gradients=gradients
    )
    return draws if gradients is None else _with_modes(draws, gradients)


def _with_modes(draws: Draws, gradients: Gradients) -> Draws:
    """The search that a fit begins with, which may find a mode that these draws never reached."""
    density, rng = gradients.density, np.random.default_rng(0)
    if not np.isfinite(gradients.slope).all():
        return draws  # Some lie outside the support, which the verdict reports.
    if (modes := find_start(density, rng, typical(density, gradients.u), density.space.shapes).modes) is None:
        return draws
    diagnostics = replace(draws.diagnostics, missed_modes=modes.missed(density, gradients.u))
    points = gradients.simplified.restore(density.space.constrain(modes.u), rng)
    return replace(draws, diagnostics=diagnostics, modes=points, mirrored=modes.mirrored)


def _as_declared(x: Array, dtype: str) -> Array:
    """A fraction stays one, so that the verdict can name it."""
    return x.astype(dtype) if np.isfinite(x).all() and (x == np.rint(x)).all() else x


def _gradients(exact: Solution, points: dict[str, Array], shape: tuple[int, int]) -> Gradients | None:
    try:
        form = prepared(exact)
    except NoGradient:
        return None
    simplified, density = form.simplified, form.density
    u = density.space.unconstrain(simplified.project(points))
    return Gradients(simplified, density, u.reshape(*shape, -1), density(u)[1].reshape(*shape, -1))
