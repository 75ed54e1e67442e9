"""HTML pages. Each is one file that holds its own styles, scripts and images."""

import functools
from collections.abc import Mapping
from importlib import resources

import jinja2
from markupsafe import Markup

from advattack.imaging import to_data_uri
from advattack.reporting.document import COMMAND_SPAN, Figure, Report
from advattack.reporting.explorer import Explorer
from advattack.reporting.render import images
from advattack.reporting.render.explorer import MAX_PAGE_DATA_BYTES, dump_json, serialize_explorer
from advattack.version import __version__

SIGNATURE = b'<meta name="generator" content="advattack'
_PACKAGE = "advattack.reporting.render"


def render_report(report: Report, figure_pngs: Mapping[str | None, bytes] | None = None) -> str:
    """Return report.html. `figure_pngs` holds the figures that are already rendered, by name."""

    def get_figure_uri(figure: Figure) -> str:
        return to_data_uri((figure_pngs or {}).get(figure.name) or images.render_figure(figure, "png")[0])

    elements = [element for section in report.sections for element in section.elements]
    explorer_count = sum(isinstance(element, Explorer) for element in elements)
    return render_page(
        "report.html",
        report=report,
        has_explorer=explorer_count > 0,
        serialize_explorer=lambda explorer: serialize_explorer(
            explorer, MAX_PAGE_DATA_BYTES // explorer_count
        ),
        get_class_name=lambda element: type(element).__name__,
        get_figure_uri=get_figure_uri,
        get_image_uri=lambda image: to_data_uri(images.encode_png(image.pixels)),
    )


def render_index(reports: Mapping[str, Report]) -> str:
    """Return a page that links to each of `reports`, which are keyed by subdirectory."""
    return render_page("index.html", reports=reports)


def render_page(template_name: str, **context: object) -> str:
    """Return a template of templates/, rendered with `context` and with autoescaping."""
    return _create_environment().get_template(template_name).render(context)


@functools.cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(version=__version__, read_asset=_read_asset)
    environment.filters["mark_commands"] = _mark_commands
    environment.policies["json.dumps_function"] = dump_json
    return environment


def _read_asset(name: str) -> Markup:
    """Return a script or style sheet verbatim. Jinja's `include` would interpret its braces."""
    return Markup((resources.files(_PACKAGE) / "templates" / name).read_text(encoding="utf-8"))


def _mark_commands(text: str) -> Markup:
    """Return `text` escaped, with each command between backticks in a <code> element."""
    spans = enumerate(COMMAND_SPAN.split(text))
    return Markup().join(
        Markup("<code>{}</code>").format(span) if index % 2 else span for index, span in spans
    )
