"""Requests as a replay needs them: their lengths, and what each waits for."""

from collections import deque
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.columns.rows import Rows

START, FREE_SLOT = -1, -2  # in place of a parent. A slot is freed when any session ends.
_SAME_TIME_S = 0.002
_MOST_AT_ONCE = 64  # of a session's steps


@dataclass(frozen=True)
class Traffic:
    """A request's parent comes before it."""

    after_s: Floats  # its parent's end
    parent: Ints
    prompt: Ints
    output: Ints
    cached: Ints  # tokens of the prompt that need no computing
    session: Ints
    prefix: Ints  # tokens that it shares, in the KV cache, with other sessions
    prefixes: int = 1  # how many different ones there are

    def __len__(self) -> int:
        return len(self.prompt)

    @staticmethod
    def of(after_s: Floats | float, prompt: Ints | list[int], output: Ints | int) -> "Traffic":
        """Single requests, with nothing cached."""
        zeros = np.zeros(len(prompt), np.int64)
        lengths = zeros + prompt, zeros + output
        return Traffic(
            1.0 * zeros + after_s, zeros - 1, *lengths, zeros, np.arange(len(zeros)), zeros
        )

    def taken(self, places: Ints) -> "Traffic":
        """Those requests, in order. One whose parent is left out has none."""
        names = [each.name for each in fields(self) if each.name != "prefixes"]
        columns: dict[str, Any] = {name: getattr(self, name)[places] for name in names}
        new_place = np.full(len(self), START)
        new_place[places] = np.arange(len(places))
        columns["parent"] = np.where((old := self.parent[places]) < 0, old, new_place[old.clip(0)])
        return replace(self, **columns)

    def repeated(self, requests: int) -> "Traffic":
        """Its first sessions, up to about so many requests; it is gone through again if need be.

        Its sessions must be numbered from 0, and each one's requests must lie together.
        """
        ends = np.flatnonzero(np.diff(self.session, append=-1)) + 1
        rounds, rest = divmod(requests, len(self))
        places = np.arange(rounds * len(self) + ends[ends.searchsorted(rest)])
        turn, old = np.divmod(places, len(self))
        return replace(
            self.taken(old),
            parent=np.where(self.parent[old] < 0, START, self.parent[old] + turn * len(self)),
            session=self.session[old] + turn * len(ends),
        )

    def begun_at(self, starts_s: Floats) -> "Traffic":
        """An open loop, from `repeated` and each session's start."""
        return replace(self, after_s=self.after_s + (self.parent < 0) * starts_s[self.session])

    def in_slots(self, slots: int, rest_s: float, spread_s: float) -> "Traffic":
        """A closed loop, from `repeated`. Its slots open evenly over `spread_s`."""
        follows = (self.parent < 0) & (self.session >= slots)
        begins_s = np.where(follows, rest_s, spread_s * self.session / slots)
        parent = np.where(follows, FREE_SLOT, self.parent)
        return replace(self, after_s=self.after_s + (self.parent < 0) * begins_s, parent=parent)


def sent(rows: Rows) -> Mask:
    """The requests that gave the server work."""
    return np.asarray(
        ~np.isnan(rows.sent_ns) & rows.where("status", "ok", "cancelled", "unfinished")
    )


def traffic_of(rows: Rows, prefixes: int = 1) -> Traffic:
    """The rows are `sent`, and in order of their due times."""
    cut_off = rows.where("status", "unfinished")  # which the server would have finished
    planned = np.where(cut_off, rows.planned_output_tokens, np.nan)
    prompt = _filled(rows.input_tokens, rows.planned_input_tokens)
    output = _filled(np.fmax(rows.output_tokens, planned), rows.planned_output_tokens)
    told = ~np.isnan(rows.cached_tokens)
    ideal = rows.could_be_cached
    # A request that was cut off has no count, and is taken to have hit as the others did.
    share = rows.cached_tokens[told].sum() / max(1, ideal[told].sum()) if told.any() else 1
    cached = np.where(told, rows.cached_tokens, min(1, share) * ideal).astype(np.int64)
    openings = cached[rows.turn == 1] if (rows.turn == 1).any() else np.zeros(1)
    prefix = cached.clip(max=int(np.quantile(openings, 0.25)))
    ready_s = (rows.due_s if rows.closed_loop else rows.ready_ns / 1e9).clip(0)
    parent, after_s = _links(ready_s, rows.end_s, rows.conversation, closed_loop=rows.closed_loop)
    return Traffic(after_s, parent, prompt, output, cached, rows.conversation, prefix, prefixes)


def _filled(counted: Floats, planned: Floats) -> Ints:
    known = np.where(np.isnan(counted), planned, counted)
    usual = np.nanmean(known) if (~np.isnan(known)).any() else 1
    return np.asarray(np.nan_to_num(known, nan=usual).clip(1).round(), np.int64)


def _links(
    due_s: Floats, end_s: Floats, session: Ints, *, closed_loop: bool
) -> tuple[Ints, Floats]:
    """A step follows its session's latest end. In a closed loop, a session follows another."""
    parent, steps = np.full(len(due_s), START), dict[int, list[int]]()
    ends_s, dues_s = end_s.tolist(), (due_s + _SAME_TIME_S).tolist()
    for place, own in enumerate(session.tolist()):
        earlier = steps.setdefault(own, [])
        ended = (each for each in earlier[-_MOST_AT_ONCE:] if ends_s[each] <= dues_s[place])
        parent[place] = max(ended, key=ends_s.__getitem__, default=START)
        earlier.append(place)
    after_s = np.where(parent < 0, due_s, due_s - end_s[parent])
    freed_s = deque(sorted(max(ends_s[each] for each in own) for own in steps.values()))
    for first in (own[0] for own in steps.values() if closed_loop):
        if freed_s and freed_s[0] <= dues_s[first] and first:
            parent[first], after_s[first] = FREE_SLOT, due_s[first] - freed_s.popleft()
    return parent, after_s.clip(0)
