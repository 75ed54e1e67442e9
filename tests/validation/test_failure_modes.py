import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from advattack.validation.distances import UNIT
from advattack.validation.failure_modes import FailureModes, compute_mode_radius


def count_modes(modes):
    return sum(map(len, modes.prototypes.values()))


def test_repeat_joins_the_nearest_failure_mode_of_its_prediction_or_none():
    modes = FailureModes(radius=1)
    modes.assign_modes(torch.tensor([[0], [3 * UNIT]]), np.array([4, 4]))
    mode_indices = modes.find_modes(
        torch.tensor([[3 * UNIT - 9], [9], [9], [3 * UNIT // 2]]), np.array([4, 4, 5, 4])
    )
    assert (mode_indices.tolist(), count_modes(modes)) == ([1, 0, -1, -1], 2)


def assign_sequentially(points, predicted, radius):
    prototypes, numbers = {}, []
    for point, predicted_class in zip(points.double().numpy() / UNIT, predicted, strict=True):
        class_prototypes = prototypes.setdefault(predicted_class, [])
        distances = [np.linalg.norm(point - prototype) for prototype in class_prototypes]
        if min(distances, default=np.inf) > radius:
            numbers.append(len(class_prototypes))
            class_prototypes.append(point)
        else:
            numbers.append(int(np.argmin(distances)))
    return numbers, sum(map(len, prototypes.values()))


@given(seed=st.integers(0, 999), count=st.sampled_from([0, 1, 40, 1100]), cut=st.floats(0, 1))
def test_failure_modes_follow_their_definition_however_the_attacks_are_divided(seed, count, cut):
    rng = np.random.default_rng(seed)
    points, predicted = torch.from_numpy(rng.integers(0, UNIT, (count, 4))).short(), rng.integers(0, 2, count)
    modes, split = FailureModes(0.8001), int(cut * count)
    numbers = [
        *modes.assign_modes(points[:split], predicted[:split]),
        *modes.assign_modes(points[split:], predicted[split:]),
    ]
    assert (numbers, count_modes(modes)) == assign_sequentially(points, predicted, 0.8001)


def test_thousands_of_variants_of_one_image_are_one_failure_mode_for_each_wrong_prediction():
    rng = np.random.default_rng(0)
    real = torch.from_numpy(rng.integers(0, UNIT, (200, 49))).short()
    variants = real[0] + torch.from_numpy(rng.integers(-150, 150, (3000, 49))).short()
    modes = FailureModes(compute_mode_radius(real))
    assert not modes.assign_modes(variants, np.arange(3000) % 2).any()
    assert count_modes(modes) == 2
