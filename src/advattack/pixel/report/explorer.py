"""The adversarial examples of a pixel run at its headline setting, as an explorer."""

import numpy as np
import pandas as pd

from advattack.pixel.failures import EXAMPLES, KEY_COLUMNS, format_file_names
from advattack.pixel.report.run_data import RunData
from advattack.reporting import explorer
from advattack.reporting.explorer import Case, Explorer, Scores, View
from advattack.storage import EVALUATIONS

_CAPTIONS = "Original", "Perturbed"
_OUTPUT_COLUMNS = "probabilities_before", "probabilities_after"
_IMAGE_KEY = ["seed", "image"]


def build_explorer(run: RunData) -> Explorer | None:
    """Return the adversarial examples, those with stored images first, or None if there are none."""
    rows = run.select_rows()
    if (failures := rows[rows["fooled"]]).empty:
        return None
    failures = failures.iloc[explorer.interleave_groups(failures["label"], failures["predicted"])]
    listed = failures[KEY_COLUMNS].merge(_read_examples(run), "left", _IMAGE_KEY)
    listed = listed.sort_values("after", key=pd.isna, kind="stable").head(explorer.MAX_CASES)
    listed = listed.assign(rank=np.arange(len(listed)), file=format_file_names(listed))
    cases = {}
    for shard in run.store.list_shards(
        EVALUATIONS
    ):  # one at a time, as a row holds every class's probability
        for row in run.store.read_shard(shard).to_pandas().merge(listed, on=KEY_COLUMNS).to_dict("records"):
            cases[row["rank"]] = _build_case(run, row)
    note = (
        "Images are cropped as the model sees them, and chosen across classes. Large ones are compressed, which "
        f"blurs the perturbation: the command saves the exact pixels.{explorer.get_image_credit(run.dataset)}"
    )
    return Explorer(
        run.prefix + explorer.ANCHOR, "", [cases[rank] for rank in sorted(cases)], len(failures), note
    )


def _read_examples(run: RunData) -> pd.DataFrame:
    """Return the encoded images by seed and image. An old or unfinished result has only its few raw samples."""
    if run.store.list_shards(EXAMPLES):
        return run.store.read(EXAMPLES)

    def encode_sample(content: bytes) -> bytes:
        return explorer.encode_view(np.frombuffer(content, np.uint8).reshape(run.manifest.shape))

    frames, byte_count = [], 0
    for shard in run.store.list_shards("samples"):
        rows = (
            run.store.read_shard(shard, [*_IMAGE_KEY, "fooled", "original", "pixels"])
            .to_pandas()
            .query("fooled")
        )
        before, after = ([*map(encode_sample, rows[column])] for column in ("original", "pixels"))
        frames.append(rows[_IMAGE_KEY].assign(before=before, after=after))
        byte_count += sum(map(len, before + after))
        if byte_count >= explorer.MAX_IMAGE_BYTES:
            break
    return pd.concat(frames)


def _build_case(run: RunData, row: pd.Series) -> Case:
    label, predicted = run.get_class_name(row["label"]), run.get_class_name(row["predicted"])
    facets = {explorer.CLASS: [label], explorer.PREDICTED: [predicted]}
    if attack_name := row.get("broken_by"):
        facets[explorer.CAUSE] = [attack_name]
    images = (row["before"], row["after"]) if isinstance(row["after"], bytes) else ()
    scores = [
        Scores.from_probabilities(caption, row[column], run.manifest.class_names)
        for caption, column in zip(_CAPTIONS, _OUTPUT_COLUMNS, strict=True)
    ]
    return Case(
        id=f"{row['seed']}-{row['image']}",
        title=explorer.format_mistake(label, predicted),
        facets=facets,
        measures={explorer.CONFIDENCE: row["probability"], "L2 distance": row["l2"]},
        views=[*map(View, _CAPTIONS, images)],
        scores=scores,
        description=f"Largest pixel difference: {255 * row['linf']:.0f}/255",
        source=row.get("source", f"test image {row['image']}"),
        command=explorer.format_reproduce_command(run.store.path, row["file"]),
    )
