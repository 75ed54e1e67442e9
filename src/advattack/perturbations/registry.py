"""Finds perturbations by name, group or import path, and describes a failure's magnitudes."""

from collections.abc import Iterable, Mapping

from advattack.errors import AdvattackError, suggest_name, wrap_errors
from advattack.files import import_user_module
from advattack.perturbations.base import Perturbation
from advattack.perturbations.builtin import EFFECTS, FUSED_PERTURBATIONS
from advattack.settings import is_in_memory

PERTURBATIONS = {perturbation.name: perturbation for perturbation in (*FUSED_PERTURBATIONS, *EFFECTS)}
# The default of `space.changes`. It is part of the hash in a directory's name, so it never grows.
DEFAULT_NAMES = tuple(perturbation.name for perturbation in FUSED_PERTURBATIONS)

type PerturbationReference = str | Perturbation


def normalize_references(references: Iterable[PerturbationReference]) -> tuple[PerturbationReference, ...]:
    """Expand groups and sort, so that the same set of perturbations gives the same run.

    Args:
        references: Built-in names, group names, `module:attribute` paths and `Perturbation` objects.

    Returns:
        The built-in names in the registry's order, then the custom references in their given order.

    Raises:
        ValueError: A name is unknown, or two perturbations have the same name.
    """
    known_names = {*PERTURBATIONS, *(perturbation.group for perturbation in PERTURBATIONS.values())}
    names, custom = set(), list[PerturbationReference]()
    for reference in dict.fromkeys(references):
        if is_in_memory(reference):
            raise ValueError("the result was made with a Perturbation object. Pass it again from Python")
        if isinstance(reference, Perturbation) or ":" in reference:
            custom.append(reference)
        elif reference in known_names:
            names.add(reference)
        else:
            hint = suggest_name(reference, known_names).rstrip(".")
            raise ValueError(f"there is no perturbation {reference}. {hint}")
    for perturbation in map(resolve_reference, custom):
        if perturbation.name in known_names:
            raise ValueError(f"the name {perturbation.name} is taken. Give your Perturbation another")
        if not callable(perturbation.function):
            raise ValueError(f"the function of {perturbation.name} must be callable")
        known_names.add(perturbation.name)
    return (*(name for name, entry in PERTURBATIONS.items() if {name, entry.group} & names), *custom)


def resolve_reference(reference: PerturbationReference) -> Perturbation:
    """Return the perturbation of a built-in name, a `module:attribute` path or an object."""
    if isinstance(reference, Perturbation):
        return reference
    if reference in PERTURBATIONS:
        return PERTURBATIONS[reference]
    module_name, _, attribute = reference.partition(":")
    with wrap_errors(f"Cannot import the perturbation {reference}", "Write it as module:attribute."):
        perturbation = getattr(import_user_module(module_name), attribute)
    if not isinstance(perturbation, Perturbation):
        raise AdvattackError(
            f"{reference} must be an advattack.Perturbation, got {type(perturbation).__name__}."
        )
    return perturbation


def drop_positions(magnitudes: Mapping[str, float]) -> dict[str, float]:
    """Return `magnitudes` without the entries that only position another perturbation."""
    position_names = {position.name for entry in PERTURBATIONS.values() for position in entry.positions}
    return {name: magnitude for name, magnitude in magnitudes.items() if name not in position_names}


def get_failure_mode(magnitudes: Mapping[str, float]) -> str:
    """Return the cause of a failure whose `magnitudes` are ordered by attribution, the largest first."""
    names = list(drop_positions(magnitudes))
    return " + ".join(sorted(names)) if len(names) <= 2 else f"{names[0]} + several"


def format_perturbations(magnitudes: Mapping[str, float]) -> str:
    """Return text such as "blur 1.1 px and rotate 9°"."""
    phrases = [
        (PERTURBATIONS.get(name) or Perturbation(name, None)).format_magnitude(magnitude)
        for name, magnitude in drop_positions(magnitudes).items()
    ]
    *leading, last = phrases or ["no change"]
    return f"{', '.join(leading)} and {last}" if leading else last
