"""The base class of each family's settings, and how an experiment selects its output directory."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from advattack.errors import AdvattackError
from advattack.experiment.custom_code import hash_code
from advattack.settings import (
    Device,
    JsonObject,
    Seeds,
    UserPath,
    Workers,
    describe,
    flatten,
    get_setting_names,
    is_in_memory,
    is_settings,
    settings,
)
from advattack.storage.store import CUSTOM_CODE, ExperimentMismatchError, ResultStore, check_output_directory

log = logging.getLogger(__name__)
RUNS = Path("results/runs")
INPUTS = {
    "dataset",
    "classifier",
    "generator",
    "guide",
    "models",
    "reference",
}  # settings identified by their content

type Verify = Callable[[ResultStore], None]  # raises ExperimentMismatchError


class PersistedSettingsError(AdvattackError):
    """The output directory has persisted validators that the command did not override.

    The directory is known only once the models are loaded, so `api.run_experiment` applies them and retries.
    """

    def __init__(self, store: ResultStore) -> None:
        self.store = store
        super().__init__(f"{store.path} has other validators. Set judges to the ones to use.")


@settings
class ExperimentConfig:
    """A family's settings. `advattack.experiment.families` finds the subclasses and their runners.

    A subclass's module imports neither torch nor its runner.
    """

    family: ClassVar[str]
    # Work is resumed, and distributed over processes, in numbered units. The plural of this noun is their
    # setting, and a unit's shard names start with it, as in seed00003.
    unit: ClassVar[str] = "seed"
    added: ClassVar[tuple[str, ...]] = ("target",)  # see `_iter_default_additions`
    uses_gpu: ClassVar[bool] = True
    has_images: ClassVar[bool] = True
    # The audit's settings, which persist in an output directory until a command overrides them.
    persisted_settings: ClassVar[tuple[str, ...]] = ("judges", "shipped_judges")
    # Settings that affect no row, so that a run with other values resumes the same directory.
    non_identity_settings: ClassVar[tuple[str, ...]] = (
        "seeds",
        "labels",
        "workers",
        "device",
        "output",
        "shared",
    )

    dataset: Any
    search: Any
    seeds: Seeds = (0,)
    output: UserPath | None = None
    device: Device = "auto"
    workers: Workers = "auto"
    shared: bool = False  # other processes run other units in the same directory, as in a SLURM array
    # The `persisted_settings` that the command did not override.
    unnamed: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def get_units(self) -> tuple[int, ...]:
        """Return the IDs of the requested work units."""
        return self.seeds

    def replace_units(self, units: Iterable[int]) -> Self:
        """Return a copy that requests only `units`."""
        replacements: JsonObject = {f"{self.unit}s": tuple(units)}
        return dataclasses.replace(self, **replacements)

    @classmethod
    def get_stored_units(cls, store: ResultStore) -> Iterable[int]:
        """Return every work unit that has been requested for `store`."""
        return list(store.config[f"{cls.unit}s"])

    @staticmethod
    def get_finished_units(store: ResultStore, config: Mapping[str, Any]) -> set[int]:
        """Return the work units of `store` that hold everything that `config` requests.

        `config` is plain values, as in config.yaml, because a user's custom classes may not be importable.
        """
        raise NotImplementedError

    def count_units_per_task(self, runs: int | None, batch: int) -> int:
        """Return the work units in a cluster task of `runs` runs, or else enough to fill `batch` images."""
        return runs or 1

    def get_name_components(self) -> list[str]:
        """Return the readable components of the default output directory's name."""
        return [self.dataset.kind, self.search.kind]

    def get_identity(self) -> JsonObject:
        """Return the settings that determine the stored rows, with dotted keys."""
        values = {
            key: value for key, value in describe(self).items() if key not in self.non_identity_settings
        }
        omitted = tuple(f"{key}." for key in _iter_default_additions(self))
        return {key: value for key, value in flatten(values).items() if not f"{key}.".startswith(omitted)}

    def hash_custom_code(self, class_count: int) -> dict[str, str]:
        """Return a digest of each setting that holds custom code. Models are identified by their outputs."""
        digests = {}
        for name in sorted(set(get_setting_names(self)) - {*self.non_identity_settings, *INPUTS}):
            value = getattr(self, name)
            if (code_hash := hash_code(value)) or is_in_memory(describe(value)):
                fingerprint = (
                    value.compute_fingerprint(class_count) if hasattr(value, "compute_fingerprint") else None
                )
                digests[name] = fingerprint or code_hash or ""
        return digests

    def get_output_directory(self) -> Path:
        """Return `output`, or a default directory whose name is a function of the identity."""
        return self.output or RUNS.absolute() / "-".join(
            [*self.get_name_components(), hash_values(self.get_identity())]
        )

    def open_store(
        self, provenance: JsonObject, metadata: JsonObject, verify: Verify | None = None
    ) -> ResultStore:
        """Create the output directory, or verify that an existing one holds the same experiment.

        Args:
            provenance: Manifest entries that must match, such as hashes of models and data. Files are
                identified by hash, so they may move.
            metadata: Manifest entries that are only recorded, such as class names and hardware.
            verify: A further check of a directory that holds work and whose manifest matches.

        Raises:
            ExperimentMismatchError: `output` holds another experiment.
            PersistedSettingsError: The directory's validators must be applied first.
        """
        manifest = self._build_manifest(provenance, len(metadata.get("class_names") or ()))
        store = ResultStore.create(
            self._choose_directory(manifest, verify), describe(self), manifest, metadata
        )
        if verify and store.has_work():
            verify(store)
        if getattr(self, "audit", False) and self.get_persisted_overrides(store):
            raise PersistedSettingsError(store)
        return store

    def find_matching_store(
        self, provenance: JsonObject, class_count: int, verify: Verify
    ) -> ResultStore | None:
        """Return the directory with work that `open_store` would accept, without creating or refusing any.

        Args:
            provenance: The manifest's entries to compare. Those that it omits are not compared.
            class_count: The number of the model's classes.
            verify: As for `open_store`.
        """
        return self._match_directories(self._build_manifest(provenance, class_count), verify)[0]

    def _build_manifest(self, provenance: JsonObject, class_count: int) -> JsonObject:
        manifest = {"family": self.family, "identity": self._get_stored_identity(), **provenance}
        if code_hashes := self.hash_custom_code(class_count):
            manifest[CUSTOM_CODE] = code_hashes
        return manifest

    def _match_directories(
        self, manifest: JsonObject, verify: Verify | None
    ) -> tuple[ResultStore | None, dict[Path, str]]:
        """Return the first directory with work that matches, and the differences of each one before it."""
        default = self.get_output_directory()
        mismatches: dict[Path, str] = {}
        siblings = [] if self.output else sorted(default.parent.glob(f"{default.name}-*/manifest.json"))
        for manifest_path in [*default.glob("manifest.json"), *siblings]:
            try:
                if (store := ResultStore(manifest_path.parent)).has_work():
                    store.verify_manifest(manifest)
                    if verify:
                        verify(store)
                    return store, mismatches
            except ExperimentMismatchError as mismatch:
                mismatches[manifest_path.parent] = mismatch.differences
        return None, mismatches

    def _choose_directory(self, manifest: JsonObject, verify: Verify | None) -> Path:
        """Without `output`, each distinct model or dataset with the same settings gets a separate directory."""
        if self.output:
            return self.output
        default = self.get_output_directory()
        match, mismatches = self._match_directories(manifest, verify)
        if match or not mismatches:
            return match.path if match else default
        log.info(
            "This run gets a new directory beside %s: %s.", default.name, next(iter(mismatches.values()))
        )
        suffix = hash_values(manifest)
        # Models that only `verify` distinguishes have equal manifests.
        while (path := default.with_name(f"{default.name}-{suffix}")) in mismatches:
            suffix = hash_values({"after": suffix})
        return path

    def get_persisted_overrides(self, store: ResultStore) -> list[str]:
        """Return the settings that the command did not override, and whose values in `store` differ."""
        current = {name: describe(getattr(self, name)) for name in self.unnamed}
        return [name for name in current if store.config.get(name, current[name]) != current[name]]

    @contextmanager
    def claim(self, store: ResultStore, hardware: Mapping[str, object] | None = None) -> Iterator[None]:
        """Lock `store` for writing, and add the requested work units to its config.

        Args:
            store: The output directory. A `shared` run locks only its work units.
            hardware: Manifest entries that new rows must share with stored ones. They are not checked if every
                unit is finished, so a result can be audited and reported on any machine.
        """
        units, config = self.get_units(), describe(self)
        with store.claim(units if self.shared else None), ExitStack() as stack:
            if hardware and set(units) - self.get_finished_units(store, config):
                _require_hardware(store, dict(hardware))
            if not self.shared:  # another task may already have extended this task's config
                stack.enter_context(store.restore_config_on_error())
            explicit = {key: value for key, value in config.items() if key not in self.unnamed}
            store.extend_config(explicit, {"seeds", "labels", f"{self.unit}s"})
            yield

    @contextmanager
    def claim_audit(self, store: ResultStore) -> Iterator[None]:
        """Lock the whole directory, and persist the validators first, so that any later command uses them."""
        with store.claim(), store.restore_config_on_error():
            store.extend_config({name: describe(getattr(self, name)) for name in self.persisted_settings})
            yield

    def find_store(self) -> ResultStore | None:
        """Return the output directory if it exists, after the checks of `open_store` that need no model."""
        check_output_directory(path := self.get_output_directory())
        if not (path / "manifest.json").exists():
            return None
        store = ResultStore(path)
        store.verify_manifest({"family": self.family, "identity": self._get_stored_identity()})
        return store

    def _get_stored_identity(self) -> JsonObject:
        return {
            key: value
            for key, value in self.get_identity().items()
            if not key.endswith((".path", ".weights", ".annotations"))
        }


def _iter_default_additions(config: Any) -> Iterator[str]:
    """Yield the dotted names of the settings that their class lists as `added` and that have their default.

    They are omitted from the identity, so directories that predate them keep their names and resume.
    Settings in `covered_by_digest` are yielded at any value, since the data's digest reflects them.
    """
    for name in get_setting_names(config):
        value, field = getattr(config, name), config.__pydantic_fields__[name]
        is_added = name in getattr(config, "added", ())
        is_default_addition = is_added and value == field.get_default(call_default_factory=True)
        if is_default_addition or name in getattr(config, "covered_by_digest", ()):
            yield name
        elif is_settings(value):
            yield from (f"{name}.{key}" for key in _iter_default_additions(value))
        elif isinstance(value, dict):
            for entry, item in value.items():
                if is_settings(item):
                    yield from (f"{name}.{entry}.{key}" for key in _iter_default_additions(item))


def _require_hardware(store: ResultStore, hardware: dict[str, object]) -> None:
    try:
        store.verify_manifest(hardware)
    except ExperimentMismatchError as mismatch:
        saved = {key: store.manifest.get(key) for key in ("device", "chunk")}
        overrides = [f"{key}={value}" for key, value in saved.items() if hardware.get(key, value) != value]
        remedy = f"with {overrides[0]}" if overrides else "on the original hardware"
        raise AdvattackError(
            f"New rows would not match those of {store.path}: {mismatch.differences}. Resume {remedy}, or run the "
            "rest with another output. Finished work can be audited, analyzed and exported on any machine."
        ) from None


def hash_values(values: JsonObject) -> str:
    """Return a six-digit hex digest of JSON values, independent of key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:6]
