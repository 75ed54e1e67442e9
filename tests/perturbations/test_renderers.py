import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from advattack.natural.perturbed_images import PerturbedImages
from advattack.perturbations.opencv_renderer import SourceImage
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import (
    DEFAULT_NAMES,
    format_perturbations,
)
from advattack.perturbations.render_parameters import Box, RenderParameters
from advattack.perturbations.torch_renderer import render_views

QUICK = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def make_smooth_pixels(rng, channels, height, width):
    coarse = Image.fromarray(rng.integers(40, 200, (4, 4, 3), np.uint8)).resize(
        (width, height), Image.BICUBIC
    )
    return np.array(coarse).transpose(2, 0, 1)[:channels]


def apply_perturbations(pixels, **magnitudes):
    image = SourceImage(pixels, Box(0, 0, *pixels.shape[1:]))
    return image.render_full(
        RenderParameters.from_arrays(
            PerturbationRanges().expand_magnitudes(magnitudes), *pixels.shape[1:], len(pixels)
        ),
        0,
    ).astype(int)


@st.composite
def draw_source_images(draw):
    height, width, top, left = (draw(st.integers(*ends)) for ends in ((8, 40), (8, 40), (0, 9), (0, 9)))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    pixels = make_smooth_pixels(rng, draw(st.sampled_from([1, 3])), height + 2 * top, width + 2 * left + 1)
    return SourceImage(pixels, Box(top, left, height, width)), rng


@QUICK
@given(draw_source_images())
def test_zero_magnitudes_are_the_identity(drawn):
    image, rng = drawn
    image = SourceImage(rng.integers(0, 256, image.pixels.shape, np.uint8), image.view)
    space = PerturbedImages([image], np.zeros(1), PerturbationRanges(), torch.device("cpu"))
    zeros = np.zeros((1, space.dimensions))
    assert np.array_equal(image.render_full(space.build_parameters(zeros), 0), image.pixels)
    assert torch.equal(space.render(zeros, 0)[0], torch.tensor(image.clean_view) / 255)


@QUICK
@given(draw_source_images(), st.sampled_from([0.5, 1, 4]))
def test_stored_magnitudes_reproduce_the_queried_view(drawn, strength):
    image, rng = drawn
    space = PerturbedImages([image], np.zeros(1), PerturbationRanges(strength=strength), torch.device("cpu"))
    normalized_magnitudes = space.ranges.sample_uniform(rng, 3)
    queried = image.render_view(space.build_parameters(normalized_magnitudes), 2)
    printed = RenderParameters.from_arrays(
        space.ranges.expand_magnitudes(
            space.ranges.get_active_perturbations(space.compute_magnitudes(normalized_magnitudes), 2)
        ),
        *space.shape,
    )
    assert np.array_equal(image.render_full(printed, 0)[:, *image.view.slices], queried)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("channels", [1, 3])
def test_renderers_agree_on_mixed_image_sizes(device, channels):
    rng = np.random.default_rng(0)
    images = [
        SourceImage(make_smooth_pixels(rng, channels, h, w), Box((h - 48) // 2, (w - 48) // 2, 48, 48))
        for h, w in ((50, 81), (70, 50))
    ]
    space = PerturbedImages(images, np.zeros(2), PerturbationRanges(), torch.device(device))
    normalized_magnitudes, cases = np.sign(space.ranges.sample_uniform(rng, 12)), np.arange(12) % 2
    on_device = space.render_on_device(normalized_magnitudes, cases)
    assert on_device.device.type == device
    difference = (
        255 * on_device.cpu()
        - space.render_exact(space.build_parameters(normalized_magnitudes), cases, range(12))
    ).abs()
    assert difference.max() < 4.5
    assert difference.mean() < 0.7


def test_ranges_match_the_manual():
    ends = PerturbationRanges().compute_magnitudes(np.array([[-1.0] * 21, [1.0] * 21]), 224)
    highest = {
        "rotate": 15,
        "shift_x": 0.06,
        "zoom": 1.15,
        "tilt_y": 0.1,
        "exposure": 1.35,
        "hue": 12,
        "blur": 1.5,
        "noise": 0.025,
    }
    assert {name: ends[name][1] for name in highest} == highest
    assert (ends["zoom"][0], ends["rotate"][0], ends["blur"][0]) == (0.87, -15, 1.5)
    assert PerturbationRanges().compute_magnitudes(np.ones((1, 21)), 32)["blur"] == 0.6
    assert PerturbationRanges(strength=0.5).compute_magnitudes(np.ones((1, 21)), 224)["rotate"] == 7.5
    assert len(DEFAULT_NAMES) == 21


def test_perturbations_match_their_descriptions():
    dot = np.zeros((1, 101, 101), np.uint8)
    dot[0, 50, 80] = 255

    def locate_dot(**magnitudes):
        return np.unravel_index(apply_perturbations(dot, **magnitudes).argmax(), dot.shape)[1:]

    assert (locate_dot(shift_x=0.06), locate_dot(shift_y=-0.06), locate_dot(zoom=1.1)) == (
        (50, 86),
        (44, 80),
        (50, 83),
    )
    assert locate_dot(rotate=15.0) == (42, 79)
    grey = np.full((3, 100, 100), 100, np.uint8)
    assert apply_perturbations(grey, shade_x=0.2)[0, 50, [0, -1]].tolist() == [80, 120]
    assert apply_perturbations(grey, vignette=0.2)[0, [0, 0, 50], [0, 50, 50]].tolist() == [80, 80, 100]
    assert apply_perturbations(grey, warmth=1.1, tint=1.06)[:, 0, 0].tolist() == [105, 106, 95]
    assert apply_perturbations(grey, haze=0.2)[0, 0, 0] == 121
    assert (apply_perturbations(grey, saturation=1.4, hue=12.0, contrast=1.25) == 100).all()
    assert apply_perturbations(grey, noise=0.025).std() == pytest.approx(0.025 * 255, rel=0.03)
    assert (
        format_perturbations({"blur": 1.1, "shift_x": -0.05, "rotate": 9.0})
        == "blur 1.1 px, shift left 5.0% and rotate 9°"
    )


def test_gradients_are_finite_and_reach_every_perturbation():
    normalized_magnitudes = torch.full((2, 21), 0.5, requires_grad=True)
    images = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).round()
    render_views(
        images, PerturbationRanges().compute_exact_magnitudes(normalized_magnitudes, 16)
    ).square().sum().backward()
    assert normalized_magnitudes.grad.isfinite().all()
    assert normalized_magnitudes.grad.all()
