import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenstorm
from orchestrator.errors import InputError
from orchestrator.reducer import reduce
from orchestrator.reducer.percentiles import PERCENTILES
from orchestrator.reducer.summary import exit_code, summarise
from orchestrator.reports.publish import analyse, publish
from orchestrator.run.manifest import ClientEntry
from tests.support.folders import START_NS, record, summary_of, warned, write_run
from tests.support.programs import FIXTURES
from workers.orders import Stage


def failure(end_ms, **fields):
    return record([], end_ms=end_ms, status="http_error", http_status=500, error="no", **fields)


def test_percentiles_are_pooled_and_not_averaged(tmp_path):
    records = [record([10]) for _ in range(999)] + [record([1000], client=1)]
    assert summary_of(tmp_path, records)["latency_ms"]["ttft"]["p99"] == 10


def test_failures_are_beside_the_latencies_and_not_in_them(tmp_path):
    summary = summary_of(tmp_path, [record([100]), record([300]), failure(9000)])
    assert (summary["latency_ms"]["e2e"]["p50"], summary["latency_ms"]["e2e"]["count"]) == (200, 2)
    assert summary["failure_share"] == pytest.approx(1 / 3)


def test_one_success(tmp_path):
    latency = summary_of(tmp_path, [record([42])])["latency_ms"]
    assert {latency["ttft"][name] for name in PERCENTILES} == {42}
    assert (latency["tpot"]["count"], latency["tpot"]["p50"], latency["itl"]["mean"]) == (
        0,
        None,
        None,
    )


def test_a_short_answer_has_its_own_tpot_and_a_warning(tmp_path):
    summary = summary_of(tmp_path, [record([100, 110, 120], planned_output_tokens=100)])
    assert summary["latency_ms"]["tpot"]["p50"] == 10
    assert warned(summary, "shorter than asked")


def test_a_timed_run_counts_the_tokens_inside_its_window(tmp_path):
    finished = record(np.linspace(100, 5000, 100))
    running = record([*np.linspace(100, 900, 50), *np.linspace(1100, 3000, 30)], due_ms=9000)
    broken = record([1, 2, 3], status="truncated")
    throughput = summary_of(tmp_path, [finished, running, broken], stop_ns=START_NS + 10**10)[
        "throughput"
    ]
    assert (throughput["output_tokens_per_s"], throughput["requests_per_s"]) == (15, 0.1)


def test_waiting_shows_from_the_due_time(tmp_path):
    records = [
        record([100], due_ms=due, wait_ms=wait) for due, wait in ((0, 0), (10, 90), (20, 180))
    ]
    summary = summary_of(tmp_path, records)
    assert summary["latency_ms"]["e2e"]["max"] == 100
    assert [summary["latency_ms"]["e2e_from_due"][name] for name in ("mean", "p50", "max")] == [
        190,
        190,
        280,
    ]
    assert (summary["validity"]["valid"], summary["streams"]["open"]) == (
        True,
        {"mean": 1, "max": 1},
    )


def test_each_choice_has_its_own_tokens(tmp_path):
    both = record(
        [10, 11, 20, 41], chunk_choice=[0, 1, 0, 1], choice_tokens=[2, 4], output_tokens=6
    )
    latency = summary_of(tmp_path, [both])["latency_ms"]
    assert (latency["tpot"]["count"], latency["tpot"]["max"], latency["itl"]["mean"]) == (2, 10, 20)


streams = st.lists(st.tuples(st.integers(0, 3 * 10**9), st.integers(0, 1)), min_size=1, max_size=12)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            streams, st.integers(0, 2), st.sampled_from(["ok", "ok", "ok", "timeout", "warmup"])
        ),
        min_size=1,
        max_size=25,
    ),
    st.integers(1, 9),
)
def test_every_percentile_is_numpys_however_the_records_are_sharded(
    tmp_path_factory, drawn, per_shard
):
    records, truth = [], {"ttft": [], "e2e": [], "itl": [], "tpot": []}
    for chunks, client, kind in drawn:
        times_ms, choices = (
            np.cumsum([gap for gap, _ in chunks]) / 1e6,
            np.array([choice for _, choice in chunks]),
        )
        several = {"chunk_choice": choices.tolist()} if len(set(choices)) > 1 else {}
        records.append(
            record(
                times_ms,
                client=client,
                status=kind.replace("warmup", "ok"),
                warmup=kind == "warmup",
                **several,
            )
        )
        if kind == "ok":
            truth["ttft"].append(times_ms[0])
            truth["e2e"].append(times_ms[-1])
            for own in (times_ms[choices == choice] for choice in set(choices)):
                truth["itl"] += list(np.diff(own))
                truth["tpot"] += [np.diff(own).mean()] if len(own) > 1 else []
    folder = write_run(tmp_path_factory.mktemp("run"), records, per_shard=per_shard)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduce, "_PIECE_BYTES", 15_000)
        patch.setattr(reduce, "_PIECES_WORTH_RAY", 10**9)
        latency = summarise(analyse(folder))["latency_ms"]
    for metric, samples in truth.items():
        assert latency[metric]["count"] == len(samples)
        if samples:
            expected = [np.mean(samples), *np.percentile(samples, list(PERCENTILES.values()))]
            assert [latency[metric][name] for name in ("mean", *PERCENTILES)] == pytest.approx(
                expected, abs=1e-3, rel=0
            )


def test_ray_tasks_give_the_same_summary(rig, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    folder = write_run(
        tmp_path,
        [record(rng.random(20).cumsum(), due_ms=n, url=f"u{n // 70}") for n in range(200)],
        per_shard=20,
    )
    in_one_piece = publish(folder)
    monkeypatch.setattr(reduce, "_PIECE_BYTES", 1)
    monkeypatch.setattr(reduce, "_PIECES_WORTH_RAY", 2)
    assert publish(folder) == in_one_piece
    assert pq.read_metadata(tmp_path / "requests.parquet").num_rows == 200


def test_a_shard_torn_anywhere_gives_its_whole_batches(tmp_path):
    folder = write_run(
        tmp_path,
        [record([1, 2]) for _ in range(6)],
        per_shard=3,
        records=6,
        clients=[ClientEntry(0, "n", 1, 6)],
    )
    shard = tmp_path / "shards/client-0-3.arrow"
    data = shard.read_bytes()
    for size in range(0, len(data), len(data) // 12):
        shard.write_bytes(data[:size])
        summary = publish(folder)
        assert (summary["requests"]["ok"], summary["requests"]["lost"], exit_code(summary)) == (
            3,
            3,
            4,
        )


def steady(**fields):
    return [record([100, 120, 140], due_ms=10 * n, **fields) for n in range(400)]


def test_a_hiccup_is_a_warning_and_steady_lateness_is_invalid(tmp_path):
    hiccup = steady(lag_ms=0.5)
    hiccup[7:13] = [record([100, 120], lag_ms=40) for _ in range(6)]
    summary = summary_of(tmp_path / "a", hiccup)
    assert (summary["validity"]["valid"], warned(summary, "hiccup")) == (True, True)
    late = summary_of(tmp_path / "b", steady(lag_ms=8))
    assert (exit_code(late), late["validity"]["reasons"][0][:8]) == (4, "Send lag")


def test_merged_reads_matter_only_if_they_could_move_a_figure(tmp_path):
    def merged():
        return record([120, 120, 140], merged_chunk=[0], merged_slack_ns=[30_000_000])

    assert summary_of(tmp_path / "a", [merged(), *steady()])["validity"]["valid"]
    (reason,) = summary_of(tmp_path / "b", [merged() for _ in range(40)] + steady())["validity"][
        "reasons"
    ]
    assert reason.startswith("Merged reads")


def test_our_own_failures_are_not_blamed_on_the_server(tmp_path):
    summary = summary_of(
        tmp_path / "a", [record([], end_ms=1, status="client_error", error="no source port")]
    )
    assert (exit_code(summary), "no source port" in summary["validity"]["reasons"][0]) == (4, True)
    starved = summary_of(
        tmp_path / "b", steady(), clients=[ClientEntry(0, "n", 1, starved_ns=10**9)]
    )
    assert "starved" in starved["validity"]["reasons"][0]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_run_folder_of_every_format_opens_whole(fixture, tmp_path):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    kept, records = (
        json.loads((tmp_path / "summary.json").read_text()),
        tokenstorm.load(tmp_path).records,
    )
    for derived in ("summary.json", "requests.parquet"):
        (tmp_path / derived).unlink()
    rebuilt = tokenstorm.load(tmp_path)
    for part in ("requests", "latency_ms", "throughput", "tokens", "slo", "server"):
        assert json.loads(json.dumps(rebuilt.summary[part])) == kept[part]
    assert rebuilt.records[records.columns].to_json() == records.to_json()


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="upgrade"):
        summary_of(tmp_path, [], format_version=99)


def test_a_stage_has_the_throughput_of_its_own_time(tmp_path):
    backlog = [
        record([50 + 40 * n], due_ms=10 * n, stage=1) for n in range(200)
    ]  # 100/s in, 20/s out
    summary = summary_of(
        tmp_path, backlog, stages=[Stage(0, 2, 100, 100, 1)], stop_ns=START_NS + 2 * 10**9
    )
    throughput = summary["groups"]["stage"]["1"]["throughput"]
    assert list(throughput.values()) == pytest.approx([100, 19.5, 195, 19.5])


def test_a_counted_run_is_credited_with_the_warm_ups_stragglers(tmp_path):
    records = [record([10_000], warmup=True), record([10_000], due_ms=10_000)]
    assert summary_of(tmp_path, records, "load.warmup=1")["throughput"][
        "requests_per_s"
    ] == pytest.approx(2 / 19, abs=1e-6)


def test_a_run_that_its_warm_up_blocked_has_not_succeeded(tmp_path):
    stuck = record([], end_ms=9000, warmup=True, status="unfinished")
    assert exit_code(summary_of(tmp_path, [stuck], "load.warmup=1")) == 5
