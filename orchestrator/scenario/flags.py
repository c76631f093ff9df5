"""The flags of a server that we start: `serve.flags` as arguments, and arguments as flags."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from typing import Any

from orchestrator.errors import InputError
from orchestrator.scenario.schema import Serve

# A switch may be on by default, so `false` is spelled --no-NAME wherever the engine has that. Before
# a start, the engine's own parser is asked whether another version has one that is not known here.
_NEGATED = {
    "vllm": r"(?!no-|-|(disable-log-stats|aggregate-engine-logging|headless|grpc"
    r"|data-parallel-multi-port-external-lb)$).+",
    "sglang": r"allow-(local-media-files|private-media-hosts)|dcp-replicate-q-proj|dllm-fdfo"
    r"|enable-(tf32-matmul|tp-lm-head-all-to-all|fused-qk-norm-rope|decoder-swa-bounded-replay"
    r"|dsa-fused-indexer|megamoe-for-layernorm-sp|flashmla-prefill-token-packing)"
    r"|speculative-enable-w4a4-mxfp4-megamoe|mm-enable-dp-encoder|experts-shared-outer-loras"
    r"|lora-strict-loading|ple-offload-embedding",
    "llamacpp": r"cache-(idle-slots|prompt)|cont-batching|context-shift|direct-io|escape|jinja"
    r"|kv-(offload|unified)|log-(prefix|timestamps)|mmap|mmproj(-auto|-offload)?|models-autoload"
    r"|op-offload|perf|prefill-assistant|repack|skip-chat-parsing|slots|warmup|(web)?ui(-mcp-proxy)?",
}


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


def left_out(serve: Serve) -> list[str]:
    """The switches that are `false`, and for which the engine gets no word."""
    own = (_named(serve, each.flags) for each in (serve, serve.prefill, serve.decode))
    off = [flag for flags in own for flag, value in flags.items() if value is False]
    return [flag for flag in off if not _words(serve.engine, flag, False)]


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
    longest_short = 3 if engine in ("vllm", "llamacpp") and name not in ("rpc", "uds", "ui") else 1
    return name if name.startswith("-") else "-" * (1 + (len(name) > longest_short)) + name


def _named(serve: Serve, flags: dict[str, Any]) -> dict[str, Any]:
    """A dotted name sets one field of a flag's mapping, if that flag has one."""
    named = {flag_named(name, serve.engine): deepcopy(value) for name, value in flags.items()}
    for dotted in list(named):
        flag, *path = dotted.split(".")
        if path and isinstance(within := named.get(flag), dict):
            for name in path[:-1]:
                within[name] = within[name] if isinstance(within.get(name), dict) else {}
                within = within[name]
            within[path[-1]] = named.pop(dotted)
    return named


def _words(engine: str | None, flag: str, value: Any) -> list[str]:
    if value is None or value is True:
        return [flag] if value else []
    if value is False:
        name = flag.removeprefix("--")
        return [f"--no-{name}"] * bool(
            engine in _NEGATED and re.fullmatch(_NEGATED[engine or ""], name)
        )
    values = value if isinstance(value, list) else [value]
    return [
        flag,
        *(v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for v in values),
    ]
