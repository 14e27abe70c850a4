"""The two-parameter families that priors are fitted from, and the record of a fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
from scipy import stats

from bayespe.arguments import refusal
from bayespe.errors import InputError
from bayespe.numbers import Array
from bayespe.priors.declaring import Variable


@dataclass(frozen=True, slots=True)
class Family:
    """Parameters are PyMC's. Fits move a location and a log width, from which ``natural`` makes them."""

    name: str
    parameters: tuple[str, str]
    scipy: Callable[..., Any]
    natural: Callable[[Any, Any], tuple[Any, Any]]
    #: Maps the support onto the real line, where the location and the width are roughly a mean and an sd.
    link: Callable[[Array], Array]
    support: tuple[float, float]

    @property
    def pymc(self) -> Any:
        return getattr(pm, self.name)


def _logit(x: Array) -> Array:
    return np.log(x) - np.log1p(-x)


_POSITIVE = (0.0, np.inf)
FAMILIES = {
    family.name.lower(): family
    for family in (
        Family("Normal", ("mu", "sigma"), stats.norm, lambda m, s: (m, s), np.asarray, (-np.inf, np.inf)),
        Family(
            "LogNormal",
            ("mu", "sigma"),
            lambda m, s: stats.lognorm(s, scale=np.exp(m)),
            lambda m, s: (m, s),
            np.log,
            _POSITIVE,
        ),
        Family(
            "Gamma",
            ("alpha", "beta"),
            lambda a, b: stats.gamma(a, scale=1 / b),
            lambda m, s: (s**-2, s**-2 / np.exp(m)),
            np.log,
            _POSITIVE,
        ),
        Family(
            "InverseGamma",
            ("alpha", "beta"),
            lambda a, b: stats.invgamma(a, scale=b),
            lambda m, s: (s**-2, s**-2 * np.exp(m)),
            np.log,
            _POSITIVE,
        ),
        Family(
            "Weibull",
            ("alpha", "beta"),
            lambda a, b: stats.weibull_min(a, scale=b),
            lambda m, s: (1 / s, np.exp(m)),
            np.log,
            _POSITIVE,
        ),
        Family(
            "Beta",
            ("alpha", "beta"),
            stats.beta,
            lambda m, s: ((1 + np.exp(m)) / s**2, (1 + np.exp(-m)) / s**2),
            _logit,
            (0.0, 1.0),
        ),
        Family("Cauchy", ("alpha", "beta"), stats.cauchy, lambda m, s: (m, s), np.asarray, (-np.inf, np.inf)),
        Family("Logistic", ("mu", "s"), stats.logistic, lambda m, s: (m, s), np.asarray, (-np.inf, np.inf)),
    )
}


def family_named(family: Any, values: Array) -> Family:
    """``family`` is a name, or a class or an instance of PyMC's or PreliZ's."""
    name = family if isinstance(family, str) else getattr(family, "__name__", type(family).__name__)
    if (found := FAMILIES.get(name.lower().replace("_", ""))) is None:
        raise refusal("family", f"one of {', '.join(f.name for f in FAMILIES.values())}", family)
    if len(outside := values[(values <= found.support[0]) | (values >= found.support[1])]):
        raise InputError(f"{outside[0]:g} is outside the support of a {found.name}, which is {found.support}.")
    return found


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What was fitted.

    Attributes
    ----------
    family : str
        The family's name in PyMC.
    components, weights : tuple
        The parameters of each component, in PyMC's terms, and its weight.
    quantiles : dict
        For each stated probability, the quantile that was asked for and the one achieved.
    worth : float or None
        The observations that a conjugate prior of the same mean and variance is worth: trials for a Beta, units of
        exposure for a Gamma, and observations with an sd of one for a Normal.
    """

    family: str
    components: tuple[Mapping[str, float], ...]
    weights: tuple[float, ...] = (1.0,)
    quantiles: Mapping[float, tuple[float, float]] = field(default_factory=dict)
    worth: float | None = None

    @property
    def parameters(self) -> Mapping[str, float]:
        """Those of the only component, or of the heaviest that was fitted."""
        return self.components[0]

    def __str__(self) -> str:
        parts = [
            f"{self.family}({', '.join(f'{key}={value:.6g}' for key, value in part.items())})"
            for part in self.components
        ]
        lines = [
            " + ".join(f"{weight:.3g} {part}" for weight, part in zip(self.weights, parts, strict=True))
            if len(parts) > 1
            else parts[0]
        ]
        lines += [
            f"  {100 * q:g}% quantile: asked {asked:.6g}, achieved {achieved:.6g}"
            for q, (asked, achieved) in self.quantiles.items()
        ]
        return "\n".join(lines + [f"  worth {self.worth:.4g} observations"] if self.worth else lines)


def worth(family: Family, mean: float, variance: float) -> float | None:
    return {"Beta": mean * (1 - mean) / variance - 1, "Gamma": mean / variance, "Normal": 1 / variance}.get(family.name)


def report(variable: Variable) -> Report:
    """What ``from_quantiles`` or ``from_samples`` fitted for this variable.

    Parameters
    ----------
    variable : TensorVariable
        What one of them returned.

    Returns
    -------
    Report
        The family, its parameters and the prior's worth.
    """
    if (found := getattr(getattr(variable, "tag", None), "bayespe_report", None)) is None:
        raise refusal("variable", "what from_quantiles or from_samples returned", variable)
    return found
