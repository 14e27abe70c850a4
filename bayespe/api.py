"""The calls that make a Posterior, and the test of anyone's draws."""

from os import PathLike

from bayespe.arguments import Data, Model, Seed, file_path, probability
from bayespe.errors import InputError, NoExactPosterior
from bayespe.model.read import read
from bayespe.pipeline.route import ALPHA, solve
from bayespe.posterior import storage
from bayespe.posterior.posterior import Posterior
from bayespe.sampling.run import Request, whole_seed
from bayespe.solvers.solution import Exact
from bayespe.validation.draws import DrawsLike, arrange
from bayespe.validation.verdict import Validation, judge


def fit(
    model: Model | None = None,
    *,
    data: Data | None = None,
    draws: int = 1000,
    chains: int = 4,
    seed: Seed = None,
    precision: float | None = None,
    progress: bool = True,
) -> Posterior:
    """Sample a PyMC model with NUTS, and check the draws against whatever can be solved exactly.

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

    Returns
    -------
    Posterior
        With the draws, their diagnostics and their validation.

    Raises
    ------
    ModelError
        If the model or its data have no posterior.
    """
    request = Request(draws=draws, chains=chains, seed=whole_seed(seed), precision=precision, progress=progress)
    return Posterior(solve(read(model, data), request))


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
    return Posterior(solve(read(model, data), None))


def exact_for_validation(model: Model | Posterior | None, data: Data | None = None) -> Exact:
    solved = model._model("Validation") if isinstance(model, Posterior) else Exact(read(model, data))
    try:
        return solved.require_complete()
    except NoExactPosterior as error:
        raise NoExactPosterior(
            f"{error} Without an exact posterior, check a sampler with bayespe.calibrate(model)."
        ) from None


def validate(
    draws: DrawsLike, model: Model | Posterior | None = None, *, alpha: float = ALPHA, data: Data | None = None
) -> Validation:
    """Test anyone's draws against the exact posterior, allowing for autocorrelation.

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
        The verdict, and what is off.
    """
    alpha = probability("alpha", alpha)
    if isinstance(model, Posterior) and data is not None:
        raise InputError("data cannot replace the data of a Posterior. Pass the model itself, or leave data out.")
    solved = exact_for_validation(model, data)
    return judge(arrange(draws, solved), solved, alpha)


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
