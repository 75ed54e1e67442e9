"""A result is replayed with the background that it was made with."""

import numpy as np
import pytest
import yaml
from PIL import Image

import advattack
from advattack.config.stored import rebuild_experiment


def classify_brightness(images):
    return 1000 * (images.mean((1, 2, 3)) - 0.8)


@pytest.mark.usefixtures("no_report")
def test_result_without_the_setting_exports_on_white(tmp_path):
    cutout = Image.new("RGBA", (16, 16))
    cutout.paste((60, 60, 60, 255), (4, 4, 12, 12))
    (tmp_path / "images").mkdir()
    cutout.save(tmp_path / "images/0.png")
    result = advattack.run(
        *(
            "space=natural",
            "audit=false",
            "workers=1",
            "search.budget=16",
            "search.shrink=false",
            "control=0",
        ),
        dataset={"kind": "images", "path": tmp_path / "images", "background": "white"},
        classifier={"kind": "callable", "factory": f"{__name__}:classify_brightness"},
        output=tmp_path / "run",
    )
    expected = [np.asarray(image) for image, _ in result.failures(everything=True)]
    config = yaml.safe_load((config_path := tmp_path / "run/config.yaml").read_text())
    del config["dataset"]["background"]
    config_path.write_text(yaml.safe_dump(config))
    reopened = advattack.load(tmp_path / "run")
    assert len(expected) > 0
    assert np.array_equal([np.asarray(image) for image, _ in reopened.failures(everything=True)], expected)
    moved = rebuild_experiment(reopened, ["dataset=images", f"dataset.path={tmp_path}"])
    assert moved.dataset.background == "white"
