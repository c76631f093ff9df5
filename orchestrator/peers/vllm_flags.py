"""The command line of `vllm bench serve` and of the older benchmark_serving.py, as a scenario."""

import argparse
import json
import math
import re
from typing import Any, NoReturn

from orchestrator.console import say
from orchestrator.errors import InputError

Settings = dict[str, Any]
_APIS = dict.fromkeys(("vllm", "openai", "sglang", "lmdeploy", "scalellm"), "completions")
_APIS |= {"openai-chat": "chat", "openai-responses": "responses", "tgi": "tgi"}
_APIS |= {"openai-embeddings": "embeddings"}
_DATASETS = [
    "random",
    "sonnet",
    "sharegpt",
    "custom",
    "prefix_repetition",
    "burstgpt",
    "timed_trace",
]
_TOKENIZER_MODES = {"auto": "auto", "hf": "hf", "slow": "hf", "mistral": "mistral"}
_SAMPLING = dict.fromkeys(("temperature", "top_p", "min_p"), float) | {
    "top_k": int,
    "logprobs": int,
}
_SAMPLING |= {f"{kind}_penalty": float for kind in ("frequency", "presence", "repetition")}
_INTEGERS = {
    "port": 8000, "num-prompts": 1000, "max-concurrency": None, "seed": 0, "num-warmups": 0,
    "ready-check-timeout-sec": 0, "input-len": None, "output-len": None, "best-of": 1,
    "random-input-len": 1024, "random-output-len": 128, "random-prefix-len": 0,
    "sonnet-input-len": 550, "sonnet-output-len": 150, "sonnet-prefix-len": 200,
    "sharegpt-output-len": None, "custom-output-len": 256, "timed-trace-chunk-hash-size": 16,
    "prefix-repetition-prefix-len": 256, "prefix-repetition-suffix-len": 256,
    "prefix-repetition-num-prefixes": 10, "prefix-repetition-output-len": 128,
}  # fmt: skip
_TEXTS = (
    "base-url endpoint model served-model-name tokenizer "
    "dataset dataset-path label result-dir result-filename"
)
_SWITCHES = (
    "insecure trust-remote-code skip-tokenizer-init ignore-eos disable-shuffle disable-tqdm "
    "skip-chat-template save-result save-detailed append-result"
)
_OUR_KEY = re.compile(
    r"(seed|(target|tokenizer|dataset|load|slo|cluster|serve|telemetry|output)(\.[\w.-]+)?)="
)
_WAYS_OUT = {"--ramp-up-strategy": "load.stages", "--plot-timeline": "report.html"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. `tokenstorm bench-serve --help` lists what we can honour.")


def _parser() -> _Parser:
    parser = _Parser(
        "tokenstorm bench-serve",
        usage="tokenstorm bench-serve [vLLM's flags] [key=value ...]",
        description=(
            "Takes the flags of `vllm bench serve`, with their meanings; see docs/migrating.md."
        ),
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--print-scenario", action="store_true", help="print the equivalent scenario, and stop")
    add("--old-range-ratio", action="store_true", help="read --random-range-ratio as vLLM 0.6 did")
    add("--backend", choices=_APIS, default="openai")
    add("--dataset-name", choices=_DATASETS)
    add("--tokenizer-mode", choices=_TOKENIZER_MODES, default="auto")
    add("--lora-assignment", choices=["random"])
    add("--host", default="127.0.0.1")
    add("--percentile-metrics", metavar="ttft,tpot,itl,e2el")
    add("--metric-percentiles", default="99", metavar="50,99")
    for name, default in _INTEGERS.items():
        add(f"--{name}", type=int, default=default, metavar="N")
    for name, level in {
        "request-rate": math.inf,
        "burstiness": 1.0,
        "timed-trace-sec-multiplier": 1.0,
    }.items():
        add(f"--{name}", type=float, default=level, metavar="X")
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X")
    for name in ("extra-body", "chat-template-kwargs", "random-range-ratio"):
        add(f"--{name}", type=json.loads, metavar="JSON")
    for name in ("header", "metadata", "goodput", "lora-modules"):
        add(f"--{name}", nargs="*", action="extend", default=[], metavar="ITEM")
    for name in _TEXTS.split():
        add(f"--{name}", metavar="TEXT")
    for name in _SWITCHES.split():
        add(f"--{name}", action="store_true")
    return parser


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """vLLM's flags, and any of our own overrides among them."""
    ours: list[str] = []
    theirs: list[str] = []
    for word in arguments:
        flag, equals, value = word.partition("=")
        in_pairs = next((w for w in reversed(theirs) if w.startswith("--")), "") in (
            "--metadata",
            "--header",
        )
        if _OUR_KEY.match(word) and ("." in flag or not in_pairs):
            ours.append(word)
        else:
            theirs.append(
                flag.replace("_", "-") + equals + value if word.startswith("--") else word
            )
    flags, unknown = _parser().parse_known_args(theirs)
    refused = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    refused += ["--best-of"] * (flags.best_of != 1)
    if refused:
        ways = "".join(
            f" In place of {flag}, see {way}." for flag, way in _WAYS_OUT.items() if flag in refused
        )
        raise InputError(f"we cannot honour {', '.join(refused)}; remove it.{ways}")
    if unknown:
        raise InputError(f"{unknown[0].partition('=')[0]} is neither a flag nor a scenario key.")
    return flags, ours


def pairs(items: list[str], flag: str, between: str = "=") -> dict[str, str]:
    if not all(between in item for item in items):
        raise InputError(f"each item of {flag} must be of the form NAME{between}VALUE.")
    return {
        name.strip(): value.strip()
        for name, _, value in (item.partition(between) for item in items)
    }


def translate(flags: argparse.Namespace) -> Settings:
    host = f"[{flags.host}]" if ":" in flags.host else flags.host
    url = (flags.base_url or f"http://{host}:{flags.port}").rstrip("/") + (flags.endpoint or "")
    if flags.endpoint and not re.search(
        r"(completions|responses|embeddings|generate_stream)/?$", flags.endpoint
    ):
        raise InputError(
            f"we cannot honour --endpoint {flags.endpoint}: it must end in the API's usual route."
        )
    if not isinstance(flags.extra_body, dict | None):
        raise InputError("--extra-body must be a JSON object.")
    body = {
        name: value
        for name in (*_SAMPLING, "chat_template_kwargs")
        if (value := getattr(flags, name)) is not None
    }
    if body and flags.backend == "tgi":
        body = {"parameters": body}
    name = flags.dataset_name or ("sharegpt" if flags.dataset or flags.dataset_path else "random")
    forced = name in ("random", "timed_trace")  # vLLM turns ignore_eos on for these
    dataset = _dataset(flags, name)
    if flags.lora_modules:
        dataset["mix"] = {module: {"model": module} for module in flags.lora_modules}
    # A model's name that only the server knows, like an alias, names no tokenizer.
    tokenizer = flags.tokenizer or (flags.model if "/" in (flags.model or "") else None)
    return _pruned(
        {
            "target": {
                "url": url,
                "api": _APIS[flags.backend],
                "model": flags.served_model_name or flags.model,
                "headers": pairs(flags.header, "--header"),
                "extra_body": body | (flags.extra_body or {}),
                "ignore_eos": True if flags.ignore_eos else None if forced else False,
                "insecure": flags.insecure or None,
            },
            "tokenizer": {
                "name": tokenizer,
                "mode": "none"
                if flags.skip_tokenizer_init
                else _TOKENIZER_MODES[flags.tokenizer_mode],
                "trust_remote_code": flags.trust_remote_code or None,
            },
            "dataset": dataset,
            "load": _load(flags, name),
            "output": {
                "text": flags.save_detailed or None,
                "labels": pairs(flags.metadata, "--metadata"),
            },
            "seed": flags.seed,
        }
    )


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
        return {
            "input_tokens": _range(
                flags, flags.input_len or flags.random_input_len, ratios.get("input"), prefix
            ),
            "output_tokens": _range(
                flags, flags.output_len or flags.random_output_len, ratios.get("output"), 0
            ),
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
        if _APIS[flags.backend] in ("completions", "tgi") and not flags.skip_chat_template:
            raise InputError(
                "we apply no chat template on the client. Use --backend openai-chat, where the "
                "server applies it, or add --skip-chat-template."
            )
        length = flags.output_len or flags.custom_output_len
        return dataset | {"output_tokens": None if length == -1 else length}
    return dataset | (
        {"block_tokens": flags.timed_trace_chunk_hash_size} if name == "timed_trace" else {}
    )


def _range(flags: argparse.Namespace, length: int, ratio: Any, prefix: int) -> int | dict[str, int]:
    """vLLM once drew from [ratio * length, length], and now from length * (1 ± ratio)."""
    if ratio is not None and not (isinstance(ratio, int | float) and 0 <= ratio <= 1):
        raise InputError("--random-range-ratio must be from 0 to 1.")
    if ratio in (None, 1) or (
        ratio == 0 and not flags.old_range_ratio
    ):  # 1 is only the old "fixed"
        return length + prefix
    least, most = int(length * ratio), length
    if not flags.old_range_ratio:
        least, most = math.floor(length * (1 - ratio)), math.ceil(length * (1 + ratio))
        say(
            f"--random-range-ratio {ratio} gives {least} to {most} tokens; "
            "--old-range-ratio has vLLM 0.6's meaning."
        )
    return {"min": max(1, least) + prefix, "max": most + prefix}


def _pruned(settings: Settings, depth: int = 2) -> Settings:
    inner = {
        k: _pruned(v, depth - 1) if isinstance(v, dict) and depth > 1 else v
        for k, v in settings.items()
    }
    return {name: value for name, value in inner.items() if value is not None and value != {}}
