"""The summary: every figure of a run, as summary.json has it. docs/results.md describes each field."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct, structs

from orchestrator.errors import Exit, InputError
from orchestrator.findings import Finding
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import own_rates
from orchestrator.store.diagnosis import Diagnosis
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SUMMARY, CanaryCounts, StopReason, read_manifest
from orchestrator.store.twin import Confirmation, Prediction
from orchestrator.store.upgrade import read_upgraded
from orchestrator.store.verdict import SloReason, SloResult, Verdict
from workers.model.record import FAILURES, STATUSES, TOO_BUSY

T = TypeVar("T")
Interval = tuple[float, float]
PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99_9": 99.9, "max": 100}
COLUMNS = ("mean", *PERCENTILES)
SLO_REASONS: dict[SloReason, str] = {  # `slo.why` for each `slo.reason`
    "too_short": "the run is too short to tell",
    "queue_grew": "the queue was still growing",
    "rate_limit": "the run lived on a rate limit's burst allowance",
    "not_steady": "the load had not built up",
    "in_one_piece": "too many answers came in one piece, with no time between tokens to judge",
    "our_delay": "our own delay decides it",
    "twin_error": "the twin's own error decides it",
    "unfinished_run": "the run did not finish",
    "no_requests": "no request was judged",
    "key_refused": "the server refused our key",
    "unchecked_answers": "too many answers could not be checked",
}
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
    valid: bool = False
    reasons: list[str] = []
    warnings: list[str] = []
    client_limited: bool = False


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

    @property
    def failed(self) -> int:
        return sum(getattr(self, status) for status in FAILURES)


class Example(Struct, frozen=True):
    request_id: str
    check: str
    reason: str | None
    text: str


class AnswersAtLoad(Struct, frozen=True):
    streams: float  # that were open as they were sent, on average
    checked: int
    bad: int


class AnswersByLoad(Struct, frozen=True):
    """One tenant's answers, in two halves."""

    tenant: str
    low: AnswersAtLoad
    high: AnswersAtLoad


class Answers(Struct, frozen=True):
    """What the `ok` requests got. A count is null if the run did not take it."""

    empty: int | None = None
    filtered: int | None = None
    checked: int | None = None
    malformed: int | None = None
    wrong: int | None = None
    cut_off: int | None = None
    cut_at_length: int = 0  # those of `cut_off` that met a length of ours, and are no misses
    no_schema: int = 0
    unchecked: int | None = None  # left out of a sample
    presumed_bad: int = 0  # of those, going by the sample
    reasons: dict[str, int] = {}
    examples: list[Example] = []
    by_load: list[AnswersByLoad] = []

    @property
    def seen_bad(self) -> int:
        return (self.malformed or 0) + (self.wrong or 0) + (self.cut_off or 0) - self.cut_at_length

    @property
    def bad(self) -> int:
        return self.seen_bad + self.presumed_bad


class ErrorKind(Struct, frozen=True):
    status: str
    http_status: int | None
    count: int
    message: str


class Overload(Struct, frozen=True):
    shown_by: Literal["queue", "cap", "refusals"]  # "cap": waiting for load.concurrency
    offered_per_s: float | None
    sustained_per_s: float | None  # None if no request finished
    stage: int | None = None

    @property
    def queued(self) -> bool:
        return self.shown_by != "refusals"


MINUTE_S = 60  # for which a rate limit is taken to count, if it does not refill evenly


class RateLimit(Struct, frozen=True):
    """What a server lets through once any burst allowance is spent."""

    shown_by: Literal["refusals", "requests", "tokens"]  # the last two: by that limit's header
    requests_per_s: float
    tokens_per_s: float  # of their prompts and answers
    requests: int  # that it was measured on
    demand: float  # the load, as a multiple of it


class Throughput(Struct, frozen=True):
    offered_per_s: float | None = None
    requests_per_s: float | None = None
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    inputs_per_s: float | None = None  # texts to embed, and documents to rank


class Tokens(Struct, frozen=True):
    input: int | None
    output: int | None
    cached: int | None
    reasoning: int | None
    sources: dict[str, int]
    output_without_answer: int = 0  # the part of `output` that was in empty or filtered answers


class Level(Struct, Generic[T], frozen=True):
    mean: float | None
    max: T


class Streams(Struct, frozen=True):
    asked: int | None
    waiting: Level[int]
    decoding: Level[int]
    open: Level[int]


class SloFigures(Struct, frozen=True, kw_only=True):
    """The judge fills in `result`, `reason`, `why` and `requests_needed`.

    With a limit on `session_ms`, it counts sessions in place of requests.
    """

    attainment: float | None
    attainment_without_our_delay: float | None = None
    goodput_per_s: float | None
    result: SloResult = "inconclusive"
    reason: SloReason | None = None
    why: str | None = None
    interval: Interval | None
    interval_without_our_delay: Interval | None = None
    target: float
    limits: dict[str, float]
    judged: int
    judged_without_our_delay: int = 0
    one_piece_share: float | None = None  # of the answers: 8 tokens or more that came at once
    requests_needed: int | None = None
    burst: float | None = None
    misses: dict[str, int]
    sample_worth: float | None = None  # in requests, if only a sample of the answers was checked
    no_schema_share: float = 0
    is_steady: bool = False  # though a queue grew, this tenant's own delays did not

    @property
    def by_session(self) -> bool:
        return "session_ms" in self.limits

    @property
    def miss_share(self) -> float:
        """Misses that our own delay caused are left out."""
        return 1 - (self.attainment_without_our_delay or self.attainment or 0)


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
    judged: int = 0
    right: int = 0  # those of them with a right answer, however late
    bad: int = 0  # answers, with those presumed from a sample
    intervals_ms: Headline[Intervals] | None = None  # of a tenant


class Sessions(Struct, frozen=True):
    started: int
    finished: int  # counts only sessions with several steps
    failed: int
    duration_ms: Figures
    model_wait_ms: Figures
    cache_hit_share: float | None
    ideal_cache_hit_share: float | None


class ChainStep(Struct, frozen=True):
    duration_ms: Figures  # from when it was due, in the sessions that finished
    share: float | None  # of the time of those, and of the unfinished ones
    share_of_late: float | None  # the same, in those over the limit
    failed: int
    unfinished: int = 0


class ChainFigures(Struct, frozen=True, kw_only=True):
    started: int
    started_per_s: float | None
    finished: int
    failed: int
    duration_ms: Figures
    between_steps_ms: Figures  # our own delay
    steps: dict[str, ChainStep]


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


class Drift(Struct, frozen=True):
    """A latency that rose all through a run, though no queue grew."""

    metric: str
    percent: int
    first_ms: float  # in the first tenth of the requests
    last_ms: float


class Trend(Struct, frozen=True, omit_defaults=True):
    """How the server's queue and refusals went during one stage, or during a run without stages."""

    stage: int | None
    queue_growth_ms_per_s: float | None  # None unless it grew beyond chance
    waited_for_cap: bool  # requests waited longer for load.concurrency than for a first token
    keeps_refusing: bool
    offered_per_s: float | None
    sustained_per_s: float | None
    drift: Drift | None = None


class LateSends(Struct, frozen=True):
    count: int  # sent so late that it matters beside their own latency
    most_ms: float


class SlotTime(Struct, frozen=True):
    """Summed over the slots of load.concurrency. An idle slot was waiting for our client."""

    total_ms: float
    idle_ms: float
    idle_at_start_ms: float


class Schedule(Struct, frozen=True):
    """Of an open loop's `due` requests, `late` were sent over `allowed_ms` late, or never."""

    due: int
    late: int
    allowed_ms: float


class WorstClient(Struct, frozen=True):
    """The client that was behind with its work for longest."""

    client: int
    node: str
    node_clients: int
    cores: int | None
    cpu_share: float  # of a core, while it was behind


class LostClients(Struct, frozen=True):
    node: str
    cause: str
    count: int


class Steadiness(Struct, frozen=True):
    asked_per_s: float | None
    answer_s: float  # the mean, from the due time
    longest_s: float
    filled_share: float  # of the requests that the load keeps open, over the window
    sessions_share: float  # of the sessions that would be under way, at that pace
    speedup: float  # of the server, from the window's start to its end
    cold_s: float = 0  # for which every first token was far slower than later ones


class KeyRefusals(Struct, frozen=True):
    """Since the last request that the server took, it refused the key for `count` of those `sent`."""

    since_s: float
    count: int
    sent: int
    refused_before: int
    sent_before: int


class Asked(Struct, frozen=True):
    """How the scenario set the load, as far as a remedy must know."""

    has_rate: bool = False
    counted: bool = False  # by load.requests
    stages_s: float | None = None  # the length of load.stages
    trace_speedup: float | None = None  # if a trace's own times set the pace
    trace_scale: float | None = None
    trace_skipped: bool = False
    rates: dict[str, float] = {}  # by key, if any tenant has its own; then load.rate is here too


def asked_of(scenario: Scenario, *, steady: bool) -> Asked:
    load, rates = scenario.load, own_rates(scenario)
    if rates and (rest := load.rate or max((each.rate or 0 for each in load.stages), default=0)):
        rates["load.rate"] = rest
    speedup = None if steady or load.stages else load.speedup or 1
    stages_s = load.length_s if load.stages else None
    trace = speedup, load.scale, load.skip is not None
    return Asked(load.rate is not None, load.requests is not None, stages_s, *trace, rates)


class Observations(Struct, frozen=True, kw_only=True):
    """What the judge's checks read, beyond the figures."""

    length_s: float  # until the last request ended
    records: int
    records_written: int | None
    trends: list[Trend]
    late_sends: dict[str, LateSends]  # by each metric that counts from the due time
    slots: SlotTime
    schedule: Schedule | None
    worst_client: WorstClient | None
    lost_clients: list[LostClients]
    waited_for_plan_s: float  # the longest that one client had no request to send
    idle_canaries: CanaryCounts | None
    steadiness: Steadiness | None = None
    throttled: bool = False  # it refused requests that it had shown it could serve
    asked: Asked = Asked()
    key_refusals: KeyRefusals | None = None
    refused_after_delay: int = 0  # as too busy, of the requests that a stall of ours held up


class Summary(Struct, frozen=True, kw_only=True):
    """A field that is added needs a default, which the summaries written before it then have."""

    format_version: int
    run_id: str
    state: Literal[
        "complete",
        "interrupted",
        "cut_short",
        "target_died",
        "key_refused",
        "aborted",
        "incomplete",
    ]
    state_detail: str | None
    stop_reason: StopReason | None = None
    simulated: bool
    predicted: bool = False
    start_ns: int
    labels: dict[str, str]
    validity: Validity = Validity()
    requests: Requests
    failure_share: float | None
    held_back: int
    overdue: int = 0  # unfinished requests that were open for longer than any successful one took
    empty_answers: int | None = None
    answers: Answers = Answers()
    retries: int
    refusals: int = 0
    stale_key: int = 0  # failed requests whose key had expired before target.api_key_command's next
    errors: list[ErrorKind]
    latency_ms: Latencies
    doubt_ms: Latencies | None = None
    lower_bounds: bool
    intervals_ms: Headline[Intervals]
    requests_needed: dict[str, int]
    queue_growth_ms_per_s: float | None
    overload: Overload | None = None
    rate_limit: RateLimit | None = None
    warmup_s: float = 0
    window_s: float
    throughput: Throughput
    tokens: Tokens
    streams: Streams
    slo: SloFigures | None
    tenants: dict[str, SloFigures] = {}
    tenants_differ: bool = False  # in their SLOs, APIs or servers, so joint figures mean little
    chains: dict[str, ChainFigures] = {}
    sessions: Sessions | None = None
    canaries: Canaries | None = None
    events: list[EventFigures] = []
    groups: dict[str, dict[str, Group]]
    server: ServerFigures | None
    gpus: GpuFigures | None
    slowest: list[Slow]
    findings: list[Finding] = []
    observed: Observations | None = None
    verdict: Verdict = Verdict()
    diagnosis: Diagnosis | None = None  # `report` adds it to a summary that has none
    prediction: Prediction | None = None

    @property
    def exit_code(self) -> Exit:
        return self.verdict.exit_code

    @property
    def confirm(self) -> Confirmation | None:
        return self.prediction.confirm if self.prediction else None

    @property
    def answered(self) -> int:
        """The requests that succeeded with a real answer."""
        return self.requests.ok - (self.answers.empty or 0) - (self.answers.filtered or 0)

    @property
    def demanded(self) -> int:
        """The requests that the server was meant to answer."""
        return self.requests.recorded - self.requests.cancelled - self.stale_key + self.held_back

    @property
    def refused(self) -> int:
        """The requests that failed with an HTTP status that means "too busy"."""
        return sum(error.count for error in self.errors if error.http_status in TOO_BUSY)

    @property
    def refused_share(self) -> float:
        """Of the same requests as `failure_share`."""
        return self.refused / max(1, self.requests.failed + self.requests.ok)

    def found(self, *codes: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.code in codes]

    def as_interrupted(self) -> "Summary":
        """For a signal that came after the load had ended: the command exits, and the figures stand."""
        return structs.replace(
            self, verdict=structs.replace(self.verdict, exit_code=Exit.INTERRUPTED)
        )


def read_summary(folder: Folder) -> Summary:
    """As it is stored, which may be without a verdict. The reducer's `summary_of` always gives one."""
    try:
        return read_upgraded(folder, SUMMARY, Summary)
    except InputError:
        read_manifest(folder)  # which says so if a later release wrote the folder
        message = f"{SUMMARY} in {folder} is damaged; `tokenstorm report` rebuilds it."
        raise InputError(message) from None
