"""The real run that would confirm a predicted one."""

import shlex
from dataclasses import replace

from orchestrator.console import counted
from orchestrator.scenario.arguments import arguments_of
from orchestrator.scenario.schema import Output, Router, Scenario, TargetKeys, TwinKeys
from orchestrator.store.twin import Confirmation, Twin

_CHANGES = {
    "max_streams": "a batch limit of {:,}",
    "batch_tokens": "a token budget of {:,}",
    "kv_tokens": "a KV cache of {:,} tokens",
    "cache_tokens": "a prefix cache of {:,} tokens",
}
_REAL_ROUTINGS = {"round_robin": "round_robin", "session": "consistent_hash"}
_REAL_ROUTINGS |= {"least_busy": "power_of_two", "prefix": "cache_aware"}


def changes_in(keys: TwinKeys) -> list[str]:
    """How each replica differs from the server that was calibrated."""
    given = {name: getattr(keys, name) for name in _CHANGES}
    return [_CHANGES[name].format(value) for name, value in given.items() if value is not None]


def deployment_words(keys: TwinKeys) -> str:
    changes = " and ".join(changes_in(keys))
    if keys.replicas == 1:
        return "the server that was calibrated" + f", with {changes}" * bool(changes)
    fleet = f"{counted(keys.replicas, 'replica')} behind a router ({keys.routing})"
    return fleet + f", each with {changes}" * bool(changes)


def confirmation(scenario: Scenario, twin: Twin) -> Confirmation:
    keys, calibrated, usual = scenario.twin, twin.scenario, Scenario()
    own = {
        name: value
        for name, value in vars(scenario.target).items()
        if value != getattr(TargetKeys(), name)
    }
    target, serve = replace(calibrated.target, **own), calibrated.serve
    if keys.replicas > 1 and serve.engine:
        router = Router(policy=_REAL_ROUTINGS[keys.routing])
        serve = replace(serve, replicas=keys.replicas, router=router)
    if changes_in(keys) or (keys.replicas > 1 and not serve.engine):
        target, serve = replace(target, url="URL"), usual.serve
    real = Scenario(
        target=target,
        tokenizer=scenario.tokenizer
        if scenario.tokenizer != usual.tokenizer
        else calibrated.tokenizer,
        dataset=scenario.dataset,
        load=scenario.load,
        slo=scenario.slo,
        serve=serve,
        events=scenario.events,
        output=Output(labels=scenario.output.labels),
        seed=scenario.seed,
    )
    return Confirmation(
        shlex.join(["tokenstorm", "run", *arguments_of(real)]), deployment_words(keys)
    )
