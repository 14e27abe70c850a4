"""Computes the risks of rules: summed over a sufficient statistic, or simulated with common random numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import interpolate, ndimage, special

from bayespe import losses
from bayespe.decision.least_favourable import MinimaxRule
from bayespe.decision.repeats import affordable, drawn, repeated
from bayespe.decision.rules import apply_rule, for_one_data_set, is_sampled
from bayespe.decision.statistic import Statistic, find_statistic
from bayespe.decision.sufficiency import sees_only_statistic
from bayespe.estimates.quantity import of_model
from bayespe.laws.density import Density
from bayespe.laws.joint import Points
from bayespe.model.families import family_of
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers
from bayespe.numerics import chains
from bayespe.numerics.breaks import all_crossings
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.line import Line, finite_or
from bayespe.pipeline.batches.tasks import Portable
from bayespe.solvers.prior import draw_data, prior_of, require_generative
from bayespe.solvers.quadrature import MANY
from bayespe.solvers.solution import solve

#: The Pareto shape above which simulated losses have no usable mean. Squared errors are skewed even where they have
#: every moment, so this is more lenient than the limit for draws.
_HEAVIEST_TAIL = 0.8
#: A trapezoid sum that may be off by a larger part of itself has met a jump, and is done again between the jumps.
_ROUGH = 1e-3
#: A rule whose slope changes abruptly by this part of itself has a corner. Less can be the noise of its search.
_CORNER = 0.05
#: Each value of a discrete statistic puts jumps in the risk. With more of them, a Bayes risk is simulated.
_MOST_COUNTS = 300


@dataclass(frozen=True, eq=False)
class Problem:
    model: Any
    data: Mapping[str, Any] | None
    spec: Spec
    support: Support
    rules: Mapping[str, Any]
    loss: losses.Loss
    names: Sequence[str]


@dataclass(frozen=True, eq=False)
class Curves:
    """Arrays of shape (rule, point); ``paired`` is the error of the difference of two rules."""

    value: Array
    error: Array
    bias: Array
    paired: Array
    method: str


def _truth(spec: Spec, names: Sequence[str], points: Points) -> Array:
    quantities = of_model(spec)
    return np.concatenate([quantities[name].compute(points) for name in names]) * 1.0


def _is_function_of(statistic: Statistic, problem: Problem, rule: Any, theta: Array, nodes: Array) -> bool:
    """Whether a rule is certain to give the same for all data sets with the same statistic."""
    spec, name, rng = problem.spec, statistic.factor.name, np.random.default_rng(0)
    if statistic.is_the_observation:
        return True
    if rule == "moments":
        return family_of(statistic.factor.distribution.family).mean_suffices or not statistic.shape
    if not callable(rule):
        return True
    if statistic.discrete:  # Simulated counts could be all zero.
        sets = rng.integers(2, size=(*statistic.shape, 32)) * 1.0
    else:
        sets = draw_data(spec, {statistic.name: rng.choice(theta, (1, 32))}, rng, 32)[name]
    pairs = np.stack([sets, statistic.data(statistic.of(sets))[name]], axis=-1).reshape(*statistic.shape, -1)
    if isinstance(rule, MinimaxRule):  # It is a function of the statistic of its own model, which may be another.
        own = rule.statistic_of(pairs)
        return np.allclose(own[::2], own[1::2], rtol=1e-12, atol=1e-12 * statistic.width)
    wanted, pairs = (np.moveaxis(x, -1, 0) for x in (statistic.data(nodes)[name], pairs))
    return sees_only_statistic(for_one_data_set(spec, rule, name), wanted, pairs, statistic.discrete)


@dataclass(frozen=True, eq=False)
class _Lattice:
    """Each rule's action at evenly spaced values of the statistic: an array of shape (rule, element, node)."""

    problem: Problem
    statistic: Statistic
    nodes: Array
    step: float
    actions: Array

    @classmethod
    def of(cls, problem: Problem, points: Points) -> "_Lattice | None":
        spec, rules = problem.spec, problem.rules.values()
        require_generative(spec)
        statistic = find_statistic(spec, problem.support)
        if statistic is None or (found := statistic.lattice(theta := points[statistic.name][0], 64)) is None:
            return None
        if any(
            is_sampled(spec, rule) or not _is_function_of(statistic, problem, rule, theta, found[0]) for rule in rules
        ):
            return None
        data = statistic.data(found[0])
        actions = np.stack([apply_rule(spec, rule, problem.loss, problem.names, data) for rule in rules])
        return cls(problem, statistic, *found, actions)

    def summed(self, points: Points) -> Curves:
        statistic, loss, nodes = self.statistic, self.problem.loss, self.nodes
        theta, truth = points[statistic.name][0], _truth(self.problem.spec, self.problem.names, points)
        low, high = statistic.window(theta)
        first, last = np.searchsorted(nodes, low - self.step / 2), np.searchsorted(nodes, high + self.step / 2)
        value, error, bias, least = np.zeros((4, len(self.actions), len(theta)))
        for point, window in enumerate(map(slice, first, last)):
            weights, own = statistic.density(nodes[window], theta[point]) * self.step, self.actions[..., window]
            each = loss(truth[:, point, None], own).sum(axis=1)
            value[:, point], error[:, point] = _total(np.where(weights > 0, each * weights, 0), statistic.discrete)
            error[:, point] += abs(weights.sum() - 1) * np.abs(value[:, point])
            bias[:, point] = _length(np.where(weights > 0, (own - truth[:, point, None]) * weights, 0).sum(axis=2))
            least[:, point] = each.min(axis=1)
        # A loss may have a well, about the truth or where it compares, that lies between two nodes.
        well = (least - loss(truth, truth).sum(axis=0) > _ROUGH * np.abs(value)) & (not loss.convex)
        well |= bool(losses.margins_of(loss, truth, truth))
        rough = ((error > _ROUGH * np.abs(value)) | well) & np.isfinite(value) & (not statistic.discrete)
        for number in np.flatnonzero(rough.any(axis=1)).tolist():
            at = rough[number]
            found = self._between_jumps(number, theta[at], truth[:, at], nodes[first[at]], nodes[last[at] - 1])
            better = np.isfinite(found.value)
            at[at] = better
            value[number, at], error[number, at] = found.value[better], found.error[better]
        return Curves(value, error, bias, error[:, None] + error, "sufficient statistic")

    def _between_jumps(self, number: int, theta: Array, truth: Array, low: Array, high: Array) -> Numbers:
        """One rule's risks by adaptive quadrature. A spline stands in for a built-in rule wherever that is smooth."""
        problem, statistic, known = self.problem, self.statistic, self.actions[number]
        rule = list(problem.rules.values())[number]
        spline = interpolate.CubicSpline(self.nodes, finite_or(known, 0), axis=1)
        bends = np.pad(
            np.abs(np.diff(known, 4)) / np.abs(np.gradient(known, axis=1))[:, 2:-2], ((0, 0), (2, 2)), "edge"
        )
        # A corner disturbs a spline for some nodes on either side.
        uneven = ndimage.maximum_filter1d(~(bends < _CORNER).all(axis=0), 21) | callable(rule)

        def action(t: Array) -> Array:
            values, exact = spline(t), uneven[np.searchsorted(self.nodes, t).clip(max=len(uneven) - 1)]
            if exact.any():
                values[:, exact] = apply_rule(problem.spec, rule, problem.loss, problem.names, statistic.data(t[exact]))
            return values

        def loss(t: Array, point: Array) -> Array:
            t, point = np.broadcast_arrays(t, point)
            return problem.loss(truth[:, point], action(t)).sum(axis=0)

        def margins(t: Array, point: Array) -> list[Array]:
            t, point = np.broadcast_arrays(t, point)
            found = []
            for own, value in zip(action(t), truth[:, point], strict=True):
                found += [x.reshape(t.shape) - value for x in problem.loss.corners(own.ravel()).T]
                found += losses.margins_of(problem.loss, value, own)
            return found

        breaks = all_crossings(margins, grid := np.linspace(low, high, 37, axis=1))
        line = Line(
            curve=lambda t, point: np.log(statistic.density(t, theta[point])),
            lower=low,
            upper=high,
            hints=grid,
            density=0,
        )
        found = Density(line, tabulate(line, 1e-8)).expect(loss, breaks)
        return Numbers.of(found.value, found.error + 1e-5 * np.abs(found.value))  # The spline's, and the actions' own.

    def over_counts(self, prior: Density) -> Numbers:
        """The Bayes risks for a discrete statistic. As a function of the truth, the risk jumps with the loss."""
        problem, statistic, found = self.problem, self.statistic, []
        for actions in self.actions:

            def risk(theta: Array, element: Array, actions: Array = actions) -> Array:
                truth = _truth(problem.spec, problem.names, {statistic.name: theta.reshape(1, -1)})
                weights = statistic.density(self.nodes, theta.reshape(-1, 1))
                terms = problem.loss(truth[..., None], actions[:, None]).sum(axis=0) * weights
                return np.where(weights > 0, terms, 0).sum(axis=1).reshape(theta.shape)

            found.append(prior.expect(risk, np.unique(problem.loss.corners(actions[0]))[None]))
        return Numbers.join(found)


@np.errstate(all="ignore")
def summed(problem: Problem, points: Points) -> Curves | None:
    lattice = _Lattice.of(problem, points)
    return None if lattice is None else lattice.summed(points)


def _length(bias: Array) -> Array:
    return bias[:, 0] if bias.shape[1] == 1 else np.linalg.norm(bias, axis=1)


def _total(terms: Array, exact: bool) -> tuple[Array, Array]:
    """Each row's sum and its error. A trapezoid sum whose terms do not fall at an end is infinite."""
    value = terms.sum(axis=1)
    error = 1e-8 * np.abs(terms).sum(axis=1)  # The actions' own.
    if exact:
        return value, error
    # Sixth differences all but vanish where the terms are smooth, and add up to 32 times each jump.
    error += np.abs(np.diff(terms, 6)).sum(axis=1) / 64
    for end, inner in ((0, 8), (-1, -9)):
        # Terms that begin within the last few nodes have met a step, and say nothing of the tail.
        ratio = np.where(terms[:, inner] == 0, 0.99, np.abs(terms[:, end] / terms[:, inner]) ** (1 / 8))
        matters = np.abs(terms[:, end]) > 1e-9 * np.abs(terms).max(axis=1)
        value = np.where(matters & (ratio > 0.9999), np.inf, value)
        error += np.where(matters, np.abs(terms[:, end]) / (1 - ratio), 0)
    return value, np.where(np.isfinite(value), error, np.nan)


@np.errstate(all="ignore")
def over_prior(problem: Problem) -> Curves | None:
    spec = problem.spec
    if sum(map(spec.size, spec.parameters)) > 1 or (prior := solve(prior_of(spec))).unsolved:
        return None
    ((name, law),), z = prior.laws.items(), np.linspace(-6.5, 6.5, 391)
    if law.discrete or (lattice := _Lattice.of(problem, {name: law.spread(special.ndtr(z))})) is None:
        return None
    # Where the risk itself jumps, the error falls only as the step does.
    for z in (z, np.linspace(z[0], z[-1], 8 * len(z))):  # noqa: B020
        curves, weights = lattice.summed({name: law.spread(special.ndtr(z))}), special.softmax(-(z**2) / 2)
        value, error = _total(curves.value * weights, False)
        error += curves.error @ weights
        if lattice.statistic.discrete or not (error > _ROUGH * np.abs(value)).any():
            break
    if lattice.statistic.discrete and not problem.loss.convex and np.isfinite(value).all():
        if len(lattice.nodes) <= _MOST_COUNTS and list(problem.names) == [name] and isinstance(law, Density):
            found = lattice.over_counts(law)
            value, error = found.value, found.error + 1e-6 * np.abs(found.value)  # The actions' own.
        elif isinstance(problem.loss, losses.ZeroOne) or (error > _ROUGH * np.abs(value)).any():
            return None
    value, error = value[:, None], error[:, None]
    return Curves(value, error, np.nan * error, error[:, None] + error, curves.method)


def _losses(job: Portable, points: Points | None, count: int, seed: tuple[int, int]) -> tuple[Array, Array, Array]:
    """Each rule's loss on simulated data sets, the sum of its errors, and the size of a jump that they may have missed.

    The seed alone fixes the random numbers.
    """
    spec, (rules, loss, names) = job.spec, job.extras
    rng = np.random.default_rng(seed)
    points, data = drawn(spec, points, count, rng)
    truth = _truth(spec, names, points)
    actions = np.stack([apply_rule(spec, rule, loss, names, data, int(rng.integers(2**31))) for rule in rules.values()])
    with np.errstate(all="ignore"):
        each, centre = loss(truth, actions).sum(axis=1), np.median(actions, axis=2, keepdims=True)
        # A loss that never varied may differ for rarer actions, or in a narrow well about the truth.
        level, jump = np.ptp(each, axis=1) == 0, np.zeros(len(rules))
        for other in (centre + 2 * (actions - centre), centre + 4 * (actions - centre), truth + 0 * actions) * int(
            level.any()
        ):
            jump = np.maximum(jump, finite_or(np.abs(loss(truth, other).sum(axis=1) - each), 0).max(axis=1))
        return each, (actions - truth).sum(axis=2), jump * level * np.ptp(actions, axis=2).any(axis=1)


@np.errstate(all="ignore")
def simulated(problem: Problem, points: Points | None, seed: int, simulations: int | None, executor: Any) -> Curves:
    spec = problem.spec
    if simulations is None:
        built_in = [rule for rule in problem.rules.values() if isinstance(rule, str)]
        closed = not {"mle", "moments"} & set(built_in) and (not built_in or solve(spec, MANY).method == "closed_form")
        small = sum(map(spec.size, spec.parameters)) == 1
        usual = (
            200 if any(is_sampled(spec, rule) for rule in built_in) else 40_000 if closed else 4000 if small else 1000
        )
        simulations = affordable(spec, points, usual)
    job = Portable(problem.model, problem.data, (problem.rules, problem.loss, problem.names), spec)
    done = repeated(_losses, job, points, seed, simulations, executor)
    value, error, bias = np.zeros((3, len(problem.rules), len(done)))
    paired = np.zeros((len(problem.rules), *value.shape))
    for point, parts in enumerate(done):
        own, offsets, jumps = zip(*parts, strict=True)
        x = np.concatenate(own, axis=1)
        heavy = chains.tail_shape(np.nan_to_num(x, posinf=0)) > _HEAVIEST_TAIL
        value[:, point] = np.where(heavy, np.nan, x.mean(axis=1))
        # What two more losses like the most extreme would change.
        lump = 2 * np.maximum(np.abs(x - value[:, point, None]).max(axis=1), np.max(jumps, axis=0)) / simulations
        error[:, point] = np.hypot(x.std(axis=1) / np.sqrt(simulations), lump)
        bias[:, point], paired[..., point] = (
            _length(np.sum(offsets, axis=0) / simulations),
            (x[:, None] - x).std(axis=2) / np.sqrt(simulations),
        )
    return Curves(value, np.where(np.isfinite(value), error, np.nan), bias, paired, "simulation")
