"""From excerpts of a run to its diagnosis."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from msgspec.structs import replace

from orchestrator.columns import goodness
from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.console import percent
from orchestrator.diagnosis.blame import MOST_OF_THE_LIMIT, Blame, blame_misses, blame_slow_requests
from orchestrator.diagnosis.delays import Delays
from orchestrator.diagnosis.engine_view import EngineView
from orchestrator.diagnosis.evidence import HAPPENED, evidence_of
from orchestrator.diagnosis.excerpt import Excerpt, Server
from orchestrator.diagnosis.pictures import (
    Bar,
    Spent,
    mean_time_ms,
    speeds_of,
    spent_of,
    timeline_of,
)
from orchestrator.diagnosis.remedies import remedy_of, run_that_would_tell
from orchestrator.diagnosis.shares import CODES
from orchestrator.store.diagnosis import Cause, Code, Diagnosis

_LEAST_SHARE = 0.08  # of the requests explained, for a cause to be named
# With no SLO, so many of all requests must be slow for a cause: fewer if it is plainly a fault.
_SLOW_SHARE, _SLOW_SHARE_OF_A_FAULT, _FEWEST_SLOW = 0.1, 0.01, 3
_FAILURES: tuple[Code, ...] = ("rate_limit", "errors", "bad_answers")
_FAULTS: tuple[Code, ...] = ("stalls", "cold_start", *_FAILURES)


@dataclass(frozen=True)
class Question:
    """What the verdict leaves to explain."""

    about: Literal["misses", "slow_requests"] | None
    limits: dict[str, float]
    undelayed: goodness.Latency  # without our own delay
    overloaded: bool


@dataclass(frozen=True)
class Explanation:
    diagnosis: Diagnosis
    spent: list[Spent]
    timeline: Callable[[], list[Bar]]


@dataclass(frozen=True)
class _Examined:
    causes: dict[Code, list[Cause]]  # each with any rival
    blamed: Floats  # how many requests each code has
    requests: int
    figures: Diagnosis
    spent: Spent | None
    timeline: Callable[[], list[Bar]]


def diagnose(
    excerpts: Iterable[Excerpt], server: Server, question: Question, requests: int
) -> Explanation:
    """`requests` is how many the whole run has. Each excerpt stands for as many of its misses."""
    examined = [_examined(excerpt, server, question) for excerpt in excerpts]
    spent = [each.spent for each in examined if each.spent]
    worst = max(examined, key=lambda each: (each.blamed.sum(), each.requests))
    seen = sum(each.requests for each in examined)
    examined_share = round(min(1, seen / max(1, requests)), 4)
    diagnosis = replace(worst.figures, examined_share=examined_share, time_ms=mean_time_ms(spent))
    if not (explained := [each for each in examined if each.causes]):
        return Explanation(diagnosis, spent, list)
    shares = np.mean([each.blamed / each.blamed.sum() for each in explained], axis=0)
    noun, causes = "misses" if question.about == "misses" else "slow requests", dict[Code, Cause]()
    for place in np.argsort(-shares, kind="stable"):
        code, share = CODES[place], round(float(shares[place]), 3)
        having = [each for each in explained if code in each.causes]
        if having and (share >= _LEAST_SHARE or not causes):
            for cause in max(having, key=lambda each: each.blamed[place]).causes[code]:
                told = f"{percent(round(share, 2))} of the {noun} {HAPPENED[cause.code]}."
                if cause.code != code:
                    told = f"Or else they {HAPPENED[cause.code]}: the token times fit both."
                evidence = f"{told} {cause.evidence}".strip()
                causes.setdefault(cause.code, replace(cause, share=share, evidence=evidence))
    count = round(sum(each.blamed.sum() for each in explained))
    diagnosis = replace(
        diagnosis, causes=list(causes.values()), explains=question.about, requests=count
    )
    return Explanation(diagnosis, spent, worst.timeline)


def _examined(excerpt: Excerpt, server: Server, question: Question) -> _Examined:
    rows, delays, figures, spent = excerpt.rows, None, Diagnosis(), None
    if (excerpt.served & excerpt.chosen).sum() > max(0, (rows.answered & excerpt.chosen).sum() / 2):
        long_prompt_s = question.limits.get("ttft_ms", 0) / 1000 * MOST_OF_THE_LIMIT
        delays = Delays(EngineView(excerpt, server), long_prompt_s)
        spent, replicas = spent_of(delays), delays.view.replicas
        figures = Diagnosis(
            replicas=replicas.count if replicas.is_sharp else None, speeds=speeds_of(delays)
        )
    requests = int(excerpt.chosen.sum())
    if question.about is None:
        return _Examined({}, np.zeros(len(CODES)), requests, figures, spent, list)
    if question.about == "misses":
        blame = blame_misses(excerpt, server, delays, question.limits, question.undelayed)
        blamed = blame.shares.sum(axis=0)
    else:
        blame = blame_slow_requests(excerpt, server, delays, overloaded=question.overloaded)
        faults = _FAILURES if delays and delays.view.may_misplace else _FAULTS
        blamed = _worth_naming(blame, int((excerpt.chosen & rows.measured).sum()), faults, question)
    codes = [code for code, count in zip(CODES, blamed, strict=True) if count > 0.02 * blamed.sum()]
    causes = {code: list(_causes(code, excerpt, server, delays, blame, question)) for code in codes}
    timeline = partial(timeline_of, excerpt, delays, blame.shares[:, blamed.argmax()], blame.worst)
    return _Examined(causes, blamed, requests, figures, spent, timeline)


def _worth_naming(
    blame: Blame, requests: int, faults: tuple[Code, ...], question: Question
) -> Floats:
    blamed = blame.shares.sum(axis=0)
    least = np.where(np.isin(CODES, faults), _SLOW_SHARE_OF_A_FAULT, _SLOW_SHARE) * requests
    worth = question.overloaded or (blamed >= np.maximum(least, min(_FEWEST_SLOW, requests))).any()
    return np.asarray(blamed * worth)


def _causes(
    code: Code,
    excerpt: Excerpt,
    server: Server,
    delays: Delays | None,
    blame: Blame,
    question: Question,
) -> Iterator[Cause]:
    """The cause, and then any that the evidence fits as well. Their shares are yet to be set."""
    blamed = blame.of(code) > 0
    rival = _rival(code, delays, blamed[excerpt.served]) if delays else None
    evidence = evidence_of(code, excerpt, server, delays, blamed)
    remedy = remedy_of(code, excerpt, server, delays, blamed, question.limits)
    yield Cause(code, 0, evidence, remedy, rival)
    if rival:
        remedy = remedy_of(rival, excerpt, server, delays, blamed, {})
        yield Cause(
            rival,
            0,
            "",
            f"{run_that_would_tell(code, server, delays, rival)} If so: {remedy}",
            code,
        )


def _rival(code: Code, delays: Delays, blamed: Mask) -> Code | None:
    if not blamed.any():
        return None
    queue = delays.queue
    waits = (queue.ceiling, delays.wait_s), (queue.front, delays.view.front_s)
    for ceiling, waited_s in waits:
        if ceiling.code == code and np.median(waited_s[blamed] - delays.own_s[blamed]) > 0:
            return ceiling.rival
    if queue.own.told_apart or delays.view.buffered:
        return None
    rivals: dict[Code, Code] = {"long_prompts": "frontend", "frontend": "long_prompts"}
    return rivals.get(code)
