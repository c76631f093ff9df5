"""Failures that are no matter of load: the server refused our key, or the requests themselves."""

from collections.abc import Iterator

from orchestrator.console import counted
from orchestrator.findings import Finding
from orchestrator.store.summary import KeyRefusals, Summary
from workers.model.refusals import rejects_request

_FEWEST_IN_A_ROW, _CHANCE = 3, 0.001
_MOST_STALE = 0.2


def is_lasting(found: KeyRefusals) -> bool:
    """Whether the refusals are too many in a row to be stray ones, like any that came before."""
    if found.count <= found.sent / 2:  # the others may only be slow to get their answers
        return False
    stray_share = (found.refused_before + 1) / (found.sent_before + 2)
    unlikely = found.count >= _FEWEST_IN_A_ROW and stray_share**found.count < _CHANCE
    return unlikely or not found.sent_before


def is_key_refused(summary: Summary) -> bool:
    found = summary.observed and summary.observed.key_refusals
    return summary.state == "key_refused" or bool(found and is_lasting(found))


def are_mostly_rejections(summary: Summary) -> bool:
    return _rejected(summary) > summary.requests.failed / 2


def _rejected(summary: Summary) -> int:
    return sum(e.count for e in summary.errors if rejects_request(e.http_status, e.message))


def refusal_findings(summary: Summary) -> Iterator[Finding]:
    if is_key_refused(summary):
        told = "The server refused our key."
        if summary.observed and (found := summary.observed.key_refusals):
            refused = counted(found.count, "request")
            told = f"The server refused our key from the first request on, for {refused}."
            if found.sent_before:
                when = f"{found.since_s:.1f} s into the run"
                told = f"The key stopped working {when}: the server refused it for {refused} since."
        message = f"{told} So the run says nothing about the load."
        remedy = "Use a key that lasts for the whole run, or renew it with target.api_key_command."
        if summary.stale_key:
            failed = summary.found("key_command_failed")
            remedy = (
                failed[0].message if failed else "target.api_key_command gave no key that it takes."
            )
        yield Finding("key_refused", message, remedy, "failed")
        return
    if summary.stale_key:
        many = summary.stale_key > _MOST_STALE * summary.requests.recorded
        yield Finding(
            "key_renewed_late",
            f"The key expired before it was renewed, so the server refused "
            f"{counted(summary.stale_key, 'request')}. "
            + (
                "That left the load far lighter than was asked for."
                if many
                else "They do not count toward any SLO."
            ),
            "Set target.api_key_refresh to less than half of a key's life.",
            "invalid" if many else "warning",
            ("failure_share", "throughput"),
        )
    if are_mostly_rejections(summary):
        yield Finding(
            "rejected_requests",
            f"The server rejected {counted(_rejected(summary), 'request')} as invalid, too large or "
            "for an unknown model. Less load would not change that.",
            "Its error message says what to change in the dataset or the target.",
            figures=("failure_share", "slo"),
        )
