import json
import shlex

import numpy as np
import pytest
import yaml

from orchestrator.cli.compat import bench_serve, run_llm_load_test
from orchestrator.compat import llm_load_test, vllm_flags, vllm_scenario
from orchestrator.errors import InputError
from orchestrator.scenario.read import build, read_settings
from tests.support.programs import ROOT, cli, expect_exit


def translated(line):
    flags, overrides = vllm_flags.parse(shlex.split(line))
    return build(read_settings(vllm_scenario.translate(flags), overrides))


@pytest.mark.slow
def test_the_sonnet_command_line_as_people_have_it(serve, tekken, tmp_path):
    server = serve(lambda exchange: exchange.stream(3, first_s=0.6, gap_s=0.1))
    (tmp_path / "sonnet.txt").write_text((ROOT / "orchestrator/prompts/prose.txt").read_text())
    line = (
        "--backend openai-chat --model nemo --base-url "
        f"{server.url} --endpoint /api/v1/chat/completions "
        "--dataset-name sonnet --dataset-path sonnet.txt "
        "--request-rate 16 --num-prompts 16 --sonnet-input-len=3864 "
        "--sonnet-output-len=200 --sonnet-prefix-len=3764 "
        f"--tokenizer {tekken} --tokenizer-mode mistral"
    )
    done = expect_exit(
        0, lambda: cli("bench-serve", *line.split(), cwd=tmp_path), tmp_path / "runs"
    )
    assert "Successful requests:                     16\n" in done.stdout
    assert "Median TTFT (ms):" in done.stdout
    assert {
        (e.path, e.body["model"], e.body["max_completion_tokens"], "ignore_eos" in e.body)
        for e in server.load
    } == {("/api/v1/chat/completions", "nemo", 200, False)}


@pytest.mark.slow
def test_the_result_file_has_vllms_keys_and_definitions(resources, serve, tmp_path):
    async def handler(exchange):
        failing = "probe" not in exchange.id and exchange.index == 1
        return (
            exchange.reply(500, "no") if failing else await exchange.stream(first_s=0.3, gap_s=0.1)
        )

    line = (
        f"--port {serve(handler).port} --model m --num-prompts 5 "
        "--max-concurrency 2 --random-input-len 8 --random-output-len 3 "
        f"--save-result --save-detailed --result-dir {tmp_path}/out "
        "--metric-percentiles 50,99.9 --goodput e2el:60000 "
        "--percentile-metrics ttft,tpot,itl,e2el --num-warmups "
        f"1 --metadata tp=8 output.dir={tmp_path}/out/run"
    )
    expect_exit(0, lambda: bench_serve(*vllm_flags.parse(line.split())), tmp_path / "out")
    (path,) = tmp_path.glob("out/openai-infqps-concurrency2-m-*.json")
    result, ours = (
        json.loads(path.read_text()),
        json.loads((tmp_path / "out/run/summary.json").read_text()),
    )
    totals = [
        result[key]
        for key in (
            "completed",
            "failed",
            "total_input_tokens",
            "total_output_tokens",
            "tp",
            "request_rate",
        )
    ]
    assert totals == [4, 1, 32, 12, "8", "inf"]
    assert (result["output_lens"], result["errors"], result["generated_texts"][0]) == (
        [3, 0, 3, 3, 3],
        ["", "no", "", "", ""],
        " w0 w1 w2",
    )
    assert (
        result["request_goodput"]
        == result["request_throughput"]
        == pytest.approx(4 / result["duration"])
    )
    for theirs, metric in {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2el": "e2e"}.items():
        assert result[f"p99.9_{theirs}_ms"] == pytest.approx(
            ours["latency_ms"][metric]["p99_9"], abs=1e-3
        )
    assert result["std_itl_ms"] == pytest.approx(np.std(np.concatenate(result["itls"])) * 1000)


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        ("", 1000),
        ("0.0", 1000),
        ("1.0", 1000),
        ("0.25", {"min": 750, "max": 1250}),
        ("0.25 --old-range-ratio", {"min": 250, "max": 1000}),
    ],
)
def test_both_meanings_of_the_range_ratio(flags, lengths):
    ratio = f"--random-range-ratio {flags}" if flags else ""
    assert translated(f"--random-input-len 1000 {ratio}").dataset.input_tokens == lengths


def test_other_flags():
    scenario = translated(
        "--request_rate 3 --burstiness 0.5 --max-concurrency "
        "9 --random-prefix-len 24 --top-k 5 --header A=b "
        """--extra-body '{"top_k": 6}' --lora-modules x y --served-model-name s --model m load.warmup=2"""
    )
    load, target = scenario.load, scenario.target
    assert (load.rate, load.arrivals, load.concurrency, load.requests, load.warmup) == (
        3,
        "gamma",
        9,
        1000,
        2,
    )
    assert (target.model, target.headers, target.extra_body, target.api) == (
        "s",
        {"A": "b"},
        {"top_k": 6, "repetition_penalty": 1.0},
        "completions",
    )
    assert [(t.model, t.input_tokens, t.prefix_tokens) for t in scenario.dataset.mix.values()] == [
        ("x", 1048, 24),
        ("y", 1048, 24),
    ]
    assert translated("--num-prompts 7").load.concurrency == 7


def test_events_are_a_key_of_ours_unless_they_are_metadata():
    line = "--metadata events=3 --request-rate 2 'events=[{at: 1, action: http, url: localhost}]'"
    assert [event.action for event in translated(line).events] == ["http"]


@pytest.mark.parametrize(
    "flags",
    [
        "--best-of 2",
        "--dataset-name hf",
        "--probe-request-rate 1",
        "--endpoint /invocations",
    ],
)
def test_a_flag_that_we_cannot_honour_is_refused_by_name(flags):
    with pytest.raises(InputError, match=flags.split()[0]):
        translated(flags)


def test_the_printed_scenario_is_one():
    printed = cli(
        "bench-serve", "--request-rate", 2, "--header", "X-Key=canary-1", "--print-scenario"
    ).stdout
    assert (build(yaml.safe_load(printed)).load.rate, "canary" in printed) == (2, False)


def test_an_llm_load_test_config(resources, serve, tmp_path):
    server = serve(lambda exchange: exchange.stream(first_s=0.4, gap_s=0.1))
    rows = [{"name": "n", "version": "1"}] + [
        {
            "index": n,
            "question": f"q {n}",
            "system_prompt": "unused",
            "tok_input_length": n,
            "tok_output_length": 3,
        }
        for n in range(1, 9)
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {
        "output": {
            "format": "json",
            "dir": f"{tmp_path}/out/",
            "file": "output-{concurrency:03d}.json",
        },
        "storage": {"type": "local"},
        "dataset": {
            "file": f"{tmp_path}/data.jsonl",
            "min_input_tokens": 2,
            "max_input_tokens": 6,
            "max_output_tokens": 0,
            "custom_prompt_format": None,
        },
        "load_options": {"type": "constant", "concurrency": [1, 2], "duration": 1},
        "plugin": "openai_plugin",
        "plugin_options": {
            "streaming": True,
            "model_name": "m",
            "host": server.url,
            "endpoint": "/v1/completions",
            "authorization": "canary-1",
        },
        "extra_metadata": {"replicas": 1},
    }
    assert llm_load_test.is_config(config)
    expect_exit(0, lambda: run_llm_load_test(config, [], dry=False), tmp_path / "out")
    assert {(e.prompt.rpartition(") ")[2], e.headers["authorization"]) for e in server.load} == {
        (f"q {n}", "Bearer canary-1") for n in (3, 4, 5)
    }
    text = (tmp_path / "out/output-002.json").read_text()
    output = json.loads(text)
    first, figures = output["results"][0], output["summary"]
    assert first["tpot"] == pytest.approx(first["response_time"] / 3)
    assert first["itl"] == pytest.approx((first["response_time"] - first["ttft"]) / 2)
    assert ({result["user_id"] for result in output["results"]}, "canary" in text) == (
        {0, 1},
        False,
    )
    assert (
        figures["req_completed_within_test_duration"]
        < figures["total_requests"]
        == len(output["results"])
    )
    assert figures["throughput"] == sum(
        result["output_tokens_before_timeout"] for result in output["results"]
    )
    assert len(list(tmp_path.glob("out/tokenstorm-*/concurrency-*/summary.json"))) == 2
    with pytest.raises(InputError, match="openai_plugin or hf_tgi_plugin"):
        llm_load_test.translate(config | {"plugin": "tgis_grpc_plugin"})
