"""A pixel run's headline figures."""

import numpy as np
import pandas as pd

from advattack.data.accepted_labels import is_accepted
from advattack.pixel import attribution
from advattack.pixel.schema import PixelManifest, PixelSummary, StoredAttack
from advattack.storage import ResultStore

COLUMNS = [
    *("seed", "image", "mask", "epsilon", "epsilon_255", "label", "mask_area", "l2", "fooled", "target_hit"),
    *("predicted_before", "predicted", "predicted_unrounded", "predicted_noise", "alternatives", "broken_by"),
]


def is_correct(rows: pd.DataFrame, column: str) -> pd.Series:
    """Return whether the class in `column` of each evaluation is its `label` or one of its `alternatives`."""
    has_alternatives = "alternatives" in rows and len(rows) > 0
    alternatives = np.stack(rows["alternatives"].tolist()) if has_alternatives else None
    return pd.Series(is_accepted(rows[column].to_numpy(), rows["label"].to_numpy(), alternatives), rows.index)


def build_summary(store: ResultStore) -> PixelSummary:
    """Summarize the stored rows. Fractions are averaged over the seeds of each image, then over the images."""
    attack = StoredAttack.from_json(store.config["search"])
    manifest = PixelManifest.from_json(store.manifest)
    mask, *control_masks = manifest.masks
    rows = store.evaluations(COLUMNS)
    rows = rows[rows[attack.epsilon_column] == attack.epsilon]
    headline = rows[rows["mask"] == mask]

    def compute_mean(values: pd.Series) -> float:
        return float(values.groupby(rows["image"][values.index]).mean().mean())

    def compute_accuracy(subset: pd.DataFrame, column: str = "predicted") -> float:
        return compute_mean(is_correct(subset, column))

    attacked = headline[is_correct(headline, "predicted_before")]
    adversarial = headline[headline["fooled"]]
    return PixelSummary(
        image_count=headline["image"].nunique(),
        seed_count=headline["seed"].nunique(),
        norm=attack.norm,
        epsilon=headline["epsilon"].iloc[0].item(),
        epsilon_255=headline["epsilon_255"].iloc[0].item(),
        mask=mask,
        clean_accuracy=compute_accuracy(headline, "predicted_before"),
        attacked_accuracy=compute_accuracy(headline),
        broken_by=attribution.compute_method_fractions(headline),
        gradients_masked=attribution.has_masked_gradients(manifest, headline),
        unrounded_accuracy=compute_accuracy(headline, "predicted_unrounded"),
        noise_accuracy=compute_accuracy(headline, "predicted_noise"),
        control_accuracy={name: compute_accuracy(rows[rows["mask"] == name]) for name in control_masks},
        success_rate=compute_mean(attacked["fooled"]) if len(attacked) else None,
        target_hit_rate=compute_mean(attacked["target_hit"]) if len(attacked) and attack.targeted else None,
        median_l2=float(adversarial["l2"].median()) if len(adversarial) else None,
        mask_area=compute_mean(headline["mask_area"]),
        empty_mask_count=headline["image"][headline["mask_area"] == 0].nunique(),
    )


def format_summary(store: ResultStore) -> str:
    """Return the text that the terminal shows after a run."""
    if not store.summary:
        return "These seeds are done. A run without shared=true writes the summary."
    summary, manifest = PixelSummary.from_json(store.summary), PixelManifest.from_json(store.manifest)
    attack = StoredAttack.from_json(store.config["search"])
    accuracies = {
        "clean": summary.clean_accuracy,
        f"attacked, mask {summary.mask}": summary.attacked_accuracy,
        **{f"control, mask {mask}": value for mask, value in summary.control_accuracy.items()},
        "control, random signs": summary.noise_accuracy,
    }
    lines = [f"Accuracy on {summary.image_count:,} images at epsilon {attack.format_epsilon()}:"]
    lines += [f"  {name:<24}{value:>8.2%}" for name, value in accuracies.items()]
    lines += attribution.describe_gradients(manifest, attack, summary.gradients_masked, summary.broken_by)
    if not manifest.is_labeled:
        lines.append("The images have no labels, so the model's clean predictions serve as labels.")
    if summary.target_hit_rate is not None and manifest.target is not None:
        name = manifest.class_names[manifest.target]
        lines.append(
            f"Of those classified correctly, {summary.target_hit_rate:.1%} became the target, {name}."
        )
    elif summary.target_hit_rate is not None:
        lines.append(
            f"Of those classified correctly, {summary.success_rate:.1%} became misclassified, "
            f"and {summary.target_hit_rate:.1%} became the target."
        )
    if summary.mask != "none":
        lines.append(
            f"Masks cover {summary.mask_area:.1%} of the pixels; {summary.empty_mask_count:,} are empty."
        )
    return "\n".join(lines)
