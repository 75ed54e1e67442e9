"""Fit a tagger, a segmenter and a face embedding on frozen backbones, and link the images that they never saw.

The three classes are also the factories that `make tasks` evaluates.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools.coco import COCO
from real_shift_models import assign_face_split
from safetensors.torch import save_file
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from torch import nn

from advattack.data.image_collection import to_array

CATEGORIES = ("person", "dining table", "chair", "car", "tv", "cat", "bus", "bowl")
SIDE, PATCH_COUNT, WIDTH = 168, 12, 384  # of DINOv2's input, of its grid of patches, and of a token
HELD_OUT_INTERVAL = 3  # every third photo, and every third person, is left out of the fit
FACE_FEATURE_COUNT, EMBEDDING_WIDTH = 128 * 8 * 7, 128
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


class DinoModel(nn.Module):
    """A linear head on DINOv2-small. It takes RGB in 0..1 at 168 px."""

    def __init__(self, output_count):
        super().__init__()
        self.backbone = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=SIDE)
        self.head = nn.Linear(WIDTH, output_count)

    def compute_tokens(self, images):
        """Return (N, 1 + patches, WIDTH): the class token, then the patches."""
        return self.backbone.forward_features((images - MEAN.to(images)) / STD.to(images))


class Tagger(DinoModel):
    def __init__(self):
        super().__init__(len(CATEGORIES))

    def forward(self, images):
        return self.head(self.compute_tokens(images)[:, 1:].mean(1))


class Segmenter(DinoModel):
    def __init__(self):
        super().__init__(1 + len(CATEGORIES))

    def forward(self, images):
        return self.head(self.compute_tokens(images)[:, 1:]).mT.unflatten(2, (PATCH_COUNT, PATCH_COUNT))


class FaceEmbedder(nn.Module):
    """A projection of ResNet18's second stage. It takes gray 64 x 56 faces in 0..1."""

    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=[2]
        )
        self.head = nn.Linear(FACE_FEATURE_COUNT, EMBEDDING_WIDTH)

    def compute_features(self, images):
        return self.backbone((images - MEAN.to(images)) / STD.to(images))[0].flatten(1)

    def forward(self, images):
        return self.head(self.compute_features(images))


def read_pixels(path, mode):
    return torch.from_numpy(to_array(Image.open(path).convert(mode)))[None] / 255


def save_model(model, weight, bias, path):
    model.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, path)


def link_file(path, directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / path.name).unlink(missing_ok=True)
    (directory / path.name).symlink_to(path.resolve())


def compute_coverage(coco, image):
    """Return (patches, categories): the fraction of each patch that each of `CATEGORIES` covers."""
    masks = np.zeros((len(CATEGORIES), image["height"], image["width"]), np.float32)
    for annotation in coco.imgToAnns[image["id"]]:
        if (name := coco.cats[annotation["category_id"]]["name"]) in CATEGORIES:
            masks[CATEGORIES.index(name)] += coco.annToMask(annotation)
    return F.adaptive_avg_pool2d(torch.from_numpy(masks).clamp(max=1), PATCH_COUNT).flatten(1).T.numpy()


def fit_coco_heads(root, output_directory):
    coco = COCO(root / "annotations/instances_val2017.json")
    images = sorted(coco.imgs.values(), key=lambda image: image["id"])
    held_out = images[::HELD_OUT_INTERVAL]
    tagger, tokens, coverage = Tagger().eval(), [], []
    for image in (image for image in images if image not in held_out):
        pixels = read_pixels(root / "val2017" / image["file_name"], "RGB")
        tokens.append(
            tagger.compute_tokens(F.interpolate(pixels, SIDE, mode="bilinear", antialias=True))[0, 1:]
        )
        coverage.append(compute_coverage(coco, image))
    tokens, coverage = np.stack(tokens), np.stack(coverage)

    heads = [
        LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000).fit(tokens.mean(1), is_present)
        for is_present in coverage.any(1).T
    ]
    weight, bias = (
        np.concatenate([head.coef_ for head in heads]),
        np.concatenate([head.intercept_ for head in heads]),
    )
    save_model(tagger, weight, bias, output_directory / "tagger.safetensors")

    coverage = coverage.reshape(-1, len(CATEGORIES))
    labels = np.column_stack([1 - coverage.sum(1), coverage]).argmax(1)
    head = LogisticRegression(C=0.003, max_iter=1000).fit(tokens.reshape(-1, WIDTH), labels)
    save_model(Segmenter(), head.coef_, head.intercept_, output_directory / "segmenter.safetensors")

    rows, held_out_ids = ["file,labels"], {image["id"] for image in held_out}
    for image in held_out:
        link_file(root / "val2017" / image["file_name"], output_directory / "photos")
        names = {coco.cats[annotation["category_id"]]["name"] for annotation in coco.imgToAnns[image["id"]]}
        rows.append(f"{image['file_name']},{';'.join(sorted(names.intersection(CATEGORIES)))}")
    (output_directory / "tags.csv").write_text("\n".join(rows))
    annotations = [entry for entry in coco.dataset["annotations"] if entry["image_id"] in held_out_ids]
    instances = coco.dataset | {"images": held_out, "annotations": annotations}
    (output_directory / "instances.json").write_text(json.dumps(instances))


def fit_face_head(root, output_directory):
    """Project on principal components, and whiten the variation within a person."""
    people = sorted(path for path in root.iterdir() if path.is_dir())
    held_out, model, features = people[::HELD_OUT_INTERVAL], FaceEmbedder().eval(), []
    for person in people:
        paths = sorted(person.glob("*.jpg"))
        if person not in held_out:
            features.append(
                model.compute_features(torch.cat([read_pixels(path, "L") for path in paths])).numpy()
            )
            continue
        for index, path in enumerate(paths):
            if assign_face_split(path, index) in (
                "train",
                "held_out",
            ):  # lit from within 25 degrees of frontal
                link_file(path, output_directory / "faces" / person.name)
    pca = PCA(EMBEDDING_WIDTH, random_state=0).fit(np.concatenate(features))
    residuals = np.concatenate([pca.transform(rows) - pca.transform(rows).mean(0) for rows in features])
    variances, axes = np.linalg.eigh(np.cov(residuals.T))
    weight = (axes / np.sqrt(variances)).T @ pca.components_
    save_model(model, weight, -weight @ pca.mean_, output_directory / "embedder.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, required=True, help="holds val2017/ and annotations/")
    parser.add_argument(
        "--faces", type=Path, required=True, help="Extended Yale B, a directory for each person"
    )
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        fit_coco_heads(arguments.coco, arguments.output)
        fit_face_head(arguments.faces, arguments.output)


if __name__ == "__main__":
    main()
