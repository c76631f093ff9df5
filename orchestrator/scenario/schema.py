"""Every scenario key, with its type, default and parser. docs/scenario.md explains them."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from orchestrator.scenario import values as v

APIS = ("chat", "completions", "responses", "messages", "tgi", "sglang", "embeddings")
ENGINES = ("vllm", "sglang", "llamacpp", "simulator", "command")
# (TTFT, TPOT) in ms, as MLPerf Inference v5.0 limits their 99th percentiles.
SLO_PRESETS = {
    "mlperf-llama2-70b": (2000, 200),
    "mlperf-llama2-70b-interactive": (450, 40),
    "mlperf-llama3.1-405b": (6000, 175),
    "mlperf-mixtral-8x7b": (2000, 200),
}


def key(default: Any, parser: v.Parser) -> Any:
    if isinstance(default, dict | list):
        return field(default_factory=lambda: deepcopy(default), metadata={"parser": parser})
    return field(default=default, metadata={"parser": parser})


def section(shape: type) -> Any:
    return field(default_factory=shape, metadata={"section": shape})


def sections(shape: type, container: type) -> Any:
    return field(default_factory=container, metadata={"section": shape, "container": container})


@dataclass
class Timeouts:
    connect: float = key(10.0, v.time(zero=False))
    first_token: float = key(600.0, v.time(zero=False))
    idle: float = key(120.0, v.time(zero=False))
    total: float = key(3600.0, v.time(zero=False))


@dataclass
class Target:
    url: Any = key(None, v.text_or_texts)
    api: str = key("chat", v.one_of(*APIS))
    model: str | None = key(None, v.text)
    api_key_env: str = key("OPENAI_API_KEY", v.text)
    headers: dict[str, str] = key({}, v.headers)
    extra_body: dict[str, Any] = key({}, v.mapping)
    stream: bool = key(True, v.boolean)
    n: int = key(1, v.number(1, 1024, whole=True))
    ignore_eos: bool | None = key(None, v.boolean)
    check: bool = key(True, v.boolean)
    keepalive: bool = key(True, v.boolean)
    group_by_header: str | None = key(None, v.text)
    ca_file: str | None = key(None, v.text)
    insecure: bool = key(False, v.boolean)
    max_response_mb: float = key(128.0, v.positive)
    timeouts: Timeouts = section(Timeouts)

    @property
    def urls(self) -> list[str]:
        return [] if self.url is None else v.texts(self.url)


@dataclass
class Tokenizer:
    name: str | None = key(None, v.text)
    mode: str = key("auto", v.one_of("auto", "hf", "mistral", "server", "none"))
    trust_remote_code: bool = key(False, v.boolean)


@dataclass
class Fields:
    prompt: str | None = key(None, v.text)
    system: str | None = key(None, v.text)
    messages: str | None = key(None, v.text)
    input_tokens: str | None = key(None, v.text)
    output_tokens: str | None = key(None, v.text)
    timestamp: str | None = key(None, v.text)


@dataclass
class Filter:
    min_input_tokens: int | None = key(None, v.count_or_zero)
    max_input_tokens: int | None = key(None, v.count)
    min_output_tokens: int | None = key(None, v.count_or_zero)
    max_output_tokens: int | None = key(None, v.count)
    max_total_tokens: int | None = key(None, v.count)


@dataclass
class Source:
    kind: str | None = key(None, v.one_of("random", "sonnet", "file", "trace"))
    path: str | None = key(None, v.text)
    input_tokens: Any = key(512, v.length)
    output_tokens: Any = key(None, v.length)
    prefix_tokens: int = key(0, v.count_or_zero)
    prefixes: int = key(1, v.count)
    turns: int | None = key(None, v.number(1, 1000, whole=True))
    shuffle: bool = key(True, v.boolean)
    cache_bust: bool | None = key(None, v.boolean)
    max_rows: int | None = key(None, v.count)
    template: str | None = key(None, v.text)
    block_tokens: int = key(512, v.count)
    fields: Fields = section(Fields)
    filter: Filter = section(Filter)

    @property
    def generated(self) -> bool:
        return self.kind in ("random", "sonnet") or self.path is None


@dataclass
class Tenant(Source):
    weight: float = key(1.0, v.positive)
    model: str | None = key(None, v.text)


@dataclass
class Dataset(Source):
    salt: str | None = key(None, v.text)
    mix: dict[str, Tenant] = sections(Tenant, dict)


@dataclass
class Stage:
    rate: float | None = key(None, v.number())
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
    rate: float | None = key(None, v.positive)
    arrivals: str = key("poisson", v.one_of("poisson", "gamma", "constant"))
    burstiness: float | None = key(None, v.number(0.001))
    concurrency: int | None = key(None, v.count)
    requests: int | None = key(None, v.count)
    duration: float | None = key(None, v.time(zero=False))
    warmup: float = key(0.0, v.time())
    drain: float = key(60.0, v.time())
    stages: list[Stage] = sections(Stage, list)
    think_time: float = key(0.0, v.time())
    speedup: float | None = key(None, v.positive)
    cancel: Cancel = section(Cancel)


@dataclass
class Slo:
    preset: str | None = key(None, v.one_of(*SLO_PRESETS))
    ttft_ms: float | None = key(None, v.positive)
    tpot_ms: float | None = key(None, v.positive)
    max_itl_ms: float | None = key(None, v.positive)
    e2e_ms: float | None = key(None, v.positive)
    attainment: float = key(0.99, v.number(0, 1, above=True))

    @property
    def limits(self) -> dict[str, float]:
        names = ("ttft_ms", "tpot_ms", "max_itl_ms", "e2e_ms")
        return {name: limit for name in names if (limit := getattr(self, name)) is not None}


@dataclass
class Cluster:
    address: str | None = key(None, v.text)
    clients: int | None = key(None, v.count)
    labels: dict[str, str] = key({}, v.text_mapping)
    wait: float | None = key(None, v.time())


@dataclass
class Serve:
    engine: str | None = key(None, v.one_of(*ENGINES))
    model: str | None = key(None, v.text)
    gpus: int | None = key(None, v.count_or_zero)
    replicas: int = key(1, v.count)
    accelerator: str | None = key(None, v.text)
    args: list[str] = key([], v.arguments)
    command: list[str] = key([], v.arguments)
    venv: str | None = key(None, v.text)
    env: dict[str, str] = key({}, v.text_mapping)
    health_path: str = key("/health", v.text)
    start_timeout: float = key(1800.0, v.time(zero=False))


@dataclass
class Telemetry:
    metrics_urls: list[str] = key([], v.texts)
    interval: float = key(1.0, v.time(zero=False))
    gpus: int | None = key(None, v.count)
    price_per_gpu_hour: float | None = key(None, v.positive)
    otlp_endpoint: str | None = key(None, v.text)
    trace_share: float | None = key(None, v.fraction)


@dataclass
class Sweep:
    grid: dict[str, Any] = key({}, v.mapping)
    variants: dict[str, Any] = key({}, v.mapping)
    repeats: int = key(1, v.count)
    search: bool = key(False, v.boolean)


@dataclass
class Search:
    over: str = key("rate", v.one_of("rate", "concurrency"))
    min: float | None = key(None, v.positive)
    max: float | None = key(None, v.positive)
    precision: float = key(0.03, v.number(0.001, 1))


@dataclass
class Output:
    dir: str | None = key(None, v.text)
    text: bool = key(False, v.boolean)
    labels: dict[str, str] = key({}, v.text_mapping)


@dataclass
class Scenario:
    target: Target = section(Target)
    tokenizer: Tokenizer = section(Tokenizer)
    dataset: Dataset = section(Dataset)
    load: Load = section(Load)
    slo: Slo = section(Slo)
    cluster: Cluster = section(Cluster)
    serve: Serve = section(Serve)
    telemetry: Telemetry = section(Telemetry)
    sweep: Sweep = section(Sweep)
    search: Search = section(Search)
    output: Output = section(Output)
    seed: int = key(0, v.number(0, 2**63, whole=True))
