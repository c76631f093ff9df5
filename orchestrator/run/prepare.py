"""Everything before the first request: the plan, the probe, the clients' orders and the manifest."""

import math
import platform
import secrets
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib import metadata

from msgspec.structs import replace

from orchestrator.cluster.engines import gpus_per_replica
from orchestrator.console import counted, one_line
from orchestrator.run.manifest import DatasetEntry, Manifest
from orchestrator.run.rig import Rig
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked, masked_setting
from orchestrator.target.endpoints import side_url
from orchestrator.target.probe import Findings, probe
from orchestrator.target.side import Call, fetch
from orchestrator.workload.plan import Plan, Size
from orchestrator.workload.tokenizer import Tokenizer
from workers import orders as o
from workers.dialects import request_body
from workers.dialects.ask import Ask

# What one client carries with room to spare, for choosing how many to start (docs/performance.md).
_CHUNKS_PER_S, _REQUESTS_PER_S, _STREAMS = 15_000, 500, 256
_TRACES = 1000  # about how many requests are traced by default
_PROMPT_FIELDS = ("messages", "prompt", "input", "inputs", "text")


@dataclass
class Prepared:
    scenario: Scenario
    plan: Plan
    size: Size | None
    orders: list[o.Orders]
    manifest: Manifest
    counter: Tokenizer | None  # for answers that come without usage


def prepare(rig: Rig, scenario: Scenario) -> Prepared:
    scenario, run_id = deepcopy(scenario), secrets.token_hex(4)
    scenario.dataset.salt = scenario.dataset.salt or run_id
    plan = Plan(scenario, rig.datasets(scenario))
    size = plan.size(1)
    findings, models = _meet_target(rig, scenario, plan, run_id)
    target = findings.target

    keys, counter = scenario.tokenizer, rig.tokenizer_in_use
    if not findings.gives_usage or keys.name or keys.mode != "auto":
        counter = rig.tokenizer(scenario)
    if counter and counter.mode == "server" and keys.mode != "server":
        counter = None  # counting on the server would add to its load

    clients = _client_count(rig, scenario, plan)
    size = size if clients == 1 else plan.size(clients)
    orders = _orders(scenario, plan, size, target, models, run_id, clients)

    warnings = [*rig.tokenizer_warnings, *findings.warnings]
    warnings += [note for dataset in plan.datasets for note in dataset.notes]
    warnings += plan.reuse_notes(size.positions) if size else []
    warnings += _load_warnings(scenario, plan, size)
    example = request_body(Ask(models[0], [], _example_length(plan)), target)
    gpus = gpus_per_replica(scenario.serve) * scenario.serve.replicas if rig.servers else None
    manifest = Manifest(
        run_id=run_id,
        scenario=masked(scenario),
        versions=_versions(target, ask_server=scenario.target.check),
        simulated=scenario.serve.engine == "simulator",
        load=plan.describe(size),
        closed_loop=plan.closed_loop,
        stages=plan.stages if scenario.load.stages else [],
        steady=bool(plan.stages) and not scenario.load.stages,
        offered_per_s=plan.offered_per_s(size),
        planned_conversations=None if plan.closed_loop or not size else size.conversations,
        request=masked_setting(
            "request", {k: v for k, v in example.items() if k not in _PROMPT_FIELDS}
        ),
        tokenizer=str(rig.tokenizer_in_use) if rig.tokenizer_in_use else None,
        datasets=[
            DatasetEntry(d.name, d.kind, model, d.conversations.rows, d.exact, d.shared_tokens)
            for d, model in zip(plan.datasets, models, strict=True)
        ],
        servers=rig.servers.entries if rig.servers else [],
        gpus=scenario.telemetry.gpus or gpus or None,
        warnings=warnings + (rig.servers.warnings if rig.servers else []),
    )
    return Prepared(scenario, plan, size, orders, manifest, counter)


def _meet_target(
    rig: Rig, scenario: Scenario, plan: Plan, run_id: str
) -> tuple[Findings, list[str | None]]:
    target = rig.target(scenario)
    models = [dataset.model or rig.model(scenario) for dataset in plan.datasets]
    if not scenario.target.check:
        return Findings(target), models
    listed, distinct = rig.models(scenario), list(dict.fromkeys(models))
    findings = probe(target, distinct, listed, run_id)
    if len(listed) > 1 and not scenario.target.model and not all(d.model for d in plan.datasets):
        findings.warnings.append(
            f"The server lists {len(listed)} models, and {listed[0]} is used; "
            "choose with target.model."
        )
    findings.warnings += [
        f"The server does not list the model {model}, yet it answers; it may be serving another: "
        f"{one_line(', '.join(listed))}."
        for model in distinct
        if listed and model not in listed
    ]
    return findings, models


def wanted_clients(scenario: Scenario, plan: Plan) -> int:
    if plan.closed_loop:
        return math.ceil(plan.peak * scenario.target.n / _STREAMS)
    tokens = max(dataset.conversations.mean_output_tokens or 512 for dataset in plan.datasets)
    chunks_per_s = plan.peak * tokens * scenario.target.n
    wanted = math.ceil(max(chunks_per_s / _CHUNKS_PER_S, plan.peak / _REQUESTS_PER_S))
    return min(wanted, math.ceil(plan.cap / _STREAMS)) if plan.cap else wanted


def _client_count(rig: Rig, scenario: Scenario, plan: Plan) -> int:
    count = scenario.cluster.clients or min(
        wanted_clients(scenario, plan), rig.room_for_clients(scenario)
    )
    return min(count, int(plan.peak) if plan.closed_loop else plan.cap or count)


def _orders(
    scenario: Scenario,
    plan: Plan,
    size: Size | None,
    target: o.Target,
    models: list[str | None],
    run_id: str,
    clients: int,
) -> list[o.Orders]:
    load, telemetry, salt = scenario.load, scenario.telemetry, scenario.dataset.salt
    trace_share = telemetry.trace_share
    if trace_share is None:
        trace_share = min(1, _TRACES / sum(size.requests_by_client)) if size else 0.1
    after_chunks = load.cancel.after_chunks
    if after_chunks is None and load.cancel.after is None:
        after_chunks = 1
    common = o.Orders(
        run_id=run_id,
        target=target,
        datasets=[
            o.Dataset(d.name, model, d.corpus and replace(d.corpus, salt=f"{salt}/{d.name}"))
            for d, model in zip(plan.datasets, models, strict=True)
        ],
        clients=clients,
        stages=plan.stages,
        closed_loop=plan.closed_loop,
        cap=plan.cap,
        warmup_s=load.warmup,
        stop_s=plan.stop_s,
        drain_s=load.drain,
        think_s=load.think_time,
        cancel_after_s=load.cancel.after,
        cancel_after_chunks=after_chunks,
        keep_text=scenario.output.text,
        trace_share=trace_share if telemetry.otlp_endpoint else 0,
    )
    quotas = size.requests_by_client if size and plan.closed_loop else [None] * clients
    return [replace(common, client=client, quota=quota) for client, quota in enumerate(quotas)]


def _example_length(plan: Plan) -> int | None:
    mean = plan.datasets[0].conversations.mean_output_tokens
    return None if mean is None else round(mean)


def _load_warnings(scenario: Scenario, plan: Plan, size: Size | None) -> list[str]:
    warnings, cancel = [], scenario.load.cancel
    if not cancel.fraction and (cancel.after is not None or cancel.after_chunks is not None):
        warnings.append("Nothing is cancelled, since load.cancel.fraction is 0.")
    if scenario.target.api == "completions" and _example_length(plan) is None:
        warnings.append(
            "No output length is set, and many servers then stop a completion at 16 tokens; set "
            "dataset.output_tokens."
        )
    planned = sum(size.requests_by_client) if size else None
    if planned and plan.requests and planned < plan.requests and plan.stop_s is None:
        warnings.append(
            f"The trace ends after {counted(planned, 'request')}, short of load.requests."
        )
    return warnings


def _versions(target: o.Target, *, ask_server: bool) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("tokenstorm", "ray", "aiohttp", "pyarrow", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    endpoint = target.endpoints[0]
    routes = {
        "/version": "version",
        "/server_info": "version",
        "/props": "build_info",
        "/info": "version",
    }
    calls = [Call(endpoint, side_url(endpoint, route)) for route in routes] if ask_server else []
    for answer, field in zip(fetch(target, calls, 1), routes.values(), strict=False):
        if isinstance(version := answer.json().get(field), str):
            return versions | {"server": one_line(version, 80)}
    return versions
