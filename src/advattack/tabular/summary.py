"""The summary of a tabular run, as means over the finished seeds, and its terminal text."""

import statistics
from typing import Any

from advattack.storage import EVALUATIONS, ResultStore
from advattack.tabular.schema import TabularManifest, TabularSummary

LEAK_THRESHOLD = 0.85  # balanced accuracy from one column alone
_SET_TITLES = {
    "ctgan_smote": "CTGAN, then SMOTE",
    "ctgan": "CTGAN",
    "smote": "SMOTE",
    "shuffled": "control: shuffled",
    "resampled": "control: resampled",
}


def format_leak_warning(column: str, score: float) -> str:
    """Return the warning for a column whose balanced accuracy `score` reaches `LEAK_THRESHOLD`."""
    return (
        f"Possible leak: the column {column} alone predicts the label with {score:.0%} balanced accuracy. "
        "The clean figures may reflect how the rows were collected or sampled."
    )


def build_summary(store: ResultStore) -> TabularSummary:
    """Average the figures in the shard metadata of every finished seed."""
    manifest = TabularManifest.from_json(store.manifest)
    seeds = [store.read_shard_metadata(shard) for shard in store.list_shards(EVALUATIONS)]
    figures = _compute_nested_mean([seed["figures"] for seed in seeds])
    leak_scores = _compute_nested_mean([seed["leaks"] for seed in seeds])
    leaks = {column: score for column, score in leak_scores.items() if score >= LEAK_THRESHOLD}
    notes = [*manifest.notes, *(format_leak_warning(*leak) for leak in leaks.items())]
    notes += [note for seed in seeds for note in seed["notes"]]
    return TabularSummary.from_json(
        {
            "table": manifest.table.name,
            "seeds": len(seeds),
            "attacked_seeds": sum("attacked_accuracy" in seed["figures"] for seed in seeds),
            "attacked_accuracy": figures["clean_accuracy"],  # overridden if any seed made an attack
            **figures,
            "leaks": leaks,
            "notes": list(dict.fromkeys(notes)),
        }
    )


def format_summary(store: ResultStore) -> str:
    """Return the accuracy table, attack success rates and notes for the terminal."""
    if not store.summary:
        return "The seeds are saved. A run without shared=true writes the summary."
    summary = TabularSummary.from_json(store.summary)
    table = TabularManifest.from_json(store.manifest).table
    widths = {model: max(len(model), 6) + 2 for model in summary.clean_accuracy}

    def format_line(title: str, accuracy: dict[str, float]) -> str:
        return f"{title:<30}" + "".join(f"{accuracy[model]:>{width}.1%}" for model, width in widths.items())

    title = "Accuracy" if summary.seed_count == 1 else f"Mean accuracy of {summary.seed_count} seeds"
    lines = [
        f"Table: {table.name}, {table.row_count:,} rows; {table.describe_criterion()}",
        title.ljust(30) + "".join(model.rjust(width) for model, width in widths.items()),
        format_line("clean", summary.clean_accuracy),
    ]
    for name, result in (summary.sets or {}).items():
        lines += [
            f"{format_line(f'+ {_SET_TITLES[name]}', result.appended)}  {result.invalid_fraction:.0%} invalid",
            format_line("    those rows alone", result.alone),
        ]
    if summary.evade:
        lines += [format_line("attacked", summary.attacked_accuracy), *_format_evasion_lines(summary)]
    return "\n".join([*lines, *(f"Note: {note}" for note in summary.notes)])


def _format_evasion_lines(summary: TabularSummary) -> list[str]:
    lines = []
    for title, result in (
        ("Attack success rate", summary.evade),
        ("Random search (control)", summary.random),
    ):
        if result:
            rates = ", ".join(f"{k}: {rate:.0%}" for k, rate in result.success_rate_by_max_changes.items())
            lines.append(
                f"{title}: {result.success_rate:.1%} of {result.row_count:,.0f} correctly classified rows "
                f"(by maximum changes, {rates}), {result.queries_per_row:,.0f} queries per row, "
                f"{result.invalid_fraction:.0%} invalid"
            )
    if fractions := summary.modified_fraction_by_column:
        top_columns = sorted(fractions.items(), key=lambda item: -item[1])[:3]
        lines.append(
            "Most changed: "
            + ", ".join(f"{name} {fraction:.0%}" for name, fraction in top_columns if fraction)
        )
    if summary.transfer and summary.transfer.every_model is not None:
        lines.append(f"Transfer to every retrained model: {summary.transfer.every_model:.1%}")
    return lines


def _compute_nested_mean(values: list[Any]) -> Any:
    """Average numbers, or nested dicts of them. Each key is averaged over the dicts that have it."""
    if not isinstance(values[0], dict):
        return statistics.mean(values)
    keys = dict.fromkeys(key for value in values for key in value)
    return {key: _compute_nested_mean([value[key] for value in values if key in value]) for key in keys}
