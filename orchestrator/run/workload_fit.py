"""Whether the servers that we are about to start will take the workload, going by their flags."""

from collections.abc import Iterator
from contextlib import suppress

from orchestrator.console import percent
from orchestrator.deployment.engines import stated_context
from orchestrator.errors import InputError
from orchestrator.findings import Finding
from orchestrator.plan.datasets import Dataset, load_datasets
from orchestrator.prompts.tokenizer import NONE
from orchestrator.scenario.flags import flags_in, pools_of
from orchestrator.scenario.schema import Scenario, Serve, TargetKeys
from orchestrator.scenario.tenants import key_of, targets_of
from workers.dialects import DIALECTS
from workers.model.session import Step, content_parts

_SAMPLE = 200
_LEAST_TEMPLATE_TOKENS = 3
_TOO_MANY = 0.01  # of the requests
# vLLM reads these models' tool calls with no flags.
_OWN_TOOL_FORMATS = ("gpt-oss", "mistral", "mixtral", "ministral", "devstral", "magistral")
_DROPPED_BY_SGLANGS_ROUTER = {"responses": ("ignore_eos",), "chat": ("priority", "cache_salt")}


def context_of(serve: Serve) -> int | None:
    return min(filter(None, map(stated_context, pools_of(serve))), default=None)


def workload_problems(scenario: Scenario, datasets: list[Dataset] | None = None) -> list[str]:
    """Without `datasets`, it reads them with no tokenizer, and so needs no server."""
    serve, problems = scenario.serve, list[str]()
    if not serve.check or not (
        context_of(serve) or serve.router_kind == "sglang" or _lacks_parser(serve)
    ):
        return problems
    with suppress(InputError):  # which the real reading reports
        contexts: list[int | None] = [None] * len(scenario.dataset.sources)
        datasets = datasets or load_datasets(scenario, lambda: NONE, contexts)
        for dataset, keys in zip(datasets, targets_of(scenario).values(), strict=True):
            problems += [] if keys.urls else _problems(serve, dataset, keys)
    return list(dict.fromkeys(problems))


def router_warnings(scenario: Scenario, datasets: list[Dataset]) -> Iterator[Finding]:
    for dataset, keys in zip(datasets, targets_of(scenario).values(), strict=True):
        if scenario.serve.router_kind != "sglang" or keys.urls:
            continue
        sent = {name for session in _sessions(dataset) for s in session for name in s.body or {}}
        sent |= keys.extra_body.keys()
        if keys.ignore_eos or (keys.ignore_eos is None and dataset.sessions.has_lengths):
            sent.add("ignore_eos")
        for name in sent.intersection(_DROPPED_BY_SGLANGS_ROUTER.get(keys.api, ())):
            yield Finding(
                "router_drops_field",
                f"SGLang's router drops {name} on the {keys.api} API, so the engines will not get it.",
                "Remove serve.router, to send to the replicas directly.",
            )


def _sessions(dataset: Dataset) -> list[list[Step]]:
    count = 20 if dataset.source.kind == "agent" else _SAMPLE
    return [
        dataset.sessions.session(n, None) for n in range(min(dataset.sessions.rows or count, count))
    ]


def _problems(serve: Serve, dataset: Dataset, keys: TargetKeys) -> Iterator[str]:
    key, sessions = key_of(dataset.name or ""), _sessions(dataset)
    steps = [step for session in sessions for step in session]
    # A file's long rows are left to dataset.too_long, and agents keep within the context.
    is_planned = dataset.source.generated and dataset.source.kind != "agent" and dataset.talks
    is_cut = "truncate_prompt_tokens" in keys.extra_body or dataset.source.too_long == "send"
    is_cut |= any("--allow-auto-truncate" in flags_in(pool.args) for pool in pools_of(serve))
    if (context := context_of(serve)) and is_planned and not is_cut:
        template = _LEAST_TEMPLATE_TOKENS * ("messages" in DIALECTS[keys.api].takes)
        lengths = [template + tokens for session in sessions for tokens in _lengths(session)]
        if (share := sum(each > context for each in lengths) / len(lengths)) > _TOO_MANY:
            yield (
                f"{percent(round(share, 2))} of the requests of {key} are longer than the {context:,} "
                f"tokens that the engine's flags allow: up to {max(lengths):,}, with the answer"
                f"{' and the least chat template' * bool(template)}. Raise that limit, or lower "
                f"{key}.input_tokens."
            )
    bodies = [(step.body or {}) | keys.extra_body for step in steps]
    choices = {str(body.get("tool_choice") or "auto") for body in bodies if body.get("tools")}
    if keys.api == "chat" and choices - {"none"} and _lacks_parser(serve):
        yield (
            f"{key} has tools, which vLLM refuses unless it can parse their calls. Add "
            "serve.flags.enable-auto-tool-choice=true, and serve.flags.tool-call-parser with the "
            "model's parser (hermes for Qwen)."
        )
    if serve.router_kind == "sglang":
        if keys.api == "messages":
            yield "SGLang's router has no /v1/messages. Use target.api=chat, or remove serve.router."
        parts = (p for s in steps for m in s.messages() for p in content_parts(m.get("content")))
        has_audio = any(isinstance(p, dict) and p.get("type") == "input_audio" for p in parts)
        if keys.api == "chat" and (
            has_audio or dataset.source.audio.count or dataset.source.audio.seconds
        ):
            yield f"SGLang's router refuses the audio in {key}. Remove that, or serve.router."


def _lengths(session: list[Step]) -> list[int]:
    """Of each step's prompt and answer, with its history."""
    lengths: list[int] = []
    for step in session:
        before = 0 if step.continues is None else lengths[step.continues]
        lengths.append(before + (step.input_tokens or 0) + (step.output_tokens or 0))
    return lengths


def _lacks_parser(serve: Serve) -> bool:
    for pool in pools_of(serve) if serve.engine == "vllm" else ():
        about = " ".join([serve.model or "", *pool.args]).lower()
        given = flags_in(pool.args).keys()
        if not given >= {"--enable-auto-tool-choice", "--tool-call-parser"}:
            return not any(name in about for name in _OWN_TOOL_FORMATS)
    return False
