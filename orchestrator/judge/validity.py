"""Whether the measurement is valid: did our own behaviour change what the run says?

Our delay makes a run invalid if it could have moved a figure from p50 to p99, if the server got
less load than was asked for, or if it decides the SLO. But where the server failed in a way that our
delay cannot explain, that failure is the run's result, and only the moved figures are in doubt. The
delay is traced to a client that had too much work or too little of a core, since their remedies are
opposite.
"""

from collections.abc import Iterator
from itertools import product

from orchestrator.columns.goodness import FROM_DUE
from orchestrator.console import counted, number, one_line, percent
from orchestrator.findings import Finding
from orchestrator.judge.slo import is_within_allowance, miss_share
from orchestrator.store.summary import COLUMNS, Observations, Summary, WorstClient

# A delay of ours matters if it is over both this share of a figure and one of the floors.
DELAY_SHARE = 0.05
SEND_FLOOR_MS = 5.0  # a request's start includes connecting, which the from-due figures count
_READ_FLOOR_MS = 2.0
_DECISIVE = ("p50", "p90", "p95", "p99")
_NAMES = {"ttft": "TTFT", "first_answer": "first answer", "tpot": "TPOT", "itl": "ITL"}
_NAMES |= {"e2e": "E2E", "ttft_from_due": "TTFT from due", "e2e_from_due": "E2E from due"}
_HICCUP_REQUESTS, _HICCUP_SHARE = 10, 0.25
_LEAST_IDLE_MS = 50  # of each slot; one slow connection must not invalidate a short run
_SATURATED_CPU = 0.7
_PLAIN_FAILURE = 0.1  # the share of misses that is a run's main result, even with no SLO
_LONGEST_WAIT_FOR_PLAN_S = 0.05

Doubts = dict[tuple[str, str], float]  # ms, by a metric and one of its columns


def validity_findings(summary: Summary, seen: Observations) -> Iterator[Finding]:
    yield from _our_delay(summary, seen)
    for error in summary.errors:
        if error.status == "client_error":
            failed = f"{counted(error.count, 'request')} failed on our side"
            message = f"{failed}: {one_line(error.message, 400).rstrip('.')}."
            yield Finding("client_errors", message, None, "invalid", ("requests",))
    yield from _losses(summary, seen)


def _our_delay(summary: Summary, seen: Observations) -> Iterator[Finding]:
    doubts = _doubts_that_matter(summary)
    symptoms = {
        "throughput": _idle_slots(summary, seen) or _sent_too_late(seen),
        "latency_ms.send_lag": _late_sends(summary, seen, doubts),
        "doubt_ms": _late_reads(doubts),
        "slo": _decided_slo(summary),
    }
    paths = tuple(f"latency_ms.{metric}.{column}" for metric, column in doubts)
    if any(symptoms.values()) and seen.worst_client:
        code, cause, remedy = _cause(seen.worst_client)
        message = " ".join([*filter(None, symptoms.values()), cause])
        touched = tuple(name for name in ("throughput", "slo") if symptoms[name])
        if touched or not _server_failed_anyway(summary, seen, doubts):
            yield Finding(code, message, remedy, "invalid", touched + paths)
        else:
            message += " That cannot explain how far the server fell short."
            yield Finding("figures_in_doubt", message, remedy, figures=paths)
    elif doubts:
        first_of_each = reversed(dict(reversed(doubts.keys())).items())
        listed = "; ".join(_moved(figure, doubts) for figure in first_of_each)
        message = f"A hiccup of ours touched a few requests, and may have moved {listed}."
        remedy = "Do not rely on the figures marked ±."
        yield Finding("figures_in_doubt", message, remedy, figures=paths)


def _server_failed_anyway(summary: Summary, seen: Observations, doubts: Doubts) -> bool:
    if summary.overload and summary.overload.queued:
        waits = product(("ttft", "e2e", *FROM_DUE), ("p50", "p90"))
        if not doubts.keys() & set(waits):  # else our own backlog may look like the server's
            return True
    # Requests that we send late come in a burst, for which as many again may be refused after it.
    share = miss_share(summary) - 2 * seen.refused_after_delay / max(1, summary.demanded)
    plain = summary.slo.result == "fail" if summary.slo else share > _PLAIN_FAILURE
    return plain and not is_within_allowance(summary, share)


def _doubts_that_matter(summary: Summary) -> Doubts:
    found: Doubts = {}
    for metric, column in product(_NAMES, COLUMNS):
        figure_ms = summary.latency_ms.figure(metric, column) or 0
        doubt_ms = (summary.doubt_ms.figure(metric, column) if summary.doubt_ms else None) or 0
        floor_ms = SEND_FLOOR_MS if metric in FROM_DUE else _READ_FLOOR_MS
        if doubt_ms > max(floor_ms, DELAY_SHARE * (figure_ms - doubt_ms)):
            found[metric, column] = doubt_ms
    return found


def _moved(figure: tuple[str, str], doubts: Doubts) -> str:
    metric, column = figure
    return f"{_NAMES[metric]} {column.replace('_', '.')} by {number(doubts[figure])} ms"


def _worst(doubts: Doubts, *, from_due: bool) -> tuple[str, str] | None:
    decisive = [(m, c) for m, c in doubts if c in _DECISIVE and (m in FROM_DUE) == from_due]
    return max(decisive, key=doubts.__getitem__, default=None)


def _late_reads(doubts: Doubts) -> str | None:
    worst = _worst(doubts, from_due=False)
    told = "Merged reads: our clients read so late that several chunks got the same time"
    return worst and f"{told}, which may have moved {_moved(worst, doubts)}."


def _late_sends(summary: Summary, seen: Observations, doubts: Doubts) -> str | None:
    """A few late sends leave the load as it was asked for, and the server's own figures exact."""
    if (worst := _worst(doubts, from_due=True)) is None:
        return None
    late, samples = seen.late_sends[worst[0]], summary.latency_ms.figure(worst[0], "count") or 0
    if late.count < min(_HICCUP_REQUESTS, max(3, _HICCUP_SHARE * samples)):
        return None
    return (
        f"Send lag: our clients sent {counted(late.count, 'request')} late, by up to "
        f"{number(late.most_ms)} ms, which moved {_moved(worst, doubts)}."
    )


def _idle_slots(summary: Summary, seen: Observations) -> str | None:
    """Where requests wait for a slot, our lag only lengthens the think time, unless it is long."""
    idle_ms, all_ms = seen.slots.idle_ms, seen.slots.total_ms
    slots = all_ms / 1000 / max(summary.window_s, 1e-9)
    if idle_ms <= max(DELAY_SHARE * all_ms, _LEAST_IDLE_MS * max(1, slots)):
        return None
    told = (
        f"Send lag: the slots stood idle for {percent(round(idle_ms / all_ms, 3))} of their time, "
        "waiting for our clients, so the server had fewer streams than were asked for."
    )
    if seen.slots.idle_at_start_ms > idle_ms / 2:
        told += " Most of that was at the start, which load.warmup leaves out."
    return told


def _sent_too_late(seen: Observations) -> str | None:
    """Beside a slow server our lag moves no latency much, but it may still change the load."""
    if (sent := seen.schedule) is None or sent.late <= DELAY_SHARE * sent.due:
        return None
    return (
        f"Send lag: {counted(sent.late, 'request')} left over {number(sent.allowed_ms)} ms "
        "late or never, so the server did not get the load that was asked for."
    )


def _decided_slo(summary: Summary) -> str | None:
    if (slo := summary.slo) is None or slo.reason != "our_delay":
        return None
    return (
        f"Our own delay decides the SLO: {percent(slo.attainment)} of requests met it as "
        f"measured, and {percent(slo.attainment_without_our_delay)} without our delay."
    )


def _cause(worst: WorstClient) -> tuple[str, str, str]:
    """A finding's code, the cause in words, and the remedy."""
    name, cores, sharing = f"Client {worst.client} on {worst.node}", worst.cores, worst.node_clients
    if cores and sharing > cores:
        return (
            "client_starved",
            f"Starved: {sharing} clients shared {counted(cores, 'core')} on {worst.node}.",
            f"Use fewer, like cluster.clients={max(1, cores - 1)}, or add machines.",
        )
    if worst.cpu_share < _SATURATED_CPU:
        return (
            "client_starved",
            f"{name} was starved: it had a core for only {percent(round(worst.cpu_share, 2))} of "
            "the time that it was behind.",
            "Run it on a quieter machine, apart from the server and other work; more clients would "
            "not help.",
        )
    remedy = "More clients are needed: raise cluster.clients, with a free core for each."
    if cores and sharing >= cores - 1:
        remedy += " That machine has none to spare, so add machines or lower the load."
    return "client_saturated", f"{name} was saturated: it had its core, but too much work.", remedy


def _losses(summary: Summary, seen: Observations) -> Iterator[Finding]:
    why = None
    if summary.state == "incomplete":
        why = "its driver died, was cut off, or is still going. These figures cover what it wrote"
    elif summary.state == "aborted":
        why = summary.state_detail or "it was aborted"
    elif seen.records < (seen.records_written or 0):
        why = f"the folder has {seen.records:,} of its {seen.records_written:,} records"
    if why:
        message = f"The run is incomplete: {why}."
        yield Finding("incomplete", message, None, "invalid", ("requests",))
    for lost in seen.lost_clients:
        message = (
            f"We lost {counted(lost.count, 'client')} on {lost.node}: {lost.cause}. Their last "
            "seconds of records are missing, and their share of the load was not sent after that."
        )
        yield Finding("client_lost", message, "Run again.", "invalid", ("requests", "throughput"))
    if seen.waited_for_plan_s > _LONGEST_WAIT_FOR_PLAN_S:
        yield Finding(
            "driver_too_slow",
            f"A client waited {seen.waited_for_plan_s:.1f} s for requests to send: its collector "
            "could not prepare them fast enough.",
            "Leave a core free on each node (or for the driver), or give the dataset its own lengths.",
            "invalid",
            ("throughput",),
        )
