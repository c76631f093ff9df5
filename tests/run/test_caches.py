"""No prompt of a file comes from the server's cache because we, or an earlier run, sent it before."""

import json
import random
from contextlib import closing

import pytest

from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest
from orchestrator.virtual.world import VirtualWorld
from tests.support.server import DONE, token, usage
from tests.support.virtual import run_in
from tests.support.virtual_server import Answer, Scripted


def text(seed, words=400):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(10**5)}" for _ in range(words))


def chat(*contents):
    roles = ["system", "user", "assistant", "user"]
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def file_of(tmp_path, rows):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"dataset.path={path}", "dataset.output_tokens=2", "load.concurrency=1"


def hit_share(result):
    return result.summary["tokens"]["cached"] / result.summary["tokens"]["input"]


SYSTEM = text("system")
# Each kind of row, and the share of its prompt that all rows have in common.
KINDS = {
    "prompts": (lambda n: {"prompt": text(n)}, 0),
    "one row": (lambda n: {"prompt": text(0)} if n == 0 else None, 0),
    "a shared system prompt": (lambda n: chat(SYSTEM, text(n)), 0.5),
    "a document, then one question": (lambda n: chat(text(n), "What does it say?"), 0),
    "a history": (lambda n: chat(SYSTEM, text(n), "I see.", "Go on."), 0.5),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_reused_row_and_a_second_run_hit_only_what_all_rows_share(kind, tmp_path, capsys):
    row, shared = KINDS[kind]
    keys = *file_of(tmp_path, filter(None, map(row, range(10)))), "load.requests=20"
    with closing(VirtualWorld()) as world:
        first, second = (run_in(world, tmp_path / name, *keys) for name in "ab")
    assert [hit_share(first), hit_share(second)] == pytest.approx([shared] * 2, abs=0.03)
    salted = [read_manifest(Folder.at(str(tmp_path / name))).datasets[0].salted for name in "ab"]
    assert salted == [False, True]
    assert capsys.readouterr().err.count("has these prompts cached") == 1


def caching(*, reports, least=0, whole=False):
    """A server that takes 1 ms for each word that it has not cached."""
    seen = []

    def script(request):
        words = request.prompt.split()
        pairs = (zip(words, other, strict=False) for other in seen if other == words or not whole)
        same = (next((n for n, (a, b) in enumerate(p) if a != b), len(words)) for p in pairs)
        cached = max(map(min, same, map(len, [words] * len(seen) if whole else seen)), default=0)
        cached *= cached >= least
        seen.append(words)
        details = {"prompt_tokens_details": {"cached_tokens": cached}} if reports else {}
        body = token("a", "length") + usage(len(words), 1, **details) + DONE
        return Answer([(20 + len(words) - cached, body)])

    return Scripted(script)


@pytest.mark.parametrize(
    ("server", "as_written"),
    [
        ({"reports": True}, [True, False]),
        ({"reports": False}, [True, False]),
        ({"reports": False, "least": 10**6}, [True, True]),  # it has no cache
        ({"reports": True, "least": 10**6}, [True, True]),
        ({"reports": True, "least": 300}, [False, False]),  # a row's start shows nothing
        ({"reports": False, "whole": True}, [False, False]),
    ],
)
def test_no_kind_of_cache_makes_a_second_run_quicker(server, as_written, tmp_path):
    rows, server = [text(n) for n in range(8)], caching(**server)
    keys, found = file_of(tmp_path, [{"prompt": row} for row in rows]), []
    with closing(VirtualWorld(server.new_service)) as world:
        for name in "ab":
            server.seen.clear()
            ttft_ms = run_in(world, tmp_path / name, *keys).summary["latency_ms"]["ttft"]["p50"]
            assert ttft_ms == pytest.approx(420, abs=2)
            found.append({each.prompt for each in server.load} == set(rows))
    assert found == as_written


def test_only_the_cached_dataset_of_a_mix_is_salted(tmp_path):
    for name in "xy":
        rows = (json.dumps({"prompt": text(f"{name}{n}")}) for n in range(20))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    x, y = (f"dataset.mix.{name}.path={tmp_path}/{name}.jsonl" for name in "xy")
    keys = "dataset.output_tokens=2", "load.requests=20"
    with closing(VirtualWorld()) as world:
        run_in(world, tmp_path / "a", x, *keys)
        assert hit_share(run_in(world, tmp_path / "b", x, y, *keys)) < 0.03
        assert hit_share(run_in(world, tmp_path / "c", x, *keys, "dataset.cache_bust=false")) > 0.95
    datasets = read_manifest(Folder.at(str(tmp_path / "b"))).datasets
    assert [each.salted for each in datasets] == [True, False]
