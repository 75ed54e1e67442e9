"""Decides whether results can be compared, on which runs, and under which names."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from advattack.errors import AdvattackError, wrap_errors
from advattack.latent.schema import LatentManifest, LatentSummary
from advattack.latent.shard_names import RunKey
from advattack.settings import flatten
from advattack.storage import ResultStore
from advattack.storage.model_records import find_model_differences

_ORDER = {"ea": 0, "mils": 1, "random": 2, "guided": 3}


def check_comparable(stores: list[ResultStore]) -> None:
    """Raise `AdvattackError` unless the results share a problem and an audit method."""
    for store in stores:
        with wrap_errors(f"{store.path} lacks a setting", "Restore its manifest.json and config.yaml."):
            _ = LatentManifest.from_json(store.manifest), store.manifest["models"], _get_sort_key(store)
    first, same = stores[0], ["generator"] if ranks_classifiers(stores) else ["classifier", "generator"]
    for other in stores[1:]:
        if differing := _find_role_differences(first, other, same) + _find_problem_differences(first, other):
            raise AdvattackError(
                f"{first.path} and {other.path} can't be compared: {', '.join(differing[:3])}. Compare searches "
                "on one classifier, or classifiers under one search. Analyze the others on their own."
            )
    audits = [(LatentSummary.from_json(store.summary).audit, store) for store in stores]
    validated = list({audit.key: store for audit, store in audits if audit and audit.validators}.values())
    if len(validated) > 1:
        raise AdvattackError(
            f"{validated[0].path} and {validated[1].path} can't be compared: their audits are of different kinds, or "
            "used different validators or radii. Run `advattack audit` on both with the same validators, or "
            "analyze each separately."
        )


def ranks_classifiers(stores: list[ResultStore]) -> bool:
    """Whether the results apply one search to several classifiers."""
    one_search = all(get_search_settings(store) == get_search_settings(stores[0]) for store in stores)
    return one_search and any(
        _find_role_differences(stores[0], other, ["classifier"]) for other in stores[1:]
    )


def find_shared_grid(finished: Iterable[Iterable[RunKey]]) -> tuple[list[int], list[int]]:
    """Return the seeds and labels of the largest grid of runs that every result has finished."""
    by_seed: dict[int, set[int]] = defaultdict(set)
    for seed, label in sorted(set.intersection(*map(set, finished))):
        by_seed[seed].add(label)
    options = dict.fromkeys(frozenset(labels) for labels in by_seed.values())
    grids = [
        ([seed for seed, seed_labels in by_seed.items() if labels <= seed_labels], sorted(labels))
        for labels in options
    ]
    return max(grids, key=lambda grid: (len(grid[0]) * len(grid[1]), len(grid[1])), default=([], []))


def sort_stores(stores: list[ResultStore]) -> list[ResultStore]:
    return sorted(stores, key=_get_sort_key)


def get_search_settings(store: ResultStore) -> dict[str, object]:
    """Return the settings in which searches of one problem may differ, by dotted key."""
    groups = {key: store.config[key] for key in ("search", "fitness", "guide") if store.config.get(key)}
    return {key.removeprefix("search."): value for key, value in flatten(groups).items()}


def name_stores(stores: list[ResultStore]) -> list[str]:
    """Return a unique display name for each result."""
    display_names = _name_classifiers(stores) if ranks_classifiers(stores) else _name_searches(stores)
    for suffixes in ([store.path.name for store in stores], range(1, len(stores) + 1)):
        repeats = Counter(display_names)
        display_names = [
            f"{n} ({suffix})" if repeats[n] > 1 else n
            for n, suffix in zip(display_names, suffixes, strict=True)
        ]
    return display_names


def _name_searches(stores: list[ResultStore]) -> list[str]:
    """Name each result by its search and fitness, and the settings that differ from most of its peers."""
    settings, display_names = [get_search_settings(store) for store in stores], []
    for values in settings:
        peers = [other for other in settings if other["kind"] == values["kind"]]
        unusual = [
            key for key in values if key != "fitness.kind" and not _is_majority_value(key, values, peers)
        ]
        display_names.append(
            ", ".join([f"{values['kind']} {values['fitness.kind']}", *(f"{k}={values[k]}" for k in unusual)])
        )
    return display_names


def _name_classifiers(stores: list[ResultStore]) -> list[str]:
    """Name each classifier by its most specific setting: its file, or else its name."""
    name_keys = ("weights", "path", "name", "factory", "role", "kind")
    sources = [store.config.get("classifier", {}) for store in stores]
    return [
        next((Path(str(values[key])).name for key in name_keys if values.get(key)), "classifier")
        for values in sources
    ]


def _is_majority_value(key: str, values: dict[str, object], peers: list[dict[str, object]]) -> bool:
    return 2 * sum(peer.get(key) == values[key] for peer in peers) > len(peers)


def _get_sort_key(store: ResultStore) -> tuple[int, str, str]:
    kind = store.config["search"]["kind"]
    return _ORDER.get(kind, len(_ORDER)), kind, store.config["fitness"]["kind"]


def _find_role_differences(first: ResultStore, other: ResultStore, roles: list[str]) -> list[str]:
    """Describe how the two results' models with these `roles` differ."""
    models = {role: other.manifest["models"][role] for role in roles}
    settings = _find_setting_differences(first, other, *(f"{role}." for role in roles))
    return settings or find_model_differences(first.manifest, other.manifest | {"models": models})


def _find_problem_differences(first: ResultStore, other: ResultStore) -> list[str]:
    metadata = {"class_names": "a class name differs", "target": "the target differs"}
    differing = [
        phrase for key, phrase in metadata.items() if first.manifest.get(key) != other.manifest.get(key)
    ]
    return _find_setting_differences(first, other, "dataset.") + differing


def _find_setting_differences(first: ResultStore, other: ResultStore, *groups: str) -> list[str]:
    values, others = (store.manifest.get("identity", {}) for store in (first, other))
    return [
        f"{key} differs"
        for key in values
        if key.startswith(groups) and values[key] != others.get(key, values[key])
    ]
