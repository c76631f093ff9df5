"""Warnings: things about a run that do not spoil the measurement, but change what it means."""

from collections.abc import Iterator

import numpy as np

from orchestrator.console import counted
from orchestrator.reducer.analysis import Analysis
from orchestrator.run.manifest import DatasetEntry
from workers.dialects import DIALECTS

_BURST_US = 100
_TEMPLATE_TOKENS, _SPECIAL_TOKENS = 128, 2  # what a server may add to a chat, and to a bare prompt
_SHORTEST_CACHED = 64


def oddities(run: Analysis) -> Iterator[str]:
    yield from _endings(run)
    if run.ok.any():
        yield from _outputs(run)
        yield from _delivery(run)
        for dataset in run.manifest.datasets:
            yield from _prompts(run, dataset)
    if steps := sum(entry.clock_steps for entry in run.manifest.clients):
        yield (
            f"A client's wall clock stepped {counted(steps, 'time')}; "
            "the records are corrected for it."
        )


def _endings(run: Analysis) -> Iterator[str]:
    manifest = run.manifest
    if manifest.state == "interrupted":
        yield "The run was interrupted; the figures cover what had finished."
    if manifest.state == "cut_short":
        yield f"The run was ended early: {manifest.state_detail}."
    if unfinished := (run.measured & run.where("status", "unfinished")).sum():
        advice = " Raise load.drain to let them finish." if manifest.state == "complete" else ""
        yield (
            f"{counted(unfinished, 'request')} did not finish, "
            f"so the percentiles are lower bounds.{advice}"
        )
    waits_ms = run["cap_wait"][run.measured]
    if (waits_ms > 0).any() or (run.held_back and manifest.scenario["load"]["concurrency"]):
        held = f", and {run.held_back:,} more never got a slot" if run.held_back else ""
        yield (
            f"The cap (load.concurrency) made {counted((waits_ms > 0).sum(), 'request')} wait, "
            f"for up to {waits_ms.max(initial=0):,.0f} ms{held}. "
            "The figures from the due time include that."
        )


def _outputs(run: Analysis) -> Iterator[str]:
    target, ok = run.manifest.scenario["target"], run.ok
    choices = target["n"]
    if choices > 1 and (run["chunks"][ok] > 0).any() and not run["several_choices"][ok].any():
        choices = 1
        yield f"The server ignored target.n={target['n']}: every answer has one choice."
    if estimates := (ok & run.where("token_count_source", "estimate")).sum():
        yield (
            f"The token counts of {counted(estimates, 'request')} are estimates, since the server "
            "gave no usage for them; so are TPOT and tokens/s. Set tokenizer.name to count them."
        )
    asked = run["planned_output_tokens"] * choices
    leeway = np.where(run.where("token_count_source", "server"), 1, 0.9)
    short = ok & (run["output_tokens"] < asked * leeway)
    if short.any() and target["ignore_eos"] is not False and target["api"] != "embeddings":
        yield (
            f"{short.sum():,} of {counted(ok.sum(), 'answer')} came out shorter than asked: "
            f"{run['output_tokens'][short].mean():,.0f} tokens "
            f"on average, not {asked[short].mean():,.0f}. "
            "The server stops early (it lacks ignore_eos, or its context is full)."
        )


def _delivery(run: Analysis) -> Iterator[str]:
    target, ok, gaps = run.manifest.scenario["target"], run.ok, run.digest.itl
    long = ok & (run["output_tokens"] >= 8)
    in_bursts = len(gaps) >= 8 and gaps.counts[gaps.values_us <= _BURST_US].sum() > len(gaps) / 2
    in_one_chunk = long.any() and (run["chunks"][long] == 1).mean() > 0.5
    if in_bursts or in_one_chunk:
        yield (
            "Something buffers the stream: most tokens arrived in bursts, so TTFT and ITL show the "
            "buffer and not the model. Look for a proxy on the way (in nginx: proxy_buffering off)."
        )
    whole = ok & (run["chunks"] == 0) & ~np.isnan(run["e2e"])
    if target["stream"] and target["api"] != "embeddings" and whole.any():
        yield (
            f"The server did not stream {counted(whole.sum(), 'answer')}, "
            "for which TTFT is unknown."
        )
    if (ok & run.where("clock", "user")).sum() > 0.01 * ok.sum():
        yield (
            "Kernel receive times were not available; chunks were timed on reading, 1 to 2 ms late."
        )


def _prompts(run: Analysis, dataset: DatasetEntry) -> Iterator[str]:
    if dataset.shared_tokens is None and dataset.kind != "trace":
        return
    rows = run.ok & run.where("token_count_source", "server")
    rows &= ~np.isnan(run["planned_input_tokens"])
    if dataset.name:
        rows &= run.where("dataset", dataset.name)
    if not rows.any():
        return
    whose = f"the prompts of {dataset.name}" if dataset.name else "the prompts"
    chat = DIALECTS[run.manifest.scenario["target"]["api"]].takes_messages
    template = _TEMPLATE_TOKENS if chat else _SPECIAL_TOKENS
    planned, counts = run["planned_input_tokens"][rows], run["input_tokens"][rows]
    leeway = 0 if dataset.exact_lengths else 0.05 * planned
    if ((counts < planned - leeway) | (counts > planned + leeway + template)).mean() > 0.1:
        yield (
            f"The server counts {counts.mean():,.0f} tokens on average in {whose}, where the plan "
            f"has {planned.mean():,.0f}. Set tokenizer.name to the model's own tokenizer."
        )
    cached, shared = run["cached_tokens"][rows], dataset.shared_tokens
    if shared is None or np.isnan(cached).all() or rows.sum() < 4:
        return
    typical = np.nanmedian(cached)
    added = np.clip(np.median(counts - planned), 0, None)  # the template is shared too
    told = f"The server had {typical:,.0f} tokens of {whose} cached, where the plan shares"
    if typical > shared + added + _SPECIAL_TOKENS:
        yield f"{told} {shared:,}. Is dataset.salt being reused?"
    elif shared >= _SHORTEST_CACHED and typical < shared / 2:
        yield f"{told} {shared:,}. Is its prefix cache on, and large enough?"
