"""Tests draws by Stein's identity: with g the gradient of the log density, div v + v . g has mean zero.

The field v is a direction times 1 for location, or times tanh(z / 2) for spread and dependence. One direction moves a
coordinate alone. Another lets the rest follow it by their regression on it, and so sees its marginal even on a ridge.
That regression comes from the other half of the draws, as it would bias the terms of its own half.
"""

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
#: The worst failures that are tried again, and the points and spacing of their windows, which lose little power.
_MOST_RETRIED, _POINTS, _SPACING = 3, 12, 0.6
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

    @cached_property
    def checks(self) -> Checks:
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
        return own_checks(kinds, places, z, pull, bounded * pull - (1 - bounded * bounded) / 2)

    @property
    def blind(self) -> Array:
        """The coordinates whose gradient has too heavy a tail to show much."""
        square = self.pull.reshape(len(self.pull), -1) ** 2
        return self.coordinates[square.max(axis=1) > _DOMINANT * square.sum(axis=1)]

    def confirmed(self, failed: Array, alpha: float) -> bool:
        """Whether one of these failures shows in the conditional along its direction too.

        If none does, the cause is a wall or a cliff that no draw has crossed, where the identity does not hold.
        """
        worst = failed[np.argsort(self.checks.p[failed], kind="stable")[:_MOST_RETRIED]]
        return any(self._retried(test) * _MOST_RETRIED < alpha for test in worst)

    def _retried(self, test: int) -> float:
        place, other, u = self.checks.element[test], self.checks.other[test], self.gradients.u
        direction = np.zeros((len(self.z), 1, u.shape[1]))
        direction[place] = 1
        for rows, half in zip(self._regressions, self.halves, strict=True):
            if self.checks.kind[test] in _FOLLOWED:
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
        terms = [z, z * z - 1] if other < 0 else [z * np.tanh(self.z[other] / 2)]
        return float(zero_mean(np.stack(terms))[2].min() * len(terms))
