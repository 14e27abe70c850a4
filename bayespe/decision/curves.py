"""Computes the risks of rules: summed over a sufficient statistic, or simulated with common random numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayespe import losses
from bayespe.decision.rules import apply_rule, is_sampled
from bayespe.decision.statistic import Statistic, find_statistic
from bayespe.estimates.quantity import count_of, of_model
from bayespe.laws.joint import Points
from bayespe.model.families import family_of
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.pipeline.batches.tasks import Portable, run_tasks
from bayespe.solvers.prior import draw_data, draw_prior, prior_of, require_generative
from bayespe.solvers.quadrature import MANY
from bayespe.solvers.solution import solve

#: The Pareto shape above which simulated losses have no usable mean. Squared errors are skewed even where they have
#: every moment, so this is more lenient than the limit for draws.
_HEAVIEST_TAIL = 0.8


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


def _is_function_of(statistic: Statistic, problem: Problem, rule: Any, points: Points) -> bool:
    """Whether a rule gives the same for simulated data as for the stand-ins with the same statistic."""
    if rule == "moments":
        return family_of(statistic.factor.distribution.family).mean_suffices or not statistic.shape
    if not callable(rule):
        return True
    spread = {name: x[:, np.linspace(0, x.shape[1] - 1, 500).astype(int)] for name, x in points.items()}
    drawn = draw_data(problem.spec, spread, np.random.default_rng(0), 500)
    stand_ins = statistic.data(statistic.of(drawn[statistic.factor.name]))
    own, other = (apply_rule(problem.spec, rule, problem.loss, problem.names, data) for data in (drawn, stand_ins))
    return bool(
        np.allclose(
            own, other, rtol=1e-9, atol=1e-9 * np.nanstd(np.nan_to_num(own, posinf=0, neginf=0)), equal_nan=True
        )
    )


@np.errstate(all="ignore")
def summed(problem: Problem, points: Points) -> Curves | None:
    spec = problem.spec
    require_generative(spec)
    statistic = find_statistic(spec, problem.support)
    if statistic is None or (lattice := statistic.lattice(theta := points[statistic.name][0], 64)) is None:
        return None
    if not all(
        _is_function_of(statistic, problem, rule, points) and not is_sampled(spec, rule)
        for rule in problem.rules.values()
    ):
        return None
    (nodes, step), truth = lattice, _truth(spec, problem.names, points)
    actions = np.stack(
        [apply_rule(spec, rule, problem.loss, problem.names, statistic.data(nodes)) for rule in problem.rules.values()]
    )
    first, last = (
        np.searchsorted(nodes, end + side * step / 2)
        for end, side in zip(statistic.window(theta), (-1, 1), strict=True)
    )
    value, error, bias = np.zeros((3, len(actions), len(theta)))
    for point, window in enumerate(map(slice, first, last)):
        weights, own = statistic.density(nodes[window], theta[point]) * step, actions[..., window]
        terms = np.where(weights > 0, problem.loss(truth[:, point, None], own).sum(axis=1) * weights, 0)
        value[:, point], error[:, point] = _total(terms, statistic.discrete)
        error[:, point] += abs(weights.sum() - 1) * np.abs(value[:, point])
        bias[:, point] = _length(np.where(weights > 0, (own - truth[:, point, None]) * weights, 0).sum(axis=2))
    return Curves(value, error, bias, error[:, None] + error, "sufficient statistic")


def _length(bias: Array) -> Array:
    return bias[:, 0] if bias.shape[1] == 1 else np.linalg.norm(bias, axis=1)


def _total(terms: Array, exact: bool) -> tuple[Array, Array]:
    """Each row's sum and its error. A trapezoid sum whose terms do not fall at an end is infinite."""
    value = terms.sum(axis=1)
    error = 1e-8 * np.abs(terms).sum(axis=1)  # The actions' own.
    if exact:
        return value, error
    error += np.ptp([4 * terms[:, k::4].sum(axis=1) for k in range(4)], axis=0) / 2
    for end, inner in ((0, 8), (-1, -9)):
        ratio = np.abs(terms[:, end] / terms[:, inner]) ** (1 / 8)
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
    if law.discrete or (curves := summed(problem, {name: law.spread(special.ndtr(z))})) is None:
        return None
    weights = special.softmax(-(z**2) / 2)
    value, error = _total(curves.value * weights, False)
    error = (error + curves.error @ weights)[:, None]
    return Curves(value[:, None], error, np.nan * error, error[:, None] + error, curves.method)


def _losses(job: Portable, points: Points | None, count: int, seed: tuple[int, int]) -> tuple[Array, Array]:
    """Each rule's loss on simulated data sets, and the sum of its errors. The seed alone fixes the random numbers."""
    spec, (rules, loss, names) = job.spec, job.extras
    rng = np.random.default_rng(seed)
    points = {k: np.repeat(x, count, axis=1) for k, x in points.items()} if points else draw_prior(spec, count, rng)
    data, truth = draw_data(spec, points, rng, count), _truth(spec, names, points)
    actions = np.stack([apply_rule(spec, rule, loss, names, data, int(rng.integers(2**31))) for rule in rules.values()])
    with np.errstate(all="ignore"):
        return loss(truth, actions).sum(axis=1), (actions - truth).sum(axis=2)


@np.errstate(all="ignore")
def simulated(problem: Problem, points: Points | None, seed: int, simulations: int | None, executor: Any) -> Curves:
    spec = problem.spec
    if simulations is None:
        built_in = [rule for rule in problem.rules.values() if isinstance(rule, str)]
        closed = not {"mle", "moments"} & set(built_in) and (not built_in or solve(spec, MANY).method == "closed_form")
        small = sum(map(spec.size, spec.parameters)) == 1
        simulations = (
            200 if any(is_sampled(spec, rule) for rule in built_in) else 40_000 if closed else 4000 if small else 1000
        )
        simulations //= int(np.clip(count_of(points or {}) / 10, 1, 10))
        simulations = max(200, min(simulations, 4 * 10**7 // sum(spec.evaluate(f.logp).size for f in spec.observed)))
    grid = [points and {k: x[:, i : i + 1] for k, x in points.items()} for i in range(count_of(points or {}))]
    counts = [len(part) for part in np.array_split(range(simulations), 4)]
    job = Portable(problem.model, problem.data, (problem.rules, problem.loss, problem.names), spec)
    tasks = [(job, point, count, (seed, part)) for point in grid for part, count in enumerate(counts)]
    done = dict(run_tasks(_losses, tasks, executor))
    value, error, bias = np.zeros((3, len(problem.rules), len(grid)))
    paired = np.zeros((len(problem.rules), *value.shape))
    for point in range(len(grid)):
        own, offsets = zip(*(done[4 * point + part] for part in range(4)), strict=True)
        x = np.concatenate(own, axis=1)
        heavy = chains.tail_shape(np.nan_to_num(x, posinf=0)) > _HEAVIEST_TAIL
        value[:, point], error[:, point] = np.where(heavy, np.nan, x.mean(axis=1)), x.std(axis=1) / np.sqrt(simulations)
        bias[:, point], paired[..., point] = (
            _length(np.sum(offsets, axis=0) / simulations),
            (x[:, None] - x).std(axis=2) / np.sqrt(simulations),
        )
    return Curves(value, np.where(np.isfinite(value), error, np.nan), bias, paired, "simulation")
