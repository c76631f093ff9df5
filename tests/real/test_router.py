"""Real vllm-router before real llama.cpp replicas. Times are in deployment/test_recovery.py."""

import json
from pathlib import Path

import pytest

from tests.support.programs import program
from tests.support.results import stop_when, times_ms


@pytest.mark.slow
def test_a_pause_delays_requests_and_a_kill_fails_some_until_the_router_notices(
    two_layers, run, tmp_path
):
    def served_again(counters):
        ok_at_failures.setdefault(counters.failed, counters.ok)
        return counters.failed and counters.ok - ok_at_failures[counters.failed] >= 16

    ok_at_failures = {}
    serve = {
        "engine": "llamacpp",
        "model": str(two_layers),
        "venv": str(Path(program("llama-server")).parents[1]),
        "args": ["-t", "1", "-c", "2048", "-np", "16", "--temp", "0"],
        "replicas": 2,
        "router": {
            "args": ["--health-check-interval-secs", "1", "--health-failure-threshold", "4"]
        },
    }
    (tmp_path / "one.txt").write_text("1")
    result = run(
        None,
        f"serve={json.dumps(serve)}",
        "target.api=completions",
        "dataset.output_tokens=1",
        f"dataset.path={tmp_path}/one.txt",
        "dataset.cache_bust=false",
        "load={rate: 8, arrivals: constant, duration: 120}",
        "slo.e2e_ms=1500",
        "events=[{at: 1, action: pause, replica: 0, duration: 3}, {at: 6, action: kill, replica: 1}]",
        stop_rule=stop_when(served_again),
    )
    pause, kill = result.summary["events"]
    assert result.summary["state"] == "interrupted"
    assert (pause["missed"] > 0, pause["failed"], kill["failed"] > 0) == (True, 0, True)
    ends = sorted(zip(times_ms(result, "end_ns"), result.records["status"], strict=True))
    ended = [(at_ms, status) for at_ms, status in ends if status != "unfinished"]
    assert next(at_ms for at_ms, status in ended if status != "ok") > kill["at_s"] * 1000 - 1
    assert [status for _, status in ended[-16:]] == ["ok"] * 16
