"""Our figures and verdicts against the referee's own log.

These need a quiet machine, so they run by themselves: `scripts/test -m alone --numprocesses=0`.
"""

import os
import re
import signal
import threading
import time

import numpy as np
import pytest

from scripts.benchmarks.referee import referee
from scripts.benchmarks.validity import score
from tests.support.programs import expect_exit, program, wait_for

pytestmark = pytest.mark.alone

KEYS = ["target.check=false", "tokenizer.mode=none", "dataset.output_tokens=32", "load.duration=2"]


@pytest.mark.parametrize("load", ["load.rate=40", "load.concurrency=64"])
def test_ttft_and_token_gaps_are_within_a_millisecond_and_the_run_is_valid(load, run, tmp_path):
    program("cc")
    referees = []

    def attempt():
        with referee(tmp_path, ttft_ms=100, itl_ms=20) as server:
            referees.append(server)
            return run(server.url, load, *KEYS, f"output.dir={tmp_path}/run")

    result, server = expect_exit(0, attempt, tmp_path / "run"), referees[-1]
    both = result.records.merge(server.truth, on="request_id")
    assert len(both) == len(result.records) > 50
    errors_ms = (both["first_token_ns"] - both["sent_ns"]) / 1e6 - both["ttft_ms"]
    assert np.percentile(errors_ms.abs(), 90) < 1
    for percent in (50, 90):
        true_ms = server.gaps_ms[f"itl_p{percent}_ms"]
        assert result.summary["latency_ms"]["itl"][f"p{percent}"] == pytest.approx(true_ms, abs=1)
    assert score(result, server)["wrong"] == ""


def test_a_stall_of_ours_is_within_the_doubt_and_never_fails_the_server(run, resources, tmp_path):
    program("cc")

    def stall():
        wait_for(lambda: list(tmp_path.glob("run-1/shards/*")))
        os.kill(pid := resources.clients.members[0].pid, signal.SIGSTOP)
        time.sleep(0.8)
        os.kill(pid, signal.SIGCONT)

    with referee(tmp_path, ttft_ms=100, itl_ms=20) as server:
        run(server.url, *KEYS[:2], "load.requests=1")
        slo = "slo={ttft_ms: 400, max_itl_ms: 400}"
        (thread := threading.Thread(target=stall)).start()
        result = run(server.url, "load.rate=60", *KEYS, "load.duration=3", slo)
        thread.join()
    ttft, doubt = (result.summary[part]["ttft"] for part in ("latency_ms", "doubt_ms"))
    assert ttft["max"] - doubt["max"] - 2 <= server.truth["ttft_ms"].max() < ttft["max"] - 100
    assert (result.summary["slo"]["result"], result.exit_code) == ("inconclusive", 4)


def test_overload_is_said_while_the_run_goes(run, tmp_path, capfd):
    program("cc")
    with referee(tmp_path, ttft_ms=200, itl_ms=50, slots=5) as server:  # 5 / 0.25 s
        keys = ["dataset.output_tokens=2", "load={rate: 200, duration: 10, drain: 0}"]
        summary = run(server.url, *KEYS[:2], *keys).summary
    said = re.search(
        r"Overloaded: the server finishes about (\S+) requests/s", capfd.readouterr().err
    )
    assert [float(said[1]), summary["overload"]["sustained_per_s"]] == pytest.approx(
        [20, 20], rel=0.15
    )
