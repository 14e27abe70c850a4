"""The method of moments. The model's moments come from quadrature, so any likelihood will do."""

import numpy as np

from bayespe.classical.observation import Observation
from bayespe.errors import ModelError
from bayespe.model.blocks import Block, one_group
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers, Status
from bayespe.solvers.coordinates import Coordinates, GroupDensity
from bayespe.solvers.likelihood import maximum

_MOST_PARAMETERS = 5
#: Of the forward differences, in units of each coordinate's scale.
_STEP = 1e-5
#: A misfit of the moments, in sample sds, that is as small as quadrature can tell.
_SOLVED = 1e-7
#: A moment whose slope is below this does not depend on the parameters: it is the noise of quadrature over the step.
_FLAT = 1e-5
#: A density whose log integral is farther from zero has mass that quadrature did not reach.
_NORMALISED = 1e-6


class Matching:
    """Solves the moment equations for each data set of a batch.

    Moments that do not depend on the parameters, such as the odd ones of a symmetric family, are passed over.
    """

    @np.errstate(all="ignore")
    def __init__(self, spec: Spec, likelihood: Spec, support: Support) -> None:
        self.observation = Observation(likelihood, "The method of moments")
        factor, block = self.observation.factor, Block(tuple(likelihood.parameters), likelihood.factors)
        self.density = GroupDensity(likelihood, support, block, one_group(likelihood, block))
        self.coordinates = Coordinates(self.density, range(self.density.dim))
        self.dim, self.problems = len(self.coordinates.order), np.arange(spec.batch)
        if self.density.discrete.any() or self.dim > _MOST_PARAMETERS or len(likelihood.factors) > 1:
            raise ModelError(
                f"The method of moments takes up to {_MOST_PARAMETERS} continuous parameters and no Potential, which "
                f"{block} do not meet."
            )
        assert factor.value is not None
        y = spec.evaluate(factor.value).reshape(-1, spec.batch)
        self.y = (y if factor.present is None else y[factor.present.ravel()]).T * 1.0
        self.centre, sd = self.y.mean(axis=1), self.y.std(axis=1)
        self.unit = np.where(sd > 0, sd, np.where(self.centre != 0, np.abs(self.centre), 1.0))
        self.hints = np.quantile(self.y, [0, 0.25, 0.5, 0.75, 1], axis=1).T
        best = self.density.columns({name: found.value for name, found in maximum(spec, likelihood, support).items()})
        lost = np.isnan(best) | (best > 1e-3 * self.density.ceiling) & np.isinf(self.density.upper)
        start = self.coordinates.unconstrain(np.where(lost, self.density.start, best), self.problems)
        self.bounded = np.abs(self.coordinates.limits[0]) < 1e3
        self.u = np.nan_to_num(start, posinf=3, neginf=-3)
        self.scale = np.where(self.bounded, 1.0, np.maximum(1e-3 * np.abs(self.u), np.minimum(self.unit, 1.0)[:, None]))
        self.code = self._solve()

    def _sample(self, orders: Array) -> Array:
        return ((self.y - self.centre[:, None]) / self.unit[:, None])[:, None] ** orders[:, None]

    def _residuals(self, u: Array, problem: Array, orders: Array) -> Array:
        """The model's moments less the sample's, in units of the sample's sd, for each row of u."""
        x, names = self.coordinates.constrain(u, problem)[0], np.array(self.density.names)
        law = self.observation.law(
            {name: x[:, names == name].T for name in set(self.density.names)}, self.hints[problem]
        )
        centre, unit = self.centre[problem], self.unit[problem]
        moments = [law.expect(lambda y, e, k=k: ((y - centre[e]) / unit[e]) ** k).value for k in orders]  # type: ignore[misc]
        valid = np.abs(law.table.log_total) < _NORMALISED
        return np.where(valid[:, None], np.transpose(moments), np.nan) - self._sample(orders).mean(axis=2)[problem]

    def _around(self, active: Array, steps: Array, orders: Array) -> Array:
        points = self.u[active, None] + steps
        return self._residuals(points.reshape(-1, self.dim), np.repeat(active, points.shape[1]), orders).reshape(
            *points.shape[:2], -1
        )

    def _linearised(self, active: Array, orders: Array) -> tuple[Array, Array]:
        found = self._around(
            active, np.vstack([np.zeros(self.dim), _STEP * np.eye(self.dim)]) * self.scale[active, None], orders
        )
        return found[:, 0], (found[:, 1:] - found[:, :1]).mT / _STEP

    def _choose_orders(self) -> Array | None:
        """The lowest orders that tell the parameters apart, judged where most moments exist."""
        every, first = np.arange(1, 2 * self.dim + 1), self.problems[:1]
        moves = (
            np.vstack([np.zeros(self.dim), *(size * np.eye(self.dim) for size in (1, -1, 3, -3))]) * self.scale[:, None]
        )
        kept, self.u = self.u, self.u.copy()
        self.u[0] += moves[0, np.isfinite(self._around(first, moves[:1], every)[0]).sum(axis=1).argmax()]
        residual, slopes = (x[0] for x in self._linearised(first, every))
        self.u = kept
        if np.abs(slopes[0]).max() < _FLAT:  # The mean is known, so the others are taken about it.
            self.centre = np.full_like(self.centre, self.centre[0] + residual[0] * self.unit[0])
            slopes[2::2] = 0
        chosen: list[int] = []
        for index in np.flatnonzero(np.isfinite(slopes).all(axis=1) & (np.abs(slopes).max(axis=1) > _FLAT)):
            rows = slopes[[*chosen, index]]
            if len(chosen) < self.dim and np.linalg.matrix_rank(
                rows / np.linalg.norm(rows, axis=1, keepdims=True), 1e-3
            ) > len(chosen):
                chosen.append(int(index))
        if len(chosen) < self.dim:
            return every[: self.dim] if np.isfinite(slopes).all() else None
        lost = self.problems[
            ~np.isfinite(self._around(self.problems, np.zeros((1, self.dim)), every[chosen])).all(axis=(1, 2))
        ]
        if len(lost):
            self.u[lost] += moves[
                lost, np.isfinite(self._around(lost, moves[lost], every[chosen])).all(axis=2).argmax(axis=1)
            ]
        return every[chosen]

    def _solve(self) -> Array:
        """Newton's method, halving steps that do not help."""
        orders = self._choose_orders()
        self.slopes = np.full((len(self.u), self.dim, self.dim), np.nan)
        if orders is None:
            self.orders = np.arange(1, self.dim + 1)
            return np.full(len(self.u), Status.UNDEFINED.code)
        self.orders, active, misfit = orders, self.problems, np.full(len(self.u), np.inf)
        for _ in range(40):
            residual, self.slopes[active] = self._linearised(active, orders)
            misfit[active] = np.fmin(np.linalg.norm(residual, axis=1), misfit[active])
            going = (misfit[active] > _SOLVED / 1e4) & np.isfinite(self.slopes[active]).all(axis=(1, 2))
            active, residual = active[going], residual[going]
            if not len(active):
                break
            step = -(np.linalg.pinv(self.slopes[active]) @ residual[..., None])[..., 0]
            step /= np.maximum(1, np.abs(step * self.bounded[active]).max(axis=1, keepdims=True) / 3)
            trials = np.array([1, 0.3, 0.03])[:, None] * (step * self.scale[active])[:, None]
            sizes = np.nan_to_num(np.linalg.norm(self._around(active, trials, orders), axis=2), nan=np.inf)
            better = sizes.min(axis=1) < misfit[active] * (1 - 1e-4)
            self.u[active[better]] += trials[np.arange(len(active)), sizes.argmin(axis=1)][better]
            if not len(active := active[better]):
                break
        unsolved = np.where(np.isfinite(misfit), Status.NO_SOLUTION.code, Status.UNDEFINED.code)
        return np.where(misfit < _SOLVED, Status.OK.code, unsolved)

    def estimates(self, spec: Spec) -> dict[str, Numbers]:
        x, names = self.coordinates.constrain(self.u, self.problems)[0], np.array(self.density.names)
        found = {name: Numbers.withheld(spec.size(name) * spec.batch, Status.NOT_UNIQUE) for name in spec.parameters}
        x[self.code != Status.OK.code] = np.nan
        return found | {
            name: Numbers.of(x[:, names == name].T.ravel(), 0, np.tile(self.code, spec.size(name)))
            for name in set(self.density.names)
        }

    def error_directions(self) -> Array:
        """A factor of the estimates' sampling covariance by the delta method, of shape (1, coordinate, direction)."""
        powers = self._sample(self.orders)[0]
        if self.code[0] != Status.OK.code or not np.isfinite(self.slopes[0]).all():
            return np.full((1, self.density.dim, 1), np.nan)
        spread = np.linalg.qr((powers - powers.mean(axis=1, keepdims=True)).T / powers.shape[1], mode="r").T
        steps = (np.linalg.pinv(self.slopes[0]) @ spread).T * self.scale[0] * 1e-4
        moved = [self.coordinates.constrain(self.u[0] + side * steps, np.zeros(len(steps), int))[0] for side in (1, -1)]
        return (moved[0] - moved[1]).T[None] / 2e-4
