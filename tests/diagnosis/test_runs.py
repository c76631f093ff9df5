"""Whole runs in virtual time, through the real client and reducer."""

import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import tokenstorm
from orchestrator.gate.compare import compare
from orchestrator.gate.outcomes import read_outcome
from orchestrator.reducer import excerpts, spread
from orchestrator.reducer.reduce import reduce_run
from orchestrator.reports.comparison import conclusion
from orchestrator.reports.publish import publish
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from orchestrator.study.sweep import sweep
from orchestrator.virtual.world import VirtualWorld
from tests.store.test_sources import FORMATS
from tests.support.virtual import engine, runner, settings

VARIED = "dataset={input_tokens: {min: 50, max: 400}, output_tokens: {min: 10, max: 50}}"
LOAD, SLO = "load={rate: 12, duration: 10}", "slo={ttft_ms: 200, attainment: 0.9}"


def causes(result):
    return result.summary["diagnosis"]["causes"]


def codes(result):
    return [cause["code"] for cause in causes(result)]


def without_metrics(result):
    folder = Folder.at(result.dir)
    Path(result.dir, "telemetry.parquet").unlink()
    return reduce_run(folder)[1].diagnosis.causes


def test_following_the_remedy_for_a_full_batch_ends_the_misses(run_virtual):
    full = run_virtual(None, VARIED, LOAD, SLO, engine(max_batch=4))
    (cause,) = causes(full)
    assert (cause["code"], cause["share"] > 0.9) == ("batch_full", True)
    assert "Never more than 4 streams decoded at once" in cause["evidence"]
    assert re.search(r"\(--max-batch\).* adds about 0.15 ms .* KV use peaked", cause["remedy"])
    assert f"Why\n  batch_full: {cause['evidence']}" in full.text
    assert {"Why", "The worst moment"} <= full.charts.keys()

    limit = int(re.search(r"say to (\d+)", cause["remedy"])[1])
    mended = run_virtual(None, VARIED, LOAD, SLO, engine(max_batch=limit))
    assert (mended.summary["slo"]["attainment"] > 0.9, causes(mended)) == (True, [])
    assert "Why" not in mended.text
    assert "Where the time went" in mended.charts


def test_the_times_add_up_to_the_latency(run_virtual):
    summary = run_virtual(
        None, VARIED, LOAD, engine(max_batch=4, stall_ms=500, stall_every_s=3)
    ).summary
    spent, mean_ms = summary["diagnosis"]["time_ms"], summary["latency_ms"]["e2e_from_due"]["mean"]
    assert sum(spent.values()) == pytest.approx(mean_ms, rel=1e-3)
    assert spent["decoding"] == pytest.approx(29 * 10.6, rel=0.1)
    assert spent["prefill"] == pytest.approx(10 + 225 * 0.03, rel=0.25)
    assert min(spent.values()) > 0


def test_equal_lengths_leave_two_causes_until_the_metrics_tell(run_virtual):
    alike = "dataset={input_tokens: 400, output_tokens: 30}"
    result = run_virtual(None, alike, LOAD, SLO, engine(max_batch=3))
    assert codes(result) == ["batch_full"]
    first, second = without_metrics(result)
    assert (first.code, first.rival, second.code) == ("batch_full", "kv_full", "kv_full")
    assert (second.share, "half as long would tell" in second.remedy) == (first.share, True)


@pytest.mark.parametrize(
    ("code", "flags", "evidence"),
    [
        ("kv_full", {"kv_tokens": 1000}, "A stream paused while the others went on"),
        ("stalls", {"stall_ms": 2000, "stall_every_s": 5, "seed": 1}, "sent nothing for 2.0"),
        ("cold_start", {"cold_s": 3, "cold_factor": 8}, "steps took 8.0 times as long"),
        ("rate_limit", {"quota_requests": 6}, "ended with HTTP 429"),
        ("prefill_backlog", {"prefill_ms": 0.5}, "it read about 1,900 tokens/s"),
    ],
)
def test_a_fault_is_named_with_no_slo_and_no_metrics(run_virtual, code, flags, evidence):
    result = run_virtual(
        None, VARIED, LOAD, "load.start=cold", "target.check=false", engine(**flags)
    )
    first = without_metrics(result)[0]
    assert (first.code, "of the slow requests" in first.evidence) == (code, True)
    assert evidence in first.evidence


ALIKE = "dataset={input_tokens: 512, output_tokens: {min: 10, max: 40}}"


@pytest.mark.parametrize(
    ("keys", "flags", "remedy"),
    [
        ([ALIKE], {"batch_tokens": 48}, "let a step read more prompt tokens (--batch-tokens)"),
        ([ALIKE, "dataset.output_tokens=64"], {"batch_tokens": 56}, "read more prompt tokens"),
        ([ALIKE], {"prefill_ms": 0.2}, "Add a replica"),
        ([ALIKE, "dataset.output_tokens=1"], {"prefill_ms": 0.2}, "Add a replica"),
    ],
    ids=["a small budget", "that, and equal answers", "slow prefill", "one token"],
)
def test_a_backlog_of_equal_prompts_is_no_even_pace(run_virtual, keys, flags, remedy):
    first = without_metrics(run_virtual(None, *keys, LOAD, "slo.ttft_ms=400", engine(**flags)))[0]
    assert (first.code, remedy in first.remedy) == ("prefill_backlog", True)


def test_one_stream_of_equal_prompts_cannot_tell_them_from_a_delay(run_virtual):
    result = run_virtual(None, ALIKE, "load.requests=10", "slo.ttft_ms=20")
    assert [(each["code"], each["rival"]) for each in causes(result)] == [
        ("long_prompts", "frontend"),
        ("frontend", "long_prompts"),
    ]


def test_refusals_from_a_full_batch_go_first_to_the_batch(run_virtual):
    result = run_virtual(None, VARIED, LOAD, "slo.ttft_ms=5000", engine(max_batch=2, max_queue=2))
    assert codes(result) == ["batch_full", "rate_limit"]


@pytest.mark.parametrize(
    ("limit", "code", "remedy"),
    [
        ("slo.tpot_ms=12", "prefill_interference", "fewer prompt tokens"),
        ("slo.e2e_ms=300", "slow_decode", "hardly help"),
    ],
)
def test_decoding_is_blamed_only_if_it_misses_by_itself(run_virtual, limit, code, remedy):
    first = causes(run_virtual(None, ALIKE, LOAD, limit))[0]
    assert (first["code"], remedy in first["remedy"]) == (code, True)


def test_an_early_stall_does_not_explain_a_closed_loops_lasting_queue(run_virtual):
    pause = "events=[{at: 1, action: pause, duration: 2, replica: 0}]"
    result = run_virtual(
        None, VARIED, "load={concurrency: 12, duration: 20}", SLO, pause, engine(max_batch=4)
    )
    assert (codes(result)[0], causes(result)[0]["share"] > 0.85) == ("batch_full", True)


def test_waits_between_retries_are_the_rate_limits(run_virtual):
    result = run_virtual(None, VARIED, LOAD, SLO, "load.retries=5", engine(quota_requests=9))
    assert codes(result) == ["rate_limit"]


def test_unfinished_answers_add_no_cache_hits(run_virtual):
    shared = "dataset={input_tokens: 2200, prefix_tokens: 2000, output_tokens: 40}"
    result = run_virtual(
        None, shared, LOAD, SLO, "load.drain=1", engine(cache_tokens=0, prefill_ms=0.05)
    )
    assert result.summary["requests"]["unfinished"]
    assert "The server had 0% of the prompt tokens cached" in causes(result)[0]["evidence"]


def test_a_wait_for_our_own_cap_is_not_the_servers(run_virtual):
    (cause,) = causes(run_virtual(None, VARIED, LOAD, SLO, "load.concurrency=3"))
    assert (cause["code"], cause["remedy"]) == (
        "clients",
        "Raise load.concurrency, or lower the rate.",
    )


def test_with_no_streaming_the_cause_is_unknown(run_virtual):
    result = run_virtual(
        None, VARIED, LOAD, "slo.e2e_ms=900", "target.stream=false", engine(max_batch=3)
    )
    (cause,) = causes(result)
    assert (cause["code"], "target.stream=true" in cause["remedy"]) == ("unknown", True)


def test_several_choices_are_not_taken_for_a_buffer(run_virtual):
    assert (
        codes(run_virtual(None, VARIED, LOAD, SLO, "target.n=2", engine(max_batch=8)))[0]
        == "batch_full"
    )


def test_a_large_run_is_read_in_excerpts(run_virtual, monkeypatch):
    result = run_virtual(None, VARIED, "load={rate: 12, duration: 70}", SLO, engine(max_batch=5))
    monkeypatch.setattr(spread, "MOST_KEPT_CHUNKS", 1000)  # so the shards are read again
    monkeypatch.setattr(excerpts, "MOST_REQUESTS", 300)
    monkeypatch.setattr(excerpts, "_REQUESTS", 100)
    found = publish(Folder.at(result.dir)).diagnosis
    assert 0.15 < found.examined_share < 0.5
    assert ([each.code for each in found.causes], found.replicas) == (codes(result), 1)
    drawn = [each["name"] for each in tokenstorm.load(result.dir).charts["Why"].data]
    assert {"queue", "to the first token"} <= set(drawn)


@pytest.mark.parametrize("fixture", FORMATS, ids=lambda path: path.name)
def test_report_explains_a_folder_of_any_format(fixture, tmp_path):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    found = publish(Folder.at(str(tmp_path)), build(settings("slo.tpot_ms=0.01")).slo).diagnosis
    assert (found.explains, found.causes[0].code) == ("misses", "slow_decode")


def test_a_search_and_a_sweep_say_what_limits_them(tmp_path):
    keys = VARIED, SLO, engine(max_batch=2)
    with closing(VirtualWorld()) as world:
        searched = build(settings(*keys, "search.budget=60"))
        found = search(runner(world), searched, Folder.at(str(tmp_path / "search")))
        grid = settings(*keys, "load.duration=8", "sweep.grid.load.rate=[0.5, 9]")
        sweep(runner(world), grid, folder := Folder.at(str(tmp_path / "sweep")))
    assert found.diagnosis.causes[0].code == "batch_full"
    assert re.search(r"What limits it is batch_full.*--max-batch", found.answer)
    assert "batch_full at rate 9: " in publish_series(folder).text
    assert list(tokenstorm.load(folder.path).table["causes"].fillna("")) == ["", "batch_full"]


CHATS = "dataset={turns: 4, input_tokens: {min: 100, max: 500}, output_tokens: {min: 10, max: 30}}"
CHANGES = {
    "prefill": {"prefill_ms": 0.09},
    "decoding": {"step_ms": 16},
    "queueing": {"max_batch": 2},
    "the cache": {"cache_tokens": 0},
}


def test_the_gate_says_what_changed(run_virtual):
    def night(**flags):
        keys = CHATS, "load={concurrency: 4, requests: 100, think_time: 0.01}", engine(**flags)
        return read_outcome(Folder.at(run_virtual(None, *keys).dir))

    base = night()
    for part, flags in CHANGES.items():
        found = compare([base], night(**flags))
        assert [each.part for each in found.work] == [part]
        assert conclusion(found).endswith(f"What changed: {part}.")
