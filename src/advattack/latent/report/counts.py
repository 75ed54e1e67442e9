"""The counts at each stage from queries to distinct realistic attacks, and the report's headline."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import matplotlib.figure
import numpy as np
import pandas as pd

from advattack.latent.report.run_comparison import RunComparison, format_count, format_list
from advattack.latent.report.search import STAGES, ComparedSearch
from advattack.reporting.document import Element, Figure, Table, format_percent
from advattack.validation.ratings_report import format_ratings


@dataclass(frozen=True)
class StageCounts:
    """One search's totals at each stage of the audit."""

    name: str
    counts: dict[str, int]  # by stage; unavailable stages are omitted

    @classmethod
    def from_search(cls, search: ComparedSearch) -> "StageCounts":
        return cls(
            search.name, {stage: count for stage in STAGES if (count := search.sum_stage(stage)) is not None}
        )

    def get_fraction(self, stage: str) -> float:
        count = self.counts.get(stage)
        return np.nan if count is None else float(count / self.counts["queries"])


def find_control(comparison: RunComparison) -> StageCounts | None:
    """Return the counts of a random search in the comparison, or else of the audit's random sample."""
    best = comparison.best_search
    if best.kind == "random":
        return None
    random_searches = sorted(
        comparison.find_searches("random"), key=lambda s: (not s.is_validated, s.budget != best.budget)
    )
    # The audit's sample covers all classes of its result, which may be more than the report's.
    same_classes = {label for _, label in best.finished} == set(comparison.labels)
    sample = best.summary.random_control if same_classes else None
    if random_searches and (random_searches[0].is_validated or not (sample and best.is_validated)):
        return StageCounts("random", StageCounts.from_search(random_searches[0]).counts)
    return StageCounts("random", sample.to_stage_counts()) if sample and sample.queries else None


def format_headline(comparison: RunComparison) -> str:
    sentences = (
        _format_counts(comparison),
        comparison.best_search.summary.generator_limit,
        format_ratings(comparison.best_search.store),
    )
    return " ".join(filter(None, sentences))


def _format_counts(comparison: RunComparison) -> str:
    best, baseline = StageCounts.from_search(comparison.best_search), find_control(comparison)
    queries, misclassified = best.counts["queries"], best.counts["misclassified"]
    confirmed, distinct, realistic, mode_count = map(
        best.counts.get, ("confirmed", "distinct", "realistic", "kinds")
    )
    sentence = f"The classifier got {misclassified:,} of the {queries:,} images from {best.name} wrong"
    if (target := comparison.best_search.manifest.target) is not None:
        sentence += f" as {comparison.class_names[target]}"
    sentence += f" ({format_percent(misclassified / queries)}"
    if baseline:
        sentence += f", against {format_percent(baseline.get_fraction('misclassified'))} with random sampling"
    sentence += ")"
    if not misclassified:
        return f"{sentence}."
    if confirmed is None:
        return f"{sentence}, but these are not audited, so some may no longer show their class."
    sentence += f"; independent validators confirm {confirmed:,} of those ({format_percent(confirmed / misclassified)})"
    if distinct is None or not confirmed:
        return f"{sentence}."
    sentence += f", which come to {format_count(distinct, 'distinct attack')}"
    if mode_count is not None:
        sentence += f" of {format_count(mode_count, 'failure mode')}"
    if realistic is not None:
        sentence += f", {realistic:,} of them realistic"
    if baseline and baseline.counts["queries"] == queries and comparison.stage in baseline.counts:
        sentence += f" (random sampling found {baseline.counts[comparison.stage]:,})"
    return f"{sentence}."


def build_stage_elements(comparison: RunComparison) -> list[Element]:
    all_counts = [StageCounts.from_search(comparison.best_search), *filter(None, [find_control(comparison)])]
    stages = [stage for stage in STAGES if stage in all_counts[0].counts and stage != "kinds"]
    frame = pd.DataFrame({"Stage": [STAGES[stage] for stage in stages]})
    for stage_counts, fraction in zip(all_counts, ("Fraction", "Control fraction"), strict=False):
        frame[stage_counts.name] = pd.array(
            [stage_counts.counts.get(stage) for stage in stages], dtype="Int64"
        )
        frame[fraction] = [stage_counts.get_fraction(stage) for stage in stages]
    note = (
        f"{comparison.scope}, {comparison.best_search.budget:,} queries a run. Fractions are of the queries."
    )
    if len({stage_counts.counts["queries"] for stage_counts in all_counts}) > 1:
        note += " Random sampling made another number of queries, so compare fractions."
        if "distinct" in stages:
            note += " The distinct fractions favor the smaller sample, which repeats itself less."
    elif len(all_counts) == 1 and comparison.best_search.kind != "random":
        note += " For a control, run search=random and analyze both results."
    formats = {"Fraction": format_percent, "Control fraction": format_percent}
    title = "From queries to adversarial examples" + (
        ", beside random sampling" if len(all_counts) > 1 else ""
    )
    table = Table("funnel", title, frame, note, formats)
    return [
        _format_definitions(comparison.best_search),
        table,
        *([_build_bar_chart(all_counts, stages[1:])] if len(stages) > 2 else []),
    ]


def build_searches_table(comparison: RunComparison) -> Table:
    frame = _build_counts_frame(
        [{"Search": s.name} | _key_by_heading(StageCounts.from_search(s).counts) for s in comparison.searches]
    )
    frame.insert(3, "Rate", frame["Misclassified"] / frame["Queries"])
    seconds = pd.Series([search.seconds for search in comparison.searches], dtype=float)
    note = f"{comparison.scope}." + (
        " A dash is a count that is unknown." if frame.isna().any(axis=None) else ""
    )
    if seconds.notna().any():
        frame["Seconds"] = seconds
        frame["Per second"] = frame[STAGES[comparison.stage]].astype(float) / seconds
        frame["Device"] = [search.manifest.device for search in comparison.searches]
        note += (
            f' "Per second" divides "{STAGES[comparison.stage]}" by the time of the search, without its audit. '
            "Times compare only if the runs had the same hardware to themselves."
        )
    return Table("searches", "Every search", frame, note, {"Rate": format_percent, "Seconds": ",.1f"})


def build_classes_table(comparison: RunComparison) -> Table:
    sums = [
        {stage: s.count_stage(stage).sum(axis=0) for stage in STAGES if s.has_stage(stage)}
        for s in comparison.searches
    ]
    rows = [
        {"Class": comparison.class_names[label], "Search": search.name}
        | _key_by_heading({stage: counts[position] for stage, counts in search_sums.items()})
        for label, position in zip(comparison.displayed_labels, comparison.displayed_indices, strict=True)
        for search, search_sums in zip(comparison.searches, sums, strict=True)
    ]
    return Table(
        "classes",
        "Stage counts by class",
        _build_counts_frame(rows),
        f"Sums over {comparison.scope}.{comparison.truncation_note}",
    )


def build_runs_frame(comparison: RunComparison) -> pd.DataFrame:
    """Return data/runs.csv: a row for each search, seed and label."""
    frames = []
    for search in comparison.searches:
        frame = pd.DataFrame(list(search.runs), columns=["seed", "label"])
        frame.insert(0, "search", search.name)
        for stage, in_run in [
            *product(STAGES, [False]),
            *product(("distinct", "realistic", "kinds"), [True]),
        ]:
            counts = search.count_stage(stage, in_run).ravel() if search.has_stage(stage, in_run) else None
            frame[f"{stage}_in_run" if in_run else stage] = pd.Series(
                counts, index=frame.index, dtype="Int64"
            )
        frames.append(frame.assign(best_fitness=search.map_runs(lambda run: run.best_fitness[-1]).ravel()))
    return pd.concat(frames, ignore_index=True)


def _key_by_heading(counts: Mapping[str, object]) -> dict[str, object]:
    return {heading: counts.get(stage) for stage, heading in STAGES.items()}


def _build_counts_frame(rows: list[dict[str, object]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows).astype(dict.fromkeys(STAGES.values(), "Int64"))
    return frame.dropna(axis="columns", how="all")


def _format_definitions(search: ComparedSearch) -> str:
    text = "A query is a generated image of a chosen class. It is misclassified if the classifier predicts another."
    method = search.audit_method
    if search.is_validated:
        names = f" ({format_list(list(method.validators))})" if method.validators else ""
        space = ", in DINOv2's features" if method.probe else ""
        text += (
            f" It is confirmed if every validator{names}, a model independent of the search, is confident of the "
            "chosen class; people do not always agree with these models. It is distinct if it is also "
            f"further than a set radius from each earlier distinct attack on its class{space}."
        )
    if search.is_validated and method.probe:
        text += (
            " It is realistic if it passes a test that separates real images from distorted ones, as "
            f"{method.probe.realistic_fraction:.0%} of real images do."
        )
    elif search.has_realism:
        text += " It is realistic if it lies as near to the training images as 99% of real test images do."
    return text


def _build_bar_chart(all_counts: list[StageCounts], stages: list[str]) -> Figure:
    def draw_bars(canvas: matplotlib.figure.Figure) -> None:
        axes, height = canvas.subplots(), 0.8 / len(all_counts)
        for number, (stage_counts, color) in enumerate(zip(all_counts, ("C0", "0.6"), strict=False)):
            fractions = np.array([stage_counts.get_fraction(stage) for stage in stages])
            positions = np.arange(len(stages)) + (number + 0.5) * height - 0.4
            bars = axes.barh(
                positions, 100 * np.nan_to_num(fractions), height, color=color, label=stage_counts.name
            )
            axes.bar_label(
                bars, ["unknown" if np.isnan(s) else format_percent(s) for s in fractions], padding=3
            )
        axes.set_yticks(range(len(stages)), [STAGES[stage] for stage in stages])
        axes.margins(x=0.1)
        axes.set(xlabel="Fraction of the queries (%)", xlim=(0, None))
        axes.invert_yaxis()
        canvas.legend(loc="outside upper center", ncols=2)

    return Figure("funnel-shares", "Stage counts as fractions of the queries", draw_bars, size=(5.2, 2.7))
