"""How long service took to come back after an event: from made-up records, and in virtual time."""

import numpy as np
import pytest

from orchestrator.reports.sentences import event_lines
from orchestrator.store.manifest import EventEntry
from tests.support.folders import START_NS, judged, ns, record
from tests.support.virtual import even

# An answer is one token after 20 ms, and a request is due every 50 ms.
STEADY = even(20), "dataset.output_tokens=1", "load={rate: 20, arrivals: constant, duration: 12}"


def outage(seed, bad_until_s, share=0.5, stray=0.002, rate=20):
    """A run of 60 s. From 20 s on, a share of them fail for a while."""
    rng, records = np.random.default_rng(seed), []
    for due_s in np.sort(rng.uniform(0, 60, 60 * rate)):
        if rng.random() < (share if 20 <= due_s < bad_until_s else stray):
            records.append(record([], due_s * 1000, end_ms=5, status="http_error", http_status=502))
        else:
            records.append(record([50, 60], due_s * 1000))
    killed = [EventEntry("kill", START_NS + ns(20_000), 0)]
    settings = "slo.ttft_ms=500", f"load.rate={rate}", "load.duration=60"
    return judged(records, *settings, events=killed)


def recoveries(seeds, *arguments, **options):
    return [outage(seed, *arguments, **options).events[0] for seed in range(seeds)]


def test_recovery_is_timed_over_many_seeds_and_stray_failures_do_not_prolong_it():
    timed = recoveries(20, 27)
    assert sum(abs(each.recovered_after_s - 7) < 1 for each in timed) >= 19
    assert sum(7 <= each.recovered_by_s < 8 for each in timed) >= 19
    assert sum(each.recovered_after_s == 0 for each in recoveries(20, 0)) >= 18
    assert [each.recovered_after_s for each in recoveries(20, 99)] == [None] * 20


def test_a_recovery_that_few_requests_saw_says_how_late_it_may_have_been():
    sparse = recoveries(40, 27, rate=3)
    assert sum(each.recovered_after_s < 6 for each in sparse) >= 4
    assert sum(7 <= each.recovered_by_s < 13 for each in sparse) >= 38
    assert "too few to tell" in next(event_lines(outage(0, 27, rate=3)))
    assert "too few" not in next(event_lines(outage(0, 27)))


@pytest.mark.parametrize(
    ("apart_ms", "failed"), [(3, [20, 20]), (497, [5, 15]), (503, [5, 15]), (1000, [10, 10])]
)
def test_a_failure_counts_for_the_latest_event_or_for_each_of_simultaneous_ones(apart_ms, failed):
    records = [record([], due, end_ms=5, status="http_error") for due in range(1050, 3000, 100)]
    events = [EventEntry("kill", START_NS + ns(at), 0) for at in (1000, 1000 + apart_ms)]
    summary = judged(records, "load.rate=10", "load.duration=3", events=events)
    assert [event.failed for event in summary.events] == failed


@pytest.mark.parametrize(("cold_s", "cold_share"), [(0, 0), (2, 1), (7, 1), (4, 0.4)])
def test_the_earlier_level_leaves_out_a_cold_start(cold_s, cold_share):
    for seed in range(5):
        rng, due_s = np.random.default_rng(seed), np.arange(500) / 20
        cold = (due_s < cold_s) & (rng.random(500) < cold_share)
        ttfts_ms = np.select(
            [cold, (due_s >= 12) & (due_s < 16)], [3000, 2000], rng.uniform(40, 80, 500)
        )
        records = [
            record([ms, ms + 10], 1000 * due) for ms, due in zip(ttfts_ms, due_s, strict=True)
        ]
        (event,) = judged(records, events=[EventEntry("http", START_NS + ns(12_000))]).events
        assert (event.missed, event.recovered_after_s) == (80, pytest.approx(5.96))


def test_service_is_back_when_a_killed_replica_is(run_virtual):
    events = "events=[{at: 1.99, action: kill, replica: 1}, {at: 4.99, action: add}]"
    result = run_virtual(None, *STEADY, "serve.replicas=2", "slo.e2e_ms=100", events)
    killed, added = result.summary["events"]
    failed = result.records[result.records["status"] != "ok"]
    last_s = (failed["end_ns"].max() - result.summary["start_ns"]) / 1e9
    assert (killed["failed"], added["failed"], len(failed)) == (30, 0, 30)  # half of 3 s of load
    assert last_s in (4.9, 4.95)  # the replicas share each pair of requests in a random order
    assert killed["recovered_after_s"] == pytest.approx(last_s - 1.99)
    assert killed["recovered_after_s"] <= 3 <= killed["recovered_by_s"]
    assert (result.summary["state"], result.exit_code) == ("complete", 3)


def test_behind_a_router_a_pause_delays_requests_and_a_kill_fails_only_the_open_one(run_virtual):
    pause, kill = (
        "{at: 2.04, action: pause, replica: 0, duration: 3}",
        "{at: 9.06, action: kill, replica: 1}",
    )
    serve = "serve={replicas: 2, router: {policy: round_robin}}"
    keys = "slo.e2e_ms=500", f"events=[{pause}, {kill}]", "target.check=false"
    result = run_virtual(None, *STEADY, serve, *keys)
    paused, killed = result.summary["events"]
    # Every other request from 2.1 s to 4.5 s waits for over 500 ms. The first takes a step
    # after the pause, and the rest share the next.
    assert (paused["duration_s"], paused["missed"], paused["failed"]) == (3, 25, 0)
    assert paused["recovered_after_s"] == 3.04
    assert (killed["failed"], killed["missed"], killed["recovered_after_s"]) == (1, 0, 0)
    assert (result.summary["state"], result.exit_code) == ("complete", 3)


def test_a_replica_that_is_added_gets_its_share_from_the_router(run_virtual):
    keys = "serve.router.policy=round_robin", "events=[{at: 3.99, action: add}]"
    result = run_virtual(None, *STEADY, *keys)
    old, new = (each["output_tokens"] for each in result.summary["server"]["replicas"].values())
    # The old one has all of the first 80 requests and half of the other 160.
    assert (result.summary["tokens"]["output"], old, new) == (240, 160, 80)
    assert (result.summary["events"][0]["error"], result.summary["failure_share"]) == (None, 0)
    assert result.exit_code == 0
