"""A client runs any graph of steps, over a real socket."""

import asyncio
import time

import msgspec

from workers.client.client import Client
from workers.client.polling import ticker_for
from workers.model.assignment import Assignment, Sender
from workers.model.record import decode
from workers.model.session import Session, Step, chained
from workers.model.target import Endpoint, Target

# An agent starts two helpers, which have histories of their own, and goes on once both are done.
DIAMOND = [
    Step(["plan"]),
    Step(["quick"], after=(0,)),
    Step(["slow"], after=(0,)),
    Step(["sum up"], after=(0, 1, 2), continues=0, pause_s=0.1),
]


def run_steps(server, steps=DIAMOND, **keys):
    async def run():
        target = Target([Endpoint(f"{server.url}/v1/chat/completions", "u")])
        client = Client(Assignment("r", target, [Sender()], **keys), ticker_for(compiled=False))
        client.supply([msgspec.msgpack.encode([Session(0, 0, 0, steps)]), None])
        await client.run(time.monotonic_ns())
        return client.report()

    counters, batches = asyncio.run(run())
    return counters, decode(batch.message for batch in batches).sort_by("turn").to_pylist()


def asked(exchange):
    return exchange.body["messages"][-1]["content"]


def test_branches_run_side_by_side_and_a_join_waits_for_all(serve):
    server = serve(lambda exchange: exchange.stream(2, first_s=0.4 * (asked(exchange) == "slow")))
    _, (plan, quick, slow, last) = run_steps(server)
    assert quick["due_ns"] == slow["due_ns"] == plan["end_ns"]
    assert last["due_ns"] == max(quick["end_ns"], slow["end_ns"]) + 10**8 <= last["sent_ns"]
    roles = {asked(each): [m["role"] for m in each.body["messages"]] for each in server.load}
    assert (roles["slow"], roles["sum up"]) == (["user"], ["user", "assistant", "user"])


def test_a_failed_step_holds_back_only_what_waits_for_it(serve):
    async def handler(exchange):
        if asked(exchange) == "quick":
            exchange.writer.close()
        else:
            await exchange.stream(2)

    counters, records = run_steps(serve(handler))
    assert [record["status"] for record in records] == ["ok", "truncated", "ok"]
    assert (counters.planned, counters.abandoned) == (4, 1)


def test_the_turn_after_a_cancelled_one_is_sent_with_its_history(serve):
    def handler(exchange):
        return exchange.stream(2, first_s=60 * (asked(exchange) == "first"))

    steps = chained([Step(["first"], cancel=True), Step(["second"])])
    counters, records = run_steps(server := serve(handler), steps, cancel_after_s=0.05)
    assert ([record["status"] for record in records], counters.abandoned) == (
        ["cancelled", "ok"],
        0,
    )
    (second,) = [each.body["messages"] for each in server.load if asked(each) == "second"]
    assert [message["content"] for message in second] == ["first", "...", "second"]
