"""What holds for each entry of `dataset.mix`: its own keys, laid over the scenario's.

A scenario with no mix has one tenant, named "".
"""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace

from orchestrator.scenario.schema import Chain, Scenario, Slo, TargetKeys, Tenant
from workers.dialects import DIALECTS
from workers.dialects.query import laid_over


def key_of(name: str) -> str:
    return f"dataset.mix.{name}" if name else "dataset"


def name_in(key: str) -> str:
    """Of the tenant or chain that has this key."""
    return key.split(".", 2)[2]


def sessions_name(tenant: str) -> str:
    """Of the goal for a tenant's whole sessions."""
    return f"{tenant} sessions".strip()


def is_elsewhere(scenario: Scenario, tenant: Tenant) -> bool:
    """Whether it goes to another server than the scenario's own, if that has one."""
    if not tenant.urls or scenario.serve.engine:
        return bool(tenant.urls)
    origins = set(map(_origin, scenario.target.urls))
    return bool(origins) and not origins.issuperset(map(_origin, tenant.urls))


def _origin(url: str) -> str:
    return "/".join((url if "://" in url else f"http://{url}").strip().lower().split("/")[:3])


def target_of(scenario: Scenario, name: str) -> TargetKeys:
    """A key, headers or a model go only to their own server, and a body only to its own API."""
    keys, source = scenario.target, scenario.dataset.sources.get(name)
    if source and source.check and keys.ignore_eos is None:  # padding would spoil a right answer
        keys = replace(keys, ignore_eos=False)
    if not isinstance(source, Tenant):
        return keys
    if is_elsewhere(scenario, source):
        keys = replace(keys, model=None, max_context=None, headers={}, reset_cache=False)
        keys = replace(keys, api_key_env=None, api_key_command=[])
    if source.api_key_env or source.api_key_command:
        keys = replace(keys, api_key_env=source.api_key_env, api_key_command=source.api_key_command)
    if (api := source.api or keys.api) != keys.api:
        takes = DIALECTS[api].takes
        keys = replace(
            keys,
            api=api,
            url=[_without_route(url, keys.api) for url in keys.urls] or None,
            extra_body={},
            n=keys.n if "n" in takes else 1,
            ignore_eos=None if keys.ignore_eos and "ignore_eos" not in takes else keys.ignore_eos,
        )
    own = set(map(str.lower, source.headers))
    return replace(
        keys,
        url=source.url or keys.url,
        model=source.model or keys.model,
        stream=keys.stream if source.stream is None else source.stream,
        headers={k: v for k, v in keys.headers.items() if k.lower() not in own} | source.headers,
        extra_body=laid_over(keys.extra_body, source.extra_body),
    )


def _without_route(url: str, api: str) -> str:
    path, mark, query = url.partition("?")
    return path.rstrip("/").removesuffix(DIALECTS[api].route.removeprefix("/v1")) + mark + query


def targets_of(scenario: Scenario) -> dict[str, TargetKeys]:
    return {name: target_of(scenario, name) for name in scenario.dataset.sources}


def named_models(scenario: Scenario) -> list[str | None]:
    """Of each dataset."""
    return [keys.model for keys in targets_of(scenario).values()]


def is_checked(scenario: Scenario, name: str) -> bool:
    """Whether `dataset.check` is given its rows: for its own answers, or for its chain's."""
    keys = scenario.dataset
    chain = keys.chains.get(keys.chain_of(name) or "")
    names = chain.steps if chain and chain.steps[0] == name else [name]
    return any(keys.sources[each].check for each in names)


def is_streamed(keys: TargetKeys) -> bool:
    return keys.stream and DIALECTS[keys.api].generates


def shares_a_server(one: TargetKeys, other: TargetKeys) -> bool:
    """Behind one gateway, embeddings and text are still made by different engines."""
    origins = [set(map(_origin, each.urls)) or {""} for each in (one, other)]
    is_alike = DIALECTS[one.api].generates == DIALECTS[other.api].generates
    return bool(origins[0] & origins[1]) and (is_alike or one.model == other.model)


def have_one_engine(scenario: Scenario) -> bool:
    """Whether all tenants send to the same URLs, by the same API."""
    return len({(keys.api, *keys.urls) for keys in targets_of(scenario).values()}) == 1


@dataclass(frozen=True)
class Goal:
    """What gets a verdict of its own: a tenant's requests, or the sessions of a tenant or a chain."""

    name: str
    datasets: tuple[str, ...]
    limits: dict[str, float]
    attainment: float

    @property
    def by_session(self) -> bool:
        return "session_ms" in self.limits


def goals_of(scenario: Scenario, more_names: Iterable[str] = ()) -> list[Goal]:
    """None at all if no limit is set anywhere. Otherwise a tenant with no limits has one too."""
    keys, goals = scenario.dataset, []
    names = sorted({*keys.mix, *more_names}) or [""]
    for name in names:
        slo = _own_slo(keys.mix.get(name)) or scenario.slo
        limits = slo.limits
        if len(names) > 1 and not is_streamed(target_of(scenario, name)):
            limits = {each: ms for each, ms in limits.items() if each == "e2e_ms"}
        chain = keys.chains.get(keys.chain_of(name) or "")
        # A step with no limit of its own may fail as often as its chain may.
        own = chain.slo if chain and chain.slo and not limits else slo
        goals.append(Goal(name, (name,), limits, own.attainment))
        if chain is None:
            goals += _of_sessions(sessions_name(name), [name], slo)
    for name, chain in keys.chains.items():
        goals += _of_sessions(name, chain.steps, chain.slo or scenario.slo)
    return goals if any(goal.limits for goal in goals) else []


def _own_slo(tenant: Tenant | None) -> Slo | None:
    return tenant.slo if tenant else None


def _of_sessions(name: str, datasets: list[str], slo: Slo) -> list[Goal]:
    limits = {"session_ms": slo.session_ms} if slo.session_ms else {}
    return [Goal(name, tuple(datasets), limits, slo.attainment)] if limits else []


def common_slo(scenario: Scenario) -> Slo | None:
    """The one SLO that holds for every request, unless tenants differ or sessions are judged."""
    if not (goals := goals_of(scenario)):
        return Slo(attainment=scenario.slo.attainment)
    first = goals[0]
    if any((goal.limits, goal.attainment) != (first.limits, first.attainment) for goal in goals):
        return None
    return Slo(None, attainment=first.attainment, **first.limits)


def tenants_differ(scenario: Scenario) -> bool:
    """Whether the entries of a mix have SLOs, APIs, servers or rates of their own."""
    has_own = any(each.slo or each.rate for each in scenario.dataset.mix.values())
    return len(scenario.dataset.mix) > 1 and (has_own or not have_one_engine(scenario))


def flows_of(scenario: Scenario) -> dict[str, Tenant | Chain]:
    """What sessions arrive for, by its key: each chain, and each entry that is in none."""
    keys = scenario.dataset
    alone = {key_of(name): each for name, each in keys.mix.items() if not keys.chain_of(name)}
    return {**alone, **{f"dataset.chains.{name}": each for name, each in keys.chains.items()}}


def requests_in(flow: Tenant | Chain) -> int:
    """For each one that its rate counts."""
    return len(flow.steps) if isinstance(flow, Chain) else 1


def own_rates(scenario: Scenario) -> dict[str, float]:
    """By the keys that set them."""
    return {f"{key}.rate": each.rate for key, each in flows_of(scenario).items() if each.rate}


def requests_per_s(scenario: Scenario) -> float | None:
    """That an open loop with no stages asks for, over all tenants."""
    flows = flows_of(scenario).values()
    own = ((each.rate or 0) * requests_in(each) for each in flows)
    return (scenario.load.rate or 0) + sum(own) or None


def has_only_own_rates(scenario: Scenario) -> bool:
    return 0 < len(own_rates(scenario)) == len(flows_of(scenario))


def with_slos(scenario: Scenario, slo: Slo | None, own: dict[str, Slo]) -> Scenario:
    """`own` has new SLOs for tenants and chains, by name."""
    scenario = deepcopy(scenario)
    scenario.slo = slo or scenario.slo
    for name, each in own.items():
        (scenario.dataset.mix.get(name) or scenario.dataset.chains[name]).slo = each
    return scenario


def strictest_target(scenario: Scenario) -> float | None:
    """Of the attainments that its tenants must reach. None if there is no SLO."""
    return max((goal.attainment for goal in goals_of(scenario)), default=None)


def loosest_target(scenario: Scenario) -> float | None:
    """Clients count all tenants' misses together, so only this one is sure to be missed."""
    return min((goal.attainment for goal in goals_of(scenario)), default=None)


def bust_caches(scenario: Scenario) -> None:
    """Have every file's prompts salted, unless `cache_bust=false` forbids it."""
    for source in (scenario.dataset, *scenario.dataset.mix.values()):
        source.cache_bust = source.cache_bust is not False
