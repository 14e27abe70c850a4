"""A prior from stated quantiles."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from scipy import optimize, special

from bayespe.arguments import number_list, probabilities, refusal
from bayespe.priors.declaring import Variable, check_declaration, passing_on
from bayespe.priors.fitting import Report, family_named, keywords, linked, reported
from bayespe.priors.worth import elir

#: A smaller miss in probability is finer than an expert can state.
_NOTICEABLE = 0.02


def from_quantiles(name: str, quantiles: Mapping[float, float], family: str | object = None, **kwargs: Any) -> Variable:
    """Declare a variable whose prior has the stated quantiles, or comes nearest to them.

    Parameters
    ----------
    name : str
        The variable's name in the enclosing model.
    quantiles : dict
        At least two probabilities, each mapped to its value: ``{0.05: 1e-5, 0.95: 1e-4}``.
    family : str or distribution, optional
        A name such as "beta", or a distribution of PyMC's or PreliZ's. By default Gamma if all values are positive,
        else Normal.
    **kwargs
        Go to PyMC, as ``dims`` does.

    Returns
    -------
    TensorVariable
        The variable, declared in the enclosing model. ``report(variable)`` gives the parameters and the quantiles
        achieved.
    """
    check_declaration(name, kwargs)
    if not isinstance(quantiles, Mapping) or len(quantiles) < 2:
        raise refusal("quantiles", "a dict of at least two quantiles, such as {0.05: 1.0, 0.95: 9.0}", quantiles)
    q = probabilities("The keys of quantiles", list(quantiles))
    x = number_list("The values of quantiles", list(quantiles.values()), "finite numbers", np.isfinite)
    q, x = np.sort(q), x[np.argsort(q)]
    if not (np.diff(x) > 0).all():
        raise refusal("The values of quantiles", "numbers that rise with their probabilities", quantiles)
    title, chosen = family_named(("gamma" if (x > 0).all() else "normal") if family is None else family, x)
    frozen: Any = chosen.scipy
    # PreliZ's own searches start from fixed values and fail in small units; this one is free of units.
    width, centre = np.polyfit(special.ndtri(q), linked(chosen, x), 1)

    def arguments(z: np.ndarray) -> tuple[float, float]:
        return chosen.from_spread(centre + width * z[0], width * np.exp(z[1]))

    def misfit(z: np.ndarray) -> np.ndarray:
        gaps = linked(chosen, frozen(*arguments(z)).ppf(q)) - linked(chosen, x)
        return np.nan_to_num(gaps, nan=1e6, posinf=1e6, neginf=-1e6) / width

    with np.errstate(all="ignore"):  # The search may try arguments whose quantiles overflow.
        fits = [optimize.least_squares(misfit, [0, start], xtol=1e-14, ftol=1e-14, gtol=1e-14) for start in (0, -1)]
    values = arguments(min(fits, key=lambda fit: fit.cost).x)
    law = frozen(*values)
    found = Report(
        family=title,
        components=(keywords(chosen, values),),
        worth=elir(title, np.ones(1), np.array([values])),
        quantiles={float(p): (float(asked), float(law.ppf(p))) for p, asked in zip(q, x, strict=True)},
    )
    if np.abs(law.cdf(x) - q).max() > _NOTICEABLE:
        warnings.warn(f"No {title} has the quantiles stated for '{name}'. The nearest is {found}", stacklevel=2)
    with passing_on(name, kwargs):
        variable = getattr(pm, title)(name, **found.parameters, **kwargs)
    return reported(variable, found)
