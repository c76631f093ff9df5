"""Before any load: send a few requests to see that the target takes ours."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from time import monotonic, monotonic_ns

from msgspec.structs import replace

from orchestrator.console import one_line, waiting
from orchestrator.deployment.models import list_models
from orchestrator.errors import InputError, KeyRefusedError, TargetError
from workers.client.polling import ticker_for
from workers.client.request import Request
from workers.client.timers import Timers
from workers.dialects import DIALECTS, encoded_body
from workers.dialects.query import Query
from workers.model.refusals import refuses_key
from workers.model.start import Pace
from workers.model.target import Endpoint, Json, Target, redact
from workers.transport.fetch import run_async
from workers.transport.pool import Pool

_CONNECT_S = 5
SHORT_TOKENS = 16  # the least that OpenAI's Responses API accepts
_NOT_TAKEN = (400, 413, 415, 422)
_ADVICE = {
    401: "Put the key in ${}, or name its variable with target.api_key_env.",
    404: "Check target.url, target.api and target.model.",
    407: "Put the proxy's login in $HTTP_PROXY or $HTTPS_PROXY.",
}
_ADVICE |= {403: _ADVICE[401], 405: _ADVICE[404]}


@dataclass
class Probed:
    target: Target  # without the default fields that the server rejected
    answered: bool = True
    gives_usage: bool = True
    pace: Pace | None = None
    warnings: list[str] = field(default_factory=list)


@waiting("Asking whether the target needs a key")
def with_keys_asked_for(target: Target, model: str | None) -> Target:
    """Add a held-back key to each endpoint that answers 401 without it.

    This takes a real request, since a server may list its models to anyone.
    """
    bare = _bare(target)
    endpoints = []
    for endpoint in target.endpoints:
        if key := endpoint.headers_after_401:
            model = model or next(iter(list_models(target)[0]), None)
            request = run_async(_send(bare, endpoint, model, f"key-probe-{monotonic_ns()}"))
            if request.decoder.http.status == 401:
                endpoint = replace(endpoint, headers=endpoint.headers | key, headers_after_401={})
        endpoints.append(endpoint)
    return replace(target, endpoints=endpoints)


def probe(
    target: Target, models: list[str | None], listed: list[str], run_id: str, length: int | None
) -> Probed:
    """Try every URL, and every model on the first. `length` is the load's mean output length."""
    probed, serials = Probed(target), count()
    tokens: int | None = SHORT_TOKENS
    pairs = [(target.endpoints[0], model) for model in models]
    for endpoint, model in pairs + [(endpoint, models[0]) for endpoint in target.endpoints[1:]]:
        while True:
            name = f"{run_id}-probe-{next(serials)}"
            request = run_async(_send(probed.target, endpoint, model, name, tokens))
            if _refused(request) and target.extra_body and tokens != length:
                tokens = length  # min_tokens or a thinking budget may forbid a short answer
            elif not _drop_rejected_default(probed, request):
                break
        if request.decoder.http.status in (400, 422) and (keys := _explicit_fields(target)):
            # Settle whether the user's own fields are to blame, by asking without them.
            bare = _bare(probed.target)
            named = [key for name, key in keys.items() if name in (request.error or "")]
            if named or run_async(_send(bare, endpoint, model, f"{name}-bare")).status == "ok":
                blamed = " or ".join(dict.fromkeys(named or keys.values()))
                raise InputError(f"{_told(target, request, endpoint)}. Remove or change {blamed}.")
        _judge(probed, request, endpoint, model, listed)
    return probed


@waiting("Waiting for each replica's first answer")
def warm(target: Target, model: str | None, times: int, run_id: str) -> None:
    """An engine may compile kernels for its first request, which is no part of a measurement."""
    bare = _bare(target)

    async def send_all() -> None:
        each = enumerate(target.endpoints * times)
        await asyncio.gather(*(_send(bare, e, model, f"{run_id}-probe-warm-{n}") for n, e in each))

    run_async(send_all())


def probe_dataset(probed: Probed, samples: Iterable[tuple[Query, Json | None]], name: str) -> None:
    """Send a dataset's first request, cut short. If that is refused, the next may show why."""
    target, refused = probed.target, list[Request]()
    endpoint = target.endpoints[0]
    for number, (query, fields) in enumerate(samples):
        short = replace(query, output_tokens=min(query.output_tokens or SHORT_TOKENS, SHORT_TOKENS))
        # min_tokens or a thinking budget may forbid a short answer.
        for each in [short, query] if short != query and (fields or target.extra_body) else [short]:
            request = run_async(send_one(target, endpoint, each, f"{name}-{number}", fields))
            if not (is_refused := request.decoder.http.status in _NOT_TAKEN):
                break
        if not is_refused:
            for first in refused[:1]:
                told = _told(target, first, endpoint)
                probed.warnings.append(f"The dataset's first request was refused ({told}).")
            return
        refused.append(request)
    for first in refused[:1]:
        which = f"first {len(refused)} requests" if len(refused) > 1 else "request"
        raise TargetError(
            f"the server takes a plain question, and refuses the dataset's {which}. "
            f"{_told(target, first, endpoint)}. To send the load all the same, set target.check=false."
        )


def pace_of(request: Request) -> Pace | None:
    """An answer that is not streamed shows only its whole time. We take most of it to be decoding."""
    reply, sent_ns = request.decoder.reply, request.sent_ns
    if sent_ns is None or not (reply.chunk_ns or request.status == "ok"):
        return None
    if len(times_ns := reply.chunk_ns) < 2:
        whole_s, gaps = (request.end_ns - sent_ns) / 1e9, (reply.output_tokens()[0] or 0) - 1
        return Pace(whole_s / 4, 0.75 * whole_s / gaps, False) if gaps > 0 else Pace(whole_s, 0)
    gaps = max(len(times_ns), reply.output_tokens()[0] or 0) - 1
    return Pace((times_ns[0] - sent_ns) / 1e9, (times_ns[-1] - times_ns[0]) / gaps / 1e9)


def await_idle(target: Target, model: str | None, most_s: float) -> bool:
    """Whether a small request stopped getting quicker in time, as it does once a queue is empty."""
    target = replace(target, ignore_eos=False, include_usage=False)
    deadline, before_ns = monotonic() + most_s, math.inf
    while (left_s := deadline - monotonic()) > 0:
        name = f"idle-probe-{monotonic_ns()}"
        limits = replace(target.limits, probe_s=min(target.limits.probe_s, left_s))
        request = run_async(_send(replace(target, limits=limits), target.endpoints[0], model, name))
        took_ns = request.end_ns - request.started_ns
        if request.status != "timeout" and took_ns > 0.7 * before_ns:
            return True
        before_ns = took_ns
    return False


async def _send(
    target: Target,
    endpoint: Endpoint,
    model: str | None,
    name: str,
    tokens: int | None = SHORT_TOKENS,
) -> Request:
    query = Query(model, [{"role": "user", "content": f"{name}: count to twenty."}], tokens)
    return await send_one(target, endpoint, query, name)


async def send_one(
    target: Target,
    endpoint: Endpoint,
    query: Query,
    name: str,
    fields: Json | None = None,
    timers: Timers | None = None,
) -> Request:
    """It closes the transport of any `timers` that it is given."""
    connect_s = min(target.limits.connect_s, _CONNECT_S)
    limits_s = dict.fromkeys(("total_s", "first_token_s", "idle_s"), target.limits.probe_s)
    target = replace(target, limits=replace(target.limits, connect_s=connect_s, **limits_s))
    timers = timers or ticker_for(compiled=False)
    pool = Pool(endpoint, target, timers.transport)
    message = pool.message(f"X-Request-Id: {name}\r\n", encoded_body(query, target, fields))
    request = Request(target, timers)
    try:
        await request.run(pool, message)
    finally:
        timers.stop()
        timers.transport.close()
    return request


def _bare(target: Target) -> Target:
    """Without the fields that a server might refuse."""
    return replace(target, extra_body={}, n=1, ignore_eos=False, include_usage=False)


def _refused(request: Request) -> bool:
    return request.decoder.http.status in (400, 422) or request.status == "stream_error"


def _drop_rejected_default(probed: Probed, request: Request) -> bool:
    """Drop or rename one of our default fields, if it may be why the server refused the request."""
    target, error = probed.target, request.error or ""
    if not _refused(request):
        return False
    takes = DIALECTS[target.api].takes
    options = {}
    if target.ignore_eos is None and "ignore_eos" in takes:
        options["ignore_eos"] = replace(target, ignore_eos=False), "answers may end early"
    if "stream_options" in takes and target.stream and target.include_usage:
        options["stream_options"] = replace(target, include_usage=False), "it may give no usage"
    names_theirs = any(name in error for name in _explicit_fields(target))
    may_rename = "max_completion_tokens" in takes and target.length_field == "max_tokens"
    if may_rename and not names_theirs and "max_tokens" in error:
        renamed = replace(target, length_field="max_completion_tokens")
        options["max_tokens"] = renamed, "max_completion_tokens is sent in its place"
    if "documents" in takes and target.documents_field == "documents" and "texts" in error:
        probed.target = replace(target, documents_field="texts")  # as TEI calls them
        return True
    options = {name: option for name, option in options.items() if name not in target.extra_body}

    error = error.replace("include_usage", "stream_options")
    named = [name for name in options if name in error]
    blames_other = request.status == "stream_error" or names_theirs
    for name in named or ([] if blames_other else options):
        probed.target, consequence = options[name]
        probed.warnings.append(f"The server rejected {name}, so it is left out: {consequence}.")
        return True
    return False


def _explicit_fields(target: Target) -> dict[str, str]:
    """Maps each field that the user added, as an error would spell it, to its scenario key."""
    keys = {name: f"target.extra_body.{name}" for name in target.extra_body if len(name) > 2}
    keys |= {"ignore_eos": "target.ignore_eos"} if target.ignore_eos else {}
    keys |= dict.fromkeys(("'n'", '"n"', "n must"), "target.n") if target.n > 1 else {}
    return keys


def _told(target: Target, request: Request, endpoint: Endpoint) -> str:
    error = one_line(redact(request.error or "", target.secrets), 300).rstrip(".")
    status = request.decoder.http.status
    answered = f" answered {status}" if status else ""
    return f"{endpoint.label}{answered}: {error}"


def _judge(
    probed: Probed, request: Request, endpoint: Endpoint, model: str | None, listed: list[str]
) -> None:
    """Raise if the set-up is wrong. A server that is merely failing or busy is there to be measured."""
    target, status = probed.target, request.decoder.http.status
    probed.pace = probed.pace or pace_of(request)
    if request.status == "ok":
        probed.gives_usage &= request.decoder.reply.output_tokens()[0] is not None
        return
    told = _told(target, request, endpoint)
    if request.status == "timeout":
        if request.decoder.reply.chunk_ns:
            return
        raise TargetError(
            f"{endpoint.label} gave no answer to a probe request in {target.limits.probe_s:g} s. If "
            "the server is only slow, skip the probe with target.check=false."
        )
    if status is None:
        advice = f" {request.remedy or 'Is the server up, and is target.url right?'}"
        if request.status == "truncated" and endpoint.url.startswith("https:"):
            advice = " If it wants our certificate, give target.cert_file and target.key_file."
        raise TargetError(f"{told}.{advice}")
    is_page = b"html" in request.decoder.http.headers.get(b"content-type", b"")
    if (300 <= status < 500 and status not in (408, 429)) or (status < 300 and is_page):
        advice = _ADVICE.get(status, _ADVICE[404]).format(DIALECTS[target.api].key_env)
        if location := request.decoder.http.headers.get(b"location"):
            advice = f"It redirects to {one_line(location.decode(errors='replace'))}; use that URL."
        elif status in (401, 403) and endpoint.headers_after_401:
            advice = (
                "Over plain HTTP we send a key that you did not name only after a 401. To send it "
                f"at once, set target.api_key_env={DIALECTS[target.api].key_env}."
            )
        elif model is None and status not in (401, 403):
            advice += " No model was given, and the server lists none."
        elif listed and model not in listed:
            advice = f"Set target.model to one that it lists: {one_line(', '.join(listed))}."
        error = KeyRefusedError if refuses_key(status, request.error) else TargetError
        raise error(redact(f"{told}. {advice}", target.secrets))
    probed.answered = False
    probed.warnings.append(f"The probe request failed ({told}); the load is sent all the same.")
