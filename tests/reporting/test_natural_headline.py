"""The headline and ranking of natural runs count confirmed failures, and only shrinking yields a cause."""

import shutil
from pathlib import Path

import pytest
import toy_models

import advattack
from advattack.natural.report import build_report
from advattack.reporting.document import Table
from advattack.validation import embeddings

FIXTURES = Path(__file__).parents[1] / "fixtures/format1/natural"


def copy_audited_run(directory, **summary_overrides):
    """54 images, of which 41 are correctly classified, 40 fail, and 33 failures are confirmed."""
    result = advattack.load(shutil.copytree(FIXTURES / "audited", directory))
    result.write_summary(result.summary | summary_overrides)
    return result


def test_confirmed_count_leads_the_headline(tmp_path):
    headline = copy_audited_run(tmp_path / "run").format_summary().splitlines()[0]
    assert headline.startswith("Of 41 ") and ", 33 have a confirmed failure" in headline
    assert "rejects 7 more" in headline
    assert headline.endswith(f"from {41 / 54:.1%} to {(41 - 33) / 54:.1%}.")


def test_runs_are_ranked_by_confirmed_failures_if_all_are_audited(tmp_path):
    many_rejected = copy_audited_run(tmp_path / "many_rejected", confirmed=9)
    few_failures = copy_audited_run(tmp_path / "few_failures", misclassified=33, attacked_accuracy=8 / 54)
    ranking = build_report([few_failures, many_rejected]).sections[0].elements[0].frame
    assert ranking["Run"].tolist() == ["many_rejected", "few_failures"]
    assert ranking["Confirmed accuracy"].tolist() == pytest.approx([32 / 54, 8 / 54])

    few_failures.write_summary(few_failures.summary | {"confirmed": None, "audit": None})
    report = build_report([many_rejected, few_failures])
    ranking = report.sections[0].elements[0].frame
    assert ranking["Run"].tolist() == ["few_failures", "many_rejected"]
    assert "Confirmed accuracy" not in ranking and report.headline.startswith("Before the audit")


@pytest.mark.parametrize("shrink", ["false", "4"])
def test_causes_require_shrinking(tmp_path, monkeypatch, no_report, shrink):
    monkeypatch.setattr(embeddings, "load_embedder", lambda *_: toy_models.embed_images)
    result = advattack.run(
        *("space=natural", "images=6", "control=0", "survey=0", f"search.shrink={shrink}"),
        dataset={"kind": "images", "path": FIXTURES / "images"},
        classifier=toy_models.function,
        output=tmp_path,
    )
    index, has_causes = result.failures().index, shrink != "false"
    table_names = {
        element.name for element in build_report([result]).iter_named_elements() if isinstance(element, Table)
    }
    assert len(index) > 0
    assert index["kind"].notna().any() == bool(result.summary["kinds"]) == has_causes
    assert ("in the median failure" in result.format_summary()) == ("kinds" in table_names) == has_causes
