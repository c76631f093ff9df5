import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from orchestrator.columns import percentiles, pieces, rows, spool
from orchestrator.console import number
from orchestrator.reducer import reduce, worker
from orchestrator.reports.publish import publish
from orchestrator.reports.terminal import run_text
from orchestrator.store import tasks
from orchestrator.store.summary import COLUMNS, PERCENTILES, Level
from tests.support.folders import (
    START_NS,
    as_json,
    codes,
    judged,
    record,
    summary_of,
    warned,
    write_run,
)
from tests.support.queues import arrivals_s, slotted
from workers.model.assignment import Stage


def failure(end_ms, **fields):
    return record([], end_ms=end_ms, status="http_error", http_status=500, error="no", **fields)


def test_percentiles_are_pooled_and_not_averaged(tmp_path):
    records = [record([10]) for _ in range(999)] + [record([1000], client=1)]
    assert summary_of(tmp_path, records).latency_ms.ttft.p99 == 10


def test_failures_are_beside_the_latencies_and_not_in_them(tmp_path):
    summary = summary_of(tmp_path, [record([100]), record([300]), failure(9000)])
    assert (summary.latency_ms.e2e.p50, summary.latency_ms.e2e.count) == (200, 2)
    assert summary.failure_share == pytest.approx(1 / 3)


def test_one_success(tmp_path):
    latency = summary_of(tmp_path, [record([42])]).latency_ms
    assert {latency.figure("ttft", name) for name in PERCENTILES} == {42}
    assert (latency.tpot.count, latency.tpot.p50, latency.itl.mean) == (
        0,
        None,
        None,
    )


def test_a_short_answer_has_its_own_tpot_and_a_warning(tmp_path):
    summary = summary_of(tmp_path, [record([100, 110, 120], planned_output_tokens=100)])
    assert summary.latency_ms.tpot.p50 == 10
    assert warned(summary, "shorter than asked")


def test_a_timed_run_counts_the_tokens_inside_its_window(tmp_path):
    finished = record(np.linspace(100, 5000, 100))
    running = record([*np.linspace(100, 900, 50), *np.linspace(1100, 3000, 30)], due_ms=9000)
    broken = record([1, 2, 3], status="truncated")
    throughput = summary_of(
        tmp_path, [finished, running, broken], stop_ns=START_NS + 10**10
    ).throughput
    assert (throughput.output_tokens_per_s, throughput.requests_per_s) == (15, 0.1)


def test_waiting_shows_from_the_due_time(tmp_path):
    records = [
        record([100], due_ms=due, wait_ms=wait) for due, wait in ((0, 0), (10, 90), (20, 180))
    ]
    summary = summary_of(tmp_path, records)
    assert summary.latency_ms.e2e.max == 100
    assert [summary.latency_ms.figure("e2e_from_due", name) for name in ("mean", "p50", "max")] == [
        190,
        190,
        280,
    ]
    assert (summary.validity.valid, summary.streams.open) == (
        True,
        Level(1, 1),
    )


def test_each_choice_has_its_own_tokens(tmp_path):
    both = record(
        [10, 11, 20, 41], chunk_choice=[0, 1, 0, 1], choice_tokens=[2, 4], output_tokens=6
    )
    latency = summary_of(tmp_path, [both]).latency_ms
    assert (latency.tpot.count, latency.tpot.max, latency.itl.mean) == (2, 10, 20)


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
        patch.setattr(tasks, "PIECE_BYTES", 15_000)
        patch.setattr(pieces, "SECTION_ROWS", 4)
        latency = reduce.reduce_run(folder)[1].latency_ms
    for metric, samples in truth.items():
        assert latency.figure(metric, "count") == len(samples)
        if samples:
            expected = [np.mean(samples), *np.percentile(samples, list(PERCENTILES.values()))]
            assert [latency.figure(metric, name) for name in COLUMNS] == pytest.approx(
                expected, abs=1e-3, rel=0
            )


@given(
    st.lists(
        st.lists(st.floats(-1e9, 1e9) | st.sampled_from([0.0, 1.0, np.nan]), max_size=40),
        max_size=6,
    ),
    st.lists(st.floats(0, 100), min_size=1, max_size=5),
    st.integers(1, 8),
)
def test_samples_give_numpys_percentiles_however_few_the_buckets(parts, percents, buckets):
    values = np.array([value for part in parts for value in part if not np.isnan(value)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(percentiles, "_BUCKETS", buckets)
        samples = percentiles.Samples(np.array(part, float) for part in parts)
        assert len(samples) == len(values)
        if len(values):
            assert list(percentiles.percentiles(samples, percents)) == list(
                np.percentile(values, percents)
            )
            places = samples.bounds(3)
            assert list(samples.above(0, places)) == [
                (values[:place] > 0).sum() for place in places
            ]
            assert len(samples.between(*places[1:3])) == len(np.array_split(values, 3)[1])


def flat(value, path=""):
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else None
    )
    return (
        {path: value}
        if items is None
        else {k: v for name, item in items for k, v in flat(item, f"{path}.{name}").items()}
    )


@pytest.mark.parametrize("load", [0.8, 1.5])
def test_the_whole_result_is_the_same_in_one_section_and_in_many(load, tmp_path, monkeypatch):
    """A queue with failures, late sends and long streams that reach far into later sections."""
    rng, due_s = np.random.default_rng(0), arrivals_s(0, 40 * load, 1500)
    waits_ms = (slotted(due_s, 4, 0.1) - due_s) * 1000
    records = [
        failure(5, due_ms=1000 * due, client=n % 3)
        if n % 97 == 0
        else record(
            100 + wait + rng.gamma(1, 3000 if n % 50 == 0 else 9, 5).cumsum(),
            1000 * due,
            lag_ms=200 * (n % 300 == 1),
            client=n % 3,
            url=f"u{n % 4}",
            warmup=bool(due < 2),
        )
        for n, (due, wait) in enumerate(zip(due_s, waits_ms, strict=True))
    ]
    keys = "slo={ttft_ms: 250, attainment: 0.7}", "load.warmup=2"
    folder = write_run(tmp_path, records, *keys, per_shard=60)
    whole, page = publish(folder), (tmp_path / "report.html").read_text()
    assert (len(whole.groups["url"]), whole.overload is None) == (4, load < 1)
    times = [(each.sent_ns, 1) for each in records] + [(each.end_ns, -1) for each in records]
    assert whole.streams.open.max == np.cumsum([step for _, step in sorted(times)]).max()

    monkeypatch.setattr(tasks, "PIECE_BYTES", 1)
    monkeypatch.setattr(worker, "_PIECE_ROWS", 32)
    monkeypatch.setattr(pieces, "SECTION_ROWS", 128)
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", 1)
    run, summary = reduce.reduce_run(folder)
    assert len(list(run.requests)) > 10
    assert flat(as_json(summary)) == pytest.approx(flat(as_json(whole)), abs=2e-6)
    publish(folder)
    assert (tmp_path / "report.html").read_text() == page
    assert pq.read_metadata(tmp_path / "requests.parquet").num_rows == 1500


def test_a_header_that_differs_for_every_request_is_grouped_within_bounds(monkeypatch):
    monkeypatch.setattr(rows, "_MOST_LABELS", 100)
    records = [record([n], n, header_value="same" if n % 2 else str(n)) for n in range(1, 600)]
    groups = judged(records).groups["header"]
    assert (len(groups), groups["same"].ok, groups["same"].latency_ms.ttft.p50) == (64, 300, 300)


def test_a_stage_has_the_throughput_of_its_own_time(tmp_path):
    backlog = [
        record([50 + 40 * n], due_ms=10 * n, stage=1) for n in range(200)
    ]  # 100/s in, 20/s out
    summary = summary_of(
        tmp_path, backlog, stages=[Stage(0, 2, 100, 100, 1)], stop_ns=START_NS + 2 * 10**9
    )
    throughput = summary.groups["stage"]["1"].throughput
    assert list(astuple(throughput)) == pytest.approx([100, 19.5, 195, 19.5, None])


def test_a_counted_run_is_credited_with_the_warm_ups_stragglers(tmp_path):
    records = [record([10_000], warmup=True), record([10_000], due_ms=10_000)]
    assert summary_of(
        tmp_path, records, "load.warmup=1"
    ).throughput.requests_per_s == pytest.approx(2 / 19, abs=1e-6)


def test_a_run_that_its_warm_up_blocked_has_not_succeeded(tmp_path):
    stuck = record([], end_ms=9000, warmup=True, status="unfinished")
    assert summary_of(tmp_path, [stuck], "load.warmup=1").exit_code == 5


def test_a_stage_offers_what_was_planned_though_a_cap_held_requests_back(tmp_path):
    sent = [record([200], due_ms=20 * n, wait_ms=80 * n, stage=1) for n in range(18)]
    plan = {"stages": [Stage(0, 2, 50, 50, 1)], "requests_by_stage": {1: 100}}
    summary = summary_of(tmp_path, sent, stop_ns=START_NS + 2 * 10**9, **plan)
    assert summary.groups["stage"]["1"].throughput.offered_per_s == 50


@pytest.mark.parametrize(
    ("thoughts_ms", "answer_chunks", "tokens", "reasoning", "tpot_ms"),
    [
        ([], 100, 550, 450, 20),  # hidden
        ([100, 3000, 8000], 100, 550, 450, 20),  # a summary of it
        (range(0, 9000, 20), 100, 550, 450, 20),  # streamed
        ([], 550, 550, 450, 20),  # streamed inside the answer
        ([], 50, 550, 450, 980 / 99),  # hidden, and two tokens a chunk
        (range(7800, 9000, 60), 1, 62, 60, 1200 / 61),  # three tokens a chunk, and hardly an answer
        ([], 1, 451, 450, None),
    ],
)
def test_tpot_leaves_out_reasoning_that_was_not_streamed(
    thoughts_ms, answer_chunks, tokens, reasoning, tpot_ms
):
    chunks_ms = [*thoughts_ms, *(9000 + 20 * np.arange(answer_chunks))]
    counts = {"output_tokens": tokens, "reasoning_tokens": reasoning}
    one = record(chunks_ms, first_answer_ns=START_NS + 9 * 10**9, **counts)
    summary = judged([one])
    assert summary.latency_ms.tpot.p50 == (tpot_ms and pytest.approx(tpot_ms))
    assert summary.tokens.output == tokens


def test_answers_that_are_longer_than_asked_or_empty_are_mentioned():
    long = record(range(10, 70), planned_output_tokens=4)
    empty = record([], end_ms=5, output_tokens=0, planned_output_tokens=4)
    summary = judged([long, empty])
    assert (codes(summary), summary.empty_answers) == ({"answers_long", "answers_empty"}, 1)
    assert warned(summary, "60 tokens on average, not 4")
    assert codes(judged([record(range(10, 14), planned_output_tokens=4)])) == set()


@pytest.mark.parametrize(
    ("streams", "length_s", "window_s", "short"),
    [(48, 3.1, 4, True), (8, 2, 3, True), (8, 1, 7.9, True), (8, 1, 30.5, False)],
)
def test_a_window_of_few_requests_lengths_is_warned_of(streams, length_s, window_s, short):
    waves = np.arange(0, window_s, length_s) * 1000
    records = [record([10, 1000 * length_s], due_ms=at) for at in waves for _ in range(streams)]
    timed = {"closed_loop": True, "stop_ns": START_NS + round(window_s * 1e9)}
    summary = judged(records, **timed)
    assert ("short_window" in codes(summary)) == short
    assert warned(summary, f"and {number(streams / length_s)} by their time") == short


def test_a_stream_that_did_not_finish_still_gives_its_first_token():
    summary = judged([record([700, 750], end_ms=9000, status="unfinished")])
    latency = summary.latency_ms
    assert (latency.ttft.p50, latency.itl.p50, latency.e2e.p50) == (700, 50, None)
    assert "≥700" in run_text(summary)


def test_the_price_says_which_tokens_it_is_for():
    summary = judged([record([500, 1000])], "telemetry.price_per_gpu_hour=3.6", gpus=2)
    assert "a million output tokens cost 1,000" in run_text(summary)


@pytest.mark.parametrize(("cached", "told"), [(163, True), (24, False)])
def test_a_file_that_the_server_remembers_is_mentioned(tmp_path, cached, told):
    records = [record([50], 100 * n, input_tokens=164, cached_tokens=cached) for n in range(5)]
    assert warned(summary_of(tmp_path, records), "dataset.cache_bust=true") == told
