"""A stopped run keeps its queries, a repeat makes few, and stored results belong to one model."""

import signal
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from snapshots import snapshot_directory

import advattack
from advattack import AdvattackError
from advattack.natural.classifier_oracle import MAX_SPAN_SIZE, ClassifierOracle

pytestmark = pytest.mark.usefixtures("no_report")
FRAME = {"resize": 20, "crop": 16, "interpolation": "bilinear"}
SMALL = ("images=30", "survey=0", "control=0", "search.shrink=8")
LABELS = {"outputs": "labels", "classes": 2}


class Endpoint:
    """A brightness classifier that counts its queries, and calls `fault` once after `fault_after` of them."""

    def __init__(self, fault=None, fault_after=0, threshold=0.5, class_count=2):
        self.fault, self.fault_after = fault, fault_after
        self.threshold, self.class_count, self.batch_sizes = threshold, class_count, []

    @property
    def query_count(self):
        return sum(self.batch_sizes)

    def __call__(self, images):
        self.batch_sizes.append(len(images))
        if self.fault and self.query_count > self.fault_after:
            fault, self.fault = self.fault, None
            fault()
        return self.predict(images)

    def predict(self, images):
        logits = np.full((len(images), self.class_count), -50.0)
        logits[:, 1] = 30 * (images.mean((1, 2, 3)) - self.threshold)
        logits[:, 0] = -logits[:, 1]
        return logits


class LabelEndpoint(Endpoint):
    """Returns class 0 on every synthetic probe, whose contrast is far above that of the test images."""

    def predict(self, images):
        return super().predict(images).argmax(1) * (images.std((1, 2, 3)) < 0.12)


def run_natural(images, output_directory, endpoint, *overrides, **interface):
    return advattack.run(
        *("space=natural", "audit=false", *overrides),
        dataset={"kind": "images", "path": images},
        classifier={"kind": "live", "model": endpoint, **FRAME, **interface},
        **({"output": output_directory} if output_directory else {}),
    )


def raise_connection_error():
    raise ConnectionError("503")


def send_interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture(autouse=True)
def handle_interrupts():
    """A shell's background job inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def assert_same_rows(expected, actual):
    for table in ("evaluations", "photos", "survey"):
        pd.testing.assert_frame_equal(expected.read(table), actual.read(table), check_exact=True)


@pytest.mark.parametrize(
    ("fault", "error_type", "overrides"),
    [
        (raise_connection_error, AdvattackError, ("survey=2", "search.shrink=8")),
        (raise_connection_error, AdvattackError, (*SMALL, "search=ea", "search.population=4")),
        (raise_connection_error, AdvattackError, (*SMALL, "shared=true", "chunk=3")),
        (send_interrupt, KeyboardInterrupt, ("images=30", "survey=4")),
    ],
)
def test_resume_repeats_under_a_tenth_of_the_queries(image_directory, tmp_path, fault, error_type, overrides):
    expected = run_natural(image_directory, tmp_path / "expected", uninterrupted := Endpoint(), *overrides)
    endpoint = Endpoint(fault, 0.8 * uninterrupted.query_count)
    with pytest.raises(error_type):
        run_natural(image_directory, tmp_path / "resumed", endpoint, *overrides)
    assert endpoint.query_count < uninterrupted.query_count
    resumed = run_natural(image_directory, tmp_path / "resumed", endpoint, *overrides)
    assert_same_rows(expected, resumed)
    assert endpoint.query_count < 1.1 * uninterrupted.query_count
    assert not list(resumed.path.glob("journal/*"))


class Brightness(torch.nn.Module):
    def forward(self, images):
        lightness = 30 * (images.mean((1, 2, 3)) - 0.5)
        return torch.stack([-lightness, lightness], 1)


def test_error_within_a_span_of_batches_repeats_no_query(image_directory, tmp_path, monkeypatch):
    compute_scores, answered_calls, failing_calls = ClassifierOracle._compute_scores, [], set()

    def compute_or_fail(oracle, views, batch):
        if len(answered_calls) in failing_calls:
            raise AdvattackError("out of memory")
        answered_calls.append(len(views))
        return compute_scores(oracle, views, batch)

    def run_module(name):
        return run_natural(image_directory, tmp_path / name, Brightness(), *SMALL, "chunk=1", "workers=1")

    monkeypatch.setattr(ClassifierOracle, "_compute_scores", compute_or_fail)
    expected, expected_count = run_module("expected"), len(answered_calls)
    answered_calls.clear()
    failing_calls.add(MAX_SPAN_SIZE + 3)
    with pytest.raises(AdvattackError, match="out of memory"):
        run_module("resumed")
    failing_calls.clear()
    assert_same_rows(expected, run_module("resumed"))
    assert len(answered_calls) == expected_count


def test_resume_discards_a_torn_or_corrupt_journal_tail(image_directory, tmp_path):
    expected = run_natural(image_directory, tmp_path / "expected", uninterrupted := Endpoint(), *SMALL)
    endpoint = Endpoint(raise_connection_error, 0.8 * uninterrupted.query_count)
    with pytest.raises(AdvattackError, match="Finished work is saved"):
        run_natural(image_directory, tmp_path / "resumed", endpoint, *SMALL)
    torn, corrupt = (tmp_path / f"resumed/journal/block00000-{stage}.bin" for stage in ("search", "clean"))
    torn.write_bytes(torn.read_bytes()[:-7])
    corrupt.write_bytes(corrupt.read_bytes()[:-30] + bytes(30))
    assert_same_rows(
        expected, run_natural(image_directory, tmp_path / "resumed", endpoint, *SMALL, "chunk=5")
    )


def test_journal_size_does_not_grow_with_the_class_count(image_directory, tmp_path):
    endpoint = Endpoint(raise_connection_error, 150, class_count=1000)
    with pytest.raises(AdvattackError, match="503"):
        run_natural(image_directory / "dark", tmp_path, endpoint, *SMALL, "check=false")
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("journal/*")) < 150 * 128


@pytest.mark.parametrize(
    ("endpoint_type", "interface", "max_query_count"), [(Endpoint, {}, 6), (LabelEndpoint, LABELS, 14)]
)
def test_rerun_makes_few_queries(image_directory, tmp_path, endpoint_type, interface, max_query_count):
    expected_summary = run_natural(image_directory, tmp_path, endpoint_type(), *SMALL, **interface).summary
    result = run_natural(image_directory, tmp_path, endpoint := endpoint_type(), *SMALL, **interface)
    assert result.summary == expected_summary
    assert endpoint.query_count <= max_query_count


def test_small_run_spends_few_queries_on_checks(image_directory, tmp_path):
    result = run_natural(image_directory, tmp_path, endpoint := Endpoint(), *SMALL, "search.shrink=false")
    assert endpoint.query_count - result.summary["queries"] - result.summary["images"] <= 35


def test_rerun_checks_a_model_that_was_never_checked(image_directory, tmp_path):
    run_natural(image_directory, tmp_path, Endpoint(threshold=0.0), *SMALL, "check=false")
    with pytest.raises(AdvattackError, match="input_range"):
        run_natural(image_directory, tmp_path, Endpoint(threshold=0.0), *SMALL)


def test_chunk_limits_every_request(image_directory, tmp_path):
    run_natural(image_directory, tmp_path, endpoint := Endpoint(), *SMALL, "chunk=3")
    assert max(endpoint.batch_sizes) == 3


def test_retrained_label_function_never_gets_stored_results(image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thresholds = (0.5, 0.53, 0.47, 0.53)
    first, second, third, repeated = (
        run_natural(image_directory, None, LabelEndpoint(threshold=threshold), *SMALL, **LABELS)
        for threshold in thresholds
    )
    assert first.manifest["behaviour"] == second.manifest["behaviour"] == third.manifest["behaviour"]
    assert len({first.path, second.path, third.path}) == 3
    assert repeated.path == second.path
    expected_files = snapshot_directory(first.path)
    with pytest.raises(AdvattackError, match="outputs on the run's own images differ"):
        run_natural(image_directory, first.path, LabelEndpoint(threshold=0.53), *SMALL, **LABELS)
    retrained = {"kind": "live", "model": LabelEndpoint(threshold=0.53), **FRAME, **LABELS}
    with pytest.raises(AdvattackError, match="outputs on the run's own images differ"):
        advattack.audit(first, classifier=retrained)
    assert snapshot_directory(first.path) == expected_files


def test_journal_is_not_replayed_for_a_retrained_function(image_directory, tmp_path):
    overrides = (*SMALL, "check=false")
    with pytest.raises(AdvattackError, match="503"):
        run_natural(
            image_directory, tmp_path, LabelEndpoint(raise_connection_error, 200), *overrides, **LABELS
        )
    with pytest.raises(AdvattackError, match="own images differ"):
        run_natural(image_directory, tmp_path, LabelEndpoint(threshold=0.56), *overrides, **LABELS)


def test_directory_with_only_clean_queries_is_taken_over(image_directory, tmp_path):
    overrides = (*SMALL, "check=false")
    expected = run_natural(
        image_directory, tmp_path / "expected", LabelEndpoint(threshold=0.7), *overrides, **LABELS
    )
    failing = LabelEndpoint(raise_connection_error, expected.summary["outside_budget"])
    with pytest.raises(AdvattackError, match="503"):
        run_natural(image_directory, tmp_path / "run", failing, *overrides, **LABELS)
    assert [path.name for path in tmp_path.glob("run/journal/*")] == ["block00000-clean.bin"]
    actual = run_natural(
        image_directory, tmp_path / "run", LabelEndpoint(threshold=0.7), *overrides, **LABELS
    )
    assert_same_rows(expected, actual)
