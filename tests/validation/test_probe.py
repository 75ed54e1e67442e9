import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from advattack.data.builtin import Cifar10
from advattack.errors import AdvattackError
from advattack.models.generator_sources import BundledGenerator
from advattack.validation.distortions import DISTORTIONS, distort_images
from advattack.validation.embeddings import CPU, Embedder, load_embedder
from advattack.validation.fitting import load_bundled_probe
from advattack.validation.probe import CONFIRMED_FRACTION, REALISTIC_FRACTION, SIDE, Probe, fit_heads


def sample_features(centres, seed, noise=0.35):
    """Around axes 0 and 1 for the two classes, and axis 2 for blobs."""
    offsets = noise * torch.randn(len(centres), 16, generator=torch.Generator().manual_seed(seed))
    return F.normalize(F.one_hot(centres, 16) + offsets)


def fit_toy_probe(labels, real):
    distorted = sample_features(torch.full((200,), 2), seed=1)
    return Probe(*fit_heads(real, labels, 2, distorted, torch.arange(200)), (1, 8, 8), [1, 1], [2, 2])


def test_thresholds_hold_on_new_images_and_distortions_are_of_no_class(tmp_path):
    labels = torch.arange(600) % 2
    fit_toy_probe(labels, sample_features(labels, seed=0, noise=0.2)).save(tmp_path / "probe")
    probe = Probe.load(tmp_path / "probe")
    new, distorted = (
        sample_features(labels, seed=2, noise=0.2),
        sample_features(torch.full((600,), 2), seed=3),
    )
    assert probe.is_confirmed(new, labels.numpy()).mean() == pytest.approx(CONFIRMED_FRACTION, abs=0.06)
    assert probe.is_realistic(new).mean() == pytest.approx(REALISTIC_FRACTION, abs=0.04)
    assert not probe.is_confirmed(new, 1 - labels.numpy()).any()
    assert (probe.is_confirmed(distorted, 0) | probe.is_confirmed(distorted, 1)).mean() < 0.03
    assert probe.is_realistic(distorted).mean() < 0.03


def test_classes_that_the_features_cannot_tell_apart_are_never_confirmed():
    labels = torch.arange(300) % 2
    probe = fit_toy_probe(labels, sample_features(labels * 0, seed=0))
    assert probe.calibration.confirmed_share == 0
    assert not probe.is_confirmed(sample_features(labels * 0, seed=2), labels.numpy()).any()


def test_damaged_probe_is_named(tmp_path):
    (tmp_path / "probe").write_bytes(b"not a probe")
    with pytest.raises(AdvattackError, match="Delete it"):
        Probe.load(tmp_path / "probe")


@given(st.sampled_from([1, 3]), st.integers(4, 40), st.integers(4, 40))
def test_every_distortion_alters_an_image_of_any_shape(channels, height, width):
    rng = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (3 * len(DISTORTIONS), channels, height, width), generator=rng).byte()
    distorted = distort_images(pixels, rng)
    assert (distorted.shape, distorted.dtype) == (pixels.shape, torch.uint8)
    assert (distorted != pixels).flatten(1).any(1).all()


def test_skipping_patch_tokens_in_the_last_mlp_preserves_features(hub):
    embed, images = Embedder(28, CPU), torch.randint(256, (2, 3, 8, 8)).byte()
    spared = embed(images)
    embed.network.blocks[-1].norm2._forward_pre_hooks.clear()
    torch.testing.assert_close(spared, embed(images), atol=5e-3, rtol=0)


def test_bundled_probe_takes_real_images_and_not_distortions(hub, data_directory):
    test, probe, embed = (
        Cifar10().load("test"),
        load_bundled_probe("cifar10", (3, 32, 32)),
        load_embedder(SIDE),
    )
    pixels, labels = test.pixels[:100], test.labels[:100]
    real = embed(pixels)
    assert probe.is_confirmed(real, labels).mean() > 0.6
    assert probe.is_realistic(real).mean() > 0.85
    assert not probe.is_confirmed(real, (labels + 1) % 10).any()
    z, classes = 4 * torch.randn(30, 1024, generator=torch.Generator().manual_seed(0)), torch.arange(30) % 10
    generator = BundledGenerator().load("cifar10", torch.device("cpu"))
    wild = (255 * generator(z[:, : generator.latent_dim], classes)).round().byte()
    tiles = pixels[:30].reshape(30, 3, 8, 4, 8, 4)[:, :, [5, 2, 7, 0, 3, 6, 1, 4]][
        ..., [3, 6, 1, 4, 7, 0, 5, 2], :
    ]
    for distorted, asked in (
        (embed(wild), classes.numpy()),
        (embed(tiles.reshape(30, 3, 32, 32)), labels[:30]),
    ):
        assert np.count_nonzero(probe.is_realistic(distorted) | probe.is_confirmed(distorted, asked)) <= 3
