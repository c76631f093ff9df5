"""When an API key from the environment is sent."""

import pytest

from orchestrator.deployment.probe import probe
from orchestrator.errors import TargetError
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.read import build, read_settings
from workers.transport.fetch import HttpRequest, fetch


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "MY_KEY"):
        monkeypatch.setenv(name, "sesame")


def scenario(urls, *overrides):
    return build(read_settings({"target": {"url": urls}}, overrides))


def refusing_with(status):
    async def handler(exchange):
        if exchange.headers.get("authorization") != "Bearer sesame":
            return exchange.reply(status, "no key")
        return await exchange.stream()

    return handler


def test_over_plain_http_only_the_server_that_asks_gets_the_key(serve, run):
    side = []
    routes = dict.fromkeys(
        ("/v1/models", "/tokenize", "/metrics", "/version", "/props"),
        lambda exchange: side.append(exchange) or {"data": [{"id": "m"}]},
    )
    open_to_all, locked = serve(routes=routes), serve(refusing_with(401))
    urls = [open_to_all.url, locked.url]
    result = run(urls, "load.rate=50", "load.requests=4", f"telemetry.metrics_urls={urls[0]}")
    assert (result.summary["requests"]["ok"], len(locked.load)) == (4, 2)
    assert {exchange.path for exchange in side} >= {"/v1/models", "/metrics", "/version"}
    assert "sesame" not in str([exchange.headers for exchange in side + open_to_all.seen])


def test_a_side_route_gets_the_key_after_its_own_401(serve):
    server = serve(refusing_with(401))
    target = resolve_target(scenario(server.url), [server.url])
    target.endpoints[0].headers["X-Request-Id"] = "probe"  # so that the handler answers it
    (answer,) = fetch(target, [HttpRequest(target.endpoints[0], server.url, {"prompt": "a"})], 60)
    assert [each.headers.get("authorization") for each in server.seen] == [None, "Bearer sesame"]
    assert answer.status == 200


@pytest.mark.parametrize(
    ("url", "overrides", "sent"),
    [
        ("https://h", [], True),
        ("http://h", ["target.api_key_env=MY_KEY"], True),
        ("http://h", ["target.api_key_env=OPENAI_API_KEY"], True),
        ("http://h", ["target.api=messages"], False),
        ("http://h/openai/deployments/d", [], False),
    ],
)
def test_a_key_goes_at_once_if_it_is_named_or_encrypted(url, overrides, sent):
    (endpoint,) = resolve_target(scenario(url, *overrides), [url]).endpoints
    assert ("sesame" in str(endpoint.headers)) == sent


def test_a_403_is_told_how_to_send_the_key(serve):
    def probed(*overrides):
        target = Setup(scenario(server.url, *overrides), Resources()).target
        return probe(target, ["m"], [], "r", None)

    server = serve(refusing_with(403))
    with pytest.raises(TargetError, match=r"set target\.api_key_env=OPENAI_API_KEY"):
        probed()
    assert probed("target.api_key_env=MY_KEY").answered
