"""Running tokenstorm and other programs as processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
TOKENSTORM = [sys.executable, "-m", "orchestrator"]
# See scripts/fetch-test-servers.
CACHE = Path(os.environ.get("TOKENSTORM_TEST_CACHE", ROOT / ".cache"))
ENV = os.environ | {"PYTHONPATH": str(ROOT), "AWS_EC2_METADATA_DISABLED": "true"}


def expect_exit(code, attempt, folder, tries=4):
    """Calls `attempt`, which runs tokenstorm in real time into `folder`, and requires that exit code.

    A busy machine can delay our clients, which rightly makes a run invalid. Only then is the folder
    removed and the attempt repeated. It returns an exit code, a process or a `Result`, and so do we.
    """
    for left in reversed(range(tries)):
        done = attempt()
        got = getattr(done, "returncode", getattr(done, "exit_code", done))
        if got != 4 or not left or not _only_lagged(folder):
            break
        shutil.rmtree(folder)
    assert got == code, getattr(done, "text", done)
    return done


def _only_lagged(folder):
    summaries = [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]
    causes = {f["code"] for s in summaries for f in s["findings"] if f["severity"] == "invalid"}
    return bool(causes) and causes <= {"client_saturated", "client_starved", "driver_too_slow"}


def need(found, what):
    """Skip without something that CI installs; in CI, fail."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def program(name):
    places = os.pathsep.join([str(CACHE / "conda/bin"), os.environ["PATH"], "/usr/sbin"])
    return need(shutil.which(name, path=places), f"{name} (see docs/development.md)")


def cut_short(model, folder):
    """With two layers. It talks nonsense, but with all 30 a slow core makes 10 tokens a second."""
    rest, cut = ",".join(map(str, range(2, 30))), folder / "model.gguf"
    command = [program("llama-quantize"), "--prune-layers", rest, model, cut, "COPY"]
    subprocess.run(command, check=True, capture_output=True)
    return cut


def need_root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to make namespaces")


def public_data(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs the public dataset {name}, which is not part of the project")
    return path


def cli(*arguments, cwd=None, env=None, prefix=(), timeout=180):
    command = [*prefix, *TOKENSTORM, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=ENV | (env or {}), timeout=timeout
    )


@contextmanager
def started(command, log=None, **options):
    """A process that is gone, with its descendants, when the block ends."""
    with open(log or os.devnull, "w") as output:
        options = {"stdout": output, "stderr": subprocess.STDOUT, "env": ENV} | options
        process = psutil.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return value


def living(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if alive(process)]


def command_of(process):
    """Its words, joined; empty if it has ended, as any process may have since it was listed."""
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(url):
    with (
        suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as page,
    ):
        return page.read().decode() or " "
    return None
