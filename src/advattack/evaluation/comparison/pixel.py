"""`compare` for pixel runs."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import pandas as pd
import torch

from advattack.errors import AdvattackError
from advattack.evaluation.comparison.adapter import Outcomes, Run, merge_failures, run_search
from advattack.evaluation.comparison.images import RealImageAdapter, load_classifier, read_manifest
from advattack.evaluation.comparison.score_free import RescaledClassifier, compute_rescaling_factor
from advattack.evaluation.paired import compare_proportions
from advattack.models.classifier import Classifier
from advattack.models.inputs import load_model_images, read_crops
from advattack.pixel.attacks.base import GradientAttack
from advattack.pixel.attacks.fgsm import Fgsm
from advattack.pixel.config import PixelConfig
from advattack.pixel.schema import PixelManifest, PixelSummary, StoredAttack
from advattack.pixel.summary import COLUMNS, is_correct

CALIBRATION_IMAGE_COUNT = 16
# Of the success rate of transferred examples. A one-step attack can trail them without any gradient masking.
MIN_DIRECT_SUCCESS_FRACTION = 0.25
MAX_TIE_FRACTION = 0.25  # of the calibration images
MASKING_ADVICE = (
    "Let it return unrounded logits, or compare runs of space=natural, which need only predictions."
)

type PixelRun = Run[PixelConfig]


class PixelAdapter(RealImageAdapter[PixelConfig]):
    """Compares at the run's main mask and epsilon."""

    def read_rows(self, run: PixelRun) -> pd.DataFrame:
        mask = PixelManifest.from_json(run.store.manifest).masks[0]
        attack = StoredAttack.from_json(run.store.config["search"])
        rows = run.store.evaluations([*COLUMNS, "source"])
        rows = rows[(rows["mask"] == mask) & (rows[attack.epsilon_column] == attack.epsilon)]
        return rows.assign(is_correct=is_correct(rows, "predicted_before"), failed=rows["fooled"])

    def hash_test_data(self, run: PixelRun) -> str:
        no_attack = Fgsm(epsilon=0, sweep=())
        experiment = dataclasses.replace(run.experiment, search=no_attack, seeds=(0,), check=False)
        with tempfile.TemporaryDirectory() as directory:
            return str(read_manifest(run_search(experiment, Path(directory)).store).data_digest)

    def build_score_free_experiment(self, old: PixelRun, run: PixelRun) -> PixelConfig:
        """Pixel attacks need scores, so they are brought to a common scale instead of hidden.

        Raises:
            AdvattackError: The model would face a weaker attack than the old one did.
        """
        old_manifest, manifest = (PixelManifest.from_json(each.store.manifest) for each in (old, run))
        if (old_manifest.attack_kind == "square") != (manifest.attack_kind == "square"):
            raise AdvattackError(
                "Only one of the classifiers gives gradients, so search=auto attacks them differently. "
                "Compare runs of search=square, which uses no gradients."
            )
        model = load_classifier(run.experiment)
        images = load_model_images(model, run.experiment.dataset)
        crops = read_crops(model, images, images.get_balanced_indices(CALIBRATION_IMAGE_COUNT))
        pixels = torch.from_numpy(crops).to(model.scale.device) / 255
        if manifest.attack_kind == "square":
            _require_unrounded_scores(model, pixels, run)
        classifier = RescaledClassifier(
            load_model=functools.partial(load_classifier, run.experiment),
            factor=compute_rescaling_factor(model, pixels),
        )
        search = dataclasses.replace(run.experiment.search, sweep=(), controls=False)
        if isinstance(search, GradientAttack):
            search = dataclasses.replace(search, check_queries=old_manifest.check_queries or 0)
        return dataclasses.replace(run.experiment, classifier=classifier, search=search, check=False)

    def measure_score_free(
        self, old: PixelRun, runs: Sequence[PixelRun], output_directory: Path
    ) -> list[Outcomes]:
        """An adversarial example of any model counts against every model on which it reproduces."""
        searches = self.run_score_free(old, runs, output_directory)
        for search, run in zip(searches, runs, strict=True):
            if run.store.path != old.store.path:
                _require_unmasked_gradients(search, run)
        direct = [self.read_aligned_outcomes(old, search) for search in searches]
        pooled = [*direct]
        for source, destination in permutations(range(len(runs)), 2):
            reproduces = self.replay_failures(searches[source], searches[destination])
            transferred = self.aggregate_by_case(searches[source], reproduces)
            # Without labels, an example counts only if its model agrees with the old one on the clean image.
            agrees = pd.Series(direct[source].clean) == 0
            transferred = transferred[agrees.reindex(transferred.index, fill_value=False)]
            pooled[destination] = merge_failures(pooled[destination], transferred)
            if destination:
                _require_effective_attack(direct[destination], transferred, runs[destination])
        return pooled


def _require_effective_attack(direct: Outcomes, transferred: pd.Series, run: PixelRun) -> None:
    """Refuse a model on which transferred examples succeed far more often than a white-box attack does."""
    transferred = transferred.reindex(direct.search.index, fill_value=0).clip(lower=direct.clean)
    difference = compare_proportions(direct.search.to_numpy(), transferred.to_numpy(), 0)
    direct_rate, transfer_rate = ((each - direct.clean).mean() for each in (direct.search, transferred))
    if difference.verdict == "worse" and direct_rate < MIN_DIRECT_SUCCESS_FRACTION * transfer_rate:
        raise AdvattackError(
            f"The classifier of {run.store.path.name} masks its gradients: {difference.old.mean:.0%} of the images "
            f"fail under a white-box attack, and {difference.new.mean:.0%} under examples transferred from another "
            f"model. {MASKING_ADVICE}"
        )


def _require_unmasked_gradients(search: PixelRun, run: PixelRun) -> None:
    """Refuse the model of `run` if Square, which is weaker than a white-box attack, had most successes in `search`."""
    summary = PixelSummary.from_json(search.store.summary)
    total, square = sum(summary.broken_by.values()), summary.broken_by.get("square", 0)
    if summary.gradients_masked and total - square < MIN_DIRECT_SUCCESS_FRACTION * total:
        raise AdvattackError(
            f"The classifier of {run.store.path.name} masks its gradients: they break {total - square:.0%} of the "
            f"images, and gradient-free search a further {square:.0%}. {MASKING_ADVICE}"
        )


@torch.no_grad()
def _require_unrounded_scores(model: Classifier, images: torch.Tensor, run: PixelRun) -> None:
    """Refuse a model whose top-two gap mostly ignores noise of one 8-bit level, since Square would stall on it."""
    signs = torch.randint(2, images.shape, generator=torch.Generator().manual_seed(0)).to(images) * 2 - 1
    noisy = (images + signs / 255).clamp(0, 1)
    clean_gaps, noisy_gaps = (model(each).topk(2).values.diff() for each in (images, noisy))
    if (clean_gaps == noisy_gaps).float().mean() > MAX_TIE_FRACTION:
        raise AdvattackError(
            f"The classifier of {run.store.path.name} rounds its scores, so it would only seem robust to Square. "
            f"{MASKING_ADVICE}"
        )
