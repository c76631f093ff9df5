"""Under a Ray job, a relative path to results means the same in every command."""

import os
import shutil

import pytest

import tokenstorm
from orchestrator.cli.main import _dispatch
from orchestrator.run.output import choose_folder
from tests.support.programs import FIXTURES


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    yield tmp_path / "tokenstorm"
    assert os.listdir(tmp_path / "job") == []


def test_results_are_read_where_a_run_puts_them(home):
    for name in ("a", "b"):
        shutil.copytree(FIXTURES / "format-2", choose_folder(f"runs/{name}").path)
    _dispatch(["report", "runs/a"])
    _dispatch(["history", "runs"])
    _dispatch(["compare", "runs/a", "runs/b", "--markdown", "out/gate.md", "--output", "page"])
    written = ["runs/a/report.html", "runs/report.html", "out/gate.md", "page/report.html"]
    assert [name for name in written if not (home / name).exists()] == []
    assert tokenstorm.load("runs/a").dir == str(home / "runs/a")
    assert tokenstorm.compare("runs/a", "runs/b").kind == "comparison"


def test_bench_serve_saves_its_result_there_too(resources, serve, home):
    flags = f"""--base-url {serve().url} --backend openai-chat --endpoint /v1/chat/completions
        --model m --num-prompts 1 --random-input-len 8 --random-output-len 2 --save-result
        --result-filename a.json tokenizer.mode=none"""
    _dispatch(["bench-serve", *flags.split()])
    assert sorted(os.listdir(home)) == ["a.json", "runs"]
