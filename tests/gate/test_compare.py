import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import tokenstorm
from orchestrator.cli.main import _dispatch
from orchestrator.columns.percentiles import Samples, distribution
from orchestrator.gate.compare import compare
from orchestrator.gate.measures import Measure, latency_measures
from orchestrator.gate.outcomes import Outcome, Sample, read_history, read_outcome
from orchestrator.reducer.reduce import reduce_run
from orchestrator.reports.comparison import conclusion, table_of
from orchestrator.reports.exports import as_json, as_markdown
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import DatasetEntry
from orchestrator.store.summary import Headline, Intervals
from tests.support.folders import START_NS, record, summary_of, write_run
from tests.support.queues import interval_of, mm1


def simulated(seed, load, count, slowdown=1.0):
    """A queue's run. Each metric gets a queue of its own, which gives chance the most tries."""
    ttft, tpot, e2e = (mm1(3 * seed + place, load, count)[1] for place in range(3))
    queues = ttft * slowdown, tpot, e2e
    figures = [distribution(Samples([waits_ms])) for waits_ms in queues]
    intervals = [
        Intervals(*(interval_of(waits_ms, p) for p in (50, 90, 99))) for waits_ms in queues
    ]
    measures = latency_measures(
        *(Headline(None, b, None, a, c) for a, b, c in (figures, intervals))
    )
    return Outcome(None, "run", seed, {}, {"": [Sample(measures)]})


@pytest.mark.parametrize(("load", "count"), [(0.5, 15_000), (0.8, 100_000)])
def test_false_alarms_are_rare_and_a_20_percent_slowdown_is_caught(load, count):
    runs = [simulated(seed, load, count) for seed in range(30)]
    slower = [simulated(100 + seed, load, count, 1.2) for seed in range(10)]
    assert (
        np.mean([compare([a], b, 0.05).exit_code == 3 for a in runs for b in runs if a is not b])
        <= 0.05
    )
    assert np.mean([compare([a], b, 0.05).exit_code == 3 for a in runs for b in slower]) >= 0.9


def test_a_missing_point_is_never_green():
    sample = [Sample({"capacity": Measure("Capacity", 10, 0.01, True)})]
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
        late_share=1,
        gap_ms=10,
        model="m",
        frozen=0,
        whole=0,
        fields=None,
        rows=1,
        salted=False,
        **manifest,
    ):
        noise = np.random.default_rng(list(name.encode())).normal(1, 0.02, count)
        noise[count // 2 : count // 2 + frozen] *= np.linspace(18, 2, frozen)
        records = [
            record(
                ttft_ms * each + gap_ms * np.arange(tokens),
                3.6e6 * hours + 50 * n,
                lag_ms * (n < late_share * count),
                **fields or {},
            )
            if n >= failing * count
            else record([], 3.6e6 * hours, end_ms=1, status=fate, error="refused")
            for n, each in enumerate(noise)
        ]
        for each in records[: round(whole * count)]:
            each.first_token_ns, each.chunk_offset_ns = None, each.chunk_offset_ns[:0]
        summary_of(
            tmp_path / name,
            records,
            "dataset.output_tokens=3",
            *overrides,
            start_ns=START_NS + hours * 3600 * 10**9,
            datasets=[DatasetEntry(None, "file", model, rows, False, None, salted=salted)],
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
        ([], {"whole": 0.3}, 3),
        ([], {"tokens": 2}, 4),
        (["load.rate=9"], {}, 4),
        (["target.extra_body={temperature: 2}"], {}, 4),
        ([], {"model": "other"}, 4),
        (["target.url=http://localhost:9", "target.model=m"], {"versions": {"server": "2"}}, 0),
        (["serve={engine: simulator, replicas: 2}"], {}, 0),
        ([], {"lag_ms": 50}, 4),
        ([], {"state": "interrupted"}, 4),
        ([], {"failing": 1}, 5),
    ],
)
def test_the_gate(overrides, changes, code, result):
    assert compare([result("base")], result("new", *overrides, **changes), 0.05).exit_code == code


def test_an_attainment_of_0_is_shown_as_0(result):
    met, missed = (result(f"at{ms}", "slo.ttft_ms=200", ttft_ms=ms) for ms in (100, 300))

    def shown(base, new):
        found = compare([base], new)
        (row,) = (row for row in table_of(found).rows if row[0].startswith("Attainment"))
        measures = json.loads(as_json(found))["measures"]
        (own,) = (each for each in measures if each["measure"].startswith("attainment"))
        return row[1:4], [own[name] for name in ("base", "new", "change")]

    assert shown(met, missed) == (["100%", "0%", "-100.0%"], [1, 0, -1])
    assert shown(missed, met) == (["0%", "100%", "up from 0"], [0, 1, None])
    assert shown(missed, missed) == (["0%", "0%", "+0.0%"], [0, 0, 0])


def test_an_slo_that_was_met_in_a_run_too_short_to_pass_may_not_fail(result):
    """The latencies move by less than the tolerance."""
    base = result("base", "slo.ttft_ms=104", ttft_ms=97, count=40)
    new = result("new", "slo.ttft_ms=104", ttft_ms=103, count=40)
    assert [each.points[""][0].verdict.slo.result for each in (base, new)] == [
        "inconclusive",
        "fail",
    ]
    assert compare([base], new, 0.1).problems == [(3, "The SLO was met before, and is now missed.")]


def test_a_stricter_slo_given_to_report_is_no_regression(result, tmp_path):
    base, _ = (result(name, "slo={ttft_ms: 200, attainment: 0.9}") for name in ("base", "new"))
    assert _dispatch(["report", str(tmp_path / "new"), "slo.ttft_ms=50"]) == 3
    assert compare([base], read_outcome(Folder.at(str(tmp_path / "new"))), 0.05).exit_code == 0


def test_the_measures_that_are_free_of_doubt_are_judged(result):
    base = result("base", count=1000)
    slower = compare([base], result("slower", lag_ms=50, gap_ms=13), 0.05)
    worse = {d.measure for d in slower.differences if d.verdict}
    assert (slower.exit_code, "tpot.p50" in worse, "ttft_from_due.p50" in worse) == (3, True, False)
    assert "UNDECIDED" in conclusion(compare([base], result("same", lag_ms=50), 0.05))

    tail = compare([base], result("tail", count=1000, lag_ms=50, late_share=0.03), 0.05)
    assert tail.exit_code == 0
    assert "Not judged, because of our own delay: TTFT from due p99" in conclusion(tail)


def test_markdown_lists_what_changed_and_keeps_it_text(result):
    base, new = (
        result(name, versions={"server": version})
        for name, version in (("a", "0.1"), ("b", "<img> | @all [x](y)"))
    )
    assert r"versions.server was 0.1, and is &lt;img> \| @&#8203;all \[x\](y)" in as_markdown(
        compare([base], new, 0.05)
    )


def test_history_and_compare_from_the_command_line(result, tmp_path, capsys):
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
    assert _dispatch(["history", str(tmp_path)]) == 0
    assert [
        line.split()[0] for line in capsys.readouterr().out.splitlines() if "WORSE" in line
    ] == ["night-5"]
    gate = ["compare", str(tmp_path), f"{tmp_path}/night-5"]
    assert _dispatch([*gate, "--markdown", f"{tmp_path}/note.md"]) == 3
    assert "against 5 earlier results" in capsys.readouterr().out
    assert (tmp_path / "note.md").read_text().startswith("**REGRESSION: TTFT from due p50 +")
    assert _dispatch([*gate, "--json", "-", "--junit", f"{tmp_path}/junit.xml"]) == 3
    told = json.loads(capsys.readouterr().out)
    worse = [each for each in told["measures"] if each["verdict"] == "worse"]
    assert (told["verdict"], worse[0]["change"]) == ("regression", pytest.approx(0.3, abs=0.01))
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    failed = [case.get("name") for case in suite.findall("testcase[failure]")]
    assert (failed, int(suite.get("failures"))) == ([each["title"] for each in worse], len(worse))
    assert _dispatch([*gate, "--tolerance", "50%"]) == 0


def test_conversations_are_compared_turn_by_turn(tmp_path):
    """Its last turns are slower, but the new server failed so many that the pooled median is not."""

    def talks(name, last_ms, last_turns):
        turns = [(1, 100)] * 300 + [(2, last_ms)] * last_turns
        records = [record([ms, ms + 9], due_ms=n, turn=turn) for n, (turn, ms) in enumerate(turns)]
        summary_of(tmp_path / name, records, steady=False)
        return read_outcome(Folder.at(str(tmp_path / name)))

    found = compare([talks("base", 200, 100)], talks("new", 400, 20), 0.05).differences
    assert [d.title for d in found if d.verdict == "worse"] == ["TTFT from due p50 of turn 2, ms"]


def gate(tmp_path, name):
    return tokenstorm.compare(tmp_path, tmp_path / name)


def test_two_models_in_one_folder_are_each_held_against_their_own_nights(result, tmp_path, capsys):
    for night, ttft_ms in enumerate([50, 200, 50, 200, 50, 200, 140]):
        result(f"n{night}", hours=night, ttft_ms=ttft_ms, model="ab"[night % 2], count=60)
    assert [gate(tmp_path, f"n{night}").exit_code for night in (4, 5, 6)] == [0, 0, 3]
    assert 'models was ["a"], and is ["b"]' in gate(tmp_path, "n1").summary["message"]
    _dispatch(["history", str(tmp_path)])
    marks = re.findall(r"^(n\d) .*(first|WORSE|BETTER)", capsys.readouterr().out, re.M)
    assert marks == [("n0", "first"), ("n1", "first"), ("n6", "WORSE")]


def test_lost_streaming_stays_red_until_it_is_accepted(result, tmp_path):
    result("n0", count=24)
    for night in range(1, 6):
        result(f"n{night}", hours=night, count=24, whole=1)
    for found in (gate(tmp_path, "n1"), gate(tmp_path, "n5")):
        assert (found.exit_code, "no longer streamed" in found.summary["message"]) == (3, True)
    assert f"tokenstorm accept {tmp_path}/n5" in found.text
    assert _dispatch(["accept", f"{tmp_path}/n4"]) == 0
    assert [gate(tmp_path, name).exit_code for name in ("n4", "n5")] == [3, 0]


@pytest.mark.parametrize("fault", [{"failing": 0.12}, {"failing": 0.5}, {"gap_ms": 0.01}])
def test_failures_and_buffering_stay_red_until_they_are_accepted(fault, result, tmp_path):
    for night in range(7):
        result(f"n{night}", hours=night, count=90, tokens=9, **fault if night > 1 else {})
    assert [gate(tmp_path, f"n{night}").exit_code for night in (1, 2, 6)] == [0, 3, 3]


def test_a_few_more_failures_than_usual_are_no_regression(result):
    nights = [result(f"n{n}", hours=n, failing=share) for n, share in enumerate((0, 0.005, 0))]
    assert compare(nights, result("new", hours=3, failing=0.015)).exit_code == 0


def test_a_measure_that_the_new_result_lacks_is_never_green(result):
    found = compare([result("base", "slo.ttft_ms=500")], result("new"))
    assert (found.exit_code, "lacks Attainment" in conclusion(found)) == (4, True)


def test_a_result_that_failed_cannot_be_accepted(result, tmp_path):
    result("dead", failing=1, count=9)
    with pytest.raises(tokenstorm.InputError, match="cannot be a reference"):
        tokenstorm.accept(tmp_path / "dead")


@pytest.mark.parametrize(("count", "frozen"), [(400, 36), (400, 6), (40, 1), (6000, 20)])
def test_a_tail_that_is_many_times_worse_is_never_green(count, frozen, result):
    base, new = result("base", count=count), result("new", count=count, frozen=frozen)
    found = compare([base], new)
    assert found.exit_code in (3, 4)
    assert "TTFT from due p99" in conclusion(found)
    assert compare([new], base).exit_code == 0


@pytest.mark.parametrize(
    ("before", "after", "code"), [(0, 9, 4), (9, 0, 4), (9, 9, 0), (None, 9, 0)]
)
def test_unlike_cache_shares_are_refused(before, after, code, result):
    base, new = (
        result(name, fields={"cached_tokens": cached})
        for name, cached in (("base", before), ("new", after))
    )
    found = compare([base], new)
    assert (found.exit_code, "cached" in conclusion(found)) == (code, bool(code))


@pytest.mark.parametrize(
    ("keys", "dataset", "ideal", "broken", "mended"),
    [
        ([], {"rows": None}, None, 3, 0),
        ([], {"salted": True}, None, 3, 0),
        ([], {}, 8, 3, 0),
        ([], {}, 2, 4, 4),
        (["dataset.salt=same"], {"salted": True}, 2, 4, 4),
    ],
)
def test_a_broken_cache_is_a_regression_unless_an_earlier_run_may_have_filled_it(
    keys, dataset, ideal, broken, mended, result
):
    def night(name, cached):
        fields = {"cached_tokens": cached, "ideal_cached_tokens": ideal}
        return result(name, *keys, count=60, fields=fields, **dataset)

    warm, cold = night("warm", 8), night("cold", 0)
    found = compare([warm], cold)
    assert (found.exit_code, compare([cold], warm).exit_code) == (broken, mended)
    assert ("prefix cache got worse" in conclusion(found)) == (broken == 3)
    assert compare([warm, *[cold] * 5], cold).exit_code == broken
    if not mended:  # a gain counts from its second result
        gains = ([cold, cold, *[warm] * nights] for nights in (1, 2))
        assert [compare(each, cold).exit_code for each in gains] == [0, 3]


def test_one_pair_says_that_it_cannot_show_the_noise(result, tmp_path):
    result("base"), result("new", ttft_ms=108)
    pair = tmp_path / "base", tmp_path / "new"
    found = tokenstorm.compare(*pair)
    assert (found.exit_code, "One pair cannot show the noise" in found.text) == (0, True)
    assert tokenstorm.compare(*pair, noise=0).exit_code == 3


def test_longer_stages_are_the_same_workload(result):
    def staged(name, first_s, second_s):
        stages = f"[{{rate: 5, duration: {first_s}}}, {{rate: 9, duration: {second_s}}}]"
        return result(name, f"load.stages={stages}")

    base = staged("base", 10, 20)
    assert compare([base], staged("longer", 30, 60)).exit_code == 0
    assert compare([base], staged("other", 20, 10)).exit_code == 4


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("key", "per_unit"), [("load.duration", 10), ("load.requests", 1)])
def test_runs_too_short_for_a_step_say_how_long_and_that_is_enough(key, per_unit, seed, tmp_path):
    rng = np.random.default_rng(seed)

    def run(name, size, slower=1):
        ttfts_ms = slower * rng.lognormal(4, 0.6, size * per_unit)
        records = [record([ms, ms + 9], 100 * n) for n, ms in enumerate(ttfts_ms)]
        reduce_run(folder := write_run(tmp_path / name, records, "load.rate=10", f"{key}={size}"))
        return read_outcome(folder)

    short = compare([run("a", 30 // per_unit)], run("b", 30 // per_unit, 1.2))
    assert (short.exit_code, "too short" in conclusion(short)) == (4, True)
    size = int(re.search(rf"with {key}=(\d+)", conclusion(short))[1])
    base, *news = run("base", size), run("same", size), run("slower", size, 1.2)
    assert [compare([base], new).exit_code for new in news] == [0, 3]
