"""The image functions of the weather, digital and occlusion perturbations."""

import io
import math
from itertools import pairwise

import cv2
import numpy as np
import pytest
from PIL import Image

from advattack.perturbations.digital import apply_downscale, apply_jpeg, apply_motion_blur
from advattack.perturbations.occlusion import apply_occlusion, get_occlusion_mask
from advattack.perturbations.registry import PERTURBATIONS
from advattack.perturbations.weather import (
    FOG_COLOR,
    apply_fog,
    apply_glare,
    apply_rain,
    apply_shadow,
    apply_snow,
)

EFFECTS = (
    apply_rain,
    apply_snow,
    apply_fog,
    apply_glare,
    apply_shadow,
    apply_jpeg,
    apply_downscale,
    apply_motion_blur,
    apply_occlusion,
)
LIMITS = {effect: PERTURBATIONS[effect.__name__.removeprefix("apply_")].limit for effect in EFFECTS}
SEEDED_EFFECTS = [effect for effect in LIMITS if effect not in (apply_jpeg, apply_downscale)]


class UniformOnlyGenerator:
    """A generator with no method but `random`, whose stream is the most stable across NumPy versions."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed).random


def render(effect, image, magnitude, seed=0, **position):
    return effect(image, magnitude, UniformOnlyGenerator(seed), **position)


def make_image(height, width, channel_count=3):
    """Return a read-only image with detail at several scales."""
    rng = np.random.default_rng(1)
    octaves = [cv2.resize(rng.random((size, size, channel_count)), (width, height)) for size in (4, 16, 64)]
    image = (85 * sum(octaves)).astype(np.uint8).reshape(height, width, channel_count)
    image.flags.writeable = False
    return image


def make_flat_image(value, height=256, width=320):
    return np.full((height, width, 1), value, np.uint8)


def compute_distortion(image, perturbed):
    return np.abs(perturbed.astype(float) - image).mean()


@pytest.mark.parametrize(
    "shape",
    [(256, 341, 3), (400, 300, 1), (64, 64, 1), (32, 32, 3), (8, 8, 1), (8, 90, 3), (90, 8, 1)],
    ids=str,
)
@pytest.mark.parametrize("effect", LIMITS)
def test_effect_meets_contract(effect, shape):
    image, limit = make_image(*shape), LIMITS[effect]
    outputs = [render(effect, image, strength * limit) for strength in (1e-4, 0.5, 1, 2, 4)]

    for output in outputs:
        assert (output.shape, output.dtype) == (shape, np.uint8)
        assert not np.shares_memory(output, image)
    np.testing.assert_array_equal(image, make_image(*shape))
    np.testing.assert_array_equal(render(effect, image, 4 * limit), outputs[-1])

    distortions = [compute_distortion(image, output) for output in outputs]
    assert distortions[0] < 0.05
    assert distortions == sorted(distortions)
    assert distortions[-1] > 0
    if min(shape[:2]) >= 32:
        assert distortions[0] < distortions[2] < distortions[3] < distortions[4]


@pytest.mark.parametrize("effect", LIMITS)
def test_effect_accepts_strided_view(effect):
    view = make_image(48, 64)[::-1, ::2, ::-1]
    expected = render(effect, view.copy(), LIMITS[effect])
    np.testing.assert_array_equal(render(effect, view, LIMITS[effect]), expected)


@pytest.mark.parametrize("effect", SEEDED_EFFECTS)
def test_seed_changes_pattern(effect):
    first, second = (render(effect, make_image(96, 96), 2 * LIMITS[effect], seed) for seed in (0, 1))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("effect", [apply_rain, apply_snow, apply_fog, apply_glare, apply_shadow])
def test_weather_grows_at_every_pixel(effect):
    image = make_flat_image(100)
    changes = [
        np.abs(render(effect, image, strength * LIMITS[effect]) - 100.0) for strength in (1, 1.1, 2, 4)
    ]
    for weaker, stronger in pairwise(changes):
        assert (stronger - weaker).min() >= -1  # rounding


@pytest.mark.parametrize("seed", range(3))
def test_rain_streaks_are_near_vertical(seed):
    rain = render(apply_rain, make_flat_image(0), 0.1, seed).astype(float)
    assert np.abs(np.diff(rain, axis=1)).mean() > 2 * np.abs(np.diff(rain, axis=0)).mean()


def test_snow_is_many_small_flakes_that_cover_magnitude():
    snow = render(apply_snow, make_flat_image(0), 0.05)[..., 0]
    is_flake = snow > snow.max() / 3
    component_count, _, statistics, _ = cv2.connectedComponentsWithStats(is_flake.astype(np.uint8))
    assert component_count > 100
    assert statistics[1:, cv2.CC_STAT_AREA].max() < 0.005 * snow.size
    assert is_flake.mean() == pytest.approx(0.05, rel=0.3)


def test_fog_has_requested_optical_depth_and_thickens_upwards():
    fog = render(apply_fog, np.zeros((128, 160, 3), np.uint8), 0.8)
    optical_depth = -np.log(1 - fog / FOG_COLOR)
    assert optical_depth.mean() == pytest.approx(0.8, rel=0.02)
    assert optical_depth[:32].mean() > optical_depth[-32:].mean()


@pytest.mark.parametrize("seed", range(3))
def test_glare_saturates_near_top_edge_only(seed):
    glare = render(apply_glare, make_flat_image(0), 0.2, seed)
    assert glare[:64].max() > 230
    assert glare[192:].max() < 64


@pytest.mark.parametrize("seed", range(3))
def test_shadow_removes_requested_stops_from_about_half(seed):
    shadow = render(apply_shadow, make_flat_image(240), 2, seed)
    assert shadow.max() == 240
    assert (shadow.min() / 240) ** 2.2 == pytest.approx(1 / 4, abs=0.01)
    assert 0.35 < (shadow < 184).mean() < 0.65


@pytest.mark.parametrize(("magnitude", "quality"), [(0.5, 75), (1, 50), (2.5, 20)])
def test_jpeg_matches_pillow_codec(magnitude, quality):
    image, buffer = make_image(48, 64), io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=quality, subsampling="4:4:4")
    assert compute_distortion(np.asarray(Image.open(buffer)), render(apply_jpeg, image, magnitude)) < 0.5


def test_downscale_removes_only_detail_finer_than_new_pixels():
    fine, coarse = make_flat_image(0, 100, 100), make_flat_image(0, 100, 100)
    fine[:, ::2] = 200
    coarse[:, 50:] = 200
    assert (render(apply_downscale, fine, 0.01) == 100).all()
    assert compute_distortion(coarse, render(apply_downscale, coarse, 0.01)) < 2


@pytest.mark.parametrize("seed", range(6))
def test_motion_blur_spreads_point_along_line_of_requested_length(seed):
    image = make_flat_image(0, 101, 101)
    image[50, 50] = 255
    weights = render(apply_motion_blur, image, 0.15, seed).ravel().astype(int)
    coordinates = np.indices((101, 101)).reshape(2, -1)
    minor_variance, major_variance = np.linalg.eigvalsh(np.cov(coordinates, fweights=weights))
    assert weights.sum() == pytest.approx(255, abs=10)
    assert np.average(coordinates, axis=1, weights=weights) == pytest.approx([50, 50], abs=0.5)
    assert math.sqrt(12 * major_variance) == pytest.approx(0.15 * 101, rel=0.1)
    assert minor_variance < 0.2


@pytest.mark.parametrize("magnitude", [0.06, 0.9], ids=["sparse_sum", "fourier_transform"])
@pytest.mark.parametrize("seed", [0, 2, 3])  # directions that cross the edge
def test_motion_blur_keeps_straight_edge_straight(magnitude, seed):
    image = make_flat_image(0, 160, 160)
    image[:, 80:] = 255
    blurred = render(apply_motion_blur, image, magnitude, seed)
    assert np.ptp(blurred, axis=0).max() <= 1
    assert 0 < blurred[0, 79, 0] < 255


@pytest.mark.parametrize(("height", "width"), [(256, 341), (32, 32), (300, 100)])
@pytest.mark.parametrize(("x", "y"), [(0, 0), (1, -1), (-0.5, 1)])
def test_occlusion_mask_has_requested_area_and_contains_every_change(height, width, x, y):
    smaller_mask, mask = (get_occlusion_mask(height, width, area, x, y) for area in (0.04, 0.16))
    assert (mask.shape, mask.dtype) == ((height, width), bool)
    assert [smaller_mask.mean(), mask.mean()] == pytest.approx([0.04, 0.16], rel=0.05)
    assert mask[smaller_mask].all()

    black, white = (
        render(apply_occlusion, make_flat_image(value, height, width), 0.16, x=x, y=y) for value in (0, 255)
    )
    assert (black[~mask] == 0).all()
    assert (white[~mask] == 255).all()
    assert (black == white)[mask].mean() > 0.8  # opaque, except at the defocused edge


def test_occlusion_position_stays_in_central_square():
    def get_centroid(x, y):
        return np.argwhere(get_occlusion_mask(100, 300, 0.005, x, y)).mean(axis=0)

    assert get_centroid(0, 0) == pytest.approx([49.5, 149.5], abs=2)
    assert get_centroid(1, -1) == pytest.approx([14.5, 184.5], abs=2)
