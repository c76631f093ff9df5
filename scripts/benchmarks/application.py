"""What it costs to check every answer, and what we add between a chain's steps."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from scripts.benchmarks.loads import OURS, Figures, Load, trial
from scripts.benchmarks.meter import CLIENT_CORE, SERVER_CORE, TOKENSTORM, measure
from scripts.benchmarks.options import Options
from scripts.benchmarks.referee import referee
from scripts.benchmarks.speed import show

_SCHEMA = {
    "type": "object",
    "properties": {"words": {"type": "array", "items": {"type": "string", "maxLength": 40}}},
    "required": ["words"],
    "additionalProperties": False,
}
_BODIES = {
    "json": {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    "calls": {"tools": [{"type": "function", "function": {"name": "note", "parameters": _SCHEMA}}]},
}
_CHAIN = {
    "input_tokens": 256,
    "mix": {
        "rewrite": {"output_tokens": 16},
        "plan": {"output_tokens": 16, "prompt": "Plan for: {rewrite.answer}"},
        "answer": {"output_tokens": 64, "prompt": "{rewrite.prompt}\n{plan.answer}"},
    },
    "chains": {"agent": {"steps": ["rewrite", "plan", "answer"], "rate": 100}},
}


def checking(options: Options) -> None:
    """JSON answers and tool calls at 25,600 chunks/s, with and without their checks."""
    load = options.size(Load(100), quick=Load(20, tokens=16, seconds=0.5))
    rows = [
        {"answers": shape, "checked": checked, **trial(OURS, _structured(load, shape, checked))}
        for _ in range(options.repeats)
        for shape in options.size(_BODIES, quick=["json"])
        for checked in (False, True)
    ]
    columns = ["valid", "passed_share", "client_cpu_us", "cpu_us", "send_lag", "chunks_per_s"]
    trials = pd.DataFrame(rows).set_index(["answers", "checked"])[columns].astype(float)
    show("Each trial (CPU in µs a chunk; lag in ms, at p99)", trials)
    show("Medians", medians := trials.groupby(["answers", "checked"], sort=False).median())
    cpu = medians[["client_cpu_us", "cpu_us"]]
    show("With checks, over without", cpu.xs(True, level=1) / cpu.xs(False, level=1))


def _structured(load: Load, shape: str, checked: bool) -> Load:
    keys = f"target.extra_body={json.dumps(_BODIES[shape])}", f"dataset.validate={checked}"
    return replace(load, env={"REFEREE_SHAPE": shape}, keys=keys)


def chains(options: Options) -> None:
    """A chain of three steps at 100 sessions/s: the time between steps, as the referee saw it."""
    length = options.size("load.duration=20", quick="load.requests=6")
    trials = pd.DataFrame([_chain_trial(length) for _ in range(options.repeats)]).astype(float)
    show("Each trial (ms)", trials)
    show("Medians", trials.median().to_frame().T)


def _chain_trial(length: str) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with referee(folder, pin=SERVER_CORE) as server:
            keys = [f"target.url={server.url}", f"dataset={json.dumps(_CHAIN)}", length]
            command = [*CLIENT_CORE, *TOKENSTORM, "run", *keys, f"output.dir={folder}/run"]
            measure(command, folder / "log")
        summary = json.loads((folder / "run/summary.json").read_text())
        records = pd.read_parquet(folder / "run/requests.parquet")
    steps = records[["request_id", "conversation", "turn"]].merge(server.truth, on="request_id")
    sessions = steps.sort_values("turn").groupby("conversation")
    gaps_ms = ((sessions["arrived_ns"].shift(-1) - steps["last_ns"]) / 1e6).dropna()
    chain = summary["chains"]["agent"]
    return {
        "valid": summary["validity"]["valid"],
        "sessions_per_s": chain["started_per_s"],
        "true_p50": gaps_ms.median(),
        "true_p99": gaps_ms.quantile(0.99),
        "reported_p99": chain["between_steps_ms"]["p99"],
    }
