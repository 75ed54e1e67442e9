"""Serializes an `Explorer` as the JSON that templates/explorer.js reads.

strings         repeated texts. Below, `#name` is an index into it
images          data URIs
facets          [{key, title}], and likewise `measures`. `key` is the name in a URL fragment
command_prefix  the start that all commands share
coverage        a sentence that says how many failures and images the page holds
cases           [{id, title, description, source,
                  facets: [[#value]], measures: [number | null], both in the order above,
                  views: [{caption: #text, image: index, boxes?: [{corners, label, is_expected}]}],
                  scores: [[#title, [[#class, probability | null]]]],
                  command: the rest after command_prefix | null}]
"""

import dataclasses
import json
import math
import os
from collections.abc import Iterable

from advattack.imaging import to_data_uri
from advattack.reporting.explorer import MAX_CASES, Case, Explorer, View, format_parameter_name

MAX_PAGE_DATA_BYTES = 13_000_000  # leaves room under 15 MB for figures and tables
_MAX_TEXT_FRACTION = 0.5  # of an explorer's bytes
_VIEW_OVERHEAD_BYTES = 64


def serialize_explorer(explorer: Explorer, max_bytes: int) -> dict[str, object]:
    """Return the explorer's data, without the last cases and images that would take it past `max_bytes`."""
    serializer = _CaseSerializer(explorer)
    records: list[dict[str, object]] = []
    byte_count = 0
    for case in explorer.cases[:MAX_CASES]:
        if byte_count > _MAX_TEXT_FRACTION * max_bytes:
            break
        records.append(serializer.serialize_text(case))
        byte_count += _count_json_bytes(records[-1])
    byte_count += _count_json_bytes([*serializer.strings])

    shown_count = 0
    for case, record in zip(explorer.cases, records, strict=False):
        byte_count += sum(map(_estimate_view_bytes, case.views))
        if byte_count > max_bytes:
            break
        record["views"] = [serializer.serialize_view(view) for view in case.views]
        shown_count += bool(case.views)
    return {
        "strings": [*serializer.strings],
        "images": [*map(to_data_uri, serializer.images)],
        "facets": _describe_controls(serializer.facet_titles),
        "measures": _describe_controls(serializer.measure_titles),
        "command_prefix": serializer.command_prefix,
        "coverage": _format_coverage(explorer.total_count, len(records), shown_count),
        "cases": records,
    }


def dump_json(value: object, **_options: object) -> str:
    """Return compact JSON. It replaces `json.dumps` in Jinja's `tojson`, which then escapes markup."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class _CaseSerializer:
    def __init__(self, explorer: Explorer) -> None:
        cases = explorer.cases
        self.facet_titles = [*{title: None for case in cases for title in case.facets}]
        self.measure_titles = [*{title: None for case in cases for title in case.measures}]
        self.command_prefix = os.path.commonprefix([case.command for case in cases if case.command])  # noqa: RUF071
        self.strings: dict[str, int] = {}
        self.images: dict[bytes, int] = {}

    def serialize_text(self, case: Case) -> dict[str, object]:
        scores = []
        for panel in case.scores:
            entries = [[self._intern(name), _round_number(value)] for name, value in panel.entries]
            scores.append([self._intern(panel.title), entries])
        return {
            "id": case.id,
            "title": case.title,
            "description": case.description,
            "source": case.source,
            "facets": [[*map(self._intern, case.facets.get(title, ()))] for title in self.facet_titles],
            "measures": [_round_number(case.measures.get(title)) for title in self.measure_titles],
            "views": [],
            "scores": scores,
            "command": case.command and case.command.removeprefix(self.command_prefix),
        }

    def serialize_view(self, view: View) -> dict[str, object]:
        image_index = self.images.setdefault(view.image, len(self.images))
        record: dict[str, object] = {"caption": self._intern(view.caption), "image": image_index}
        if view.boxes:
            record["boxes"] = [*map(dataclasses.asdict, view.boxes)]
        return record

    def _intern(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))


def _describe_controls(titles: Iterable[str]) -> list[dict[str, str]]:
    return [{"key": format_parameter_name(title), "title": title} for title in titles]


def _round_number(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else float(f"{value:.4g}")


def _count_json_bytes(value: object) -> int:
    text = dump_json(value)
    return len(text) + 5 * sum(map(text.count, "<>&'"))  # `tojson` writes these as \u003c and so on


def _estimate_view_bytes(view: View) -> int:
    box_bytes = _count_json_bytes([*map(dataclasses.asdict, view.boxes)])
    return math.ceil(len(view.image) * 4 / 3) + box_bytes + _VIEW_OVERHEAD_BYTES


def _format_coverage(total_count: int, listed_count: int, shown_count: int) -> str:
    if shown_count == total_count:
        return f"This page shows all {total_count:,}."
    listed = f"all {total_count:,}" if listed_count == total_count else f"{listed_count:,} of {total_count:,}"
    if shown_count == listed_count:
        return f"This page shows {listed}."
    return f"This page lists {listed}, and holds the images of {shown_count:,}."
