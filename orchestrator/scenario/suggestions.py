"""What a user may have meant by a key that does not exist, or by a value that does not fit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orchestrator.scenario import values
from orchestrator.scenario.keys import all_keys, fields_of
from orchestrator.scenario.schema import Tenant

# What people and other tools call each key. A name with a dot counts only in that section.
_COMMON_NAMES = {
    "target.url": "target base_url api_base endpoint host server target.address target.path",
    "target.model": "model model_name model_id served_model_name target.name",
    "target.api": "backend endpoint_type",
    "target.api_key_env": "api_key target.key target.token",
    "target.stream": "streaming",
    "target.max_context": "max_model_len context_length context_window",
    "target.timeouts.total": "timeout request_timeout",
    "tokenizer.name": "tokenizer tokenizer.path tokenizer.model",
    "dataset.path": "dataset dataset_path input_file data dataset.file dataset.filename "
    "dataset.dir dataset.url dataset.prompts",
    "dataset.kind": "dataset_name dataset.name dataset.type",
    "dataset.input_tokens": "prompt_tokens prompt_len prompt_length input_len input_length isl",
    "dataset.output_tokens": "max_tokens max_completion_tokens max_new_tokens completion_tokens "
    "target.max_output_tokens output_len output_length osl",
    "dataset.prefix_tokens": "prefix_len prefix_length shared_prefix",
    "dataset.max_rows": "rows samples num_samples dataset.limit dataset.size",
    "dataset.turns": "num_turns rounds",
    "load.rate": "request_rate arrival_rate requests_per_second qps rps",
    "load.concurrency": "max_concurrency users num_users vus streams parallel connections",
    "load.requests": "num_prompts num_requests max_requests request_count load.count load.n",
    "load.duration": "time seconds run_time runtime max_seconds load.length",
    "load.stages": "ramp ramp_up load.steps",
    "load.think_time": "wait_time load.delay load.pause load.wait",
    "slo.ttft_ms": "first_token_ms time_to_first_token",
    "slo.tpot_ms": "tbt_ms itl_ms time_per_output_token",
    "slo.max_itl_ms": "tbt_ms itl_ms max_tbt_ms",
    "slo.e2e_ms": "latency_ms e2el_ms total_ms response_time_ms",
    "slo.session_ms": "chain_ms",
    "slo.attainment": "percentile slo.target",
    "output.dir": "output out output_dir result_dir output.path output.folder output.file "
    "output.directory",
    **{f"target.extra_body.{name}": name for name in ("temperature", "top_p", "top_k", "stop")},
}
# These mean something else in each section, so another section's key is no suggestion.
_VAGUE_NAMES = {"name", "path", "count", "min", "max", "kind", "mode", "text", "steps", "order"}


def value_hint(path: str, value: Any) -> str:
    """A hint at what the user probably meant, for a value that does not fit its key."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).replace(" ", "")
    if re.fullmatch(r"[1-9]\d{0,2}(,000)+|[1-9],\d00", text) and not isinstance(value, list):
        return f" Write it without the comma: {path}={text.replace(',', '')}."
    if re.fullmatch(r"[\d.]+(,[\d.]+)+", text):
        return (
            f" For a run at each value, use: tokenstorm sweep 'sweep.grid.{path}=[{text}]'. "
            "A decimal takes a point, not a comma."
        )
    if path.endswith("_ms"):
        with suppress(ValueError):
            return f" It is in milliseconds: {path}={values.time(zero=False)(value) * 1000:.10g}."
    if found := re.fullmatch(r"([\d.]+)%|([\d.]+)(/s|rps|qps)", text):
        with suppress(ValueError):
            return f" Write {path}={float(found[1]) / 100 if found[1] else float(found[2]):.10g}."
    return ""


def unknown_key_text(path: str, value: Any, prefix: str, siblings: Mapping[str, Any]) -> str:
    name = path.removeprefix(prefix)
    while isinstance(value, dict) and value:
        inner, value = next(iter(value.items()))
        path += f".{inner}"
    keys = _keys_meant(path) or [prefix + each for each in siblings if _is_typo(name, each)]
    if tenant := re.fullmatch(r"(dataset\.mix\.[^.]+)\..+", path):
        shared = _keys_meant(path.replace(tenant[1], "dataset", 1))
        own = {key.partition(".")[2]: key for key in shared}
        keys = [
            f"{tenant[1]}.{key if key.startswith('slo.') else rest}"
            if key.startswith(("slo.", "dataset.")) or rest in fields_of(Tenant)
            else key
            for rest, key in own.items()
        ] or keys
    listed = f"The keys here are {', '.join(siblings)}."
    hint = f"Did you mean {' or '.join(keys[:3])}?" if keys else listed
    return f"{path} is not a scenario key. {hint}"


def _keys_meant(path: str) -> list[str]:
    """The keys that an unknown one may stand for: by meaning first, and by spelling for a typo.

    A key that only looks similar may accept the value and run another test, so it is not offered.
    """
    path, keys = path.lower().replace("-", "_"), list(all_keys())
    section, _, name = path.rpartition(".")
    names = {name, name.removesuffix("_s"), f"{name.removesuffix('_s')}_ms"}
    paths = {f"{section}.{each}" for each in names}
    same = [key for key in keys if key.rpartition(".")[2] in names]
    same = [key for key in same if ".fields." not in key or "dataset" in section] or same
    return (
        [key for key in keys if key in paths]
        or [key for key, known in _COMMON_NAMES.items() if (names | paths) & {*known.split()}]
        or [key for key in keys if _is_typo(path, key)]
        or [key for key in same if key.startswith(f"{section}.")]
        or ([] if section and name in _VAGUE_NAMES else sorted(same, key=lambda k: k.count(".")))
        or [key for key in keys if not section and _is_typo(name, key.rpartition(".")[2])]
    )


def _is_typo(typed: str, right: str) -> bool:
    """Whether each part between the dots is at most a letter away from the right one."""

    def variants(word: str) -> set[str]:
        word = re.sub("[-_]", "", word.lower())
        return {word, *(word[:at] + word[at + 1 :] for at in range(len(word)) if len(word) > 2)}

    pairs = zip(typed.split("."), right.split("."), strict=True)
    return typed.count(".") == right.count(".") and all(variants(a) & variants(b) for a, b in pairs)


def key_for_flag(flag: str) -> str | None:
    """The key that someone who types `--url` or `--rate` is after."""
    return next(iter(_keys_meant(flag.lstrip("-"))), None)
