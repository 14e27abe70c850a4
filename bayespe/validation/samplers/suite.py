"""Runs a sampler over models chosen to expose faults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from bayespe import catalogue
from bayespe.errors import InputError
from bayespe.foreign import guarded
from bayespe.model.read import read
from bayespe.numbers import Array
from bayespe.progress import progress_bar
from bayespe.sampling.request import whole_seed
from bayespe.solvers.solution import Solution, solve
from bayespe.validation.checks import valleys
from bayespe.validation.samplers.adapter import Sampler, Target
from bayespe.validation.samplers.named import as_sampler
from bayespe.validation.verdict import LEAST_ESS, Validation, check_alpha, judge, testable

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
    """A correct sampler fails with a chance of at most ``alpha``, over all models and stages together."""

    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    alpha: float = 0.001

    @property
    def verdict(self) -> str:
        """ "failed" if any model failed, else "inconclusive" if any was, else "passed"."""
        return next(
            v
            for v in ("failed", "inconclusive", "passed")
            if any(outcome.verdict == v for outcome in self.outcomes.values())
        )

    @property
    def table(self) -> "pd.DataFrame":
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
    sampler: Any,
    *,
    alpha: float = 0.001,
    draws: int = 2000,
    seed: int | None = None,
    models: Sequence[str] | None = None,
    progress: bool = True,
) -> SamplerReport:
    """Test a sampler against exact posteriors. Where the verdict is in doubt, it draws 4 and then 16 times as many.

    ``sampler`` is a name, or a function whose arguments say what it wants:

    - ``model``, and any of ``draws``, ``chains`` and ``seed``: it returns draws as ``validate`` takes them.
    - ``logp_and_grad`` (or ``logp``, ``grad``), ``start``, and any of ``draws``, ``seed``, ``rng``: it returns one
      chain on the unconstrained space, as an array of shape (draw, dimension).

    ``models`` picks from the suite, or names any model of the catalogue that has an exact posterior.
    """
    check_alpha(alpha)
    own = Sampler(guarded(as_sampler(sampler).function, InputError, "it"))
    names, seed = list(models or SUITE), whole_seed(seed)
    outcomes = {}
    with progress_bar("Checking", len(names), progress) as update:
        for name in names:
            target = Target(_exact(SUITE.get(name, name)), catalogue.builder(SUITE.get(name, name)))
            outcomes[name] = _check(
                own, target, alpha / len(names), draws, np.random.default_rng([seed, *name.encode()])
            )
            update(len(outcomes))
    return SamplerReport(outcomes, alpha)


def _check(sampler: Sampler, target: Target, alpha: float, draws: int, rng: np.random.Generator) -> Outcome:
    level = alpha / (_STAGES + 1)
    for stage in range(_STAGES):
        try:
            chains = _run(sampler, target, draws, _GROWTH**stage, rng)
        except InputError as error:
            return Outcome("failed", str(error), 0)
        found, count = judge(chains, target.exact, level), next(iter(chains.values()))[0].size
        if found.verdict == "failed" or (found.verdict == "passed" and found.p_value > _SUSPICIOUS):
            break
    # With one mode there is nowhere to be stuck: a chain that mixes well by itself must be right by itself.
    if found.verdict == "inconclusive" and not any(map(valleys, testable(target.exact).values())):
        for chain in range(min(_CHAINS, next(iter(chains.values())).shape[1])):
            own = {name: x[:, chain : chain + 1] for name, x in chains.items()}
            if min((np.diff(x) != 0).sum(axis=2).min() for x in own.values()) < LEAST_ESS:
                continue  # It hardly moves, which shows nothing about where it would settle.
            alone = judge(own, target.exact, level / _CHAINS)
            if alone.verdict == "failed":
                return Outcome(
                    "failed",
                    f"each chain settles on a distribution of its own; in one, {alone.findings[0]}",
                    count,
                    alone,
                )
    return Outcome(found.verdict, found.headline.partition(": ")[2], count, found)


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
