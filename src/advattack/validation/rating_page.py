"""rate.html: a blind, shuffled sample of a run's images for people to rate. `ratings` imports the answers."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from advattack.files import write_text
from advattack.imaging import to_thumbnail_uri
from advattack.reporting.render.html import render_page
from advattack.storage import ResultStore
from advattack.storage.failures import Failures, ImageReader
from advattack.validation import ratings

# About four minutes of rating. The decoys measure how often a rater agrees to anything.
SAMPLE_SIZES = {
    ratings.CONFIRMED: 60,
    ratings.REJECTED: 30,
    ratings.UNAUDITED: 90,
    ratings.REAL: 20,
    ratings.DECOY: 10,
}
ATTACKS_PER_CONTROL = 4  # at least, so that a small sample stays mostly attacks
MAX_IMAGE_SIDE = 320


@dataclass(frozen=True)
class _Question:
    """`index` is a row of the failures, or for a control an index of the real images."""

    group: str
    label: int
    index: int


def write_rating_page(
    store: ResultStore,
    audit: str,
    failures: Failures,
    real_labels: np.ndarray | None = None,
    read_real: ImageReader | None = None,
) -> None:
    """Write rate.html, and record the group of each of its images.

    Args:
        store: The run.
        audit: Identifies the validators.
        failures: Their `index` has `label`, and `confirmed`, which is null without a validator. If failures are
            perturbed real images, `original` is each one's index among those. An image is shown only once, because
            a rater who has seen it clean would recognize it when perturbed.
        real_labels: (N,) labels of the real images that serve as controls.
        read_real: Reads one of those. It must have the failures' size and channels, or raters can tell them apart.
    """
    rng = np.random.default_rng(0)
    questions = _sample_attacks(failures.index, rng)
    if questions and real_labels is not None:
        questions = _add_controls(questions, failures.index.get("original"), real_labels, rng)
    items, groups = {}, {}
    for question in questions:
        is_control = question.group in (ratings.REAL, ratings.DECOY)
        pixels = (read_real if is_control and read_real else failures.read)(question.index)
        image_id = "i" + hashlib.sha256(pixels.tobytes() + str(question.label).encode()).hexdigest()[:12]
        groups[image_id] = question.group
        items[image_id] = {
            "image": image_id,
            "asked": store.manifest["class_names"][question.label],
            "src": to_thumbnail_uri(pixels, MAX_IMAGE_SIDE),
        }
    ratings.record_groups(store, audit, groups)
    shuffled = [items[image_id] for image_id in sorted(items)]  # the order of hashes reveals no group
    page = render_page(
        "rating.html",
        data={"run": ratings.compute_run_id(store), "items": shuffled},
        directory_name=store.path.name,
        has_real_images=ratings.REAL in groups.values(),
        has_decoys=ratings.DECOY in groups.values(),
    )
    write_text(store.path / ratings.PAGE, page)


def _sample_attacks(index: pd.DataFrame, rng: np.random.Generator) -> list[_Question]:
    verdicts = index["confirmed"].astype("boolean")
    masks = {ratings.CONFIRMED: verdicts, ratings.REJECTED: ~verdicts, ratings.UNAUDITED: verdicts.isna()}
    questions = []
    for group, mask in masks.items():
        rows = rng.permutation(np.flatnonzero(mask.to_numpy(bool, na_value=False)))[: SAMPLE_SIZES[group]]
        questions += [_Question(group, int(index["label"].iat[row]), int(row)) for row in np.sort(rows)]
    return questions


def _add_controls(
    attacks: list[_Question], originals: pd.Series | None, real_labels: np.ndarray, rng: np.random.Generator
) -> list[_Question]:
    """Add real images and decoys, whose questions name each class as often as the attacks' do, in proportion.

    Where no unused real image is suitable, an attack gives up its place to its own original.
    """
    shuffled = [attacks[index] for index in rng.permutation(len(attacks))]
    asked_labels = np.sort([attack.label for attack in attacks])
    attack_by_original = {} if originals is None else {int(originals.iat[q.index]): q for q in shuffled}
    unused = rng.permutation(np.setdiff1d(np.arange(len(real_labels)), [*attack_by_original]))
    reserves = [*attack_by_original] if len(attacks) >= ATTACKS_PER_CONTROL else []
    candidates = np.concatenate([unused, reserves]).astype(int)
    questions = [*attacks]
    for group in (ratings.REAL, ratings.DECOY):
        count = min(SAMPLE_SIZES[group], math.ceil(len(attacks) / ATTACKS_PER_CONTROL))
        for label in asked_labels[((np.arange(count) + 0.5) * len(attacks) / count).astype(int)]:
            is_suitable = (real_labels[candidates] == label) == (group == ratings.REAL)
            if is_suitable.any():
                index = int(candidates[is_suitable.argmax()])
                candidates = candidates[candidates != index]
                questions.append(_Question(group, int(label), index))
                if index in attack_by_original:
                    questions.remove(attack_by_original[index])
    return questions
