"""A tuning of real llama.cpp, and separate long runs to check its answer."""

import tempfile
from pathlib import Path

import tokenstorm
from scripts.benchmarks import llama
from scripts.benchmarks.options import Options

_GRID = {"parallel": [1, 2, 4, 8, 16], "batch-size": [32, 64, 128, 512]}
_POOR = {"parallel": 1, "batch-size": 32}
_TIMES_S = {"cut": (180, 5, 25), "whole": (420, 12, 60)}  # the budget, a point, and a long run


def llama_tuning(options: Options) -> None:
    """Tunes llama.cpp's slots and batch size on one core, then runs the winner and the start for long."""
    for name in (options.only or options.size("cut,whole", quick="cut")).split(","):
        print(f"\nThe {name} model")
        with tempfile.TemporaryDirectory() as scratch:
            budget_s, *lengths_s = _TIMES_S[name]
            sizes = options.size(
                (budget_s, *(f"load.duration={seconds}" for seconds in lengths_s)),
                quick=(1, "load.requests=2", "load.requests=2"),  # time for the first point only
            )
            _tune(llama.model(name, scratch), scratch, options.repeats, *sizes)


def _tune(
    model: Path, scratch: str, repeats: int, budget_s: float, point: str, long_run: str
) -> None:
    scenario = {
        "serve": llama.serve_keys(model) | {"flags": _POOR | {"threads": 1, "ctx-size": 8192}},
        "tokenizer": {"name": str(llama.SMOL)},
        "target": {"api": "completions"},
        "dataset": {"input_tokens": {"min": 8, "max": 24}, "output_tokens": {"min": 12, "max": 28}},
        "load": {"concurrency": 8},
        "slo": {"tpot_ms": 250, "attainment": 0.9},
    }
    with tokenstorm.connect():
        keys = f"sweep.grid.serve.flags={_GRID}", f"sweep.budget={budget_s}", point
        tuned = tokenstorm.sweep(scenario, *keys, f"output.dir={scratch}/tuning")
        print(tuned.text)
        # If the time ran out, there is no winner.
        winners = [("winner", each["settings"]) for each in tuned.summary["points"] if each["best"]]
        for seed in range(1, repeats + 1):
            for name, own in (("start", {}), *winners[:1]):
                keys = *(f"{key}={value}" for key, value in own.items()), f"seed={seed}"
                more = long_run, f"output.dir={scratch}/{name}-{seed}"
                run = tokenstorm.run(scenario, *keys, *more)
                slo = run.summary["slo"]
                print(
                    f"{name}, {long_run}: {slo['goodput_per_s']:.3g} good requests/s, "
                    f"{slo['attainment']:.0%} attained, exit {run.exit_code}"
                )
