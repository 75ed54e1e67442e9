"""Attack a published model, and run its library's own pipeline on the clean images and on the exports.

python scripts/check_pipelines.py IMAGE_DIRECTORY NAME:CLASSIFIED:ATTACKED ...

The two numbers are image counts, as in microsoft/resnet-50:200:12. The network's input is compared on all images.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from PIL import Image

import advattack
from advattack.data.image_directory import ImageDirectory
from advattack.models.classifier_sources import HubClassifier
from advattack.models.inputs import load_model_images, read_crops


def load_pipeline(name):
    """Return the library's functions from a file to the network's input, and from that input to a class."""
    if ":" in name or "/" not in name:
        import timm

        model = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda path: transform(Image.open(path).convert("RGB"))[None], lambda x: int(model(x).argmax())
    import transformers

    classify = transformers.pipeline("image-classification", name, device="cpu")
    return (
        lambda path: classify.preprocess(str(path))["pixel_values"],
        lambda x: int(classify.model(x).logits.argmax()),
    )


@torch.no_grad()
def check_model(
    image_directory: Path, name: str, classified_count: int, attacked: int, output_directory: Path
) -> dict:
    source, dataset = HubClassifier(name=name), ImageDirectory(path=image_directory)
    overrides = "search=pgd", "search.epsilon=2", "search.sweep=[]", f"images={attacked}"
    result = advattack.run(*overrides, dataset=dataset, classifier=source, output=output_directory / "run")
    advattack.export(result, to=output_directory / "export")
    exported = pd.read_csv(output_directory / "export/index.csv")

    preprocess, predict = load_pipeline(name)
    classifier = source.load("images", torch.device("cpu"))
    images = load_model_images(classifier, dataset)
    classified_indices, same_input_count, same_prediction_count, correct_count = (
        set(images.get_balanced_indices(classified_count)),
        0,
        0,
        0,
    )
    for index in range(len(images)):
        crop = torch.from_numpy(read_crops(classifier, images, [index])) / 255
        expected_input = preprocess(image_directory / images.get_source(index))
        max_pixel_error = (
            (classifier.preprocess(crop) - expected_input) / classifier.scale
        ).abs().max() * 255
        same_input_count += int(max_pixel_error < 0.01)
        if index in classified_indices:
            prediction = int(classifier(crop).argmax())
            same_prediction_count += prediction == predict(expected_input)
            correct_count += prediction == int(images.labels[index])
    return {
        "images": len(images),
        "same input": same_input_count,
        "classified": len(classified_indices),
        "same prediction": same_prediction_count,
        "correct": correct_count,
        "attacked": len(result.evaluations().query("predicted_before == label")),
        "exported": len(exported),
        "adversarial in the pipeline": sum(
            predict(preprocess(output_directory / "export" / row.file)) == row.predicted != row.label
            for row in exported.itertuples()
        ),
    }


if __name__ == "__main__":
    for case in sys.argv[2:]:
        name, *counts = case.rsplit(":", 2)
        with tempfile.TemporaryDirectory() as output_directory:
            print(
                name,
                check_model(Path(sys.argv[1]), name, *map(int, counts), Path(output_directory)),
                flush=True,
            )
