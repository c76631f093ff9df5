"""Why a run was slow, as summary.json has it. docs/diagnosis.md says what each code means."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.console import number, one_line, percent

Code = Literal[
    "batch_full",
    "kv_full",
    "prefill_backlog",
    "prefill_interference",
    "long_prompts",
    "slow_decode",
    "cache_misses",
    "slow_backend",
    "stalls",
    "cold_start",
    "frontend",
    "rate_limit",
    "errors",
    "bad_answers",
    "clients",
    "unknown",
]
_FIGURES = {
    "attainment": ("attainment from", percent, ""),
    "ttft_p99_ms": ("TTFT p99 from", number, " ms"),
    "tpot_p99_ms": ("TPOT p99 from", number, " ms"),
    "requests_per_s": ("throughput from", number, " requests/s"),
}


class Changed(Struct, frozen=True):
    now: float
    then: float
    interval: tuple[float, float]  # for `then`


class Gain(Struct, frozen=True):
    """What a twin predicts of a remedy."""

    change: str
    figures: dict[str, Changed]

    def __str__(self) -> str:
        told = []
        for name, each in self.figures.items():
            title, form, unit = _FIGURES[name]
            low, high = map(form, each.interval)
            told.append(f"{title} {form(each.now)} to {form(each.then)}{unit} ({low} to {high})")
        return f"Predicted with {self.change}: {'; '.join(told)}."


class Cause(Struct, frozen=True):
    code: Code
    share: float  # of the requests explained
    evidence: str
    remedy: str
    rival: Code | None = None  # fits the evidence as well; it is listed too, with the same share
    gains: list[Gain] = []  # with a twin

    def __str__(self) -> str:
        return f"{self.evidence} {self.remedy}"


class TimeSpent(Struct, frozen=True):
    """The mean for a request that got a first token."""

    queue: float
    prefill: float
    others_prefill: float
    decoding: float
    stalls: float


class Speeds(Struct, frozen=True):
    """What the server's work cost, apart from any waiting. The gate compares these."""

    prompt_tokens: float  # of the mean prompt
    fresh_tokens: float  # those of them that were not cached
    read_ms: float  # for reading those
    entry_ms: float  # what any first token takes besides, with no queue
    told_apart: bool  # or else the split between those two is a guess
    token_ms: float | None  # between a stream's tokens while no prompt is read
    streams: float  # on one replica, on average
    token_ms_per_stream: float  # what one more stream adds to `token_ms`


class Diagnosis(Struct, frozen=True, kw_only=True):
    causes: list[Cause] = []
    explains: Literal["misses", "slow_requests"] | None = None  # None for a healthy run
    requests: int = 0  # how many of those there were
    examined_share: float = 1  # of the run's requests
    replicas: int | None = None  # None if the streams showed no steps
    time_ms: TimeSpent | None = None
    speeds: Speeds | None = None
    tenants: dict[str, list[Cause]] = {}  # of several, each that has causes of its own

    def shown_causes(self) -> list[Cause]:
        """Each tenant's, with its name. A twin's gains are for the run's own, which then stand."""
        if not self.tenants or any(cause.gains for cause in self.causes):
            return self.causes
        return [
            replace(cause, evidence=f"For {one_line(name, 60)}: {cause.evidence}")
            for name, causes in self.tenants.items()
            for cause in causes
        ]
