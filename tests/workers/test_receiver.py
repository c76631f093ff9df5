"""Both transports, in this process, so that tests can hold them up or take parts of them away."""

import asyncio
import ctypes
import gc
import select
import socket
import ssl
import time

import msgspec
import numpy as np
import pytest
import trustme

from scripts.benchmarks.referee import referee
from tests.support.programs import program
from tests.support.server import DONE, token
from tests.support.transports import need_compiled
from tests.workers.test_decoder import CAPTURES
from tests.workers.test_decoder import decode as decode_whole
from tests.workers.test_repeats import by_chunk
from workers.client import request, ticker
from workers.client.client import Client
from workers.client.counters import Counters
from workers.client.polling import ticker_for
from workers.model.assignment import Assignment, Sender, Stage
from workers.model.record import decode
from workers.model.session import Session, Step, chained
from workers.model.target import Endpoint, Limits, Target
from workers.transport import dial
from workers.transport.receiver import Receiver


def send(server, requests, transport, meanwhile=None, tokens=None, in_turn=False, **options):
    """The counts and the records of a client that sends its requests all at once, or in turn."""
    target = Target([Endpoint(f"{server.url}/v1/chat/completions", "it")], **options)
    steps = [Step(["p"], None, tokens)]
    plan = [Session(n, n, None if in_turn else 0, steps) for n in range(requests)]
    how = {"closed_loop": True, "stages": [Stage(0, 1, 1, 1)]} if in_turn else {}

    async def run():
        client = Client(
            Assignment("r", target, [Sender()], keep_text=True, **how),
            ticker_for(compiled=transport == "compiled"),
        )
        client.supply([msgspec.msgpack.encode(plan), None])
        await asyncio.gather(
            client.run(time.monotonic_ns()), meanwhile(client) if meanwhile else asyncio.sleep(0)
        )
        return client.report()

    counters, batches = asyncio.run(run())
    records = decode(batch.message for batch in batches).sort_by("request_index")
    return counters, records.to_pylist()


def held_for(seconds, requests):
    async def hold(client):
        while (counters := client.report()[0]).started < requests or counters.waiting:
            await asyncio.sleep(0.01)
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # which keeps the GIL

    return hold


def test_every_capture_over_a_socket(serve, transport):
    async def replay(exchange):
        for read in by_chunk(CAPTURES[exchange.index].read_bytes()):
            exchange.writer.write(read)
            await asyncio.sleep(0.002)
        exchange.writer.close()

    _, records = send(serve(replay), len(CAPTURES), transport, keepalive=False)
    for path, record in zip(CAPTURES, records, strict=True):
        whole = decode_whole(path.read_bytes())
        assert record["status"] == whole.outcome[0], path.name
        if record["status"] == "ok":
            assert record["output_text"] == whole.reply.choices[0].answer.decode(), path.name
            assert whole.reply.output_tokens()[0] in (None, record["output_tokens"]), path.name


def test_without_kernel_times_or_epoll_reads_are_stamped_in_user_space(
    serve, transport, monkeypatch
):
    server = serve(lambda exchange: exchange.stream(3, first_s=0.1, gap_s=0.1))
    monkeypatch.setattr(dial, "ask_for_stamps", lambda _: None)
    monkeypatch.delattr(select, "epoll")
    _, (record,) = send(server, 1, transport)
    assert (record["status"], record["clock"], len(record["chunk_offset_ns"])) == ("ok", "user", 3)
    assert record["chunk_offset_ns"][0] >= 100e6
    assert record["chunk_offset_ns"][2] >= 300e6


def test_our_own_stall_is_never_the_servers_timeout(transport, tmp_path, monkeypatch):
    monkeypatch.setattr(ticker, "_SLICE_NS", 0)
    program("cc")
    with referee(tmp_path, 20, 100) as server:
        counters, records = send(
            server, 60, transport, held_for(1.5, 60), 25, limits=Limits(idle_s=1)
        )
    assert [record["status"] for record in records] == ["ok"] * 60
    assert (counters.ended, counters.waiting, counters.chunks) == (60, 0, 60 * 25)
    assert counters.stalls >= 1


def test_a_held_interpreter_merges_chunks_only_in_python(transport, tmp_path):
    program("cc")
    with referee(tmp_path, 20, 100) as server:
        _, records = send(server, 8, transport, held_for(1, 8), 15)
    shared = sum(15 - len(set(record["chunk_offset_ns"])) for record in records)
    assert shared <= 8 if transport == "compiled" else shared >= 8 * 7
    for record in records if transport == "python" else ():
        assert max(record["merged_slack_ns"]) > 0.9e9


def test_an_answer_that_only_its_connection_ends_is_no_longer_waited_for(serve, transport):
    async def handler(exchange):
        body = b'{"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}'
        exchange.writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)
        exchange.writer.close()

    counters, records = send(serve(handler), 3, transport, stream=False)
    assert ([record["status"] for record in records], counters.waiting) == (["ok"] * 3, 0)


def test_more_than_the_thread_will_hold_waits_in_the_socket(serve):
    async def handler(exchange):
        exchange.head()
        exchange.write(token("a"))
        await asyncio.sleep(0.05)
        exchange.write(token("x" * 999) * 9000 + token("z", "stop") + DONE)
        exchange.end()

    async def hold(client):
        await held_for(0, 1)(client)
        time.sleep(0.5)

    need_compiled()
    _, (record,) = send(serve(handler), 1, "compiled", hold)
    assert (record["status"], record["output_text"]) == ("ok", "a" + "x" * 999 * 9000 + "z")


@pytest.fixture
def tls():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    return context


def test_tls_sessions_are_resumed(serve, tls, transport):
    resumed = []

    async def handler(exchange):
        resumed.append(exchange.writer.get_extra_info("ssl_object").session_reused)
        await exchange.stream()

    send(serve(handler, tls=tls), 4, transport, in_turn=True, insecure=True, keepalive=False)
    assert resumed == [False, True, True, True]


def test_an_encrypted_ending_of_the_usual_size_is_noticed_by_the_silence(serve, tls, monkeypatch):
    """If it were not, each would wait for the next check of its timeouts, which is a minute away."""

    async def handler(exchange):
        exchange.head()
        for _ in range(60):
            exchange.write(token("abc"))
            await asyncio.sleep(0.004)
        last = token("a", "stop").encode()
        exchange.writer.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(last), last))

    need_compiled()
    for name in ("least_pause_ns", "most_pause_ns"):
        monkeypatch.setattr(ticker.AlarmTicker, name, 60 * 10**9)
    _, records = send(serve(handler, tls=tls), 6, "compiled", in_turn=True, insecure=True)
    assert [record["status"] for record in records] == ["ok"] * 6
    assert np.median([record["started_ns"] - record["ready_ns"] for record in records]) < 30e9


def test_a_pass_that_runs_out_of_time_is_finished_by_the_next_call():
    receiver, pairs, connections = Receiver(), [socket.socketpair() for _ in range(60)], []
    for ours, theirs in pairs:
        ours.setblocking(False)
        connections.append(receiver.add(ours, "peer", None))
        connections[-1].listen(lambda: None)
        theirs.send(b"x")
    sent_ns = time.monotonic_ns()

    receiver.woken(0)
    assert receiver.catch_up(until_ns=0)
    unread = [connection for connection in connections if not connection.reads]
    assert 0 < len(unread) < 60
    assert receiver.read_until_ns < sent_ns
    receiver.drop(unread.pop())
    assert not receiver.catch_up(ticker.NEVER_NS)
    assert [connection.take_reads().data for connection in unread] == [b"x"] * len(unread)
    assert receiver.read_until_ns >= sent_ns

    receiver.close()
    for _, theirs in pairs:
        theirs.close()


def test_a_client_with_little_to_read_sleeps(serve, transport, monkeypatch):
    server = serve(lambda exchange: exchange.stream(5, first_s=0.2, gap_s=0.2))
    ticks, tick = [], ticker.Ticker._tick
    monkeypatch.setattr(ticker.Ticker, "_tick", lambda self: ticks.append(tick(self)))
    _, (record,) = send(server, 1, transport)
    assert (
        len(ticks) < (record["end_ns"] - record["sent_ns"]) / 4e6
    )  # polling ticks each millisecond
    assert (len(record["chunk_offset_ns"]), record["merged_chunk"]) == (5, None)


def test_a_request_that_is_made_ready_early_leaves_on_time_or_not_at_all(serve, transport):
    server = serve()
    steps, target = (
        [Step(["p"], None, 1)],
        Target([Endpoint(f"{server.url}/v1/chat/completions", "it")]),
    )
    plan = [Session(n, n, 100_000_000 * n, steps) for n in range(1, 30)]

    async def run():
        client = Client(
            Assignment("r", target, [Sender()]), ticker_for(compiled=transport == "compiled")
        )
        client.supply([msgspec.msgpack.encode(plan), None])
        began, began_ns = time.time(), time.monotonic_ns()
        running = asyncio.create_task(client.run(began_ns))
        while len(server.seen) < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep((97e6 - (time.monotonic_ns() - began_ns)) % 1e8 / 1e9)
        client.halt()  # 3 ms before the next is due, if the machine allows
        await running
        await asyncio.sleep(0.2)
        return began, decode(batch.message for batch in client.report()[1])

    began, records = asyncio.run(run())
    assert all(each.arrived >= began + each.index / 10 for each in server.load)
    sent = [row["request_index"] for row in records.to_pylist() if row["sent_ns"]]
    assert sorted(sent) == [each.index for each in server.load] != []


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (token("z", "stop") + DONE, "ok"),
        (token("z", "abort"), "stream_error"),
        (token("z"), "truncated"),
    ],
)
def test_a_stream_whose_slot_was_handed_on_is_still_read_to_its_end(
    serve, transport, ending, status, monkeypatch
):
    """Its rest is left undecoded until the client is halted."""

    async def handler(exchange):
        exchange.head()
        exchange.write(token("a"))
        while latest[0].waiting or latest[0].started <= exchange.index:
            await asyncio.sleep(0.01)
        exchange.writer.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(ending), ending.encode()))

    async def halt_once_over(client):
        while latest[0].ended < 3:
            await asyncio.sleep(0.01)
            latest[0] = client.report()[0]
        client.halt()

    latest = [Counters()]
    monkeypatch.setattr(request, "_SUCCESSORS_FIRST_NS", 10**12)
    server = serve(handler)
    counters, records = send(server, 3, transport, halt_once_over, in_turn=True)
    assert [record["status"] for record in records] == [status] * 3
    assert [r["due_ns"] for r in records[1:]] == [r["end_ns"] for r in records[:-1]]
    assert (counters.started, counters.ended, server.connections) == (3, 3, 1)


def test_a_client_that_is_far_behind_catches_up_in_short_turns(serve, transport):
    target = Target([Endpoint(f"{serve().url}/v1/chat/completions", "it")])
    plan = [Session(n, n, 0, [Step(["p"], None, 1)]) for n in range(100)]

    async def run():
        client = Client(
            Assignment("r", target, [Sender()]), ticker_for(compiled=transport == "compiled")
        )
        client.supply([msgspec.msgpack.encode(plan), None])
        running, started = asyncio.create_task(client.run(time.monotonic_ns() - 10**9)), [0]
        while started[-1] < len(plan):
            await asyncio.sleep(0)
            started.append(client.report()[0].started)
        await running
        return started, client.report()[0]

    started, counters = asyncio.run(run())
    assert (np.diff(started).max() <= 10, counters.ok) == (True, 100)


def test_a_clock_that_is_corrected_during_a_pause_only_delays_the_next_turn(serve, transport):
    target = Target([Endpoint(f"{serve().url}/v1/chat/completions", "it")])
    steps = chained([Step(["p"], None, 1), Step(["q"], None, 1, pause_s=1)])

    async def run():
        client = Client(
            Assignment("r", target, [Sender()]), ticker_for(compiled=transport == "compiled")
        )
        client.supply([msgspec.msgpack.encode([Session(0, 0, 0, steps)]), None])
        running = asyncio.create_task(client.run(time.monotonic_ns()))
        while not client.report()[0].ended:
            await asyncio.sleep(0.01)
        client.offset_ns -= 500_000_000
        await running
        return client.report()[0]

    assert asyncio.run(run()).ok == 2


def test_requests_leave_no_reference_cycles(serve, transport):
    """A client hardly collects garbage."""
    server, found = serve(), []
    for requests in (2, 32):
        gc.collect(0)
        gc.disable()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            send(server, requests, transport, tokens=3, in_turn=True)
            gc.collect(0)
            found.append(sum(type(each).__module__.startswith("workers.") for each in gc.garbage))
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.enable()
    assert found[1] < found[0] + 30
