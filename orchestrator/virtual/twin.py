"""What a run needs to know when a twin takes its load."""

from dataclasses import replace

from orchestrator.console import counted
from orchestrator.errors import InputError
from orchestrator.plan.datasets import Dataset
from orchestrator.scenario.schema import Scenario, TargetKeys, TokenizerKeys
from orchestrator.scenario.tenants import goals_of
from orchestrator.store.twin import Twin


def as_heard_by(twin: Twin, scenario: Scenario) -> Scenario:
    """A twin takes chats, asks for no key, and counts their text by itself."""
    given = scenario.target
    if given.model and twin.served and given.model != twin.served:
        raise InputError(
            f"the twin is of the model {twin.served}, and says nothing of {given.model}. Remove "
            "target.model, or calibrate a server with that model."
        )
    if any("max_itl_ms" in goal.limits for goal in goals_of(scenario)) and twin.sends_in_chunks:
        raise InputError(
            f"the twin's server sends about {twin.tokens_a_chunk:g} tokens a chunk, and the twin does "
            "not know the gaps between those. Use slo.tpot_ms in place of slo.max_itl_ms."
        )
    target = TargetKeys(
        api="completions" if given.api == "completions" else "chat",
        model=twin.served,
        stream=given.stream,
        session_header=given.session_header,
        max_context=given.max_context or twin.context_tokens,
        timeouts=given.timeouts,
    )
    tokenizer = scenario.tokenizer if scenario.tokenizer.name else TokenizerKeys(mode="none")
    mix = {
        name: replace(
            each,
            api=None,
            api_key_env=None,
            api_key_command=[],
            headers={},
            extra_body={},
            check=None,
        )
        for name, each in scenario.dataset.mix.items()
    }
    dataset = replace(scenario.dataset, mix=mix, check=None)
    return replace(scenario, target=target, tokenizer=tokenizer, dataset=dataset)


def check_lengths(datasets: list[Dataset]) -> None:
    if unset := sum(dataset.sessions.rows_without_length for dataset in datasets):
        raise InputError(
            f"{counted(unset, 'row')} of the dataset give no length for the answer, and a twin cannot "
            "know where the model would stop. Set dataset.output_tokens, to what a real run shows."
        )
