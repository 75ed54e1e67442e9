"""The graded result of one query, as the journal stores it."""

import dataclasses
import json
from dataclasses import dataclass
from functools import cache

from pydantic import JsonValue, TypeAdapter

from advattack.tasks.instances import Finding


@dataclass(frozen=True)
class Query:
    """Identifies a query within a work unit.

    Attributes:
        image: The dataset index.
        steps: The quantized normalized magnitudes.
        draw: For a query that the task's metrics use, its stage and its group or condition.
    """

    image: int
    steps: tuple[int, ...]
    draw: tuple[str, str] | None = None


@dataclass(frozen=True)
class GradedQuery:
    """A query's outcome for every instance of its image.

    Attributes:
        margins: None for an instance that is out of view.
        findings: By instance: of all for a clean query, and otherwise of those that fail.
        statistics: For the task's metrics, if the query is a draw.
        seconds: The first query of a batch holds the whole batch's time.
    """

    query: Query
    margins: list[float | None]
    findings: dict[int, Finding]
    statistics: dict[str, JsonValue] | None
    seconds: float = 0.0

    def encode(self) -> bytes:
        """Return one line of JSON. A task's NumPy values become plain ones."""
        return json.dumps(
            dataclasses.asdict(self), default=lambda value: value.tolist(), allow_nan=False
        ).encode()

    @staticmethod
    def decode(line: bytes) -> "GradedQuery":
        return _get_adapter().validate_json(line)


@cache
def _get_adapter() -> TypeAdapter[GradedQuery]:
    return TypeAdapter(GradedQuery)
