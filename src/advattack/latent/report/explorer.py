"""The attacks of a latent search as an explorer, from the pixels that the audit stored."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from advattack.latent.report.galleries import Attack, create_pixel_reader
from advattack.latent.report.run_comparison import RunComparison
from advattack.latent.report.runs import group_shards_by_run
from advattack.latent.report.search import ComparedSearch
from advattack.latent.shard_names import RunKey, format_file_name, format_step_name
from advattack.reporting import explorer
from advattack.reporting.explorer import Case, Explorer, Scores, View

REALISM = "Realism"


def build_explorer(comparison: RunComparison) -> Explorer | None:
    """Return the best search's distinct attacks, then its unconfirmed samples, or None if it stored neither."""
    search = comparison.best_search
    stored: list[Attack] = []
    for (seed, label), audit in search.audits.items():
        is_distinct, is_sample, is_confirmed = (
            audit.attacks[flag] for flag in ("distinct", "sample", "confirmed")
        )
        is_stored = is_distinct | (is_sample & ~is_confirmed)
        stored += [Attack(seed, label, row) for row in audit.attacks[is_stored]]
    if not stored:
        return None
    failure_modes = [attack.row["kind"] or str(attack.row["predicted"]) for attack in stored]
    order = explorer.interleave_groups([attack.label for attack in stored], failure_modes)
    attacks = [stored[index] for index in order[: explorer.MAX_CASES]]
    read_pixels = create_pixel_reader(search)
    encoded = explorer.encode_within_budget(order, lambda index: [read_pixels(stored[index])])
    views = {stored[index].name: View("Generated", image) for index, (image,) in encoded.items()}
    scores = dict(_read_scores(search, attacks, comparison.class_names))
    attacks.sort(key=lambda attack: (attack.name not in views, not attack.row["confirmed"]))
    cases = [
        _build_case(comparison, attack, views.get(attack.name), scores[attack.name]) for attack in attacks
    ]
    note = "They are the most confident errors of each run."
    if search.is_validated:
        note = "They are the distinct attacks, and the most confident errors of each run that the audit rejected."
    title = search.name if len(comparison.searches) > 1 else ""
    return Explorer(explorer.ANCHOR, title, cases, len(stored), f"{note} A cause is a failure mode.")


def _build_case(comparison: RunComparison, attack: Attack, view: View | None, scores: Scores) -> Case:
    search, row = comparison.best_search, attack.row
    label, predicted = comparison.class_names[attack.label], comparison.class_names[row["predicted"]]
    facets = {explorer.CLASS: [label], explorer.PREDICTED: [predicted]}
    if row["kind"]:
        facets[explorer.CAUSE] = [row["kind"]]
    facets[explorer.VERDICT] = [explorer.format_verdict(row["confirmed"] if search.is_validated else None)]
    if search.has_realism and row["distinct"]:
        facets[REALISM] = ["realistic" if row["realistic"] else "unrealistic"]
    file = format_file_name((attack.seed, attack.label), int(row["step"]))
    return Case(
        id=f"{attack.seed}-{attack.label}-{row['step']}",
        title=explorer.format_mistake(label, predicted, search.is_validated and not row["confirmed"]),
        facets=facets,
        measures={explorer.CONFIDENCE: float(row["probability"])},
        views=[view] if view else [],
        scores=[scores],
        source=file,
        command=explorer.format_reproduce_command(search.store.path, file),
    )


def _read_scores(
    search: ComparedSearch, attacks: Sequence[Attack], class_names: Sequence[str]
) -> Iterator[tuple[str, Scores]]:
    """Yield the name and the top probabilities of each attack."""
    steps_by_run: dict[RunKey, list[int]] = defaultdict(list)
    for attack in attacks:
        steps_by_run[attack.seed, attack.label].append(int(attack.row["step"]))
    shards_by_run = group_shards_by_run(search.store)
    columns = [f"p{index}" for index in range(len(class_names))]
    for key, steps in steps_by_run.items():
        for shard in shards_by_run[key]:
            table = search.store.read_shard(shard, ["step", *columns])
            rows = table.filter(np.isin(table["step"].to_numpy(), steps)).to_pandas()
            for step, probabilities in zip(rows["step"], rows[columns].to_numpy(), strict=True):
                yield (
                    format_step_name(key, step),
                    Scores.from_probabilities("Output", probabilities, class_names),
                )
