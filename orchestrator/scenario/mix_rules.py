"""Checks the keys that tenants and chains have of their own."""

from orchestrator.console import first_of
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Chain, Scenario, Tenant
from orchestrator.scenario.tenants import (
    flows_of,
    has_only_own_rates,
    is_streamed,
    key_of,
    name_in,
    own_rates,
    target_of,
    targets_of,
)
from workers.dialects import DIALECTS
from workers.model import chain as placeholders


def check_mix(scenario: Scenario) -> None:
    keys = scenario.dataset
    for name, chain in keys.chains.items():
        _check_chain(scenario, name, chain)
    for name, tenant in keys.mix.items():
        _check_tenant(scenario, name, tenant)
    _check_rates(scenario)
    if not any(map(is_streamed, targets_of(scenario).values())):
        for limit in scenario.slo.limits.keys() - {"e2e_ms"}:
            raise InputError(f"slo.{limit} needs a streamed answer; use slo.e2e_ms.")
    named = list(map(name_in, flows_of(scenario)))
    if (raised := scenario.search.tenant) is None:
        return
    if raised not in named:
        choices = f"it is one of {first_of(named, 10)}" if named else "there is no dataset.mix"
        raise InputError(f"search.tenant names no tenant or chain that has arrivals: {choices}.")
    if scenario.search.over != "rate":
        raise InputError("search.tenant raises that tenant's rate; remove search.over.")


def _check_tenant(scenario: Scenario, name: str, tenant: Tenant) -> None:
    key, target = key_of(name), target_of(scenario, name)
    if tenant.slo and not is_streamed(target):
        for limit in tenant.slo.limits.keys() - {"e2e_ms"}:
            raise InputError(f"{key}.slo.{limit} needs a streamed answer; use {key}.slo.e2e_ms.")
    has_urls = any(each.urls for each in scenario.dataset.mix.values())
    if has_urls and not (target.urls or scenario.serve.engine):
        raise InputError(f"{key} has no server; give it a url, or set target.url.")
    if (chain := scenario.dataset.chain_of(name)) is None:
        if tenant.prompt is not None:
            raise InputError(
                f"{key}.prompt is for a step of dataset.chains. To word a file's rows, use {key}.template."
            )
        return
    given = {"rate": tenant.rate, "weight": tenant.weight != 1}
    given["slo.session_ms"] = tenant.slo.session_ms if tenant.slo else None
    for own in filter(given.get, given):
        raise InputError(
            f"{key} is a step of the chain {chain}, so move its {own} to dataset.chains.{chain}.{own}."
        )


def _check_chain(scenario: Scenario, name: str, chain: Chain) -> None:
    keys, key = scenario.dataset, f"dataset.chains.{name}"
    if name in keys.mix:
        raise InputError(f"{key} has the name of an entry of dataset.mix; rename one of them.")
    if len(chain.steps) < 2:
        raise InputError(
            f"{key}.steps must list two or more entries of dataset.mix, like [embed, answer]."
        )
    if chain.slo and chain.slo.limits:
        raise InputError(
            f"{key}.slo takes session_ms and attainment. "
            f"Put {min(chain.slo.limits)} in the slo of a step's entry."
        )
    every = [step for each in keys.chains.values() for step in each.steps]
    for place, step in enumerate(chain.steps):
        if step not in keys.mix:
            raise InputError(
                f"{key}.steps names {step}, which is not in dataset.mix "
                f"({first_of(list(keys.mix), 10) or 'it is empty'})."
            )
        if every.count(step) > 1:
            raise InputError(
                f"{key_of(step)} is a step twice. Each step has its own figures, "
                "so copy the entry under another name."
            )
        _check_prompt(scenario, step, chain.steps[:place])


def _check_prompt(scenario: Scenario, name: str, earlier: list[str]) -> None:
    prompt, key = scenario.dataset.mix[name].prompt or "", f"{key_of(name)}.prompt"
    if prompt and DIALECTS[target_of(scenario, name).api].uploads:
        raise InputError(f"{key}: this API takes a sound, and no text.")
    for step in filter(lambda step: f"{{{step}}}" in prompt, earlier):
        raise InputError(f"{key} has {{{step}}}; write {{{step}.answer}} or {{{step}.prompt}}.")
    for used in set(placeholders.PLACEHOLDER.findall(prompt)) - {placeholders.OWN_PROMPT}:
        step, _, part = used.rpartition(".")
        if step not in earlier:
            told = f"those are {first_of(earlier, 10)}" if earlier else "this is the first"
            raise InputError(
                f"{key} has {{{used}}}, but {step} is no earlier step of its chain: {told}."
            )
        if part == "answer" and "batches" in DIALECTS[target_of(scenario, step).api].takes:
            raise InputError(
                f"{key} has {{{used}}}, but an embedding is no text; use {{{step}.prompt}}."
            )


def _check_rates(scenario: Scenario) -> None:
    load, flows = scenario.load, flows_of(scenario)
    for key in (key for key, each in flows.items() if each.rate and each.weight != 1):
        raise InputError(f"give {key}.rate or {key}.weight, not both.")
    if not (rates := own_rates(scenario)):
        return
    if has_only_own_rates(scenario) and (load.rate or load.stages):
        raise InputError(
            f"load.{'rate' if load.rate else 'stages'} is for tenants with no rate of their own, and "
            f"each has one. Remove it, or set {next(iter(rates))}=null."
        )
    if any(stage.rate is None for stage in load.stages):
        raise InputError(
            f"{next(iter(rates))} is an open loop, so load.stages must have rates too."
        )
