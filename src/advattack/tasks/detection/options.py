"""The `task.*` settings of detection."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from advattack.settings import NonNegative, as_list, settings

Fraction = Annotated[float, Field(gt=0, lt=1)]


@settings
class DetectionOptions:
    """What counts as a detector's failure.

    Attributes:
        threshold: The score from which a box counts.
        iou: The overlap from which a box finds an object.
        min_visibility: The fraction of an object that must be in the frame and unoccluded, or it cannot fail.
        min_size: Objects whose box has a side under this many pixels are not searched.
        classes: The only categories to test. By default, all that the dataset and the model share.
        spurious: Whether a box on nothing is a failure. Turn it off if the annotations are incomplete.
        nms_iou: For a YOLO-style ONNX file, the overlap at which a box suppresses another.
    """

    threshold: Fraction = 0.5
    iou: Fraction = 0.5
    min_visibility: Annotated[float, Field(gt=0, le=1)] = 0.9
    min_size: NonNegative = 0
    classes: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)] | None = None
    spurious: bool = True
    nms_iou: Fraction | None = None
