"""The verdict on models with no exact posterior. benchmarks/validation.py has the long versions."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pymc as pm
import pytest
from oracles import build
from scipy import special
from unsolved import FAULTS, MODELS, chains, draw_labels, draw_skewed, draw_wall, shifted, skewed

import bayespe as bpe
from bayespe.model.read import read
from bayespe.pipeline import route
from bayespe.sampling.given import as_draws
from bayespe.solvers.solution import solve
from bayespe.validation.draws import arrange
from bayespe.validation.verdict import judge


@cache
def posterior(name):
    declare, draw = MODELS[name]
    return bpe.from_draws(draw(chains(np.random.default_rng(0))), build(declare))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("name", MODELS)
def test_correct_chains_pass(name, rng):
    """At a level of 0.01, more than 2 alarms in 15 runs has a chance of 0.0004."""
    found = [bpe.validate(MODELS[name][1](chains(rng)), posterior(name), alpha=0.01).verdict for _ in range(15)]
    assert found.count("passed") >= 13


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_found_and_named(fault, rng):
    """With a power of 0.95, more than 3 misses in 10 has a chance of 0.001."""
    name, spoil, pattern = FAULTS[fault]
    found = [bpe.validate(spoil(chains(rng)), posterior(name)) for _ in range(10)]
    assert sum(one.verdict == "failed" and bool(re.search(pattern, one.findings[0])) for one in found) >= 7


@pytest.mark.parametrize("name", ["skewed", "ridge", "jump"])
def test_the_stated_reach_is_real(name, rng):
    """The first chain is the Normal score of a variable that all the others follow."""
    z, first, draw = chains(rng), np.arange(12) == 0, MODELS[name][1]
    found = bpe.validate(draw(z), posterior(name))
    # In "jump" it is the score of a sum of four, and an element moves half as far.
    times = 2.6 if name == "jump" else 1.3
    assert bpe.validate(draw(z + first * times * found.detectable_shift), posterior(name)).verdict == "failed"
    assert bpe.validate(draw(z * (1 - first * times * found.detectable_scale)), posterior(name)).verdict == "failed"


def test_a_slow_variable_passes_with_less_reach(rng):
    found = bpe.validate(draw_skewed(chains(rng, [0.88] + [0.3] * 11)), posterior("skewed"))
    assert found.verdict == "passed" and found.table.loc["a", "ess"] < 400
    assert found.detectable_shift > 1.4 * posterior("skewed").validation.detectable_shift


@pytest.mark.parametrize(
    "spoil", [lambda z: z[:, :40], lambda z: z * 0 + 0.3, lambda z: z + np.arange(4)[:, None, None]]
)
def test_stuck_or_short_chains_are_inconclusive(spoil, rng):
    assert bpe.validate(draw_skewed(spoil(chains(rng, 0))), posterior("skewed")).verdict == "inconclusive"


def test_a_jump_that_the_sampler_ignored_fails(rng):
    """No gradient shows it."""
    assert bpe.validate({"x": chains(rng)[..., :4]}, posterior("jump")).verdict == "failed"


def test_one_draw_beyond_a_wall_fails(rng):
    draws = draw_wall(chains(rng))
    draws["x"][2, 5] = -1
    assert bpe.validate(draws, posterior("wall")).findings == ["1 draws of x have zero density under 'wall'"]


def test_a_cliff_is_no_fault(rng):
    """The density is smooth, and all but zero beyond the wall, so that no draw meets its steep gradient."""

    def declare():
        pm.Potential("cliff", -1e9 * pm.math.maximum(-1 - pm.Normal("x", shape=4).sum(), 0) ** 2)

    found = bpe.validate(draw_wall(chains(rng)), build(declare))
    assert found.verdict == "passed" and found.tested == {"x": "exact conditionals"}


def test_wrong_labels_fail(rng):
    draws = draw_labels(chains(rng))
    draws["label"][:, ::5, 1] = 2
    assert "label[1] is too high" in bpe.validate(draws, posterior("labels")).findings[0]


def test_a_label_that_should_vary_and_does_not_fails(rng):
    draws = draw_labels(chains(rng)) | {"rare": np.ones((4, 1000))}
    assert "rare is too high" in bpe.validate(draws, posterior("labels")).findings[0]


def test_counts_with_a_fixed_total(rng):
    def declare():
        k = pm.Multinomial("k", 12, [0.2, 0.3, 0.1, 0.4])
        pm.Logistic("x", k[0] + sum(pm.Logistic(name) for name in "abcd"))

    def verdict(chances):
        k, top = rng.multinomial(12, chances, (4, 1000)), {name: rng.logistic(size=(4, 1000)) for name in "abcd"}
        return bpe.validate(top | {"k": k, "x": rng.logistic(k[..., 0] + sum(top.values()))}, build(declare)).verdict

    assert [verdict([0.2, 0.3, 0.1, 0.4]), verdict([0.2, 0.25, 0.15, 0.4])] == ["passed", "failed"]


def test_it_says_what_was_tested_against_what(rng):
    model = build(lambda: (pm.Gamma("rate", 3, 1), skewed()))
    found = bpe.validate(draw_skewed(chains(rng)) | {"rate": rng.gamma(3, size=(4, 1000))}, model)
    assert (found.tested["rate"], found.tested["b"]) == ("the exact posterior", "gradient identities")
    assert "Tested against the exact posterior: rate." in repr(found) and "missed mode" in repr(found)
    assert found.table["exact_mean"].isna().tolist() == [False] + [True] * 6


def test_the_verdict_is_saved_and_plotted(tmp_path):
    posterior("labels").save(tmp_path / "post.nc")
    found = bpe.load(tmp_path / "post.nc").validation
    assert repr(found) == repr(posterior("labels").validation)
    assert found.plot().axes[0].get_xlabel() == "posterior sds"


def test_given_draws_that_fail_are_withheld(rng):
    post = bpe.from_draws(shifted(draw_skewed(chains(rng)), "b", 0.4), build(skewed))
    assert np.isnan(post.mean()["a"]) and np.isnan(post.map()["a"])


@pytest.mark.parametrize(("spoilt", "verdict"), [(1, "passed"), (2, "failed")])
def test_fit_samples_again_and_then_withholds(spoilt, verdict, monkeypatch):
    seeds = []

    def sample(exact, request):
        seeds.append(request.seed)
        draws = shifted(draw_skewed(chains(np.random.default_rng(request.seed))), "b", 0.4 * (len(seeds) <= spoilt))
        return replace(as_draws(arrange(draws, exact), {}, exact), method="nuts")

    monkeypatch.setattr(route, "sample", sample)
    post = bpe.fit(build(skewed), seed=1)
    assert post.validation.verdict == verdict and len(set(seeds)) == 2 and "first run failed" in post.notes[0]
    assert np.isnan(post.mean()["b"]) == (verdict == "failed")


@pytest.mark.parametrize(("noise", "verdict"), [(1.0, "passed"), (1.05, "failed")])
def test_a_layer_that_the_sampler_never_saw_is_tested(noise, verdict, rng):
    """The gradients are those of the top alone. A fault too small to see in one element shows in all together."""
    top = solve(read(build(skewed)))
    draws = as_draws(arrange(draw_skewed(chains(rng)), top), {}, top)
    whole = solve(read(build(lambda: (skewed(), pm.Logistic("layer", pm.modelcontext(None)["f"], 1, shape=40)))))
    layer = draws.points["f"] + noise * rng.logistic(size=(40, 4000))
    found = judge(replace(draws, method="nuts", points=draws.points | {"layer": layer}), whole, 0.001)
    assert found.verdict == verdict and found.tested["layer"] == "exact conditionals"
    assert found.tested["f"] == "gradient identities and exact conditionals"


def test_a_wrong_integral_is_caught_and_withheld(monkeypatch):
    """The draws agree with the exact posterior, which is that of other data, and only the model's density tells."""

    def model(y):
        first, second = pm.DiscreteUniform("first", 1, 5), pm.DiscreteUniform("second", 6, 11)
        rate, t = pm.Gamma("rate", 2, 1, shape=3), np.arange(12)
        pm.Poisson("y", pm.math.switch(t < first, rate[0], pm.math.switch(t < second, rate[1], rate[2])), observed=y)

    y = np.array([4, 5, 3, 6, 4, 1, 0, 2, 1, 0, 1, 1])
    assert bpe.fit(build(lambda: model(y)), seed=1).validation.verdict == "passed"
    other = solve(read(build(lambda: model(y + 1))))
    monkeypatch.setattr(route, "solve", lambda spec, effort: replace(solve(spec, effort), solved=other.solved))
    post = bpe.fit(build(lambda: model(y)), seed=1)
    assert "too high" in post.validation.findings[0] and np.isnan(post.mean()["rate"]).all()


def test_a_costly_law_has_some_of_its_elements_tested(rng):
    exact = solve(read(build(lambda: pm.Normal("x", np.arange(100), 1))))
    exact.laws["x"].costly, x = True, rng.normal(np.arange(100)[:, None, None], 1, (100, 4, 1000))
    found = judge({"x": x}, exact, 0.001)
    assert found.verdict == "passed" and found.tested == {"x": "the exact posterior (24 of 100 elements)"}
    assert found.ranks["x[0]"][0] == pytest.approx(special.ndtr(x[0]).ravel(), abs=1e-9)
    x[99] += 0.3
    assert "x[99]" in judge({"x": x}, exact, 0.001).findings[0]
