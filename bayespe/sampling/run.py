"""Chooses how to draw from a posterior."""

import numpy as np

from bayespe.compile.by_pytensor import NoGradient
from bayespe.errors import InputError
from bayespe.layers.summed import SummedLayer
from bayespe.numbers import Array, is_constant
from bayespe.sampling.attempts import Attempts
from bayespe.sampling.diagnostics import diagnose
from bayespe.sampling.draws import Draws
from bayespe.sampling.form import Form, prepared
from bayespe.sampling.request import Request
from bayespe.sampling.start import Start, find_start, start_near
from bayespe.sampling.steps import sample_by_steps
from bayespe.solvers.layered import Layered
from bayespe.solvers.mode import start_point
from bayespe.solvers.solution import Solution

#: The most numbers that a trace may hold: draws times chains times parameters.
LARGEST_TRACE = 5 * 10**8
#: With more coordinates, the curvature at a hierarchy's mode is a poor frame.
_FEW = 12


def sample(exact: Solution, request: Request, *, persist: bool = True) -> Draws:
    """Without ``persist``, only chains that diverge or disagree plainly are run again, and only once."""
    spec, rng = exact.spec, np.random.default_rng(request.seed)
    if (size := sum(map(spec.size, spec.parameters)) * request.draws * request.chains) > LARGEST_TRACE:
        raise InputError(
            f"The trace would hold {size:.2g} numbers, and the limit is {LARGEST_TRACE:.0e}. Ask for fewer draws."
        )
    if not exact.unsolved and any(isinstance(joint, Layered) and joint.has_discrete_top for joint in exact.joints):
        return independent_draws(exact, request, rng)
    try:
        draws = _by_nuts(exact, prepared(exact), request, rng, persist)
    except NoGradient:
        return sample_by_steps(exact, request, rng)
    assert draws.gradients is not None
    layers = draws.gradients.simplified.layers
    while [layer for layer in layers if isinstance(layer, SummedLayer) and layer.widened(draws.points)]:
        draws = _by_nuts(exact, prepared(exact, layers), request, rng, persist)
    return draws


def independent_draws(exact: Solution, request: Request, rng: np.random.Generator) -> Draws:
    shape = request.chains, request.draws
    points = exact.draws(request.chains * request.draws, rng)
    diagnostics = diagnose(points, shape, {}, constant={name: is_constant(x) for name, x in points.items()})
    return Draws(method=exact.method, points=points, shape=shape, diagnostics=diagnostics)


def _by_nuts(exact: Solution, form: Form, request: Request, rng: np.random.Generator, persist: bool) -> Draws:
    with form.density.watched(request.require_time):
        start = _at_known_peak(exact, form, rng) or find_start(form.density, rng, _hints(exact, form), exact.laws)
    matters = bool(exact.unsolved) and persist
    rough = not start.fitted or (form.density.dim > _FEW and bool(exact.hierarchical))
    attempts = Attempts(form, start, request, rng, spare=not exact.unsolved)
    return attempts.best(2 if matters else 1, persist=persist, pilot=matters and rough)


def _at_known_peak(exact: Solution, form: Form, rng: np.random.Generator) -> Start | None:
    """The search is not made again where quadrature has made it over the same variables, and found one maximum."""
    space = form.density.space
    peak = {name: x for joint in exact.joints for name, x in (joint.only_peak or {}).items()}
    if peak.keys() != space.shapes.keys() or form.measurements:
        return None
    return start_near(form.density, space.unconstrain(peak), rng)


def _hints(exact: Solution, form: Form) -> Array | None:
    """Starts at the quantiles of whatever is known exactly."""
    space, simplified = form.density.space, form.simplified
    known = {name: law for name, law in exact.laws.items() if not exact.spec.parameters[name].constraint}
    if not known.keys() & space.shapes.keys():
        return None
    levels, wanted = np.array([0.5, 0.02, 0.98]), space.shapes.keys() & known.keys()
    points = {
        name: known[name].spread(levels) if name in wanted else np.repeat(x, 3, axis=1)
        for name, x in start_point(exact.spec).items()
    }
    return np.nan_to_num(space.unconstrain(simplified.project(points)), posinf=0, neginf=0)
