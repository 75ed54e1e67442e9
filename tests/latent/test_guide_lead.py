"""A targeted, labels-only guided search follows the guide's score for the target."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from toy_models import GUIDE, MODELS

import advattack
from advattack.latent.context import SearchContext
from advattack.latent.searches.base import SearchProblem
from advattack.latent.searches.guided import Guided
from advattack.tasks.criterion import Criterion

pytestmark = pytest.mark.usefixtures("no_report")
SETTINGS = [*MODELS, *GUIDE, "search=guided", "search.budget=96", "seeds=1", "labels=[0]", "audit=false"]
TARGETED_LABELS = ["target=1", "classifier.outputs=labels"]


def count_successes(guide_leads, seed):
    """Search for latents whose first coordinate exceeds 4. Only the guide's target score depends on it."""

    def preview(latents):
        images = np.tanh(np.repeat(latents[:, 1:], 4, 1).reshape(-1, 1, 8, 8)) / 2 + 0.5
        logits = np.tile(np.float32([10, -4, 5]), (len(latents), 1))
        logits[:, 1] += latents[:, 0]
        return images, softmax(logits, 1)

    task = SearchProblem(0, 17, np.random.default_rng(seed), preview, None, Criterion(1), True, guide_leads)
    search, success_count = Guided(budget=1000, spread=1.0).start(task), 0
    for _ in range(12):
        predicted = (search.ask()[:, 0] > 4).astype(int)
        search.tell(np.zeros(len(predicted)), np.eye(3, dtype=np.float32)[predicted])
        success_count += int(predicted.sum())
    return success_count


def read_rows(result):
    return result.evaluations(["seed", "step", "predicted", "latent_norm"])


def test_guide_leads_to_a_rare_target_sooner_than_labels_alone():
    led_count, unled_count = (count_successes(guide_leads, seed=0) for guide_leads in (True, False))
    assert led_count >= max(10, 5 * unled_count)


@pytest.mark.parametrize(
    "overrides", [["target=1"], ["classifier.outputs=labels"], [*TARGETED_LABELS, "search.use_guide=false"]]
)
def test_guide_does_not_lead_other_runs(tmp_path, overrides):
    assert not advattack.run(*SETTINGS, *overrides, output=tmp_path).manifest["guide_leads"]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_directory_resumes_with_the_method_that_began_it(tmp_path, monkeypatch, caplog, is_legacy):
    """A legacy manifest has no `guide_leads` entry."""
    monkeypatch.setattr("advattack.latent.scheduler.BUFFER_BYTES", 1000)  # several checkpoints
    get_metadata = SearchContext.get_metadata
    with monkeypatch.context() as patch:
        if is_legacy:
            patch.setattr(
                SearchContext,
                "get_metadata",
                lambda context: {k: v for k, v in get_metadata(context).items() if k != "guide_leads"},
            )
        result = advattack.run(*SETTINGS, *TARGETED_LABELS, output=tmp_path / "run")
    expected_rows = read_rows(result)
    shards = result.list_shards("evaluations")
    assert len(shards) > 2
    for shard in shards[1:]:
        shard.unlink()
    caplog.clear()
    resumed = advattack.run(*SETTINGS, *TARGETED_LABELS, output=result.path)
    pd.testing.assert_frame_equal(read_rows(resumed), expected_rows)
    assert ("method that began it" in caplog.text) == is_legacy
    fresh = advattack.run(*SETTINGS, *TARGETED_LABELS, output=tmp_path / "fresh")
    assert read_rows(fresh).equals(expected_rows) != is_legacy
