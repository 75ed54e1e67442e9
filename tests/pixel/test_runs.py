import copy
import dataclasses
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision import transforms

import advattack
from advattack import AdvattackError
from advattack.config.experiments import build_experiment
from advattack.data.image_directory import ImageDirectory
from advattack.data.image_files import Uint8Converter
from advattack.imaging import to_image
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.models.logits import compute_log_odds
from advattack.pixel.attacks.fgsm import Fgsm
from advattack.pixel.attacks.pgd import Pgd
from advattack.pixel.config import PixelConfig
from advattack.pixel.report.run_data import RunData
from advattack.pixel.report.tables import compute_differences
from advattack.pixel.runner import PixelRunner
from advattack.pixel.summary import format_summary
from advattack.pixel.work_unit import AttackRunner
from advattack.settings import settings
from advattack.storage import EVALUATIONS

KEY = ["seed", "image", "mask", "epsilon_255"]


def get_finished_seeds(store, labels):
    return PixelConfig.get_finished_units(store, {"labels": labels})


def assert_same_rows(actual, expected):
    pd.testing.assert_frame_equal(
        actual.reset_index(drop=True), expected.reset_index(drop=True), check_exact=True
    )


def test_the_summary_follows_from_the_rows(completed_result):
    rows, summary = pd.read_parquet(completed_result.path / EVALUATIONS), completed_result.summary
    assert len(rows) == len(rows.drop_duplicates(KEY)) == 2 * 13 * 4 * 8
    accuracy = (rows["predicted"] == rows["label"]).groupby([rows["epsilon_255"], rows["mask"]]).mean()
    assert summary["clean_accuracy"] == pytest.approx(12 / 13)
    assert np.allclose(accuracy[0], 12 / 13)
    assert summary["attacked_accuracy"] == pytest.approx(accuracy[32, "gradcam"])
    assert summary["control_accuracy"] == pytest.approx(accuracy[32].drop("gradcam").to_dict())
    assert summary["attacked_accuracy"] < summary["noise_accuracy"]
    assert accuracy[:, "none"].sum() < accuracy[:, "gradcam"].sum()
    assert (rows.query("mask != 'none'").groupby("image")["mask_area"].nunique() == 1).all()


def test_success_excludes_images_that_were_wrong_and_errors_that_miss_the_target(create_config, tmp_path):
    @settings
    class UntargetedLoss(Pgd):
        def compute_loss(self, logits, label, target):
            return compute_log_odds(logits, label)

    search = UntargetedLoss(targeted=True, epsilon=32, sweep=[], steps=5)
    rows = PixelRunner(create_config(tmp_path, search=search, seeds=2)).run().evaluations()
    wrong = rows[rows["predicted_before"] != rows["label"]]
    assert set(wrong["source"]) == {"blue/12.png"}
    assert not wrong[["fooled", "target_hit", "linf"]].any(axis=None)
    assert (rows["target_hit"] == (rows["fooled"] & (rows["predicted"] == rows["target"]))).all()
    assert 0 < rows["target_hit"].sum() < rows["fooled"].sum()


def test_rows_depend_on_the_seed_alone(completed_result, create_config, tmp_path):
    first, second = (rows for _, rows in completed_result.evaluations().groupby("seed"))
    assert (first["target"].to_numpy() != second["target"].to_numpy()).any()
    task = create_config(tmp_path, seeds=[1], workers=3, shared=True)
    store = PixelRunner(task).run()
    assert_same_rows(store.evaluations(), second)
    assert not store.summary
    assert get_finished_seeds(store, task.labels) == {1}


def test_a_stopped_run_resumes_to_the_same_rows(completed_result, create_config, tmp_path, monkeypatch):
    attack, calls = AttackRunner.__call__, []

    def interrupt_second_call(self, *arguments):
        calls.append(arguments[0])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return attack(self, *arguments)

    monkeypatch.setattr(AttackRunner, "__call__", interrupt_second_call)
    config = create_config(tmp_path, seeds=2)
    with pytest.raises(KeyboardInterrupt):
        PixelRunner(config).run()
    assert get_finished_seeds(advattack.load(tmp_path), config.labels) == set()
    store = PixelRunner(config).run()
    assert calls == [0, 0, 0, 1, 1]
    assert_same_rows(store.evaluations(), completed_result.evaluations())
    assert store.summary == completed_result.summary


def test_more_labels_extend_a_result(create_config, tmp_path):
    some = create_config(tmp_path, search=Fgsm(sweep=[]), labels=[1], images=9)
    store, every = PixelRunner(some).run(), dataclasses.replace(some, labels=None)
    assert store.evaluations()["label"].tolist() == [1, 1, 1]
    assert (get_finished_seeds(store, some.labels), get_finished_seeds(store, every.labels)) == ({0}, set())
    assert sorted(PixelRunner(every).run().evaluations()["image"]) == [0, 1, 2, 4, 5, 6, 8, 9, 10]
    with pytest.raises(AdvattackError, match="No test image has the label 7"):
        PixelRunner(dataclasses.replace(some, labels=[7])).run()


def test_changed_images_are_refused(create_config, dataset, tmp_path):
    custom_dataset = ImageDirectory(
        path=shutil.copytree(dataset.path, tmp_path / "images"), classes=dataset.classes
    )
    run = create_config(tmp_path / "run", dataset=custom_dataset, search=Fgsm(sweep=[]))
    PixelRunner(run).run()
    Image.new("RGB", (16, 12)).save(custom_dataset.path / "blue" / "12.png")
    with pytest.raises(AdvattackError, match="another experiment: data has changed"):
        PixelRunner(run).run()


def test_large_directory_is_streamed(create_config, dataset, tmp_path, monkeypatch):
    for index in range(20):
        for name in dataset.classes:
            shutil.copytree(dataset.path / name, tmp_path / "images" / name / str(index))
    read, alive, sizes = Uint8Converter.__call__, [], []

    def track_references(self, image):
        alive.append(weakref.ref(pixels := read(self, image)))
        sizes.append(sum(reference() is not None for reference in alive))
        return pixels

    monkeypatch.setattr(Uint8Converter, "__call__", track_references)
    custom_dataset = ImageDirectory(path=tmp_path / "images", classes=dataset.classes)
    assert (
        PixelRunner(create_config(tmp_path / "run", dataset=custom_dataset, search=Fgsm(sweep=[])))
        .run()
        .summary["images"]
        == 260
    )
    assert max(sizes) < 64


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_model_and_state_are_unchanged(create_config, cnn, tmp_path, mode):
    model = copy.deepcopy(cnn).train()
    model.zero_grad()
    weights, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with mode():
        store = PixelRunner(create_config(tmp_path, model, search=Fgsm(mask="gradcam", sweep=[]))).run()
    assert store.summary["clean_accuracy"] == pytest.approx(12 / 13)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("include_all", [False, True])
def test_a_saved_png_gets_the_recorded_prediction(
    completed_result, cnn, cli, image_directory, tmp_path, include_all
):
    assert cli("export", completed_result.path, "--to", tmp_path / "out", *["--all"] * include_all)[0] == 0
    index, rows = pd.read_csv(tmp_path / "out" / "index.csv"), completed_result.evaluations().query("fooled")
    assert (
        len(index) == len(rows if include_all else rows.query("mask == 'gradcam' and epsilon_255 == 32")) > 0
    )
    assert index["source"].str.startswith("'=red/").any()
    for row in index.itertuples():
        saved = np.array(Image.open(tmp_path / "out" / row.file))
        probabilities = cnn(torch.from_numpy(saved).permute(2, 0, 1)[None] / 255).softmax(1)[0].detach()
        assert probabilities.argmax() == row.predicted != row.label
        assert float(probabilities.max()) == pytest.approx(row.probability, abs=1e-5)
        original = np.array(Image.open(image_directory / row.source.lstrip("'")), int)
        assert np.abs(saved - original).max() <= row.epsilon_255


def test_report_needs_only_the_output_directory(completed_result, tmp_path):
    page = advattack.analyze(completed_result.path, to=tmp_path).read_text(encoding="utf-8")
    assert "&lt;b&gt;green" in page
    assert "<b>green" not in page
    assert {"heat_maps.png", "mistakes.png", "accuracy_by_epsilon.pdf"} <= {
        p.name for p in tmp_path.rglob("*")
    }
    accuracy = pd.read_csv(tmp_path / "tables" / "accuracy.csv", index_col=0)
    assert accuracy.loc[32, "Grad-CAM"] == pytest.approx(completed_result.summary["attacked_accuracy"])
    assert accuracy.loc[32, "Random signs"] == pytest.approx(completed_result.summary["noise_accuracy"])

    from scipy import stats

    rows = completed_result.evaluations().query("epsilon_255 == 32").eval("is_correct = predicted == label")
    is_correct = 100 * rows.pivot_table("is_correct", "image", "mask")
    expected = stats.ttest_rel(is_correct["none"], is_correct["gradcam"]).confidence_interval()
    gaps = pd.read_csv(tmp_path / "tables" / "differences.csv", index_col=[0, 1])
    assert gaps.loc[(32, "No mask"), ["95% low", "95% high"]].tolist() == pytest.approx(list(expected))


def test_runs_without_successes_are_compared(dataset, cnn, tmp_path):
    images = {"kind": "images", "path": dataset.path, "classes": dataset.classes}
    for kind, epsilon in (("cw", 64), ("pgd", 0)):
        search = {"kind": kind, "epsilon": epsilon, "sweep": []}
        advattack.run(
            "experiment=quick", dataset=images, classifier=cnn, search=search, output=tmp_path / kind
        )
    advattack.analyze(tmp_path / "cw", tmp_path / "pgd", to=tmp_path / "both")
    table = pd.read_csv(tmp_path / "both" / "tables" / "attacks.csv", index_col="Attack")
    assert table.index.tolist() == ["pgd", "cw"]
    assert table.loc["cw", "Attacked"] < table.loc["pgd", "Attacked"] == table.loc["pgd", "Clean"]
    assert (tmp_path / "both" / "figures" / "cw_accuracy_by_l2.png").exists()
    assert advattack.export(tmp_path / "pgd", to=tmp_path / "none") == 0


def test_mnist_gets_a_cnn_for_gradcam_unless_a_model_is_named():
    def get_role(*overrides):
        return build_experiment(["dataset=mnist", *overrides]).classifier.role

    assert get_role("search=fgsm_gradcam") == "judge1"
    assert get_role("search=pgd") == get_role("search=fgsm_gradcam", "classifier=shipped") == "victim"


@pytest.mark.cuda
def test_a_cuda_run_is_repeatable_and_near_the_cpus(completed_result, create_config, tmp_path):
    first, second = (
        PixelRunner(create_config(tmp_path / name, seeds=2, device="cuda")).run() for name in "ab"
    )
    assert first.manifest["device"] == "cuda"
    assert_same_rows(first.evaluations(), second.evaluations())
    assert (first.evaluations()["predicted"] == completed_result.evaluations()["predicted"]).mean() > 0.95


def test_only_the_target_counts_and_its_images_are_excluded(create_config, cnn, tmp_path):
    run = create_config(tmp_path, search=Pgd(epsilon=48, sweep=[4], steps=10), target="blue")
    store = PixelRunner(run).run()
    rows, failures = store.evaluations(), advattack.load(tmp_path).failures(everything=True)
    assert set(rows["label"]) == {0, 1}
    assert (rows["fooled"] == (rows["predicted"] == 2)).all()
    assert len(failures) == rows["fooled"].sum() > 0
    assert all(cnn(image[None]).argmax() == 2 != label for image, label in failures)
    assert "became the target, blue" in format_summary(store)


def test_unlabeled_exports_are_uncropped_and_adversarial(create_config, cnn, test_images, tmp_path):
    (tmp_path / "images").mkdir()
    for index, size in enumerate([(32, 24), (24, 40), (50, 24)]):
        to_image(test_images[0][4 * index]).resize(size).save(tmp_path / "images" / f"{index}.png")
    classifier = InMemoryClassifier(model=cnn, resize=12, crop=10)
    dataset, search = ImageDirectory(path=tmp_path / "images"), Pgd(epsilon=64, sweep=[], steps=10)
    run = create_config(tmp_path / "run", dataset=dataset, classifier=classifier, search=search)
    store = PixelRunner(run).run()
    assert store.summary["clean_accuracy"] == 1
    assert "no labels" in format_summary(store)
    advattack.export(store.path, to=tmp_path / "out")
    index = pd.read_csv(tmp_path / "out/index.csv")
    saved = [Image.open(tmp_path / "out" / file) for file in index["file"]]
    assert [image.size for image in saved] == [(16, 12), (12, 20), (25, 12)]
    transform = transforms.Compose([transforms.Resize(12), transforms.CenterCrop(10), transforms.ToTensor()])
    predicted = cnn(torch.stack([transform(image) for image in saved])).argmax(1)
    assert predicted.tolist() == index["predicted"].tolist()
    assert (index["predicted"] != index["label"]).all()


def test_export_refuses_another_classifier(completed_result, cnn, tmp_path):
    assert advattack.export(completed_result.path, to=tmp_path / "same", classifier=cnn) > 0
    with pytest.raises(AdvattackError, match="not the one that made"):
        advattack.export(completed_result.path, to=tmp_path / "other", classifier={"model": cnn, "std": 0.5})


def test_an_interval_on_few_images_stays_within_100_points(create_config, tmp_path):
    store = PixelRunner(
        create_config(tmp_path, search=Pgd(epsilon=32, sweep=[8, 12, 16], steps=5), images=3)
    ).run()
    bounds = compute_differences(RunData(store))[["95% low", "95% high"]]
    assert bounds.abs().max(axis=None) == 100
