"""Runs NUTS, and again only where the diagnostics point to a remedy that the budget covers."""

from contextlib import suppress
from dataclasses import replace
from math import ceil

import numpy as np

from bayespe.errors import InputError, ModelError
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.sampling.diagnostics import LEAST_ESS, MOST_DIVERGENT, diagnose
from bayespe.sampling.draws import Draws, Gradients
from bayespe.sampling.form import Form
from bayespe.sampling.nuts import Trace, Tuning, run_nuts
from bayespe.sampling.request import OutOfTime, Request
from bayespe.sampling.start import Start, find_start, typical

#: Above this R-hat, chains are in different places, and tuning from their pooled draws would mislead.
APART = 1.2
#: The retries together may cost so many times the first run.
_RETRY_BUDGET = 3
#: In array elements: what the sampler adds to a gradient; and reading, compiling and searching before the first run.
_STEP_COST, _SETUP_COST = 1000, 5 * 10**7
#: A run over more array elements takes seconds. One that is well within the limits of trust is then not repeated.
_COSTLY = 10**9
_PILOT_DRAWS = 150
#: A pilot whose worst coordinate has fewer effective draws for each draw has its layers measured again.
_EFFICIENT = 0.5
#: What a frame from draws is hoped to gain in effective draws.
_REFIT_GAIN = 2
_ACCEPTANCES = (0.95, 0.99)


class Attempts:
    """Holds the form and the start, which each run may improve, and counts the work."""

    def __init__(self, form: Form, start: Start, request: Request, rng: np.random.Generator, *, spare: bool) -> None:
        """The draws are ``spare`` if no estimate rests on them."""
        self.form, self.start, self.request, self.rng, self.spare = form, start, request, rng, spare
        self.work, self.number = 0.0, 1
        self._begin_as_asked()

    def best(self, most_retries: int, *, persist: bool, pilot: bool) -> Draws:
        """Without ``persist``, only chains that diverge or disagree plainly are run again."""
        tuning = Tuning(tune=150 if self.start.fitted else 400)
        if pilot and self.request.tune is None and self._piloted():
            tuning = Tuning(tune=150, target_accept=0.85)
        best = last = self._draws(tuning)
        limit = self.work + _RETRY_BUDGET * (self.work + _SETUP_COST)
        with suppress(OutOfTime):
            if best.diagnostics.worst()[0] > APART and not best.mirrored and self._found_better_mode(best):
                self.number += 1
                best = last = self._draws(tuning := Tuning(tune=400))
            for retry in range(most_retries):
                found = best.diagnostics
                if self._suffices(best) or (not persist and found.divergences < 3 and found.worst()[0] < 1.1):
                    break
                if (remedy := self._remedy(last, tuning, limit, first=not retry)) is None:
                    break
                last = self._draws(tuning := remedy)
                best = max(best, last, key=lambda draws: draws.diagnostics.merit)
        return best

    def _suffices(self, draws: Draws) -> bool:
        """Whether the draws are good, or no other run would be."""
        found = draws.diagnostics
        r_hat, ess = found.worst()
        apart = draws.multimodal and r_hat > APART and not (draws.mirrored and found.divergences)
        fair = found.trusted() and r_hat < 1.025 and ess >= 200
        return found.good or apart or (fair and (self.spare or self.work > _COSTLY))

    def _remedy(self, last: Draws, tuning: Tuning, limit: float, *, first: bool) -> Tuning | None:
        """Smaller steps for divergences, and thinning for a low ESS. Either comes with a frame from the last draws."""
        found, request = last.diagnostics, self.request
        accept, (r_hat, ess) = request.target_accept or tuning.target_accept, found.worst()
        higher = next((x for x in _ACCEPTANCES if x > accept and found.diverges and not request.target_accept), accept)
        remedy = Tuning(300 if r_hat < APART else 1000, higher, ceil(tuning.thin * 1.5 * found.enough / ess))

        def within_budget(stats: dict[str, Array]) -> Tuning | None:
            draws = (limit - self.work) / (stats["n_steps"].mean() * self._step_cost * request.chains)
            thin = min(remedy.thin, int((draws - (request.tune or remedy.tune)) / request.draws))
            hopeless = ess * thin / tuning.thin * _REFIT_GAIN < min(LEAST_ESS, found.enough)
            hopeless |= found.divergences > 10 * MOST_DIVERGENT * found.draws and not self.form.measurements
            helps = higher > accept or (not hopeless and (thin > tuning.thin or first))
            return replace(remedy, thin=thin) if thin >= 1 and helps else None

        if within_budget(last.stats) is None:
            return None
        self.number += 1
        if r_hat < APART and last.gradients is not None:
            self._refit(last.gradients.u, last.gradients.slope, remeasure=True)
        # What a draw will cost in the new frame is known only by trying.
        return within_budget(self._trace(Tuning(100, higher), _PILOT_DRAWS // 3, "Tuning").stats)

    @property
    def _step_cost(self) -> float:
        return self.form.density.cost + _STEP_COST

    def _piloted(self) -> bool:
        """A short run shows the posterior's shape far better than its mode does. Whether there was one that served."""
        start, density = self.start, self.form.density
        if start.multimodal:
            return False
        trace = self._trace(Tuning(tune=100), _PILOT_DRAWS, "Tuning")
        u = np.moveaxis(trace.u, 2, 0)
        if not chains.rhat(u).max() < APART or (start.modes and start.modes.missed(density, trace.u)):
            return False
        self._refit(trace.u, trace.gradient, remeasure=chains.effective_size(u).min() < _EFFICIENT * u[0].size)
        return True

    def _refit(self, u: Array, slope: Array, *, remeasure: bool) -> None:
        every = max(1, u[..., 0].size * u.shape[2] // 2**21)
        u, slope = (x[:, ::every].reshape(-1, x.shape[2]) for x in (u, slope))
        if remeasure and (old := self.form).measurements and not self.start.multimodal:
            new = Form(old.base, old.measured(u, old.measurements))
            moved = new.coordinates(old.declared(u))
            if np.isfinite(slopes := new.density(moved)[1]).all():
                self.form, self.start, u, slope = (
                    new,
                    Start(moved[0], np.ones(len(moved[0])), 0 * moved[:1]),
                    moved,
                    slopes,
                )
        self.start = self.start.refitted(u, slope)
        if self.number > 1:
            self._begin_as_asked()

    def _begin_as_asked(self) -> None:
        """Put the user's initial values in the starts."""
        if not self.request.initvals:
            return
        u, wanted = self.start.points(), self.request.initvals
        points = self.form.declared(u)
        for column in range(len(u)):
            for name, value in wanted[column % len(wanted)].items():
                if name in points:  # One that was integrated out needs no start.
                    points[name][:, column] = value
        u = self.form.coordinates(points)
        if not (valid := np.isfinite(u).all(axis=1) & np.isfinite(self.form.density(np.nan_to_num(u))[0])).any():
            raise InputError(f"The density is zero at the initvals of {', '.join(wanted[0])}.")
        self.start = self.start.beginning_at(u[valid])

    def _found_better_mode(self, draws: Draws) -> bool:
        """A chain may have found a mode that the search did not, and that outweighs those of the others."""
        assert draws.gradients is not None
        density, known = self.form.density, self.start.modes
        informed = find_start(density, self.rng, typical(density, draws.gradients.u), density.space.shapes)
        if better := bool(informed.modes and not (known and informed.modes.value[0] < known.value[0] + 1)):
            self.start = informed
            self._begin_as_asked()
        return better

    def _trace(self, tuning: Tuning, draws: int, title: str) -> Trace:
        request = self.request
        tune = tuning.tune if request.tune is None else request.tune
        tuning = replace(tuning, tune=tune, target_accept=request.target_accept or tuning.target_accept)
        seed, title = int(self.rng.integers(2**62)), title + f", attempt {self.number}" * (self.number > 1)
        try:
            trace = run_nuts(self.form.density, self.start, tuning, replace(request, draws=draws, seed=seed), title)
        except RuntimeError as error:
            raise ModelError(f"The sampler could not run: {error}") from None
        self.work += trace.steps * self._step_cost
        return trace

    def _draws(self, tuning: Tuning) -> Draws:
        trace = self._trace(tuning, self.request.draws, "Sampling")
        simplified, density, modes = self.form.simplified, self.form.density, self.start.modes
        space, shape = density.space, (trace.u.shape[0], trace.u.shape[1])
        points = simplified.restore(space.constrain(trace.u.reshape(-1, space.dim)), self.rng)
        diagnostics = diagnose(
            {name: points[name] for name in (*space.shapes, *(name for x in simplified.layers for name in x.names))},
            shape,
            trace.stats,
            constant=space.constant_elements,
            at_walls=int(trace.at_wall.sum()),
            missed_modes=modes.missed(density, trace.u) if modes else 0,
        )
        return Draws(
            method="nuts",
            points=points,
            shape=shape,
            diagnostics=diagnostics,
            stats=trace.stats,
            gradients=Gradients(simplified, density, trace.u, trace.gradient, self.form.shifts),
            modes=simplified.restore(space.constrain(modes.u), np.random.default_rng(0)) if modes else None,
            mirrored=modes is not None and modes.mirrored,
        )
