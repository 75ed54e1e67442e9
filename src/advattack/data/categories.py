"""Matches a dataset's categories to a model's classes by name."""

from collections.abc import Sequence

from advattack.data.images import fold_class_name
from advattack.data.user_images import match_class_names

# Pascal VOC's names for COCO's categories.
SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def match_categories(dataset_names: Sequence[str], model_names: Sequence[str]) -> list[int | None]:
    """Return the index in `model_names` of each of `dataset_names`, or None.

    Differences of case, of separators and between VOC's and COCO's spellings count only to break a tie.
    """
    close_matches = match_class_names(dataset_names, model_names)
    loose_matches = match_class_names(
        map(_normalize_name, dataset_names), [*map(_normalize_name, model_names)]
    )
    return [
        loose if close is None else close for close, loose in zip(close_matches, loose_matches, strict=True)
    ]


def _normalize_name(name: str) -> str:
    joined = fold_class_name(name).replace(" ", "")
    return SYNONYMS.get(joined, joined)
