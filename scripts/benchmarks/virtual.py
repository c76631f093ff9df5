"""Runs in virtual time: how fast they are, and how well they agree with real time."""

import io
import tempfile
import time
from contextlib import redirect_stderr
from statistics import median

import tokenstorm
from orchestrator.reducer.reduce import reduce_run
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.virtual.world import VirtualWorld
from scripts.benchmarks.options import Options
from tests.support.virtual import engine, run_in, settings

_LENGTHS = "dataset.input_tokens=512", "dataset.output_tokens=256"
_LOADS = {
    "2 requests/s": ["load.rate=2"],
    "10 requests/s": ["load.rate=10"],
    "100 requests/s, on a faster engine": [
        "load.rate=100",
        engine(step_ms=3, decode_ms=0.01, prefill_ms=0.003, max_batch=512),
    ],
    "64 streams": ["load.concurrency=64"],
}
_VARIED = "dataset={input_tokens: {min: 100, max: 1500}, output_tokens: {min: 20, max: 200}}"
_SCENARIOS = {
    "2 requests/s": ["load.rate=2", _VARIED],
    "12 requests/s": ["load.rate=12", _VARIED],
    "16 streams": ["load.concurrency=16", _VARIED],
    "a queue for 16 slots": ["load.rate=8", _VARIED, engine(max_batch=16)],
    "chats, prefill first": [
        "load.rate=6",
        "dataset={turns: 3, input_tokens: 400, output_tokens: 60}",
        engine(scheduling="prefill_first"),
    ],
}


def virtual(options: Options) -> None:
    """requests of 256 tokens for each second of CPU, from the plan to the summary"""
    requests = options.size(5000, quick=10)
    for name, keys in _LOADS.items():
        rates = [_requests_per_cpu_s(keys, requests, seed) for seed in range(options.repeats)]
        print(f"{name}: {median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})")


def _requests_per_cpu_s(keys: list[str], requests: int, seed: int) -> float:
    scenario = build(settings(*_LENGTHS, *keys, f"load.requests={requests}", f"seed={seed}"))
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
        began_s = time.process_time()
        summary = VirtualWorld().run(scenario, Folder.at(scratch), lambda run: reduce_run(run)[1])
        assert summary.requests.ok == requests
        return requests / (time.process_time() - began_s)


def clocks(options: Options) -> None:
    """one scenario in virtual time and against `simulate`: virtual / real, in ms"""
    for name in options.size(_SCENARIOS, quick=["16 streams"]):
        keys = [*_SCENARIOS[name], options.size("load.duration=30", quick="load.requests=2")]
        with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
            jumped = run_in(VirtualWorld(), f"{scratch}/virtual", *keys)
            real = tokenstorm.run(settings(*keys), f"output.dir={scratch}/real")
        print(f"{name} (the real run exits {real.exit_code})")
        for metric in ("ttft", "tpot", "e2e"):
            cells = []
            for percentile in ("p50", "p90"):
                ours, theirs = (r.summary["latency_ms"][metric][percentile] for r in (jumped, real))
                mark = "" if abs(ours - theirs) <= max(2, 0.03 * theirs) else " APART"
                cells.append(f"{percentile} {ours:8.1f} / {theirs:8.1f}{mark}")
            print(f"  {metric:<5}", *cells, sep="   ")
