"""What the priors that are fitted from a family share, and the record of a fit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import pymc as pm

from bayespe.arguments import refusal
from bayespe.errors import InputError
from bayespe.model.families import FAMILIES, Family
from bayespe.numbers import Array
from bayespe.numerics.line import to_real
from bayespe.priors.declaring import Variable
from bayespe.priors.worth import MEASURES, has_meaning


def family_named(family: Any, values: Array, needs: str = "scipy") -> tuple[str, Family]:
    """``family`` is a name, or a class or an instance of PyMC's or PreliZ's. It must have the field ``needs``."""
    given = family if isinstance(family, str) else getattr(family, "__name__", type(family).__name__)
    names = {name.lower(): name for name, record in FAMILIES.items() if getattr(record, needs)}
    if (name := names.get(given.lower().replace("_", ""))) is None:
        raise refusal("family", f"one of {', '.join(names.values())}", family)
    lower, upper = FAMILIES[name].support()
    if len(outside := values[(values <= lower) | (values >= upper)]):
        raise InputError(f"{outside[0]:g} is outside the support of a {name}, which is {lower, upper}.")
    return name, FAMILIES[name]


def linked(family: Family, x: Array) -> Array:
    """The values on the real line, where fits move a location and a log width."""
    return to_real(x, *np.array(family.support()))


def keywords(family: Family, arguments: Iterable[float]) -> dict[str, float]:
    """The arguments as a user would give them to PyMC."""
    return (family.keywords or dict)(**dict(zip(family.arguments.split(), map(float, arguments), strict=True)))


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
        The effective sample size by the expected local information ratio (ELIR): trials for a Beta, units of exposure
        for a Gamma, and observations with an sd of one for a Normal. None for other families, where a shape below 1
        makes it diverge, or where the model uses the variable otherwise than as such a probability, rate or mean.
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
        mixture = " + ".join(f"{weight:.3g} {part}" for weight, part in zip(self.weights, parts, strict=True))
        lines = [mixture if len(parts) > 1 else parts[0]]
        lines += [
            f"  {100 * q:g}% quantile: asked {asked:.6g}, achieved {achieved:.6g}"
            for q, (asked, achieved) in self.quantiles.items()
        ]
        if self.worth is not None:
            digits = ",.0f" if 1000 <= self.worth < 1e12 else ".3g"
            lines.append(f"  worth {self.worth:{digits}} {MEASURES[self.family].unit}")
        return "\n".join(lines)


#: The model of each variable that has a report. Held outside the variable, so that copies of it do not carry it.
_MODELS: WeakKeyDictionary[Variable, ref[Any]] = WeakKeyDictionary()


def reported(variable: Variable, found: Report) -> Variable:
    variable.tag.bayespe_report, _MODELS[variable] = found, ref(pm.modelcontext(None).root)
    return variable


def report(variable: Variable) -> Report:
    """What ``from_quantiles``, ``from_samples`` or ``from_posterior`` fitted for this variable.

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
        raise refusal("variable", "what from_quantiles, from_samples or from_posterior returned", variable)
    if found.worth is None or (model := _MODELS[variable]() if variable in _MODELS else None) is None:
        return found
    return found if has_meaning(found.family, model, str(variable.name)) else replace(found, worth=None)
