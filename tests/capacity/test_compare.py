import numpy as np
import pytest

from orchestrator.capacity.compare import baselines_for, compare
from orchestrator.capacity.outcomes import (
    Measure,
    Outcome,
    Sample,
    latency_measures,
    read_history,
    read_outcome,
)
from orchestrator.reducer import intervals
from orchestrator.reducer.percentiles import PERCENTILES, distribution
from orchestrator.reports.comparison import comparison_markdown
from orchestrator.storage import Folder
from tests.support.folders import START_NS, record, summary_of
from tests.support.programs import cli
from tests.support.queues import mm1


def simulated(seed, load, count, slowdown=1.0):
    """A queue's run. Each metric gets a queue of its own, which gives chance the most tries."""
    summary = {"latency_ms": {}, "intervals_ms": {}}
    for place, metric in enumerate(("ttft_from_due", "tpot", "e2e_from_due")):
        waits_ms = mm1(3 * seed + place, load, count)[1] * (slowdown if place == 0 else 1)
        correlated = intervals.correlation_time(waits_ms)
        summary["latency_ms"][metric] = distribution(waits_ms)
        summary["intervals_ms"][metric] = {
            name: intervals.percentile_interval(waits_ms, PERCENTILES[name], correlated)
            for name in ("p50", "p90", "p99")
        }
    return Outcome(None, "run", seed, {}, {"": [Sample(latency_measures(summary))]})


@pytest.mark.parametrize(("load", "count"), [(0.5, 15_000), (0.8, 100_000)])
def test_false_alarms_are_rare_and_a_20_percent_slowdown_is_caught(load, count):
    runs = [simulated(seed, load, count) for seed in range(30)]
    slower = [simulated(100 + seed, load, count, 1.2) for seed in range(10)]
    assert (
        np.mean([compare([a], b, 0.05).exit_code == 3 for a in runs for b in runs if a is not b])
        <= 0.05
    )
    assert np.mean([compare([a], b, 0.05).exit_code == 3 for a in runs for b in slower]) >= 0.9


def night(number, capacity):
    return Outcome(
        None, "search", number, {}, {"": [Sample({"Capacity": Measure(capacity, 0.005, True)})]}
    )


def test_the_spread_between_nights_is_the_noise():
    calm, wild = ([night(n, 100 + swing * (-1) ** n) for n in range(7)] for swing in (0.5, 8))
    assert [compare(nights, night(9, 88), 0.05).exit_code for nights in (calm, wild)] == [3, 0]
    assert compare(calm, night(9, 97), 0.05).exit_code == 0  # real, but within the tolerance
    assert compare([*calm, night(8, 70)], night(9, 70), 0.05).exit_code == 3  # and the night after
    broken = Outcome(None, "search", 8, {}, {"": [Sample(problem="invalid")]})
    assert baselines_for(night(9, 1), [*calm, broken, night(10, 1)], 3) == calm[-3:]


def test_a_missing_point_is_never_green():
    sample = [Sample({"Capacity": Measure(10, 0.01, True)})]
    base, new = (
        Outcome(None, "sweep", 0, {}, dict.fromkeys(names, sample)) for names in ("ab", "a")
    )
    assert compare([base], new, 0.05).exit_code == 4


@pytest.fixture
def result(tmp_path):
    def result(
        name,
        *overrides,
        ttft_ms=100,
        tokens=3,
        hours=0,
        failing=0,
        fate="connect_error",
        count=200,
        lag_ms=0,
        **manifest,
    ):
        noise = np.random.default_rng(list(name.encode())).normal(1, 0.02, count)
        records = [
            record(ttft_ms * each + 10 * np.arange(tokens), 3.6e6 * hours + 50 * n, lag_ms)
            if n >= failing * count
            else record([], 3.6e6 * hours, end_ms=1, status=fate, error="refused")
            for n, each in enumerate(noise)
        ]
        summary_of(
            tmp_path / name,
            records,
            "dataset.output_tokens=3",
            *overrides,
            start_ns=START_NS + hours * 3600 * 10**9,
            **manifest,
        )
        return read_outcome(Folder.at(str(tmp_path / name)))

    return result


@pytest.mark.parametrize(
    ("overrides", "changes", "code"),
    [
        ([], {}, 0),
        ([], {"ttft_ms": 80}, 0),
        ([], {"ttft_ms": 120}, 3),
        ([], {"ttft_ms": 150, "count": 8}, 3),
        ([], {"failing": 0.2}, 3),
        ([], {"failing": 0.2, "fate": "unfinished"}, 3),
        ([], {"tokens": 2}, 4),
        (["load.rate=9"], {}, 4),
        ([], {"lag_ms": 50}, 4),
        ([], {"state": "interrupted"}, 4),
        ([], {"failing": 1}, 5),
    ],
)
def test_the_gate(overrides, changes, code, result):
    assert compare([result("base")], result("new", *overrides, **changes), 0.05).exit_code == code


def test_markdown_lists_what_changed_and_keeps_it_text(result):
    base, new = (
        result(name, versions={"server": version})
        for name, version in (("a", "0.1"), ("b", "<img> | @all [x](y)"))
    )
    assert (
        r"versions.server was 0.1, and is &lt;img> \| @&#8203;all \[x\](y)"
        in comparison_markdown(compare([base], new, 0.05))
    )


def test_history_and_compare_from_the_command_line(result, tmp_path):
    for number in range(6):
        result(
            f"night-{number}",
            f"output.labels.build=b{number}",
            hours=24 * number,
            ttft_ms=130 if number == 5 else 100,
        )
    assert [outcome.labels["build"] for outcome in read_history(Folder.at(str(tmp_path)))] == [
        f"b{n}" for n in range(6)
    ]
    assert [
        line.split()[0] for line in cli("history", tmp_path).stdout.splitlines() if "WORSE" in line
    ] == ["night-5"]
    gate = cli("compare", tmp_path, tmp_path / "night-5", "--markdown", tmp_path / "note.md")
    assert (gate.returncode, "against 5 earlier results" in gate.stdout) == (3, True)
    assert (tmp_path / "note.md").read_text().startswith("**REGRESSION: TTFT p50 +")
    assert cli("compare", tmp_path, tmp_path / "night-5", "--tolerance", "50%").returncode == 0
