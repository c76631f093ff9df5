"""Everything that can be set about a simulated server. Most fields are flags of `simulate`."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from typing import NoReturn

from msgspec import Struct

from workers.engine.counting import Counting
from workers.engine.routing import ROUTINGS
from workers.engine.scheduler import Costs, Limits
from workers.engine.wording import MODEL

_MOST = 10**9


class Settings(Struct, frozen=True, kw_only=True):
    step_ms: float = 10.0
    decode_ms: float = 0.15
    context_ns: float = 0.0
    prefill_ms: float = 0.03
    attention_ns: float = 0.0
    chunk_ms: float = 0.0
    entry_ms: float = 0.0
    entry_token_ns: float = 0.0

    max_batch: int = 64
    batch_tokens: int = 8192
    kv_tokens: int = _MOST
    cache_tokens: int = 500_000
    block_tokens: int = 16
    late_steps: int = 1
    scheduling: str = "mixed"
    admission: str = "prompt"

    replicas: int = 1
    routing: str = "round_robin"
    max_queue: int = 10_000
    quota_requests: float = 0.0
    quota_tokens: float = 0.0
    quota_burst_s: float = 1.0

    stall_ms: float = 0.0
    stall_every_s: float = 10.0
    cold_s: float = 0.0
    cold_factor: float = 5.0
    die_after_s: float = 0.0
    restart_after_s: float = 0.0
    corrupt: float = 0.0
    swap: float = 0.0
    spoil: float = 0.0
    spoil_from: int = 0
    seed: int = 0

    # Only a twin sets these:
    bends: tuple[tuple[int, float], ...] = ()  # as in `Costs`
    counting: Counting | None = None  # with none, a word is a token
    context_tokens: int = 10**7  # which bounds the memory that one request can ask for
    model: str = MODEL
    stands_for: float = 1  # how many replicas of a larger fleet each one here stands for

    def __post_init__(self) -> None:
        if self.kv_tokens < 2 * self.block_tokens:
            raise ValueError(f"--kv-tokens must hold two blocks, which is {2 * self.block_tokens}")
        if self.restart_after_s and not self.die_after_s:
            raise ValueError("--restart-after-s needs --die-after-s")

    def costs(self, factor: float = 1) -> Costs:
        step, decode, prefill = self.step_ms * 1e6, self.decode_ms * 1e6, self.prefill_ms * 1e6
        each_ns = step, decode, self.context_ns, prefill, self.attention_ns
        step, decode, context, prefill, attention = (factor * cost_ns for cost_ns in each_ns)
        bends = tuple((tokens, factor * cost_ns) for tokens, cost_ns in self.bends)
        return Costs(step, decode, context, prefill, attention, factor * self.chunk_ms * 1e6, bends)

    def entry_ns(self, prompt_tokens: int) -> int:
        return round(self.entry_ms * 1e6 + self.entry_token_ns * prompt_tokens)

    def limits(self) -> Limits:
        sizes = self.max_batch, self.batch_tokens, self.kv_tokens, self.cache_tokens
        prefill_first, reserves = self.scheduling == "prefill_first", self.admission == "answer"
        return Limits(*sizes, self.block_tokens, self.late_steps, prefill_first, reserves)


_HELP = {
    "step_ms": "the fixed cost of a step",
    "decode_ms": "added for each sequence in the batch",
    "context_ns": "added for each token of context that the decoding sequences hold",
    "prefill_ms": "added for each prompt token",
    "attention_ns": "added for each pair of a prompt token and a token that it attends to",
    "chunk_ms": "added for each prompt of which the step reads any part",
    "entry_ms": "how long a request takes to reach the engine",
    "entry_token_ns": "added to that for each token of its prompt",
    "max_batch": "sequences that run at once",
    "batch_tokens": "the token budget of a step; a longer prompt is read in chunks",
    "kv_tokens": "the size of the KV cache; when it is full, the newest request is preempted",
    "cache_tokens": "the size of the prefix cache, within the free KV cache; 0 turns it off",
    "block_tokens": "the unit of both caches",
    "late_steps": "steps that are already planned when a request comes, and go without it",
    "scheduling": "whether a step holds both prompts and decodes, or prompts go first",
    "admission": "whether a request's prompt must fit in the KV cache, or its answer too",
    "replicas": "engines behind the one address",
    "routing": "how a request's replica is chosen",
    "max_queue": "waiting requests at a replica; more get a 503",
    "quota_requests": "requests a second; more get a 429, and 0 is no limit",
    "quota_tokens": "the same for tokens of prompt and answer",
    "quota_burst_s": "how many seconds of unused quota can be saved up",
    "stall_ms": "how long a replica stands still, now and then",
    "stall_every_s": "the mean time between its stalls",
    "cold_s": "how long a replica is slow, from its first request",
    "cold_factor": "how many times longer its steps take then",
    "die_after_s": "the first replica dies this long after its first request; 0 is never",
    "restart_after_s": "it starts again this long after it died; 0 is never",
    "corrupt": "the share of answers that are garbled, while others are in the batch",
    "swap": "the share that get another request's opening then",
    "spoil": "the share of JSON answers and tool calls that are malformed",
    "spoil_from": "none is, unless its replica has at least this many other requests",
    "seed": "of the stalls and the wrong answers",
}
_CHOICES = {"scheduling": ("mixed", "prefill_first"), "routing": tuple(ROUTINGS)}
_CHOICES["admission"] = ("prompt", "answer")
_RANGES: dict[str, tuple[float, float]] = {  # the rest are from 0 to _MOST
    **dict.fromkeys(("max_batch", "batch_tokens", "kv_tokens", "max_queue"), (1, _MOST)),
    **dict.fromkeys(("block_tokens", "replicas"), (1, 4096)),
    **dict.fromkeys(("corrupt", "swap", "spoil"), (0, 1)),
    "stall_every_s": (0.001, _MOST),
    "cold_factor": (1, 1000),
}


def add_flags(parser: ArgumentParser) -> None:
    """A flag that is not given is left out of what the parser returns."""
    for name, told in _HELP.items():
        default = getattr(Settings(), name)
        flag, about = "--" + name.replace("_", "-"), f"{told} ({default})"
        if name in _CHOICES:
            parser.add_argument(flag, choices=_CHOICES[name], default=SUPPRESS, help=about)
        else:
            kind = number_within(type(default), *_RANGES.get(name, (0, _MOST)))
            parser.add_argument(flag, type=kind, default=SUPPRESS, metavar="N", help=about)


def number_within(
    kind: Callable[[str], float], least: float, most: float
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise ArgumentTypeError(f"must be from {least} to {most}")
        return value

    return number


class _RaisingParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def settings_from(arguments: Sequence[str]) -> Settings:
    """Raises ValueError, with a message that names the flag."""
    add_flags(parser := _RaisingParser(add_help=False))
    return Settings(**vars(parser.parse_args(arguments)))
