import argparse
import sys
from contextlib import nullcontext

import psutil

from scripts.benchmarks import (
    application,
    capacity,
    diagnosis,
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
parser.add_argument("name", nargs="?", choices=BENCHMARKS, default="peers")
parser.add_argument("--repeats", type=int, default=3, help="of each trial (default: 3)")
parser.add_argument(
    "--only",
    help="for peers, shapes, searches, tuning, recording, llama_twin and llama_tuning: which rows, "
    "like tokenstorm,vllm-rs",
)
parser.add_argument(
    "--share", type=float, default=1, help="for shapes and recording: of the usual load"
)
parser.add_argument("--seeds", type=int, default=100, help="for capacity and gate (default: 100)")
parser.add_argument(
    "--first-seed",
    type=int,
    default=0,
    help="for those, traffic, cases, searches, tuning, diagnosis and twins",
)
parser.add_argument("--awake", action="store_true", help="keep idle cores from halting")
sys.stdout.reconfigure(line_buffering=True)
options = parser.parse_args()
before = psutil.cpu_times()
with meter.cores_awake() if options.awake else nullcontext():
    BENCHMARKS[options.name](options)
after = psutil.cpu_times()
print(
    f"\nThe host took {(after.steal - before.steal) / (sum(after) - sum(before)):.1%} of the cores' time."
)
