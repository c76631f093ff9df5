"""Scripted streams over real sockets, through real clients, into records.

Their times are checked in test_stream_times.py.
"""

import asyncio
import json
import os
import random
import signal
import ssl
import time
import zlib
from pathlib import Path

import pandas as pd
import pytest
import trustme

from tests.support.folders import warned
from tests.support.programs import FIXTURES, wait_for
from tests.support.server import DONE, token, usage

CASES = json.loads((FIXTURES / "stream_cases.json").read_text("utf-8"))


async def play(exchange, framing="chunked"):
    case = CASES[exchange.index]
    headers = {"Transfer-Encoding": None, "Connection": "close"} if framing == "close" else {}
    headers |= {"Content-Encoding": "gzip"} if framing == "gzip" else {}
    exchange.head(
        case.get("http_status", 200), case.get("content_type", "text/event-stream"), **headers
    )
    zipper = zlib.compressobj(wbits=31)
    for _, text, *span in case["writes"]:
        await asyncio.sleep(0.02)  # so that writes are mostly read one by one
        data = text.encode()[slice(*span or [None])]
        if framing == "close":
            exchange.write("")
            exchange.writer.write(data)
        else:
            exchange.write(
                zipper.compress(data) + zipper.flush(zlib.Z_SYNC_FLUSH)
                if framing == "gzip"
                else data
            )
    if case.get("end") == "reset":
        await asyncio.sleep(0.05)
        exchange.reset()
    elif framing == "close":
        exchange.writer.close()
    else:
        exchange.end()


@pytest.mark.parametrize("framing", ["chunked", "close", "gzip", "tls"])
def test_every_scripted_case(framing, transport, serve, run, tmp_path):
    tls, settings = None, [f"cluster.transport={transport}"]
    if framing == "tls":
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        settings += [f"target.ca_file={tmp_path}/ca.pem"]
    server = serve(lambda exchange: play(exchange, framing), tls=tls)
    settings += [
        "target.check=false",
        "output.text=true",
        "load.rate=500",
        f"load.requests={len(CASES)}",
    ]
    result = run(server, *settings)
    records = result.records
    assert result._folder.read_json("manifest.json")["transport"] == transport

    for case, (_, record) in zip(CASES, records.iterrows(), strict=True):
        expect, name = case["expect"], case["name"]
        for column in expect.keys() & {"status", "output_tokens", "output_text", "finish_reason"}:
            assert record[column] == expect[column], name
        assert expect.get("error", "") in str(record["error"]), name
        assert "ttft_ms" not in expect or record["clock"] == "kernel", name


def test_noise_never_stops_a_run(serve, run):
    async def handler(exchange):
        noise = random.Random(exchange.index).randbytes(300)
        if exchange.index % 2:
            exchange.reply(200, b"data: " + noise + b"\n\n")
        else:
            exchange.writer.write(noise)
            exchange.writer.close()

    result = run(serve(handler), "target.check=false", "load.rate=200", "load.requests=40")
    assert set(result.records["status"]) <= {"stream_error", "truncated"}
    assert (len(result.records), result.exit_code) == (40, 5)


def unread_bytes(exchange):
    """What waits in the client's socket, which the kernel would merge with the next write."""
    ends = [exchange.writer.get_extra_info(name)[1] for name in ("peername", "sockname")]
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    (queues,) = [row[4] for row in rows if [int(end[-4:], 16) for end in row[1:3]] == ends]
    return int(queues.partition(":")[2], 16)


def test_a_stalled_client_still_gets_the_true_time_of_a_first_token_that_comes_with_the_head(
    serve, run, resources
):
    async def handler(exchange):
        pid = resources.clients.members[0].pid
        os.kill(pid, signal.SIGSTOP)
        try:
            exchange.head()
            exchange.write(token("a"))
            left.append(time.time())
            await asyncio.sleep(0.6)
        finally:
            os.kill(pid, signal.SIGCONT)
        await asyncio.to_thread(wait_for, lambda: not unread_bytes(exchange))
        exchange.write(token("b", "stop") + DONE)
        exchange.end()

    left, server = [], serve(handler)
    result = run(server, "target.check=false", "load.requests=1")
    (client,) = result._folder.read_json("manifest.json")["clients"]
    leeway_s = 0.01 + client["clock_uncertainty_ns"] / 1e9
    first_s = result.records["first_token_ns"][0] / 1e9
    assert server.load[0].written[0] - leeway_s < first_s < left[0] + leeway_s


def test_tokens_per_s_without_usage_are_estimated_or_counted_but_never_assumed(serve, run, tekken):
    async def handler(exchange):
        exchange.head()
        for text in ("one two", " three", " four five"):
            await asyncio.sleep(0.01)
            exchange.write(token(text))
        exchange.write(DONE)
        exchange.end()

    server = serve(handler)
    settings = ["dataset.output_tokens=100", "load.requests=2"]
    estimated = run(server, *settings, "tokenizer.mode=none")
    assert set(
        zip(
            estimated.records["output_tokens"], estimated.records["token_count_source"], strict=True
        )
    ) == {(3, "estimate")}
    assert warned(estimated.summary, "estimates")
    counted = run(server, *settings, f"tokenizer.name={tekken}").records.iloc[0]
    assert list(counted[["input_tokens", "output_tokens", "token_count_source"]]) == [
        16,
        5,
        "tokenizer",
    ]
    assert pd.isna(counted["output_text"])


def test_tokens_that_arrive_in_one_write_are_noticed(serve, run):
    async def handler(exchange):
        await asyncio.sleep(0.05)
        exchange.reply(200, token("a") * 19 + token("a", "length") + usage(16, 20) + DONE)

    assert warned(run(serve(handler), "load.requests=5").summary, "buffers the stream")


def test_a_body_that_stays_open_after_the_end_marker(serve, run):
    async def handler(exchange):
        exchange.head()
        exchange.write(token("a", "stop") + DONE)
        await asyncio.sleep(60)

    records = run(serve(handler), "load.requests=2").records
    assert list(records["status"]) == ["ok"] * 2
