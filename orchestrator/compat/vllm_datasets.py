"""Translates vLLM's dataset flags to `dataset.*`. Like vLLM, it ignores other datasets' flags."""

import ast
import math
import os
from argparse import Namespace
from typing import Any

from orchestrator.compat.vllm_flags import APIS
from orchestrator.console import one_line, say
from orchestrator.errors import InputError
from orchestrator.scenario.keys import Settings

_BUCKETS = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}"
_TEMPLATED = ("mt-bench", "instructcoder", "edit_5k_char", "gsm8k", "openai_humaneval")
_ONLY_THE_PROMPT = dict.fromkeys(("context", "system", "timestamp"), "none")
_SOUNDS = ("librispeech_asr",)


def name_of(flags: Namespace) -> str:
    return str(
        flags.dataset_name or ("sharegpt" if flags.dataset or flags.dataset_path else "random")
    )


def dataset_of(flags: Namespace) -> Settings:
    name, path = name_of(flags), flags.dataset_path or flags.dataset
    if name.startswith("random"):
        return _random(flags, name)
    if name == "sonnet":
        return {
            "kind": "sonnet",
            "path": path,
            "input_tokens": flags.input_len or flags.sonnet_input_len,
            "output_tokens": flags.output_len or flags.sonnet_output_len,
            "prefix_tokens": flags.sonnet_prefix_len,
        }
    if name == "prefix_repetition":
        return {
            "input_tokens": flags.prefix_repetition_prefix_len + flags.prefix_repetition_suffix_len,
            "output_tokens": flags.output_len or flags.prefix_repetition_output_len,
            "prefix_tokens": flags.prefix_repetition_prefix_len,
            "prefixes": flags.prefix_repetition_num_prefixes,
        }
    if path is None:
        raise InputError(f"--dataset-name {name} needs --dataset-path.")
    common = {"path": path, "shuffle": not flags.disable_shuffle, "too_long": "send"}
    common |= (
        {"max_rows": flags.num_prompts} if flags.no_oversample and flags.num_prompts > 0 else {}
    )
    return common | _from_file(flags, name, path)


def _from_file(flags: Namespace, name: str, path: str) -> Settings:
    alone = {"session": "none"}  # vLLM sends each row by itself
    if name == "sharegpt":
        fixed = flags.output_len or flags.sharegpt_output_len
        bounds = {"min_input_tokens": 4, "max_input_tokens": 1024}
        bounds |= {} if fixed else {"min_output_tokens": 4, "max_total_tokens": 2048}
        return {"turns": 1, "output_tokens": fixed, "filter": bounds}
    if name == "hf":
        return _from_hub(flags, path)
    if name == "burstgpt":
        return {"fields": alone, "filter": {"where": {"Model": "GPT-4"}}}
    if name == "timed_trace":
        labels = {"timestamp": "timestamp", "hash_ids": "hash_ids"}
        labels |= {"input_tokens": "input_length", "output_tokens": "output_length"}
        given = {
            field: getattr(flags, f"timed_trace_label_{label}") for field, label in labels.items()
        }
        fields = alone | {field: name for field, name in given.items() if name}
        return {
            "block_tokens": flags.timed_trace_chunk_hash_size,
            "time_unit": "s",
            "fields": fields,
        }
    alone |= _ONLY_THE_PROMPT
    length, dataset = flags.custom_output_len, dict[str, Any](fields=alone)
    if name in ("spec_bench", "speed_bench"):
        length, category = getattr(flags, f"{name}_output_len"), getattr(flags, f"{name}_category")
        dataset["fields"] = alone | {
            "prompt": "turns.0" if name == "spec_bench" else "messages.0.content"
        }
        dataset["filter"] = {"where": {"category": category}} if category else {}
    if name == "speed_bench" and os.path.isdir(path):
        dataset["path"] = f"{path}/{flags.speed_bench_dataset_subset or 'qualitative'}.jsonl"
    length = flags.output_len or length
    return dataset | {
        "output_tokens": None if length == -1 else length,
        "template": _template(flags),
    }


def _from_hub(flags: Namespace, path: str) -> Settings:
    known = (flags.hf_name or path).lower()
    if "edit_" in known and (flags.blazedit_min_distance, flags.blazedit_max_distance) != (0, 1):
        raise InputError(
            "we cannot honour --blazedit-min-distance or --blazedit-max-distance; filter the rows first."
        )
    if known.endswith(_SOUNDS) and (
        flags.asr_min_audio_len_sec or flags.asr_max_audio_len_sec < math.inf
    ):
        raise InputError(
            "we cannot honour --asr-min-audio-len-sec or --asr-max-audio-len-sec; filter the rows first."
        )
    if "berkeley-function-calling" in known:
        raise InputError(
            "we cannot honour --bfcl-categories; give one of its files as --dataset-path, with custom."
        )
    where: Settings = {
        "path": f"hf://datasets/{path}",
        "subset": flags.hf_subset,
        "split": flags.hf_split,
    }
    template = _template(flags) if known.endswith(_TEMPLATED) else None
    dataset = {
        "output_tokens": flags.output_len or flags.hf_output_len,
        "template": template,
        "turns": 1,
    }
    return dataset | ({} if os.path.exists(path) else where)


def _template(flags: Namespace) -> str | None:
    """For an API with no roles, vLLM wraps these prompts in the model's chat template itself."""
    if (
        APIS[flags.backend] not in ("completions", "tgi")
        or flags.skip_chat_template
        or flags.skip_tokenizer_init
    ):
        return None
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    name, options = flags.tokenizer or flags.model, flags.chat_template_kwargs or {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=flags.trust_remote_code)
        asked = [{"role": "user", "content": "{prompt}"}]
        return str(
            tokenizer.apply_chat_template(
                asked, tokenize=False, add_generation_prompt=True, **options
            )
        )
    except Exception as error:  # tokenizer libraries raise errors of every kind
        reason = (
            one_line(str(error).partition("\n")[0])
            if name
            else "no --tokenizer or --model is given"
        )
        raise InputError(
            f"cannot apply the chat template: {reason}. Use --backend openai-chat, where the server "
            "applies it, or add --skip-chat-template."
        ) from None


def _random(flags: Namespace, name: str) -> Settings:
    prefix, ratio = flags.random_prefix_len, flags.random_range_ratio
    ratios = ratio if isinstance(ratio, dict) else {"input": ratio, "output": ratio}
    inputs = flags.input_len or flags.random_input_len
    outputs = flags.output_len or flags.random_output_len
    if name == "random-rerank":  # the length is that of a query and a document together
        if flags.no_reranker:
            raise InputError("we cannot honour --no-reranker; use --backend openai-embeddings.")
        query = max(1, inputs // 2 - 1)
        each = _range(flags, max(query, inputs - query - 1), ratios.get("input"), 0)
        return {"prefix_tokens": query, "input_tokens": each, "documents": flags.random_batch_size}
    if name == "random" and flags.random_batch_size > 1:
        raise InputError("we cannot honour --random-batch-size above 1: a request has one prompt.")
    return {
        "input_tokens": _range(flags, inputs, ratios.get("input"), prefix),
        "output_tokens": _range(flags, outputs, ratios.get("output"), 0),
        "prefix_tokens": prefix or None,
    } | (_images(flags) if name == "random-mm" else {})


def _images(flags: Namespace) -> Settings:
    try:
        buckets = ast.literal_eval(flags.random_mm_bucket_config or _BUCKETS)
        shapes = {
            ast.literal_eval(k) if isinstance(k, str) else k: w for k, w in buckets.items() if w > 0
        }
        limits = {"image": 255, "video": 1} | ast.literal_eval(
            flags.random_mm_limit_mm_per_prompt or "{}"
        )
        sizes = {
            f"{width}x{height}": w for (height, width, frames), w in shapes.items() if frames == 1
        }
    except (ValueError, SyntaxError, TypeError, AttributeError):
        raise InputError(
            f"--random-mm-bucket-config is like '{_BUCKETS}', and --random-mm-limit-mm-per-prompt like "
            """'{"image": 3}'."""
        ) from None
    if len(sizes) < len(shapes) and (limits["video"] or not sizes):
        raise InputError(
            "we cannot honour a video in --random-mm-bucket-config; keep those of 1 frame."
        )
    base, ratio = flags.random_mm_base_items_per_request, flags.random_mm_num_mm_items_range_ratio
    most = min(limits["image"], math.ceil(base * (1 + ratio)))
    counts = range(min(most, max(0, math.floor(base * (1 - ratio)))), most + 1)
    mix = {f"{count}-images": {"images": {"count": count, "sizes": sizes}} for count in counts}
    return {"mix": mix} if len(mix) > 1 else next(iter(mix.values()))


def _range(flags: Namespace, length: int, ratio: Any, prefix: int) -> int | dict[str, int]:
    """vLLM once drew from [ratio * length, length], and now from length * (1 ± ratio)."""
    if ratio is not None and not (isinstance(ratio, int | float) and 0 <= ratio <= 1):
        raise InputError("--random-range-ratio must be from 0 to 1.")
    # A ratio of 1 can only be the old way to say "fixed".
    if ratio in (None, 1) or (ratio == 0 and not flags.old_range_ratio):
        return length + prefix
    least, most = int(length * ratio), length
    if not flags.old_range_ratio:
        least, most = math.floor(length * (1 - ratio)), math.ceil(length * (1 + ratio))
        told = f"--random-range-ratio {ratio} gives {least} to {most} tokens"
        say(f"{told}; --old-range-ratio has vLLM 0.6's meaning.")
    return {"min": max(1, least) + prefix, "max": most + prefix}
