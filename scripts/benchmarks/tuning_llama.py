"""A tuning of real llama.cpp, and separate long runs to check its answer."""

import tempfile
from argparse import Namespace
from pathlib import Path

import tokenstorm
from tests.support.programs import CACHE, cut_short, program

_GRID = {"parallel": [1, 2, 4, 8, 16], "batch-size": [32, 64, 128, 512]}
_POOR = {"parallel": 1, "batch-size": 32}
_TIMES_S = {"cut": (180, 5, 25), "whole": (420, 12, 60)}  # the budget, a point, and a long run


def llama_tuning(options: Namespace) -> None:
    """Tunes llama.cpp's slots and batch size on one core, then runs the winner and the start for long."""
    for name in (options.only or "cut,whole").split(","):
        print(f"\nThe {name} model")
        with tempfile.TemporaryDirectory() as scratch:
            model = CACHE / "smol/model.gguf"
            model = cut_short(model, Path(scratch)) if name == "cut" else model
            _tune(model, scratch, options.repeats, *_TIMES_S[name])


def _tune(
    model: Path, scratch: str, repeats: int, budget_s: int, point_s: int, long_s: int
) -> None:
    serve = {"engine": "llamacpp", "model": str(model)}
    serve["venv"] = str(Path(program("llama-server")).parents[1])
    scenario = {
        "serve": serve | {"flags": _POOR | {"threads": 1, "ctx-size": 8192}},
        "tokenizer": {"name": str(CACHE / "smol")},
        "target": {"api": "completions"},
        "dataset": {"input_tokens": {"min": 8, "max": 24}, "output_tokens": {"min": 12, "max": 28}},
        "load": {"concurrency": 8},
        "slo": {"tpot_ms": 250, "attainment": 0.9},
    }
    with tokenstorm.connect():
        keys = (
            f"sweep.grid.serve.flags={_GRID}",
            f"sweep.budget={budget_s}",
            f"load.duration={point_s}",
        )
        tuned = tokenstorm.sweep(scenario, *keys, f"output.dir={scratch}/tuning")
        print(tuned.text)
        best = next(point["settings"] for point in tuned.summary["points"] if point["best"])
        for seed in range(1, repeats + 1):
            for name, own in (("start", {}), ("winner", best)):
                keys = *(f"{key}={value}" for key, value in own.items()), f"seed={seed}"
                more = f"load.duration={long_s}", f"output.dir={scratch}/{name}-{seed}"
                run = tokenstorm.run(scenario, *keys, *more)
                slo = run.summary["slo"]
                print(
                    f"{name} for {long_s} s: {slo['goodput_per_s']:.3g} good requests/s, "
                    f"{slo['attainment']:.0%} attained, exit {run.exit_code}"
                )
