"""A prior from draws or past estimates: a mixture of conjugate components (Dalal and Hall 1983)."""

from collections.abc import Mapping
from dataclasses import dataclass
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
from bayespe.priors.fitting import Report, family_named, keywords, linked, reported
from bayespe.priors.worth import elir

_MOST_POINTS = 1000


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """What a mixture is fitted to: weighted points, which stand for ``size`` draws."""

    points: Array
    weights: Array
    #: Values of equal weight, in rising order.
    even: Array
    size: int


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
    # Evenly spaced order statistics stand for a large sample.
    points = x if len(x) <= _MOST_POINTS else np.quantile(x, (np.arange(_MOST_POINTS) + 0.5) / _MOST_POINTS)
    sample = Sample(points, np.full(len(points), 1 / len(points)), x, len(x))
    chosen = usual_family(x[0] > 0, x[-1] < 1) if family is None else family
    return declare_mixture(name, sample, chosen, robust, max_components, kwargs)


def usual_family(positive: bool, below_one: bool) -> str:
    return "normal" if not positive else "beta" if below_one else "gamma"


def declare_mixture(
    name: str, sample: Sample, family: object, robust: float, max_components: int, options: Mapping[str, Any]
) -> Variable:
    robust = number("robust", robust, "a weight of at least 0 and below 1", lambda weight: 0 <= weight < 1)
    max_components = whole_number("max_components", max_components, 1)
    title, chosen = family_named(family, np.r_[sample.even, sample.points], needs="vague")
    assert chosen.vague is not None
    fits = [_fit(chosen, sample, count) for count in range(1, max(1, min(max_components, sample.size // 8)) + 1)]
    costs = [2 * sample.size * cost + (3 * len(weights) - 1) * np.log(sample.size) for cost, weights, _ in fits]
    _, weights, arguments = fits[np.argmin(costs)]
    if robust:
        weights = np.append(weights * (1 - robust), robust)
        arguments = np.vstack([arguments, chosen.vague(sample.even)])
    components, declare = tuple(keywords(chosen, row) for row in arguments), getattr(pm, title)
    with passing_on(name, options):
        if len(components) == 1:
            variable = declare(name, **components[0], **options)
        else:
            variable = pm.Mixture(name, weights, [declare.dist(**component) for component in components], **options)
    worth = elir(title, weights, arguments)
    return reported(variable, Report(family=title, components=components, weights=tuple(weights.tolist()), worth=worth))


def _fit(family: Family, sample: Sample, count: int) -> tuple[float, Array, Array]:
    """The mean negative log likelihood, the weights and each component's arguments, for the best fit of this size."""
    x, real = sample.points, linked(family, sample.even)
    centre, width = real.mean(), real.std()
    z = (real - centre) / width

    def unpack(theta: Array) -> tuple[Array, Array]:
        logits, places, logs = theta.reshape(3, count)
        return special.log_softmax(logits), np.array(family.from_spread(centre + width * places, width * np.exp(logs)))

    def cost(theta: Array) -> float:
        log_weights, arguments = unpack(theta)
        mean = np.logaddexp.reduce(log_weights + family.logpdf(x[:, None], *arguments), axis=1) @ sample.weights
        return float(-mean) if np.isfinite(mean) else 1e10

    # Side by side, and one within another. The floor on the widths keeps a component from collapsing onto ties.
    parts = np.array_split(z, count)
    starts: list[Any] = [
        [[0] * count, [p.mean() for p in parts], [np.log(p.std() + 0.05) for p in parts]],
        [[0] * count, [np.median(z)] * count, np.linspace(-1, 0.5, count)],
    ]
    bounds = [(-6, 6)] * count + [(None, None)] * count + [(np.log(max(0.01, 1 / sample.size)), 3)] * count
    with np.errstate(all="ignore"):  # The search may try places that overflow.
        fits = [optimize.minimize(cost, np.ravel(start), bounds=bounds, options={"maxiter": 200}) for start in starts]
    best = min(fits, key=lambda fit: fit.fun)
    log_weights, arguments = unpack(best.x)
    order = np.argsort(-log_weights)
    return best.fun, np.exp(log_weights[order]), arguments.T[order]
