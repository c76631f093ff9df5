"""What a server lists of its models: which one to ask for, what it stands for, and its context."""

from orchestrator.console import first_of, one_line, waiting
from orchestrator.errors import InputError
from orchestrator.scenario.endpoints import route_url
from orchestrator.scenario.secrets import mask_url
from workers.model.target import Json, Target, redact
from workers.transport.fetch import HttpRequest, fetch

Listing = dict[str, str]  # each name, and the weights behind it as far as the server tells


@waiting("Asking the target for its models")
def list_models(target: Target) -> list[Listing]:
    """One for each URL. It is empty where the server does not answer."""
    calls = [HttpRequest(each, route_url(each, "/v1/models")) for each in target.endpoints]
    return [
        {each["id"]: redact(_weights(each), target.secrets) for each in _models(answer.json())}
        for answer in fetch(target, calls)
    ]


def engine_of(target: Target) -> str | None:
    """vLLM, SGLang and llama.cpp each give their own name as the owner of their models."""
    endpoint = target.endpoints[0]
    (answer,) = fetch(target, [HttpRequest(endpoint, route_url(endpoint, "/v1/models"))], 1)
    owners = [each.get("owned_by") for each in _models(answer.json())]
    return next((name for name in ("vllm", "sglang", "llamacpp") if name in owners), None)


def _models(listing: Json) -> list[Json]:
    listed = data if isinstance(data := listing.get("data"), list) else []
    return [each for each in listed if isinstance(each, dict) and isinstance(each.get("id"), str)]


def _weights(model: Json) -> str:
    """A name may be an alias. vLLM also gives the weights' path, and llama.cpp their size."""
    root, meta = model.get("root"), model.get("meta")
    size = meta.get("size") if isinstance(meta, dict) else None
    name = mask_url(root) if root and isinstance(root, str) else str(model["id"])
    return name + (f" of {size:,} bytes" if isinstance(size, int) else "")


def default_model(listed: Listing, started: str | None) -> str | None:
    """The model to ask for where none is named. `started` is `serve.model`."""
    if started in listed:
        return started
    names = [name for name, weights in listed.items() if weights == started] or list(listed)
    if len({listed[name] for name in names}) > 1:
        raise InputError(
            f"the server lists {len(names)} models: {one_line(first_of(names, 30), 1000)}. "
            f"Name the one to measure, as in target.model={one_line(names[0])}."
        )
    return next(iter(names), started)


def weights_of(listings: list[Listing], model: str | None) -> str | None:
    """What answers to that name. A server with one model may answer to any name."""
    found = set[str]()
    for listed in listings:
        candidates = {listed[model]} if model in listed else set(listed.values())
        found |= candidates if len(candidates) == 1 else set()
    return " and ".join(sorted(found)) or None


@waiting("Asking the target for its context length")
def context_length(target: Target, model: str | None) -> int | None:
    """The limit on a request's input plus output tokens, if the server reports one."""
    endpoint, routes = target.endpoints[0], ("/v1/models", "/props", "/info")
    calls = [HttpRequest(endpoint, route_url(endpoint, route)) for route in routes]
    models, llamacpp, tgi = (answer.json() for answer in fetch(target, calls))
    settings = llamacpp.get("default_generation_settings")
    listed = {each["id"]: each for each in _models(models)}
    own = listed.get(model, {})
    told = (
        own.get("max_model_len"),
        listed.get(str(own.get("parent")), {}).get("max_model_len"),  # an adapter has its base's
        settings.get("n_ctx") if isinstance(settings, dict) else None,
        tgi.get("max_total_tokens"),
    )
    return next((tokens for tokens in told if isinstance(tokens, int) and tokens > 0), None)
