"""The estimates of many data sets."""

from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from typing import Any, Literal, overload

import numpy as np
import pandas as pd
import xarray as xr

from bayespe.arguments import flag, probability
from bayespe.errors import InputError
from bayespe.labels import Estimate, our_dim
from bayespe.numbers import Array, Numbers
from bayespe.pipeline.batches.worker import ROUTES, Plan
from bayespe.posterior.summary import frame


class Fits:
    """Estimates along a leading ``dataset`` dimension. A failed data set has NaN, and its reason in ``reasons``."""

    def __init__(self, plan: Plan, labels: pd.Index, results: Mapping[str, Array], reasons: Mapping[int, str]) -> None:
        self._layouts, self._titles, self._reasons = plan.layouts, plan.titles, reasons
        self._labels, self._results = labels.rename("dataset"), results
        self.reasons: dict[Any, str] = {labels[position]: reason for position, reason in sorted(reasons.items())}
        self.seed = plan.request.seed

    def _result(self, title: str, error: bool) -> xr.Dataset | Estimate:
        if title not in self._titles:
            raise InputError(f"That quantile was not computed. Ask for it with fit_many(..., quantiles=[{title[1:]}]).")
        every = Numbers(*(self._results[field][self._titles.index(title)].ravel() for field in Numbers.ARRAYS))
        parts = every.split({name: layout.size * len(self) for name, layout in self._layouts.items()})
        estimate = Estimate(parts, self._layouts, leading={"dataset": self._labels})
        return estimate if flag("error", error) else estimate.value

    @overload
    def map(self, *, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def map(self, *, error: Literal[True]) -> Estimate: ...
    def map(self, *, error: bool = False) -> xr.Dataset | Estimate:
        """The MAP of each data set.

        Parameters
        ----------
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values along ``dataset``; with ``error``, an Estimate.
        """
        return self._result("map", error)

    @overload
    def mean(self, *, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def mean(self, *, error: Literal[True]) -> Estimate: ...
    def mean(self, *, error: bool = False) -> xr.Dataset | Estimate:
        """The posterior mean of each data set.

        Parameters
        ----------
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values along ``dataset``; with ``error``, an Estimate.
        """
        return self._result("mean", error)

    @overload
    def median(self, *, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def median(self, *, error: Literal[True]) -> Estimate: ...
    def median(self, *, error: bool = False) -> xr.Dataset | Estimate:
        """The posterior median of each data set.

        Parameters
        ----------
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values along ``dataset``; with ``error``, an Estimate.
        """
        return self._result("median", error)

    @overload
    def sd(self, *, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def sd(self, *, error: Literal[True]) -> Estimate: ...
    def sd(self, *, error: bool = False) -> xr.Dataset | Estimate:
        """The posterior standard deviation of each data set.

        Parameters
        ----------
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values along ``dataset``; with ``error``, an Estimate.
        """
        return self._result("sd", error)

    @overload
    def quantile(self, q: float, *, error: Literal[False] = False) -> xr.Dataset: ...
    @overload
    def quantile(self, q: float, *, error: Literal[True]) -> Estimate: ...
    def quantile(self, q: float, *, error: bool = False) -> xr.Dataset | Estimate:
        """A posterior quantile of each data set.

        Parameters
        ----------
        q : float
            One of the ``quantiles`` that ``fit_many`` was given.
        error : bool
            Return an Estimate, which has errors and statuses, in place of the values.

        Returns
        -------
        Dataset or Estimate
            The values along ``dataset``; with ``error``, an Estimate.
        """
        return self._result(f"q{probability('q', q):g}", error)

    @cached_property
    def method(self) -> xr.DataArray:
        """The route of each data set: "closed_form", "quadrature", "nuts", "mcmc" or "failed"."""
        dim = our_dim("dataset", self._layouts)
        return xr.DataArray(np.array(ROUTES)[self._results["route"]], {dim: self._labels.rename(dim)})

    def summary(self) -> pd.DataFrame:
        """A row for each data set and element, with the route and the reason for any failure.

        Returns
        -------
        DataFrame
            Each estimate beside its error.
        """
        elements = [label for name, layout in self._layouts.items() for label in layout.labels(name)]
        sets, rows = np.divmod(np.arange(len(self) * len(elements)), len(elements))
        places, distinct = pd.factorize(pd.Index(elements))
        names = ["dataset", "parameter"]
        index = pd.MultiIndex([self._labels, distinct], (sets, places[rows]), names=names, verify_integrity=False)
        columns = {
            title: {"all": Numbers(*(self._results[field][row].T.ravel() for field in Numbers.ARRAYS))}
            for row, title in enumerate(self._titles)
        }
        reasons = np.full(len(self._labels), "", object)
        reasons[list(self._reasons)] = list(self._reasons.values())
        table = frame(columns, index).assign(
            method=pd.Categorical.from_codes(self._results["route"][sets], ROUTES), reason=reasons[sets]
        )
        table.loc[table["method"] == "failed", "status"] = "failed"
        return table

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        counts = np.bincount(self._results["route"], minlength=len(ROUTES))
        routes = ", ".join(
            f"{count} {route.replace('_', ' ')}" for route, count in zip(ROUTES, counts, strict=True) if count
        )
        table = self.summary()[[*self._titles, "method"]].to_string(max_rows=30, float_format="{:.6g}".format)
        reasons = [f"{label}: {reason}" for label, reason in islice(self.reasons.items(), 10)]
        return "\n".join([f"{len(self)} data sets: {routes}", table, *reasons])
