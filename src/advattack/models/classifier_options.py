"""The settings of classifiers that bring their own preprocessing. Both the sources and the loaders use them."""

import dataclasses
from typing import Any, ClassVar, Literal

from advattack.data.images import Classes
from advattack.models.interface import Interface, Resize, Size
from advattack.settings import UserPath, settings


@settings
class PretrainedOptions:
    """Overrides for a torch model whose file describes its input.

    Attributes:
        weights: A file that replaces the model's weights.
        ema: Whether to prefer a checkpoint's averaged weights. None follows timm.
        outputs: "labels" hides all but the top class.
    """

    added: ClassVar[tuple[str, ...]] = ("weights", "outputs", "ema")

    weights: UserPath | None = None
    ema: bool | None = None
    outputs: Literal["logits", "labels"] = "logits"

    def build_interface(self, **defaults: Any) -> Interface:
        """Return the `Interface` with the model's `defaults`, overridden by every option that is set."""
        overrides = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(Interface)}
        return Interface(**defaults | {key: value for key, value in overrides.items() if value is not None})


@settings
class PublishedOptions(PretrainedOptions):
    """Selects a timm or transformers model.

    Attributes:
        name: The model's name in its library, or a local directory.
        classes: The classes of a fine-tuned head, in place of the published ones.
        resize: Replaces the published resize.
        crop: Replaces the published center crop.
    """

    added = ("outputs", "resize", "crop", "ema")

    name: str
    classes: Classes | None = None
    resize: Resize | None = None
    crop: Size | None = None


def is_timm_name(name: str) -> bool:
    """Return whether `classifier=hub` loads `name` with timm: unless it is OWNER/MODEL with another owner."""
    return ":" in name or "/" not in name.removeprefix("timm/")
