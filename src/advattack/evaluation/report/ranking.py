"""The ranking of several models' evaluations."""

import pandas as pd

from advattack.evaluation import summary as text
from advattack.evaluation.intervals import compute_mean_intervals
from advattack.evaluation.ranking import OVERALL, PairedModel, compare_all_pairs, pair_models, rank_models
from advattack.evaluation.report.curves import compute_curves, plot_curves
from advattack.evaluation.schema import EvaluationManifest, EvaluationSummary
from advattack.reporting.document import Element, Report, Section, Table, format_p_value
from advattack.storage import ResultStore

RANKING_NOTE = (
    "A rank is 1 plus the number of models that are significantly better, by paired tests with Holm's correction. The "
    "score is the strength at which a random direction fails, as a fraction of the scale, averaged over the groups. "
    "It depends on predictions alone."
)


def build_ranking_frame(models: list[PairedModel]) -> pd.DataFrame:
    """Return a row for each model, the best first, with its rank overall and in each measure."""
    tests, measures = compare_all_pairs(models, OVERALL), models[0].losses.columns.drop(OVERALL)
    ties = tests[~tests["is_significant"]]
    ranks = {measure: rank_models(models, measure) for measure in measures}
    scores = pd.DataFrame({model.name: 1 - model.losses[OVERALL] for model in models})
    means, lows, highs = (
        frame.iloc[0] for frame in compute_mean_intervals(scores, pd.Series(0, scores.index))
    )
    rows = [
        {
            "Rank": rank,
            "Model": name,
            "Score": text.format_accuracy(means[name], (lows[name], highs[name])),
            "Tied with": ", ".join(
                [*ties["worse"][ties["better"] == name], *ties["better"][ties["worse"] == name]]
            ),
            **{f"{measure} rank": ranks[measure][name] for measure in measures},
        }
        for name, rank in rank_models(models, OVERALL).items()
    ]
    return pd.DataFrame(rows)


def format_ranking_headline(ranking: pd.DataFrame) -> str:
    leaders = ranking["Model"][ranking["Rank"] == 1].tolist()
    if len(leaders) == 1:
        return f"{leaders[0]} is the most robust of {len(ranking)} models."
    return f"{', '.join(leaders[:-1])} and {leaders[-1]} are tied: none is significantly more robust on these images."


def build_ranking_report(stores: list[ResultStore]) -> Report:
    models, manifest = pair_models(stores), EvaluationManifest.from_json(stores[0].manifest)
    ranking = build_ranking_frame(models)
    summaries = {model.name: EvaluationSummary.from_json(model.store.summary) for model in models}
    tests = pd.concat(
        {measure: compare_all_pairs(models, measure) for measure in models[0].losses}, names=["measure"]
    )
    tests = tests.reset_index(level="measure").rename(
        columns={"better": "higher", "worse": "lower", "is_significant": "significant"}
    )
    ranks = ranking.set_index("Model").filter(regex=" rank$")
    ranks_by_measure = ranks.rename(columns=lambda column: column.removesuffix(" rank")).T
    elements: list[Element] = [
        Table("ranking", "The ranking", ranking.drop(columns=ranks.columns), RANKING_NOTE),
        Table("ranks", "The rank in each measure", ranks_by_measure.reset_index(names="Measure")),
    ]
    if manifest.groups:
        strengths = {
            name: {
                group: text.format_strength(entry.mean_min_strength, entry.mean_min_strength_interval)
                for group, entry in summary.groups.items()
            }
            for name, summary in summaries.items()
        }
        elements += [
            Table(
                "profiles",
                "Mean minimum failing strength",
                pd.DataFrame(strengths).reset_index(names="Group"),
                text.format_scale(manifest),
            ),
            plot_curves({model.name: compute_curves(model.store, manifest.max_strength) for model in models}),
        ]
    test_table = Table(
        "paired-tests",
        "Every pair",
        tests.rename(columns=str.capitalize),
        formats={"Difference": ".1%", "P": format_p_value},
    )
    names_by_warning: dict[str, list[str]] = {}
    for model in models:
        for warning in text.collect_warnings(model.store, summaries[model.name]):
            names_by_warning.setdefault(warning, []).append(model.name)
    warnings = [f"{', '.join(names)}: {warning}" for warning, names in names_by_warning.items()]
    if not manifest.is_labeled:
        warnings.insert(0, f"The predictions of {models[0].name} stand for the labels, which favours it.")
    sections = [Section("The models", elements), Section("Paired tests", [test_table], folded=True)]
    return Report(f"Robustness of {len(models)} models", format_ranking_headline(ranking), sections, warnings)
