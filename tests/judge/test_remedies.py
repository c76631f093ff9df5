"""Every remedy works when it is followed.

To add a finding, give it a row in `CASES`. The test runs the row in virtual time, takes the key=value
settings from the printed remedy, adds them to the same scenario, and runs that too.
"""

import json
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

import pytest

from orchestrator.errors import InputError
from orchestrator.plan.plan import Plan
from orchestrator.run.prepare import load_warnings
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.manifest import ClientEntry
from orchestrator.virtual.world import VirtualWorld
from tests.application.test_checks import as_schema
from tests.support.folders import judged, record
from tests.support.programs import ROOT
from tests.support.server import DONE, token, usage
from tests.support.virtual import even, run_in
from tests.support.virtual_server import Answer, Scripted

# Remedies that are no setting of ours, such as "add machines" or "turn off the proxy's buffer".
NO_SETTING = """answers_empty answers_filtered answers_long cache_below_ideal client_lost counters_fell
driver_too_slow key_refused prompts_truncated python_transport rejected_requests
 server_counts_differ stream_buffered
rate_limit_falling turns_abandoned beyond_probes twin_disagrees
answers_sampled check_broken key_renewed_late replica_idle little_transferred
router_drops_field""".split()  # noqa: SIM905
# These only tell what happened.
NO_REMEDY = """answers_short cap_reached client_errors clock_stepped contexts_unsent dataset dataset_reused
ended_early format_1
incomplete interrupted latency_drifted n_ignored no_kernel_times not_streamed nothing_cancelled
nothing_succeeded probe profiled records_recovered refusals_within_slo server_froze servers setup shard_copied
shard_damaged shard_foreign shard_missing shared_machine slo_missed target_died telemetry
tenant_missed_slo tokenizer trace_too_short calibration itl_of_tokens key_command_failed
transfer_unchecked""".split()  # noqa: SIM905


@dataclass
class Case:
    code: str
    name: str
    keys: list[str]  # {prompts} and {trace} stand for files, and {tekken} for a tokenizer
    script: Callable | None = None  # the server, if it is not the simulator's engine
    values: dict[str, str] = field(default_factory=dict)  # for keys that the remedy only names
    earlier_run: bool = False  # the same server has met this scenario before
    cures: bool = True  # False if the finding stays, as when the settings only help to look into it
    findings: Callable | None = None  # from the keys, in place of a virtual run


def before_load(keys):
    scenario = build(read_settings({"tokenizer": {"mode": "none"}}, keys))
    resolve_target(scenario, scenario.target.urls)
    plan = Plan(scenario, Setup(scenario, Resources(), offline=True).datasets)
    return {each.code: str(each) for each in load_warnings(scenario, plan, None)}


def late_clients(keys, ttft_ms=100):
    """On 8 cores, where the load takes the work of 2 clients."""
    clients = build(read_settings(None, keys)).cluster.clients
    health = {"behind_ns": 1000, "behind_cpu_ns": 950, "cores": 8}
    lag_ms = 0 if 2 <= clients <= 8 else 30
    records = [record([ttft_ms, ttft_ms + 20], 10 * n, lag_ms) for n in range(100)]
    entries = [ClientEntry(number, "n", 1, **health) for number in range(clients)]
    return {each.code: str(each) for each in judged(records, *keys, clients=entries).findings}


def without_usage(request):
    return Answer([(20, token(" a")), (25, token(" b", "length") + DONE)])


def dropping_tokens_past_the_end(request):
    tokens = 40 if request.body.get("ignore_eos") else 10
    writes = [(20 + 5 * n, token(" word")) for n in range(10)]
    return Answer([*writes, (15 + 5 * tokens, token("", "length") + usage(16, tokens) + DONE)])


def slower_under_load(request):
    return request.stream(gap_ms=5 if "probe" in request.id else 2000)


def miscounting(request):
    return Answer([(20, token(" a", "length") + usage(900, 1) + DONE)])


SLOTS = [even(125, max_batch=5), "dataset.output_tokens=2"]  # 20 requests/s
QUOTA = [even(10, quota_requests=10)]
STUCK = [even(2000, max_batch=1), "load.drain=0", "dataset.output_tokens=4", "target.check=false"]
SLOW = [even(100), "dataset.output_tokens=10"]
MIX = "dataset={output_tokens: 2, mix: {a: {input_tokens: 16}, b: {input_tokens: 32}}}"
OPEN_LOADS = {
    "rate": ["load={rate: 50, duration: 4}"],
    "stages": ["load.stages=[{rate: 5, duration: 1}, {rate: 50, duration: 4}]"],
    "trace": ["dataset.path={trace}"],
    "counted": ["load={rate: 50, requests: 200}"],
    "cap": ["load={rate: 50, duration: 4, concurrency: 8}"],
    "stages with a cap": ["load={concurrency: 8, stages: [{rate: 50, duration: 4}]}"],
    "quickened trace": ["dataset.path={trace}", "load.speedup=1.5"],
    "scaled trace": ["dataset.path={trace}", "load={scale: 1.5, skip: 0}"],
    "mix": [MIX, "load={rate: 50, duration: 4}"],
}
CLOSED_LOADS = {
    "concurrency": ["load={concurrency: 16, duration: 8}"],
    "stages of streams": ["load.stages=[{concurrency: 16, duration: 8}]"],
}
LOADS = OPEN_LOADS | CLOSED_LOADS
FILE, FEW = "dataset={path: {prompts}, output_tokens: 2}", "load.requests=8"
FILES = "dataset={output_tokens: 2, mix: {a: {path: {prompts}, cache_bust: false}, b: {}}}"
CANARIES = ["load={concurrency: 8, requests: 80, canaries: 0.5}", "dataset.output_tokens=24"]
LATE_EVENT = "events=[{at: 6, action: pause, replica: 0, duration: 0.1}]"


def under(loads, code, keys, what="", **more):
    return [Case(code, f"{what}{name}", [*keys, *load], **more) for name, load in loads.items()]


def asking(schema):
    return f"target.extra_body={json.dumps(as_schema(schema))}"


def some(*names):
    return {name: LOADS[name] for name in names}


CASES = [
    *under(OPEN_LOADS, "overloaded", SLOTS),
    *under(some("rate", "stages", "trace"), "overloaded", QUOTA, "quota, "),
    *under(CLOSED_LOADS, "overloaded", [even(50, quota_requests=10)], "quota, "),
    *under(
        some("rate", "stages", "quickened trace", "scaled trace"),
        "overloaded",
        STUCK,
        "nothing ends, ",
    ),
    *under(
        some("rate", "concurrency", "stages"),
        "unfinished",
        [even(110), "dataset.output_tokens=10", "load.drain=0"],
        values={"load.drain": "10"},
    ),
    Case(
        "unfinished",
        "no first token",
        [even(9000), "load.drain=0", *LOADS["stages of streams"]],
        values={"load.drain": "60"},
    ),
    Case("still_filling", "rate", ["load={rate: 4, duration: 10}"], slower_under_load),
    Case("still_filling", "streams", ["load={concurrency: 4, duration: 10}"], slower_under_load),
    Case("rate_not_reached", "chats", ["dataset.turns=9", "load.rate=10"], slower_under_load),
    Case("cold_start", "rate", [even(10, cold_s=6), "load={rate: 10, duration: 12}"]),
    Case("short_window", "rate", [*SLOW, "load={rate: 4, duration: 3}"]),
    Case("short_window", "counted", [*SLOW, "load={rate: 4, duration: 3, requests: 16}"]),
    Case("short_window", "concurrency", [*SLOW, "load={concurrency: 4, duration: 3}"]),
    Case(
        "streams_queued",
        "streams",
        [even(40, max_batch=4), "dataset.output_tokens=20", *LOADS["concurrency"]],
    ),
    Case("prompts_cached", "file", [FILE, FEW, "dataset.cache_bust=false"], earlier_run=True),
    Case(
        "prompts_cached",
        "salted",
        [FILE, "dataset={salt: same, cache_bust: true}"],
        earlier_run=True,
    ),
    Case("prompts_cached", "mix", [FILES, FEW], earlier_run=True),
    Case(
        "cache_differs",
        "salted",
        ["dataset={salt: same, input_tokens: 200}", FEW],
        earlier_run=True,
    ),
    Case("counts_estimated", "off", [FEW], without_usage, {"tokenizer.name": "{tekken}"}),
    Case(
        "prompt_lengths_differ",
        "any",
        [FEW],
        miscounting,
        {"tokenizer.name": "{tekken}"},
        cures=False,
    ),
    Case("silent_endings", "any", [FEW, "dataset.output_tokens=40"], dropping_tokens_past_the_end),
    Case("events", "streams", ["load={concurrency: 1, requests: 4}", *SLOW, LATE_EVENT]),
    Case("events", "counted", ["load={rate: 2, requests: 4}", LATE_EVENT]),
    Case("answers_bad", "spoiled", [even(5, spoil=0.5), asking({}), FEW], cures=False),
    Case(
        "answers_cut_off",
        "short",
        [asking({"type": "string", "minLength": 40}), FEW],
        values={"dataset.output_tokens": "32"},
    ),
    Case("schema_unusable", "remote", [asking({"$ref": "other.json"}), FEW]),
    Case("answers_wrong", "garbled", [even(5, corrupt=1), *CANARIES], cures=False),
    Case("answers_crossed", "swapped", [even(5, swap=1), *CANARIES], cures=False),
    Case(
        "canaries_unjudged",
        "too few",
        [*CANARIES, "load.canaries=0.0001"],
        values={"load.canaries": "0.5"},
    ),
    Case(
        "no_output_length",
        "file",
        ["target.url=localhost/v1/completions", "dataset.path={prompts}"],
        values={"dataset.output_tokens": "64"},
        findings=before_load,
    ),
    *(
        Case("lengths_are_limits", name, [*target, "dataset.output_tokens=8"], findings=before_load)
        for name, target in {
            "by name": ["target={url: localhost, api: messages}"],
            "by route": ["target.url=localhost:8000/v1/messages"],
            "two URLs": ["target.url=[localhost/a/generate_stream,localhost/b/generate_stream]"],
        }.items()
    ),
    Case("client_starved", "too many", ["cluster.clients=48"], findings=late_clients),
    Case(
        "client_saturated",
        "one",
        ["cluster.clients=1"],
        values={"cluster.clients": "2"},
        findings=late_clients,
    ),
    Case(
        "figures_in_doubt",
        "too many",
        ["cluster.clients=48", "slo.ttft_ms=50"],
        findings=late_clients,
    ),
]


def settings_in(text, values=None):
    """Those that it spells out, and those of `values` that it names."""
    spelled = re.findall(r"\b[a-z]+\.[\w.]+=(?:\[\S+\]|[^\s,;']*[^\s,;'.])", text)
    return spelled + [f"{key}={value}" for key, value in (values or {}).items() if key in text]


@pytest.fixture
def filled(tmp_path, tekken):
    prompts = [{"prompt": " ".join(f"row{row}word{n}" for n in range(200))} for row in range(10)]
    trace = [{"timestamp": 20 * n, "input_length": 16, "output_length": 2} for n in range(200)]
    paths = {"tekken": tekken}
    for name, rows in {"prompts": prompts, "trace": trace}.items():
        paths[name] = tmp_path / f"{name}.jsonl"
        paths[name].write_text("\n".join(map(json.dumps, rows)))
    names = re.compile(r"\{(tekken|prompts|trace)\}")
    return lambda keys: [names.sub(lambda name: str(paths[name[1]]), key) for key in keys]


def as_parameter(case):
    """A code's first three rows run by default, and the rest with the slow tests."""
    is_first = case in [each for each in CASES if each.code == case.code][:3]
    return pytest.param(
        case, id=f"{case.code}: {case.name}", marks=() if is_first else pytest.mark.slow
    )


@pytest.mark.parametrize("case", list(map(as_parameter, CASES)))
def test_a_remedy_works_when_it_is_followed(case, filled, tmp_path):
    world = VirtualWorld(Scripted(case.script).new_service) if case.script else VirtualWorld()

    def printed(name, *settings):
        keys = filled([*case.keys, *settings])
        if case.findings:
            return case.findings(keys)
        found = run_in(world, tmp_path / name, *keys).summary["findings"]
        return {each["code"]: each["remedy"] or each["message"] for each in found}

    with closing(world):
        if case.earlier_run:
            printed("earlier")
        remedy = printed("as given")[case.code]
        assert (settings := settings_in(remedy, case.values)), remedy
        assert (case.code not in printed("followed", *settings)) == case.cures, remedy


def test_every_finding_has_a_row_or_is_listed():
    rows = re.findall(r"^\|.*", (ROOT / "docs/findings.md").read_text(), re.MULTILINE)
    codes = {code for row in rows for code in re.findall(r"`(\w+)`", row.split("|")[-3])}
    assert sorted([*{case.code for case in CASES}, *NO_SETTING, *NO_REMEDY]) == sorted(codes)


@pytest.mark.parametrize("load", ["{rate: 20, duration: 2}", "{concurrency: 2, requests: 40}"])
def test_the_length_that_an_inconclusive_slo_asks_for_settles_it(load, run_virtual):
    keys = even(20), f"load={load}", "slo={ttft_ms: 500, attainment: 0.98}"
    text = run_virtual(None, *keys).text.partition("To show that it is met")[2]
    assert run_virtual(None, *keys, *settings_in(text)).summary["slo"]["result"] == "pass"


def test_no_duration_is_advised_beside_stages(run_virtual):
    result = run_virtual(None, "load.stages=[{rate: 9, duration: 2}]", "slo.ttft_ms=500")
    assert "To show that it is met" in result.text
    assert settings_in(result.text) == []


def test_an_api_that_is_refused_is_given_settings_that_are_not():
    keys = ["target.url=localhost/v1/completions", "dataset.images.count=1"]
    with pytest.raises(InputError) as refused:
        before_load(keys)
    assert before_load([*keys, *settings_in(str(refused.value))]) == {}
