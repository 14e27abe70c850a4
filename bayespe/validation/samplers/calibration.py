"""Simulation-based calibration (Talts and others 2018), with the log likelihood tested too (Modrak and others 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
from scipy import special, stats

from bayespe.arguments import Executor, Model, Seed, check_executor, flag, probability, whole_number
from bayespe.errors import InputError, ModelError
from bayespe.labels import layout_of
from bayespe.model.data import with_data
from bayespe.model.read import read
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.pipeline.batches.tasks import Portable, run_tasks
from bayespe.progress import progress_bar
from bayespe.sampling.request import FEWEST_DRAWS, Request, whole_seed
from bayespe.sampling.run import sample
from bayespe.solvers.prior import draw_data, draw_prior, require_proper_prior
from bayespe.solvers.quadrature import Effort
from bayespe.solvers.solution import solve
from bayespe.validation.samplers.adapter import SamplerLike, Target
from bayespe.validation.samplers.named import as_sampler

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_NO_QUADRATURE = Effort(0, 0, 1)
_MOST_RANKS, _FEWEST_RANKS, _FEWEST_SIMULATIONS = 100, 5, 50


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Calibration:
    """The outcome of simulation-based calibration.

    Attributes
    ----------
    verdict : str
        "passed", "failed" or "inconclusive".
    p_value, alpha : float
        The p-value over all quantities and tests together, and the level below which it fails.
    findings : list of str
        What is off and by how much, or why nothing can be said.
    table : DataFrame
        For each quantity: the bias in posterior sds, the ratio of the sd to the right one, and the p-value.
    ranks : DataFrame
        The rank of the truth among the draws, as a number between 0 and 1: a row for each simulation.
    """

    verdict: str
    p_value: float
    alpha: float
    findings: list[str]
    table: "pd.DataFrame"
    ranks: "pd.DataFrame"

    def __repr__(self) -> str:
        head = f"Calibration {self.verdict} (p = {self.p_value:.2g}) over {len(self.ranks)} simulations"
        return "\n".join([head, *self.findings, self.table.to_string(max_rows=20, float_format="{:.3g}".format)])

    def plot(self) -> "Figure":
        """The ECDF of the ranks less the uniform one.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.checks import plot_ecdf

        worst = self.table.index.isin(self.table["p_value"].nsmallest(9).index)
        return plot_ecdf(
            {name: (self.ranks[name].to_numpy(), 1.0) for name in self.table.index[worst]},
            self.alpha,
            f"Calibration {self.verdict}",
        )


def calibrate(
    model: Model,
    sampler: SamplerLike | None = None,
    *,
    simulations: int = 300,
    draws: int = 200,
    alpha: float = 0.001,
    seed: Seed = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Calibration:
    """Check a sampler on a model with no exact posterior: draw parameters and data, fit, and rank the truth.

    Parameters
    ----------
    model : pm.Model
        It needs proper priors and an observed variable.
    sampler : str or function, optional
        As for ``check_sampler``. By default it is the NUTS of ``fit``, compiled once.
    simulations : int
        The data sets to draw and fit. At least 50 are needed to pass.
    draws : int
        The draws in each of a simulation's two chains, which are thinned until nearly independent.
    alpha : float
        The chance that a correct sampler fails, over all the tests together.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same numbers.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Spreads the simulations.
    progress : bool
        Show a bar.

    Returns
    -------
    Calibration
        The verdict, and the ranks behind it.
    """
    alpha, progress = probability("alpha", alpha), flag("progress", progress)
    simulations, draws = whole_number("simulations", simulations, 1), whole_number("draws", draws, FEWEST_DRAWS)
    check_executor(executor)
    spec, seed = read(model), whole_seed(seed)
    if not spec.observed:
        raise InputError("Calibration needs an observed variable to simulate.")
    require_proper_prior(spec, "Calibration")
    rng = np.random.default_rng(seed)
    truth = draw_prior(spec, simulations, rng)
    data = draw_data(spec, truth, rng, simulations)
    job = Portable(model, None, None if sampler is None else as_sampler(sampler), spec)
    tasks = (
        (job, {n: x[:, i : i + 1] for n, x in truth.items()}, {n: x[..., i] for n, x in data.items()}, draws, (seed, i))
        for i in range(simulations)
    )
    results = {}
    with progress_bar("Calibrating", simulations, progress) as update:
        for number, result in run_tasks(_simulation, tasks, executor):
            results[number] = result
            update(len(results))
    labels = [label for name in spec.parameters for label in layout_of(spec, name).labels(name)] + ["log likelihood"]
    return _judged([results[number] for number in range(simulations)], labels, alpha)


def _simulation(
    job: Portable, truth: Mapping[str, Array], data: Mapping[str, Array], draws: int, seed: tuple[int, int]
) -> Array | str:
    """The truth's rank for each quantity, spread evenly over its step; or why there is none."""
    rng = np.random.default_rng(seed)
    try:
        exact = solve(with_data(job.spec, data), _NO_QUADRATURE)
        if job.extras is None:
            points = sample(exact, Request(draws=draws, chains=2, seed=int(rng.integers(2**31))), persist=False).points
            shape = (2, draws)
        else:
            found = job.extras(Target(exact, lambda: pm.observe(job.model, dict(data))), draws, 2, rng)
            points, shape = (
                {name: x.reshape(len(x), -1) for name, x in found.items()},
                next(iter(found.values())).shape[1:],
            )
    except ModelError as error:
        return str(error)
    points = exact.core.restore(points, rng) | points
    both = {name: np.hstack([truth[name], points[name]]) for name in exact.spec.parameters}
    values = np.vstack([*both.values(), exact.spec.logp(both, exact.spec.observed)])
    own, drawn = values[:, :1], values[:, 1:]
    scores = chains.normal_scores(drawn.reshape(-1, *shape))
    count = int(min(np.min(chains.effective_size(np.stack([scores, np.abs(scores)]))) / 2, _MOST_RANKS))
    if count < _FEWEST_RANKS:
        return "the chains were too short or did not mix"
    drawn = drawn[:, np.linspace(0, drawn.shape[1] - 1, count).astype(int)]
    return ((drawn < own).sum(axis=1) + rng.random(len(own)) * ((drawn == own).sum(axis=1) + 1)) / (count + 1)


def _judged(results: list[Array | str], labels: list[str], alpha: float) -> Calibration:
    import pandas as pd

    lost = [result for result in results if isinstance(result, str)]
    # A simulation with no rank gets a uniform one: to leave it out would select on the data.
    rng = np.random.default_rng(0)
    u = np.array([rng.random(len(labels)) if isinstance(result, str) else result for result in results])
    z, count = special.ndtri(u.clip(1e-12, 1 - 1e-12)), len(u)
    squares = (z**2).sum(axis=0)
    tests = [
        2 * special.ndtr(-np.abs(z.sum(axis=0)) / count**0.5),
        2 * np.minimum(special.chdtr(count, squares), special.chdtrc(count, squares)),
        stats.kstest(u, "uniform", axis=0).pvalue,
    ]
    p = np.minimum(np.min(tests, axis=0) * len(tests) * len(labels), 1)
    table = pd.DataFrame({"bias": -z.mean(axis=0), "sd_ratio": 1 / z.std(axis=0).clip(1e-9), "p_value": p}, labels)
    findings = [
        f"The draws of {name} are off by {row.bias:+.2f} sd, and their sd is about {row.sd_ratio:.2f} times the right "
        "one."
        for name, row in table[p < alpha].head(10).iterrows()
    ]
    weak = count < _FEWEST_SIMULATIONS or len(lost) > 0.1 * count
    findings += [f"{len(lost)} simulations gave no rank: {lost[0]}"] if lost else []
    findings += [f"At least {_FEWEST_SIMULATIONS} simulations are needed to pass."] * (count < _FEWEST_SIMULATIONS)
    verdict = "failed" if p.min() < alpha else "inconclusive" if weak else "passed"
    return Calibration(
        verdict=verdict,
        p_value=float(p.min()),
        alpha=alpha,
        findings=findings,
        table=table,
        ranks=pd.DataFrame(u, columns=labels),
    )
