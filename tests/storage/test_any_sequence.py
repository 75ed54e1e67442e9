"""After any sequence of commands, kills and changes of model, an outcome is a fresh directory's or a clean refusal."""

import functools
import importlib
import itertools
import os
import random
import shutil
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import toy_models
from snapshots import IMAGE_DIRECTORY, snapshot_directory

import advattack
from advattack.experiment.families import get_config_class

OVERRIDES = ["classifier=torch", "classifier.factory=changing:Classifier", "workers=1", "check=false"]
IMAGES = ["dataset=images", f"dataset.path={IMAGE_DIRECTORY}"]
VALIDATORS = [None, "judge", "guide"]


@dataclass(frozen=True)
class Family:
    overrides: list[str]
    tables: list[str]
    counts: list[str]  # of the summary
    validators: list[str | None]
    mutations: list[str]


FAMILIES = {
    "latent": Family(
        [
            *("dataset=images", "generator=torch", "generator.factory=changing:Generator"),
            *("generator.latent_dim=12", "labels=[0]", "search=random", "search.budget=120"),
        ],
        ["evaluations", "audit"],
        ["confirmed", "distinct", "realistic"],
        VALIDATORS,
        ["defence", "truncation"],
    ),
    "natural": Family(
        [*IMAGES, "space=natural", "space.strength=2", "search.budget=8", "search.shrink=2", "survey=0"],
        ["evaluations", "audit"],
        ["misclassified", "confirmed"],
        VALIDATORS,
        ["defence"],
    ),
    "pixel": Family(
        [*IMAGES, "search=pgd", "search.epsilon=40", "search.steps=3", "search.sweep=[]"],
        ["evaluations", "attacks"],
        ["attacked_accuracy"],
        [None],
        ["defence"],
    ),
}
# Each change leaves the weights as they are.
MUTABLE_MODELS = """
import toy_models

mutation = None

class Classifier(toy_models.Matcher):
    def __init__(self):
        super().__init__(2.0, 2, gain=0.3)

    def forward(self, images):
        return super().forward((images > 0.5).float() if mutation == "defence" else images)

class Generator(toy_models.Generator):
    def forward(self, z, labels):
        return super().forward(z * 0.9 if mutation == "truncation" else z, labels)
"""
SEQUENCES, STEPS = int(os.environ.get("ADVATTACK_TEST_SEQUENCES", 2)), 20
SEEDS = [(0,), (1,), (0, 1)]


class Killed(BaseException):
    pass


@contextmanager
def interrupt_on_write(method, after):
    """Stops the command at one of its changes to the disk. After a kill, no clean-up gets through either."""
    mutations = itertools.count()

    def wrap_write(function):
        def call(*arguments, **options):
            if (number := next(mutations)) >= after and method == "kill":
                raise Killed
            if number == after:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(Path, "replace"), (Path, "rename"), (Path, "unlink"), (shutil, "rmtree")]:
            patch.setattr(owner, name, wrap_write(getattr(owner, name)))
        yield


def format_validator_overrides(validator):
    return ["judges.a=torch", f"judges.a.factory=toy_models:{validator}"] if validator else []


def read_content(result):
    """Of the finished seeds. Here a natural run has one block for each."""
    family, seeds = FAMILIES[result.family], get_finished_seeds(result)
    tables = (
        result.read(table).query("seed in @seeds", local_dict={"seeds": seeds}) for table in family.tables
    )
    return [result.summary[name] for name in family.counts], *(table.to_csv(index=False) for table in tables)


def get_finished_seeds(result):
    return tuple(sorted(get_config_class(result.family).get_finished_units(result, result.config)))


def run_family(family, seeds, validator, output):
    return advattack.run(
        *OVERRIDES,
        *FAMILIES[family].overrides,
        *format_validator_overrides(validator),
        seeds=seeds,
        output=output,
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    (home := tmp_path_factory.mktemp("models")).joinpath("changing.py").write_text(MUTABLE_MODELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(home)
        patch.setattr("advattack.models.backend.has_onnxruntime", lambda: False)  # exports would take longest
        patch.setattr("advattack.validation.embeddings.load_embedder", lambda *_: toy_models.embed_images)
        yield importlib.import_module("changing")
    del sys.modules["changing"]


@pytest.fixture(scope="module")
def get_fresh_outcome(models, tmp_path_factory):
    """What one command gives in a new directory: its content, and its export if it has one."""

    @functools.cache
    def run_fresh(family, seeds, validator):
        directory, exports = tmp_path_factory.mktemp("fresh"), validator or family != "latent"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(models, "mutation", None)
            result = run_family(family, seeds, validator, directory / "run")
            assert not exports or advattack.export(result, to=directory / "export") > 0
        return read_content(result), snapshot_directory(directory / "export") if exports else None

    return run_fresh


class History:
    """A directory, and what may be true of it after the commands so far."""

    def __init__(self, family, home, models, get_fresh_outcome):
        self.family, self.home, self.path, self.models = family, home, home / "run", models
        self.get_fresh_outcome = functools.partial(get_fresh_outcome, family)
        self.validators = {None}  # after a stop, the old judge or the new one may hold
        self.completed_states = set()  # the seeds and the judge of the last command that ended

    def run(self, seeds, validator, stop):
        outcome = self._attempt_command(lambda: run_family(self.family, seeds, validator, self.path), stop)
        assert (outcome == "refused") == bool(self.models.mutation)
        assert outcome != "done" or set(seeds) <= set(self._get_finished_seeds())
        self._check_outcome(outcome, validator)

    def audit(self, validator, stop):
        outcome = self._attempt_command(
            lambda: advattack.audit(self.path, *format_validator_overrides(validator)), stop
        )
        lacks_validator = self.family == "pixel" or (
            self.family == "latent" and not validator and None in self.validators
        )
        assert outcome != "refused" or self.models.mutation or lacks_validator
        self._check_outcome(outcome, validator)

    def export(self, stop):
        target = Path(tempfile.mkdtemp(dir=self.home))
        if (
            outcome := self._attempt_command(lambda: advattack.export(self.path, to=target), stop)
        ) == "stopped":
            outcome = self._attempt_command(lambda: advattack.export(self.path, to=target), None)
        states = self.completed_states | {
            (self._get_finished_seeds(), validator) for validator in self.validators
        }
        result = advattack.load(self.path)
        if set(result.config["seeds"]) - set(self._get_finished_seeds()):
            assert outcome == "refused"
        elif outcome == "done":
            assert snapshot_directory(target) in [self.get_fresh_outcome(*state)[1] for state in states]
        else:  # only new seeds that a stop left unaudited, or no judge, keep the verdicts from being exported
            assert any(
                seeds != self._get_finished_seeds() or not self.get_fresh_outcome(seeds, validator)[1]
                for seeds, validator in self.completed_states
            )

    def mutate_model(self, mutation):
        self.models.mutation = mutation

    def _get_finished_seeds(self):
        return get_finished_seeds(advattack.load(self.path))

    def _attempt_command(self, command, stop):
        before, rows = snapshot_directory(self.home), snapshot_directory(self.path / "evaluations")
        try:
            with interrupt_on_write(*stop or ("never", -1)):
                command()
            outcome = "done"
        except advattack.AdvattackError:
            assert snapshot_directory(self.home) == before
            outcome = "refused"
        except (Killed, KeyboardInterrupt):
            outcome = "stopped"
        current_shards = snapshot_directory(self.path / "evaluations")
        assert all(
            current_shards.get(name) == shard for name, shard in rows.items() if not name.startswith(".")
        )
        return outcome

    def _check_outcome(self, outcome, validator):
        if outcome == "stopped":
            self.validators |= {validator} - {None}
            self.export(None)
        elif outcome == "done":
            seeds = self._get_finished_seeds()
            actual, possible = (
                read_content(advattack.load(self.path)),
                {validator} if validator else self.validators,
            )
            self.validators = {name for name in possible if self.get_fresh_outcome(seeds, name)[0] == actual}
            assert self.validators
            self.completed_states = {(seeds, name) for name in self.validators}


@pytest.mark.parametrize("seed", range(SEQUENCES))
@pytest.mark.parametrize("family", FAMILIES)
def test_any_sequence_of_commands(family, seed, tmp_path, models, get_fresh_outcome, no_report):
    rng, history = random.Random(f"{family}{seed}"), History(family, tmp_path, models, get_fresh_outcome)
    validators, mutations = FAMILIES[family].validators, FAMILIES[family].mutations
    steps = [("mutate_model", None), ("run", rng.choice(SEEDS), rng.choice(validators), None)]
    for _ in range(STEPS):
        stop = rng.choice([None, (rng.choice(["kill", "ctrl-c"]), rng.randrange(5))])
        run, audit = (
            ("run", rng.choice(SEEDS), rng.choice(validators), stop),
            ("audit", rng.choice(validators), stop),
        )
        step = rng.choice([run, run, audit, audit, ("export", stop)])
        changed = [("mutate_model", rng.choice(mutations)), step, ("mutate_model", None)]
        steps += changed if rng.random() < 0.25 else [step]
    for number, (name, *arguments) in enumerate(steps, 1):
        try:
            getattr(history, name)(*arguments)
        except AssertionError as error:
            error.add_note(f"After: {steps[:number]}")
            raise
