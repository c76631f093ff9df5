"""Telling a dead server from an overloaded one, in virtual time."""

from tests.support.results import adds_up, times_ms
from tests.support.virtual import even
from tests.support.virtual_server import Scripted, error


def test_a_server_that_dies_ends_the_run_early(run_virtual):
    load = "load={rate: 20, arrivals: constant, duration: 120, cancel: {fraction: 0.2, after: 0}}"
    result = run_virtual(None, even(10, die_after_s=1.495), load, "target.check=false")
    summary, counts = result.summary, result.summary["requests"]
    assert (result.exit_code, summary["state"]) == (5, "target_died")
    assert counts["ok"] + counts["cancelled"] == 30
    # Connections must be refused for 8 s, and the next rounds of 0.75 s see it and halt the clients.
    assert 1490 + 8000 < max(times_ms(result, "due_ns")) < 1490 + 8000 + 3 * 750
    assert (counts["unsent"], adds_up(summary)) == (2400 - len(result.records), True)
    assert "last answered 1.4 s into the run" in summary["state_detail"]
    assert "we cancelled" in summary["state_detail"]


def test_a_death_is_noticed_even_if_the_run_ends_first(run_virtual):
    result = run_virtual(None, even(10, die_after_s=0.21), "load.requests=8")
    assert list(result.records["status"]) == ["ok"] * 5 + ["truncated"] + ["connect_error"] * 2
    assert (result.summary["state"], result.exit_code) == ("target_died", 5)


def test_a_server_that_sheds_load_is_a_result(run_virtual):
    server = Scripted(lambda request: request.stream() if request.index < 3 else error(503, "busy"))
    result = run_virtual(server, "load={rate: 2, arrivals: constant, duration: 90}")
    counts = result.summary["requests"]
    assert (result.summary["state"], counts["ok"], counts["http_error"]) == ("complete", 3, 177)
    assert result.exit_code == 0


def test_a_slow_server_that_answers_our_question_is_alive(run_virtual):
    result = run_virtual(Scripted(lambda request: request.stream(1, 100_000)), "load.requests=1")
    assert (result.summary["latency_ms"]["ttft"]["max"], result.exit_code) == (100_000, 0)
