"""What the driver gives a client: its orders for one run, and conversations from the plan."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from workers.corpus import Corpus, Passage

Json = dict[str, Any]
SIMULATOR = "tokenstorm-simulator"  # the Server header that marks results as simulated


class Endpoint(Struct, frozen=True):
    url: str
    label: str  # the URL with its secrets masked, for records and messages
    headers: dict[str, str] = {}
    proxy: str | None = None


class Limits(Struct, frozen=True):
    connect_s: float = 10
    first_token_s: float = 600
    idle_s: float = 120
    total_s: float = 3600
    response_bytes: int = 128 << 20


class Target(Struct, frozen=True):
    """Where requests go and what they say, as settled by the probe."""

    endpoints: list[Endpoint]
    api: str = "chat"
    stream: bool = True
    n: int = 1
    ignore_eos: bool | None = None  # None: on wherever a request has an output length
    include_usage: bool = True
    length_field: str = "max_tokens"
    extra_body: Json = {}
    keepalive: bool = True
    group_by_header: str | None = None
    ca_pem: str | None = None
    insecure: bool = False
    limits: Limits = Limits()
    secrets: list[str] = []


class Turn(Struct, array_like=True, omit_defaults=True):
    """One request. Its input is generated `passages`, a `prompt`, or chat `messages`."""

    passages: list[Passage] = []
    prompt: str | None = None
    messages: list[Json] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    body: Json | None = None  # further request fields from the dataset's row, such as tools
    cancel: bool = False


class Conversation(Struct, array_like=True):
    """Requests that follow one another on one client and one URL. Most have a single turn."""

    number: int
    first_index: int  # the request index of its first turn
    due_ns: int | None  # from the start of the run; None in a closed loop
    dataset: int
    turns: list[Turn]


class Dataset(Struct, frozen=True):
    name: str | None = None
    model: str | None = None
    corpus: Corpus | None = None


class Stage(Struct, frozen=True):
    """A span of the run in which the load moves in a straight line from `first` to `last`."""

    start_s: float
    end_s: float
    first: float
    last: float
    number: int | None = None  # its place in `load.stages`


def stage_at(stages: Sequence[Stage], elapsed_s: float) -> Stage:
    return stages[max(0, bisect_right(stages, elapsed_s, key=lambda stage: stage.start_s) - 1)]


def level_at(stages: Sequence[Stage], elapsed_s: float) -> float:
    stage = stage_at(stages, elapsed_s)
    if stage.first == stage.last:
        return stage.first
    progress = min(1.0, (elapsed_s - stage.start_s) / (stage.end_s - stage.start_s))
    return stage.first + (stage.last - stage.first) * progress


class Orders(Struct, frozen=True):
    run_id: str
    target: Target
    datasets: list[Dataset]
    client: int = 0
    clients: int = 1
    stages: list[Stage] = []  # of concurrency in a closed loop, of rate in an open one
    closed_loop: bool = False
    cap: int | None = None  # over all clients
    quota: int | None = None  # this client's measured requests in a counted closed loop
    warmup_s: float = 0
    stop_s: float | None = None  # when sending ends, from the start of the run
    drain_s: float = 60
    think_s: float = 0
    cancel_after_s: float | None = None
    cancel_after_chunks: int | None = None
    keep_text: bool = False
    trace_share: float = 0
