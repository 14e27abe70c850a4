"""From draws to a verdict: all tests, of every kind, under one false-alarm level."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from bayespe.labels import layout_of
from bayespe.numbers import Array
from bayespe.sampling.diagnostics import LEAST_ESS, WORST_R_HAT
from bayespe.sampling.draws import Draws
from bayespe.solvers.solution import Solution
from bayespe.validation.checks import exact_checks, testable, tested_rows, uniforms
from bayespe.validation.findings import describe
from bayespe.validation.identities import Identities
from bayespe.validation.moments import Checks
from bayespe.validation.result import EXACT, NOTHING, PLOTTED, Validation
from bayespe.validation.support import impossible, outside

if TYPE_CHECKING:
    import pandas as pd

#: With fewer draws, the error of a test is itself too uncertain for a pass to mean anything.
ENOUGH_DRAWS = 400
#: Chains with a larger R-hat, like those below the least ESS, cannot fail: their errors are no guide.
_APART = 1.1
#: A discrete element with a smaller sd leaves its usual value in under 5% of the draws.
_HARDLY_VARIES = 0.22
_SHIFTS, _SCALES = ("location", "shift", "high"), ("spread", "scale", "wide")


@np.errstate(all="ignore")
def judge(draws: Draws | Mapping[str, Array], exact: Solution, alpha: float, least_ess: int = LEAST_ESS) -> Validation:
    """Plain arrays, of shape (element, chain, draw), will do where the whole posterior is known exactly."""
    trial = _Trial(draws, exact, alpha)
    findings, verdict, p = trial.impossible(), "failed", float(trial.own_p.min(initial=1))
    if findings:
        p = 0.0
    elif p < alpha:
        findings = describe(trial.checks, np.flatnonzero(trial.adjusted < alpha), trial.table(), trial.uniforms)
    else:
        findings = trial.doubts(least_ess)
        verdict = "inconclusive" if findings else "passed"
    worst = sorted(sorted(trial.uniforms, key=trial.own_p.__getitem__)[:PLOTTED])
    return Validation(
        verdict=verdict,
        p_value=p,
        alpha=alpha,
        findings=findings,
        detectable_shift=trial.worst_reach(_SHIFTS, ~trial.steady),
        detectable_scale=trial.worst_reach(_SCALES, trial.is_exact | ~trial.discrete),
        tested=trial.tested(),
        unseen=trial.unseen(),
        ranks={trial.labels[i]: (trial.uniforms[i].ravel(), float(trial.count / trial.ess[i])) for i in worst},
        tabulate=_Rows(trial.arrays, exact, trial.labels, trial.columns()).table,
    )


class _Trial:
    """Runs the tests. Flat arrays have an entry for each element of each variable in turn, or for each test."""

    def __init__(self, draws: Draws | Mapping[str, Array], exact: Solution, alpha: float) -> None:
        self.exact, self.alpha, self.sample = exact, alpha, draws if isinstance(draws, Draws) else None
        given = _arrays(draws)
        self.arrays = {name: given[name] for name in exact.spec.parameters if len(given.get(name, ()))}
        self.layouts = {name: layout_of(exact.spec, name) for name in self.arrays}
        self.labels = [label for name, layout in self.layouts.items() for label in layout.labels(name)]
        size, ends = len(self.labels), np.cumsum([len(x) for x in self.arrays.values()])
        self.elements = dict(zip(self.arrays, np.split(np.arange(size), ends[:-1]), strict=True))
        self.count = next(iter(self.arrays.values()))[0].size
        self.ess, self.r_hat, self.is_exact = np.full(size, np.nan), np.full(size, np.nan), np.zeros(size, bool)
        self.discrete, self.steady = np.zeros(size, bool), np.zeros(size, bool)
        #: Elements whose exact posterior is known, but is too costly to test them all against.
        self.passed_over = np.zeros(size, bool)
        self.uniforms: dict[int, Array] = {}
        self.parts = {EXACT: self._against_exact()}
        self._read_mixing()
        if self.sample is not None:
            self.parts |= Identities(self.sample, exact, self.elements).checks(alpha)
        self.checks = checks = Checks.join(list(self.parts.values()))
        able = ~((self.ess < LEAST_ESS) | (self.r_hat >= _APART))
        counted = able[checks.element] & ((checks.other < 0) | able[checks.other])
        # An identity involves all the other variables, so any of them that mixes badly can spoil it.
        identities = slice(len(self.parts[EXACT].p), None)
        counted[identities] &= able[~self.is_exact].all() and counted[identities].all()
        self.adjusted = np.where(counted, np.fmin(checks.p * len(checks.p), 1), 1)
        self.own_p = np.ones(size)
        np.minimum.at(self.own_p, checks.element, self.adjusted)

    def _against_exact(self) -> Checks:
        if not (laws := testable(self.exact)):
            return Checks.join([])
        own = np.concatenate([self.elements[name][tested_rows(law)] for name, law in laws.items()])
        u, reference = uniforms(self.arrays, self.exact, laws)
        checks, time, self.r_hat[own] = exact_checks(u, reference, laws)
        self.ess[own], self.is_exact[own] = np.where(np.isfinite(self.r_hat[own]), self.count / time, 1), True
        self.uniforms = dict(zip(own.tolist(), u, strict=True))
        return checks.renumbered(own)

    def _read_mixing(self) -> None:
        """Of the elements that have no exact posterior. The rare moves of a steady one say nothing of its mixing."""
        for name, own in self.elements.items():
            rest, parameter = ~self.is_exact[own], self.exact.spec.parameters[name]
            self.discrete[own], self.passed_over[own] = parameter.discrete, rest & ~rest.all()
            if parameter.discrete:
                self.steady[own] = rest & (self.arrays[name].std(axis=(1, 2)) < _HARDLY_VARIES)
            if self.sample is not None and name in (found := self.sample.diagnostics).r_hat:
                # Values that the steps cannot reach, or chains that each keep their own, have no finite R-hat.
                rest &= ~self.steady[own] | np.isinf(found.r_hat[name])
                self.ess[own[rest]], self.r_hat[own[rest]] = found.ess_bulk[name][rest], found.r_hat[name][rest]

    def impossible(self) -> list[str]:
        found = outside(self.arrays, self.exact, self.layouts)
        if not found and self.sample is not None and self.sample.method == "given" and self.exact.unsolved:
            return impossible(self.sample, self.exact)
        return found

    def doubts(self, least_ess: int) -> list[str]:
        """Why draws that did not fail cannot pass."""
        r_hat, ess = np.fmax(self.r_hat, 0), np.fmin(self.ess, np.inf)
        if self.count < ENOUGH_DRAWS and r_hat.max() <= WORST_R_HAT:
            return [f"the chains are too short to tell: there are {self.count} draws, and {ENOUGH_DRAWS} are needed"]
        if (apart := r_hat.max() > WORST_R_HAT) or ess.min() < least_ess:
            worst = int(r_hat.argmax() if apart else ess.argmin())
            trouble = f"are stuck or disagree (R-hat {r_hat[worst]:.2f})" if apart else "are too short to tell"
            return [f"the chains of {self.labels[worst]} {trouble}: ESS {ess[worst]:.0f}, and {least_ess} is needed"]
        if self.sample is not None and self.exact.unsolved and (missed := self.sample.diagnostics.missed_modes):
            return [f"the chains missed {missed} separate mode(s) that the search found"]
        return [] if len(self.checks.p) else ["no variable could be tested"]

    def reach(self, kinds: tuple[str, ...]) -> Array:
        """For each element, the fault that the best of these tests would find 95% of the time. NaN if it had none."""
        checks, unit = self.checks, np.full(len(self.labels), np.nan)
        chosen = np.isin(checks.kind, kinds) & np.isfinite(checks.unit)
        np.fmin.at(unit, checks.element[chosen], checks.unit[chosen])
        return unit * (special.ndtri(0.95) - special.ndtri(self.alpha / max(len(checks.p), 1) / 2))

    def worst_reach(self, kinds: tuple[str, ...], counted: Array) -> float:
        return float(np.fmax.reduce(self.reach(kinds)[counted & ~self.passed_over], initial=np.nan))

    def tested(self) -> dict[str, str]:
        found = {}
        for name, own in self.elements.items():
            against = []
            for title, checks in self.parts.items():
                count = int(np.isin(own, checks.element).sum())
                # The tests of a constrained variable are of its coordinates, which are fewer than its elements.
                whole = count == len(own) or (title != EXACT and self.exact.spec.parameters[name].bijection)
                against += [title if whole else f"{title} ({count} of {len(own)} elements)"] * (count > 0)
            found[name] = " and ".join(against) or NOTHING
        return found

    def unseen(self) -> list[str]:
        found = []
        if self.exact.unsolved:
            found.append(
                "Without an exact posterior, no test sees a missed mode or wrong weights between modes: only the "
                "search for modes and R-hat do. Nor does any see a far tail that no draw came near."
            )
        if self.passed_over.any():
            found.append("Where only some elements met the exact posterior, the detectable faults are theirs.")
        if (steady := self.steady & ~self.passed_over).any():
            found.append(f"The detectable shift leaves out {steady.sum()} discrete element(s) that hardly vary.")
        return found

    def columns(self) -> dict[str, Array]:
        columns = {"ess": self.ess, "r_hat": self.r_hat, "p_value": self.own_p}
        if self.is_exact.all():
            return columns
        checks, shift = self.checks, np.full(len(self.labels), np.nan)
        tests = np.flatnonzero(np.isin(checks.kind, _SHIFTS) & np.isfinite(checks.unit))
        tests = tests[np.argsort(-checks.unit[tests], kind="stable")]  # The most sensitive is written last.
        shift[checks.element[tests]] = checks.seen[tests]
        return columns | {"shift": shift, "detectable_shift": self.reach(_SHIFTS)}

    def table(self) -> "pd.DataFrame":
        return _Rows(self.arrays, self.exact, self.labels, self.columns()).table()


def _arrays(draws: Draws | Mapping[str, Array]) -> Mapping[str, Array]:
    """Of given draws, only the variables that were given."""
    if not isinstance(draws, Draws):
        return draws
    names = draws.diagnostics.r_hat if draws.method == "given" else draws.points
    return {name: draws.by_chain(draws.points[name]) for name in names}


@dataclass(frozen=True, slots=True, eq=False)
class _Rows:
    """What the table needs, kept until it is asked for."""

    arrays: Mapping[str, Array]
    exact: Solution
    labels: list[str]
    extra: dict[str, Array]

    @np.errstate(all="ignore")
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        laws, columns = testable(self.exact), {}
        x = np.concatenate([values.reshape(len(values), -1) for values in self.arrays.values()])
        for title, ask, sampled in (
            ("mean", lambda law: law.mean(), np.mean),
            ("median", lambda law: law.quantile(0.5), np.median),
            ("sd", lambda law: law.sd(), np.std),
        ):
            if laws:
                columns[f"exact_{title}"] = np.concatenate(
                    [ask(laws[n]).value if n in laws else np.full(len(y), np.nan) for n, y in self.arrays.items()]
                )
            columns[f"sampled_{title}"] = sampled(x, axis=1)
        return pd.DataFrame(columns | self.extra, index=self.labels)
