"""A twin of a real llama.cpp server, beside that machine's own noise."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tokenstorm
from scripts.benchmarks import llama
from scripts.benchmarks.options import Options
from tests.support.programs import free_port, get, program, started, wait_for
from tests.support.twins import exact_twin, saved

# Each with its share of the twin's greatest throughput.
_WORKLOADS = {
    "chat": (
        {"input_tokens": {"min": 30, "max": 120}, "output_tokens": {"min": 15, "max": 45}},
        0.5,
    ),
    "long prompts": ({"input_tokens": {"min": 200, "max": 500}, "output_tokens": 8}, 0.65),
    "long answers": ({"input_tokens": 16, "output_tokens": {"min": 40, "max": 100}}, 0.8),
}
_SAME_WORK = "dataset={input_tokens: 16, output_tokens: 16}", "load.concurrency=1"
_SECONDS, _METRICS = {"cut": 25, "whole": 45}, ("ttft", "tpot", "e2e")
# A virtual machine's core runs slower after a rest. So each gets this, which yields to all other work.
_AWAKE = "chrt", "--idle", "0", sys.executable, "-c", "while True: pass"


def llama_twin(options: Options) -> None:
    """A twin of llama.cpp on one core against real runs, with 2 of the model's layers and with all."""
    for name in (options.only or options.size("cut,whole", quick="cut")).split(","):
        print(f"\nThe {name} model")
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            for core in os.sched_getaffinity(0):
                stack.enter_context(started(["taskset", "--cpu-list", str(core), *_AWAKE]))
            _measure(llama.model(name, scratch), scratch, _SECONDS[name], options)


def _twin(target: tuple[str, ...], folder: Path, options: Options) -> str:
    """Returns the key that names it."""
    if options.quick:  # a calibration takes 20 s at least, and on a busy machine may give no twin
        return saved(exact_twin(), folder)
    print(tokenstorm.calibrate(*target, f"output.dir={folder}").text)
    return f"twin.path={folder}"


def _measure(model: Path, scratch: str, seconds: int, options: Options) -> None:
    port = free_port()
    saturating = options.size("load.requests=400", quick="load.requests=16")
    same_length = options.size("load.duration=8", quick="load.requests=2")
    flags = f"--alias smol --host 127.0.0.1 --port {port} -c 8192 -np 4 -t 1 --offline"
    with started([program("llama-server"), "-m", model, *flags.split()]):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
        target = f"target.url=http://127.0.0.1:{port}", "target.api=completions"
        twin = _twin(target, Path(scratch, "twin"), options)
        with tokenstorm.connect():
            for name in options.size(_WORKLOADS, quick=["chat"]):
                dataset, share = _WORKLOADS[name]
                folders = (f"output.dir={Path(scratch, name, str(n))}" for n in range(99))
                asked = {"dataset": dataset}, twin
                full = tokenstorm.run(*asked, "load.concurrency=8", saturating, next(folders))
                rate = share * full.metrics["throughput.requests_per_s"]
                requests = options.size(round(seconds * rate), quick=2)
                load = f"load={{rate: {rate:.3g}, requests: {requests}}}"
                own = tokenstorm.run(*asked, load, next(folders)).summary
                real = [
                    tokenstorm.run(asked[0], *target, load, next(folders)).summary
                    for _ in range(options.repeats)
                ]
                alone = tokenstorm.run(*target, *_SAME_WORK, same_length, next(folders))
                same = alone.table["tpot_ms"]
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
