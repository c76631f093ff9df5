"""Which requests belong to the warm-up, in virtual time."""

import pytest

from tests.support.folders import warned
from tests.support.results import times_ms
from tests.support.virtual_server import Scripted


@pytest.mark.parametrize(
    ("load", "warm"), [("load={rate: 50, arrivals: constant}", 25), ("load.concurrency=2", 10)]
)
def test_the_warm_up_comes_on_top_and_is_left_out(load, warm, run_virtual):
    server = Scripted(lambda request: request.stream(1, 100 if request.index < warm else 40))
    result = run_virtual(server, load, "load.warmup=0.5", "load.requests=10")
    assert list(result.records["warmup"]) == [True] * warm + [False] * 10
    ttft = result.summary["latency_ms"]["ttft"]
    assert (result.summary["requests"]["planned"], ttft["count"], ttft["max"]) == (10, 10, 40)
    assert result.exit_code == 0


@pytest.mark.parametrize("load", ["load.concurrency=4", "load.rate=80"])
@pytest.mark.parametrize("length", ["load.duration=1", "load.requests=25"])
def test_the_warm_up_goes_by_each_turns_due_time(load, length, run_virtual):
    keys = "dataset.turns=20", "load.think_time=0.05", "load.warmup=0.5"
    result = run_virtual(Scripted(), *keys, load, length)
    records, counts = result.records, result.summary["requests"]
    assert list(records["warmup"]) == [due_ms < 500 for due_ms in times_ms(result, "due_ns")]
    assert (records.groupby("conversation")["warmup"].nunique() == 2).any()
    assert counts["ok"] == (~records["warmup"]).sum() > 0
    if "requests" in length:
        assert (counts["planned"], counts["ok"]) == (25, 25)
    assert result.exit_code == 0


def test_rows_that_the_warm_up_used_count_as_reused(run_virtual, tmp_path):
    (tmp_path / "rows.txt").write_text("\n".join(f"row {n}" for n in range(6)))
    keys = [f"dataset.path={tmp_path}/rows.txt", "load.concurrency=2"]
    assert warned(run_virtual(Scripted(), *keys, "load.warmup=0.5").summary, "so it is reused")
    assert not warned(run_virtual(Scripted(), *keys).summary, "so it is reused")
