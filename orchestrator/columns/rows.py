"""The reducer's view of some requests: a column of numbers for each thing that it knows of them."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.columns.percentiles import Floats, Ints, Mask
from workers.model.record import FAILURES

DELIVERING = ("ok", "cancelled", "unfinished")  # a failed stream's tokens are not throughput
STREAMING = ("ok", "unfinished")  # whose first tokens and gaps count: they were as we saw them
_MOST_LABELS = 10_000  # of one column, which may be a header that differs for every request
_SPANS = {  # each latency, and the times that it runs from and to
    "ttft": ("sent", "first_token"),
    "first_answer": ("sent", "first_answer"),
    "e2e": ("sent", "last_token"),
    "ttft_from_due": ("due", "first_token"),
    "e2e_from_due": ("due", "last_token"),
    "send_lag": ("ready", "started"),
    "connect": ("started", "sent"),
    "cap_wait": ("due", "ready"),
    "waited": ("due", "end"),
}

Columns = dict[str, NDArray[Any]]
Load = Callable[[str], NDArray[Any]]


class Labels:
    """Numbers for the texts in the records' columns, the same in every piece. No text is -1."""

    def __init__(self) -> None:
        self.codes: dict[str, dict[str, int]] = defaultdict(dict)
        self._lock = threading.Lock()

    def coded(self, name: str, column: pa.ChunkedArray) -> NDArray[np.int16]:
        encoded = column.combine_chunks().dictionary_encode()
        texts = encoded.dictionary.to_pylist()
        with self._lock:
            codes = self.codes[name]
            for text in [text for text in texts if text not in codes][: _MOST_LABELS - len(codes)]:
                codes[text] = len(codes)
            known = np.array([*(codes.get(text, -1) for text in texts), -1], np.int16)
        return np.asarray(known[encoded.indices.fill_null(-1).to_numpy()])


class Rows:
    """`*_s` are seconds from the start of the run, other times are ms, and what is unknown is NaN.

    A column is loaded or worked out when it is first used.
    """

    # The records' own columns; a stage or an HTTP status of -1 is none.
    warmup: Mask
    client: Ints
    stage: Ints
    turn: Ints
    http_status: Ints
    retries: Ints
    input_tokens: Floats
    output_tokens: Floats
    cached_tokens: Floats
    reasoning_tokens: Floats
    planned_input_tokens: Floats
    planned_output_tokens: Floats
    due_s: Floats
    sent_s: Floats
    first_token_s: Floats
    last_token_s: Floats
    end_s: Floats
    # See _SPANS and _DERIVED.
    ttft: Floats
    e2e: Floats
    ttft_from_due: Floats
    e2e_from_due: Floats
    send_lag: Floats
    cap_wait: Floats
    waited: Floats
    measured: Mask
    ok: Mask
    failed: Mask
    is_canary: Mask
    prefilled_s: Floats
    own_lag: Floats
    charged_lag: Floats
    # From the chunks. `respaced` is with late reads undone, as chunks.py explains.
    chunks: Ints
    several_choices: Mask
    window_tokens: Floats
    max_itl: Floats
    respaced_max_itl: Floats
    tpot: Floats  # of the slowest choice
    respaced_tpot: Floats

    def __init__(self, load: Load, labels: Labels, closed_loop: bool, until_s: float = np.inf):
        self.until_s = until_s  # the rows that follow these are due at this time or later
        self.closed_loop, self._load, self._labels = closed_loop, load, labels

    def __getattr__(self, name: str) -> Any:
        column: NDArray[Any]
        if name in _SPANS:
            since, until = _SPANS[name]
            column = (self[f"{until}_ns"] - self[f"{since}_ns"]) / 1e6
            if self.closed_loop and since == "due" and name != "cap_wait":
                column = column - self.own_lag
        elif name in _DERIVED:
            column = _DERIVED[name](self)
        else:
            column = self[f"{name[:-2]}_ns"] / 1e9 if name.endswith("_s") else self._load(name)
        setattr(self, name, column)
        return column

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.asarray(getattr(self, name))

    def where(self, label: str, *texts: str) -> Mask:
        codes = self._labels.codes[label]
        wanted = np.zeros(len(codes) + 1, bool)
        wanted[[codes[text] for text in texts if text in codes]] = True
        return np.asarray(wanted[self[label]])

    def or_waited(self, metric: str) -> Floats:
        """A time from due. A request with no output has only the time that it took."""
        return np.where(np.isnan(self[metric]), self.waited, self[metric])

    def latency(self, metric: str) -> Floats:
        """A metric, with NaN for the requests that its figures do not cover."""
        covered = self.measured if metric == "send_lag" else self.ok
        if metric in ("ttft", "first_answer", "ttft_from_due"):
            covered = self.measured & self.where("status", *STREAMING)
        return only(covered & ~self.is_canary, self[metric])


_DERIVED: dict[str, Callable[[Rows], NDArray[Any]]] = {
    "measured": lambda r: ~r.warmup,
    "ok": lambda r: r.measured & r.where("status", "ok"),
    "failed": lambda r: r.measured & r.where("status", *FAILURES),
    "is_canary": lambda r: r.where("canary", "right", "wrong", "crossed", "unanswered"),
    "prefilled_s": lambda r: np.fmin(r.first_token_s, r.last_token_s),
    "own_lag": lambda r: r.send_lag + r["connect_lag"],
    # In a closed loop nobody was waiting: our lag is only a little more think time.
    "charged_lag": lambda r: np.zeros(len(r.warmup)) if r.closed_loop else r.own_lag,
}


def only(rows: Mask, values: NDArray[Any]) -> Floats:
    return np.where(rows, values, np.nan)


def or_zero(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)
