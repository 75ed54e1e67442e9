"""Which method broke each image, and what that implies about the model's gradients."""

from collections.abc import Mapping

import pandas as pd

from advattack.pixel.schema import PixelManifest, StoredAttack

# Gradients count as masked when Square breaks at least this many further images, and this fraction of all.
MIN_MASKED_IMAGES, MIN_MASKED_FRACTION = 3, 0.02


def compute_method_fractions(rows: pd.DataFrame) -> dict[str, float]:
    """Return {method: the fraction of `rows` that it broke}. Rows of release 0.2.0 name no method."""
    if "broken_by" not in rows:
        return {}
    counts = rows.loc[rows["fooled"], "broken_by"].value_counts().sort_index()
    return {str(method): count / len(rows) for method, count in counts.items()}


def has_masked_gradients(manifest: PixelManifest, rows: pd.DataFrame) -> bool | None:
    """Return whether Square broke clearly more of `rows` than the gradients did, or None without a check."""
    if not manifest.check_queries and manifest.attack_kind != "auto":
        return None
    broken = rows[rows["broken_by"] == "square"]
    return len(broken) >= MIN_MASKED_FRACTION * len(rows) and broken["image"].nunique() >= MIN_MASKED_IMAGES


def describe_gradients(
    manifest: PixelManifest, attack: StoredAttack, is_masked: bool | None, fractions: Mapping[str, float]
) -> list[str]:
    """Return the sentences, if any, that qualify the headline accuracy.

    Args:
        is_masked: The result of `has_masked_gradients`.
        fractions: The result of `compute_method_fractions`.
    """
    if manifest.check_queries is None:
        return ["This result predates the check for masked gradients. A run with a new output includes it."]
    if manifest.attack_kind != attack.kind:
        return [f"The classifier gives no gradients, so search={attack.kind} ran Square alone."]
    if is_masked is None or "square" not in fractions:
        return []
    sentences = [
        f"The accuracy counts {fractions['square']:.1%} of the images that only gradient-free search broke."
    ]
    if is_masked:
        alternative = ", or one step is too coarse" if attack.kind == "fgsm" else ""
        advice = "" if attack.kind == "auto" else " search=auto gives a tighter bound."
        sentences.append(f"The gradients are masked{alternative}.{advice}")
    return sentences
