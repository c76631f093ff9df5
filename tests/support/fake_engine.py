"""Stands in for vLLM or SGLang: it says how it was started, breeds, meets its ranks, then simulates."""

import json
import os
import socket
import subprocess
import sys
import time
from itertools import pairwise

flags = dict(pairwise(sys.argv))
devices = os.environ.get("CUDA_VISIBLE_DEVICES")
env = {
    name: value
    for name, value in os.environ.items()
    if name.startswith(("GLOO", "VLLM", "SGLANG_H"))
}
print(
    "engine:", json.dumps({"arguments": sys.argv[1:], "devices": devices, "env": env}), flush=True
)
if os.environ.get("OUT_OF_MEMORY"):
    sys.exit(
        "ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory.\n" + "See above.\n" * 40
    )
for own_session in (False, True):
    subprocess.Popen(["sleep", "600"], start_new_session=own_session)

if (nodes := int(flags.get("--nnodes", 1))) > 1:
    meeting = flags.get("--dist-init-addr") or f"{flags['--master-addr']}:{flags['--master-port']}"
    host, port = meeting.split(":")
    if flags["--node-rank"] != "0":
        while (link := socket.socket()).connect_ex((host, int(port))):
            time.sleep(0.1)
        link.sendall(flags["--node-rank"].encode())
        if "--attn-dp-size" not in flags:  # or else it has metrics of its own to serve
            time.sleep(600)
    else:
        listener = socket.create_server((host, int(port)))
        for _ in range(nodes - 1):
            link, (peer, _) = listener.accept()
            print(f"met rank {link.recv(9).decode()} from {peer}", flush=True)

if os.environ.get("STRICT"):
    os.execv(sys.executable, [sys.executable, "-m", "tests.support.strict_engine", *sys.argv[1:]])
address = sys.argv[sys.argv.index("--host") :][:4]
os.execv(sys.executable, [sys.executable, "-m", "workers.serving.simulator", *address])
