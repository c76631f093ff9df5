"""What to change for each cause, with the flags of the engine that was tested."""

import math

import numpy as np

from orchestrator.columns.percentiles import Mask
from orchestrator.columns.rows import or_zero
from orchestrator.console import number, percent
from orchestrator.diagnosis.delays import Delays
from orchestrator.diagnosis.evidence import ceiling_for
from orchestrator.diagnosis.excerpt import Excerpt, Server
from orchestrator.judge.remedies import one_at_a_time
from orchestrator.rounding import significant
from orchestrator.store.diagnosis import Code

_NAMES = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}
# The advice for any engine, and then the flags of vLLM, SGLang, llama.cpp and the simulator.
_FLAGS: dict[str, tuple[str, tuple[str, str, str, str]]] = {
    "batch_full": (
        "Raise the limit on the batch{to}",
        ("--max-num-seqs", "--max-running-requests", "-np, and -c with it", "--max-batch"),
    ),
    "kv_full": (
        "Add a replica, or make more room for the KV cache",
        (
            "--kv-cache-dtype fp8, or a higher --gpu-memory-utilization",
            "--kv-cache-dtype fp8_e4m3, or a higher --mem-fraction-static",
            "a higher -c, or -ctk q8_0",
            "--kv-tokens",
        ),
    ),
    "prefill_backlog": (
        "Add a replica, send fewer prompt tokens, or read them faster",
        ("a higher --tensor-parallel-size", "a higher --tp-size", "-ngl all", "--prefill-ms"),
    ),
    "small_budget": (
        "If prefill has GPUs of its own, add to them. Otherwise let a step read more prompt tokens",
        ("--max-num-batched-tokens", "--chunked-prefill-size", "-b and -ub", "--batch-tokens"),
    ),
    "slow_alone": (
        "Less load will hardly help. Ask for shorter answers, or make each step quicker",
        (
            "--quantization, --speculative-config or --tensor-parallel-size",
            "--quantization, --speculative-algorithm or --tp-size",
            "-ngl all or --spec-type",
            "--step-ms",
        ),
    ),
    "prefill_interference": (
        "Let a step read fewer prompt tokens{to}",
        (
            "--max-num-batched-tokens",
            "--chunked-prefill-size, with --enable-mixed-chunk",
            "-b",
            "--batch-tokens, with --scheduling mixed",
        ),
    ),
    "long_prompts": (
        "More replicas will not help. Shorten or cache those prompts, allow them longer, or read them faster",
        ("a higher --tensor-parallel-size", "a higher --tp-size", "a higher -ub", "--prefill-ms"),
    ),
    "slow_decode": (
        "Add a replica, lower the limit on the batch, or make each step quicker",
        (
            "--max-num-seqs, --quantization or --speculative-config",
            "--max-running-requests, --quantization or --speculative-algorithm",
            "-np, -ngl all or --spec-type",
            "--max-batch or --step-ms",
        ),
    ),
    "cache_misses": (
        "Keep each session on one replica, and turn on or enlarge the prefix cache",
        (
            "--enable-prefix-caching, --kv-offloading-size",
            "--schedule-policy lpm, --enable-hierarchical-cache",
            "--cache-ram, --cache-reuse",
            "--cache-tokens, --routing session",
        ),
    ),
    "frontend": (
        "Test the engine without any gateway; if that is no better, give its frontend more workers",
        ("--api-server-count", "--tokenizer-worker-num", "--threads-http", ""),
    ),
    "rate_limit": (
        "Send less, or raise the quota, or the limit on the server's queue",
        (
            "--max-num-queued-reqs",
            "--max-queued-requests",
            "",
            "--quota-requests, --quota-tokens or --max-queue",
        ),
    ),
}
_WITHOUT_A_FLAG: dict[Code, str] = {
    "stalls": "Read the server's log for those moments: look for garbage collection, compiling, "
    "swapping, or others' traffic on the same server.",
    "cold_start": "Warm a replica before it takes traffic. To measure the warm server, set load.warmup.",
    "errors": "Read the server's log, and the errors in the report.",
    "bad_answers": "If they were cut off, raise max_tokens. If not, look at the server's tool parser, "
    "chat template and backend for structured output, and at the model itself.",
    "slow_backend": "Replace that replica, or route by load.",
}
_LEAST_BUDGET = 32


def remedy_of(
    code: Code,
    excerpt: Excerpt,
    server: Server,
    delays: Delays | None,
    blamed: Mask,
    limits: dict[str, float],
) -> str:
    if code == "unknown":
        return run_that_would_tell(code, server, delays)
    if code == "clients":
        if (
            or_zero(excerpt.rows.cap_wait[blamed]).sum()
            > or_zero(excerpt.rows.own_lag[blamed]).sum()
        ):
            return "Raise load.concurrency, or lower the rate."
        return "Use more clients (cluster.clients), more machines, or a quieter one."
    if code == "slow_backend" and not excerpt.addresses:
        return f"Find it by giving each replica's URL in target.url. {_WITHOUT_A_FLAG[code]}"
    if code == "frontend" and delays and delays.view.buffered:
        return "Turn off buffering and compression in any proxy (nginx: proxy_buffering off)."
    if code in _WITHOUT_A_FLAG:
        return _WITHOUT_A_FLAG[code]
    advice, flags = _FLAGS[_variant(code, delays, blamed[excerpt.served])]
    advice = advice.format(to=_amount(code, delays, limits))
    by_engine = dict(zip((*_NAMES, "simulator"), flags, strict=True))
    if (own := by_engine.get(server.engine or "")) is None:
        own = "; ".join(
            f"{name}: {by_engine[key]}" for key, name in _NAMES.items() if by_engine[key]
        )
    return f"{advice}{f' ({own})' * bool(own)}.{_beware(code, server, delays)}"


def _variant(code: Code, delays: Delays | None, own: Mask) -> str:
    """The key in _FLAGS. The same cause can call for different remedies."""
    if delays is None or not own.any():
        return code
    view, queue, timings = delays.view, delays.queue, delays.view.timings
    if code == "prefill_backlog" and view.times and view.replicas.is_sharp:
        spent_s = view.times.prefill.of(timings.prompt, timings.fresh).sum()
        hardly_shows = queue.ceiling.code == code or queue.read_s.sum() > 1.25 * spent_s
        return "small_budget" if hardly_shows else code
    if code == "slow_decode" and (alone_s := view.token_alone_s):
        return "slow_alone" if alone_s > 0.85 * np.median(delays.token_s[own]) else code
    return code


def run_that_would_tell(
    code: Code, server: Server, delays: Delays | None, rival: Code | None = None
) -> str:
    """For a cause that is unknown, or that has a rival."""
    if delays is None:
        return (
            f"Run it again with {one_at_a_time(server.asked)}, to see the times with no queue. "
            "If its API can stream, target.stream=true would tell more."
        )
    if code == "batch_full" and rival in ("prefill_backlog", "frontend"):
        return "A run with answers of varied length would tell: only a full batch then keeps streams level."
    if code in ("batch_full", "kv_full"):
        return "A run with prompts half as long would tell: only a full KV cache then takes more streams."
    may_be_prompts = rival == "prefill_backlog" or not delays.queue.pace_per_s
    if code == "long_prompts" or (code == "frontend" and may_be_prompts):
        return "A run with prompts half as long would tell."
    if code in ("frontend", "rate_limit"):
        return "A run against the engine's own address, past any gateway, would tell."
    ways = [f"with {one_at_a_time(server.asked)}, to see the times with no queue"]
    if delays.queue.is_mixture or delays.view.hides_replicas:
        ways = ["with each replica's own URL in target.url"]
    ways += ["with the server's metrics in telemetry.metrics_urls"] * (server.metrics is None)
    return f"Run it again {', or '.join(ways)}."


def _amount(code: Code, delays: Delays | None, limits: dict[str, float]) -> str:
    if delays is None:
        return ""
    if code == "batch_full" and (ceiling := ceiling_for(delays, code)).is_plain:
        most = ceiling.streams[1]
        return f", say to {min(most + ceiling.most_waiting, max(8, 2 * most)):,}"
    gaps_ms = [limits[name] for name in ("max_itl_ms", "tpot_ms") if name in limits]
    if code == "prefill_interference" and gaps_ms and (times := delays.view.times):
        timings = delays.view.timings
        left_s = min(gaps_ms) / 1000 - float(np.median(delays.view.step_s))
        token_s = (times.prefill.of(timings.prompt, timings.fresh) / timings.fresh)[
            timings.fresh.argmax()
        ]
        # The last tokens of a long prompt cost more than its mean.
        if token_s and (tokens := 0.6 * left_s / token_s) >= _LEAST_BUDGET:
            return f", say {2 ** int(math.log2(tokens)):,}"
    return ""


def _beware(code: Code, server: Server, delays: Delays | None) -> str:
    told = ""
    if code == "batch_full" and delays and (stream_ms := delays.view.token_ms_per_stream) >= 0.01:
        told += f" Each further stream adds about {number(stream_ms)} ms to every token."
        if stream_ms * delays.queue.ceiling.streams[1] > 850 * (delays.view.token_s or np.inf):
            told += " That is nearly in proportion, so only another replica adds much throughput."
    if code in ("batch_full", "kv_full") and server.kv_peak is not None:
        told += f" KV use peaked at {percent(significant(server.kv_peak, 2))}."
    return told + " A higher limit on the batch would gain nothing." * (code == "kv_full")
