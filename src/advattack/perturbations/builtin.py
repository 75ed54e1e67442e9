"""The built-in perturbations. Stored failures depend on their order, limits and decimals."""

import pkgutil

import numpy as np

from advattack.perturbations.base import Perturbation


def _define_effect(
    name: str, group: str, limit: float, decimals: int, template: str, positions: tuple[str, ...] = ()
) -> Perturbation:
    """Define the function `apply_NAME` of the module `group`. It is imported on first use, as it loads OpenCV."""

    def apply_effect(
        image: np.ndarray, magnitude: float, rng: np.random.Generator, *position: float
    ) -> np.ndarray:
        return np.asarray(
            pkgutil.resolve_name(f"advattack.perturbations.{group}:apply_{name}")(
                image, magnitude, rng, *position
            )
        )

    coordinates = tuple(
        Perturbation(axis, None, group=group, form="position", decimals=2) for axis in positions
    )
    return Perturbation(
        name, apply_effect, limit, group=group, decimals=decimals, template=template, positions=coordinates
    )


# Both renderers apply these in one fused pass. A blur below its `min_limit` hardly reaches the next pixel.
FUSED_PERTURBATIONS = (
    Perturbation("rotate", None, 15, group="pose", form="signed", decimals=1, template="rotate {:.3g}°"),
    Perturbation(
        "shift_x",
        None,
        0.06,
        group="pose",
        form="signed",
        decimals=3,
        template="shift right {:.1%}",
        negative_template="shift left {:.1%}",
    ),
    Perturbation(
        "shift_y",
        None,
        0.06,
        group="pose",
        form="signed",
        decimals=3,
        template="shift down {:.1%}",
        negative_template="shift up {:.1%}",
    ),
    Perturbation(
        "zoom",
        None,
        1.15,
        group="pose",
        form="factor",
        decimals=3,
        template="zoom \N{MULTIPLICATION SIGN}{:.2f}",
    ),
    Perturbation(
        "stretch",
        None,
        1.1,
        group="pose",
        form="factor",
        decimals=3,
        template="stretch \N{MULTIPLICATION SIGN}{:.2f}",
    ),
    Perturbation("shear", None, 0.1, group="pose", form="signed", decimals=3, template="shear {:.2g}"),
    Perturbation(
        "tilt_x", None, 0.1, group="pose", form="signed", decimals=3, template="tilt sideways {:.0%}"
    ),
    Perturbation(
        "tilt_y", None, 0.1, group="pose", form="signed", decimals=3, template="tilt upright {:.0%}"
    ),
    Perturbation(
        "exposure",
        None,
        1.35,
        group="light",
        form="factor",
        decimals=3,
        template="exposure \N{MULTIPLICATION SIGN}{:.2f}",
    ),
    Perturbation(
        "contrast",
        None,
        1.25,
        group="light",
        form="factor",
        decimals=3,
        template="contrast \N{MULTIPLICATION SIGN}{:.2f}",
    ),
    Perturbation("gamma", None, 1.25, group="light", form="factor", decimals=3, template="gamma {:.2f}"),
    Perturbation(
        "shade_x",
        None,
        0.2,
        group="light",
        form="signed",
        decimals=3,
        template="light from the right {:.0%}",
        negative_template="light from the left {:.0%}",
    ),
    Perturbation(
        "shade_y",
        None,
        0.2,
        group="light",
        form="signed",
        decimals=3,
        template="light from below {:.0%}",
        negative_template="light from above {:.0%}",
    ),
    Perturbation(
        "vignette", None, 0.2, group="light", decimals=3, template="vignette {:.0%}", max_magnitude=1
    ),
    Perturbation(
        "saturation",
        None,
        1.4,
        group="colour",
        form="factor",
        decimals=3,
        template="saturation \N{MULTIPLICATION SIGN}{:.2f}",
    ),
    Perturbation(
        "warmth",
        None,
        1.1,
        group="colour",
        form="factor",
        decimals=3,
        template="warmth \N{MULTIPLICATION SIGN}{:.2f}",
    ),
    Perturbation(
        "tint",
        None,
        1.06,
        group="colour",
        form="factor",
        decimals=3,
        template="green \N{MULTIPLICATION SIGN}{:.2f}",
    ),
    Perturbation("hue", None, 12, group="colour", form="signed", decimals=1, template="hue {:.3g}°"),
    Perturbation("haze", None, 0.2, group="camera", decimals=3, template="haze {:.0%}", max_magnitude=1),
    Perturbation("blur", None, 1.5, group="camera", decimals=2, template="blur {:.2g} px", min_limit=0.6),
    Perturbation("noise", None, 0.025, group="camera", decimals=4, template="noise {:.1%}"),
)
# These run after the fused pass, in this order: what is in the scene, then on the lens, then in the camera.
EFFECTS = (
    _define_effect("shadow", "weather", 0.8, 2, "shadow {:.2f} stops"),
    _define_effect("fog", "weather", 0.4, 3, "fog depth {:.2f}"),
    _define_effect("rain", "weather", 0.1, 3, "rain {:.1%}"),
    _define_effect("snow", "weather", 0.05, 4, "snow {:.1%}"),
    _define_effect("glare", "weather", 0.2, 3, "glare {:.0%}"),
    _define_effect("occlusion", "occlusion", 0.04, 4, "occlusion {:.1%}", ("occlusion_x", "occlusion_y")),
    _define_effect("motion_blur", "digital", 0.015, 4, "motion blur {:.1%}"),
    _define_effect("downscale", "digital", 0.005, 5, "downscale {:.2%}"),
    _define_effect("jpeg", "digital", 0.7, 2, "JPEG quantizer \N{MULTIPLICATION SIGN}{:.2f}"),
)
