"""The driver reads each node's clock as a run goes. In virtual time."""

from orchestrator.fleet.fleet import Fleet
from tests.support.virtual_server import Scripted


def test_clocks_are_read_however_long_a_round_takes(run_virtual, monkeypatch):
    exchange = Fleet._exchange

    def slowly(fleet, **options):
        exchange(fleet, **options)
        fleet._clock.sleep_until(fleet._clock.now_ns() + 3 * 10**9)

    monkeypatch.setattr(Fleet, "_exchange", slowly)
    result = run_virtual(Scripted(), "load={rate: 1, arrivals: constant, duration: 40}")
    (client,) = result._folder.read_json("manifest.json")["clients"]
    # Before the start, at the end of the first round that makes it 10 s old, and after the end.
    read_s = [
        (each["at_ns"] - result.summary["start_ns"]) / 1e9 for each in client["clock_readings"]
    ]
    assert ([round(at_s) for at_s in read_s], result.exit_code) == ([0, 12, 24, 36, 45], 0)
