"""Throughput and open streams, and the figures for each URL, peer, dataset, stage, turn and so on."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from msgspec.structs import replace

from orchestrator.columns import goodness
from orchestrator.columns.chunks import BIN_S
from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.columns.rows import DELIVERING, Grouping, Rows, metrics_of, only
from orchestrator.columns.sections import Values
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.doubt import figures_and_doubt_by
from orchestrator.reducer.sessions import CACHE_COUNTS, cache_is_known, hit_shares
from orchestrator.reducer.slo import latency_intervals
from orchestrator.store.summary import Group, Headline, Level, Streams, Throughput

_GROUPINGS: dict[str, Grouping] = {"header": "header_value"}  # and the column that each goes by
_GROUPINGS |= {
    "url": "url",
    "peer": "peer",
    "dataset": "dataset",
    "stage": "stage",
    "turn": "chat_turn",
}
_MOST_GROUPS = 64


def throughput_of(run: Analysis) -> Throughput:
    return _throughput(run, run.offered_per_s, map(run.requests.total, _delivered(run.inside)))


def _throughput(run: Analysis, offered_per_s: float | None, amounts: Iterable[float]) -> Throughput:
    requests, prompt, output, inputs = map(run.per_s, amounts)
    return Throughput(offered_per_s, requests, prompt, output, inputs or None)


def _delivered(inside: Callable[[Floats], Mask]) -> list[Values]:
    """What each request adds to a span of time: requests, input and output tokens, and inputs."""
    return [
        lambda r: r.where("status", "ok") & inside(r.end_s),
        lambda r: only(r.where("status", *DELIVERING) & inside(r.prefilled_s), r.input_tokens),
        lambda r: only(r.where("status", *DELIVERING), r.window_tokens),
        lambda r: r.inputs.clip(0) * (r.where("status", "ok") & inside(r.end_s)),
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
    inputs = run.requests.total(_delivered(during)[3]) / (until_s - since_s)
    return replace(
        Throughput(*(float(amount / (until_s - since_s)) for amount in amounts)),
        inputs_per_s=inputs or None,
    )


def groups_of(run: Analysis, *, growing: bool = False) -> dict[str, dict[str, Group]]:
    """Figures for each value of anything that had several."""
    found = {grouping: _groups(run, column) for grouping, column in _GROUPINGS.items()}
    if len(tenants := found["dataset"]) > 1:
        for name, group in tenants.items():
            tenants[name] = replace(group, intervals_ms=latency_intervals(run, growing, name)[0])
    return {grouping: groups for grouping, groups in found.items() if groups}


def _groups(run: Analysis, column: Grouping) -> dict[str, Group]:
    def totals(of: Values) -> Counter[int]:
        return run.requests.totals_by(lambda r: r[column], of)

    sizes, texts = totals(lambda r: r.measured), list(run.requests.labels.codes[column])
    if len(sizes) < (1 if column in ("header_value", "dataset", "stage") else 2):
        return {}
    if column in ("url", "peer") and _follows_the_tenant(run, column):
        return {}
    keys = [key for key, _ in sizes.most_common(_MOST_GROUPS)]
    keys.sort(key=texts.__getitem__ if texts else None)
    metrics = [figures_and_doubt_by(run, m, column, keys) for m in metrics_of(Headline)]
    ok, failed = totals(lambda r: r.ok), totals(lambda r: r.failed)
    bad = totals(lambda r: r.measured & r.bad)
    judged, right = totals(goodness.judged), totals(lambda r: goodness.judged(r) & r.right)
    good = totals(
        lambda r: goodness.judged(r) & (goodness.worst_ratio_to_limit(r, run.limits(r)) <= 1)
    )
    delivered = list(map(totals, _delivered(run.inside)))
    known = cache_is_known(run)
    cached = list(map(totals, CACHE_COUNTS))
    shares = {key: hit_shares([amounts[key] for amounts in cached], known) for key in keys}

    def throughput(key: int) -> Throughput:
        if column == "stage":
            return _stage_throughput(run, key)
        offered = run.offered_per_s if sizes[key] == run.measured else run.per_s(sizes[key])
        return _throughput(run, offered, (amounts[key] for amounts in delivered))

    return {
        texts[key] if texts else str(key): Group(
            requests=int(sizes[key]),
            ok=int(ok[key]),
            failed=int(failed[key]),
            latency_ms=Headline(*(metric[key][0] for metric in metrics)),
            doubt_ms=Headline(*(metric[key][1] for metric in metrics)),
            throughput=throughput(key),
            attainment=good[key] / judged[key] if run.goals and judged[key] else None,
            cache_hit_share=shares[key][0],
            ideal_cache_hit_share=shares[key][1],
            judged=int(judged[key]),
            right=int(right[key]),
            bad=int(bad[key]),
        )
        for key in keys
    }


def _follows_the_tenant(run: Analysis, column: Grouping) -> bool:
    """Each tenant has one value, so its figures would only be repeated."""

    def values(name: str) -> int:
        return len(run.requests.totals_by(lambda r: r[column], lambda r: r.of_tenant(name)))

    names = run.requests.labels.codes["dataset"]
    return len(names) > 1 and all(values(name) < 2 for name in names)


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
    """The mean and most streams in a phase, inside the window."""
    start_s, end_s = run.window_s

    def seconds(rows: Rows) -> Floats:
        since_s, until_s = (times.clip(start_s, end_s) for times in spans_s(rows, phase))
        return np.asarray(until_s - since_s)

    def changes(rows: Rows) -> tuple[int, int, int | None]:
        """From the section's start: to its end, to the window's start, and to its peak in the window."""
        at_s, levels = rows.stored("at_ns") / 1e9, np.append(0, rows.stored(phase).cumsum())
        settled = np.diff(at_s, append=np.inf) > 0  # all changes at one time take effect together
        inside = levels[1:][settled & (at_s > start_s) & (at_s < end_s)]
        peak = int(inside.max()) if len(inside) else None
        return int(levels[-1]), int(levels[at_s.searchsorted(start_s, "right")]), peak

    level = at_start = most = 0
    for to_end, to_start, peak in run.changes.map(changes):
        most = most if peak is None else max(most, level + peak)
        level, at_start = level + to_end, at_start + to_start
    return Level(run.per_s(run.requests.total(seconds)), max(most, at_start) * (start_s < end_s))
