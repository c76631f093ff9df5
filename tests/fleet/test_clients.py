"""Clients as real processes: what they send, and what a run says when one stalls or is lost."""

import asyncio
import os
import signal
import threading
import time

import psutil
import pytest

from orchestrator.errors import InputError
from orchestrator.store.shards import read_shard
from tests.support.programs import wait_for
from tests.support.results import adds_up, times_ms
from tests.support.virtual_server import Scripted


def test_two_real_clients_send_what_one_does_in_virtual_time(serve, run, run_virtual):
    keys = (
        "load={rate: 100, requests: 30}",
        "dataset.salt=s",
        "dataset.output_tokens={min: 2, max: 9}",
    )
    keys += "tokenizer.mode=none", "target.model=m"
    real = run(server := serve(), *keys, "cluster.clients=2")
    virtual = run_virtual(scripted := Scripted(), *keys)
    assert list(real.records["client"]) == [0, 1] * 15
    assert list(real.records["request_id"]) == [exchange.id for exchange in server.load]
    assert [each.body for each in server.load] == [each.body for each in scripted.load]
    assert times_ms(real, "due_ns") == times_ms(virtual, "due_ns")


def test_a_killed_client_loses_its_requests_and_the_others_carry_on(
    serve, run, resources, tmp_path
):
    def saved():
        shards = [read_shard(path.read_bytes(), checked=True) for path in tmp_path.glob("shards/*")]
        return sum(len(table) for table, _ in shards)

    async def handler(exchange):
        if exchange.index == 21:
            await asyncio.to_thread(wait_for, lambda: saved() == 20)
            os.kill(resources.clients.members[1].pid, signal.SIGKILL)
            killed.set()
        if exchange.index == 20:
            await killed.wait()
        await exchange.stream()

    killed, keys = asyncio.Event(), ["target.check=false", "load={concurrency: 2, requests: 40}"]
    result = run(serve(handler), *keys, "cluster.clients=2", f"output.dir={tmp_path}")
    by_client = result.records.groupby("client")["request_index"].agg(list)
    assert list(by_client) == [list(range(0, 40, 2)), list(range(1, 20, 2))]
    assert result.summary["requests"]["lost"] == 10
    assert (result.exit_code, adds_up(result.summary)) == (4, True)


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
        result = run(server, "load.rate=30", "load.duration=2")
    finally:
        done.set()
        staller.join()
    (finding,) = [each for each in result.summary["findings"] if each["severity"] == "invalid"]
    assert (finding["code"], result.exit_code) == ("client_starved", 4)
    assert ("Send lag" in finding["message"], "Merged reads" in finding["message"]) == (True, True)


def test_more_streams_than_open_files_is_refused_before_the_start(serve, run):
    server = serve()
    with pytest.raises(InputError, match="ulimit -n"):
        run(server, "load.concurrency=2000000000", "load.duration=1", "dataset.input_tokens=1")
    assert not server.load


def test_running_out_of_files_is_our_fault(serve, run, resources):
    server = serve(lambda exchange: exchange.stream(1, 1))
    run(serve(), "target.check=false", "load.requests=1")
    client = psutil.Process(resources.clients.members[0].pid)
    try:
        client.rlimit(psutil.RLIMIT_NOFILE, (client.num_fds() + 15,) * 2)
        result = run(server, "target.check=false", "load.rate=200", "load.requests=50")
    finally:
        resources.stop_clients()
    assert set(result.records["status"]) == {"ok", "client_error"}
    assert "ulimit -n" in " ".join(result.summary["validity"]["reasons"])
    assert result.exit_code == 4
