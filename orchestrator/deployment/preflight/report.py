"""What the checks found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from orchestrator.console import first_of, one_line, say
from orchestrator.deployment.processes import Process
from workers.model.target import redact

GB = 1e9


@dataclass
class Report:
    """Each text comes with the nodes that it is true of."""

    problems: dict[str, list[str]] = field(default_factory=dict)
    unchecked: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    versions: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by package


def tell(report: Report, secrets: list[str]) -> None:
    versions = [f"{name} {next(iter(found))}" for name, found in report.versions.items()]
    lines = [f"Found {', '.join(versions)}."] * bool(versions)
    lines += [
        *lines_of(report.notes),
        *(f"Not checked: {each}" for each in lines_of(report.unchecked)),
    ]
    for line in lines:
        say(redact(line, secrets))


def lines_of(texts: dict[str, list[str]]) -> Iterator[str]:
    for text, nodes in texts.items():
        where = f"on {first_of(list(dict.fromkeys(nodes)), 4)}, " * bool(nodes)
        yield one_line(where + text, 700)


def add(texts: dict[str, list[str]], text: str, process: Process) -> None:
    texts.setdefault(text, []).append(process.node.name)
