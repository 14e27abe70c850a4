"""The command line, and the files that it reads and writes."""

import csv
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import LocalCluster
from scipy import stats

import bayespe as bpe
from bayespe.readers import table_files


def test_help_and_the_list_need_no_pymc():
    code = """
import sys
from bayespe.cli import main
try: main(['--help'])
except SystemExit: main(['models'])
assert not {'pymc', 'numpy'} & set(sys.modules)
"""
    assert (
        "normal_mean" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_fit_and_exact(run):
    assert "Validation passed" in run("fit normal_mean --seed 1")
    assert run("fit normal_mean --seed 1 --json") == run("fit normal_mean --seed 1 --json")
    assert run("exact normal_mean --set sigma=1 --set y=1,3 --json")["estimates"]["mu"]["mean"] == pytest.approx(
        8 / 3, rel=1e-15
    )


def test_json_is_strict_and_alone(run):
    source = """
import pymc as pm
print('hello')
def model():
    with pm.Model() as m:
        pm.Cauchy('c', 0, 1)
        pm.HalfCauchy('h', 1)
    return m
"""
    found = run("exact m.py --json", m_py=source)["estimates"]
    assert found["c"]["mean"] is None and found["h"]["mean"] == "inf" and "mean: infinite" in found["h"]["status"]


SAME = {
    "clean": "y\n1.5\n2.25\n1000.5\n",
    "semicolons": "id;y\na;1,5\nb;2,25\nc;1.000,5\n",
    "one column of decimal commas": "y\n1,5\n2,25\n1000,5\n",
    "tabs": "id\ty\na\t1.5\nb\t2.25\nc\t1,000.5\n",
    "Excel": '\ufeffWeights, spring\r\n\r\nnote, Y ,\r\ncafé,1.5,\r\n,,\r\n"a, b", 2.25,\r\nx,"1,000.5",\r\n\r\n',
    "Windows": "Größe;y\r\nÄ;1,5\r\né;2,25\r\nñ;1 000,5\r\n".encode("cp1252"),
    "UTF-16": "n\ty\r\né\t1.5\r\nb\t2.25\r\nc\t1000.5\r\n".encode("utf-16"),
    "empty cells": "id,y\na,1.5\nb,\nc,2.25\nd,NA\ne,1000.5\n",
}
MEAN = (4 + 4 * 1004.25) / 13


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(run, name):
    found = run("exact normal_mean d.csv --json", d_csv=SAME[name])
    assert found["estimates"]["mu"]["mean"] == pytest.approx(MEAN) and found["missing"] == {
        "y": 2 * (name == "empty cells")
    }


def test_workbooks_and_parquet(run):
    table = pd.DataFrame({"Weight": [1.5, 2.25, 1000.5], "note": ["a", None, "c"]})
    table.to_parquet("d.parquet")
    with pd.ExcelWriter("d.xlsx") as book:
        pd.DataFrame({"About": ["nothing"]}).to_excel(book, sheet_name="Notes")
        table.astype(object).replace(2.25, " 2.25").to_excel(book, sheet_name="Data", startrow=2, startcol=1)
    for name in ("d.parquet", "d.xlsx"):
        assert run(f"exact normal_mean {name} --column y=weight --json")["estimates"]["mu"]["mean"] == pytest.approx(
            MEAN
        )


def test_a_missing_covariate_drops_its_row(run):
    found = run("exact beta_binomial d.csv --json", d_csv="y,n\n1,10\n3,\n2,8\n")
    assert found["estimates"]["p"]["mean"] == pytest.approx(4 / 20) and "row 3" in found["notes"][1]


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        ("normal_mean", "a,y\n1,2\n\n1,12 kg\n", "row 4, column 'y': '12 kg' is not a number"),
        ("normal_mean", "a;y\n1;1.234\n2;2.500\n", "row 2, column 'y'.*--decimal"),
        ("normal_mean", "a,y\n1,2,5\n", "row 2 has more cells"),
        ("normal_mean", "a,y\nx,1\nz,2\nTotal,3\n", "row 4: 'Total'"),
        ("normal_mean", "a,weight\n1,2\n", "needs 'y'.*a, weight"),
        ("normal_mean", "y,y\n1,2\n", "2 columns named 'y'"),
        ("normal_mean", "", "empty"),
        ("normal_mean", "y\n", "no rows"),
        ("normal_mean", "y\n1\ninf\n", "row 3.*finite"),
        ("beta_binomial", "y\n1\n2\n3\n", "needs 'n'"),
        ("gamma_poisson", "y\n1\n2.5\n", "row 3, column 'y': 2.5 is not a whole number"),
        ("beta_binomial", "y,n\n1,3\n2,4.5\n", "row 3, column 'n'.* 4.5.*whole number"),
        ("beta_binomial", "y,n\n1,3\n5,4\n", "row 3.*outside the support"),
        ("normal_mean --set sd=1", "y\n1\n", "no argument 'sd'"),
        ("normal_mean --csv d.csv", "y\n1\n", "replace an input"),
        ("normal_man", "", "Did you mean normal_mean"),
        ("none.py", "", "no file"),
    ],
)
def test_bad_input(run, command, content, message):
    model, _, options = command.partition(" ")
    assert re.search(message, run(f"exact {model} d.csv {options}", 2, d_csv=content))


def test_errors_in_a_model_file(run):
    assert "m.py, line 2: NameError" in run("fit m.py", 2, m_py="def model():\n    return pm.Model()\n")
    assert "must return" in run("fit m.py", 2, m_py="def model():\n    pass\n")
    assert "function named 'model'" in run("fit m.py", 2, m_py="x = 1\n")
    assert "whole number" in run("exact gamma_poisson --set y=1,2.5", 2)


def test_limits(run, monkeypatch):
    monkeypatch.setattr(table_files, "LARGEST_FILE", 3)
    assert "limit" in run("exact normal_mean d.csv", 2, d_csv="y\n1\n2\n")
    assert "limit" in run("fit hundred_means --draws 100000000", 2)


def test_outputs_keep_text_as_text(run):
    run(
        "fit segments d.csv --seed 1 --report r.html --csv o.csv --save p.nc",
        d_csv="segment,y,n\n<script>alert(1)</script>,1,9\n$\\oops$,2,9\n",
    )
    with open("r.html", encoding="utf-8") as file:
        page = file.read()
    assert (
        "<script" not in page
        and "&lt;script&gt;" in page
        and page.count("data:image/png") == 2
        and "Seed 1" in page
        and "://" not in page
    )
    assert bpe.load("p.nc").mean()["p"].sizes == {"segment": 2}
    run("exact beta_binomial d.csv --by shop --csv o.csv", d_csv="shop,y,n\n=cmd(),1,9\n-5,2,9\n@a,2,9\n")
    with open("o.csv", encoding="utf-8-sig") as file:
        assert [row[0] for row in csv.reader(file)] == ["shop", "'=cmd()", "-5", "'@a"]


GROUPS = "shop,y,n\n" + "".join(f"{['007', '7', 'b'][i % 3]},{i % 4},{5 + i}\n" for i in range(12))


def test_by_group(run):
    rows = run("fit beta_binomial d.csv --by Shop --json", d_csv=GROUPS + "bad,9,2\n")["estimates"]
    assert [(row["Shop"], row["mean"]) for row in rows] == [
        ("007", 7 / 40),
        ("7", 7 / 44),
        ("b", 7 / 48),
        ("bad", None),
    ]


def test_by_group_when_the_model_computes_with_a_column(run):
    source = """
import pymc as pm
def model(y, n):
    with pm.Model() as m:
        pm.Poisson('y', pm.Gamma('rate', 1, 1) * n, observed=y)
    return m
"""
    assert [
        row["mean"] for row in run("exact m.py d.csv --by shop --json", d_csv=GROUPS, m_py=source)["estimates"]
    ] == pytest.approx([7 / 39, 7 / 43, 7 / 47])
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
    ) as cluster:
        assert run(f"exact m.py d.csv --by shop --json --scheduler {cluster.scheduler_address}")["estimates"][0][
            "mean"
        ] == pytest.approx(7 / 39)


def test_risk(run):
    found = run("risk beta_bernoulli --rule mle --at p=0.1:0.5:3 --plot r.png --json")
    assert found["risk"]["mle"] == pytest.approx([0.009, 0.021, 0.025])
    assert "bayes" in run("risk gamma_poisson") and "Bayes risk" in run("risk normal_mean --bayes --loss pinball:0.9")


def test_validate_reads_each_format(run):
    draws = stats.dirichlet([10, 5, 3, 2]).rvs((2, 1500), random_state=0)
    xr.DataTree.from_dict({"posterior": xr.Dataset({"p": (("chain", "draw", "k"), draws)})}).to_netcdf("d.nc")
    for number, chain in enumerate(draws):
        rows = "\n".join(",".join(map(str, [-1, *row])) for row in chain)
        with open(f"stan{number}.csv", "w") as file:
            file.write(
                f"# model = m\nlp__,p.1,p.2,p.3,p.4\n0,9,9,9,9\n# Adaptation terminated\n# Step size = 1\n{rows}\n# "
                "Elapsed\n"
            )
    plain = pd.DataFrame(draws.reshape(-1, 4), columns=[f"p[{i}]" for i in range(4)]).assign(
        chain=np.repeat([0, 1], 1500)
    )
    plain.to_csv("plain.csv", sep=";", decimal=",")
    results = [
        run(f"validate dirichlet_multinomial {files} --json") for files in ("d.nc", "stan0.csv stan1.csv", "plain.csv")
    ]
    assert results[0] == results[1] == results[2] and results[0]["verdict"] == "passed"
    assert "too" in run("validate dirichlet_multinomial d.nc --set y=5,4,2,1 --plot v.png", 1)
    plain.head(30).to_csv("short.csv")
    assert "inconclusive" in run("validate dirichlet_multinomial short.csv", 3)
    assert "'p'" in run("validate normal_mean plain.csv", 2)


def test_check(run):
    source = """
def sampler(logp, start, draws, rng):
    return start + rng.standard_normal((draws, len(start))) * 0
def wrong(dim, logp, draws, rng):
    return rng.standard_normal((draws, dim))
"""
    assert "inconclusive" in run("check s.py --only skewed --seed 1", 3, s_py=source)
    assert run("check s.py:wrong --only skewed --seed 1 --json", 1)["verdict"] == "failed"
    assert "no sampler named" in run("check gibbs", 2)
