"""The chance that a study will succeed: type I error, power and assurance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayespe.arguments import Data, Executor, Model, Seed, probability
from bayespe.decision.chances import Rule, simulations_for
from bayespe.decision.repeats import Simulation, as_given, repeated, simulation_of, true_values
from bayespe.decision.sums import summed
from bayespe.errors import ModelError
from bayespe.labels import layout_of
from bayespe.laws.joint import Points
from bayespe.model.read import read
from bayespe.names import unused
from bayespe.numbers import Array, Numbers
from bayespe.pipeline.batches.tasks import Portable
from bayespe.solvers.prior import require_generative, require_proper_prior
from bayespe.solvers.solution import Solution

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

#: If a larger share of the simulated studies have no trusted posterior, the power is withheld.
_MOST_LOST = 0.2


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Power:
    """The chance, over repeated data, that a study succeeds.

    Attributes
    ----------
    value, error : array or float
        An entry for each point; over the prior, one number. The error is a standard error if the data were simulated,
        and otherwise a bound on the numerical error. Both allow for studies that are too close to the level to call.
    at : dict
        The true values of each parameter, with the points along the first axis.
    labels : tuple of str
        The name of each element of those parameters.
    level : float
        The posterior probability that the event must exceed.
    method : str
        "sufficient statistic" or "simulation".
    notes : tuple of str
        What was simulated, and why any value is withheld.
    """

    value: Array | float
    error: Array | float
    at: Mapping[str, Array]
    labels: tuple[str, ...]
    level: float
    method: str
    notes: tuple[str, ...] = ()

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each point, with the true values, the power and its error."""
        import pandas as pd

        columns = [*(x.reshape(len(x), -1) for x in self.at.values()), np.c_[self.value, self.error]]
        titles = ["power" if self.at else "assurance", "error"]
        return pd.DataFrame(np.hstack(columns), columns=[*self.labels, *(unused(x, self.labels) for x in titles)])

    def __repr__(self) -> str:
        heading = f"{'Power' if self.at else 'Assurance'} by {self.method}, for a probability above {self.level:g}"
        if not self.at:
            return "\n".join([f"{heading}: {self.value:.4g} ± {self.error:.2g}", *self.notes])
        formats = ["{:.6g}".format] * len(self.labels) + ["{:.4g}".format, "{:.2g}".format]
        return "\n".join([heading, self.table.to_string(index=False, max_rows=25, formatters=formats), *self.notes])

    def plot(self) -> "Figure":
        """The power against the true value that varies, with a curve for each value of another.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.checks import plot_power

        return plot_power(self.table, self.level)


def power(
    model: Model,
    event: Callable[..., ArrayLike],
    *,
    level: float = 0.975,
    at: Mapping[str, ArrayLike] | None = None,
    data: Data | None = None,
    seed: Seed = None,
    simulations: int | None = None,
    executor: Executor | None = None,
) -> Power:
    """The chance, over repeated data, that the posterior gives an event more than a level.

    Where the event is false this is the type I error, where it is true the power, and over the prior the assurance.

    Parameters
    ----------
    model : pm.Model
        The analysis. All its observed variables are drawn afresh, so their values only set the design.
    event : function
        A function of variables by name that returns one True or False: ``lambda treated, control: treated > control``.
    level : float
        The posterior probability that the event must exceed, strictly between 0 and 1.
    at : dict, optional
        The points for each parameter that the data depend on. A single value holds at all points, and a hierarchy's
        groups may be left to their population. Without it, the true values come from the prior, which must be proper.
    data : dict, optional
        Replaces observed values or pm.Data by name, which sets the design, such as the sample size.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same numbers.
    simulations : int, optional
        Data sets for each point, at least 20, where there are no sufficient statistics to sum over.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Spreads the simulations.

    Returns
    -------
    Power
        The chance at each point, or one number.
    """
    level, simulation = probability("level", level), simulation_of(seed, simulations, executor)
    spec = read(model, data)
    if not spec.observed:
        raise ModelError("The model has no observed variable, so there are no data to repeat.")
    require_generative(spec)
    rule = Rule(spec, event, level)
    points = None if at is None else true_values(spec, at, groups=rule.groups)
    rule.event  # noqa: B018 (It is checked before any work.)
    if points is None:
        require_proper_prior(spec, "Without at, power averages over the prior. That")
    exact, notes = rule.trial_run(points), list[str]()
    if (found := summed(rule, exact, points, simulation[0])) is None:
        found, notes = _simulated(Portable(model, data, (event, level), spec), exact, points, simulation)
    return Power(
        value=found.value if points else float(found.value[0]),
        error=found.error if points else float(found.error[0]),
        at=as_given(spec, points or {}),
        labels=tuple(label for name in points or () for label in layout_of(spec, name).labels(name)),
        level=level,
        method="simulation" if notes else "sufficient statistic",
        notes=tuple(notes),
    )


def _studies(job: Portable, point: Points | None, count: int, seed: tuple[int, int]) -> Numbers:
    rng, rule = np.random.default_rng(seed), Rule(job.spec, *job.extras)
    return rule.chances(rule.data_at(point, count, rng), int(rng.integers(2**31)))


def _simulated(
    job: Portable, exact: Solution, points: Points | None, simulation: Simulation
) -> tuple[Numbers, list[str]]:
    (seed, count, executor), level = simulation, job.extras[1]
    count = count or simulations_for(job.spec, exact, points)
    studies = [Numbers.join(parts) for parts in repeated(_studies, job, points, seed, count, executor)]
    lead, doubt = np.array([x.value for x in studies]) - level, np.array([x.error for x in studies])
    lost = np.isnan(lead).mean(axis=1)
    value = (lead > 0).mean(axis=1) + lost / 2
    # The studies that may have been called wrongly; and two more of each outcome, for a share near 0 or 1.
    wrong = np.nan_to_num(special.ndtr(-np.abs(lead) / (doubt + 1e-300))).mean(axis=1)
    share = (value * count + 2) / (count + 4)
    error = np.hypot(np.sqrt(share * (1 - share) / count), wrong) + lost / 2
    notes = [f"{count} data sets{' at each point' * bool(points)}, seed {seed}. More simulations give a smaller error."]
    if lost.any():
        notes.append(
            f"Up to {lost.max():.1%} of the studies have no posterior that can be trusted. They count in the error, "
            f"and above {_MOST_LOST:.0%} the value is withheld. Fit one such data set to see the cause."
        )
    return Numbers.of(np.where(lost > _MOST_LOST, np.nan, value), error), notes
