"""Whole runs whose answers are checked, in virtual time."""

import json

import pytest

import tokenstorm
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from tests.application.test_checks import CITY, GOOD, as_schema, tools
from tests.support.agreement import check_agreement
from tests.support.server import DONE, token, usage
from tests.support.virtual import even, runner, settings
from tests.support.virtual_server import Answer, Scripted

JSON = f"target.extra_body={json.dumps(as_schema(CITY))}", "dataset.output_tokens=8"
CALLS = f"target.extra_body={json.dumps(tools())}", "dataset.output_tokens=8"


def saying(text_of):
    def script(request):
        return Answer([(20, token(text_of(request), "stop") + usage(4, 1) + DONE)])

    return Scripted(script)


def rows_in(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return f"dataset.path={path}"


def findings(result):
    return {each["code"]: each["message"] for each in result.summary["findings"]}


@pytest.mark.parametrize("asking", [JSON, CALLS], ids=["json", "calls"])
@pytest.mark.parametrize("stream", [True, False])
def test_exactly_the_answers_that_the_simulator_spoils_are_counted(run_virtual, asking, stream):
    keys = "load={rate: 50, requests: 200}", "target.group_by_header=X-Spoiled", "slo.e2e_ms=999"
    result = run_virtual(None, even(5, spoil=0.25), *asking, *keys, f"target.stream={stream}")
    records, summary = result.records, result.summary
    spoiled = records["header_value"].map({"true": "malformed", "false": "passed"})
    assert list(records["check"]) == list(spoiled)
    assert (summary["answers"]["checked"], summary["answers"]["malformed"]) == (200, 50)
    assert (summary["slo"]["attainment"], summary["slo"]["misses"]) == (0.75, {"malformed": 50})
    assert (result.exit_code, summary["verdict"]["limited_by"]) == (3, "bad_answers")
    assert summary["diagnosis"]["causes"][0]["code"] == "bad_answers"


def test_with_no_slo_they_are_a_finding_and_their_text_is_kept_only_if_asked(run_virtual, tmp_path):
    server = saying(lambda request: GOOD if "probe" in request.id or request.index % 2 else "oops")
    quiet = run_virtual(server, *JSON, "load.requests=20")
    assert (quiet.exit_code, "BAD ANSWERS: 50%" in quiet.text) == (0, True)
    assert check_agreement(quiet.dir).answers == "bad"
    assert "oops" not in quiet.text + json.dumps(quiet.summary) + quiet.records.to_csv()
    assert "oops" in run_virtual(server, *JSON, "load.requests=20", "output.text=true").text
    unchecked = run_virtual(server, *JSON, "load.requests=20", "dataset.validate=false")
    assert unchecked.records["check"].isna().all()


def test_an_answer_is_a_miss_at_its_rows_own_cap_and_not_at_our_length(run_virtual, tmp_path):
    keys = even(5), "load.requests=20", "slo.e2e_ms=999"
    rows = [{"prompt": "hi", "max_tokens": 2 + 30 * (n % 2), **as_schema(CITY)} for n in range(20)]
    own = run_virtual(None, rows_in(tmp_path / "rows.jsonl", rows), *keys).summary
    assert (own["answers"]["cut_off"], own["answers"]["malformed"]) == (10, 0)
    assert own["slo"]["misses"] == {"cut_off": 10}
    ours = run_virtual(None, *JSON, "dataset.output_tokens=2", *keys)
    assert (ours.summary["answers"]["cut_off"], ours.summary["slo"]["attainment"]) == (20, 1)
    assert "answers_cut_off" in findings(ours)


@pytest.mark.parametrize(("cap", "miss"), [({"max_tokens": 8}, "cut_off"), ({}, "empty")])
def test_an_answer_that_is_cut_off_before_any_output_is_a_miss_at_any_limit(run_virtual, cap, miss):
    server = Scripted(lambda _: Answer([(20, token(None, "length") + usage(4, 8) + DONE)]))
    keys = f"target.extra_body={json.dumps(cap)}", "target.check=false", "slo.e2e_ms=999"
    assert run_virtual(server, *JSON, *keys, "load.requests=4").summary["slo"]["misses"] == {
        miss: 4
    }


def test_an_answer_that_the_server_cuts_short_of_our_length_is_a_miss(run_virtual):
    def ending(finish, tokens, text='{"ci'):
        server = Scripted(lambda _: Answer([(20, token(text, finish) + usage(4, tokens) + DONE)]))
        return run_virtual(server, JSON[0], "dataset.output_tokens=100", "load.requests=40")

    assert set(ending("length", 3).records["check"]) == {"cut_off"}
    assert set((at_ours := ending("length", 100)).records["check"]) == {"cut_at_length"}
    assert tokenstorm.compare(ending("stop", 100, GOOD), at_ours).exit_code == 3


@pytest.fixture
def sums(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def right(row, answer): return int(answer) == row['sum']\n"
        "def broken(row, answer): return row['no such field']\n"
        "def lonely(answer): return True\n"
    )
    rows = [{"prompt": f"{n} + {n}", "sum": 2 * n} for n in range(40)]
    server = saying(lambda request: str(2 * min(29, int(request.prompt.split()[-1]))))
    keys = rows_in(tmp_path / "sums.jsonl", rows), "load.requests=40", "target.check=false"
    return lambda name: (server, *keys, f"dataset.check={tmp_path}/mine.py:{name}")


def test_the_users_check_is_given_each_answers_own_row(run_virtual, sums):
    records = run_virtual(*sums("right")).records
    assert list(records["check"] == "wrong") == list(records["source_row"] >= 30)
    assert (records["check"] == "passed").sum() == 30


def test_a_check_that_never_gives_a_verdict_says_nothing_of_the_server(run_virtual, sums):
    result = run_virtual(*sums("broken"), "slo.ttft_ms=500")
    assert (result.exit_code, result.summary["slo"]["result"]) == (4, "inconclusive")
    assert "KeyError at line 2" in findings(result)["check_broken"]


@pytest.mark.parametrize(("name", "told"), [("lonely", "two arguments"), ("no", "no function no")])
def test_a_check_that_cannot_be_called_is_refused_before_any_load(run_virtual, sums, name, told):
    with pytest.raises(tokenstorm.InputError, match=told):
        run_virtual(*(arguments := sums(name)))
    assert not arguments[0].seen


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("busy", "told"), [(0, "shows no rise"), (6, "rises with load")])
def test_whether_the_share_rises_with_load(run_virtual, seed, busy, told):
    stages = "load.stages=[{rate: 10, duration: 15}, {rate: 60, duration: 4}]"
    result = run_virtual(None, even(20, spoil=0.3, spoil_from=busy), *JSON, stages, f"seed={seed}")
    assert told in findings(result)["answers_bad"]


@pytest.mark.slow
def test_bad_answers_bound_a_search(tmp_path):
    keys = even(20, spoil=0.5, spoil_from=6), *JSON, "slo={ttft_ms: 500, attainment: 0.9}"
    scenario = build(settings(*keys, "search={over: concurrency}", "load.duration=5"))
    found = search(runner(), scenario, Folder.at(str(tmp_path)))
    assert (found.low, found.high, found.cause) == (6, 7, "bad_answers")
