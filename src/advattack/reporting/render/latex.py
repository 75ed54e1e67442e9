"""LaTeX tables. They need the packages booktabs, graphicx and longtable."""

import re
from collections.abc import Mapping

from advattack.reporting.document import COMMAND_SPAN, Gallery, Table

_MAX_PAGE_ROWS = 40
_BEYOND_LATIN = re.compile(r"[^\x00-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026]")
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After a line break, [ and * would be read as its options; quotes and - would join into ligatures.
    | {character: "{" + character + "}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{GREEK SMALL LETTER DELTA}": r"$\delta$",
        "\N{GREEK SMALL LETTER EPSILON}": r"$\varepsilon$",
        "\N{GREEK SMALL LETTER CHI}": r"$\chi$",
        "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
        "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
        "\N{MINUS SIGN}": "$-$",
        "\N{INFINITY}": r"$\infty$",
    }
)


def escape_text(text: str) -> str:
    """Return `text` on one line, with the special characters of LaTeX escaped."""
    text = re.sub(r"-(?=-)", "-{}", " ".join(text.split()).translate(_ESCAPES))
    # LaTeX sets both kinds of straight quote as closing ones.
    text = re.sub(r"(?<![^\s(=])[\"'](?=\S)", lambda quote: "{``}" if quote[0] == '"' else "{`}", text)
    return text.replace('"', "{''}")


def render_element(element: Table | Gallery) -> str:
    """Return a `table` environment, or a `longtable` if the rows exceed a page."""
    note_text = COMMAND_SPAN.sub(r"\1", element.note)
    # LaTeX numbers its tables itself.
    title = re.sub(r"^Table \d+\. ", "", element.title)
    caption = rf"\caption{{{escape_text(title)}}}\label{{tab:{element.name}}}"
    note = (
        rf"\par\smallskip{{\footnotesize\raggedright {escape_text(note_text)}\par}}" if element.note else ""
    )
    if isinstance(element, Gallery):
        width = min(1, len(element.images) / element.columns)
        body = [rf"\includegraphics[width={width:.2f}\linewidth]{{{element.name}.png}}"] if width else []
    else:
        columns = "".join("r" if numeric else "l" for numeric in element.numeric)
        head, rows = (
            [r"\toprule", _render_row(element.header), r"\midrule"],
            [*map(_render_row, element.rows), r"\bottomrule"],
        )
        if len(element.frame) > _MAX_PAGE_ROWS:
            start = [
                r"\begingroup\scriptsize\setlength{\tabcolsep}{3pt}",
                rf"\begin{{longtable}}{{{columns}}}",
            ]
            page_headers = [caption + r"\\", *head, r"\endfirsthead", *head, r"\endhead"]
            return _join_lines(*start, *page_headers, *rows, r"\end{longtable}", r"\endgroup", note)
        shrink_to_width = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        body = [shrink_to_width, rf"\begin{{tabular}}{{{columns}}}", *head, *rows, r"\end{tabular}}"]
    return _join_lines(
        r"\begin{table}[htbp]", r"\centering", caption, r"\smallskip", *body, note, r"\end{table}"
    )


def render_document(tables: Mapping[str, str]) -> str:
    """Return a document of `tables`, keyed by name. Each has its own page, and the number in its name."""
    names = list(tables)
    lines = [r"\documentclass{article}", r"\usepackage{booktabs,graphicx,longtable}"]
    lines.append(r"\usepackage[margin=2cm]{geometry}")
    # pdflatex stops at a character that it has no glyph for. LuaLaTeX and XeLaTeX skip these lines.
    for code in sorted({ord(character) for character in _BEYOND_LATIN.findall("".join(tables.values()))}):
        lines.append(
            rf"\ifdefined\DeclareUnicodeCharacter\DeclareUnicodeCharacter{{{code:04X}}}{{(U+{code:04X})}}\fi"
        )
    lines.append(r"\begin{document}")
    numbers = {name: int(match[1]) for name in names if (match := re.fullmatch(r"table-(\d+)", name))}
    for name in sorted(numbers):
        lines.append(rf"\setcounter{{table}}{{{numbers[name] - 1}}}\input{{{name}.tex}}\clearpage")
    lines.append(r"\setcounter{table}{0}\renewcommand{\thetable}{A\arabic{table}}")
    lines += [rf"\input{{{name}.tex}}\clearpage" for name in names if name not in numbers]
    return _join_lines(*lines, r"\end{document}")


def _render_row(cells: list[str]) -> str:
    return " & ".join(map(escape_text, cells)) + r" \\"


def _join_lines(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines if line)
