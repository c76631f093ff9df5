"""The manual's pages, followed as a reader would: its files are saved, and its commands typed."""

import re
import shlex
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.programs import (
    ROOT,
    TOKENSTORM,
    cli,
    expect_exit,
    free_port,
    get,
    started,
    wait_for,
)

PAGES = sorted((ROOT / "docs/manual").glob("*.md"))
BLOCK = re.compile(r"(<!-- needs .*? -->\n)?```(\w+)\n(.*?)```", re.S)
AS_PRINTED = "tokenstorm run ..."


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page(page, tmp_path):
    (tmp_path / "conf").symlink_to(ROOT / "conf")
    port, other_port, printed = free_port(), free_port(), ""
    text = re.sub(
        "800[01]", lambda m: str(port if m[0] == "8000" else other_port), page.read_text()
    )
    with ExitStack() as stack:
        for needs_more, kind, block in BLOCK.findall(text):
            if name := re.match(r"# (\w+\.(yaml|py))\n", block):
                (tmp_path / name[1]).write_text(block)
            for line in (
                block.replace("\\\n", "").splitlines() if kind == "sh" and not needs_more else ()
            ):
                if line.startswith(AS_PRINTED):
                    line = line.replace(AS_PRINTED, re.findall("tokenstorm run .*", printed)[-1])
                command, *words = shlex.split(line, comments=True)
                assert command == "tokenstorm"
                if words[0] in ("simulate", "record"):
                    stack.enter_context(started([*TOKENSTORM, *words], cwd=tmp_path))
                    own = port if words[0] == "simulate" else other_port
                    wait_for(partial(get, f"http://127.0.0.1:{own}/health"))
                    continue
                attempt = partial(cli, *words, cwd=tmp_path, timeout=400)
                named = re.search(r"output\.dir=(\S+)", line)
                folder = tmp_path / (named[1] if named else "runs")
                done = expect_exit(3 if "exits with 3" in line else 0, attempt, folder, tries=3)
                print(f"$ {line}\n{done.stderr}{done.stdout}")
                printed += done.stdout
    assert printed
