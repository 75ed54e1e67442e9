"""A comparison's outputs: the terminal text, comparison.json and report.html."""

import dataclasses
import json
import math
from pathlib import Path

import pandas as pd

from advattack.errors import AdvattackError
from advattack.evaluation.comparison.result import (
    ORIGINAL_CHECKPOINT,
    ORIGINAL_KEPT_HEADLINE,
    REPORT_FILE,
    ComparisonResult,
    MeasuredModel,
    ModelPair,
)
from advattack.evaluation.paired import Difference
from advattack.files import write_text
from advattack.reporting.document import (
    Element,
    KeyFigure,
    KeyFigures,
    Report,
    Section,
    Table,
    format_p_value,
    format_percent,
)
from advattack.reporting.render import html
from advattack.reporting.statistics import ALPHA, Interval

SUMMARY_FILE = "comparison.json"
CLEAN_ACCURACY, CLEAN_AGREEMENT = "Clean accuracy", "Clean agreement with the old model"
SOURCE_SETTINGS = ("name", "factory", "role", "path", "weights")  # that identify a model
METHOD_NOTE = (
    "Every model is searched with the same settings and seeds, with its scores hidden (for a pixel attack, "
    "rescaled), so these figures may be below those of the run itself. The same cases are paired. Brackets hold 95% "
    "intervals. A change is slight unless its whole interval lies beyond what is tolerated, which allows for models "
    f"that differ only in training seed. Such a model is called worse in at most {ALPHA:.0%} of comparisons."
)
REPLAY_NOTE = (
    "The replay does not affect the verdict. The old failures were optimized against the old model, so any "
    "other model passes many of them, better or not."
)


def remove_verdict(output_directory: Path) -> None:
    """Delete an earlier comparison's summary and report, so that a failed command leaves no stale verdict.

    Raises:
        AdvattackError: `output_directory` is a file, a run's result, or has another report.
    """
    report_path, summary_path = output_directory / REPORT_FILE, output_directory / SUMMARY_FILE
    has_other_report = report_path.exists() and not summary_path.exists()
    if output_directory.is_file() or (output_directory / "manifest.json").exists() or has_other_report:
        raise AdvattackError(
            f"{output_directory} holds something other than a comparison. Give --to a new directory."
        )
    report_path.unlink(missing_ok=True)
    summary_path.unlink(missing_ok=True)


def write_comparison(comparison: ComparisonResult) -> None:
    """Write comparison.json and report.html in `comparison.path`."""
    write_text(
        comparison.path / SUMMARY_FILE, json.dumps(build_summary(comparison), indent=2, allow_nan=False)
    )
    write_text(comparison.report, html.render_report(_build_report(comparison)))


def build_summary(comparison: ComparisonResult) -> dict[str, object]:
    """Return the contents of comparison.json."""
    return {
        "worse": comparison.worse,
        "finding": _format_headline(comparison),
        "measure": comparison.models[0].outcomes.measure,
        "models": {
            model.name: {
                "source": _describe_model(model),
                "run": str(model.run.store.path),
                "replayed": len(model.still_failing),
                "still_failing": int(model.still_failing.sum()),
            }
            for model in comparison.models
        },
        "pairs": [
            {
                "old": pair.old.name,
                "new": pair.new.name,
                "search": _to_json(pair.search),
                "clean": _to_json(pair.clean),
            }
            for pair in comparison.pairs
        ],
        "training": dict(comparison.training),
        "notices": _collect_warnings(comparison),
    }


def format_comparison(comparison: ComparisonResult) -> str:
    """Return the models, the figures and the verdict, as the command line prints them."""
    tables = [
        _format_table(table)
        for table in (_build_models_table(comparison), _build_differences_table(comparison))
    ]
    sources = "\n".join(f"{model.name}: {_describe_model(model)}" for model in comparison.models)
    return "\n\n".join(
        [sources, *tables, "\n".join([*_collect_warnings(comparison), _format_headline(comparison)])]
    )


def _build_report(comparison: ComparisonResult) -> Report:
    first = comparison.pairs[0]
    examples = first.adapter.build_examples(first.old.run, first.new.run, first.new.still_failing)
    cases: list[Element] = [] if first.adapter.has_counts else [_build_cases_table(comparison)]
    runs = pd.DataFrame(
        {"Model": model.name, "Source": _describe_model(model), "Result directory": str(model.run.store.path)}
        for model in comparison.models
    )
    training = pd.DataFrame(comparison.training.items(), columns=["Setting", "Value"], dtype=object)
    sections = [
        Section("Result", [_build_models_table(comparison), _build_differences_table(comparison)]),
        Section("Models", [Table(None, "Each result directory has a report.html", runs)]),
        Section("What changed", [*cases, *examples]),
        Section("Training", [Table(None, "How the models were trained", training)] if len(training) else []),
    ]
    title = f"{_describe_model(first.new)} against {_describe_model(first.old)}"
    overview = [[_build_model_figures(*side) for side in _list_sides(comparison)]]
    return Report(
        title, _format_headline(comparison), sections, _collect_warnings(comparison), overview=overview
    )


def _list_sides(comparison: ComparisonResult) -> list[tuple[MeasuredModel, ModelPair, str]]:
    """Return each model with a pair that measures it, and its side in that pair: "old" or "new"."""
    sides = [(pair.old, pair, "old") for pair in comparison.pairs]
    return [*sides, (comparison.models[-1], comparison.pairs[0], "new")]


def _build_model_figures(model: MeasuredModel, pair: ModelPair, side: str) -> KeyFigures:
    texts = {
        model.outcomes.measure: getattr(pair.search, side).format(
            ",.1f" if pair.adapter.has_counts else ".1%"
        )
    }
    if pair.clean:
        texts[_get_clean_measure(pair)] = _format_accuracy(getattr(pair.clean, side), pair.clean)
    figures = []
    for label, text in texts.items():
        mean, _, interval = text.partition(" ")
        figures.append(KeyFigure(label, mean, interval and f"95% interval: {interval.strip('()')}"))
    return KeyFigures(figures, f"{model.name.capitalize()} model: {_describe_model(model)}")


def _describe_model(model: MeasuredModel) -> str:
    """Return the settings that identify a model, as in `hub resnet18 new.pt`."""
    config = model.run.store.config
    sources = config.get("models") or {"classifier": config.get("classifier")}
    parts = []
    for source in (*sources.values(), config.get("refit")):
        if isinstance(source, dict):
            parts += [
                source.get("kind"),
                str(source.get("model", "")).removeprefix("<live ").removesuffix(">"),
            ]
            parts += [Path(str(source[key])).name for key in SOURCE_SETTINGS if source.get(key)]
            parts += ["(labels only)"] if source.get("outputs") == "labels" else []
        elif source:
            parts.append(Path(source).name)
    return " ".join(filter(None, parts)) or "default models"


def _get_clean_measure(pair: ModelPair) -> str:
    outcomes = pair.old.outcomes
    return outcomes.clean_measure or (CLEAN_ACCURACY if outcomes.is_labeled else CLEAN_AGREEMENT)


def _format_headline(comparison: ComparisonResult) -> str:
    return (
        _format_repair_headline(comparison)
        if comparison.training
        else _format_compare_headline(comparison.pairs[0])
    )


def _format_compare_headline(pair: ModelPair) -> str:
    verdict = next((candidate for candidate in ("worse", "better") if candidate in pair.verdicts), None)
    opening = f"is significantly {verdict}" if verdict else "is not significantly better or worse"
    if verdict == "better" and "slightly worse" in pair.verdicts:  # a constant classifier is robust too
        opening = "gains on one measure and loses on the other"
    return f"The new model {opening}. {_format_search_sentence(pair)} {_format_clean_sentence(pair)}".strip()


def _format_repair_headline(comparison: ComparisonResult) -> str:
    """The repair must beat both: more training alone may help as much, or may have harmed the control."""
    if comparison.training.get("Checkpoint") == ORIGINAL_CHECKPOINT:
        return ORIGINAL_KEPT_HEADLINE
    pairs = comparison.pairs
    unbeaten = [pair for pair in pairs if not pair.search.verdict.endswith("better")]
    costly = [pair for pair in pairs if pair.clean and pair.clean.verdict.endswith("worse")]
    if pairs[0].search.verdict.endswith("worse"):
        opening = "The repair did not help: the model is now less robust. Keep the original."
    elif unbeaten:
        opening = f"The repair did not help: it does not clearly beat the {unbeaten[0].old.name} model."
    elif costly:  # a constant classifier is robust too
        opening = "The repair is a trade-off."
    else:
        opening = "The repair helped." if len(pairs) > 1 else "The model improved, but no control shows why."
    cost = "It cost clean accuracy." if costly else ""
    sentences = [
        opening,
        _format_search_sentence(unbeaten[0] if unbeaten else pairs[-1]),
        cost,
        _format_clean_sentence((costly or pairs)[-1]),
    ]
    return " ".join(filter(None, sentences))


def _format_search_sentence(pair: ModelPair) -> str:
    new, old = (_format_mean(each.mean, pair) for each in (pair.search.new, pair.search.old))
    measure = pair.new.outcomes.measure
    return f"{measure} under a fresh search: {new}, against the {pair.old.name} model's {old}."


def _format_clean_sentence(pair: ModelPair) -> str:
    if pair.clean is None:
        return ""
    new, old = (
        _format_accuracy(each, pair.clean).partition(" ")[0] for each in (pair.clean.new, pair.clean.old)
    )
    return f"{_get_clean_measure(pair)}: {new}, against the {pair.old.name} model's {old}."


def _collect_warnings(comparison: ComparisonResult) -> list[str]:
    warnings = [warning for model in comparison.models for warning in model.outcomes.warnings]
    if math.isnan(comparison.search.change.low):
        warnings.append(
            "One run is too few for a test of the search. Run more seeds or labels, and compare again."
        )
    return [*dict.fromkeys(warnings)]


def _build_models_table(comparison: ComparisonResult) -> Table:
    def build_row(model: MeasuredModel, pair: ModelPair, side: str) -> dict[str, object]:
        difference = getattr(pair.search, side)
        return {
            "Model": model.name,
            model.outcomes.measure: difference.format(",.1f" if pair.adapter.has_counts else ".1%"),
            _get_clean_measure(pair): pair.clean and _format_accuracy(getattr(pair.clean, side), pair.clean),
            "Old failures that reproduce": f"{model.still_failing.sum():,} of {len(model.still_failing):,}",
        }

    rows = [build_row(*side) for side in _list_sides(comparison)]
    return Table(None, "Each model under a fresh search", pd.DataFrame(rows), REPLAY_NOTE)


def _build_differences_table(comparison: ComparisonResult) -> Table:
    rows = []
    for pair in comparison.pairs:
        measures = (pair.new.outcomes.measure, pair.search, 1), (_get_clean_measure(pair), pair.clean, -1)
        for measure, difference, sign in measures:
            if difference is None:
                continue
            if pair.adapter.has_counts and difference is pair.search:
                scale, spec, unit = sign, "+,.1f", ""
            else:
                scale, spec, unit = 100 * sign, f"+.{_count_decimals(difference)}f", " points"
            bounds = sorted([scale * difference.change.low, scale * difference.change.high])
            rows.append(
                {
                    "Against": pair.old.name,
                    "Measure": measure,
                    "Cases": difference.cases,
                    "Change": Interval(scale * difference.change.mean + 0, *bounds).format(spec) + unit,
                    "Tolerated": format(scale * difference.tolerated[1] + 0, spec),
                    "p": difference.p,
                    "Verdict": difference.verdict,
                }
            )
    title = f"Paired differences: the {comparison.models[-1].name} model minus the other"
    return Table(None, title, pd.DataFrame(rows), METHOD_NOTE, {"p": format_p_value})


def _build_cases_table(comparison: ComparisonResult) -> Table:
    def build_row(pair: ModelPair) -> dict[str, object]:
        old, new = (pair.cases[side] > 0 for side in ("old", "new"))
        outcomes = {
            "Only the other fails": old & ~new,
            "Both fail": old & new,
            f"Only {pair.new.name} fails": ~old & new,
            "Neither fails": ~old & ~new,
        }
        return {"Against": pair.old.name} | {name: int(cases.sum()) for name, cases in outcomes.items()}

    return Table(
        None, "The verdict's cases, by which model fails", pd.DataFrame(map(build_row, comparison.pairs))
    )


def _format_mean(mean: float, pair: ModelPair) -> str:
    return f"{mean:,.1f}" if pair.adapter.has_counts else format_percent(mean)


def _format_accuracy(errors: Interval, difference: Difference) -> str:
    return Interval(1 - errors.mean, 1 - errors.high, 1 - errors.low).format(
        f".{_count_decimals(difference)}%"
    )


def _count_decimals(difference: Difference) -> int:
    return 1 if difference.cases <= 1000 else 2


def _format_table(table: Table) -> str:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _to_json(difference: Difference | None) -> dict[str, object] | None:
    if difference is None:
        return None
    values = dataclasses.asdict(difference) | {"verdict": difference.verdict}
    return dict(json.loads(json.dumps(values), parse_constant=lambda _: None))  # JSON has no NaN
