"""A server's twin, as twin.json has it, and what a summary says of a prediction. See docs/twin.md."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.errors import InputError
from orchestrator.scenario.schema import Scenario, TwinKeys
from orchestrator.store.folder import Folder
from orchestrator.store.upgrade import FORMAT_VERSION, read_upgraded
from workers.engine.counting import Counting
from workers.engine.scheduler import Costs
from workers.engine.settings import Settings
from workers.engine.wording import MODEL

TWIN, PROBES = "twin.json", "probes.parquet"
FIGURES = {  # of a check
    "requests_per_s": "requests/s",
    "ttft_ms.mean": "mean TTFT",
    "ttft_ms.p90": "TTFT p90",
    "tpot_ms.mean": "mean TPOT",
    "tpot_ms.p90": "TPOT p90",
    "e2e_ms.mean": "mean end-to-end time",
}


class Bound(Struct, frozen=True):
    value: int
    reached: bool = False  # or else the value is only a lower bound


class Model(Struct, frozen=True, kw_only=True):
    """What was fitted."""

    costs: Costs
    entry_ms: float = 0  # from a send to the engine, and from the engine back
    entry_token_ns: float = 0
    scheduling: Literal["mixed", "prefill_first"] = "mixed"
    admission: Literal["prompt", "answer"] = "prompt"
    late_steps: int = 1
    max_streams: Bound
    batch_tokens: Bound
    kv_tokens: Bound
    cache_tokens: Bound = Bound(0)
    block_tokens: int = 16

    def settings(self, keys: TwinKeys | None = None) -> Settings:
        keys, costs = keys or TwinKeys(), self.costs
        kv_tokens, cache = keys.kv_tokens or self.kv_tokens.value, self.cache_tokens
        # A cache that is the free part of the KV cache grows with it.
        cache_tokens = kv_tokens if cache.value >= self.kv_tokens.value else cache.value
        return Settings(
            step_ms=costs.step_ns / 1e6,
            decode_ms=costs.decode_ns / 1e6,
            context_ns=costs.context_ns,
            prefill_ms=costs.prefill_ns / 1e6,
            attention_ns=costs.attention_ns,
            chunk_ms=costs.chunk_ns / 1e6,
            bends=costs.bends,
            entry_ms=self.entry_ms,
            entry_token_ns=self.entry_token_ns,
            max_batch=keys.max_streams or self.max_streams.value,
            batch_tokens=keys.batch_tokens or self.batch_tokens.value,
            kv_tokens=kv_tokens,
            cache_tokens=cache_tokens if keys.cache_tokens is None else keys.cache_tokens,
            block_tokens=min(self.block_tokens, kv_tokens // 2),
            late_steps=self.late_steps,
            scheduling=self.scheduling,
            admission=self.admission,
            replicas=keys.replicas,
            routing=keys.routing,
            stands_for=(keys.part_of or keys.replicas) / keys.replicas,
            max_queue=10**9,
        )


class Extent(Struct, frozen=True):
    """The most that the fit has seen."""

    request_tokens: int  # of prompt and answer
    streams: int
    context_tokens: int  # of all streams together


class ModelError(Struct, frozen=True):
    """Half-widths of 95% intervals, as logarithms of ratios."""

    speed: float = 0  # of all costs together
    ttft: float = 0  # that is left once the speed is right
    tpot: float = 0
    covariance: list[list[float]] = []  # of the first five costs, in ns


class Compared(Struct, frozen=True):
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


class Check(Struct, frozen=True, kw_only=True):
    """Traffic that the fit had not seen."""

    name: str
    requests: int
    figures: dict[str, Compared]
    ttft_ms: list[Compared]  # some percentiles, to draw
    tpot_ms: list[Compared]


class Twin(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    start_ns: int
    took_s: float = 0
    scenario: Scenario  # of its calibration, with its secrets masked
    served: str | None = None  # the model's name
    engine: str | None = None  # as the server named itself
    simulated: bool = False  # its server was the simulator
    gpus: int | None = None
    context_tokens: int | None = None  # the most that the server takes in one request
    counting: Counting = Counting()
    tokens_a_chunk: float = 1  # of the server's streams; the twin sends each token alone
    model: Model
    probed: Extent
    error: ModelError = ModelError()
    checks: list[Check] = []
    problems: list[str] = []  # with any, it predicts nothing
    warnings: list[str] = []

    @property
    def sends_in_chunks(self) -> bool:
        """As with speculative decoding, or a stream interval."""
        return self.tokens_a_chunk > 1.3


class Confirmation(Struct, frozen=True):
    """The real run that would confirm a prediction."""

    command: str
    against: str  # what it must be sent to, in words


class Prediction(Struct, frozen=True, kw_only=True):
    """Intervals for a predicted run's figures, under the names that the summary gives those."""

    speed_error: float  # for this traffic, as `ModelError.speed`
    latency_ms: dict[str, dict[str, tuple[float, float]]]
    throughput: dict[str, tuple[float, float]]
    # By the twin's error alone: of each tenant and, under "", of all requests.
    attainment: dict[str, tuple[float, float]]
    confirm: Confirmation


def settings_of(twin: Twin, keys: TwinKeys | None = None) -> Settings:
    """For the simulator."""
    fields = {"counting": twin.counting, "model": twin.served or MODEL}
    context = {"context_tokens": twin.context_tokens} if twin.context_tokens else {}
    return replace(twin.model.settings(keys), **fields, **context)


def read_twin(folder: Folder) -> Twin:
    if not folder.has(TWIN):
        raise InputError(
            f"{folder} has no {TWIN}. Name the folder that `tokenstorm calibrate` wrote."
        )
    return read_upgraded(folder, TWIN, Twin)


def usable_twin(folder: Folder) -> Twin:
    if (twin := read_twin(folder)).problems:
        raise InputError(f"the twin in {folder} predicts nothing. {' '.join(twin.problems)}")
    return twin
