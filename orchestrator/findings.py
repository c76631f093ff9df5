"""Findings: all that a run has to say beyond its figures, and how grave each thing is."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from orchestrator.errors import Exit

Severity = Literal["warning", "missed", "invalid", "failed", "interrupted"]
_EXITS: dict[Severity, Exit] = {
    "warning": Exit.OK,
    "missed": Exit.MISSED,
    "invalid": Exit.INVALID,
    "failed": Exit.TARGET_FAILED,
    "interrupted": Exit.INTERRUPTED,
}


class Finding(Struct, frozen=True):
    code: str  # stable, and listed in docs/findings.md
    message: str
    remedy: str | None = None
    severity: Severity = "warning"
    figures: tuple[str, ...] = ()  # those that it affects, as paths in summary.json

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}" if self.remedy else self.message


def exit_code_of(findings: Iterable[Finding]) -> Exit:
    """That of the gravest."""
    return max((_EXITS[finding.severity] for finding in findings), default=Exit.OK)
