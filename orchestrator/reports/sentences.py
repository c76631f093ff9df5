"""A summary in plain words, for the terminal and the HTML report alike."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Protocol

from msgspec.structs import asdict, astuple

from orchestrator.console import counted, number, percent
from orchestrator.judge import remedies
from orchestrator.judge.checks import bad_by_kind
from orchestrator.rounding import rounded_up
from orchestrator.store.summary import (
    COLUMNS,
    Answers,
    Asked,
    ErrorKind,
    EventFigures,
    GpuFigures,
    ServerFigures,
    Sessions,
    Summary,
)

PHASE_NAMES = {"queue": "queue", "prefill": "prefill", "others_prefill": "others' prefill"}
PHASE_NAMES |= {"decoding": "decoding", "stalls": "stalls"}
SIMULATED = "SIMULATED: these figures come from the built-in simulator, not from a real model."
PREDICTED = "PREDICTED: these figures come from a twin, and were not measured."


class Marked(Protocol):
    @property
    def simulated(self) -> bool: ...

    @property
    def predicted(self) -> bool: ...


def banner_of(*results: Marked) -> str | None:
    """What to know of these results before any figure."""
    simulated = any(each.simulated for each in results)
    if any(each.predicted for each in results):
        return (
            PREDICTED + " It is a twin of the built-in simulator, not of a real model." * simulated
        )
    return SIMULATED if simulated else None


def facts(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "Requests", _requests_line(summary)
    offered, done, inputs, outputs = map(number, astuple(summary.throughput)[:4])
    tokens_per_s = f"{inputs} tokens/s in, {outputs} out"
    if summary.prediction and (ends := summary.prediction.throughput).get("output_tokens_per_s"):
        done, outputs = (
            f"{value} ({' to '.join(map(number, ends[name]))})"
            for value, name in ((done, "requests_per_s"), (outputs, "output_tokens_per_s"))
        )
        tokens_per_s = f"{inputs} tokens/s in, {outputs} out"
    batches = f"; {number(per_s)} inputs/s" if (per_s := summary.throughput.inputs_per_s) else ""
    yield "Throughput", f"{done} requests/s of {offered} offered{batches}; {tokens_per_s}"
    if summary.answers.checked:
        yield "Answers", _answers_line(summary.answers)
    streams, tokens = summary.streams, summary.tokens
    means = f"{number(streams.waiting.mean)} waiting and {number(streams.decoding.mean)} decoding"
    asked = (
        f" of {streams.asked:,} allowed" if (streams.asked or 0) >= max(1, streams.open.max) else ""
    )
    yield "Streams", f"{means} on average; at most {streams.open.max:,} open{asked}"
    if ok := summary.requests.ok:
        totals = zip(astuple(tokens), ("in", "out", "cached", "reasoning"), strict=False)
        each = ", ".join(f"{number(total / ok)} {name}" for total, name in totals if total)
        yield "Tokens", f"{each or 'none'} per request (counts: {', '.join(tokens.sources)})"
    if (diagnosis := summary.diagnosis) and (spent := diagnosis.time_ms):
        phases = (
            f"{number(ms)} {PHASE_NAMES[name]}" for name, ms in asdict(spent).items() if ms >= 0.05
        )
        share = diagnosis.examined_share
        which = f", in {percent(round(share, 3))} of the run" * (share < 1)
        yield "Time", f"{', '.join(phases)} (ms per request{which})"
    if sessions := summary.sessions:
        yield from _session_lines(sessions, stepped="turn" in summary.groups)
    if canaries := summary.canaries:
        idle = f"{canaries.idle_wrong:,} of {canaries.idle_sent:,} at idle; {canaries.crossed:,} crossed"
        yield (
            "Canaries",
            f"{canaries.wrong:,} of {canaries.answered:,} wrong under load, and {idle}",
        )
    if server := summary.server:
        yield "Server", _server_line(server)
    if gpus := summary.gpus:
        yield "GPUs", _gpu_line(gpus)


def _session_lines(sessions: Sessions, *, stepped: bool) -> Iterator[tuple[str, str]]:
    took, waited = sessions.duration_ms, sessions.model_wait_ms
    line = f"{sessions.started:,} started, of which {sessions.finished:,} finished"
    line += f", {sessions.failed:,} failed" if sessions.failed else ""
    if took.p50 and took.p99 and took.mean and waited.mean:
        line += f"; those took {number(took.p50 / 1000)} s (p99 {number(took.p99 / 1000)} s), "
        line += f"{percent(round(waited.mean / took.mean, 2))} of it waiting on the model"
    if stepped:
        yield "Sessions", line
    if (ideal := sessions.ideal_cache_hit_share) is not None:
        got = sessions.cache_hit_share
        told = (
            "the server's answers give no hits"
            if got is None
            else f"{percent(got)} of prompt tokens hit"
        )
        yield "Cache", f"{told}; the ideal for this plan is {percent(ideal)}"


def _requests_line(summary: Summary) -> str:
    counts = asdict(summary.requests)
    line = f"{counts.pop('planned'):,} in {number(summary.window_s)} s: "
    parts = [f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count]
    line += ", ".join(parts) or "none"
    if summary.failure_share is not None:
        line += f" ({percent(summary.failure_share)} failed)"
    if summary.answers.empty:
        line += f"; {summary.answers.empty:,} of the ok had no output"
    if summary.answers.filtered:
        line += f"; {summary.answers.filtered:,} of the ok were filtered"
    if summary.retries:
        line += f"; {summary.retries:,} retried on a fresh connection"
    if summary.refusals:
        line += f"; {counted(summary.refusals, 'refusal')} (429 or 503) retried"
    return line


def _answers_line(answers: Answers) -> str:
    counts = bad_by_kind(answers) | {
        "cut off at a length that we set": answers.cut_at_length,
        "with no usable schema": answers.no_schema,
    }
    passed = (answers.checked or 0) - sum(filter(None, counts.values()))
    parts = [
        f"{passed:,} passed",
        *(f"{count:,} {name}" for name, count in counts.items() if count),
    ]
    rest = f"; {answers.unchecked:,} more were not checked" if answers.unchecked else ""
    return f"{answers.checked:,} checked: {', '.join(parts)}{rest}"


def _server_line(server: ServerFigures) -> str:
    levels = {"running": server.running, "waiting": server.waiting}
    parts = [f"{number(level.mean)} {name}" for name, level in levels.items() if level]
    parts = [" and ".join(parts) + " on average"] if parts else []
    if server.kv_cache_use:
        parts.append(f"KV cache up to {percent(server.kv_cache_use.max)}")
    if server.prefix_cache_hit_share is not None:
        parts.append(f"{percent(server.prefix_cache_hit_share)} prefix-cache hits")
    if drafts := server.speculation:
        parts += [f"{percent(drafts.acceptance_rate)} of drafts accepted"] * bool(
            drafts.acceptance_rate
        )
        parts += [f"{number(drafts.acceptance_length)} tokens a step"] * bool(
            drafts.acceptance_length
        )
    if server.imbalance:
        parts.append(f"the busiest replica did {server.imbalance:.2f} times the mean")
    if server.preemptions:
        parts.append(counted(server.preemptions, "preemption"))
    if (theirs := server.output_tokens) is not None:
        parts.append(f"counted {theirs:,.0f} output tokens to our {server.our_output_tokens:,.0f}")
    return "; ".join(parts)


def _gpu_line(gpus: GpuFigures) -> str:
    parts = [f"{number(gpus.output_tokens_per_s_per_gpu)} output tokens/s on each of {gpus.count}"]
    if (outputs := gpus.output_tokens_per_s_per_decode_gpu) is not None:
        inputs = gpus.input_tokens_per_s_per_prefill_gpu
        parts.append(
            f"{number(outputs)} on each that decodes, and {number(inputs)} in on each that prefills"
        )
    if gpus.utilization:
        parts.append(f"{percent(gpus.utilization.mean)} busy")
    if gpus.joules_per_output_token:
        parts.append(f"{number(gpus.joules_per_output_token)} J a token")
    if gpus.cost_per_million_output_tokens:
        parts.append(f"a million output tokens cost {number(gpus.cost_per_million_output_tokens)}")
    if gpus.sampled not in (0, gpus.count):
        parts.append(f"readings left out, since they cover {counted(gpus.sampled, 'GPU')}")
    return "; ".join(parts)


def intervals_note(summary: Summary) -> str | None:
    if summary.prediction:
        error = percent(round(math.expm1(summary.prediction.speed_error), 2))
        return f"Brackets are 95% intervals, for chance and for an error of ±{error} in the twin's speed."
    notes = []
    if any(any(astuple(each)) for each in astuple(summary.intervals_ms)):
        notes.append("Brackets are 95% intervals.")
    if any(in_doubt(summary, *each) for each in product(asdict(summary.latency_ms), COLUMNS)):
        notes.append("± is how far our own delay could have moved a figure.")
    if needed := summary.requests_needed:
        length = longer_run(summary, needed[max(needed)])
        notes.append(f"The run is too short to bound every {max(needed)}: {length}.")
    return " ".join(notes) or None


def in_doubt(summary: Summary, metric: str, column: str) -> bool:
    return f"latency_ms.{metric}.{column}" in summary.verdict.in_doubt


def longer_run(summary: Summary, requests: int) -> str:
    """A number of requests, rounded up, as a run to make."""

    told = f"that takes about {rounded_up(requests):,} requests"
    if not (rate := summary.throughput.offered_per_s):
        return told
    seconds = requests / rate
    duration = f"{rounded_up(seconds / 60)}m" if seconds > 180 else f"{rounded_up(seconds)}"
    settings = remedies.longer(summary.observed.asked if summary.observed else Asked(), duration)
    return f"{told}, or {settings}" if settings else told


def error_kind(error: ErrorKind) -> str:
    if error.status == "http_error":
        return f"HTTP {error.http_status}"
    return error.status.replace("_", " ")


def trust_lines(summary: Summary) -> list[str]:
    findings = summary.findings
    lines = [str(finding) for finding in findings if finding.severity == "failed"]
    if not summary.verdict.valid:
        reasons = [str(finding) for finding in findings if finding.severity == "invalid"]
        some = summary.verdict.can_use("slo") and summary.verdict.in_doubt
        which = "the figures marked ±" if some else "these figures"
        return [*lines, f"INVALID measurement: do not rely on {which}.", *reasons]
    if summary.predicted:
        return lines
    but = " but those marked ±" if summary.verdict.in_doubt else ""
    return lines or [f"Valid measurement: our own delay changed no figure{but}."]


def wrong_answer_lines(summary: Summary) -> list[str]:
    return list(map(str, summary.found("answers_crossed", "answers_wrong", "answers_bad")))


def event_name(event: EventFigures) -> str:
    return event.action if event.action == "http" else f"{event.action} replica {event.replica}"


def event_lines(summary: Summary) -> Iterator[str]:
    level = "within the SLO" if summary.slo else "at its earlier level"
    for event in summary.events:
        took = (
            f" ({'for' if event.action == 'pause' else 'ready after'} {number(event.duration_s)} s)"
        )
        after_s, by_s = event.recovered_after_s, event.recovered_by_s or 0
        back = f"service was back {level} after {number(after_s)} s"
        if not after_s:
            back = f"service {'was never back' if after_s is None else 'stayed'} {level}"
        elif by_s - after_s > max(1, 0.05 * after_s):
            back += f", or as late as {number(by_s)} s: the requests were too few to tell"
        yield (
            f"At {event.at_s:.1f} s, {event_name(event)}{took * bool(event.duration_s)}: {event.failed:,} "
            f"failed and {event.missed:,} were too slow; {back}."
        )


def overload_lines(summary: Summary) -> list[str]:
    return list(map(str, summary.found("overloaded", "refusals_within_slo")))
