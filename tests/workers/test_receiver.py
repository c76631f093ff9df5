"""The receive path, in this process, so that tests can hold it up or take parts of it away."""

import asyncio
import select
import socket
import time

import msgspec

from workers.load import ticker
from workers.load.client import Client
from workers.orders import Conversation, Dataset, Endpoint, Limits, Orders, Target, Turn
from workers.records import decode
from workers.wire import pool
from workers.wire.receiver import Connection, Receiver


def send(server, requests, meanwhile=None, **options):
    """The tally and the records of a client that sends all its requests at once."""
    target = Target([Endpoint(f"{server.url}/v1/chat/completions", "it")], **options)
    plan = [Conversation(n, n, 0, 0, [Turn(prompt="p")]) for n in range(requests)]

    async def run():
        client = Client(Orders("r", target, [Dataset()]))
        client.supply([msgspec.msgpack.encode(plan), None])
        await asyncio.gather(
            client.run(time.monotonic_ns()), meanwhile(client) if meanwhile else asyncio.sleep(0)
        )
        return client.report()

    tally, batches = asyncio.run(run())
    return tally, decode(batch.message for batch in batches).to_pylist()


def test_without_kernel_times_or_epoll_reads_are_stamped_in_user_space(serve, monkeypatch):
    server = serve(lambda exchange: exchange.stream(3, first_s=0.1, gap_s=0.1))
    monkeypatch.setattr(pool, "ask_for_stamps", lambda _: None)
    monkeypatch.delattr(select, "epoll")
    _, (record,) = send(server, 1)
    assert (record["status"], record["clock"], len(record["chunk_offset_ns"])) == ("ok", "user", 3)
    assert record["chunk_offset_ns"][0] >= 100e6
    assert record["chunk_offset_ns"][2] >= 300e6


def test_our_own_stall_is_never_the_servers_timeout(serve, monkeypatch):
    server = serve(lambda exchange: exchange.stream(25, gap_s=0.1))
    monkeypatch.setattr(ticker, "_SLICE_NS", 0)

    async def stall(client):
        while (tally := client.report()[0]).started < 60 or tally.waiting:
            await asyncio.sleep(0.01)
        time.sleep(1.5)

    tally, records = send(server, 60, stall, limits=Limits(idle_s=1))
    assert [record["status"] for record in records] == ["ok"] * 60
    assert (tally.ended, tally.waiting, tally.chunks) == (60, 0, 60 * 25)
    assert tally.stalls >= 1


def test_an_answer_that_only_its_connection_ends_is_no_longer_waited_for(serve):
    async def handler(exchange):
        body = b'{"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}'
        exchange.writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)
        exchange.writer.close()

    tally, records = send(serve(handler), 3, stream=False)
    assert ([record["status"] for record in records], tally.waiting) == (["ok"] * 3, 0)


def test_a_pass_that_runs_out_of_time_is_finished_by_the_next_call():
    receiver, pairs = Receiver(), [socket.socketpair() for _ in range(60)]
    connections = [Connection(ours, "peer", None) for ours, _ in pairs]
    for connection, (ours, theirs) in zip(connections, pairs, strict=True):
        ours.setblocking(False)
        connection.begin(lambda: None, eager=False)
        receiver.add(connection)
        theirs.send(b"x")
    sent_ns = time.monotonic_ns()

    receiver.drain(until_ns=0)
    unread = [connection for connection in connections if not connection.reads]
    assert 0 < len(unread) < 60
    assert receiver.mid_pass and receiver.read_until_ns < sent_ns
    receiver.drop(unread.pop())
    receiver.drain()
    assert [connection.reads[0] for connection in unread] == [b"x"] * len(unread)
    assert not receiver.mid_pass and receiver.read_until_ns >= sent_ns

    receiver.close()
    for _, theirs in pairs:
        theirs.close()
