"""Loads validators: classifiers independent of the search that check whether an image still shows its class."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.models import checks
from advattack.models.classifier import Classifier
from advattack.models.classifier_sources import BundledClassifier, ClassifierSource
from advattack.models.identity import compute_provenance
from advattack.models.trained import list_bundled_roles

log = logging.getLogger(__name__)
PROBES = 8  # images in one call of a model that is being checked


@dataclass(frozen=True)
class ValidationBatch:
    """Unattacked images with known labels, for checking a model before it is used."""

    pixels: Tensor  # uint8 (images, channels, height, width), on the models' device
    labels: Tensor
    classes: int  # of the classifier under attack
    description: str  # of the images, for messages

    @torch.no_grad()
    def check(self, classifier: Classifier) -> None:
        """Raise `AdvattackError` if `classifier` is unusable or disagrees with too many labels."""
        classifier = classifier.to(self.pixels.device)
        checks.check_classifier(classifier, self.pixels[:PROBES] / 255)
        predicted = torch.cat([classifier(batch / 255).argmax(1) for batch in self.pixels.split(PROBES)])
        checks.check_agreement(classifier, predicted.cpu(), self.labels.cpu(), self.classes, self.description)

    def check_auxiliary_model(self, classifier: Classifier, check: bool) -> Classifier:
        """Return the guide or validator after checking its class count and, with `check`, its accuracy."""
        class_count = checks.count_classes(
            classifier.to(self.pixels.device), self.pixels[:PROBES] / 255, self.classes
        )
        if class_count != self.classes:
            name = classifier.name
            raise AdvattackError(
                f"The {name} has {class_count} classes and the classifier has {self.classes}. Check {name}=."
            )
        if check:
            self.check(classifier)
        return classifier

    def load_bundled_model(self, dataset: str, role: str, setting: str) -> Classifier | None:
        """Return the dataset's bundled model for `role`, or None if it fails the checks on these images."""
        classifier = BundledClassifier(role=role).load(dataset, self.pixels.device, setting)
        try:
            return self.check_auxiliary_model(classifier, check=True)
        except AdvattackError:
            return None


def load_validators(
    dataset: str,
    sources: Mapping[str, ClassifierSource],
    use_bundled: bool,
    validation_batch: ValidationBatch,
    search_models: Mapping[str, str],
    check: bool = True,
) -> dict[str, Classifier]:
    """Return the bundled validators of `dataset` if `use_bundled`, then those of `sources`, by name.

    `search_models` maps roles to fingerprints, as in a manifest. Bundled validators among them are skipped.

    Raises:
        AdvattackError: A validator in `sources` fails its checks, or is one of `search_models`.
    """
    roles = {fingerprint: role for role, fingerprint in search_models.items()}
    validators = {}
    for name in list_bundled_roles(dataset) if use_bundled else ():
        if name.startswith("judge") and name not in sources:
            validator = validation_batch.load_bundled_model(dataset, name, f"judges.{name}")
            if validator is None:
                log.warning(
                    "The bundled %s %s does not recognize these images, so it is not used as a validator.",
                    dataset,
                    name,
                )
            elif validator.fingerprint in roles:
                log.warning(
                    "The bundled %s is this run's %s, so it is not used as a validator.",
                    name,
                    roles[validator.fingerprint],
                )
            else:
                validators[name] = validator
    for name, source in sources.items():
        validator = source.load(dataset, validation_batch.pixels.device, f"judges.{name}")
        validators[name] = validation_batch.check_auxiliary_model(validator, check)
        if role := roles.get(
            compute_provenance({name: validator}, validation_batch.pixels.shape[1:])["models"][name]
        ):
            raise AdvattackError(
                f"judges.{name} is this run's {role}. A validator must be independent of the search."
            )
    return validators
