"""The command line of `vllm bench serve` and of the older benchmark_serving.py."""

import argparse
import json
import math
import re
from difflib import get_close_matches
from typing import NoReturn

from orchestrator.errors import InputError

APIS = dict.fromkeys(("vllm", "openai", "sglang", "lmdeploy", "scalellm"), "completions")
APIS |= {"openai-chat": "chat", "openai-responses": "responses", "tgi": "tgi"}
APIS |= {
    "openai-embeddings": "embeddings",
    "vllm-rerank": "rerank",
    "openai-audio": "transcription",
}
_DATASETS = (
    "random random-mm random-rerank sonnet sharegpt custom custom_image custom_audio hf "
    "prefix_repetition spec_bench speed_bench burstgpt timed_trace"
)
TOKENIZER_MODES = {"hf": "hf", "slow": "hf", "mistral": "mistral"}  # any other is auto
SAMPLING: dict[str, type] = {"top_k": int, "logprobs": int}
SAMPLING |= dict.fromkeys(("temperature", "top_p", "min_p"), float)
SAMPLING |= {f"{kind}_penalty": float for kind in ("frequency", "presence", "repetition")}
_FLOATS = {"request-rate": math.inf, "burstiness": 1.0, "timed-trace-sec-multiplier": 1.0}
_FLOATS |= {
    "probe-request-rate": 0,
    "random-mm-num-mm-items-range-ratio": 0,
    "random-mm-video-encode-fps": 30,
}
_FLOATS |= {"blazedit-min-distance": 0, "blazedit-max-distance": 1}
_FLOATS |= {"asr-min-audio-len-sec": 0, "asr-max-audio-len-sec": math.inf}
_INTEGERS = {
    "port": 8000, "num-prompts": 1000, "max-concurrency": None, "seed": 0, "num-warmups": 0,
    "ready-check-timeout-sec": 0, "input-len": None, "output-len": None, "best-of": 1,
    "random-input-len": 1024, "random-output-len": 128, "random-prefix-len": 0,
    "sonnet-input-len": 550, "sonnet-output-len": 150, "sonnet-prefix-len": 200,
    "sharegpt-output-len": None, "custom-output-len": 256, "timed-trace-chunk-hash-size": 16,
    "prefix-repetition-prefix-len": 256, "prefix-repetition-suffix-len": 256,
    "prefix-repetition-num-prefixes": 10, "prefix-repetition-output-len": 128,
    "ramp-up-start-rps": None, "ramp-up-end-rps": None, "hf-output-len": None,
    "spec-bench-output-len": 256, "speed-bench-output-len": 4096, "random-batch-size": 1,
    "random-mm-base-items-per-request": 1,
}  # fmt: skip
_TEXTS = (
    "base-url endpoint model served-model-name tokenizer "
    "dataset dataset-path label result-dir result-filename request-id-prefix hf-subset hf-split hf-name "
    "spec-bench-category speed-bench-category speed-bench-dataset-subset bfcl-categories "
    "timeline-itl-thresholds random-mm-bucket-config random-mm-limit-mm-per-prompt "
    "timed-trace-label-timestamp timed-trace-label-input-length timed-trace-label-output-length "
    "timed-trace-label-hash-ids"
)
_SWITCHES = (
    "insecure trust-remote-code skip-tokenizer-init ignore-eos disable-shuffle disable-tqdm "
    "skip-chat-template save-result save-detailed append-result profile no-stream no-oversample "
    "use-beam-search plot-timeline plot-dataset-stats enable-multimodal-chat no-reranker "
    "custom-ensure-client-side-data"
)
_OUR_KEY = re.compile(
    r"(seed|events|(target|tokenizer|dataset|load|slo|cluster|serve|telemetry|output)(\.[\w.-]+)?)="
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. `tokenstorm bench-serve --help` lists what we can honour.")


def _parser() -> _Parser:
    parser = _Parser(
        "tokenstorm bench-serve",
        usage="tokenstorm bench-serve [vLLM's flags] [key=value ...]",
        description="Takes the flags of `vllm bench serve`; see docs/migrating.md.",
    )
    add = parser.add_argument
    add("--print-scenario", action="store_true", help="print the equivalent scenario, and stop")
    add("--old-range-ratio", action="store_true", help="read --random-range-ratio as vLLM 0.6 did")
    add("--backend", choices=APIS, default="openai")
    add("--dataset-name", choices=_DATASETS.split())
    add("--tokenizer-mode", default="auto")
    add("--lora-assignment", choices=["random", "round-robin"])
    add("--ramp-up-strategy", choices=["linear", "exponential"])
    add("--self-timed", action=argparse.BooleanOptionalAction)
    add("--host", default="127.0.0.1")
    add("--percentile-metrics", metavar="ttft,tpot,itl,e2el")
    add("--metric-percentiles", default="99", metavar="50,99")
    for name, default in _INTEGERS.items():
        add(f"--{name}", type=int, default=default, metavar="N")
    for name, level in _FLOATS.items():
        add(f"--{name}", type=float, default=level, metavar="X")
    for name, kind in SAMPLING.items():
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
    last_flag = ""
    for word in arguments:
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            last_flag = name.replace("_", "-") + equals + value
            theirs.append(last_flag)
        elif _OUR_KEY.match(word) and ("." in name or last_flag not in ("--metadata", "--header")):
            ours.append(word)
        else:
            theirs.append(word)
    flags, unknown = _parser().parse_known_args(theirs)
    refused = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    for flag in refused:
        known = [option for action in _parser()._actions for option in action.option_strings]
        near = "".join(f" Did you mean {each}?" for each in get_close_matches(flag, known, 1, 0.8))
        raise InputError(f"{flag} is not a flag of `vllm bench serve` that we know.{near}")
    if flags.best_of != 1:
        raise InputError(
            "we cannot honour --best-of; for several answers a request, add target.n=N."
        )
    if flags.probe_request_rate:
        raise InputError(
            "we cannot honour --probe-request-rate; dataset.mix adds a second kind of request."
        )
    if unknown:
        raise InputError(
            f"{unknown[0].partition('=')[0]} is neither a flag nor a scenario key of a single run."
        )
    return flags, ours


def pairs(items: list[str], flag: str, between: str = "=") -> dict[str, str]:
    if not all(between in item for item in items):
        raise InputError(f"each item of {flag} must be of the form NAME{between}VALUE.")
    split = (item.partition(between) for item in items)
    return {name.strip(): value.strip() for name, _, value in split}
