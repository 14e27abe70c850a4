"""Maximum likelihood and the method of moments, from the same PyMC model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from bayespe.api import fit
from bayespe.arguments import Data, Model, Potentials, Seed
from bayespe.classical.matching import Matching
from bayespe.errors import ModelError, NoExactPosterior
from bayespe.estimates.quantity import at_point, of_model
from bayespe.labels import Estimate
from bayespe.model.read import read
from bayespe.model.spec import Spec
from bayespe.model.support import find_support
from bayespe.numbers import Array, Numbers
from bayespe.pipeline.route import run
from bayespe.posterior.posterior import Posterior
from bayespe.sampling.request import whole_seed
from bayespe.solvers.likelihood import error_directions, likelihood_of, maximum

if TYPE_CHECKING:
    import pandas as pd

_MOST_DIRECTIONS = 2000
#: For the delta method, in standard errors: curvature and rounding then both cost about eight digits.
_STEP = 1e-4


def mle(model: Model | None = None, *, data: Data | None = None, potentials: Potentials = None) -> Estimate:
    """The maximum likelihood estimate: the priors are ignored, and their supports kept.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing ``with``.
    data : dict, optional
        Replaces observed values or pm.Data by name.
    potentials : {"prior", "likelihood"} or dict, optional
        The part of the model that a Potential belongs to, where it might be either; or that of each by name.

    Returns
    -------
    Estimate
        Its ``error`` is the standard error from the observed information; it is NaN on a boundary or at a corner.
    """
    spec = read(model, data)
    support, likelihood = find_support(spec), likelihood_of(spec, potentials)
    found = maximum(spec, likelihood, support)
    return _estimate(spec, found, error_directions(likelihood, support, found))


def moments(model: Model | None = None, *, data: Data | None = None, potentials: Potentials = None) -> Estimate:
    """The method-of-moments estimate, for independent observations with one common distribution.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing ``with``.
    data : dict, optional
        Replaces observed values or pm.Data by name.
    potentials : {"prior", "likelihood"} or dict, optional
        The part of the model that a Potential belongs to, where it might be either; or that of each by name.

    Returns
    -------
    Estimate
        Its ``error`` is the standard error by the delta method. The status is "undefined" where the moments do not
        exist, and "no_solution" where no value in the support matches them.
    """
    spec = read(model, data)
    support = find_support(spec)
    matching = Matching(spec, likelihood_of(spec, potentials), support)
    return _estimate(
        spec, matching.estimates(spec), [(matching.density.names, matching.density.rows, matching.error_directions())]
    )


def _estimate(
    spec: Spec, found: Mapping[str, Numbers], factors: list[tuple[tuple[str, ...], Array, Array]]
) -> Estimate:
    """Adds standard errors, and the Deterministics with theirs by the delta method."""
    total = sum(slopes.shape[0] * slopes.shape[2] for _, _, slopes in factors)
    errors = {name: np.full(len(numbers.value), np.nan) for name, numbers in found.items()}
    moves = {
        name: np.zeros((len(numbers.value), total if total <= _MOST_DIRECTIONS else 0))
        for name, numbers in found.items()
    }
    first = 0
    for names, rows, slopes in factors:
        columns = first + np.arange(slopes.shape[0] * slopes.shape[2]).reshape(len(slopes), -1)
        first += columns.size
        for j, name in enumerate(names):
            errors[name][rows[:, j]] = np.linalg.norm(slopes[:, j], axis=1)
            if total <= _MOST_DIRECTIONS:
                moves[name][rows[:, j, None], columns] = _STEP * slopes[:, j]
    quantities, numbers = of_model(spec), {}
    for name, quantity in quantities.items():
        point = at_point(quantity, found, quantities)
        if (
            name not in errors
            and total <= _MOST_DIRECTIONS
            and quantity.needs
            and not any(quantities[key].discrete for key in quantity.needs)
        ):
            up, down = (
                quantity.compute({key: found[key].value[:, None] + side * moves[key] for key in quantity.needs}) * 1.0
                for side in (1, -1)
            )
            with np.errstate(invalid="ignore", over="ignore"):  # A Deterministic may be infinite.
                errors[name] = np.linalg.norm(up - down, axis=1) / (2 * _STEP)
        numbers[name] = Numbers(
            point.value, np.where(np.isfinite(point.value), errors.get(name, np.nan), np.nan), point.code
        )
    return Estimate(numbers, {name: quantity.layout for name, quantity in quantities.items()})


def compare_estimators(
    model: Model | None = None, *, data: Data | None = None, seed: Seed = None, potentials: Potentials = None
) -> "pd.DataFrame":
    """Moments, MLE, MAP, mean and median in one table.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing ``with``.
    data : dict, optional
        Replaces observed values or pm.Data by name.
    seed : int or numpy.random.Generator, optional
        For NUTS, which runs only if there is no exact posterior.
    potentials : {"prior", "likelihood"} or dict, optional
        The part of the model that a Potential belongs to, where it might be either; or that of each by name.

    Returns
    -------
    DataFrame
        A row for each element. The last column gives the reason for each NaN.
    """
    seed = whole_seed(seed)
    try:
        posterior = Posterior(run(read(model, data)))
    except NoExactPosterior:
        posterior = fit(model, data=data, seed=seed, progress=False)
    table = posterior.summary()[["map", "mean", "median", "status"]]
    notes = [[] if note == "ok" else [note] for note in table["status"]]
    for title, estimator in (("mle", mle), ("moments", moments)):
        try:
            found = Numbers.join(list(estimator(model, data=data, potentials=potentials).numbers.values()))
            values, reasons = found.value, [found[i : i + 1].status.value for i in range(len(table))]
        except ModelError as error:
            values, reasons = np.full(len(table), np.nan), [str(error)] * len(table)
        table.insert(0, title, values)
        for note, value, reason in zip(notes, values, reasons, strict=True):
            note[:0] = [f"{title}: {reason}"] * bool(np.isnan(value))
    return table.assign(status=["; ".join(note) or "ok" for note in notes])
