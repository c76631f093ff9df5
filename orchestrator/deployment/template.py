"""Measures the target's chat template, by what it counts for messages of one token each."""

from time import monotonic_ns

from msgspec.structs import replace

from orchestrator.console import waiting
from orchestrator.deployment.probe import SHORT_TOKENS, send_one
from orchestrator.prompts.template import Template
from workers.dialects.query import Query
from workers.model.target import Target
from workers.transport.fetch import run_async


@waiting("Measuring the target's chat template")
def measure_template(target: Target, model: str | None) -> Template | None:
    """None if the target does not say how long a prompt is."""
    target = replace(target, n=1, ignore_eos=False, min_tokens=False, stream=False)
    for length_field in dict.fromkeys((target.length_field, "max_completion_tokens")):
        target = replace(target, length_field=length_field)
        if (prompt := _added(target, model, "user")) is not None:
            chat = _added(target, model, "user", "assistant", "user")
            with_system = _added(target, model, "system", "user")
            return None if chat is None else Template(prompt, with_system, max(0, chat - prompt))
    return None


def _added(target: Target, model: str | None, *roles: str) -> int | None:
    query = Query(model, [{"role": role, "content": "the"} for role in roles], SHORT_TOKENS)
    name = f"template-probe-{monotonic_ns()}"
    counted = run_async(send_one(target, target.endpoints[0], query, name)).decoder.reply
    return max(0, counted.input_tokens - len(roles)) if counted.input_tokens else None
