"""Throughput and open streams, and the figures for each URL, peer, dataset, stage, turn and so on."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from orchestrator.columns import goodness
from orchestrator.columns.chunks import BIN_S
from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.columns.rows import DELIVERING, Grouping, Rows, metrics_of, only
from orchestrator.columns.sections import Values
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.doubt import figures_and_doubt_by
from orchestrator.reducer.sessions import CACHE_COUNTS, cache_is_known, hit_shares
from orchestrator.store.summary import Group, Headline, Level, Streams, Throughput

_GROUPINGS: dict[str, Grouping] = {"header": "header_value"}  # and the column that each goes by
_GROUPINGS |= {"url": "url", "peer": "peer", "dataset": "dataset", "stage": "stage", "turn": "turn"}
_MOST_GROUPS = 64


def throughput_of(run: Analysis) -> Throughput:
    amounts = map(run.requests.total, _delivered(run.inside))
    return Throughput(run.offered_per_s, *map(run.per_s, amounts))


def _delivered(inside: Callable[[Floats], Mask]) -> list[Values]:
    """What each request adds to the requests, input tokens and output tokens of a span of time."""
    return [
        lambda r: r.where("status", "ok") & inside(r.end_s),
        lambda r: only(r.where("status", *DELIVERING) & inside(r.prefilled_s), r.input_tokens),
        lambda r: only(r.where("status", *DELIVERING), r.window_tokens),
    ]


def _stage_throughput(run: Analysis, number: int) -> Throughput:
    """What happened during a stage, whichever stage the requests were due in."""
    spans = [stage for stage in run.manifest.stages if stage.number == number]
    since_s, until_s = spans[0].start_s, min(spans[-1].end_s, run.window_s[1])
    if until_s <= since_s:
        return Throughput()

    def during(times_s: Floats) -> Mask:
        return np.asarray((times_s >= since_s) & (times_s < until_s))

    offered = run.manifest.requests_by_stage.get(number)  # some may never have got a slot
    if not offered or until_s <= spans[-1].end_s - 1e-6:
        offered = run.requests.count(lambda r: during(r.due_s))
    so_far = np.append(0, run.digest.token_bins.cumsum())
    output = np.ptp(np.interp([since_s, until_s], np.arange(len(so_far)) * BIN_S, so_far))
    amounts = offered, *map(run.requests.total, _delivered(during)[:2]), output
    return Throughput(*(float(amount / (until_s - since_s)) for amount in amounts))


def groups_of(run: Analysis) -> dict[str, dict[str, Group]]:
    """Figures for each value of anything that had several."""
    found = {grouping: _groups(run, column) for grouping, column in _GROUPINGS.items()}
    return {grouping: groups for grouping, groups in found.items() if groups}


def _groups(run: Analysis, column: Grouping) -> dict[str, Group]:
    def totals(of: Values) -> Counter[int]:
        return run.requests.totals_by(lambda r: r[column], of)

    sizes, texts = totals(lambda r: r.measured), list(run.requests.labels.codes[column])
    if len(sizes) < (1 if column in ("header_value", "dataset", "stage") else 2):
        return {}
    keys = [key for key, _ in sizes.most_common(_MOST_GROUPS)]
    keys.sort(key=texts.__getitem__ if texts else None)
    metrics = [figures_and_doubt_by(run, m, column, keys) for m in metrics_of(Headline)]
    ok, failed = totals(lambda r: r.ok), totals(lambda r: r.failed)
    judged = totals(goodness.judged)
    good = totals(
        lambda r: goodness.judged(r) & (goodness.worst_ratio_to_limit(r, run.slo.limits) <= 1)
    )
    delivered = list(map(totals, _delivered(run.inside)))
    known = cache_is_known(run)
    cached = list(map(totals, CACHE_COUNTS))
    shares = {key: hit_shares([amounts[key] for amounts in cached], known) for key in keys}

    def throughput(key: int) -> Throughput:
        if column == "stage":
            return _stage_throughput(run, key)
        offered = run.offered_per_s if sizes[key] == run.measured else run.per_s(sizes[key])
        return Throughput(offered, *(run.per_s(amounts[key]) for amounts in delivered))

    return {
        texts[key] if texts else str(key): Group(
            requests=int(sizes[key]),
            ok=int(ok[key]),
            failed=int(failed[key]),
            latency_ms=Headline(*(metric[key][0] for metric in metrics)),
            doubt_ms=Headline(*(metric[key][1] for metric in metrics)),
            throughput=throughput(key),
            attainment=good[key] / judged[key] if run.slo.limits and judged[key] else None,
            cache_hit_share=shares[key][0],
            ideal_cache_hit_share=shares[key][1],
        )
        for key in keys
    }


def spans_s(rows: Rows, phase: str) -> tuple[Floats, Floats]:
    """When each sent request began and ended `waiting` for its first token, `decoding`, or `open`."""
    sent = ~np.isnan(rows.sent_s)
    sent_s, end_s = rows.sent_s[sent], rows.end_s[sent]
    first_s = np.fmin(rows.first_token_s[sent], end_s)
    return first_s if phase == "decoding" else sent_s, first_s if phase == "waiting" else end_s


def streams_of(run: Analysis) -> Streams:
    levels = (_level(run, phase) for phase in ("waiting", "decoding", "open"))
    return Streams(run.scenario.load.concurrency, *levels)


def _level(run: Analysis, phase: str) -> Level[int]:
    """The mean and most streams in a phase. Times past a section's end are carried to the next one."""
    seconds, level, most, opens, closes = 0.0, 0, 0, np.zeros(0), np.zeros(0)
    for rows in run.requests:
        since_s, until_s = (times.clip(*run.window_s) for times in spans_s(rows, phase))
        seconds += (until_s - since_s).sum()
        opens = np.sort(np.append(opens, since_s[since_s < until_s]))
        closes = np.sort(np.append(closes, until_s[since_s < until_s]))
        opened, closed = (int(times.searchsorted(rows.until_s)) for times in (opens, closes))
        at_once = level + np.arange(1, opened + 1) - closes.searchsorted(opens[:opened], "right")
        most, level = int(at_once.max(initial=most)), level + opened - closed
        opens, closes = opens[opened:], closes[closed:]
    return Level(run.per_s(seconds), most)
