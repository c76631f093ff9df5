"""The commands that start each engine's ranks, and the routers.

They hold placeholders such as {host} and {port}, which processes.py fills in.
"""

import json
import math
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from pathlib import PurePath

from orchestrator.errors import InputError
from orchestrator.scenario.schema import Scenario, Serve

_ADDRESS = ["--host", "{host}", "--port", "{port}"]
# The ways in which vLLM and SGLang spread a replica over GPUs, and how each may be spelled.
_DEGREES = {
    "tensor": r"--?tp(-size)?|--tensor-parallel(-size)?",
    "pipeline": r"--?pp(-size)?|--pipeline-parallel(-size)?",
    "data": r"--?dp(-size)?|--data-parallel(-size)?",
    "local data": r"-dpl|--data-parallel-size-local",
    "prefill context": r"-pcp|--prefill-context-parallel-size",
    "nodes": r"--nnodes",
}
_RANK_FLAGS = {"--nnodes", "--node-rank", "--master-addr", "--dist-init-addr", "--headless"}
_RANK_FLAGS |= {"-dpl", "--data-parallel-size-local", "--data-parallel-address"}
_GPU_ENGINES = ("vllm", "sglang")
_VLLM_FLAGS = ["--enable-prompt-tokens-details"]
_SGLANG_FLAGS = ["--enable-metrics", "--enable-cache-report", "--incremental-streaming-output"]


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """One replica: a process on each of its nodes, of which the first takes the requests."""

    role: str | None
    gpus: int  # the total over its nodes
    ranks: list[Launch]


def layout(scenario: Scenario, role: str | None, *, has_gpus: bool = False) -> Layout:
    """`has_gpus` says whether the cluster has any."""
    serve, key = scenario.serve, f"serve.{role}" if role else "serve"
    if role:
        pool = getattr(serve, role)
        gpus = serve.gpus if pool.gpus is None else pool.gpus
        serve = replace(
            serve, gpus=gpus, nodes=pool.nodes or serve.nodes, args=serve.args + pool.args
        )
    gpus = serve.gpus
    if gpus is None and serve.engine == "llamacpp":
        gpus = _llamacpp_gpus(serve) if has_gpus or serve.accelerator else 0
    elif gpus is None:
        gpus = _gpus_used(serve) if serve.engine in _GPU_ENGINES else 0
    if gpus % serve.nodes:
        raise InputError(
            f"{key}.gpus is a replica's total, {gpus}, which {serve.nodes} nodes cannot share evenly. "
            f"For nodes of 8 GPUs, set it to {8 * serve.nodes}."
        )
    _check_arguments(serve, profiled=scenario.telemetry.profile)
    ranks = [_launch(serve, gpus, role, rank) for rank in range(serve.nodes)]
    if serve.engine == "vllm" and scenario.target.reset_cache:
        ranks[0].env["VLLM_SERVER_DEV_MODE"] = "1"  # this enables /reset_prefix_cache
    return Layout(role, gpus, ranks)


def _check_arguments(serve: Serve, *, profiled: bool) -> None:
    flags = _flags(serve) if serve.engine != "command" else {}
    for flag in flags.keys() & {"--host", "--port"}:
        raise InputError(f"serve.args may not set {flag}: each replica gets its own address.")
    for flag in flags.keys() & _RANK_FLAGS if serve.nodes > 1 else ():
        raise InputError(
            f"serve.args may not set {flag}: with serve.nodes we set it for each rank."
        )
    for flag in ("--distributed-executor-backend", "--data-parallel-backend", "-dpb"):
        if flags.get(flag) == "ray":
            raise InputError(
                f"serve.args may not set {flag} to ray: the engine would wait for the GPUs that we "
                "hold for it. Use mp."
            )
    if profiled and serve.engine == "vllm" and not any("profiler-config" in flag for flag in flags):
        raise InputError(
            "telemetry.profile needs vLLM's profiler to be set up. Add to serve.args: --profiler-config, "
            """'{"profiler": "torch", "torch_profiler_dir": "/some/folder"}'."""
        )


def _launch(serve: Serve, gpus: int, role: str | None, rank: int) -> Launch:
    model = serve.model or ""
    if serve.engine == "vllm":
        return _vllm(serve, gpus, role, rank)
    if serve.engine == "sglang":
        return _sglang(serve, gpus, role, rank)
    weights = ["--model" if model.endswith(".gguf") else "--hf-repo", model]
    commands = {
        "llamacpp": [
            "llama-server",
            *weights,
            "--alias",
            PurePath(model).name,
            *_ADDRESS,
            "--metrics",
        ],
        "simulator": ["{python}", "-P", "-m", "workers.serving.simulator", *_ADDRESS],
        "command": serve.command,
    }
    return Launch(commands[serve.engine or ""] + serve.args)


def _vllm(serve: Serve, gpus: int, role: str | None, rank: int) -> Launch:
    words, env = ["vllm", "serve", serve.model or ""], dict[str, str]()
    words += ["--headless"] if rank else _ADDRESS
    words += _tensor_parallelism(serve, gpus) + (_VLLM_FLAGS if rank == 0 else [])
    local, spare = divmod(_degrees(serve).get("data", 1), serve.nodes)
    if serve.nodes > 1 and not spare:  # each node holds whole data-parallel engines
        words += ["--data-parallel-size-local", str(local), "--data-parallel-address", "{head}"]
        words += ["--data-parallel-rpc-port", "{head_port}"]
        words += ["--data-parallel-start-rank", str(rank * local)] if rank else []
    elif serve.nodes > 1:
        words += ["--nnodes", str(serve.nodes), "--node-rank", str(rank)]
        words += ["--master-addr", "{head}", "--master-port", "{head_port}"]
        words += ["--distributed-executor-backend", "mp"]
    env |= {"VLLM_HOST_IP": "{host}"} if serve.nodes > 1 else {}
    if role:
        env |= {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "{host}",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": "{side_port}",
        }
    if role and "--kv-transfer-config" not in _flags(serve):
        config = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        }
        words += ["--kv-transfer-config", json.dumps(config, separators=(",", ":"))]
    return Launch(words + serve.args, env)


def _sglang(serve: Serve, gpus: int, role: str | None, rank: int) -> Launch:
    words = ["sglang", "serve", "--model-path", serve.model or "", *_ADDRESS]
    words += _tensor_parallelism(serve, gpus) + _SGLANG_FLAGS
    if serve.nodes > 1:
        words += ["--nnodes", str(serve.nodes), "--node-rank", str(rank)]
        words += ["--dist-init-addr", "{head}:{head_port}"]
    words += ["--disaggregation-mode", role] if role else []
    words += ["--disaggregation-bootstrap-port", "{side_port}"] if role == "prefill" else []
    return Launch(words + serve.args)


def router(serve: Serve, replicas: list[tuple[str | None, str, str]]) -> Launch:
    """`replicas` has each one's role, URL and side port. Retries are off, since they hide errors."""
    sglang = (serve.router.kind or serve.engine) == "sglang"
    words = ["python", "-m", "sglang_router.launch_router"] if sglang else ["vllm-router"]
    words += [*_ADDRESS, "--policy", serve.router.policy or "round_robin"]
    words += ["--prometheus-host", "{host}", "--prometheus-port", "{side_port}"]
    words += ["--worker-startup-check-interval", "1"]
    given = " ".join(serve.router.args)
    words += ["--disable-retries"] * ("--retry-" not in given)
    words += ["--disable-circuit-breaker"] * ("--cb-" not in given)
    if not serve.split:
        return Launch(
            [*words, "--worker-urls", *(url for _, url, _ in replicas), *serve.router.args]
        )
    words.append("--pd-disaggregation" if sglang else "--vllm-pd-disaggregation")
    for role, url, side_port in replicas:
        words += [f"--{role}", url] + [side_port] * (sglang and role == "prefill")
    return Launch(words + serve.router.args)


def _flags(serve: Serve) -> dict[str, str]:
    """Each flag in `serve.args`, with the word that follows it."""
    words = [part for argument in serve.args for part in argument.split("=", 1)]
    return {a.replace("_", "-"): b for a, b in pairwise([*words, ""]) if a.startswith("-")}


def _degrees(serve: Serve) -> dict[str, int]:
    found = {}
    for (flag, value), (name, pattern) in product(_flags(serve).items(), _DEGREES.items()):
        if re.fullmatch(pattern, flag):
            if not value.isdecimal():
                raise InputError(f"serve.args: {flag} takes a whole number.")
            found[name] = max(1, int(value))
    return found


def _gpus_used(serve: Serve) -> int:
    """The GPUs that the parallelism in `serve.args` needs, leaving out nodes that we do not start."""
    degrees = _degrees(serve)
    nodes = degrees.pop("nodes", 1)
    if "local data" in degrees or "--enable-dp-attention" in _flags(serve):
        # Those ranks are on other nodes, or share the tensor group's GPUs.
        degrees.pop("data", None)
    return math.ceil(math.prod(degrees.values()) / (1 if "local data" in degrees else nodes))


def _llamacpp_gpus(serve: Serve) -> int:
    """One, unless `serve.args` keeps the model on the CPU or spreads it over several."""
    flags = _flags(serve)
    layers = [flags.get(flag) for flag in ("-ngl", "--gpu-layers", "--n-gpu-layers")]
    lists = [flags.get(flag, "") for flag in ("-dev", "--device", "-ts", "--tensor-split")]
    if "0" in layers or "none" in lists:
        return 0
    return max(len(re.split("[,/]", each)) for each in lists)


def _tensor_parallelism(serve: Serve, gpus: int) -> list[str]:
    """The flag that makes a replica use all its GPUs, so that per-GPU figures count no idle one."""
    used = _gpus_used(serve)
    given = "tensor" in _degrees(serve)
    if gpus and (gpus != used if given else gpus % used):
        raise InputError(
            f"serve.gpus is {gpus}, but the parallelism in serve.args takes "
            f"{'' if given else 'a multiple of '}{used}. Change one, or leave serve.gpus out."
        )
    return [] if given else ["--tensor-parallel-size", str(max(1, (gpus or serve.nodes) // used))]


def api_key(serve: Serve) -> str | None:
    """The key that the engine is told to require, which our requests must then carry."""
    words = [part for argument in serve.command + serve.args for part in argument.split("=", 1)]
    flagged = [words[i + 1] for i, word in enumerate(words[:-1]) if word == "--api-key"]
    return next(iter(flagged), serve.env.get("VLLM_API_KEY") or serve.env.get("LLAMA_API_KEY"))
