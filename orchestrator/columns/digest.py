"""The map step: a table of records becomes columns of numbers, and a digest of everything else.

There are hundreds of chunk times for each request, so only histograms of them are kept. Digests
are merged in the order of the records, since a sum of fractions and a tie depend on it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.columns.chunks import Chunks, ChunkTimes, added, chunk_times
from orchestrator.columns.percentiles import Floats, Histogram, Ints, Mask
from orchestrator.columns.rows import DELIVERING, Columns, Label, Labels, Rows, or_zero
from orchestrator.store.summary import ErrorKind, Example
from workers.model.record import FILTERED_FINISH
from workers.model.refusals import refuses_key

SLOWEST = 10
_MOST_MESSAGES = 100  # of each kind of failure
_MOST_EXAMPLES, _EXAMPLE_CHARS = 10, 600
_TIMES = ["due", "ready", "started", "sent", "first_byte", "first_token", "first_answer"]
_TIMES += ["last_token", "end"]
_DURATIONS = ("connect_lag", "session", "session_wait", "server_queue", "server_prefill")
_TOKENS = (
    "input",
    "output",
    "cached",
    "reasoning",
    "planned_input",
    "planned_output",
    "ideal_cached",
)
_NUMBERS: tuple[str, ...] = (
    "request_index",
    "client",
    "http_status",
    "stage",
    "turn",
    "retries",
    "refusals",
)
_NUMBERS += ("conversation", "session_steps", "sample_weight", "inputs")
_LABELS: tuple[Label, ...] = get_args(Label)
_RATE_LIMITS = ("requests_left", "tokens_left", "requests_limit", "tokens_limit")
_OF_A_CHOICE = ("request_index", "due_ns", "warmup", "stage", "turn", *_LABELS)

Failure = tuple[str, int]  # a status, and an HTTP status or 0


class Setting(NamedTuple):
    start_ns: int
    window_s: tuple[float, float]
    closed_loop: bool
    labels: Labels
    is_outdone: bool = False  # a tuning stopped the run, for no fault of its open requests


class SlowRequest(NamedTuple):
    e2e_from_due_ms: float
    request_id: str
    trace_id: str | None
    chunks_ms: Floats  # from the due time


@dataclass(frozen=True)
class Digest:
    itl: Histogram = field(default_factory=Histogram)
    respaced_itl: Histogram = field(default_factory=Histogram)  # see workers/model/pace.py
    respaced_gaps: int = 0  # how many gaps the respacing changed
    token_bins: Floats = field(default_factory=lambda: np.zeros(0))
    slowest: list[SlowRequest] = field(default_factory=list)  # overall, then among traced requests
    failures: Counter[Failure] = field(default_factory=Counter)
    messages: dict[Failure, Counter[str]] = field(default_factory=dict)  # only the commonest
    reasons: Counter[str] = field(default_factory=Counter)  # for which answers failed their checks
    examples: list[Example] = field(default_factory=list)

    def plus(self, other: "Digest") -> "Digest":
        slowest = sorted(self.slowest + other.slowest, key=lambda slow: -slow.e2e_from_due_ms)
        messages = dict(self.messages)
        for failure, more in other.messages.items():
            both = messages.get(failure, Counter()) + more
            messages[failure] = Counter(dict(both.most_common(_MOST_MESSAGES)))
        itl, respaced_gaps = self.itl.plus(other.itl), self.respaced_gaps + other.respaced_gaps
        return Digest(
            itl,
            self.respaced_itl.plus(other.respaced_itl) if respaced_gaps else itl,
            respaced_gaps,
            added(self.token_bins, other.token_bins),
            slowest[:SLOWEST] + [slow for slow in slowest[SLOWEST:] if slow.trace_id][:SLOWEST],
            self.failures + other.failures,
            messages,
            self.reasons + other.reasons,
            _few(self.examples + other.examples),
        )

    def errors(self) -> list[ErrorKind]:
        """The commonest first, each with its commonest message."""
        found = []
        for (status, code), count in sorted(self.failures.items(), key=_commonest):
            said = sorted(self.messages.get((status, code), Counter()).items(), key=_commonest)
            found.append(ErrorKind(status, code or None, count, said[0][0] if said else ""))
        return found


def _commonest(counted: tuple[Any, int]) -> tuple[int, Any]:
    return -counted[1], counted[0]


class Piece(NamedTuple):
    requests: Columns
    choices: Columns  # a row for each TPOT, of which a request may have several
    changes: Columns  # a row for each time that a stream enters or leaves a phase
    digest: Digest
    records: int
    chunk_times: ChunkTimes


def digest(table: pa.Table, setting: Setting) -> Piece:
    records = len(table)
    if pc.any(
        early := pc.and_(table["warmup"], pc.less(table["due_ns"], setting.start_ns))
    ).as_py():
        table = table.filter(pc.invert(early))  # they only filled the server's cache
    table = table.set_column(table.schema.get_field_index("answer"), "answer", _answers(table))
    columns: Columns = {name: table[name].fill_null(-1).to_numpy() for name in _NUMBERS}
    columns |= {name: setting.labels.coded(name, table[name]) for name in _LABELS}
    columns |= {f"{kind}_tokens": _floats(table[f"{kind}_tokens"]) for kind in _TOKENS}
    columns |= {f"{t}_ns": _floats(pc.subtract(table[f"{t}_ns"], setting.start_ns)) for t in _TIMES}
    columns |= {name: _floats(table[name]) for name in _RATE_LIMITS}
    columns["warmup"] = table["warmup"].to_numpy()
    columns["stale_key"] = table["stale_key"].fill_null(False).to_numpy()
    columns["abandoned"] = setting.is_outdone & pc.equal(table["status"], "unfinished").to_numpy()
    columns["key_refused"] = _key_refused(table, columns["http_status"] >= 400)
    columns |= {name: _floats(table[f"{name}_ns"]) / 1e6 for name in _DURATIONS}
    columns["several_choices"] = table["chunk_choice"].is_valid().to_numpy()
    rows = Rows(columns.__getitem__, setting.labels, setting.closed_loop)

    chunks = Chunks(table)
    columns["chunks"] = chunks.counts
    columns["silent_tokens"] = chunks.silent_tokens
    columns["silent_ending"] = chunks.silent_endings()
    columns["ttft_slack"] = chunks.slack_ms(np.zeros_like(chunks.counts))
    columns["first_answer_slack"] = chunks.slack_ms(chunks.before_answer)
    columns["e2e_slack"] = chunks.slack_ms(chunks.counts - 1)
    delivered = or_zero(rows.output_tokens) * rows.where("status", *DELIVERING)
    token_bins, columns["window_tokens"] = chunks.tokens_over_time(
        delivered, rows.sent_s, rows.last_token_s, setting.window_s
    )
    seen = respaced = _paces(chunks, chunks.offsets_ns, rows)
    if (respaced_ns := chunks.respaced_ns()) is not chunks.offsets_ns:
        respaced = _paces(chunks, respaced_ns, rows)
    choices = {name: columns[name][seen.tpot_rows] for name in _OF_A_CHOICE}
    for prefix, paces in {"": seen, "respaced_": respaced}.items():
        columns[f"{prefix}max_itl"], choices[f"{prefix}tpot"] = paces.max_itl_ms, paces.tpot_ms
        columns[f"{prefix}tpot"] = np.full(len(table), np.nan)  # that of the slowest choice
        np.fmax.at(columns[f"{prefix}tpot"], paces.tpot_rows, paces.tpot_ms)

    changed = 0 if respaced is seen else int((seen.gaps_ns != respaced.gaps_ns).sum())
    slowest, failures = _slowest(table, rows), _failures(table, rows)
    rest = Digest(
        seen.itl, respaced.itl, changed, token_bins, slowest, *failures, *_checks(table, rows)
    )
    tables = _in_order(columns), _in_order(choices), _in_order(_changes(rows), "at_ns")
    return Piece(*tables, rest, records, chunk_times(table))


def _changes(rows: Rows) -> Columns:
    """For each phase, 1 where a stream enters it and -1 where one leaves it."""
    sent = ~np.isnan(rows.sent_ns)
    at_ns = np.stack([rows.sent_ns, np.fmin(rows.first_token_ns, rows.end_ns), rows.end_ns])[
        :, sent
    ]
    changes: Columns = {"at_ns": at_ns}
    for phase, (since, until) in {"waiting": (0, 1), "decoding": (1, 2), "open": (0, 2)}.items():
        steps = changes[phase] = np.zeros(at_ns.shape, np.int8)
        steps[since] = at_ns[since] < at_ns[until]
        steps[until] = -steps[since]
    known = ~np.isnan(at_ns)
    return {name: values[known] for name, values in changes.items()}


def _answers(table: pa.Table) -> pa.ChunkedArray:
    """The `answer` column. Where a successful record has none, its other columns tell."""
    reason = table["finish_reason"]
    filtered = pc.match_substring_regex(reason, FILTERED_FINISH.pattern)
    # Embeddings and rankings have no output tokens either, but they have no finish reason.
    no_tokens = pc.and_(pc.equal(table["output_tokens"], 0), reason.is_valid())
    empty = pc.or_kleene(table["last_token_ns"].is_null(), no_tokens)
    inferred = pc.case_when(pc.make_struct(filtered, empty), "filtered", "empty", "real")
    return pc.if_else(pc.equal(table["status"], "ok"), pc.coalesce(table["answer"], inferred), None)


def _key_refused(table: pa.Table, has_error: Mask) -> Mask:
    errors = table.select(["http_status", "error"]).filter(has_error).to_pydict()
    refused = has_error.copy()
    refused[has_error] = list(map(refuses_key, *errors.values()))
    return refused


class _Paces(NamedTuple):
    gaps_ns: Ints
    itl: Histogram
    max_itl_ms: Floats
    tpot_rows: Ints
    tpot_ms: Floats


def _paces(chunks: Chunks, offsets_ns: Ints, rows: Rows) -> _Paces:
    gaps_ns = chunks.gaps_ns(offsets_ns)
    kept_ns = chunks.of_rows(gaps_ns, rows.covered("itl"))
    tpots = chunks.tpots_ms(offsets_ns, rows.output_tokens, rows.reasoning_tokens)
    return _Paces(kept_ns, Histogram.of(kept_ns), chunks.longest_ms(gaps_ns), *tpots)


def _slowest(table: pa.Table, rows: Rows) -> list[SlowRequest]:
    took_ms = rows.latency("e2e_from_due")
    ranked = np.argsort(-took_ms)[: np.count_nonzero(~np.isnan(took_ms))]
    traced = ranked[SLOWEST:][table["trace_id"].is_valid().to_numpy()[ranked[SLOWEST:]]]
    found = []
    for row in [*ranked[:SLOWEST], *traced[:SLOWEST]]:
        offsets_ns = table["chunk_offset_ns"][row].values.to_numpy()
        chunks_ms = (offsets_ns + rows.sent_ns[row] - rows.due_ns[row]) / 1e6
        ids = table["request_id"][row].as_py(), table["trace_id"][row].as_py()
        found.append(SlowRequest(float(took_ms[row]), *ids, chunks_ms))
    return found


def _failures(table: pa.Table, rows: Rows) -> tuple[Counter[Failure], dict[Failure, Counter[str]]]:
    counts, messages = Counter[Failure](), dict[Failure, Counter[str]]()
    failed = table.select(["status", "http_status", "error"]).filter(rows.failed)
    for status, http_status, message in zip(*failed.to_pydict().values(), strict=True):
        counts[failure := (status, http_status or 0)] += 1
        if message is not None:
            messages.setdefault(failure, Counter())[message] += 1
    return counts, messages


def _checks(table: pa.Table, rows: Rows) -> tuple[Counter[str], list[Example]]:
    """There are examples only if the run kept its answers' text."""
    names = ["request_id", "check", "check_reason", "output_text"]
    found = table.select(names).filter(
        rows.measured & rows.checked & (rows.bad | rows.where("check", "no_schema"))
    )
    reasons = Counter(found["check_reason"].drop_null().to_pylist())
    found = found.filter(
        pc.and_(found["output_text"].is_valid(), pc.not_equal(found["check"], "no_schema"))
    )
    found = found.set_column(3, names[3], pc.utf8_slice_codeunits(found[3], 0, _EXAMPLE_CHARS))
    return reasons, _few(list(map(Example, *found.to_pydict().values())))


def _few(examples: list[Example]) -> list[Example]:
    """The earliest two for each of the first few reasons."""
    kept, counts = list[Example](), Counter[tuple[str, str | None]]()
    for each in sorted(examples, key=lambda each: (len(each.request_id), each.request_id)):
        counts[each.check, each.reason] += 1
        kept += [each] * (counts[each.check, each.reason] <= 2)
    return kept[:_MOST_EXAMPLES]


def _in_order(columns: Columns, time: str = "due_ns") -> Columns:
    order = np.argsort(columns[time], kind="stable")
    return {name: values[order] for name, values in columns.items()}


def _floats(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())
