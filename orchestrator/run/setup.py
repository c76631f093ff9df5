"""Resolves a scenario's target, model, tokenizer and datasets.

Each is resolved once, and only if needed. A file of plain prompts loads no tokenizer, and is checked
before any server starts.
"""

import math
from dataclasses import replace
from functools import cache, cached_property, partial

from orchestrator.console import first_of, say
from orchestrator.deployment import engines
from orchestrator.deployment.models import (
    Listing,
    context_length,
    default_model,
    list_models,
    weights_of,
)
from orchestrator.deployment.probe import with_keys_asked_for
from orchestrator.deployment.template import measure_template
from orchestrator.errors import InputError
from orchestrator.plan.datasets import Dataset, load_datasets
from orchestrator.prompts.template import Template
from orchestrator.prompts.tokenizer import NONE, Tokenizer, load_tokenizer, server_tokenizer
from orchestrator.readers.files.origins import shown_name
from orchestrator.run.resources import Resources
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.schema import Audio, Images, Scenario
from workers.model.target import Target


def _seed_of_datasets(scenario: Scenario) -> int | None:
    """None for a scaled trace that draws nothing, so that a search need not read it for each point."""
    keys = scenario.dataset
    draws = isinstance(keys.output_tokens, dict) or keys.images != Images() or keys.audio != Audio()
    return scenario.seed if draws or not scenario.load.replay_key else None


class Setup:
    def __init__(self, scenario: Scenario, resources: Resources, *, offline: bool = False) -> None:
        self.scenario, self.resources = scenario, resources
        self._offline = offline  # for a dry run, which neither starts nor asks any server
        target = scenario.target
        self._tokenizer_keys = scenario.tokenizer, target.model, target.url, scenario.serve.model
        if (known := self.tokenizer_if_loaded) and known.mode == "server" and scenario.serve.engine:
            resources.forget("tokenizer", "datasets")  # the tokenizing server may be restarted

    @cached_property
    def target(self) -> Target:
        scenario = self.scenario
        if scenario.serve.engine is not None:
            servers = self.resources.start_servers(scenario)
            urls = [servers.router.url] if servers.router else servers.replica_urls
            return self._resolved(urls, engines.api_key(scenario.serve))
        if not scenario.target.urls:
            raise InputError(
                "no target. Name a server with target.url=http://localhost:8000, have one "
                "started with serve.engine, or ask a twin with twin.path. `tokenstorm demo` needs none."
            )
        self.resources.stop_servers()
        return self._resolved(scenario.target.urls)

    @cached_property
    def replicas(self) -> Target:
        """The servers themselves, and not any router that we put in front."""
        target, servers = self.target, self.resources.servers
        if servers is None or servers.router is None:
            return target
        return self._resolved(servers.replica_urls, engines.api_key(servers.keys))

    @cached_property
    def listings(self) -> list[Listing]:
        keys = self.scenario.target
        asks = not self._offline and (keys.check or not keys.model)
        return list_models(self.replicas) if asks else [{}]

    @cached_property
    def models(self) -> list[str | None]:
        """Of each dataset."""
        scenario = self.scenario
        if all(named := scenario.named_models) or self._offline:
            return named
        return [name or default_model(self.listings[0], scenario.serve.model) for name in named]

    @property
    def model(self) -> str | None:
        return self.scenario.target.model or self.models[0]

    @cached_property
    def weights(self) -> list[str | None]:
        """What answers to each of `models`. Between the points of a study, that may not change."""
        now, scenario = [weights_of(self.listings, model) for model in self.models], self.scenario
        if all(now) and not scenario.serve.engine:
            keys = self.replicas.endpoints, scenario.named_models
            if (before := self.resources.keep("models", keys, lambda: now)) != now:
                raise InputError(
                    f"the server's model was {first_of(before, 3)} at an earlier point, and is "
                    f"{first_of(now, 3)}. Serve the earlier one and run this again, or choose "
                    "another output.dir."
                )
        return now

    @property
    def tokenizer(self) -> Tokenizer:
        return self.resources.keep("tokenizer", self._tokenizer_keys, self._load_tokenizer)

    @property
    def tokenizer_if_loaded(self) -> Tokenizer | None:
        return self.tokenizer if self.resources.has("tokenizer", self._tokenizer_keys) else None

    @cached_property
    def datasets(self) -> list[Dataset]:
        scenario = self.scenario
        keys = (
            replace(scenario.dataset, salt=None),
            _seed_of_datasets(scenario),
            scenario.target.api,
        )
        counts = any(source.source for source in scenario.dataset.sources.values())
        limits = (
            scenario.target.max_context,
            scenario.serve,
            counts and (scenario.load.requests, scenario.load.warmup),
        )
        datasets = self.resources.keep(
            "datasets", (keys, self._tokenizer_keys, limits), self._load_datasets
        )
        # A study reads a file again for each new seed, and all its points must get the same one.
        digests = self.resources.keep("digests", None, dict[str, str | None])
        for each in (each for each in datasets if each.source.path):
            read_as = repr((scenario.target.api, each.name, keys[0]))
            if digests.setdefault(read_as, each.digest) != each.digest:
                raise InputError(
                    f"the content of {shown_name(each.source)} has changed since an earlier point. "
                    "Undo that and run this again, or choose another output.dir."
                )
        return datasets

    @cached_property
    def _contexts(self) -> list[int | None]:
        """Of each dataset's model."""
        keys = self.scenario.target
        if not keys.check or self._offline or keys.max_context:
            return [keys.max_context] * len(self.scenario.dataset.sources)
        return list(map(cache(partial(context_length, self.replicas)), self.models))

    def _resolved(self, urls: list[str], key: str | None = None) -> Target:
        target = resolve_target(self.scenario, urls, key)
        return with_keys_asked_for(target, self.scenario.target.model)

    def _load_datasets(self) -> list[Dataset]:
        """Files are checked before a server is started, and read again if they may not fit it."""
        load = partial(
            load_datasets, self.scenario, lambda: self.tokenizer, template=self._template
        )
        if self.scenario.target.urls or self._offline:
            return load(self._contexts)
        datasets = load([self.scenario.target.max_context] * len(self.scenario.dataset.sources))
        pairs = zip(datasets, self._contexts, strict=True)
        fit = all(each.sessions.longest <= (context or math.inf) for each, context in pairs)
        return datasets if fit else load(self._contexts)

    def _template(self, dataset: str) -> Template | None:
        if self._offline:
            return Template()
        if not self.scenario.target.check:
            return None
        model = self.models[list(self.scenario.dataset.sources).index(dataset)]
        return measure_template(self.target, model)

    def _load_tokenizer(self) -> Tokenizer:
        def from_server() -> Tokenizer | None:
            return NONE if self._offline else server_tokenizer(self.replicas, self.model)

        keys, warnings = self.scenario.tokenizer, list[str]()
        name = keys.name or self.scenario.serve.model or self.model
        loaded = load_tokenizer(keys, name, from_server, warnings)
        if not self.scenario.predicts:  # a twin counts by itself
            say(f"Tokenizer: {loaded}.")
        return replace(loaded, warnings=tuple(warnings))
