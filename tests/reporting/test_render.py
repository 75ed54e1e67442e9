"""Users' text stays text in every format."""

import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from latent.result_builder import create_random_runs, create_result

import advattack
from advattack.reporting.document import Table, format_percent
from advattack.reporting.render import latex, markdown
from advattack.spreadsheet import to_csv_bytes, write_csv

NAMES = ["<b>", "a_b%", "=1+1", r"$\frac{x$ & #", "[é猫]|~^", "*x*\n--"]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    runs, verdicts = create_random_runs(np.random.default_rng(3), classes=len(NAMES))
    for kind in ("ea", "mils"):
        create_result(root / kind, runs, verdicts, search=kind, names=NAMES)
    return advattack.analyze(root).parent


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.add(data)


def test_the_page_is_self_contained_and_names_are_text(output):
    page = Page((output / "report.html").read_text())
    assert set(NAMES) <= page.texts
    assert not {"b", "link"} & page.tags
    assert {re.split("[,?-]", address)[0] for address in page.addresses} == {
        "#section",
        "#failures",
        "data:image/png;base64",
    }


def test_csv_has_no_formula(output):
    assert list(pd.read_csv(output / "tables/table-01.csv").columns[1:4]) == ["<b>", "a_b%", "'=1+1"]
    for path in output.rglob("*.csv"):
        assert not [
            cell for row in csv.reader(io.StringIO(path.read_text())) for cell in row if cell[:1] == "="
        ]


def test_markdown_keeps_its_columns(output):
    header, rule, *_ = (
        line for line in (output / "tables/table-01.md").read_text().splitlines() if line[:1] == "|"
    )
    assert len(re.findall(r"(?<!\\)\|", header)) == rule.count("|")
    assert r"| \<b> | a_b% | =1+1 |" in header
    assert markdown.escape_text("_a_ *b* [c](d)") == r"\_a\_ \*b\* \[c\](d)"


def test_latex_compiles(output):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    tables = output / "tables"
    assert r"\textless{}b\textgreater{} & a\_b\% & =1+1" in (tables / "table-01.tex").read_text()
    long = Table("long", "δ ≥ 0 ± 1", pd.DataFrame({"name": NAMES * 10, "n": None}), "100% of it")
    with (tables / "table-01.tex").open("a") as file:
        file.write(latex.render_element(long))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    process = subprocess.run(command, cwd=tables, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Overfull \\hbox" not in process.stdout


def test_write_csv_leaves_numbers_and_the_frame_alone(tmp_path):
    frame = pd.DataFrame(
        {"@a": ["-1", "-x", " =y", None], "n": [-1.5, 2, 3, 4], "c": pd.Categorical(["+z"] * 4)}
    )
    before = frame.copy()
    write_csv(frame, tmp_path / "new" / "a.csv")
    lines = ["'@a,n,c", "-1,-1.5,'+z", "'-x,2.0,'+z", "' =y,3.0,'+z", ",4.0,'+z"]
    assert (tmp_path / "new/a.csv").read_text().splitlines() == lines
    pd.testing.assert_frame_equal(frame, before)


@given(st.text("=+-@\t\r\n ,\"'1a", min_size=1, max_size=6))
def test_any_text_reads_back_from_csv(text):
    _, (cell, _) = csv.reader(
        io.StringIO(to_csv_bytes(pd.DataFrame({"a": [text], "b": [1]})).decode(), newline="")
    )
    assert cell in (text, f"'{text}")
    assert cell.lstrip()[:1] not in tuple("=+-@") or re.fullmatch(r"[+-]1+", cell)


@pytest.mark.parametrize(
    ("fraction", "text"), [(0, "0.0%"), (1.234e-6, "0.00012%"), (0.9999, ">99.9%"), (1, "100.0%")]
)
def test_percent_is_not_rounded_to_0_or_100(fraction, text):
    assert format_percent(fraction) == text


def test_latex_quotes_open_and_close():
    assert latex.escape_text(""""Per second" isn't ('it')""") == "{``}Per second{''} isn't ({`}it')"
