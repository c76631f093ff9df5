import argparse
import sys

from scripts.benchmarks import scale, speed

BENCHMARKS = {
    function.__name__: function
    for function in (
        speed.peers,
        speed.limits,
        speed.agreement,
        scale.plan,
        scale.reducer,
        scale.memory,
        scale.driver,
    )
}
parser = argparse.ArgumentParser(
    "scripts/benchmark",
    epilog="\n".join(f"{name}: {function.__doc__}" for name, function in BENCHMARKS.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("name", nargs="?", choices=BENCHMARKS, default="peers")
parser.add_argument("--repeats", type=int, default=3, help="for peers and limits (default: 3)")
parser.add_argument("--only", help="for peers: the tools to run, like tokenstorm,vllm-rs")
sys.stdout.reconfigure(line_buffering=True)
options = parser.parse_args()
BENCHMARKS[options.name](options)
