"""Prior-data conflict."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bayespe.errors import Unavailable
from bayespe.estimates.source import Source
from bayespe.graph.evaluate import total
from bayespe.labels import layout_of
from bayespe.model.data import with_data_sets
from bayespe.numbers import Array
from bayespe.solvers.likelihood import likelihood_of, maximum
from bayespe.solvers.prior import draw_data, draw_prior, prior_of, require_proper_prior

if TYPE_CHECKING:
    import pandas as pd

_MOST_ELEMENTS = 40
_BUDGET = 2 * 10**7


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Conflict:
    """How surprising the data are under the prior.

    Attributes
    ----------
    p_value : float
        How often the prior predicts data at least as extreme, for any parameter. It is at least 1 / simulations.
    error : float
        Its Monte Carlo error.
    simulations : int
        The number of data sets drawn from the prior.
    table : DataFrame
        For each parameter: its own p-value, the prior's median, and where the data alone put it.
    """

    p_value: float
    error: float
    simulations: int
    table: "pd.DataFrame"

    def __repr__(self) -> str:
        verdict = (
            "The data conflict with the prior" if self.p_value < 0.05 else "No sign of conflict between prior and data"
        )
        table = self.table.to_string(float_format="{:.4g}".format)
        return f"{verdict}: p = {self.p_value:.2g} ± {self.error:.1g}\n{table}"


@np.errstate(all="ignore")
def conflict(source: Source, seed: int) -> Conflict:
    """The prior predictive tail area of a statistic for each parameter (Evans and Moshonov 2006).

    The statistic is the log likelihood ratio between two fixed values of the parameter, one on the side of the data
    and one on the side of the prior. In an exponential family that is the sufficient statistic.
    """
    import pandas as pd

    assert source.exact is not None
    spec, support, rng = source.exact.spec, source.exact.support, np.random.default_rng(seed)
    prior_of(spec)
    require_proper_prior(spec, "A check for conflict")
    likelihood = likelihood_of(spec, "prior")
    rows = sum(spec.evaluate(factor.logp).size for factor in spec.observed)
    elements = [(name, i) for name in likelihood.parameters for i in range(spec.size(name))]
    elements = [elements[i] for i in np.unique(np.linspace(0, len(elements) - 1, _MOST_ELEMENTS).astype(int))]
    if rows * 200 > 10 * _BUDGET:
        raise Unavailable(
            f"A check for conflict simulates whole data sets, of at most {10 * _BUDGET // 200} observations."
        )
    count = int(np.clip(_BUDGET // (rows * len(elements)), 200, 20_000))
    prior, posterior, best = draw_prior(spec, count, rng), source.draws(200, rng), maximum(spec, likelihood, support)
    base = {}
    for name in likelihood.parameters:
        middle = np.median(posterior[name], axis=1)
        point = np.where(np.isnan(best[name].value), middle, best[name].value + 1e-3 * (middle - best[name].value))
        base[name] = np.rint(point) if spec.parameters[name].discrete else point
    drawn = draw_data(spec, prior, rng, count)
    observed = {factor.name: spec.evaluate(factor.value) for factor in spec.observed if factor.value is not None}
    many = with_data_sets(spec, {name: np.concatenate([observed[name], x], axis=-1) for name, x in drawn.items()})
    program = many.program([factor.logp for factor in many.observed])

    def log_likelihood(name: str, index: int, value: float) -> Array:
        point = {key: x.copy() for key, x in base.items()}
        point[name][index] = value
        point = {key: x.reshape(*spec.shape(key), 1).astype(spec.node(key).dtype) for key, x in point.items()}
        if spec.parameters[name].constraint == "simplex":
            point[name] /= point[name].sum(axis=-2, keepdims=True)
        return total(program(point))[0]

    tails, lines = [], []
    for name, index in elements:
        low, centre, high = np.quantile(prior[name][index], [0.25, 0.5, 0.75], method="nearest")
        own = base[name][index]
        other = centre if abs(centre - own) > (high - low) / 20 else high if high != own else low
        tails.append(_tail_areas(np.nan_to_num(log_likelihood(name, index, own) - log_likelihood(name, index, other))))
        lines.append((layout_of(spec, name).labels(name)[index], tails[-1][0], centre, best[name].value[index]))
    least = np.min(tails, axis=0)
    p = float((least <= least[0]).mean())
    table = (
        pd.DataFrame(lines, columns=["parameter", "p_value", "prior_median", "mle"])
        .set_index("parameter")
        .rename_axis(None)
    )
    return Conflict(p_value=p, error=float(np.sqrt(2 * p * (1 - p / 2) / count)), simulations=count, table=table)


def _tail_areas(values: Array) -> Array:
    """Twice the smaller tail at each value, where values that differ by rounding alone count as equal."""
    ordered, slack = np.sort(values), 1e-9 * np.abs(values)
    below, above = (
        np.searchsorted(ordered, values + slack, "right"),
        len(values) - np.searchsorted(ordered, values - slack),
    )
    return np.minimum(2 * np.minimum(below, above) / len(values), 1)
