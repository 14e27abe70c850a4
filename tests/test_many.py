"""Many data sets: routes, failures, executors and checkpoints."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from distributed import Client, LocalCluster
from oracles import ERRORS, build
from scipy import stats

import bayespe as bpe
from bayespe import catalogue

SAMPLED = """
import numpy as np, pymc as pm
with pm.Model() as model:
    pm.Logistic("y", pm.Normal("x", shape=3).sum(), pm.LogNormal("s"), observed=[0.0, 1.0])
datasets = {f"site {i}": {"y": np.random.default_rng(i).normal(size=3 + i % 4)} for i in range(60)}
"""


def sampled():
    names = {}
    exec(SAMPLED, names)
    return names["model"], names["datasets"]


@pytest.fixture(scope="module")
def serial():
    return bpe.fit_many(*sampled(), seed=1, draws=200, progress=False)


def test_a_table_of_conjugate_groups():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "shop": rng.integers(500, size=3000),
            " Y": rng.integers(5, size=3000),
            "visits": 4 + rng.integers(9, size=3000),
        }
    )
    fits, sums = (
        bpe.fit_many(catalogue.builder("beta_binomial")(), table, by="shop", columns={"n": "visits"}, quantiles=[0.9]),
        table.groupby("shop").sum(),
    )
    truth = stats.beta(1 + sums[" Y"], 1 + sums["visits"] - sums[" Y"])
    assert fits.mean()["p"].values == pytest.approx(truth.mean()) and fits.quantile(0.9)["p"].values == pytest.approx(
        truth.ppf(0.9)
    )
    assert (
        fits.map()["p"].values == pytest.approx((sums[" Y"] / sums["visits"]).values)
        and (fits.method == "closed_form").all()
    )
    assert fits.summary().loc[(sums.index[7], "p"), "median"] == pytest.approx(truth.median()[7])


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("regression", "closed_form"),
        ("normal_both", "closed_form"),
        ("newcomb", "quadrature"),
        ("heavy_tails", "quadrature"),
        ("two_modes", "closed_form"),
        ("uniform_pareto", "closed_form"),
    ],
)
def test_batches_agree_with_single_fits(name, route):
    rng, model = np.random.default_rng(1), catalogue.builder(name)()
    datasets = {i: {key: rng.gamma(3, size=4 + i % 2) for key in ("x", "y")[name != "regression" :]} for i in range(6)}
    fits = bpe.fit_many(model, datasets)
    assert (fits.method == route).all()
    for label in (0, 3, 4):
        alone = bpe.exact(model, data=datasets[label]).summary()
        for title in ("map", "mean", "median", "sd"):
            assert (np.abs(fits.summary().loc[label, title] - alone[title]) < 1e-4 * alone["sd"]).all()


def test_bad_data_sets_do_not_stop_the_rest():
    datasets = {
        "a": [1, 2],
        "negative": [1, -2],
        "gap": [4, np.nan],
        "half": [0.5, 1],
        "text": ["x", 1],
        "z": [3, 3],
        "empty": [],
    }
    fits = bpe.fit_many(catalogue.builder("gamma_poisson")(), {label: {"y": y} for label, y in datasets.items()})
    np.testing.assert_allclose(fits.mean()["rate"], [5 / 3, np.nan, 3, np.nan, np.nan, 8 / 3, 2])
    assert (
        list(fits.reasons) == ["negative", "half", "text"]
        and "y[1] is -2" in fits.summary().loc[("negative", "rate"), "reason"]
    )


def test_a_function_builds_each_model():
    datasets = {"a": {"time": [100.0, 900.0], "failed": [1, 0]}, "b": {"time": [50.0], "failed": [1]}}
    assert bpe.fit_many(catalogue.builder("censored_lifetimes"), datasets).mean()["mtbf"].values == pytest.approx(
        [2000, 1525]
    )


def test_sampled_results_do_not_depend_on_order_or_company(serial):
    model, datasets = sampled()
    few = {label: datasets[label] for label in ("site 9", "site 2")}
    assert bpe.fit_many(model, few, seed=1, draws=200).summary().equals(serial.summary().loc[list(few)])
    alone, ours = bpe.fit(model, data=few["site 9"], seed=2).summary(), serial.summary().loc["site 9"]
    assert (serial.method == "nuts").all() and (
        np.abs(ours["mean"] - alone["mean"]) < ERRORS * np.hypot(ours["mean_error"], alone["mean_error"])
    ).all()


def test_a_process_pool(serial):
    model, datasets = sampled()
    few = dict(list(datasets.items())[:4])
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert (
            bpe.fit_many(model, few, seed=1, draws=200, executor=pool).summary().equals(serial.summary().loc[list(few)])
        )


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker(serial, tmp_path):
    killed = []

    def kill_in_mid_run():
        while not len(list(tmp_path.glob("task-*"))) >= 5:
            time.sleep(0.01)
        os.kill(pid, signal.SIGKILL)
        killed.append(len(list(tmp_path.glob("task-*"))))

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
        ) as cluster,
        Client(cluster) as client,
    ):
        pid = next(iter(client.run(os.getpid).values()))
        threading.Thread(target=kill_in_mid_run, daemon=True).start()
        fits = bpe.fit_many(*sampled(), seed=1, draws=200, executor=client, checkpoint=tmp_path, progress=False)
        assert killed[0] < 60 and fits.summary().equals(serial.summary())
        options = {"simulations": 6, "seed": 1, "progress": False}
        assert bpe.calibrate(sampled()[0], executor=client, **options).ranks.equals(
            bpe.calibrate(sampled()[0], **options).ranks
        )


def test_a_killed_run_resumes(serial, tmp_path):
    code = (
        SAMPLED + f"import bayespe; bayespe.fit_many(model, datasets, seed=1, draws=200, checkpoint={str(tmp_path)!r})"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while len(list(tmp_path.glob("task-*"))) < 10 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    damaged, *done = sorted(tmp_path.glob("task-*"))
    damaged.write_bytes(b"half")
    stamps = [path.stat().st_mtime_ns for path in done]
    model, datasets = sampled()
    assert 9 <= len(done) < 59 and bpe.fit_many(
        model, datasets, draws=200, checkpoint=tmp_path, progress=False
    ).summary().equals(serial.summary())
    assert stamps == [path.stat().st_mtime_ns for path in done]
    other = build(lambda: pm.Logistic("y", pm.Normal("x", 0, 2, shape=3).sum(), pm.LogNormal("s"), observed=[0.0, 1.0]))
    for arguments, word in (((other, datasets), "model"), ((model, datasets | {"site 0": {"y": [0, 0, 0]}}), "data")):
        with pytest.raises(bpe.InputError, match=f"other {word}"):
            bpe.fit_many(*arguments, draws=200, checkpoint=tmp_path)
