"""Whether `evaluate` predicts accuracy under a real distribution shift. Prints a Markdown table.

It trains 24 small CNNs for each dataset, evaluates them on unshifted held-out images, and gives Spearman's
correlation of each figure with the accuracy on the shifted images. Finished models and evaluations are reused.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from real_shift_models import MODEL_SPECS, load_or_train, load_splits

import advattack

# The group that matches each dataset's shift, chosen before any result was seen.
MATCHING_GROUPS = {"yale_b": "light", "eth80": "pose"}


def measure_model(model: torch.nn.Module, splits: dict, group: str, output: Path) -> dict[str, float]:
    """Return the model's real accuracy and its figures."""

    @torch.no_grad()
    def classify(images):  # as a function, a model this small is spared an ONNX export
        return model(torch.as_tensor(images)).numpy()

    shifted_images, shifted_labels = splits["shifted"]
    summary = advattack.evaluate(
        "audit=false",
        "check=false",
        "chunk=50",
        f"groups=[{group}]",
        dataset=splits["held_out"],
        classifier=classify,
        output=output,
    ).summary
    figures = summary["groups"][group]
    return {
        "real accuracy": (classify(shifted_images).argmax(1) == shifted_labels.numpy()).mean(),
        "clean_accuracy": summary["clean_accuracy"],
        **{
            name: figures[name]
            for name in ("mean_min_strength", "random_direction_strength", "sampled_accuracy")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", choices=MATCHING_GROUPS)
    parser.add_argument("--data", type=Path, required=True, help="holds yale_b/ and eth80/")
    parser.add_argument("--runs", type=Path, default=Path("results/runs/real-shift"))
    arguments = parser.parse_args()
    for dataset in arguments.datasets:
        splits, directory, rows = load_splits(arguments.data / dataset), arguments.runs / dataset, {}
        for spec in MODEL_SPECS:
            model = load_or_train(spec, *splits["train"], directory / f"{spec.name}.safetensors")
            rows[spec.name] = measure_model(model, splits, MATCHING_GROUPS[dataset], directory / spec.name)
        frame = pd.DataFrame(rows).T
        frame.to_csv(directory / "models.csv", index_label="model")
        real_accuracies = frame.pop("real accuracy")
        print(
            f"{dataset}, {MATCHING_GROUPS[dataset]}: real accuracy from {real_accuracies.min():.0%} to "
            f"{real_accuracies.max():.0%}\n"
        )
        print("| Figure | Spearman |\n| --- | ---: |")
        for name, correlation in frame.corrwith(real_accuracies, method="spearman").items():
            print(f"| `{name}` | {correlation:.2f} |", flush=True)


if __name__ == "__main__":
    main()
