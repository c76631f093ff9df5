"""A tuning of real llama.cpp, and separate long runs to check its answer."""

import tempfile
from argparse import Namespace
from pathlib import Path

import tokenstorm
from tests.support.programs import CACHE, program

_GRID = {"parallel": [1, 2, 4, 8, 16], "batch-size": [32, 64, 128, 512]}
_POOR = {"parallel": 1, "batch-size": 32}
_BUDGET, _POINT_S, _LONG_S = "7m", 12, 60


def llama_tuning(options: Namespace) -> None:
    """Tunes llama.cpp's slots and batch size on one core, then runs the winner and the start for long."""
    serve = {"engine": "llamacpp", "model": str(CACHE / "smol/model.gguf")}
    serve["venv"] = str(Path(program("llama-server")).parents[1])
    scenario = {
        "serve": serve | {"flags": _POOR | {"threads": 1, "ctx-size": 8192}},
        "tokenizer": {"name": str(CACHE / "smol")},
        "target": {"api": "completions"},
        "dataset": {"input_tokens": {"min": 8, "max": 24}, "output_tokens": {"min": 12, "max": 28}},
        "load": {"concurrency": 8},
        "slo": {"tpot_ms": 250, "attainment": 0.9},
    }
    with tempfile.TemporaryDirectory() as scratch, tokenstorm.connect():
        keys = (
            f"sweep.grid.serve.flags={_GRID}",
            f"sweep.budget={_BUDGET}",
            f"load.duration={_POINT_S}",
        )
        tuned = tokenstorm.sweep(scenario, *keys, f"output.dir={scratch}/tuning")
        print(tuned.text)
        best = next(point["settings"] for point in tuned.summary["points"] if point["best"])
        for seed in range(1, options.repeats + 1):
            for name, own in (("start", {}), ("winner", best)):
                keys = *(f"{key}={value}" for key, value in own.items()), f"seed={seed}"
                more = f"load.duration={_LONG_S}", f"output.dir={scratch}/{name}-{seed}"
                run = tokenstorm.run(scenario, *keys, *more)
                slo = run.summary["slo"]
                print(
                    f"{name} for {_LONG_S} s: {slo['goodput_per_s']:.3g} good requests/s, "
                    f"{slo['attainment']:.0%} attained, exit {run.exit_code}"
                )
