"""How real clients open, reuse and close real sockets."""

import asyncio

import pytest

from tests.support.folders import judged, record
from tests.support.programs import wait_for
from tests.support.server import token


def test_there_is_no_hidden_limit_on_open_streams(serve, run):
    everyone = asyncio.Event()

    async def handler(exchange):
        if len(server.seen) == 101:
            everyone.set()
        await everyone.wait()
        await exchange.stream()

    server = serve(handler)
    summary = run(server, "target.check=false", "load.concurrency=101", "load.requests=101").summary
    assert (summary["requests"]["ok"], summary["streams"]["open"]["max"]) == (101, 101)


def test_a_request_that_is_read_and_dropped_on_a_kept_connection_is_a_failure(serve, run):
    async def handler(exchange):
        return exchange.writer.close() if exchange.reused else await exchange.stream()

    result = run(server := serve(handler), "load.requests=4")
    assert list(result.records["status"]) == ["ok", "truncated"] * 2
    assert (len(server.load), result.summary["retries"]) == (4, 0)


def test_the_summary_counts_retries():
    assert judged([record([50], retries=count) for count in (0, 1, 1)]).retries == 2


def test_a_new_connection_that_is_closed_is_a_failure_and_no_retry(serve, run):
    async def handler(exchange):
        exchange.writer.close()

    server = serve(handler)
    records = run(server, "target.check=false", "load.requests=2").records
    assert (list(records["status"]), len(server.load)) == (["truncated"] * 2, 2)


@pytest.mark.parametrize(("keepalive", "connections"), [("true", 1), ("false", 6)])
def test_connections_are_kept_alive_unless_asked(keepalive, connections, serve, run):
    server = serve()
    run(
        server,
        "target.check=false",
        "target.model=m",
        "tokenizer.mode=none",
        "load.requests=6",
        f"target.keepalive={keepalive}",
    )
    assert server.connections == connections


def test_a_prompt_larger_than_the_socket_buffer(serve, run):
    server = serve()
    summary = run(server, "dataset.input_tokens=2000000", "load.requests=2").summary
    assert summary["tokens"]["input"] == 4_000_000


@pytest.mark.parametrize(
    ("key", "status"),
    [
        ("load.cancel={fraction: 1, after_chunks: 1}", "cancelled"),
        ("target.timeouts.idle=0.1", "timeout"),
        ("load={duration: 0.5, drain: 0.1}", "unfinished"),
    ],
)
def test_the_server_sees_us_hang_up(key, status, serve, run):
    async def handler(exchange):
        exchange.head()
        exchange.write(token("a"))
        try:
            await exchange.reader.read()
        finally:
            hung_up.append(exchange.id)

    hung_up, length = [], [] if "duration" in key else ["load.requests=1"]
    records = run(serve(handler), "target.check=false", "load.concurrency=1", key, *length).records
    assert list(records["status"]) == [status]
    assert wait_for(lambda: hung_up) == list(records["request_id"])


def test_refused_connections_show_that_the_server_has_died(serve, run):
    async def handler(exchange):
        return server.die() if exchange.index == 5 else await exchange.stream()

    server = serve(handler)
    result = run(server, "load.requests=8")
    assert (result.summary["state"], result.exit_code) == ("target_died", 5)
