import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advattack.errors import AdvattackError
from advattack.latent.fitness import F1, F2, Function
from advattack.tasks.criterion import Criterion

NAMES = ("cat", "dog", "7", "ship")


@given(st.integers(0, 1000), st.none() | st.integers(0, 3))
def test_margin_is_negative_iff_criterion_is_met(seed, target):
    rng, criterion = np.random.default_rng(seed), Criterion(target)
    probabilities, labels = rng.dirichlet(np.full(4, 0.3), 50).astype(np.float32), rng.integers(4, size=50)
    predicted = probabilities.argmax(1)
    expected = [p != label and target in (None, p) for p, label in zip(predicted, labels, strict=True)]
    assert criterion.is_met(predicted, labels).tolist() == expected
    for outputs in (probabilities, np.eye(4, dtype=np.float32)[predicted]):
        margin = criterion.compute_margins(outputs, labels)
        assert np.isfinite(margin).all()
        assert (margin < 0).tolist() == expected


def test_margin_is_in_log_odds():
    probabilities = np.array([[0.6, 0.3, 0.1]])
    assert Criterion().compute_margins(probabilities, 0) == pytest.approx(np.log(2))
    assert Criterion(2).compute_margins(probabilities, 0) == pytest.approx(np.log(6))


def test_margin_resolves_probabilities_down_to_underflow():
    probabilities = np.array([[1, 1e-32], [1, 1e-36], [1, 0]], np.float32)
    margins = Criterion().compute_margins(probabilities, 0)
    assert margins[:2] == pytest.approx(np.log([1e32, 1e36]))
    assert margins[1] < margins[2] < np.inf


@pytest.mark.parametrize(("setting", "target"), [(None, None), (0, 0), ("dog", 1), ("7", 2), ("3", 3)])
def test_target_is_a_number_or_a_name(setting, target):
    assert Criterion.from_target(setting, NAMES) == Criterion(target)


@pytest.mark.parametrize(
    ("setting", "message"), [("shipp", "Did you mean ship"), (4, "0 to 3"), (-1, "0 to 3")]
)
def test_unknown_target_is_rejected(setting, message):
    with pytest.raises(AdvattackError, match=message):
        Criterion.from_target(setting, NAMES)


@pytest.mark.parametrize("fitness", [F1(), F2()])
def test_targeted_fitness_ignores_other_misclassifications(fitness):
    correct, other_class, nearer, on_target = fitness.score(
        np.array([[0.9, 0.09, 0.01], [0.09, 0.9, 0.01], [0.7, 0.1, 0.2], [0.4, 0.1, 0.5]]),
        np.zeros(4, int),
        Criterion(2),
    )
    assert correct == other_class < nearer < on_target


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda p, y: p, r"shape \(2, 2\)"), (lambda p, y: y * np.nan, "NaN"), (lambda p: p, "is called as")],
)
def test_faulty_fitness_function_is_named(function, message):
    with pytest.raises(AdvattackError, match=message):
        Function(function=function).score(np.eye(2), np.arange(2), Criterion())
