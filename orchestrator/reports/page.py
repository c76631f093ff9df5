"""The one HTML page that every report fills in. It needs no network.

It is a single file, unless it is of a point: those share one copy of Plotly in their study's folder.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

import jinja2
import msgspec

from orchestrator.errors import StorageError
from orchestrator.reports.tables import Table
from orchestrator.store.diagnosis import Cause
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from workers.model.target import Json

REPORT, _PLOTLY = "report.html", "plotly.min.js"


@dataclass(frozen=True)
class Conclusion:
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
    causes: list[Cause] = field(default_factory=list)  # shown beside the charts

    @property
    def empty(self) -> bool:
        shown = self.lines, self.code, self.causes, *self.charts, *(t.rows for t in self.tables)
        return not any(shown)


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    answers: list[Conclusion]
    sections: list[Section]
    banner: str | None = None


def write_page(folder: Folder, page: Page, *, alone: bool = False) -> None:
    sections = [section for section in page.sections if not section.empty]
    figures = [chart for section in sections for chart in section.charts if chart]
    # No "<" is left, so that nothing in the data can end its script element.
    data = msgspec.json.encode(figures).decode().replace("<", "\\u003c")
    shared = None if alone or not figures else _shared_plotly(folder)
    plotly = _plotly() if figures and not shared else ""
    html = _template().render(page=page, sections=sections, data=data, plotly=plotly, shared=shared)
    folder.write(REPORT, html.encode(errors="replace"))


def _shared_plotly(folder: Folder) -> str | None:
    """The relative path to the study's copy of Plotly, if the folder lies within a study."""
    up = ""
    with suppress(StorageError):  # we may have no right to look above the folder
        while folder.parent.has(SERIES):
            folder, up = folder.parent, f"{up}../"
        if up and not folder.has(_PLOTLY):
            folder.write(_PLOTLY, _plotly().encode())
        return up + _PLOTLY if up else None
    return None


@cache
def _template() -> jinja2.Template:
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source)


@cache
def _plotly() -> str:
    return files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
