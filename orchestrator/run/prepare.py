"""From the facts to the clients' assignments and the manifest. It asks nobody and reads no clock."""

import dataclasses
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, repeat

from msgspec.structs import replace

from orchestrator.console import counted, one_line
from orchestrator.errors import InputError
from orchestrator.findings import Finding
from orchestrator.fleet.collector import Inputs
from orchestrator.plan.datasets import Dataset
from orchestrator.plan.least_tokens import least_prompt_tokens
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import Size, describe, knows_its_rows, offered_per_s, size_of
from orchestrator.plan.steady import start_for
from orchestrator.readers.user_code import pickled_check
from orchestrator.run.workload_fit import router_warnings
from orchestrator.run.world import Facts
from orchestrator.scenario.endpoints import chat_settings
from orchestrator.scenario.schema import Scenario, TargetKeys
from orchestrator.scenario.secrets import masked, masked_setting
from orchestrator.scenario.tenants import goals_of, key_of, targets_of
from orchestrator.store.manifest import DatasetEntry, Manifest
from workers.checks.examine import Rules
from workers.dialects import DIALECTS, request_body
from workers.dialects.query import Query, is_text, text_of
from workers.model.assignment import Assignment, Sender
from workers.model.session import Step, content_parts

# What one client carries with room to spare, for choosing how many to start (docs/performance.md).
_CHUNKS_PER_S, _SLOW_CHUNKS_PER_S, _REQUESTS_PER_S, _STREAMS = 30_000, 15_000, 800, 256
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
    facts: Facts
    size: Size | None
    assignments: list[Assignment]
    manifest: Manifest
    inputs: Inputs
    rules: list[Rules]  # for each dataset's answers


def salted(scenario: Scenario, run_id: str) -> Scenario:
    scenario = deepcopy(scenario)
    scenario.dataset.salt = scenario.dataset.salt or run_id
    return scenario


def checks_of(scenario: Scenario) -> dict[int, tuple[bytes, str]]:
    """Each `dataset.check`, by the number of its dataset. A twin's answers have no content."""
    return {
        which: pickled_check(f"{key_of(name)}.check", source.check)
        for which, (name, source) in enumerate(scenario.dataset.sources.items())
        if source.check and not scenario.predicts
    }


def steadied(facts: Facts) -> Facts:
    """With a plan that starts as if it had been running."""
    start = start_for(facts.plan, facts.pace, has_events=bool(facts.scenario.events))
    plan = Plan(facts.scenario, facts.plan.datasets, start)
    with suppress(InputError):  # so few requests that none falls after the warm-up
        size = size_of(plan, 1) if start.warmup_s or start.sessions else facts.size
        return dataclasses.replace(facts, plan=plan, size=size)
    return facts


def prepare(facts: Facts) -> Prepared:
    scenario, plan, tokenizer = facts.scenario, facts.plan, facts.tokenizer
    clients = scenario.cluster.clients or min(
        wanted_clients(scenario, plan), facts.room_for_clients
    )
    clients = min(clients, int(plan.peak) if plan.closed_loop else plan.cap or clients)
    size = facts.size if clients == 1 else size_of(plan, clients)
    senders = [_sender(facts, which) for which in range(len(plan.datasets))]
    rules = [
        Rules(target.api, target.extra_body, sender.validates, *facts.checks.get(which, ()))
        for which, (target, sender) in enumerate(zip(facts.targets, senders, strict=True))
    ]
    common = Assignment(facts.run_id, facts.target, senders, clients=clients)
    adds_load = tokenizer and tokenizer.mode == "server" and scenario.tokenizer.mode != "server"
    inputs = Inputs(plan.datasets, None if adds_load else tokenizer)
    assignments = _assignments(scenario, plan, size, common)
    return Prepared(facts, size, assignments, _manifest(facts, size), inputs, rules)


def _sender(facts: Facts, which: int) -> Sender:
    scenario, dataset = facts.scenario, facts.plan.datasets[which]
    sender = dataset.sender(facts.models[which], scenario.dataset.salt or "")
    limits = (goal.limits for goal in goals_of(scenario) if goal.name == dataset.name)
    return replace(
        sender,
        target=facts.own_targets.get(which),
        limits_ms=next(limits, None),
        validates=dataset.source.validate and not scenario.predicts,
        has_check=which in facts.checks,
    )


def _manifest(facts: Facts, size: Size | None) -> Manifest:
    scenario, plan, tokenizer = facts.scenario, facts.plan, facts.tokenizer
    reused = plan.reuse_notes(size.positions) if size and knows_its_rows(plan, size) else []
    notes = {
        "tokenizer": list(tokenizer.warnings if tokenizer else ()),
        "dataset": [note for dataset in plan.datasets for note in dataset.notes] + plan.notes,
        "dataset_reused": reused,
    }
    warnings = [Finding(code, text) for code, texts in notes.items() for text in texts]
    example = request_body(Query(facts.models[0], [], example_length(plan)), facts.targets[0])
    example = {name: value for name, value in example.items() if name not in _PROMPT_FIELDS}
    return Manifest(
        run_id=facts.run_id,
        scenario=masked(scenario),
        versions=facts.versions,
        engine=facts.engine,
        simulated=scenario.serve.engine == "simulator"
        or bool(scenario.predicts and facts.twin and facts.twin.simulated),
        predicted=scenario.predicts,
        twin=facts.twin,
        load=describe(plan, size),
        closed_loop=plan.closed_loop,
        stages=plan.stages if scenario.load.stages else [],
        steady=bool(plan.stages) and not scenario.load.stages,
        start=plan.start,
        offered_per_s=offered_per_s(plan, size),
        requests_by_stage=size.requests_by_stage if size else {},
        planned_conversations=None if plan.closed_loop or not size else size.sessions,
        request=masked_setting("request", example),
        tokenizer=str(tokenizer) if tokenizer else None,
        datasets=list(map(_entry, plan.datasets, facts.models, chain(facts.weights, repeat(None)))),
        least_prompt_tokens=least_prompt_tokens(plan),
        servers=facts.servers,
        served_files=facts.served_files,
        router=facts.router,
        gpus=scenario.telemetry.gpus or facts.gpus or None,
        findings=[*warnings, *facts.findings, *load_warnings(scenario, plan, size)],
    )


def _entry(dataset: Dataset, model: str | None, weights: str | None) -> DatasetEntry:
    sessions = dataset.sessions
    return DatasetEntry(
        name=dataset.name,
        kind=dataset.kind,
        model=model,
        rows=sessions.rows,
        exact_lengths=dataset.exact,
        shared_tokens=dataset.shared_tokens,
        form=dataset.account.form if dataset.account else None,
        weights=weights,
        digest=dataset.digest,
        too_long=dataset.too_long,
        salted=bool(sessions.rows and dataset.source.cache_bust),
    )


def first_requests(plan: Plan, senders: list[Sender]) -> Iterator[str]:
    """How each file was read, and what its first request asks, so that a misreading shows."""
    for dataset, sender in zip(plan.datasets, senders, strict=True):
        if account := dataset.account:
            title = f"Dataset {dataset.name}" if dataset.name else "Dataset"
            yield one_line(f"{title}: {dataset.size_words}, read as {account.form}.", 500)
            yield from account.lines()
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


def wanted_clients(scenario: Scenario, plan: Plan) -> int:
    if plan.closed_loop:
        return math.ceil(plan.peak * scenario.target.n / _STREAMS)
    tokens = max(dataset.sessions.mean_output_tokens or 512 for dataset in plan.datasets)
    rate = plan.peak * (1 if plan.trace_s is None else plan.mean_steps)  # a trace counts sessions
    chunks_per_s = rate * tokens * scenario.target.n
    urls = [url for keys in targets_of(scenario).values() for url in keys.urls]
    tls = any(url.lower().startswith("https:") for url in urls)
    each_per_s = (
        _SLOW_CHUNKS_PER_S if tls or scenario.cluster.transport == "python" else _CHUNKS_PER_S
    )
    wanted = math.ceil(max(chunks_per_s / each_per_s, rate / _REQUESTS_PER_S))
    return min(wanted, math.ceil(plan.cap / _STREAMS)) if plan.cap else wanted


def _assignments(
    scenario: Scenario, plan: Plan, size: Size | None, common: Assignment
) -> list[Assignment]:
    load, telemetry = scenario.load, scenario.telemetry
    if (trace_share := telemetry.trace_share) is None:
        trace_share = min(1, _TRACES / max(1, sum(size.requests_by_client))) if size else 0.1
    if (after_chunks := load.cancel.after_chunks) is None and load.cancel.after is None:
        after_chunks = 1
    common = replace(
        common,
        stages=plan.stages,
        closed_loop=plan.closed_loop,
        cap=plan.cap,
        warmup_s=plan.load.warmup,
        start=plan.start,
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
    # A client needs a quota where the plan cannot tell which requests are measured: in a closed
    # loop, or where conversations of the warm-up may go on past its end.
    joined = load.warmup and size and sum(size.requests_by_client) == plan.requests
    counts = plan.closed_loop or joined
    quotas = size.requests_by_client if size and counts else [None] * common.clients
    return [replace(common, client=client, quota=quota) for client, quota in enumerate(quotas)]


def example_length(plan: Plan, which: int = 0) -> int | None:
    mean = plan.datasets[which].sessions.mean_output_tokens
    return None if mean is None else round(mean)


def load_warnings(scenario: Scenario, plan: Plan, size: Size | None) -> Iterator[Finding]:
    cancel, targets = scenario.load.cancel, list(targets_of(scenario).values())
    if not cancel.fraction and (cancel.after is not None or cancel.after_chunks is not None):
        yield Finding("nothing_cancelled", "Nothing is cancelled, since load.cancel.fraction is 0.")
    for target in {keys.api: keys for keys in targets}.values():
        own = zip(plan.datasets, targets, strict=True)
        yield from _length_warnings(target, [d for d, keys in own if keys.api == target.api])
    yield from dict.fromkeys(router_warnings(scenario, plan.datasets))
    planned = sum(size.requests_by_client) if size else None
    if planned and plan.requests and planned < plan.requests and plan.stop_s is None:
        message = f"The trace ends after {counted(planned, 'request')}, short of load.requests."
        yield Finding("trace_too_short", message)


def _length_warnings(target: TargetKeys, datasets: list[Dataset]) -> Iterator[Finding]:
    dialect, sources = DIALECTS[target.api], [dataset.sessions for dataset in datasets]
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
            f"For exact lengths, use {chat_settings(target)}.",
        )
