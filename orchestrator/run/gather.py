"""Finds out what a real run must know: it loads the datasets, starts any servers, and probes them."""

import platform
import secrets
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from orchestrator.console import one_line, waiting
from orchestrator.deployment import engines
from orchestrator.deployment.files import served_files
from orchestrator.deployment.models import engine_of
from orchestrator.deployment.probe import Probed, probe
from orchestrator.findings import Finding
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import size_of
from orchestrator.run.output import twin_of
from orchestrator.run.prepare import example_length, salted
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.run.world import Facts
from orchestrator.scenario.endpoints import resolve_target, route_url
from orchestrator.scenario.schema import Scenario
from workers.model.target import Target
from workers.transport.fetch import HttpRequest, fetch


def gather(resources: Resources, scenario: Scenario) -> Facts:
    scenario = salted(scenario, run_id := secrets.token_hex(4))
    setup, twin = Setup(scenario, resources), twin_of(scenario)
    plan = Plan(scenario, setup.datasets)
    size = size_of(plan, 1)
    with waiting("Trying the target with one request"):
        probed = _meet_target(setup, plan, run_id)

    keys, tokenizer = scenario.tokenizer, setup.tokenizer_if_loaded
    if not probed.gives_usage or keys.name or keys.mode != "auto":
        tokenizer = setup.tokenizer
    facts = Facts(
        run_id=run_id,
        scenario=scenario,
        plan=plan,
        size=size,
        target=probed.target,
        replicas=setup.replicas,
        scraped=setup.replicas,
        models=setup.models,
        weights=setup.weights,
        tokenizer=tokenizer,
        room_for_clients=scenario.cluster.clients or resources.room_for_clients(scenario.cluster),
        pace=probed.pace,
        twin=twin,
        versions=_versions(setup.replicas, ask_server=scenario.target.check),
        engine=engine_of(setup.replicas) if scenario.target.check else None,
        findings=[Finding("probe", text) for text in probed.warnings],
    )
    if (servers := resources.servers) is None:
        return facts
    urls = [entry.url for entry in servers.entries]
    return replace(
        facts,
        scraped=resolve_target(scenario, urls, engines.api_key(servers.keys)),
        servers=servers.entries,
        served_files=served_files(scenario.serve),
        router=servers.router.entry if servers.router else None,
        gpus=servers.gpus,
        findings=facts.findings + [Finding("servers", text) for text in servers.warnings],
    )


def _meet_target(setup: Setup, plan: Plan, run_id: str) -> Probed:
    scenario, target = setup.scenario, setup.target
    if not scenario.target.check:
        return Probed(target)
    listed, distinct = list(setup.listings[0]), list(dict.fromkeys(setup.models))
    probed = probe(target, distinct, listed, run_id, example_length(plan))
    probed.warnings += [
        f"The server does not list the model {model}, yet it answers; it may be serving another: "
        f"{one_line(', '.join(listed))}."
        for model in distinct
        if listed and model not in listed
    ]
    return probed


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
