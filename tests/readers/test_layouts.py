"""Rows laid out as public datasets lay them out, from a file and from a stand-in for the Hub."""

import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from orchestrator.errors import InputError
from tests.support.plans import fed, plan_of
from tests.support.programs import cli

Q, A = "What is asked here?", "The secret answer, which is a good deal longer than the question."
LAYOUTS = {
    "alpaca": {"instruction": Q, "input": "Some context.", "output": A},
    "dolly": {"instruction": Q, "context": "Some context.", "response": A, "category": "qa"},
    "gsm8k": {"question": Q, "answer": A},
    "squad": {"context": "Some context.", "question": Q, "answers": {"text": [A]}},
    "mmlu": {"question": Q, "choices": ["Some context.", "b"], "answer": 1},
    "prompt and completion": {"prompt": Q, "completion": A},
    "preferences": {"prompt": Q, "chosen": A, "rejected": A},
    "hh-rlhf": {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}", "rejected": A},
    "guanaco": {"text": f"### Human: {Q}### Assistant: {A}"},
    "fine-tuning": {
        "messages": [{"role": "user", "content": Q}, {"role": "assistant", "content": A}]
    },
    "gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": Q}]},
            {"role": "model", "parts": [{"text": A}]},
        ]
    },
    "xlam": {"query": Q, "answers": A, "tools": json.dumps([{"name": "f", "parameters": {}}])},
    "bfcl": {
        "question": [[{"role": "user", "content": Q}]],
        "function": [{"name": "f", "parameters": {}}],
    },
    "batch": {"custom_id": "1", "body": {"messages": [{"role": "user", "content": Q}]}},
    "genai-perf": {"text_input": Q},
    "nested": {"id": 1, "data": {"question": Q, "answer": A}},
    "unknown names": {"Frage": Q, "Expected answer": A},
}


def sent(path, *settings):
    steps = [
        step
        for session in fed(plan_of(f"dataset.path={path}", *settings))
        for step in session.steps
    ]
    return [json.dumps(list(step.messages())) for step in steps]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_question_is_sent_with_its_context_and_never_the_answer(name, tmp_path):
    (tmp_path / "rows.jsonl").write_text(2 * (json.dumps(LAYOUTS[name]) + "\n"))
    first, _ = sent(tmp_path / "rows.jsonl")
    assert (Q in first, A in first) == (True, False)
    assert ("Some context." in first) == ("Some context." in str(LAYOUTS[name]))


def test_advice_never_points_at_an_answer_and_an_unused_column_is_named(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"a1": Q, "a2": "Other words", "solution": A}))
    with pytest.raises(InputError, match=r"fields\.prompt=a1"):
        sent(tmp_path / "rows.jsonl")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": Q, "video": "a.mp4"}))
    assert '"video"' in plan_of(f"dataset.path={tmp_path}/rows.jsonl").datasets[0].notes[0]


@pytest.mark.parametrize("more", [{}, {"system": "Be kind."}])
def test_a_history_that_is_no_list_of_turns_is_named_as_unused(more, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": Q, "history": "Hello.", **more}))
    notes = plan_of(f"dataset.path={tmp_path}/rows.jsonl").datasets[0].notes
    assert any('we did not use "history"' in note for note in notes)


FILES = {
    f"{subset}/{split}-00000-of-00001.jsonl": json.dumps(
        {"question": f"{subset} {split}", "answer": A}
    ).encode()
    for subset in ("main", "socratic")
    for split in ("train", "test")
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in FILES]
        body = FILES.get(
            path.partition("/resolve/")[2].partition("/")[2], json.dumps(listed).encode()
        )
        body = b"{}" if "absent" in path else body
        self.send_response(404 if "absent" in path else 200)
        for pair in {
            "Content-Length": len(body),
            "ETag": sha1(body).hexdigest(),
            "X-Repo-Commit": "a" * 40,
        }.items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.mark.slow
def test_a_dataset_on_the_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }

        def dry(name, *more):
            done = cli("run", f"dataset.path=hf://datasets/{name}", *more, "--dry-run", env=env)
            return done.stdout + done.stderr

        assert "main test" in dry("openai/gsm8k")
        assert "socratic train" in dry("some/one", "dataset.subset=socratic")
        assert "Set dataset.subset to one of: main, socratic" in dry("some/one")
        assert "the Hub answered 404" in dry("some/absent")
        hub.shutdown()
