"""The figures of docs/tasks.md, from the output of fit_task_heads.py in RUNS/heads. Finished runs are not repeated."""

import argparse
from pathlib import Path

import torch.nn.functional as F
from fit_task_heads import CATEGORIES, SIDE

import advattack

EVALUATION = ("groups=[pose,light,weather]", "search.budget=4", "samples=1", "audit=false")
SEARCH = ("space=natural", "images=30", "search.shrink=20", "control=0", "survey=0")


def compute_drift_margins(outputs, targets):
    """An embedding must stay within a cosine similarity of 0.5 of the clean image's."""
    return F.cosine_similarity(outputs, targets) - 0.5


def get_settings(task, heads):
    def describe_model(factory, weights, **options):
        path = heads / f"{weights}.safetensors"
        return {"kind": "torch", "factory": f"fit_task_heads:{factory}", "weights": path, **options}

    photos, faces = {"kind": "images", "path": heads / "photos"}, {"kind": "images", "path": heads / "faces"}
    dino_input, embedder = {"size": SIDE, "channels": 3}, describe_model("FaceEmbedder", "embedder")
    datasets = {
        "multilabel": photos | {"annotations": heads / "tags.csv"},
        "segmentation": photos | {"annotations": heads / "instances.json"},
        "verification": faces,
        "function": faces | {"path": min((heads / "faces").iterdir())},
    }
    models = {
        "multilabel": describe_model("Tagger", "tagger", classes=CATEGORIES, **dino_input),
        "segmentation": describe_model(
            "Segmenter", "segmenter", classes=("background", *CATEGORIES), resize=240, **dino_input
        ),
    }
    return {
        "task": compute_drift_margins if task == "function" else task,
        "dataset": datasets[task],
        "classifier": models.get(task, embedder),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="+", choices=["multilabel", "segmentation", "verification", "function"]
    )
    parser.add_argument("--runs", type=Path, required=True)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        settings = get_settings(task, arguments.runs / "heads") | {"workers": 1}
        for name, command, overrides in (
            ("search", advattack.run, SEARCH),
            ("profile", advattack.evaluate, EVALUATION),
        ):
            result = command(*overrides, **settings, output=arguments.runs / f"{task}-{name}")
            print(f"\n{task}: {name}\n{result.format_summary()}", flush=True)


if __name__ == "__main__":
    main()
