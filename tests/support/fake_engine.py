"""Stands in for a GPU engine: it says how it was started, breeds as engines do, then simulates."""

import json
import os
import subprocess
import sys

print(
    "engine:",
    json.dumps({"arguments": sys.argv[1:], "devices": os.environ.get("CUDA_VISIBLE_DEVICES")}),
)
for own_session in (False, True):
    subprocess.Popen(["sleep", "600"], start_new_session=own_session)
address = sys.argv[sys.argv.index("--host") :][:4]
os.execv(sys.executable, [sys.executable, "-m", "workers.serving.simulator", *address])
