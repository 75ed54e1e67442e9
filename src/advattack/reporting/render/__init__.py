"""Renders a Report as the contents of files."""

from advattack.reporting.document import Figure, Gallery, Report
from advattack.reporting.render import html, images, latex, markdown
from advattack.spreadsheet import to_csv_bytes


def render_files(report: Report) -> dict[str, bytes]:
    """Return the content of every file of `report`, by relative path.

    Raises:
        ValueError: Two elements have the same name.
    """
    elements = list(report.iter_named_elements())
    names = [element.name for element in elements]
    if len(set(names)) < len(names):
        raise ValueError(f"Element names must be unique within a report, got {names}.")
    files: dict[str, bytes] = {}
    figure_pngs: dict[str | None, bytes] = {}
    latex_tables: dict[str, str] = {}
    for element in elements:
        name = str(element.name)
        if isinstance(element, Figure):
            figure_pngs[name], pdf = images.render_figure(element, "png", "pdf")
            files |= {f"figures/{name}.png": figure_pngs[name], f"figures/{name}.pdf": pdf}
            continue
        latex_tables[name] = latex.render_element(element)
        files[f"tables/{name}.csv"] = to_csv_bytes(element.frame)
        files[f"tables/{name}.md"] = markdown.render_element(element).encode()
        files[f"tables/{name}.tex"] = latex_tables[name].encode()
        if isinstance(element, Gallery) and element.images:
            files[f"tables/{name}.png"] = images.render_gallery(element)
    if latex_tables:
        files["tables/all.tex"] = latex.render_document(latex_tables).encode()
    files |= {f"data/{name}.csv": to_csv_bytes(frame) for name, frame in report.data.items()}
    files["report.md"] = markdown.render_report(report).encode()
    files["report.html"] = html.render_report(report, figure_pngs).encode()
    return files
