"""The searches of one report, restricted to the runs that they share, with warnings about their comparability."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from advattack.errors import AdvattackError
from advattack.latent.report import compatibility
from advattack.latent.report.runs import Run, group_shards_by_run, read_run
from advattack.latent.report.search import ComparedSearch
from advattack.latent.schema import LatentManifest
from advattack.latent.shard_names import RunKey
from advattack.storage import ResultStore

MAX_DISPLAYED_CLASSES = 12
# Column headings that a class name could collide with. Such a class gets its label appended.
_HEADINGS = {"Search", "Total", "Rate", "Queries", "Other", "Top-two gap", "Probability"}


@dataclass(frozen=True, eq=False)
class RunComparison:
    """Searches on a common grid of `seeds` and `labels`."""

    searches: list[ComparedSearch]
    seeds: list[int]
    labels: list[int]
    warnings: list[str]

    @property
    def dataset(self) -> str:
        return str(self.searches[0].store.config["dataset"]["kind"])

    @cached_property
    def class_names(self) -> list[str]:
        names = self.searches[0].manifest.class_names
        repeats = Counter([*names, *_HEADINGS])
        return [f"{name} ({label})" if repeats[name] > 1 else name for label, name in enumerate(names)]

    @property
    def equal_budgets(self) -> bool:
        return len({search.budget for search in self.searches}) == 1

    @cached_property
    def stage(self) -> str:
        """The strictest audit stage that any search has counts for."""
        stages = ("realistic", "distinct", "confirmed", "misclassified")
        return next(stage for stage in stages if any(search.has_stage(stage) for search in self.searches))

    @cached_property
    def best_search(self) -> ComparedSearch:
        """The search with the highest count at `stage` per query, preferring any to random sampling."""
        known = [search for search in self.searches if search.has_stage(self.stage)]
        candidates = [search for search in known if search.kind != "random"] or known
        return max(
            candidates,
            key=lambda s: [(s.sum_stage(stage) or 0) / s.budget for stage in (self.stage, "distinct")],
        )

    @cached_property
    def labels_by_attack_rate(self) -> list[int]:
        """The labels, from the most to the least often misclassified."""
        rates = sum(search.rates.sum(axis=0) for search in self.searches)
        return [self.labels[position] for position in np.argsort(-np.asarray(rates), kind="stable")]

    @cached_property
    def displayed_labels(self) -> list[int]:
        """The labels that get a separate row or column."""
        return sorted(self.labels_by_attack_rate[:MAX_DISPLAYED_CLASSES])

    @cached_property
    def displayed_indices(self) -> list[int]:
        return [self.labels.index(label) for label in self.displayed_labels]

    @property
    def scope(self) -> str:
        classes = format_count(len(self.labels), "class", "classes")
        return f"{format_count(len(self.seeds), 'seed')} for each of {classes}"

    @property
    def truncation_note(self) -> str:
        """A sentence for the note of a table or figure that omits classes; empty if none is omitted."""
        if len(self.displayed_labels) == len(self.labels):
            return ""
        return (
            f" Of {len(self.labels):,} classes, the {len(self.displayed_labels)} most often misclassified are shown. "
            "Totals cover all, and the analyze command writes every class to data/."
        )

    def find_searches(self, kind: str, fitness: str | None = None) -> list[ComparedSearch]:
        return [s for s in self.searches if s.kind == kind and fitness in (None, s.fitness)]


def load_comparison(stores: list[ResultStore], detailed: bool = True) -> RunComparison:
    """Read `stores`, which have passed `check_comparable`. Probabilities and audits need `detailed`.

    Raises:
        AdvattackError: The results have no finished run in common.
    """
    warnings: list[str] = []
    loaded: list[tuple[ResultStore, dict[RunKey, Run]]] = []
    for store in compatibility.sort_stores(stores):
        shards = group_shards_by_run(store)
        finished = {key: run for key, entry in shards.items() if (run := read_run(store, entry, detailed))}
        labels = store.config.get("labels") or range(LatentManifest.from_json(store.manifest).label_count)
        planned = max(len(shards), len(store.config["seeds"]) * len(labels))
        if len(finished) < planned:
            warnings.append(
                f"{store.path.name} has finished {len(finished):,} of its {planned:,} runs. The others are "
                "left out. Repeat its run command to finish them."
            )
        if finished:
            loaded.append((store, finished))
    if not loaded:
        raise AdvattackError(
            f"{stores[0].path} has no finished run yet. Repeat its run command to resume it."
        )
    seeds, labels = compatibility.find_shared_grid(finished for _, finished in loaded)
    if not seeds:
        descriptions = [f"{f.path.name} has {_describe_runs(list(finished))}" for f, finished in loaded[:4]]
        raise AdvattackError(
            f"The results have no finished (seed, class) run in common: {'; '.join(descriptions)}. "
            "Run them with the same seeds and labels, or analyze each on its own."
        )
    names = compatibility.name_stores([store for store, _ in loaded])
    searches = [
        ComparedSearch(name, *entry, seeds, labels) for name, entry in zip(names, loaded, strict=True)
    ]
    warnings += _iter_grid_warnings(searches)
    if detailed:
        warnings += _iter_audit_warnings(searches)
    return RunComparison(searches, seeds, labels, warnings)


def format_count(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def format_list(items: Sequence[object], limit: int = 6) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    separator = "; " if any("," in str(item) for item in items) else ", "
    return separator.join(map(str, items[:limit])) + more


def _describe_runs(keys: list[RunKey]) -> str:
    seeds, labels = (sorted(set(values)) for values in zip(*keys, strict=True))
    return f"seeds {format_list(seeds)} and labels {format_list(labels)}"


def _iter_grid_warnings(searches: list[ComparedSearch]) -> Iterator[str]:
    first = searches[0]
    if larger := [f"{s.name} has {len(s.finished):,}" for s in searches if len(s.finished) > len(s.runs)]:
        yield (
            f"So that counts can be compared, every figure covers the same {format_count(len(first.runs), 'run')}: "
            f"{_describe_runs(list(first.runs))}. Other finished runs are left out ({format_list(larger)})."
        )
    if len(first.seeds) == 1:
        yield "With a single seed there are no intervals or bands. Run more seeds to see how results vary."


def _iter_audit_warnings(searches: list[ComparedSearch]) -> Iterator[str]:
    if len({search.budget for search in searches}) > 1:
        budgets = format_list([f"{search.name}: {search.budget:,}" for search in searches])
        yield f"Runs differ in their number of queries ({budgets}). Compare rates, not counts."
    reasons = {s.name: reason for s in searches if (reason := s.audit_method.unconfirmed)}
    for reason in dict.fromkeys(reasons.values()):
        yield f"No confirmed count for {format_list([name for name in reasons if reasons[name] == reason])}. {reason}"
    consistent = [s for s in searches if s.name not in reasons and len(s.audits) in (0, len(s.runs))]
    if unvalidated := [search.name for search in consistent if not search.is_validated]:
        yield (
            f"Not audited: {format_list(unvalidated)}. A misclassified image may no longer show its class, so these "
            "counts overstate real failures. The audit command checks them, given stored latents and a validator."
        )
    for search in searches:
        if 0 < len(search.audits) < len(search.runs):
            yield (
                f"The audit of {search.name} covers {len(search.audits):,} of {len(search.runs):,} runs, so "
                "it counts as not audited. The audit command finishes it."
            )
    validated = [search for search in searches if search.is_validated]
    if late := [search.name for search in validated if not search.starts_at_first_seed]:
        yield (
            f"No distinct count over all seeds for {format_list(late)}: its audit compared attacks with those of "
            "earlier seeds that are left out here. The counts within each run hold."
        )
    if len(validated) > 1 and (unknown := [search.name for search in validated if not search.summary.audit]):
        yield f"The summary of {format_list(unknown)} doesn't name its validators, so they may differ from the others'."
    is_color = searches[0].manifest.image_shape[0] > 1
    if is_color and (by_pixels := [s.name for s in validated if s.audit_method.distance_space != "features"]):
        yield (
            f"The audit of {format_list(by_pixels)} used small validators and pixel distances. On natural images "
            "these accept distorted images, and overstate the counts. "
            "`advattack audit DIR probe=true` audits them again."
        )
    if any(search.audit_method.radius_source == "generated samples" for search in validated):
        yield "No real images were available, so the radius that separates attacks comes from generated samples."
