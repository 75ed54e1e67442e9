"""Decides whether a failure still shows the subject of its source image."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from tqdm import tqdm

from advattack.data.accepted_labels import is_accepted
from advattack.errors import AdvattackError, wrap_errors
from advattack.models.classifier import Classifier
from advattack.models.identity import compute_signature
from advattack.models.inputs import MAX_CHECKED_IMAGES, get_crop_slices
from advattack.natural import shards
from advattack.natural.context import ExperimentContext, ImageContext
from advattack.storage import ResultStore
from advattack.validation import embeddings
from advattack.validation.cascade import THRESHOLD as DIGIT_CONFIDENCE
from advattack.validation.validators import PROBES, ValidationBatch, load_validators

EMBEDDING_SIDE = 112  # of DINOv2's input. Twice that costs four times as much
MIN_SIMILARITY = 0.75  # cosine. Images of two classes seldom reach a third of it
# DINOv2 embeds these as content, so they lower the similarity of a subject that is plainly visible.
PARTICLES = frozenset({"rain", "snow"})
MIN_PARTICLE_SIMILARITY = 0.35
BACKGROUND_PERCENTILE = 55  # of a digit's pixels, since more than that are background


class Auditor:
    """Confirms a failure if DINOv2 matches it to its source image, and no validator vetoes it.

    A validator vetoes a failure if it classifies the source image correctly and the failure otherwise. DINOv2
    cannot tell digits apart, so on MNIST the validators alone decide, and must be confident.

    Args:
        context: The run's classifier and images.
        involved: The manifest's `models`. None of them may be a validator.
        store: The run's directory, if it exists. Its clean predictions save queries.
    """

    def __init__(self, context: ImageContext, involved: Mapping[str, str], store: ResultStore | None) -> None:
        self.context, config = context, context.config
        self.is_digits = config.dataset.kind == "mnist" and isinstance(context, ExperimentContext)
        self.validators: dict[str, Classifier] = {}
        if (uses_bundled := self.is_digits and config.shipped_judges) or config.judges:
            batch = self._build_validation_batch(store)
            self.validators = load_validators(
                config.dataset.kind, config.judges, uses_bundled, batch, involved, config.check
            )
        self.method = {
            "features": None if self.is_digits else f"{embeddings.MODEL} at {EMBEDDING_SIDE} px",
            "least_similarity": None if self.is_digits else MIN_SIMILARITY,
            "judges": {
                name: compute_signature(validator, context.shape)
                for name, validator in self.validators.items()
            },
        }

    def audit_units(self, store: ResultStore) -> None:
        """Audit the work units that lack this method's verdicts. Another method's stay until all are replaced."""
        if self.is_digits and not self.validators:
            raise embeddings.ValidatorUnavailableError(
                "Digits need a validator. Add judges.NAME=, or shipped_judges=true."
            )
        is_current = all(self._has_same_method(store, shard) for shard in store.list_shards(shards.AUDIT))
        with nullcontext(shards.AUDIT) if is_current else store.stage_table(shards.AUDIT) as table:
            audited = {
                unit
                for unit, shard in shards.get_unit_shards(store, table).items()
                if self._has_same_method(store, shard)
            }
            pending = {
                unit: shard
                for unit, shard in shards.get_finished_shards(store).items()
                if unit not in audited
            }
            if pending and not self.is_digits:
                embeddings.load_embedder(EMBEDDING_SIDE, self.context.device)

            def audit_unit(unit: int) -> None:
                verdicts = self._compute_verdicts(
                    shards.read_outcome_shard(store, pending[unit]).query("failed")
                )
                store.write_shard(table, shards.format_shard_name(unit), verdicts, {"method": self.method})

            with self.context.create_pool() as pool:
                list(tqdm(pool.map(audit_unit, pending), "audit", len(pending), unit=" blocks", delay=2))

    def _has_same_method(self, store: ResultStore, shard: Path) -> bool:
        return bool(store.read_shard_metadata(shard)["method"] == self.method)

    @torch.no_grad()
    def _compute_verdicts(self, rows: pd.DataFrame) -> pa.Table:
        labels = rows["label"].to_numpy()
        alternatives = np.stack(rows["alternatives"]) if "alternatives" in rows and len(rows) else None
        failures = [*rows.itertuples()]
        views = [*map(self.context.render_subject, failures)]
        clean_views = [*map(self.context.render_reference, failures)]
        similarity, control_similarity = np.full((2, len(rows)), np.nan, np.float32)
        is_recognized, is_vetoed = np.zeros((2, len(rows)), bool)
        if not self.is_digits and len(rows):
            embed = embeddings.load_embedder(EMBEDDING_SIDE, self.context.device)
            # Rows with the same value share a reference.
            subjects = np.arange(len(rows)) if "instance" in rows else rows["image"]
            _, first_rows, source_indices = np.unique(subjects, return_index=True, return_inverse=True)
            clean_embeddings = embed([clean_views[row] for row in first_rows])[source_indices]
            similarities = (embed(views) @ clean_embeddings.T).numpy()
            similarity = similarities.diagonal()
            # The control is the next failure's source image, where that is another image, of another class.
            image_indices = rows["image"].to_numpy()
            is_control = (labels != np.roll(labels, -1)) & (image_indices != np.roll(image_indices, -1))
            next_similarity = np.roll(similarities, -1, 1).diagonal()
            control_similarity = np.where(is_control, next_similarity, np.float32("nan"))
            is_recognized = similarity >= MIN_SIMILARITY
            is_doubtful = ~is_recognized & (similarity >= MIN_PARTICLE_SIMILARITY)
            if particle_free_views := self._render_without_particles(rows, is_doubtful):
                indices = [*particle_free_views]
                products = embed([*particle_free_views.values()]) * clean_embeddings[indices]
                is_recognized[indices] = products.sum(1).numpy() >= MIN_SIMILARITY
        if any(validator.resize_crop for validator in self.validators.values()):
            sources = [self.context.read_stored_image(row).pixels for row in failures]
            exports = [*map(self.context.render_failure, failures)]
        for validator in self.validators.values() if len(rows) else ():
            before, after = clean_views, views
            if validator.resize_crop:  # it crops the saved file in its own way
                before = [_crop_for(validator, image) for image in sources]
                after = [_crop_for(validator, image) for image in exports]
            if self.is_digits:
                before, after = [*map(_normalize_digit, before)], [*map(_normalize_digit, after)]
            is_competent = is_accepted(
                _predict_probabilities(validator, before).argmax(1), labels, alternatives
            )
            probabilities = _predict_probabilities(validator, after)
            keeps_label = is_accepted(probabilities.argmax(1), labels, alternatives)
            if self.is_digits:
                is_acceptable = is_accepted(
                    np.arange(probabilities.shape[1])[:, None], labels, alternatives
                ).T
                keeps_label = (probabilities * is_acceptable).sum(1) >= DIGIT_CONFIDENCE
                is_recognized |= is_competent
            is_vetoed |= is_competent & ~keeps_label
        return pa.table(
            {
                "seed": rows["seed"],
                "image": rows["image"],
                "confirmed": is_recognized & ~is_vetoed,
                "vetoed": is_vetoed,
                "similarity": similarity,
                "other_similarity": control_similarity,
            }
        )

    def _render_without_particles(self, rows: pd.DataFrame, mask: np.ndarray) -> dict[int, np.ndarray]:
        """Return, by row position, the subject of each failure in `mask` that has `PARTICLES`, without them."""
        views = {}
        for index in np.flatnonzero(mask).tolist():
            magnitudes = json.loads(rows["changes"].iat[index])
            if PARTICLES & magnitudes.keys():
                others = {name: value for name, value in magnitudes.items() if name not in PARTICLES}
                (row,) = rows.iloc[[index]].assign(changes=json.dumps(others)).itertuples()
                views[index] = self.context.render_subject(row)
        return views

    @torch.no_grad()
    def _build_validation_batch(self, store: ResultStore | None) -> ValidationBatch:
        context, images = self.context, self.context.images
        assert isinstance(context, ExperimentContext)  # an InstanceTask takes no validators
        indices, class_count = images.get_balanced_indices(MAX_CHECKED_IMAGES), len(images.class_names)
        if images.labels is not None:
            # The batch has one label for each image, so prefer such images.
            if images.alternatives is not None:
                indices = np.argsort((images.alternatives >= 0).any(1), kind="stable")
                single_count = max(MAX_CHECKED_IMAGES // 4, int((images.alternatives < 0).all(1).sum()))
                indices = indices[
                    images.select(indices[:single_count]).get_balanced_indices(MAX_CHECKED_IMAGES)
                ]
            labels = torch.from_numpy(images.labels[indices])
            return ValidationBatch(context.read_clean_views(indices), labels, class_count, "the test labels")
        if store and not (rows := shards.read_outcomes(store).head(MAX_CHECKED_IMAGES)).empty:
            views = np.stack([context.read_stored_image(row).clean_view for row in rows.itertuples()])
            pixels, predicted = torch.from_numpy(views).to(context.device), rows["label"].to_numpy()
        else:
            pixels = context.read_clean_views(indices)
            predicted = _predict_probabilities(context.classifier, pixels.cpu().numpy()).argmax(1)
        return ValidationBatch(
            pixels, torch.tensor(predicted), class_count, "the classifier's own predictions"
        )


def _normalize_digit(digit: np.ndarray) -> np.ndarray:
    """Stretch to white on black. A person reads through haze and dim light, and MNIST's validators cannot."""
    background, foreground = np.percentile(digit, [BACKGROUND_PERCENTILE, 100])
    return np.asarray(
        (255 * (digit - background) / max(1, foreground - background)).clip(0, 255).round(), np.uint8
    )


def _crop_for(validator: Classifier, image: np.ndarray) -> np.ndarray:
    resized = validator.resize_image(image)
    return resized[get_crop_slices(validator, resized)]


def _predict_probabilities(validator: Classifier, views: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    pixels = torch.from_numpy(np.stack(list(views))).to(validator.scale.device)
    with wrap_errors(f"The {validator.name} failed"):
        probabilities = torch.cat([validator(batch / 255).softmax(1) for batch in pixels.split(PROBES)])
    if not probabilities.isfinite().all():
        raise AdvattackError(f"The {validator.name} returned NaN or infinity. Check its weights.")
    return probabilities.cpu().numpy()
