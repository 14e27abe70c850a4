"""One Posterior, whatever produced it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from html import escape
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayespe import losses
from bayespe.actions import Allowed, bayes_action
from bayespe.arguments import (
    file_path,
    flag,
    labelled,
    one_of,
    probabilities,
    probability,
    refusal,
    some_of,
    whole_number,
)
from bayespe.conjugate.scalars import Mixture
from bayespe.errors import InputError, Unavailable
from bayespe.inference.diagnostics import Diagnostics
from bayespe.inference.evidence import Evidence
from bayespe.inference.exact import Exact
from bayespe.inference.sampling import whole_seed
from bayespe.labels import Estimate, Layout, dataset
from bayespe.laws.interval import interval_ends
from bayespe.laws.law import Law
from bayespe.numbers import Numbers, Status
from bayespe.posterior import summary
from bayespe.posterior.arviz import to_tree
from bayespe.posterior.choice import Decision, decide
from bayespe.posterior.conflict import Conflict, conflict
from bayespe.posterior.predictive import predictive_fit
from bayespe.posterior.quantity import Quantity, of_function
from bayespe.posterior.sensitivity import Sensitivity, sensitivity
from bayespe.posterior.solve import Fit, solve
from bayespe.posterior.storage import from_tree, stored_tree, write
from bayespe.validation.verdict import Validation

if TYPE_CHECKING:
    import pandas as pd

#: A name, a list of names, or names mapped to functions whose arguments are named after variables.
type Of = str | Sequence[str] | Mapping[str, Any] | Callable[..., Any] | None

_LARGEST_PRINTED = 5000


class Posterior:
    """What ``fit`` and ``exact`` return. Every number is right to within its error, or is NaN with the reason.

    Methods that take ``of`` cover all free variables and Deterministics without it. It may be a name, a list of
    names, or a dict of functions such as ``{"mtbf": lambda rate: 1 / rate}``.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit, self._source = fit, fit.source

    @property
    def method(self) -> str:
        """The source of the estimates: "nuts", "mcmc", "closed_form", "quadrature" or, if predictive, "simulation"."""
        return self._source.method

    @property
    def validation(self) -> Validation | None:
        """The draws against the exact posterior, or None where there is none, or there are no draws."""
        return self._fit.validation

    @property
    def diagnostics(self) -> Diagnostics | None:
        return self._fit.diagnostics

    @property
    def seed(self) -> int | None:
        """The seed that gives these draws again."""
        return self._fit.request.seed if self._fit.request else None

    @property
    def notes(self) -> list[str]:
        """Why estimates are exact or withheld, where ``fit`` did not take them from its draws."""
        return list(self._fit.notes)

    @property
    def description(self) -> list[str]:
        """What is known exactly, such as ``rate: Gamma(shape=3.5, rate=4.5)``."""
        return self._source.description

    def _select(self, of: Of) -> dict[str, Quantity]:
        known = self._source.quantities
        if of is None:
            return dict(known)
        if callable(of):
            of = {"value": of}
        if not isinstance(of, Mapping) or isinstance(of, xr.Dataset):
            return {name: known[name] for name in some_of("of", of, known)}
        return self._each(labelled("of", of, "a dict of at least one label, mapped to a name or a function"))

    def _each(self, wanted: Mapping[str, Any]) -> dict[str, Quantity]:
        known = self._source.quantities
        return {
            label: known[one_of(f"The variable for '{label}'", what, known)]
            if isinstance(what, str)
            else self._function(str(label), what)
            for label, what in wanted.items()
        }

    def _function(self, label: str, function: Any) -> Quantity:
        return of_function(
            label,
            function,
            self._source.quantities,
            lambda names: self._source.draws(7, np.random.default_rng(0), names),
        )

    def _ask(self, key: Any, quantities: Mapping[str, Quantity], ask: Callable[[Law], Numbers]) -> dict[str, Numbers]:
        return {name: self._source.kept(key, quantity, ask) for name, quantity in quantities.items()}

    def _act(self, loss: losses.Loss, quantities: Mapping[str, Quantity], allowed: Allowed) -> dict[str, Numbers]:
        if loss == losses.ZeroOne():
            if allowed == Allowed():
                return {name: self._source.at_mode(q) for name, q in quantities.items()}
            if not all(self._source.law(quantity).discrete for quantity in quantities.values()):
                raise InputError("To confine the action under zero-one loss, give the loss a tolerance.")
            allowed = Allowed.of((allowed.lower, allowed.upper), True)
        key = {losses.Squared: "mean", losses.Absolute: "median"}.get(type(loss)) if allowed == Allowed() else None
        return self._ask(key, quantities, lambda law: bayes_action(loss, law, allowed))

    def estimate(
        self,
        loss: Any,
        of: Of = None,
        *,
        integer: bool = False,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> Estimate:
        """The Bayes action under a loss, with its error, status and expected loss.

        ``loss`` is from ``bayespe.losses``, or any function ``loss(theta, action)``. ``integer`` and ``bounds``
        confine the action.
        """
        loss, quantities = losses.as_loss(loss), self._select(of)
        actions = self._act(loss, quantities, Allowed.of(bounds, integer))

        @np.errstate(all="ignore")
        def expected(name: str) -> Numbers:
            action = actions[name]
            found = self._source.answer(
                quantities[name], lambda law: loss.expected(law, np.where(np.isfinite(action.value), action.value, 0))
            )
            hopeless = action.has(Status.INFINITE) | (action.has(Status.UNDEFINED) & isinstance(loss, losses.Squared))
            return found.where(
                ~np.isfinite(action.value), Numbers.of(np.where(hopeless & (loss != losses.ZeroOne()), np.inf, np.nan))
            )

        return Estimate(actions, _layouts(quantities), lambda: {name: expected(name) for name in quantities})

    def mean(self, of: Of = None) -> xr.Dataset:
        """The posterior mean: the Bayes action under squared loss."""
        return self.estimate(losses.Squared(), of).value

    def median(self, of: Of = None) -> xr.Dataset:
        """The marginal median: the Bayes action under absolute loss."""
        return self.estimate(losses.Absolute(), of).value

    def map(self, of: Of = None, *, marginal: bool = False, error: bool = False) -> Any:
        """The joint, global mode in the parameters as declared; with ``marginal``, each element's own mode.

        With ``error``, this and the next three methods return an Estimate, which has errors and statuses.
        """
        quantities = self._select(of)
        found = (
            self._ask("mode", quantities, lambda law: law.mode())
            if flag("marginal", marginal)
            else self._act(losses.ZeroOne(), quantities, Allowed())
        )
        return _result(found, quantities, error)

    def sd(self, of: Of = None, *, error: bool = False) -> Any:
        """The posterior standard deviation."""
        quantities = self._select(of)
        return _result(self._ask("sd", quantities, lambda law: law.sd()), quantities, error)

    def quantile(self, q: float | Sequence[float], of: Of = None, *, error: bool = False) -> Any:
        """Marginal quantiles. Several lie along a dimension named ``quantile``."""
        quantities, levels = self._select(of), probabilities("q", q)
        if not len(levels):
            raise refusal("q", "at least one number between 0 and 1", q)
        parts = [
            self._ask("median" if level == 0.5 else level, quantities, losses.Pinball(level).action) for level in levels
        ]
        return _result(_interleaved(parts), quantities, error, {"quantile": levels} if np.iterable(q) else None)

    def _ends(self, prob: float, kind: str, quantities: Mapping[str, Quantity]) -> list[dict[str, Numbers]]:
        prob, kind = probability("prob", prob), one_of("kind", kind, ("eti", "hdi"))
        return [self._ask(f"{kind} {prob} {side}", quantities, interval_ends(prob, kind, side)) for side in (0, 1)]

    def interval(self, prob: float = 0.95, kind: str = "eti", of: Of = None, *, error: bool = False) -> Any:
        """A credible interval along a dimension named ``bound``: equal-tailed ("eti") or the shortest ("hdi")."""
        quantities = self._select(of)
        return _result(
            _interleaved(self._ends(prob, kind, quantities)), quantities, error, {"bound": ["lower", "upper"]}
        )

    def summary(self, of: Of = None, *, prob: float = 0.95, kind: str = "eti") -> "pd.DataFrame":
        """A row for each element: MAP, mean, median, sd and an interval, each with its error, and the diagnostics."""
        quantities = self._select(of)
        columns = self._source.point_estimates(quantities) | dict(
            zip(("lower", "upper"), self._ends(prob, kind, quantities), strict=True)
        )
        table = summary.frame(
            columns, [label for name, quantity in quantities.items() for label in quantity.layout.labels(name)]
        )
        for title in ("r_hat", "ess_bulk", "ess_tail") if self.diagnostics else ():
            known = getattr(self.diagnostics, title)
            table.insert(
                table.shape[1] - 1,
                title,
                np.concatenate([known.get(q.variable, np.full(q.layout.size, np.nan)) for q in quantities.values()]),
            )
        return table

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws for ArviZ. The log likelihood and prior draws are in it where they are cheap; see ``to_arviz``."""
        return self.to_arviz()

    def to_arviz(
        self,
        *,
        log_likelihood: bool | None = None,
        prior: bool | None = None,
        posterior_predictive: bool = False,
        draws: int = 1000,
        seed: int = 0,
    ) -> xr.DataTree:
        """A DataTree with the groups asked for. An exact posterior gives four chains of ``draws`` independent draws."""
        return to_tree(
            self._fit,
            log_likelihood=None if log_likelihood is None else flag("log_likelihood", log_likelihood),
            prior=None if prior is None else flag("prior", prior),
            predictive=flag("posterior_predictive", posterior_predictive),
            draws=whole_number("draws", draws, 1),
            seed=whole_seed(seed),
        )

    def evidence(self) -> Evidence:
        """The log marginal likelihood and its error: exact, by quadrature, or by bridge sampling."""
        return self._source.evidence()

    def bayes_factor(self, other: "Posterior") -> Evidence:
        """The log Bayes factor of this model over another for the same data."""
        if not isinstance(other, Posterior):
            raise refusal("other", "a Posterior, from fit or exact", other)
        own, rival = self.evidence(), other.evidence()
        return Evidence(
            own.log - rival.log,
            float(np.hypot(own.error, rival.error)),
            " over ".join(dict.fromkeys([own.method, rival.method])),
        )

    def decide(self, actions: Mapping[str, Any]) -> Decision:
        """The best of named actions. Each maps to its loss: a number, or a function of variables by name."""
        actions = labelled("actions", actions, "a dict of at least two names, each mapped to its loss", least=2)
        return decide(self._source, self._each(actions))

    def _model(self, purpose: str) -> Exact:
        if self._source.exact is None:
            raise Unavailable(
                f"{purpose} needs the model, which a loaded or predictive posterior does not have. Fit the model again."
            )
        return self._source.exact

    def predictive(self, data: Mapping[str, Any] | None = None) -> "Posterior":
        """A Posterior over new observations. ``data`` gives their covariates, which the model holds as pm.Data."""
        self._model("predictive()")
        return Posterior(predictive_fit(self._fit, data))

    def update(self, data: Mapping[str, Any]) -> "Posterior":
        """The posterior given these data as well. It is solved afresh from all of them, and so loses nothing."""
        return Posterior(solve(self._model("update()").spec.extended(data), self._fit.request))

    def conflict(self, *, seed: int = 0) -> Conflict:
        """Whether the data are surprising under the prior: a prior predictive p-value."""
        self._model("conflict()")
        return conflict(self._source, whole_seed(seed))

    def sensitivity(
        self, priors: Mapping[str, Any] | None = None, *, powers: Sequence[float] = (0.5, 2.0)
    ) -> Sensitivity:
        """How the estimates move when the prior is raised to a power, or swapped.

        ``priors`` maps a label to ``{variable: pm.Gamma.dist(...)}``; a variable's name may also map to its new prior.
        """
        self._model("sensitivity()")
        return sensitivity(self._fit, {} if priors is None else priors, powers)

    def component_weights(self) -> xr.Dataset:
        """For each variable with a conjugate mixture prior, the posterior weight of each component."""
        found = {name: law for name, law in self._model("component_weights()").laws.items() if isinstance(law, Mixture)}
        layouts = _layouts(self._source.quantities)
        return xr.merge(
            [
                dataset({name: law.weights.T}, layouts, {f"{name}_component": np.arange(len(law.weights))})
                for name, law in found.items()
            ]
        )

    def plot(self, of: Of = None) -> Any:
        """Prior, likelihood and posterior with the three estimates, or a vector's forest plot. Returns the figure."""
        from bayespe.pictures.posterior import plot_posterior

        quantities = {
            name: q for name, q in self._select(of).items() if of is not None or q.layout.size <= _LARGEST_PRINTED
        }
        return plot_posterior(self._fit, quantities, self._source.point_estimates(quantities))

    def plot_loss(self, loss: Any, of: Of = None) -> Any:
        """Expected loss against the action, with the Bayes action marked. Returns the figure."""
        from bayespe.pictures.posterior import plot_loss

        loss, quantities = losses.as_loss(loss), self._select(of)
        return plot_loss(
            loss,
            {name: (self._source.law(q), q.layout) for name, q in quantities.items()},
            self._act(loss, quantities, Allowed()),
        )

    def _stored(self) -> xr.DataTree:
        quantities = self._select(None)
        ends = self._ends(0.95, "eti", quantities)
        return stored_tree(
            self._fit,
            self.idata,
            self._source.point_estimates(quantities) | {f"eti 0.95 {side}": ends[side] for side in (0, 1)},
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write netCDF that ArviZ opens and ``bayespe.load`` restores. A file is replaced whole or not at all."""
        path = file_path("path", path)
        write(self._stored(), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._stored(),)

    def _shown(self) -> tuple[list[list[str]], list[str]]:
        known = self._source.quantities
        columns = self._source.point_estimates(
            {name: q for name, q in known.items() if q.layout.size <= (_LARGEST_PRINTED if q.variable else 200)}
        )
        return summary.cells(columns, _layouts(known)), summary.remarks(self._fit, columns)

    def __repr__(self) -> str:
        rows, remarks = self._shown()
        return "\n".join([summary.heading(self._fit), summary.aligned(rows), *remarks])

    def _repr_html_(self) -> str:
        rows, remarks = self._shown()
        below = "<br>".join(map(escape, remarks))
        return f"<div><b>{summary.heading(self._fit)}</b>{summary.html_table(rows)}{below}</div>"


def _restored(tree: xr.DataTree) -> Posterior:
    return Posterior(from_tree(tree))


def _layouts(quantities: Mapping[str, Quantity]) -> dict[str, Layout]:
    return {name: quantity.layout for name, quantity in quantities.items()}


def _interleaved(parts: Sequence[Mapping[str, Numbers]]) -> dict[str, Numbers]:
    """Several answers for each element, side by side."""
    return {
        name: Numbers.join([part[name] for part in parts])[
            np.arange(len(parts) * len(first.value)).reshape(len(parts), -1).T.ravel()
        ]
        for name, first in parts[0].items()
    }


def _result(found: Mapping[str, Numbers], quantities: Mapping[str, Quantity], error: bool, leading: Any = None) -> Any:
    estimate = Estimate(found, _layouts(quantities), leading=leading)
    return estimate if flag("error", error) else estimate.value
