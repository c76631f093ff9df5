"""Finds out what a real run must know: it loads the datasets, starts any servers, and probes them."""

import platform
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from msgspec import structs

from orchestrator.console import one_line, waiting
from orchestrator.deployment import engines
from orchestrator.deployment.files import served_files
from orchestrator.deployment.models import engine_of
from orchestrator.deployment.probe import Probed, probe, probe_dataset, warm
from orchestrator.deployment.servers import Servers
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
from orchestrator.scenario.endpoints import our_target, route_url
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import key_of
from workers.dialects.query import Query
from workers.model.target import Json, Target
from workers.transport.fetch import HttpRequest, fetch

_SAMPLES = 8  # of a dataset's requests must all be refused before we refuse the run


def gather(resources: Resources, scenario: Scenario) -> Facts:
    scenario = salted(scenario, run_id := secrets.token_hex(4))
    setup, twin, checks = Setup(scenario, resources), twin_of(scenario), checks_of(scenario)
    plan = Plan(scenario, setup.datasets)
    size = size_of(plan, 1)
    with waiting("Trying the target with a few requests"):
        by_site = {site: _probed(setup, site, plan, run_id) for site in dict.fromkeys(setup.sites)}
    probed = by_site[setup.sites[setup.main]]
    hidden = _secrets_in([each.target for each in by_site.values()])
    targets = [structs.replace(by_site[site].target, **hidden) for site in setup.sites]

    keys, tokenizer = scenario.tokenizer, setup.tokenizer_if_loaded
    if not all(each.gives_usage for each in by_site.values()) or keys.name or keys.mode != "auto":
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
        findings=[Finding("probe", text) for each in by_site.values() for text in each.warnings],
    )
    return facts if resources.servers is None else _with_our_servers(facts, resources.servers)


def _with_our_servers(facts: Facts, servers: Servers) -> Facts:
    scenario = facts.scenario
    # Each of SGLang's nodes reports its own attention ranks.
    has_own = {
        role: engines.serves_metrics_on_each_node(scenario.serve, role)
        for role in scenario.serve.roles
    }
    urls = [
        each.url
        for entry in servers.entries
        for each in [entry, *entry.ranks * has_own[entry.role]]
    ]
    admin = servers.admin_key and our_target(scenario, servers.replica_urls, servers.admin_key)
    return replace(
        facts,
        scraped=our_target(scenario, urls, engines.api_key(servers.keys)),
        admin=admin or None,
        versions=facts.versions | servers.versions,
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


def _probed(setup: Setup, site: Site, plan: Plan, run_id: str) -> Probed:
    if not setup.scenario.target.check:
        return Probed(site.target)
    own = [which for which, each in enumerate(setup.sites) if each is site]
    listed, distinct = list(site.listings[0]), list(dict.fromkeys(setup.models[n] for n in own))
    named = own  # in an error
    try:
        name = f"{run_id}-{own[0]}" if own[0] else run_id
        _warm(setup, site, distinct[0], name)
        probed = probe(site.target, distinct, listed, name, example_length(plan, own[0]))
        for which in own if probed.answered else ():
            named = [which]
            probe_dataset(
                probed,
                _samples(plan, which, setup.models[which], run_id),
                f"{name}-probe-row-{which}",
            )
    except TokenstormError as error:
        if len(named) < len(setup.sites):
            error.args = (f"{key_of(plan.datasets[named[0]].name or '')}: {error}",)
        raise
    probed.warnings += [
        f"The server does not list the model {model}, yet it answers; it may be serving another: "
        f"{one_line(', '.join(listed))}."
        for model in distinct
        if listed and model not in listed
    ]
    return probed


def _warm(setup: Setup, site: Site, model: str | None, name: str) -> None:
    if site.is_ours and (servers := setup.resources.servers) and not servers.is_warm:
        serve, servers.is_warm = servers.keys, True
        if serve.split:  # whose replicas work only in pairs, which the router picks
            warm(site.target, model, len(serve.roles), name)
        else:
            warm(site.replicas, model, 1, name)


def _samples(
    plan: Plan, which: int, model: str | None, run_id: str
) -> Iterator[tuple[Query, Json | None]]:
    """A dataset's first requests, with a salt of their own, so that the load finds none cached."""
    dataset, salt = plan.datasets[which], f"{run_id}-probe"
    sender = dataset.sender(model, salt)
    for position in range(min(dataset.sessions.rows or _SAMPLES, _SAMPLES)):
        step = dataset.sessions.session(position, salt)[0]
        step.parts += dataset.attachments.at(position)
        yield Query(step.model or model, list(step.messages(sender)), step.output_tokens), step.body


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
