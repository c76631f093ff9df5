"""Prompts that do not fit the model's context: those that we know of, and those that a server cuts."""

import json
import re

import pytest
from msgspec.structs import replace

from orchestrator.errors import InputError
from orchestrator.reducer.reduce import reduce_run
from orchestrator.results import of_run
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, read_manifest
from tests.support.folders import codes, warned
from tests.support.server import DONE, token, usage
from tests.support.virtual_server import Answer, Scripted


def rows(short, long):
    return [{"prompt": f"{n} " + "word " * (5 if n < short else 900)} for n in range(short + long)]


@pytest.mark.parametrize(("short", "long"), [(198, 2), (57, 3), (990, 10)])
def test_a_few_prompts_past_the_context_are_left_out(read, short, long):
    (dataset,) = read(rows(short, long), "target.max_context=500").datasets
    assert dataset.sessions.rows == short
    assert f"too short for {long} requests" in dataset.notes[0]


@pytest.mark.parametrize(("short", "long"), [(3, 1), (75, 25), (980, 20), (0, 5)])
def test_more_are_refused(read, short, long):
    with pytest.raises(InputError, match=f"too short for {long} of {short + long:,} requests"):
        read(rows(short, long), "target.max_context=500")


@pytest.mark.parametrize(("short", "kept"), [(3, [3, 4, 4]), (0, [1, 1])])
def test_each_way_out_works_for_chats_in_a_mix(short, kept, read, tmp_path):
    chats = [{"system": "Be brief."} | row for row in rows(short, 1)]
    keys = f"dataset.mix.docs.path={tmp_path}/data.jsonl", "target.max_context=500"
    with pytest.raises(InputError) as refusal:
        read(chats, *keys)
    ways = re.findall(r"dataset\.mix\.docs\.too_long=\w+", str(refusal.value))
    assert [read(chats, *keys, way).datasets[0].sessions.rows for way in ways] == kept


def keeping(most):
    def script(request):
        words = sum(len(message["content"].split()) for message in request.body["messages"])
        return Answer([(8, token("a", "length") + usage(min(most, words), 1) + DONE)])

    return Scripted(script)


@pytest.mark.parametrize("most", [512, 10**6])
@pytest.mark.parametrize(
    "given",
    [
        [{"prompt": "Some words, and more. " * 500}] * 4,
        rows(30, 1),
        [{"turns": ["word " * 300] * 4}],  # only its history outgrows the context
        "dataset.input_tokens=2000",
    ],
    ids=["file", "one row", "chat", "generated"],
)
def test_a_server_that_truncates_is_named(given, most, run_virtual, tmp_path):
    keys = [given, "load.requests=4"]
    if isinstance(given, list):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, given)))
        keys = [f"dataset.path={path}"]
    folder = Folder.at(run_virtual(keeping(most), *keys, "dataset.output_tokens=1").dir)
    folder.write_json(MANIFEST, replace(read_manifest(folder), simulated=False))
    summary = of_run(reduce_run(folder)[1], folder).summary
    assert codes(summary) & {"prompts_truncated", "prompt_lengths_differ"} == (
        {"prompts_truncated"} if most == 512 else set()
    )
    assert warned(summary, "512 on average") == (most == 512)
