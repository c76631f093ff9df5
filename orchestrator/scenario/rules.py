"""What one key implies about another, and which keys cannot go together."""

from typing import Any

from orchestrator.errors import InputError
from orchestrator.scenario.schema import SLO_PRESETS, Load, Scenario, Source

_ROUTES = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/embeddings": "embeddings",
    "/responses": "responses",
    "/messages": "messages",
    "/generate_stream": "tgi",
}


def api_of(url: str) -> str | None:
    """The API whose route a URL ends in."""
    path = url.partition("?")[0].rstrip("/")
    return next((api for route, api in _ROUTES.items() if path.endswith(route)), None)


def section_of(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Empty if it is missing, or malformed, which parsing will then report."""
    section = settings.get(name)
    return section if isinstance(section, dict) else {}


def with_implied(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in what follows from the keys that were given."""
    target, load, dataset, slo = (
        section_of(settings, name) for name in ("target", "load", "dataset", "slo")
    )
    urls = target.get("url")
    first_url = urls[0] if urls and isinstance(urls, list) else urls
    if not target.get("api") and (api := api_of(str(first_url))):
        target["api"] = api
    if load.get("burstiness") is not None and not load.get("arrivals"):
        load["arrivals"] = "gamma"
    if limits := SLO_PRESETS.get(str(slo.get("preset")).lower()):
        for name, limit in zip(("ttft_ms", "tpot_ms"), limits, strict=True):
            slo.setdefault(name, limit)
    if isinstance(mix := dataset.get("mix"), dict):
        shared = {key: value for key, value in dataset.items() if key not in ("mix", "salt")}
        for name, tenant in mix.items():
            mix[name] = shared | (tenant or {}) if isinstance(tenant, dict | None) else tenant
    return settings


def check(scenario: Scenario) -> None:
    _check_target(scenario)
    _check_load(scenario.load)
    tenants: dict[str, Source] = {
        f"dataset.mix.{name}": tenant for name, tenant in scenario.dataset.mix.items()
    }
    for path, source in (tenants or {"dataset": scenario.dataset}).items():
        _check_source(path, source)
    search = scenario.search
    if search.min and search.max and search.min > search.max:
        raise InputError("search.min is above search.max.")


def _check_target(scenario: Scenario) -> None:
    target, serve = scenario.target, scenario.serve
    if target.urls and serve.engine:
        raise InputError("give target.url or serve.engine, not both: we load the servers we start.")
    if target.n > 1 and target.api not in ("chat", "completions", "sglang"):
        raise InputError(f"the {target.api} API has no target.n; use chat, completions or sglang.")
    if target.ignore_eos and target.api in ("tgi", "embeddings"):
        raise InputError(f"the {target.api} API has no ignore_eos; remove target.ignore_eos.")
    for field, key in {"stream": "target.stream", "n": "target.n"}.items():
        if field in target.extra_body:
            raise InputError(f"set {key}, not target.extra_body.{field}: the figures depend on it.")
    if not target.stream or target.api == "embeddings":
        for limit in scenario.slo.limits.keys() - {"e2e_ms"}:
            raise InputError(f"slo.{limit} needs a streamed answer; use slo.e2e_ms.")
    if serve.engine is None and (serve.model or serve.command or serve.args):
        raise InputError("serve.engine is missing: vllm, sglang, llamacpp, simulator or command.")
    if serve.engine in ("vllm", "sglang", "llamacpp") and not serve.model:
        raise InputError(f"serve.engine={serve.engine} needs serve.model.")
    if serve.engine == "command" and not any("{port}" in part for part in serve.command):
        raise InputError(
            "serve.engine=command needs serve.command, a list of arguments that has {port} in it, "
            "like [my-server, --host, '{host}', --port, '{port}']."
        )


def _check_load(load: Load) -> None:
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
            raise InputError(
                f"load.stages[{number}] needs a duration, and a rate or a concurrency."
            )
        if not isinstance(stage.ramp, bool) and stage.ramp > stage.duration:
            raise InputError(f"load.stages[{number}].ramp is longer than the stage.")
    by_rate = {stage.rate is not None for stage in load.stages}
    if len(by_rate) > 1:
        raise InputError("load.stages must all have a rate, or all a concurrency.")
    if not any(stage.rate or stage.concurrency for stage in load.stages):
        raise InputError("load.stages sends nothing: every stage is at 0.")
    allowed = ["concurrency"] if True in by_rate else []  # as a cap
    for name in ("rate", "duration", "requests", "concurrency"):
        if name not in allowed and getattr(load, name) is not None:
            raise InputError(f"load.stages already sets what load.{name} would; remove one.")


def _check_source(path: str, source: Source) -> None:
    if source.kind in ("file", "trace") and source.path is None:
        raise InputError(f"{path}.kind={source.kind} needs {path}.path.")
    if source.kind == "random" and source.path is not None:
        raise InputError(f"{path}.kind=random reads no file; remove {path}.path or {path}.kind.")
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
    if source.prefix_tokens > shortest:
        raise InputError(
            f"{path}.prefix_tokens ({source.prefix_tokens}) is part of {path}.input_tokens "
            f"({shortest:g}), so it cannot be longer."
        )
