"""Resolves `task=`: a function, the default that a model names, and the families that take none."""

import logging

from advattack.config.coercion import LiteralText, coerce_value
from advattack.config.compose import Composer, to_dict
from advattack.config.instantiate import TARGET, import_target
from advattack.config.overrides import Assignments
from advattack.errors import AdvattackError
from advattack.models.task_metadata import infer_task
from advattack.settings import JsonObject, is_settings

log = logging.getLogger(__name__)


def expand_function_task(assignments: Assignments) -> Assignments:
    """Rewrite a `task` that is a callable, or names one as module:function, as task=function."""
    task = assignments.get("task")
    if is_settings(task) or not (callable(task) or (isinstance(task, str) and ":" in task)):
        return assignments
    return assignments | {
        "task": "function",
        "task.function": LiteralText(task) if isinstance(task, str) else task,
    }


def apply_default_task(configs: Composer, tree: JsonObject) -> None:
    """Select in the composed `tree` the task that the classifier's metadata names, unless one is selected."""
    task_settings, classifier = tree.get("task") or {}, tree.get("classifier")
    if _get_kind(task_settings) or not (kind := _get_kind(classifier)):
        return
    options = classifier if isinstance(classifier, dict) else vars(classifier)
    if task := infer_task(kind, {key: coerce_value(value, str) for key, value in options.items()}):
        log.info("Using task=%s, which the model's metadata names.", task)
        tree["task"] = to_dict(configs.compose_groups("config", {"task": task}))["task"] | task_settings


def remove_classification_task(tree: JsonObject, family: str) -> None:
    """Remove task=classification from the `tree` of a family that has no such setting, and refuse any other."""
    if (kind := _get_kind(tree.get("task"))) == "classification":
        del tree["task"]
    elif kind:
        raise AdvattackError(
            f"task={kind} needs `advattack evaluate` or `advattack run space=natural`. The {family} attacks take "
            "only single-label classifiers."
        )


def _get_kind(group: object) -> str | None:
    """Return the selected option of a composed group, which is a dict or a settings object."""
    if isinstance(group, dict):
        group = import_target(group[TARGET]) if TARGET in group else None
    return getattr(group, "kind", None)
