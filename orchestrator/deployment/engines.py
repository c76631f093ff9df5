"""The commands that start each engine's ranks.

They hold placeholders such as {host} and {port}, which processes.py fills in.
"""

import json
import math
import re
from dataclasses import dataclass, field
from itertools import product
from pathlib import PurePath

from orchestrator.errors import InputError
from orchestrator.scenario.flags import flags_in, of_pool, pools_of, value_of
from orchestrator.scenario.schema import Scenario, Serve
from orchestrator.scenario.shapes import replicas_of_events

ADDRESS = ["--host", "{host}", "--port", "{port}"]
# The ways in which vLLM and SGLang spread a replica over GPUs, and how each may be spelled.
_DEGREES = {
    "tensor": r"--?tp(-size)?|--tensor-parallel(-size)?",
    "pipeline": r"--?pp(-size)?|--pipeline-parallel(-size)?",
    "data": r"--?dp(-size)?|--data-parallel(-size)?",
    "local data": r"-dpl|--data-parallel-size-local",
    "prefill context": r"-pcp|--prefill-context-parallel-size",
    "attention data": r"--attn-dp(-size)?|--attention-data-parallel-size",
    "nodes": r"--nnodes",
}
_RANK_FLAGS = {"--nnodes", "--node-rank", "--master-addr", "--dist-init-addr", "--headless"}
_RANK_FLAGS |= {"-dpl", "--data-parallel-size-local", "--data-parallel-address"}
GPU_ENGINES = ("vllm", "sglang")
_VLLM_FLAGS = ["--enable-prompt-tokens-details"]
_SGLANG_FLAGS = ["--enable-metrics", "--enable-cache-report", "--incremental-streaming-output"]


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)  # variables that the node's own override


@dataclass(frozen=True)
class Layout:
    """One replica: a process on each of its nodes, of which the first takes the requests."""

    role: str | None
    gpus: int  # the total over its nodes
    ranks: list[Launch]


def layouts_of(scenario: Scenario, *, has_gpus: bool = False) -> list[Layout]:
    """The layout of each replica. Those that events add come last, and copy the last layout."""
    roles = scenario.serve.roles
    count = max(len(roles), *(number + 1 for number in replicas_of_events(scenario) if number), 0)
    by_role = {role: layout(scenario, role, has_gpus=has_gpus) for role in dict.fromkeys(roles)}
    return [by_role[role] for role in roles + roles[-1:] * (count - len(roles))]


def gpus_of(scenario: Scenario) -> int:
    """As a run would count them on a cluster that has any."""
    own = (
        layouts_of(scenario, has_gpus=True)[: len(scenario.serve.roles)]
        if scenario.serve.engine
        else []
    )
    return scenario.telemetry.gpus or sum(each.gpus for each in own)


def layout(scenario: Scenario, role: str | None, *, has_gpus: bool = False) -> Layout:
    """`has_gpus` says whether the cluster has any."""
    serve, key = of_pool(scenario.serve, role), f"serve.{role}" if role else "serve"
    gpus = serve.gpus
    if gpus is None and serve.engine == "llamacpp":
        gpus = _llamacpp_gpus(serve) if has_gpus or serve.accelerator else 0
    elif gpus is None:
        gpus = _gpus_used(serve) if serve.engine in GPU_ENGINES else 0
    if gpus % serve.nodes:
        raise InputError(
            f"{key}.gpus is a replica's total, {gpus}, which {serve.nodes} nodes cannot share evenly. "
            f"For nodes of 8 GPUs, set it to {8 * serve.nodes}."
        )
    _check_arguments(serve, profiled=scenario.telemetry.profile)
    _check_parallelism(serve, role)
    ranks = [_launch(serve, gpus, role, rank) for rank in range(serve.nodes)]
    if serve.engine == "vllm" and scenario.target.reset_cache:
        ranks[0].env["VLLM_SERVER_DEV_MODE"] = "1"  # this enables /reset_prefix_cache
    if serve.engine == "sglang" and scenario.telemetry.profile and not admin_key(scenario.serve):
        ranks[0].env["SGLANG_ADMIN_API_KEY"] = "{admin_key}"  # its profiler answers to no other
    for rank in ranks if serve.nodes > 1 and serve.engine in GPU_ENGINES else ():
        # Gloo would take the address that the node's name resolves to, which may be loopback.
        rank.defaults["GLOO_SOCKET_IFNAME"] = "{interface}"
    return Layout(role, gpus, ranks)


def _check_arguments(serve: Serve, *, profiled: bool) -> None:
    flags, is_command = flags_in(serve.args), serve.engine == "command"
    ours = flags_in(serve.command if is_command else ADDRESS)
    for flag in (each for each in flags if ours.get(each) in ("{host}", "{port}")):
        raise InputError(
            f"the engine's flags may not include {flag}: each replica gets its own address."
        )
    flags = {} if is_command else flags
    if "--config" in flags and serve.engine in GPU_ENGINES:
        raise InputError(
            "the engine's flags may not include --config: we would not see how many GPUs its file "
            "asks for. Copy the file's keys under serve.flags, which takes them as they are."
        )
    for flag in flags.keys() & _RANK_FLAGS if serve.nodes > 1 else ():
        raise InputError(
            f"the engine's flags may not include {flag}: with serve.nodes we set it for each rank."
        )
    for flag in ("--distributed-executor-backend", "--data-parallel-backend", "-dpb"):
        if flags.get(flag) == "ray":
            raise InputError(
                f"the engine's flags may not set {flag} to ray: the engine would wait for the GPUs that we "
                "hold for it. Use mp."
            )
    if profiled and serve.engine == "vllm" and not any("profiler-config" in flag for flag in flags):
        raise InputError(
            "telemetry.profile needs vLLM's profiler to be set up. Add to serve.args: --profiler-config, "
            """'{"profiler": "torch", "torch_profiler_dir": "/some/folder"}'."""
        )


def _check_parallelism(serve: Serve, role: str | None) -> None:
    degrees = degrees_of(serve) if serve.engine in GPU_ENGINES else {}
    in_attention = has_dp_attention(serve)
    if serve.engine == "sglang" and degrees.get("data", 1) > 1 < serve.nodes and not in_attention:
        raise InputError(
            "SGLang cannot spread --dp-size over several nodes. Use --attn-dp-size, or "
            "serve.replicas with one node each."
        )
    uses_nixl = serve.engine == "vllm" and connector_of(serve) == "nixl"
    if uses_nixl and role == "decode" and degrees.get("pipeline", 1) > 1:
        raise InputError(
            "NIXL takes pipeline parallelism only in the prefill pool. Give --pipeline-parallel-size "
            "in serve.prefill.args, and not to the decode pool."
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
            *ADDRESS,
            "--metrics",
        ],
        "simulator": ["{python}", "-P", "-m", "workers.serving.simulator", *ADDRESS],
        "command": serve.command,
    }
    return Launch(commands[serve.engine or ""] + serve.args)


def _vllm(serve: Serve, gpus: int, role: str | None, rank: int) -> Launch:
    words, env = ["vllm", "serve", serve.model or ""], dict[str, str]()
    words += ["--headless"] if rank else ADDRESS
    words += _tensor_parallelism(serve, gpus) + (_VLLM_FLAGS if rank == 0 else [])
    local, spare = divmod(degrees_of(serve).get("data", 1), serve.nodes)
    if serve.nodes > 1 and not spare:  # each node holds whole data-parallel engines
        words += ["--data-parallel-size-local", str(local), "--data-parallel-address", "{head}"]
        words += ["--data-parallel-rpc-port", "{head_port}"]
        words += ["--data-parallel-start-rank", str(rank * local)] if rank else []
    elif serve.nodes > 1:
        words += ["--nnodes", str(serve.nodes), "--node-rank", str(rank)]
        words += ["--master-addr", "{head}", "--master-port", "{head_port}"]
        words += ["--distributed-executor-backend", "mp"]
    env |= {"VLLM_HOST_IP": "{host}"} if serve.nodes > 1 or role else {}
    if role:
        env |= {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "{host}",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": "{side_port}",
        }
    if role and connector_of(serve) == "mooncake":
        # All ranks register with the first.
        env["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = "{head_side_port}"
    if role and not any(flag.startswith("--kv-transfer-config") for flag in flags_in(serve.args)):
        config = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        }
        words += ["--kv-transfer-config", json.dumps(config, separators=(",", ":"))]
    # Its API servers would give up on the engines after 600 s.
    defaults = {"VLLM_ENGINE_READY_TIMEOUT_S": str(math.ceil(serve.start_timeout))}
    return Launch(words + serve.args, env, defaults)


def _sglang(serve: Serve, gpus: int, role: str | None, rank: int) -> Launch:
    words = ["sglang", "serve", "--model-path", serve.model or "", *ADDRESS]
    words += _tensor_parallelism(serve, gpus) + _SGLANG_FLAGS
    if serve.nodes > 1:
        words += ["--nnodes", str(serve.nodes), "--node-rank", str(rank)]
        words += ["--dist-init-addr", "{head}:{head_port}"]
    words += ["--disaggregation-mode", role] if role else []
    words += ["--disaggregation-bootstrap-port", "{head_side_port}"] if role == "prefill" else []
    # It would take the address of the default route.
    defaults = {"SGLANG_HOST_IP": "{host}"} if serve.nodes > 1 or role else {}
    return Launch(words + serve.args, defaults=defaults)


def degrees_of(serve: Serve) -> dict[str, int]:
    found = {}
    for (flag, value), (name, pattern) in product(flags_in(serve.args).items(), _DEGREES.items()):
        if re.fullmatch(pattern, flag):
            if not value.isdecimal():
                raise InputError(f"the flag {flag} takes a whole number.")
            found[name] = max(1, int(value))
    return found


def has_dp_attention(serve: Serve) -> bool:
    """Whether --dp-size divides the tensor group, as before SGLang 1.0 had --attn-dp-size."""
    return "--enable-dp-attention" in flags_in(serve.args)


def _gpus_used(serve: Serve) -> int:
    """The GPUs that the parallelism in the flags needs, leaving out nodes that we do not start."""
    degrees = degrees_of(serve)
    nodes = degrees.pop("nodes", 1)
    if attention := degrees.pop("attention data", None):  # which divides the tensor group
        degrees.setdefault("tensor", attention)
    if "local data" in degrees or has_dp_attention(serve):
        # Those ranks are on other nodes, or share the tensor group's GPUs.
        degrees.pop("data", None)
    return math.ceil(math.prod(degrees.values()) / (1 if "local data" in degrees else nodes))


def _llamacpp_gpus(serve: Serve) -> int:
    """One, unless its flags keep the model on the CPU or spread it over several."""
    flags = flags_in(serve.args)
    layers = [flags.get(flag) for flag in ("-ngl", "--gpu-layers", "--n-gpu-layers")]
    lists = [flags.get(flag, "") for flag in ("-dev", "--device", "-ts", "--tensor-split")]
    if "0" in layers or "none" in lists:
        return 0
    return max(len(re.split("[,/]", each)) for each in lists)


def _tensor_parallelism(serve: Serve, gpus: int) -> list[str]:
    """The flag that makes a replica use all its GPUs, so that per-GPU figures count no idle one."""
    used = _gpus_used(serve)
    given = "tensor" in degrees_of(serve)
    if gpus and (gpus != used if given else gpus % used):
        raise InputError(
            f"serve.gpus is {gpus}, but the parallelism in its flags takes "
            f"{'' if given else 'a multiple of '}{used}. Change one, or leave serve.gpus out."
        )
    size = max(1, (gpus or serve.nodes) // used) * degrees_of(serve).get("attention data", 1)
    return [] if given else ["--tensor-parallel-size", str(size)]


def connector_of(serve: Serve) -> str | None:
    """What moves a pool's KV cache: nixl, mooncake or moriio. None for any other."""
    flags = flags_in(serve.args)
    if serve.engine == "sglang":
        named = flags.get("--disaggregation-transfer-backend", "mooncake")
    else:
        given = [value for flag, value in flags.items() if flag.startswith("--kv-transfer-config")]
        named = " ".join(given) or "nixl" * (serve.engine == "vllm")
    found = re.search("nixl|mooncake(?!store)|moriio", named.lower())
    return found[0] if found else None


def serves_metrics_on_each_node(serve: Serve, role: str | None) -> bool:
    pool = of_pool(serve, role)
    return serve.engine == "sglang" and (
        has_dp_attention(pool) or degrees_of(pool).get("attention data", 1) > 1
    )


def stated_context(serve: Serve) -> int | None:
    """The most tokens that the flags let a request have. `serve` is as `of_pool` gives it."""
    if serve.engine == "llamacpp":
        # Slots share the context evenly, unless their number is left to the server.
        slots, flags = value_of(serve, "-np", "--parallel") or "", flags_in(serve.args)
        whole = _tokens(value_of(serve, "-c", "--ctx-size"))
        shares = slots.isdecimal() and int(slots) and not flags.keys() & {"-kvu", "--kv-unified"}
        shares = shares and "LLAMA_ARG_KV_UNIFIED" not in serve.env
        # It rounds a slot's context up.
        return whole and -(-whole // (int(slots) if shares else 1) // 256) * 256
    if serve.engine in GPU_ENGINES:
        return _tokens(value_of(serve, "--max-model-len", "--context-length"))
    return None


def _tokens(text: str | None) -> int | None:
    """The engines read 8k as 8,000, and 8K as 8,192."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text or "")):
        return None
    units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(float(found[1]) * units[found[2]]) or None


def api_key(serve: Serve) -> str | None:
    """The key that the engine is told to require, which our requests must then carry."""
    return (
        _key(serve, "--api-key") or serve.env.get("VLLM_API_KEY") or serve.env.get("LLAMA_API_KEY")
    )


def admin_key(serve: Serve) -> str | None:
    """The one that the user gave SGLang, for its profiler and its cache."""
    return _key(serve, "--admin-api-key") or serve.env.get("SGLANG_ADMIN_API_KEY")


def _key(serve: Serve, flag: str) -> str | None:
    given = (flags_in(serve.command + pool.args).get(flag) for pool in pools_of(serve))
    return next(filter(None, given), None)
