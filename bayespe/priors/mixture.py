"""A prior from draws or past estimates: a mixture of conjugate components (Dalal and Hall 1983)."""

from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from scipy import optimize, special

from bayespe.arguments import number, real_array, whole_number
from bayespe.errors import InputError
from bayespe.model.families import Family
from bayespe.numbers import Array
from bayespe.priors.declaring import Variable, check_declaration, passing_on
from bayespe.priors.fitting import Report, family_named, keywords, linked

_MOST_POINTS = 1000


def from_samples(
    name: str,
    samples: ArrayLike,
    family: str | object = None,
    *,
    robust: float = 0.0,
    max_components: int = 4,
    **kwargs: Any,
) -> Variable:
    """Declare a variable whose prior is a mixture fitted to samples. BIC chooses the number of components.

    Parameters
    ----------
    name : str
        The variable's name in the enclosing model.
    samples : array
        Draws or past estimates, of any shape: at least three.
    family : str or distribution, optional
        "beta", "gamma", "inverse_gamma" or "normal": the one that is conjugate to the likelihood keeps the posterior in
        closed form. By default Beta for samples between 0 and 1, Gamma for positive ones, else Normal.
    robust : float
        The weight of a further, vague component, which takes over if the data disagree with the samples.
    max_components : int
        The most components to try, besides the vague one.
    **kwargs
        Go to PyMC, as ``dims`` does.

    Returns
    -------
    TensorVariable
        The variable, declared in the enclosing model. ``report(variable)`` gives the components and the prior's worth
        in observations, and ``Posterior.component_weights()`` their weights after the data.
    """
    check_declaration(name, kwargs)
    x = np.sort(real_array("samples", samples).astype(float).ravel())
    if len(x) < 3 or not np.isfinite(x).all() or x[0] == x[-1]:
        raise InputError(f"The prior of '{name}' needs at least three finite samples that are not all equal.")
    robust = number("robust", robust, "a weight of at least 0 and below 1", lambda weight: 0 <= weight < 1)
    max_components = whole_number("max_components", max_components, 1)
    usual = "normal" if x[0] <= 0 else "beta" if x[-1] < 1 else "gamma"
    title, chosen = family_named(usual if family is None else family, x, needs="vague")
    assert chosen.scipy is not None and chosen.vague is not None
    # Evenly spaced order statistics stand for a large sample.
    points = x if len(x) <= _MOST_POINTS else np.quantile(x, (np.arange(_MOST_POINTS) + 0.5) / _MOST_POINTS)
    fits = [_fit(chosen, points, count) for count in range(1, max(1, min(max_components, len(x) // 8)) + 1)]
    _, weights, arguments = min(fits, key=lambda fit: 2 * len(x) * fit[0] + (3 * len(fit[1]) - 1) * np.log(len(x)))
    if robust:
        weights, arguments = np.append(weights * (1 - robust), robust), np.vstack([arguments, chosen.vague(x)])
    laws, components = chosen.scipy(*arguments.T), tuple(keywords(chosen, row) for row in arguments)
    mean, declare = float(weights @ laws.mean()), getattr(pm, title)
    with passing_on(name, kwargs):
        if len(components) == 1:
            variable = declare(name, **components[0], **kwargs)
        else:
            variable = pm.Mixture(name, weights, [declare.dist(**component) for component in components], **kwargs)
    worth = chosen.worth(mean, float(weights @ (laws.var() + (laws.mean() - mean) ** 2)))
    variable.tag.bayespe_report = Report(
        family=title, components=components, weights=tuple(weights.tolist()), worth=worth
    )
    return variable


def _fit(family: Family, x: Array, count: int) -> tuple[float, Array, Array]:
    """The mean negative log likelihood, the weights and each component's arguments, for the best fit of this size."""
    real = linked(family, x)
    centre, width = real.mean(), real.std()
    z = (real - centre) / width

    def unpack(theta: Array) -> tuple[Array, Array]:
        logits, places, logs = theta.reshape(3, count)
        return special.log_softmax(logits), np.array(family.from_spread(centre + width * places, width * np.exp(logs)))

    def cost(theta: Array) -> float:
        log_weights, arguments = unpack(theta)
        mean = np.logaddexp.reduce(log_weights + family.logpdf(x[:, None], *arguments), axis=1).mean()
        return float(-mean) if np.isfinite(mean) else 1e10

    # Side by side, and one within another. The floor on the widths keeps a component from collapsing onto ties.
    parts = np.array_split(z, count)
    starts: list[Any] = [
        [[0] * count, [p.mean() for p in parts], [np.log(p.std() + 0.05) for p in parts]],
        [[0] * count, [np.median(z)] * count, np.linspace(-1, 0.5, count)],
    ]
    bounds = [(-6, 6)] * count + [(None, None)] * count + [(np.log(max(0.01, 1 / len(x))), 3)] * count
    with np.errstate(all="ignore"):  # The search may try places that overflow.
        fits = [optimize.minimize(cost, np.ravel(start), bounds=bounds, options={"maxiter": 200}) for start in starts]
    best = min(fits, key=lambda fit: fit.fun)
    log_weights, arguments = unpack(best.x)
    order = np.argsort(-log_weights)
    return best.fun, np.exp(log_weights[order]), arguments.T[order]
