"""Frequentist and Bayes risk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from bayespe import losses
from bayespe.errors import InputError, ModelError
from bayespe.frequentist.rules import apply_rule, check_rule, is_sampled
from bayespe.frequentist.statistic import Statistic, find_statistic
from bayespe.inference.exact import Exact
from bayespe.inference.prior import draw_data, draw_prior, prior_of, require_proper_prior
from bayespe.inference.quadrature import MANY
from bayespe.inference.sampling import whole_seed
from bayespe.laws.joint import Points
from bayespe.many.tasks import Portable, run_tasks
from bayespe.model.graph import walk
from bayespe.model.read import read
from bayespe.model.spec import Spec
from bayespe.model.support import Support, find_support
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.posterior.quantity import of_model

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Risk:
    """Arrays have an entry for each point, and for several rules a row for each. A Bayes risk has no points."""

    value: Any
    error: Any
    #: Under squared loss: the bias (for a vector, its length) and the variance. Otherwise None.
    bias: Any
    variance: Any
    rules: tuple[str, ...]
    at: Mapping[str, Array]
    #: "sufficient statistic" or "simulation".
    method: str
    #: Pairs (better, worse): nowhere on the grid worse, and somewhere better, by more than three errors.
    dominance: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def dominant(self) -> str | None:
        """The rule that dominates all the others, if one does."""
        return next(
            (
                a
                for a in self.rules
                if len(self.rules) > 1 and all((a, b) in self.dominance for b in self.rules if b != a)
            ),
            None,
        )

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {
            name: x if x.ndim == 1 else np.linalg.norm(x.reshape(len(x), -1), axis=1) for name, x in self.at.items()
        }
        columns = {name if self.at[name].ndim == 1 else f"|{name}|": x for name, x in columns.items()}
        for row, rule in enumerate(self.rules):
            for title, values in (("", self.value), (" error", self.error)):
                columns[rule + title] = np.reshape(values, (len(self.rules), -1))[row]
        return pd.DataFrame(columns)

    def __repr__(self) -> str:
        verdicts = [f"{a} dominates {b}." for a, b in self.dominance] or ["No rule dominates another."] * (
            len(self.rules) > 1
        )
        table = self.table.to_string(index=False, max_rows=25, float_format="{:.6g}".format)
        return "\n".join([f"{'Risk' if self.at else 'Bayes risk'} by {self.method}", table, *verdicts, *self.notes])

    def plot(self) -> Any:
        """The risk curves. Returns the figure."""
        from bayespe.pictures.checks import plot_risk

        return plot_risk(self.table, self.rules, self.dominance)


@dataclass(frozen=True, eq=False)
class _Problem:
    model: Any
    data: Mapping[str, Any] | None
    spec: Spec
    support: Support
    rules: Mapping[str, Any]
    loss: losses.Loss
    names: Sequence[str]


@dataclass(frozen=True, eq=False)
class _Curves:
    """Arrays of shape (rule, point); ``paired`` is the error of the difference of two rules."""

    value: Array
    error: Array
    bias: Array
    paired: Array
    method: str


def _problem(
    model: Any, data: Mapping[str, Any] | None, rule: Any, loss: Any, of: Any, default: Sequence[str] | None
) -> _Problem:
    spec = read(model, data)
    if not spec.observed:
        raise ModelError("The model has no observed variable, so there are no data for a rule to act on.")
    several = rule if isinstance(rule, Mapping | list | tuple) else [rule]
    rules = dict(several) if isinstance(several, Mapping) else {}
    for one in () if isinstance(several, Mapping) else several:
        name = one if isinstance(one, str) else getattr(one, "__name__", "rule").replace("<lambda>", "rule")
        rules[name if name not in rules else f"{name} {len(rules) + 1}"] = one
    for one in rules.values():
        check_rule(one)
    names = [of] if isinstance(of, str) else list(of or default or spec.parameters)
    for name in names:
        if name not in spec.parameters and name not in spec.deterministics:
            raise InputError(
                f"The model has no variable '{name}'. It has: {', '.join([*spec.parameters, *spec.deterministics])}."
            )
    return _Problem(model, data, spec, find_support(spec), rules, losses.as_loss(loss), names)


def risk(
    model: Any,
    rule: Any,
    loss: Any,
    *,
    at: Mapping[str, Any],
    seed: int | None = None,
    of: str | Sequence[str] | None = None,
    data: Mapping[str, Any] | None = None,
    simulations: int | None = None,
    executor: Any = None,
) -> Risk:
    """The expected loss of a rule over repeated data, at each true value of the parameters.

    Parameters
    ----------
    rule : str, function, or a list or dict of them
        "bayes", "map", "mean", "median", "mle", "moments", or a function of one data set's observed variables by name.
    at : dict
        The points for each parameter that the data depend on. A single value holds at all points.
    of : str or list, optional
        What is estimated; by default the variables in ``at``. A vector's loss is summed over its elements.
    simulations : int, optional
        Data sets for each point, where there is no sufficient statistic to sum over.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Spreads the simulations.
    """
    if not isinstance(at, Mapping) or not at:
        raise InputError("at must map each parameter to its points, as in at={'p': [0.1, 0.5]}.")
    problem = _problem(model, data, rule, loss, of, list(at))
    points = _grid(problem, at)
    curves = _summed(problem, points) or _simulated(problem, points, whole_seed(seed), simulations, executor)
    shown = {name: np.moveaxis(x.reshape(*problem.spec.shape(name), -1), -1, 0) for name, x in points.items()}
    return _result(problem, curves, shown, isinstance(rule, Mapping | list | tuple))


def bayes_risk(
    model: Any,
    rule: Any,
    loss: Any,
    *,
    seed: int | None = None,
    of: str | Sequence[str] | None = None,
    data: Mapping[str, Any] | None = None,
    simulations: int | None = None,
    executor: Any = None,
) -> Risk:
    """The risk of a rule, averaged over the model's prior. The arguments are those of ``risk``."""
    problem = _problem(model, data, rule, loss, of, None)
    require_proper_prior(problem.spec, "The Bayes risk")
    curves = _over_prior(problem) or _simulated(problem, None, whole_seed(seed), simulations, executor)
    return _result(problem, curves, {}, isinstance(rule, Mapping | list | tuple))


def _grid(problem: _Problem, at: Mapping[str, Any]) -> Points:
    spec, points = problem.spec, {}
    needed = frozenset().union(
        *(factor.logp.free for factor in spec.observed), *(spec.node(name).free for name in problem.names)
    )
    for name in sorted(needed - set(at)):
        raise InputError(f"at needs a value for '{name}' too.")
    for name, given in at.items():
        if name not in spec.parameters:
            raise InputError(
                f"at names '{name}', which is not a free variable. Those are: {', '.join(spec.parameters)}."
            )
        x, shape = np.asarray(given, float), spec.shape(name)
        if x.shape != shape and x.shape[1:] != shape:
            raise InputError(
                f"Each point of '{name}' must have the shape {shape}, but at gives an array of shape {x.shape}."
            )
        points[name] = x.reshape(-1, spec.size(name)).T
        if not np.isfinite(x).all() or not x.size:
            raise InputError(f"The points of '{name}' must be finite numbers.")
    if len(counts := {x.shape[1] for x in points.values()} - {1}) > 1:
        raise InputError(f"The parameters in at have different numbers of points: {sorted(counts)}.")
    points = {name: np.broadcast_to(x, (len(x), max(counts, default=1))) for name, x in points.items()}
    # The true value may lie outside the prior's support, but not outside the likelihood's.
    for factor in spec.observed:
        checks = [
            c
            for node in walk([factor.logp])
            if node.kind == "Check"
            for c in node.args[1:]
            if c.free and not c.data & factor.value.data
        ]  # type: ignore[union-attr]
        for holds in spec.run(checks, points) if checks and factor.distribution.family != "Uniform" else ():
            for index in np.flatnonzero(~holds.all(axis=0))[:1]:
                raise InputError(f"Point {index} of at is not a valid parameter for '{factor.name}'.")
    return points


def _truth(problem: _Problem, points: Points) -> Array:
    quantities = of_model(problem.spec)
    return np.concatenate([quantities[name].compute(points) for name in problem.names]) * 1.0


def _is_function_of(statistic: Statistic, problem: _Problem, rule: Any, points: Points) -> bool:
    """Whether a rule gives the same for simulated data as for the stand-ins with the same statistic."""
    if rule == "moments":
        return (
            statistic.factor.distribution.family
            in ("Bernoulli", "Binomial", "Poisson", "Exponential", "Gamma", "Geometric", "NegativeBinomial")
            or not statistic.shape
        )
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
def _summed(problem: _Problem, points: Points) -> _Curves | None:
    spec = problem.spec
    prior_of(spec)
    statistic = find_statistic(spec, problem.support)
    if statistic is None or (lattice := statistic.lattice(theta := points[statistic.name][0], 64)) is None:
        return None
    if not all(
        _is_function_of(statistic, problem, rule, points) and not is_sampled(spec, rule)
        for rule in problem.rules.values()
    ):
        return None
    (nodes, step), truth = lattice, _truth(problem, points)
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
    return _Curves(value, error, bias, error[:, None] + error, "sufficient statistic")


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
def _over_prior(problem: _Problem) -> _Curves | None:
    spec = problem.spec
    if sum(map(spec.size, spec.parameters)) > 1 or (prior := Exact(prior_of(spec))).unsolved:
        return None
    ((name, law),), z = prior.laws.items(), np.linspace(-6.5, 6.5, 391)
    if law.discrete or (curves := _summed(problem, {name: law.spread(special.ndtr(z))})) is None:
        return None
    weights = special.softmax(-(z**2) / 2)
    value, error = _total(curves.value * weights, False)
    error = (error + curves.error @ weights)[:, None]
    return _Curves(value[:, None], error, np.nan * error, error[:, None] + error, curves.method)


def _losses(job: Portable, points: Points | None, count: int, seed: tuple[int, int]) -> tuple[Array, Array]:
    """Each rule's loss on simulated data sets, and the sum of its errors. The seed alone fixes the random numbers."""
    spec, (rules, loss, names) = job.spec, job.extras
    rng = np.random.default_rng(seed)
    points = (
        draw_prior(spec, count, rng)
        if points is None
        else {name: np.repeat(x, count, axis=1) for name, x in points.items()}
    )
    data, quantities = draw_data(spec, points, rng, count), of_model(spec)
    truth = np.concatenate([quantities[name].compute(points) for name in names])
    actions = np.stack([apply_rule(spec, rule, loss, names, data, int(rng.integers(2**31))) for rule in rules.values()])
    with np.errstate(all="ignore"):
        return loss(truth, actions).sum(axis=1), (actions - truth).sum(axis=2)


@np.errstate(all="ignore")
def _simulated(problem: _Problem, points: Points | None, seed: int, simulations: int | None, executor: Any) -> _Curves:
    spec = problem.spec
    if simulations is None:
        built_in = [rule for rule in problem.rules.values() if isinstance(rule, str)]
        closed = not {"mle", "moments"} & set(built_in) and (not built_in or Exact(spec, MANY).method == "closed_form")
        small = sum(map(spec.size, spec.parameters)) == 1
        simulations = (
            200 if any(is_sampled(spec, rule) for rule in built_in) else 40_000 if closed else 4000 if small else 1000
        )
        simulations //= 1 if points is None else int(np.clip(next(iter(points.values())).shape[1] / 10, 1, 10))
        simulations = max(200, min(simulations, 4 * 10**7 // sum(spec.evaluate(f.logp).size for f in spec.observed)))
    if simulations < 20:
        raise InputError(f"simulations must be at least 20, not {simulations}.")
    grid = (
        [None]
        if points is None
        else [
            {name: x[:, i : i + 1] for name, x in points.items()} for i in range(next(iter(points.values())).shape[1])
        ]
    )
    counts = [len(part) for part in np.array_split(range(simulations), 4)]
    job = Portable(problem.model, problem.data, (problem.rules, problem.loss, problem.names), spec)
    tasks = [(job, point, count, (seed, part)) for point in grid for part, count in enumerate(counts)]
    done = dict(run_tasks(_losses, tasks, executor))
    value, error, bias = np.zeros((3, len(problem.rules), len(grid)))
    paired = np.zeros((len(problem.rules), *value.shape))
    for point in range(len(grid)):
        own, offsets = zip(*(done[4 * point + part] for part in range(4)), strict=True)
        x = np.concatenate(own, axis=1)
        heavy = chains.tail_shape(np.nan_to_num(x, posinf=0)) > 0.8
        value[:, point], error[:, point] = np.where(heavy, np.nan, x.mean(axis=1)), x.std(axis=1) / np.sqrt(simulations)
        bias[:, point], paired[..., point] = (
            _length(sum(offsets) / simulations),
            (x[:, None] - x).std(axis=2) / np.sqrt(simulations),
        )
    return _Curves(value, np.where(np.isfinite(value), error, np.nan), bias, paired, "simulation")


@np.errstate(all="ignore")
def _result(problem: _Problem, curves: _Curves, at: Mapping[str, Array], several: bool) -> Risk:
    names, lead = tuple(problem.rules), curves.value - curves.value[:, None]
    margin = 3 * np.nan_to_num(curves.paired)
    beats = (lead >= -margin).all(axis=2) & (lead > margin).any(axis=2)
    notes = [
        f"The risk of {name} is withheld at {np.isnan(row).sum()} point(s): the rule gives no estimate for some data "
        "sets, "
        "or its losses are too heavy-tailed to average."
        for name, row in zip(names, curves.value, strict=True)
        if np.isnan(row).any()
    ]

    def shaped(x: Array) -> Any:
        x = x if at else x[:, 0]
        return x if several else x[0] if at else float(x[0])

    squared = isinstance(problem.loss, losses.Squared) and bool(at)
    return Risk(
        value=shaped(curves.value),
        error=shaped(curves.error),
        rules=names,
        at=at,
        method=curves.method,
        notes=tuple(notes),
        bias=shaped(curves.bias) if squared else None,
        variance=shaped(np.maximum(curves.value - curves.bias**2, 0)) if squared else None,
        dominance=tuple((names[a], names[b]) for a, b in np.argwhere(beats)),
    )
