"""Weka's traces of coding agents: one object is a session, with its sub-agents.

Each prompt is built from its block ids, since compaction may rewrite it. In kv-cache-tester's corpus
a sub-agent's requests are timed from 0, and its own `t` is when it ended. In SemiAnalysis's they are
timed from the session's start, and its `t` is when it began.
"""

import math
from typing import Any

import msgspec
from msgspec import Struct, field

from orchestrator.readers.calls import Span, wait_for
from orchestrator.readers.entry import BadRow, Entry
from orchestrator.readers.traces.blocks import Prefixes
from orchestrator.scenario.schema import TIME_UNITS, Source
from workers.model.session import Step
from workers.model.target import Json

_ROUNDING_S = 1  # a request's time may be in whole seconds


class _Request(Struct):
    t: float
    type: str = "n"
    tokens: int | None = field(default=None, name="in")
    out: int | None = None
    hash_ids: Any = None
    api_time: float | None = None
    think_time: float | None = None
    duration_ms: float | None = None
    requests: list["_Request"] | None = None


class _Trace(Struct):
    requests: list[_Request]
    block_size: int = 64
    hash_id_scope: str = "local"


class _Node(Struct):
    request: _Request
    start_s: float
    after: list["_Node"]
    place: int = 0

    @property
    def span(self) -> Span:
        took_s = self.request.api_time
        return self.start_s, None if took_s is None else self.start_s + took_s


def is_trace(row: Json) -> bool:
    requests = row.get("requests")
    first = requests[0] if isinstance(requests, list) and requests else None
    return isinstance(first, dict) and "t" in first and ("in" in first or "requests" in first)


class Weka:
    def __init__(self, source: Source, key: str) -> None:
        self._source, self._key = source, key
        self._everywhere, self._traces = Prefixes("weka"), 0
        self.block_sizes: set[int] = set()

    def read(self, row: Json) -> Entry | None:
        try:
            trace = msgspec.convert(row, _Trace, strict=False)
        except msgspec.ValidationError as error:
            raise BadRow(f"this Weka trace is damaged: {error}.") from None
        self._traces += 1
        prefixes = (
            Prefixes("weka", self._traces) if trace.hash_id_scope == "local" else self._everywhere
        )
        self.block_sizes.add(size := self._source.block_tokens or max(1, trace.block_size))
        if not all(math.isfinite(request.t) for request in trace.requests):
            raise BadRow('this Weka trace is damaged: a request\'s "t" is not a number.')
        nodes, steps = sorted(_nodes(trace.requests), key=lambda node: node.start_s), list[Step]()
        for node in nodes:
            request, node.place = node.request, len(steps)
            step = prefixes.step(max(1, request.tokens or 0), request.hash_ids, size, self._key)
            step.output_tokens = max(1, request.out or 0)
            step.pause_s = node.start_s - nodes[0].start_s
            if node.after:
                wait_for(step, node.start_s, {each.place: each.span for each in node.after})
            if len(node.after) == 1 and not step.from_start and request.think_time is not None:
                step.pause_s = min(request.think_time, step.pause_s + _ROUNDING_S)
            step.pause_s = max(0, step.pause_s) * TIME_UNITS[self._source.time_unit or "s"]
            steps.append(step)
        return Entry(steps, recorded_session=True) if steps else None


def _nodes(requests: list[_Request]) -> list[_Node]:
    """The requests as a graph. No node starts before one that it waits for."""
    nodes, parent, running = list[_Node](), list[_Node](), list[tuple[float, _Node]]()
    for request in requests:
        since_s = parent[0].start_s if parent else 0
        if request.type != "subagent":
            done = [last for end_s, last in running if end_s <= request.t + _ROUNDING_S]
            running = [each for each in running if each[0] > request.t + _ROUNDING_S]
            start_s = max(request.t, since_s, *(last.start_s for last in done))
            nodes += (parent := [_Node(request, start_s, parent + done)])
        elif inner := [each for each in request.requests or () if each.type != "subagent"]:
            took_s, own_clock = (request.duration_ms or 0) / 1000, inner[0].t < request.t
            marks_end = own_clock and request.t - took_s >= since_s
            start_s, before = request.t - took_s * marks_end, parent
            for each in inner:
                at_s = max([each.t + start_s * own_clock, *(node.start_s for node in before)])
                nodes += (before := [_Node(each, at_s, before)])
            if request.duration_ms is not None:  # without a duration, nothing waits for it
                running.append((start_s + took_s, before[0]))
    return nodes
