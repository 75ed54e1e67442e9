"""One pixel run, in the form that the tables and figures need."""

import pandas as pd

from advattack.errors import AdvattackError
from advattack.pixel import summary
from advattack.pixel.schema import PixelManifest, StoredAttack
from advattack.storage import ResultStore

MASK_NAMES = {
    "gradcam": "Grad-CAM",
    "random": "Random mask",
    "gradient": "Largest gradients",
    "none": "No mask",
}
NOISE = "Random signs"
# Each accuracy column, and the stored predictions that it is computed from.
_PREDICTION_COLUMNS = {
    "clean": "predicted_before",
    "correct": "predicted",
    "unrounded": "predicted_unrounded",
    "noise": "predicted_noise",
}


class RunData:
    """The evaluations of a run.

    Attributes:
        prefix: Of its file names, where a report has several runs.
        image_means: Means over seeds, indexed by (mask, epsilon, image). Images are the units of every interval.
    """

    def __init__(self, store: ResultStore, title: str = "", prefix: str = "") -> None:
        rows = store.evaluations([*summary.COLUMNS, "steps"])
        if rows.empty:
            raise AdvattackError(f"{store.path} has no finished images yet. Repeat the run command.")
        self.store, self.title, self.prefix = store, title, prefix
        self.manifest = PixelManifest.from_json(store.manifest)
        self.attack = StoredAttack.from_json(store.config["search"])
        self.dataset: str = store.config["dataset"]["kind"]
        self.masks = self.manifest.masks
        self.epsilons = sorted({self.attack.epsilon, *self.attack.sweep})
        rows["epsilon"] = rows[self.attack.epsilon_column]  # in the unit of the setting
        self.rows = rows.assign(
            **{name: summary.is_correct(rows, column) for name, column in _PREDICTION_COLUMNS.items()}
        )
        measures = [*_PREDICTION_COLUMNS, "fooled", "target_hit", "mask_area", "steps"]
        self.image_means = self.rows.groupby(["mask", "epsilon", "image"])[measures].mean()

    def select_images(self, mask: str | None = None, epsilon: float | None = None) -> pd.DataFrame:
        """Return a row of `image_means` for each image, by default at the headline mask and epsilon."""
        return self.image_means.loc[
            mask or self.masks[0], self.attack.epsilon if epsilon is None else epsilon
        ]

    def select_rows(self) -> pd.DataFrame:
        """Return the row of each seed and image at the headline mask and epsilon."""
        return self.rows[(self.rows["mask"] == self.masks[0]) & (self.rows["epsilon"] == self.attack.epsilon)]

    def get_class_name(self, label: int) -> str:
        """Return the index as text for an output of the model that the dataset has no class for."""
        names = self.manifest.class_names
        return names[label] if label < len(names) else str(label)

    def get_accuracies(self, epsilon: float | None = None) -> dict[str, pd.Series]:
        """Return each image's accuracy under the attack, then under each control."""
        accuracies = {MASK_NAMES[mask]: self.select_images(mask, epsilon)["correct"] for mask in self.masks}
        return accuracies | {NOISE: self.select_images(epsilon=epsilon)["noise"]}
