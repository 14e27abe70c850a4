"""Any names and any coords come back as they were given."""

import datetime as dt
import pickle
from decimal import Decimal

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from oracles import build

import bayespe as bpe

DAYS = pd.date_range("2020-03-28", periods=3)
COORDS = {
    "dates": DAYS,
    "numpy dates": DAYS.to_numpy("datetime64[D]"),
    "python dates": DAYS.date,
    "datetimes": DAYS.to_pydatetime(),
    "old dates": np.array(["1066-10-14", "1492-10-12", "2500-01-01"], "datetime64[s]"),
    "a missing date": pd.DatetimeIndex(["2020-01-01", None, "2020-01-03"]),
    "zone": DAYS.tz_localize("Europe/Berlin"),
    "utc": DAYS.tz_localize("UTC"),
    "times": [dt.time(hour) for hour in (1, 2, 3)],
    "periods": pd.period_range("2020Q1", periods=3, freq="Q"),
    "timedeltas": pd.to_timedelta([1, 2, 36], unit="h"),
    "python timedeltas": [dt.timedelta(days) for days in (1, 2, 3)],
    "tuples": pd.MultiIndex.from_arrays([["a", "a", "b"], DAYS]),
    "numpy tuples": list(zip(np.arange(3), np.array(list("abc")), strict=True)),
    "booleans": [True, False, True],
    "floats": [0.1, np.inf, 2.0],
    "float32": np.array([0.1, 0.2, 0.3], "float32"),
    "nan": [0.5, np.nan, 2.0],
    "ints and floats": [1, 2.5, 3],
    "huge": [2**70, 1, 2],
    "decimals": [Decimal("0.10"), Decimal(2), Decimal(3)],
    "mixed": [1, "1", 2.5],
    "categories": pd.Categorical(["b", "a", "c"]),
    "bins": pd.cut([1, 5, 9], 3),
    "duplicates": ["a", "a", "b"],
    "none": ["a", None, "b"],
    "none among numbers": [1, None, 2],
    "text": ["", "東京, $x$", "a/b"],
    "bytes": [b"a", b"b", b"\xff"],
}
DIMS = ["a/b", "/", "two words ", "größe", "quantile", "bound", "action", "best", "dataset", "parameter", "interval"]
DIMS += ["x", "value", "sub::z_dim_0", "posterior", "bayespe", "value_0", "value_0_axis_0", "sample", "."]
SHAPES = np.array([2.0, 3.0, 4.0])


def nested(dim, labels):
    with pm.Model(coords={dim: labels}) as model, pm.Model("sub"):
        pm.Poisson("y", pm.Gamma("z", SHAPES - 1, 1, dims=dim), observed=[1, 1, 1], dims=dim)
    return model


def has(array, dim, labels):
    found = array.indexes[dim]
    return array.dims[-1] == dim and all(
        a == b or (pd.isna(a) and pd.isna(b) and (a is None) == (b is None)) for a, b in zip(found, labels, strict=True)
    )


def survives(dim, labels, path):
    post = bpe.exact(model := nested(dim, labels))
    post.save(path)
    bpe.load(path).save(path)
    assert az.from_netcdf(path)["posterior"]["sub::z"].shape == (4, 1000, 3)
    for each in (post, bpe.load(path), pickle.loads(pickle.dumps(post))):
        assert each.summary().equals(post.summary()) and str(each) == str(post)
        assert each.mean()["sub::z"].values == pytest.approx(SHAPES / 2)
        for found in (each.mean(), each.quantile([0.1, 0.9]), each.interval(), each.sd({"twice": lambda z: 2 * z})):
            assert has(next(iter(found.values())), dim, labels)
        xr.testing.assert_identical(each.mean(), post.mean())
        xr.testing.assert_identical(each.idata, post.idata)
        assert has(each.idata["observed_data"]["sub::y"], {"a/b": "a_b", "/": "_", ".": "_"}.get(dim, dim), labels)
    decision = post.decide({"act": lambda z: z, "best": 1.25})
    assert has(decision.expected_loss, dim, labels) and "act: 1, best: 2" in str(decision)
    fits = bpe.fit_many(model, {"a": {"sub::y": [1, 1, 1]}, "b": {"sub::y": [3, 3, 3]}}, progress=False)
    assert has(fits.mean()["sub::z"], dim, labels) and fits.method.dims[0] == fits.mean()["sub::z"].dims[0]
    assert fits.summary().loc["b", "mean"].tolist() == pytest.approx(SHAPES / 2 + 1) and str(fits)
    return post


@pytest.mark.parametrize("name", COORDS)
def test_any_coords(name, tmp_path):
    post = survives("g", COORDS[name], tmp_path / "post.nc")
    assert len(az.summary(post.idata, kind="stats")) == 3


@pytest.mark.parametrize("dim", DIMS)
def test_any_dim(dim, tmp_path):
    survives(dim, ["a", "b", "c"], tmp_path / "post.nc")


@pytest.mark.parametrize("name", ["draw", "chain", "quantile", "bound", "dataset"])
def test_a_variable_named_like_one_of_our_dims(name, tmp_path):
    model = build(lambda: pm.Poisson("y", pm.Gamma(name, 2, 1), observed=[1]))
    bpe.exact(model).save(tmp_path / "post.nc")
    post = bpe.load(tmp_path / "post.nc")
    assert post.quantile([0.5])[name].item() == post.median()[name] and post.interval()[name].size == 2
    found = post.estimate(bpe.losses.Squared(), {"twice": lambda v: 2 * v})
    assert abs(found.value["twice"] - 3) < 5 * found.error["twice"] < 0.5
    assert bpe.fit_many(model, [{"y": [1]}]).mean()[name].item() == pytest.approx(1.5)


def test_a_quantity_named_like_a_dim():
    found = bpe.exact(nested("site", list("abc"))).mean({"site": "sub::z"})
    assert found["site"].sel(site_="b") == pytest.approx(1.5)


@pytest.mark.parametrize("name", ["zone", "tuples", "duplicates", "none"])
def test_labels_through_sampling_and_plots(name, tmp_path):
    post = bpe.fit(model := nested("a/b", COORDS[name]), seed=1, progress=False)
    post.save(tmp_path / "post.nc")
    assert bpe.load(tmp_path / "post.nc").summary().equals(post.summary())
    assert bpe.validate(post.idata, model).verdict == "passed"
    assert has(post.predictive().mean()["sub::y"], "a/b", COORDS[name]) and str(post.sensitivity())
    assert [tick.get_text() for tick in post.plot().axes[0].get_yticklabels()] == list(post.summary().index)
    post.plot_loss(bpe.losses.Squared())
    plt.close("all")


@pytest.mark.parametrize("name", [name for name in COORDS if name not in ("booleans", "duplicates")])
def test_any_labels_of_data_sets(name, tmp_path):
    model, labels = build(lambda: pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=[0])), COORDS[name]
    table = pd.DataFrame({"g": pd.Series(list(labels)), "y": [1, 3, -1]})
    for datasets, by in ((table, "g"), ({g: {"y": [y]} for g, y in zip(labels, table["y"], strict=True)}, None)):
        fits = bpe.fit_many(model, datasets, by=by, checkpoint=tmp_path / str(by), progress=False)
        assert fits.mean()["rate"].to_series().dropna().sort_values().tolist() == pytest.approx([1, 2])
        assert (fits.summary()["reason"] != "").tolist() == np.isnan(fits.mean()["rate"].values).tolist() and str(fits)
