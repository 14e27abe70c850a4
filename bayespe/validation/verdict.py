"""From draws to a verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from bayespe.arguments import probability
from bayespe.labels import Layout, layout_of
from bayespe.laws.density import Density
from bayespe.numbers import Array
from bayespe.solvers.solution import Solution
from bayespe.validation.checks import (
    Checks,
    dependence_checks,
    marginal_checks,
    scores,
    uniform,
    valleys,
    weight_checks,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

#: With fewer effective draws nothing passes, and with a quarter of them nothing fails either.
LEAST_ESS = 400
_PLOTTED = 9


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Validation:
    """The test of draws against the exact posterior.

    Attributes
    ----------
    verdict : str
        "passed", "failed" or "inconclusive".
    p_value, alpha : float
        The family-wise p-value, and the level. The verdict is "failed" if it is below that level and the chains mix
        well enough to tell.
    findings : list of str
        What is off and by how much, or why nothing can be said.
    detectable_shift, detectable_scale : float
        The smallest shift, in sds, and the smallest relative error in an sd, that would be found 95% of the time.
    ranks : dict
        For the elements that fit worst: the exact CDF at their draws, and the draws per effective draw.
    tabulate : function
        Makes ``table`` on its first use.
    """

    verdict: str
    p_value: float
    alpha: float
    findings: list[str]
    detectable_shift: float
    detectable_scale: float
    ranks: Mapping[str, tuple[Array, float]]
    tabulate: Callable[[], "pd.DataFrame"]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The exact and the sampled mean, median and sd of each element side by side, with its ESS and p-value."""
        return self.tabulate()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"table": self.table, "tabulate": None}

    @property
    def detail(self) -> str:
        """The main findings or, after a pass, the smallest fault that would have shown."""
        reach = (
            f"a shift of {self.detectable_shift:.2g} sd or an sd off by {100 * self.detectable_scale:.2g}% would show"
        )
        return reach if self.verdict == "passed" else "; ".join(self.findings[:3])

    @property
    def headline(self) -> str:
        """The verdict, the p-value and the main findings in one line."""
        return f"{self.verdict} (p = {self.p_value:.2g}): {self.detail}"

    def __repr__(self) -> str:
        return f"Validation {self.headline}\n{self.table.to_string(max_rows=20, float_format='{:.5g}'.format)}"

    def plot(self) -> "Figure":
        """The ECDF of the draws less the exact CDF, with a band that allows for autocorrelation.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.checks import plot_ecdf

        return plot_ecdf(self.ranks, self.alpha, f"Validation {self.verdict}")


def testable(exact: Solution) -> dict[str, Density]:
    return {name: law for joint in exact.joints for name, law in joint.laws.items() if law.size}


def check_alpha(alpha: float) -> None:
    probability("alpha", alpha)


@np.errstate(all="ignore")
def judge(draws: Mapping[str, Array], exact: Solution, alpha: float) -> Validation:
    """``draws`` has, for each variable that is known exactly, an array of shape (element, chain, draw)."""
    laws, rng = testable(exact), np.random.default_rng(0)
    shape = draws[next(iter(laws))].shape[1:]
    layouts = {name: layout_of(exact.spec, name) for name in laws}
    labels = [label for name, layout in layouts.items() for label in layout.labels(name)]
    u = np.concatenate(
        [uniform(law, draws[name].reshape(law.size, -1) * 1.0, rng) for name, law in laws.items()]
    ).reshape(-1, *shape)
    step = max(1, 2**19 // u[0].size)
    parts, times, r_hats = zip(*(marginal_checks(u[i : i + step], i) for i in range(0, len(u), step)), strict=True)
    firsts = np.cumsum([0, *(law.size for law in laws.values())])
    cuts = [
        (first + element, level)
        for first, law in zip(firsts, laws.values(), strict=False)
        for element, level in valleys(law)
    ]
    checks = Checks.join(
        [
            *parts,
            *([weight_checks(u, cuts)] if cuts else []),
            *([dependence_checks(u, exact, laws)] if len(u) > 1 else []),
        ]
    )
    time, r_hat = np.concatenate(times), np.nan_to_num(np.concatenate(r_hats), nan=np.inf)
    ess = np.where(np.isfinite(r_hat), u[0].size / time.max(axis=1), 1.0)
    adjusted = np.minimum(np.nan_to_num(checks.p, nan=1.0) * len(checks.p), 1)
    able = (ess >= LEAST_ESS / 4) & (r_hat < 1.1)
    counted = able[checks.element] & ((checks.other < 0) | able[checks.other])
    own_p = np.ones(len(u))
    np.minimum.at(own_p, checks.element[counted], adjusted[counted])

    def tabulate() -> "pd.DataFrame":
        return _table(draws, laws, labels, {"ess": ess, "r_hat": r_hat, "p_value": own_p})

    findings, verdict, p = _outside(draws, exact, layouts), "failed", float(own_p.min())
    if findings:
        p = 0.0
    elif p < alpha:
        findings = _findings(checks, np.flatnonzero(counted & (adjusted < alpha)), tabulate(), u)
    elif r_hat.max() > 1.05 or ess.min() < LEAST_ESS:
        worst = int(r_hat.argmax() if r_hat.max() > 1.05 else ess.argmin())
        trouble = f"are stuck or disagree (R-hat {r_hat[worst]:.2f})" if r_hat.max() > 1.05 else "are too short to tell"
        verdict, findings = (
            "inconclusive",
            [f"the chains of {labels[worst]} {trouble}: ESS {ess[worst]:.0f}, and {LEAST_ESS} is needed"],
        )
    else:
        verdict = "passed"
    reach = (special.ndtri(0.95) - special.ndtri(alpha / len(checks.p) / 2)) * np.sqrt(time.max(axis=0) / u[0].size)
    return Validation(
        verdict=verdict,
        p_value=p,
        alpha=alpha,
        findings=findings,
        tabulate=tabulate,
        detectable_shift=float(reach[0]),
        detectable_scale=float(reach[1] / np.sqrt(2)),
        ranks={
            labels[i]: (u[i].ravel(), float(time[i].max()))
            for i in np.sort(np.argsort(own_p, kind="stable")[:_PLOTTED])
        },
    )


def _outside(draws: Mapping[str, Array], exact: Solution, layouts: Mapping[str, Layout]) -> list[str]:
    found, support, count = [], exact.support, 0
    for name, layout in layouts.items():
        x = draws[name].reshape(len(draws[name]), -1)
        bad, count = (x < support.lower[name]) | (x > support.upper[name]) | np.isinf(x), x.shape[1]
        if exact.spec.parameters[name].discrete:
            bad |= x != np.rint(x)
        if exact.spec.parameters[name].constraint == "simplex":
            rows = x.reshape(-1, layout.shape[-1], count)
            bad |= np.broadcast_to(np.abs(rows.sum(axis=1, keepdims=True) - 1) > 1e-4, rows.shape).reshape(x.shape)
        for element in np.flatnonzero(bad.any(axis=1))[:1]:
            found.append(
                f"{bad[element].sum()} draws of {layout.labels(name)[element]} are outside its support, such as "
                f"{x[element][bad[element]][0]:g}"
            )
    for (a, i), (b, j) in sorted(support.ordered):
        if a in layouts and b in layouts and (wrong := (draws[a][i] > draws[b][j]).sum()):
            found.append(
                f"{wrong} draws are outside the support: {layouts[a].labels(a)[i]} exceeds {layouts[b].labels(b)[j]}"
            )
    return found


def _findings(checks: Checks, failed: Array, table: "pd.DataFrame", u: Array) -> list[str]:
    """The plainest description of each element that failed, the worst first."""
    plainness = {"mode weight": 0, "location": 1, "spread": 1, "centre": 2, "width": 2}
    chosen: dict[int, int] = {}
    for test in sorted(
        failed, key=lambda test: (plainness.get(str(checks.kind[test]), 3), checks.other[test] >= 0, checks.p[test])
    ):
        chosen.setdefault(int(checks.element[test]), test)
    return [_describe(checks, test, table, u) for test in sorted(chosen.values(), key=lambda test: checks.p[test])[:20]]


def _describe(checks: Checks, test: int, table: "pd.DataFrame", u: Array) -> str:
    labels = table.index
    kind, name, seen, expected = (
        checks.kind[test],
        labels[checks.element[test]],
        checks.seen[test],
        checks.expected[test],
    )
    z, row = scores(u[checks.element[test]]), table.iloc[checks.element[test]]
    shift, ratio = z.mean(), z.std()
    # Normal scores say which fault it is. Its size is quoted in the variable's own units, where it has an sd.
    moved, both = abs(shift) > 1.4 * abs(ratio - 1), min(abs(shift), abs(ratio - 1)) > 0.1
    if 0 < row.exact_sd < np.inf:
        shift, ratio = (row.sampled_mean - row.exact_mean) / row.exact_sd, row.sampled_sd / row.exact_sd
    place = f"mean of {name} is {abs(shift):.2g} sd too {'high' if shift > 0 else 'low'}"
    digits = 0 if abs(ratio - 1) > 0.05 else 1
    spread = f"sd of {name} is {abs(ratio - 1):.{digits}%} too {'large' if ratio > 1 else 'small'}"
    match kind:
        case "location" | "centre" | "spread" | "width":
            return f"{place}, and {spread}" if both else place if moved else spread
        case "mode weight":
            return f"the lower mode of {name} has {seen:.1%} of the draws, but {expected:.1%} of the mass"
        case "lower tail" | "upper tail" | "tails":
            return f"{seen:.2%} of the draws of {name} are in its {kind}, where {expected:.2%} should be"
        case "correlation":
            return f"correlation of {name} and {labels[checks.other[test]]} is {seen:.2f}, not {expected:.2f}"
        case "dependence":
            return f"the spread of {labels[checks.other[test]]} depends on {name} in the wrong way"
    return f"the shape of {name} is wrong: " + ("it is skewed" if kind == "skew" else "it is too peaked or too flat")


@np.errstate(all="ignore")
def _table(
    draws: Mapping[str, Array], laws: Mapping[str, Density], labels: list[str], extra: dict[str, Array]
) -> "pd.DataFrame":
    import pandas as pd

    x = np.concatenate([draws[name].reshape(law.size, -1) for name, law in laws.items()])
    columns = {}
    for title, ask, sampled in (
        ("mean", lambda law: law.mean(), np.mean),
        ("median", lambda law: law.quantile(0.5), np.median),
        ("sd", lambda law: law.sd(), np.std),
    ):
        columns[f"exact_{title}"] = np.concatenate([ask(law).value for law in laws.values()])
        columns[f"sampled_{title}"] = sampled(x, axis=1)
    return pd.DataFrame(columns | extra, index=labels)
