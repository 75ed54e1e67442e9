"""ratings.json: the answers to a run's rating page, and the group of each image that it has shown."""

import dataclasses
import hashlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import require_file, write_text
from advattack.storage import ResultStore

if TYPE_CHECKING:
    import pandas as pd

PAGE, FILE = "rate.html", "ratings.json"
# The groups, as ratings.json stores them.
CONFIRMED, REJECTED, UNAUDITED = "Confirmed attacks", "Rejected attacks", "Attacks, not audited"
REAL, DECOY = "Real images", "Real images, under a wrong name"
GROUPS = (CONFIRMED, REJECTED, UNAUDITED, REAL, DECOY)
COLUMNS = ("rater", "image", "answer")
ANSWERS = ("yes", "no", "unsure")
MAX_BYTES = 10_000_000
FAILING_DECOY_FRACTION = 0.5  # a rater who accepts this many decoys does no better than chance


@dataclass(frozen=True)
class RatingCount:
    """The ratings of one group. In `accepted`, an image counts as the fraction of its raters who said yes."""

    image_count: int
    rater_count: int
    accepted: float


@dataclass(frozen=True)
class RatingSummary:
    """`groups` has the rated groups, and omits the answers of the raters who failed the decoys."""

    groups: dict[str, RatingCount]
    excluded_rater_count: int


@dataclass
class _RatingsFile:
    audit: str | None = None  # identifies the validators that decided `groups`
    groups: dict[str, str] = field(default_factory=dict)  # by image id
    answers: dict[str, dict[str, str]] = field(default_factory=dict)  # by rater, then image id
    retired: dict[str, str] = field(default_factory=dict)  # the `groups` of earlier audits


def compute_run_id(store: ResultStore) -> str:
    """Return the id that ties a ratings file to a run. Moving, extending or auditing the run keeps it."""
    identity = [store.manifest.get(key) for key in ("identity", "models", "data")]
    return "run" + hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def record_groups(store: ResultStore, audit: str, groups: dict[str, str]) -> None:
    """Store the group of each image id. Those of earlier pages keep counting while `audit` is unchanged."""
    stored = _load_ratings(store)
    if stored.audit != audit:
        stored = _RatingsFile(audit, {}, stored.answers, stored.retired | stored.groups)
    stored.groups |= groups
    _save_ratings(store, stored)


def add_ratings(store: ResultStore, path: Path) -> None:
    """Import a CSV file that the run's rating page saved.

    A rater's later answer on an image replaces their earlier one, so importing a file twice is harmless.

    Raises:
        AdvattackError: The file is malformed, or belongs to another run. Nothing is stored then.
    """
    table = _read_answers(require_file(path, "ratings"))
    with store.claim():
        stored = _load_ratings(store)
        fix = f"Give the file that {store.path / PAGE} saved."
        if table.empty:
            raise AdvattackError(f"{path} has no answer. {fix}")
        run_id = compute_run_id(store)
        if other_ids := sorted(set(table.get("run", ())) - {run_id, ""}):
            raise AdvattackError(f"{path} rates another run: it names {other_ids[0]}, not {run_id}. {fix}")
        # Two runs on one dataset share their real images, so one known image proves nothing.
        if unknown := set(table["image"]) - stored.groups.keys() - stored.retired.keys():
            raise AdvattackError(
                f"{path} rates another run: this one never showed {len(unknown):,} of its "
                f"{table['image'].nunique():,} images, such as {min(unknown)!r}. {fix}"
            )
        for rater, image, answer in table[list(COLUMNS)].itertuples(index=False):
            stored.answers.setdefault(rater, {})[image] = answer
        _save_ratings(store, stored)


def count_ratings(store: ResultStore) -> RatingSummary:
    """Return the imported answers, counted by group."""
    stored = _load_ratings(store)
    decoys = {image for image, group in (stored.retired | stored.groups).items() if group == DECOY}
    excluded = {rater for rater, answers in stored.answers.items() if _fails_decoys(answers, decoys)}
    votes: dict[str, dict[str, Counter[bool]]] = defaultdict(lambda: defaultdict(Counter))
    raters: dict[str, set[str]] = defaultdict(set)
    for rater in stored.answers.keys() - excluded:
        for image, answer in stored.answers[rater].items():
            if group := stored.groups.get(image):
                votes[group][image][answer == "yes"] += 1
                raters[group].add(rater)
    counts = {}
    for group in filter(votes.__contains__, GROUPS):
        fractions = [image_votes[True] / image_votes.total() for image_votes in votes[group].values()]
        counts[group] = RatingCount(len(fractions), len(raters[group]), sum(fractions))
    return RatingSummary(counts, len(excluded))


def _fails_decoys(answers: dict[str, str], decoys: set[str]) -> bool:
    is_accepted = [answers[image] == "yes" for image in decoys & answers.keys()]
    return any(is_accepted) and sum(is_accepted) >= FAILING_DECOY_FRACTION * len(is_accepted)


def _read_answers(path: Path) -> "pd.DataFrame":
    """Return the answered rows, with lowercase headers and cells."""
    import pandas as pd

    fix = f"Give the CSV file that {PAGE} saved, with its columns rater, image and answer."
    if path.stat().st_size > MAX_BYTES:
        raise AdvattackError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. {fix}")
    with wrap_errors(f"Cannot read {path}", fix):
        # A spreadsheet may have saved it again, with another separator, code page or Unicode encoding.
        table = pd.read_csv(
            path,
            sep=None,
            engine="python",
            dtype=str,
            encoding=json.detect_encoding(path.read_bytes()),
            encoding_errors="replace",
            na_filter=False,
        )
        table = table.rename(columns=lambda name: name.strip().lower())
        if missing := [name for name in COLUMNS if name not in table]:
            raise AdvattackError(f"The first row of {path} has no column {missing[0]}. {fix}")
        table = table.fillna("").map(lambda cell: cell.strip().lower())
    table = table[table["answer"] != ""]
    if invalid := sorted(set(table["answer"]) - set(ANSWERS)):
        raise AdvattackError(f"{path} has the answer {invalid[0]!r}. Each must be yes, no or unsure.")
    return table


def _load_ratings(store: ResultStore) -> _RatingsFile:
    path = store.path / FILE
    fix = f"Delete it and {PAGE}, then run `advattack audit` on the directory."
    with wrap_errors(f"{path} is damaged", fix):
        if not path.exists():
            return _RatingsFile()
        content = json.loads(path.read_bytes())
        return _RatingsFile(
            content["audit"], dict(content["groups"]), dict(content["answers"]), content.get("retired", {})
        )


def _save_ratings(store: ResultStore, stored: _RatingsFile) -> None:
    write_text(store.path / FILE, json.dumps(dataclasses.asdict(stored), indent=1, sort_keys=True))
