"""A validator on DINOv2 features, with two linear heads: one for the class and one for realism.

The heads are trained on real images and their distortions. Their thresholds are set on held-out real images.
"""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from advattack.errors import wrap_errors
from advattack.files import write_bytes
from advattack.models.logits import compute_log_odds

SIDE = 126  # CIFAR-10's probe is 91% accurate at 98 pixels and 94% here, for 1.7 times the work
FOLDS = 4
# A search finds the images that barely pass, so a probability that is safe for real images is not safe for attacks.
CONFIRMED_FRACTION = 0.72  # of held-out real images
MIN_PROBABILITY = 0.9
REALISTIC_FRACTION = 0.95
CLASS_DECAY, REALISM_DECAY = 1 / 30, 1 / 100  # against a loss that is summed over the images


@dataclass(frozen=True)
class Calibration:
    """The cross-validated results on real images, and the thresholds. The field names are stored keys."""

    images: int
    accuracy: float
    confirmed_share: float
    realistic_share: float
    least_log_odds: float  # of the label
    least_realism: float


@dataclass(frozen=True, eq=False)
class Probe:
    """Takes `Embedder(SIDE)` features of images of `shape`. The last row of each head is its bias."""

    class_head: Tensor
    realism_head: Tensor
    calibration: Calibration
    shape: tuple[int, ...]
    radii: list[float]  # distinctness radii, by class
    kind_radii: list[float]  # failure mode radii, by class

    def is_confirmed(self, features: Tensor, labels: np.ndarray | int) -> np.ndarray:
        """Return a boolean (N,) mask: the log odds of `labels` reach the calibrated threshold."""
        expected = torch.tensor(labels).expand(len(features))
        return (
            compute_log_odds(_apply_head(features, self.class_head), expected)
            >= self.calibration.least_log_odds
        ).numpy()

    def is_realistic(self, features: Tensor) -> np.ndarray:
        """Return a boolean (N,) mask for (N, WIDTH) `features`."""
        return (
            _compute_realism(_apply_head(features, self.realism_head)) >= self.calibration.least_realism
        ).numpy()

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._to_bytes()).hexdigest()

    def save(self, path: Path) -> None:
        write_bytes(path, self._to_bytes())

    @classmethod
    def load(cls, path: Path) -> "Probe":
        with wrap_errors(f"Cannot load {path}", "Delete it, and it is fitted again."):
            with safetensors.safe_open(path, "pt") as file:
                metadata = json.loads(file.metadata()["probe"])
            metadata |= {
                "calibration": Calibration(**metadata["calibration"]),
                "shape": tuple(metadata["shape"]),
            }
            return cls(**metadata | safetensors.torch.load_file(path))

    def _to_bytes(self) -> bytes:
        metadata = asdict(self)
        heads = {name: metadata.pop(name).contiguous() for name in ("class_head", "realism_head")}
        return safetensors.torch.save(heads, {"probe": json.dumps(metadata)})


def fit_heads(
    real: Tensor, labels: Tensor, classes: int, distorted: Tensor, sources: Tensor
) -> tuple[Tensor, Tensor, Calibration]:
    """Return the class head, the realism head and their calibration.

    Args:
        real: (N, D) features of real images.
        labels: Their (N,) classes, each below `classes`.
        distorted: (M, D) features of distorted images.
        sources: (M,) index in `real` of each distorted image's original, which keeps both in one fold.
    """
    from scipy.optimize import minimize_scalar

    features = torch.cat([real, distorted])
    # Distorted images get uniform targets. Otherwise a two-class head would be confident about most of them.
    class_targets = torch.cat(
        [F.one_hot(labels, classes).float(), torch.full((len(distorted), classes), 1 / classes)]
    )
    is_real = (torch.arange(len(features)) < len(real)).long()
    folds = torch.empty_like(labels)
    folds[labels.argsort(stable=True)] = torch.arange(len(labels)) % FOLDS  # each class evenly

    def cross_validate(fit: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        head = fit(torch.ones(len(features), dtype=torch.bool))
        scores = torch.empty(len(real), head.shape[1])
        for fold in range(FOLDS):
            others = fit(torch.cat([folds, folds[sources]]) != fold)
            scores[folds == fold] = _apply_head(real[folds == fold], others)
        return head, scores

    class_head, scores = cross_validate(
        lambda rows: _fit_logistic_regression(features[rows], class_targets[rows], CLASS_DECAY)
    )
    realism_head, realism = cross_validate(
        lambda rows: _fit_logistic_regression(
            features[rows], F.one_hot(is_real[rows], 2).float(), REALISM_DECAY
        )
    )
    logit_scale = minimize_scalar(lambda s: float(F.cross_entropy(s * scores, labels)), bounds=(0.1, 10)).x
    log_odds, realism = compute_log_odds(logit_scale * scores, labels), _compute_realism(realism)
    min_log_odds = max(
        math.log(MIN_PROBABILITY / (1 - MIN_PROBABILITY)), float(log_odds.quantile(1 - CONFIRMED_FRACTION))
    )
    min_realism = float(realism.quantile(1 - REALISTIC_FRACTION))
    calibration = Calibration(
        images=len(real),
        accuracy=float((scores.argmax(1) == labels).double().mean()),
        confirmed_share=float((log_odds >= min_log_odds).double().mean()),
        realistic_share=float((realism >= min_realism).double().mean()),
        least_log_odds=min_log_odds,
        least_realism=min_realism,
    )
    return logit_scale * class_head, realism_head, calibration


@torch.enable_grad()
def _fit_logistic_regression(features: Tensor, targets: Tensor, decay: float) -> Tensor:
    """Logistic regression. scikit-learn's takes no probabilities as targets."""
    head = torch.zeros(features.shape[1] + 1, targets.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([head], max_iter=200, history_size=20, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        misfit = F.cross_entropy(_apply_head(features, head), targets, reduction="sum")
        total = (misfit + decay / 2 * head[:-1].square().sum()) / len(features)
        total.backward()
        return total.detach()

    optimizer.step(compute_loss)
    return head.detach()


def _apply_head(features: Tensor, head: Tensor) -> Tensor:
    return torch.addmm(head[-1], features, head[:-1])


def _compute_realism(scores: Tensor) -> Tensor:
    return scores[:, 1] - scores[:, 0]
