"""Speed and accuracy on one core, against the referee on another."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

import pandas as pd

from scripts.benchmarks import peers as others
from scripts.benchmarks.loads import OURS, Load, trial
from scripts.benchmarks.meter import TOKENSTORM, measure
from scripts.benchmarks.referee import referee


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string(float_format='{:,.3f}'.format, na_rep='-')}")


def peers(options: Namespace) -> None:
    """tokenstorm, vllm-rs, vLLM's Python client and AIPerf in turn, on the same core and load."""
    others.install()
    tools = {"tokenstorm": OURS, **others.PEERS}
    tools = {name: tools[name] for name in options.only.split(",")} if options.only else tools
    rows = []
    for rate in (100, 200):
        for _ in range(options.repeats):
            for name, tool in tools.items():
                try:
                    rows.append({"chunks/s": rate * 256, "tool": name, **trial(tool, Load(rate))})
                except (RuntimeError, TimeoutError) as error:
                    print(f"{name} failed at {rate * 256:,} chunks/s: {error}")
    trials = pd.DataFrame(rows).set_index(["chunks/s", "tool"]).astype(float)
    shared = ["cpu_us", "ttft_error", "gap_error"]
    ours = "rate planned_rate ttft_error_from_start each_ttft_error send_lag start_s valid"
    trials = trials.reindex(columns=shared + ours.split())
    medians = trials.groupby(["chunks/s", "tool"], sort=False).median()
    show("Each trial (CPU in µs a chunk; errors and lag in ms, at p99)", trials)
    show("Medians", medians)
    if "vllm-rs" in tools:
        rival = medians[shared].xs("vllm-rs", level="tool")
        show("As a ratio to vllm-rs", medians[shared].div(rival, level="chunks/s"))


def limits(options: Namespace) -> None:
    """tokenstorm alone: a held head, short requests, many streams, and the heaviest loads."""
    loads = {
        "standard": Load(100),
        "head with the first token": Load(100, env={"REFEREE_HOLD_HEAD": "1"}),
        "2,000 one-token requests/s": Load(2000, tokens=1),
        "15,000 slow streams": Load(750, tokens=21, seconds=25, itl_ms=1020),
        **{f"{rate * 256:,} chunks/s": Load(rate, seconds=12) for rate in (400, 600, 800)},
    }
    rows = [
        {"load": name, **trial(OURS, load)}
        for _ in range(options.repeats)
        for name, load in loads.items()
    ]
    trials = pd.DataFrame(rows).set_index("load").astype(float)
    off = [
        (trials[f"{kind}_error"] > 2) & (trials[f"{kind}_error"] > 0.05 * trials[f"true_{kind}"])
        for kind in ("ttft", "gap")
    ]
    columns = (
        "valid ok_share cpu_us each_ttft_error ttft_error gap_error send_lag chunks_per_s streams"
    )
    shown = trials[[*columns.split(), "client_mb", "kernel_share"]]
    show("Each trial (CPU in µs a chunk; errors and lag in ms, at p99)", shown)
    show("Medians", shown.groupby("load", sort=False).median())
    wrong = (off[0] | off[1]) & (trials["valid"] == 1)
    print(f"\nValid, yet with a p99 off by both 5% and 2 ms: {wrong.sum()}")


def agreement(_: Namespace) -> None:
    """`bench-serve` and vLLM's own client, given the same flags at a light load."""
    others.install()
    results = {}
    programs = {"tokenstorm": [*TOKENSTORM, "bench-serve"], "vllm": others.VLLM_PYTHON}
    for name, program in programs.items():
        with tempfile.TemporaryDirectory() as scratch, referee(folder := Path(scratch)) as server:
            flags = others.vllm_flags(Load(5, 64, 10), server.url, folder)
            measure([*program, *flags], folder / "log", cwd=folder)
            results[name] = json.loads((folder / "result.json").read_text())
    keys = [
        "completed",
        "total_output_tokens",
        *(f"median_{metric}_ms" for metric in ("ttft", "tpot", "itl")),
    ]
    show("The same flags", pd.DataFrame(results).loc[keys].astype(float))
    print(
        "Keys that only vLLM writes:", sorted(results["vllm"].keys() - results["tokenstorm"].keys())
    )
