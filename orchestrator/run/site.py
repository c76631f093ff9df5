"""A server as one set of target keys reaches it. Tenants that have the same keys share one."""

from functools import cache, cached_property

from orchestrator.deployment import engines
from orchestrator.deployment.models import Listing, context_length, list_models
from orchestrator.deployment.probe import with_keys_asked_for
from orchestrator.errors import InputError
from orchestrator.run.resources import Resources
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.schema import Scenario, TargetKeys
from workers.model.target import Target


class Site:
    def __init__(self, scenario: Scenario, keys: TargetKeys, resources: Resources) -> None:
        self._scenario, self._keys, self._resources = scenario, keys, resources
        self.is_ours = not keys.urls and scenario.serve.engine is not None
        self.context_of = cache(lambda model: context_length(self.replicas, model))

    @cached_property
    def target(self) -> Target:
        scenario = self._scenario
        if self.is_ours:
            servers = self._resources.start_servers(scenario)
            urls = [servers.router.url] if servers.router else servers.replica_urls
            return self._resolved(urls, engines.api_key(scenario.serve))
        if not self._keys.urls:
            raise InputError(
                "no target. Name a server with target.url=http://localhost:8000, have one "
                "started with serve.engine, or ask a twin with twin.path. `tokenstorm demo` needs none."
            )
        if scenario.serve.engine is None:
            self._resources.stop_servers()
        return self._resolved(self._keys.urls)

    @cached_property
    def replicas(self) -> Target:
        """The servers themselves, and not any router that we put in front."""
        target, servers = self.target, self._resources.servers
        if not self.is_ours or servers is None or servers.router is None:
            return target
        return self._resolved(servers.replica_urls, engines.api_key(servers.keys))

    @cached_property
    def listings(self) -> list[Listing]:
        return list_models(self.replicas) if self._keys.check or not self._keys.model else [{}]

    def _resolved(self, urls: list[str], key: str | None = None) -> Target:
        key = key or self._resources.keys.key_for(self._keys)
        return with_keys_asked_for(
            resolve_target(self._scenario, urls, key, self._keys), self._keys.model
        )
