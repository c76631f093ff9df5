"""Scripted streams over real sockets, through real clients, into records."""

import asyncio
import json
import os
import random
import signal
import ssl
import zlib

import pandas as pd
import pytest
import trustme

from tests.support.folders import warned
from tests.support.programs import FIXTURES
from tests.support.server import DONE, token, usage

CASES = json.loads((FIXTURES / "stream_cases.json").read_text("utf-8"))


async def play(exchange, framing="chunked"):
    case = CASES[exchange.index]
    headers = {"Transfer-Encoding": None, "Connection": "close"} if framing == "close" else {}
    headers |= {"Content-Encoding": "gzip"} if framing == "gzip" else {}
    exchange.head(
        case.get("http_status", 200), case.get("content_type", "text/event-stream"), **headers
    )
    zipper, at_ms = zlib.compressobj(wbits=31), 0
    for due_ms, text, *span in case["writes"]:
        await asyncio.sleep((due_ms - at_ms) / 1000)
        data, at_ms = text.encode()[slice(*span or [None])], due_ms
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
        "load.rate=50",
        f"load.requests={len(CASES)}",
    ]
    result = run(server, *settings)
    records = result.records
    assert result._folder.read_json("manifest.json")["transport"] == transport

    for case, exchange, (_, record) in zip(CASES, server.load, records.iterrows(), strict=True):
        expect, name = case["expect"], case["name"]
        for column in expect.keys() & {"status", "output_tokens", "output_text", "finish_reason"}:
            assert record[column] == expect[column], name
        assert expect.get("error", "") in str(record["error"]), name
        if "ttft_ms" in expect:
            # Held against when the server really wrote, which on a busy machine is not the script.
            written = [
                at
                for at, write in zip(exchange.written, case["writes"], strict=True)
                if write[0] == expect["ttft_ms"]
            ]
            assert record["first_token_ns"] / 1e9 == pytest.approx(written[0], abs=0.045), name
            assert record["clock"] == "kernel"
        if expect.get("tpot_ms"):
            took_s = (record["last_token_ns"] - record["first_token_ns"]) / 1e9
            scripted_s = expect["tpot_ms"] * (record["output_tokens"] - 1) / 1000
            late_s = [
                at - w[0] / 1000 for at, w in zip(exchange.written, case["writes"], strict=True)
            ]
            assert took_s == pytest.approx(scripted_s, abs=0.045 + max(late_s) - min(late_s)), name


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


def test_a_stalled_client_still_gets_the_true_time_of_a_first_token_that_comes_with_the_head(
    serve, run, resources
):
    async def handler(exchange):
        pid = resources.clients.members[0].pid
        os.kill(pid, signal.SIGSTOP)
        try:
            exchange.head()
            exchange.write(token("a"))
            await asyncio.sleep(0.6)
        finally:
            os.kill(pid, signal.SIGCONT)
        await asyncio.sleep(0.3)
        exchange.write(token("b", "stop") + DONE)
        exchange.end()

    server = serve(handler)
    record = run(server, "target.check=false", "load.requests=1").records.iloc[0]
    assert record["first_token_ns"] / 1e9 == pytest.approx(server.load[0].written[0], abs=0.15)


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

    records = run(serve(handler), "load.requests=6").records
    assert list(records["status"]) == ["ok"] * 6
    assert (records["started_ns"] - records["ready_ns"]).median() < 25e6  # the wait is not our lag


def test_empty_chunks_during_prefill_do_not_stop_the_clock(serve, run):
    async def handler(exchange):
        exchange.head()
        for _ in range(3):
            exchange.write(token(""))
            await asyncio.sleep(0.1)
        for _ in range(4):
            exchange.write(token("a"))
            await asyncio.sleep(0.02)
        exchange.write(token(None, "length") + usage(16, 4) + DONE)
        exchange.end()

    summary = run(
        serve(handler), "load.requests=4", "load.concurrency=4", "slo.ttft_ms=250"
    ).summary
    assert (summary["latency_ms"]["ttft"]["p50"] >= 300, summary["slo"]["attainment"]) == (True, 0)
    assert summary["latency_ms"]["itl"]["count"] == 4 * 3
