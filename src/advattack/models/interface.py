"""The settings that describe a model's input preprocessing and its outputs."""

from typing import Annotated, ClassVar, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from advattack.data.images import Classes
from advattack.settings import Positive, as_list, settings

MAX_SIDE = 8192


def _check_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give [lowest,highest], as in [0,1] or [-1,1]")
    return bounds


def _to_square(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if type(size) is int else cast(tuple[int, int], size)


Range = Annotated[tuple[float, float], AfterValidator(_check_range)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_to_square)]
Resize = Side | tuple[Side, Side]  # the shorter side, or height and width
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]


@settings
class Interface:
    """A model's input and output conventions. The preprocessing fields are in the order of their application."""

    added: ClassVar[tuple[str, ...]] = ("resize", "interpolation", "crop", "bgr", "output", "classes")

    channels: Literal[1, 3] | None = None  # converts between grey and colour
    resize: Resize | None = None
    interpolation: Interpolation = "bilinear"
    crop: Size | None = None  # of the centre
    size: Size | None = None  # height and width to resize to
    bgr: bool = False
    input_range: Range = (0.0, 1.0)
    mean: Annotated[tuple[float, ...], BeforeValidator(as_list), Field(min_length=1)] = (0.0,)
    std: Annotated[tuple[Positive, ...], BeforeValidator(as_list), Field(min_length=1)] = (1.0,)
    layout: Literal["nchw", "nhwc", "flat"] = "nchw"
    output: str | None = None  # the name or position of the scores, among several outputs
    outputs: Literal["logits", "probabilities", "labels"] = "logits"
    classes: Classes | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError("mean and std need one value, or one for each channel")
        if self.resize and self.crop and any(map(int.__lt__, _to_square(self.resize), self.crop)):
            raise ValueError("crop must fit inside resize, as in resize=256 crop=224")
        return self

    def infer_geometry(self) -> tuple[int | tuple[int, int], tuple[int, int]] | None:
        """Return (resize, crop), inferring a missing one from the other settings. None if neither is set."""
        if self.resize is None:
            return None if self.crop is None else (max(self.crop), self.crop)
        resized_size = _to_square(self.resize)
        size_fits = self.size and all(map(int.__le__, self.size, resized_size))
        return self.resize, self.crop or (self.size if self.size and size_fits else resized_size)
