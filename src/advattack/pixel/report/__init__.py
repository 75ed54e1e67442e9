"""The report of one or several pixel runs."""

import re

from advattack.pixel import attribution
from advattack.pixel.report import figures, tables
from advattack.pixel.report.explorer import build_explorer
from advattack.pixel.report.galleries import build_galleries
from advattack.pixel.report.overview import build_overview
from advattack.pixel.report.run_data import NOISE, RunData
from advattack.reporting.document import Element, Report, Section, format_percent
from advattack.storage import ResultStore
from advattack.storage.model_records import find_model_differences

_MASK_PHRASES = {
    "gradcam": "inside the Grad-CAM mask",
    "random": "inside a random mask",
    "gradient": "on the largest gradients",
    "none": "with no mask",
}


def build_report(stores: list[ResultStore]) -> Report:
    """Return the report of one run, or a comparison with a collapsed section for each run."""
    if len(stores) == 1:
        run = RunData(stores[0])
        title = f"{run.attack.kind} on {run.dataset}"
        return Report(
            title,
            _format_finding(run),
            _build_sections(run),
            _collect_warnings(run),
            overview=build_overview(run),
        )
    runs = [RunData(store, store.path.name, _get_prefix(store, stores)) for store in stores]
    sections = [Section("Attacks compared", [tables.build_comparison_table(runs)])]
    for run in runs:
        elements = [element for section in _build_sections(run) for element in section.elements]
        sections.append(Section(run.title, [_format_finding(run), *elements], folded=True))
    warnings = [f"{run.title}: {warning}" for run in runs for warning in _collect_warnings(run)]
    has_other_models = any(find_model_differences(stores[0].manifest, store.manifest) for store in stores[1:])
    if has_other_models or len({run.manifest.data_fingerprint for run in runs}) > 1:
        warnings.insert(0, "These runs attack different classifiers or images.")
    accuracies = [run.select_images()["correct"].mean() for run in runs]
    finding = (
        f"Robust accuracy under the {len(runs)} attacks is between {format_percent(min(accuracies))} "
        f"and {format_percent(max(accuracies))}."
    )
    return Report(f"Pixel attacks on {runs[0].dataset}", finding, sections, warnings)


def _get_prefix(store: ResultStore, stores: list[ResultStore]) -> str:
    names = [re.sub(r"\W", "_", other.config["search"]["kind"]) for other in stores]
    index = stores.index(store)
    return f"{names[index]}_" if names.count(names[index]) == 1 else f"{names[index]}_{index + 1}_"


def _format_finding(run: RunData) -> str:
    images = run.select_images()
    controls = [
        f"{format_percent(run.select_images(mask)['correct'].mean())} {_MASK_PHRASES[mask]}"
        for mask in run.masks[1:]
    ]
    controls.append(f"{format_percent(images['noise'].mean())} with {NOISE.lower()}")
    finding = (
        f"At epsilon {run.attack.format_epsilon()} {_MASK_PHRASES[run.masks[0]]}, accuracy on {len(images):,} images "
        f"goes from {format_percent(images['clean'].mean())} to {format_percent(images['correct'].mean())}. "
        f"Controls: {', '.join(controls)}."
    )
    rows = run.select_rows()
    is_masked = attribution.has_masked_gradients(run.manifest, rows)
    fractions = attribution.compute_method_fractions(rows)
    return " ".join(
        [finding, *attribution.describe_gradients(run.manifest, run.attack, is_masked, fractions)]
    )


def _build_sections(run: RunData) -> list[Section]:
    accuracy: list[Element] = [figures.plot_accuracy_by_epsilon(run)] if len(run.epsilons) > 1 else []
    if run.attack.kind == "cw":
        accuracy.append(figures.plot_accuracy_by_l2(run))
    accuracy.append(tables.build_accuracy_table(run))
    if run.dataset == "olivetti" and run.masks[0] == "gradcam" and run.attack.norm == "linf":
        accuracy.append(tables.build_paper_table(run))
    masks: list[Element] = [] if run.masks[0] == "none" else [tables.build_mask_table(run)]
    explorer = build_explorer(run)
    sections = [
        Section("Failures", [explorer] if explorer else []),
        Section("Accuracy", accuracy),
        Section("Examples", [*build_galleries(run), *masks]),
        Section("Outcomes", [tables.build_outcome_table(run), *tables.build_method_tables(run)]),
        Section("Paired differences", [tables.build_difference_table(run)], folded=True),
    ]
    return [section for section in sections if section.elements]


def _collect_warnings(run: RunData) -> list[str]:
    warnings = []
    config, images, class_counts = run.store.config, run.select_images(), run.manifest.class_counts
    labels = config["labels"] or range(len(class_counts))
    image_count = sum(count for label, count in enumerate(class_counts) if label in labels)
    expected_count = len(config["seeds"]) * image_count
    finished_count = len(run.rows) // (len(run.masks) * len(run.epsilons))
    if finished_count < expected_count:
        warnings.append(
            f"Only {finished_count:,} of {expected_count:,} pairs of seed and image are finished."
        )
    if not run.manifest.is_labeled:
        warnings.append(
            "The images have no labels. Accuracy here is agreement with the model's clean predictions."
        )
    if not run.attack.targeted and images["noise"].mean() < images["correct"].mean():
        warnings.append(
            "Random signs lower the accuracy more than the attack does, so the model's gradients are misleading, and "
            "its robust accuracy is overestimated. Use search=auto."
        )
    if empty_count := int((images["mask_area"] == 0).sum()):
        warnings.append(
            f"The mask is empty for {empty_count:,} of {len(images):,} images, so the attack cannot perturb them."
        )
    return warnings
