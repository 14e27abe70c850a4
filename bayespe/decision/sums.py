"""Power as a sum over the sufficient statistics of a study's arms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from bayespe.decision.arms import Arm, data_sets, find_arms
from bayespe.decision.chances import Rule, explained, marginals, pooled, simulations_for
from bayespe.decision.regions import Element, deciding, elements_of, moved_by, of_one, of_two
from bayespe.decision.statistic import Statistic
from bayespe.laws.joint import Points
from bayespe.model.data import with_data_sets
from bayespe.numbers import Array, Numbers
from bayespe.pipeline.route import OneAtATime, run
from bayespe.solvers.prior import prior_of
from bayespe.solvers.quadrature import MANY
from bayespe.solvers.solution import Solution, solve

#: Nodes to an sd of a continuous statistic.
_PER_WIDTH = 6
#: The most values of one arm's statistic, and of all arms' together.
_MOST_NODES, _MOST_CELLS = 20_000, 4 * 10**6
#: The most posteriors in closed form to solve one by one.
_MOST_CHEAP = 100_000
#: Data that are less likely than this at every point are not analysed, and count in the error.
_NEGLIGIBLE = 1e-8
#: What rounding leaves of the probabilities of counts into the millions.
_ROUNDING = 1e-9
#: Where a prior is taken, as Normal scores.
_SCORES = np.linspace(-6, 6, 2001)


@dataclass(frozen=True, eq=False)
class _Axis:
    """One arm's statistic on a lattice. With ``shares`` the values of theta make one point, a mixture."""

    statistic: Statistic
    theta: Array
    nodes: Array
    step: float
    shares: Array | None = None

    @classmethod
    def of(cls, statistic: Statistic, theta: Array, shares: Array | None = None) -> "_Axis | None":
        found = statistic.lattice(theta, _PER_WIDTH) if np.isfinite(statistic.window(theta)).all() else None
        if found is None or len(found[0]) > _MOST_NODES or len(found[0]) * len(theta) > 20 * _MOST_CELLS:
            return None
        return cls(statistic, theta, *found, shares)

    def _mixed(self, values: Array) -> Array:
        return values if self.shares is None else self.shares[None] @ values

    def weights(self) -> Array:
        return self._mixed(self.statistic.density(self.nodes, self.theta[:, None])) * self.step

    def above(self, t: Array) -> Array:
        return self._mixed(self.statistic.survival(t, self.theta[:, None]))

    @property
    def kept(self) -> slice:
        return slice(None, None, 1 if self.statistic.discrete else 2)

    def coarser(self) -> "_Axis":
        own = replace(self, nodes=self.nodes[self.kept], step=self.step * self.kept.step)
        return own if self.shares is None else replace(own, theta=self.theta[::2], shares=2 * self.shares[::2])


def _joint(weights: Sequence[Array]) -> Array:
    """For each point, the weight of each combination of the axes' nodes."""
    found = np.ones((1, 1))
    for own in weights:
        found = (found[:, :, None] * own[:, None]).reshape(len(own), -1)
    return found


def _root(values: Array, row: Array, cell: Array) -> Array:
    """How far into each cell the cubic through its four nearest nodes crosses zero."""
    near = values[row, (cell + np.arange(-1, 3)[:, None]).clip(0, values.shape[1] - 1)]
    (first, second), rise = np.diff(near, 2, axis=0), near[2] - near[1]
    t = -near[1] / rise
    for _ in range(4):
        t = np.clip((t * (1 - t) * (first * (2 - t) + second * (1 + t)) / 6 - near[1]) / rise, 0, 1)
    return t


def _share_above(axes: Sequence[_Axis], chance: Array, level: float) -> Array:
    """The probability at each point that the chance exceeds the level. It has an axis for each arm."""
    lead = special.ndtri(chance.clip(1e-15, 1 - 1e-15)) - special.ndtri(level)
    smooth = [k for k, axis in enumerate(axes) if not axis.statistic.discrete]
    # The boundary is sought along the continuous statistic that crosses it most often.
    along = max(smooth, key=lambda k: np.diff(lead > 0, axis=k).sum(), default=len(axes) - 1)
    last, lead = axes[along], np.moveaxis(lead, along, -1).reshape(-1, len(axes[along].nodes))
    others = _joint([axis.weights() for axis in axes if axis is not last])
    if not smooth:
        return (others * (last.weights() @ (lead > 0).T)).sum(axis=1)
    row, cell = np.nonzero(np.diff(lead > 0))
    t = last.nodes[cell] + np.diff(last.nodes)[cell] * _root(lead, row, cell)
    return others @ (lead[:, 0] > 0) + (others[:, row] * last.above(t)) @ np.where(lead[row, cell] > 0, -1, 1)


def _power(axes: Sequence[_Axis], chance: Array, error: Array, level: float) -> Numbers:
    low, value, high = (_share_above(axes, chance + k * error, level) for k in (-2, 0, 2))
    doubt = np.maximum(high - value, value - low) + sum(np.abs(axis.weights().sum(axis=1) - 1) for axis in axes)
    if any(axis.shares is not None or not axis.statistic.discrete for axis in axes):
        coarse = chance[tuple(axis.kept for axis in axes)]
        doubt += np.abs(_share_above([axis.coarser() for axis in axes], coarse, level) - value)
    return Numbers.of(value.clip(0, 1), doubt + _ROUNDING)


@np.errstate(all="ignore")
def summed(rule: Rule, exact: Solution, points: Points | None, seed: int) -> Numbers | None:
    """At each point, or else over the prior. None if there are no statistics, or too many values of them."""
    if rule.reads_data or (arms := find_arms(rule.spec, rule.scattered)) is None:
        return None
    if points and any(not arm.argument.free <= points.keys() for arm in arms):
        return None
    found = None
    if not exact.unsolved and not exact.leaves and all(joint.independent for joint in exact.joints):
        found = _arm_by_arm(rule, arms, points)
    return found or (_cell_by_cell(rule, exact, arms, points, seed) if points else None)


def _axes(
    rule: Rule, arms: Sequence[Arm], points: Points | None, parents: Sequence[Element] = ()
) -> list[_Axis] | None:
    """Without points, each arm's statistic is averaged over the prior of the one element that it depends on."""
    if points:
        found = [_Axis.of(arm.statistic, arm.theta(rule.spec, points)) for arm in arms]
    else:
        if (prior := solve(prior_of(rule.spec))).unsolved:
            return None
        values = {name: prior.laws[name].spread(special.ndtr(_SCORES)) for name in {name for name, _ in parents}}
        shares = special.softmax(-(_SCORES**2) / 2)
        found = [_Axis.of(arm.statistic, arm.theta(rule.spec, values), shares) for arm in arms]
    return None if None in found else [axis for axis in found if axis]


def _arm_by_arm(rule: Rule, arms: Sequence[Arm], points: Points | None) -> Numbers | None:
    """Where each arm informs an independent element of its own, one posterior for each of its values serves all."""
    spec, parents = rule.spec, []
    for arm in arms:
        elements = elements_of(rule.scattered, arm.argument.free)
        own = moved_by(partial(arm.theta, spec), rule.scattered, elements) if len(elements) > 1 else elements
        if len(own) != 1 or own[0] in parents:
            return None
        parents += own
    if not (axes := _axes(rule, arms, points, parents)):
        return None
    size = max(len(axis.nodes) for axis in axes)
    if size * sum(len(arm.rows) for arm in arms) > 5 * _MOST_CELLS:
        return None
    try:
        batch = with_data_sets(spec, data_sets(spec, arms, [np.resize(axis.nodes, size) for axis in axes]))
        with explained():
            exact = run(batch, MANY).source.exact
    except OneAtATime:
        return None
    assert exact is not None
    probes = pooled(exact, rule.event.needs, np.random.default_rng(0))
    elements, by_element = deciding(rule.event, probes), dict(zip(parents, axes, strict=True))
    counts = [len(by_element[element].nodes) if element in by_element else 1 for element in elements]
    laws = [law for element, count in zip(elements, counts, strict=True) if (law := marginals(exact, element, count))]
    used = [by_element[element] for element in elements if element in by_element]
    if len(elements) > 2 or len(laws) < len(elements) or not used or np.prod(counts) > _MOST_CELLS:
        return None
    base = {name: x[:, :1] for name, x in probes.items()}
    found = of_two(rule.event, base, *laws) if len(laws) == 2 else of_one(rule.event, base, *laws)
    chance, error = (x.reshape([len(axis.nodes) for axis in used]) for x in found)
    power = _power(used, chance, error, rule.level)
    # A prior that is far wider than the data's own spread slips between its nodes.
    return power if points or power.error.max() < 1e-3 else None


def _cell_by_cell(rule: Rule, exact: Solution, arms: Sequence[Arm], points: Points, seed: int) -> Numbers | None:
    """A posterior for each likely combination of the statistics."""
    if not (axes := _axes(rule, arms, points)):
        return None
    shape = [len(axis.nodes) for axis in axes]
    if np.prod(shape, dtype=float) * len(axes[0].theta) > 10 * _MOST_CELLS:
        return None
    likely = _joint([axis.weights() for axis in axes]).max(axis=0) > _NEGLIGIBLE
    # Past the number of data sets that a simulation would take, a sum pays only if its terms are cheap and exact.
    cheap = not exact.unsolved and exact.method == "closed_form" and len(deciding(rule.event, rule.scattered)) == 1
    most = _MOST_CHEAP if cheap else 2 * len(axes[0].theta) * simulations_for(rule.spec, exact, points)
    if likely.sum() > most or likely.sum() * sum(len(arm.rows) for arm in arms) > 5 * _MOST_CELLS:
        return None
    places = np.nonzero(likely.reshape(shape))
    found = rule.chances(data_sets(rule.spec, arms, [a.nodes[at] for a, at in zip(axes, places, strict=True)]), seed)
    chance, error = np.zeros(shape), np.ones(shape)
    chance[places], error[places] = np.nan_to_num(found.value), np.nan_to_num(found.error, nan=1)
    return _power(axes, chance, error, rule.level)
