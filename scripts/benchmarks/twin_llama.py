"""A twin of a real llama.cpp server, beside that machine's own noise."""

import os
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tokenstorm
from tests.support.programs import CACHE, cut_short, free_port, get, program, started, wait_for

# Each with its share of the twin's greatest throughput.
_WORKLOADS = {
    "chat": (
        {"input_tokens": {"min": 30, "max": 120}, "output_tokens": {"min": 15, "max": 45}},
        0.5,
    ),
    "long prompts": ({"input_tokens": {"min": 200, "max": 500}, "output_tokens": 8}, 0.65),
    "long answers": ({"input_tokens": 16, "output_tokens": {"min": 40, "max": 100}}, 0.8),
}
_SAME_WORK = "dataset={input_tokens: 16, output_tokens: 16}", "load={concurrency: 1, duration: 8}"
_SECONDS, _METRICS = {"cut": 25, "whole": 45}, ("ttft", "tpot", "e2e")
# A virtual machine's core runs slower after a rest. So each gets this, which yields to all other work.
_AWAKE = "chrt", "--idle", "0", sys.executable, "-c", "while True: pass"


def llama_twin(options: Namespace) -> None:
    """A twin of llama.cpp on one core against real runs, with 2 of the model's layers and with all."""
    for name in (options.only or "cut,whole").split(","):
        print(f"\nThe {name} model")
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            for core in os.sched_getaffinity(0):
                stack.enter_context(started(["taskset", "--cpu-list", str(core), *_AWAKE]))
            model = CACHE / "smol/model.gguf"
            _measure(
                cut_short(model, Path(scratch)) if name == "cut" else model,
                scratch,
                options.repeats,
                _SECONDS[name],
            )


def _measure(model: Path, scratch: str, repeats: int, seconds: int) -> None:
    port = free_port()
    flags = f"--alias smol --host 127.0.0.1 --port {port} -c 8192 -np 4 -t 1 --offline"
    with started([program("llama-server"), "-m", model, *flags.split()]):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
        target = f"target.url=http://127.0.0.1:{port}", "target.api=completions"
        twin = tokenstorm.calibrate(*target, f"output.dir={Path(scratch, 'twin')}")
        print(twin.text)
        with tokenstorm.connect():
            for name, (dataset, share) in _WORKLOADS.items():
                folders = (f"output.dir={Path(scratch, name, str(n))}" for n in range(99))
                asked = {"dataset": dataset}, f"twin.path={twin.dir}"
                full = tokenstorm.run(*asked, "load={concurrency: 8, requests: 400}", next(folders))
                rate = share * full.metrics["throughput.requests_per_s"]
                load = f"load={{rate: {rate:.3g}, requests: {round(seconds * rate)}}}"
                own = tokenstorm.run(*asked, load, next(folders)).summary
                real = [
                    tokenstorm.run(asked[0], *target, load, next(folders)).summary
                    for _ in range(repeats)
                ]
                same = tokenstorm.run(*target, *_SAME_WORK, next(folders)).table["tpot_ms"]
                print(f"{name}, at {share:.0%}, {load}")
                print(
                    f"  the machine: one request, again and again, had a TPOT of {same.min():.1f} to "
                    f"{same.max():.1f} ms"
                )
                for metric in _METRICS:
                    means = [each["latency_ms"][metric]["mean"] for each in real]
                    predicted, (low, high) = (
                        own["latency_ms"][metric]["mean"],
                        own["prediction"]["latency_ms"][metric]["mean"],
                    )
                    print(
                        f"  mean {metric}: predicted {predicted:.0f} ms ({low:.0f} to {high:.0f}), measured "
                        f"{' and '.join(f'{each:.0f}' for each in means)}: error "
                        f"{predicted / np.mean(means) - 1:+.1%}, "
                        f"and the runs differ by {np.ptp(means) / np.mean(means):.1%}"
                    )
