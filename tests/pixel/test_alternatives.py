"""Pixel attacks on images with several acceptable labels."""

import pandas as pd
import pytest

from advattack.data.image_directory import ImageDirectory
from advattack.pixel.attacks.cw import CarliniWagner
from advattack.pixel.attacks.pgd import Pgd
from advattack.pixel.report.run_data import RunData
from advattack.pixel.runner import PixelRunner


@pytest.mark.parametrize(
    "search",
    [
        Pgd(epsilon=128, sweep=(), steps=20),
        Pgd(epsilon=128, sweep=(), steps=20, targeted=True),
        CarliniWagner(epsilon=128, steps=30, searches=1, constant=10, learning_rate=0.1),
    ],
)
def test_attack_succeeds_only_outside_the_acceptable_labels(create_config, dataset, tmp_path, search):
    images = dataset.open_images("test", hold_out=False)
    # The first label is wrong, and the directory's class is the alternative.
    labels = [[(label + 1) % 3, label] for label in images.labels]
    frame = pd.DataFrame({"file": images.sources, "label": labels})
    annotated = ImageDirectory(path=dataset.path, annotations=frame, classes=3)
    result = PixelRunner(create_config(tmp_path, dataset=annotated, search=search)).run()
    rows = result.evaluations()
    only_wrong_class = (rows["label"] + 1) % 3
    was_correct = rows["predicted_before"] != only_wrong_class
    assert was_correct.sum() >= 12
    assert rows["fooled"].tolist() == was_correct.tolist()
    assert (rows["predicted"] == only_wrong_class).all()
    assert result.summary["clean_accuracy"] == pytest.approx(was_correct.mean())
    assert RunData(result).select_images()["clean"].mean() == pytest.approx(was_correct.mean())
