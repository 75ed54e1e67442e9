import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from advattack.tasks.base import Targets
from advattack.tasks.classification import CERTAIN_MARGIN, Classification

CLASS_COUNT = 4


def build_targets(labels, **options):
    labels = torch.as_tensor(labels)
    return Targets(labels, torch.eye(CLASS_COUNT, dtype=torch.bool)[labels], **options)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.sampled_from([None, 2]), st.sampled_from([None, 0.3, 0.9]))
def test_margin_is_negative_exactly_for_a_counted_prediction(seed, target_class, min_confidence):
    generator = torch.Generator().manual_seed(seed)
    logits = (3 * torch.randn(64, CLASS_COUNT, generator=generator)).round()  # with many ties
    labels = torch.randint(CLASS_COUNT, (64,), generator=generator)
    targets = build_targets(labels, target_class=target_class, min_confidence=min_confidence)
    predicted = logits.argmax(1)
    expected = (predicted != labels) & (logits.softmax(1).amax(1) >= (min_confidence or 0))
    if target_class is not None:
        expected &= predicted == target_class
    assert torch.equal(Classification().compute_margins(logits, targets) < 0, expected)
    assert torch.equal(Classification().is_correct(logits, targets), predicted == labels)


def test_margins_do_not_saturate_and_stay_finite():
    logits = torch.tensor([[1000.0, 0, -5, -5], [0, -torch.inf, -torch.inf, -torch.inf]])
    margins = Classification().compute_margins(logits, build_targets([0, 0]))
    assert margins.tolist() == pytest.approx([1000, CERTAIN_MARGIN])
