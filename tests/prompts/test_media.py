"""Images, sounds and tools, in each API's own form."""

import base64
import io
import json
import wave

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator.errors import InputError
from tests.plan.test_agents import TRANSCRIPT
from tests.support.plans import fed, plan_of
from workers.dialects import request_body
from workers.dialects.query import Query
from workers.model.target import Target


def parts(exchange, kind):
    return [p[kind] for p in exchange.body["messages"][-1]["content"] if p["type"] == kind]


def png():
    Image.new("RGB", (9, 7), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_generated_images_differ_in_their_pixels_but_for_the_share_repeated(serve, run):
    images = "dataset.images={count: 2, width: 96, height: 64, repeat_share: 0.5}"
    run(server := serve(), images, "load={concurrency: 8, requests: 100}")
    urls = [part["url"] for each in server.load for part in parts(each, "image_url")]
    opened = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
    assert (len(opened), {image.size for image in opened}) == (200, {(96, 64)})
    assert (
        len({image.tobytes() for image in opened}) == len(set(urls)) == pytest.approx(100, abs=22)
    )


def test_generated_sounds_in_a_chat_and_for_transcription(serve, run):
    run(server := serve(), "dataset.audio.seconds=0.5", "load.requests=3")
    sounds = {base64.b64decode(parts(each, "input_audio")[0]["data"]) for each in server.load}
    with wave.open(io.BytesIO(next(iter(sounds)))) as sound:
        assert (len(sounds), sound.getnframes() / sound.getframerate()) == (3, 0.5)

    async def written(exchange):
        exchange.reply(200, {"text": "hello there"})

    server = serve(written)
    settings = "target={api: transcription, stream: false}", "dataset.audio.seconds=0.5"
    assert run(server, *settings, "load.requests=2").summary["requests"]["ok"] == 2
    assert {(e.path, b"RIFF" in e.body["form"]) for e in server.load} == {
        ("/v1/audio/transcriptions", True)
    }


def test_rerank(serve, run):
    async def ranked(exchange):
        count = len(exchange.body["documents"])
        exchange.reply(
            200, {"results": [{"index": n, "relevance_score": 0.5} for n in range(count)]}
        )

    result = run(
        server := serve(ranked), "target.api=rerank", "dataset.documents=3", "load.requests=2"
    )
    assert result.summary["requests"]["ok"] == 2
    assert {(e.path, len(e.body["documents"]), "query" in e.body) for e in server.load} == {
        ("/v1/rerank", 3, True)
    }


def bodies(path, api):
    steps = [
        s
        for session in fed(plan_of(f"dataset.path={path}", f"target.api={api}"))
        for s in session.steps
    ]
    return [request_body(Query("m", list(s.messages()), 4), Target([], api), s.body) for s in steps]


@pytest.mark.parametrize("kept", ["path", "parquet"])
@pytest.mark.parametrize(
    ("api", "kind"), [("chat", "image_url"), ("responses", "input_image"), ("messages", "image")]
)
def test_a_files_images_reach_each_api(kept, api, kind, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    (tmp_path / "path").write_text('{"question": "What is this?", "image": "a.png"}')
    row = {"question": "What is this?", "image": {"bytes": png(), "path": None}}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "parquet")
    (body,) = map(str, bodies(tmp_path / kept, api))
    assert base64.b64encode(png()).decode() in body
    assert f"'type': '{kind}'" in body.replace('"', "'").replace("':'", "': '")


def test_what_an_api_lacks_is_refused_before_the_load(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps(TRANSCRIPT))
    with pytest.raises(InputError, match=r"line 1: .*completions API lacks"):
        bodies(tmp_path / "t.jsonl", "completions")


@pytest.mark.parametrize(
    ("api", "words"),
    [
        ("responses", ["function_call", "function_call_output"]),
        ("messages", ["tool_use", "tool_result", "input_schema"]),
    ],
)
def test_tools_are_translated(api, words, tmp_path):
    (tmp_path / "t.jsonl").write_text(
        json.dumps({**TRANSCRIPT, "messages": TRANSCRIPT["messages"][:3]})
    )
    (body,) = map(str, bodies(tmp_path / "t.jsonl", api))
    assert ([word for word in words if word in body], "tool_calls" in body) == (words, False)
