import gzip

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advattack import AdvattackError
from advattack.data import table_files
from advattack.data.table import load_table
from advattack.data.table_cells import type_columns
from advattack.data.tables import CustomTable


@pytest.fixture
def load(tmp_path):
    def load_text(text, name="table.csv", label="fraud", **settings):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_table(CustomTable(path=path, label=label, **settings))

    return load_text


def insert_line(text, number, line):
    lines = text.splitlines()
    return "\n".join([*lines[:number], line, *lines[number:]]) + "\n"


SAVED_AS = {
    "clean": lambda f: f.to_csv(index=False),
    "semicolons": lambda f: f.to_csv(index=False, sep=";"),
    "tabs and CRLF": lambda f: f.to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "byte-order mark": lambda f: "\ufeff" + f.to_csv(index=False),
    "decimal commas": lambda f: f.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda f: f.to_csv(index=False, decimal=","),
    "blank rows": lambda f: insert_line(
        insert_line(insert_line(f.to_csv(index=False), 3, ""), 6, ",,,,,,"), 9, "  "
    ),
    "title": lambda f: "Applications, March\n\n" + f.to_csv(index=False),
    "padded title": lambda f: "Applications;;;;;;\n;;;;;;\n" + f.to_csv(index=False, sep=";", decimal=","),
    "title above decimal commas": lambda f: "Applications\n" + f.to_csv(index=False, sep=";", decimal=","),
    "mixed line ends": lambda f: (
        f[:20].to_csv(index=False) + f[20:].to_csv(index=False, header=False, lineterminator="\r\n")
    ),
    "spaces": lambda f: f.to_csv(index=False).replace(",", ", "),
    "trailing separator": lambda f: f.to_csv(index=False).replace("\n", ",\n"),
    "upper-case label": lambda f: f.rename(columns={"fraud": "FRAUD"}).to_csv(index=False),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_csv_variants_load_identically(load, make_frame, form):
    frame = make_frame(60)
    table = load(SAVED_AS[form](frame))
    expected = frame.drop(columns="fraud")
    pd.testing.assert_frame_equal(table.features.astype({"device": expected.device.dtype}), expected)
    assert table.labels.codes.tolist() == frame.fraud.tolist()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('x,fraud\n"1,234",0\n"2,500",1\n', "'1,234'.*dataset.decimal"),
        ("x;fraud\n1.234;0\n2.500;1\n", "'1.234'.*dataset.decimal"),
        ("x;y;fraud\n1.5;2,5;0\n2.5;3,5;1\n", "Column y .*'2,5'"),
        ("x,fraud\n1,0\n2,1\nabout 3,1\n", "data row 3 has 'about 3'"),
        ("x,fraud\n1.5,0\n2,1\ninf,1\n", "data row 3 has 'inf'"),
        ("x,fraud\n$1,0\n$2,1\n", r"'\$1'"),
        ("fraud,x,y\n0,1,2\n1,2\n1,2,3\n", "Data row 2 .* header's 3 cells"),
        ("fraud,x,y\n0,1,2\n1,2,3,4\n1,2,3\n", "Data row 2 .* header's 3 cells"),
        ("x,x,fraud\n1,2,0\n", "'x' twice"),
        ("1,2,0\n3,4,1\n", "no column names"),
        ("x,fraud\n", "empty"),
        ("", "empty"),
        ("x,frauds\n1,0\n2,1\n", "Did you mean frauds"),
        ("x,fraud\n1,0\n2,\n3,1\n", "empty in 1 rows, first in data row 2"),
        ("x,fraud\n" + "".join(f"1,{n}\n" for n in range(101)), "101 values"),
        ("x,fraud\n" + "-,0\n" * 9 + "1.5,1\n2.5,1\n", "row 1 has '-'.*dataset.missing"),
        ("x,fraud\n1,0\n2,1\n".encode("utf-16"), "not utf-8 text. Set dataset.encoding"),
        ("x,fraud\n1,good\n2,bad\n", "dataset.positive"),
        ("x,fraud\nKöln,0\nUlm,1\n".encode("latin-1"), "dataset.encoding"),
    ],
)
def test_ambiguous_file_is_rejected_with_cause(load, text, cause):
    with pytest.raises(AdvattackError, match=cause):
        load(text)


def test_suggested_settings_resolve_errors(load):
    text = "x;fraud\n1.234;0\n2.500;1\n"
    assert load(text, decimal="comma").features.x.tolist() == [1234, 2500]
    assert load(text, decimal="point").features.x.tolist() == [1.234, 2.5]
    text = "x,fraud\n1,0\n2,1\n3+,1\n"
    assert load(text, columns={"x": {"type": "category"}}).features.x.tolist() == ["1", "2", "3+"]
    assert load(text, missing="3+").features.x.isna().tolist() == [False, False, True]
    assert load("x,fraud\nKöln,0\nUlm,1\n".encode("latin-1"), encoding="latin-1").features.x[0] == "Köln"


def test_cell_values_are_preserved(load):
    features = load('zip,n,note,sum,fraud\n00123,NA,"a\nb","1,200.5",0\n45678,4,NA,7,1\n').features
    assert features.zip.tolist() == ["00123", "45678"]
    assert features.n.tolist() == pytest.approx([np.nan, 4], nan_ok=True)
    assert features.note.tolist() == ["a\nb", "NA"]
    assert features["sum"].tolist() == [1200.5, 7]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32", "gb18030"])
def test_any_codec_can_be_named(load, encoding):
    cities = ["Zürich €", "L\N{RIGHT SINGLE QUOTATION MARK}Aquila"]
    text = "city,fraud\r\n{},0\r\n{},1\r\n".format(*cities)
    assert load(text.encode(encoding), encoding=encoding).features.city.tolist() == cities
    with pytest.raises(ValueError, match="text codecs"):
        load(text, encoding="ansi-ish")


def test_only_double_quotes_quote_however_late_they_come(load):
    names = load("x,name,fraud\n1,a,0\n2,'t Hooft,0\n3,Bakers',1\n4,b,1\n").features.name
    assert names.tolist() == ["a", "'t Hooft", "Bakers'", "b"]
    names = load("name,fraud\n" + "a,0\n" * 40_000 + '"b, ""c""",1\n').features.name
    assert names.iloc[-1] == 'b, "c"' and len(names) == 40_001


def test_compressed_file_is_read_and_limited(load, monkeypatch):
    packed = gzip.compress(b"x,fraud\n" + b"1,0\n2,1\n" * 500)
    assert load(packed, "t.csv.gz").features.x.sum() == 1500
    monkeypatch.setattr(table_files, "MAX_CSV_BYTES", 1000)
    with pytest.raises(AdvattackError, match="over the limit"):
        load(packed, "t.csv.gz")


def test_workbook_gives_the_same_table(load, make_frame, tmp_path):
    frame = make_frame(60).assign(zip="00123", day=pd.date_range("2024-01-01", periods=60))
    frame.loc[3, "amount"] = np.nan
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Read me": ["first"]}).to_excel(book, sheet_name="Notes", index=False)
        frame.to_excel(book, sheet_name="Rows", index=False, startrow=2, startcol=1)
        book.sheets["Rows"]["A1"] = "Applications, March"
        frame.rename(columns={"fraud": "old"}).to_excel(book, sheet_name="Old", index=False)
    for sheet, decimal in ((None, None), ("Rows", "comma")):
        table = load_table(CustomTable(path=path, label="fraud", sheet=sheet, decimal=decimal))
        pd.testing.assert_frame_equal(table.features, load(frame.to_csv(index=False)).features)
    for sheet, cause in ((None, "dataset.sheet to one of: Rows, Old"), ("Row", "Did you mean Rows")):
        with pytest.raises(AdvattackError, match=cause):
            load_table(CustomTable(path=path, label="verified", sheet=sheet))
    with pytest.raises(AdvattackError, match="as a workbook"):
        load("x,fraud\n1,0\n", "renamed.xlsx")


def test_spellings_of_a_label_are_one_class(load):
    labels = load("x,fraud\n1,No\n2,yes\n3,Yes\n4,YES\n5,yes\n6,no.\n7,No\n").labels
    assert labels.classes == ("No", "yes") and labels.codes.tolist() == [0, 1, 1, 1, 1, 0, 0]
    assert "'YES' as 'yes'" in labels.notes[0]
    assert load("x,fraud\n1,a\n2,A\n3,b\n4,c\n").labels.classes == ("A", "a", "b", "c")


def test_path_is_neither_a_pattern_nor_a_partition(load):
    load("x,fraud\n9,0\n9,1\n", "k=v/t1.csv")
    assert load("x,fraud\n1,0\n2,1\n", "k=v/t[1].csv").features.to_dict("list") == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("labels", "settings", "expected"),
    [
        ("no yes yes", {}, "yes"),
        ("ok ok bad", {}, "bad"),
        ("-1 1 1", {}, 1),
        ("a b b", {"positive": "b"}, "b"),
    ],
)
def test_positive_class_inference(load, labels, settings, expected):
    table = load("x,fraud\n" + "".join(f"1,{label}\n" for label in labels.split()), **settings)
    assert table.labels.classes[1] == expected
    assert table.labels.codes.tolist() == [label == str(expected) for label in labels.split()]


def test_size_limits(load, monkeypatch):
    with pytest.raises(AdvattackError, match="1,000 columns"):
        load_table(CustomTable(frame=pd.DataFrame(np.zeros((2, 1001))), label="0"))
    monkeypatch.setattr(table_files, "MAX_CSV_BYTES", 5)
    with pytest.raises(AdvattackError, match="over the limit"):
        load("x,fraud\n1,0\n")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=20), st.sampled_from(".,"))
def test_numbers_round_trip(numbers, mark):
    numbers = [*numbers, 0.5]
    cells = pa.chunked_array([[repr(number).replace(".", mark) for number in numbers]])
    assert type_columns({"x": cells}, None, None, (), {}).x.tolist() == numbers


def format_addresses(separator):
    """Return a table in which each data row has more commas than separators."""
    rows = [[str(index), f"{index}, Mill Lane, Hull, HU1, UK", str(index % 2)] for index in range(40)]
    return "".join(separator.join(row) + "\n" for row in [["age", "address", "fraud"], *rows])


@pytest.mark.parametrize("title", ["", "Applications, March\n"])
@pytest.mark.parametrize(
    ("separator", "name"), [("\t", "t.tsv"), ("\t", "t.txt"), (";", "t.csv"), ("|", "t.csv")]
)
def test_commas_in_text_cells_are_not_the_separator(load, title, separator, name):
    features = load(title + format_addresses(separator), name).features
    assert features.iloc[7].to_dict() == {"age": 7, "address": "7, Mill Lane, Hull, HU1, UK"}


def test_extension_or_setting_resolves_an_ambiguous_header(load):
    title = "Fraud, March\n"
    compressed = gzip.compress((title + format_addresses("\t")).encode())
    assert list(load(compressed, "t.TSV.gz").features) == ["age", "address"]
    assert list(load(title + format_addresses(";"), separator="semicolon").features) == ["age", "address"]
    assert load("x fraud\n1,5 0\n2,5 1\n", separator="space").features.x.tolist() == [1.5, 2.5]
    assert load("x,fraud\n1,0\n2,1\n", "misnamed.tsv").features.x.tolist() == [1, 2]
    with pytest.raises(AdvattackError, match=r"dataset\.separator"):
        load(format_addresses("\t"), separator="pipe")


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!", "#VALUE!"])
def test_workbook_error_cells_are_read_as_in_csv(tmp_path, error):
    workbook = openpyxl.Workbook()
    for row in [
        ["x", "city", "fraud"],
        [1.5, "Ulm", 0],
        [error, error, 1],
        ["#N/A", "Ulm", 0],
        [2, "Ulm", 1],
    ]:
        workbook.active.append(row)
    assert workbook.active["A3"].data_type == "e"
    workbook.save(path := tmp_path / "book.xlsx")
    with pytest.raises(AdvattackError, match=f"data row 2 has '{error}'.*dataset.missing"):
        load_table(CustomTable(path=path, label="fraud"))
    features = load_table(CustomTable(path=path, label="fraud", missing=["#N/A", error])).features
    assert features.x.isna().tolist() == [False, True, True, False]
    assert features.city[1] == error
