"""Counts what came of checking the answers, and compares the bad ones' share at low and high load."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask, percentile
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import Answers, AnswersAtLoad, AnswersByLoad

_BINS = 100_000


def answers_of(run: Analysis) -> Answers:
    def count(which: Callable[[Rows], Mask]) -> int:
        return run.requests.count(lambda r: r.measured & which(r))

    def having(*outcomes: str) -> int:
        return count(lambda r: r.where("check", *outcomes))

    checked, bad = count(lambda r: r.checked), count(lambda r: r.checked & r.bad)
    return Answers(
        empty=count(lambda r: r.empty),
        filtered=count(lambda r: r.filtered),
        checked=checked,
        malformed=having("malformed"),
        wrong=having("wrong"),
        cut_off=having("cut_off", "cut_at_length"),
        cut_at_length=having("cut_at_length"),
        no_schema=having("no_schema"),
        unchecked=having("unchecked"),
        presumed_bad=count(lambda r: r.bad & ~r.checked),
        reasons=dict(sorted(run.digest.reasons.items(), key=lambda each: (-each[1], each[0]))),
        examples=run.digest.examples,
        by_load=list(_by_load(run)) if 0 < bad < checked else [],
    )


def sample_worth(run: Analysis, own: Callable[[Rows], Mask]) -> float | None:
    """How many requests a sample of answers is worth, by Kish's formula. None if all were checked."""
    if not run.requests.count(lambda r: own(r) & r.where("check", "unchecked")):
        return None

    def weights(rows: Rows) -> Floats:
        return (
            rows.sample_weight[own(rows) & ~rows.where("check", "unchecked")].clip(1).astype(float)
        )

    squares = run.requests.total(lambda r: weights(r) ** 2)
    return max(1.0, round(run.requests.total(weights) ** 2 / max(1, squares), 1))


def _by_load(run: Analysis) -> Iterator[AnswersByLoad]:
    """Each tenant apart, since one that errs more may also come when the server is busy."""
    others_open = _open_before(run)
    for name in sorted(run.requests.labels.codes["dataset"]) or [""]:

        def own(rows: Rows, name: str = name) -> Mask:
            return rows.measured & rows.checked & rows.of_tenant(name)

        if not run.requests.count(lambda r: own(r) & r.bad):
            continue
        levels = run.requests.samples(lambda r: others_open(r)[own(r)])
        middle = percentile(levels, 50)
        middle -= 0.5 * (middle == percentile(levels, 100))

        def side(rows: Rows, high: bool, middle: float = middle) -> Mask:
            return np.asarray(own(rows) & ((others_open(rows) > middle) == high))

        low, high = (_at_load(run, partial(side, high=each), others_open) for each in (False, True))
        yield AnswersByLoad(name, low, high)


def _at_load(
    run: Analysis, which: Callable[[Rows], Mask], others_open: Callable[[Rows], Floats]
) -> AnswersAtLoad:
    checked = run.requests.count(which)
    streams = 1 + run.requests.total(lambda r: others_open(r)[which(r)]) / max(1, checked)
    return AnswersAtLoad(round(streams, 1), checked, run.requests.count(lambda r: which(r) & r.bad))


def _open_before(run: Analysis) -> Callable[[Rows], Floats]:
    """How many were open just before each was sent, which its own answer cannot have changed."""
    bin_s = max(run.end_s, 1e-6) / _BINS

    def bins(times_s: Floats) -> Ints:
        return (or_zero(times_s) // bin_s).clip(0, _BINS).astype(np.int64)

    def changes(rows: Rows) -> Ints:
        sent = ~np.isnan(rows.sent_s)
        opened, closed = (
            np.bincount(bins(times_s[sent]) + 1, minlength=_BINS + 2)
            for times_s in (rows.sent_s, rows.end_s)
        )
        return opened - closed

    levels: Floats = run.requests.combined(changes).cumsum(dtype=float)
    return lambda rows: levels[bins(rows.sent_s)]
