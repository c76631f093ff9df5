"""When requests are sent: rates, slots, caps, stages and mixes, in virtual time."""

import numpy as np
import pytest

from orchestrator.virtual.clock import VirtualTimers
from tests.support.folders import warned
from tests.support.results import adds_up, times_ms
from tests.support.virtual_server import MS, Scripted, error


def taking(ms):
    """A server whose every answer is one token, after so long."""
    return Scripted(lambda request: request.stream(1, ms))


@pytest.fixture
def late_by_3_ms(monkeypatch):
    """Every sleep of a client ends late."""
    until = VirtualTimers.until

    def late(self, when_ns):
        return until(self, when_ns + 3 * MS * (when_ns > self.now_ns()))

    monkeypatch.setattr(VirtualTimers, "until", late)


def test_one_two_and_three_clients_send_the_same_requests_at_the_same_times(run_virtual):
    keys = (
        "load={rate: 40, requests: 30}",
        "dataset.salt=s",
        "dataset.output_tokens={min: 2, max: 9}",
    )
    sent = []
    for clients in (1, 2, 3):
        server = Scripted(
            lambda r: r.stream(first_ms=20 + 4 * r.index, gap_ms=4 * (1 + r.index % 7))
        )
        result = run_virtual(server, *keys, f"cluster.clients={clients}")
        records = result.records
        assert result.exit_code == 0
        assert list(records["client"]) == [index % clients for index in range(30)]
        assert list(records["request_id"]) == [request.id for request in server.load]
        assert times_ms(result, "sent_ns") == times_ms(result, "due_ns")
        sent.append(([request.body for request in server.load], server.arrivals_ms()))

        ttft_ms = [20 + 4 * r.index for r in server.load]
        gaps_ms = [
            4 * (1 + r.index % 7) for r in server.load for _ in range(r.body["max_tokens"] - 1)
        ]
        for metric, samples in (("ttft", ttft_ms), ("itl", gaps_ms)):
            figures = result.summary["latency_ms"][metric]
            assert [figures[name] for name in ("p50", "p90", "p99_9")] == pytest.approx(
                np.percentile(samples, [50, 90, 99.9])
            )
    assert sent[0] == sent[1] == sent[2]
    assert len({str(body) for body in sent[0][0]}) == 30


def test_lateness_does_not_build_up(run_virtual, late_by_3_ms):
    result = run_virtual(Scripted(), "load={rate: 100, arrivals: constant, requests: 100}")
    due_ms = times_ms(result, "due_ns")
    assert list(np.diff(due_ms)) == [10] * 99
    assert times_ms(result, "started_ns") == [at_ms + 3 for at_ms in due_ms]
    assert result.exit_code == 0


def test_the_time_that_it_takes_to_open_the_slots_is_our_lag(run_virtual, late_by_3_ms):
    result = run_virtual(taking(2000), "load={concurrency: 8, requests: 8}")
    assert (times_ms(result, "due_ns"), times_ms(result, "started_ns")) == ([0] * 8, [3] * 8)
    assert (result.summary["latency_ms"]["send_lag"]["p50"], result.exit_code) == (3, 0)


def test_the_slots_that_a_stage_adds_are_due_when_it_begins(run_virtual):
    stages = "load.stages=[{concurrency: 8, duration: 0.5}, {concurrency: 12, duration: 1}]"
    result = run_virtual(taking(2000), stages)
    assert times_ms(result, "due_ns") == [0] * 8 + [500.001] * 4  # a microsecond into the stage
    assert result.exit_code == 0


def test_a_slot_is_refilled_without_waiting_for_the_others(run_virtual):
    server = Scripted(lambda request: request.stream(1, 1000 if request.index == 0 else 10))
    result = run_virtual(server, "load={concurrency: 2, requests: 4}")
    assert times_ms(result, "due_ns") == server.arrivals_ms() == [0, 0, 10, 20]
    assert (times_ms(result, "end_ns"), result.exit_code) == ([1000, 10, 20, 30], 0)


def test_slots_that_do_not_divide_evenly_keep_the_load_whole(run_virtual):
    result = run_virtual(taking(100), "load={concurrency: 3, requests: 30}", "cluster.clients=2")
    assert list(result.records["request_index"]) == list(range(30))
    assert dict(result.records["client"].value_counts()) == {0: 20, 1: 10}
    assert sorted(times_ms(result, "sent_ns")) == [100 * (n // 3) for n in range(30)]
    assert (result.summary["streams"]["open"]["max"], result.exit_code) == (3, 0)


def test_slots_back_off_when_every_request_fails_and_the_run_exits_with_5(run_virtual):
    server = Scripted(lambda _: error(500, "engine is on fire", after_ms=1))
    result = run_virtual(server, "load={concurrency: 1, duration: 2}")
    assert list(np.diff(server.arrivals_ms()) - 1) == [20, 40, 80, 160, 320, 500, 500]
    (failure,) = result.summary["errors"]
    told = failure["http_status"], failure["message"], failure["count"]
    assert told == (500, "engine is on fire", 8)
    assert (result.summary["latency_ms"]["ttft"]["p50"], result.exit_code) == (None, 5)


def test_a_cap_cannot_hide_waiting(run_virtual):
    load = "load={rate: 100, arrivals: constant, concurrency: 1, requests: 3}"
    result = run_virtual(taking(100), load)
    assert times_ms(result, "due_ns") == [0, 10, 20]
    assert times_ms(result, "ready_ns") == [0, 100, 200]
    latency = result.summary["latency_ms"]
    assert (latency["e2e"]["max"], latency["e2e_from_due"]["max"]) == (100, 280)
    assert warned(result.summary, "made 2 requests wait")
    assert result.exit_code == 0


def test_requests_that_never_get_a_slot_are_unsent_and_miss_the_slo(run_virtual):
    load = "load={rate: 20, arrivals: constant, concurrency: 1, duration: 1}"
    result = run_virtual(taking(400), load, "slo.e2e_ms=60000")
    counts, slo = result.summary["requests"], result.summary["slo"]
    assert (counts["planned"], counts["ok"], counts["unsent"]) == (20, 3, 17)
    assert (slo["misses"], slo["result"]) == ({"held_back": 17}, "fail")
    assert (adds_up(result.summary), result.exit_code) == (True, 3)


def test_a_stage_behind_a_cap_offers_its_planned_rate_and_is_called_overloaded(run_virtual):
    load = "load={stages: [{rate: 50, duration: 2}], concurrency: 2, arrivals: constant}"
    summary = run_virtual(taking(200), load).summary
    assert summary["groups"]["stage"]["1"]["throughput"]["offered_per_s"] == 50
    assert (summary["overload"]["shown_by"], summary["overload"]["stage"]) == ("cap", 1)


def test_stages_of_concurrency(run_virtual):
    stages = ", ".join(f"{{concurrency: {slots}, duration: 1}}" for slots in (1, 6, 2))
    result = run_virtual(taking(70), f"load.stages=[{stages}]")
    sent_ms, end_ms = (np.array(times_ms(result, column)) for column in ("sent_ns", "end_ns"))
    # Streams that are open when a stage lowers the concurrency are left to finish.
    moments_ms = [1, 999, 1001, 1999, 2001, 2071, 2999]
    assert [((sent_ms <= at) & (at < end_ms)).sum() for at in moments_ms] == [1, 1, 6, 6, 6, 2, 2]
    assert list(result.records["stage"]) == list(sent_ms // 1000 + 1)
    assert (list(result.summary["groups"]["stage"]), result.exit_code) == (["1", "2", "3"], 0)


def test_a_mix_sends_each_tenant_its_own_model(run_virtual):
    chat, code = "{weight: 3, model: base, input_tokens: 8}", "{model: lora, input_tokens: 30}"
    keys = f"dataset.mix={{chat: {chat}, code: {code}}}", "dataset.output_tokens=2"
    result = run_virtual(server := Scripted(), *keys, "load={rate: 200, requests: 100}")
    sent = [(request.body["model"], len(request.prompt.split())) for request in server.load]
    counts = {
        name: group["requests"] for name, group in result.summary["groups"]["dataset"].items()
    }
    assert counts == {"chat": sent.count(("base", 8)), "code": sent.count(("lora", 30))}
    assert (
        counts["chat"] == 100 - counts["code"] == pytest.approx(75, abs=13)
    )  # 3 sigma of the draw
    assert result.exit_code == 0


def test_several_servers_take_turns_and_have_their_own_figures(run_virtual):
    server = Scripted(lambda request: request.stream(first_ms=(20, 300)[request.replica]))
    result = run_virtual(server, "serve.replicas=2", "load={rate: 20, requests: 10}")
    assert [request.index // 2 for request in server.load if request.replica] == [0, 1, 2, 3, 4]
    groups = result.summary["groups"]["url"].values()
    assert [group["latency_ms"]["ttft"]["p50"] for group in groups] == [20, 300]
    assert result.exit_code == 0
