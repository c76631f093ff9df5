"""The one HTML page that every report fills in: a single file that needs no network."""

from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import jinja2
import msgspec

from orchestrator.reports.tables import Table
from orchestrator.storage import Folder
from workers.orders import Json

REPORT = "report.html"


@dataclass(frozen=True)
class Answer:
    question: str
    tone: str  # "good", "bad" or "unsure"
    text: str


@dataclass(frozen=True)
class Section:
    title: str
    note: str | None = None
    tables: list[Table] = field(default_factory=list)
    charts: list[Json | None] = field(default_factory=list)  # Plotly figures
    lines: list[str] = field(default_factory=list)
    code: str | None = None
    folded: bool = False

    @property
    def empty(self) -> bool:
        return not (self.lines or self.code or any(self.charts) or any(t.rows for t in self.tables))


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    answers: list[Answer]
    sections: list[Section]
    banner: str | None = None


def write_page(folder: Folder, page: Page) -> None:
    sections = [section for section in page.sections if not section.empty]
    figures = [chart for section in sections for chart in section.charts if chart]
    # No "<" is left, so that nothing in the data can end its script element.
    data = msgspec.json.encode(figures).decode().replace("<", "\\u003c")
    html = _template().render(
        page=page, sections=sections, data=data, plotly=_plotly() if figures else ""
    )
    folder.write(REPORT, html.encode(errors="replace"))


@cache
def _template() -> jinja2.Template:
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source)


@cache
def _plotly() -> str:
    """Only its JavaScript, since importing the package is slow and we need none of it."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name="plotly")
    return Path(spec.origin).with_name("package_data").joinpath("plotly.min.js").read_text("utf-8")
