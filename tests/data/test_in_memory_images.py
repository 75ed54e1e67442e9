import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from advattack import AdvattackError
from advattack.data.image_collection import ImageCollection
from advattack.data.in_memory_images import InMemoryImages
from advattack.imaging import to_image

PIXELS, LABELS = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 10), np.uint8), [1, 0, 2, 0]
FLOATS = torch.from_numpy(PIXELS) / 255


@pytest.mark.parametrize(
    "overrides",
    [
        {"images": PIXELS, "labels": LABELS},
        {"images": (FLOATS, torch.tensor(LABELS))},
        {"images": PIXELS.transpose(0, 2, 3, 1) / 255, "labels": np.eye(3)[LABELS]},
        {"images": TensorDataset(FLOATS, torch.tensor(LABELS))},
        {"images": [(to_image(x), "abc"[y]) for x, y in zip(PIXELS, LABELS, strict=True)]},
        {"images": [{"image": to_image(x), "label": y} for x, y in zip(PIXELS, LABELS, strict=True)]},
    ],
)
def test_every_form_gives_the_same_images(overrides):
    images = InMemoryImages(**overrides).open_images("test", hold_out=False)
    assert np.array_equal([images.read(row) for row in range(len(images))], PIXELS)
    assert images.labels.tolist() == LABELS


def test_dataset_of_tensors_keeps_its_size():
    assert (
        InMemoryImages(images=TensorDataset(torch.rand(2, 3, 299, 299))).open_images("test").has_uniform_size
    )


class RandomlyAugmentedDataset(TensorDataset):
    def __getitem__(self, row):
        return torch.rand(3, 8, 8), 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": FLOATS * 2 - 1}, r"leave normalising to classifier\.mean"),
        ({"images": FLOATS, "labels": [0, 1]}, "there are 4 images"),
        ({"images": FLOATS[0, 0]}, "its shape is"),
        ({"images": []}, "it is empty"),
        ({"images": RandomlyAugmentedDataset(FLOATS)}, "random transforms"),
        ({"images": "<live Data>"}, "Pass them again"),
    ],
)
def test_invalid_data_raises(overrides, message):
    with pytest.raises(AdvattackError, match=message):
        InMemoryImages(**overrides).open_images("test")


@given(st.lists(st.integers(0, 6), min_size=1, max_size=40), st.integers(1, 45))
def test_selection_is_balanced_and_splits_partition_the_dataset(labels, count):
    images = ImageCollection(len(labels), lambda row: row, np.array(labels), ())
    chosen = images.get_balanced_indices(count)
    assert len(set(chosen)) == min(count, len(labels))
    taken, held = np.bincount(images.labels[chosen], minlength=7), np.bincount(labels, minlength=7)
    assert (taken[taken < held] >= taken.max() - 1).all()
    train, test = (
        [split.read(row) for row in range(len(split))]
        for split in map(images.select_split, ("train", "test"))
    )
    assert sorted(train + test) == list(range(len(labels)))
    assert np.array_equal(np.bincount(images.labels[test], minlength=7), -(-held // 5))
