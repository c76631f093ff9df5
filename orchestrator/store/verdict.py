"""A run's verdict, in codes. judge/ decides it, and docs/results.md says what each code means."""

from typing import Literal

from msgspec import Struct

from orchestrator.errors import Exit
from orchestrator.scenario.schema import LIMIT_NAMES

Ending = Literal[
    "complete",
    "clearly_failed",  # a search stopped it, since it could no longer pass
    "out_of_time",  # a search stopped it, since search.budget was spent
    "outdone",  # a tuning stopped it, since another setting serves far more
    "interrupted",
    "target_died",
    "key_refused",
    "aborted",
    "incomplete",
]
SloResult = Literal["pass", "fail", "inconclusive"]
SloReason = Literal[
    "too_short",
    "queue_grew",
    "rate_limit",
    "not_steady",
    "in_one_piece",
    "our_delay",
    "twin_error",
    "unfinished_run",
    "no_requests",
    "key_refused",
    "unchecked_answers",
]
AnswersResult = Literal["right", "wrong", "bad", "unjudged", "unchecked"]
ServerResult = Literal["kept_up", "queue_grew", "refused", "refused_within_slo"]
Recovery = Literal["unharmed", "recovered", "not_recovered"]
LoadResult = Literal["met", "missed", "unknown"]
Limit = Literal[
    # Why a load was missed. The first five are keys of the scenario's `slo`.
    "ttft_ms",
    "tpot_ms",
    "e2e_ms",
    "max_itl_ms",
    "session_ms",
    "throughput",
    "rate_limit",
    "errors",
    "rejected_requests",
    "empty_answers",
    "filtered_answers",
    "bad_answers",
    "wrong_answers",
    "target_died",
    # Why it is unknown whether the load was met.
    "client_saturated",
    "client_starved",
    "client_errors",
    "invalid",
    "key_refused",
    "ended_early",
    "no_requests",
    "not_steady",
    # What kept a load that was met from being higher.
    "concurrency",
    "offered_load",
]
CLIENT_LIMITS = ("client_saturated", "client_starved", "client_errors")


class SloVerdict(Struct, frozen=True):
    result: SloResult
    reason: SloReason | None = None  # why it is inconclusive


class Verdict(Struct, frozen=True, kw_only=True):
    """The defaults are those of a run that has not been judged, and vouch for nothing."""

    exit_code: Exit = Exit.BUG
    ending: Ending = "incomplete"
    valid: bool = False  # no fault of ours changed what the run says
    usable: Literal["all", "some", "none"] = "none"  # of its figures
    in_doubt: tuple[str, ...] = ()  # paths in summary.json that our own delay could have moved
    slo: SloVerdict | None = None  # over all requests
    tenants: dict[str, SloVerdict] = {}
    answers: AnswersResult = "unchecked"
    server: ServerResult = "kept_up"
    recovery: Recovery | None = None  # from the scenario's events
    load: LoadResult = "unknown"  # what a sweep, a search and the gate go by
    limited_by: Limit = "invalid"
    limited_tenant: str | None = None  # of several, the one that was furthest past its SLO

    def can_use(self, path: str) -> bool:
        """`path` is "slo", "throughput", or a latency like "latency_ms.ttft.p99"."""
        return self.usable != "none" and path not in self.in_doubt

    @property
    def overloaded(self) -> bool:
        return self.server in ("queue_grew", "refused")

    @property
    def is_steady(self) -> bool:
        """Whether the server could go on like this: it met the load, or missed only a latency limit."""
        return self.load == "met" or (self.limited_by in LIMIT_NAMES and not self.overloaded)
