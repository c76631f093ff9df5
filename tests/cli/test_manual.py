"""The manual's pages, followed as a reader would: its files are saved, and its commands typed."""

import json
import re
import shlex
from contextlib import ExitStack

import pytest

from tests.support.programs import ROOT, TOKENSTORM, cli, free_port, get, started, wait_for

PAGES = sorted((ROOT / "docs/manual").glob("*.md"))
BLOCK = re.compile(r"(<!-- needs .*? -->\n)?```(\w+)\n(.*?)```", re.S)


def held_up(folder):
    """Whether a busy machine made some run invalid."""
    findings = [
        f for path in folder.rglob("summary.json") for f in json.loads(path.read_text())["findings"]
    ]
    return any(f["code"] in ("client_saturated", "client_starved") for f in findings)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page(page, tmp_path):
    (tmp_path / "conf").symlink_to(ROOT / "conf")
    port, typed = free_port(), 0
    with ExitStack() as stack:
        for needs_more, kind, block in BLOCK.findall(page.read_text().replace("8000", str(port))):
            if name := re.match(r"# (\w+\.(yaml|py))\n", block):
                (tmp_path / name[1]).write_text(block)
            for line in (
                block.replace("\\\n", "").splitlines() if kind == "sh" and not needs_more else ()
            ):
                command, *words = shlex.split(line, comments=True)
                assert command == "tokenstorm"
                if words[0] == "simulate":
                    stack.enter_context(started([*TOKENSTORM, *words]))
                    wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
                    continue
                done, typed = cli(*words, cwd=tmp_path, timeout=400), typed + 1
                print(f"$ {line}\n{done.stderr}{done.stdout}")
                expected = 3 if "exits with 3" in line else 0
                assert done.returncode == expected or (done.returncode == 4 and held_up(tmp_path))
    assert typed
