"""``fit_many`` fits the data that it was given, and resumes only the model that it began."""

import json
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from oracles import build
from pytensor.compile.builders import OpFromGraph
from scipy import special

import bayespe as bpe
from bayespe import catalogue
from bayespe.pipeline.batches import worker
from bayespe.pipeline.batches.fingerprint import fingerprint
from bayespe.validation.samplers import adapter


def shop(sales=(0,), visits=(100,)):
    return build(lambda: pm.Binomial("sales", pm.Data("visits", list(visits)), pm.Beta("p", 1, 1), observed=sales))


@pytest.mark.parametrize("model", [shop(), shop], ids=["model", "builder"])
def test_a_placeholder_is_never_fitted(model):
    with pytest.raises(bpe.BayespeError, match="no data for 'sales'"):
        bpe.fit_many(model, pd.DataFrame({"shop": ["a"], "sold": [9], "visits": [10]}), by="shop")
    fits = bpe.fit_many(model, {"a": {"visits": [10]}, "b": {"visits": [10], "sales": [8]}, "c": {}})
    np.testing.assert_allclose(fits.mean()["p"], [np.nan, 9 / 12, np.nan])
    assert "no data for 'sales'" in fits.reasons["a"]


def test_observations_are_shared_only_on_request():
    def declare():
        rate = pm.Gamma("rate", 1, 1)
        pm.Poisson("earlier", rate, observed=[4, 5])
        pm.Poisson("y", rate, observed=pm.Data("counts", [0]))

    with pytest.raises(bpe.InputError, match="'earlier': None"):
        bpe.fit_many(build(declare), [{"counts": [2]}])
    assert bpe.fit_many(build(declare), [{"counts": [2]}], columns={"earlier": None}).mean()["rate"] == pytest.approx(3)


@pytest.mark.parametrize(("columns", "mean"), [({"n": [9]}, 10 / 102), ({"N": [20], " n": [9]}, 10 / 22)])
def test_an_exact_name_beats_one_in_another_case(columns, mean):
    model = build(lambda: pm.Binomial("n", pm.Data("N", [100]), pm.Beta("p", 1, 1), observed=[0]))
    assert bpe.fit_many(model, pd.DataFrame({"g": 0, **columns}), by="g").mean()["p"] == pytest.approx(mean)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Sales": [1], "SALES": [2]}, "2 columns named 'sales'"),
        ({"sales": pd.to_datetime(["1970-01-01"])}, "datetime"),
        ({"sales": [1 + 1j]}, "complex"),
    ],
)
def test_columns_that_cannot_be_used(columns, message):
    with pytest.raises(bpe.InputError, match=message):
        bpe.fit_many(shop(), pd.DataFrame({"g": 0, **columns}), by="g")


def test_each_bad_data_set_fails_alone():
    given = [[9], np.ma.array([9, 50], mask=[0, 1]), [1 + 1j], np.array([3], "datetime64[D]"), [[1], [1, 2]], [[1]]]
    datasets = [{"sales": sales} for sales in given] + [{"sales": [1, 2], "visits": [5, 5, 5]}] * 2
    np.testing.assert_allclose(bpe.fit_many(shop(), datasets).mean()["p"], [10 / 102] * 2 + [np.nan] * 6)


def test_a_failing_builder_fails_its_data_set_alone(tmp_path):
    def builder(y, kind):
        return None if kind == 3 else catalogue.builder("gamma_poisson")(y, alpha={1: 2.0}[int(kind)], beta=1.0)

    datasets = {kind: {"y": [4], "kind": kind} for kind in (0, 1, 2, 3)}
    fits = bpe.fit_many(builder, datasets, checkpoint=tmp_path)
    np.testing.assert_allclose(fits.mean()["rate"], [np.nan, 3, np.nan, np.nan])
    assert "KeyError" in fits.reasons[0] and "must return" in fits.reasons[3]


def test_a_builders_labels_stay_with_their_numbers():
    def builder(group, y):
        return build(lambda: pm.Poisson("y", pm.Gamma("r", 1, 1, dims="g"), observed=y), coords={"g": group})

    fits = bpe.fit_many(builder, [{"group": list(group), "y": [1, 3]} for group in ("ab", "ba", "ac")])
    np.testing.assert_allclose(fits.mean()["r"].sel(g="a"), [1, 2, np.nan])


def test_our_own_bugs_are_not_blamed_on_the_user(monkeypatch):
    def bug(*arguments):
        raise ValueError("ours")

    monkeypatch.setattr(worker, "run", bug)
    with pytest.raises(ValueError, match="ours"):
        bpe.fit_many(shop(), [{"sales": [1]}])
    monkeypatch.setattr(adapter, "arrange_for", bug)
    with pytest.raises(ValueError, match="ours"):
        bpe.check_sampler(lambda model: {}, models=["skewed"])


@pytest.mark.parametrize("result", [None, "text", [[1], [1, 2]], {"rate": 1}])
def test_a_sampler_that_returns_nonsense_fails(result):
    assert bpe.check_sampler(lambda logp, start: result, models=["skewed"]).verdict == "failed"


class Scaled(pt.Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def __init__(self, factor):
        self.factor = factor

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(self.factor * inputs[0])


def around(mean):
    return lambda k: pm.Normal("y", mean(pm.Normal("b"), k), 1, observed=[0.5])


def calling(function):
    return pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda b: np.asarray(function(b)))


def from_global(k):
    # ``asarray`` is only an attribute to the function, so the global of that name must not count.
    names = {"np": np, "K": np.array([k]), "asarray": uuid4().hex}
    exec("def helper(): return K[0]\ndef f(b): return np.asarray(b * helper())", names)
    return pytensor.wrap_py([pt.dscalar], [pt.dscalar])(names["f"])


#: Each declares two different models, for k = 1 and k = 2.
PAIRS = {
    "constant": around(lambda b, k: b * (1 + k * 1e-15)),
    "long constant": around(lambda b, k: b * pt.constant(np.arange(5000) == 2000 + k).dot(np.arange(5000))),
    "index": around(lambda b, k: (b * pt.arange(3))[k:].sum()),
    "axis": around(lambda b, k: (b * np.tri(2)).sum(k - 1)[0]),
    "name": lambda k: pm.Normal(f"b{k}"),
    "which data": around(lambda b, k: b * [pm.Data(name, [0.0]) for name in "uv"][k - 1]),
    "data that stay": around(lambda b, k: b * pm.Data("w", [float(k)])),
    "shared": around(lambda b, k: b * pytensor.shared(float(k))),
    "scan": around(
        lambda b, k: pytensor.scan(lambda x: x * (k + 0.5), outputs_info=b, n_steps=3, return_updates=False)[-1]
    ),
    "op from graph": around(lambda b, k: OpFromGraph([x := pt.dscalar()], [x + k])(b)),
    "function": around(lambda b, k: pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda b: np.asarray(b * k))(b)),
    "global": around(lambda b, k: from_global(k)(b)),
    "ufunc": around(lambda b, k: calling([special.erf, special.expit][k - 1])(b)),
    "table": around(lambda b, k: calling(lambda x, t=pd.DataFrame({"a": [k]}): x * t["a"][0])(b)),  # noqa: B008
    "op": around(lambda b, k: Scaled(k)(b)),
    "logp": lambda k: pm.CustomDist("y", pm.Normal("b"), logp=lambda y, b: -k * (y - b) ** 2, observed=[0.5]),
    "dist": lambda k: pm.CustomDist(
        "y", pm.Normal("b"), dist=lambda b, size: pm.Normal.dist(b, k, size=size), observed=[0.5]
    ),
    "truncated": lambda k: pm.Truncated("b", pm.Gamma.dist(k, 1), upper=3),
    "mixture": lambda k: pm.NormalMixture("b", [0.5, 0.5], [0, k], 1),
    "series": lambda k: pm.AR("b", [k / 4], init_dist=pm.Normal.dist(), steps=3),
    "cholesky": lambda k: pm.LKJCholeskyCov("b", n=2, eta=k, sd_dist=pm.Exponential.dist(1)),
    "transform": lambda k: pm.Normal("b", transform=pm.distributions.transforms.Interval(-k, 5)),
    "potential": lambda k: pm.Potential("c", -k * pm.Normal("b") ** 2),
    "deterministic": lambda k: pm.Deterministic("d", k + pm.Normal("b")),
    "role": lambda k: [pm.Potential, pm.Deterministic][k - 1]("d", -(pm.Normal("b") ** 2)),
}


def prints(k):
    return {name: fingerprint(build(lambda f=f: f(k)), ["y", "u", "v"]) for name, f in PAIRS.items()}


@pytest.mark.parametrize("name", PAIRS)
def test_a_fingerprint_tells_models_apart(name):
    first, again, other = (build(lambda k=k: PAIRS[name](k)) for k in (1, 1, 2))
    before = fingerprint(first, "uvy")
    assert before == fingerprint(again, "uvy") != fingerprint(other, "uvy")
    first.compile_logp(mode="FAST_COMPILE")(first.initial_point())
    assert before == fingerprint(first, "uvy")


def test_a_fingerprint_is_the_same_in_another_process():
    code = "import json, test_many_inputs; print(json.dumps(test_many_inputs.prints(1)))"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, check=True)
    assert json.loads(done.stdout) == prints(1)


def test_a_checkpoint_ignores_placeholders_but_not_what_reads_them(tmp_path):
    for model in (shop(), shop([3], [7])):
        found = bpe.fit_many(model, [{"sales": [8], "visits": [10]}], checkpoint=tmp_path / "a")
        assert found.mean()["p"] == pytest.approx(9 / 12)
    bpe.fit_many(shop(), [{"sales": [8]}], checkpoint=tmp_path / "b")
    with pytest.raises(bpe.InputError, match="other model"):
        bpe.fit_many(shop(visits=[50]), [{"sales": [8]}], checkpoint=tmp_path / "b")


def test_a_checkpoint_knows_each_model_of_a_builder(tmp_path):
    def fit(last):
        datasets = [{"sales": [1]}, {"sales": [2]}]
        return bpe.fit_many(lambda sales: shop(sales, [last if sales == 2 else 9]), datasets, checkpoint=tmp_path)

    assert fit(10).summary().equals(fit(10).summary())
    with pytest.raises(bpe.InputError, match="other model"):
        fit(20)


def test_a_checkpoint_in_the_first_format_is_refused_and_kept(tmp_path):
    files = {"checkpoint.json": json.dumps({"format": 1, "seed": 1}), "task-0000000.npz": "results"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(bpe.InputError, match="another version"):
        bpe.fit_many(shop(), [{"sales": [1]}], checkpoint=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
