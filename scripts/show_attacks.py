"""Draws a random sample of each latent run's distinct attacks, and measures their transfer rate."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import advattack
from advattack.config.experiments import build_experiment
from advattack.models.batching import fix_batch_size

COLUMNS = 10


def read_distinct_attacks(store):
    rows = store.read("audit", ["label", "predicted", "distinct", "pixels"]).query("distinct")
    return rows, np.frombuffer(b"".join(rows.pixels), np.uint8).reshape(-1, *store.manifest["image_shape"])


def get_searched_labels(store) -> list[int]:
    return [entry["label"] for entry in store.summary["classes"]]


def draw_panel(axes, store) -> None:
    rows, pixels = read_distinct_attacks(store)
    names = store.manifest["class_names"]
    rng = np.random.default_rng(0)
    labels = get_searched_labels(store)
    for line, label in enumerate(labels):
        for column, row in enumerate(rng.permutation(np.flatnonzero(rows.label == label))[:COLUMNS]):
            box = (column, column + 0.94, line * 1.3 + 0.94, line * 1.3)
            axes.imshow(pixels[row].transpose(1, 2, 0).squeeze(), cmap="gray", vmin=0, vmax=255, extent=box)
            axes.text(
                column + 0.47,
                line * 1.3 + 0.98,
                names[rows.predicted.iloc[row]][:5],
                ha="center",
                va="top",
                size=7,
            )
    axes.set(xlim=(0, COLUMNS), ylim=(len(labels) * 1.3, 0), xticks=[], frame_on=False)
    axes.set_yticks(np.arange(len(labels)) * 1.3 + 0.5, [names[label] for label in labels])
    axes.set_title(f"search={store.config['search']['kind']}: {len(rows):,} distinct attacks", size=11)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", metavar="DIRECTORY", nargs="+", type=advattack.load)
    parser.add_argument("--to", type=Path, help="the image file")
    parser.add_argument("--transfer", nargs="+", metavar="KEY=VALUE", help="another classifier, as for `run`")
    arguments = parser.parse_args()
    if arguments.to:
        height = 0.6 + 0.54 * max(len(get_searched_labels(store)) for store in arguments.stores)
        figure, panels = plt.subplots(
            1, len(arguments.stores), figsize=(4.6 * len(arguments.stores), height), squeeze=False
        )
        for axes, store in zip(panels[0], arguments.stores, strict=True):
            draw_panel(axes, store)
        figure.tight_layout()
        figure.savefig(arguments.to, dpi=100)
    for store in arguments.stores if arguments.transfer else ():
        other = build_experiment(arguments.transfer).classifier.load(
            store.config["dataset"]["kind"], torch.device("cpu")
        )
        rows, pixels = read_distinct_attacks(store)
        is_adversarial = fix_batch_size(other, 32)(torch.tensor(pixels) / 255).argmax(1).numpy() != rows.label
        print(f"{store.path.name}: {is_adversarial.mean():.1%} of {len(rows):,} distinct attacks transfer")
