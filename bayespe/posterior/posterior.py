"""One Posterior, whatever produced it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayespe import losses
from bayespe.actions import Allowed, bayes_action
from bayespe.arguments import (
    Bounds,
    Data,
    Names,
    Potentials,
    Seed,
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
from bayespe.estimates.quantity import Quantity, as_event, of_function
from bayespe.labels import Estimate, Layout, dataset
from bayespe.laws.law import Law
from bayespe.model.data import extended
from bayespe.numbers import Array, Numbers, Status
from bayespe.pipeline.route import Fit, run
from bayespe.posterior import summary
from bayespe.posterior.arviz import to_tree
from bayespe.posterior.choice import Decision, decide
from bayespe.posterior.conflict import Conflict, conflict
from bayespe.posterior.evidence import evidence, evidences
from bayespe.posterior.predictive import predictive_fit
from bayespe.posterior.printout import printout
from bayespe.posterior.sensitivity import Sensitivity, sensitivity
from bayespe.posterior.storage import from_tree, stored_tree, write
from bayespe.posterior.stored_draws import saved_groups
from bayespe.sampling.bridge import Evidence
from bayespe.sampling.diagnostics import Diagnostics
from bayespe.sampling.request import Request, whole_seed
from bayespe.sampling.run import LARGEST_TRACE
from bayespe.solvers.quadrature import FULL, QUICK
from bayespe.solvers.solution import Solution
from bayespe.validation.result import Validation

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

#: A variable's name, a function whose arguments are named after variables, or a constant.
type Term = str | Callable[..., ArrayLike] | ArrayLike
type Of = Names | Mapping[str, Term] | Callable[..., ArrayLike] | None

_KINDS = ("eti", "hdi")


class Posterior:
    """What ``fit`` and ``exact`` return. Every number is right to within its error, or is NaN with the reason.

    Methods that take ``of`` cover all free variables and Deterministics without it. It may be a name, a list of
    names, or a dict of functions such as ``{"mtbf": lambda rate: 1 / rate}``. A function by itself is
    labelled "value". Its arguments are named after variables, and those with defaults keep them. With one free
    variable, any function of one argument will do, such as ``np.log``.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit, self._source = fit, fit.source

    @property
    def method(self) -> str:
        """How the draws were made: "nuts", "mcmc", "given", "closed_form", "quadrature" or "simulation".

        Each Estimate's ``route`` says where its own numbers come from.
        """
        return self._source.method

    @property
    def validation(self) -> Validation | None:
        """The test of the draws against the model, or None without draws or without a model."""
        return self._fit.validation

    @property
    def diagnostics(self) -> Diagnostics | None:
        """R-hat, effective sample sizes and divergences, or None where there are no chains."""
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

    def _estimate(self, found: Mapping[str, Numbers], quantities: Mapping[str, Quantity], **more: Any) -> Estimate:
        def mixing() -> dict[str, Array]:
            return {name: summary.mixing_of(self._fit, quantity) for name, quantity in quantities.items()}

        return Estimate(found, _layouts(quantities), mixing=mixing, **more)

    def _result(
        self, found: Mapping[str, Numbers], quantities: Mapping[str, Quantity], error: bool, leading: Any = None
    ) -> xr.Dataset | Estimate:
        estimate = self._estimate(found, quantities, leading=leading)
        return estimate if flag("error", error) else estimate.value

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
        self, loss: losses.LossLike, of: Of = None, *, integer: bool = False, bounds: Bounds | None = None
    ) -> Estimate:
        """The Bayes action under a loss.

        Parameters
        ----------
        loss : Loss or function
            One from ``bayespe.losses``, or any function ``loss(theta, action)``.
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.
        integer : bool
            Confine the action to whole numbers.
        bounds : (lower, upper), optional
            Confine the action to this range. Either end may be None.

        Returns
        -------
        Estimate
            The action, with its error, status and expected loss.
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

        return self._estimate(actions, quantities, expected=lambda: {name: expected(name) for name in quantities})

    def mean(self, of: Of = None) -> xr.Dataset:
        """The posterior mean: the Bayes action under squared loss.

        Parameters
        ----------
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.

        Returns
        -------
        Dataset
            The values, with the model's dims and coords.
        """
        return self.estimate(losses.Squared(), of).value

    def median(self, of: Of = None) -> xr.Dataset:
        """The marginal median: the Bayes action under absolute loss.

        Parameters
        ----------
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.

        Returns
        -------
        Dataset
            The values, with the model's dims and coords.
        """
        return self.estimate(losses.Absolute(), of).value

    @overload
    def map(self, of: Of = None, *, marginal: bool | None = None, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def map(self, of: Of = None, *, marginal: bool | None = None, error: Literal[True]) -> Estimate: ...
    @overload
    def map(self, of: Of = None, *, marginal: bool | None = None, error: bool) -> xr.Dataset | Estimate: ...
    def map(self, of: Of = None, *, marginal: bool | None = None, error: bool = False) -> xr.Dataset | Estimate:
        """The mode: joint and global in the parameters as declared, or each element's own.

        Parameters
        ----------
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.
        marginal : bool, optional
            By default, each element's own mode if the model has a layer or is not known, else the joint one.
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values, with the model's dims and coords; with ``error``, an Estimate.
        """
        quantities = self._select(of)
        chosen = None if marginal is None else flag("marginal", marginal)
        found = {name: self._source.at_mode(quantity, chosen) for name, quantity in quantities.items()}
        return self._result(found, quantities, error)

    @overload
    def sd(self, of: Of = None, *, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def sd(self, of: Of = None, *, error: Literal[True]) -> Estimate: ...
    @overload
    def sd(self, of: Of = None, *, error: bool) -> xr.Dataset | Estimate: ...
    def sd(self, of: Of = None, *, error: bool = False) -> xr.Dataset | Estimate:
        """The posterior standard deviation.

        Parameters
        ----------
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values, with the model's dims and coords; with ``error``, an Estimate.
        """
        quantities = self._select(of)
        return self._result(self._ask("sd", quantities, lambda law: law.sd()), quantities, error)

    @overload
    def quantile(self, q: ArrayLike, of: Of = None, *, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def quantile(self, q: ArrayLike, of: Of = None, *, error: Literal[True]) -> Estimate: ...
    @overload
    def quantile(self, q: ArrayLike, of: Of = None, *, error: bool) -> xr.Dataset | Estimate: ...
    def quantile(self, q: ArrayLike, of: Of = None, *, error: bool = False) -> xr.Dataset | Estimate:
        """Marginal quantiles.

        Parameters
        ----------
        q : float or list
            Levels strictly between 0 and 1. Several lie along a dimension named ``quantile``.
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values, with the model's dims and coords; with ``error``, an Estimate.
        """
        quantities, levels = self._select(of), probabilities("q", q)
        if not len(levels):
            raise refusal("q", "at least one number between 0 and 1", q)
        parts = [
            self._ask("median" if level == 0.5 else level, quantities, losses.Pinball(level).action) for level in levels
        ]
        return self._result(_interleaved(parts), quantities, error, {"quantile": levels} if np.iterable(q) else None)

    def probability(self, event: Callable[..., ArrayLike] | Mapping[str, Term]) -> Estimate:
        """The posterior probability of an event.

        Parameters
        ----------
        event : function or dict
            A function of variables by name that returns True or False, such as ``lambda p: p > 0.5``, or a dict of
            labels mapped to such functions.

        Returns
        -------
        Estimate
            The probability with its error and diagnostics, element by element for vectors.
        """
        if not callable(event) and not isinstance(event, Mapping):
            raise refusal("event", "a function of variables that returns True or False, or a dict of them", event)
        if isinstance(event, Mapping):
            labelled("event", event, "a function, or a dict of at least one label mapped to a function")
        quantities = {label: as_event(label, quantity) for label, quantity in self._select(event).items()}
        for quantity in quantities.values():  # Whatever route answers, some draws must show that it is an event.
            quantity.compute(self._source.draws(64, np.random.default_rng(0), quantity.needs))
        found = self._ask(None, quantities, lambda law: law.mean())
        return self._estimate({label: replace(x, value=x.value.clip(0, 1)) for label, x in found.items()}, quantities)

    def _ends(self, prob: float, kind: str, quantities: Mapping[str, Quantity]) -> list[dict[str, Numbers]]:
        prob, kind = probability("prob", prob), one_of("kind", kind, _KINDS)
        ends = {name: summary.interval(self._source, quantity, prob, kind) for name, quantity in quantities.items()}
        return [{name: both[side] for name, both in ends.items()} for side in (0, 1)]

    @overload
    def interval(
        self, prob: float = 0.95, kind: str = "eti", of: Of = None, *, error: Literal[False] = False
    ) -> xr.Dataset: ...
    @overload
    def interval(self, prob: float = 0.95, kind: str = "eti", of: Of = None, *, error: Literal[True]) -> Estimate: ...
    @overload
    def interval(
        self, prob: float = 0.95, kind: str = "eti", of: Of = None, *, error: bool
    ) -> xr.Dataset | Estimate: ...
    def interval(
        self, prob: float = 0.95, kind: str = "eti", of: Of = None, *, error: bool = False
    ) -> xr.Dataset | Estimate:
        """A credible interval, along a dimension named ``bound``.

        Parameters
        ----------
        prob : float
            The probability within the interval.
        kind : {"eti", "hdi"}
            The equal-tailed interval, or the shortest.
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values, with the model's dims and coords; with ``error``, an Estimate.
        """
        quantities = self._select(of)
        return self._result(
            _interleaved(self._ends(prob, kind, quantities)), quantities, error, {"bound": ["lower", "upper"]}
        )

    def summary(self, of: Of = None, *, prob: float = 0.95, kind: str = "eti") -> "pd.DataFrame":
        """All the usual estimates in one table.

        Parameters
        ----------
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.
        prob : float
            The probability within the interval.
        kind : {"eti", "hdi"}
            The equal-tailed interval, or the shortest.

        Returns
        -------
        DataFrame
            A row for each element: MAP, mean, median, sd and an interval, each with its error, and the diagnostics.
        """
        quantities, prob, kind = self._select(of), probability("prob", prob), one_of("kind", kind, _KINDS)
        return summary.table(self._fit, quantities, prob, kind, chosen=of is not None)

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws for ArviZ. The log likelihood and prior draws are in it where they are cheap; see ``to_arviz``."""
        return self.to_arviz()

    def to_arviz(
        self,
        *,
        log_likelihood: bool | None = None,
        prior: bool | None = None,
        log_prior: bool = False,
        posterior_predictive: bool = False,
        draws: int = 1000,
        seed: Seed = 0,
    ) -> xr.DataTree:
        """The draws for ArviZ, with the groups asked for.

        Parameters
        ----------
        log_likelihood, prior : bool, optional
            Whether to add these groups. By default each is added where it is cheap.
        log_prior : bool
            Whether to add each free variable's log prior. With it comes the log likelihood, as ``az.psense`` needs.
        posterior_predictive : bool
            Whether to add simulated observations.
        draws : int
            An exact posterior gives four chains of this many independent draws. A sampled one gives its own.
        seed : int or numpy.random.Generator, optional
            The same seed gives the same numbers.

        Returns
        -------
        DataTree
            A child for each group.
        """
        draws = whole_number("draws", draws, 1)
        size = sum(quantity.layout.size for quantity in self._source.quantities.values() if quantity.variable)
        if self._fit.draws is None and 4 * draws * size > LARGEST_TRACE:
            raise refusal("draws", f"at most {LARGEST_TRACE // (4 * size)} for a posterior of this size", draws)
        return to_tree(
            self._fit,
            log_likelihood=None if log_likelihood is None else flag("log_likelihood", log_likelihood),
            prior=None if prior is None else flag("prior", prior),
            log_prior=flag("log_prior", log_prior),
            predictive=flag("posterior_predictive", posterior_predictive),
            draws=draws,
            seed=whole_seed(seed),
        )

    def evidence(self, *, potentials: Potentials = None) -> Evidence:
        """The marginal likelihood: exact, by quadrature, or by bridge sampling.

        It is that of the normalised prior, where a transform or a Potential changes the prior's mass.

        Parameters
        ----------
        potentials : {"prior", "likelihood"} or dict, optional
            The part of the model that a Potential belongs to, where it might be either; or that of each by name.

        Returns
        -------
        Evidence
            Its log, and the error of that.

        Raises
        ------
        Unavailable
            If the prior is improper, a Potential might be either part, or the chains cannot be trusted.
        """
        return evidence(self._source, potentials)

    def bayes_factor(self, other: "Posterior", *, potentials: Potentials = None) -> Evidence:
        """The Bayes factor of this model over another.

        Parameters
        ----------
        other : Posterior
            Of another model for the same data.
        potentials : {"prior", "likelihood"} or dict, optional
            The part of either model that a Potential belongs to, where it might be either; or that of each by name.

        Returns
        -------
        Evidence
            Its log, and the error of that.
        """
        if not isinstance(other, Posterior):
            raise refusal("other", "a Posterior, from fit or exact", other)
        own, rival = evidences([self._source, other._source], potentials)
        return Evidence(
            own.log - rival.log,
            float(np.hypot(own.error, rival.error)),
            " over ".join(dict.fromkeys([own.method, rival.method])),
        )

    def decide(self, actions: Mapping[str, Term]) -> Decision:
        """The best of named actions.

        Parameters
        ----------
        actions : dict
            At least two names, each mapped to its loss: a number, a variable's name, or a function of variables by
            name.

        Returns
        -------
        Decision
            The best action and the expected losses, element by element for vectors.
        """
        actions = labelled("actions", actions, "a dict of at least two names, each mapped to its loss", least=2)
        return decide(self._source, self._each(actions))

    def _model(self, purpose: str) -> Solution:
        if self._source.exact is None:
            raise Unavailable(
                f"{purpose} needs the model, which a loaded or predictive posterior does not have. Fit the model again."
            )
        return self._source.exact

    def predictive(self, data: Data | None = None, extend: Mapping[str, Any] | None = None) -> "Posterior":
        """The distribution of new observations, for known groups and times or for new ones.

        Parameters
        ----------
        data : dict, optional
            Their covariates, which the model holds as pm.Data.
        extend : dict, optional
            New labels for a dim, such as ``{"site": ["e"]}``, or a count of new elements for a variable without dims.
            They follow the old ones and are drawn given those: a group from its population, a series from where it
            ended.

        Returns
        -------
        Posterior
            Over the observed variables, the Deterministics that change, and the variables that were extended.

        Raises
        ------
        Unavailable
            If the model does not say how new elements would follow the old.
        """
        self._model("predictive()")
        return Posterior(predictive_fit(self._fit, data, extend))

    def update(self, data: Data) -> "Posterior":
        """The posterior given these data as well. It is solved afresh from all of them, and so loses nothing.

        Parameters
        ----------
        data : dict
            The new observed values and pm.Data, by name.

        Returns
        -------
        Posterior
            Given the old data and the new.
        """
        spec, drawn = extended(self._model("update()").spec, data), self._fit.draws is not None
        request = self._fit.request or (Request(seed=0) if drawn else None)
        return Posterior(run(spec, QUICK if drawn else FULL, request, always_draw=drawn))

    def conflict(self, *, seed: Seed = 0, potentials: Potentials = None) -> Conflict:
        """Whether the data are surprising under the prior.

        Parameters
        ----------
        seed : int or numpy.random.Generator, optional
            The same seed gives the same numbers.
        potentials : {"prior", "likelihood"} or dict, optional
            The part of the model that a Potential belongs to, where it might be either; or that of each by name.

        Returns
        -------
        Conflict
            A prior predictive p-value, in all and for each parameter.
        """
        self._model("conflict()")
        return conflict(self._source, whole_seed(seed), potentials)

    def sensitivity(
        self,
        priors: Mapping[str, object] | None = None,
        *,
        powers: Sequence[float] = (0.5, 2.0),
        potentials: Potentials = None,
    ) -> Sensitivity:
        """How the estimates move when the prior is raised to a power, or swapped.

        Parameters
        ----------
        priors : dict, optional
            Maps a label to ``{variable: pm.Gamma.dist(...)}``; a variable's name may also map to its new prior.
        powers : list
            The powers to raise the prior to, each above 0.
        potentials : {"prior", "likelihood"} or dict, optional
            The part of the model that a Potential belongs to, where it might be either; or that of each by name.

        Returns
        -------
        Sensitivity
            The estimates under each prior.
        """
        self._model("sensitivity()")
        return sensitivity(self._fit, {} if priors is None else priors, powers, potentials)

    def component_weights(self) -> xr.Dataset:
        """For each variable with a conjugate mixture prior, the posterior weight of each component.

        Returns
        -------
        Dataset
            The weights, along a dimension named ``<variable>_component``.
        """
        found = {name: law for name, law in self._model("component_weights()").laws.items() if isinstance(law, Mixture)}
        layouts = _layouts(self._source.quantities)
        return xr.merge(
            [
                dataset({name: law.weights.T}, layouts, {f"{name}_component": np.arange(len(law.weights))})
                for name, law in found.items()
            ]
        )

    def plot(self, of: Of = None, *, potentials: Potentials = None) -> "Figure":
        """Prior, likelihood and posterior with the three estimates, a vector's intervals, or the chains if withheld.

        Parameters
        ----------
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.
        potentials : {"prior", "likelihood"} or dict, optional
            The part of the model that a Potential belongs to, where it might be either; or that of each by name.
            While that is unknown, the posterior is shown alone.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.posterior import plot_posterior

        return plot_posterior(self._fit, None if of is None else self._select(of), potentials)

    def plot_loss(self, loss: losses.LossLike, of: Of = None) -> "Figure":
        """Expected loss against the action, with the Bayes action marked.

        Parameters
        ----------
        loss : Loss or function
            One from ``bayespe.losses``, or any function ``loss(theta, action)``.
        of : str, list, dict or function, optional
            What to estimate, as described under ``Posterior``.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from bayespe.plots.posterior import plot_loss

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
            saved_groups(self._fit, lambda: self.idata, self.to_arviz),
            self._source.point_estimates(quantities) | {f"eti 0.95 {side}": ends[side] for side in (0, 1)},
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write netCDF that ArviZ opens and ``bayespe.load`` restores.

        Parameters
        ----------
        path : str or Path
            A file that is there already is replaced whole or not at all.
        """
        path = file_path("path", path)
        write(self._stored(), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._stored(),)

    def __repr__(self) -> str:
        return printout(self._fit).text()

    def _repr_html_(self) -> str:
        return printout(self._fit).html()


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
