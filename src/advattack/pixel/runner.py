"""Runs a pixel experiment: the missing work units on a thread pool, then the summary."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event

import numpy as np
import torch
from tqdm import tqdm

from advattack.cores import resolve_workers
from advattack.data.image_collection import ImageCollection
from advattack.errors import AdvattackError, wrap_errors
from advattack.experiment.runner import Runner
from advattack.hardware import limit_torch_threads, resolve_device, use_exact_float32
from advattack.models.auto_training import load_or_train
from advattack.models.classifier import Classifier
from advattack.models.identity import LABEL_PROBE_COUNT, add_run_images, compute_provenance, verify_model
from advattack.models.inputs import check_on_images, get_crop_slices, load_model_images, read_crops
from advattack.pixel.config import PixelConfig, get_finished_images
from advattack.pixel.examples import write_examples
from advattack.pixel.failures import load_failures
from advattack.pixel.schema import PixelManifest
from advattack.pixel.shards import ShardWriter
from advattack.pixel.summary import build_summary
from advattack.pixel.work_unit import AttackRunner, build_attack_runner
from advattack.storage import ResultStore
from advattack.tasks.criterion import Criterion

WorkUnit = tuple[int, np.ndarray]  # a seed, and image indices


class PixelRunner(Runner[PixelConfig]):
    summarizes_partial_results = False
    attack_runner: AttackRunner
    images: ImageCollection  # with the model's predictions as labels, where the dataset has none
    requested_indices: np.ndarray

    @contextmanager
    def configure_libraries(self) -> Iterator[None]:
        # One thread for each work unit, since torch's threads would make the last bits depend on `workers`.
        with limit_torch_threads(1), use_exact_float32(), torch.inference_mode(False):
            yield

    def open_store(self) -> ResultStore:
        config, device = self.config, resolve_device(self.config.device)
        victim = self._load_victim(device)
        images = load_model_images(victim, config.dataset)
        check_on_images(victim, images, config.check)
        criterion = Criterion.from_target(config.target, images.class_names)
        example = torch.from_numpy(read_crops(victim, images, images.get_balanced_indices(4))).to(device)
        self.attack_runner = build_attack_runner(config.search, victim, example / 255, criterion)
        indices, labels = _select_images(images, config.images, self.attack_runner)
        self.requested_indices = _filter_by_label(config, labels, indices, len(images.class_names))
        self.images, self.hardware = images.replace(labels=labels), {"device": device.type}
        return self._create_store(images, indices, labels[indices])

    def run_units(self, store: ResultStore) -> None:
        config, labels = self.config, self.images.labels
        assert labels is not None
        # A result that predates the check resumes without it, so that all its rows are comparable.
        check_queries = PixelManifest.from_json(store.manifest).check_queries or 0
        runner = dataclasses.replace(self.attack_runner, check_queries=check_queries)
        writer = ShardWriter(store, runner, self.images)

        def run_unit(unit: WorkUnit) -> int:
            seed, indices = unit
            images = [self.images.read(index) for index in indices]
            views = [image[get_crop_slices(runner.grader.victim, image)] for image in images]
            crops = np.stack(views)
            with wrap_errors("The attack failed", "Finished work is saved."):
                result = runner(seed, indices, crops, labels[indices], self.images.get_alternatives(indices))
            writer.write(seed, indices, images, result)
            return len(indices)

        finished = get_finished_images(store)
        missing = {seed: np.setdiff1d(self.requested_indices, list(finished[seed])) for seed in config.seeds}
        worker_count = 1 if runner.device.type == "cuda" else resolve_workers(config.workers)
        if total := sum(map(len, missing.values())):
            with tqdm(desc=config.search.kind, total=total, unit="image", delay=2, mininterval=1) as bar:
                units = _split_into_units(missing, runner.unit_size)
                _run_in_threads(run_unit, units, worker_count, runner.model.stop, bar.update)

    def finish_run(self, store: ResultStore) -> None:
        failures = load_failures(store, self.config, include_all=False)
        write_examples(store, failures, self.images, self.attack_runner.grader.victim)

    def write_summary(self, store: ResultStore) -> None:
        store.write_summary(build_summary(store).to_json())

    def verify_provenance(self, store: ResultStore, names: set[str]) -> None:
        if "dataset" in names:
            raise AdvattackError("A pixel run's attacks are stored whole. Leave out dataset.")
        victim = self._load_victim(resolve_device(self.config.device))
        verify_model(store, "classifier", victim, store.manifest["shape"])

    def _load_victim(self, device: torch.device) -> Classifier:
        return load_or_train(self.config.classifier, self.config.dataset, device).to(device)

    def _create_store(self, images: ImageCollection, indices: np.ndarray, labels: np.ndarray) -> ResultStore:
        """Create or open the output directory for the images at `indices`, whose labels are `labels`."""
        runner = self.attack_runner
        victim = runner.grader.victim
        probe_indices = indices[images.select(indices).get_balanced_indices(LABEL_PROBE_COUNT)]
        probes = torch.from_numpy(read_crops(victim, images, probe_indices)).to(runner.device)
        models = add_run_images(compute_provenance({"classifier": victim}, runner.shape), victim, probes)
        metadata = {
            "device": runner.device.type,
            "backend": ", ".join(["torch", *runner.model.rewrites]),
            "chunk": runner.model.batch_size,
            "class_names": images.class_names,
            "labelled": images.labels is not None,
            "target": runner.criterion.target,
            "images_of_class": np.bincount(labels).tolist(),
            "shape": list(runner.shape),
            "attack": runner.attack.kind,
            "check_queries": self.config.get_check_queries(),
            "masks": runner.attack.get_masks(),
            "gradcam_layer": runner.gradcam.layer if runner.gradcam else None,
        }
        layout = runner.gradcam.tap.layout.kind if runner.gradcam else "nchw"
        # Release 0.1 misread such models, so its results for them must not resume. None matches its other results.
        method = {
            "gradients": "of logits" if victim.may_hide_gradient else None,
            "gradcam_layout": None if layout == "nchw" else layout,
        }
        fingerprint = images.compute_fingerprint(indices, resolve_workers(self.config.workers))
        return self.config.open_store(models | method | {"data": fingerprint}, metadata)


def _select_images(
    images: ImageCollection, count: int | None, runner: AttackRunner
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices to attack, and every image's label: its prediction, if the dataset has no labels."""
    labels = images.labels
    if labels is None:
        indices, labels = images.get_balanced_indices(count), np.full(len(images), -1)
        for _, batch_indices in _split_into_units({0: indices}, runner.grader.batch_size):
            crops = torch.from_numpy(read_crops(runner.grader.victim, images, batch_indices)).to(
                runner.device
            )
            labels[batch_indices] = runner.grader.compute_probabilities(crops / 255).argmax(1).cpu().numpy()
        is_eligible = runner.criterion.applies_to(labels[indices])
        indices = indices[is_eligible]
    else:
        eligible = np.flatnonzero(runner.criterion.applies_to(labels, images.alternatives))
        indices = eligible[images.select(eligible).get_balanced_indices(count)]
    if not len(indices):
        raise AdvattackError("Every image is of the target class. Choose another target.")
    return indices, labels


def _filter_by_label(
    config: PixelConfig, labels: np.ndarray, indices: np.ndarray, class_count: int
) -> np.ndarray:
    """Return those of `indices` whose label is in `config.labels`."""
    if config.labels is None:
        return indices
    selected_labels = labels[indices]
    if absent := sorted(set(config.labels) - set(selected_labels)):
        sample_hint = f" among the {config.images} chosen; raise images=" if config.images else ""
        target_hint = "" if config.target is None else ", and the images of the target class are left out"
        raise AdvattackError(
            f"No test image has the label {absent[0]}{sample_hint}. "
            f"Labels run from 0 to {class_count - 1}{target_hint}."
        )
    is_requested = np.isin(selected_labels, config.labels)
    return indices[is_requested]


def _split_into_units(missing: dict[int, np.ndarray], unit_size: int) -> Iterator[WorkUnit]:
    """Whichever units are finished, the rest split into the same units, so a resumed run has the same rows."""
    for seed, indices in missing.items():
        yield from ((seed, indices[start : start + unit_size]) for start in range(0, len(indices), unit_size))


def _run_in_threads(
    run_unit: Callable[[WorkUnit], int],
    units: Iterator[WorkUnit],
    worker_count: int,
    stop: Event,
    report_progress: Callable[[int], object],
) -> None:
    """Run `units` concurrently. On an error or an interrupt, `stop` ends the others at their next step."""
    with ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        try:
            running = {pool.submit(run_unit, unit) for unit in itertools.islice(units, worker_count)}
            while running:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    report_progress(future.result())
                running |= {pool.submit(run_unit, unit) for unit in itertools.islice(units, len(done))}
        except BaseException:
            stop.set()
            raise
