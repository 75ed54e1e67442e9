import copy

import pandas as pd
import pytest
import torch
import toy_images
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

import advattack
from advattack import AdvattackError, NaturalSearch
from advattack.models.logits import compute_log_odds
from advattack.perturbations.ranges import PerturbationRanges
from advattack.repair.mix import PerturbationMix
from advattack.storage.split_export import _get_directory_names


@pytest.fixture
def model(weights):
    model = toy_images.build()
    model.load_state_dict(torch.load(weights))
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_transform_beats_random_corners_and_preserves_model_state(model, device):
    torch.manual_seed(0)
    images, labels = (item.to(device) for item in toy_images.generate_stripes(64, 1))
    before = copy.deepcopy(model.to(device).state_dict())
    with torch.no_grad():
        perturbed = NaturalSearch(model, strength=0.5)(images, labels)
    assert all(item.training for item in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(perturbed[32:], images[32:])
    assert not perturbed.requires_grad

    mix = PerturbationMix.from_space(PerturbationRanges(strength=0.5))
    corners = mix.render(images[:32], mix.sample_strengths(*mix.sample_bounds(32), corner_fraction=1))
    searched, random = (
        compute_log_odds(model.eval()(each), labels[:32]) for each in (perturbed[:32], corners)
    )
    assert (searched < random).float().mean() > 0.8


def test_normalized_batch_gives_the_same_images(model):
    images, labels = toy_images.generate_stripes(8, 1)
    mean, std = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), 0.25
    torch.manual_seed(0)
    plain = NaturalSearch(model.eval(), changes=["warmth", "exposure"])(images, labels)
    search = NaturalSearch(
        lambda x: model(x * std + mean), changes=["warmth", "exposure"], mean=[0.4, 0.5, 0.6], std=std
    )
    torch.manual_seed(0)
    torch.testing.assert_close(search((images - mean) / std, labels) * std + mean, plain)
    with pytest.raises(AdvattackError, match="mean and std"):
        NaturalSearch(model)((images - mean) / std, labels)
    with pytest.raises(AdvattackError, match="Did you mean blur"):
        NaturalSearch(model, changes=["blurr"])


def test_transform_takes_groups_and_custom_perturbations(model):
    images, labels = toy_images.generate_stripes(8, 1)
    invert = advattack.Perturbation("invert", lambda image, magnitude, rng: 255 - image)
    torch.manual_seed(0)
    inverted = NaturalSearch(model, changes=[invert], share=1)(images, labels)
    torch.testing.assert_close(inverted, 1 - images, rtol=0, atol=1 / 255)
    perturbed = NaturalSearch(model, changes=["weather", "occlusion", "blur"])(images, labels)
    assert (perturbed != images).flatten(1).any(1).tolist() == [True] * 4 + [False] * 4


def test_split_export_groups_by_source_image(base_overrides, cli, tmp_path):
    advattack.run(
        *base_overrides,
        "search=pgd",
        "search.epsilon=16",
        "search.sweep=[]",
        "search.steps=3",
        "seeds=2",
        output=tmp_path / "run",
    )
    assert cli("export", tmp_path / "run", "--to", tmp_path / "out", "--split", "0.3")[0] == 0
    index = pd.read_csv(tmp_path / "out/index.csv")
    assert (index.groupby("source")["split"].nunique() == 1).all()
    assert index["source"].duplicated().any()
    assert 0.15 < (index["split"] == "val").mean() < 0.45
    for split, rows in index.groupby("split"):
        expected = {(str(tmp_path / "out" / row.file), row.label) for row in rows.itertuples()}
        assert set(ImageFolder(tmp_path / "out" / split).samples) == expected


@given(
    st.lists(
        st.text(max_size=5) | st.sampled_from(["..", "a/b", "a_b", "A_B"]),
        min_size=2,
        max_size=12,
        unique=True,
    )
)
def test_class_directories_are_safe_and_sorted_by_label(names):
    directories = _get_directory_names(names)
    assert directories == sorted(directories)
    assert len({directory.casefold() for directory in directories}) == len(names)
    assert all(
        directory and "/" not in directory and not directory.startswith(".") for directory in directories
    )
