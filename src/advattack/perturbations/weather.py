"""Rain, snow, fog, glare and cast shadows.

Each function takes uint8 (height, width, 1 or 3) and returns a new array of the same shape and type.
For one state of `rng`, a larger magnitude gives the same pattern, denser or stronger. Stored failures
are rendered again from their seeds, so the order of the `rng.random` calls is part of the result format.
"""

import math

import cv2
import numpy as np

from advattack.perturbations.compositing import (
    Field,
    Image,
    blend_color,
    get_coordinates,
    get_field_shape,
    sample_noise,
)

RAIN_COLOR = (205, 212, 222)
SNOW_COLOR = (246, 248, 252)
FOG_COLOR = (208, 212, 217)
SUN_COLOR = (255, 249, 232)
SHADOW_COLOR = (0, 2, 8)  # the sky still lights a shadow
DISPLAY_GAMMA = 2.2

# From far to near: (length as a fraction of the shorter side, opacity of 255, fraction of the coverage).
RAIN_LAYERS = ((0.07, 70, 0.4), (0.11, 115, 0.35), (0.17, 170, 0.25))
# From far to near: (diameter as a fraction of the shorter side, opacity of 255, fraction of the coverage).
SNOW_LAYERS = ((0.006, 230, 0.35), (0.013, 255, 0.4), (0.028, 215, 0.25))


def apply_rain(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` behind wind-slanted rain streaks and the mist of distant rain.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The total area of the streaks, as a fraction of the image's area.
        rng: Determines the wind and the streaks.
    """
    shape = get_field_shape(image.shape[0], image.shape[1], max_side=192, min_side=96)
    wind_angle = 0.7 * (rng.random() - 0.5)
    lengths, opacities, coverages = np.array(RAIN_LAYERS).T
    lengths = lengths * min(shape)
    particles, layer_indices = _sample_particles(magnitude * math.prod(shape), coverages / lengths, rng)

    centers = particles[:, :2] * shape[::-1]
    angles = wind_angle + 0.08 * (particles[:, 2] - 0.5)
    half_lengths = lengths[layer_indices] * (0.25 + 0.5 * particles[:, 3])
    offsets = np.stack([np.sin(angles), np.cos(angles)], axis=1) * half_lengths[:, None]
    segments = np.stack([centers - offsets, centers + offsets], axis=1).astype(np.int32)

    streaks = np.zeros(shape, np.uint8)
    for layer_index, opacity in enumerate(opacities):
        cv2.polylines(streaks, list(segments[layer_indices == layer_index]), False, (opacity,))
    streaks = np.asarray(cv2.blur(cv2.GaussianBlur(streaks, (3, 3), 0.55), (1, 5)), np.uint8)
    return blend_color(image, RAIN_COLOR, _add_mist(streaks, optical_depth=0.35 * magnitude))


def apply_snow(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` behind falling snowflakes at three distances and the mist of distant snow.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The total area of the flakes, as a fraction of the image's area.
        rng: Determines the wind and the flakes.
    """
    shape = get_field_shape(image.shape[0], image.shape[1], max_side=192, min_side=96)
    wind_slope = 1.4 * (rng.random() - 0.5)
    diameters, opacities, coverages = np.array(SNOW_LAYERS).T
    kernels = [_get_flake_kernel(diameter * min(shape), wind_slope) for diameter in diameters]
    flake_areas = np.array([kernel.sum() for kernel in kernels])
    particles, layer_indices = _sample_particles(magnitude * math.prod(shape), coverages / flake_areas, rng)

    rows, columns = (particles[:, :2] * shape).astype(np.intp).T
    variation = 0.55 + particles[:, 2] * 0.45
    flake_opacities = (opacities.take(layer_indices) * variation).astype(np.uint8)
    flakes = np.zeros(shape, np.uint8)
    # Near flakes are drawn first, so each later layer's blur puts them further out of focus.
    for layer_index in reversed(range(len(kernels))):
        in_layer = layer_indices == layer_index
        centers = np.zeros(shape, np.uint8)
        np.maximum.at(centers, (rows[in_layer], columns[in_layer]), flake_opacities[in_layer])
        np.maximum(flakes, cv2.dilate(centers, kernels[layer_index]), out=flakes)
        defocus = 0.35 * len(kernels[layer_index]) ** 0.6
        flakes = np.asarray(cv2.GaussianBlur(flakes, (5, 5), defocus), np.uint8)
    return blend_color(image, SNOW_COLOR, _add_mist(flakes, optical_depth=magnitude))


def apply_fog(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` in uneven fog that thickens towards the top, where a scene is usually further away.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The mean optical depth. A pixel at that depth keeps exp(-magnitude) of its contrast.
        rng: Determines the fog's density field.
    """
    shape = get_field_shape(image.shape[0], image.shape[1], max_side=64)
    distance = np.linspace(1.25, 0.75, shape[0], dtype=np.float32)[:, None]
    depth = distance * np.exp(0.22 * sample_noise(shape, rng, (3, 6, 12, 24)))
    return blend_color(image, FOG_COLOR, _get_opacity(depth, magnitude))


def apply_glare(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` with the sun near its top edge: a bloom, rays, lens ghosts and veiling glare.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The mean stray light, as a fraction of white, before it saturates.
        rng: Determines the sun's position and its rays.
    """
    shape = get_field_shape(image.shape[0], image.shape[1], max_side=64)
    x, y = get_coordinates(shape)
    sun_x, sun_y = 0.9 * (rng.random() - 0.5), -0.3 - 0.18 * rng.random()
    distance = np.sqrt((x - sun_x) ** 2 + (y - sun_y) ** 2)
    angle = np.arctan2(y - sun_y, x - sun_x)
    rays = sum(np.cos(ray_count * angle + math.tau * rng.random()) for ray_count in (6, 11, 17))

    bloom = 14 / (1 + (distance / 0.09) ** 2) ** 1.5
    stray_light = bloom + (1 + 0.13 * rays) * np.exp(-distance / 0.45)
    # Ghosts lie on the line from the sun through the optical centre.
    for position, radius in ((0.25, 0.035), (-0.35, 0.06), (-0.8, 0.1)):
        ghost_distance = np.sqrt((x - position * sun_x) ** 2 + (y - position * sun_y) ** 2)
        stray_light += 0.2 * np.clip((radius - ghost_distance) / 0.015, 0, 1)
    return blend_color(image, SUN_COLOR, _get_opacity(stray_light, magnitude))


def apply_shadow(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` with about half of it in the soft-edged shadow of a tree.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The light lost in the shadow, in stops. Each stop halves the linear intensity.
        rng: Determines the shadow's direction and outline.
    """
    shape = get_field_shape(image.shape[0], image.shape[1], max_side=96)
    x, y = get_coordinates(shape)
    direction = math.tau * rng.random()
    edge_distance = x * math.cos(direction) + y * math.sin(direction)
    edge_distance += 0.13 * sample_noise(shape, rng, (7, 13, 22))
    umbra = 0.5 + 0.5 * np.tanh(edge_distance / 0.05)
    return blend_color(image, SHADOW_COLOR, umbra * (1 - 2 ** (-magnitude / DISPLAY_GAMMA)))


def _sample_particles(
    total_area: float, layer_densities: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform attributes (N, 4) and layer indices (N,). A larger `total_area` only appends rows.

    `layer_densities` is each layer's particle count for one pixel of `total_area`.
    """
    density = layer_densities.sum()
    draws = rng.random((round(total_area * density), 5))
    layer_boundaries = np.cumsum(layer_densities[:-1]) / density
    return draws[:, 1:], np.searchsorted(layer_boundaries, draws[:, 0])


def _get_flake_kernel(diameter: float, wind_slope: float) -> Image:
    """Return the binary footprint of a flake, elongated by its fall during the exposure."""
    radius = max(diameter / 2, 0.75)
    extent = int(1.4 * radius)
    y, x = np.ogrid[-extent : extent + 1, -extent : extent + 1]
    return ((x - 0.5 * wind_slope * y) ** 2 + (y / 1.4) ** 2 <= radius**2).astype(np.uint8)


def _add_mist(particle_opacity: Image, optical_depth: float) -> Field:
    """Return the opacity in 0..1 of particles (uint8 opacity) in front of a uniform mist."""
    transmission = math.exp(-optical_depth)
    return particle_opacity.astype(np.float32) * (transmission / 255) + (1 - transmission)


def _get_opacity(density: Field, mean_optical_depth: float) -> Field:
    """Return the Beer-Lambert opacity of `density`, scaled to `mean_optical_depth`."""
    return 1 - np.exp(density * np.float32(-mean_optical_depth / density.mean()))
