"""Every scenario key, with its type, default and parser. docs/scenario.md explains them."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from orchestrator.scenario import values as v
from workers.dialects import DIALECTS
from workers.engine.routing import ROUTINGS

ENGINES = ("vllm", "sglang", "llamacpp", "simulator", "command")
USUAL_KEY_ENV = "OPENAI_API_KEY"
MOST_REQUESTS, MOST_SCALE, MOST_REPLICAS = 10**9, 100_000, 100_000
TIME_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60, "h": 3600, "days": 86_400}
LIMIT_NAMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "max_itl_ms": "longest ITL"}
LIMIT_NAMES |= {"e2e_ms": "end to end", "session_ms": "session time"}
# (TTFT, TPOT) in ms, as MLPerf Inference's LoadGen 6.0 limits their 99th percentiles.
SLO_PRESETS = {
    "mlperf-llama2-70b": (2000, 200),
    "mlperf-llama2-70b-interactive": (450, 40),
    "mlperf-llama3.1-405b": (6000, 175),
    "mlperf-llama3.1-405b-interactive": (4500, 80),
    "mlperf-llama3.1-8b": (2000, 100),
    "mlperf-llama3.1-8b-interactive": (500, 30),
    "mlperf-mixtral-8x7b": (2000, 200),
    "mlperf-deepseek-r1": (2000, 80),
    "mlperf-deepseek-r1-interactive": (1500, 15),
    "mlperf-gpt-oss-120b": (3000, 80),
    "mlperf-gpt-oss-120b-interactive": (2000, 15),
}


def key(default: Any, parser: v.Parser) -> Any:
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata={"parser": parser})
    return field(default=default, metadata={"parser": parser})


def section(shape: type) -> Any:
    return field(default_factory=shape, metadata={"section": shape})


def optional_section(shape: type) -> Any:
    return field(default=None, metadata={"section": shape})


def sections(shape: type, container: type) -> Any:
    return field(default_factory=container, metadata={"section": shape, "container": container})


@dataclass
class Timeouts:
    connect: float = key(10.0, v.time(zero=False))
    first_token: float = key(600.0, v.time(zero=False))
    idle: float = key(120.0, v.time(zero=False))
    total: float = key(3600.0, v.time(zero=False))


@dataclass
class TargetKeys:
    url: Any = key(None, v.text_or_texts)
    api: str = key("chat", v.one_of(*DIALECTS))
    model: str | None = key(None, v.text)
    api_key_env: str | None = key(None, v.text)
    api_key_command: list[str] = key([], v.arguments)
    api_key_refresh: float = key(120.0, v.time(zero=False))
    headers: dict[str, str] = key({}, v.headers)
    extra_body: dict[str, Any] = key({}, v.mapping)
    stream: bool = key(True, v.boolean)
    n: int = key(1, v.number(1, 1024, whole=True))
    ignore_eos: bool | None = key(None, v.boolean)
    length_field: str = key("max_tokens", v.one_of("max_tokens", "max_completion_tokens"))
    min_tokens: bool = key(False, v.boolean)
    session_header: list[str] = key(["X-Session-Id"], v.header_names)
    max_context: int | None = key(None, v.count)
    check: bool = key(True, v.boolean)
    reset_cache: bool = key(False, v.boolean)
    keepalive: bool = key(True, v.boolean)
    group_by_header: str | None = key(None, v.text)
    ca_file: str | None = key(None, v.text)
    cert_file: str | None = key(None, v.text)
    key_file: str | None = key(None, v.text)
    insecure: bool = key(False, v.boolean)
    max_response_mb: float = key(128.0, v.positive)
    timeouts: Timeouts = section(Timeouts)

    @property
    def urls(self) -> list[str]:
        return [] if self.url is None else v.texts(self.url)


@dataclass
class TokenizerKeys:
    name: str | None = key(None, v.text)
    mode: str = key("auto", v.one_of("auto", "hf", "mistral", "server", "none"))
    trust_remote_code: bool = key(False, v.boolean)


@dataclass
class Fields:
    rows: str | None = key(None, v.text)
    prompt: Any = key(None, v.text_or_texts)
    context: Any = key(None, v.text_or_texts)
    system: str | None = key(None, v.text)
    messages: Any = key(None, v.text_or_texts)
    history: str | None = key(None, v.text)
    role: str | None = key(None, v.text)
    request: str | None = key(None, v.text)
    tools: str | None = key(None, v.text)
    documents: str | None = key(None, v.text)
    image: str | None = key(None, v.text)
    audio: str | None = key(None, v.text)
    token_ids: str | None = key(None, v.text)
    hash_ids: str | None = key(None, v.text)
    input_tokens: Any = key(None, v.text_or_texts)
    prefix_tokens: str | None = key(None, v.text)
    output_tokens: Any = key(None, v.text_or_texts)
    answer: str | None = key(None, v.text)
    timestamp: str | None = key(None, v.text)
    gap: str | None = key(None, v.text)
    end: str | None = key(None, v.text)
    duration: str | None = key(None, v.text)
    delay: str | None = key(None, v.text)
    session: str | None = key(None, v.text)
    parent: str | None = key(None, v.text)
    turn: str | None = key(None, v.text)
    status: str | None = key(None, v.text)
    cached: str | None = key(None, v.text)
    model: str | None = key(None, v.text)
    id: str | None = key(None, v.text)


@dataclass
class Filter:
    min_input_tokens: int | None = key(None, v.count_or_zero)
    max_input_tokens: int | None = key(None, v.count)
    min_output_tokens: int | None = key(None, v.count_or_zero)
    max_output_tokens: int | None = key(None, v.count)
    max_total_tokens: int | None = key(None, v.count)
    where: dict[str, str] = key({}, v.text_mapping)


@dataclass
class Agent:
    """These defaults, and AGENT_LENGTHS, are fitted to recorded sessions (docs/workloads.md)."""

    steps: Any = key({"mean": 10, "std": 3.5, "min": 2, "max": 1000}, partial(v.length, limit=1000))
    tool_time: float = key(14.0, v.time())
    subagents: float = key(0.8, v.number(0, limit=20))
    max_context: int = key(128_000, v.count)


AGENT_LENGTHS = {
    "prefix_tokens": 14_500,
    "input_tokens": {"mean": 3500, "std": 6500, "distribution": "lognormal", "max": 45_000},
    "output_tokens": {"mean": 520, "std": 880, "distribution": "lognormal", "max": 5000},
}


@dataclass
class Images:
    count: int | None = key(None, v.count_up_to(256, 0))
    width: int | None = key(None, v.pixels)
    height: int | None = key(None, v.pixels)
    sizes: dict[str, float] = key({}, v.image_sizes)
    repeat_share: float = key(0.0, v.fraction)


@dataclass
class Audio:
    count: int | None = key(None, v.count_up_to(64, 0))
    seconds: float | None = key(None, v.time(zero=False))
    repeat_share: float = key(0.0, v.fraction)


@dataclass
class Source:
    kind: str | None = key(None, v.one_of("random", "sonnet", "agent", "file", "trace"))
    path: str | None = key(None, v.text)
    source: str | None = key(None, v.text)
    subset: str | None = key(None, v.text)
    split: str | None = key(None, v.text)
    encoding: str | None = key(None, v.encoding)
    input_tokens: Any = key(512, v.prompt_length)
    output_tokens: Any = key(None, v.length)
    prefix_tokens: int = key(0, v.count_or_zero)
    prefixes: int = key(1, v.count)
    turns: int | None = key(None, v.number(1, 1000, whole=True))
    shuffle: bool = key(True, v.boolean)
    order: str | None = key(None, v.one_of("llm-load-test"))
    cache_bust: bool | None = key(None, v.boolean)
    max_rows: int | None = key(None, v.count)
    template: str | None = key(None, v.text)
    block_tokens: int | None = key(None, v.count)
    time_unit: str | None = key(None, v.one_of(*TIME_UNITS))
    turn_lengths: str | None = key(None, v.one_of("whole", "new"))
    too_long: str | None = key(None, v.one_of("skip", "truncate", "send"))
    bad_rows: str = key("refuse", v.one_of("refuse", "skip"))
    documents: int = key(10, v.count_up_to(10_000))
    batch: int = key(1, v.count_up_to(10_000))
    validate: bool = key(True, v.boolean)
    check: str | None = key(None, v.text)
    agent: Agent = section(Agent)
    images: Images = section(Images)
    audio: Audio = section(Audio)
    fields: Fields = section(Fields)
    filter: Filter = section(Filter)

    @property
    def generated(self) -> bool:
        return self.kind in ("random", "sonnet", "agent") or not (self.path or self.source)


@dataclass
class Slo:
    preset: str | None = key(None, v.one_of(*SLO_PRESETS))
    ttft_ms: float | None = key(None, v.positive)
    tpot_ms: float | None = key(None, v.positive)
    max_itl_ms: float | None = key(None, v.positive)
    e2e_ms: float | None = key(None, v.positive)
    session_ms: float | None = key(None, v.positive)
    attainment: float = key(0.99, v.number(0, 1, above=True))

    @property
    def limits(self) -> dict[str, float]:
        """On each request."""
        given = {name: getattr(self, name) for name in LIMIT_NAMES if name != "session_ms"}
        return {name: limit for name, limit in given.items() if limit is not None}


@dataclass
class Tenant(Source):
    weight: float = key(1.0, v.positive)
    rate: float | None = key(None, v.rate)
    slo: Slo | None = optional_section(Slo)
    model: str | None = key(None, v.text)
    api: str | None = key(None, v.one_of(*DIALECTS))
    url: Any = key(None, v.text_or_texts)
    api_key_env: str | None = key(None, v.text)
    api_key_command: list[str] = key([], v.arguments)
    headers: dict[str, str] = key({}, v.headers)
    extra_body: dict[str, Any] = key({}, v.mapping)
    stream: bool | None = key(None, v.boolean)
    prompt: str | None = key(None, v.text)

    @property
    def urls(self) -> list[str]:
        return [] if self.url is None else v.texts(self.url)


@dataclass
class Chain:
    steps: list[str] = key([], v.names)
    weight: float = key(1.0, v.positive)
    rate: float | None = key(None, v.rate)
    slo: Slo | None = optional_section(Slo)


@dataclass
class DatasetKeys(Source):
    salt: str | None = key(None, v.text)
    mix: dict[str, Tenant] = sections(Tenant, dict)
    chains: dict[str, Chain] = sections(Chain, dict)

    def chain_of(self, entry: str) -> str | None:
        return next((name for name, chain in self.chains.items() if entry in chain.steps), None)

    @property
    def sources(self) -> dict[str, Source]:
        return {**self.mix} or {"": self}


@dataclass
class StageKeys:
    rate: float | None = key(None, v.number(limit=v.MOST_RATE))
    concurrency: int | None = key(None, v.count_or_zero)
    duration: float | None = key(None, v.time(zero=False))
    ramp: Any = key(False, v.ramp)


@dataclass
class Cancel:
    fraction: float = key(0.0, v.fraction)
    after: float | None = key(None, v.time())
    after_chunks: int | None = key(None, v.count_or_zero)


@dataclass
class Load:
    rate: float | None = key(None, v.rate)
    arrivals: str = key("poisson", v.one_of("poisson", "gamma", "constant"))
    burstiness: float | None = key(None, v.number(0.001))
    concurrency: int | None = key(None, v.count)
    requests: int | None = key(None, v.count_up_to(MOST_REQUESTS))
    duration: float | None = key(None, v.time(zero=False))
    warmup: float = key(0.0, v.time())
    drain: float | None = key(None, v.time())
    start: str = key("steady", v.one_of("steady", "cold"))
    answer_time: float | None = key(None, v.time(zero=False))
    stages: list[StageKeys] = sections(StageKeys, list)
    think_time: float = key(0.0, v.time())
    speedup: float | None = key(None, v.positive)
    scale: float | None = key(None, v.number(0, above=True, limit=MOST_SCALE))
    skip: float | None = key(None, v.time())
    max_pause: float | None = key(None, v.time())
    retries: int = key(0, v.count_up_to(100, 0))
    canaries: float = key(0.0, v.fraction)
    cancel: Cancel = section(Cancel)

    @property
    def length_s(self) -> float | None:
        """How long the load lasts after the warm-up, if the stages or a duration say."""
        return sum(stage.duration or 0 for stage in self.stages) or self.duration

    @property
    def replay_key(self) -> str | None:
        """A key that is set, and has a meaning only for a trace on its own times."""
        return "load.scale" if self.scale else None if self.skip is None else "load.skip"


def limits_text(limits: dict[str, float]) -> str:
    return " and ".join(f"{LIMIT_NAMES[name]} ≤ {limit:,g} ms" for name, limit in limits.items())


@dataclass
class Cluster:
    address: str | None = key(None, v.text)
    clients: int | None = key(None, v.count_up_to(10_000))
    labels: dict[str, str] = key({}, v.text_mapping)
    wait: float | None = key(None, v.time())
    transport: str = key("auto", v.one_of("auto", "compiled", "python"))


@dataclass
class Router:
    kind: str | None = key(None, v.one_of("vllm", "sglang"))
    policy: str | None = key(None, v.text)
    args: list[str] = key([], v.arguments)


@dataclass
class PoolKeys:
    replicas: int | None = key(None, v.count_up_to(10_000))
    gpus: int | None = key(None, v.count_up_to(1024, 0))
    nodes: int | None = key(None, v.count_up_to(128))
    args: list[str] = key([], v.arguments)
    flags: dict[str, Any] = key({}, v.flags)


@dataclass
class Serve:
    engine: str | None = key(None, v.one_of(*ENGINES))
    model: str | None = key(None, v.text)
    gpus: int | None = key(None, v.count_up_to(1024, 0))
    replicas: int = key(1, v.count_up_to(10_000))
    nodes: int = key(1, v.count_up_to(128))
    router: Router = section(Router)
    prefill: PoolKeys = section(PoolKeys)
    decode: PoolKeys = section(PoolKeys)
    accelerator: str | None = key(None, v.text)
    args: list[str] = key([], v.arguments)
    flags: dict[str, Any] = key({}, v.flags)
    command: list[str] = key([], v.arguments)
    venv: str | None = key(None, v.text)
    env: dict[str, str] = key({}, v.text_mapping)
    health_path: str = key("/health", v.text)
    start_timeout: float = key(1800.0, v.time(zero=False))
    check: bool = key(True, v.boolean)

    @property
    def split(self) -> bool:
        return self.prefill != PoolKeys() or self.decode != PoolKeys()

    @property
    def routed(self) -> bool:
        return self.split or self.router != Router()

    @property
    def router_kind(self) -> str | None:
        if not self.routed:
            return None
        return self.router.kind or ("sglang" if self.engine == "sglang" else "vllm")

    @property
    def roles(self) -> list[str | None]:
        """Each replica's role, by its number: prefill, decode, or None for both."""
        if not self.split:
            return [None] * self.replicas
        return [
            *["prefill"] * (self.prefill.replicas or 1),
            *["decode"] * (self.decode.replicas or 1),
        ]


@dataclass
class Event:
    at: float | None = key(None, v.time())
    action: str | None = key(None, v.one_of("pause", "kill", "add", "http"))
    replica: int | None = key(None, v.count_or_zero)
    duration: float | None = key(None, v.time(zero=False))
    url: str | None = key(None, v.text)
    method: str = key("post", v.one_of("post", "get", "put", "delete", "patch"))
    body: dict[str, Any] = key({}, v.mapping)


@dataclass
class Telemetry:
    metrics_urls: list[str] = key([], v.texts)
    interval: float = key(1.0, v.time(zero=False))
    gpus: int | None = key(None, v.count)
    price_per_gpu_hour: float | None = key(None, v.positive)
    otlp_endpoint: str | None = key(None, v.text)
    trace_share: float | None = key(None, v.fraction)
    profile: bool = key(False, v.boolean)
    listen: str | None = key(None, v.listening_address)


@dataclass
class Sweep:
    grid: dict[str, Any] = key({}, v.mapping)
    variants: dict[str, Any] = key({}, v.mapping)
    repeats: int = key(1, v.count)
    search: bool = key(False, v.boolean)
    budget: float | None = key(None, v.time(zero=False))


@dataclass
class Search:
    over: str = key("rate", v.one_of("rate", "concurrency", "scale", "replicas"))
    tenant: str | None = key(None, v.text)
    min: float | None = key(None, v.rate)
    max: float | None = key(None, v.positive)
    precision: float = key(0.03, v.number(0.001, 1))
    budget: float | None = key(None, v.time(zero=False))
    demand: Any = key(None, v.demand)
    spare: int = key(0, v.count_up_to(10_000, 0))


@dataclass
class TwinKeys:
    path: str | None = key(None, v.text)
    replicas: int = key(1, v.count_up_to(4096))
    part_of: int | None = key(None, v.count_up_to(MOST_REPLICAS))
    routing: str = key("round_robin", v.one_of(*ROUTINGS))
    max_streams: int | None = key(None, v.count)
    batch_tokens: int | None = key(None, v.count)
    kv_tokens: int | None = key(None, v.number(128, whole=True, limit=v.MOST_COUNT))
    cache_tokens: int | None = key(None, v.count_or_zero)


@dataclass
class Calibrate:
    budget: float = key(240.0, v.time(zero=False))
    runs: list[str] = key([], v.texts)


@dataclass
class Output:
    dir: str | None = key(None, v.text)
    text: bool = key(False, v.boolean)
    labels: dict[str, str] = key({}, v.text_mapping)


@dataclass
class Scenario:
    target: TargetKeys = section(TargetKeys)
    tokenizer: TokenizerKeys = section(TokenizerKeys)
    dataset: DatasetKeys = section(DatasetKeys)
    load: Load = section(Load)
    slo: Slo = section(Slo)
    cluster: Cluster = section(Cluster)
    serve: Serve = section(Serve)
    events: list[Event] = sections(Event, list)
    telemetry: Telemetry = section(Telemetry)
    sweep: Sweep = section(Sweep)
    search: Search = section(Search)
    twin: TwinKeys = section(TwinKeys)
    calibrate: Calibrate = section(Calibrate)
    output: Output = section(Output)
    seed: int = key(0, v.number(0, 2**63, whole=True))

    @property
    def predicts(self) -> bool:
        """Whether a twin takes the load, and no server."""
        return bool(self.twin.path) and not (self.target.urls or self.serve.engine)
