"""A prior from a posterior, such as a meta-analysis's prediction for a new study (Schmidli and others 2014)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayespe.arguments import refusal
from bayespe.errors import InputError, Unavailable
from bayespe.estimates.quantity import Quantity
from bayespe.estimates.source import Source
from bayespe.laws.density import Density
from bayespe.numbers import Array
from bayespe.numerics.line import from_real, inside, to_real
from bayespe.posterior.posterior import Posterior
from bayespe.priors.declaring import Variable, check_declaration
from bayespe.priors.mixture import Sample, declare_mixture, usual_family

#: The quantiles that stand for the posterior, as Normal scores.
_SCORES = np.linspace(-4.5, 4.5, 241)
#: BIC takes the posterior for this many draws.
_DRAWS = 4000


def from_posterior(
    name: str,
    post: Posterior,
    of: str | Callable[..., ArrayLike],
    *,
    robust: float = 0.0,
    family: str | object = None,
    max_components: int = 4,
    **kwargs: Any,
) -> Variable:
    """Declare a variable whose prior is a conjugate mixture, fitted to one quantity of a posterior.

    Parameters
    ----------
    name : str
        The variable's name in the enclosing model.
    post : Posterior
        Exact, sampled, predictive or loaded.
    of : str or function
        One continuous number: a variable's name, or a function of variables by name such as ``lambda p: p[-1]``.
    robust : float
        The weight of a further, vague component, which takes over if the new data disagree with the old.
    family : str or distribution, optional
        "beta", "gamma", "inverse_gamma" or "normal". By default Beta if the quantity can only lie between 0 and 1,
        Gamma if it can only be positive, else Normal. Without the model, its values decide, as in ``from_samples``.
    max_components : int
        The most components to try, besides the vague one.
    **kwargs
        Go to PyMC, as ``dims`` does.

    Returns
    -------
    TensorVariable
        The variable, declared in the enclosing model. ``report(variable)`` gives the components and the prior's worth.

    Raises
    ------
    Unavailable
        If the posterior withholds the quantity.
    """
    check_declaration(name, kwargs)
    if not isinstance(post, Posterior):
        raise refusal("post", "a Posterior, from fit, exact or from_draws; for plain draws there is from_samples", post)
    if not isinstance(of, str) and not callable(of):
        raise refusal("of", "a variable's name, or a function of variables", of)
    (quantity,), source = post._select(of).values(), post._source
    if quantity.layout.size > 1:
        raise InputError(
            f"of must be one number, but it has the shape {quantity.layout.shape}. Pick an element with a function, "
            "such as lambda p: p[0]."
        )
    if np.isnan((median := source.estimate("median", quantity)).value[0]):
        raise Unavailable(f"The posterior withholds the quantity for the prior of '{name}': {median.status.reason}.")
    law = source.law(quantity)
    x, even = (law.spread(q)[0] for q in (special.ndtr(_SCORES), (np.arange(1000) + 0.5) / 1000))
    if law.discrete or not np.isfinite(x).all() or even[250] == even[750]:
        raise InputError(f"of must be a continuous quantity that varies, for a mixture to fit the prior of '{name}'.")
    ends = np.ravel(law.bounds()) if isinstance(law, Density) else _reach(source, quantity, x)
    lower, upper = 0.0 if ends[0] >= 0 else -np.inf, 1.0 if ends[0] >= 0 and ends[1] <= 1 else np.inf
    # A far quantile may round onto a bound.
    x, even = (values.clip(*inside(np.array(lower), np.array(upper))) for values in (x, even))
    sample = Sample(x, special.softmax(-(_SCORES**2) / 2), even, _DRAWS)
    chosen = usual_family(lower > -np.inf, upper < np.inf) if family is None else family
    return declare_mixture(name, sample, chosen, robust, max_components, kwargs)


@np.errstate(all="ignore")
def _reach(source: Source, quantity: Quantity, seen: Array) -> Array:
    """The least and greatest values of the quantity, with the variables far out in their support if it is known."""
    rng = np.random.default_rng(0)
    points = source.draws(200, rng, quantity.needs)
    for name in sorted(quantity.needs & source.region.bounds.keys() - source.region.tied):
        if not source.quantities[name].discrete:
            bounds = source.region.bounds[name]
            u = to_real(points[name].clip(*inside(*bounds)), *bounds)
            reach = np.abs(u).mean(axis=1, keepdims=True) * 10 ** rng.uniform(0, 1.5, u.shape)
            points = points | {name: from_real(u + reach * rng.normal(size=u.shape), *bounds)}
    values = np.append(quantity.compute(points), seen)
    return np.array([np.nanmin(values), np.nanmax(values)])
