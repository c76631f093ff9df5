"""Finds out what a real run must know: it loads the datasets, starts any servers, and probes them."""

import platform
import secrets
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from msgspec import structs

from orchestrator.console import one_line, waiting
from orchestrator.deployment import engines
from orchestrator.deployment.files import served_files
from orchestrator.deployment.models import engine_of
from orchestrator.deployment.probe import Probed, probe
from orchestrator.errors import TokenstormError
from orchestrator.findings import Finding
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import size_of
from orchestrator.run.output import twin_of
from orchestrator.run.prepare import checks_of, example_length, salted
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.run.site import Site
from orchestrator.run.world import Facts
from orchestrator.scenario.endpoints import resolve_target, route_url
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import key_of
from workers.model.target import Target
from workers.transport.fetch import HttpRequest, fetch


def gather(resources: Resources, scenario: Scenario) -> Facts:
    scenario = salted(scenario, run_id := secrets.token_hex(4))
    setup, twin, checks = Setup(scenario, resources), twin_of(scenario), checks_of(scenario)
    plan = Plan(scenario, setup.datasets)
    size = size_of(plan, 1)
    with waiting("Trying the target with one request"):
        met = {site: _meet_target(setup, site, plan, run_id) for site in dict.fromkeys(setup.sites)}
    probed, hidden = (
        met[setup.sites[setup.main]],
        _secrets_in([each.target for each in met.values()]),
    )
    targets = [structs.replace(met[site].target, **hidden) for site in setup.sites]

    keys, tokenizer = scenario.tokenizer, setup.tokenizer_if_loaded
    if not all(each.gives_usage for each in met.values()) or keys.name or keys.mode != "auto":
        tokenizer = setup.tokenizer
    facts = Facts(
        run_id=run_id,
        scenario=scenario,
        plan=plan,
        size=size,
        target=targets[setup.main],
        own_targets={n: each for n, each in enumerate(targets) if each != targets[setup.main]},
        checks=checks,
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
        findings=[Finding("probe", text) for each in met.values() for text in each.warnings],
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


def _secrets_in(targets: list[Target]) -> dict[str, list[str]]:
    """A server may echo one tenant's key to another."""
    names = "secrets", "credentials"
    return {name: sorted({s for each in targets for s in getattr(each, name)}) for name in names}


def _meet_target(setup: Setup, site: Site, plan: Plan, run_id: str) -> Probed:
    if not setup.scenario.target.check:
        return Probed(site.target)
    own = [which for which, each in enumerate(setup.sites) if each is site]
    listed, distinct = list(site.listings[0]), list(dict.fromkeys(setup.models[n] for n in own))
    try:
        name = f"{run_id}-{own[0]}" if own[0] else run_id
        probed = probe(site.target, distinct, listed, name, example_length(plan, own[0]))
    except TokenstormError as error:
        if len(own) < len(setup.sites):
            error.args = (f"{key_of(plan.datasets[own[0]].name or '')}: {error}",)
        raise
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
