"""The engine, its packages, its flags and its weights."""

from orchestrator.console import number
from orchestrator.deployment import engines, routers
from orchestrator.deployment.preflight.report import GB, Report, add
from orchestrator.deployment.processes import Process, Replica
from orchestrator.scenario.flags import left_out, of_pool, value_of
from orchestrator.scenario.schema import Serve
from workers.engine.settings import settings_from
from workers.serving.survey import Asked, Survey
from workers.serving.weights import Wanted

_TRANSFER_PACKAGES = {"nixl": "nixl", "mooncake": "mooncake-transfer-engine"}


def survey_of(serve: Serve, ranks: list[tuple[Replica, int]]) -> Survey:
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


def check_engine(
    report: Report, serve: Serve, ranks: list[tuple[Replica, int]], found: Survey
) -> None:
    (first, rank), engine = ranks[0], serve.engine
    process, program = first.ranks[rank], first.layout.ranks[0].arguments[0]
    _note_versions(report, found, process)
    if found.path is None:
        where = f"{serve.venv}/bin or " * bool(serve.venv)
        remedy = "Install it there, or name its environment with serve.venv."
        add(report.problems, f"{program} is not in {where}the PATH. {remedy}", process)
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
                add(
                    report.problems,
                    f"{program} refuses {whose} flags: {error.rstrip('.')}.",
                    process,
                )
    elif engine != "command":
        why = found.no_parser or f"we cannot tell which Python has {engine} for {found.path}"
        add(report.unchecked, f"the flags of {program}: {why}.", process)
    for name in (flag.lstrip("-") for flag in left_out(serve)):
        if f"--no-{name}" in found.negations:
            told = f"{program} may have --{name} on by default. Set serve.flags.no-{name}=true"
            add(report.problems, f"{told} in place of false.", process)
    for module in _connectors(serve, ranks) if found.path else ():
        package = _TRANSFER_PACKAGES[module]
        if found.python is None:
            add(report.unchecked, f"whether {package} is installed.", process)
        elif found.versions.get(module) is None:
            remedy = f"Run: {found.python} -m pip install {package}"
            add(
                report.problems,
                f"{package}, which moves the KV cache, is missing. {remedy}",
                process,
            )
    if (weights := found.weights) is None:
        return
    if weights.problem:
        add(report.problems, weights.problem, process)
    elif weights.unchecked and found.path:
        add(report.unchecked, f"the weights: {weights.unchecked}.", process)
    elif weights.to_fetch > GB:
        limit = f"within serve.start_timeout={serve.start_timeout:g}s"
        told = f"{number(weights.to_fetch / GB)} GB of weights must be fetched and loaded {limit}."
        add(report.notes, told, process)


def _note_versions(report: Report, found: Survey, process: Process) -> None:
    for module, version in found.versions.items():
        if version:
            add(report.versions.setdefault(module.replace("_", "-"), {}), version, process)


def note_router(report: Report, serve: Serve, router: Process) -> None:
    launch = routers.router(serve, [])
    asked = Asked(None, [launch.arguments], [f"{serve.router_kind}_router"])
    _note_versions(report, router.survey(asked, launch), router)
