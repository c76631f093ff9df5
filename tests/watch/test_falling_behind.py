"""Overload is said while the run goes. In virtual time."""

import re

import pytest

from tests.support.virtual import even
from tests.support.virtual_server import Scripted

SERVER = even(125, max_batch=5), "dataset.output_tokens=2"  # 5 at a time for 0.25 s: 20 a second


def test_overload_is_said_with_the_servers_rate(run_virtual, capfd):
    summary = run_virtual(None, *SERVER, "load={rate: 60, duration: 10, drain: 0}").summary
    said = re.findall(r"the server finishes about (\S+) requests/s, of", capfd.readouterr().err)
    # The live figure comes from counts taken once a round, which may split a batch of 5.
    assert list(map(float, said)) == [pytest.approx(20, rel=0.1)]
    assert summary["overload"]["sustained_per_s"] == pytest.approx(20, rel=0.01)


def test_nothing_is_said_of_a_server_that_keeps_up(run_virtual, capfd):
    result = run_virtual(None, *SERVER, "load={rate: 12, duration: 10}")
    assert "Overloaded" not in capfd.readouterr().err
    assert (result.summary["overload"], result.exit_code) == (None, 0)


def test_an_overload_that_ends_is_withdrawn(run_virtual, capfd):
    keys = even(100, max_batch=8, cold_s=15, cold_factor=4), "load={rate: 10, start: cold}"
    run_virtual(None, *keys)
    said = capfd.readouterr().err
    assert 0 < said.index("Overloaded: ") < said.index("The server keeps up again.")


@pytest.mark.parametrize("load", ["rate: 20", "rate: 60", "concurrency: 8"])
def test_a_freeze_is_called_a_freeze(load, run_virtual, capfd):
    def script(request):
        at_ms = (request.arrived_ns - server.seen[0].arrived_ns) / 1e6
        return request.stream(first_ms=11_050 - at_ms if 4000 < at_ms < 11_000 else 50)

    keys = f"load={{{load}, duration: 14}}", "target.check=false"
    result = run_virtual(server := Scripted(script), *keys)
    said = capfd.readouterr().err
    assert (said.count("seems frozen"), said.count("after a freeze of about 7 s")) == (1, 1)
    assert ("FROZEN" in said, "overloaded" in said.lower()) == (True, False)
    assert result.summary["overload"] is None
    assert re.search(r"The server froze: it sent no output from [34]\.\d to 11\.\d s", result.text)


def test_answers_that_always_come_in_slow_waves_are_no_freeze(run_virtual, capfd):
    server = Scripted(lambda request: request.stream(first_ms=6000))
    assert "froze" not in run_virtual(server, "load={concurrency: 8, duration: 30}").text
    assert "froze" not in capfd.readouterr().err.lower()


def test_a_queue_grows_only_above_the_servers_rate(run_virtual):
    light, heavy = (
        run_virtual(
            None, *SERVER, f"load={{rate: {rate}, arrivals: constant, duration: 5}}"
        ).summary
        for rate in (5, 40)
    )
    assert light["queue_growth_ms_per_s"] is None
    # Each second brings two seconds of work. Batches of 5 make the waits a staircase.
    assert heavy["queue_growth_ms_per_s"] == pytest.approx(1000, rel=0.02)
