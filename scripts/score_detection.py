"""The figures of docs/detection.md: DETR on COCO's validation images, at a shorter side of 384, on one thread.

map      Clean mAP beside pycocotools on transformers' own predictions, and from COCO, YOLO and VOC files.
search   Objects over 64 x 64 px that DETR finds at 0.9: how many are lost, beside uniform random search.
shrink   The same failures shrunk, audited and exported, and replayed in transformers' pipeline.
sheets   Contact sheets of up to 50 of the confirmed ones.
speed    Lost objects a CPU second, beside a worst-of-k script.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from detection_peer import DetectionPeer
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

import advattack
from advattack.natural.shards import read_outcomes
from advattack.perturbations.registry import drop_positions
from advattack.result import Result

MODEL, SIDE, BUDGET = "facebook/detr-resnet-50", 384, 20
SIZE = {"shortest_edge": SIDE, "longest_edge": 640}
MIN_SIZE, MIN_SCORE = 64, 0.9
SHEET_COUNT, SHEET_COLUMNS, TILE_SIDE = 50, 5, 300


class Benchmark:
    """Runs on `count` of the images in name order, from `first`. Finished runs in `directory` are reused."""

    def __init__(self, coco: Path, directory: Path, first: int, count: int) -> None:
        self.images, self.directory = coco / "val2017", directory / f"{first}+{count}"
        content = json.loads((coco / "annotations/instances_val2017.json").read_bytes())
        content["images"] = sorted(content["images"], key=lambda image: image["file_name"])[
            first : first + count
        ]
        image_ids = {image["id"] for image in content["images"]}
        content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] in image_ids]
        self.directory.mkdir(parents=True, exist_ok=True)
        self.content, self.annotations = content, self.directory / "instances.json"
        self.annotations.write_text(json.dumps({"info": {}} | content))

    def get_settings(self, name: str, **overrides: object) -> dict:
        return {
            "dataset": {"kind": "images", "path": self.images, "annotations": self.annotations},
            "classifier": {"kind": "transformers", "name": MODEL, "resize": SIDE},
            "task": "detection",
            "device": "cpu",
            "workers": 1,
            "audit": False,
            "output": self.directory / name,
        } | overrides

    def run_search(self, name: str, *overrides: str, **settings: object) -> tuple[Result, float]:
        """Return the result, and the CPU seconds of the command that first made it."""
        task = {"kind": "detection", "min_size": MIN_SIZE, "spurious": False}
        started, record = time.process_time(), self.directory / f"{name}.seconds"
        result = advattack.run(
            "space=natural",
            "control=0",
            "survey=0",
            *overrides,
            **self.get_settings(name, task=task, **settings),
        )
        if not record.exists():
            record.write_text(str(time.process_time() - started))
        return result, float(record.read_text())

    def score_map(self) -> None:
        ours = advattack.evaluate(**self.get_settings("map", groups=[])).summary["metrics"]["clean"]
        processor = transformers.AutoImageProcessor.from_pretrained(MODEL, size=SIZE)
        model = transformers.AutoModelForObjectDetection.from_pretrained(MODEL).eval()
        rows, outputs_by_pixels = [], {}
        for record in self.content["images"]:
            image = Image.open(self.images / record["file_name"]).convert("RGB")
            with torch.no_grad():
                outputs = model(**processor(image, return_tensors="pt"))
            (output,) = processor.post_process_object_detection(outputs, 0.0, [image.size[::-1]])
            outputs_by_pixels[hash(image.tobytes())] = output
            for (x0, y0, x1, y1), score, label in zip(
                *(output[key].tolist() for key in ("boxes", "scores", "labels")), strict=True
            ):
                rows.append(
                    {
                        "image_id": record["id"],
                        "category_id": label,
                        "bbox": [x0, y0, x1 - x0, y1 - y0],
                        "score": score,
                    }
                )
        truth = COCO(self.annotations)
        evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        print(f"mAP: advattack {ours['mAP']:.4f}, pycocotools {evaluation.stats[0]:.4f}")
        print(f"mAP50: advattack {ours['mAP50']:.4f}, pycocotools {evaluation.stats[1]:.4f}")

        def recall_outputs(images: np.ndarray) -> list[dict]:
            pixels = (255 * images).round().astype(np.uint8).transpose(0, 2, 3, 1)
            return [outputs_by_pixels[hash(image.tobytes())] for image in pixels]

        classes = [
            truth.cats[key]["name"] if key in truth.cats else f"unused {key}"
            for key in sorted(model.config.id2label)
        ]
        for name, annotations in self.write_formats(truth).items():
            dataset = {"kind": "images", "path": self.directory / "images", "annotations": annotations}
            classifier = {"model": recall_outputs, "classes": classes}
            summary = advattack.evaluate(
                **self.get_settings(f"map-{name}", groups=[], dataset=dataset, classifier=classifier)
            ).summary
            figures = (
                f"mAP {summary['metrics']['clean']['mAP']:.6f}, accuracy {summary['clean_accuracy']:.6f}"
            )
            print(f"{name}, without crowds: {figures}")

    def write_formats(self, truth: COCO) -> dict[str, Path]:
        """Write the same boxes in the three formats. YOLO cannot mark a crowd, so they have none."""
        paths = {
            name: self.directory / file
            for name, file in {"COCO": "boxes.json", "YOLO": "labels", "VOC": "xml"}.items()
        }
        for directory in (paths["YOLO"], paths["VOC"], self.directory / "images"):
            directory.mkdir(exist_ok=True)
        annotations = [entry for entry in self.content["annotations"] if not entry["iscrowd"]]
        paths["COCO"].write_text(json.dumps(self.content | {"annotations": annotations}))
        names = {key: category["name"] for key, category in truth.cats.items()}
        (self.directory / "data.yaml").write_text(json.dumps({"names": [*names.values()]}))
        for record in self.content["images"]:
            file, width, height, lines, objects = (
                Path(record["file_name"]),
                record["width"],
                record["height"],
                [],
                [],
            )
            if not (link := self.directory / "images" / file).exists():
                link.symlink_to((self.images / file).absolute())
            for entry in truth.loadAnns(truth.getAnnIds(record["id"], iscrowd=False)):
                (x, y, box_width, box_height), key = entry["bbox"], entry["category_id"]
                fractions = (
                    (x + box_width / 2) / width,
                    (y + box_height / 2) / height,
                    box_width / width,
                    box_height / height,
                )
                lines.append(" ".join([str([*names].index(key)), *(f"{value:.6f}" for value in fractions)]))
                corners = {"xmin": x + 1, "ymin": y + 1, "xmax": x + box_width, "ymax": y + box_height}
                box = "".join(f"<{tag}>{value:.2f}</{tag}>" for tag, value in corners.items())
                objects.append(f"<object><name>{names[key]}</name><bndbox>{box}</bndbox></object>")
            (paths["YOLO"] / file.with_suffix(".txt")).write_text("\n".join(lines))
            (paths["VOC"] / file.with_suffix(".xml")).write_text(
                f"<annotation>{''.join(objects)}</annotation>"
            )
        return paths

    def score_search(self, kinds: tuple[str, ...] = ("adaptive", "random")) -> None:
        for kind in kinds:
            result, seconds = self.run_search(kind, f"search={kind}", "search.shrink=false")
            rows = select_confident(read_outcomes(result))
            fractions = [
                f"{(rows['failed'] & (rows['queries'] <= count)).mean():.1%}" for count in (5, 10, BUDGET)
            ]
            print(
                f"{kind}: of {len(rows)} objects, lost within 5, 10 and {BUDGET} queries of their own: "
                f"{', '.join(fractions)}. {result.summary['queries']:,} queries, {seconds:.0f} CPU s"
            )

    def score_shrink(self) -> None:
        result, seconds = self.run_search("shrink", audit=True)
        failures = select_confident(read_outcomes(result)).query("failed")
        sizes = [len(drop_positions(json.loads(text))) for text in failures["changes"]]
        print(result.format_summary())
        print(
            f"{len(failures)} failures have a median of {np.median(sizes):g} perturbations. {seconds:.0f} CPU s"
        )
        advattack.export(result, to=self.directory / "export", everything=True)
        index = pd.read_csv(self.directory / "export/index.csv")
        processor = transformers.AutoImageProcessor.from_pretrained(MODEL, size=SIZE)
        pipeline = transformers.pipeline("object-detection", MODEL, image_processor=processor, device="cpu")
        miss_count = 0
        for row in index.itertuples():
            results = pipeline(str(self.directory / "export" / row.file), threshold=0.5)
            boxes = torch.tensor(
                [[*entry["box"].values()] for entry in results if entry["label"] == row.label_name]
            )
            miss_count += not (
                box_iou(boxes.reshape(-1, 4).float(), torch.tensor([json.loads(row.box)])) >= 0.5
            ).any()
        print(f"transformers' pipeline also loses {miss_count} of {len(index)} exported objects")

    def score_sheets(self) -> None:
        """Save unchosen exported objects with their surroundings, to see whether each is plainly there."""
        result, _ = self.run_search("shrink", audit=True)
        advattack.export(result, to=self.directory / "confirmed")
        index = pd.read_csv(self.directory / "confirmed/index.csv").sample(frac=1, random_state=0)[
            :SHEET_COUNT
        ]
        for start in range(0, len(index), SHEET_COLUMNS**2):
            sheet = Image.new("RGB", (SHEET_COLUMNS * TILE_SIDE,) * 2, "white")
            for position, row in enumerate(index[start : start + SHEET_COLUMNS**2].itertuples()):
                image, (x0, y0, x1, y1) = (
                    Image.open(self.directory / "confirmed" / row.file),
                    json.loads(row.box),
                )
                ImageDraw.Draw(image).rectangle((x0, y0, x1, y1), outline="cyan", width=2)
                tile = image.crop(
                    (max(0, x0 - 60), max(0, y0 - 60), min(image.width, x1 + 60), min(image.height, y1 + 60))
                )
                tile.thumbnail((TILE_SIDE - 4, TILE_SIDE - 20))
                top, left = (TILE_SIDE * offset for offset in divmod(position, SHEET_COLUMNS))
                sheet.paste(tile, (left, top + 18))
                caption = f"{start + position + 1}. {row.label_name} > {row.predicted_name}"
                ImageDraw.Draw(sheet).text((left, top), caption, "black", font_size=14)
            sheet.save(self.directory / f"sheet{start}.png")

    def score_speed(self) -> None:
        for name, budget in (("adaptive", BUDGET), ("adaptive1", 1)):
            result, seconds = self.run_search(name, "search.shrink=false", f"search.budget={budget}")
            rows, query_count = (
                read_outcomes(result),
                result.summary["queries"] + result.summary["outside_budget"],
            )
            print_speed(f"advattack, search.budget={budget}", rows, rows["failed"], query_count, seconds)
        names = result.manifest["class_names"]
        started, rng = time.process_time(), np.random.default_rng(0)
        peer, is_lost = DetectionPeer(MODEL, SIZE), pd.Series(False, rows.index)
        for source, objects in rows.groupby("source"):
            boxes = torch.tensor([*map(json.loads, objects["clean_box"])])
            labels = torch.tensor([peer.model.config.label2id[names[label]] for label in objects["label"]])
            is_lost[objects.index] = peer.search_image(
                self.images / source, boxes, labels, BUDGET, rng
            ).numpy()
        print_speed(f"worst of {BUDGET}", rows, is_lost, peer.query_count, time.process_time() - started)


def print_speed(name: str, rows: pd.DataFrame, is_lost: pd.Series, query_count: int, seconds: float) -> None:
    lost_count = is_lost[select_confident(rows).index].sum()
    rate = 60 * lost_count / seconds
    print(f"{name}: {lost_count} lost, {query_count:,} queries, {seconds:.0f} CPU s, {rate:.1f} a minute")


def select_confident(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["right"] & (rows["clean_score"] >= MIN_SCORE)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figures", nargs="+", choices=["map", "search", "sheets", "shrink", "speed"])
    parser.add_argument("--coco", type=Path, required=True, help="a directory with val2017/ and annotations/")
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--images", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    benchmark = Benchmark(arguments.coco, arguments.runs.absolute(), arguments.first, arguments.images)
    for figure in arguments.figures:
        getattr(benchmark, f"score_{figure}")()


if __name__ == "__main__":
    main()
