"""Warnings: things about a run that leave the measurement valid, but change what it means."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask, Samples, percentile
from orchestrator.columns.rows import BURST_MS, Rows, only, or_zero
from orchestrator.console import counted, number, percent
from orchestrator.findings import Finding
from orchestrator.judge import remedies
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.freezes import freeze_findings
from orchestrator.scenario.tenants import is_streamed, target_of
from orchestrator.store.manifest import DatasetEntry
from orchestrator.store.summary import Answers, Latencies, Streams
from workers.dialects import DIALECTS

_TEMPLATE_TOKENS, _SPECIAL_TOKENS = 128, 2  # what a server may add to a chat, and to a bare prompt
_SHORTEST_CACHED, _WHOLLY_CACHED = 64, 0.9
_KEPT_SHARE = 0.8
_SHORT_WINDOW, _LONG_WINDOW, _EDGE_SHARE = (
    5,
    20,
    0.05,
)  # windows, as multiples of a request's length
_PACE = ("latency_ms.tpot", "throughput")


def warnings(
    run: Analysis, latency: Latencies, streams: Streams, answers: Answers, *, overloaded: bool
) -> Iterator[Finding]:
    yield from _endings(run, latency, overloaded)
    yield from _abandoned_turns(run)
    if run.ok:
        yield from _lengths(run)
        yield from _missing_answers(run, answers)
        yield from _outputs(run)
        yield from _delivery(run)
        yield from freeze_findings(run)
        yield from () if overloaded else _short_window(run)
        yield from _queued_streams(run, latency, streams)
        yield from (truncated := list(_truncated(run)))
        for dataset in run.manifest.datasets:
            yield from _cached_rows(run, dataset)
            yield from () if truncated else _prompts(run, dataset)
    if steps := sum(entry.clock_steps for entry in run.manifest.clients):
        told = f"A client's wall clock stepped {counted(steps, 'time')}"
        yield Finding("clock_stepped", f"{told}; the records are corrected for it.")


def _missing_answers(run: Analysis, answers: Answers) -> Iterator[Finding]:
    def of_all(count: int) -> str:
        return f"{count:,} of {counted(run.ok, 'answer')} ({percent(count / run.ok)})"

    effect = "They count as misses, and are left out of the latencies."
    if answers.empty:
        yield Finding(
            "answers_empty",
            f"{of_all(answers.empty)} had no output. {effect}",
            "Look for a stop sequence, or a length that hidden reasoning uses up.",
            figures=("answers", "empty_answers", "throughput"),
        )
    if answers.filtered:
        yield Finding(
            "answers_filtered",
            f"{of_all(answers.filtered)} were ended by the server's content filter. {effect}",
            "Use prompts that pass the filter, or turn it off for the test.",
            figures=("answers", "throughput"),
        )


def _endings(run: Analysis, latency: Latencies, overloaded: bool) -> Iterator[Finding]:
    manifest = run.manifest
    if manifest.state == "interrupted":
        yield Finding("ended_early", "The run was interrupted; the figures cover what it had done.")
    if manifest.state == "cut_short":
        yield Finding("ended_early", f"The run was ended early: {manifest.state_detail}.")
    if unfinished := run.statuses["unfinished"]:
        drained = manifest.state == "complete" and not overloaded
        remedy = "Raise load.drain to let them finish."
        if not latency.ttft.count and run.scenario.target.stream:
            alone = remedies.one_at_a_time(run.asked)
            remedy = f"None had a first token: try {alone}, or a longer load.drain."
        told = f"{counted(unfinished, 'request')} did not finish, so percentiles are lower bounds."
        yield Finding("unfinished", told, remedy if drained else None, figures=("latency_ms",))
    waited = run.requests.count(lambda r: r.measured & (r.cap_wait > 0))
    if waited or run.held_back:
        longest_ms = run.requests.most(lambda r: r.cap_wait[r.measured])
        held = f", and {run.held_back:,} more never got a slot" if run.held_back else ""
        yield Finding(
            "cap_reached",
            f"The cap (load.concurrency) made {counted(waited, 'request')} wait, "
            f"for up to {longest_ms:,.0f} ms{held}. "
            "The figures from the due time include that.",
            figures=("latency_ms.ttft_from_due", "latency_ms.e2e_from_due"),
        )


def _abandoned_turns(run: Analysis) -> Iterator[Finding]:
    turns = sum(entry.abandoned for entry in run.manifest.clients)
    if turns > 0 and run.requests.most(lambda r: r.chat_turn) < 2 and run.scenario.dataset.chains:
        message = (
            f"Failed steps ended their chains, so {counted(turns, 'later step')} went unsent, and the "
            "load was lighter than planned."
        )
        yield Finding("turns_abandoned", message, figures=("latency_ms", "slo"))
    elif turns > 0:
        yield Finding(
            "turns_abandoned",
            f"Failed turns ended their conversations, so {counted(turns, 'later turn')} went unsent. "
            "Those have the longest prompts: the server had lighter work than planned, and no "
            "latency or attainment covers them.",
            "Go by the figures for each turn.",
            figures=("latency_ms", "slo"),
        )


def _short_window(run: Analysis) -> Iterator[Finding]:
    """Requests count when they end, so each edge of the window can gain or lose a wave of them."""
    manifest, window_s = run.manifest, run.window_s[1] - run.window_s[0]
    length_s = run.requests.total(lambda r: (r.end_s - r.sent_s)[r.ok]) / run.ok
    lengths, timed = window_s / max(length_s, 1e-9), manifest.stop_ns is not None
    if not manifest.steady or lengths >= _LONG_WINDOW or (manifest.closed_loop and not timed):
        return

    def share_inside(rows: Rows) -> Floats:
        inside_s = rows.end_s.clip(*run.window_s) - rows.sent_s.clip(*run.window_s)
        return only(rows.where("status", "ok"), inside_s / (rows.end_s - rows.sent_s).clip(1e-9))

    steady = run.requests.total(share_inside) if manifest.closed_loop else run.ok
    counted_ends = run.requests.count(lambda r: r.where("status", "ok") & run.inside(r.end_s))
    off_pace = abs(counted_ends - steady) > max(1.5, _EDGE_SHARE * steady)
    if off_pace or (timed and lengths < _SHORT_WINDOW):
        warmup = f", after load.warmup={math.ceil(2 * length_s)}" * (run.window_s[0] < length_s)
        yield Finding(
            "short_window",
            f"The window is only {lengths:.1f} times as long as a request ({number(length_s)} s), so "
            f"its start and end distort throughput: it counts {number(run.per_s(counted_ends))} "
            f"requests/s by their ends, and {number(run.per_s(steady))} by their time in the window.",
            f"Use {remedies.longer(run.asked, math.ceil(_LONG_WINDOW * length_s))}{warmup}.",
            figures=("throughput",),
        )


def _queued_streams(run: Analysis, latency: Latencies, streams: Streams) -> Iterator[Finding]:
    """A closed loop cannot overload a server, but streams beyond its batch only wait in its queue."""
    asked, waiting, batch = streams.asked, streams.waiting.mean, streams.decoding.max
    if not (run.manifest.closed_loop and asked and waiting) or not 0 < batch <= asked / 2 < waiting:
        return
    streamed = run.requests.count(lambda r: r.ok & (r.chunks >= 8)) > run.ok / 2
    if streamed and (latency.ttft.p50 or 0) > 3 * run.requests.least(lambda r: r.ttft):
        yield Finding(
            "streams_queued",
            f"Of the {asked:,} streams, at most {batch:,} got tokens at once, and {number(waiting)} "
            "on average were waiting for a first one. So TTFT is mostly time in the server's queue.",
            f"Try load.concurrency={batch}, or give the server a larger batch.",
            figures=("latency_ms.ttft", "streams"),
        )


def _lengths(run: Analysis) -> Iterator[Finding]:
    target, requests, choices = run.scenario.target, run.requests, run.scenario.target.n
    has_choices = run.sent_with(lambda keys: keys.n > 1)
    held = run.sent_with(lambda keys: DIALECTS[keys.api].generates and keys.ignore_eos is not False)
    streamed = choices > 1 and requests.count(lambda r: r.ok & (r.chunks > 0))
    if streamed and not requests.count(lambda r: r.ok & r.several_choices):
        choices = 1
        message = f"The server ignored target.n={target.n}: every answer has one choice."
        yield Finding("n_ignored", message)

    def asked(rows: Rows, if_estimated: float = 1) -> Floats:
        leeway = np.where(rows.where("token_count_source", "server"), 1, if_estimated)
        return np.asarray(
            rows.planned_output_tokens * np.where(has_choices(rows), choices, 1) * leeway
        )

    def told(how: str, which: Callable[[Rows], Mask]) -> str | None:
        if not (count := requests.count(which)):
            return None
        tokens = requests.total(lambda r: r.output_tokens[which(r)]) / count
        return (
            f"{count:,} of {counted(run.ok, 'answer')} came out {how} than asked: {tokens:,.0f} "
            f"tokens on average, not {requests.total(lambda r: asked(r)[which(r)]) / count:,.0f}."
        )

    def is_short(rows: Rows) -> Mask:
        return rows.ok & rows.answered & held(rows) & (rows.output_tokens < asked(rows, 0.9))

    if short := told("shorter", is_short):
        cause = "The server stops early (it lacks ignore_eos, or its context is full)."
        yield Finding("answers_short", f"{short} {cause}", figures=_PACE)
    if long := told("longer", lambda r: r.ok & (r.output_tokens > asked(r, 1.5) + choices)):
        yield Finding(
            "answers_long",
            f"{long} So the load was heavier than planned.",
            "The server ignores the limit, or leaves reasoning out of it; set its own field for "
            "that in target.extra_body.",
            figures=_PACE,
        )


def _outputs(run: Analysis) -> Iterator[Finding]:
    if estimates := run.requests.count(lambda r: r.ok & r.where("token_count_source", "estimate")):
        yield Finding(
            "counts_estimated",
            f"The token counts of {counted(estimates, 'request')} are estimates, since the server "
            "gave no usage for them; so are TPOT and tokens/s.",
            f"{_set_tokenizer(run)}, to count them.",
            figures=("tokens", *_PACE),
        )
    if silent := run.requests.count(lambda r: r.ok & r.answered & r.silent_ending):
        yield Finding(
            "silent_endings",
            f"The last tokens of {counted(silent, 'answer')} came in no chunk, so TPOT and end-to-end "
            "time run to the finish event, and ITL leaves those tokens out.",
            "The server may drop special tokens, as it does after an answer's natural end. If "
            "ignore_eos was sent, try target.ignore_eos=false.",
            figures=("latency_ms.tpot", "latency_ms.itl", "latency_ms.e2e"),
        )


def _delivery(run: Analysis) -> Iterator[Finding]:
    def long(rows: Rows) -> Mask:
        return rows.ok & (rows.output_tokens - or_zero(rows.reasoning_tokens) >= 8)

    streamed, requests, gaps = run.sent_with(is_streamed), run.requests, run.digest.respaced_itl
    in_bursts = gaps.counts[gaps.values_us <= 1000 * BURST_MS].sum()
    at_once = requests.count(lambda r: long(r) & (r.chunks > 0) & r.came_at_once)
    if (len(gaps) >= 8 and in_bursts > len(gaps) / 2) or at_once > requests.count(long) / 2:
        yield Finding(
            "stream_buffered",
            "Something buffers the stream: most tokens arrived in bursts, so TTFT and ITL show the "
            "buffer and not the model.",
            "Look for a proxy on the way (in nginx: proxy_buffering off).",
            figures=("latency_ms.ttft", "latency_ms.itl"),
        )
    if whole := requests.count(lambda r: r.ok & streamed(r) & (r.chunks == 0) & ~np.isnan(r.e2e)):
        message = f"The server did not stream {counted(whole, 'answer')}, so they have no TTFT."
        yield Finding("not_streamed", message, figures=("latency_ms.ttft",))
    if requests.count(lambda r: r.ok & r.where("clock", "user")) > 0.01 * run.ok:
        message = "With no kernel receive times, chunks were timed on reading, 1 to 2 ms late."
        yield Finding("no_kernel_times", message, figures=("latency_ms",))


def _cached_rows(run: Analysis, dataset: DatasetEntry) -> Iterator[Finding]:
    """A file is sent as it is, so the server may remember it from the run before."""
    reused = any(finding.code == "dataset_reused" for finding in run.manifest.findings)
    repeats = reused and run.scenario.dataset.sources[dataset.name or ""].cache_bust is False
    if dataset.kind != "file" or repeats:
        return

    def opening(rows: Rows) -> Mask:
        return np.asarray(_ok_in(rows, dataset) & (rows.chat_turn <= 1))

    def remembered(rows: Rows) -> Mask:
        shared = or_zero(rows.ideal_cached_tokens)  # with an earlier row of this run
        least: Floats = np.maximum(_SHORTEST_CACHED, _WHOLLY_CACHED * (rows.input_tokens - shared))
        return np.asarray(opening(rows) & (rows.cached_tokens - shared >= least))

    cached, prompts = run.requests.count(remembered), run.requests.count(opening)
    if cached > max(1, 0.1 * prompts):
        settings = f"dataset{f'.mix.{dataset.name}' if dataset.name else ''}.cache_bust=true"
        settings += " dataset.salt=null" * (
            run.scenario.dataset.salt not in (None, run.manifest.run_id)
        )
        yield Finding(
            "prompts_cached",
            f"The server had {cached:,} of {counted(prompts, 'prompt')} almost wholly "
            "cached, so their TTFT leaves out the prefill.",
            f"If it remembers them from an earlier run, set {settings}.",
            figures=("latency_ms.ttft", "tokens"),
        )


def _truncated(run: Analysis) -> Iterator[Finding]:
    """A server may cut a prompt to its context, answer 200, and count only what it kept."""
    least = run.manifest.least_prompt_tokens
    if not least or run.manifest.simulated or run.manifest.predicted:  # those have no tokenizer
        return
    indices, tokens = np.array(sorted(least.items())).T

    def sent(rows: Rows) -> Floats:
        return np.asarray(np.interp(rows.request_index, indices, tokens))

    def checked(rows: Rows) -> Mask:
        by_server = rows.where("status", "ok") & rows.where("token_count_source", "server")
        return np.asarray(
            by_server & np.isin(rows.request_index, indices) & (rows.input_tokens > 0)
        )

    def cut(rows: Rows) -> Mask:
        return np.asarray(checked(rows) & (rows.input_tokens < _KEPT_SHARE * sent(rows)))

    if count := run.requests.count(cut):
        yield Finding(
            "prompts_truncated",
            f"The server counted far fewer tokens than were sent, in {count:,} of the "
            f"{counted(run.requests.count(checked), 'long prompt')} that we checked: "
            f"{run.requests.total(lambda r: r.input_tokens[cut(r)]) / count:,.0f} on average, of "
            f"{run.requests.total(lambda r: sent(r)[cut(r)]) / count:,.0f} or more. It may be "
            "truncating them, which makes the load lighter than planned.",
            "Give the server a longer context (in Ollama: OLLAMA_CONTEXT_LENGTH).",
            figures=("tokens", "latency_ms.ttft", "throughput"),
        )


def _prompts(run: Analysis, dataset: DatasetEntry) -> Iterator[Finding]:
    if dataset.shared_tokens is None and dataset.kind != "trace":
        return

    def comparable(rows: Rows) -> Mask:
        both = rows.where("token_count_source", "server") & (rows.planned_input_tokens >= 0)
        # A session that was under way at the start has a history, which the cache is meant to hold.
        return np.asarray(both & _ok_in(rows, dataset) & (rows.chat_turn <= 1))

    def of_prompts(values: Callable[[Rows], Floats]) -> Samples:
        return run.requests.samples(lambda r: values(r)[comparable(r)])

    chat = "messages" in DIALECTS[target_of(run.scenario, dataset.name or "").api].takes
    template = _TEMPLATE_TOKENS if chat else _SPECIAL_TOKENS

    def differs(rows: Rows) -> Floats:
        extra = rows.input_tokens - rows.planned_input_tokens
        leeway = 0 if dataset.exact_lengths else 0.05 * rows.planned_input_tokens
        return np.asarray((extra < -leeway) | (extra > leeway + template), float)

    if not (counts := of_prompts(lambda r: r.input_tokens)):
        return
    whose = f"the prompts of {dataset.name}" if dataset.name else "the prompts"
    if of_prompts(differs).mean() > 0.1:
        yield Finding(
            "prompt_lengths_differ",
            f"The server counts {counts.mean():,.0f} tokens on average in {whose}, where the plan "
            f"has {of_prompts(lambda r: r.planned_input_tokens).mean():,.0f}.",
            f"{_set_tokenizer(run)}.",
            figures=("tokens",),
        )
    cached, shared = of_prompts(lambda r: r.cached_tokens), dataset.shared_tokens
    if shared is None or not cached or len(counts) < 4:
        return
    typical = percentile(cached, 50)
    # The template is shared too.
    added = max(0, percentile(of_prompts(lambda r: r.input_tokens - r.planned_input_tokens), 50))
    told = f"The server had {typical:,.0f} tokens of {whose} cached; the plan shares {shared:,}."
    if typical > shared + added + _SPECIAL_TOKENS:
        remedy = "If an earlier run had the same salt, set dataset.salt=null."
        yield Finding("cache_differs", told, remedy, figures=("tokens",))
    elif shared >= _SHORTEST_CACHED and typical < shared / 2:
        remedy = "Is its prefix cache on, and large enough?"
        yield Finding("cache_differs", told, remedy, figures=("tokens",))


def _set_tokenizer(run: Analysis) -> str:
    turn_on = ", and tokenizer.mode=auto" * (run.scenario.tokenizer.mode == "none")
    return f"Set tokenizer.name to the model's own tokenizer{turn_on}"


def _ok_in(rows: Rows, dataset: DatasetEntry) -> Mask:
    return rows.ok & rows.where("dataset", dataset.name) if dataset.name else rows.ok
