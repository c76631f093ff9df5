"""Calls in a trace's tree. A call is often traced twice: by a framework, and within that by its client.

So calls wait until the whole source has been read, and one that only wraps another is left out.
Children come before their parents in most exports, and a session is often named on the root alone.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from orchestrator.readers.cells import from_json, is_missing, list_in
from orchestrator.readers.entry import BadRow, NumberedRow, Remarks
from orchestrator.readers.mapping.formats import SPAN_MESSAGES, format_of, is_call
from orchestrator.readers.mapping.names import plain, ranks
from orchestrator.readers.messages import chats
from orchestrator.readers.spool import Groups
from workers.dialects.query import text_of
from workers.model.target import Json

Node = tuple[str, str]  # its trace, and its own id
_COUNTS, _TIMES = ("input_tokens", "output_tokens"), ("span.start_time", "span.end_time")
_PARENT_RUNS = ("parentobservationid", "parentrunid")
_INPUTS = (*SPAN_MESSAGES, "input", "inputs", "input.value", "mlflow.spanInputs")


class Tree:
    def __init__(self, remarks: Remarks, session_field: str) -> None:
        self._left_out, self._session_field = remarks.left_out, session_field
        self._calls = Groups[tuple[str, NumberedRow]](pickle.dumps, pickle.loads)  # by trace
        self._parents: dict[Node, str] = {}
        self._sessions: dict[Node, str] = {}  # with the id "" for any node of the trace

    def __len__(self) -> int:
        return len(self._parents)

    def add(self, node: Node, parent: str, session: object, call: NumberedRow | None) -> None:
        repeated, self._parents[node] = node in self._parents, parent
        if session not in (None, ""):
            self._sessions[node] = str(session)
            self._sessions.setdefault((node[0], ""), str(session))
        if call:
            self._calls.add(node[0], (node[1], call))
        if repeated or not call:
            self._left_out["with the id of another" if repeated else "with no call of a model"] += 1

    def calls(self, completed: Callable[[Json], Json] = dict) -> Iterator[NumberedRow]:
        for trace in self._calls:
            calls: dict[str, NumberedRow] = {}
            for name, (place, number, row) in self._calls[trace]:  # some are written at both ends
                filled = {n: value for n, value in completed(row).items() if value is not None}
                calls.setdefault(name, (place, number, {}))[2].update(filled)
            above = {name: self._above(trace, name) for name in calls}
            within = defaultdict[str, list[Json]](list)
            for name, (_, _, row) in calls.items():
                within[next((each for each in above[name] if each in calls), "")].append(row)
            alike = defaultdict[object, list[Json]](list)
            for name in sorted(calls, key=lambda name: len(above[name])):
                place, number, row = calls[name]
                if _wraps(row, within[name]) or _has_duplicate(row, alike):
                    self._left_out["with the same call as another"] += 1
                    continue
                named = ((trace, each) for each in (name, *above[name], ""))
                session = next(filter(None, map(self._sessions.get, named)), None)
                yield place, number, row | {self._session_field: session}

    def _above(self, trace: str, name: str) -> list[str]:
        """Its ancestors, nearest first."""
        found: dict[str, None] = {}
        while (name := self._parents.get((trace, name), "")) and name not in found:
            found[name] = None
        return list(found)


def is_run(row: Json) -> bool:
    """Whether it is a node of a tree, as Langfuse and LangSmith export them."""
    names = set(map(plain, row))
    return (
        not names.isdisjoint(_PARENT_RUNS)
        or names >= {"type", "traceid", "starttime"}
        or names >= {"runtype", "id"}
    )


def add_run(runs: Tree, place: str, number: int, row: Json) -> None:
    own = {plain(name): value for name, value in row.items() if not is_missing(value)}
    known, parent = format_of(row), next(filter(None, map(own.get, _PARENT_RUNS)), "")
    call = known.only is None or is_call(known, own.get(plain(known.only[0])))
    node = str(own.get("traceid", "")), str(own.get("id", len(runs)))
    session = own.get("sessionid") if "runtype" not in own else None  # LangSmith's is a project
    runs.add(node, str(parent), session, (place, number, row) if call else None)


def _wraps(outer: Json, within: list[Json]) -> bool:
    """If it wraps a single call, that call is given whatever it lacks."""
    asked = _said(outer) if within else []
    same = [inner for inner in within if not asked or _said(inner) in ([], asked)]
    if same and len(within) == 1:
        own = _INPUTS if _said(same[0]) else ()
        same[0] |= {n: v for n, v in outer.items() if same[0].get(n) is None and n not in own}
    return bool(same)


def _has_duplicate(row: Json, earlier: dict[object, list[Json]]) -> bool:
    """Two instrumentations may each trace a call, side by side, with its times and its usage."""
    counts = [next((v for n, v in row.items() if ours in ranks(n)), None) for ours in _COUNTS]
    if not (all(counts) and row.get("span.end_time")):
        return False
    alike = earlier[tuple(map(str, counts))]
    for other in alike:
        apart_s = sum(abs(row[time] - other[time]) for time in _TIMES)
        if (
            row["span.name"] != other["span.name"]
            and apart_s < (row[_TIMES[1]] - row[_TIMES[0]]) / 10
        ):
            return True
    alike.append(row)
    return False


def _said(row: Json) -> list[str]:
    """Its messages' words. One of two spans of a call may hold the system prompt elsewhere."""
    for given in (from_json(row.get(name)) for name in _INPUTS):
        with suppress(BadRow):
            if messages := list_in(given.get("messages") if isinstance(given, dict) else given):
                said = chats.messages_of(messages, keep_blocks=False)
                texts = (text_of(m.get("content")) for m in said if m["role"] != "system")
                return " ".join(texts).split()
    return []
