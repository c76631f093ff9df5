import subprocess
import sys

import pytest

from tests.support.programs import ENV

SCRIPT = """
import os, psutil, ray, tokenstorm
from orchestrator.cluster import connect

WAIT = "RAY_gcs_server_port_wait_time_s"
os.environ[WAIT] = "0"
try:
    tokenstorm.connect()
except tokenstorm.InputError as error:
    print(error)
print([child.name() for child in psutil.Process().children() if child.status() != "zombie"])
connect.say = lambda _: os.environ.pop(WAIT)  # so that only the first try fails
with tokenstorm.connect():
    print(len(ray.nodes()))
"""


@pytest.mark.slow
def test_a_start_that_times_out_is_tried_again_and_leaves_no_process():
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=ENV, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    error, children, nodes = done.stdout.splitlines()
    assert error.startswith("Ray did not start in two tries: Timed out")
    assert (children, nodes) == ("[]", "1")
