"""Pacing, limits and endings, with real clients against scripted servers."""

import asyncio
import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import psutil
import pytest

from orchestrator.errors import InputError
from orchestrator.fleet import fleet
from tests.support.folders import warned
from tests.support.programs import fine
from tests.support.server import DONE, event, token, usage


def adds_up(summary):
    counts = summary["requests"]
    return counts["planned"] == sum(count for name, count in counts.items() if name != "planned")


def test_one_two_and_three_clients_send_the_same_requests_at_the_same_times(serve, run):
    settings = [
        "load.rate=40",
        "load.requests=30",
        "dataset.salt=s",
        "dataset.output_tokens={min: 2, max: 9}",
    ]
    sent = []
    for clients in (1, 2, 3):
        server = serve()
        result = run(server, *settings, f"cluster.clients={clients}")
        records = result.records
        assert list(records["client"]) == [index % clients for index in range(30)]
        assert list(records["request_id"]) == [exchange.id for exchange in server.load]
        sent.append(
            ([e.body for e in server.load], list(records["due_ns"] - result.summary["start_ns"]))
        )

        ttft_ms = (records["first_token_ns"] - records["sent_ns"]).to_numpy(float) / 1e6
        gaps_ms = np.concatenate([np.diff(offsets) for offsets in records["chunk_offset_ns"]]) / 1e6
        for metric, samples in (("ttft", ttft_ms), ("itl", gaps_ms)):
            reported = [
                result.summary["latency_ms"][metric][name] for name in ("p50", "p90", "p99_9")
            ]
            assert reported == pytest.approx(np.percentile(samples, [50, 90, 99.9]), abs=1e-3)
    assert sent[0] == sent[1] == sent[2]
    assert len({str(body) for body in sent[0][0]}) == 30


def test_lateness_does_not_build_up(serve, run):
    records = run(serve(), "load.rate=100", "load.arrivals=constant", "load.requests=100").records
    assert list(np.diff(records["due_ns"])) == [10_000_000] * 99
    late_ms = (records["started_ns"] - records["due_ns"]) / 1e6
    assert late_ms.min() >= 0
    assert late_ms[80:].min() < 20  # a sleep after each send would by now be 80 ms late or more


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


def test_the_time_that_it_takes_to_open_the_slots_is_our_lag(serve, run):
    server = serve(lambda exchange: exchange.stream(1, 2))
    stages = "load.stages=[{concurrency: 8, duration: 0.5}, {concurrency: 12, duration: 1}]"
    result = run(server, "target.check=false", stages)
    due_ns = sorted(result.records["due_ns"] - result.summary["start_ns"])
    assert due_ns[:8] == [0] * 8
    assert due_ns[8:] == [due_ns[8]] * 4
    assert due_ns[8] >= 500_000_000


def test_a_slot_is_refilled_without_waiting_for_the_others(serve, run):
    server = serve(lambda exchange: exchange.stream(1, 1.0 if exchange.index == 0 else 0.01))
    records = run(server, "target.check=false", "load.concurrency=2", "load.requests=3").records
    assert records["due_ns"][2] == records["end_ns"][1]
    assert records["end_ns"][2] < records["end_ns"][0]


def test_slots_that_do_not_divide_evenly_keep_the_load_whole(serve, run):
    result = run(serve(), "load.concurrency=3", "load.requests=30", "cluster.clients=2")
    assert list(result.records["request_index"]) == list(range(30))
    assert dict(result.records["client"].value_counts()) == {0: 20, 1: 10}
    assert result.summary["streams"]["open"]["max"] == 3


def test_a_cap_cannot_hide_waiting(serve, run):
    server = serve(lambda exchange: exchange.stream(1, 0.1))
    result = run(
        server, "load.rate=100", "load.arrivals=constant", "load.concurrency=1", "load.requests=3"
    )
    records = result.records
    assert list(records["ready_ns"][1:]) == list(records["end_ns"][:2])
    from_due_ms = (records["last_token_ns"] - records["due_ns"]) / 1e6
    assert all(from_due_ms >= [100, 190, 280])
    assert result.summary["latency_ms"]["e2e"]["max"] < from_due_ms[2] - 170
    assert warned(result.summary, "made 2 requests wait")


def test_requests_that_never_get_a_slot_are_unsent_and_miss_the_slo(serve, run):
    server = serve(lambda exchange: exchange.stream(1, 0.4))
    settings = ["load.rate=20", "load.arrivals=constant", "load.concurrency=1", "load.duration=1"]
    summary = run(server, *settings, "slo.e2e_ms=60000").summary
    assert summary["requests"]["planned"] == 20
    assert summary["slo"]["misses"] == {"held_back": summary["requests"]["unsent"]}
    assert (summary["slo"]["result"], adds_up(summary)) == ("fail", True)


@pytest.mark.parametrize("load", ["load.rate=50", "load.concurrency=2"])
def test_the_warm_up_comes_on_top_and_is_left_out(load, serve, run):
    result = run(serve(), load, "load.warmup=0.5", "load.requests=10")
    warm = result.records[result.records["warmup"]]
    assert len(warm) > 0
    assert (warm["due_ns"] < result.summary["start_ns"] + 500_000_000).all()
    assert (
        result.summary["requests"]["planned"] == result.summary["latency_ms"]["ttft"]["count"] == 10
    )


def test_streams_open_after_the_drain_are_unfinished(serve, run):
    server = serve(lambda exchange: exchange.stream(4 if exchange.index else 1000, gap_s=0.05))
    settings = ["target.check=false", "load.concurrency=2", "load.duration=1", "load.drain=1"]
    result = run(server, *settings)
    assert result.summary["requests"]["unfinished"] == 1
    assert result.summary["lower_bounds"]
    assert adds_up(result.summary)
    assert len(result.records["chunk_offset_ns"][0]) > 5


def test_time_limits_are_separate(serve, run):
    async def handler(exchange):
        if exchange.index in (0, 3):
            return await exchange.stream(7 if exchange.index == 0 else 100, gap_s=0.5)
        exchange.head()
        exchange.write(token("a") if exchange.index == 1 else "")
        while not exchange.writer.is_closing():
            exchange.write(": keep-alive\n\n")
            await asyncio.sleep(0.2)
        return None

    limits = "target.timeouts={idle: 1, first_token: 2, total: 4}"
    records = run(
        serve(handler), limits, "target.check=false", "load.concurrency=4", "load.requests=4"
    ).records
    assert list(records["status"]) == ["ok", "timeout", "timeout", "timeout"]
    assert [error.rpartition(".")[2] for error in records["error"][1:]] == [
        "idle)",
        "first_token)",
        "total)",
    ]


def test_a_connection_closed_as_the_request_leaves_costs_one_counted_retry(serve, run):
    async def handler(exchange):
        return exchange.writer.close() if exchange.reused else await exchange.stream()

    result = run(serve(handler), "load.requests=5")
    assert list(result.records["status"]) == ["ok"] * 5
    assert (list(result.records["retries"]), result.summary["retries"]) == ([0, 1, 1, 1, 1], 4)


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


def test_every_request_failing_is_exit_5_with_results_and_the_cause(serve, run):
    async def handler(exchange):
        exchange.reply(500, {"error": {"message": "engine is on fire"}})

    result = run(serve(handler), "load.concurrency=4", "load.duration=1")
    (error,) = result.summary["errors"]
    assert (error["http_status"], error["message"], result.exit_code) == (
        500,
        "engine is on fire",
        5,
    )
    assert result.summary["latency_ms"]["ttft"]["p50"] is None
    assert error["count"] < 100  # the slots back off


@pytest.mark.parametrize("when", ["after=0", "after=0.25", "after_chunks=3"])
def test_cancelling(when, serve, run):
    hung_up = set()

    async def handler(exchange):
        await exchange.stream(8, first_s=0.1, gap_s=0.1)
        if exchange.reader.at_eof() or exchange.writer.is_closing():
            hung_up.add(exchange.index)

    settings = [
        "load.cancel.fraction=0.5",
        f"load.cancel.{when}",
        "slo.e2e_ms=60000",
        "load.rate=20",
    ]
    result = run(serve(handler), *settings, "target.check=false", "load.requests=20")
    cancelled = result.records[result.records["status"] == "cancelled"]
    assert 4 <= len(cancelled) == 20 - result.summary["requests"]["ok"] <= 16
    assert hung_up <= set(cancelled["request_index"])
    assert len(hung_up) >= len(cancelled) / 2
    chunks = cancelled["chunk_offset_ns"].map(len)
    if when == "after=0":
        assert cancelled[["first_token_ns", "last_token_ns", "output_tokens"]].isna().all().all()
    else:
        assert chunks.median() == (3 if "chunks" in when else pytest.approx(2, abs=1))
    assert (result.summary["slo"]["attainment"], result.summary["failure_share"]) == (1, 0)
    assert fine(result.exit_code, result.dir)


def test_choices_are_timed_apart(serve, run):
    async def handler(exchange):
        exchange.head()
        for step in range(4):
            for index in range(exchange.body["n"]):
                await asyncio.sleep(0.03)
                exchange.write(token("a", "length" if step == 3 else None, index))
        exchange.write(usage(16, 8) + DONE)
        exchange.end()

    result = run(serve(handler), "target.n=2", "load.requests=2")
    latency = result.summary["latency_ms"]
    assert (latency["itl"]["count"], latency["tpot"]["count"]) == (12, 4)
    assert min(latency["itl"]["mean"], latency["tpot"]["p50"]) >= 55
    assert list(result.records["chunk_choice"][0]) == [0, 1] * 4


def test_a_server_that_dies_ends_the_run_early(serve, run):
    async def handler(exchange):
        if exchange.index == 30:
            server.die()
        await exchange.stream()

    server = serve(handler)
    result = run(server, "load.rate=20", "load.duration=120", "load.cancel.fraction=0.2")
    assert (result.exit_code, result.summary["state"]) == (5, "target_died")
    assert result.summary["requests"]["ok"] >= 15
    assert result.summary["requests"]["unsent"] > 1500
    assert adds_up(result.summary)
    assert "last answered" in result.summary["state_detail"]
    assert "we cancelled" in result.summary["state_detail"]


def test_a_death_is_noticed_even_if_the_run_ends_first(serve, run):
    async def handler(exchange):
        return server.die() if exchange.index == 5 else await exchange.stream()

    server = serve(handler)
    assert run(server, "load.requests=8").summary["state"] == "target_died"


def test_a_server_that_sheds_load_is_a_result(serve, run):
    async def handler(exchange):
        return await exchange.stream() if exchange.index < 3 else exchange.reply(503, "busy")

    result = run(serve(handler), "load.rate=10", "load.duration=3")
    assert (result.summary["state"], result.summary["requests"]["ok"]) == ("complete", 3)
    assert fine(result.exit_code, result.dir)


def test_a_client_that_stalls_again_and_again_makes_the_run_invalid(serve, run, resources):
    done = threading.Event()

    def stall():
        while not done.wait(0.2):
            if server.load:
                pid = resources.clients.members[0].pid
                os.kill(pid, signal.SIGSTOP)
                time.sleep(0.2)
                os.kill(pid, signal.SIGCONT)

    server = serve(lambda exchange: exchange.stream(20, gap_s=0.02))
    staller = threading.Thread(target=stall)
    staller.start()
    try:
        result = run(server, "load.rate=30", "load.duration=3")
    finally:
        done.set()
        staller.join()
    (finding,) = [each for each in result.summary["findings"] if each["severity"] == "invalid"]
    assert (finding["code"], result.exit_code) == ("client_starved", 4)
    assert ("Send lag" in finding["message"], "Merged reads" in finding["message"]) == (True, True)


def test_running_out_of_files_is_our_fault(serve, run, resources):
    server = serve(lambda exchange: exchange.stream(1, 1))
    run(server, "target.check=false", "load.requests=1")
    client = psutil.Process(resources.clients.members[0].pid)
    try:
        client.rlimit(psutil.RLIMIT_NOFILE, (client.num_fds() + 15,) * 2)
        result = run(server, "target.check=false", "load.rate=200", "load.requests=50")
    finally:
        resources.stop_clients()
    assert set(result.records["status"]) == {"ok", "client_error"}
    assert "ulimit -n" in " ".join(result.summary["validity"]["reasons"])
    assert result.exit_code == 4


def test_more_streams_than_open_files_is_refused_before_the_start(serve, run):
    server = serve()
    with pytest.raises(InputError, match="ulimit -n"):
        run(server, "load.concurrency=2000000000", "load.duration=1", "dataset.input_tokens=1")
    assert not server.load


def test_a_killed_client_loses_its_requests_and_the_others_carry_on(serve, run, resources):
    async def handler(exchange):
        if exchange.index == 61:
            os.kill(resources.clients.members[1].pid, signal.SIGKILL)
        await exchange.stream()

    server = serve(handler)
    result = run(
        server, "load.rate=20", "load.arrivals=constant", "load.duration=4", "cluster.clients=2"
    )
    by_client = result.records.groupby("client")["request_index"].agg(list)
    assert by_client[0] == list(range(0, 80, 2))
    assert set(by_client[1]) >= set(range(1, 20, 2))  # all that had finished 2 s before
    assert result.summary["requests"]["lost"] == 40 - len(by_client[1])
    assert (result.exit_code, adds_up(result.summary)) == (4, True)


def test_conversations_carry_real_replies_and_stay_put(serve, run):
    async def handler(exchange):
        exchange.reply(200, token(f"reply {exchange.index}", "stop") + usage(9, 2) + DONE)

    servers = [serve(handler), serve(handler)]
    settings = ["dataset.turns=3", "load.think_time=0.2", "load.concurrency=2", "load.requests=12"]
    result = run([server.url for server in servers], *settings, "cluster.clients=2")
    for third in (
        exchange for server in servers for exchange in server.load if exchange.index % 3 == 2
    ):
        replies = [message["content"] for message in third.body["messages"][1::2]]
        assert replies == [f"reply {third.index - 2}", f"reply {third.index - 1}"]
    for _, talk in result.records.groupby("conversation"):
        assert (list(talk["turn"]), talk["url"].nunique(), talk["client"].nunique()) == (
            [1, 2, 3],
            1,
            1,
        )
        assert list(talk["due_ns"][1:]) == list(talk["end_ns"][:2] + 200_000_000)
    assert {turn: group["ok"] for turn, group in result.summary["groups"]["turn"].items()} == {
        "1": 4,
        "2": 4,
        "3": 4,
    }


def test_a_failed_turn_ends_its_conversation(serve, run):
    async def handler(exchange):
        exchange.reply(500, "no")

    summary = run(
        serve(handler), "target.check=false", "dataset.turns=3", "load.requests=3"
    ).summary
    counts = summary["requests"]
    assert (counts["planned"], counts["http_error"], counts["unsent"]) == (3, 1, 2)
    assert warned(summary, "2 later turns went unsent")


def test_stages_of_concurrency(serve, run):
    stages = (
        "load.stages=[{concurrency: 1, duration: 1}, {concurrency: "
        "6, duration: 1}, {concurrency: 2, duration: 1}]"
    )
    result = run(serve(lambda exchange: exchange.stream(1, 0.1)), stages)
    records = result.records
    open_at_send = pd.Series(
        [((records["sent_ns"] <= at) & (records["end_ns"] > at)).sum() for at in records["sent_ns"]]
    )
    assert list(open_at_send.groupby(records["stage"]).max()[:2]) == [1, 6]
    assert open_at_send[records["stage"] == 3][-5:].max() == 2
    assert list(result.summary["groups"]["stage"]) == ["1", "2", "3"]


def test_a_mix_sends_each_tenant_its_own_model(serve, run):
    server = serve()
    mix = (
        "dataset.mix={chat: {weight: 3, model: base, "
        "input_tokens: 8}, code: {model: lora, input_tokens: 30}}"
    )
    groups = run(
        server, mix, "dataset.output_tokens=2", "load.rate=200", "load.requests=100"
    ).summary["groups"]
    assert {(e.body["model"], len(e.prompt.split())) for e in server.load} == {
        ("base", 8),
        ("lora", 30),
    }
    assert (
        60
        < groups["dataset"]["chat"]["requests"]
        == 100 - groups["dataset"]["code"]["requests"]
        < 90
    )


@pytest.mark.parametrize("load", ["load.concurrency=4", "load.rate=80"])
@pytest.mark.parametrize("length", ["load.duration=1", "load.requests=25"])
def test_the_warm_up_goes_by_each_turns_due_time(load, length, serve, run):
    result = run(
        serve(), "dataset.turns=20", "load.think_time=0.05", "load.warmup=0.5", load, length
    )
    records, counts = result.records, result.summary["requests"]
    assert list(records["warmup"]) == list(
        records["due_ns"] < result.summary["start_ns"] + 500_000_000
    )
    assert (records.groupby("conversation")["warmup"].nunique() == 2).any()
    assert counts["ok"] == (~records["warmup"]).sum() > 0
    if "requests" in length:
        assert (counts["planned"], counts["ok"]) == (25, 25)
    assert fine(result.exit_code, result.dir)


def test_rows_that_the_warm_up_used_count_as_reused(serve, run, tmp_path):
    (tmp_path / "rows.txt").write_text("\n".join(f"row {n}" for n in range(6)))
    keys = [f"dataset.path={tmp_path}/rows.txt", "load.concurrency=2"]
    assert warned(run(serve(), *keys, "load.warmup=0.5").summary, "so it is reused")
    assert not warned(run(serve(), *keys).summary, "so it is reused")


@pytest.mark.parametrize(
    ("delta", "kept"),
    [
        ({"reasoning_content": "Hm, tea"}, "Hm, tea"),
        ({"tool_calls": [{"function": {"name": "brew", "arguments": "{}"}}]}, "brew{}"),
        ({"content": "\n"}, "..."),
        ({}, "..."),
    ],
)
def test_no_empty_message_enters_a_conversation(delta, kept, serve, run):
    async def handler(exchange):
        reply = event({"choices": [{"delta": delta, "finish_reason": "length"}]})
        exchange.reply(200, reply + usage(9, 2) + DONE)

    server = serve(handler)
    run(server, "dataset.turns=2", "load.requests=2")
    assert server.load[1].body["messages"][1] == {"role": "assistant", "content": kept}


def test_a_stage_behind_a_cap_offers_its_planned_rate_and_is_called_overloaded(serve, run):
    server = serve(lambda exchange: exchange.stream(1, 0.2))
    keys = ["load.stages=[{rate: 50, duration: 2}]", "load.concurrency=2", "load.arrivals=constant"]
    summary = run(server, *keys).summary
    assert summary["groups"]["stage"]["1"]["throughput"]["offered_per_s"] == 50
    assert (summary["overload"]["shown_by"], summary["overload"]["stage"]) == ("cap", 1)


def test_clocks_are_read_however_long_a_round_takes(serve, run, monkeypatch):
    monkeypatch.setattr(fleet, "_CLOCK_EVERY_S", 0.2)
    exchange = fleet.Fleet._exchange

    def slowly(*arguments, **options):
        exchange(*arguments, **options)
        time.sleep(0.8)

    monkeypatch.setattr(fleet.Fleet, "_exchange", slowly)
    result = run(serve(), "load.rate=5", "load.duration=3")
    assert len(result._folder.read_json("manifest.json")["clients"][0]["clock_readings"]) >= 4
