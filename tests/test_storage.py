"""Saved posteriors, and pictures."""

import pickle
from pathlib import Path

import arviz as az
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from oracles import ERRORS, build
from scipy import stats

import bayespe as bpe
from bayespe import catalogue

FILES = Path(__file__).parent / "files"

POSTERIORS = {
    "closed": lambda: bpe.exact(catalogue.builder("segments")()),
    "quadrature": lambda: bpe.exact(catalogue.builder("bioassay")()),
    "validated": lambda: bpe.fit(catalogue.builder("censored_lifetimes")(), seed=1),
    "sampled": lambda: bpe.fit(catalogue.builder("pumps")(), seed=1),
    "failed validation": lambda: bpe.fit(
        build(lambda: pm.NormalMixture("x", [0.3, 0.7], mu=[-30, 30], sigma=1)), seed=1
    ),
    "predictive": lambda: bpe.exact(catalogue.builder("gamma_poisson")()).predictive(),
    "odd names": lambda: bpe.exact(build(lambda: pm.Normal("größe $\\x$", dims="<b>"), coords={"<b>": ["=1+1", "é"]})),
}


@pytest.mark.parametrize("name", POSTERIORS)
def test_round_trip(name, tmp_path):
    post = POSTERIORS[name]()
    post.save(path := tmp_path / "post.nc")
    loaded = bpe.load(path)
    loaded.save(path)
    for other in (loaded, bpe.load(path), pickle.loads(pickle.dumps(post))):
        assert other.summary().equals(post.summary()) and str(other) == str(post)
        xr.testing.assert_identical(other.mean(), post.mean())
    assert az.from_netcdf(path)["posterior"].equals(post.idata["posterior"])
    for loss in (bpe.losses.Pinball(0.8), bpe.losses.Huber(0.1)):
        new, old = loaded.estimate(loss), post.estimate(loss)
        assert (abs(new.value - old.value) <= ERRORS * (new.error + old.error) + 1e-6 * post.sd()).to_dataarray().all()
    for figure in (post.plot(), loaded.plot(), post.plot_loss(bpe.losses.Absolute())):
        figure.canvas.draw()
        assert figure.axes[0].lines
    plt.close("all")


def test_functions_of_a_loaded_posterior_never_use_draws_that_failed(tmp_path):
    POSTERIORS["failed validation"]().save(tmp_path / "post.nc")
    found = bpe.load(tmp_path / "post.nc").estimate(bpe.losses.Squared(), {"positive": lambda x: x > 0})
    assert abs(found.value["positive"] - 0.7) < ERRORS * found.error["positive"] < 0.05


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_still_opens(version):
    """The catalogue's censored_lifetimes, fitted with two chains of 700 draws."""
    post, truth = bpe.load(FILES / f"version_{version}.nc"), stats.gamma(5, scale=1 / 7290)
    row = post.summary().loc["rate"]
    assert post.method == "nuts" and post.validation.verdict == "passed" and post.evidence().method == "closed_form"
    assert row["map"] == pytest.approx(4 / 7290) and abs(row["median"] - truth.median()) < ERRORS * row["median_error"]
    assert post.estimate(bpe.losses.Stein(), "rate").value["rate"] == pytest.approx(4 / 7290, rel=1e-4)
    for call in (post.predictive, post.conflict, post.sensitivity, lambda: post.update({"time": [1.0]})):
        with pytest.raises(bpe.Unavailable, match="needs the model"):
            call()


def test_version_1_with_labels_routes_and_bounds_opens():
    """The catalogue's segments, solved exactly, with four chains of 50 draws."""
    post, truth = bpe.load(FILES / "version_1_labels.nc"), stats.beta([14, 32, 6], [218, 350, 146])
    assert list(post.mean()["segment"].values) == ["north", "south", "west"]
    assert post.median()["p"].values == pytest.approx(truth.median(), rel=1e-12)
    found = post.probability(lambda p: p > 0.06)
    assert (abs(found.value["value"] - truth.sf(0.06)) <= found.error["value"]).all()


def test_many_conjugate_groups_are_saved_as_their_parameters(tmp_path):
    a = np.linspace(2, 50, 5000)
    post = bpe.exact(build(lambda: pm.Beta("p", a, 20)))
    post.save(path := tmp_path / "post.nc")
    loaded, truth = bpe.load(path), stats.beta(a, 20)
    assert path.stat().st_size < 10**7 and loaded.summary().equals(post.summary())
    assert loaded.quantile(1e-9)["p"].values == pytest.approx(truth.ppf(1e-9), rel=1e-10)
    total = loaded.estimate(bpe.losses.Squared(), lambda p: p.sum(axis=0))
    assert abs(total.value["value"] - truth.mean().sum()) < ERRORS * total.error["value"]
    assert total.error["value"] < 1.5 * np.sqrt(truth.var().sum() / 4000)


@pytest.mark.slow
def test_a_large_hierarchy_is_saved_with_fewer_draws_and_levels(tmp_path):
    y = np.random.default_rng(0).normal(0, 1.5, 4000)
    post = bpe.exact(build(lambda: pm.Normal("y", pm.Normal("a", 0, pm.HalfNormal("tau"), shape=4000), 1, observed=y)))
    post.save(path := tmp_path / "post.nc")
    loaded = bpe.load(path)
    assert path.stat().st_size < 4 * 10**7 and loaded.summary().equals(post.summary())
    for loss, of in ((bpe.losses.Pinball(0.83), "a"), (bpe.losses.Squared(), lambda a: a[0] - a[1])):
        new, old = loaded.estimate(loss, of), post.estimate(loss, of)
        assert (abs(new.value - old.value) <= ERRORS * (new.error + old.error)).to_dataarray().all()


@pytest.mark.slow
def test_a_large_fit_that_is_also_exact_is_saved_with_fewer_draws(tmp_path):
    mu = np.linspace(-1, 1, 2500)
    with pm.Model() as model:
        pm.Deterministic("odds", pm.math.exp(pm.Normal("x", mu, 0.5)))
    (post := bpe.fit(model, seed=1)).save(path := tmp_path / "post.nc")
    loaded = bpe.load(path)
    assert loaded.idata["posterior"].sizes["draw"] == 250 and loaded.summary().equals(post.summary())
    found = loaded.estimate(bpe.losses.Squared(), lambda x, odds: odds[0] * x[-1])
    assert abs(found.value["value"] - np.exp(-1 + 0.125)) < ERRORS * found.error["value"] < 0.1


def test_damaged_and_newer_files(tmp_path):
    whole, path = (FILES / "version_1.nc").read_bytes(), tmp_path / "post.nc"
    values = bpe.load(FILES / "version_1.nc").idata["posterior"]["rate"].values
    for content in (
        b"",
        b"not netCDF",
        whole[: len(whole) // 2],
        whole.replace(values[0, 3].tobytes(), np.float64(9).tobytes()),
    ):
        path.write_bytes(content)
        with pytest.raises(bpe.InputError, match="damaged"):
            bpe.load(path)
    path.write_bytes(whole)
    with h5py.File(path, "r+") as file:
        file["bayespe"].attrs["format_version"] = 99
    with pytest.raises(bpe.InputError, match="Upgrade"):
        bpe.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def half(tree, path, **options):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (path := tmp_path / "post.nc").write_bytes(b"old")
    monkeypatch.setattr(xr.DataTree, "to_netcdf", half)
    with pytest.raises(bpe.InputError, match="No space"):
        POSTERIORS["closed"]().save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_the_picture_shows_the_exact_density_and_the_estimates():
    post = POSTERIORS["validated"]()
    lines = {line.get_label(): line.get_data() for line in post.plot("rate").axes[0].lines}
    assert lines["posterior"][1] == pytest.approx(stats.gamma(5, scale=1 / 7290).pdf(lines["posterior"][0]))
    assert lines["prior"][1] == pytest.approx(stats.gamma(2, scale=1 / 3000).pdf(lines["prior"][0]))
    x, likelihood = lines["likelihood (scaled)"]
    assert x[likelihood.argmax()] == pytest.approx(3 / 4290, rel=0.01) and lines["MAP"][0][0] == pytest.approx(4 / 7290)
    assert (
        post.validation.plot().axes[0].get_title() == "rate"
        and post.sensitivity().plot().axes[0].get_xlabel() == "rate"
    )
    plt.close("all")


def test_a_function_that_turns_across_a_gap_in_a_saved_table(tmp_path):
    """The posterior is von Mises about a direction near pi, so its range has a gap in the middle."""
    y = np.array([3.0, -3, 3.1, 2.9, -3.1])
    with pm.Model() as model:
        pm.VonMises("y", pm.Uniform("d", -np.pi, np.pi), 4, observed=y)
    bpe.exact(model).save(tmp_path / "d.nc")
    wave, levels = 4 * np.exp(1j * y).sum(), [0.025, 0.3, 0.5, 0.975]
    found = bpe.load(tmp_path / "d.nc").quantile(levels, of={"w": lambda d: d % (2 * np.pi)}, error=True)
    want = stats.vonmises(abs(wave), np.angle(wave) % (2 * np.pi)).ppf(levels)
    assert (abs(found.value["w"] - want) < 4 * found.error["w"]).all() and (found.error["w"] < 0.03).all()
