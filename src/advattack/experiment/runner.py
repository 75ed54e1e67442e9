"""The lifecycle of an experiment: open and lock its directory, run the missing work units, audit and summarize."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig
from advattack.settings import describe
from advattack.storage import ResultStore


class Runner[Config: ExperimentConfig](ABC):
    """A family's steps of the lifecycle. An instance serves one command, and loads models only when needed.

    Attributes:
        hardware: The manifest's entries that new rows must share with stored ones. `open_store` sets them.
    """

    summarizes_partial_results: ClassVar[bool] = True  # whether an interrupted run writes a summary too

    def __init__(self, config: Config) -> None:
        self.config = config
        self.hardware: Mapping[str, object] = {}

    def run(self) -> ResultStore:
        """Run what the output directory lacks. A `shared` run leaves the audit and summary to a later one."""
        with self.configure_libraries():
            store = self.open_store()
            with self.config.claim(store, self.hardware):
                is_complete = False
                try:
                    self.run_units(store)
                    if not self.config.shared:
                        self.finish_run(store)
                    is_complete = True
                finally:
                    if not self.config.shared and (is_complete or self.summarizes_partial_results):
                        self.write_summary(store)
        return store

    def get_pending_units(self, store: ResultStore) -> list[int]:
        """Return the requested work units that `store` has not finished."""
        return sorted(
            set(self.config.get_units()) - self.config.get_finished_units(store, describe(self.config))
        )

    def configure_libraries(self) -> AbstractContextManager[object]:
        """Return the thread and precision settings under which the family's rows are reproducible."""
        return nullcontext()

    @abstractmethod
    def open_store(self) -> ResultStore:
        """Load and check the models and data, and only then create or open the output directory."""

    @abstractmethod
    def run_units(self, store: ResultStore) -> None:
        """Write the shards of the pending work units."""

    def finish_run(self, store: ResultStore) -> None:  # noqa: B027
        """Do the work that needs every unit, such as the audit."""

    @abstractmethod
    def write_summary(self, store: ResultStore) -> None:
        """Write summary.json from the stored rows."""

    def audit_store(self, store: ResultStore) -> None:
        """Audit a stored run with this config's validators, and update its summary."""
        raise AdvattackError(f"{store.path} is a {store.family} run, which has no audit.")

    def verify_provenance(self, store: ResultStore, names: set[str]) -> None:
        """Raise unless the models and data of the settings in `names`, such as `classifier`, wrote `store`."""
        raise AdvattackError(f"A {store.family} run's attacks are stored whole. Leave out {min(names)}.")
