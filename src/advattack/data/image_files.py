"""Decodes image files to 8-bit pixels."""

import io
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from advattack.data.image_collection import to_array
from advattack.errors import AdvattackError, wrap_errors

MAX_BYTES = 16 * 2**30
MAX_PIXELS = 2**28  # of one image; a 200-megapixel phone camera exceeds Pillow's default limit
DEPTHS = (8, 10, 12, 14, 16)
Size = tuple[int, int]  # height, width
Background = Literal["stored", "white", "black"]

# Pillow has no 16-bit colour mode. This key of `Image.info` holds uint16 (height, width, RGB or RGBA).
_COLOR_SAMPLES_KEY = "advattack_color_samples"
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PIXEL_LIMIT_LOCK = threading.Lock()


def open_image(source: Path | bytes, name: object) -> Image.Image:
    """Decode an image file or its bytes.

    Args:
        source: The path or the encoded bytes.
        name: Identifies the image in errors.

    Returns:
        An image as from `normalize_image`. For a 16-bit colour PNG or TIFF, it carries the full samples, which
        `Uint8Converter` uses.

    Raises:
        AdvattackError: The file is corrupt, unsupported, or has over `MAX_PIXELS` pixels.
    """
    if isinstance(source, Path) and source.suffix.lower() in (".heic", ".heif"):
        raise AdvattackError(
            f"Cannot read the image {name}: HEIC is not supported. Convert such images to JPEG."
        )
    with (
        wrap_errors(f"Cannot read the image {name}", "Save it as JPEG or PNG again, or remove it."),
        _open_within_pixel_limit(source, name) as file,
    ):
        if file.format == "EPS":  # decoding it would start Ghostscript
            raise ValueError("it is PostScript")
        has_16_bit_color = _has_16_bit_color(file)  # loading discards the tile descriptors
        image = normalize_image(file)
        if has_16_bit_color:
            image.info[_COLOR_SAMPLES_KEY] = _decode_16_bit_color(source, file)
        return image


@contextmanager
def _override_pillow_pixel_limit() -> Iterator[int | None]:
    """Replace Pillow's process-wide limit by `MAX_PIXELS`, and yield the previous limit."""
    with _PIXEL_LIMIT_LOCK:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield previous_limit
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


@contextmanager
def _open_within_pixel_limit(source: Path | bytes, name: object) -> Iterator[ImageFile.ImageFile]:
    """Open an image of up to `MAX_PIXELS`. Those over Pillow's limit are decoded one at a time."""
    too_large = AdvattackError(
        f"Cannot read the image {name}: it has more than {MAX_PIXELS:,} pixels. Downscale it, or remove it."
    )
    with ExitStack() as limit_override:
        previous_limit = limit_override.enter_context(_override_pillow_pixel_limit())
        try:
            file = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
        except Image.DecompressionBombError:
            raise too_large from None
        with file:
            pixel_count = file.width * file.height
            if pixel_count > MAX_PIXELS:
                raise too_large
            if previous_limit is None or pixel_count <= previous_limit:
                limit_override.close()
            yield file


def _has_16_bit_color(file: ImageFile.ImageFile) -> bool:
    if file.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(file, TiffImagePlugin.TiffImageFile):
        return 16 in file.tag_v2[TiffImagePlugin.BITSPERSAMPLE]
    return file.format == "PNG" and any(";16" in str(tile.args) for tile in file.tile)


def _decode_16_bit_color(source: Path | bytes, file: Image.Image) -> np.ndarray:
    """Return upright uint16 (height, width, RGB or RGBA) samples. `file` is `source`, as Pillow opened it."""
    import cv2

    if (
        isinstance(file, TiffImagePlugin.TiffImageFile)
        and file.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
    ):
        raise ValueError(
            "its 16-bit channels are in separate planes, and only interleaved ones are supported"
        )
    encoded = source if isinstance(source, bytes) else source.read_bytes()
    samples = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("OpenCV cannot decode its 16-bit samples")
    channel_order = [2, 1, 0, 3] if file.has_transparency_data else [2, 1, 0]
    planes = [Image.fromarray(samples[..., channel]) for channel in channel_order]
    if (transpose := _get_transpose(file)) is not None:
        planes = [plane.transpose(transpose) for plane in planes]
    return np.dstack([np.asarray(plane) for plane in planes])


def _get_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes `image` upright. Only the EXIF orientation tag is interpreted.

    `ImageOps.exif_transpose` also serializes every other tag, and fails on a malformed one.
    """
    image.load()  # TIFF decoders, Pillow's and OpenCV's, apply the orientation themselves
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # the block is not EXIF, so it has no orientation
        return None
    return _TRANSPOSE_BY_ORIENTATION.get(orientation)


def normalize_image(image: Image.Image) -> Image.Image:
    """Return `image` upright, in mode L, LA, RGB or RGBA, or in mode I if it is grey with more than 8 bits.

    Raises:
        ValueError: The pixels are floating-point or exceed 16 bits.
    """
    if (transpose := _get_transpose(image)) is not None:
        image = image.transpose(transpose)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point, so their range is unknown")
    if image.mode.startswith("I"):
        if not 0 <= (values := np.asarray(image)).min() <= values.max() < 2 ** DEPTHS[-1]:
            raise ValueError(
                f"its values run from {values.min()} to {values.max()}, which is not 8 to 16 bits"
            )
        return image.convert("I")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image.convert("RGBA").convert(f"{mode}A") if image.has_transparency_data else image.convert(mode)


def remove_alpha(image: Image.Image, background: Background) -> Image.Image:
    """Return an image from `normalize_image` without its alpha channel.

    Args:
        background: "stored" drops the channel, as the loaders of torchvision, timm and transformers do. A colour
            is composited under the image; white falls back to black where the result would be blank.
    """
    if image.mode not in ("LA", "RGBA"):
        return image
    mode = image.mode.removesuffix("A")
    if background == "stored":
        return image.convert(mode)
    composite = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    is_blank = background == "white" and np.asarray(composite).min() == 255
    return remove_alpha(image, "black") if is_blank else composite.convert(mode)


class Uint8Converter:
    """Converts the images of one dataset to uint8 (channels, height, width) arrays.

    Cameras and scanners store 10 to 14 bits in 16-bit files, so all such images are scaled by the smallest bit
    depth that holds them: one depth for the grey images, and one for the colour images.

    Args:
        images: Iterates over the whole dataset. It is called only if an image has over 8 bits.
        background: See `remove_alpha`.
    """

    def __init__(
        self, images: Callable[[], Iterable[Image.Image]], background: Background = "stored"
    ) -> None:
        self.images, self.background = images, background
        self._depth_by_channel_count: dict[int, int] = {}
        self._lock = threading.Lock()  # threads share one scan of the set

    def __call__(self, image: Image.Image) -> np.ndarray:
        if (samples := _get_deep_samples(image)) is None:
            return to_array(remove_alpha(image, self.background))
        depth = self._get_set_depth(channel_count=samples.shape[2])
        pixels = (samples >> (depth - 8)).astype(np.uint8)
        if image.mode == "I":
            return pixels.transpose(2, 0, 1)
        alpha = image.info[_COLOR_SAMPLES_KEY][..., 3:]
        alpha_depth = max(depth, _compute_depth(alpha))  # opaque may be 65535 beside 12-bit colour
        alpha_pixels = (alpha >> (alpha_depth - 8)).astype(np.uint8)
        return to_array(remove_alpha(Image.fromarray(np.dstack([pixels, alpha_pixels])), self.background))

    def _get_set_depth(self, channel_count: int) -> int:
        with self._lock:
            if channel_count not in self._depth_by_channel_count:
                self._depth_by_channel_count[channel_count] = self._scan_depth(channel_count)
            return self._depth_by_channel_count[channel_count]

    def _scan_depth(self, channel_count: int) -> int:
        depth = DEPTHS[0]
        for samples in map(_get_deep_samples, self.images()):
            if samples is not None and samples.shape[2] == channel_count:
                depth = max(depth, _compute_depth(samples))
            if depth == DEPTHS[-1]:
                break
        return depth


def _get_deep_samples(image: Image.Image) -> np.ndarray | None:
    """Return the (height, width, 1 or 3) samples of an image stored with over 8 bits, else None."""
    if image.mode == "I":
        return np.atleast_3d(np.asarray(image))
    samples = image.info.get(_COLOR_SAMPLES_KEY)
    return None if samples is None else samples[..., :3]


def _compute_depth(samples: np.ndarray) -> int:
    max_value = int(samples.max(initial=0))
    return next(depth for depth in DEPTHS if max_value < 2**depth)


def allocate_pixels(count: int, channels: int, size: Size) -> np.ndarray:
    """Return an uninitialized uint8 (count, channels, height, width) array.

    Raises:
        AdvattackError: It would exceed `MAX_BYTES`.
    """
    if (byte_count := count * channels * size[0] * size[1]) > MAX_BYTES:
        raise AdvattackError(
            f"{count:,} images of {size[0]}x{size[1]} need {byte_count / 2**30:.0f} GB, and the limit is "
            f"{MAX_BYTES // 2**30} GB. Set a smaller dataset.size, or use fewer images."
        )
    return np.empty((count, channels, *size), np.uint8)
