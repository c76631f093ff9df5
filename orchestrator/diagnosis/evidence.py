"""The evidence for each cause, in words and figures."""

from collections.abc import Callable

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.columns.rows import or_zero
from orchestrator.console import counted, first_of, number, one_line, percent
from orchestrator.diagnosis.ceilings import Ceiling
from orchestrator.diagnosis.delays import Delays
from orchestrator.diagnosis.excerpt import Excerpt, Server
from orchestrator.rounding import significant
from orchestrator.steps.timings import Spans, open_at
from orchestrator.store.diagnosis import Code
from workers.model.said import BAD_OUTCOMES

# Each follows "78% of the misses".
HAPPENED: dict[Code, str] = {
    "batch_full": "waited for a place in the batch",
    "kv_full": "waited for room in the KV cache",
    "prefill_backlog": "waited while earlier prompts were read",
    "prefill_interference": "were held up by other requests' prompts while they decoded",
    "long_prompts": "had a long prompt, or waited behind one",
    "slow_decode": "were slowed by decoding itself",
    "cache_misses": "came from reading prompts that could have been cached",
    "slow_backend": "went to a replica that is slower than the others",
    "stalls": "came from stalls of the server",
    "cold_start": "came from a cold start",
    "frontend": "were held up outside the engine, by its frontend or a gateway",
    "rate_limit": "met a rate limit",
    "errors": "failed, or gave no answer",
    "bad_answers": "gave an answer that failed its check",
    "clients": "were delayed by our own clients",
    "unknown": "have no cause that the token times show",
}


def evidence_of(
    code: Code, excerpt: Excerpt, server: Server, delays: Delays | None, blamed: Mask
) -> str:
    """`blamed` are the rows that have this cause."""
    if code == "clients":
        return _clients(excerpt, blamed)
    if code == "bad_answers":
        counts = {each: (blamed & excerpt.rows.where("check", each)).sum() for each in BAD_OUTCOMES}
        return (
            ", ".join(
                f"{n:,} {'were' if n > 1 else 'was'} {kind.replace('_', ' ')}"
                for kind, n in counts.items()
                if n
            )
            + "."
        )
    failed = blamed & ~excerpt.rows.answered & ~excerpt.rows.where("status", "unfinished")
    queued = delays is not None and delays.queue.ceiling.code == code
    if code == "errors" or (
        code in ("rate_limit", "kv_full") and not queued and failed.sum() > blamed.sum() / 2
    ):
        return _failures(excerpt, server, blamed)
    if delays is None:
        return "No answer was streamed, so waiting, prefill and decoding cannot be told apart."
    own = blamed[excerpt.served]
    return _OF_SERVED[code](delays, own if own.any() else ~own)


def time_text(seconds: float) -> str:
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(1000 * seconds)} ms"


def ceiling_for(delays: Delays, code: Code) -> Ceiling:
    queue = delays.queue
    return queue.ceiling if code in (queue.ceiling.code, queue.ceiling.rival) else queue.front


def _usual(seconds: Floats, own: Mask) -> str:
    return time_text(float(np.median(seconds[own])))


def _on_a_replica(delays: Delays) -> str:
    return " on a replica" * (delays.view.replicas.count > 1)


def _imbalance(delays: Delays) -> str:
    replicas = delays.view.replicas
    share = np.bincount(replicas.group).max() / len(replicas.group)
    if replicas.count == 1 or share < min(0.7, 1.7 / replicas.count):
        return ""
    return (
        f" One replica got {percent(round(share, 2))} of the requests, so look at the router too."
    )


def _batch_full(delays: Delays, own: Mask) -> str:
    ceiling = ceiling_for(delays, "batch_full")
    (fewest, most), waited = ceiling.streams, f"while up to {ceiling.most_waiting:,} waited"
    if ceiling.is_plain:
        told = f"Never more than {counted(most, 'stream')} decoded at once{_on_a_replica(delays)}"
        return f"{told}, {waited}.{_imbalance(delays)}"
    told = f"From {fewest:,} to {most:,} streams decoded{_on_a_replica(delays)}"
    return f"{told} {waited}, with no prompt being read."


def _kv_full(delays: Delays, own: Mask) -> str:
    ceiling, server = ceiling_for(delays, "kv_full"), delays.view.server
    (fewest, most), told = ceiling.streams, []
    streams = f"from {fewest:,} to {most:,} streams" if fewest < most else counted(most, "stream")
    if ceiling.context:
        told.append(
            f"While requests waited, {streams}{_on_a_replica(delays)} held about "
            f"{significant(ceiling.context, 2):,.0f} tokens."
        )
    pauses, preempted = delays.view.pauses, delays.kinds_of_pause["kv_full"]
    if preempted.any():
        longest = time_text(float((pauses.until_s - pauses.since_s)[preempted].max()))
        times = counted(int(preempted.sum()), "time")
        told.append(f"A stream paused while the others went on {times}, for up to {longest}.")
    if server.metrics and server.metrics.preemptions:
        told.append(f"The server counted {counted(server.metrics.preemptions, 'preemption')}.")
    return " ".join(told)


def _prefill_backlog(delays: Delays, own: Mask) -> str:
    view, queue = delays.view, delays.queue
    waiting = open_at(view.timings.sent_s, view.timings.first_s, view.timings.sent_s).max()
    timings, waited = view.timings, queue.queued | own
    rate = timings.fresh[waited].sum() / Spans.covering(
        timings.sent_s[waited], timings.first_s[waited]
    ).amounts.sum().clip(1e-9)
    return (
        f"They waited {_usual(delays.wait_s, own)}, where their own first token takes "
        f"{_usual(delays.own_s, own)}. Up to {counted(int(waiting), 'prompt')} stood in line"
        f"{_on_a_replica(delays)}, and meanwhile it read about {significant(rate, 2):,.0f} tokens/s."
    )


def _prefill_interference(delays: Delays, own: Mask) -> str:
    view, timings = delays.view, delays.view.timings
    share = delays.after["prefill_interference"][own].sum() / max(
        1e-9, (timings.last_s - timings.first_s)[own].sum()
    )
    told = f"Those took {percent(round(share, 2))} of their time from first to last token"
    if not view.steps:
        return f"{told}."
    return (
        f"{told}. Their longest gap was {_usual(view.excerpt.longest_gap_s, own)}, where one with no "
        f"prompt is {_usual(view.step_s * timings.tokens_a_chunk, own)}. "
        f"Prompts had up to {timings.fresh.max():,.0f} tokens to read."
    )


def _long_prompts(delays: Delays, own: Mask) -> str:
    timings, long = delays.view.timings, own & delays.is_long
    long = long if long.any() else own
    return (
        f"With {np.median(timings.fresh[long]):,.0f} tokens to read, a first token takes "
        f"{_usual(delays.own_s, long)} even with no queue. The median prompt of the run has "
        f"{np.median(timings.fresh):,.0f}, and takes {time_text(float(np.median(delays.own_s)))}."
    )


def _slow_decode(delays: Delays, own: Mask) -> str:
    timings = delays.view.timings
    streams = np.median(timings.streams[own])
    told = (
        f"With no prompt being read, each of their {np.median(timings.output[own]):,.0f} tokens took "
        f"{_usual(delays.token_s, own)}, in a batch of {max(1, streams):,.0f}."
    )
    if (alone_s := delays.view.token_alone_s) and streams > 2:
        told += f" With one or two streams it took {time_text(alone_s)}."
    return told


def _cache_misses(delays: Delays, own: Mask) -> str:
    excerpt, timings = delays.view.excerpt, delays.view.timings
    got, ideal = (
        round(each.sum() / timings.prompt.sum(), 2) for each in (timings.cached, excerpt.ideal)
    )
    how = (
        "The server had"
        if excerpt.tells_hits
        else "By the time that they took, the server had about"
    )
    more = timings.fresh.sum() / (timings.fresh - delays.missed_tokens).sum().clip(1)
    return (
        f"{how} {percent(got)} of the prompt tokens cached, where the plan allows {percent(ideal)}, "
        f"so it read {more:.1f} times as many as it had to."
    )


def _slow_backend(delays: Delays, own: Mask) -> str:
    view, excerpt = delays.view, delays.view.excerpt
    if not (view.steps and view.times and view.times.slow_s.any()):
        slow = view.slowness > 1
        return (
            f"{percent(round(slow.mean(), 2))} of the streams took {np.median(view.slowness[slow]):.1f} "
            "times as long for a token as others at the same moment."
        )
    slow = view.times.slow_s > 0
    steps = "steps that read a prompt" if view.times.reads_slowly else "steps"
    which = f"Streams fall into groups that step together, and on some the {steps}"
    if excerpt.addresses:
        lost_s = np.bincount(view.timings.address[view.steps.request], view.times.slow_s)
        names = [
            one_line(excerpt.addresses[each], 80)
            for each in np.flatnonzero(lost_s > lost_s.max() / 3)
        ]
        which = f"On {first_of(names, 3)}, the {steps}"
    return f"{which} took {np.median(view.times.factors[slow]):.1f} times as long at an equal load."


def _stalls(delays: Delays, own: Mask) -> str:
    view, stalls = delays.view, delays.queue.stalls
    if not len(stalls):
        return "Their streams stopped, or never began, and had not gone on when we gave up on them."
    longest = int(stalls.amounts.argmax())
    at_s, real_s = view.real_s(stalls.since_s)[longest], stalls.until_s - stalls.since_s
    count = int(np.count_nonzero(stalls.amounts > 0.2 * stalls.amounts[longest]))
    whose = "A replica" if view.replicas.count > 1 else "It"
    told = f"{whose} sent nothing for {time_text(float(real_s[longest]))} from {at_s:.1f} s on, "
    told += "and no prompt of ours explains that."
    if count > 1:
        told += f" There were {count:,} such stalls, of {time_text(float(stalls.amounts.sum()))} in all."
    return told


def _cold_start(delays: Delays, own: Mask) -> str:
    view = delays.view
    assert view.steps and view.times
    cold = view.times.cold_s > 0
    until_s = float((view.steps.until_s - view.shift_s[view.steps.request])[cold].max(initial=0))
    if (factor := np.median(view.times.factors[cold])) > 1:
        return f"Until {until_s:.1f} s, steps took {factor:.1f} times as long as later at an equal load."
    return f"The first tokens came only at {until_s:.1f} s, far later than such prompts took afterwards."


def _frontend(delays: Delays, own: Mask) -> str:
    view, queue = delays.view, delays.queue
    if view.buffered:
        return (
            f"{percent(round(view.excerpt.burst_share, 2))} of the chunks came right behind another, "
            "so something collects tokens and passes them on in bursts."
        )
    if view.buffered_s.any():
        held_for = _usual(view.buffered_s, own)
        return (
            f"Their first token came in one burst with later ones, so it was held for {held_for}."
        )
    if queue.pace_per_s:
        return _paced(delays, own)
    if view.server.queue_is_outside:
        waited = _usual(delays.wait_s + view.front_s, own)
        return f"They waited {waited}, and the engine's metrics show next to no queue."
    if queue.ceiling.code == "frontend" and np.median(delays.wait_s[own]) > queue.own.entry_s:
        return f"They waited {_usual(delays.wait_s, own)}, while the engine served later requests at once."
    held, front_s = int(delays.kinds_of_pause["frontend"].sum()), np.median(view.front_s[own])
    if held and front_s < np.median(delays.own_s):
        return f"A stream stopped and then caught up {counted(held, 'time')}, while the others went on."
    if front_s > queue.own.entry_s:
        return (
            f"They took {_usual(view.front_s, own)} longer than the quickest to reach the engine."
        )
    connect_s = or_zero(view.excerpt.rows.connect[view.excerpt.served]) / 1000
    if np.median(connect_s[own]) > queue.own.entry_s:
        return f"Connecting took {_usual(connect_s, own)}."
    return (
        f"Any first token takes {time_text(queue.own.entry_s)}, apart from its prompt and with no "
        f"queue, where a step takes {_usual(view.step_s, own)}."
    )


def _paced(delays: Delays, own: Mask) -> str:
    if not (rate := delays.queue.pace_per_s) or delays.view.refused[own].mean() > 0.5:
        rows = delays.view.excerpt.rows
        return f"They were refused {int(rows.refusals.clip(0).sum()):,} times, and sent again."
    return f"Requests were let in at an even {number(rate)} a second, while the engine had room."


def _unknown(delays: Delays, own: Mask) -> str:
    view = delays.view
    if np.median(delays.wait_s[own]) < np.median(delays.own_s[own]):
        return "Their time fits neither a queue, other prompts nor a stall."
    told = (
        f"They waited {_usual(delays.wait_s, own)} beyond their own prefill, while the streams "
        "showed no limit on their number or their context."
    )
    return told + " Several replicas seem to share the address." * (
        delays.queue.is_mixture or view.hides_replicas
    )


def _failures(excerpt: Excerpt, server: Server, blamed: Mask) -> str:
    rows = excerpt.rows
    statuses = set(rows.http_status[blamed & rows.failed].tolist())
    kinds = [each for each in server.errors if (each.http_status or -1) in statuses]
    if not kinds:
        return "Their answers were empty, or a filter ended them."
    kind = kinds[0]
    name = (
        f"HTTP {kind.http_status}" if kind.status == "http_error" else kind.status.replace("_", " ")
    )
    told = f"{kind.count:,} ended with {name}: {one_line(kind.message, 120).rstrip('.')}."
    ends_s = np.sort(rows.end_s[blamed & rows.failed])
    together = ends_s.searchsorted(ends_s + 1) - np.arange(len(ends_s))
    if together.max() > max(2, len(ends_s) / 2) and np.ptp(rows.end_s) > 5:
        told += f" {together.max():,} failed within a second, at {ends_s[together.argmax()]:.1f} s."
    return told


def _clients(excerpt: Excerpt, blamed: Mask) -> str:
    rows = excerpt.rows
    cap_s, lag_s = (
        float(np.median(or_zero(ms[blamed]))) / 1000 for ms in (rows.cap_wait, rows.own_lag)
    )
    if rows.where("status", "client_error")[blamed].mean() > 0.5:
        return "They failed on our side."
    if cap_s > lag_s:
        return f"They waited {time_text(cap_s)} for load.concurrency, and then met no queue at the server."
    return f"They were sent {time_text(lag_s)} late, or read late; otherwise they were in time."


_OF_SERVED: dict[Code, Callable[[Delays, Mask], str]] = {
    "batch_full": _batch_full,
    "kv_full": _kv_full,
    "prefill_backlog": _prefill_backlog,
    "prefill_interference": _prefill_interference,
    "long_prompts": _long_prompts,
    "slow_decode": _slow_decode,
    "cache_misses": _cache_misses,
    "slow_backend": _slow_backend,
    "stalls": _stalls,
    "cold_start": _cold_start,
    "frontend": _frontend,
    "rate_limit": _paced,
    "unknown": _unknown,
}
