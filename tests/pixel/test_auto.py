"""`search=auto`, `search=square` and the check for masked gradients."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import advattack
from advattack.config.experiments import build_experiment
from advattack.data.in_memory_images import InMemoryImages
from advattack.errors import AdvattackError
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.pixel.attacks.auto import Auto
from advattack.pixel.attacks.base import AttackBatch, AttackResult
from advattack.pixel.attacks.cw import CarliniWagner
from advattack.pixel.attacks.fgsm import Fgsm
from advattack.pixel.attacks.pgd import Pgd
from advattack.pixel.attacks.square import Square
from advattack.pixel.config import PixelConfig
from advattack.pixel.optimizers import ensemble
from advattack.pixel.optimizers.apgd import DlrLoss, compute_checkpoints
from advattack.pixel.optimizers.balls import L2Ball
from advattack.pixel.runner import PixelRunner
from advattack.pixel.summary import format_summary
from advattack.pixel.work_unit import build_attack_runner
from advattack.repair.pixel import run_l2_pgd
from advattack.settings import settings

pytestmark = pytest.mark.usefixtures("no_figure_encoding")
SHAPE = (3, 8, 8)
EPSILONS = {"linf": 3, "l2": 0.12}


class Linear(nn.Module):
    """Its robust accuracy has a closed form. Elementwise sums keep its outputs independent of the batch."""

    def __init__(self, is_masked=False, scale=1.0):
        super().__init__()
        self.register_buffer("weight", torch.randn(5, *SHAPE, generator=torch.Generator().manual_seed(0)))
        self.is_masked, self.scale = is_masked, scale

    def forward(self, images):
        if self.is_masked:  # the same function of 8-bit images, with a useless gradient
            oscillation = torch.sin(2000 * images)
            images = images.detach() + (oscillation - oscillation.detach())
        return ((images[:, None] - 0.5) * self.weight).sum((2, 3, 4)) * self.scale


def compute_scores(images):
    return Linear()(torch.from_numpy(images)).numpy()


PIXELS = np.random.default_rng(0).integers(40, 216, (30, *SHAPE), np.uint8)
LOGITS = Linear()(torch.from_numpy(PIXELS) / 255)
LABELS = LOGITS.argmax(1).numpy()


@pytest.fixture(autouse=True)
def shorten_schedule(monkeypatch):
    """Cap the steps of each APGD run. A linear model needs few."""
    stages = [
        dataclasses.replace(stage, step_count=min(stage.step_count, 20)) for stage in ensemble.STAGES[:3]
    ]
    monkeypatch.setattr(ensemble, "STAGES", stages)


def compute_min_distances(norm):
    """Return (images, classes): the epsilon at which each class overtakes the label, in the setting's unit."""
    weight = Linear().weight.flatten(1)
    dual_norms = (weight[LABELS, None] - weight).norm(1 if norm == "linf" else 2, dim=2)
    distances = (LOGITS.amax(1, keepdim=True) - LOGITS) / dual_norms
    return distances.nan_to_num(torch.inf).numpy() * (255 if norm == "linf" else 1)


def attack_images(attack, model, indices=slice(None), **options):
    victim = InMemoryClassifier(model=model).load("images", torch.device("cpu"))
    runner = build_attack_runner(attack, victim, torch.from_numpy(PIXELS[:4]) / 255)
    return runner(0, np.arange(len(PIXELS))[indices], PIXELS[indices], LABELS[indices], **options)


def run_attack(output, search, model=None, **overrides):
    options = {"dataset": InMemoryImages(images=(PIXELS, LABELS)), "device": "cpu", "workers": 1} | overrides
    classifier = InMemoryClassifier(model=model or Linear())
    return PixelRunner(PixelConfig(classifier=classifier, search=search, output=output, **options)).run()


@pytest.mark.parametrize("scale", [1e-5, 1.0, 1e3])
@pytest.mark.parametrize("norm", EPSILONS)
def test_auto_finds_the_exact_robust_accuracy_at_any_logit_scale(norm, scale):
    distances, epsilon = compute_min_distances(norm).min(1), EPSILONS[norm]
    rows = attack_images(Auto(norm=norm, epsilon=epsilon, queries=20), Linear(scale=scale)).columns
    is_broken = rows["predicted"] != LABELS
    assert 5 < is_broken.sum() < 25
    assert is_broken[distances < 0.98 * epsilon].all()
    assert not is_broken[distances > epsilon].any()


@pytest.mark.parametrize("norm", EPSILONS)
def test_square_approaches_the_exact_robust_accuracy_within_its_budget(norm):
    distances, epsilon = compute_min_distances(norm).min(1), EPSILONS[norm]
    rows = attack_images(Square(norm=norm, epsilon=epsilon, queries=400), compute_scores).columns
    assert (distances < 0.5 * epsilon).sum() > 5
    assert (rows["predicted"] != LABELS)[distances < 0.5 * epsilon].all()
    assert rows["queries"].min() < 20 < rows["queries"].max() <= 400
    assert not rows["steps"].any()


def test_square_prunes_only_images_that_its_budget_would_not_break():
    pruned, full = (
        attack_images(Square(epsilon=2, queries=300, prune=prune), Linear()).columns
        for prune in (True, False)
    )
    assert np.array_equal(pruned["predicted"], full["predicted"])
    assert (full["queries"][full["predicted"] == LABELS] == 300).all()
    assert pruned["queries"].sum() < 0.8 * full["queries"].sum()


def test_square_does_not_prune_where_rounded_scores_hide_its_progress():
    rows = attack_images(
        Square(epsilon=1, queries=100), lambda images: compute_scores(images).round()
    ).columns
    is_survivor = rows["predicted"] == LABELS
    assert is_survivor.sum() > 5
    assert np.median(rows["queries"][is_survivor]) == 100


def test_auto_spends_most_steps_on_the_closest_survivors():
    distances = compute_min_distances("linf").min(1)
    steps = attack_images(Auto(epsilon=2, queries=20), Linear()).columns["steps"]
    assert steps[(distances > 2) & (distances < 2.5)].min() > 3 * steps[distances > 5.5].max()


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("norm", EPSILONS)
@pytest.mark.parametrize("attack_class", [Auto, Square])
def test_rows_keep_their_bounds_and_do_not_depend_on_the_batch(attack_class, norm, targeted):
    mask = {"mask": "random", "area": 0.5, "controls": False}
    attack = attack_class(norm=norm, epsilon=6 * EPSILONS[norm], queries=140, targeted=targeted, **mask)
    result = attack_images(attack, Linear(), slice(8))
    rows, delta = result.columns, result.columns["pixels"].astype(int) - PIXELS[:8]
    sizes = np.abs(delta).max((1, 2, 3)) if norm == "linf" else np.sqrt((delta**2).sum((1, 2, 3))) / 255
    assert 0.9 * attack.epsilon < sizes.max() <= attack.epsilon + 1e-6
    assert not (delta * ~result.masks[:, None]).any()
    assert (rows["predicted"] == rows["target"] if targeted else rows["predicted"] != LABELS[:8]).any()
    subset = attack_images(attack, Linear(), slice(1, 8, 3)).columns
    for name in ("pixels", "steps", "queries", "method"):
        assert np.array_equal(subset[name], rows[name][1::3])


def test_auto_does_not_count_an_acceptable_label_as_an_error():
    alternatives = LOGITS.topk(2).indices[:, 1:].numpy()
    attack = Auto(epsilon=10, queries=20)
    stops_at_alternative = attack_images(attack, Linear()).columns["predicted"] == alternatives[:, 0]
    predicted = attack_images(attack, Linear(), alternatives=alternatives).columns["predicted"]
    is_broken = (predicted != LABELS) & (predicted != alternatives[:, 0])
    assert stops_at_alternative.sum() > 10
    assert is_broken[stops_at_alternative].mean() > 0.8


def test_l2_quantization_keeps_a_perturbation_that_is_under_half_a_level():
    clean = torch.full((1, 3, 32, 32), 128 / 255)
    noise = torch.rand(clean.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    index = torch.zeros(1, dtype=torch.int64)
    ball = L2Ball.from_batch(
        AttackBatch.from_clean_images(
            index, clean, clean[:, 0] > 0, torch.tensor([10.0]), noise, index, index
        )
    )
    assert not ball.scale_noise(noise).round().any()
    for delta in (ball.scale_noise(noise), ball.draw_random_signs(noise)):
        quantized = ball.quantize(delta)
        assert torch.equal(quantized, quantized.round())
        assert 8 < quantized.norm() <= 10
        assert (quantized * noise >= 0).all()


def test_the_grader_enforces_the_l2_budget():
    @settings
    class Unbounded(Square):
        def perturb(self, model, batch):
            return AttackResult.from_gradient_steps(batch.clean + batch.noise, batch.clean, batch.target)

    distances = attack_images(Unbounded(norm="l2", epsilon=0.3), Linear()).columns["l2"]
    assert (distances > 0.25).all() and (distances <= 0.3 + 1e-6).all()


def test_l2_training_reaches_the_worst_case():
    images, labels = torch.from_numpy(PIXELS) / 255, torch.from_numpy(LABELS)
    perturbed = run_l2_pgd(Linear(), images, labels, 0.3, 3)
    assert (perturbed - images).flatten(1).norm(dim=1).max() <= 0.3 + 1e-5
    assert (Linear()(perturbed).argmax(1) != labels)[compute_min_distances("l2").min(1) < 0.2].all()


def test_checkpoints_and_dlr_follow_the_paper():
    assert list(compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
    logits, label, dlr_target = torch.tensor([[5.0, 3, 2, 0, -1]]), torch.tensor([0]), torch.tensor([1])
    assert (
        DlrLoss(False)(logits, label, dlr_target) == DlrLoss(False)(4 * logits + 1, label, dlr_target) == 0.5
    )


@pytest.mark.parametrize(
    "search",
    [
        Pgd(epsilon=12, sweep=[], steps=10, check_queries=200),
        Fgsm(epsilon=12, sweep=[], check_queries=200),
        CarliniWagner(epsilon=12, steps=5, searches=1, check_queries=200),
        Auto(epsilon=12, queries=200),
    ],
    ids=lambda search: search.kind,
)
def test_masked_gradients_lower_the_headline_and_are_named(tmp_path, search):
    result = run_attack(tmp_path / "masked", search, Linear(is_masked=True))
    rows = result.evaluations()
    assert result.summary["gradients_masked"] is True
    assert result.summary["attacked_accuracy"] == pytest.approx(1 - rows["fooled"].mean())
    assert result.summary["broken_by"]["square"] == (rows["broken_by"] == "square").mean() > 0.2
    assert (rows["broken_by"] != "").equals(rows["fooled"])
    assert "gradients are masked" in format_summary(result)


def test_the_check_is_short_and_silent_where_gradients_are_sound(tmp_path):
    result = run_attack(tmp_path / "checked", Pgd(epsilon=2, sweep=[]))
    rows = result.evaluations()
    assert result.summary["gradients_masked"] is False
    assert set(result.summary["broken_by"]) == {"pgd"}
    assert not rows["queries"][rows["fooled"]].any()
    assert 0 < rows["queries"].sum() < rows["steps"].sum() / 3
    unchecked = run_attack(tmp_path / "unchecked", Pgd(epsilon=2, sweep=[], check_queries=0))
    assert unchecked.summary == result.summary | {"gradients_masked": None}


def test_a_directory_from_before_the_check_resumes_without_it_and_says_so(tmp_path):
    search, model = Pgd(epsilon=12, sweep=[], steps=5, check_queries=20), Linear(is_masked=True)
    manifest = run_attack(tmp_path, search, model).manifest
    old_manifest = {key: value for key, value in manifest.items() if key not in ("attack", "check_queries")}
    (tmp_path / "manifest.json").write_text(json.dumps(old_manifest))
    result = run_attack(tmp_path, search, model, seeds=2)
    assert result.evaluations().groupby("seed")["queries"].any().tolist() == [True, False]
    assert "predates the check" in format_summary(result)


def test_only_the_papers_faces_experiment_skips_the_check():
    assert build_experiment(["dataset=olivetti"]).get_check_queries() == 0
    assert build_experiment(["dataset=olivetti", "search=pgd"]).get_check_queries() > 0
    assert build_experiment(["dataset=mnist", "search=fgsm_gradcam"]).get_check_queries() > 0


@pytest.mark.parametrize(
    "model", [compute_scores, nn.Sequential(nn.Threshold(2, 0.5), Linear())], ids=["numpy", "flat"]
)
def test_auto_runs_square_without_gradients(model):
    auto, square = (attack_images(cls(mask="random", area=0.5, queries=30), model) for cls in (Auto, Square))
    assert auto.columns["queries"].any()
    assert np.array_equal(auto.columns["pixels"], square.columns["pixels"])


@pytest.mark.parametrize(
    ("search", "outputs", "message"),
    [
        (Square(), "labels", "need gradients or scores"),
        (Auto(mask="gradcam"), "logits", "mask=gradcam needs gradients"),
        (Pgd(), "logits", "use search=square"),
    ],
)
def test_an_unsuitable_function_is_refused(search, outputs, message):
    victim = InMemoryClassifier(model=compute_scores, outputs=outputs).load("images", torch.device("cpu"))
    with pytest.raises(AdvattackError, match=message):
        build_attack_runner(search, victim, torch.from_numpy(PIXELS[:4]) / 255)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("search=auto", 26),
        ("search=auto search.epsilon=4/255", 4),
        ("search=square search.norm=l2", 0.5),
        ("search=auto search.norm=l2 search.epsilon=2", 2.0),
        ("search=auto search.norm=l2 search.epsilon=51/255", 0.2),
    ],
)
def test_epsilon_has_the_unit_of_its_norm(overrides, expected):
    assert build_experiment(["dataset=mnist", *overrides.split()]).search.epsilon == expected


@pytest.mark.parametrize("override", ["search.epsilon=-1", "search.sweep=[wide]", "search.queries=0"])
def test_invalid_settings_are_refused(override):
    with pytest.raises(AdvattackError, match=override.partition("=")[0]):
        build_experiment(["search=auto", "search.norm=l2", override])


def test_an_l2_sweep_resumes_exports_and_reports(tmp_path):
    search = Auto(norm="l2", epsilon=0.3, sweep=[0, 0.1], queries=20)
    run_attack(tmp_path / "run", search, images=10)
    result = run_attack(tmp_path / "run", search, images=10, seeds=2, workers=2)
    rows = result.evaluations()
    assert (result.summary["norm"], result.summary["epsilon"]) == ("l2", 0.3)
    assert (rows["l2"] <= rows["epsilon"] + 1e-6).all()
    assert "epsilon 0.3 in L2" in format_summary(result)

    assert (
        advattack.export(result.path, to=tmp_path / "export")
        == len(rows.query("fooled and epsilon == 0.3"))
        > 0
    )
    for row in pd.read_csv(tmp_path / "export" / "index.csv").itertuples():
        image = torch.tensor(np.array(Image.open(tmp_path / "export" / row.file))).permute(2, 0, 1)
        assert Linear()(image[None] / 255).argmax() == row.predicted != row.label
        assert row.broken_by.startswith("apgd")

    assert "epsilon 0.3 in L2" in advattack.analyze(result.path, to=tmp_path / "report").read_text("utf-8")
    methods = pd.read_csv(tmp_path / "report" / "tables" / "broken_by.csv", index_col="Attack")
    assert methods["Fraction of all"].to_dict() == pytest.approx(result.summary["broken_by"])
    accuracy = pd.read_csv(tmp_path / "report" / "tables" / "accuracy.csv", index_col="Epsilon (L2)")
    assert accuracy.loc[0.3, "No mask"] == pytest.approx(result.summary["attacked_accuracy"])


@pytest.mark.parametrize(
    "search",
    [Auto(norm="l2", epsilon=0.12, queries=20), Square(epsilon=3, queries=60)],
    ids=["auto", "square"],
)
def test_compare_finds_no_change_in_the_same_function(tmp_path, search):
    models = (
        [compute_scores, lambda images: 2 * compute_scores(images)]
        if search.kind == "square"
        else [Linear(), Linear(scale=2)]
    )
    result = run_attack(tmp_path / "run", search, models[0])
    comparison = advattack.compare(
        result, classifier=models[1], dataset=(PIXELS, LABELS), to=tmp_path / "comparison"
    )
    assert not comparison.worse
    assert comparison.search.new.mean == comparison.search.old.mean > 0.2


@pytest.mark.parametrize(
    ("search", "old_model", "new_model", "message"),
    [
        (
            Pgd(epsilon=8, sweep=[], steps=5, check_queries=100),
            Linear(),
            Linear(is_masked=True),
            "masks its gradients",
        ),
        (Auto(epsilon=4, queries=20), Linear(), compute_scores, "Compare runs of search=square"),
        (
            Square(epsilon=4, queries=20),
            compute_scores,
            lambda images: compute_scores(images).round(),
            "rounds its scores",
        ),
    ],
    ids=["masked", "no-gradients", "rounded"],
)
def test_compare_refuses_a_model_that_would_face_a_weaker_attack(
    tmp_path, search, old_model, new_model, message
):
    result = run_attack(tmp_path / "run", search, old_model)
    with pytest.raises(AdvattackError, match=message):
        advattack.compare(result, classifier=new_model, dataset=(PIXELS, LABELS), to=tmp_path / "comparison")


@pytest.mark.cuda
@pytest.mark.parametrize("norm", EPSILONS)
@pytest.mark.parametrize("attack_class", [Auto, Square])
def test_cuda_respects_the_bound_and_agrees_with_the_cpu(tmp_path, attack_class, norm):
    search = attack_class(norm=norm, epsilon=EPSILONS[norm], queries=200)
    cpu, cuda = (
        run_attack(tmp_path / device, search, device=device).evaluations() for device in ("cpu", "cuda")
    )
    assert (cuda[norm] <= cuda["epsilon"] + 1e-6).all()
    assert cuda["fooled"].any()
    assert (cuda["fooled"] == cpu["fooled"]).mean() >= 0.8


@pytest.mark.cuda
def test_cuda_check_detects_masked_gradients(tmp_path):
    search = Pgd(epsilon=12, sweep=[], steps=10, check_queries=200)
    assert run_attack(tmp_path, search, Linear(is_masked=True), device="cuda").summary["gradients_masked"]
