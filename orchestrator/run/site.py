"""A server as one set of target keys reaches it. Tenants that have the same keys share one."""

from collections.abc import Callable
from functools import cache, cached_property

from orchestrator.deployment import engines
from orchestrator.deployment.models import Listing, context_length, list_models
from orchestrator.deployment.probe import with_keys_asked_for
from orchestrator.deployment.servers import Servers
from orchestrator.errors import InputError
from orchestrator.run.resources import Resources
from orchestrator.scenario.endpoints import our_target, resolve_target
from orchestrator.scenario.schema import Scenario, TargetKeys
from workers.model.target import Target


class Site:
    def __init__(
        self,
        scenario: Scenario,
        keys: TargetKeys,
        resources: Resources,
        start_servers: Callable[[], Servers],
    ) -> None:
        self._start_servers = start_servers
        self._scenario, self._keys, self._resources = scenario, keys, resources
        self.is_ours = not keys.urls and scenario.serve.engine is not None
        self.context_of = cache(lambda model: context_length(self.replicas, model))

    @cached_property
    def target(self) -> Target:
        scenario = self._scenario
        if self.is_ours:
            servers = self._start_servers()
            urls = [servers.router.url] if servers.router else servers.replica_urls
            return self._of_ours(urls)
        if not self._keys.urls:
            raise InputError(
                "no target. Name a server with target.url=http://localhost:8000, have one "
                "started with serve.engine, or ask a twin with twin.path. `tokenstorm demo` needs none."
            )
        if scenario.serve.engine is None:
            self._resources.stop_servers()
        key = self._resources.keys.key_for(self._keys)
        target = resolve_target(scenario, self._keys.urls, key, self._keys)
        return with_keys_asked_for(target, self._keys.model)

    @cached_property
    def replicas(self) -> Target:
        """The servers themselves, and not any router that we put in front."""
        target, servers = self.target, self._resources.servers
        if not self.is_ours or servers is None or servers.router is None:
            return target
        return self._of_ours(servers.replica_urls)

    @cached_property
    def listings(self) -> list[Listing]:
        return list_models(self.replicas) if self._keys.check or not self._keys.model else [{}]

    def _of_ours(self, urls: list[str]) -> Target:
        key = engines.api_key(self._scenario.serve) or self._resources.keys.key_for(self._keys)
        target = our_target(self._scenario, urls, key, self._keys)
        return with_keys_asked_for(target, self._keys.model)
