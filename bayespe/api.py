"""The calls that make a Posterior, and the test of anyone's draws."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import cast

from bayespe.arguments import Data, Model, Seed, file_path, probability
from bayespe.errors import InputError
from bayespe.model.initial import Initvals, initial_values, starting_at
from bayespe.model.read import read
from bayespe.pipeline.route import ALPHA, judged, run
from bayespe.posterior import storage
from bayespe.posterior.posterior import Posterior
from bayespe.sampling.draws import Draws
from bayespe.sampling.given import as_draws
from bayespe.sampling.request import Request, whole_seed
from bayespe.solvers.quadrature import BESIDE_GIVEN, QUICK
from bayespe.solvers.solution import Solution, solve
from bayespe.validation.draws import DrawsLike, arrange, arrange_alone, statistics_of
from bayespe.validation.result import Validation
from bayespe.validation.verdict import judge

type Files = str | PathLike[str] | Sequence[str | PathLike[str]]


def fit(
    model: Model | None = None,
    *,
    data: Data | None = None,
    draws: int = 1000,
    chains: int = 4,
    seed: Seed = None,
    precision: float | None = None,
    progress: bool = True,
    target_accept: float | None = None,
    tune: int | None = None,
    initvals: Initvals = None,
    time_limit: float | None = None,
) -> Posterior:
    """Sample a PyMC model with NUTS, and test the draws against the model.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing ``with``. It is never altered.
    data : dict, optional
        Replaces observed values or pm.Data by name. The length may differ, and NaN means missing.
    draws, chains : int
        The draws kept from each chain, and the number of chains.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same numbers.
    precision : float, optional
        Sample on until the error of every mean and median is below this fraction of the posterior sd.
    progress : bool
        Show a bar once sampling has taken a second.
    target_accept : float, optional
        The acceptance rate that the step size aims for, in every attempt. By default it rises after divergences.
    tune : int, optional
        The warm-up draws of each chain, in every attempt. By default they depend on the model.
    initvals : dict or list of dict, optional
        Values of free variables at which the chains start. With a list, each chain starts from one of its members.
    time_limit : float, optional
        Seconds after which sampling stops. The estimates rest on the draws that all chains have finished, or are
        withheld with the reason.

    Returns
    -------
    Posterior
        With the draws, their diagnostics and their validation.

    Raises
    ------
    ModelError
        If the model or its data have no posterior.
    """
    request = Request(
        draws=draws,
        chains=chains,
        seed=whole_seed(seed),
        precision=precision,
        progress=progress,
        target_accept=target_accept,
        tune=tune,
        time_limit=time_limit,
    ).started()
    spec = read(model, data)
    if starts := initial_values(spec, initvals, request.chains):
        spec, request = starting_at(spec, starts[0]), replace(request, initvals=starts)
    return Posterior(run(spec, QUICK, request, always_draw=True))


def exact(model: Model | None = None, *, data: Data | None = None) -> Posterior:
    """The posterior in closed form, or else by quadrature over blocks of up to three parameters.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing ``with``.
    data : dict, optional
        Replaces observed values or pm.Data by name.

    Returns
    -------
    Posterior
        No chains are run for it.

    Raises
    ------
    NoExactPosterior
        If neither applies. The message says which variable or factor prevents it.
    ModelError
        If the model or its data have no posterior.
    """
    return Posterior(run(read(model, data)))


def from_draws(draws: DrawsLike | Files, model: Model | None = None, *, data: Data | None = None) -> Posterior:
    """A Posterior from draws that any sampler made.

    Parameters
    ----------
    draws : DataTree, Dataset, dict, or one or more paths
        Arrays of shape (chain, draw, ...), an ArviZ netCDF file, or CmdStan's CSV files.
    model : pm.Model, optional
        With it, this is ``fit`` without the sampling: the draws are tested, and gain control variates and the joint
        MAP. Variables that it lacks are passed over. The model of an enclosing ``with`` is not used.
    data : dict, optional
        Replaces the model's observed values or pm.Data by name.

    Returns
    -------
    Posterior
        Its estimates are withheld if the chains disagree, or fail against the model.

    Raises
    ------
    InputError
        If a variable is missing or has the wrong shape.
    """
    if model is None and data is not None:
        raise InputError("data replaces the data of a model, and no model was given.")
    spec = None if model is None else read(model, data)
    if isinstance(draws, str | PathLike | list | tuple):
        from bayespe.readers.draw_files import expanded, read_draws  # Slow to import.

        paths = [draws] if isinstance(draws, str | PathLike) else draws
        draws = read_draws(expanded([file_path("draws", path) for path in paths]), spec, None, ignore_extra=True)
    loaded = cast("DrawsLike", draws)
    stats = statistics_of(loaded)
    if spec is None:
        arrays, layouts = arrange_alone(loaded)
        return Posterior(judged(None, replace(as_draws(arrays, stats, None), layouts=layouts)))

    def given(exact: Solution) -> Draws:
        return as_draws(arrange(loaded, exact, strict=False), stats, exact)

    return Posterior(run(spec, BESIDE_GIVEN, given=given, always_draw=True))


def validate(
    draws: DrawsLike, model: Model | Posterior | None = None, *, alpha: float = ALPHA, data: Data | None = None
) -> Validation:
    """Test anyone's draws against their model, allowing for autocorrelation.

    The test is against the exact posterior where there is one, and elsewhere against exact conditionals and gradient
    identities.

    Parameters
    ----------
    draws : DataTree, Dataset, dict or Posterior
        Each free variable as an array of shape (chain, draw, ...).
    model : pm.Model or Posterior
        Passing the result of ``exact`` saves solving the model again.
    alpha : float
        The chance that correct draws fail, over all the tests together.
    data : dict, optional
        Replaces a pm.Model's observed values or pm.Data by name.

    Returns
    -------
    Validation
        The verdict, what is off, and what was tested against what.
    """
    alpha = probability("alpha", alpha)
    if isinstance(model, Posterior) and data is not None:
        raise InputError("data cannot replace the data of a Posterior. Pass the model itself, or leave data out.")
    exact = model._model("Validation") if isinstance(model, Posterior) else solve(read(model, data))
    arrays = arrange(draws, exact)
    return judge(as_draws(arrays, {}, exact) if exact.unsolved or exact.leaves else arrays, exact, alpha)


def load(path: str | PathLike[str]) -> Posterior:
    """Restore a saved Posterior.

    Parameters
    ----------
    path : str or Path
        A file that ``Posterior.save`` wrote.

    Returns
    -------
    Posterior
        It has no model, so the methods that need one raise Unavailable.
    """
    return Posterior(storage.read(file_path("path", path)))
