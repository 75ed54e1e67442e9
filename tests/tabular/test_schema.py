import numpy as np
import pandas as pd
import pytest

from advattack import AdvattackError
from advattack.data.table import load_table
from advattack.data.tables import CustomTable
from advattack.tabular.leaks import score_columns
from advattack.tabular.row_schema import infer_schema
from advattack.tabular.sample import draw_split_sample


def load_schema(frame, **settings):
    table = load_table(CustomTable(frame=frame, label="fraud", **settings))
    return table, infer_schema(table)


def test_types_are_inferred_and_identifiers_ignored(make_frame):
    frame = make_frame().assign(
        number=np.arange(400), email=[f"{i}@x" for i in range(400)], day=pd.Timestamp(0), nothing=np.nan
    )
    types = {column.name: column.type for column in load_schema(frame)[1].columns}
    assert types == {"amount": "number", "age": "integer", "share": "number", "tier": "number"} | {
        "device": "category",
        "verified": "category",
    } | dict.fromkeys(["number", "email", "day", "nothing"], "ignore")


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT%H:%MZ"]
)
def test_text_dates_are_ignored(make_frame, form):
    days = pd.date_range("2024-01-01", periods=40).strftime(form).tolist()
    frame = make_frame().assign(day=days * 10, band=["1-5", "18-25"] * 200, month=["May", "June"] * 200)
    assert [column.name for column in load_schema(frame)[1].columns if column.type == "ignore"] == ["day"]
    assert load_schema(frame, columns={"day": {"type": "category"}})[1].columns[6].type == "category"


def test_identifier_may_repeat_and_a_quantity_may_be_sorted(make_frame):
    rng = np.random.default_rng(0)
    incomes = np.sort(rng.choice(90_000, 400, replace=False))
    frame = make_frame().assign(
        no=np.arange(400).clip(max=398), income=incomes, user_id=rng.choice(incomes, 400)
    )
    assert [column.name for column in load_schema(frame)[1].columns if column.type == "ignore"] == [
        "no",
        "user_id",
    ]


@pytest.mark.parametrize(
    "modification",
    [{"amount": -1.0}, {"amount": np.nan}, {"age": 30.5}, {"age": 90}, {"tier": 0.3}, {"device": "dos"}],
)
def test_one_bad_cell_makes_a_row_invalid(make_frame, modification):
    table, schema = load_schema(make_frame())
    assert schema.allows(table.features).all()
    assert not schema.allows(table.features.assign(**modification)).any()


def test_encoding_is_reversible_and_survives_unseen_categories(make_frame):
    frame = make_frame()
    frame.loc[:5, ["amount", "device"]] = np.nan
    table, schema = load_schema(frame)
    pd.testing.assert_frame_equal(
        schema.decode(schema.encode(table.features), table.features), table.features
    )
    assert (schema.encode(table.features.assign(device="dos"))[:, 4] == -1).all()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"age": {"min": 50, "max": 40}}, "no valid value"),
        ({"device": {"min": 1}}, "holds text"),
        ({"age": {"values": ["old"]}}, "must be numbers"),
        ({"device": {"direction": "up"}}, "no order"),
        ({"agee": {"min": 1}}, "Did you mean age"),
    ],
)
def test_impossible_rules_are_refused(make_frame, columns, cause):
    with pytest.raises(AdvattackError, match=cause):
        load_schema(make_frame(), columns=columns)


def test_infinite_and_mixed_cells_are_refused(make_frame):
    with pytest.raises(AdvattackError, match="amount holds inf"):
        load_schema(make_frame().assign(amount=np.inf))
    with pytest.raises(AdvattackError, match="age holds mixed"):
        load_schema(make_frame().assign(age=[1, "two"] * 200))


def test_sample_is_balanced_random_and_split(make_frame):
    table, _ = load_schema(make_frame(2000).assign(fraud=np.arange(2000) % 10 == 0))
    sample = draw_split_sample(table, 10_000, np.random.default_rng(0))
    assert pd.crosstab(sample.labels, sample.in_test).to_numpy().tolist() == [[160, 40], [160, 40]]
    assert sample.rows.index.is_unique
    assert (table.labels.codes[sample.rows.index] == sample.labels).all()
    assert sample.rows.index[sample.labels == 0].max() > 1800


def test_leak_check_flags_only_biased_sample(make_frame):
    frame = make_frame(3000).assign(month=np.random.default_rng(1).integers(8, size=3000))

    def score_sample(**settings):
        table, schema = load_schema(frame, **settings)
        return score_columns(draw_split_sample(table, 500, np.random.default_rng(0)), schema)

    assert max(score_sample().values()) < 0.8
    assert [name for name, score in score_sample(negatives_where={"month": 0}).items() if score > 0.85] == [
        "month"
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rules": ["device not in ['mac', 'Linux'] or age > 17"]}, "names 'Linux'.*Did you mean 'linux'"),
        ({"rules": ["not ('windows' == device and age < 18)"]}, "names 'windows'.*It has"),
        ({"rules": ["device >= 'Mac' or age > 17"]}, "names 'Mac'"),
        ({"rules": ["tier != 0.3 or age > 17"]}, "names 0.3, and column tier"),
        ({"rules": ["tier not in [0.1, -0.5] or age > 17"]}, "names -0.5"),
        ({"rules": ["device != 'Mac'"], "columns": {"device": {"type": "ignore"}}}, "names 'Mac'"),
        ({"columns": {"device": {"values": ["linux", "Mac"]}}}, "lists 'Mac'.*spells it 'mac'"),
        ({"columns": {"branch": {"values": [7]}}}, "lists '7'.*spells it '007'"),
        ({"negatives_where": {"device": ["mac", "linx"]}}, "'linx'.*Did you mean 'linux'"),
    ],
)
def test_value_that_the_table_lacks_is_named(make_frame, settings, cause):
    with pytest.raises(AdvattackError, match=cause):
        table, _ = load_schema(make_frame().assign(branch="007"), **settings)
        draw_split_sample(table, 100, 0)


def test_rule_may_name_bounds_and_declared_values(make_frame):
    frame = (
        make_frame().astype({"tier": "float32"}).assign(day=[f"2024-01-{1 + i % 28:02}" for i in range(400)])
    )
    rules = [
        "device != 'dos'",
        "tier == 0.1 or tier > 0.3",
        "amount != 0",
        "day > '2023'",
        "verified in [0, 1]",
    ]
    table, schema = load_schema(
        frame, rules=rules, columns={"device": {"values": ["linux", "mac", "NA", "dos"]}}
    )
    assert schema.allows(table.features).all()
    assert not schema.allows(table.features.assign(device="dos")).any()
