"""The replay on bare engines, against the real client in virtual time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.reducer.prediction import traffic_in
from orchestrator.reducer.reduce import analysis_of
from orchestrator.twin.replay import replay
from orchestrator.twin.traffic import Traffic
from tests.support.virtual import engine
from workers.engine.counting import Counting
from workers.engine.settings import Settings

FLAGS = {"max_batch": 6, "entry_ms": 2.0, "entry_token_ns": 5000.0, "prefill_ms": 0.2}
LENGTHS = "dataset={input_tokens: {min: 20, max: 300}, output_tokens: {min: 2, max: 30}}"


@pytest.mark.parametrize(
    "load",
    [
        ("load={rate: 15, requests: 60}",),
        ("load={concurrency: 9, requests: 60, think_time: 0.05}",),
        ("load={concurrency: 4, requests: 60, think_time: 0.1}", "dataset.turns=3"),
    ],
)
def test_it_gives_a_runs_own_times_again(run_virtual, load):
    rows, traffic = traffic_in(
        analysis_of(run_virtual(None, engine(**FLAGS), LENGTHS, *load)._folder)
    )
    times = replay(traffic, Settings(**FLAGS), gaps=True)
    assert times.ms["ttft_ms"] == pytest.approx(rows.ttft, abs=0.1)
    assert times.ms["e2e_ms"] == pytest.approx(rows.e2e, abs=0.1)
    assert times.ms["max_itl_ms"] == pytest.approx(rows.max_itl, abs=0.1)


def test_a_bend_is_added_by_the_tokens_of_each_step():
    bent = Settings(step_ms=10, decode_ms=0, prefill_ms=0, bends=((1, 0), (2, 4e6), (102, 8e6)))
    times = replay(Traffic.of([0, 1, 1], [52, 1, 1], [3, 50, 50]), bent)
    assert (times.ms["ttft_ms"][0], times.ms["tpot_ms"][0]) == pytest.approx((16, 10))
    assert times.ms["tpot_ms"][1] == pytest.approx(14, rel=0.02)


@pytest.mark.parametrize(("admission", "at_once"), [("prompt", 4), ("answer", 2)])
def test_room_can_be_reserved_for_answers(admission, at_once):
    times = replay(Traffic.of(0, [96] * 4, 96), Settings(kv_tokens=400, admission=admission))
    assert (times.first_s < times.last_s.min()).sum() == at_once


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 500), st.integers(1, 60)), min_size=1, max_size=30),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sampled_from(["round_robin", "least_busy", "session", "prefix"]),
)
def test_a_closed_loop_serves_every_request_and_never_passes_its_slots(
    lengths, slots, replicas, routing
):
    prompts, outputs = np.transpose(lengths)
    traffic = Traffic.of(0, prompts, outputs).repeated(45).in_slots(slots, 0, 0)
    times = replay(
        traffic, Settings(replicas=replicas, routing=routing, kv_tokens=640, max_batch=3)
    )
    assert len(traffic) >= 45
    assert (times.last_s >= times.first_s).all() and (times.first_s > times.sent_s).all()
    open_ = (times.sent_s[:, None] <= times.sent_s) & (times.sent_s < times.last_s[:, None])
    assert open_.sum(axis=0).max() == slots


@given(st.text(min_size=1), st.text(), st.text())
def test_the_next_turn_shares_the_blocks_of_the_last_however_it_is_spaced(prompt, answer, more):
    counting = Counting(template=5, space=0.7, byte=0.3, mark=0.5)
    _, before = counting.read(f"a {prompt}", f"b {answer}", 4, 0)
    tokens, after = counting.read(f"a {prompt}\n\n b {answer}  {more}", "", 4, 0)
    assert after[: len(before)] == before
    assert len(before) <= (tokens + 1) // 4
