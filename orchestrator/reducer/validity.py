"""Judges the measurement before the server: did our own behaviour change what the run says?

Our delay makes a run invalid if it could have moved a figure from p50 to p99, if the server got
less load than was asked for, or if it decides the SLO. The cause is then traced to a client that
had too much work or too little of a core, since their remedies are opposite.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np

from orchestrator.columns.goodness import FROM_DUE
from orchestrator.columns.percentiles import Floats
from orchestrator.columns.rows import Rows, only
from orchestrator.console import counted, number, one_line, percent
from orchestrator.findings import Finding
from orchestrator.reducer import doubt
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.manifest import ClientEntry
from orchestrator.store.summary import COLUMNS, OUR_DELAY, Latencies

CLIENT_LIMITS = (*OUR_DELAY, "client_errors")
_DECISIVE = ("p50", "p90", "p95", "p99")
_NAMES = {"ttft": "TTFT", "first_answer": "first answer", "tpot": "TPOT", "itl": "ITL"}
_NAMES |= {"e2e": "E2E", "ttft_from_due": "TTFT from due", "e2e_from_due": "E2E from due"}
_HICCUP_REQUESTS, _HICCUP_SHARE = 10, 0.25
_LEAST_IDLE_MS = 50  # of each slot; one slow connection must not spoil a run of a few requests
_SATURATED_CPU = 0.7
_UNSUPPLIED_NS = 50_000_000

Figure = tuple[str, str]  # a metric, and one of its columns


def judge_validity(
    run: Analysis, latency: Latencies, doubts: Latencies, slo_in_doubt: str | None
) -> Iterator[Finding]:
    doubtful = [each for each in product(_NAMES, COLUMNS) if doubt.matters(latency, doubts, *each)]
    symptoms = {
        "throughput": _idle_slots(run) or _sent_too_late(run),
        "latency_ms.send_lag": _late_sends(run, doubtful, latency, doubts),
        "doubt_ms": _late_reads(doubtful, doubts),
        "slo": slo_in_doubt,
    }
    paths = tuple(f"latency_ms.{metric}.{name}" for metric, name in doubtful)
    if any(symptoms.values()):
        code, cause, remedy = _cause(run)
        message = " ".join([*filter(None, symptoms.values()), cause])
        touched = tuple(name for name in ("throughput", "slo") if symptoms[name])
        yield Finding(code, message, remedy, "invalid", touched + paths)
    elif doubtful:
        listed = "; ".join(_moved(each, doubts) for each in reversed(dict(doubtful[::-1]).items()))
        message = f"A hiccup of ours touched a few requests, and may have moved {listed}."
        remedy = "Do not rely on the figures marked ±."
        yield Finding("figures_in_doubt", message, remedy, figures=paths)
    yield from _client_errors(run)
    yield from _incompleteness(run)


def _moved(figure: Figure, doubts: Latencies) -> str:
    metric, name = figure
    return f"{_NAMES[metric]} {name.replace('_', '.')} by {number(doubts.figure(*figure))} ms"


def _worst(figures: list[Figure], doubts: Latencies) -> Figure | None:
    decisive = [figure for figure in figures if figure[1] in _DECISIVE]
    return max(decisive, key=lambda figure: doubts.figure(*figure) or 0, default=None)


def _late_reads(doubtful: list[Figure], doubts: Latencies) -> str | None:
    worst = _worst([figure for figure in doubtful if figure[0] not in FROM_DUE], doubts)
    told = "Merged reads: our clients read so late that chunks shared one time"
    return worst and f"{told}, which may have moved {_moved(worst, doubts)}."


def _late_sends(
    run: Analysis, doubtful: list[Figure], latency: Latencies, doubts: Latencies
) -> str | None:
    """A few late sends leave the load as it was asked for, and the server's own figures exact."""
    worst = _worst([figure for figure in doubtful if figure[0] in FROM_DUE], doubts)
    if worst is None:
        return None
    metric = worst[0]

    def lag_ms(rows: Rows) -> Floats:
        return only(~np.isnan(rows.latency(metric)), rows.charged_lag)

    def allowed_ms(rows: Rows) -> Floats:
        return np.maximum(doubt.SEND_FLOOR_MS, doubt.SHARE * doubt.without_our_delay(rows, metric))

    late = run.requests.count(lambda r: lag_ms(r) > allowed_ms(r))
    if late < min(_HICCUP_REQUESTS, max(3, _HICCUP_SHARE * getattr(latency, metric).count)):
        return None
    return (
        f"Send lag: our clients sent {counted(late, 'request')} late, by up to "
        f"{number(run.requests.most(lag_ms))} ms, which moved {_moved(worst, doubts)}."
    )


def _idle_slots(run: Analysis) -> str | None:
    """Where a request waits for a slot, our lag is only a little more think time."""
    total = run.requests.total
    idle_ms = total(lambda r: r.own_lag[r.measured & (r.closed_loop | (r.cap_wait > 0))])
    held_ms = total(lambda r: ((r.end_s - r.due_s) * 1000 - r.cap_wait)[r.measured])
    all_ms = held_ms + 1000 * run.scenario.load.think_time * run.measured
    slots = all_ms / 1000 / max(run.window_s[1] - run.window_s[0], 1e-9)
    if idle_ms <= max(doubt.SHARE * all_ms, _LEAST_IDLE_MS * max(1, slots)):
        return None
    opening_ms = total(lambda r: r.own_lag[r.measured & (r.due_s == 0)])
    return (
        f"Send lag: the slots stood idle for {percent(round(idle_ms / all_ms, 3))} of their time, "
        "waiting for our clients, so the server had fewer streams than were asked for."
    ) + " Most of that was at the start, which load.warmup leaves out." * (opening_ms > idle_ms / 2)


def _sent_too_late(run: Analysis) -> str | None:
    """However slow the server, the load is not as asked if much of it left after its time."""
    if run.manifest.closed_loop or not run.measured:
        return None
    first_s = run.requests.least(lambda r: r.due_s[r.measured])
    span_s = run.requests.most(lambda r: r.due_s) - first_s
    allowed_ms = doubt.SHARE * max(1.0, span_s) * 1000
    late = run.never_reached + run.requests.count(lambda r: r.measured & (r.own_lag > allowed_ms))
    if late <= doubt.SHARE * (run.measured + run.never_reached):
        return None
    return (
        f"Send lag: {counted(late, 'request')} left over {number(allowed_ms)} ms "
        "late or never, so the server did not get the load that was asked for."
    )


def _cause(run: Analysis) -> tuple[str, str, str]:
    clients = run.manifest.clients
    worst = max(clients, key=lambda entry: (entry.behind_ns, entry.stalled_ns))
    neighbours = Counter(entry.node for entry in clients)[worst.node]
    name = f"Client {worst.client} on {worst.node}"
    if worst.cores and neighbours > worst.cores:
        return (
            "client_starved",
            f"Starved: {neighbours} clients shared {counted(worst.cores, 'core')} on {worst.node}.",
            f"Use fewer, like cluster.clients={max(1, worst.cores - 1)}, or add machines.",
        )
    share = _cpu_while_behind(worst)
    if share < _SATURATED_CPU:
        return (
            "client_starved",
            f"{name} was starved: it had a core for only {percent(round(share, 2))} of the time "
            "that it was behind.",
            "Run it on a quieter machine, apart from the server and other work; more clients would "
            "not help.",
        )
    remedy = "More clients are needed: raise cluster.clients, with a free core for each."
    if worst.cores and neighbours >= worst.cores - 1:
        remedy += " That machine has none to spare, so add machines or lower the load."
    return "client_saturated", f"{name} was saturated: it had its core, but too much work.", remedy


def _cpu_while_behind(entry: ClientEntry) -> float:
    """If it was never far behind, its many small costs were the delay."""
    return entry.behind_cpu_ns / entry.behind_ns if entry.behind_ns else 1


def _client_errors(run: Analysis) -> Iterator[Finding]:
    for error in [error for error in run.digest.errors() if error.status == "client_error"]:
        cause, _, remedy = one_line(error.message).partition("; ")
        message = f"{counted(error.count, 'request')} failed on our side: {cause}."
        remedy = remedy and f"{remedy[0].upper()}{remedy[1:]}."
        yield Finding("client_errors", message, remedy or None, "invalid", ("requests",))


def _incompleteness(run: Analysis) -> Iterator[Finding]:
    manifest, rows, why = run.manifest, len(run.requests), None
    if manifest.state == "running":
        why = "its driver died, was cut off, or is still going. These figures cover what it wrote"
    elif manifest.state == "aborted":
        why = manifest.state_detail
    elif rows < (manifest.records or 0):
        why = f"the folder has {rows:,} of its {manifest.records:,} records"
    if why:
        message = f"The run is incomplete: {why}."
        yield Finding("incomplete", message, None, "invalid", ("requests",))
    lost = Counter((entry.node, entry.lost) for entry in manifest.clients if entry.lost)
    for (node, how), clients in lost.items():
        message = (
            f"We lost {counted(clients, 'client')} on {node}: {how}. The last seconds of records "
            "from there are missing, and that share of the load from then on."
        )
        yield Finding("client_lost", message, "Run again.", "invalid", ("requests", "throughput"))
    unsupplied_ns = max((entry.waited_for_plan_ns for entry in manifest.clients), default=0)
    if unsupplied_ns > _UNSUPPLIED_NS:
        yield Finding(
            "driver_too_slow",
            f"A client was starved of requests for {unsupplied_ns / 1e9:.1f} s: its collector could not "
            "prepare them fast enough.",
            "Leave a core free on each node (or for the driver), or give the dataset its own lengths.",
            "invalid",
            ("throughput",),
        )
