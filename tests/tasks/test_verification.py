import numpy as np
import pytest
import torch
import toy_scenes as scenes
from sklearn.metrics import roc_curve

from advattack.data.in_memory_images import InMemoryImages
from advattack.errors import AdvattackError
from advattack.models.classifier_sources import InMemoryClassifier, TransformersClassifier
from advattack.tasks.verification import Verification, calibrate_threshold

IMAGES, IDENTITIES = scenes.generate_identities(30)


def load_problem(source, identities=IDENTITIES, **options):
    dataset = InMemoryImages(images=(IMAGES, identities))
    return Verification(**options).load_problem(source, dataset, torch.device("cpu"))


@pytest.mark.parametrize("rate", [0, 0.01, 0.1, 0.29])
@pytest.mark.parametrize("decimals", [1, 4])
def test_threshold_is_the_best_point_of_the_roc_curve_within_the_rate(rate, decimals):
    is_genuine = np.arange(400) < 100
    similarities = np.random.default_rng(0).normal(0.2 * is_genuine, 0.15).round(decimals)
    threshold = calibrate_threshold(similarities, is_genuine, rate)
    false_rates, true_rates, _ = roc_curve(is_genuine, similarities, drop_intermediate=False)
    is_accepted = similarities >= threshold
    assert is_accepted[~is_genuine].mean() == false_rates[false_rates <= rate].max()
    assert is_accepted[is_genuine].mean() == true_rates[false_rates <= rate].max()
    assert abs(similarities - threshold).min() > 1e-5


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_clean_false_accept_rate_is_the_requested_one_at_any_scale(scale):
    source = InMemoryClassifier(model=lambda images: scale * scenes.embed_images(images))
    problem = load_problem(source, false_accept_rate=0.1)
    calibration = problem.calibrate_model(np.arange(30))
    assert (calibration["genuine_pairs"], calibration["impostor_pairs"]) == (30, 60)
    statistics = [
        problem.compute_statistics(output, problem.read_target(index))
        for index, output in enumerate(problem.predict(problem.read_views(range(30))))
    ]
    assert problem.task.compute_metrics(statistics) == {"false_accept_rate": 0.1, "false_reject_rate": 0}


def test_another_identity_is_a_false_reject_and_a_false_accept():
    problem = load_problem(InMemoryClassifier(model=scenes.embed_images), threshold=0.5)
    problem.calibrate_model(np.arange(30))
    (output,), target = problem.predict(problem.read_views([4])), problem.read_target(3)
    failure_types = [problem.describe_instance(output, target, index).failure_type for index in range(3)]
    assert sorted(failure_types) == ["", "false_accept", "false_reject"]
    assert (problem.compute_margins(output, target) < 0).tolist() == [*map(bool, failure_types)]


def test_one_identity_needs_a_threshold():
    with pytest.raises(AdvattackError, match=r"no impostor pair.*task\.threshold"):
        load_problem(InMemoryClassifier(model=scenes.embed_images), 0 * IDENTITIES).calibrate_model(
            np.arange(30)
        )


def test_uninformative_embedding_is_refused():
    problem = load_problem(InMemoryClassifier(model=lambda images: np.ones((len(images), 4))))
    problem.calibrate_model(np.arange(30))
    with pytest.raises(AdvattackError, match=r"AUC of only 0\.50"):
        problem.check_model(np.arange(30))


def test_transformers_classifier_gives_its_class_token(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        image_size=16,
        patch_size=8,
    )
    model, processor = (
        transformers.ViTForImageClassification(config).eval(),
        transformers.ViTImageProcessor(size=16),
    )
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    problem = load_problem(TransformersClassifier(name=str(tmp_path)))
    with torch.no_grad():
        token = model.vit(**processor(IMAGES[0], return_tensors="pt")).last_hidden_state[0, 0]
    np.testing.assert_allclose(problem.predict(problem.read_views([0]))[0], token / token.norm(), atol=1e-5)
