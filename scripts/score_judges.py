"""How far the MNIST validators agree with people.

The digits and their ratings are from Riccio and Tonella, "When and Why Test Generators for Deep Learning
Produce Invalid Inputs: an Empirical Study". Two of that study's crowd workers rated each digit.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.stats import binomtest

from advattack.models.classifier_sources import BundledClassifier
from advattack.models.trained import list_bundled_roles
from advattack.validation.cascade import THRESHOLD

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="an .npz file with images, intended, raters and tool")
    rated = np.load(parser.parse_args().ratings)
    images = torch.tensor(rated["images"])[:, None] / 255
    intended = np.broadcast_to(rated["intended"], len(images)).astype(int)
    accepted = np.ones(len(images), bool)
    for role in (role for role in list_bundled_roles("mnist") if role.startswith("judge")):
        probabilities = (
            BundledClassifier(role=role).load("mnist", torch.device("cpu"))(images).softmax(1).numpy()
        )
        accepted &= probabilities[np.arange(len(images)), intended] >= THRESHOLD
    agreeing_raters = (rated["raters"] == intended[:, None]).sum(1)
    print("| Digits | Chosen | Count | Both people saw the label (95% interval) | Neither did |")
    print("| --- | --- | ---: | ---: | ---: |")
    for digits, group in (("All", agreeing_raters >= 0), ("From a latent search", rated["tool"] == "sv")):
        for rule, chosen in (
            ("Everything", group),
            ("Confirmed", group & accepted),
            ("Not confirmed", group & ~accepted),
        ):
            both = binomtest(int((agreeing_raters[chosen] == 2).sum()), int(chosen.sum()))
            low, high = both.proportion_ci()
            fraction, neither = (
                f"{both.statistic:.0%} ({low:.0%} to {high:.0%})",
                (agreeing_raters[chosen] == 0).mean(),
            )
            print(f"| {digits} | {rule} | {chosen.sum()} | {fraction} | {neither:.0%} |")
