"""Frequentist and Bayes risk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bayespe import losses
from bayespe.arguments import Data, Executor, Model, Names, Seed, labelled, one_of, some_of
from bayespe.decision.curves import Curves, Problem, over_prior, simulated, summed
from bayespe.decision.repeats import AT, as_given, simulation_of, true_values
from bayespe.decision.rules import check_rule
from bayespe.errors import ModelError
from bayespe.model.read import read
from bayespe.model.support import find_support
from bayespe.numbers import Array
from bayespe.solvers.prior import require_proper_prior

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

type Rule = str | Callable[..., ArrayLike | Mapping[str, ArrayLike]]
type Rules = Rule | Sequence[Rule] | Mapping[str, Rule]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Risk:
    """The risks of one rule or several.

    Attributes
    ----------
    value, error : array or float
        An entry for each point, and for several rules a row for each. A Bayes risk has no points. The error is a
        standard error if the risk was simulated, and otherwise an estimate of the numerical error.
    bias, variance : array or None
        Under squared loss and at points: the bias (for a vector, its length) and the variance.
    rules : tuple of str
        The rules' names.
    at : dict
        The true values of each parameter, with the points along the first axis.
    method : str
        "sufficient statistic" or "simulation".
    dominance : tuple
        Pairs (better, worse): nowhere on the grid worse, and somewhere better, by more than three errors.
    notes : tuple of str
        Why any risk is withheld.
    """

    value: Array | float
    error: Array | float
    bias: Array | None
    variance: Array | None
    rules: tuple[str, ...]
    at: Mapping[str, Array]
    method: str
    dominance: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def dominant(self) -> str | None:
        """The rule that dominates all the others, if one does."""
        wins = [better for better, _ in self.dominance]
        return next((rule for rule in wins if wins.count(rule) == len(self.rules) - 1), None)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each point, with each rule's risk and its error."""
        import pandas as pd

        columns = {name: x for name, x in self.at.items() if x.ndim == 1}
        columns |= {f"|{k}|": np.linalg.norm(x.reshape(len(x), -1), axis=1) for k, x in self.at.items() if x.ndim > 1}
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

    def plot(self) -> "Figure":
        """The risk curves.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.checks import plot_risk

        return plot_risk(self.table, self.rules, self.dominance)


def _problem(
    model: Any, data: Mapping[str, Any] | None, rule: Any, loss: Any, of: Any, at: Mapping[str, Any]
) -> Problem:
    spec = read(model, data)
    if not spec.observed:
        raise ModelError("The model has no observed variable, so there are no data for a rule to act on.")
    known = [*spec.parameters, *spec.deterministics]
    estimated = [one_of("A name in at", name, spec.parameters) for name in at or spec.parameters]
    names = estimated if of is None else some_of("of", of, known)
    return Problem(model, data, spec, find_support(spec), _rules(rule), losses.as_loss(loss), names)


def _rules(rule: Any) -> dict[str, Any]:
    rules = {}
    if isinstance(rule, Mapping):
        rules = {str(name): one for name, one in labelled("rule", rule, "a dict of at least one named rule").items()}
    else:
        for one in rule if isinstance(rule, list | tuple) and rule else [rule]:
            name = one if isinstance(one, str) else getattr(one, "__name__", "rule").replace("<lambda>", "rule")
            rules[name if name not in rules else f"{name} {len(rules) + 1}"] = one
    for one in rules.values():
        check_rule(one)
    return rules


def risk(
    model: Model,
    rule: Rules,
    loss: losses.LossLike,
    *,
    at: Mapping[str, ArrayLike],
    seed: Seed = None,
    of: Names | None = None,
    data: Data | None = None,
    simulations: int | None = None,
    executor: Executor | None = None,
) -> Risk:
    """The expected loss of a rule over repeated data, at each true value of the parameters.

    Parameters
    ----------
    model : pm.Model
        It is never altered.
    rule : str, function, or a list or dict of them
        "bayes", "map", "mean", "median", "mle", "moments", or a function of one data set's observed variables by name.
    loss : Loss or function
        One from ``bayespe.losses``, or any function ``loss(theta, action)``.
    at : dict
        The points for each parameter that the data depend on. A single value holds at all points.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same numbers.
    of : str or list, optional
        What is estimated; by default the variables in ``at``. A vector's loss is summed over its elements.
    data : dict, optional
        Replaces observed values or pm.Data by name, which sets the design, such as the sample size.
    simulations : int, optional
        Data sets for each point, at least 20, where there is no sufficient statistic to sum over.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Spreads the simulations.

    Returns
    -------
    Risk
        The risk at each point, and which rules dominate.
    """
    labelled("at", at, AT)
    simulation = simulation_of(seed, simulations, executor)
    problem = _problem(model, data, rule, loss, of, at)
    points = true_values(problem.spec, at, problem.names)
    curves = summed(problem, points) or simulated(problem, points, *simulation)
    return _result(problem, curves, as_given(problem.spec, points), isinstance(rule, Mapping | list | tuple))


def bayes_risk(
    model: Model,
    rule: Rules,
    loss: losses.LossLike,
    *,
    seed: Seed = None,
    of: Names | None = None,
    data: Data | None = None,
    simulations: int | None = None,
    executor: Executor | None = None,
) -> Risk:
    """The risk of a rule, averaged over the model's prior.

    Parameters
    ----------
    model : pm.Model
        Its prior must be proper.
    rule : str, function, or a list or dict of them
        "bayes", "map", "mean", "median", "mle", "moments", or a function of one data set's observed variables by name.
    loss : Loss or function
        One from ``bayespe.losses``, or any function ``loss(theta, action)``.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same numbers.
    of : str or list, optional
        What is estimated; by default all free variables. The loss is summed over their elements.
    data : dict, optional
        Replaces observed values or pm.Data by name, which sets the design, such as the sample size.
    simulations : int, optional
        The data sets to draw, at least 20, where there is no sufficient statistic to sum over.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Spreads the simulations.

    Returns
    -------
    Risk
        One number for each rule.
    """
    simulation = simulation_of(seed, simulations, executor)
    problem = _problem(model, data, rule, loss, of, {})
    require_proper_prior(problem.spec, "The Bayes risk")
    curves = over_prior(problem) or simulated(problem, None, *simulation)
    return _result(problem, curves, {}, isinstance(rule, Mapping | list | tuple))


def _result(problem: Problem, curves: Curves, at: Mapping[str, Array], several: bool) -> Risk:
    names = tuple(problem.rules)
    with np.errstate(invalid="ignore", over="ignore"):  # Risks may be infinite.
        lead, variance = curves.value - curves.value[:, None], np.maximum(curves.value - curves.bias**2, 0)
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
        variance=shaped(variance) if squared else None,
        dominance=tuple((names[a], names[b]) for a, b in np.argwhere(beats)),
    )
