import numpy as np
import pytest
import torch
import toy_scenes as scenes
from scipy.special import expit
from sklearn.metrics import f1_score

import advattack
from advattack.data.image_directory import ImageDirectory
from advattack.data.in_memory_images import InMemoryImages
from advattack.errors import AdvattackError
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.tasks.geometry import Geometry
from advattack.tasks.multilabel import Multilabel

NAMES = tuple(scenes.CLASSES[1:])
MASKS = scenes.generate_masks(8)
IMAGES = scenes.COLORS[MASKS]
FLAGS = np.stack([np.isin([1, 2, 3], mask) for mask in MASKS])


def load_problem(dataset=None, model=scenes.tag_images, threshold=0.5, **options):
    dataset = dataset or InMemoryImages(images=(IMAGES, FLAGS))
    source = InMemoryClassifier(model=model, **options)
    return Multilabel(threshold=threshold).load_problem(source, dataset, torch.device("cpu"))


def open_table(directory, text):
    scenes.save_images(directory, IMAGES[:3])
    (directory / "tags.csv").write_text(text)
    return ImageDirectory(annotations=directory / "tags.csv")


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\n0.png,red;blue\n1.png,\n2.png,green",
        "image_name,tags\n0.png,Red blue\n1.png,\n2.png,green",
        "file,label\n0.png,0\n0.png,2\n1.png,\n2.png,1",
        "file,age,blue,red,green\n0.png,40,1,1,0\n1.png,41,0,0,0\n2.png,42,0,0,1",
        "id;red;green;blue\n0.png;1;-1;1\n1.png;-1;-1;-1\n2.png;-1;1;-1",
        "file,red,green,blue\n0.png,TRUE,,1.0\n1.png,FALSE,,\n2.png,FALSE,yes,",
    ],
)
def test_table_formats_give_the_same_tags(tmp_path, text):
    problem = load_problem(open_table(tmp_path, text), classes=NAMES)
    assert [problem.read_target(index).present.tolist() for index in range(3)] == [[0, 2], [], [1]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("file,labels\n0.png,cat\n1.png,dog", {"classes": NAMES}, "none of the dataset's labels"),
        ("file,labels\n0.png,cat\n1.png,dog", {}, "3 outputs, and the dataset has 2 labels"),
        ("file,red,green\n0.png,0,1\n1.png,-1,0", {}, "'red' .* has both 0 and -1"),
    ],
)
def test_unmatched_table_is_refused(tmp_path, text, options, message):
    with pytest.raises(AdvattackError, match=message):
        load_problem(open_table(tmp_path, text), **options)


def test_class_that_the_table_may_name_differently_is_not_scored(tmp_path):
    problem = load_problem(open_table(tmp_path, "file,labels\n0.png,red;azure\n1.png,green"), classes=NAMES)
    target = problem.add_baseline(problem.read_target(0), np.array([1.0, -1, -1]))
    assert problem.compute_margins(np.array([1.0, -1, 5]), target).tolist() == [1, 1]


def test_each_of_a_few_labels_is_graded_on_its_own():
    problem, clean = load_problem(classes=NAMES), np.array([2.0, 1, -3])
    target = problem.add_baseline(problem.read_target(0), clean)
    assert problem.compute_margins(clean, target).tolist() == [2, -1, 3]
    output = np.array([-1.0, -2, 0])
    assert (problem.compute_margins(output, target) < 0).tolist() == [True, False, True]
    findings = [problem.describe_instance(output, target, index) for index in range(3)]
    assert [finding.failure_type for finding in findings] == ["missed", "", "spurious"]
    assert findings[2].predicted == 2


def test_model_that_predicts_every_label_is_worse(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    old = advattack.evaluate(
        *("task=multilabel", "groups=[]", "audit=false"),
        dataset=(np.tile(IMAGES, (2, 1, 1, 1)), np.tile(FLAGS, (2, 1))),
        classifier=scenes.tag_images,
        output=tmp_path / "old",
    )
    assert advattack.compare(old, classifier=lambda images: np.full((len(images), 3), 5.0)).worse


def test_label_is_not_lost_if_its_object_leaves_the_frame():
    problem = load_problem(classes=NAMES)
    target = problem.add_baseline(problem.read_target(1), problem.predict(problem.read_views([1]))[0])
    shift = Geometry(np.array([[1, 0, -9], [0, 1, 0], [0, 0, 1.0]]), (48, 48), (0, 0, 48, 48))
    margins = problem.compute_margins(np.full(3, -2.0), problem.transform_target(target, shift))
    assert (margins < 0).tolist() == [True, False, False]  # the center, the corner and the absent labels


@pytest.mark.parametrize(
    ("convert", "outputs"),
    [
        (np.copy, "logits"),
        (expit, "probabilities"),
        (np.copy, "labels"),
        (lambda x: expit(x) >= 0.7, "labels"),
    ],
)
def test_f1_matches_scikit_learn_for_each_kind_of_output(convert, outputs):
    logits = np.random.default_rng(0).normal(0.5, 2, (len(IMAGES), 3))
    problem = load_problem(
        model=lambda images: convert(logits), threshold=0.7, outputs=outputs, classes=NAMES
    )
    statistics = [
        problem.compute_statistics(output, problem.add_baseline(problem.read_target(index), output))
        for index, output in enumerate(problem.predict(problem.read_views(range(len(IMAGES)))))
    ]
    expected = {
        f"{mean}_f1": f1_score(FLAGS, expit(logits) >= 0.7, average=mean) for mean in ("micro", "macro")
    }
    assert Multilabel().compute_metrics(statistics) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda images: expit(scenes.tag_images(images)), r"Set classifier\.outputs=probabilities"),
        (lambda images: np.roll(scenes.tag_images(images), 1, 1), "AUC of only"),
    ],
)
def test_wrongly_described_model_is_refused(model, message):
    with pytest.raises(AdvattackError, match=message):
        load_problem(model=model).check_model(np.arange(len(IMAGES)))
