"""vLLM's benchmark flags as a scenario, and our messages in terms of those flags."""

import math
import re
from argparse import Namespace
from itertools import pairwise

import numpy as np

from orchestrator.compat.vllm_datasets import dataset_of, name_of
from orchestrator.compat.vllm_flags import APIS, SAMPLING, TOKENIZER_MODES, pairs
from orchestrator.console import say
from orchestrator.errors import InputError
from orchestrator.scenario.keys import Settings

_USUAL_ROUTE = re.compile(
    r"(completions|responses|embeddings|generate_stream|rerank|transcriptions)/?$"
)
_RAMP_STAGES = 10
_WITHOUT_EFFECT = {
    "request_id_prefix": "our request ids begin with the run's id",
    "plot_timeline": "the run's report.html has the timeline",
    "plot_dataset_stats": "the run's report.html has the lengths",
}
_FLAGS = {
    "load.rate": "--request-rate",
    "load.requests": "--num-prompts",
    "load.concurrency": "--max-concurrency",
    "load.burstiness": "--burstiness",
    "target.url": "--base-url",
    "target.model": "--model",
    "target.headers": "--header",
    "target.ignore_eos": "--ignore-eos",
    "target.insecure=true": "--insecure",
    "target.api=chat": "--backend openai-chat",
    "target.api": "--backend",
    "tokenizer.name": "--tokenizer",
    "tokenizer.trust_remote_code=true": "--trust-remote-code",
    "dataset.path": "--dataset-path",
    "dataset.subset": "--hf-subset",
    "dataset.split": "--hf-split",
    "dataset.block_tokens": "--timed-trace-chunk-hash-size",
    "dataset.images.sizes": "--random-mm-bucket-config",
    "dataset.documents": "--random-batch-size",
    "dataset.prefixes": "--prefix-repetition-num-prefixes",
    "telemetry.profile": "--profile",
}


def translate(flags: Namespace) -> Settings:
    name, dataset = name_of(flags), dataset_of(flags)
    for flag, instead in _WITHOUT_EFFECT.items():
        if getattr(flags, flag):
            say(f"--{flag.replace('_', '-')} changes nothing here: {instead}.")
    if flags.lora_modules:
        kinds = dataset.get("mix") or {"": {}}
        each = ((module, kind, own) for module in flags.lora_modules for kind, own in kinds.items())
        dataset["mix"] = {
            f"{module} {kind}".strip(): own | {"model": module} for module, kind, own in each
        }
    tokenizer = {
        "name": flags.tokenizer or flags.model,
        "mode": "none"
        if flags.skip_tokenizer_init
        else TOKENIZER_MODES.get(flags.tokenizer_mode, "auto"),
        "trust_remote_code": flags.trust_remote_code or None,
    }
    output = {"text": flags.save_detailed or None, "labels": pairs(flags.metadata, "--metadata")}
    sections = {"target": _target(flags, name), "tokenizer": tokenizer, "dataset": dataset}
    sections |= {"load": _load(flags, name), "output": output}
    sections["telemetry"] = {"profile": flags.profile or None}
    if "max_rows" in dataset:  # --no-oversample sends each row once
        sections["load"]["requests"] = None
    return _pruned({name: _pruned(keys) for name, keys in sections.items()} | {"seed": flags.seed})


def in_their_words(message: str, flags: Namespace, overrides: list[str]) -> str:
    """The message, with vLLM's flag in place of each scenario key that came from one."""
    name = name_of(flags).partition("-")[0].replace("_", "-")
    known = _FLAGS | {
        f"target.extra_body.{field}": f"--{field.replace('_', '-')}"
        for field in SAMPLING
        if getattr(flags, field) is not None
    }
    for kind in ("input", "output", "prefix"):
        general = getattr(flags, f"{kind}_len", None)
        known[f"dataset.{kind}_tokens"] = f"--{kind}-len" if general else f"--{name}-{kind}-len"
    known |= {"target.extra_body.": "--extra-body's "}
    ours = {override.partition("=")[0] for override in overrides}
    for key, flag in known.items():
        if key not in ours:
            message = message.replace(f"{key}=", f"{flag} ").replace(key, flag)
    return message


def _target(flags: Namespace, dataset: str) -> Settings:
    if flags.endpoint and not _USUAL_ROUTE.search(flags.endpoint):
        raise InputError(
            f"we cannot honour --endpoint {flags.endpoint}: it is not the route of an API that we know."
        )
    if not isinstance(flags.extra_body, dict | None):
        raise InputError("--extra-body must be a JSON object.")
    api, host = APIS[flags.backend], f"[{flags.host}]" if ":" in flags.host else flags.host
    fields = {name: getattr(flags, name) for name in SAMPLING}
    fields["logprobs"] = fields["logprobs"] if api == "completions" else None
    fields["chat_template_kwargs"] = flags.chat_template_kwargs if api == "chat" else None
    body = {name: value for name, value in fields.items() if value is not None}
    if body and api == "tgi":
        body = {"parameters": body}
    always: dict[str, Settings] = {"completions": {"repetition_penalty": 1.0}}
    always["transcription"] = {"language": "en", "stream_continuous_usage_stats": True}
    always |= {api: {"truncate_prompt_tokens": -1} for api in ("embeddings", "rerank")}
    # vLLM turns ignore_eos on for these. We leave it to our default, which a server may refuse.
    unasked = None if dataset in ("random", "random-mm", "timed_trace") else False
    base = flags.base_url or f"http://{host}:{flags.port}"
    return {
        "url": base.rstrip("/") + (flags.endpoint or ""),
        "api": api,
        "model": flags.served_model_name or flags.model,
        "headers": pairs(flags.header, "--header"),
        "session_header": [],
        "length_field": "max_completion_tokens" if api == "chat" else None,
        "extra_body": always.get(api, {}) | body | (flags.extra_body or {}),
        "ignore_eos": (flags.ignore_eos and api in ("chat", "completions", "responses")) or unasked,
        "insecure": flags.insecure or None,
    }


def _requests(flags: Namespace) -> int | None:
    """To rerank, `--num-prompts` counts the documents."""
    together = flags.random_batch_size if flags.dataset_name == "random-rerank" else 1
    return math.ceil(max(0, flags.num_prompts) / max(1, together)) or None


def _load(flags: Namespace, dataset: str) -> Settings:
    load: Settings = {"requests": _requests(flags), "concurrency": flags.max_concurrency}
    if dataset == "timed_trace" and flags.self_timed is not False:
        if flags.timed_trace_sec_multiplier <= 0:
            raise InputError("--timed-trace-sec-multiplier must be above 0.")
        return load | {"speedup": 1 / flags.timed_trace_sec_multiplier}
    if flags.self_timed:
        raise InputError("--self-timed is for --dataset-name timed_trace.")
    if flags.request_rate == math.inf and not flags.ramp_up_strategy:
        if not (streams := flags.max_concurrency or load["requests"]):
            raise InputError("--num-prompts below 1 needs --max-concurrency or --request-rate.")
        return load | {"concurrency": streams}
    load |= {"stages": _ramp(flags)} if flags.ramp_up_strategy else {"rate": flags.request_rate}
    if flags.burstiness == math.inf:
        return load | {"arrivals": "constant"}
    return load | {"burstiness": None if flags.burstiness == 1 else flags.burstiness}


def _ramp(flags: Namespace) -> list[Settings]:
    """vLLM's rate follows the request's index. Each stage takes as long as its requests would there."""
    first, last, count = flags.ramp_up_start_rps, flags.ramp_up_end_rps, _requests(flags) or 0
    if (
        not (first and last and 0 < first <= last)
        or flags.request_rate != math.inf
        or not 0 < count <= 10**7
    ):
        raise InputError(
            "--ramp-up-strategy needs --num-prompts, --ramp-up-start-rps above 0 and --ramp-up-end-rps "
            "no lower, and takes no --request-rate."
        )
    rates = (np.linspace if flags.ramp_up_strategy == "linear" else np.geomspace)(
        first, last, count
    )
    bounds = np.unique(np.linspace(0, count, _RAMP_STAGES + 1).round().astype(int)).tolist()
    spans_s = [
        (end - start, float((1 / rates[start:end]).sum())) for start, end in pairwise(bounds)
    ]
    stages = [{"rate": requests / seconds, "duration": seconds} for requests, seconds in spans_s]
    spare = 10 + 6 * math.sqrt(count)  # requests' worth of time, so that all are sent
    stages[-1]["duration"] += spare / stages[-1]["rate"]
    return stages


def _pruned(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value is not None and value != {}}
