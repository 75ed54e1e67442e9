"""Decoding of 16-bit colour, EXIF orientation and very large images."""

import io
import struct
import warnings
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from advattack.data import image_files
from advattack.data.image_files import Uint8Converter, open_image
from advattack.errors import AdvattackError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


def decode_set(*encoded_images):
    """Return the (height, width, channels) uint8 array of each image, decoded as one set."""
    convert = Uint8Converter(lambda: (open_image(encoded, "test") for encoded in encoded_images))
    return [convert(open_image(encoded, "test")).transpose(1, 2, 0) for encoded in encoded_images]


def widen_samples(pixels, depth):
    return pixels.astype(np.uint16) << (depth - 8)


def encode_with_opencv(samples, extension=".png"):
    channel_order = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[samples.shape[2]]
    return cv2.imencode(extension, np.ascontiguousarray(samples[..., channel_order]))[1].tobytes()


def encode_with_pillow(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_tiff(samples, orientation=1, is_planar=False):
    """Return a deflated 16-bit RGB TIFF. Neither library writes these two tags at this depth."""
    planes = samples.transpose(2, 0, 1) if is_planar else [samples]
    strips = [zlib.compress(plane.astype("<u2").tobytes()) for plane in planes]
    lengths = [len(strip) for strip in strips]
    tags = {
        256: [samples.shape[1]], 257: [samples.shape[0]], 258: [16] * 3, 259: [8], 262: [2],
        273: [8 + sum(lengths[:index]) for index in range(len(strips))], 274: [orientation], 277: [3],
        278: [samples.shape[0]], 279: lengths, 284: [1 + is_planar],
    }  # fmt: skip
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        entries += struct.pack("<HHII", tag, 3, len(values), 8 + len(body) if values[1:] else values[0])
        body += struct.pack(f"<{len(values)}H", *values)
    return (
        b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def insert_png_exif(encoded, payload):
    png_chunk = b"eXIf" + payload
    header_end = 33
    framed = struct.pack(">I", len(payload)) + png_chunk + struct.pack(">I", zlib.crc32(png_chunk))
    return encoded[:header_end] + framed + encoded[header_end:]


@pytest.mark.parametrize("extension", [".png", ".tif"])
@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
def test_16_bit_color_is_scaled_by_the_depth_of_the_set(extension, depth):
    originals = [PIXELS // 8, PIXELS]
    encoded = [encode_with_opencv(widen_samples(pixels, depth), extension) for pixels in originals]
    np.testing.assert_array_equal(decode_set(*encoded), originals)


def test_grey_color_and_8_bit_images_keep_separate_depths():
    grey, color, shallow = decode_set(
        encode_with_opencv(widen_samples(PIXELS[..., :1], 12)),
        encode_with_opencv(widen_samples(PIXELS, 16)),
        encode_with_opencv(PIXELS),
    )
    np.testing.assert_array_equal(grey, PIXELS[..., :1])
    np.testing.assert_array_equal([color, shallow], [PIXELS, PIXELS])


@pytest.mark.parametrize("alpha_depth", [12, 16])
def test_12_bit_color_with_alpha_matches_the_8_bit_image(alpha_depth):
    alpha = PIXELS[::-1, :, :1]
    samples = np.dstack([widen_samples(PIXELS, 12), widen_samples(alpha, alpha_depth)])
    actual, expected = decode_set(encode_with_opencv(samples), encode_with_opencv(np.dstack([PIXELS, alpha])))
    np.testing.assert_array_equal(actual, expected)


def test_planar_16_bit_tiff_is_refused_because_opencv_misreads_it():
    with pytest.raises(AdvattackError, match="separate planes"):
        decode_set(encode_tiff(widen_samples(PIXELS, 12), is_planar=True))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once_at_every_depth(orientation):
    exif, samples = build_exif(orientation), widen_samples(PIXELS, 12)
    shallow_png = encode_with_pillow(Image.fromarray(PIXELS), "PNG", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(shallow_png))))
    for actual in decode_set(
        shallow_png,
        encode_with_pillow(Image.fromarray(PIXELS), "TIFF", exif=exif),
        insert_png_exif(encode_with_opencv(samples), exif.removeprefix(b"Exif\0\0")),
        encode_tiff(samples, orientation),
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_malformed_unrelated_exif_tag_is_ignored(image_format):
    orientation_entry = struct.pack(">HHIH2x", ExifTags.Base.Orientation, 3, 1, 8)
    text_in_rational_entry = struct.pack(">HHI4s", ExifTags.Base.YResolution, 2, 4, b"n/a")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + orientation_entry + text_in_rational_entry + bytes(4)
    actual, expected = decode_set(
        *(
            encode_with_pillow(Image.fromarray(PIXELS), image_format, exif=payload)
            for payload in (exif, build_exif(8))
        )
    )
    assert actual.shape == (10, 6, 3)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("payload", [b"not an EXIF block", b"II*\0"])
def test_unparsable_exif_block_is_ignored(payload):
    np.testing.assert_array_equal(decode_set(insert_png_exif(encode_with_opencv(PIXELS), payload))[0], PIXELS)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_image_over_pillow_limit_is_read_and_the_limit_restored(monkeypatch, image_format):
    encoded = encode_with_pillow(Image.fromarray(PIXELS), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20)
    with warnings.catch_warnings(action="error"):
        assert decode_set(encoded)[0].shape == PIXELS.shape
    assert Image.MAX_IMAGE_PIXELS == 20


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("max_pixels", [20, 59])
def test_image_over_max_pixels_is_refused(monkeypatch, max_pixels):
    monkeypatch.setattr(image_files, "MAX_PIXELS", max_pixels)
    with pytest.raises(AdvattackError, match=f"more than {max_pixels} pixels. Downscale it"):
        decode_set(encode_with_opencv(PIXELS))
