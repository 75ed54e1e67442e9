"""Rewrites the bundled radii of "distinct" from the test images of the built-in datasets."""

import json

from advattack.data.builtin import Cifar10, Mnist
from advattack.validation.distances import RADII, compute_median_spacing, to_points

if __name__ == "__main__":
    bundled = {}
    for dataset in (Mnist(), Cifar10()):
        test = dataset.load("test")
        radii = [
            compute_median_spacing(to_points(test.select_class(label)))
            for label in range(len(test.class_names))
        ]
        bundled[dataset.kind] = {"shape": test.pixels.shape[1:], "radii": radii}
    RADII.write_text(json.dumps(bundled, indent=2) + "\n")
