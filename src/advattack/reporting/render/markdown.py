"""GitHub-flavored Markdown."""

import re

from advattack.reporting.document import (
    COMMAND_SPAN,
    Code,
    Element,
    Gallery,
    KeyFigures,
    Ranking,
    Report,
    Table,
)

# An underscore inside a word, and a > after the start of a line, are not markup.
_MARKUP = re.compile(r"[\\`*\[\]<|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#>+-](?![\d.])|^[#>]")


def escape_text(text: str) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return _escape_markup(" ".join(text.split()))


def render_element(element: Element, tables_path: str = "") -> str:
    """Return one element. `tables_path` leads from the Markdown file to tables/, with a trailing slash."""
    if isinstance(element, str):
        return _render_prose(element) + "\n"
    if isinstance(element, Code):
        return "".join(f"    {line}\n" for line in element.text.splitlines())
    title = escape_text(element.title)
    if isinstance(element, Table):
        rule = "|" + "|".join(" ---: " if is_numeric else " --- " for is_numeric in element.numeric) + "|"
        body = "\n".join([_render_row(element.header), rule, *map(_render_row, element.rows)])
    elif isinstance(element, Gallery):
        body = f"![{title}]({tables_path}{element.name}.png)" if element.images else ""
    else:
        body = f"![{title}](figures/{element.name}.png)"
    return "\n\n".join(filter(None, [f"**{title}**", body, _render_prose(element.note)])) + "\n"


def render_report(report: Report) -> str:
    """Return report.md, which omits the elements that have no name."""
    fragments = [f"# {escape_text(report.title)}\n", escape_text(report.headline) + "\n"]
    fragments += [f"> {render_element(warning)}" for warning in report.warnings]
    fragments += [_render_overview(element) for row in report.overview for element in row]
    for section in report.sections:
        elements = [item for item in section.elements if isinstance(item, str | Code) or item.name]
        if elements:
            fragments.append(f"## {escape_text(section.title)}\n")
            fragments += [render_element(element, "tables/") for element in elements]
    return "\n".join(fragments)


def _render_overview(element: KeyFigures | Ranking) -> str:
    if isinstance(element, Ranking):
        items = [f"{bar.label}: {bar.value}" for bar in element.bars]
    else:
        items = [
            f"{item.label}: {item.value} ({item.detail})".removesuffix(" ()") for item in element.figures
        ]
    title = element.title and f"**{escape_text(element.title)}**"
    body = "\n".join(f"- {escape_text(item)}" for item in items)
    return "\n\n".join(filter(None, [title, body, _render_prose(element.note)])) + "\n"


def _render_prose(text: str) -> str:
    spans = enumerate(COMMAND_SPAN.split(" ".join(text.split())))
    return "".join(f"`{span}`" if index % 2 else _escape_markup(span) for index, span in spans)


def _escape_markup(text: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match.group(), text)


def _render_row(cells: list[str]) -> str:
    return "| " + " | ".join(map(escape_text, cells)) + " |"
