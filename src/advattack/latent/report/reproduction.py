"""The commands that reproduce a report, and the provenance of its runs."""

import json
import re
import shlex

import pandas as pd

from advattack.latent.report.run_comparison import RunComparison
from advattack.reporting.document import Code, Element, Section, Table
from advattack.settings import flatten
from advattack.storage import ResultStore

_LOCAL = ("output", "shared", "workers", "device")


def build_reproduction_section(comparison: RunComparison) -> Section:
    stores = [search.store for search in comparison.searches]
    outputs = [store.path.name for store in stores]
    if len(set(outputs)) < len(outputs):
        outputs = [f"{name}-{number}" for number, name in enumerate(outputs, 1)]
    commands = [
        shlex.join(["advattack", "run", *format_overrides(store), f"output={output}"])
        for store, output in zip(stores, outputs, strict=True)
    ]
    commands.append(shlex.join(["advattack", "analyze", *(f"./{output}" for output in outputs)]))
    elements: list[Element] = [Code("\n\n".join(commands))]
    if any("<live " in command for command in commands):
        elements.append(
            "An in-memory object can't be named in a command. Pass it to advattack.run in Python instead."
        )
    note = "Another device or backend changes floating-point rounding, which can make a run diverge."
    return Section(
        "How to repeat this",
        [*elements, Table("provenance", "Made with", _build_provenance_frame(comparison), note)],
    )


def format_overrides(store: ResultStore) -> list[str]:
    """Return the command-line overrides that reproduce the config of `store`."""
    config = {key: value for key, value in store.config.items() if key not in _LOCAL}
    if config["seeds"] == list(range(len(config["seeds"]))):
        config["seeds"] = len(config["seeds"])
    # An unset option of a search may have overridden a default; elsewhere unset is the default.
    settings = {k: v for k, v in flatten(config).items() if v is not None or k.startswith("search.")}
    overrides = [f"{key.removesuffix('.kind')}={_format_value(value)}" for key, value in settings.items()]
    return overrides + [f"{key}={{}}" for key, value in config.items() if value == {}]


def _format_value(value: object) -> str:
    """Format `value` in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, str) and re.fullmatch(r"(?!null$|true$|false$)[A-Za-z/][\w./:-]*", value, re.ASCII):
        return value
    return json.dumps(value, ensure_ascii=False)


def _build_provenance_frame(comparison: RunComparison) -> pd.DataFrame:
    values: dict[str, dict[str, None]] = {}
    for search in comparison.searches:
        manifest = search.store.manifest
        validators = {f"validator {name}": digest for name, digest in search.audit_method.validators.items()}
        metadata = {
            f"{role}, sha256": str(digest)[:16]
            for role, digest in (manifest["models"] | validators).items()
            if digest
        }
        metadata |= (
            flatten({key: manifest.get(key) for key in ("device", "backend", "chunk")}) | manifest["versions"]
        )
        for key, value in metadata.items():
            values.setdefault(key, {})[str(value)] = None
    return pd.DataFrame(
        {"Component": list(values), "Value": [", ".join(unique_values) for unique_values in values.values()]}
    )
