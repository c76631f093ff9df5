"""Findings: all that a run has to say beyond its figures, and the verdict that follows from them."""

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
    figures: tuple[str, ...] = ()  # those that it touches, as paths in summary.json

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}" if self.remedy else self.message


def verdict(findings: Iterable[Finding]) -> Exit:
    return max((_EXITS[finding.severity] for finding in findings), default=Exit.OK)
