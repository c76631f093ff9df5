"""The receive path where the system lacks kernel times and epoll, as macOS does."""

import asyncio
import select
import time

import msgspec

from workers.load.client import Client
from workers.orders import Conversation, Dataset, Endpoint, Orders, Target, Turn
from workers.records import decode
from workers.wire import pool


def test_reads_are_stamped_in_user_space_and_the_records_say_so(serve, monkeypatch):
    server = serve(lambda exchange: exchange.stream(3, first_s=0.1, gap_s=0.1))
    target = Target([Endpoint(f"{server.url}/v1/chat/completions", "it")])

    async def one_request():
        monkeypatch.setattr(pool, "ask_for_stamps", lambda _: None)
        monkeypatch.delattr(select, "epoll")
        client = Client(Orders("r", target, [Dataset()]))
        client.supply(
            [msgspec.msgpack.encode([Conversation(0, 0, 0, 0, [Turn(prompt="p")])]), None]
        )
        await client.run(time.monotonic_ns())
        return client.report()[1]

    (record,) = decode(batch.message for batch in asyncio.run(one_request())).to_pylist()
    assert (record["status"], record["clock"], len(record["chunk_offset_ns"])) == ("ok", "user", 3)
    assert record["chunk_offset_ns"][0] >= 100e6
    assert record["chunk_offset_ns"][2] >= 300e6
