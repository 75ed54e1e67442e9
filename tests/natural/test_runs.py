import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from snapshots import snapshot_directory
from torchvision import transforms

import advattack
from advattack import AdvattackError
from advattack.data import image_directory as image_reader
from advattack.latent.searches.base import Search, SearchOptions
from advattack.natural import work_unit
from advattack.settings import settings

RESIZE_CROP = {"resize": 20, "crop": 16, "interpolation": "bilinear"}
QUICK = ("survey=0", "control=0", "search.shrink=false")


def classify_brightness(images):
    """Class 1 is `light`."""
    lightness = 30 * (images.mean((1, 2, 3)) - 0.5)
    return np.stack([-lightness, lightness], 1)


def run_natural(image_directory, output, *overrides, function=classify_brightness, model=None, **keywords):
    classifier = {"kind": "live", "model": function, **RESIZE_CROP, **(model or {})}
    dataset = {"kind": "images", "path": image_directory}
    return advattack.run(
        "space=natural", *overrides, dataset=dataset, classifier=classifier, output=output, **keywords
    )


def predict_file(file):
    image = transforms.CenterCrop(16)(transforms.Resize(20)(Image.open(file)))
    return classify_brightness(transforms.ToTensor()(image)[None].numpy()).argmax()


def test_failures_are_found_shrunk_audited_reported_and_exported(image_directory, tmp_path, texture_embedder):
    batch_sizes = []
    result = run_natural(
        image_directory,
        tmp_path / "run",
        "survey=6",
        function=lambda x: batch_sizes.append(len(x)) or classify_brightness(x),
    )
    summary, rows = result.summary, result.read("photos")
    assert sum(batch_sizes) == summary["queries"] + summary["shrink_queries"] + summary["outside_budget"]
    assert (summary["images"], summary["clean_accuracy"]) == (60, pytest.approx(58 / 60))
    assert summary["attacked_accuracy"] == pytest.approx((58 - summary["misclassified"]) / 60)
    assert summary["misclassified"] > 50
    assert summary["median_changes"] == 1
    assert max(summary["kinds"], key=summary["kinds"].get) == "exposure"
    control = summary["random_control"]
    assert control["misclassified"] < control["misclassified_by_search"]
    assert not rows["failed"][~rows["right"]].any()
    assert rows["queries"].max() <= 20
    assert rows["shrink_queries"].max() <= 60

    searched = result.evaluations().query("stage == 'search'")
    wrong = searched["predicted"] != searched["label"]
    assert wrong.groupby(searched["image"]).sum().max() == 1  # it stops at the first failure
    assert len(searched) == summary["queries"]

    count = advattack.export(result, to=tmp_path / "out")
    index = pd.read_csv(tmp_path / "out" / "index.csv")
    assert count == len(index) == summary["confirmed"] > 40
    assert (index["margin"] <= -0.1).mean() > 0.95
    for row in index.itertuples():
        assert predict_file(image_directory / row.source) == row.label != row.predicted
        assert predict_file(tmp_path / "out" / row.file) == row.predicted
    assert {Image.open(tmp_path / "out" / file).size for file in index["file"]} == {
        (30, 20),
        (20, 26),
        (20, 20),
    }
    again = advattack.reproduce(result, row.source, **json.loads(row.changes))
    assert np.array_equal(again, Image.open(tmp_path / "out" / row.file))

    page = (result.path / "report.html").read_text()
    for expected in (
        "Weakest classes",
        "Failure modes",
        "against strength",
        "perturbation alone",
        "Perturbed",
    ):
        assert expected in page


def test_interrupted_or_split_run_stores_the_same_rows(image_directory, tmp_path, monkeypatch, no_report):
    overrides = ("survey=2", "search.shrink=8", "audit=false", "seeds=2")
    uninterrupted = run_natural(image_directory, tmp_path / "whole", *overrides, "workers=1")
    run_natural(image_directory, tmp_path / "split", *overrides, "blocks=[3]", "shared=true")

    def interrupt_second_unit(config, unit, *rest):
        if unit == 1:
            raise KeyboardInterrupt
        work_unit.run_work_unit(config, unit, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("advattack.natural.runner.run_work_unit", interrupt_second_unit)
        run_natural(image_directory, tmp_path / "split", *overrides)
    assert "Only" in advattack.load(tmp_path / "split").format_summary()
    split = run_natural(image_directory, tmp_path / "split", *overrides, "workers=3")
    for table in ("evaluations", "photos", "survey"):
        pd.testing.assert_frame_equal(uninterrupted.read(table), split.read(table))
    first, second = (rows["changes"].tolist() for _, rows in uninterrupted.read("photos").groupby("seed"))
    assert first != second


@settings
class Darken(SearchOptions):
    kind = "darken"

    def start(self, task):
        search = Search()
        search.ask = lambda: np.full((2, task.latent_dim), -9, np.float32)
        return search


@pytest.mark.parametrize("search", ["random", "ea", "mils", Darken()], ids=str)
def test_any_search_runs_on_real_images(image_directory, tmp_path, search, no_report):
    result = run_natural(
        image_directory, tmp_path, "images=20", "space.changes=[exposure,hue]", *QUICK[:2], search=search
    )
    index = result.failures().index
    assert len(index) >= 5
    assert {name for text in index["changes"] for name in json.loads(text)} <= {"exposure", "hue"}
    assert result.read("photos")["queries"].max() <= 20


def test_targeted_search_works_with_labels_only(image_directory, tmp_path, no_report):
    model = {"outputs": "labels", "classes": 2}
    result = run_natural(
        image_directory,
        tmp_path,
        *QUICK[:2],
        "target=dark",
        function=lambda x: classify_brightness(x).argmax(1),
        model=model,
    )
    index = result.failures().index
    assert result.summary["images"] == 30
    assert len(index) >= 25
    assert set(index["predicted_name"]) == {"dark"}
    assert result.summary["median_changes"] <= 2


def test_unlabelled_grey_images_use_the_clean_prediction(image_directory, tmp_path):
    (loose := tmp_path / "loose").mkdir()
    for file in sorted(image_directory.glob("dark/*"))[-6:]:
        Image.open(file).convert("L").save(loose / f"<b>{file.name}")
    result = run_natural(loose, tmp_path / "run", *QUICK)
    assert result.summary["clean_accuracy"] == 1
    assert sorted(result.read("photos")["label"]) == [0] * 5 + [1]
    assert "hue" not in result.manifest["changes"]
    page = (result.path / "report.html").read_text()
    assert "stands for its label" in page
    assert "<b>p " not in page


def test_audit_is_deferred_while_offline(image_directory, tmp_path, request):
    result = run_natural(
        image_directory, tmp_path, "images=20", "space.changes=[exposure,shift_x,rotate]", *QUICK
    )
    assert result.summary["confirmed"] is None
    assert "Not audited. No network: run `hf download`." in result.format_summary()
    assert result.failures().index["confirmed"].isna().all()
    with pytest.raises(AdvattackError, match="hf download"):
        advattack.audit(result)
    request.getfixturevalue("texture_embedder")
    result = advattack.audit(result)
    verdicts = result.read("audit")
    assert (
        verdicts["confirmed"] == (verdicts["similarity"] >= result.summary["audit"]["least_similarity"])
    ).all()
    assert 0 < result.summary["confirmed"] == len(result.failures()) < len(result.failures(everything=True))


def test_audit_with_a_named_dataset_reads_no_more_images(
    image_directory, tmp_path, texture_embedder, monkeypatch
):
    result, opened = run_natural(image_directory, tmp_path, "images=20", "audit=false", *QUICK), []
    monkeypatch.setattr(
        image_reader, "open_image", lambda path, name: opened.append(path) or Image.open(path)
    )
    advattack.audit(result)
    unnamed = sorted(opened)
    opened.clear()
    advattack.audit(result, dataset={"kind": "images", "path": image_directory})
    assert sorted(opened) == unnamed
    assert len(set(opened)) >= 20


def test_examples_are_rewritten_only_when_missing_or_stale(
    image_directory, tmp_path, texture_embedder, no_report
):
    def get_mtimes_after(*overrides):
        run_natural(image_directory, tmp_path, "images=20", *QUICK, *overrides)
        return {path.stat().st_mtime_ns for path in (page, tmp_path / "examples" / "pairs.parquet")}

    page = tmp_path / "rate.html"
    unaudited = get_mtimes_after("audit=false")
    audited = get_mtimes_after("audit=true")
    assert not audited & unaudited
    assert get_mtimes_after() == audited
    extended = get_mtimes_after("seeds=2")
    assert not extended & audited
    page.unlink()
    assert not get_mtimes_after("seeds=2") & extended


def test_validator_vetoes_only_images_that_it_classifies_correctly(
    image_directory, tmp_path, texture_embedder, no_report
):
    def classify_with_offset(images):
        return classify_brightness(images - 0.12)

    validator = {"kind": "live", "model": classify_with_offset}
    result = run_natural(
        image_directory,
        tmp_path,
        "labels=[1]",
        "space.changes=exposure",
        *QUICK[:2],
        judges={"strict": validator},
    )
    verdicts = result.read("audit").merge(result.read("photos"))
    mean_intensities = [
        np.array(Image.open(image_directory / source)).mean() / 255 for source in verdicts["source"]
    ]
    assert verdicts["vetoed"][np.array(mean_intensities) > 0.635].all()
    assert verdicts["confirmed"][np.array(mean_intensities) < 0.605].all()
    assert 0 < verdicts["vetoed"].sum() < len(verdicts)


def test_readable_digits_are_confirmed_in_haze(tmp_path, data_directory, no_report, monkeypatch):
    monkeypatch.setattr("advattack.models.backend.has_onnxruntime", lambda: False)  # saves an export
    result = advattack.run("space=natural", "images=30", "space.changes=haze", *QUICK, output=tmp_path)
    assert result.summary["confirmed"] >= 0.85 * result.summary["misclassified"] > 8


def test_few_probabilities_are_stored_unless_all_are_asked_for(image_directory, tmp_path, no_report):
    def classify_into_1000(images):
        return np.pad(classify_brightness(images), ((0, 0), (0, 998)), constant_values=-20)

    for stored_count, width in (("5", 5), ("all", 1000)):
        overrides = ("images=4", "dataset.classes=1000", f"store.probabilities={stored_count}", *QUICK)
        numbered = tmp_path / "numbered"
        shutil.copytree(image_directory / "dark", numbered / "0", dirs_exist_ok=True)
        rows = run_natural(
            numbered, tmp_path / stored_count, *overrides, function=classify_into_1000
        ).evaluations()
        assert {len(top) for top in rows["top_probabilities"]} == {width}
        assert [top[0] for top in rows["top_classes"]] == rows["predicted"].tolist()


def test_edited_image_is_refused_and_moved_directory_is_accepted(image_directory, tmp_path, no_report):
    copied = shutil.copytree(image_directory, tmp_path / "own")
    result = run_natural(copied, tmp_path / "run", "images=6", *QUICK)
    moved = copied.rename(tmp_path / "moved")
    failures = result.failures(f"dataset.path={moved}")
    assert failures[0][0].shape[0] == 3
    moved.rename(copied)
    Image.new("RGB", (50, 50), "red").save(copied / failures.index["source"][0])
    before = snapshot_directory(result.path)
    with pytest.raises(AdvattackError, match="not the image that this run attacked"):
        advattack.export(result, to=tmp_path / "out")
    with pytest.raises(AdvattackError, match="another experiment: data"):
        run_natural(copied, result.path, "images=6", *QUICK)
    assert snapshot_directory(result.path) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("search=adaptive", "Add space=natural"),
        ("search.shrink=true", "Add space=natural"),
        ("space=natural search=guided", "needs a generator"),
        ("space=natural search.generations=9", "Set search.budget"),
        ("space=natural space.changes=[blurr]", "Did you mean blur?"),
        ("space=natural space.strength=9", "less than or equal to 4"),
        ("space=natural search.budget=99999", "at most 10,000"),
    ],
)
def test_bad_settings_name_the_fix(cli, overrides, message):
    status, _, error = cli("run", *overrides.split())
    assert status != 0
    assert message in error


def test_hub_model_misclassifies_exports_in_its_pipeline(hub, data_directory, tmp_path, no_report):
    import timm

    overrides = "space=natural dataset=images classifier=hub classifier.name=resnet18.a1_in1k images=6 search.shrink=12"
    image_directory = data_directory / "photos" / "imagenet"
    result = advattack.run(
        *overrides.split(), *QUICK[:2], f"dataset.path={image_directory}", output=tmp_path / "run"
    )
    assert advattack.export(result, to=tmp_path / "out") >= 2
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    for row in pd.read_csv(tmp_path / "out" / "index.csv").itertuples():
        assert (
            model(prepare(Image.open(tmp_path / "out" / row.file))[None]).argmax()
            == row.predicted
            != row.label
        )


@pytest.mark.cuda
def test_cuda_rows_are_reproducible_and_exports_fail(image_directory, tmp_path, no_report):
    class Brightness(torch.nn.Module):
        def forward(self, images):
            lightness = 30 * (images.mean((1, 2, 3)) - 0.5)
            return torch.stack([-lightness, lightness], 1)

    first, second = (
        advattack.run(
            *(
                "space=natural",
                "device=cuda",
                "survey=4",
                "dataset=images",
                f"dataset.path={image_directory}",
            ),
            classifier={"kind": "live", "model": Brightness(), **RESIZE_CROP},
            output=tmp_path / name,
        )
        for name in "ab"
    )
    pd.testing.assert_frame_equal(first.evaluations(), second.evaluations())
    assert advattack.export(first, to=tmp_path / "out") > 50
    for row in pd.read_csv(tmp_path / "out" / "index.csv").itertuples():
        assert predict_file(tmp_path / "out" / row.file) == row.predicted != row.label
