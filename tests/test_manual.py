"""The manual's examples run, and print what it shows."""

import re
from pathlib import Path

import pytest

import bayespe as bpe

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)


def words(text):
    """Sampled digits differ between processors. Other tests check the numbers against mathematics."""
    return re.findall(r"[A-Za-z_]{2,}", text)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if EXAMPLE.search(page.read_text("utf-8"))])
def test_examples_print_what_the_page_shows(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in EXAMPLE.findall(PAGES[name].read_text("utf-8")):
        exec(code, names)
        assert words(capsys.readouterr().out) == words(shown)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    links = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[name].read_text("utf-8"))
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_the_api_page_has_every_public_name():
    page = PAGES["api.md"].read_text("utf-8")
    members = [name for name in vars(bpe.Posterior) if not name.startswith("_")]
    assert [name for name in [*bpe.__all__, *members] if not re.search(rf"`{name}\b", page)] == []
