"""What one key implies about another, and which keys cannot go together."""

import math
from typing import Any

from orchestrator.errors import InputError
from orchestrator.scenario.endpoints import chat_settings
from orchestrator.scenario.keys import section_of
from orchestrator.scenario.mix_rules import check_mix
from orchestrator.scenario.schema import (
    AGENT_LENGTHS,
    SLO_PRESETS,
    Audio,
    Images,
    Load,
    Scenario,
    Source,
    TargetKeys,
    TwinKeys,
)
from orchestrator.scenario.shapes import check_events, check_shape
from orchestrator.scenario.tenants import goals_of, key_of, target_of, targets_of
from workers.dialects import DIALECTS, api_of

_MOST_STREAMS = 10_000_000


def with_implied(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in what follows from the keys that were given."""
    names = "target", "load", "dataset", "slo"
    target, load, dataset, slo = (section_of(settings, name) for name in names)
    _imply_api(target)
    if load.get("burstiness") is not None and not load.get("arrivals"):
        load["arrivals"] = "gamma"
    _imply_limits(slo)
    serve = section_of(settings, "serve")
    if isinstance(router := serve.get("router"), bool | str):  # true, or just a policy
        serve["router"] = (
            ({"policy": router} if isinstance(router, str) else {}) if router else None
        )
    # `router: {}` asks for one. A saved scenario lists the section's empty keys, and does not.
    if isinstance(router := serve.get("router"), dict) and (not router or any(router.values())):
        router["policy"] = router.get("policy") or "round_robin"
        kind = str(router.get("kind") or serve.get("engine")).lower()
        if kind == "sglang":  # whose policies read a header of their own
            target.setdefault("session_header", ["X-Session-Id", "X-SMG-Routing-Key"])
            settings["target"] = target
    if isinstance(mix := dataset.get("mix"), dict):
        shared = {
            key: value for key, value in dataset.items() if key not in ("mix", "salt", "chains")
        }
        for name, tenant in mix.items():
            mix[name] = shared | (tenant or {}) if isinstance(tenant, dict | None) else tenant
    for source in mix.values() if isinstance(mix, dict) else [dataset]:
        if isinstance(source, dict):
            _imply_in_source(source)
    for own in (*section_of(dataset, "mix").values(), *section_of(dataset, "chains").values()):
        if isinstance(own, dict):
            _imply_api(own)
        if isinstance(own, dict) and isinstance(own.get("slo"), dict):
            _imply_limits(own["slo"])
            own["slo"].setdefault("attainment", slo.get("attainment"))
    return settings


def _imply_api(keys: dict[str, Any]) -> None:
    urls = keys.get("url")
    first_url = urls[0] if urls and isinstance(urls, list) else urls
    if not keys.get("api") and (api := api_of(str(first_url))):
        keys["api"] = api


def _imply_limits(slo: dict[str, Any]) -> None:
    if limits := SLO_PRESETS.get(str(slo.get("preset")).lower()):
        for name, limit in zip(("ttft_ms", "tpot_ms"), limits, strict=True):
            slo.setdefault(name, limit)


def _imply_in_source(source: dict[str, Any]) -> None:
    if section_of(source, "agent") and not source.get("kind"):
        source["kind"] = "agent"
    if str(source.get("kind")).lower() == "agent":
        source |= {name: usual for name, usual in AGENT_LENGTHS.items() if source.get(name) is None}
    if source.get("source"):
        source.setdefault("shuffle", False)


def check(scenario: Scenario) -> None:
    _check_target(scenario)
    _check_load(scenario.load)
    _check_replay(scenario)
    check_shape(scenario)
    check_events(scenario)
    for name, source in scenario.dataset.sources.items():
        _check_source(key_of(name), source)
        _check_inputs(key_of(name), source, target := target_of(scenario, name))
        _check_request(scenario, name, target)
    check_mix(scenario)
    search = scenario.search
    if search.min and search.max and search.min > search.max:
        raise InputError("search.min is above search.max.")
    _check_twin(scenario)


def _check_twin(scenario: Scenario) -> None:
    search, target = scenario.search, scenario.target
    if search.over != "replicas" and isinstance(search.demand, list | str):
        raise InputError(
            "a day's search.demand needs search.over=replicas. For any other search, give the "
            "requests/s at the peak."
        )
    if not scenario.twin.path and scenario.twin != TwinKeys():
        raise InputError("twin.path is missing: the folder that `tokenstorm calibrate` wrote.")
    if (scenario.twin.part_of or math.inf) < scenario.twin.replicas:
        raise InputError("twin.part_of is the whole fleet, so it cannot be below twin.replicas.")
    if not scenario.predicts:
        return
    unknown = {
        **{
            f"target.api={own.api}": not DIALECTS[own.api].talks
            for own in targets_of(scenario).values()
        },
        "a tenant's own url": any(each.urls for each in scenario.dataset.mix.values()),
        "dataset.chains": scenario.dataset.chains,
        "slo.session_ms": any(goal.by_session for goal in goals_of(scenario)),
        "target.n": target.n > 1,
        "load.canaries": scenario.load.canaries,
        "telemetry.profile": scenario.telemetry.profile,
        "telemetry.metrics_urls": scenario.telemetry.metrics_urls,
        "telemetry.otlp_endpoint": scenario.telemetry.otlp_endpoint,
        "an event with the action http": any(event.url for event in scenario.events),
        "dataset.images or dataset.audio": any(
            (source.images, source.audio) != (Images(), Audio())
            for source in scenario.dataset.sources.values()
        ),
    }
    for what in (what for what, given in unknown.items() if given):
        raise InputError(
            f"a twin knows only how long text takes to read and write, so it has no use for {what}. "
            "Remove that, or measure a server with target.url."
        )


def _check_target(scenario: Scenario) -> None:
    target, serve, dialect = scenario.target, scenario.serve, DIALECTS[scenario.target.api]
    if target.urls and serve.engine:
        raise InputError(
            "give target.url or serve.engine, not both: we send the load to the servers that we start."
        )
    if target.key_file and not target.cert_file:
        raise InputError("target.key_file needs target.cert_file, the certificate for that key.")
    if target.n > 1 and "n" not in dialect.takes:
        raise InputError(f"the {target.api} API has no target.n; use chat, completions or sglang.")
    if target.ignore_eos and "ignore_eos" not in dialect.takes:
        raise InputError(f"the {target.api} API has no ignore_eos; remove target.ignore_eos.")
    if scenario.load.canaries and not any(
        DIALECTS[each.api].talks for each in targets_of(scenario).values()
    ):
        raise InputError(
            f"load.canaries needs a model that answers in text, which {target.api} lacks."
        )
    if serve.engine is None and (serve.model or serve.command or serve.args or serve.flags):
        raise InputError("serve.engine is missing: vllm, sglang, llamacpp, simulator or command.")
    if serve.engine in ("vllm", "sglang", "llamacpp") and not serve.model:
        raise InputError(f"serve.engine={serve.engine} needs serve.model.")
    if serve.engine == "command" and not any("{port}" in part for part in serve.command[1:]):
        raise InputError(
            "serve.engine=command needs serve.command, a list of separate arguments with {port} among them, "
            "like [my-server, --host, '{host}', --port, '{port}']."
        )


def _check_request(scenario: Scenario, name: str, target: TargetKeys) -> None:
    tenant = scenario.dataset.mix.get(name)
    for field in filter(target.extra_body.__contains__, ("stream", "n")):
        at = key_of(name) if tenant and field in tenant.extra_body else "target"
        wanted = f"{at if field == 'stream' else 'target'}.{field}"
        raise InputError(f"set {wanted}, not {at}.extra_body.{field}: the figures depend on it.")
    if target.api_key_env and target.api_key_command:
        at = key_of(name) if tenant and tenant.api_key_env else "target"
        raise InputError(f"give {at}.api_key_env or {at}.api_key_command, not both.")
    source, dialect, keys = scenario.dataset.sources[name], DIALECTS[target.api], scenario.dataset
    every = [DIALECTS[each.api] for each in targets_of(scenario).values()]
    # One that is set for the whole mix applies to those that can use it.
    can_batch = every if source.batch == keys.batch else [dialect]
    if source.batch > 1 and not any("batches" in each.takes for each in can_batch):
        raise InputError(f"{key_of(name)}.batch is for embeddings, and its API is {target.api}.")
    can_check = every if source.check == keys.check else [dialect]
    if source.check and not any(each.generates for each in can_check):
        raise InputError(f"{key_of(name)}.check needs an answer in text, which {target.api} lacks.")


def _check_load(load: Load) -> None:
    streams = [load.concurrency, *(stage.concurrency for stage in load.stages)]
    if max(filter(None, streams), default=0) > _MOST_STREAMS:
        raise InputError(
            f"load.concurrency is past the limit of {_MOST_STREAMS:,} streams, each of which takes "
            "an open file (ulimit -n)."
        )
    if load.burstiness is not None and load.arrivals != "gamma":
        raise InputError(f"load.burstiness needs load.arrivals=gamma, not {load.arrivals}.")
    if load.arrivals == "gamma" and load.burstiness is None:
        raise InputError("load.arrivals=gamma needs load.burstiness: below 1 is burstier.")
    cancel = load.cancel
    if cancel.after is not None and cancel.after_chunks is not None:
        raise InputError("give load.cancel.after or load.cancel.after_chunks, not both.")
    if not load.stages:
        return
    for number, stage in enumerate(load.stages):
        if (stage.rate is None) == (stage.concurrency is None) or stage.duration is None:
            raise InputError(f"load.stages[{number}] needs a duration, and a rate or concurrency.")
        if not isinstance(stage.ramp, bool) and stage.ramp > stage.duration:
            raise InputError(f"load.stages[{number}].ramp is longer than the stage.")
    by_rate = {stage.rate is not None for stage in load.stages}
    if len(by_rate) > 1:
        raise InputError("load.stages must all have a rate, or all a concurrency.")
    if not any(stage.rate or stage.concurrency for stage in load.stages):
        raise InputError("load.stages sends nothing: every stage is at 0.")
    allowed = ["concurrency", "requests"] if True in by_rate else []  # as caps
    for name in ("rate", "duration", "requests", "concurrency"):
        if name not in allowed and getattr(load, name) is not None:
            raise InputError(f"load.stages already sets what load.{name} would; remove one.")


def _check_replay(scenario: Scenario) -> None:
    load = scenario.load
    if not (key := load.replay_key or (scenario.search.over == "scale" and "search.over=scale")):
        return
    told = f"{key} is for one trace that is replayed on its own times"
    if load.rate or load.stages:
        other = "load.rate" if load.rate else "load.stages"
        raise InputError(f"{told}, and {other} sets other times; remove one of the two.")
    if scenario.dataset.mix:
        raise InputError(f"{told}, and dataset.mix is several; use load.rate, or one dataset.path.")
    if scenario.dataset.generated:
        raise InputError(
            f"{told}, and generated prompts have none; give a trace as dataset.path, or use load.rate."
        )


def _check_inputs(path: str, source: Source, target: TargetKeys) -> None:
    api = target.api
    dialect, images, audio = DIALECTS[api], source.images, source.audio
    if (
        images.count or images.width or images.height or images.sizes
    ) and "messages" not in dialect.takes:
        raise InputError(f"the {api} API takes no {path}.images; use {chat_settings(target)}.")
    if (audio.count or audio.seconds) and "audio" not in dialect.takes:
        raise InputError(f"the {api} API takes no {path}.audio; use chat or transcription.")
    if images.sizes and (images.width or images.height):
        raise InputError(f"give {path}.images.sizes, or a width and height, not both.")
    if not 0.1 <= (audio.seconds or 1) <= 3600:
        raise InputError(f"{path}.audio.seconds must be from 0.1 to the limit of 3,600.")
    if dialect.uploads and audio.count not in (None, 1):
        raise InputError(f"the {api} API takes one sound a request; remove {path}.audio.count.")
    if source.kind == "agent" and not dialect.talks:
        raise InputError(
            f"the {api} API has no sessions for {path}.kind=agent; use {chat_settings(target)}."
        )


def _check_source(path: str, source: Source) -> None:
    if source.path and source.source:
        raise InputError(f"give {path}.path or {path}.source, not both.")
    if source.kind in ("file", "trace") and not (source.path or source.source):
        raise InputError(f"{path}.kind={source.kind} needs {path}.path.")
    if source.kind in ("random", "agent") and (source.path or source.source):
        raise InputError(
            f"{path}.kind={source.kind} reads no file; remove {path}.path or {path}.kind."
        )
    if (source.subset or source.split) and not (source.path or "").startswith("hf://"):
        raise InputError(f"{path}.subset and split are for a path like hf://datasets/ORG/NAME.")
    if not source.generated:
        if source.prefix_tokens or source.input_tokens != Source.input_tokens:
            raise InputError(
                f"{path}.input_tokens and prefix_tokens shape generated prompts, and a file's are "
                f"sent as they are. Use {path}.filter, or {path}.kind=sonnet to draw on its text."
            )
        return
    if source.prefixes > 1 and not source.prefix_tokens:
        raise InputError(f"{path}.prefixes needs {path}.prefix_tokens.")
    length = source.input_tokens
    shortest = length if isinstance(length, int) else length.get("mean", length.get("min"))
    if source.prefix_tokens > shortest and source.kind != "agent":
        raise InputError(
            f"{path}.prefix_tokens ({source.prefix_tokens}) is part of {path}.input_tokens "
            f"({shortest:g}), so it cannot be longer."
        )
