"""The HTTP shell. Times are checked only from below, which a slow machine cannot break."""

import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection, IncompleteRead

import pytest

from tests.support.programs import ENV, get, started, wait_for
from workers.model.target import SIMULATOR

MODULE = "workers.serving.simulator"


@contextmanager
def simulator(*flags):
    command = [sys.executable, "-m", MODULE, "--port", 0, *flags]
    with started(command, stdout=subprocess.PIPE) as process, process.stdout:
        yield int(process.stdout.readline().rpartition(b":")[2])
        process.terminate()
        assert (process.wait(30), process.stdout.read()) == (0, b"")


@pytest.fixture(scope="module")
def port():
    with simulator("--step-ms", 2) as listening:
        yield listening


def body(tokens, **more):
    return json.dumps({"prompt": "a b", "max_tokens": tokens, "stream": True} | more)


def post(connection, text):
    connection.request("POST", "/v1/completions", text)
    return connection.getresponse()


def test_one_connection_carries_a_stream_an_error_and_a_whole_answer(port):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        began_s = time.monotonic()
        stream = post(connection, body(20))
        times_s = [time.monotonic() - began_s for line in stream if b"choices" in line]
        stream.close()
        assert (len(times_s), stream.getheader("Server")) == (20, SIMULATOR)
        assert all(at_s >= 0.002 * step for step, at_s in enumerate(times_s, 1))
        link = connection.sock
        assert json.load(post(connection, "{"))["error"]["code"] == 400
        assert json.load(post(connection, body(5, stream=False)))["usage"]["total_tokens"] == 7
        assert connection.sock is link


def test_tokens_come_while_a_stream_runs_and_a_client_that_leaves_frees_its_place(port):
    def running():
        metrics = get(f"http://127.0.0.1:{port}/metrics")
        return int(re.search(r"num_requests_running\{.*\} (\d+)", metrics)[1])

    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        stream = post(connection, body(1_000_000))
        assert sum(b"choices" in stream.readline() for _ in range(20)) == 10
        assert running() == 1
    wait_for(lambda: running() == 0)


def test_a_death_breaks_the_connection_in_the_middle_of_a_stream():
    with (
        simulator("--die-after-s", 0.05) as port,
        closing(HTTPConnection("127.0.0.1", port)) as connection,
        pytest.raises(IncompleteRead),
    ):
        post(connection, body(1000)).read()


def test_it_starts_without_heavy_imports():
    script = f"import sys, {MODULE}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=ENV, text=True).split()
    assert "numpy" not in loaded
