"""Tests draws by Stein's identity: with g the gradient of the log density, div v + v . g has mean zero.

The field v is a direction times 1 for location, or times tanh(z / 2) for spread and dependence. One direction moves a
coordinate alone. Another lets the rest follow it by their regression on it, and so sees its marginal even on a ridge.
That regression comes from the other half of the draws, as it would bias the terms of its own half.

The gradients cost nothing, but their terms can be very skewed, and the identity fails at a wall. So the tests that look
worst are tried again by the conditional along the same direction, which has neither weakness.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bayespe.numbers import Array
from bayespe.sampling.draws import Gradients
from bayespe.validation.conditionals import window_scores
from bayespe.validation.moments import Checks, zero_mean
from bayespe.validation.terms import FARTHEST, centre_and_scale, own_checks, pair_checks

#: The regressions take at most so many coordinates, and need so many effective draws for each.
_MOST_REGRESSORS, _DRAWS_PER_REGRESSOR = 100, 10
#: Where one draw holds this share of a gradient's sum of squares, its mean can hide any fault.
_DOMINANT = 0.25
#: The points and spacing of the windows of a second try, which lose little power, and how many failures get one.
_POINTS, _SPACING, _MOST_RETRIED = 12, 0.6, 3
#: Short of failing, the worst test gets one below this family-wise p-value, if that takes no more array elements.
_SUSPICIOUS, _BUDGET = 0.3, 1e8
_ALONE, _FOLLOWED = ("high", "wide"), ("shift", "scale")


class GradientTests:
    """Of some coordinates, the most important first, whose draws are worth about ``ess`` independent ones."""

    def __init__(self, gradients: Gradients, coordinates: Array, ess: float) -> None:
        self.gradients, self.coordinates = gradients, coordinates
        u, slope = (np.moveaxis(x, 2, 0)[coordinates] for x in (gradients.u, gradients.slope))
        centre, self.scale = centre_and_scale(u)
        self.z, self.pull = (u - centre) / self.scale, -slope * self.scale
        self.count = min(len(u), _MOST_REGRESSORS, max(1, int(ess / _DRAWS_PER_REGRESSOR)))
        self.halves = slice(0, u.shape[2] // 2), slice(u.shape[2] // 2, None)

    @cached_property
    def _regressions(self) -> list[Array]:
        """For each half, a row for each leading coordinate: how far the others follow it."""
        found = []
        for half in self.halves[::-1]:
            z = self.z[: self.count, :, half].reshape(self.count, -1).clip(-FARTHEST, FARTHEST)
            covariance = np.atleast_2d(np.cov(z)) + 1e-12 * np.eye(self.count)
            found.append(covariance / np.diag(covariance)[:, None])
        return found

    def checks(self, alpha: float) -> Checks | None:
        """None if no failure is borne out. The cause is then a wall or a cliff that no draw has crossed."""
        checks = self._screened()
        order = np.argsort(p := np.fmin(checks.p, 1), kind="stable")
        failed = order[p[order] * len(p) < alpha][:_MOST_RETRIED]
        if len(failed) and not any(self._retried(checks, test) * _MOST_RETRIED < alpha for test in failed):
            return None
        cheap = self.gradients.density.cost * self.z[0].size * _POINTS < _BUDGET
        if cheap and alpha / 10 < p[order[0]] * len(p) < _SUSPICIOUS:
            p[order[0]] = min(p[order[0]], self._retried(checks, order[0]))
        return replace(checks, p=2 * p).renumbered(self.coordinates)  # Each test may have had two tries.

    def _screened(self) -> Checks:
        """Their elements are places in ``coordinates``."""
        count, places, step = self.count, np.arange(len(self.z)), max(1, 2**17 // self.z[0].size)
        found = [self._along(_ALONE, places[i : i + step], self.pull[i : i + step]) for i in places[::step]]
        if count > 1:
            parts = zip(self._regressions, self.halves, strict=True)
            followed = np.concatenate([np.tensordot(rows, self.pull[:count, :, half], 1) for rows, half in parts], 2)
            found.append(self._along(_FOLLOWED, places[:count], followed))
            found.append(pair_checks(places[:count], self.pull[:count], places[:count], self.z[:count]))
        return Checks.join(found)

    def _along(self, kinds: tuple[str, str], places: Array, pull: Array) -> Checks:
        bounded = np.tanh((z := self.z[places]) / 2)
        spread = bounded * pull - (1 - bounded * bounded) / 2
        return own_checks(kinds, places, z, pull, spread, self.pull[places] if kinds == _FOLLOWED else None)

    @property
    def blind(self) -> Array:
        """The coordinates whose gradient has too heavy a tail to show much."""
        square = self.pull.reshape(len(self.pull), -1) ** 2
        return self.coordinates[square.max(axis=1) > _DOMINANT * square.sum(axis=1)]

    def _retried(self, checks: Checks, test: int) -> float:
        """The p-value of the same test by the conditional."""
        place, other, kind, u = checks.element[test], checks.other[test], checks.kind[test], self.gradients.u
        direction = np.zeros((len(self.z), 1, u.shape[1]))
        direction[place] = 1
        if kind in _FOLLOWED:
            for rows, half in zip(self._regressions, self.halves, strict=True):
                direction[: self.count, 0, half] = rows[place, :, None]
        pull = (direction * self.pull).sum(axis=0)
        step = _SPACING / np.maximum(centre_and_scale(pull[None])[1][0], 1)
        move = np.zeros(u.shape)
        move[..., self.coordinates] = np.moveaxis(direction * self.scale, 0, 2)

        def height(distance: Array) -> Array:
            return self.gradients.density((u + distance[..., None] * move).reshape(-1, u.shape[2]))[0].reshape(
                pull.shape
            )

        z = window_scores(height, self.z[place] + step * _POINTS / 2, step, _POINTS, np.random.default_rng(0))
        term = z * np.tanh(self.z[other] / 2) if other >= 0 else z if kind in (_ALONE[0], _FOLLOWED[0]) else z * z - 1
        return float(zero_mean(term[None])[2][0])
