"""Samples a model, and tries harder, up to twice more, where the diagnostics are poor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayespe.compile.by_pytensor import NoGradient
from bayespe.compile.density import Compiled
from bayespe.compile.unconstrained import Unconstrained
from bayespe.errors import InputError, ModelError
from bayespe.layers.find import find_layers
from bayespe.layers.layer import Layer
from bayespe.layers.summed import SummedLayer
from bayespe.numbers import Array, is_constant
from bayespe.sampling.diagnostics import diagnose
from bayespe.sampling.draws import Draws, Gradients
from bayespe.sampling.modes import ascend
from bayespe.sampling.nuts import Tuning, run_nuts
from bayespe.sampling.request import Request
from bayespe.sampling.start import Start, find_start
from bayespe.sampling.steps import sample_by_steps
from bayespe.simplify.layers import without_layers
from bayespe.simplify.standardise import Measurements, funnel_prone, standardised
from bayespe.simplify.step import Simplified
from bayespe.solvers.layered import Layered
from bayespe.solvers.mode import start_point
from bayespe.solvers.solution import Solution

#: The most numbers that a trace may hold: draws times chains times parameters.
LARGEST_TRACE = 5 * 10**8
#: Elements this far apart are moved together to measure curvature, which bounds its cost.
_MOST_PROBES = 256
#: Above this R-hat, chains are in different places, and tuning from their pooled draws would mislead.
APART = 1.2
#: A run over more array elements takes seconds. One that is well within the limits of trust is then not repeated.
_COSTLY = 10**8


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
        draws = _tuned(exact, *prepared(exact), request, rng, persist)
    except NoGradient:
        return sample_by_steps(exact, request, rng)
    assert draws.gradients is not None
    layers = draws.gradients.simplified.layers
    while [layer for layer in layers if isinstance(layer, SummedLayer) and layer.widened(draws.points)]:
        draws = _tuned(exact, *prepared(exact, layers), request, rng, persist)
    return draws


def independent_draws(exact: Solution, request: Request, rng: np.random.Generator) -> Draws:
    shape = request.chains, request.draws
    points = exact.draws(request.chains * request.draws, rng)
    diagnostics = diagnose(points, shape, {}, constant={name: is_constant(x) for name, x in points.items()})
    return Draws(method=exact.method, points=points, shape=shape, diagnostics=diagnostics)


def _tuned(
    exact: Solution,
    simplified: Simplified,
    density: Compiled,
    request: Request,
    rng: np.random.Generator,
    persist: bool,
) -> Draws:
    start = find_start(density, rng, _hints(exact, simplified, density.space), exact.laws)
    best = _by_nuts(simplified, density, start, Tuning(tune=150 if start.fitted else 400), request, rng)
    if best.gradients is not None and best.diagnostics.worst()[0] > APART and not best.mirrored:
        # A chain may have found a mode that the search did not, and that outweighs those of the others.
        informed = find_start(density, rng, typical(density, best.gradients.u), density.space.shapes)
        if informed.modes and not (start.modes and informed.modes.value[0] < start.modes.value[0] + 1):
            start, best = informed, _by_nuts(simplified, density, informed, Tuning(tune=400), request, rng)
    adaptation = "diag" if start.frame.ndim == 2 else "low_rank"
    harder = [
        Tuning(tune=500, target_accept=0.95),
        Tuning(tune=1000, target_accept=0.99, thin=4, adaptation=adaptation),
    ]
    for tuning in harder[: 2 if exact.unsolved and persist else 1]:
        found = best.diagnostics
        if not persist and found.divergences < 3 and found.worst()[0] < 1.1:
            break
        work = best.stats["n_steps"].sum() * density.cost
        if work > _COSTLY and found.trusted() and found.worst()[0] < 1.025 and found.worst()[1] >= 200:
            break
        if found.good or (best.multimodal and found.worst()[0] > APART and not (best.mirrored and found.divergences)):
            break
        assert best.gradients is not None
        if not found.divergences:
            tuning = replace(tuning, target_accept=0.85, thin=2 * tuning.thin, adaptation=adaptation)
        refitted = start.refitted(best.gradients.u) if found.worst()[0] < APART else start
        again = _by_nuts(simplified, density, refitted, tuning, request, rng)
        best = max(best, again, key=lambda draws: draws.diagnostics.merit)
    return best


def typical(density: Compiled, u: Array) -> Array:
    """The last draws of some chains, the highest first, as starts for the search."""
    last = np.nan_to_num(u[:8, -1], posinf=0, neginf=0)
    return last[np.argsort(-density(last)[0])]


def prepared(exact: Solution, layers: Sequence[Layer] | None = None) -> tuple[Simplified, Compiled]:
    """The problem in the form that suits NUTS, and its compiled density. Raises NoGradient if there is none."""
    core = exact.core
    spec, layered = core.problem.spec, exact.hierarchical
    discrete = {name for name, parameter in spec.parameters.items() if parameter.discrete}
    if layers is None and (layered or discrete):
        layers = [
            layer
            for layer in find_layers(core.problem, spec.parameters, for_sampler=True)
            if layer.suits_sampler and layer.given and not (layered | discrete).isdisjoint(layer.names)
        ]
    if layers:
        core = core.then(lambda problem: without_layers(problem, layers, compiled=True))
    if any(parameter.discrete for parameter in core.problem.spec.parameters.values()):
        raise NoGradient("The model has discrete variables that cannot be summed out.")
    if names := funnel_prone(core.problem):
        measurements = _measured(core, names)
        core = core.then(lambda problem: standardised(problem, measurements))
    return core, Compiled(Unconstrained(core.problem))


def _measured(core: Simplified, names: list[str]) -> Measurements:
    """What the data say of each element, from the curvature at the mode of the non-centred form."""
    spec = core.problem.spec
    nothing = {name: (np.zeros(spec.size(name)),) * 2 for name in names}
    plain = standardised(core.problem, nothing)
    density = Compiled(space := Unconstrained(plain.problem))

    u = np.nan_to_num(space.unconstrain(start_point(space.spec))[0], posinf=0, neginf=0)
    u = ascend(density, u, 300)
    points, found = plain.restore(space.constrain(u[None]), np.random.default_rng(0)), {}
    for name in names:
        own, step = np.arange(space.dim)[space.places[name]], 1e-5
        probe, prior = np.arange(len(own)) % _MOST_PROBES, spec.prior(name).distribution
        moved = np.tile(u, (int(probe.max()) + 2, 1))
        moved[probe, own] += step
        slopes = density(moved)[1]
        gain = (slopes[-1, own] - slopes[probe, own]) / step - 1  # The data's precision, over the prior's.
        sigma = spec.program([prior.args["sigma"]])({k: x.reshape(*spec.shape(k), 1) for k, x in points.items()})[0]
        sigma = np.broadcast_to(sigma, (*spec.shape(name), 1)).ravel()
        with np.errstate(all="ignore"):
            x = np.log(points[name][:, 0]) if prior.family == "LogNormal" else points[name][:, 0]
            precision, value = gain / sigma**2, x + sigma * u[own] / gain
        usable = (gain > 1e-3) & np.isfinite(precision + value)
        found[name] = np.where(usable, precision, 0), np.where(usable, value, 0)
    return found


def _hints(exact: Solution, simplified: Simplified, space: Unconstrained) -> Array | None:
    """Starts at the quantiles of whatever is known exactly."""
    known = {name: law for name, law in exact.laws.items() if not exact.spec.parameters[name].constraint}
    if not known.keys() & space.shapes.keys():
        return None
    levels, wanted = np.array([0.5, 0.02, 0.98]), space.shapes.keys() & known.keys()
    points = {
        name: known[name].spread(levels) if name in wanted else np.repeat(x, 3, axis=1)
        for name, x in start_point(exact.spec).items()
    }
    return np.nan_to_num(space.unconstrain(simplified.project(points)), posinf=0, neginf=0)


def _by_nuts(
    simplified: Simplified, density: Compiled, start: Start, tuning: Tuning, request: Request, rng: np.random.Generator
) -> Draws:
    try:
        trace = run_nuts(density, start, tuning, request, int(rng.integers(2**62)))
    except RuntimeError as error:
        raise ModelError(f"The sampler could not run: {error}") from None
    space, shape, modes = density.space, (request.chains, request.draws), start.modes
    points = simplified.restore(space.constrain(trace.u.reshape(-1, space.dim)), rng)
    diagnostics = diagnose(
        {name: points[name] for name in (*space.shapes, *(name for x in simplified.layers for name in x.names))},
        shape,
        trace.stats,
        constant=space.constant_elements,
        at_walls=int(trace.at_wall.sum()),
        missed_modes=modes.missed(density, trace.u) if modes else 0,
    )
    return Draws(
        method="nuts",
        points=points,
        shape=shape,
        diagnostics=diagnostics,
        stats=trace.stats,
        gradients=Gradients(simplified, density, trace.u, trace.gradient),
        modes=simplified.restore(space.constrain(modes.u), np.random.default_rng(0)) if modes else None,
        mirrored=modes is not None and modes.mirrored,
    )
