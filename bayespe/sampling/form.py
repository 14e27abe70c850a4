"""The form of a problem that suits NUTS: its layers integrated out, or else standardised."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bayespe.compile.by_pytensor import NoGradient
from bayespe.compile.density import Compiled
from bayespe.compile.unconstrained import Unconstrained
from bayespe.laws.joint import Points
from bayespe.layers.find import find_layers
from bayespe.layers.layer import Layer
from bayespe.numbers import Array
from bayespe.sampling.modes import ascend
from bayespe.simplify.layers import without_layers
from bayespe.simplify.standardise import Measurement, funnel_prone, remeasured, scale_of, standardised
from bayespe.simplify.step import Simplified
from bayespe.solvers.layered import Layered
from bayespe.solvers.mode import start_point
from bayespe.solvers.solution import Solution

#: Before anything is measured, the data count for this share of the prior's precision. With none, a long chain would
#: be too ill-conditioned to climb.
_FIRST_GUESS = 0.01
#: With more coefficients beside the layers, a term for each pair would cost more than it gains.
_MOST_FIXED = 16


class Form:
    def __init__(self, base: Simplified, measurements: Mapping[str, Measurement]) -> None:
        self.base, self.measurements = base, measurements
        self._own = standardised(base.problem, measurements)
        self.simplified = base.then(lambda _: self._own)
        self.density = Compiled(Unconstrained(self.simplified.problem))

    def declared(self, u: Array) -> Points:
        """The variables that are sampled, as the user declared them."""
        return self._own.restore(self.density.space.constrain(u), np.random.default_rng(0))

    def coordinates(self, points: Points) -> Array:
        return self.density.space.unconstrain(self._own.project(points))

    def measured(self, u: Array, names: Collection[str]) -> dict[str, Measurement]:
        """What the data say of these variables, around some points."""
        points, slopes, places = self.declared(u), self.density(u)[1].T, self.density.space.places
        spec = self.base.problem.spec
        return {name: remeasured(spec, name, self.measurements[name], points, slopes[places[name]]) for name in names}

    def shifts(self, u: Array, slope: Array) -> list[Array]:
        """Control variates for effects that can trade a shift with an intercept, by as much as their variance allows.

        Each is a gradient times a function of coordinates that it does not move, and so has mean zero.
        """
        spec, places, found = self.base.problem.spec, self.density.space.places, []
        scales = {name: scale_of(spec, name) for name in self.measurements if not spec.prior(name).distribution.steps}
        above = frozenset().union(*(scale.free for scale in scales.values()))
        if not scales or any(name in self.measurements or spec.parameters[name].constraint for name in above):
            return []
        fixed = [g for name, at in places.items() if name not in {*above, *self.measurements} for g in slope.T[at]]
        points = self.density.space.constrain(u)
        for name, scale in scales.items():
            if len(fixed) > _MOST_FIXED or spec.evaluate.size(scale) > 1:
                continue
            variance = spec.run([scale], {key: points[key] for key in scale.free})[0][0] ** 2
            weight = np.minimum(variance, np.quantile(variance, 0.995))  # Its own mean may be infinite.
            inverse_sd = np.sqrt(1 / variance[:, None] + self.measurements[name].precision)
            found += [weight * g for g in (np.vecdot(inverse_sd, slope[:, places[name]]), *fixed)] * bool(fixed)
        return [term / term.std() for term in found if 0 < term.std() < np.inf]


def prepared(exact: Solution, layers: Sequence[Layer] | None = None) -> Form:
    """Raises NoGradient if NUTS cannot sample the problem."""
    core = exact.core
    if layers := _layers(exact) if layers is None else layers:
        core = core.then(lambda problem: without_layers(problem, layers, compiled=True))
    if any(parameter.discrete for parameter in core.problem.spec.parameters.values()):
        raise NoGradient("The model has discrete variables that cannot be summed out.")
    names = funnel_prone(core.problem)
    return Form(core, _first_measurements(core, names) if names else {})


def _layers(exact: Solution) -> list[Layer]:
    problem = exact.core.problem
    wanted = exact.funnelled | {name for name, parameter in problem.spec.parameters.items() if parameter.discrete}
    solved = [joint for joint in exact.joints if isinstance(joint, Layered) and not joint.has_discrete_top]
    rest = set(problem.spec.parameters).difference(*(joint.block.names for joint in solved))
    layers = [layer for joint in solved for layer in joint.layers]
    layers += find_layers(problem, rest, for_sampler=True) if wanted & rest else []
    return [layer for layer in layers if layer.suits_sampler and layer.given and not wanted.isdisjoint(layer.names)]


@np.errstate(all="ignore")
def _first_measurements(core: Simplified, names: list[str]) -> dict[str, Measurement]:
    """About the mode given the layers' scales. Those are held, as the joint mode puts them at an extreme."""
    spec, guesses = core.problem.spec, {}
    for name in names:
        sigma, x = np.broadcast_arrays(spec.evaluate(scale_of(spec, name)), spec.evaluate(spec.node(name)))
        is_chain = spec.prior(name).distribution.steps is not None
        precision = np.nan_to_num(_FIRST_GUESS / sigma**2, posinf=0).ravel() * is_chain
        guesses[name] = Measurement(precision, precision * x.ravel())
    form, rng, found = Form(core, guesses), np.random.default_rng(0), dict[str, Measurement]()
    space, free = form.density.space, np.ones(form.density.dim)
    for name in frozenset().union(*(scale_of(spec, name).free for name in names)):
        free[space.places[name]] = 0
    u = np.nan_to_num(space.unconstrain(start_point(space.spec))[0], posinf=0, neginf=0)
    u = ascend(form.density, u, 300, free)
    for name in names:
        near = np.tile(u, (8, 1))
        steps = 1e-4 * rng.standard_normal((4, spec.size(name)))
        near[:, space.places[name]] += np.vstack([steps, -steps])
        found |= form.measured(near, [name])
    return found
