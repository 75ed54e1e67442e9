"""A model's identity: its weights, its outputs on probes and on a run's images, and its operations."""

import hashlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advattack.errors import AdvattackError, wrap_errors
from advattack.hardware import use_exact_float32
from advattack.models.black_box import OnnxModel
from advattack.models.classifier import Classifier
from advattack.models.generator import Generator
from advattack.storage import ResultStore
from advattack.storage.model_records import RUN_IMAGES, find_model_differences

Model = Classifier | Generator
PROBE_COUNT, LABEL_PROBE_COUNT = 4, 32  # a label carries less information than scores
LABEL_RUN_IMAGE_COUNT = 24  # and as many blends of two
PROJECTIONS_PER_PROBE = 8
_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "advattack"}
TOLERANCE, HALF_TOLERANCE = 1e-3, 3e-2  # relative to the norm of the projected outputs


class BehaviorRecord(TypedDict):
    """One model's entry under the manifest key `behaviour`."""

    weights: str  # the model's fingerprint
    answers: list[float]  # random projections of its outputs on the probes
    tolerance: float
    calls: str | None  # a hash of its torch calls
    runtime: str  # library versions and the device type


def compute_provenance(models: Mapping[str, Model | None], shape: Sequence[int]) -> dict[str, Any]:
    """Return the manifest's entries "models" and "behaviour", for `find_model_differences`.

    Args:
        models: The models by role. None is skipped.
        shape: The (channels, height, width) of the classifiers' input images.
    """
    present = {role: model for role, model in models.items() if model is not None}
    records = {role: _get_record(model, tuple(shape)) for role, model in present.items()}
    return {
        "models": {role: digest for role, (digest, _) in records.items()},
        "behaviour": {role: behavior for role, (_, behavior) in records.items()},
    }


def add_run_images(record: Mapping[str, Any], classifier: Classifier, pixels: Tensor) -> dict[str, Any]:
    """Return `record` with the classifier's outputs on a run's images.

    A model may give the same output for every synthetic probe, before and after retraining.

    Args:
        record: The result of `compute_provenance`, with the role `classifier`.
        classifier: The model in that role.
        pixels: uint8 (N, channels, height, width) on its device. Scores need only the first few.
    """
    if isinstance(classifier.network, OnnxModel):  # the file's hash covers all that it does
        return dict(record)
    if _has_only_labels(classifier):
        # A blend of two images is near a decision boundary, which retraining moves.
        samples = pixels[:LABEL_RUN_IMAGE_COUNT]
        pixels = torch.cat([samples, samples // 2 + samples.roll(len(samples) // 2, 0) // 2])
    else:
        pixels = pixels[:PROBE_COUNT]
    with _configure_probing(classifier, pixels.device):
        outputs = _compute_outputs(classifier, pixels / 255)
    digest = hashlib.sha256(pixels.cpu().numpy().tobytes()).hexdigest()
    responses = _project_outputs(outputs, np.random.RandomState(0))
    behavior = record["behaviour"]["classifier"] | {RUN_IMAGES: {"digest": digest, "answers": responses}}
    return {**record, "behaviour": record["behaviour"] | {"classifier": behavior}}


def verify_model(
    store: ResultStore, role: str, model: Model, shape: Sequence[int], pixels: Tensor | None = None
) -> None:
    """Raise AdvattackError unless `model` had this `role` in `store`. `pixels` is for `add_run_images`."""
    record = compute_provenance({role: model}, shape)
    if pixels is not None and isinstance(model, Classifier):
        record = add_run_images(record, model, pixels)
    if differences := find_model_differences(store.manifest, record):
        raise AdvattackError(
            f"The {role} is not the one that made {store.path}: {differences[0]}. Restore its code, or name the "
            f"original, as in {role}.path=FILE."
        )


def compute_signature(model: Model, shape: Sequence[int]) -> str:
    """Return a cache key for recomputable work. It changes with the model, and seldom with the hardware."""
    record = _get_record(model, tuple(shape))[1]
    step = 10 * record["tolerance"] * (math.hypot(*record["answers"]) or 1)
    coarse = [round(response / step) for response in record["answers"]], f"{step:.1e}"
    return hashlib.sha256(f"{record['weights']} {record['calls']} {coarse}".encode()).hexdigest()


def _get_record(model: Model, shape: tuple[int, ...]) -> tuple[str, BehaviorRecord]:
    """Return the model's hash and behavior record, cached on the model for each input `shape`."""
    cache = vars(model).setdefault("_records", {})
    if shape not in cache:
        device = next(model.buffers(), next(model.parameters(), torch.empty(0))).device
        with _configure_probing(model, device):
            cache[shape] = _probe_model(model, shape, device)
    return cache[shape]


@contextmanager
def _configure_probing(model: Model, device: torch.device) -> Iterator[None]:
    with (
        wrap_errors(f"The {model.name} failed"),
        torch.no_grad(),
        use_exact_float32(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        torch.default_generator.manual_seed(0)  # for a noisy model, under check=false
        yield


def _has_only_labels(classifier: Classifier) -> bool:
    return classifier.labels_only and not classifier.differentiable


def _compute_outputs(classifier: Classifier, images: Tensor) -> Tensor:
    outputs = torch.cat([classifier.compute_raw_outputs(batch) for batch in images.split(PROBE_COUNT)])
    # A confident model's probabilities would all look alike.
    return (outputs + 1e-6).log() if classifier.interface.outputs == "probabilities" else outputs


def _project_outputs(outputs: Tensor, random: np.random.RandomState) -> list[float]:
    """Return `PROJECTIONS_PER_PROBE` random projections of each row, as one list."""
    rows = outputs.flatten(1).nan_to_num(0, 0, 0).double().cpu().numpy()
    projections = (
        rows @ random.choice([-1.0, 1.0], (rows.shape[1], PROJECTIONS_PER_PROBE)) / math.sqrt(rows.shape[1])
    )
    return [float(f"{value:.6g}") for value in projections.ravel()]


def _probe_model(model: Model, shape: tuple[int, ...], device: torch.device) -> tuple[str, BehaviorRecord]:
    random, digest = np.random.RandomState(0), model.fingerprint  # its stream is the same in every NumPy
    if isinstance(model, Generator):
        z = torch.tensor(random.randn(PROBE_COUNT, model.latent_dim), dtype=torch.float32, device=device)
        labels = torch.arange(PROBE_COUNT, device=device) % (model.classes or 1)
        responses, inputs = model.generate_unrounded(z, labels), [z[:1].to(model.input_dtype), labels[:1]]
    else:
        count = LABEL_PROBE_COUNT if _has_only_labels(model) else PROBE_COUNT
        images = _create_probe_images(random, count, shape).to(device)
        responses, inputs = _compute_outputs(model, images), [model.preprocess(images[:1])]
        if model.is_function:
            digest = _hash_function(model, shape, device)
    libraries = {type(module).__module__.partition(".")[0] for module in model.network.modules()} | {"torch"}
    versions = [
        f"{name} {getattr(sys.modules.get(name), '__version__', '')}"
        for name in sorted(libraries & _LIBRARIES)
    ]
    return digest, {
        "weights": model.fingerprint,
        "answers": _project_outputs(responses, random),
        "tolerance": TOLERANCE if model.input_dtype.itemsize > 2 else HALF_TOLERANCE,
        "calls": _hash_calls(model, inputs) if model.differentiable else None,
        "runtime": ", ".join([*versions, device.type]),
    }


def _create_probe_images(random: np.random.RandomState, count: int, shape: tuple[int, ...]) -> Tensor:
    """Return 8-bit images in 0..1, from a few coloured cells to pure noise, and from dark to bright."""
    images = []
    for index in range(count):
        side = (3, 7, 16, max(shape[1:]))[index % 4]
        cells = torch.tensor(random.rand(1, shape[0], side, side) ** (1 + index % 3), dtype=torch.float32)
        images.append(F.interpolate(cells, shape[1:]))
    return (torch.cat(images) * 255).round() / 255


def _hash_function(model: Classifier, shape: tuple[int, ...], device: torch.device) -> str:
    """Return a hash of a function's name and rounded outputs, as it has no weights."""
    noise = torch.rand(PROBE_COUNT, *shape, generator=torch.Generator().manual_seed(0)).to(device)
    responses = " ".join(
        f"{value:.2e}" for value in model.compute_raw_outputs(noise)[:, :10].flatten().tolist()
    )
    return hashlib.sha256(f"{model.fingerprint} {responses}".encode()).hexdigest()


def _hash_calls(model: Model, inputs: list[Tensor]) -> str | None:
    """Return a hash of the torch calls, which detects edits that no probe triggers. None if they vary."""
    first_log, second_log = logs = CallLog(), CallLog()
    for log in logs:
        with log:
            model.network(*inputs)
    if isinstance(model, Classifier):
        model.query_count.add(len(logs))
    is_repeatable = first_log.entries == second_log.entries
    return hashlib.sha256(str(first_log.entries).encode()).hexdigest() if is_repeatable else None


class CallLog(TorchFunctionMode):
    """Records the torch functions called in its context, with their constants and tensor shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[str, object]] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.entries.append(
            (getattr(func, "__name__", ""), _summarize_argument([*args, *(kwargs or {}).values()]))
        )
        return func(*args, **(kwargs or {}))


def _summarize_argument(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_summarize_argument(item) for item in value]
    if isinstance(value, Tensor):
        return list(value.shape)
    if isinstance(value, float):  # it may have been computed, and then its last bits vary with the hardware
        return f"{value:.4g}"
    return value if isinstance(value, int | str | slice) else None
