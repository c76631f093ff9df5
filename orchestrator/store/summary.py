"""The summary: every figure of a run, as summary.json has it. docs/results.md describes each field."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct, structs

from orchestrator.console import percent
from orchestrator.errors import Exit, InputError
from orchestrator.findings import Finding, verdict
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SUMMARY, State, StopReason, read_manifest
from orchestrator.store.upgrade import read_upgraded
from workers.model.record import STATUSES

T = TypeVar("T")
Interval = tuple[float, float]
PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99_9": 99.9, "max": 100}
COLUMNS = ("mean", *PERCENTILES)
OUR_DELAY = ("client_saturated", "client_starved")
METRIC_NAMES = {
    "ttft": "TTFT",
    "first_answer": "First answer token",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2e": "End to end",
    "ttft_from_due": "TTFT from due",
    "e2e_from_due": "End to end from due",
    "send_lag": "Send lag (ours)",
    "connect": "Connect",
}


class Figures(Struct, frozen=True):
    """With no samples they are null, not 0."""

    count: int
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    p99_9: float | None = None
    max: float | None = None


class Intervals(Struct, frozen=True):
    p50: Interval | None = None
    p90: Interval | None = None
    p99: Interval | None = None


class Headline(Struct, Generic[T], frozen=True):
    ttft: T
    tpot: T
    e2e: T
    ttft_from_due: T
    e2e_from_due: T


class Latencies(Headline[Figures], frozen=True):
    first_answer: Figures
    itl: Figures
    connect: Figures
    send_lag: Figures

    def figure(self, metric: str, column: str) -> float | None:
        found: float | None = getattr(getattr(self, metric), column)
        return found


class Validity(Struct, frozen=True):
    valid: bool
    reasons: list[str]
    warnings: list[str]
    client_limited: bool


class Requests(Struct, frozen=True):
    planned: int
    ok: int
    http_error: int
    stream_error: int
    truncated: int
    timeout: int
    connect_error: int
    client_error: int
    cancelled: int
    unfinished: int
    lost: int
    unsent: int

    @property
    def recorded(self) -> int:
        return sum(getattr(self, status) for status in STATUSES)


class ErrorKind(Struct, frozen=True):
    status: str
    http_status: int | None
    count: int
    message: str


class Overload(Struct, frozen=True):
    shown_by: Literal["queue", "cap", "refusals"]  # with "cap" the queue is for load.concurrency
    offered_per_s: float | None
    sustained_per_s: float | None  # None if no request finished
    stage: int | None = None


class Throughput(Struct, frozen=True):
    offered_per_s: float | None = None
    requests_per_s: float | None = None
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None


class Tokens(Struct, frozen=True):
    input: int | None
    output: int | None
    cached: int | None
    reasoning: int | None
    sources: dict[str, int]


class Level(Struct, Generic[T], frozen=True):
    mean: float | None
    max: T


class Streams(Struct, frozen=True):
    asked: int | None
    waiting: Level[int]
    decoding: Level[int]
    open: Level[int]


class SloFigures(Struct, frozen=True, kw_only=True):
    attainment: float | None
    attainment_without_our_delay: float | None = None
    goodput_per_s: float | None
    result: Literal["pass", "fail", "inconclusive"]
    why: str | None
    interval: Interval | None
    target: float
    limits: dict[str, float]
    judged: int
    requests_needed: int | None = None
    burst: float | None = None
    misses: dict[str, int]


class Group(Struct, frozen=True, kw_only=True):
    requests: int
    ok: int
    failed: int
    latency_ms: Headline[Figures]
    doubt_ms: Headline[Figures] | None = None
    throughput: Throughput
    attainment: float | None
    cache_hit_share: float | None = None
    ideal_cache_hit_share: float | None = None


class Sessions(Struct, frozen=True):
    started: int
    finished: int  # of those with several steps
    failed: int
    duration_ms: Figures
    model_wait_ms: Figures
    cache_hit_share: float | None
    ideal_cache_hit_share: float | None


class Canaries(Struct, frozen=True):
    sent: int
    answered: int
    wrong: int
    crossed: int  # answers that held another request's code, a canary's or not
    idle_sent: int
    idle_wrong: int


class EventFigures(Struct, frozen=True, kw_only=True):
    at_s: float
    action: str
    replica: int | None
    duration_s: float | None  # of a pause, or until an added replica was ready
    failed: int
    missed: int  # succeeded too slowly, or did not finish
    recovered_after_s: float | None
    recovered_by_s: float | None  # at the latest, since a fault can go unseen between requests
    error: str | None


class Speculation(Struct, frozen=True):
    acceptance_rate: float | None
    acceptance_length: float | None


class ReplicaFigures(Struct, frozen=True):
    role: str | None
    running: Level[float] | None
    waiting: Level[float] | None
    kv_cache_use: Level[float] | None
    prompt_tokens: float | None
    output_tokens: float | None
    prefix_cache_hit_share: float | None


class ServerFigures(Struct, frozen=True):
    running: Level[float] | None
    waiting: Level[float] | None
    kv_cache_use: Level[float] | None
    prompt_tokens: float | None
    uncached_prompt_tokens: float | None
    output_tokens: float | None
    preemptions: float | None
    prefix_cache_hit_share: float | None
    our_prompt_tokens: float
    our_output_tokens: float
    speculation: Speculation | None = None
    replicas: dict[str, ReplicaFigures] = {}  # if there are several
    imbalance: float | None = None  # the busiest one's tokens over the mean, within its pool


class GpuFigures(Struct, frozen=True):
    count: int
    sampled: int
    output_tokens_per_s_per_gpu: float | None
    utilization: Level[float] | None
    memory_bytes: Level[float] | None
    power_w: Level[float] | None
    joules_per_output_token: float | None
    cost_per_million_output_tokens: float | None
    input_tokens_per_s_per_prefill_gpu: float | None = None
    output_tokens_per_s_per_decode_gpu: float | None = None


class Slow(Struct, frozen=True):
    request_id: str
    trace_id: str | None
    e2e_from_due_ms: float


class Summary(Struct, frozen=True, kw_only=True):
    """A field that is added needs a default, which the summaries written before it then have."""

    format_version: int
    run_id: str
    state: State | Literal["incomplete"]
    state_detail: str | None
    stop_reason: StopReason | None = None
    simulated: bool
    start_ns: int
    labels: dict[str, str]
    validity: Validity
    requests: Requests
    failure_share: float | None
    held_back: int
    empty_answers: int | None = None
    retries: int
    refusals: int = 0
    errors: list[ErrorKind]
    latency_ms: Latencies
    doubt_ms: Latencies | None = None
    lower_bounds: bool
    intervals_ms: Headline[Intervals]
    requests_needed: dict[str, int]
    queue_growth_ms_per_s: float | None
    overload: Overload | None = None
    window_s: float
    throughput: Throughput
    tokens: Tokens
    streams: Streams
    slo: SloFigures | None
    sessions: Sessions | None = None
    canaries: Canaries | None = None
    events: list[EventFigures] = []
    groups: dict[str, dict[str, Group]]
    server: ServerFigures | None
    gpus: GpuFigures | None
    slowest: list[Slow]
    findings: list[Finding] = []

    @property
    def exit_code(self) -> Exit:
        return verdict(self.findings)

    @property
    def overloaded(self) -> bool:
        return self.overload is not None

    def found(self, *codes: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.code in codes]

    def invalid_for(self, figure: str) -> Finding | None:
        """What makes the run invalid for a figure. Our delay does so only for those it touches."""
        for finding in self.findings:
            touched = finding.code not in OUR_DELAY or {figure, "throughput"} & set(finding.figures)
            if finding.severity == "invalid" and touched:
                return finding
        return None

    def as_interrupted(self) -> "Summary":
        if self.found("interrupted"):
            return self
        finding = Finding("interrupted", "The run was interrupted.", None, "interrupted")
        return structs.replace(self, state="interrupted", findings=[*self.findings, finding])

    def concluded(self, findings: list[Finding]) -> "Summary":
        """With these findings, and those that say how the run ended."""
        requests, findings = self.requests, list(findings)
        excused = requests.cancelled + requests.client_error + requests.lost
        ended = requests.planned - requests.unsent - excused
        if self.state == "target_died":
            findings.append(Finding("target_died", self.state_detail or "", None, "failed"))
        # With every slot held by the warm-up, a whole run can pass with no request of its own.
        if not requests.ok and (ended or (self.state == "complete" and not excused)):
            findings.append(Finding("nothing_succeeded", "No request succeeded.", None, "failed"))
        if self.slo and self.slo.result == "fail":
            met, needed = percent(self.slo.attainment), percent(self.slo.target)
            message = f"{met} of requests met the SLO, and {needed} must."
            findings.append(Finding("slo_missed", message, None, "missed", ("slo",)))
        summary = structs.replace(self, findings=findings)
        return summary.as_interrupted() if self.state == "interrupted" else summary


def read_summary(folder: Folder) -> Summary:
    try:
        return read_upgraded(folder, SUMMARY, Summary)
    except InputError:
        read_manifest(folder)  # which says so if a later release wrote the folder
        message = f"{SUMMARY} in {folder} is damaged; `tokenstorm report` rebuilds it."
        raise InputError(message) from None
