"""Before any load: find the model, and send one request to see that the target takes ours."""

import math
from dataclasses import dataclass, field
from itertools import count
from time import monotonic, monotonic_ns

from msgspec.structs import replace

from orchestrator.console import one_line
from orchestrator.errors import InputError, TargetError
from orchestrator.target.endpoints import side_url
from orchestrator.target.side import Call, fetch, run_async
from workers.dialects import request_body
from workers.dialects.ask import Ask
from workers.load.request import Request
from workers.load.tally import Tally
from workers.load.ticker import Ticker
from workers.orders import Endpoint, Target
from workers.secrets import redact
from workers.wire.pool import Pool
from workers.wire.receiver import Receiver

_LIMIT_S = 20
_CONNECT_S = 5
_TOKENS = 16  # the least that OpenAI's Responses API accepts
_ADVICE = {
    401: "Put the key in $OPENAI_API_KEY, or name its variable with target.api_key_env.",
    404: "Check target.url, target.api and target.model.",
    407: "Put the proxy's login in $HTTP_PROXY or $HTTPS_PROXY.",
}
_ADVICE |= {403: _ADVICE[401], 405: _ADVICE[404]}


@dataclass
class Findings:
    target: Target  # without the default fields that the server rejected
    answered: bool = True
    gives_usage: bool = True
    warnings: list[str] = field(default_factory=list)


def list_models(target: Target) -> list[str]:
    endpoint = target.endpoints[0]
    (answer,) = fetch(target, [Call(endpoint, side_url(endpoint, "/v1/models"))])
    listed = answer.json().get("data")
    ids = [m.get("id") for m in listed if isinstance(m, dict)] if isinstance(listed, list) else []
    return [name for name in ids if isinstance(name, str)]


def probe(target: Target, models: list[str | None], listed: list[str], run_id: str) -> Findings:
    """Try every URL, and every model on the first."""
    findings, serials = Findings(target), count()
    pairs = [(target.endpoints[0], model) for model in models]
    for endpoint, model in pairs + [(endpoint, models[0]) for endpoint in target.endpoints[1:]]:
        while True:
            name = f"{run_id}-probe-{next(serials)}"
            request = run_async(_send(findings.target, endpoint, model, name))
            if not _drop_rejected_default(findings, request):
                break
        if request.decoder.http.status in (400, 422) and (keys := _explicit_fields(target)):
            # Settle whether the user's own fields are to blame, by asking without them.
            bare = replace(
                findings.target, extra_body={}, n=1, ignore_eos=False, include_usage=False
            )
            named = [key for name, key in keys.items() if name in (request.error or "")]
            if named or run_async(_send(bare, endpoint, model, f"{name}-bare")).status == "ok":
                blamed = " or ".join(dict.fromkeys(named or keys.values()))
                raise InputError(f"{_told(target, request, endpoint)}. Remove or change {blamed}.")
        _judge(findings, request, endpoint, model, listed)
    return findings


def await_idle(target: Target, model: str | None, most_s: float) -> None:
    """Wait until a small request stops getting quicker, as it does while a queue empties."""
    target = replace(target, ignore_eos=False, include_usage=False)
    deadline, before_ns = monotonic() + most_s, math.inf
    while monotonic() < deadline:
        name = f"idle-probe-{monotonic_ns()}"
        request = run_async(_send(target, target.endpoints[0], model, name))
        took_ns = request.end_ns - request.started_ns
        if request.status != "timeout" and took_ns > 0.7 * before_ns:
            return
        before_ns = took_ns


async def _send(target: Target, endpoint: Endpoint, model: str | None, name: str) -> Request:
    connect_s = min(target.limits.connect_s, _CONNECT_S)
    limits = replace(target.limits, connect_s=connect_s, total_s=_LIMIT_S)
    target = replace(target, limits=replace(limits, first_token_s=_LIMIT_S, idle_s=_LIMIT_S))
    ask = Ask(model, [{"role": "user", "content": f"{name}: count to twenty."}], _TOKENS)
    receiver = Receiver()
    ticker, pool = Ticker(receiver), Pool(endpoint, target, receiver)
    message = pool.message(f"X-Request-Id: {name}\r\n", request_body(ask, target))
    request = Request(target, ticker, Tally())
    try:
        await request.run(pool, message)
    finally:
        ticker.stop()
        receiver.close()
        await pool.close()
    return request


def _drop_rejected_default(findings: Findings, request: Request) -> bool:
    """Take back one field that we added unasked, if the server may have refused us for it."""
    target, error = findings.target, request.error or ""
    if request.decoder.http.status not in (400, 422) and request.status != "stream_error":
        return False
    openai = target.api in ("chat", "completions")
    options = {}
    if target.ignore_eos is None and target.api not in ("tgi", "embeddings"):
        options["ignore_eos"] = replace(target, ignore_eos=False), "answers may end early"
    if openai and target.stream and target.include_usage:
        options["stream_options"] = replace(target, include_usage=False), "it may give no usage"
    if target.api == "chat" and target.length_field == "max_tokens" and "max_tokens" in error:
        renamed = replace(target, length_field="max_completion_tokens")
        options["max_tokens"] = renamed, "max_completion_tokens is sent in its place"
    options = {name: option for name, option in options.items() if name not in target.extra_body}

    error = error.replace("include_usage", "stream_options")
    named = [name for name in options if name in error]
    blames_other = request.status == "stream_error"
    blames_other |= any(name in error for name in _explicit_fields(target))
    for name in named or ([] if blames_other else options):
        findings.target, consequence = options[name]
        findings.warnings.append(f"The server rejected {name}, so it is left out: {consequence}.")
        return True
    return False


def _explicit_fields(target: Target) -> dict[str, str]:
    """The scenario key behind each field that the user added, by how an error would name it."""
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
    findings: Findings, request: Request, endpoint: Endpoint, model: str | None, listed: list[str]
) -> None:
    """Raise if the set-up is wrong. A server that is merely failing or busy is there to be measured."""
    target, status = findings.target, request.decoder.http.status
    if request.status == "ok":
        findings.gives_usage &= request.decoder.reply.output_tokens()[0] is not None
        return
    told = _told(target, request, endpoint)
    if request.status == "timeout":
        if request.decoder.reply.chunk_ns:
            return
        raise TargetError(
            f"{endpoint.label} gave no answer to a probe request in {_LIMIT_S} s. If the server is "
            "only slow, skip the probe with target.check=false."
        )
    if status is None:
        advised = "target." in (request.error or "")
        advice = "" if advised else " Is the server up, and is target.url right?"
        raise TargetError(f"{told}.{advice}")
    is_page = b"html" in request.decoder.http.headers.get(b"content-type", b"")
    if (300 <= status < 500 and status not in (408, 429)) or (status < 300 and is_page):
        advice = _ADVICE.get(status, _ADVICE[404])
        if location := request.decoder.http.headers.get(b"location"):
            advice = f"It redirects to {one_line(location.decode(errors='replace'))}; use that URL."
        elif model is None and status not in (401, 403):
            advice += " No model was given, and the server lists none."
        elif listed and model not in listed:
            advice = f"Set target.model to one that it lists: {one_line(', '.join(listed))}."
        raise TargetError(redact(f"{told}. {advice}", target.secrets))
    findings.answered = False
    findings.warnings.append(f"The probe request failed ({told}); the load is sent all the same.")
