"""Users' files give the numbers that they hold, or a message that says where they do not."""

import re
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pymc as pm
import pytest
from oracles import build

from bayespe.errors import InputError
from bayespe.model.read import read
from bayespe.readers.draw_files import read_draws
from bayespe.readers.table_files import read_table

Y = [1.234, 2.5, 3.126]


@pytest.fixture
def table(tmp_path):
    def table(content, name="d.csv", wanted=("y",), **options):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(str(tmp_path / name), lambda cell: cell.strip() in wanted, **options)

    return table


@pytest.mark.parametrize(
    "content",
    [
        'y,sizes\n1.234,"8,9"\n2.500,"10,11"\n3.126,"7,8"\n',
        "y;version\n1,234;1.2\n2,500;1.10\n3,126;2.0\n",
        "y\tsizes\n1.234\t8,9\n2.500\t1,2\n3.126\t7,8\n",
        "id;y;note\na;1,234;\nb;2,5;x, y\nc;3,126;\n",
        "y,\n1.234,n\n2.500,y\n3.126,n\n",
        'y,note\n1.234,"two\nlines"\n2.500,5" pipe\n3.126,\0a\n',
        f"y,note\n1.234,{'x' * 200_000}\n2.500,\n3.126,\n",
    ],
    ids=range(7),
)
def test_unused_columns_change_no_number(table, content):
    assert table(content).numbers("y").tolist() == [Y]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y;other\n1.234;0,5\n2.500;0,5\n", "row 2.*--decimal"),
        ("y\tother\n1,234\t0.5\n2,500\t0.5\n", "row 2.*--decimal"),
        ('y,note\n1,a\n2,"big\n3,b\n', 'row 3 has a "'),
        ("y,note\n1,a\n2,b\n2", "row 4 has one cell"),
        ("y\n1\n2\n\n12 kg\n", "row 5.*not a number"),
        ("y\n1\n2\n\n#DIV/0!\n", "row 5.*not a number"),
        ("y\n1\n2\nabout 3\n", "row 4.*not a number"),
        ("y\n\uff11\n2\n", "row 2.*not a number"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
    ],
)
def test_doubt_is_refused(table, content, message):
    with pytest.raises(InputError, match=message):
        table(content).numbers("y")


@pytest.mark.parametrize(
    "last", ["\x1a", "\x1a\n", "Source: a survey\n", "(3 rows)", "3 rows\n", "\nNotes,\nSee over,\n"]
)
@pytest.mark.parametrize(
    "rows", ["id,y\na,1.234\nb,2.5\nc,3.126\n", "y,id\n1.234,a\n2.5,b\n3.126,c\n"], ids=["2nd", "1st"]
)
def test_a_stray_last_line_is_no_row(table, rows, last):
    found = table(rows + last)
    assert found.numbers("y").tolist() == [Y]
    assert found.notes or last == "\x1a"


def test_short_rows_are_still_rows(table):
    assert table("y,note\n1.234,a\n2.5\n3.126").numbers("y").tolist() == [Y]
    np.testing.assert_equal(table("id,y\na,1\nb,\n").numbers("y"), [[1, np.nan]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["\u00bd", "\u00d7", "1°C", "é", "€", "Größe"])
def test_text_is_read_as_written(table, word, encoding):
    found = table(f"{word},y\n{word},2\n".encode(encoding))
    assert found.headers == [word, "y"] and found.text(word).tolist() == [word]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        sheet.sheet_state = name if name in ("hidden", "veryHidden") else "visible"
    book.active = len(sheets) - 1
    book.save(path)


@pytest.mark.filterwarnings("error")
def test_workbooks(table, tmp_path):
    old, new = [["y"], [999]], [["y", "other"], [1.234, "#REF!"], ["2,5", 1], [3.126, 1], ["#N/A", 1]]
    workbook(tmp_path / "d.xlsx", hidden=old, veryHidden=old, new=new, wider=[["y", "a", "b"], [7, 7, 7]])
    np.testing.assert_equal(table(None, "d.xlsx").numbers("y"), [[*Y, np.nan]])
    assert table(None, "d.xlsx", sheet="Hidden").numbers("y") == 999
    with pytest.raises(InputError, match=r"row 2, column 'other': '#REF!' is not a number"):
        table(None, "d.xlsx").numbers("other")
    with pytest.raises(InputError, match="hidden, veryHidden, new"):
        table(None, "d.xlsx", sheet="none")


@pytest.mark.parametrize("name", ["d.xlsx", "d.xls", "d.ods", "d.parquet"])
def test_damaged_files(table, name):
    with pytest.raises(InputError, match="cannot be read"):
        table("y\n1\n", name)


@pytest.mark.parametrize(
    "values", [[Decimal("1.234"), Decimal("2.500"), Decimal("3.126")], pd.Categorical(Y), pd.array(Y, "Float64"), Y]
)
def test_typed_numbers_are_not_parsed_again(table, tmp_path, values):
    pd.DataFrame({"y": values, "lists": [[1, 2], [], None]}).to_parquet(tmp_path / "d.parquet")
    found = table(None, "d.parquet", decimal=",")
    found.refuse_totals(["y"])
    assert found.numbers("y").tolist() == [Y]


BINOMIAL = """
import pymc as pm
def model(n=0, N=100):
    with pm.Model() as m:
        pm.Binomial('n', N, pm.Beta('p', 1, 1), observed=n)
    return m
"""


def test_columns_go_to_the_argument_with_their_exact_name(run):
    for content, mean in (("n\n9\n", 10 / 102), ("N,n\n20,9\n", 10 / 22)):
        found = run("exact m.py d.csv --json", m_py=BINOMIAL, d_csv=content)
        assert found["estimates"]["p"]["mean"] == pytest.approx(mean)


@pytest.mark.parametrize("by", ["", "--by g"])
def test_a_default_is_not_fitted_in_place_of_a_column(run, by):
    content = "g,N,sold\n" + "".join(f"{i % 2},{20 + i},3\n" for i in range(8))
    source = BINOMIAL.replace("'n', N,", "'n', np.sum(N),") + "import numpy as np"
    assert "needs 'n'" in run(f"exact m.py d.csv {by}", 2, m_py=source, d_csv=content)


def test_groups_share_observations_that_the_model_file_holds(run):
    source = """
import pymc as pm
def model(y):
    with pm.Model() as m:
        rate = pm.Gamma('rate', 1, 1)
        pm.Poisson('earlier', rate, observed=[4, 5])
        pm.Poisson('y', rate, observed=y)
    return m
"""
    content = "status,y\n" + "".join(f"{i % 2},{i}\n" for i in range(8))
    rows = run("exact m.py d.csv --by status --json --csv o.csv", m_py=source, d_csv=content)["estimates"]
    assert {row["status_"]: row["mean"] for row in rows} == pytest.approx({"0": 22 / 7, "1": 26 / 7})


@pytest.fixture
def draws(tmp_path):
    def draws(header, declare, last="", **coords):
        """The draws of each column are its place."""
        row = ",".join(map(str, range(len(header))))
        (path := tmp_path / "chain.csv").write_text("\n".join(["# model = m", ",".join(header), *[row] * 5, last]))
        found = read_draws([str(path)], read(build(declare, coords=coords)), None, False)["posterior"]
        assert all(x.shape[:2] == (1, 5) for x in found.data_vars.values())
        return {name: x.values[0, 0].tolist() for name, x in found.data_vars.items()}

    return draws


@pytest.mark.parametrize(
    ("header", "places"),
    [
        ("lp__ a.1 a.2 a.3", [1, 2, 3]),
        ("lp__ a[1] a[2] a[3]", [1, 2, 3]),
        ("a.1 a.2 a.3", [0, 1, 2]),
        ("a[2] a[3] a[1]", [1, 2, 0]),
    ],
)
def test_stans_indices_are_positions_and_arvizs_are_labels(draws, header, places):
    assert draws(header.split(), lambda: pm.Normal("a", dims="g"), g=[3, 1, 2]) == {"a": places}


def test_stans_names_are_case_sensitive(draws):
    def declare():
        pm.Deterministic("MU", pm.Normal("mu") + pm.Normal("Mu") + pm.Normal("b.1"))

    assert draws(["lp__", "mu", "Mu", "MU", "b.1"], declare) == {"mu": 1, "Mu": 2, "b.1": 4}
    assert draws(["MU"], lambda: pm.Normal("mu")) == {"mu": 0}
    with pytest.raises(InputError, match="'Mu', which the model lacks"):
        draws(["lp__", "mu", "Mu"], lambda: pm.Normal("mu"))


def test_a_wide_file_that_was_cut_off(draws):
    header = ["lp__", *(f"Theta.{i + 1}.{j + 1}" for j in range(100) for i in range(200))]
    found = draws(header, lambda: pm.Normal("Theta", shape=(200, 100)), last="0,1,2.")
    assert found["Theta"] == np.arange(1, 20_001).reshape(100, 200).T.tolist()


def test_patterns_are_expanded(run):
    rng = np.random.default_rng(0)
    files = {f"chain-{i}_csv": "mu\n" + "\n".join(map(str, rng.normal(size=20))) for i in (1, 2)}
    both = run("validate normal_mean chain-1.csv chain-2.csv --json", 3, **files)
    assert run("validate normal_mean chain-*.csv --json", 3) == both
    assert re.search(r"no file run-\*", run("validate normal_mean run-*.csv", 2))
