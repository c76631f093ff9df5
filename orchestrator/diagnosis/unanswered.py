"""The causes of requests that failed or never ended, which their own times cannot show."""

import re

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.columns.rows import or_zero
from orchestrator.diagnosis.delays import Delays
from orchestrator.diagnosis.excerpt import Excerpt, Server
from orchestrator.diagnosis.queue import JOINING_STEPS
from orchestrator.diagnosis.shares import SECOND_SHARE, only
from orchestrator.steps.timings import Spans, open_at

_REFUSALS, _TIMEOUTS = (429, 529), (408, 504)
_KV_ERROR = re.compile(r"(?i)kv.?cache|context size has been exceeded")
_LONG_SILENCE_S, _HUNG_STEPS = 2, 20


def completed(
    excerpt: Excerpt, server: Server, delays: Delays | None, shares: Floats, wanted: Mask
) -> Floats:
    """`shares` with a cause for every row that is `wanted`, and none for any other."""
    rows, shares = excerpt.rows, shares.copy()
    unexplained = wanted & ~shares.any(axis=1)
    never_ended = rows.where("status", "unfinished", "timeout") | np.isin(
        rows.http_status, _TIMEOUTS
    )
    shares[unexplained] = only("unknown")
    if delays:
        _inherit(excerpt, delays, shares, unexplained & never_ended, wanted & ~unexplained)
    shares[~rows.answered & ~never_ended] = only("errors")
    shares[rows.bad] = only("bad_answers")
    shares[rows.where("status", "client_error")] = only("clients")
    broken = [each for each in server.errors if each.status == "stream_error"]
    if broken and _KV_ERROR.search(broken[0].message):  # llama.cpp then ends every stream
        shares[rows.where("status", "stream_error")] = only("kv_full")
    # A 503 is also what a gateway says for a server that is down.
    end_s = or_zero(rows.end_s)
    serving = open_at(rows.sent_s[rows.answered], end_s[rows.answered], end_s) > 0
    refused = np.isin(rows.http_status, _REFUSALS) | ((rows.http_status == 503) & serving)
    shares[refused] = _of_refusals(delays, end_s[refused])
    shares[~wanted] = 0
    return np.asarray(shares / shares.sum(axis=1, keepdims=True).clip(1))


def _of_refusals(delays: Delays | None, at_s: Floats) -> Floats:
    """A server that refuses only while a queue waits for a place is short of places."""
    if delays and delays.queue.ceiling.is_plain and len(at_s):
        view, queue = delays.view, delays.queue
        waited = delays.wait_s > JOINING_STEPS * view.step_s
        since_s, until_s = (
            (each - view.shift_s)[waited] for each in (view.timings.sent_s, queue.admitted_s)
        )
        if np.mean(open_at(since_s, until_s, at_s) > 0) > 0.85:
            return (1 - SECOND_SHARE) * only(queue.ceiling.code) + SECOND_SHARE * only("rate_limit")
    return only("rate_limit")


def _inherit(excerpt: Excerpt, delays: Delays, shares: Floats, unended: Mask, known: Mask) -> None:
    """A request that never ended has the cause of the last one before it that was served late.

    But if the server sent nothing to anyone for most of its last wait, it was stalled.
    """
    rows, timings, places = excerpt.rows, excerpt.timings, np.flatnonzero(unended)
    if len(earlier := np.flatnonzero(known & excerpt.served)):
        shares[places] = shares[earlier[(earlier.searchsorted(places) - 1).clip(0)]]
    else:
        shares[places[excerpt.served[places]]] = only("slow_decode")
    since_s, until_s = np.fmax(rows.sent_s, rows.last_token_s)[places], rows.end_s[places]
    heard_s = Spans.covering(timings.first_s, timings.last_s).between(since_s, until_s)
    if delays.view.replicas.count == 1:
        heard_s -= delays.queue.stalls.between(since_s, until_s)
    is_long = until_s - since_s > max(_LONG_SILENCE_S, 3 * delays.own_s.max())
    silent = is_long & (heard_s < (until_s - since_s) / 2)
    shares[places[silent]] = only("stalls")
    # A stream that stopped while others went on. A short idle timeout ends it before that is long.
    timed_out = rows.where("status", "timeout")[places]
    is_long |= timed_out & (until_s - since_s > _HUNG_STEPS * np.max(delays.view.step_s))
    hung = is_long & ~silent & excerpt.served[places]
    shares[places[hung]] = only("kv_full" if delays.queue.ceiling.code == "kv_full" else "stalls")
