"""Chooses the audit method that suits a run's images, and builds each class's `ClassReference`."""

import hashlib
import json
import logging
from dataclasses import asdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advattack.data.images import ImageSet, Split
from advattack.hardware import limit_torch_threads
from advattack.imaging import to_bytes
from advattack.latent.audit.class_references import ClassReference, FeatureClassReference, PixelClassReference
from advattack.latent.replay import Replay
from advattack.latent.searches.base import draw_latents
from advattack.models.trained import list_bundled_roles
from advattack.validation import embeddings
from advattack.validation.distances import (
    compute_median_spacing,
    compute_nearest_distances,
    concatenate_batches,
    get_bundled_radii,
    to_pixel_units,
    to_points,
)
from advattack.validation.failure_modes import compute_mode_radius
from advattack.validation.fitting import (
    MIN_IMAGES_PER_CLASS,
    convert_to_shape,
    load_bundled_probe,
    load_or_fit_probe,
)
from advattack.validation.probe import SIDE, Probe

log = logging.getLogger(__name__)
DIGIT_SIDE = 28  # grayscale images up to this size are audited like digits
GENERATED_SAMPLE_COUNT = 1000
REALISTIC_PERCENTILE = 99
MIN_CONFIRMED_FRACTION = 0.25  # of real images; below it, a low count would be mistaken for robustness
PROBE_NAME = "DINOv2 probe"  # its name among the validators


class RealImages:
    """The dataset's splits, or None for each if it is unavailable or does not match the generator's images."""

    def __init__(self, replay: Replay) -> None:
        self.dataset, self.space = replay.config.dataset, replay.space
        self.class_names = replay.manifest.class_names
        dataset_classes, kind = self.dataset.get_class_names(), self.dataset.kind
        self.is_compatible = dataset_classes is not None and len(dataset_classes) == len(self.class_names)
        if (
            self.is_compatible
            and "victim" in list_bundled_roles(kind)
            and replay.config.generator.kind != "shipped"
        ):
            self.is_compatible = (
                self.space.validation_batch.load_bundled_model(kind, "victim", "classifier") is not None
            )

    @cached_property
    def train(self) -> ImageSet | None:
        return self._load_split("train")

    @cached_property
    def test(self) -> ImageSet | None:
        return self._load_split("test")

    def count_smallest_class(self, images: ImageSet) -> int:
        """Return the minimum image count over the classes that the generator supports."""
        return int(np.bincount(images.labels, minlength=self.space.classes)[self.space.labels].min())

    def _load_split(self, split: Split) -> ImageSet | None:
        if not self.is_compatible or not self.dataset.is_available():
            return None
        images = self.dataset.load(split)
        if set(images.class_names) != set(self.class_names):
            return images
        numbers = {name: number for number, name in enumerate(self.class_names)}  # the model's class order
        labels = np.array([numbers[name] for name in images.class_names])[images.labels]
        return ImageSet(images.pixels, labels, tuple(self.class_names))


class Reference:
    """An audit method, with `metadata` for the summary. This base class confirms nothing, for `reason`."""

    def __init__(self, reason: str | None = None) -> None:
        self.metadata: dict[str, object] = {
            "kind": None,
            "radius_source": None,
            "realism": False,
            "unconfirmed": reason,
        }
        self.validators: dict[str, str] = {}
        self.fingerprint: str | None = None

    def build_class_reference(self, label: int) -> ClassReference | None:
        return None


class PixelReference(Reference):
    """Compares pixels with real test images, or with generated samples if there are none."""

    def __init__(self, real: RealImages) -> None:
        super().__init__()
        self.space, self.real = real.space, None
        self.radii = get_bundled_radii(real.dataset.kind, self.space.shape) if real.is_compatible else None
        if real.train and real.test:
            if real.count_smallest_class(real.test) >= 2:
                self.real = real.train, real.test
            else:
                log.warning(
                    "A class has fewer than two test images, so generated samples replace real images."
                )
        source = "shipped" if self.radii else "test images" if self.real else "generated samples"
        self.metadata |= {"kind": "pixels", "radius_source": source, "realism": bool(self.real)}
        digest = hashlib.sha256(json.dumps([source, self.radii]).encode())
        for images in self.real or ():
            digest.update(np.ascontiguousarray(images.pixels).data)
            digest.update(images.labels.astype(np.int64).tobytes())
        self.fingerprint = digest.hexdigest()

    def build_class_reference(self, label: int) -> ClassReference:
        baseline = (
            self._compute_points(self.real[1].select_class(label))
            if self.real
            else self._generate_points(label)
        )
        radii = (
            self.radii[label] if self.radii else compute_median_spacing(baseline),
            compute_mode_radius(baseline),
        )
        if self.real is None:
            return ClassReference(*radii)
        training = self._compute_points(self.real[0].select_class(label))
        max_distance = np.percentile(
            to_pixel_units(compute_nearest_distances(baseline, training)), REALISTIC_PERCENTILE
        )
        return PixelClassReference(*radii, training, float(max_distance))

    def _compute_points(self, pixels: np.ndarray) -> Tensor:
        points = (
            to_points(convert_to_shape(batch, self.space.shape)) for batch in self.space.split_batches(pixels)
        )
        return concatenate_batches(points, len(pixels)).to(self.space.device)

    def _generate_points(self, label: int) -> Tensor:
        latents = draw_latents(
            np.random.default_rng([label, GENERATED_SAMPLE_COUNT, 1]),
            GENERATED_SAMPLE_COUNT,
            self.space.dimensions,
        )
        points = (to_points(to_bytes(images)) for images in self.space.render_batches(latents, label))
        return concatenate_batches(points, GENERATED_SAMPLE_COUNT).to(self.space.device)


class FeatureReference(Reference):
    """Compares DINOv2 features, and adds the probe to the validators."""

    def __init__(self, probe: Probe, source: str, device: torch.device) -> None:
        super().__init__()
        self.probe, self.fingerprint = probe, probe.fingerprint
        self.embedder = embeddings.load_embedder(SIDE, device)
        self.validators = {PROBE_NAME: self.fingerprint}
        self.metadata |= {"kind": "features", "radius_source": source, "realism": True}
        self.metadata["probe"] = asdict(probe.calibration)

    def build_class_reference(self, label: int) -> ClassReference:
        probe = self.probe
        return FeatureClassReference(probe.radii[label], probe.kind_radii[label], probe, self.embedder, label)


def choose_reference(replay: Replay, real: RealImages, has_validators: bool) -> Reference:
    """Return the method for the `probe` setting: by default, pixels for digits and features otherwise."""
    if (use_probe := replay.config.probe) is None:
        # Small grayscale images also use the probe if there is no other validator.
        is_only_validator = not has_validators and real.dataset.kind != "mnist" and real.train is not None
        use_probe = is_only_validator or not _is_digit_like(real)
    if not use_probe:
        return PixelReference(real) if has_validators else Reference()
    try:
        return _build_feature_reference(replay, real)
    except embeddings.ValidatorUnavailableError as error:
        return Reference(str(error))


def _is_digit_like(real: RealImages) -> bool:
    channels, *size = real.space.shape
    if real.dataset.kind == "mnist":
        return real.is_compatible or channels == 1
    return channels == 1 and max(size) <= DIGIT_SIDE


def _build_feature_reference(replay: Replay, real: RealImages) -> Reference:
    space = replay.space
    if real.is_compatible and (probe := load_bundled_probe(real.dataset.kind, space.shape)):
        return FeatureReference(probe, "shipped", space.device)
    if (
        real.train is None
        or real.count_smallest_class(real.train) < MIN_IMAGES_PER_CLASS
        or len(space.labels) < 2
    ):
        return Reference(
            "The probe is fitted to real images, and needs two or more classes with "
            f"{MIN_IMAGES_PER_CLASS} training images each. Give them as dataset=images dataset.path=DIRECTORY, "
            "or use only your validators with probe=false."
        )
    with limit_torch_threads(replay.workers):
        probe = load_or_fit_probe(
            real.train, len(space.labels), space.shape, embeddings.load_embedder(SIDE, space.device)
        )
    if (fraction := probe.calibration.confirmed_share) < MIN_CONFIRMED_FRACTION:
        return Reference(
            f"DINOv2 cannot tell these classes apart: it confirms only {fraction:.0%} of the real images. Give it "
            "more training images, or use only your validators with judges.NAME= probe=false."
        )
    return FeatureReference(probe, "training images", space.device)
