"""Says what changed in the server's work between two results: prefill, decoding, queueing or the cache.

Each is held at equal work. Slower prefill fills the batch, and a larger batch is slower, yet decoding
has not changed; nor has prefill if the cache left it more to read. Any of them makes a queue, so
queueing is named only if it changed alone, or if the server now has a full batch or KV cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Literal

from orchestrator.console import number, percent
from orchestrator.gate.outcomes import Sample
from orchestrator.store.diagnosis import Diagnosis, Speeds, TimeSpent

Part = Literal["prefill", "decoding", "queueing", "the cache", "the frontend", "stalls"]
_Found = tuple[Part, bool, str]  # whether it is worse, and how
_LEAST_CHANGE = 0.1  # the figures are fitted, and move by some percent between runs
_LEAST_HITS = 0.05  # of the prompts' tokens
_LEAST_OF_TTFT, _LEAST_MS = 0.25, 2


@dataclass(frozen=True)
class WorkChange:
    point: str
    part: Part
    is_worse: bool
    text: str

    def __str__(self) -> str:
        return f"{f'At {self.point}: ' * bool(self.point)}{self.part}: {self.text}."


@dataclass(frozen=True)
class _Side:
    known: list[tuple[Speeds, TimeSpent]]
    latest: Diagnosis | None

    @property
    def had_steps(self) -> bool:
        return bool(self.latest and self.latest.replicas)

    def usual(self, of: Callable[[Speeds, TimeSpent], float]) -> float:
        return median(of(*each) for each in self.known)


def work_changes(
    before: list[Sample], after: list[Sample], point: str, tolerance: float
) -> list[WorkChange]:
    old, new = _side(before), _side(after)
    if not (old.known and new.known):
        return []
    if (buffers := after[0].buffered) != before[-1].buffered:  # which hides all the rest
        told = "tokens now come in bursts" if buffers else "tokens no longer come in bursts"
        return [WorkChange(point, "the frontend", buffers, told)]
    least = max(tolerance, _LEAST_CHANGE)
    costs = [*_cache(old, new), *_first_token(old, new, least), *_decoding(old, new, least)]
    found = [*costs, *_waits(old, new, alone=not costs)]
    return [WorkChange(point, *each) for each in found]


def _side(samples: list[Sample]) -> _Side:
    each = [sample.diagnosis for sample in samples if sample.diagnosis]
    known = [(own.speeds, own.time_ms) for own in each if own.speeds and own.time_ms]
    return _Side(known, each[-1] if each else None)


def _cache(old: _Side, new: _Side) -> Iterator[_Found]:
    was, now = (
        side.usual(lambda s, _: 1 - s.fresh_tokens / s.prompt_tokens) for side in (old, new)
    )
    if abs(now - was) > _LEAST_HITS:
        hits = (percent(round(max(0, share), 2)) for share in (was, now))
        yield "the cache", now < was, "it had {} of the prompt tokens, and now has {}".format(*hits)


def _decoding(old: _Side, new: _Side, least: float) -> Iterator[_Found]:
    streams = min(side.usual(lambda s, _: s.streams) for side in (old, new))
    was, now = (
        side.usual(lambda s, _: (s.token_ms or 0) + s.token_ms_per_stream * (streams - s.streams))
        for side in (old, new)
    )
    if 0 < min(was, now) < max(was, now) / (1 + least):
        told = f"in a batch of {max(1, streams):,.0f}, a token took {number(was)} ms"
        yield "decoding", now > was, f"{told}, and now takes {number(now)}"


def _first_token(old: _Side, new: _Side, least: float) -> Iterator[_Found]:
    sides = old, new
    fresh = min(side.usual(lambda s, _: s.fresh_tokens) for side in sides)
    reads = [side.usual(lambda s, _: s.read_ms * fresh / s.fresh_tokens) for side in sides]
    entries = [side.usual(lambda s, _: s.entry_ms) for side in sides]
    totals = [read + entry for read, entry in zip(reads, entries, strict=True)]
    # The rest of a first token's time holds a step or two, and in a batch it is not known how many.
    steps = [side.usual(lambda s, _: s.token_ms or 0) for side in sides]
    in_a_batch = max(side.usual(lambda s, _: s.streams) for side in sides) > 1.5
    doubt_ms = 2.5 * abs(steps[1] - steps[0]) + 1.2 * max(steps) * in_a_batch
    least_ms = max(least * min(totals), _LEAST_MS)
    # The two parts can be compared only if both results measured them, and in the same way.
    apart = (
        min(side.usual(lambda s, _: s.told_apart) for side in sides)
        and old.had_steps == new.had_steps
    )
    was, now = reads if apart else totals
    if abs(now - was) > (max(least * min(reads), least_ms / 2) if apart else least_ms + doubt_ms):
        told = f"a prompt of {fresh:,.0f} tokens took {number(was)} ms, and now takes {number(now)}"
        yield "prefill", now > was, told
    was, now = entries
    if apart and abs(now - was) > least_ms + doubt_ms:
        told = f"apart from its prompt, a first token took {number(was)} ms, and now takes {number(now)}"
        yield "the frontend", now > was, told


def _waits(old: _Side, new: _Side, *, alone: bool) -> Iterator[_Found]:
    least_ms = max(
        _LEAST_MS, _LEAST_OF_TTFT * old.usual(lambda _, spent: spent.queue + spent.prefill)
    )
    was, now = (side.usual(lambda _, spent: spent.stalls) for side in (old, new))
    if stalled := abs(now - was) > max(least_ms, min(was, now)):
        yield (
            "stalls",
            now > was,
            f"they cost a request {number(was)} ms, and now cost {number(now)}",
        )
    was, now = (side.usual(lambda _, spent: spent.queue) for side in (old, new))
    causes = new.latest.causes[:1] if new.latest else []
    is_full = any(cause.code in ("batch_full", "kv_full") for cause in causes)
    if abs(now - was) > least_ms and (is_full or (alone and not stalled)):
        why = "".join(f" ({cause.code})" for cause in causes if now > was)
        yield (
            "queueing",
            now > was,
            f"a request waited {number(was)} ms, and now waits {number(now)}{why}",
        )
