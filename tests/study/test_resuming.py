"""A study resumes only with what its kept points met."""

import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from orchestrator.deployment.files import served_files
from orchestrator.errors import InputError
from orchestrator.scenario.read import build
from orchestrator.scenario.schema import Serve
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from orchestrator.study.sweep import sweep
from orchestrator.virtual.world import VirtualWorld
from tests.store.test_old_studies import settings_of
from tests.support.programs import FIXTURES
from tests.support.virtual import runner, settings

SWEEP = "sweep.grid.load.rate=[10]", "load.requests=3"
SEARCH = "search={min: 10, max: 10}", "load.duration=1"


def study(path, *keys, using=None):
    given, folder = settings(*keys), Folder.at(str(path / "out"))
    if "sweep" in given:
        return sweep(using or runner(), given, folder)
    return search(using or runner(), build(given), folder)


def contents(path):
    files = (each for each in (path / "out").rglob("*") if each.is_file() and each.name != ".lock")
    return {each: each.read_bytes() for each in files}


def write(path, version):
    (path / "rows.jsonl").write_text(json.dumps({"prompt": f"Question {version}?"}))
    (path / "prose.txt").write_text(f"Shall I compare thee to day {version}")
    (path / "pictures.jsonl").write_text(json.dumps({"prompt": "What is it?", "image": "a.png"}))
    Image.new("RGB", (4, 4), (version, 0, 0)).save(path / "a.png")
    (path / "mine.py").write_text(f"def rows(): return ['Question {version}?']")


@pytest.mark.parametrize(
    ("kind", "dataset"),
    [
        (SWEEP, "{path: @/rows.jsonl}"),
        (SEARCH, "{path: @/rows.jsonl}"),
        ((*SEARCH, "sweep={search: true, grid: {seed: [1]}}"), "{path: @/rows.jsonl}"),
        (SWEEP, "{path: @/pictures.jsonl}"),
        (SWEEP, "{kind: sonnet, path: @/prose.txt}"),
        (SWEEP, "{source: '@/mine.py:rows'}"),
        (SWEEP, "{mix: {a: {input_tokens: 8}, b: {path: @/rows.jsonl}}}"),
    ],
)
def test_new_content_is_refused_until_it_is_undone(kind, dataset, tmp_path):
    keys = *kind, f"dataset={dataset.replace('@', str(tmp_path))}", "dataset.output_tokens=2"
    write(tmp_path, 1)
    study(tmp_path, *keys)
    before = contents(tmp_path)
    write(tmp_path, 2)
    with pytest.raises(InputError, match=f"the content of {tmp_path}.* has changed"):
        study(tmp_path, *keys)
    assert contents(tmp_path) == before
    write(tmp_path, 1)
    study(tmp_path, *keys)
    assert contents(tmp_path).keys() == before.keys()


def test_random_rows_a_mended_file_and_another_keys_variable_do_not_stop_it(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import os\ndef rows(): return [os.urandom(8).hex()]")
    variants = f"{{a: {{dataset.source: '{tmp_path}/mine.py:rows'}}, "
    variants += f"b: {{dataset.path: {tmp_path}/rows.jsonl}}}}"
    keys = f"sweep.variants={variants}", "dataset={output_tokens: 2}"
    study(tmp_path, *keys)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Why?"}')
    monkeypatch.setenv("NEW_KEY", "rotated")
    study(tmp_path, *keys, "target.api_key_env=NEW_KEY")
    assert [each.parent.name for each in sorted(tmp_path.glob("out/*/summary.json"))] == [
        "001-a",
        "002-b",
    ]


def test_a_file_that_changes_between_two_points_stops_the_second(tmp_path):
    write(tmp_path, 1)
    keys = f"dataset.path={tmp_path}/rows.jsonl", "sweep.grid.seed=[1,2]"
    study(tmp_path, *keys, using=replace(runner(), show=lambda _: write(tmp_path, 2)))
    first, second = json.loads((tmp_path / "out/series.json").read_text())["points"]
    assert (first["error"], "has changed since an earlier point" in second["error"]) == (None, True)


def test_too_long_can_be_chosen_for_the_points_that_it_stopped(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "word " * 200}))
    keys = f"dataset.path={tmp_path}/rows.jsonl", "sweep.grid.target.max_context=[9000,200]"
    study(tmp_path, *keys)
    assert len([*tmp_path.glob("out/*/summary.json")]) == 1
    study(tmp_path, *keys, "dataset.too_long=truncate")
    assert len([*tmp_path.glob("out/*/summary.json")]) == 2
    with pytest.raises(InputError, match="too_long was truncate, and is send"):
        study(tmp_path, *keys, "dataset.too_long=send")


class Serving(VirtualWorld):
    """Its server lists these weights under its one name."""

    def __init__(self, weights):
        super().__init__()
        self.runner = replace(runner(self), served=lambda _: [("alias", weights)])
        self._weights = weights

    def _facts(self, scenario, twin):
        return replace(super()._facts(scenario, twin), models=["alias"], weights=[self._weights])


@pytest.mark.parametrize("keys", [SWEEP, SEARCH, (*SWEEP, "target.model=alias")])
def test_other_weights_are_refused_and_the_same_may_be_named(keys, tmp_path):
    study(tmp_path, *keys, using=Serving("/old").runner)
    with pytest.raises(InputError, match="the server's model was /old, and is /new"):
        study(tmp_path, *keys, using=Serving("/new").runner)
    study(tmp_path, *keys, "target.model=alias", using=Serving("/old").runner)


@pytest.mark.parametrize("name", ["sweep-format-1", "sweep-format-2"])
def test_an_old_sweep_is_held_to_its_models_name(name, tmp_path):
    old = shutil.copytree(FIXTURES / name, tmp_path / name)
    with pytest.raises(InputError, match=r"the server's model was \S+, and is alias"):
        sweep(Serving("/new").runner, settings_of(old), Folder.at(str(old)))


def test_our_own_servers_template_and_weights_have_digests(tmp_path):
    template, weights = tmp_path / "chat.jinja", tmp_path / "model/a.safetensors"
    weights.parent.mkdir()
    serve = Serve(model=str(weights.parent), args=[f"--chat-template={template}"])
    assert served_files(serve) == {}
    found = []
    for texts in ("aa", "ba", "bb"):
        template.write_text(texts[0])
        weights.write_text(texts[1])
        found.append(served_files(serve))
    assert [len({each[key] for each in found[:2]}) for key in found[0]] == [2, 1]
    assert found[1]["serve.model"] != found[2]["serve.model"]
