"""For the test suites of people who write samplers."""

from typing import Any

from bayespe.api import validate
from bayespe.arguments import one_of, probability, whole_number
from bayespe.catalogue import titles
from bayespe.checking.suite import SUITE, check_sampler
from bayespe.inference.sampling import FEWEST_DRAWS

__all__ = ["SUITE", "assert_matches_posterior", "assert_sampler_passes", "suite"]


def assert_matches_posterior(draws: Any, model: Any, *, alpha: float = 0.001) -> None:
    """Raise AssertionError, saying what is off, unless the draws pass. Inconclusive draws do not."""
    __tracebackhide__ = True
    if (found := validate(draws, model, alpha=alpha)).verdict != "passed":
        raise AssertionError(repr(found))


def suite() -> list[str]:
    """The suite's models, for ``@pytest.mark.parametrize("case", bayespe.testing.suite())``."""
    return list(SUITE)


def assert_sampler_passes(sampler: Any, case: str, *, alpha: float = 0.001, seed: int = 0, draws: int = 2000) -> None:
    """Run one model of the suite. ``alpha`` is the level of the whole suite, of which this case takes its share."""
    __tracebackhide__ = True
    one_of("case", case, [*SUITE, *titles()])
    share, draws = probability("alpha", alpha) / len(SUITE), whole_number("draws", draws, FEWEST_DRAWS)
    report = check_sampler(sampler, alpha=share, seed=seed, draws=draws, models=[case], progress=False)
    if report.verdict != "passed":
        raise AssertionError(repr(report))
