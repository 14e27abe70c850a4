"""The marginal likelihood."""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy import special

from bayespe.errors import Unavailable
from bayespe.labels import with_error
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.sampling.draws import Draws


@dataclass(frozen=True, slots=True)
class Evidence:
    """A marginal likelihood, or a Bayes factor.

    Attributes
    ----------
    log, error : float
        The natural logarithm, and its error.
    method : str
        How it was computed.
    """

    log: float
    error: float
    method: str

    def __str__(self) -> str:
        return f"log = {with_error(self.log, self.error)} ({self.method})"


@np.errstate(all="ignore")
def bridge(draws: Draws) -> Evidence:
    """Bridge sampling (Meng and Wong 1996) from a Normal, with the density made symmetric (Meng and Schilling 2002).

    Half of the draws fit the Normal and the other half form the bridge.
    """
    if draws.gradients is None:
        raise Unavailable(
            "Bridge sampling needs continuous variables. Sum the discrete ones out, for instance with pm.Mixture."
        )
    compiled, (fitting, u) = draws.gradients.density, np.array_split(draws.gradients.u, 2, axis=1)
    space = compiled.space
    fitting = fitting.reshape(-1, space.dim)
    if len(fitting) < 10 * space.dim:
        raise Unavailable(f"Bridge sampling in {space.dim} dimensions needs at least {20 * space.dim} draws in all.")
    centre, sd = fitting.mean(axis=0), fitting.std(axis=0)
    root = sd[:, None] * np.linalg.cholesky(np.atleast_2d(np.corrcoef(fitting.T)))

    def log_ratio(z: Array) -> Array:
        both = np.logaddexp(compiled(centre + z @ root.T)[0], compiled(centre - z @ root.T)[0]) - np.log(2)
        return both + (z**2).sum(axis=1) / 2 + np.log(np.diag(root)).sum() + space.dim * np.log(2 * np.pi) / 2

    own = log_ratio(np.linalg.solve(root, (u.reshape(-1, space.dim) - centre).T).T)
    proposed = log_ratio(np.random.default_rng(0).standard_normal((len(own), space.dim)))
    middle = np.median(own)
    log = scipy.optimize.brentq(
        lambda c: special.expit(proposed - c).mean() - special.expit(c - own).mean(), middle - 700, middle + 700
    )
    first, second = special.expit(proposed - log), special.expit(log - own).reshape(1, *u.shape[:2])
    error = np.hypot(first.std() / np.sqrt(len(first)) / first.mean(), chains.standard_error(second)[0] / second.mean())
    dropped = draws.gradients.simplified.dropped(draws.evenly(1))
    if not error < 0.5:
        raise Unavailable("The draws and a Normal overlap too little for bridge sampling. Try more draws.")
    return Evidence(float(log + dropped), float(error), "bridge sampling")
