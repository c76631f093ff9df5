"""Resolves a scenario's target, model, tokenizer and datasets.

Each is resolved once, and only if needed. A file of plain prompts loads no tokenizer, and is checked
before any server starts.
"""

import math
from dataclasses import replace
from functools import cached_property, partial

from orchestrator.console import first_of, say
from orchestrator.deployment.models import (
    Listing,
    default_model,
    weights_of,
)
from orchestrator.deployment.servers import Servers
from orchestrator.deployment.template import measure_template
from orchestrator.errors import InputError
from orchestrator.plan.datasets import Dataset, load_datasets
from orchestrator.prompts.template import Template
from orchestrator.prompts.tokenizer import NONE, Tokenizer, load_tokenizer, server_tokenizer
from orchestrator.readers.files.origins import shown_name
from orchestrator.run.resources import Resources
from orchestrator.run.site import Site
from orchestrator.run.workload_fit import context_of
from orchestrator.scenario.schema import Audio, Images, Scenario
from orchestrator.scenario.tenants import is_elsewhere, named_models, targets_of
from workers.dialects import DIALECTS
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
        self._read: list[Dataset] | None = None  # as far as they have been
        target, self._keys = scenario.target, list(targets_of(scenario).values())
        self._tokenizer_keys = scenario.tokenizer, target.model, target.url, scenario.serve.model
        if (known := self.tokenizer_if_loaded) and known.mode == "server" and scenario.serve.engine:
            resources.forget("tokenizer", "datasets")  # the tokenizing server may be restarted

    @cached_property
    def sites(self) -> list[Site]:
        """Of each dataset."""
        made: dict[str, Site] = {}
        return [
            made.setdefault(
                repr(keys), Site(self.scenario, keys, self.resources, self._start_servers)
            )
            for keys in self._keys
        ]

    @cached_property
    def main(self) -> int:
        """The dataset whose server stands for them all: our own if any is, and one that talks."""
        tenants = self.scenario.dataset.mix.values()
        ranks = [
            (is_elsewhere(self.scenario, tenant), not DIALECTS[keys.api].talks)
            for tenant, keys in zip(tenants, self._keys, strict=False)
        ]
        return ranks.index(min(ranks)) if ranks else 0

    @property
    def target(self) -> Target:
        return self.sites[self.main].target

    @property
    def replicas(self) -> Target:
        return self.sites[self.main].replicas

    @property
    def listings(self) -> list[Listing]:
        return self.sites[self.main].listings

    @cached_property
    def models(self) -> list[str | None]:
        """Of each dataset."""
        named, started = named_models(self.scenario), self.scenario.serve.model
        if self._offline:
            return named
        return [
            name or default_model(site.listings[0], started if site.is_ours else None)
            for name, site in zip(named, self.sites, strict=True)
        ]

    @property
    def model(self) -> str | None:
        return self.scenario.target.model or self.models[self.main]

    @cached_property
    def weights(self) -> list[str | None]:
        """What answers to each of `models`. Between the points of a study, that may not change."""
        scenario, listings = self.scenario, (site.listings for site in self.sites)
        now = list(map(weights_of, listings, self.models))
        if all(now) and not scenario.serve.engine:
            keys = [each.urls for each in self._keys], named_models(scenario)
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
        datasets = self._read = self.resources.keep(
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
        return [
            stated
            if not keys.check or self._offline or keys.max_context
            else self.sites[which].context_of(self.models[which]) or stated
            for which, (keys, stated) in enumerate(
                zip(self._keys, self._stated_contexts, strict=True)
            )
        ]

    @property
    def _stated_contexts(self) -> list[int | None]:
        """By the scenario, or by the flags of our own servers."""
        flagged = context_of(self.scenario.serve)
        return [keys.max_context or (None if keys.urls else flagged) for keys in self._keys]

    def _load_datasets(self) -> list[Dataset]:
        """Files are checked before a server is started, and read again if they may not fit it."""
        load = partial(
            load_datasets, self.scenario, lambda: self.tokenizer, template=self._template
        )
        if all(keys.urls for keys in self._keys) or self._offline:
            return load(self._contexts)
        datasets = self._read = load(self._stated_contexts)
        pairs = zip(datasets, self._contexts, strict=True)
        fit = all(each.sessions.longest <= (context or math.inf) for each, context in pairs)
        return datasets if fit else load(self._contexts)

    def _start_servers(self) -> Servers:
        return self.resources.start_servers(self.scenario, self._read)

    def _template(self, dataset: str) -> Template | None:
        if self._offline:
            return Template()
        if not self.scenario.target.check:
            return None
        which = list(self.scenario.dataset.sources).index(dataset)
        return measure_template(self.sites[which].target, self.models[which])

    def _load_tokenizer(self) -> Tokenizer:
        def from_server() -> Tokenizer | None:
            return NONE if self._offline else server_tokenizer(self.replicas, self.model)

        keys, warnings = self.scenario.tokenizer, list[str]()
        name = keys.name or self.scenario.serve.model or self.model
        loaded = load_tokenizer(keys, name, from_server, warnings)
        if not self.scenario.predicts:  # a twin counts by itself
            say(f"Tokenizer: {loaded}.")
        return replace(loaded, warnings=tuple(warnings))
