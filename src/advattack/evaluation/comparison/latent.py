"""`compare` for runs on a generator."""

import dataclasses

import numpy as np
import pandas as pd

from advattack.data.accepted_labels import is_accepted
from advattack.data.image_collection import ImageCollection
from advattack.errors import AdvattackError
from advattack.evaluation.comparison.adapter import Outcomes, Run
from advattack.evaluation.comparison.images import ImageAdapter, load_verified_classifier, predict_classes
from advattack.experiment.families import load_failures
from advattack.imaging import to_bytes
from advattack.latent.config import LatentConfig
from advattack.latent.fitness import F1, F2
from advattack.latent.replay import Replay
from advattack.latent.schema import AuditSummary, LatentManifest, LatentSummary
from advattack.latent.searches.base import draw_latents
from advattack.latent.shards import get_audit_shards, get_finished_runs
from advattack.models.inputs import load_model_images
from advattack.storage.failures import Failures
from advattack.storage.model_records import find_model_differences

BASELINE_SAMPLE_COUNT = 2000
UNAUDITED_WARNING = "The searches are not audited, so some of their images may no longer show their class."
NO_REAL_IMAGES_WARNING = (
    "No real images are available, so clean accuracy is measured on random generator samples."
)

type LatentRun = Run[LatentConfig]


class LatentAdapter(ImageAdapter[LatentConfig]):
    """A case is one seed of one class, and its outcome is a count of adversarial examples."""

    has_counts = True
    default_tolerance = 0.5

    def configure_search(
        self, old: LatentRun, experiment: LatentConfig, *, for_examples: bool
    ) -> LatentConfig:
        """The old run may have been audited by a later command."""
        return dataclasses.replace(
            experiment, audit=LatentSummary.from_json(old.store.summary).audit is not None
        )

    def build_score_free_experiment(self, old: LatentRun, run: LatentRun) -> LatentConfig:
        experiment = super().build_score_free_experiment(old, run)
        if type(experiment.fitness) is F1 and experiment.target is None:  # constant on one-hot outputs
            return dataclasses.replace(experiment, fitness=F2())
        return experiment

    def find_changed_input(self, old: LatentRun, new: LatentRun) -> str | None:
        records = {
            role: record for role, record in new.store.manifest["models"].items() if role != "classifier"
        }
        differences = find_model_differences(old.store.manifest, new.store.manifest | {"models": records})
        return "generator or guide" if differences else None

    def load_failures(self, run: LatentRun) -> Failures:
        if run.store.config["store"]["latents"] == "none":
            return Failures(pd.DataFrame(columns=["label", "predicted"]), np.zeros)
        include_all = LatentSummary.from_json(run.store.summary).distinct is None
        return load_failures(run.store, run.experiment, include_all)

    def read_outcomes(self, run: LatentRun) -> Outcomes:
        store, summary = run.store, LatentSummary.from_json(run.store.summary)
        finished = {
            key: shards for key, shards in get_finished_runs(store).items() if key[0] in run.experiment.seeds
        }
        clean, warnings = _measure_clean_errors(run)
        if summary.distinct is None or summary.audit is None:
            counts = {key: sum(shard.misclassified for shard in shards) for key, shards in finished.items()}
            return Outcomes(
                pd.Series(counts), clean, "Misclassified queries per run", (UNAUDITED_WARNING, *warnings)
            )
        has_realism = summary.realistic is not None
        columns = ["distinct_in_run", "realistic"] if has_realism else ["distinct_in_run"]
        counts = {
            key: int(store.read_shard(path, columns).to_pandas().fillna(False).astype(bool).all(axis=1).sum())
            for key, (path, _) in get_audit_shards(store, finished).items()
        }
        measure = "Distinct, realistic attacks per run" if has_realism else "Distinct attacks per run"
        audit_method = (
            summary.audit.distance_space or "pixels",
            has_realism,
            sorted(summary.audit.validators.values()),
        )
        return Outcomes(pd.Series(counts), clean, measure, warnings, audit_method)


def _measure_clean_errors(run: LatentRun) -> tuple[pd.Series | None, tuple[str, ...]]:
    """Return whether each clean image is misclassified, or None if that cannot be measured, and warnings."""
    dataset, audit = (
        run.experiment.dataset,
        LatentSummary.from_json(run.store.summary).audit or AuditSummary(),
    )
    # An audit with validators has established whether the dataset's images resemble the generator's.
    uses_dataset = dataset.is_available() and (audit.realism or not audit.validators)
    try:
        classifier = load_verified_classifier(run)
        images = (
            load_model_images(classifier, dataset, "test", hold_out=True)
            if uses_dataset
            else _generate_baseline_images(run)
        )
        if images.labels is None:
            raise AdvattackError("The dataset has no labels.")
        predictions = predict_classes(run, classifier, images.read, len(images))
    except AdvattackError as error:
        return None, (f"Clean accuracy is not tested. {error}",)
    is_error = pd.Series(~is_accepted(predictions, images.labels, images.alternatives))
    return is_error, () if uses_dataset else (NO_REAL_IMAGES_WARNING,)


def _generate_baseline_images(run: LatentRun) -> ImageCollection:
    space, manifest = Replay(run.store, run.experiment).space, LatentManifest.from_json(run.store.manifest)
    labels = np.arange(BASELINE_SAMPLE_COUNT) % manifest.label_count
    latents = draw_latents(np.random.default_rng(0), BASELINE_SAMPLE_COUNT, space.dimensions)
    pixels = to_bytes(space.render(latents, labels))
    return ImageCollection(BASELINE_SAMPLE_COUNT, pixels.__getitem__, labels, manifest.class_names)
