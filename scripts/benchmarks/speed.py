"""Speed and accuracy on one core, against the referee on another."""

import json
import tempfile
from pathlib import Path

import pandas as pd

from scripts.benchmarks import peers as others
from scripts.benchmarks.loads import OURS, Load, trial
from scripts.benchmarks.meter import TOKENSTORM, measure
from scripts.benchmarks.options import Options
from scripts.benchmarks.referee import referee


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string(float_format='{:,.3f}'.format, na_rep='-')}")


def medians_of(trials: pd.DataFrame) -> pd.DataFrame:
    alike = trials.groupby(level=0, sort=False)
    return alike.median().assign(valid=alike["valid"].sum(min_count=1))


def peers(options: Options) -> None:
    """tokenstorm and the other load generators in turn, on the same core and load."""
    tools = {"tokenstorm": OURS, **options.size(others.PEERS, {})}
    tools = {name: tools[name] for name in options.only.split(",")} if options.only else tools
    if len(tools) > 1:
        others.install()
    load, rows = Load(200 * options.share), []
    for _ in range(options.repeats):
        for name, tool in tools.items():
            try:
                rows.append({"tool": name, **trial(tool, options.size(load, load.tiny()))})
            except (RuntimeError, TimeoutError) as error:
                if tool is OURS:
                    raise
                print(f"{name} failed: {error}")
    trials = pd.DataFrame(rows).set_index("tool").astype(float)
    shared = ["cpu_us", "ttft_error", "gap_error"]
    ours = "rate planned_rate ttft_error_from_start each_ttft_error send_lag start_s valid"
    trials = trials.reindex(columns=shared + ours.split())
    medians = medians_of(trials)
    show("Each trial (CPU in µs a chunk; errors and lag in ms, at p99)", trials)
    show("Medians, and the number of valid trials", medians)
    if "vllm-rs" in tools:
        show("As a ratio to vllm-rs", medians[shared] / medians.loc["vllm-rs", shared])


def limits(options: Options) -> None:
    """tokenstorm alone: a held head, short requests, many streams, and the heaviest loads."""
    loads = {
        "held-head": Load(100, env={"REFEREE_HOLD_HEAD": "1"}),
        "slow-streams": Load(750, tokens=21, seconds=25, itl_ms=1020),
        **{f"{rate}-requests": Load(rate, tokens=1, seconds=10) for rate in (2200, 4000)},
        **{f"{rate * 256}-chunks": Load(rate, seconds=12) for rate in (430, 550)},
    }
    names = options.only.split(",") if options.only else options.size(loads, ["held-head"])
    rows = [
        {"load": name, **trial(OURS, options.size(loads[name], loads[name].tiny()))}
        for _ in range(options.repeats)
        for name in names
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
    show("Medians, and the number of valid trials", medians_of(shown))
    wrong = (off[0] | off[1]) & (trials["valid"] == 1)
    print(f"\nValid, yet with a p99 off by both 5% and 2 ms: {wrong.sum()}")


def agreement(options: Options) -> None:
    """`bench-serve` and vLLM's own client, given the same flags at a light load."""
    results, load = {}, Load(5, 64, 10)
    programs = {"tokenstorm": [*TOKENSTORM, "bench-serve"]}
    if not options.quick:
        others.install()
        programs["vllm"] = others.VLLM_PYTHON
    for name, program in programs.items():
        with tempfile.TemporaryDirectory() as scratch, referee(folder := Path(scratch)) as server:
            flags = others.vllm_flags(options.size(load, load.tiny()), server.url, folder)
            measure([*program, *flags], folder / "log", cwd=folder)
            results[name] = json.loads((folder / "result.json").read_text())
    keys = [
        "completed",
        "total_output_tokens",
        *(f"median_{metric}_ms" for metric in ("ttft", "tpot", "itl")),
    ]
    show("The same flags", pd.DataFrame(results).loc[keys].astype(float))
    missing = results.get("vllm", {}).keys() - results["tokenstorm"].keys()
    print("Keys that only vLLM writes:", sorted(missing))
