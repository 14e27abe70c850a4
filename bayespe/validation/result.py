"""The verdict on some draws, as the user gets it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bayespe.numbers import Array

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

EXACT, NOTHING = "the exact posterior", "nothing"
PLOTTED = 9


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Validation:
    """The test of draws against their model.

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
        The smallest shift, in sds, and the smallest relative error in an sd, that would be found 95% of the time
        in any one of the elements that were tested.
    tested : dict
        For each variable, what it was tested against.
    unseen : list of str
        What these tests cannot see.
    ranks : dict
        For the elements that fit an exact posterior worst: its CDF at their draws, and the draws per effective draw.
    tabulate : function
        Makes ``table`` on its first use.
    """

    verdict: str
    p_value: float
    alpha: float
    findings: list[str]
    detectable_shift: float
    detectable_scale: float
    tested: Mapping[str, str]
    unseen: list[str]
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
        if np.isnan(self.detectable_scale):
            reach = f"a shift of {self.detectable_shift:.2g} sd would show"
        if np.isnan(self.detectable_shift):
            reach = "the draws hardly vary, and should not"
        if untested := [name for name, against in self.tested.items() if against == NOTHING]:
            reach += f", but not in {', '.join(untested)}"
        return reach if self.verdict == "passed" else "; ".join(self.findings[:3])

    @property
    def headline(self) -> str:
        """The verdict, the p-value and the main findings in one line."""
        return f"{self.verdict} (p = {self.p_value:.2g}): {self.detail}"

    @property
    def scope(self) -> list[str]:
        """Lines that say what was tested against what, and what cannot be seen."""
        tested = [
            f"Tested against {against}: {', '.join(name for name in self.tested if self.tested[name] == against)}."
            for against in dict.fromkeys(self.tested.values())
        ]
        return tested + self.unseen

    def __repr__(self) -> str:
        table = self.table.to_string(max_rows=20, float_format="{:.5g}".format)
        return "\n".join([f"Validation {self.headline}", table, *self.scope])

    def plot(self) -> "Figure":
        """The ECDF of the draws less the exact CDF, with a band that allows for autocorrelation.

        Without an exact posterior, it shows the estimated shift of the worst elements beside the detectable one.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.checks import plot_ecdf, plot_shifts

        if not self.ranks:
            return plot_shifts(self.table.nsmallest(3 * PLOTTED, "p_value"), f"Validation {self.verdict}")
        return plot_ecdf(self.ranks, self.alpha, f"Validation {self.verdict}")
