"""The checks before an engine starts. Those across nodes are in cluster/test_namespaces.py."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.deployment.engines import layouts_of
from orchestrator.deployment.preflight.gpus import check_gpus
from orchestrator.deployment.preflight.report import Report
from orchestrator.deployment.processes import first_error
from orchestrator.errors import InputError
from orchestrator.run.dry import dry_run_text
from orchestrator.scenario.read import build, read_settings
from tests.support.installed import install
from tests.support.programs import program
from workers.serving.gpus import Memory
from workers.serving.network import without_proxy
from workers.serving.survey import Asked, Survey, survey
from workers.serving.weights import Wanted, Weights

GB = 10**9
TOOLS = "target.extra_body.tools=[{type: function, function: {name: f}}]"


def scenario(*settings):
    return build(
        read_settings(None, ["serve={engine: vllm, model: m}", "tokenizer.mode=none", *settings])
    )


def test_all_problems_are_told_at_once_and_no_engine_starts(run, tmp_path):
    pools = (
        "serve.prefill.gpus=0",
        "serve.decode={gpus: 0, flags: {max-num-seq: 4, api-key: canary-7}}",
    )
    wrong = (
        "serve.router.policy=round-robin",
        "serve.flags={max-model-len: 20, grpc: false}",
        "serve.model=/no/model",
    )
    with pytest.raises(InputError, match="7 problems") as refusal:
        run(None, install(tmp_path), *pools, *wrong, TOOLS, "tokenizer.mode=none")
    for words in (
        "longer than the 20 tokens",
        "enable-auto-tool-choice",
        "invalid choice: 'round-robin'",
        "the decode pool's flags: unrecognized arguments: --max-num-seq 4",
        "serve.flags.no-grpc=true",
        "pip install nixl",
        "there is no /no/model",
    ):
        assert words in str(refusal.value)
    assert "canary-7" not in str(refusal.value)
    assert not (tmp_path / "starts").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["serve.flags.max-model-len=1K", "dataset={input_tokens: 1000, output_tokens: 24}"],
            "100%",
        ),
        (["serve.args=[--max-model-len=1k]", "dataset={input_tokens: 300, turns: 4}"], "50%"),
        (["serve={engine: llamacpp, flags: {c: 2048, parallel: 4}}"], "the 512 tokens"),
        ([TOOLS, "serve.flags.tool-call-parser=hermes"], "enable-auto-tool-choice"),
        (["serve={engine: sglang, router: true}", "target.api=messages"], "no /v1/messages"),
        (["serve={engine: sglang, router: true}", "dataset.audio.seconds=1"], "refuses the audio"),
        (["serve={engine: sglang, gpus: 16, nodes: 2, flags: {dp-size: 2}}"], "--attn-dp-size"),
        (["serve.flags={enforce-eager: false}", "serve.args=[--enforce-eager]"], "remove it there"),
    ],
)
def test_what_the_flags_rule_out_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        dry_run_text(scenario(*settings))


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (
            ["serve.flags.max-model-len=1K", "dataset={input_tokens: 990, output_tokens: 24}"],
            "1,062",
        ),
        (
            ["serve.flags.max-model-len=1K", "dataset.input_tokens=896", "target.api=completions"],
            "",
        ),
        (["serve.flags.max-model-len=99", "target.extra_body.truncate_prompt_tokens=9"], ""),
        (["serve={engine: sglang, flags: {context-length: 99, allow-auto-truncate: true}}"], ""),
        (["serve={engine: llamacpp, flags: {c: 2048, np: 4}, env: {LLAMA_ARG_KV_UNIFIED: 1}}"], ""),
        (["serve.flags.max-model-len=auto"], "--max-model-len auto"),
        (
            [TOOLS, "serve.flags={enable_auto_tool_choice: true, tool-call-parser: hermes}"],
            "hermes",
        ),
        ([TOOLS, "serve.model=openai/gpt-oss-20b"], "gpt-oss"),
        ([TOOLS, "target.extra_body.tool_choice=none"], ""),
        (["serve={engine: sglang, router: true}", "target.api=responses"], "drops ignore_eos"),
        (
            ["serve={engine: sglang, router: true}", "target.extra_body.priority=1"],
            "drops priority",
        ),
        (["serve={prefill: {flags: {-pp: 2}}, decode: {gpus: 1}}"], "prefill, 2 GPUs"),
        (["serve={engine: sglang, flags: {attn-dp-size: 8}}"], "--tensor-parallel-size 8"),
        (
            ["serve={engine: sglang, gpus: 16, flags: {attn-dp-size: 4}}"],
            "--tensor-parallel-size 16",
        ),
    ],
)
def test_what_may_work_is_let_through(settings, told):
    assert told in dry_run_text(scenario(*settings)).partition("\n# ")[2]


@pytest.mark.parametrize(
    ("free_gb", "weights_gb", "settings", "problem"),
    [
        ([79, 79], 140, [], None),
        ([79, 79], 150, [], "2 GPUs can give 144 GB"),
        ([79, 79], 150, ["serve.flags.quantization=fp8"], None),
        ([79, 40], 10, [], "GPU 1 has 40 of 80 GB free"),
        ([79, 40], 10, ["serve.flags.gpu-memory-utilization=0.45"], None),
        ([79, 79], 100, ["serve={engine: sglang, flags: {dp-size: 2}}"], "100 GB, 2 times"),
        ([79, 79], 100, ["serve={engine: sglang, flags: {attn-dp-size: 2}}"], None),
    ],
)
def test_the_weights_must_fit_the_free_memory(free_gb, weights_gb, settings, problem):
    given, report = scenario("serve.gpus=2", *settings), Report()
    rank = SimpleNamespace(place=SimpleNamespace(gpu_problem=None), node=SimpleNamespace(name="n"))
    replica = SimpleNamespace(layout=layouts_of(given)[0], ranks=[rank])
    memory = [Memory(f"GPU-{number}", 80 * GB, free * GB) for number, free in enumerate(free_gb)]
    found = Survey(weights=Weights(weights_gb * GB))
    check_gpus(report, given.serve, replica, [memory], found)
    assert [problem in text for text in report.problems] == [True] * bool(problem)


def test_weights_are_looked_for_in_the_cache_and_then_on_the_hub(serve, tmp_path):
    def weights(model, **more):
        return survey(
            Asked("vllm", [["vllm", "serve", model]], ["vllm"], Wanted(model)), env | more
        ).weights

    hub = serve()  # which knows no model
    own = json.loads(install(tmp_path).partition("=")[2])["env"]
    env = own | {"PATH": f"{tmp_path}/bin", "HF_HOME": f"{tmp_path}/hf", "HF_ENDPOINT": hub.url}
    repository = tmp_path / "hf/hub/models--org--name"
    for name, text in {"refs/main": "a", "snapshots/a/config.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    assert "Download them on this node" in weights("org/name").problem  # it has only a config
    assert "the Hub answered 404" in weights("org/gated", HF_HUB_OFFLINE="0").problem
    (repository / "snapshots/a/model.safetensors").write_text("12345")
    assert weights("org/name") == Weights(5)


def test_llamacpp_is_asked_about_its_flags_and_a_wrapper_is_left_unchecked(tmp_path):
    commands = [[str(program("llama-server")), *more] for more in (["-np", "2"], ["--np", "2"])]
    found = survey(Asked("llamacpp", commands), dict(os.environ))
    assert (found.errors, list(found.versions)) == ([None, "invalid argument: --np"], ["llama.cpp"])
    (wrapper := tmp_path / "vllm").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    wrapper.chmod(0o755)
    found = survey(
        Asked("vllm", [["vllm"]], ["vllm", "nixl"], Wanted("/in/container")),
        {"PATH": str(tmp_path)},
    )
    assert (found.python, found.errors, found.weights.problem) == (None, None, None)
    assert not Path(tmp_path / "ran").exists()


def test_our_servers_are_added_to_the_hosts_that_need_no_proxy():
    env = without_proxy({"NO_PROXY": ".corp, a", "no_proxy": "a"}, ["10.0.0.2"])
    assert set(env.values()) == {"a,.corp,localhost,127.0.0.1,10.0.0.2"}
    assert without_proxy({"no_proxy": "*"}, ["10.0.0.2"])["NO_PROXY"] == "*"


def test_the_first_error_is_the_engines_and_not_a_warning_or_the_api_servers():
    log = [
        "WARNING 01-01 [cuda.py:9] Failed to import from vllm._C: ImportError: libcuda",
        "INFO 01-01 non-default args: {'log_error_stack': True}",
        "ERROR 01-01 [config.py:29] Failed to import Triton kernels. Error: No module named 'triton'",
        "(EngineCore pid=7) ERROR 01-01 [core.py:1] Traceback (most recent call last):",
        "(EngineCore pid=7) ERROR 01-01 [core.py:1]     raise ValueError(",
        "(EngineCore pid=7) ERROR 01-01 [core.py:1] torch.OutOfMemoryError: CUDA out of memory.",
        "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
    ]
    assert (first_error(log), first_error(log[:2])) == (5, None)
    ignored = ["Exception ignored in: <f>", "Traceback (most recent call last):", "KeyError: 1"]
    assert first_error(ignored + log) == 8
    assert first_error(["load: ok", "cudaMalloc failed: out of memory", "main: exiting"]) == 1
