"""The return type of `advattack.run` and `advattack.load`."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING

from advattack.errors import AdvattackError
from advattack.experiment.families import format_summary, get_config_class, load_failures
from advattack.storage import ResultStore

if TYPE_CHECKING:
    from advattack.storage.failure_dataset import FailureDataset


class Result(ResultStore):
    """A result directory. It is path-like, so it is accepted wherever a path is.

    Attributes:
        path: The absolute path of the directory.
        family: The family of the experiment, such as `natural` or `pixel`.
        config: The content of config.yaml.
        manifest: The content of manifest.json.
        summary: The content of summary.json.
    """

    def failures(
        self, *overrides: str, everything: bool = False, partial: bool = False, **settings: object
    ) -> FailureDataset:
        """Return the images that `export` would save, as a torch Dataset.

        Args:
            *overrides: New locations of the run's models and data, as `key=value`.
            everything: Include every misclassified image instead of the headline failures.
            partial: Use the finished work units of an unfinished run.
            **settings: As `overrides`, with Python values.

        Returns:
            A dataset of (float32 (C, H, W) image in [0, 1], true label). Its `index` has a row for each image.

        Raises:
            AdvattackError: The run has no images, or is unfinished and `partial` is false.
        """
        from advattack.cluster.progress import require_finished
        from advattack.config.stored import reopen_experiment
        from advattack.storage.failure_dataset import FailureDataset

        if not partial:
            require_finished(self)
        failures = load_failures(self, reopen_experiment(self, overrides, settings), everything)
        return FailureDataset(failures.index, failures.read)

    @property
    def passed(self) -> bool:
        """Whether an evaluation is finished and meets its `require` limits. Other families have no limits."""
        return self.family != "evaluation" or bool(self.summary.get("passed"))

    def format_summary(self) -> str:
        """Return the headline figures, as the command line prints them."""
        return format_summary(self)

    def _repr_html_(self) -> str:
        gallery = ""
        if get_config_class(self.family).has_images:
            try:
                gallery = self.failures()._repr_html_()
            except AdvattackError as error:
                gallery = f"<p>{html.escape(str(error))}</p>"
        escaped_path = html.escape(str(self.path))
        return f"<pre>{html.escape(self.format_summary())}</pre>{gallery}<p>Results: <code>{escaped_path}</code></p>"
