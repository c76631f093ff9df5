"""vLLM's benchmark flags as a scenario."""

import argparse
import math
import re
from typing import Any

from orchestrator.console import say
from orchestrator.errors import InputError
from orchestrator.peers.vllm_flags import APIS, SAMPLING, TOKENIZER_MODES, pairs
from orchestrator.scenario.read import Settings

_USUAL_ROUTE = re.compile(r"(completions|responses|embeddings|generate_stream)/?$")


def translate(flags: argparse.Namespace) -> Settings:
    name = flags.dataset_name or ("sharegpt" if flags.dataset or flags.dataset_path else "random")
    target, dataset = _target(flags, name), _dataset(flags, name)
    if flags.lora_modules:
        dataset["mix"] = {module: {"model": module} for module in flags.lora_modules}
    tokenizer = {
        # A model's name that only the server knows, like an alias, names no tokenizer.
        "name": flags.tokenizer or (flags.model if "/" in (flags.model or "") else None),
        "mode": "none" if flags.skip_tokenizer_init else TOKENIZER_MODES[flags.tokenizer_mode],
        "trust_remote_code": flags.trust_remote_code or None,
    }
    output = {"text": flags.save_detailed or None, "labels": pairs(flags.metadata, "--metadata")}
    sections = {"target": target, "tokenizer": tokenizer, "dataset": dataset}
    sections |= {"load": _load(flags, name), "output": output}
    return _pruned({name: _pruned(keys) for name, keys in sections.items()} | {"seed": flags.seed})


def _target(flags: argparse.Namespace, dataset: str) -> Settings:
    if flags.endpoint and not _USUAL_ROUTE.search(flags.endpoint):
        raise InputError(
            f"we cannot honour --endpoint {flags.endpoint}: it must end in the API's usual route."
        )
    if not isinstance(flags.extra_body, dict | None):
        raise InputError("--extra-body must be a JSON object.")
    host = f"[{flags.host}]" if ":" in flags.host else flags.host
    fields = {name: getattr(flags, name) for name in (*SAMPLING, "chat_template_kwargs")}
    body = {name: value for name, value in fields.items() if value is not None}
    if body and flags.backend == "tgi":
        body = {"parameters": body}
    # vLLM turns ignore_eos on for these. We leave it to our default, which a server may refuse.
    unasked = None if dataset in ("random", "timed_trace") else False
    return {
        "url": (flags.base_url or f"http://{host}:{flags.port}").rstrip("/")
        + (flags.endpoint or ""),
        "api": APIS[flags.backend],
        "model": flags.served_model_name or flags.model,
        "headers": pairs(flags.header, "--header"),
        "extra_body": body | (flags.extra_body or {}),
        "ignore_eos": flags.ignore_eos or unasked,
        "insecure": flags.insecure or None,
    }


def _load(flags: argparse.Namespace, dataset: str) -> Settings:
    load = {
        "requests": flags.num_prompts if flags.num_prompts > 0 else None,
        "concurrency": flags.max_concurrency,
    }
    if dataset == "timed_trace":  # whose timestamps we read as milliseconds
        if flags.request_rate != math.inf or flags.timed_trace_sec_multiplier <= 0:
            raise InputError("timed_trace takes no --request-rate, and a multiplier above 0.")
        return load | {"speedup": 0.001 / flags.timed_trace_sec_multiplier}
    if flags.request_rate == math.inf:
        if not (streams := flags.max_concurrency or load["requests"]):
            raise InputError(
                "--num-prompts of 0 or less needs --max-concurrency or --request-rate."
            )
        return load | {"concurrency": streams}
    if flags.burstiness == math.inf:
        return load | {"rate": flags.request_rate, "arrivals": "constant"}
    return load | {
        "rate": flags.request_rate,
        "burstiness": None if flags.burstiness == 1 else flags.burstiness,
    }


def _dataset(flags: argparse.Namespace, name: str) -> Settings:
    path = flags.dataset_path or flags.dataset
    if name == "random":
        prefix, ratio = flags.random_prefix_len, flags.random_range_ratio
        ratios = ratio if isinstance(ratio, dict) else {"input": ratio, "output": ratio}
        inputs = flags.input_len or flags.random_input_len
        outputs = flags.output_len or flags.random_output_len
        return {
            "input_tokens": _range(flags, inputs, ratios.get("input"), prefix),
            "output_tokens": _range(flags, outputs, ratios.get("output"), 0),
            "prefix_tokens": prefix or None,
        }
    if name == "sonnet":
        return {
            "kind": "sonnet",
            "path": path,
            "input_tokens": flags.input_len or flags.sonnet_input_len,
            "output_tokens": flags.output_len or flags.sonnet_output_len,
            "prefix_tokens": flags.sonnet_prefix_len,
        }
    if flags.input_len:
        raise InputError(f"we cannot honour --input-len with the {name} dataset; remove it.")
    if name == "prefix_repetition":
        return {
            "input_tokens": flags.prefix_repetition_prefix_len + flags.prefix_repetition_suffix_len,
            "output_tokens": flags.output_len or flags.prefix_repetition_output_len,
            "prefix_tokens": flags.prefix_repetition_prefix_len,
            "prefixes": flags.prefix_repetition_num_prefixes,
        }
    if path is None:
        raise InputError(f"--dataset-name {name} needs --dataset-path.")
    dataset = {
        "path": path,
        "shuffle": not flags.disable_shuffle,
        "output_tokens": flags.output_len,
    }
    if name == "sharegpt":
        fixed = flags.output_len or flags.sharegpt_output_len
        bounds = {"min_input_tokens": 4, "max_input_tokens": 1024}
        bounds |= {} if fixed else {"min_output_tokens": 4, "max_total_tokens": 2048}
        return dataset | {"turns": 1, "output_tokens": fixed, "filter": bounds}
    if name == "custom":
        if APIS[flags.backend] in ("completions", "tgi") and not flags.skip_chat_template:
            raise InputError(
                "we apply no chat template on the client. Use --backend openai-chat, where the "
                "server applies it, or add --skip-chat-template."
            )
        length = flags.output_len or flags.custom_output_len
        return dataset | {"output_tokens": None if length == -1 else length}
    if name == "timed_trace":
        return dataset | {"block_tokens": flags.timed_trace_chunk_hash_size}
    return dataset


def _range(flags: argparse.Namespace, length: int, ratio: Any, prefix: int) -> int | dict[str, int]:
    """vLLM once drew from [ratio * length, length], and now from length * (1 ± ratio)."""
    if ratio is not None and not (isinstance(ratio, int | float) and 0 <= ratio <= 1):
        raise InputError("--random-range-ratio must be from 0 to 1.")
    # A ratio of 1 can only be the old way to say "fixed".
    if ratio in (None, 1) or (ratio == 0 and not flags.old_range_ratio):
        return length + prefix
    least, most = int(length * ratio), length
    if not flags.old_range_ratio:
        least, most = math.floor(length * (1 - ratio)), math.ceil(length * (1 + ratio))
        say(
            f"--random-range-ratio {ratio} gives {least} to {most} tokens; "
            "--old-range-ratio has vLLM 0.6's meaning."
        )
    return {"min": max(1, least) + prefix, "max": most + prefix}


def _pruned(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value is not None and value != {}}
