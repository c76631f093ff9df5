import asyncio
import json
import socket
import ssl
import threading
from pathlib import Path

import pytest
import trustme

from orchestrator.deployment.probe import probe
from orchestrator.errors import InputError, KeyRefusedError, TargetError
from orchestrator.scenario.endpoints import resolve_target, route_url
from orchestrator.scenario.read import build, read_settings
from tests.support.folders import codes, warned
from tests.support.programs import free_port
from tests.support.server import DONE, token
from workers.model.target import Target

MODELS = {"/v1/models": {"data": [{"id": "listed"}]}}


def endpoint(url, *overrides):
    scenario = build(read_settings({"target": {"url": url}}, overrides))
    return resolve_target(scenario, scenario.target.urls).endpoints[0]


@pytest.mark.parametrize("path", ["/x", "/x/", "/x/v1", "/x/v1/", "/x/v1/chat/completions"])
def test_every_form_of_a_base_url(path):
    found = endpoint(f"http://host{path}")
    assert found.url == "http://host/x/v1/chat/completions"
    assert route_url(found, "/v1/models") == "http://host/x/v1/models"
    assert route_url(found, "/metrics") == "http://host/x/metrics"


@pytest.mark.parametrize(
    ("given", "api", "url"),
    [
        ("localhost:8000", "chat", "http://localhost:8000/v1/chat/completions"),
        ("http://h/v1/completions", None, "http://h/v1/completions"),
        (
            "https://h/d/x/chat/completions?api-version=1",
            None,
            "https://h/d/x/chat/completions?api-version=1",
        ),
        ("https://h/v1beta/openai/", None, "https://h/v1beta/openai/chat/completions"),
        ("https://h/openai", None, "https://h/openai/v1/chat/completions"),
        ("https://h/openai/v1/", None, "https://h/openai/v1/chat/completions"),
        (
            "https://h/openai/deployments/d?api-version=1",
            None,
            "https://h/openai/deployments/d/chat/completions?api-version=1",
        ),
        ("http://h/v2", "chat", "http://h/v2/chat/completions"),
        ("http://h", "tgi", "http://h/generate_stream"),
    ],
)
def test_other_urls(given, api, url):
    assert endpoint(given, *([f"target.api={api}"] if api else [])).url == url


@pytest.mark.parametrize("url", ["ftp://host", "http://", "http://host:port", "a b"])
def test_bad_urls(url):
    with pytest.raises(InputError, match="not an HTTP URL"):
        endpoint(url)


def test_localhost_and_ipv6(serve, run):
    assert run(f"localhost:{serve().port}", "load.requests=1").summary["requests"]["ok"] == 1
    try:
        server = serve(host="::1")
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    assert list(run(server, "load.requests=1").records["peer"]) == [f"[::1]:{server.port}"]


def test_a_server_with_only_the_chat_route_behind_a_key(serve, run, monkeypatch):
    async def handler(exchange):
        if exchange.headers.get("authorization") != "Bearer sesame":
            return exchange.reply(401, {"error": {"message": "bad key"}})
        return await exchange.stream()

    server = serve(handler)
    with pytest.raises(KeyRefusedError, match=r"401: bad key.*OPENAI_API_KEY"):
        run(server, "target.model=m", "load.requests=1")
    assert not server.load
    monkeypatch.setenv("MY_KEY", "sesame\n")
    result = run(
        server,
        "target.model=m",
        "target.api_key_env=MY_KEY",
        "target.headers.X-Team=a b",
        "load.requests=2",
    )
    assert (result.summary["requests"]["ok"], len(result.records)) == (2, 2)
    assert server.load[0].headers["x-team"] == "a b"


def test_the_model_is_discovered_and_an_unlisted_one_is_warned_of(serve, run):
    server = serve(routes=MODELS)
    run(server, "load.requests=1")
    assert server.load[0].body["model"] == "listed"
    assert warned(
        run(server, "target.model=other", "load.requests=1").summary,
        "does not list the model other",
    )


def test_a_wrong_model_is_told_the_right_ones(serve, run):
    async def handler(exchange):
        exchange.reply(404, {"error": {"message": "no such model"}})

    with pytest.raises(TargetError, match="one that it lists: listed"):
        run(serve(handler, MODELS), "target.model=typo")


def test_nothing_listening(run, tmp_path):
    with pytest.raises(TargetError, match="Connection refused"):
        run(f"127.0.0.1:{free_port()}")
    assert not list(tmp_path.iterdir())


def test_side_routes_that_return_nonsense_spoil_nothing(serve, run):
    server = serve(
        routes=dict.fromkeys(("/v1/models", "/tokenize", "/metrics", "/version"), b"\xff<nonsense")
    )
    summary = run(server, "load.requests=2", f"telemetry.metrics_urls={server.url}").summary
    assert summary["requests"]["ok"] == 2
    assert warned(summary, "no metrics that we know")


@pytest.mark.parametrize("message", ["Unexpected fields: {}", "bad request"])
def test_rejected_defaults_are_dropped_and_rejected_settings_are_errors(message, serve, run):
    async def handler(exchange):
        if unknown := exchange.body.keys() & {"ignore_eos", "stream_options", "top_k"}:
            return exchange.reply(422, {"detail": message.format(unknown)})
        return await exchange.stream()

    server = serve(handler)
    result = run(server, "load.requests=2")
    assert result.summary["requests"]["ok"] == 2
    assert warned(result.summary, "rejected ignore_eos")
    assert "ignore_eos" not in result._folder.read_json("manifest.json")["request"]
    for setting in ("target.ignore_eos=true", "target.extra_body.top_k=5"):
        with pytest.raises(InputError, match=setting.partition("=")[0]):
            run(server, setting)


def test_max_tokens_is_renamed_for_a_server_that_wants_that(serve, run):
    async def handler(exchange):
        if "max_tokens" in exchange.body:
            return exchange.reply(400, {"error": {"message": "'max_tokens' is not supported"}})
        return await exchange.stream()

    server = serve(handler)
    run(server, "load.requests=1")
    assert (server.load[0].body["max_completion_tokens"], server.load[0].body["ignore_eos"]) == (
        4,
        True,
    )


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "llm.invalid").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


def test_a_self_signed_certificate(serve, run, tls, tmp_path):
    server = serve(tls=tls)
    with pytest.raises(TargetError, match=r"TLS certificate.*target\.ca_file"):
        run(server)
    for way_out in (f"target.ca_file={tmp_path}/ca.pem", "target.insecure=true"):
        records = run(server, way_out, "load.requests=3").records
        assert (list(records["status"]), list(records["retries"])) == (["ok"] * 3, [0] * 3)


def test_proxies_come_from_the_environment_but_never_for_loopback(
    serve, run, tls, tmp_path, monkeypatch
):
    secure = serve(tls=tls)

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def proxying(exchange):
        if exchange.method != "CONNECT":
            return await exchange.stream()
        reader, writer = await asyncio.open_connection("127.0.0.1", secure.port)
        exchange.writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return await asyncio.gather(pipe(exchange.reader, writer), pipe(reader, exchange.writer))

    proxy = serve(proxying)
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:word@127.0.0.1:{proxy.port}")
    monkeypatch.setenv("no_proxy", "near.invalid")
    assert endpoint("http://near.invalid").proxy is endpoint("http://127.0.0.2").proxy is None
    assert endpoint("http://localhost").proxy is endpoint("http://[::1]").proxy is None

    assert run("http://llm.invalid", "load.requests=2").summary["requests"]["ok"] == 2
    assert proxy.load[0].path == "http://llm.invalid/v1/chat/completions"
    assert (
        run("https://llm.invalid", f"target.ca_file={tmp_path}/ca.pem", "load.requests=2").summary[
            "requests"
        ]["ok"]
        == 2
    )
    assert {e.headers["proxy-authorization"] for e in proxy.seen} == {"Basic bWU6d29yZA=="}
    assert "proxy-authorization" not in secure.load[0].headers


def test_several_urls_take_turns_and_have_their_own_groups(serve, run):
    servers = serve(), serve()
    groups = run([each.url for each in servers], "load.requests=10").summary["groups"]
    assert [exchange.index // 2 for exchange in servers[1].load] == [0, 1, 2, 3, 4]
    answered = {url.split("/v1")[0]: group["ok"] for url, group in groups["url"].items()}
    assert answered == {each.url: 5 for each in servers}
    assert set(groups["peer"]) == {f"127.0.0.1:{each.port}" for each in servers}


@pytest.mark.parametrize("place", ["key", "header", "login", "query"])
def test_secrets_reach_no_file(place, serve, run, monkeypatch, capfd):
    async def echoing(exchange):
        if exchange.index % 2 or refuse:
            return exchange.reply(403, f"rejected canary-1 in {exchange.path} {exchange.headers}")
        return await exchange.stream()

    refuse, server = False, serve(echoing)
    urls = {
        "login": server.url.replace("//", "//me:canary-1@"),
        "query": f"{server.url}?key=canary-1",
    }
    settings = ["target.headers.X-Token=Token canary-1"] if place == "header" else []
    settings += ["target.api_key_env=OPENAI_API_KEY"] if place == "key" else []
    settings += ["target.api_key_env=OPENAI_API_KEY"]
    monkeypatch.setenv("OPENAI_API_KEY", "canary-1" if place == "key" else "")
    result = run(urls.get(place, server.url), *settings, "load.requests=4", page=True)
    refuse = True
    with pytest.raises(TargetError) as refusal:
        run(urls.get(place, server.url), *settings)

    sent = server.load[0].path + str(server.load[0].headers)
    assert "canary-1" in sent or "bWU6Y2FuYXJ5LTE=" in sent
    texts = [
        path.read_bytes().decode("latin-1")
        for path in Path(result.dir).rglob("*")
        if path.is_file()
    ]
    texts += [result.records.to_csv(), str(refusal.value), *capfd.readouterr()]
    assert not [text for text in texts if "canary-1" in text or "bWU6Y2FuYXJ5LTE=" in text]


def test_a_host_that_never_completes_the_handshake_runs_into_the_connect_limit(run, monkeypatch):
    monkeypatch.setattr("orchestrator.run.site.list_models", lambda _: [{}])  # it has its own limit
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(TargetError, match=r"target\.timeouts\.connect"):
            run(
                url,
                "target.timeouts.connect=0.3",
                "target.model=m",
                "tokenizer.mode=none",
                "target.max_context=99",
            )


def test_side_routes_follow_a_base_that_takes_no_v1():
    assert (
        route_url(endpoint("https://h/v1beta/openai"), "/v1/models")
        == "https://h/v1beta/openai/models"
    )


@pytest.mark.parametrize(
    ("url", "api", "anthropic", "sent"),
    [
        (
            "https://x.openai.azure.com/openai/deployments/d",
            "chat",
            "",
            {"Authorization": "Bearer theirs", "api-key": "theirs"},
        ),
        ("https://h", "chat", "ours", {"Authorization": "Bearer theirs"}),
        ("https://h", "messages", "ours", {"Authorization": "Bearer ours", "x-api-key": "ours"}),
        ("https://h", "messages", "", {"Authorization": "Bearer theirs", "x-api-key": "theirs"}),
        ("https://api.anthropic.com", "messages", "", {}),
        ("https://api.anthropic.com", "chat", "ours", {"Authorization": "Bearer ours"}),
    ],
)
def test_each_host_gets_its_own_key(url, api, anthropic, sent, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    monkeypatch.setenv("ANTHROPIC_API_KEY", anthropic)
    found = endpoint(url, f"target.api={api}")
    headers = found.headers | found.headers_after_401
    assert {name: value for name, value in headers.items() if name != "anthropic-version"} == sent


def test_no_proxy_takes_address_ranges(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", ".near.invalid, 10.0.0.0/8,fd00::/8")
    hosts = ("10.1.2.3", "[fd00::5]:80", "a.near.invalid", "11.1.2.3", "10.invalid")
    assert [endpoint(f"http://{host}").proxy is None for host in hosts] == [True] * 3 + [False] * 2


def test_mutual_tls(serve, run, tls, tmp_path):
    (ours := trustme.CA()).configure_trust(tls)
    tls.verify_mode, identity = ssl.CERT_REQUIRED, ours.issue_cert("client.invalid")
    identity.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    identity.private_key_pem.write_to_path(tmp_path / "key.pem")
    server, keys = serve(tls=tls), [f"target.ca_file={tmp_path}/ca.pem", "load.requests=2"]
    with pytest.raises(TargetError, match=r"target\.cert_file"):
        run(server, *keys)
    keys.append(f"target.cert_file={tmp_path}/cert.pem")
    with pytest.raises(InputError, match=r"target\.key_file"):
        run(server, *keys)
    result = run(server, *keys, f"target.key_file={tmp_path}/key.pem")
    assert result.summary["requests"]["ok"] == 2
    assert "PRIVATE KEY" not in Path(result.dir, "manifest.json").read_text()


def test_https_to_a_plain_port_says_so(run):
    with socket.create_server(("127.0.0.1", 0)) as plain:

        def answer():
            with plain.accept()[0] as connection:
                connection.recv(9999)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                connection.recv(9999)

        threading.Thread(target=answer, daemon=True).start()
        target = Target([endpoint(f"https://127.0.0.1:{plain.getsockname()[1]}")])
        with pytest.raises(TargetError, match="write http://"):
            probe(target, ["m"], [], "r", None)


def test_the_probe_asks_for_a_length_that_the_users_fields_allow(serve, run):
    async def handler(exchange):
        if exchange.body["min_tokens"] > exchange.body["max_tokens"]:
            return exchange.reply(400, "min_tokens must be at most max_tokens")
        return await exchange.stream(gap_s=0)

    server, keys = serve(handler), ["target.extra_body.min_tokens=100", "load.requests=1"]
    result = run(server, *keys, "dataset.output_tokens=200")
    assert (result.summary["tokens"]["output"], "probe" in codes(result.summary)) == (200, False)
    with pytest.raises(InputError, match="min_tokens"):
        run(server, *keys, "dataset.output_tokens=50")


def test_a_plain_header_is_masked_in_the_manifest_but_spoils_no_label_or_answer(serve, run):
    async def handler(exchange):
        if exchange.id.endswith("-1"):
            return exchange.reply(500, f"prod is down: {exchange.headers['x-mine']}")
        return exchange.reply(200, token("the product", "stop") + DONE, X_Pool="prod-a")

    headers = "target.headers={X-Env: prod, X-Mine: canary-1}"
    keys = ["target.group_by_header=X-Pool", "output.text=true", "load.requests=2"]
    result = run(serve(handler), headers, *keys)
    assert list(result.summary["groups"]["header"]) == ["prod-a"]
    assert (result.records["output_text"][0], result.records["error"][1]) == (
        "the product",
        "prod is down: ***",
    )
    assert '"X-Env": "***"' in Path(result.dir, "manifest.json").read_text()


def test_the_probe_sends_a_datasets_own_request_salted_short_and_with_no_session(
    serve, run, tmp_path
):
    async def refuses_tools(exchange):
        if "tools" in exchange.body:
            return exchange.reply(400, {"error": {"message": "tool choice requires a parser"}})
        return await exchange.stream(4)

    def rows_with_tools(count):
        tools = [{"type": "function", "function": {"name": "f"}}]
        rows = [{"prompt": f"row {n}"} | ({"tools": tools} if n < count else {}) for n in range(9)]
        (path := tmp_path / f"{count}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return f"dataset.path={path}", "dataset={shuffle: false, output_tokens: 500}"

    server = serve(refuses_tools)
    with pytest.raises(TargetError, match=r"refuses the dataset's first 8 .*requires a parser"):
        run(server, *rows_with_tools(9))
    first = next(each for each in server.seen if "tools" in each.body)
    assert (first.body["max_tokens"], "x-session-id" in first.headers) == (16, False)
    assert first.prompt.endswith("row 0") and first.prompt != "row 0"
    assert not server.load
    summary = run(server, *rows_with_tools(1)).summary
    assert summary["requests"]["ok"] == 8
    assert "first request was refused" in str(summary["findings"])
