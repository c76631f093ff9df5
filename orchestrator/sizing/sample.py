"""A large sample of a scenario's sessions, straight from its plan, for the replays of a search.

A predicted run has too few requests to show the tail of their lengths. It is needed only for what
the plan cannot know: how much of what could be cached really was.
"""

from dataclasses import dataclass, replace

import msgspec
import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.errors import InputError
from orchestrator.plan.plan import Plan
from orchestrator.prompts.graphs import timeline_s
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.scenario.schema import Load, Scenario
from orchestrator.store.twin import Twin
from orchestrator.twin.traffic import Traffic
from orchestrator.virtual.twin import as_heard_by, check_lengths
from workers.dialects.query import text_of
from workers.model.assignment import Sender
from workers.model.corpus import Passage
from workers.model.session import Step

_REQUESTS, _MOST_TEXT_TOKENS = 30_000, 3e7
_NEIGHBOURS = 10  # of a run's requests, among which one like ours is drawn
_ALIKE = 0.04  # the share by which lengths of one kind may differ
_SAMPLE_TOKENS = 4096


@dataclass(frozen=True)
class PlanSample:
    traffic: Traffic  # with every hit that the plan allows. Each session begins at time 0.
    cancelled: Mask
    failing: float  # the share of requests that are too long for the server

    def as_in(self, rows: Rows) -> Traffic:
        """With the hits that requests of about the same kind got in a predicted run."""
        traffic, told = self.traffic, rows.ok
        ideal, got = rows.could_be_cached[told], or_zero(rows.cached_tokens[told])
        kinds, own = _kinds(ideal, rows.input_tokens[told]), _kinds(traffic.cached, traffic.prompt)
        order, known = np.argsort(kinds, kind="stable"), np.unique(kinds)
        nearest = known[((known[1:] + known[:-1]) / 2).searchsorted(own)]
        first = kinds[order].searchsorted(nearest) - _NEIGHBOURS
        last = kinds[order].searchsorted(nearest, "right") + _NEIGHBOURS
        # Misses come in streaks, so each kind's are taken in the run's own order.
        places = first + (last - first) * (np.arange(len(own)) % len(kinds)) // len(kinds)
        split = int((ideal == 0).sum())
        places = np.where(own > 0, places.clip(min=split), places.clip(max=split - 1))
        like = order[places.clip(0, len(order) - 1)]
        cached = np.where(
            ideal[like] > 0, traffic.cached * got[like] / ideal[like].clip(1), got[like]
        )
        cached = np.minimum(cached, traffic.prompt).astype(np.int64)
        output = traffic.output
        if (hung_up := rows.where("status", "cancelled")).any():
            output = np.where(
                self.cancelled, np.maximum(1, or_zero(rows.output_tokens[hung_up]).mean()), output
            )
        return replace(
            traffic,
            cached=cached,
            prefix=np.minimum(traffic.prefix, cached),
            output=output.astype(np.int64),
        )


def _kinds(cached: Floats | Ints, prompt: Floats | Ints) -> Floats:
    """By how much could be cached or, if nothing could, by the prompt's length and below 0."""
    tokens = np.where(cached > 0, cached, prompt)
    return np.asarray(np.copysign(np.round(np.log1p(tokens) / _ALIKE), cached - 0.5))


def sample_of(scenario: Scenario, twin: Twin) -> PlanSample:
    given = scenario.load
    load = Load(
        rate=1,
        requests=_REQUESTS,
        think_time=given.think_time,
        max_pause=given.max_pause,
        cancel=given.cancel,
    )
    heard = replace(as_heard_by(twin, scenario), load=load)
    check_lengths(datasets := Setup(heard, Resources(), offline=True).datasets)
    plan, counter = Plan(heard, datasets), _Counter(twin)
    senders = [each.sender(None, "") for each in datasets]
    unit_s = twin.model.costs.decoding_ns(1, 0) / 1e9
    rows, number = list[tuple[float, ...]](), 0
    while len(rows) < _REQUESTS and counter.counted < _MOST_TEXT_TOKENS:
        session, first = plan.session(number), len(rows)
        steps = session.steps
        spans = timeline_s(steps, unit_s) if len(steps) > 1 else [(0.0, 0.0)]
        contexts = list[float]()  # of each step, with its answer
        for step, (begins_s, _) in zip(steps, spans, strict=True):
            own = counter.tokens(step, senders[session.dataset])
            known = 0 if step.continues is None else contexts[step.continues]
            prompt, output = (known or twin.counting.template) + own, step.expected_tokens
            recorded = step.answer and twin.counting.tokens(text_of(step.answer.get("content")))
            contexts.append(prompt + (recorded or output))
            parent = (
                -1
                if step.from_start
                else max(step.after, key=lambda each: spans[each][1], default=-1)
            )
            after_s = step.pause_s if parent >= 0 else begins_s - spans[0][0]
            ideal = known + (step.shared or 0) * (own if known else prompt)
            cancelled = step.cancel or step.hang_up is not None
            rows.append(
                (after_s, parent + first * (parent >= 0), prompt, output, ideal, number, cancelled)
            )
        number += 1
    return _sample(np.array(rows), scenario, twin)


def _sample(
    rows: "np.ndarray[tuple[int, int], np.dtype[np.float64]]", scenario: Scenario, twin: Twin
) -> PlanSample:
    parent, prompt, output, ideal, session, cancelled = rows[:, 1:].round().astype(np.int64).T
    settings = twin.model.settings(scenario.twin)
    longest = min(settings.limits().longest, twin.context_tokens or settings.context_tokens)
    if (too_long := prompt + output > longest).all():
        raise InputError(
            f"every request is longer than the {longest:,} tokens that the twin takes."
        )
    prompt, output = np.where(too_long, 1, prompt.clip(1)), np.where(too_long, 1, output)
    cached: Ints = np.minimum(ideal, prompt)
    opens = np.diff(session, prepend=-1) > 0
    prefix = np.minimum(cached, int(np.quantile(cached[opens], 0.25)))
    prefixes = max(source.prefixes for source in scenario.dataset.sources.values())
    traffic = Traffic(rows[:, 0], parent, prompt, output, cached, session, prefix, prefixes)
    return PlanSample(traffic, cancelled > 0, float(too_long.mean()))


class _Counter:
    """Of a step's own tokens, as the twin would count them."""

    def __init__(self, twin: Twin) -> None:
        self.counted = 0.0  # in texts that had to be read
        self._counting, self._per_planned = twin.counting, dict[str | None, float]()

    def tokens(self, step: Step, sender: Sender) -> float:
        if sender.corpus and step.input_tokens and step.generated:
            if sender.name not in self._per_planned:
                text = sender.corpus.compose([Passage(0, 0, _SAMPLE_TOKENS)])
                self._per_planned[sender.name] = self._counting.tokens(text) / _SAMPLE_TOKENS
            return step.input_tokens * self._per_planned[sender.name]
        messages = list(step.messages(sender))
        extras = [(step.body or {}).get("tools"), *(each.get("tool_calls") for each in messages)]
        texts = [text_of(each.get("content")) for each in messages]
        texts += [msgspec.json.encode(extra).decode() for extra in extras if extra]
        self.counted += (tokens := self._counting.tokens(" ".join(texts)))
        return tokens
