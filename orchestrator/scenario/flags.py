"""The flags of a server that we start: `serve.flags` as arguments, and arguments as flags."""

import json
from dataclasses import replace
from itertools import pairwise
from typing import Any

from orchestrator.errors import InputError
from orchestrator.scenario.schema import Serve

# A switch may be on by default, so `false` is spelled --no-NAME wherever the engine has that. vLLM
# has it for all but these, and llama.cpp for only those. SGLang's switches are all off by default.
_VLLM_HAS_NO_NEGATION = {"disable-log-stats", "aggregate-engine-logging", "headless", "grpc"}
_LLAMACPP_HAS_NEGATION = {"cache-idle-slots", "cache-prompt", "cont-batching", "context-shift"}
_LLAMACPP_HAS_NEGATION |= {"direct-io", "escape", "jinja", "kv-offload", "kv-unified", "mmap", "ui"}
_LLAMACPP_HAS_NEGATION |= {"mmproj-auto", "mmproj-offload", "op-offload", "perf", "repack", "slots"}
_LLAMACPP_HAS_NEGATION |= {"prefill-assistant", "skip-chat-parsing", "warmup", "webui"}


def of_pool(serve: Serve, role: str | None) -> Serve:
    """The keys of one replica, with all its flags written out in `args`."""
    if role:
        pool = getattr(serve, role)
        gpus = serve.gpus if pool.gpus is None else pool.gpus
        shared = _named(serve, serve.flags).items()
        flags = {flag: value for flag, value in shared if flag not in flags_in(pool.args)}
        flags, args = flags | _named(serve, pool.flags), serve.args + pool.args
        serve = replace(serve, gpus=gpus, nodes=pool.nodes or serve.nodes, args=args, flags=flags)
    flags, written = _named(serve, serve.flags), flags_in(serve.args)
    for flag in (f for f, value in flags.items() if value is False and f in written):
        raise InputError(f"serve.flags turns {flag} off, and serve.args has it; remove it there.")
    words = [word for flag, value in flags.items() for word in _words(serve.engine, flag, value)]
    return replace(serve, args=serve.args + words, flags={})


def pools_of(serve: Serve) -> list[Serve]:
    return [of_pool(serve, role) for role in dict.fromkeys(serve.roles)]


def flags_in(arguments: list[str]) -> dict[str, str]:
    """Each flag with the word that follows it. Of a flag that is given twice, the last counts."""
    words = [
        part for each in arguments for part in (each.split("=", 1) if each[:1] == "-" else [each])
    ]
    return {a.replace("_", "-"): b for a, b in pairwise([*words, ""]) if a.startswith("-")}


def value_of(serve: Serve, *spellings: str) -> str | None:
    """Of the one among these flags that comes last. `serve` is as `of_pool` gives it."""
    given = [value for flag, value in flags_in(serve.args).items() if flag in spellings]
    return given[-1] if given else None


def flag_named(name: str, engine: str | None) -> str:
    """A key of `serve.flags` as the engine spells it."""
    if engine != "command":
        own, dot, within = name.partition(".")
        name = own.replace("_", "-") + dot + within
    return name if name.startswith("-") else f"-{name}" if len(name) == 1 else f"--{name}"


def _named(serve: Serve, flags: dict[str, Any]) -> dict[str, Any]:
    return {flag_named(name, serve.engine): value for name, value in flags.items()}


def _words(engine: str | None, flag: str, value: Any) -> list[str]:
    if value is None or value is True:
        return [flag] if value else []
    if value is False:
        name = flag.removeprefix("--")
        if engine == "vllm":
            has_negation = name not in _VLLM_HAS_NO_NEGATION and not name.startswith(("no-", "-"))
        else:
            has_negation = engine == "llamacpp" and name in _LLAMACPP_HAS_NEGATION
        return [f"--no-{name}"] * has_negation
    values = value if isinstance(value, list) else [value]
    return [
        flag,
        *(v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for v in values),
    ]
