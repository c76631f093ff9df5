"""Tenants with rates, SLOs and targets of their own, in virtual time."""

import json
from xml.etree import ElementTree

import pytest

import tokenstorm
from orchestrator.reducer.reduce import analysis_of, summary_of
from orchestrator.reports.exports import run_as_junit
from orchestrator.reports.run_page import run_page
from orchestrator.scenario.read import build
from orchestrator.scenario.tenants import target_of
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from tests.support.agreement import check_agreement
from tests.support.virtual import even, runner, settings
from tests.support.virtual_server import Scripted, error

TWO = (
    "dataset={input_tokens: 8, output_tokens: 2}",
    "dataset.mix.chat={rate: 10, headers: {x-who: chat}, slo: {ttft_ms: 100, attainment: 0.9}}",
    "dataset.mix.batch={rate: 30, extra_body: {priority: 9}, slo: {e2e_ms: 2000, attainment: 0.9}}",
    "load.duration=10",
)


def taking(chat_ms, batch_ms):
    return Scripted(lambda r: r.stream(first_ms=chat_ms if "x-who" in r.headers else batch_ms))


def endings(junit):
    cases = ElementTree.fromstring(junit).iter("testcase")
    return {
        case.get("name"): "".join(each.tag for each in case if "out" not in each.tag)
        for case in cases
    }


def test_each_tenant_sends_at_its_own_rate_with_its_own_headers_and_body(run_virtual):
    result = run_virtual(server := taking(20, 20), *TWO, "load.arrivals=constant")
    sent = [(r.headers.get("x-who"), r.body.get("priority")) for r in server.load]
    assert set(sent) == {("chat", None), (None, 9)}
    groups = result.summary["groups"]["dataset"]
    assert {name: group["requests"] for name, group in groups.items()} == {
        "chat": 100,
        "batch": 300,
    }


def test_raising_one_tenant_leaves_the_others_arrivals_as_they_were(run_virtual):
    def chat_arrivals(*keys):
        records = run_virtual(taking(20, 20), *TWO, "load.warmup=0", *keys).records
        return list(records["due_ns"][records["dataset"] == "chat"].diff().dropna())

    assert chat_arrivals() == chat_arrivals("dataset.mix.batch.rate=70", "cluster.clients=3")


@pytest.mark.parametrize(
    ("times_ms", "failing", "passing"),
    [((200, 200), "chat", "batch"), ((20, 2400), "batch", "chat")],
)
def test_opposite_verdicts_are_right_everywhere(run_virtual, times_ms, failing, passing):
    before, result = run_virtual(taking(20, 20), *TWO), run_virtual(taking(*times_ms), *TWO)
    results = {name: own["result"] for name, own in result.summary["tenants"].items()}
    assert results == {failing: "fail", passing: "pass"}
    assert (before.exit_code, result.exit_code) == (0, 3)
    assert check_agreement(result.dir).limited_tenant == failing
    assert list(result.summary["diagnosis"]["tenants"]) == [failing]

    summary = summary_of(folder := Folder.at(result.dir))
    first_screen = "\n".join(result.text.splitlines()[:8])
    assert f"{failing}: SLO MISSED" in first_screen
    assert f"{passing}: SLO met" in first_screen
    tones = {each.question: each.tone for each in run_page(analysis_of(folder), summary).answers}
    assert (tones[failing], tones[passing], tones["Was the SLO met?"]) == ("bad", "good", "bad")
    cases = endings(run_as_junit(summary))
    assert (cases[f"The SLO of {failing}"], cases[f"The SLO of {passing}"]) == ("failure", "")

    gate = tokenstorm.compare(before, result)
    told = {each["tenant"]: (each["base"], each["new"]) for each in gate.summary["tenants"]}
    assert (gate.exit_code, told) == (3, {failing: ("pass", "fail"), passing: ("pass", "pass")})


def test_the_gate_sees_a_small_tenant_slow_down_within_its_slo(run_virtual):
    keys = *TWO, "dataset.mix.batch.rate=100"
    before, after = (run_virtual(taking(ms, 400), *keys) for ms in (20, 80))
    assert (after.exit_code, tokenstorm.compare(before, before).exit_code) == (0, 0)
    gate = tokenstorm.compare(before, after)
    assert (gate.exit_code, "chat" in gate.text) == (3, True)


def test_a_tenant_whose_every_request_fails_is_not_hidden_by_a_large_one(run_virtual):
    server = Scripted(lambda r: error(500, "no") if "x-who" in r.headers else r.stream())
    keys = "dataset.mix.chat.rate=3", "dataset.mix.batch.rate=80", "target.check=false"
    result = run_virtual(server, *TWO, *keys)
    results = {name: own["result"] for name, own in result.summary["tenants"].items()}
    assert (result.exit_code, results) == (3, {"chat": "fail", "batch": "pass"})


@pytest.mark.slow
def test_a_search_finds_how_much_batch_work_fits_beside_the_chat(tmp_path):
    """The server does 40 requests/s, of which the chat takes 10."""
    keys = "search.tenant=batch", "dataset.mix.chat.slo.ttft_ms=400", "load.arrivals=constant"
    scenario = build(settings(*TWO, *keys, even(50, max_batch=4)))
    found = search(runner(), scenario, Folder.at(str(tmp_path)))
    assert (found.tenant, found.fixed_rates) == ("batch", {"chat": 10})
    assert 27 <= found.capacity <= 30.5
    assert found.output_tokens_per_s == pytest.approx(2 * (10 + found.capacity), rel=0.02)


def test_a_key_and_headers_go_only_to_their_own_server():
    given = {
        "url": "http://a.invalid",
        "api_key_env": "KEY_A",
        "headers": {"x-secret": "a"},
        "extra_body": {"temperature": 0},
    }
    mix = {"same": {}, "embed": {"api": "embeddings"}, "other": {"url": "http://b.invalid"}}
    scenario = build({"target": given, "dataset": {"mix": mix}})
    same, embed, other = (target_of(scenario, name) for name in mix)
    assert (same.api_key_env, embed.headers, embed.extra_body) == ("KEY_A", given["headers"], {})
    assert (other.api_key_env, other.headers) == (None, {})


@pytest.mark.parametrize(
    ("key", "told"),
    [
        ("load.rate=5", "load.rate is for tenants with no rate of their own"),
        ("dataset.mix.chat.weight=2", "rate or dataset.mix.chat.weight, not both"),
        ("dataset.mix.chat.api=embeddings", "chat.slo.ttft_ms needs a streamed answer"),
        ("search.tenant=chap", "it is one of chat, batch"),
        (f"dataset.mix.chat.prompt={json.dumps('{prompt}')}", "is for a step of dataset.chains"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(key, told):
    with pytest.raises(tokenstorm.InputError, match=told):
        build(settings(*TWO, key))


@pytest.mark.parametrize("batch", ["stream: true", "stream: false", "api: embeddings, batch: 8"])
def test_another_tenants_prompts_are_named_whether_or_not_it_streams(run_virtual, batch):
    tokens = 500 if "embeddings" in batch else 4000
    result = run_virtual(
        None,
        "dataset.mix.chat={rate: 8, input_tokens: 30, output_tokens: 50, slo: {max_itl_ms: 60}}",
        f"dataset.mix.batch={{rate: 1, input_tokens: {tokens}, {batch}}}",
        "load.duration=15",
    )
    causes = result.summary["diagnosis"]["tenants"]["chat"]
    assert [cause["code"] for cause in causes] == ["prefill_interference"]


def with_priority(batch_per_s, seconds):
    """The chat never waits. The batch is served in turn, and faster once the chat has stopped."""
    free_ms, began_ms = 0, None

    def script(request):
        nonlocal free_ms, began_ms
        if "x-who" in request.headers or "probe" in request.id:
            return request.stream(first_ms=100)
        now_ms = request.arrived_ns / 1e6
        began_ms, free_ms = began_ms or now_ms, max(free_ms, now_ms)
        free_ms += 1000 / batch_per_s / (1 if free_ms < began_ms + 1000 * seconds else 1.5)
        return request.stream(first_ms=100 + free_ms - now_ms)

    return Scripted(script)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize(("batch_per_s", "batch"), [(21, "inconclusive"), (38, "pass")])
def test_a_queue_that_the_other_tenant_overtakes_is_overload(run_virtual, batch_per_s, batch, seed):
    keys = "dataset.mix.batch.slo.e2e_ms=60000", "dataset.mix.chat.slo.ttft_ms=200", f"seed={seed}"
    load = "load={warmup: 4, duration: 20}"
    summary = run_virtual(with_priority(batch_per_s, 24), *TWO, *keys, load).summary
    results = {name: own["result"] for name, own in summary["tenants"].items()}
    assert (results, summary["overload"] is None) == (
        {"chat": "pass", "batch": batch},
        batch == "pass",
    )


def test_the_gate_sees_a_small_tenant_fail_with_no_slo(run_virtual):
    def script(request):
        is_hit = "x-who" in request.headers and "probe" not in request.id and request.index % 3 == 0
        return error(500, "no") if is_hit else request.stream()

    mix = "dataset.mix={chat: {rate: 8, headers: {x-who: chat}}, batch: {rate: 200}}"
    keys = TWO[0], mix, "load.duration=6"
    gate = tokenstorm.compare(run_virtual(Scripted(), *keys), run_virtual(Scripted(script), *keys))
    assert (gate.exit_code, "requests of chat got no good answer" in gate.text) == (3, True)
