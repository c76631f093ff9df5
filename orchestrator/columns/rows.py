"""Some requests as typed columns of numbers, each loaded or computed when it is first used."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from typing import Any, Literal, TypeVar, cast

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from orchestrator.columns.percentiles import Floats, Ints, Mask
from workers.model.record import FAILURES
from workers.model.said import BAD_OUTCOMES

DELIVERING = ("ok", "cancelled", "unfinished")  # a failed stream's tokens are not throughput
BURST_MS = 0.1  # chunks this close together left a buffer together
# A proxy may take longer over each. Such an answer's chunks span only this share of its time.
_QUICKEST_TPOT_MS, _BRIEF = 2, 0.02
_MOST_LABELS = 10_000  # in one column; a response header may differ for every request

Label = Literal[  # the columns that hold text
    "status",
    "answer",
    "token_count_source",
    "clock",
    "url",
    "peer",
    "header_value",
    "dataset",
    "session_status",
    "canary",
    "check",
    "sample_check",
    "chain",
]
Metric = Literal[
    "ttft",
    "first_answer",
    "e2e",
    "tpot",
    "itl",
    "max_itl",
    "ttft_from_due",
    "e2e_from_due",
    "send_lag",
    "connect",
]
Grouping = Literal[Label, "stage", "chat_turn"]
Codes = NDArray[np.int16]
Columns = dict[str, NDArray[Any]]
Load = Callable[[str], NDArray[Any]]
_Column = TypeVar("_Column")


class Labels:
    """Gives each text in a column a code. A null has the code -1, as has any text past the `most`."""

    def __init__(self, most: int | None = None) -> None:
        self.codes: dict[str, dict[str, int]] = defaultdict(dict)
        self._most = most or _MOST_LABELS

    def add(self, name: str, texts: Iterable[str]) -> None:
        codes = self.codes[name]
        for text in islice((text for text in texts if text not in codes), self._most - len(codes)):
            codes[text] = len(codes)

    def codes_of(self, name: str, texts: Iterable[str]) -> Codes:
        """The last entry is for a null."""
        codes = self.codes[name]
        return np.array([*(codes.get(text, -1) for text in texts), -1], np.int16)

    def coded(self, name: Label, column: pa.ChunkedArray) -> Codes:
        encoded = column.combine_chunks().dictionary_encode()
        self.add(name, texts := encoded.dictionary.to_pylist())
        return np.asarray(self.codes_of(name, texts)[encoded.indices.fill_null(-1).to_numpy()])

    def among(self, name: Label, texts: Iterable[str]) -> Mask:
        """For each code, whether it stands for one of `texts`. The last entry is for a null."""
        codes = self.codes[name]
        wanted = np.zeros(len(codes) + 1, bool)
        wanted[[codes[text] for text in texts if text in codes]] = True
        return wanted


class _Stored(cached_property[_Column]):
    """A column that digest.py stored under this attribute's name."""

    def __init__(self) -> None:
        super().__init__(lambda rows: rows._load(self.attrname))


def _floats(compute: Callable[["Rows"], NDArray[Any]]) -> cached_property[Floats]:
    return cached_property(compute)


def _mask(compute: Callable[["Rows"], Mask]) -> cached_property[Mask]:
    return cached_property(compute)


class Rows:
    """`*_ns` and `*_s` count from the start of the run. Other times are durations in ms.

    What is unknown is NaN among floats, and -1 among whole numbers.
    """

    closed_loop: bool

    warmup = _Stored[Mask]()
    key_refused = _Stored[Mask]()
    stale_key = _Stored[Mask]()
    abandoned = _Stored[Mask]()  # open when a tuning stopped the run
    session_steps = _Stored[Ints]()
    sample_weight = _Stored[Ints]()
    inputs = _Stored[Ints]()
    request_index = _Stored[Ints]()
    client = _Stored[Ints]()
    stage = _Stored[Ints]()
    conversation = _Stored[Ints]()
    turn = _Stored[Ints]()
    http_status = _Stored[Ints]()
    retries = _Stored[Ints]()
    refusals = _Stored[Ints]()
    input_tokens = _Stored[Floats]()
    output_tokens = _Stored[Floats]()
    cached_tokens = _Stored[Floats]()
    reasoning_tokens = _Stored[Floats]()
    planned_input_tokens = _Stored[Floats]()
    planned_output_tokens = _Stored[Floats]()
    ideal_cached_tokens = _Stored[Floats]()
    requests_left = _Stored[Floats]()
    tokens_left = _Stored[Floats]()
    requests_limit = _Stored[Floats]()
    tokens_limit = _Stored[Floats]()
    due_ns = _Stored[Floats]()
    ready_ns = _Stored[Floats]()
    started_ns = _Stored[Floats]()
    sent_ns = _Stored[Floats]()
    first_byte_ns = _Stored[Floats]()
    first_token_ns = _Stored[Floats]()
    first_answer_ns = _Stored[Floats]()
    last_token_ns = _Stored[Floats]()
    end_ns = _Stored[Floats]()
    connect_lag = _Stored[Floats]()
    session = _Stored[Floats]()
    session_wait = _Stored[Floats]()
    server_queue = _Stored[Floats]()
    server_prefill = _Stored[Floats]()

    status = _Stored[Codes]()
    answer = _Stored[Codes]()
    token_count_source = _Stored[Codes]()
    clock = _Stored[Codes]()
    url = _Stored[Codes]()
    peer = _Stored[Codes]()
    header_value = _Stored[Codes]()
    dataset = _Stored[Codes]()
    session_status = _Stored[Codes]()
    canary = _Stored[Codes]()
    check = _Stored[Codes]()
    sample_check = _Stored[Codes]()
    chain = _Stored[Codes]()

    # From the chunks' times. workers/model/pace.py explains `slack` and `respaced`.
    chunks = _Stored[Ints]()
    several_choices = _Stored[Mask]()
    silent_tokens = _Stored[Floats]()  # output tokens that had no chunk, as far as we can tell
    silent_ending = _Stored[Mask]()  # the answer ended at its finish event, well after its output
    window_tokens = _Stored[Floats]()  # the output tokens that came inside the run's window
    max_itl = _Stored[Floats]()
    respaced_max_itl = _Stored[Floats]()
    tpot = _Stored[Floats]()  # of the slowest choice
    respaced_tpot = _Stored[Floats]()
    ttft_slack = _Stored[Floats]()
    first_answer_slack = _Stored[Floats]()
    e2e_slack = _Stored[Floats]()

    due_s = _floats(lambda r: r.due_ns / 1e9)
    sent_s = _floats(lambda r: r.sent_ns / 1e9)
    first_token_s = _floats(lambda r: r.first_token_ns / 1e9)
    last_token_s = _floats(lambda r: r.last_token_ns / 1e9)
    end_s = _floats(lambda r: r.end_ns / 1e9)
    prefilled_s = _floats(lambda r: np.fmin(r.first_token_s, r.last_token_s))

    cap_wait = _floats(lambda r: (r.ready_ns - r.due_ns) / 1e6)
    send_lag = _floats(lambda r: (r.started_ns - r.ready_ns) / 1e6)
    connect = _floats(lambda r: (r.sent_ns - r.started_ns) / 1e6)
    ttft = _floats(lambda r: (r.first_token_ns - r.sent_ns) / 1e6)
    first_answer = _floats(lambda r: (r.first_answer_ns - r.sent_ns) / 1e6)
    e2e = _floats(lambda r: (r.last_token_ns - r.sent_ns) / 1e6)
    own_lag = _floats(lambda r: r.send_lag + r.connect_lag)
    # The part of our lag that the times from due include. In a closed loop they include none,
    # since nobody was waiting: the lag only adds to the think time.
    charged_lag = _floats(lambda r: np.zeros(len(r.warmup)) if r.closed_loop else r.own_lag)
    ttft_from_due = _floats(lambda r: r._from_due(r.first_token_ns))
    e2e_from_due = _floats(lambda r: r._from_due(r.last_token_ns))
    waited = _floats(lambda r: r._from_due(r.end_ns))

    measured = _mask(lambda r: ~r.warmup)
    ok = _mask(lambda r: r.measured & r.where("status", "ok"))
    failed = _mask(lambda r: r.measured & r.where("status", *FAILURES))
    # Its end was the client's doing, and says nothing of the server.
    excused = _mask(lambda r: r.where("status", "cancelled") | r.stale_key | r.abandoned)
    is_canary = _mask(lambda r: r.where("canary", "right", "wrong", "crossed", "unanswered"))
    # Each request with the status "ok" is just one of these three, unless it was cut off before any
    # output. Unlike `ok`, they include the warm-up.
    answered = _mask(lambda r: r.where("answer", "real"))
    empty = _mask(lambda r: r.where("answer", "empty") & (r.check < 0))
    filtered = _mask(lambda r: r.where("answer", "filtered"))
    checked = _mask(lambda r: (r.check >= 0) & ~r.where("check", "unchecked"))
    # An unchecked answer goes as the sampled one that stands for it. With none, it is not good.
    bad = _mask(
        lambda r: (
            r.where("check", *BAD_OUTCOMES)
            | r.where("sample_check", *BAD_OUTCOMES)
            | (r.where("check", "unchecked") & (r.sample_check < 0))
        )
    )
    right = _mask(lambda r: r.answered & ~r.bad)
    in_chain = _mask(lambda r: r.chain >= 0)

    def __init__(self, load: Load, labels: Labels, closed_loop: bool) -> None:
        self.closed_loop, self._load, self._labels = closed_loop, load, labels

    def __getitem__(self, name: Metric | Grouping) -> NDArray[Any]:
        return np.asarray(getattr(self, name))

    def stored(self, name: str) -> NDArray[Any]:
        """A stored column, which is not kept."""
        return self._load(name)

    def where(self, label: Label, *texts: str) -> Mask:
        return self._labels.among(label, texts).take(self[label])

    def of_tenant(self, *names: str) -> Mask:
        """The one tenant of a run with no mix has an empty name."""
        return np.ones_like(self.warmup) if "" in names else self.where("dataset", *names)

    @cached_property
    def chat_turn(self) -> Ints:
        """A chain's steps are no turns."""
        return np.where(self.in_chain, -1, self.turn)

    def or_waited(self, metric: Metric) -> Floats:
        """A time from due, or the time until the request ended if it had no such output."""
        return np.where(np.isnan(self[metric]), self.waited, self[metric])

    @cached_property
    def came_at_once(self) -> Mask:
        """All its output came in one chunk, or in chunks too close together to be a model's pace."""
        tpot_ms, is_brief = self.respaced_tpot, self.e2e - self.ttft < _BRIEF * self.e2e
        in_a_burst = (tpot_ms <= BURST_MS) | ((tpot_ms < _QUICKEST_TPOT_MS) & is_brief)
        return np.asarray((self.chunks < 2) | in_a_burst)

    @cached_property
    def could_be_cached(self) -> Floats:
        """`ideal_cached_tokens` as the server counts tokens, or 0."""
        scale = np.nan_to_num(self.input_tokens / self.planned_input_tokens.clip(1), nan=1)
        return np.asarray(or_zero(self.ideal_cached_tokens) * scale)

    def covered(self, metric: Metric) -> Mask:
        """The requests that a metric's figures cover. Quick non-answers would flatter them."""
        covered = self.measured if metric == "send_lag" else self.answered
        if metric in ("ttft", "first_answer", "ttft_from_due", "itl"):
            covered = covered | self.where("status", "unfinished")
        return covered & self.measured & ~self.is_canary

    def latency(self, metric: Metric) -> Floats:
        """A metric, with NaN for the requests that its figures do not cover."""
        return only(self.covered(metric), self[metric])

    def _from_due(self, times_ns: Floats) -> Floats:
        took_ms = (times_ns - self.due_ns) / 1e6
        return took_ms - self.own_lag if self.closed_loop else took_ms


def metrics_of(figures: type[Struct]) -> tuple[Metric, ...]:
    """The metrics that a summary's struct has a field for."""
    return cast(tuple[Metric, ...], figures.__struct_fields__)


def only(rows: Mask, values: NDArray[Any]) -> Floats:
    return np.where(rows, values, np.nan)


def or_zero(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)
