"""Servers and files whose figures look better or worse than they are."""

import json

import numpy as np
import pandas as pd
import pytest

from orchestrator.reducer.server_side import server_figures
from orchestrator.reducer.summarise import summarise
from orchestrator.store.manifest import ServerEntry
from tests.support.folders import START_NS, analysis_of, codes, judged, record

SYSTEMS = [" ".join(f"{name}{n}" for n in range(2000)) for name in "abc"]


def scraped(counts):
    """A run of 80 requests and 640 output tokens, whose server's counter had these values."""
    run = analysis_of([record(range(50, 130, 10), 50 * n) for n in range(80)])
    times_ns = START_NS + np.linspace(0, 4e9, len(counts)).astype(int)
    readings = {"time_ns": times_ns, "value": np.array(counts, float)}
    run.telemetry = pd.DataFrame(readings | {"source": "lb/metrics", "metric": "output_tokens"})
    return summarise(run)


@pytest.mark.parametrize(
    "counts",
    [
        [20 * n + (50_000, 900_000)[n % 2] for n in range(16)],
        [900_000, 900_100, 50_200, 50_320],
        [0, 100, 90, 200, 190, 320],
        [0, 100, 10, 300, 20, 500, 30],
    ],
)
def test_counters_behind_a_load_balancer_give_no_figure(counts):
    summary = scraped(counts)
    assert (summary.server, codes(summary)) == (None, {"counters_fell"})


def test_a_restart_is_still_counted_through():
    summary = scraped([900_000, 900_300, 40, 340])
    assert (summary.server.output_tokens, codes(summary)) == (640, set())


@pytest.mark.parametrize(
    ("first_ms", "gap_ms", "share", "result"),
    [
        (3000, 0, 1, "inconclusive"),
        (3000, 0.4, 1, "inconclusive"),
        (3000, 0.01, 0.3, "inconclusive"),
        (3000, 20, 1, "pass"),
        (100, 0.5, 1, "pass"),
    ],
)
def test_answers_whose_chunks_come_at_once_cannot_meet_a_limit_on_tpot(
    first_ms, gap_ms, share, result
):
    gaps_ms = [gap_ms if n % 10 < 10 * share else 20 for n in range(400)]
    records = [record(first_ms + gap * np.arange(16), 200 * n) for n, gap in enumerate(gaps_ms)]
    summary = judged(records, "slo.tpot_ms=50")
    assert (summary.slo.result, summary.slo.reason == "in_one_piece") == (result, result != "pass")
    assert ("stream_buffered" in codes(summary)) == (result != "pass" and share == 1)
    assert judged(records, "slo.e2e_ms=9000").slo.result == "pass"


@pytest.mark.parametrize(
    "opening",
    [
        lambda n: [{"role": "system", "content": SYSTEMS[0]}],
        lambda n: [{"role": "system", "content": SYSTEMS[n % 3]}],
        lambda n: [{"role": "system", "content": f"{SYSTEMS[0]} The user is number {n}."}],
    ],
)
def test_the_ideal_cache_share_counts_an_opening_that_rows_share(opening, run_virtual, tmp_path):
    def chat(n):
        first, second = (
            {"role": "user", "content": f"{n} asks {what}"} for what in ("this", "that")
        )
        return {"messages": [*opening(n), first, {"role": "assistant", "content": "So."}, second]}

    (path := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(chat(n)) for n in range(30)))
    result = run_virtual(None, f"dataset={{path: {path}, turns: 2, output_tokens: 4}}")
    sessions = result.summary["sessions"]
    assert sessions["ideal_cache_hit_share"] == pytest.approx(
        sessions["cache_hit_share"], abs=0.015
    )
    assert sessions["cache_hit_share"] > 0.9
    assert "prompts_cached" not in codes(result.summary)


def figures_of(readings, *overrides, servers=()):
    """`readings` has each source's metrics, as their values at three scrapes."""
    run = analysis_of(
        [record([5, 10], due_ms=n) for n in range(4)], *overrides, servers=list(servers)
    )
    rows = [
        (run.manifest.start_ns + at, f"http://{source}/metrics", metric, value)
        for source, metrics in readings.items()
        for metric, values in metrics.items()
        for at, value in enumerate(values)
        if value is not None
    ]
    run.telemetry = pd.DataFrame(rows, columns=["time_ns", "source", "metric", "value"])
    return server_figures(run)


def test_a_counter_that_appears_with_its_first_event_counts_from_0():
    readings = {"a": {"running": [0, 1, 0], "preemptions": [None, 7, 7]}}
    readings["b"] = {"running": [None, 1, 0], "preemptions": [None, 50, 51]}  # a failed scrape
    assert figures_of(readings)[0].preemptions == 8


@pytest.mark.parametrize(
    ("first", "second", "pools", "wanted"),
    [
        ([0, 4, 8], {"output_tokens": [3, 3, 3]}, False, {"replica_idle"}),
        ([0, 2, 4], {"output_tokens": [3, 5, 7]}, False, set()),
        ([0, 4, 8], {"running": [0, 0, 0]}, False, set()),  # it counts no tokens, so we cannot tell
        ([0, 2, 4], {"output_tokens": [0, 4, 8]}, True, {"transfer_unchecked"}),
        (
            [0, 2, 4],
            {"received_tokens": [0, 0, 0], "computed_prompt_tokens": [0, 9, 40]},
            True,
            {"little_transferred"},
        ),
        (
            [0, 2, 4],
            {"received_tokens": [0, 9, 36], "computed_prompt_tokens": [0, 1, 4]},
            True,
            set(),
        ),
    ],
)
def test_our_deployment_is_held_to_its_layout(first, second, pools, wanted):
    roles = ("prefill", "decode") if pools else (None, None)
    servers = [
        ServerEntry("n", f"http://{n}", None, [], role) for n, role in zip("ab", roles, strict=True)
    ]
    shape = "prefill: {gpus: 1}, decode: {gpus: 1}" if pools else "replicas: 2"
    keys = "target.url=null", f"serve={{engine: vllm, model: m, {shape}}}"
    findings = figures_of({"a": {"output_tokens": first}, "b": second}, *keys, servers=servers)[1]
    assert {finding.code for finding in findings} - {"server_counts_differ"} == wanted
