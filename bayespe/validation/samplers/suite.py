"""Runs a sampler over models chosen to expose faults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from bayespe import catalogue
from bayespe.arguments import Names, Seed, flag, probability, some_of, whole_number
from bayespe.errors import InputError
from bayespe.foreign import guarded
from bayespe.model.read import read
from bayespe.numbers import Array
from bayespe.progress import progress_bar
from bayespe.sampling.request import FEWEST_DRAWS, whole_seed
from bayespe.solvers.solution import Solution, solve
from bayespe.validation.checks import testable, valleys
from bayespe.validation.result import Validation
from bayespe.validation.samplers.adapter import Sampler, Target
from bayespe.validation.samplers.named import as_sampler
from bayespe.validation.verdict import ENOUGH_DRAWS, judge

if TYPE_CHECKING:
    import pandas as pd

#: What each model is there to expose, and its name in the catalogue.
SUITE = {
    "bounded": "beta_binomial",
    "skewed": "gamma_exponential",
    "heavy-tailed": "heavy_tails",
    "correlated": "correlated_pair",
    "badly scaled": "badly_scaled",
    "simplex": "dirichlet_multinomial",
    "two-mode": "two_modes",
    "funnel": "eight_schools",
    "100 dimensions": "hundred_means",
}
_CHAINS, _STAGES, _GROWTH = 4, 3, 4
#: A pass with a family-wise p-value below this is in doubt.
_SUSPICIOUS = 0.1


@dataclass(frozen=True, slots=True, eq=False)
class Outcome:
    verdict: str
    detail: str
    draws: int
    validation: Validation | None = None


@dataclass(frozen=True, eq=False, repr=False)
class SamplerReport:
    """A correct sampler fails with a chance of at most ``alpha``, over all models and stages together.

    Attributes
    ----------
    outcomes : dict
        For each model its ``verdict``, the ``detail`` behind it, the number of ``draws`` and their ``validation``.
    alpha : float
        The false-alarm level.
    """

    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    alpha: float = 0.001

    @property
    def verdict(self) -> str:
        """ "failed" if any model failed, else "inconclusive" if any was, else "passed"."""
        return min(
            (outcome.verdict for outcome in self.outcomes.values()), key=("failed", "inconclusive", "passed").index
        )

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each model."""
        import pandas as pd

        rows = {
            name: (o.verdict, o.draws, o.validation.p_value if o.validation else np.nan, o.detail)
            for name, o in self.outcomes.items()
        }
        return pd.DataFrame.from_dict(rows, "index", columns=["verdict", "draws", "p_value", "detail"])

    def __repr__(self) -> str:
        lines = [f"{name:15} {o.verdict:13} {o.draws:7} draws  {o.detail}" for name, o in self.outcomes.items()]
        return "\n".join([f"Sampler {self.verdict}", *lines])


@cache
def _exact(name: str) -> Solution:
    return solve(read(catalogue.builder(name)())).require_complete()


def check_sampler(
    sampler: str | Callable[..., object],
    *,
    alpha: float = 0.001,
    draws: int = 2000,
    seed: Seed = None,
    models: Names | None = None,
    progress: bool = True,
) -> SamplerReport:
    """Test a sampler against exact posteriors. Where the verdict is in doubt, it draws 4 and then 16 times as many.

    Parameters
    ----------
    sampler : str or function
        A name, or a function whose arguments say what it wants:

        - ``model``, and any of ``draws``, ``chains`` and ``seed``: it returns draws as ``validate`` takes them.
        - ``logp_and_grad`` (or ``logp``, ``grad``), ``start``, and any of ``draws``, ``seed``, ``rng``: it returns one
          chain on the unconstrained space, as an array of shape (draw, dimension).
    alpha : float
        The chance that a correct sampler fails.
    draws : int
        For each of four chains, at first.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same report.
    models : str or list, optional
        Models of the suite, or any catalogue entry or .py file that has an exact posterior. By default the whole suite.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    SamplerReport
        The verdict, in all and for each model.
    """
    alpha, draws, seed = probability("alpha", alpha), whole_number("draws", draws, FEWEST_DRAWS), whole_seed(seed)
    own = Sampler(guarded(as_sampler(sampler).function, InputError, "it"))
    files = [x for x in np.ravel(np.array(models, object)) if str(x).endswith(".py")]
    names = list(SUITE) if models is None else some_of("models", models, [*SUITE, *catalogue.titles(), *files])
    outcomes = {}
    with progress_bar("Checking", len(names), flag("progress", progress)) as update:
        for name in names:
            target = Target(_exact(SUITE.get(name, name)), catalogue.builder(SUITE.get(name, name)))
            rng = np.random.default_rng([seed, *name.encode()])
            outcomes[name] = _check(own, target, alpha / len(names), draws, rng)
            update(len(outcomes))
    return SamplerReport(outcomes, alpha)


def _check(sampler: Sampler, target: Target, alpha: float, draws: int, rng: np.random.Generator) -> Outcome:
    level = alpha / (_STAGES + 1)
    for stage in range(_STAGES):
        try:
            chains = _run(sampler, target, draws, _GROWTH**stage, rng)
        except InputError as error:
            return Outcome("failed", str(error), 0)
        found, count = judge(chains, target.exact, level, ENOUGH_DRAWS), next(iter(chains.values()))[0].size
        if found.verdict == "failed" or (found.verdict == "passed" and found.p_value > _SUSPICIOUS):
            break
    # With one mode there is nowhere to be stuck: a chain that mixes well by itself must be right by itself.
    if found.verdict == "inconclusive" and not any(map(valleys, testable(target.exact).values())):
        for chain in range(min(_CHAINS, next(iter(chains.values())).shape[1])):
            own = {name: x[:, chain : chain + 1] for name, x in chains.items()}
            if min((np.diff(x) != 0).sum(axis=2).min() for x in own.values()) < ENOUGH_DRAWS:
                continue  # It hardly moves, which shows nothing about where it would settle.
            alone = judge(own, target.exact, level / _CHAINS)
            if alone.verdict == "failed":
                detail = f"each chain settles on a distribution of its own; in one, {alone.findings[0]}"
                return Outcome("failed", detail, count, alone)
    return Outcome(found.verdict, found.detail, count, found)


def _run(sampler: Sampler, target: Target, draws: int, times: int, rng: np.random.Generator) -> dict[str, Array]:
    """A sampler that sets its own length is run several times, unless it then repeats itself."""
    if "draws" in sampler.wants.values():
        return sampler(target, draws * times, _CHAINS, rng)
    runs = [sampler(target, draws, _CHAINS, rng)]
    for _ in range(times - 1):
        run = sampler(target, draws, _CHAINS, rng)
        if all(np.array_equal(x, runs[0][name]) for name, x in run.items()):
            break
        runs.append(run)
    return {name: np.concatenate([run[name] for run in runs], axis=1) for name in runs[0]}
