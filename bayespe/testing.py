"""For the test suites of people who write samplers."""

from bayespe.api import validate
from bayespe.arguments import Model, one_of, probability, whole_number
from bayespe.catalogue import titles
from bayespe.posterior.posterior import Posterior
from bayespe.sampling.request import FEWEST_DRAWS
from bayespe.validation.draws import DrawsLike
from bayespe.validation.samplers.adapter import SamplerLike
from bayespe.validation.samplers.suite import SUITE, check_sampler

__all__ = ["SUITE", "assert_matches_posterior", "assert_sampler_passes", "suite"]


def assert_matches_posterior(draws: DrawsLike, model: Model | Posterior, *, alpha: float = 0.001) -> None:
    """Raise AssertionError, saying what is off, unless the draws pass. Inconclusive draws do not.

    Parameters
    ----------
    draws : DataTree, Dataset, dict or Posterior
        Each free variable as an array of shape (chain, draw, ...).
    model : pm.Model or Posterior
        Passing the result of ``exact`` saves solving the model again.
    alpha : float
        The chance that correct draws fail, over all the tests together.
    """
    __tracebackhide__ = True
    if (found := validate(draws, model, alpha=alpha)).verdict != "passed":
        raise AssertionError(repr(found))


def suite() -> list[str]:
    """The suite's models, for ``@pytest.mark.parametrize("case", bayespe.testing.suite())``.

    Returns
    -------
    list of str
        Their names.
    """
    return list(SUITE)


def assert_sampler_passes(
    sampler: SamplerLike, case: str, *, alpha: float = 0.001, seed: int = 0, draws: int = 2000
) -> None:
    """Run one model of the suite, and raise AssertionError unless the sampler passes.

    Parameters
    ----------
    sampler : str or function
        As for ``check_sampler``.
    case : str
        One of ``suite()``, or a model of the catalogue.
    alpha : float
        The level of the whole suite, of which this case takes its share.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same numbers.
    draws : int
        The draws in each chain at first. More are taken where the verdict is in doubt.
    """
    __tracebackhide__ = True
    one_of("case", case, [*SUITE, *titles()])
    share, draws = probability("alpha", alpha) / len(SUITE), whole_number("draws", draws, FEWEST_DRAWS)
    report = check_sampler(sampler, alpha=share, seed=seed, draws=draws, models=[case], progress=False)
    if report.verdict != "passed":
        raise AssertionError(repr(report))
