"""Whether chains can be trusted, in plain words."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.numerics.threads import in_parts, side_by_side

#: Past any of these, a Monte Carlo error is no longer a guide: the first two after Vehtari and others (2021), at their
#: laxest, and the last because a funnel that hides 1% of the mass diverges about that often.
WORST_R_HAT, LEAST_ESS, MOST_DIVERGENT = 1.05, 100, 0.002
#: The R-hat and effective sizes of a chain that never moved.
_STUCK = [[np.inf], [1.0], [1.0]]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Diagnostics:
    """The first three map each variable to a flat array. They are as in Vehtari and others (2021)."""

    r_hat: Mapping[str, Array]
    ess_bulk: Mapping[str, Array]
    ess_tail: Mapping[str, Array]
    draws: int
    #: Divergences, less those that only ran into a wall of the support.
    divergences: int = 0
    at_walls: int = 0
    max_depth_hits: int = 0
    #: The lowest of the chains' E-BFMI.
    bfmi: float = float("nan")
    #: Separate modes, with mass that matters, that no chain visited.
    missed_modes: int = 0

    def worst(self, names: Collection[str] | None = None) -> tuple[float, float]:
        """The highest R-hat and the lowest ESS, of all variables or some."""
        chosen = [name for name in self.r_hat if names is None or name in names]
        r_hat = max((np.fmax.reduce(self.r_hat[name], initial=1.0) for name in chosen), default=1.0)
        return float(r_hat), float(
            min(
                (
                    np.fmin.reduce(table[name], initial=np.inf)
                    for table in (self.ess_bulk, self.ess_tail)
                    for name in chosen
                ),
                default=np.inf,
            )
        )

    def trusted(self, names: Collection[str] | None = None) -> bool:
        """Whether Monte Carlo errors of these variables mean what they say."""
        r_hat, ess = self.worst(names)
        diverged = self.divergences > MOST_DIVERGENT * self.draws
        return r_hat < WORST_R_HAT and ess >= LEAST_ESS and not diverged and not self.missed_modes

    @property
    def enough(self) -> float:
        """The ESS that makes another run needless."""
        return min(400, self.draws / 10)

    @property
    def diverges(self) -> bool:
        return self.divergences > MOST_DIVERGENT / 2 * self.draws

    @property
    def good(self) -> bool:
        """Whether there is nothing to gain by trying harder."""
        r_hat, ess = self.worst()
        mixed = ess >= self.enough and r_hat < 1.01 + 40 / self.draws
        return mixed and not self.diverges and self.max_depth_hits <= 0.05 * self.draws and not self.bfmi < 0.3

    @property
    def merit(self) -> tuple[bool, bool, float]:
        """Higher is better."""
        return self.good, self.trusted(), self.worst()[1] / (1 + self.divergences)

    @property
    def problems(self) -> list[str]:
        """What is wrong and what to try."""
        (r_hat, ess), found = self.worst(), []
        if r_hat > 1.01:
            name = max(self.r_hat, key=lambda name: self.worst([name])[0])
            found.append(
                f"The chains disagree about '{name}' (R-hat {r_hat:.3f}). Try more draws, and look for separate modes "
                "or parameters that the data cannot tell apart."
            )
        if ess < 400:
            name = min(self.r_hat, key=lambda name: self.worst([name])[1])
            found.append(
                f"The draws of '{name}' are worth only {ess:.0f} independent ones. Try more draws, or precision=."
            )
        if self.divergences:
            found.append(
                f"{self.divergences} of {self.draws} transitions diverged: the posterior has a corner that the "
                "sampler could not enter. Try tighter priors on scales, or a non-centred form."
            )
        if self.at_walls > 0.05 * self.draws:
            found.append(
                f"{self.at_walls} of {self.draws} transitions ran into zero density, which slows the sampler. Express "
                "the constraint by a transform."
            )
        if self.max_depth_hits > 0.01 * self.draws:
            found.append(
                f"{self.max_depth_hits} transitions hit the largest tree depth: the posterior is a long, curved "
                "ridge. Try centring predictors or tighter priors."
            )
        if self.bfmi < 0.3:
            found.append(
                f"E-BFMI is {self.bfmi:.2f}, below 0.3: the sampler moves slowly through the tails. Try "
                "lighter-tailed priors or a non-centred form."
            )
        if self.missed_modes:
            found.append(
                f"The posterior has {self.missed_modes} more separate mode(s) than the chains visited. If that is a "
                "symmetry, break it, for instance with an ordered transform."
            )
        return found

    def __str__(self) -> str:
        r_hat, ess = self.worst()
        return "\n".join([f"R-hat <= {r_hat:.3f}, ESS >= {ess:.0f}, {self.divergences} divergences", *self.problems])


def mixing(draws: Array) -> tuple[Array, Array, Array]:
    """Rank-normalised R-hat, bulk ESS and tail ESS, for draws of shape (element, chain, draw)."""
    r_hat, bulk, tail = np.concatenate(side_by_side(_mixing, in_parts(draws, 2**17)), axis=1)
    return r_hat, bulk, tail


@np.errstate(invalid="ignore")  # Draws may be infinite.
def _mixing(draws: Array) -> Array:
    x = draws.reshape(len(draws), -1).astype(float, copy=False)
    order = np.argsort(x, axis=1)
    ordered, count = np.take_along_axis(x, order, axis=1), x.shape[1]
    folded = np.abs(ordered - ordered[:, [(count - 1) // 2, count // 2]].mean(axis=1, keepdims=True))
    again = np.argsort(folded, axis=1, kind="stable")  # It merges the two runs that these are.
    spread = chains.scores_of_sorted(*(np.take_along_axis(y, again, axis=1) for y in (folded, order)))
    tails = (x <= ordered[:, int(level * (count - 1)), None] for level in (0.05, 0.95))
    series = np.stack([spread, chains.scores_of_sorted(ordered, order), *tails]).reshape(4, *draws.shape)
    bulk, low, high = chains.effective_size(series[1:])
    stuck = (ordered[:, 0] == ordered[:, -1]) & (draws.dtype.kind == "f")
    return np.where(stuck, _STUCK, [np.fmax(*chains.rhat(series[:2])), bulk, np.minimum(low, high)])


def diagnose(
    points: Mapping[str, Array],
    shape: tuple[int, int],
    stats: Mapping[str, Array],
    *,
    constant: Mapping[str, Array],
    trapped: Collection[str] = (),
    at_walls: int = 0,
    missed_modes: int = 0,
) -> Diagnostics:
    """``constant`` elements have no diagnostics. ``trapped`` variables have values that the steps cannot reach."""
    found = {name: np.array(mixing(x.reshape(-1, *shape))) for name, x in points.items() if len(x)}
    for name, table in found.items():
        table[:, constant.get(name, [])] = np.nan
        table[:] = _STUCK if name in trapped else table
    r_hat, bulk, tail = ({name: parts[i] for name, parts in found.items()} for i in range(3))
    energy = stats.get("energy")
    return Diagnostics(
        r_hat=r_hat,
        ess_bulk=bulk,
        ess_tail=tail,
        draws=shape[0] * shape[1],
        missed_modes=missed_modes,
        divergences=int(np.sum(stats.get("diverging", 0)) - at_walls),
        at_walls=at_walls,
        max_depth_hits=int(np.sum(stats.get("reached_max_treedepth", 0))),
        bfmi=np.nan
        if energy is None
        else float(((np.diff(energy) ** 2).mean(axis=1) / energy.var(axis=1, ddof=1)).min()),
    )
