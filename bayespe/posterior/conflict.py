"""Prior-data conflict: where the data put each top-level parameter, against where data from its prior would put it.

This is the prior predictive check of Evans and Moshonov (2006), made for one variable at a time. The others are held at
posterior draws, and a layer stands for the data of the level above it (Marshall and Spiegelhalter 2007). Under the
model a posterior draw is as good as the truth, so vague priors elsewhere neither hide a conflict nor feign one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy

from bayespe.arguments import Potentials
from bayespe.errors import Unavailable
from bayespe.estimates.source import Source
from bayespe.graph.evaluate import total
from bayespe.labels import layout_of
from bayespe.laws.joint import Points
from bayespe.model.data import with_data_sets
from bayespe.model.potentials import likelihood_factors
from bayespe.model.spec import Spec
from bayespe.model.support import find_support
from bayespe.numbers import Array, Status
from bayespe.numerics.line import FAR, from_real, inside, to_real
from bayespe.numerics.optimise.univariate import noise
from bayespe.solvers.likelihood import likelihood_of, maximum
from bayespe.solvers.prior import draw_data, draw_prior, draw_variable, is_cut, prior_of, require_proper_prior

if TYPE_CHECKING:
    import pandas as pd

_MOST_ELEMENTS = 40
#: Simulated observations in a first look at all elements, and in a second at each of the most surprising.
_FIRST_BUDGET, _SECOND_BUDGET, _SECOND_LOOKS = 10**6, 2 * 10**6, 2
_POSTERIOR_DRAWS, _MOST_SIMULATIONS, _MOST_ROWS = 100, 20_000, 10**6
#: Golden sections that follow the grid. They leave 1e-4 of its step.
_SECTIONS, _GOLDEN = 19, (5**0.5 - 1) / 2
#: A value lies in a gap if the density is this many times higher on both sides. Noise in the estimates is far smaller.
_GAP = 5
_ALARM = 0.05


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Conflict:
    """How surprising the data are under the prior.

    Attributes
    ----------
    p_value : float
        How often the prior predicts data at least as extreme, for any parameter at the top of the model.
    error : float
        Its Monte Carlo error.
    simulations : int
        The number of data sets drawn for the most surprising parameter.
    table : DataFrame
        For each parameter: its own p-value, the prior's median, and where the data alone put it.
    """

    p_value: float
    error: float
    simulations: int
    table: "pd.DataFrame"

    def __repr__(self) -> str:
        verdict = (
            "The data conflict with the prior"
            if self.p_value < _ALARM
            else "No sign of conflict between prior and data"
        )
        table = self.table.to_string(float_format="{:.4g}".format)
        return f"{verdict}: p = {self.p_value:.2g} ± {self.error:.1g}\n{table}"


def conflict(source: Source, seed: int, potentials: Potentials) -> Conflict:
    import pandas as pd

    check = _Check(source, potentials, np.random.default_rng(seed))
    spec, tops = check.spec, check.tops
    share = {name: min(spec.size(name), max(1, _MOST_ELEMENTS // len(tops))) for name in tops}
    elements = [(name, int(i)) for name in tops for i in np.linspace(0, spec.size(name) - 1, share[name])]
    found = {element: check.tail(*element, _FIRST_BUDGET // len(elements)) for element in elements}

    def in_all(element: tuple[str, int]) -> float:
        """Sidak's correction. Each variable has an equal share, so that a long vector does not drown a scalar."""
        return 1 - (1 - found[element][0]) ** (len(tops) * share[element[0]])

    for element in sorted(elements, key=in_all)[:_SECOND_LOOKS]:
        found[element] = (
            check.tail(*element, _SECOND_BUDGET) if found[element][2] < _MOST_SIMULATIONS else found[element]
        )
    worst = min(elements, key=in_all)
    (p, error, count), tests = found[worst], len(tops) * share[worst[0]]
    best = maximum(spec, likelihood_of(spec, potentials), find_support(spec))
    table = pd.DataFrame(
        [(found[name, i][0], np.median(check.prior[name][i]), best[name].value[i]) for name, i in elements],
        [layout_of(spec, name).labels(name)[i] for name, i in elements],
        ["p_value", "prior_median", "mle"],
    )
    return Conflict(p_value=in_all(worst), error=error * tests * (1 - p) ** (tests - 1), simulations=count, table=table)


class _Check:
    def __init__(self, source: Source, potentials: Potentials, rng: np.random.Generator) -> None:
        assert source.exact is not None
        self.spec, self.rng, prior = source.exact.spec, rng, prior_of(source.exact.spec, potentials)
        self.support = find_support(prior)  # That of the posterior may have bounds that the data set.
        spec, likelihood = self.spec, likelihood_factors(self.spec, potentials)
        #: The variables that Potentials tie together in the prior.
        self.tied = frozenset().union(*(factor.variables for factor in prior.factors if factor.role == "potential"))
        require_proper_prior(spec.only(f for f in prior.factors if f.name not in self.tied), "A check for conflict")
        informed = frozenset().union(*(factor.variables for factor in likelihood))
        for name in reversed(list(spec.parameters)):
            informed |= spec.prior(name).variables if name in informed else set()
        self.tops = [name for name in spec.parameters if name in informed and spec.prior(name).variables == {name}]
        if not self.tops:
            raise Unavailable("No data depend on a free variable, so nothing can conflict with the prior.")
        if sum(spec.evaluate(factor.logp).size for factor in likelihood) > _MOST_ROWS:
            raise Unavailable(f"A check for conflict simulates whole data sets, of at most {_MOST_ROWS} observations.")
        if source.exact.unsolved and not all(source.draws_hold(source.quantities[name]) for name in self.tops):
            raise Unavailable(f"The check for conflict is withheld: {Status.UNRELIABLE.reason}.")
        self.generative = len(likelihood) == len(spec.observed)
        wanted = self.tied.union(*(spec.prior(name).variables for name in self.tied), self.tops)
        top = prior if len(wanted - {*self.tops}) else prior.only(f for f in prior.factors if f.variables <= wanted)
        self.count = int(np.clip(10 * _SECOND_BUDGET // sum(map(top.size, top.parameters)), 200, _MOST_SIMULATIONS))
        self.prior = draw_prior(top, self.count, rng, "prior")
        self.posterior = source.draws(_POSTERIOR_DRAWS, rng)

    def tail(self, name: str, index: int, budget: int) -> tuple[float, float, int]:
        """An element's p-value, its error, and the number of simulations."""
        try:
            simulated, observed = self._estimates(name, index, budget)
        except Unavailable:
            # With no way to simulate data, the posterior itself shows where they put the element.
            simulated, observed = self.prior[name][index] * 1.0, self.posterior[name][index] * 1.0
        draw = np.arange(len(simulated)) % _POSTERIOR_DRAWS
        gaps = np.append(0, simulated - observed[draw])
        tails, sparse = _tail_areas(gaps), _gap_areas(gaps)
        surprise = np.minimum(tails, sparse)
        p = float((surprise <= surprise[0]).mean())
        # The few posterior draws add an error of their own.
        shares = np.bincount(draw, gaps[1:] > 0 if tails[0] <= sparse[0] else sparse[1:] <= sparse[0]) / np.bincount(
            draw
        )
        error = max(np.sqrt(2 * p * (1 - p / 2) / len(draw)), 2 * shares.std() / np.sqrt(_POSTERIOR_DRAWS))
        return p, float(error), len(draw)

    def _estimates(self, name: str, index: int, budget: int) -> tuple[Array, Array]:
        """The element's conditional maximum likelihood, in data from its prior and at each posterior draw."""
        spec = self.spec
        children = [f for f in spec.factors if f.role != "potential" and f.name != name and name in f.logp.free]
        layers = [factor.name for factor in children if factor.role == "prior"]
        if not self.generative or any(layer in self.tied or is_cut(spec, layer) for layer in layers):
            raise Unavailable
        rows = sum(spec.evaluate(factor.logp).size for factor in children)
        count = int(np.clip(budget // rows, 2 * _POSTERIOR_DRAWS, self.count))
        picks = self.rng.permutation(self.count)[:count]
        points = {key: x[:, np.arange(count) % _POSTERIOR_DRAWS] for key, x in self.posterior.items()}
        points |= {key: self.prior[key][:, picks] for key in (self.tied if name in self.tied else [name])}
        for layer in layers:
            points[layer] = draw_variable(spec, layer, points, self.rng, count)
        many = spec if len(layers) == len(children) else with_data_sets(spec, draw_data(spec, points, self.rng, count))
        bounds = self.support.lower[name][index], self.support.upper[name][index]

        def estimate(model: Spec, at: Points) -> Array:
            program, size = model.program([factor.logp for factor in children]), at[name].shape[1]
            values = {key: x.reshape(*spec.shape(key), size).astype(spec.node(key).dtype) for key, x in at.items()}

            def height(x: Array) -> Array:
                moved = _with_element(values[name], index, x, spec.parameters[name].constraint == "simplex")
                return np.fmax(program.map(values | {name: moved}, np.arange(size) % model.batch, total)[0], -np.inf)

            return _maximiser(height, size, self.prior[name][index], *bounds)

        return estimate(many, points), estimate(spec, self.posterior)


def _with_element(values: Array, index: int, x: Array, simplex: bool) -> Array:
    """On a simplex, the other elements keep their proportions."""
    moved = values.reshape(-1, len(x)).copy()
    if simplex:
        first = index - index % values.shape[-2]
        moved[first : first + values.shape[-2]] *= (1 - x) / np.maximum(1 - moved[index], 1e-300)
    moved[index] = x
    return moved.reshape(values.shape)


def _maximiser(height: Callable[[Array], Array], size: int, prior: Array, lower: Array, upper: Array) -> Array:
    """Each data set's maximiser, on the real line. The steps are the same for all, so equal data give equal results."""
    levels = np.quantile(prior * 1.0, [0, 0.01, 0.05, 0.16, 0.33, 0.5, 0.67, 0.84, 0.95, 0.99, 1], method="nearest")
    if prior.dtype.kind != "f":
        grid = np.unique(np.clip(np.rint(_widened(levels)), lower, upper))
        return grid[np.argmax([height(np.full(size, x)) for x in grid], axis=0)]
    levels, ends = (to_real(np.clip(x, *inside(lower, upper)), lower, upper) for x in (levels, np.array([-FAR, FAR])))
    grid = np.unique(np.clip(_widened(levels), *ends))
    best = np.argmax([height(from_real(np.full(size, u), lower, upper)) for u in grid], axis=0)
    near, far = grid[np.maximum(best - 1, 0)], grid[np.minimum(best + 1, len(grid) - 1)]
    inner = near + _GOLDEN * (far - near)
    top = height(from_real(inner, lower, upper))
    for _ in range(_SECTIONS):
        trial = near + _GOLDEN * (inner - near)
        value = height(from_real(trial, lower, upper))
        better = value > top + noise(top)
        near, far = np.where(better, near, far), np.where(better, inner, trial)
        inner, top = np.where(better, trial, inner), np.where(better, value, top)
    return inner


def _widened(levels: Array) -> Array:
    beyond = np.ptp(levels) * np.array([0.3, 3, 30])
    return np.concatenate([levels[0] - beyond, levels, levels[-1] + beyond])


def _tail_areas(values: Array) -> Array:
    """Twice the smaller tail at each value."""
    ordered = np.sort(values)
    below, above = np.searchsorted(ordered, values, "right"), len(values) - np.searchsorted(ordered, values)
    return np.minimum(2 * np.minimum(below, above) / len(values), 1)


def _gap_areas(values: Array) -> Array:
    """For a value in a gap between modes, the mass of all places where the density is as low; else 1."""
    order, neighbours = np.argsort(values), max(20, len(values) // 100)
    x = values[order]
    radius = scipy.spatial.KDTree(x[:, None]).query(x[:, None], [neighbours])[0][:, 0]
    flanks = np.maximum(np.minimum.accumulate(radius), np.minimum.accumulate(radius[::-1])[::-1])
    sparser = 1 - np.searchsorted(np.sort(radius), radius) / len(x)
    return np.where(radius > _GAP * flanks, sparser, 1.0)[np.argsort(order)]
