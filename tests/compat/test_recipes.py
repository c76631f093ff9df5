"""Command lines as vLLM's and its users' recipes have them, cut down to a few requests.

With TOKENSTORM_TEST_VLLM, vLLM's own client runs each too, and must have sent the like.
"""

import asyncio
import json
import os
import shlex
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from orchestrator.cli.compat import bench_serve
from orchestrator.compat import vllm_flags
from tests.prompts.test_media import png
from tests.support.programs import ROOT, expect_exit
from tests.support.server import DONE, Server, event, usage

VENV = os.environ.get("TOKENSTORM_TEST_VLLM")
CHAT = "--backend openai-chat --endpoint /v1/chat/completions"
RANDOM = "--dataset-name random --random-input-len 200 --random-output-len 8"
RECIPES = [
    f"{RANDOM} --request-rate 10000 --ignore-eos --trust-remote-code",
    f"--backend vllm {RANDOM} --max-concurrency 2 --percentile-metrics ttft,tpot,itl,e2el --save-result",
    "--dataset-name random --random-input 2048 --random-output 16 --max-concurrency 2",
    f"{RANDOM} --random-range-ratio 0.1 --request-rate inf --seed 7 --metric-percentiles 50,90",
    f"{CHAT} {RANDOM} --random-prefix-len 100 --temperature 0 --top-p 0.9 --burstiness 0.5 --request-rate 50",
    f"{RANDOM} --profile",
    f"{RANDOM} --ramp-up-strategy linear --ramp-up-start-rps 20 --ramp-up-end-rps 40",
    f"{RANDOM} --hf-split train --sharegpt-output-len 9 --no-stream --goodput ttft:500 --disable-tqdm",
    f"""{CHAT} {RANDOM} --served-model-name other --header X-Team=a --extra-body '{{"top_k": 5}}'""",
    "--dataset-name prefix_repetition --prefix-repetition-prefix-len 128 --prefix-repetition-suffix-len 64 "
    "--prefix-repetition-num-prefixes 2 --prefix-repetition-output-len 4",
    "--backend vllm --endpoint /v1/completions --dataset-name sharegpt --dataset-path share.json",
    f"{CHAT} --dataset-name sharegpt --dataset-path share.json --sharegpt-output-len 6",
    "--dataset-name custom --dataset-path rows.jsonl --custom-output-len 5 --max-concurrency 1",
    f"{CHAT} --dataset-name custom --dataset-path rows.jsonl --skip-chat-template --no-oversample",
    f"{CHAT} --dataset-name custom_image --dataset-path images.jsonl --custom-output-len 5",
    "--dataset-name spec_bench --dataset-path spec.jsonl --spec-bench-category writing",
    "--dataset-name burstgpt --dataset-path burst.csv",
    f"{CHAT} --dataset-name random-mm --random-input-len 300 --random-output-len 4 "
    "--random-mm-base-items-per-request 2 --random-mm-bucket-config '{(64, 64, 1): 1.0}' "
    """--random-mm-limit-mm-per-prompt '{"image": 3, "video": 0}'""",
    "--backend openai-embeddings --endpoint /v1/embeddings --dataset-name random --random-input-len 100",
    "--backend vllm-rerank --endpoint /v1/rerank --dataset-name random-rerank --random-input-len 200 "
    "--random-batch-size 2",
]


async def answer(exchange):
    await asyncio.sleep(0.4)  # so that a few milliseconds of our lag leave the run valid
    if "documents" in exchange.body:
        return exchange.reply(200, {"results": [{"index": 0, "relevance_score": 1}], "usage": {}})
    if "input" in exchange.body:
        return exchange.reply(200, {"data": [{"embedding": [1]}], "usage": {"prompt_tokens": 1}})
    exchange.head()
    choice = {"index": 0, "text": "a", "delta": {"content": "a"}, "finish_reason": "length"}
    exchange.write(event({"choices": [choice]}) + usage(1, 1) + DONE)
    return exchange.end()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made, asked = (
        tmp_path_factory.mktemp("recipes"),
        [f"What is {n} and {n} together?" for n in range(4)],
    )
    talks = [
        [{"from": "human", "value": q}, {"from": "gpt", "value": "It is twice as much."}]
        for q in asked
    ]
    (made / "share.json").write_text(json.dumps([{"conversations": talk} for talk in talks]))
    (made / "a.png").write_bytes(png())
    files = {
        "rows": [{"prompt": q} for q in asked],
        "images": [{"prompt": q, "image_files": [f"{made}/a.png"]} for q in asked],
        "spec": [
            {"turns": [f"{c}: {q}", "Why?"], "category": c}
            for q in asked
            for c in ("writing", "math")
        ],
    }
    for name, rows in files.items():
        (made / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rows = [
        f"{n},{model},{60 + 30 * n},{5 + n},0,API log"
        for n in range(4)
        for model in ("GPT-4", "ChatGPT")
    ]
    head = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type"
    (made / "burst.csv").write_text("\n".join([head, *rows]))
    return made


def recording():
    def without_id(exchange):  # as vLLM sends prefix_repetition
        exchange.headers["x-request-id"] = f"request-{len(server.seen)}"
        server.seen.append(exchange)
        return {}

    routes = {"/start_profile": {}, "/stop_profile": {}, "/v1/completions": without_id}
    return (server := Server(answer, routes))


def words_of(recipe, server, smol):
    return [*shlex.split(recipe), *f"--model {smol} --port {server.port} --num-prompts 4".split()]


def in_vllm(lines, folder):
    command = [
        Path(VENV, "bin/python"),
        ROOT / "tests/support/vllm_side.py",
        json.dumps(lines),
    ]
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [line for line in done.stdout.splitlines() if line.startswith("REFUSED")]


@pytest.fixture(scope="module")
def theirs(folder, smol):
    """What vLLM's client sent for each recipe."""
    if not VENV:
        return None
    servers = {recipe: recording() for recipe in RECIPES}
    print(*in_vllm([words_of(*pair, smol) for pair in servers.items()], folder), sep="\n")
    for server in servers.values():
        server.close()
    return {recipe: server.load for recipe, server in servers.items()}


def digest(exchanges, tokenizer):
    """The requests but for their texts and output lengths; those texts; and the mean lengths."""
    forms, texts, outputs = set(), [], 0
    for each in exchanges:
        body, parts = dict(each.body), []
        outputs += sum(
            body.pop(name, None) or 0 for name in ("max_tokens", "max_completion_tokens")
        )
        for message in body.pop("messages", ()):
            content = message["content"]
            parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
        own = [body.pop(name, "") for name in ("prompt", "input", "query")] + body.pop(
            "documents", []
        )
        texts.append("".join(own + [part.get("text", "") for part in parts]))
        fields = {name: value for name, value in body.items() if value is not None}
        limits = sorted(name for name in each.body if name.startswith("max_"))
        kinds = sorted(part["type"] for part in parts)
        forms.add(
            json.dumps(
                [each.path, each.headers.get("x-team"), limits, kinds, fields], sort_keys=True
            )
        )
    inputs = sum(len(tokenizer.encode(text).ids) for text in texts)
    return forms, sorted(texts), (inputs / len(texts), outputs / len(texts))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_a_recipe(recipe, resources, theirs, folder, smol, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    words = words_of(recipe, server := recording(), smol)

    def attempt():
        server.seen.clear()
        return bench_serve(*vllm_flags.parse([*words, f"output.dir={tmp_path}"]))

    with closing(server):
        expect_exit(0, attempt, tmp_path)
    assert len(server.load) == (2 if "rerank" in recipe else 4)
    if theirs is not None:
        assert len(server.load) == len(theirs[recipe])
        tokenizer = Tokenizer.from_file(str(smol / "tokenizer.json"))
        ours, wanted = (digest(each, tokenizer) for each in (server.load, theirs[recipe]))
        assert ours[0] == wanted[0]
        if "burstgpt" in recipe:  # vLLM's texts come out a fifth shorter than the file says
            assert ours[2] == (105, wanted[2][1])
            return
        assert ours[2] == pytest.approx(wanted[2], rel=0.15 if "range-ratio" in recipe else 0.04)
        if "--dataset-path" in recipe:
            assert ours[1] == wanted[1]
