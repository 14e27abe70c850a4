"""A prior from draws or past estimates: a mixture of conjugate components (Dalal and Hall 1983)."""

from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from scipy import optimize, special

from bayespe.arguments import number, real_array, whole_number
from bayespe.errors import InputError
from bayespe.numbers import Array
from bayespe.priors.declaring import Variable, check_declaration, passing_on
from bayespe.priors.families import Family, Report, family_named, worth

_CONJUGATE = ("Beta", "Gamma", "InverseGamma", "Normal")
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
    chosen = family_named(
        ("normal" if x[0] <= 0 else "beta" if x[-1] < 1 else "gamma") if family is None else family, x
    )
    if chosen.name not in _CONJUGATE:
        raise InputError(f"A mixture's family is one of {', '.join(_CONJUGATE)}, not {chosen.name}.")
    # Evenly spaced order statistics stand for a large sample.
    points = x if len(x) <= _MOST_POINTS else np.quantile(x, (np.arange(_MOST_POINTS) + 0.5) / _MOST_POINTS)
    fits = [_fit(chosen, points, count) for count in range(1, max(1, min(max_components, len(x) // 8)) + 1)]
    _, weights, first, second = min(fits, key=lambda fit: 2 * len(x) * fit[0] + (3 * len(fit[1]) - 1) * np.log(len(x)))
    if robust:
        vague = _vague(chosen, x)
        weights, first, second = (
            np.append(weights * (1 - robust), robust),
            np.append(first, vague[0]),
            np.append(second, vague[1]),
        )
    laws = chosen.scipy(first, second)
    mean = float(weights @ laws.mean())
    components = tuple(
        dict(zip(chosen.parameters, map(float, pair), strict=True)) for pair in zip(first, second, strict=True)
    )
    with passing_on(name, kwargs):
        if len(components) == 1:
            variable = chosen.pymc(name, **components[0], **kwargs)
        else:
            variable = pm.Mixture(name, weights, [chosen.pymc.dist(**component) for component in components], **kwargs)
    variable.tag.bayespe_report = Report(
        family=chosen.name,
        components=components,
        weights=tuple(weights.tolist()),
        worth=worth(chosen, mean, float(weights @ (laws.var() + (laws.mean() - mean) ** 2))),
    )
    return variable


def _vague(family: Family, x: Array) -> tuple[float, float]:
    """Uniform for a probability, one event's worth for a rate, and ten times the samples' sd for a location."""
    return {
        "Beta": (1.0, 1.0),
        "Gamma": (1.0, 1 / x.mean()),
        "InverseGamma": (1.0, 1 / (1 / x).mean()),
        "Normal": (x.mean(), 10 * x.std()),
    }[family.name]


@np.errstate(all="ignore")
def _fit(family: Family, x: Array, count: int) -> tuple[float, Array, Array, Array]:
    """The mean negative log likelihood, the weights and the parameters of the best mixture of this size."""
    linked = family.link(x)
    centre, width = linked.mean(), linked.std()
    z = (linked - centre) / width

    def unpack(theta: Array) -> tuple[Array, Array, Array]:
        logits, places, logs = theta.reshape(3, count)
        return special.softmax(logits), *family.natural(centre + width * places, width * np.exp(logs))

    def cost(theta: Array) -> float:
        weights, first, second = unpack(theta)
        return float(
            np.nan_to_num(
                -np.logaddexp.reduce(np.log(weights) + _LOGPDF[family.name](x[:, None], first, second), axis=1).mean(),
                nan=1e10,
                posinf=1e10,
            )
        )

    # Side by side, and one within another. The floor on the widths keeps a component from collapsing onto ties.
    parts = np.array_split(z, count)
    starts = [
        [[0] * count, [p.mean() for p in parts], [np.log(p.std() + 0.05) for p in parts]],
        [[0] * count, [np.median(z)] * count, np.linspace(-1, 0.5, count)],
    ]
    bounds = [(-6, 6)] * count + [(None, None)] * count + [(np.log(max(0.01, 1 / len(x))), 3)] * count
    best = min(
        (
            optimize.minimize(cost, np.array(start).ravel(), method="L-BFGS-B", bounds=bounds, options={"maxiter": 200})
            for start in starts
        ),
        key=lambda fit: fit.fun,
    )
    weights, first, second = unpack(best.x)
    order = np.argsort(-weights)
    return best.fun, weights[order], first[order], second[order]


_LOGPDF = {
    "Beta": lambda x, a, b: (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) - special.betaln(a, b),
    "Gamma": lambda x, a, b: a * np.log(b) + (a - 1) * np.log(x) - b * x - special.gammaln(a),
    "InverseGamma": lambda x, a, b: a * np.log(b) - (a + 1) * np.log(x) - b / x - special.gammaln(a),
    "Normal": lambda x, m, s: -0.5 * ((x - m) / s) ** 2 - np.log(s * np.sqrt(2 * np.pi)),
}
