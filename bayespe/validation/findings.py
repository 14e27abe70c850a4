"""Puts failed tests into words."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from bayespe.numbers import Array
from bayespe.validation.moments import Checks, scores

if TYPE_CHECKING:
    import pandas as pd

#: Against an exact posterior, the kinds that describe a fault best come first.
_PLAINNESS = {"mode weight": 0, "location": 1, "spread": 1, "centre": 2, "width": 2}
#: For each identity about a conditional, the one about the marginal.
_MARGINAL = {"high": "shift", "wide": "scale"}
_IDENTITIES = {*_MARGINAL, *_MARGINAL.values(), "pair", "all high", "all wide"}
_MOST = 20


def describe(checks: Checks, failed: Array, table: "pd.DataFrame", u: Mapping[int, Array]) -> list[str]:
    """The plainest description of each element that failed, the worst first. ``u`` has the exact CDF at its draws."""
    chosen: dict[int, int] = {}
    for test in sorted(failed, key=lambda test: (_rank(checks, test), checks.p[test])):
        chosen.setdefault(int(checks.element[test]), test)
    found = []
    for test in sorted(chosen.values(), key=lambda test: checks.p[test])[:_MOST]:
        if (kind := str(checks.kind[test])) in _IDENTITIES:
            same = (checks.element[failed] == checks.element[test]) & (checks.seen[failed] * checks.seen[test] > 0)
            plainer = failed[same & (checks.kind[failed] == _MARGINAL.get(kind, ""))]
            found.append(_against_identity(checks, [*plainer, test][0], table.index))
        else:
            found.append(_against_exact(checks, test, table, u))
    return list(dict.fromkeys(found))


def _rank(checks: Checks, test: int) -> int:
    kind = str(checks.kind[test])
    return 5 if kind in _IDENTITIES else _PLAINNESS.get(kind, 3 + int(checks.other[test] >= 0))


def _against_identity(checks: Checks, test: int, labels: "pd.Index") -> str:
    name, seen = labels[checks.element[test]], checks.seen[test]
    side, width = ("high", "wide") if seen > 0 else ("low", "narrow")
    match checks.kind[test]:
        case "shift":
            return f"mean of {name} is about {abs(seen):.2g} sd too {side}"
        case "scale":
            # The fault was sized in the draws' own variance, which from half upward leaves the true one open.
            size = f"about {abs((1 - 2 * seen) ** -0.5 - 1):.0%}" if -np.inf < seen < 0.4 else "far"
            return f"sd of {name} is {size} too {'large' if seen > 0 else 'small'}"
        case "high":
            return f"{name} is too {side}, given the rest"
        case "wide":
            return f"{name} is spread too {width}ly, given the rest"
        case "all high":
            return f"the elements of {name.partition('[')[0]} are too {side} on the whole, given the rest"
        case "all wide":
            return f"the elements of {name.partition('[')[0]} are spread too {width}ly on the whole, given the rest"
    first, second = labels[sorted([checks.element[test], checks.other[test]])]
    return f"correlation of {first} and {second} is too {side}, given the rest"


def _against_exact(checks: Checks, test: int, table: "pd.DataFrame", u: Mapping[int, Array]) -> str:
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
