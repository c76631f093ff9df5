"""Everything before the first request: the plan, the probe, the clients' assignments and the manifest."""

import math
import platform
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib import metadata

from msgspec.structs import replace

from orchestrator.console import counted, one_line, say, waiting
from orchestrator.deployment.probe import Probed, probe
from orchestrator.findings import Finding
from orchestrator.fleet.collector import Inputs
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import Size, describe, knows_its_rows, offered_per_s, size_of
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.scenario.endpoints import route_url
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked, masked_setting
from orchestrator.store.manifest import DatasetEntry, Manifest
from workers.dialects import DIALECTS, request_body
from workers.dialects.query import Query, is_text, text_of
from workers.model.assignment import Assignment, Sender
from workers.model.session import Step, content_parts
from workers.model.target import Target
from workers.transport.fetch import HttpRequest, fetch

# What one client carries with room to spare, for choosing how many to start (docs/performance.md).
_CHUNKS_PER_S, _SLOW_CHUNKS_PER_S, _REQUESTS_PER_S, _STREAMS = 30_000, 15_000, 500, 256
_TRACES = 1000  # about how many requests are traced by default
_PROMPT_FIELDS = (
    "messages",
    "prompt",
    "input",
    "inputs",
    "text",
    "query",
    "documents",
    "texts",
    "file",
)


@dataclass(frozen=True)
class Prepared:
    scenario: Scenario
    plan: Plan
    size: Size | None
    assignments: list[Assignment]
    manifest: Manifest
    inputs: Inputs
    replicas: Target  # the servers themselves, behind any router of ours


def prepare(resources: Resources, scenario: Scenario) -> Prepared:
    scenario, run_id = deepcopy(scenario), secrets.token_hex(4)
    scenario.dataset.salt = scenario.dataset.salt or run_id
    setup = Setup(scenario, resources)
    plan = Plan(scenario, setup.datasets)
    size = size_of(plan, 1)
    with waiting("Trying the target with one request"):
        probed, models = _meet_target(setup, plan, run_id)
    target = probed.target

    keys, tokenizer = scenario.tokenizer, setup.tokenizer_if_loaded
    if not probed.gives_usage or keys.name or keys.mode != "auto":
        tokenizer = setup.tokenizer
    adds_load = tokenizer and tokenizer.mode == "server" and keys.mode != "server"
    counter = None if adds_load else tokenizer

    clients = _client_count(resources, scenario, plan)
    size = size if clients == 1 else size_of(plan, clients)
    salt = scenario.dataset.salt
    senders = [d.sender(model, salt) for d, model in zip(plan.datasets, models, strict=True)]
    common = Assignment(run_id, target, senders, clients=clients)
    assignments = _assignments(scenario, plan, size, common)

    reused = plan.reuse_notes(size.positions) if size and knows_its_rows(plan, size) else []
    notes = {
        "tokenizer": list(tokenizer.warnings if tokenizer else ()),
        "probe": probed.warnings,
        "dataset": [note for dataset in plan.datasets for note in dataset.notes] + plan.notes,
        "dataset_reused": reused,
        "servers": resources.servers.warnings if resources.servers else [],
    }
    warnings = [Finding(code, text) for code, texts in notes.items() for text in texts]
    warnings += load_warnings(scenario, plan, size)
    example = request_body(Query(models[0], [], _example_length(plan)), target)
    example = {name: value for name, value in example.items() if name not in _PROMPT_FIELDS}
    gpus = resources.servers and resources.servers.gpus
    for line in first_requests(plan, senders):
        say(line)
    manifest = Manifest(
        run_id=run_id,
        scenario=masked(scenario),
        versions=_versions(setup.replicas, ask_server=scenario.target.check),
        simulated=scenario.serve.engine == "simulator",
        load=describe(plan, size),
        closed_loop=plan.closed_loop,
        stages=plan.stages if scenario.load.stages else [],
        steady=bool(plan.stages) and not scenario.load.stages,
        offered_per_s=offered_per_s(plan, size),
        requests_by_stage=size.requests_by_stage if size else {},
        planned_conversations=None if plan.closed_loop or not size else size.sessions,
        request=masked_setting("request", example),
        tokenizer=str(tokenizer) if tokenizer else None,
        datasets=[
            DatasetEntry(
                d.name, d.kind, model, d.sessions.rows, d.exact, d.shared_tokens, d.sessions.form
            )
            for d, model in zip(plan.datasets, models, strict=True)
        ],
        servers=resources.servers.entries if resources.servers else [],
        router=resources.servers.router.entry
        if resources.servers and resources.servers.router
        else None,
        gpus=scenario.telemetry.gpus or gpus or None,
        findings=warnings,
    )
    return Prepared(
        scenario, plan, size, assignments, manifest, Inputs(setup.datasets, counter), setup.replicas
    )


def first_requests(plan: Plan, senders: list[Sender]) -> Iterator[str]:
    """How each file was read, and what its first request asks, so that a misreading shows."""
    for dataset, sender in zip(plan.datasets, senders, strict=True):
        if form := dataset.sessions.form:
            rows = counted(
                dataset.sessions.rows or 0, "session" if dataset.sessions.has_pauses else "row"
            )
            yield one_line(
                f"Dataset{f' {dataset.name}' if dataset.name else ''}: {rows}, read as {form}.", 500
            )
            yield f"  The first request: {sketch(dataset.sessions.session(0, None)[0], sender)}"


def sketch(step: Step, sender: Sender) -> str:
    told = []
    for message in step.messages(sender):
        parts = content_parts(message.get("content"))
        media = "".join(f" <{part.get('type')}>" for part in parts if not is_text(part))
        told.append(f'{message["role"]}: "{one_line(text_of(parts)[:1000], 70)}"{media}')
    told[1:-1] = [f"({counted(len(told) - 2, 'more message')})"] if len(told) > 3 else told[1:-1]
    tools = (step.body or {}).get("tools")
    told += [counted(len(tools), "tool")] if tools else []
    told += [f"{step.output_tokens:,} tokens out"] if step.output_tokens else []
    return one_line("; ".join(told), 400)


def _meet_target(setup: Setup, plan: Plan, run_id: str) -> tuple[Probed, list[str | None]]:
    scenario, target = setup.scenario, setup.target
    models = [dataset.model or setup.model for dataset in plan.datasets]
    if not scenario.target.check:
        return Probed(target), models
    listed, distinct = setup.listed_models, list(dict.fromkeys(models))
    probed = probe(target, distinct, listed, run_id, _example_length(plan))
    if len(listed) > 1 and not scenario.target.model and not all(d.model for d in plan.datasets):
        told = f"The server lists {len(listed)} models, and {listed[0]} is used"
        probed.warnings.append(f"{told}; choose with target.model.")
    probed.warnings += [
        f"The server does not list the model {model}, yet it answers; it may be serving another: "
        f"{one_line(', '.join(listed))}."
        for model in distinct
        if listed and model not in listed
    ]
    return probed, models


def wanted_clients(scenario: Scenario, plan: Plan) -> int:
    if plan.closed_loop:
        return math.ceil(plan.peak * scenario.target.n / _STREAMS)
    tokens = max(dataset.sessions.mean_output_tokens or 512 for dataset in plan.datasets)
    rate = plan.peak * (1 if plan.trace_s is None else plan.mean_steps)  # a trace's is of sessions
    chunks_per_s = rate * tokens * scenario.target.n
    tls = any(url.lower().startswith("https:") for url in scenario.target.urls)
    each_per_s = (
        _SLOW_CHUNKS_PER_S if tls or scenario.cluster.transport == "python" else _CHUNKS_PER_S
    )
    wanted = math.ceil(max(chunks_per_s / each_per_s, rate / _REQUESTS_PER_S))
    return min(wanted, math.ceil(plan.cap / _STREAMS)) if plan.cap else wanted


def _client_count(resources: Resources, scenario: Scenario, plan: Plan) -> int:
    keys = scenario.cluster
    count = keys.clients or min(wanted_clients(scenario, plan), resources.room_for_clients(keys))
    return min(count, int(plan.peak) if plan.closed_loop else plan.cap or count)


def _assignments(
    scenario: Scenario, plan: Plan, size: Size | None, common: Assignment
) -> list[Assignment]:
    load, telemetry = scenario.load, scenario.telemetry
    if (trace_share := telemetry.trace_share) is None:
        trace_share = min(1, _TRACES / sum(size.requests_by_client)) if size else 0.1
    if (after_chunks := load.cancel.after_chunks) is None and load.cancel.after is None:
        after_chunks = 1
    common = replace(
        common,
        stages=plan.stages,
        closed_loop=plan.closed_loop,
        cap=plan.cap,
        warmup_s=load.warmup,
        stop_s=plan.stop_s,
        drain_s=load.drain,
        think_s=load.think_time,
        limits_ms=scenario.slo.limits,
        retries=load.retries,
        canaries=load.canaries > 0,
        cancel_after_s=load.cancel.after,
        cancel_after_chunks=after_chunks,
        keep_text=scenario.output.text,
        trace_share=trace_share if telemetry.otlp_endpoint else 0,
    )
    # An open loop's plan is its count, unless turns of the warm-up's conversations join it.
    joined = load.warmup and size and sum(size.requests_by_client) == plan.requests
    counts = plan.closed_loop or joined
    quotas = size.requests_by_client if size and counts else [None] * common.clients
    return [replace(common, client=client, quota=quota) for client, quota in enumerate(quotas)]


def _example_length(plan: Plan) -> int | None:
    mean = plan.datasets[0].sessions.mean_output_tokens
    return None if mean is None else round(mean)


def load_warnings(scenario: Scenario, plan: Plan, size: Size | None) -> Iterator[Finding]:
    target, cancel, dialect = scenario.target, scenario.load.cancel, DIALECTS[scenario.target.api]
    if not cancel.fraction and (cancel.after is not None or cancel.after_chunks is not None):
        yield Finding("nothing_cancelled", "Nothing is cancelled, since load.cancel.fraction is 0.")
    sources = [dataset.sessions for dataset in plan.datasets]
    unset = sum(source.rows_without_length for source in sources)
    set_in_body = re.search(r"'max_\w*tokens'", str(target.extra_body))
    if unset and dialect.default_output_tokens and not set_in_body:
        yield Finding(
            "no_output_length",
            f"No output length is set for {counted(unset, 'row')}, and by default the {target.api} "
            f"API stops an answer at {dialect.default_output_tokens:,} tokens.",
            "Set dataset.output_tokens.",
        )
    wants_lengths = target.ignore_eos is not False and any(each.has_lengths for each in sources)
    if wants_lengths and not dialect.holds_length and not dialect.uploads:
        yield Finding(
            "lengths_are_limits",
            f"Output lengths are only limits on the {target.api} API: it has no ignore_eos, so the "
            "model may stop sooner.",
            "For exact lengths, use target.api=chat.",
        )
    planned = sum(size.requests_by_client) if size else None
    if planned and plan.requests and planned < plan.requests and plan.stop_s is None:
        message = f"The trace ends after {counted(planned, 'request')}, short of load.requests."
        yield Finding("trace_too_short", message)


def _versions(target: Target, *, ask_server: bool) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("tokenstorm", "ray", "aiohttp", "pyarrow", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    endpoint, routes = target.endpoints[0], ("/version", "/server_info", "/props", "/info")
    calls = [HttpRequest(endpoint, route_url(endpoint, route)) for route in routes if ask_server]
    for told in (answer.json() for answer in fetch(target, calls, 1)):
        if isinstance(version := told.get("version") or told.get("build_info"), str):
            return versions | {"server": one_line(version, 80)}
    return versions
