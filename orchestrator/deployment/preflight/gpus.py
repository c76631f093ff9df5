"""The GPUs' free memory, and whether the weights fit in it."""

from time import monotonic, sleep

from orchestrator.console import counted
from orchestrator.deployment import engines
from orchestrator.deployment.preflight.report import GB, Report, add
from orchestrator.deployment.processes import Replica
from orchestrator.scenario.flags import flags_in, of_pool, value_of
from orchestrator.scenario.schema import Serve
from workers.serving.gpus import Memory
from workers.serving.survey import Survey

_VLLM_MEMORY_SHARE = 0.9  # its default has been 0.9 and 0.92
_FREED_S = 8
# With these the weights take less room on the GPUs than on the disk.
_SHRINKING = (
    "--quantization",
    "-q",
    "--cpu-offload",
    "--offload",
    "--torchao",
    "--kt-",
    "--load-format",
)


def memory_of(serve: Serve, replica: Replica) -> list[list[Memory]]:
    """Of each rank's GPUs. A server that we have just stopped may take a moment to free them."""
    share = _memory_share(of_pool(serve, replica.layout.role)) or _VLLM_MEMORY_SHARE
    deadline = monotonic() + _FREED_S
    while True:
        found = [process.gpu_memory() for process in replica.ranks]
        taken = any(gpu.free < share * gpu.total for own in found for gpu in own)
        if not taken or monotonic() > deadline or serve.engine not in engines.GPU_ENGINES:
            return found
        sleep(0.5)


def _memory_share(pool: Serve) -> float | None:
    """Of a GPU, which vLLM refuses to start without."""
    if pool.engine != "vllm" or any("kv-cache-memory" in flag for flag in flags_in(pool.args)):
        return None
    try:
        return float(value_of(pool, "--gpu-memory-utilization") or _VLLM_MEMORY_SHARE)
    except ValueError:  # which its parser reports
        return None


def check_gpus(
    report: Report, serve: Serve, replica: Replica, memory: list[list[Memory]], found: Survey
) -> None:
    pool = of_pool(serve, replica.layout.role)
    share = _memory_share(pool)
    for process, gpus in zip(replica.ranks, memory, strict=True):
        if problem := process.place.gpu_problem:
            add(report.unchecked, f"the GPUs and their memory: {problem}.", process)
        if share and (taken := [gpu for gpu in gpus if gpu.free < share * gpu.total]):
            device, total, free = taken[0]
            told = (
                f"GPU {device.removeprefix('GPU-')} has {free / GB:.0f} of {total / GB:.0f} GB free, "
                f"and vLLM wants {share:.0%} of it. End what holds it (see nvidia-smi), or lower "
                "--gpu-memory-utilization."
            )
            add(report.problems, told, process)
    size = found.weights and found.weights.size
    if not (size and all(memory)) or serve.engine not in engines.GPU_ENGINES:
        return
    flags, gpus = flags_in(pool.args), [gpu for own in memory for gpu in own]
    if shrinking := [flag for flag in flags if flag.startswith(_SHRINKING)]:
        report.unchecked[f"whether the weights fit, because of {shrinking[0]}."] = []
        return
    # vLLM spreads experts over its data-parallel engines, so only SGLang surely holds several copies.
    is_sharded = "--enable-expert-parallel" in flags or engines.has_dp_attention(pool)
    is_copied = serve.engine == "sglang" and not is_sharded
    copies = engines.degrees_of(pool).get("data", 1) if is_copied else 1
    room = sum(min(gpu.free, (share or 1) * gpu.total) for gpu in gpus)
    if size * copies > room:
        key = f"serve.{replica.layout.role}.gpus" if replica.layout.role else "serve.gpus"
        told = (
            f"the weights take about {size / GB:.0f} GB{f', {copies} times' * (size <= room)}, and a "
            f"replica's {counted(len(gpus), 'GPU')} can give {room / GB:.0f} GB. Raise {key}, or "
            "use a quantized model."
        )
        report.problems[told] = []
