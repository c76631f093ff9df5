import argparse
import sys
from contextlib import nullcontext

import psutil

from scripts.benchmarks import (
    application,
    capacity,
    diagnosis,
    every,
    fleet,
    gate,
    meter,
    overload,
    reading,
    recording,
    reducing,
    scale,
    searches,
    speed,
    traffic,
    transport,
    tuning,
    tuning_llama,
    twin,
    twin_gpu,
    twin_llama,
    validity,
    virtual,
    workloads,
)
from scripts.benchmarks.options import Options

BENCHMARKS = {
    function.__name__: function
    for function in (
        speed.peers,
        speed.limits,
        speed.agreement,
        transport.shapes,
        transport.held,
        transport.together,
        transport.leaks,
        application.checking,
        application.chains,
        workloads.workloads,
        reading.reading,
        recording.recording,
        validity.validity,
        overload.overload,
        capacity.capacity,
        traffic.traffic,
        traffic.cases,
        searches.searches,
        tuning.tuning,
        tuning.identical,
        tuning_llama.llama_tuning,
        diagnosis.diagnosis,
        diagnosis.remedies,
        diagnosis.diagnosing,
        twin.twins,
        twin.predicting,
        twin_gpu.gpu_twins,
        twin_llama.llama_twin,
        gate.gate,
        virtual.virtual,
        virtual.clocks,
        scale.plan,
        scale.memory,
        scale.idle,
        reducing.reducer,
        reducing.cluster_reducer,
        fleet.driver,
        fleet.fleet,
    )
}
parser = argparse.ArgumentParser(
    "scripts/benchmark",
    epilog="\n".join(f"{name}: {function.__doc__}" for name, function in BENCHMARKS.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("name", nargs="?", choices=[*BENCHMARKS, "all"], default="peers")
parser.add_argument("--repeats", type=int, default=3, help="of each trial (default: 3)")
parser.add_argument(
    "--only",
    help="for peers, shapes, limits, together, searches, tuning, recording, llama_twin and "
    "llama_tuning: which rows, like tokenstorm,vllm-rs",
)
parser.add_argument(
    "--share", type=float, default=1, help="for peers, shapes and recording: of the usual load"
)
parser.add_argument("--seeds", type=int, default=100, help="for capacity and gate (default: 100)")
parser.add_argument(
    "--first-seed",
    type=int,
    default=0,
    help="for those, traffic, cases, searches, tuning, diagnosis and twins",
)
parser.add_argument("--awake", action="store_true", help="keep idle cores from halting")
parser.add_argument(
    "--quick", action="store_true", help="only check that it runs, at its smallest size"
)
sys.stdout.reconfigure(line_buffering=True)
options = parser.parse_args(namespace=Options())
if options.quick:
    options.repeats = options.seeds = 1
    print("With --quick the sizes are too small to measure anything, so the figures mean nothing.")
if options.name == "all":
    if not options.quick:
        parser.error("`all` needs --quick. To measure, run one benchmark at a time.")
    sys.exit(every.check(BENCHMARKS, options))
before = psutil.cpu_times()
with meter.cores_awake() if options.awake else nullcontext():
    every.run_or_skip(BENCHMARKS[options.name], options)
after = psutil.cpu_times()
print(
    f"\nThe host took {(after.steal - before.steal) / (sum(after) - sum(before)):.1%} of the cores' time."
)
