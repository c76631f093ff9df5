import re
import tomllib
from contextlib import suppress
from dataclasses import asdict

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from orchestrator.errors import InputError
from orchestrator.run.dry import dry_run_text
from orchestrator.scenario.keys import all_keys
from orchestrator.scenario.read import build, escaped, read_settings
from orchestrator.scenario.secrets import masked, secrets_of
from tests.support.programs import ROOT


def scenario(*overrides, source=None):
    return build(read_settings(source, overrides))


@pytest.mark.parametrize(
    ("typo", "right"),
    [
        ("load.rat", "load.rate"),
        ("laod.rate", "load.rate"),
        ("rate", "load.rate"),
        ("target.timeout.idle", "target.timeouts.idle"),
        ("Load.Rate", "load.rate"),
        ("dataset.mix.a.wieght", "dataset.mix.a.weight"),
    ],
)
def test_a_mistyped_key_gets_the_nearest(typo, right):
    with pytest.raises(InputError, match=f"Did you mean {right}"):
        scenario(f"{typo}=1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("load.rate=-1", "load.rate must be a number above 0"),
        ("load.rate=.inf", "load.rate must be"),
        ("load.requests=1.5", "a whole number"),
        ("load.duration=5 parsecs", "like 500ms"),
        ("target.api=chatt", "perhaps chat"),
        ("dataset.input_tokens={min: 9, max: 1}", "min is no more"),
        ("dataset.input_tokens={mean: 9}", "mean, std"),
        ("dataset.prefix_tokens=600", "cannot be longer"),
        ("load=5", "holds further keys"),
        ("load.stages=[{rate: 1}]", "needs a duration"),
        ("load.rate", "key=value"),
        ("target.headers.X=a\r\nEvil: 1", "one line"),
        ("target.model=${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ("serve.args=--tp 8", "a list"),
    ],
)
def test_bad_values(override, message):
    with pytest.raises(InputError, match=message):
        scenario(override)


def test_values_as_people_type_them():
    built = scenario(
        "load.duration=1m30s",
        "load.requests=1e3",
        "target.model=1.10",
        "dataset.salt=007",
        "target.url=[http://[::1]:1, b:2]",
        "target.headers.X.Y=on",
        "dataset.input_tokens.min=1",
        "dataset.input_tokens.max=2",
    )
    assert (built.load.duration, built.load.requests, built.target.model, built.dataset.salt) == (
        90,
        1000,
        "1.10",
        "007",
    )
    assert (built.target.urls, built.target.headers) == (["http://[::1]:1", "b:2"], {"X.Y": "on"})
    assert built.dataset.input_tokens == {"min": 1, "max": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_under_overrides(encoding, tmp_path):
    text = (
        "load:\r\n  rate: 5\r\n  duration: 2m\r\n\r\ntarget.model: "
        "café\r\nslo:\r\noutput: {labels: {night: 2026-01-02}}\r\n"
    )
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    built = scenario("load.rate=7", source=tmp_path / "s.yaml")
    assert (built.load.rate, built.load.duration, built.target.model) == (7, 120, "café")
    assert built.output.labels == {"night": "2026-01-02"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("load:\n\trate: 1", "line 2.*spaces"),
        ("load: {}\nload: {}", "line 2.*twice"),
        ("- a", "not a scenario"),
    ],
)
def test_a_bad_file(text, message, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        scenario(source=tmp_path / "s.yaml")


@settings(max_examples=150)
@given(st.sampled_from(list(all_keys())), st.text("01-.e{}[]:, $\\ams?'", max_size=10))
def test_any_value_is_taken_or_refused_plainly(key, value):
    with suppress(InputError):
        built = scenario(f"{key}={value}")
        if not secrets_of(built) and "***" not in str(masked(built)) and "\\" not in value:
            assert build(escaped(asdict(masked(built)))) == built


def test_a_preset_can_be_overridden():
    assert scenario("slo.preset=mlperf-llama2-70b", "slo.tpot_ms=50").slo.limits == {
        "ttft_ms": 2000,
        "tpot_ms": 50,
    }


def test_secrets_are_masked_wherever_they_stand():
    built = scenario(
        "target.headers.Authorization=Bearer canary-1",
        "target.extra_body.api_key=canary-2",
        (
            "serve={engine: vllm, model: m, args: [--api-key, canary-3, "
            "--hf-token=canary-4, --tokenizer, t], env: {HF_TOKEN: canary-5}}"
        ),
        "telemetry.metrics_urls=http://u:canary-6@h/metrics?sig=canary-7",
        "sweep.grid.target.headers.X-Key=[canary-8]",
    )
    assert "canary" not in str(masked(built))
    assert masked(built).serve.args[-2:] == ["--tokenizer", "t"]
    assert {f"canary-{n}" for n in range(1, 9)} <= set(secrets_of(built))


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.yaml")), ids=lambda path: path.name)
def test_the_scenarios_that_we_ship(path, tmp_path, monkeypatch):
    if path.name == "runtime-env.yaml":
        wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        assert set(yaml.safe_load(path.read_text())["pip"]) == {
            name for name in wanted if not name.startswith("ray")
        }
        return
    monkeypatch.chdir(tmp_path)
    built = scenario("tokenizer.mode=none", source=path)
    for source in filter(lambda source: source.path, [built.dataset, *built.dataset.mix.values()]):
        (tmp_path / source.path).write_text(
            '{"question": "q", "tok_input_length": 5, "tok_output_length": 6}'
        )
    assert "# Load: " in dry_run_text(built)


def test_every_key_is_documented():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/scenario.md").read_text()))
    assert [key for key in all_keys() if key not in documented] == []


@pytest.mark.parametrize(
    "override",
    [
        "target.api_key_env=sk-canary",
        (
            "serve={engine: command, command: [sh, -c, "
            "'HF_TOKEN=canary x --api-key canary --port {port}']}"
        ),
        "output.dir=s3://me:ab/canary@bucket/x",
        "target.url=me:canary@host:1",
        "serve.env.HTTPS_PROXY=http://me:canary@proxy:1",
    ],
)
def test_secrets_in_odd_places(override):
    assert "canary" not in str(masked(scenario(override)))


def test_an_at_sign_in_a_path_is_no_login():
    assert (
        masked(scenario("target.url=http://host:80/@cf/model")).target.url
        == "http://host:80/@cf/model"
    )


def test_one_length_distribution_replaces_another():
    source = {"dataset": {"input_tokens": {"min": 100, "max": 900}}}
    assert scenario(
        "dataset.input_tokens={mean: 4000, std: 1}", source=source
    ).dataset.input_tokens == {"mean": 4000, "std": 1}
    assert scenario("dataset.input_tokens.max=200", source=source).dataset.input_tokens == {
        "min": 100,
        "max": 200,
    }


def test_text_in_a_file_stays_as_written(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "serve: {engine: simulator, args: [-fa, on]}\noutput: {labels: {v: 0.10, author: me}}"
    )
    built = asdict(masked(scenario(source=tmp_path / "s.yaml")))
    assert (built["serve"]["args"], built["output"]["labels"]) == (
        ["-fa", "on"],
        {"v": "0.10", "author": "me"},
    )
    assert scenario("target.url=[::1]:9000").target.urls == ["[::1]:9000"]


def test_values_mean_what_they_look_like(tmp_path):
    body = '{"min_p": 1e-05, "top_p": 1.5E-1, "labels": {"n": 2}, "stop": ["1e3"], "logit_bias": {7: -100}}'
    (tmp_path / "s.yaml").write_text(
        f"target: {{extra_body: {body}}}\nload: {{rate: 010}}\ndataset: {{salt: 12e45}}\n"
        "serve: &both {env: {A: 1e3}}\nsweep: {variants: {a: {serve: {<<: *both}}}}"
    )
    built = scenario(
        "target.extra_body.a=1e-3", "target.extra_body.b=[2e2]", source=tmp_path / "s.yaml"
    )
    assert built.target.extra_body == {
        "min_p": 1e-5,
        "top_p": 0.15,
        "labels": {"n": 2},
        "stop": ["1e3"],
        "logit_bias": {"7": -100},
        "a": 0.001,
        "b": [200],
    }
    assert (built.load.rate, built.dataset.salt) == (10, "12e45")
    assert built.sweep.variants == {"a": {"serve": {"env": {"A": "1e3"}}}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.input_tokens=1e9", "limit of 20,000,000 tokens"),
        ("dataset.input_tokens={mean: 1e9, std: 1}", "limit of 20,000,000 tokens"),
        ("dataset.output_tokens=1e12", "limit of 2,147,483,647 tokens"),
        ("load.duration=1e15", "limit of 100,000,000 seconds"),
        ("load.rate=1e7", "limit of 1,000,000"),
        ("load.stages=[{rate: 1e7, duration: 1}]", "limit of 1,000,000"),
        ("load.concurrency=1e9", "limit of 10,000,000"),
        ("load.requests=" + "9" * 400, "limit of 1,000,000,000"),
        ("cluster.clients=1e6", "limit of 10,000"),
        ("target.extra_body.a=" + "[" * 150 + "]" * 150, "limit of 40 levels"),
        ("target.extra_body" + ".a" * 2000 + "=1", "limit of 40 levels"),
        ("slo.ttft_ms=500ms", r"milliseconds: slo\.ttft_ms=500\."),
        ("slo.e2e_ms=2s", r"slo\.e2e_ms=2000\."),
        ("slo.attainment=99%", r"slo\.attainment=0\.99\."),
        ("load.concurrency=1,2,4", r"sweep\.grid\.load\.concurrency=\[1,2,4\]"),
        ("load.rate=[5, 10]", r"sweep\.grid\.load\.rate=\[5,10\]"),
        ("load.requests=10,000", r"load\.requests=10000\."),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_names_the_limit_or_what_was_meant(override, message):
    with pytest.raises(InputError, match=message):
        scenario(override)


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(8))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 100_000, "line 1: .*limit of 40 levels"),
        ("a0: &a0 x\n" + ALIASES, "limit of 50,000 values"),
        ("a: &a [*a]", "limit of 50,000 values"),
        ('{"prompt": "p"}\n' * 100_000, "limit of 1 MB.*dataset.path="),
    ],
    ids=["deep", "aliases", "endless", "a dataset"],
)
def test_a_file_past_a_limit(text, message, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        scenario(source=tmp_path / "s.yaml")


def test_the_deepest_scenario_that_is_allowed_works():
    built = scenario("target.extra_body.a=" + "[" * 36 + "1" + "]" * 36)
    assert str(masked(built).target.extra_body["a"]) == "[" * 36 + "1" + "]" * 36


@pytest.mark.parametrize(
    ("preset", "limits"),
    [
        ("llama3.1-8b-interactive", [500, 30]),
        ("deepseek-r1", [2000, 80]),
        ("gpt-oss-120b-interactive", [2000, 15]),
    ],
)
def test_mlperfs_later_presets(preset, limits):
    assert list(scenario(f"slo.preset=mlperf-{preset}").slo.limits.values()) == limits


def test_what_we_ship_agrees_with_what_it_runs_on():
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M))
    cluster = yaml.safe_load((ROOT / "conf/kuberay/job.yaml").read_text())["spec"]["rayClusterSpec"]
    assert (cluster["rayVersion"], cluster["authOptions"]) == (pins["ray"], {"mode": "token"})
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = {(each := Requirement(text)).name: each.specifier for text in wanted}
    assert ("1.17.2" in allowed["yarl"], "3.0" in allowed["ray"]) == (False, False)
    assert pins["transformers"] in SpecifierSet(">=5.16.1,<5.26")  # as vLLM 0.35 needs


@pytest.mark.parametrize(
    ("text", "cause"),
    [("```yaml\nseed: 1\n```\n", "```"), ("target:\n  url:\u00a0a\n  n: 1\n", "no-break space")],
)
def test_what_pasting_left_in_a_scenario_is_named(text, cause, tmp_path):
    (tmp_path / "s.yaml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=cause):
        read_settings(tmp_path / "s.yaml", [])


@pytest.mark.parametrize(
    ("overrides", "headers"),
    [
        (["serve.router.kind=vllm"], ["X-Session-Id"]),
        (["serve.router=consistent_hashing"], ["X-Session-Id", "X-SMG-Routing-Key"]),
        (["serve.router=manual"], ["X-Session-Id", "X-SMG-Routing-Key"]),
        (["serve.router=manual", "target.session_header=X-Mine"], ["X-Mine"]),
    ],
)
def test_sglangs_router_gets_the_header_that_it_routes_by(overrides, headers):
    built = scenario("serve={engine: sglang, model: m, replicas: 2}", *overrides)
    assert built.target.session_header == headers
