"""The minimax rule and the least favourable prior, for one parameter on a bounded range.

The worst risk over a grid is softened into a log-sum-exp, which Newton's method minimises over the rule's values. The
softmax weights are then a prior to which the rule is Bayes, and the softening is taken away by degrees. The bounds
that are reported rest on none of this: they are that prior's Bayes risk and that rule's worst risk, on finer grids.
They have those grids' error, so they can cross, and are then reported as they are.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special
from scipy.interpolate import PchipInterpolator
from scipy.optimize import elementwise

from bayespe import losses
from bayespe.arguments import Bounds, Data, Model, ends, one_of, probability, real_array, refusal
from bayespe.decision.statistic import Statistic, find_statistic
from bayespe.errors import InputError, ModelError, Unavailable
from bayespe.model.read import read
from bayespe.model.support import find_support
from bayespe.numbers import Array
from bayespe.numerics.line import finite_or

if TYPE_CHECKING:
    import pandas as pd

_GRID = 401
_MOST_NODES = 3000
#: The softened worst risk exceeds the true one by about the risk over the sharpness.
_SHARPNESS = 10.0 ** np.arange(0.5, 7.1, 0.5)


class MinimaxRule:
    """A function of one data set's observed values, given by name or by position. It can be passed to ``risk``."""

    __name__ = "minimax"

    def __init__(self, statistic: Statistic, nodes: Array, actions: Array) -> None:
        self._statistic, self._nodes = statistic, nodes
        self._curve = PchipInterpolator(nodes, actions)

    def statistic_of(self, observations: Array) -> Array:
        return self._statistic.of(observations)

    def of_statistic(self, t: Array) -> Array:
        return self._curve(np.clip(t, self._nodes[0], self._nodes[-1]))

    def __call__(self, *args: ArrayLike, **observed: ArrayLike) -> Array:
        name, shape = self._statistic.factor.name, self._statistic.shape
        if len(args) + (name in observed) != 1:
            raise InputError(f"The rule takes the values of '{name}', once: write rule(values) or rule({name}=values).")
        given = args[0] if args else observed[name]
        y = real_array(f"'{name}'", given).astype(float)
        if not y.size or not np.isfinite(y).all():
            raise refusal(f"'{name}'", "one or more finite numbers", given)
        several = y.shape[len(shape) :] if y.shape[: len(shape)] == shape else y.shape if np.prod(shape) == 1 else None
        if several is None:
            raise InputError(f"The rule takes '{name}' with the shape {shape}, not {y.shape}.")
        y = y.reshape(*shape, -1)
        with np.errstate(all="ignore"):
            if not self._statistic.is_possible(y).all():
                raise refusal(f"'{name}'", "values that the model can produce", given)
        return self.of_statistic(self._statistic.of(y)).reshape(several)[()]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Minimax:
    """A minimax rule, and the evidence that it is one.

    Attributes
    ----------
    rule : function
        From one data set's observed values to the estimate. It can be passed to ``risk``.
    prior : Series
        The least favourable prior: weights, indexed by the parameter's values.
    lower, upper : float
        The Bayes risk of ``prior`` and the worst risk of ``rule``. The minimax risk lies between them, but for the
        error of the grids that they are computed on. That error can leave ``lower`` above ``upper``.
    converged : bool
        Whether they are within the tolerance of each other, on either side.
    """

    rule: MinimaxRule
    prior: "pd.Series"
    lower: float
    upper: float
    converged: bool

    def __repr__(self) -> str:
        atoms = ", ".join(f"{weight:.4g} at {value:.4g}" for value, weight in self.prior.items())
        prior = atoms if len(self.prior) <= 12 else f"spread over {len(self.prior)} points"
        risk = f"Minimax risk between {self.lower:.8g} and {self.upper:.8g}"
        if self.lower > self.upper:
            risk += f" (the bounds cross by {self.lower - self.upper:.2g}, so their numerical error is at least that)"
        caveat = "" if self.converged else "\nThe bounds did not meet to within the tolerance."
        return f"{risk}{caveat}\nLeast favourable prior: {prior}"


@np.errstate(all="ignore")
def minimax(
    model: Model,
    loss: losses.LossLike,
    *,
    bounds: Bounds | Mapping[str, Bounds] | None = None,
    data: Data | None = None,
    tolerance: float = 3e-5,
) -> Minimax:
    """The rule whose worst risk is least.

    Parameters
    ----------
    model : pm.Model
        It needs one scalar parameter, with a scalar sufficient statistic.
    loss : Loss or function
        One from ``bayespe.losses``, or any function ``loss(theta, action)``.
    bounds : (lower, upper), optional
        The range of the parameter and of the actions. An end that is None is that of the prior's support; the prior is
        otherwise ignored.
    data : dict, optional
        Replaces observed values or pm.Data by name.
    tolerance : float
        The search stops when the two bounds on the risk differ by less than this fraction of it.

    Returns
    -------
    Minimax
        The rule, the least favourable prior, and the bounds on the risk.
    """
    import pandas as pd

    spec, loss, tolerance = read(model, data), losses.as_loss(loss), probability("tolerance", tolerance)
    support = find_support(spec)
    if sum(map(spec.size, spec.parameters)) != 1:
        raise ModelError(
            f"minimax takes a model with one scalar parameter, and this one has: {', '.join(spec.parameters)}."
        )
    (name,) = spec.parameters
    if isinstance(bounds, Mapping):
        bounds = {one_of("A name in bounds", key, [name]): pair for key, pair in bounds.items()}.get(name)
    low, high = ends("bounds", bounds, (support.lower[name].item(), support.upper[name].item()))
    if not -np.inf < low < high < np.inf:
        raise InputError(
            f"minimax needs a bounded range for '{name}', and has ({low}, {high}). Give bounds=(lower, upper)."
        )
    theta = low + (high - low) * (np.linspace(0, 1, _GRID) + (1 - np.cos(np.linspace(0, np.pi, _GRID))) / 2) / 2
    statistic = find_statistic(spec, support)
    coarse, fine = (statistic.lattice(theta, per_width) if statistic else None for per_width in (16, 64))
    if statistic is None or coarse is None or fine is None or len(coarse[0]) > _MOST_NODES:
        raise Unavailable(
            f"minimax needs a scalar sufficient statistic for '{name}' that takes at most {_MOST_NODES} values over "
            f"the range. Check that all of ({low}, {high}) is valid for it, or narrow the bounds."
        )
    nodes, dense = coarse[0], np.interp(np.linspace(0, 1, 4 * _GRID - 3), np.linspace(0, 1, _GRID), theta)
    chance = statistic.density(nodes, theta[:, None]) * coarse[1]
    dense_chance = statistic.density(fine[0], dense[:, None]) * fine[1]
    if not np.isfinite(chance).all():
        raise InputError(f"Not all of ({low}, {high}) is a valid value of '{name}'.")
    actions = _best_actions(loss, theta, chance / _GRID, low, high)[0]
    unit = _risks(loss, theta, chance, actions).max()
    if not 0 < unit < np.inf:
        raise Unavailable(f"The loss is infinite or undefined somewhere on ({low}, {high}). Narrow the bounds.")
    lower, upper, rule, prior = -np.inf, np.inf, MinimaxRule(statistic, nodes, actions), (theta, theta)
    for sharpness in _SHARPNESS:
        actions, weights = _soft_minimax(loss, theta, chance, actions, sharpness / unit)
        if sharpness < min(0.02 / tolerance, _SHARPNESS[-1]):
            continue
        candidate = MinimaxRule(statistic, nodes, actions)
        if (worst := _risks(loss, dense, dense_chance, candidate.of_statistic(fine[0])).max()) < upper:
            upper, rule = worst, candidate
        for atoms, mass in _priors(theta, weights):
            joint = statistic.density(fine[0], atoms[:, None]) * fine[1] * mass[:, None]
            if (bayes := _best_actions(loss, atoms, joint, low, high)[1]) > lower - tolerance * upper / 10 * (
                len(atoms) < len(prior[0])
            ):
                lower, prior = bayes, (atoms, mass)
        if upper - lower <= tolerance * upper:
            break
    series = pd.Series(prior[1], pd.Index(prior[0], name=name), name="weight")
    return Minimax(
        rule=rule,
        prior=series,
        lower=float(lower),
        upper=float(upper),
        converged=bool(abs(upper - lower) <= tolerance * upper < np.inf),
    )


def _weighted(weights: Array, values: Array) -> Array:
    return np.where(weights > 0, weights * values, 0)


def _risks(loss: losses.Loss, theta: Array, chance: Array, actions: Array) -> Array:
    return _weighted(chance, loss(theta[:, None], actions)).sum(axis=1)


def _priors(theta: Array, weights: Array) -> list[tuple[Array, Array]]:
    """The prior with each peak drawn together into one atom, and as it is."""
    valleys = np.flatnonzero((weights[1:-1] <= weights[:-2]) & (weights[1:-1] < weights[2:])) + 1
    mass, moment = (np.add.reduceat(x, np.append(0, valleys)) for x in (weights, weights * theta))
    return [(x[w > 1e-9], w[w > 1e-9] / w[w > 1e-9].sum()) for x, w in ((theta, weights), (moment / mass, mass))]


def _best_actions(loss: losses.Loss, theta: Array, joint: Array, low: float, high: float) -> tuple[Array, float]:
    """For each node the Bayes action, by a scan and a search about its best point; and the Bayes risk."""

    def expected(actions: Array, node: Array) -> Array:
        return _weighted(joint[:, node.astype(int)], loss(theta[:, None], actions)).sum(axis=0)

    near = 1e-7 * (high - low)
    grid, nodes = np.union1d(np.linspace(low, high, 129), [*theta, low + near, high - near]), np.arange(joint.shape[1])
    best = np.nan_to_num(joint.T @ np.nan_to_num(loss(theta[:, None], grid), nan=1e300, posinf=1e300)).argmin(axis=1)
    # A best point at an end has no bracket, and stands.
    bracket = grid[(best + np.arange(-1, 2)[:, None]).clip(0, len(grid) - 1)]
    found = elementwise.find_minimum(expected, tuple(bracket), args=(nodes,), tolerances={"xatol": near}, maxiter=25)
    actions = finite_or(found.x, grid[best])
    return actions, float(expected(actions, nodes).sum())


def _soft_minimax(loss: losses.Loss, theta: Array, chance: Array, actions: Array, beta: float) -> tuple[Array, Array]:
    """Minimise logsumexp(beta * risks) / beta over the actions. Returns them and the softmax weights."""
    near, wide = 1e-7 * np.ptp(theta), np.diff(theta).max()
    risks = _risks(loss, theta, chance, actions)
    for _ in range(60):
        weights = special.softmax(beta * risks)
        used = weights > 1e-14
        w, p, x = weights[used], chance[used], theta[used, None]
        slopes = np.nan_to_num(_weighted(p, loss(x, actions + near) - loss(x, actions - near)) / (2 * near))
        second = loss(x, actions + wide) + loss(x, actions - wide) - 2 * loss(x, actions)
        bends = w @ np.nan_to_num(_weighted(p, second)) / wide**2
        gradient = w @ slopes
        # Where the loss is straight, a curvature that would carry the action across the range stands in.
        bends = np.maximum(bends, 0.02 * (w @ np.abs(slopes)) / np.ptp(theta)) + 1e-300
        spread = np.sqrt(beta * w)[:, None] * (slopes - gradient)
        scaled = spread / bends
        pull = linalg.solve(np.eye(len(w)) + scaled @ spread.T, scaled @ gradient, assume_a="gen", check_finite=False)
        step = scaled.T @ pull - gradient / bends
        before = special.logsumexp(beta * risks)
        for size in 0.4 ** np.arange(14):
            trial = np.clip(actions + size * step, theta[0], theta[-1])
            if (after := special.logsumexp(beta * (trial_risks := _risks(loss, theta, chance, trial)))) < before:
                actions, risks = trial, trial_risks
                break
        if not after < before - 1e-7:
            break
    return actions, special.softmax(beta * risks)
