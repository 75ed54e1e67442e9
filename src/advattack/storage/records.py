"""The base of the typed views of manifest.json and summary.json."""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict, JsonValue


class Record(BaseModel):
    """A frozen JSON object. A field's `alias` is its stored key, and keys without a field are ignored."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, defer_build=True)

    @classmethod
    def from_json(cls, values: Mapping[str, object]) -> Self:
        """Validate parsed JSON, such as `store.manifest` or `store.summary`."""
        return cls.model_validate(values)

    def to_json(self) -> dict[str, JsonValue]:
        """Return plain values under their stored keys, in the order of the fields."""
        return self.model_dump(mode="json", by_alias=True)
