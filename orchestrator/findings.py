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
# Warnings that a point's result gives in words, and those that leave its figures' meaning as it is.
_IN_THE_RESULT = {"overloaded", "refusals_within_slo", "tenant_missed_slo", "unfinished"}
_IN_THE_RESULT |= {"ended_early", "answers_empty", "answers_filtered"}
_INCIDENTAL = {"dataset_reused", "shared_machine", "python_transport", "no_kernel_times"}
_INCIDENTAL |= {"clock_stepped", "figures_in_doubt", "telemetry", "itl_of_tokens"}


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


def caveats(findings: Iterable[Finding]) -> dict[str, Finding]:
    """The warnings that change what a point's figures mean, by their codes."""
    return {
        finding.code: finding
        for finding in findings
        if finding.severity == "warning" and finding.code not in _IN_THE_RESULT | _INCIDENTAL
    }
