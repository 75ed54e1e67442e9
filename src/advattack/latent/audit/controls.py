"""Controls: the audit's verdicts on images that no search selected."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from advattack.imaging import to_bytes
from advattack.latent.audit.class_references import ClassReference
from advattack.latent.audit.reference import RealImages
from advattack.latent.audit.verdicts import Verdicts
from advattack.latent.replay import Replay
from advattack.latent.searches.base import draw_latents
from advattack.latent.victim import Victim
from advattack.validation.cascade import ValidatorCascade
from advattack.validation.fitting import convert_to_shape

Counts = dict[str, int | None]
# Sample sizes per class: a fraction of one run's queries, the minimum and the maximum.
RANDOM_QUERIES = 0.05, 1, 2000
BASELINE_IMAGES = 0.0025, 10, 100


def run_random_control(
    label: int,
    victim: Victim,
    replay: Replay,
    cascade: ValidatorCascade,
    class_reference: ClassReference | None,
) -> Counts:
    """Return the stage counts of random sampling. Its queries are outside the run's budget."""
    count = _compute_sample_size(replay, *RANDOM_QUERIES)
    latents = draw_latents(np.random.default_rng([label, count, 2]), count, replay.space.dimensions)
    probabilities = np.concatenate(
        [victim.query(images, in_budget=False) for images in replay.space.render_batches(latents, label)]
    )
    columns = {
        "step": np.arange(count),
        "predicted": probabilities.argmax(1),
        "probability": probabilities.max(1),
        "latent": latents,
        "screened": np.zeros(count, bool),
        "passed": np.zeros(count, bool),
    }
    is_adversarial = replay.criterion.is_met(columns["predicted"], label)
    verdicts = Verdicts(
        (0, label),
        {name: column[is_adversarial] for name, column in columns.items()},
        replay,
        cascade,
        class_reference,
    )
    verdicts.merge_archive(None)
    return {"queries": count} | verdicts.count_verdicts()


def validate_baseline_images(
    label: int, real: RealImages, replay: Replay, cascade: ValidatorCascade, class_reference: ClassReference
) -> dict[str, Counts]:
    """Return the verdict counts of "unsearched" and "real" test images, regardless of their predictions."""
    count, space = _compute_sample_size(replay, *BASELINE_IMAGES), replay.space
    latents = draw_latents(np.random.default_rng([label, count, 3]), count, space.dimensions)
    counts = {
        "unsearched": _count_verdicts(space.render_batches(latents, label), label, cascade, class_reference)
    }
    if real.test is not None and len(rows := np.flatnonzero(real.test.labels == label)[:count]):
        batches = convert_to_shape(real.test.pixels[rows], space.shape).split(space.max_images)
        counts["real"] = _count_verdicts(
            (batch.to(space.device) / 255 for batch in batches), label, cascade, class_reference
        )
    return counts


def _count_verdicts(
    batches: Iterable[Tensor], label: int, cascade: ValidatorCascade, class_reference: ClassReference
) -> Counts:
    confirmed_masks, realistic_masks = [], []
    for images in batches:
        points = class_reference.compute_points(to_bytes(images))
        confirmed_masks.append(cascade.validate_images(images, label) & class_reference.is_confirmed(points))
        if (mask := class_reference.is_realistic(points)) is not None:
            realistic_masks.append(mask)
    confirmed = np.concatenate(confirmed_masks)
    realistic = np.concatenate(realistic_masks) if realistic_masks else None
    return {
        "images": len(confirmed),
        "confirmed": int(confirmed.sum()),
        "realistic": None if realistic is None else int(realistic.sum()),
        "both": None if realistic is None else int((confirmed & realistic).sum()),
    }


def _compute_sample_size(replay: Replay, fraction: float, min_count: int, max_count: int) -> int:
    return int(np.clip(round(fraction * replay.manifest.queries_per_run), min_count, max_count))
