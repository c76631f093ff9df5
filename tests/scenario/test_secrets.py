import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.run.dry import dry_run_text
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.read import build, read_settings
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import (
    hidden_digests,
    mask_url,
    masked,
    masked_setting,
    secrets_of,
)
from orchestrator.study.sweep import points_of
from tests.support import format_2_masking
from workers.model.target import redact

SECRET = "hunter2x"
VLLM = "serve={engine: vllm, model: org/m}"


def scenario(*overrides):
    return build(read_settings(None, overrides))


def args(*words, key="serve.args"):
    return f"{key}={json.dumps(words)}"


ENV_NAMES = """PGPASSWORD MYSQL_PWD REDIS_PASS VLLM_API_KEYS OTEL_EXPORTER_OTLP_HEADERS
    AZURE_STORAGE_CONNECTION_STRING""".split()  # noqa: SIM905
KV_CONFIG = json.dumps({"kv_role": "kv_both", "kv_connector_extra_config": {"password": SECRET}})


@pytest.mark.parametrize(
    "override",
    [
        *(f"target.extra_body.{name}={SECRET}" for name in ("sessionToken", "dbPassword", "a.b")),
        f"target.extra_body.credentials.name={SECRET}",
        f"target.extra_body.tools=[{{type: mcp, headers: {{X-Type: {SECRET}}}}}]",
        *(f"serve.env.{name}={SECRET}" for name in [*ENV_NAMES, "NEVER_HEARD_OF"]),
        *(f"sweep.grid.serve.env.{name}=[{SECRET}]" for name in ENV_NAMES),
        f"serve.env.STORE=Server=db;Pwd={SECRET};Port=1",
        f"serve.env.DATABASE=postgres://me:{SECRET}@db/x",
        f"serve.env.VLLM_API_KEYS=another1,{SECRET}",
        args("--kv-transfer-config", KV_CONFIG),
        args(f"--kv-transfer-config={KV_CONFIG}"),
        args("--kv-transfer-config", KV_CONFIG[:-1]),
        args("--my-config", json.dumps({"url": f"redis://me:{SECRET}@db"})),
        args("--kv-transfer-config.extra.login", SECRET),
        args("--api-keys", "first", SECRET),
        args("--never-heard-of", SECRET),
        args(f"--db-dsn=postgres://me:{SECRET}@db"),
        args("--auth-config", SECRET),
        f"sweep.grid.serve.env.EXTRA=[--db-pass {SECRET}]",
        args("--header", f"X-Mine: {SECRET}"),
        args("--never-heard-of", SECRET, key="serve.router.args"),
        f"serve={{prefill: {{args: [--never-heard-of, {SECRET}]}}, decode: {{gpus: 1}}}}",
        f"sweep.variants.a={{serve.args: [--kv-transfer-config, '{KV_CONFIG}']}}",
        f"events=[{{at: 1, action: http, url: 'http://h/x?a={SECRET}', body: {{b: {SECRET}}}}}]",
    ],
)
def test_a_secret_is_in_no_scenario_dry_run_or_log(override):
    built = scenario(
        VLLM, "load.duration=2", "load.rate=1", "tokenizer.mode=none", "serve.check=false", override
    )
    assert SECRET in str(built)
    assert SECRET not in str(masked(built)) + dry_run_text(built)
    assert redact(f"got '{SECRET}'", secrets_of(built)) == "got '***'"


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["serve.py", SECRET, f"-p{SECRET}"], ["serve.py", "***", "***"]),
        (["docker", "run", "-e", f"A={SECRET}"], ["docker", "run", "-e", "A=***"]),
        (
            ["sh", "-c", f"cd /x && vllm serve org/m --x '{SECRET} y' --port {{port}}"],
            ["sh", "-c", "cd /x && vllm serve org/m --x *** --port {port}"],
        ),
        (
            ["x", "--kv-transfer-config", KV_CONFIG],
            [
                "x",
                "--kv-transfer-config",
                '{"kv_role":"kv_both","kv_connector_extra_config":{"password":"***"}}',
            ],
        ),
    ],
)
def test_a_command_keeps_its_shape(command, shown):
    assert masked_setting("command", command) == shown


def test_a_request_is_masked_like_its_extra_body():
    request = {"model": "org/m", "max_tokens": 5, "mine": SECRET, "password": 1234}
    assert masked_setting("request", request) == request | {"mine": "***", "password": "***"}


def test_ordinary_settings_stay_readable():
    schema = {"type": "object", "properties": {"password": {"type": "string", "title": "A word"}}}
    body = {
        "reasoning_effort": "low",
        "stop": ["\n\n", "</s>"],
        "stop_token_ids": [2],
        "chat_template_kwargs": {"enable_thinking": False},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": "required",
    }
    words = f"""--dtype bfloat16 --kv-cache-dtype=fp8_e4m3 --max-num-batched-tokens 8k -tp 2
        --served-model-name a b --tool-call-parser llama3_json --quantization awq --seed -1
        --revision {"0a1b" * 10} --chat-template ./chat.jinja --new-flag 0.5 -ctk q8_0 -O3
        --speculative-config {{"method":"eagle3","model":"org/draft-8B","num_speculative_tokens":3}}
        --otlp-traces-endpoint grpc://collector:4317"""
    env = {
        "CUDA_VISIBLE_DEVICES": "0,1",
        "VLLM_ATTENTION_BACKEND": "FLASH_ATTN",
        "NCCL_DEBUG": "INFO",
        "HF_HOME": "/data/hf",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    built = scenario(
        VLLM,
        args(*words.split()),
        f"serve.env={json.dumps(env)}",
        f"target.extra_body={json.dumps(body)}",
        "sweep.variants={with-auth: {serve.env.MINE: fast, serve.args: [--new-flag, lpm]}}",
    )
    assert masked(built) == built
    assert secrets_of(built) == []


@pytest.mark.parametrize(
    "key",
    ["sk-abc", "9f86d081884c7d65", "Ab3dEf9hIjK2", "123e4567-e89b-12d3-a456-426614174000"],
)
def test_a_key_in_a_urls_path(key):
    assert mask_url(f"https://h/{key}/v1?{key}") == "https://h/***/v1?***"
    built = scenario(f"target.url=h:1/{key}/v1")
    assert (masked(built).target.url, secrets_of(built)) == ("h:1/***/v1", [key])


@pytest.mark.parametrize(
    "url",
    [
        "https://a1b2c3d4e5f6a7b8.example/openai/deployments/gpt-4o-mini-2024-07-18",
        "http://h/models/Mixtral-8x22B-Instruct-v0.1/v1/chat/completions?api-version=2024-10-21",
        "s3://bucket/runs/9f86d081884c7d65",
        "httpd/9f86d081884c7d65",
    ],
)
def test_ordinary_locations_stay_readable(url):
    assert mask_url(url) == url


def test_urls_that_differ_only_in_masked_parts_keep_their_own_figures():
    urls = ["http://h/sk-a", "http://h/sk-b", "http://h/sk-a", "http://h/c"]
    labels = [endpoint.label for endpoint in resolve_target(Scenario(), urls).endpoints]
    assert (len(set(labels)), labels[0] == labels[2], "sk-" in str(labels)) == (3, True, False)


@pytest.mark.parametrize("key", ["target.headers.X-Priority", "target.extra_body.a", "serve.env.A"])
def test_swept_plain_values_name_their_points(key):
    points = points_of(read_settings(None, [VLLM, f"sweep.grid.{key}=[low,high]"]))
    assert [point.settings for point, _ in points] == [{key: "low"}, {key: "high"}]


@pytest.mark.parametrize(
    ("key", "value"),
    [("target.headers.X-Api-Key", "one"), ("serve.env.DB_PASS", "1"), ("serve.env.A", "sk-1")],
)
def test_a_swept_value_is_masked_if_it_or_its_name_looks_secret(key, value):
    assert masked_setting(key, value) == "***"


def test_short_masked_values_spoil_no_message():
    built = scenario("target.headers={A: low, B: '1', C: production, X-Key: '1', X-Auth: none}")
    message = "production is slow: 1 of 10 workers is low on memory, and none is free"
    assert redact(message, secrets_of(built)) == message


@pytest.mark.parametrize(
    ("setting", "changed"),
    [
        ("target.headers.X-Priority=@", "target.headers.X-Priority"),
        ("target.headers.X-Routing-Key=@", "target.headers.X-Routing-Key"),
        ("target.extra_body.a.b=[@]", "target.extra_body.a.b"),
        ("sweep.grid.target.headers.A=[@]", "sweep.grid.target.headers.A"),
        (args("--api-key", "k", "-x", "@"), "serve.args"),
        (args("--config", '{"a": "@"}'), "serve.args"),
        ("telemetry.metrics_urls=http://h?tier=@", "telemetry.metrics_urls"),
        ("target.headers.Authorization=Bearer @", None),
        ("target.headers.x-api-key=@", None),
        ("target.headers.X-Auth-Key=@", None),
        ("serve.env.HF_TOKEN=@", None),
        (args("--api-key", "@", "--mine", "same"), None),
        ("telemetry.metrics_urls=http://me:@@h?tier=same&key=@", None),
    ],
)
def test_digests_show_a_changed_value_but_not_a_rotated_credential(setting, changed):
    built = [scenario(VLLM, setting.replace("@", v).replace(v * 2, f"{v}@")) for v in ("lo", "hi")]
    assert masked(built[0]) == masked(built[1])
    before, after = (hidden_digests(each, "salt") for each in built)
    assert [key for key in before | after if before[key] != after[key]] == [changed] * bool(changed)


def test_digests_depend_on_the_salt():
    built = scenario("target.headers.A=low")
    assert hidden_digests(built, "a") == hidden_digests(built, "a") != hidden_digests(built, "b")


NAMES = st.sampled_from(
    """model type url path stop key dbPassword api_keys hf-token mine A headers schema config
    args accept""".split()  # noqa: SIM905
)
TEXTS = st.sampled_from(
    [
        *("low", "1", "", "/a/b", "a b", "serve", "sk-1", "Bearer x", "A=b", "token=x y", "-t"),
        *("http://h/9f86d081884c7d65?a=b&region=c", "redis://me:pw@h", "x --api-key k --mine v"),
    ]
)
JSON = st.recursive(
    TEXTS | st.integers(0, 9) | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)
VALUES = TEXTS | JSON.map(json.dumps)
WORDS = st.lists(
    VALUES | NAMES.map("--{}".format) | st.builds("--{}={}".format, NAMES, VALUES), max_size=5
)


def holding(body, texts, words):
    built = Scenario()
    built.target.extra_body, built.target.headers, built.serve.env = body, texts, texts
    built.serve.args, built.serve.command = words, ["sh", "-c", " ".join(words)]
    built.sweep.grid = {"serve.args": [words], "target": {"headers": {"A": list(texts.values())}}}
    built.sweep.variants = {"v": {"serve.env": texts, "target": {"extra_body": body}}}
    return built


@settings(max_examples=150)
@given(st.dictionaries(NAMES, JSON, max_size=2), st.dictionaries(NAMES, VALUES, max_size=2), WORDS)
def test_masking_again_changes_nothing_whichever_release_masked_first(body, texts, words):
    built = holding(body, texts, words)
    once = asdict(masked(built))
    assert asdict(masked(masked(built))) == once
    assert asdict(masked(format_2_masking.masked(built))) == once


@settings(max_examples=100)
@given(
    st.text("bcdfgXZ_", min_size=3, max_size=8).map("x{}".format),
    st.text("abXY019/+=", min_size=4, max_size=20).map("q7{}z".format),
)
def test_text_under_any_unknown_name_is_masked(name, secret):
    words = [f"--{name}", secret, f"--{name}={secret}", "--config", json.dumps({name: [secret]})]
    built = holding({name: {name: secret}}, {name: secret}, words)
    built.sweep = Scenario().sweep
    assert secret not in str(masked(built))
    assert secret not in redact(f"got {secret}.", secrets_of(built))


def test_a_login_is_secret_wherever_it_is_and_a_token_id_is_not():
    given = {
        "target": {
            "headers": {"Authorization": "Basic Ym9iOmh1bnRlcjIy"},
            "extra_body": {"eos_token": 2, "model": "bob:swordfish@host/m"},
        }
    }
    scenario = build(read_settings(given, []))
    assert masked(scenario).target.extra_body == {"eos_token": 2, "model": "***"}
    assert "hunter22" in secrets_of(scenario)
