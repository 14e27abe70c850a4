"""Empirical Bayes: the hyperparameters that maximise the marginal likelihood."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bayespe.arguments import Data, Model, Names, some_of
from bayespe.errors import InputError, ModelError, Unavailable
from bayespe.labels import Estimate, layout_of
from bayespe.model.blocks import Block
from bayespe.model.edit import held_fixed
from bayespe.model.read import read
from bayespe.model.spec import Spec
from bayespe.model.support import find_support
from bayespe.numbers import Array, Status
from bayespe.numerics.line import from_real, to_real
from bayespe.numerics.optimise.global_maximum import global_maximum
from bayespe.numerics.optimise.multistart import Surface
from bayespe.pipeline.route import run
from bayespe.posterior.posterior import Posterior
from bayespe.solvers.coordinates import trusted_range
from bayespe.solvers.solution import solve

_MOST_HYPERPARAMETERS = 10


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class EmpiricalBayes:
    """The hyperparameters of greatest marginal likelihood, and the posterior under them.

    Attributes
    ----------
    estimate : Estimate
        The maximiser, with its numerical error and its status.
    log_evidence : float
        The log marginal likelihood there.
    posterior : Posterior
        With the hyperparameters held there. It ignores their uncertainty.
    """

    estimate: Estimate
    log_evidence: float
    posterior: Posterior

    @property
    def hyperparameters(self) -> xr.Dataset:
        """The values of ``estimate``."""
        return self.estimate.value

    def __repr__(self) -> str:
        return f"Empirical Bayes, log marginal likelihood {self.log_evidence:.6f}\n{self.estimate}\n{self.posterior}"


@np.errstate(all="ignore")
def empirical_bayes(
    model: Model | None = None, hyperparameters: Names | None = None, *, data: Data | None = None
) -> EmpiricalBayes:
    """Fit a hierarchical model's hyperparameters by marginal likelihood, and return the posterior under them.

    Parameters
    ----------
    model : pm.Model, optional
        An ordinary one, in which the hyperparameters are free variables. Their priors are ignored and their supports
        kept, so pm.HalfFlat will do. By default, that of the enclosing ``with``.
    hyperparameters : str or list, optional
        By default the scalar variables. Given them, the rest must have an exact posterior.
    data : dict, optional
        Replaces observed values or pm.Data by name.

    Returns
    -------
    EmpiricalBayes
        The maximiser and the posterior.
    """
    spec = read(model, data)
    scalars = [name for name in spec.parameters if not spec.shape(name)]
    names = scalars if hyperparameters is None else some_of("hyperparameters", hyperparameters, spec.parameters)
    if not names or not set(names) < set(spec.parameters) or sum(map(spec.size, names)) > _MOST_HYPERPARAMETERS:
        raise InputError(
            f"Name up to {_MOST_HYPERPARAMETERS} hyperparameters among {', '.join(spec.parameters)}, leaving the "
            "groups' own variables."
        )
    if any(spec.parameters[name].discrete or spec.parameters[name].constraint for name in names):
        raise InputError("Hyperparameters must be continuous, with no constraint other than bounds.")
    support, fixed = find_support(spec), held_fixed(spec, names)
    lower, upper = (np.concatenate([bound[name][:, 0] for name in names]) for bound in (support.lower, support.upper))
    ends = np.cumsum([spec.size(name) for name in names])[:-1]

    def given(x: Array) -> Spec:
        parts = zip(names, np.split(x, ends), strict=True)
        return replace(fixed, data={**fixed.data, **{name: part.reshape(*spec.shape(name), 1) for name, part in parts}})

    def log_evidence(u: Array) -> float:
        try:
            exact = solve(given(from_real(u, lower, upper)))
        except ModelError:
            return -np.inf
        return -np.inf if exact.unsolved else float(np.nan_to_num(exact.log_evidence()[0], nan=-np.inf, neginf=-np.inf))

    start = to_real(np.concatenate([spec.evaluate.point[name].ravel() for name in names]), lower, upper)
    solve(given(from_real(start, lower, upper))).require_complete()
    trusted = np.concatenate(
        [trusted_range(spec, support, Block((name,), spec.factors), name) for name in names], axis=1
    )
    floor, ceiling = to_real(trusted, lower, upper)
    reach = np.where(np.isfinite(lower) | np.isfinite(upper), 30, 1e15)
    limits = np.maximum(floor, start - reach)[None], np.minimum(ceiling - 6 * (ceiling < 200), start + reach)[None]
    none = [np.zeros((1, 0))] * len(start)
    found = global_maximum(
        Surface(
            height=lambda u, problem: np.array([log_evidence(row) for row in u]),
            declared=lambda u, problem: from_real(u, lower, upper),
            start=start[None],
            limits=limits,
            discrete=np.zeros(len(start), bool),
            spots=none,
            kinks=none,
            cost=np.inf,
        )
    )[0]
    if (
        found.status.code > Status.BOUNDARY.code
        or (to_real(found.value, lower, upper) > limits[1][0] - 1)[np.isinf(upper)].any()
    ):
        raise Unavailable(
            f"The marginal likelihood has no single maximum in {', '.join(names)}. That happens when the groups "
            "differ no more than chance would make them: pool them, or fit the model with proper priors."
        )
    # On a boundary such as a spread of zero, the posterior is the limit from just inside.
    u = np.clip(
        to_real(found.value, lower, upper),
        np.maximum(limits[0][0], np.where(reach == 30, start - 16, -np.inf)),
        limits[1][0],
    )
    u = np.where((found.value > lower) & (found.value < upper), to_real(found.value, lower, upper), u)
    parts = found.split({name: spec.size(name) for name in names})
    return EmpiricalBayes(
        estimate=Estimate(parts, {name: layout_of(spec, name) for name in names}),
        log_evidence=log_evidence(u),
        posterior=Posterior(run(given(from_real(u, lower, upper)))),
    )
