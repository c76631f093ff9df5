"""The checks before any engine starts. A model takes minutes to load, and these take seconds.

A problem is something that would make the start fail. Where we cannot tell, we say so and go on.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic, sleep

from orchestrator.console import counted, first_of, number, one_line, say
from orchestrator.deployment import engines, routers
from orchestrator.deployment.processes import Process, Replica
from orchestrator.errors import InputError
from orchestrator.scenario.flags import flags_in, of_pool, value_of
from orchestrator.scenario.schema import Serve
from workers.engine.settings import settings_from
from workers.model.target import redact
from workers.serving.gpus import Memory
from workers.serving.network import Address, unreachable
from workers.serving.survey import Asked, Survey
from workers.serving.weights import Wanted

_GB = 1e9
_TRANSFER_PACKAGES = {"nixl": "nixl", "mooncake": "mooncake-transfer-engine"}
_VLLM_MEMORY_SHARE = 0.9  # its default has been 0.9 and 0.92
_FREED_S, _ROUTER_S = 8, 15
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
_SHARDED_OVER_ALL = ("--enable-expert-parallel", "-ep", "--enable-dp-attention")
_MOST_SHOWN = 12


@dataclass
class Report:
    """Each text comes with the nodes that it is true of."""

    problems: dict[str, list[str]] = field(default_factory=dict)
    unchecked: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    versions: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by package


def check(
    serve: Serve,
    replicas: list[Replica],
    router: Process | None,
    try_router: Callable[[float], str | None],
    known: list[str],
    secrets: list[str],
) -> Report:
    """Raises `InputError` with all the problems, and those that were `known` before."""
    report = Report({problem: [] for problem in known})
    by_node: dict[str, list[tuple[Replica, int]]] = {}
    for replica in replicas:
        for rank, process in enumerate(replica.ranks):
            by_node.setdefault(process.node.id, []).append((replica, rank))
    with ThreadPoolExecutor(64) as pool:
        surveys = pool.map(lambda ranks: _survey(serve, ranks), by_node.values())
        _check_network(report, replicas, router, try_router)
        if router:
            _note_router(report, serve, router)
        found = dict(zip(by_node, surveys, strict=True))
        memories = list(pool.map(lambda replica: _memory_of(serve, replica), replicas))
    for node, ranks in by_node.items():
        _check_engine(report, serve, ranks, found[node])
    for replica, memory in zip(replicas, memories, strict=True):
        _check_gpus(report, serve, replica, memory, found[replica.ranks[0].node.id])
    for package, versions in report.versions.items():
        if len(versions) > 1:
            told = "; ".join(_lines(versions))
            report.notes[f"The nodes have different versions of {package}: {told}"] = []
    if report.problems:
        lines = [*_lines(report.problems)]
        lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"] * (len(lines) > _MOST_SHOWN)
        told = f"no engine was started, because of {counted(len(report.problems), 'problem')}:"
        told += "".join(f"\n  - {line}" for line in lines)
        told += "".join(f"\n  Not checked: {line}" for line in _lines(report.unchecked))
        raise InputError(
            redact(f"{told}\n  To start all the same, set serve.check=false.", secrets)
        )
    return report


def tell(report: Report, secrets: list[str]) -> None:
    versions = [f"{name} {next(iter(found))}" for name, found in report.versions.items()]
    lines = [f"Found {', '.join(versions)}."] * bool(versions)
    lines += [*_lines(report.notes), *(f"Not checked: {each}" for each in _lines(report.unchecked))]
    for line in lines:
        say(redact(line, secrets))


def _lines(texts: dict[str, list[str]]) -> Iterator[str]:
    for text, nodes in texts.items():
        where = f"on {first_of(list(dict.fromkeys(nodes)), 4)}, " * bool(nodes)
        yield one_line(where + text, 700)


def _add(texts: dict[str, list[str]], text: str, process: Process) -> None:
    texts.setdefault(text, []).append(process.node.name)


# The engine


def _survey(serve: Serve, ranks: list[tuple[Replica, int]]) -> Survey:
    """Of one node, for all its ranks."""
    replica, rank = ranks[0]
    pool = of_pool(serve, replica.layout.role)
    commands = [each.launch(n).arguments for each, n in _one_of_each(ranks)]
    asked = Asked(None, commands)
    if serve.engine in engines.GPU_ENGINES:
        modules = [serve.engine, *_connectors(serve, ranks)]
        wanted = Wanted(
            serve.model or "", value_of(pool, "--revision"), value_of(pool, "--download-dir")
        )
        is_dummy = value_of(pool, "--load-format") == "dummy"
        asked = Asked(serve.engine, commands, modules, None if is_dummy else wanted)
    elif serve.engine == "llamacpp":
        is_file = (serve.model or "").endswith(".gguf")
        asked = Asked(
            serve.engine, commands, weights=Wanted(serve.model or "") if is_file else None
        )
    return replica.ranks[rank].survey(asked, replica.launch(rank))


def _one_of_each(ranks: list[tuple[Replica, int]]) -> list[tuple[Replica, int]]:
    return list({(replica.layout.role, rank): (replica, rank) for replica, rank in ranks}.values())


def _connectors(serve: Serve, ranks: list[tuple[Replica, int]]) -> list[str]:
    roles = {replica.layout.role for replica, _ in ranks} - {None}
    used = {engines.connector_of(of_pool(serve, role)) for role in roles}
    return [name for name in _TRANSFER_PACKAGES if name in used]


def _check_engine(
    report: Report, serve: Serve, ranks: list[tuple[Replica, int]], found: Survey
) -> None:
    process, engine = ranks[0][0].ranks[ranks[0][1]], serve.engine
    program = ranks[0][0].layout.ranks[0].arguments[0]
    _note_versions(report, found, process)
    if found.path is None:
        where = f"{serve.venv}/bin or " * bool(serve.venv)
        remedy = "Install it there, or name its environment with serve.venv."
        _add(report.problems, f"{program} is not in {where}the PATH. {remedy}", process)
    elif engine == "simulator":
        for role in dict.fromkeys(replica.layout.role for replica, _ in ranks):
            try:
                settings_from(of_pool(serve, role).args)
            except ValueError as refusal:
                report.problems[f"the simulator refuses its flags: {refusal}."] = []
    elif found.errors is not None:
        for (replica, _), error in zip(_one_of_each(ranks), found.errors, strict=True):
            whose = f"the {replica.layout.role} pool's" if replica.layout.role else "its"
            if error:
                _add(
                    report.problems,
                    f"{program} refuses {whose} flags: {error.rstrip('.')}.",
                    process,
                )
    elif engine != "command":
        why = found.no_parser or f"we cannot tell which Python has {engine} for {found.path}"
        _add(report.unchecked, f"the flags of {program}: {why}.", process)
    for module in _connectors(serve, ranks) if found.path else ():
        package = _TRANSFER_PACKAGES[module]
        if found.python is None:
            _add(report.unchecked, f"whether {package} is installed.", process)
        elif found.versions.get(module) is None:
            remedy = f"Run: {found.python} -m pip install {package}"
            _add(
                report.problems,
                f"{package}, which moves the KV cache, is missing. {remedy}",
                process,
            )
    if (weights := found.weights) is None:
        return
    if weights.problem:
        _add(report.problems, weights.problem, process)
    elif weights.unchecked and found.path:
        _add(report.unchecked, f"the weights: {weights.unchecked}.", process)
    elif weights.to_fetch > _GB:
        limit = f"within serve.start_timeout={serve.start_timeout:g}s"
        told = f"{number(weights.to_fetch / _GB)} GB of weights must be fetched and loaded {limit}."
        _add(report.notes, told, process)


def _note_versions(report: Report, found: Survey, process: Process) -> None:
    for module, version in found.versions.items():
        if version:
            _add(report.versions.setdefault(module.replace("_", "-"), {}), version, process)


def _note_router(report: Report, serve: Serve, router: Process) -> None:
    launch = routers.router(serve, [])
    asked = Asked(None, [launch.arguments], [f"{serve.router_kind}_router"])
    _note_versions(report, router.survey(asked, launch), router)


# The GPUs


def _memory_of(serve: Serve, replica: Replica) -> list[list[Memory]]:
    """Of each rank's GPUs. A server that we have just stopped may take a moment to free them."""
    deadline, share = monotonic() + _FREED_S, _memory_share(serve, replica) or _VLLM_MEMORY_SHARE
    while True:
        found = [process.gpu_memory() for process in replica.ranks]
        taken = any(gpu.free < share * gpu.total for own in found for gpu in own)
        if not taken or monotonic() > deadline or serve.engine not in engines.GPU_ENGINES:
            return found
        sleep(0.5)


def _memory_share(serve: Serve, replica: Replica) -> float | None:
    """Of a GPU, which vLLM refuses to start without."""
    pool = of_pool(serve, replica.layout.role)
    if serve.engine != "vllm" or any("kv-cache-memory" in flag for flag in flags_in(pool.args)):
        return None
    try:
        return float(value_of(pool, "--gpu-memory-utilization") or _VLLM_MEMORY_SHARE)
    except ValueError:  # which its parser reports
        return None


def _check_gpus(
    report: Report, serve: Serve, replica: Replica, memory: list[list[Memory]], found: Survey
) -> None:
    share = _memory_share(serve, replica)
    for process, gpus in zip(replica.ranks, memory, strict=True):
        if problem := process.place.gpu_problem:
            _add(report.unchecked, f"the GPUs and their memory: {problem}.", process)
        if share and (taken := [gpu for gpu in gpus if gpu.free < share * gpu.total]):
            told = (
                f"GPU {taken[0].device} has {taken[0].free / _GB:.0f} of {taken[0].total / _GB:.0f} GB "
                f"free, and vLLM wants {share:.0%} of it. End what holds it (see nvidia-smi), or "
                "lower --gpu-memory-utilization."
            )
            _add(report.problems, told, process)
    size = found.weights and found.weights.size
    if not (size and all(memory)) or serve.engine not in engines.GPU_ENGINES:
        return
    pool = of_pool(serve, replica.layout.role)
    flags, gpus = flags_in(pool.args), [gpu for own in memory for gpu in own]
    if shrinking := [flag for flag in flags if flag.startswith(_SHRINKING)]:
        report.unchecked[f"whether the weights fit, because of {shrinking[0]}."] = []
        return
    degrees = engines.degrees_of(pool)
    copies = (
        1 if flags.keys() & _SHARDED_OVER_ALL else degrees.get("local data", degrees.get("data", 1))
    )
    room = sum(min(gpu.free, (share or 1) * gpu.total) for gpu in gpus)
    # vLLM spreads experts over its data-parallel engines, so only SGLang surely holds several copies.
    if size * (copies if serve.engine == "sglang" else 1) > room:
        key = f"serve.{replica.layout.role}.gpus" if replica.layout.role else "serve.gpus"
        told = (
            f"the weights take about {size / _GB:.0f} GB{f', {copies} times' * (size <= room)}, and a "
            f"replica's {counted(len(gpus), 'GPU')} can give {room / _GB:.0f} GB. Raise {key}, or "
            "use a quantized model."
        )
        report.problems[told] = []


# The network and the router


def _check_network(
    report: Report,
    replicas: list[Replica],
    router: Process | None,
    try_router: Callable[[float], str | None],
) -> None:
    ranks = [process for replica in replicas for process in replica.ranks]
    if not router and all(process.is_local for process in ranks):
        return
    try:
        for process in ranks:
            process.stand_in(listening=True)
        ways = _ways(replicas, router)
        with ThreadPoolExecutor(64) as pool:
            cut = list(
                pool.map(lambda p: (p.unreachable if p else unreachable)(list(ways[p])), ways)
            )
        for (source, targets), failed in zip(ways.items(), cut, strict=True):
            for (host, _), why in failed.items():
                told = (
                    f"{source.node.name if source else 'the driver'} cannot reach "
                    f"{targets[host, _].node.name} at {host} ({why}). Open the ports from 20000 up "
                    "between them, and start Ray with the --node-ip-address that they share."
                )
                report.problems[told] = []
        if router and (refusal := try_router(_ROUTER_S)):
            report.problems[refusal] = []
    finally:
        for process in ranks:
            process.stand_in(listening=False)


def _ways(
    replicas: list[Replica], router: Process | None
) -> dict[Process | None, dict[Address, Process]]:
    """Who must reach which ports, and whose those are. None is the driver."""
    ways: dict[Process | None, dict[Address, Process]] = {}

    def need(source: Process | None, target: Process, port: int) -> None:
        ways.setdefault(source, {})[target.host, port] = target

    prefills = [replica.ranks[0] for replica in replicas if replica.layout.role == "prefill"]
    for replica in replicas:
        head = replica.ranks[0]
        for source in {None, router}:
            need(source, head, head.place.port)
        for rank in replica.ranks[1:]:
            need(rank, head, head.place.head_port)
            need(head, rank, rank.place.head_port)
        for prefill in prefills if replica.layout.role == "decode" else ():
            need(head, prefill, prefill.place.side_port)
            need(prefill, head, head.place.side_port)
    return ways
