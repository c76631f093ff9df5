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
print("engine:", json.dumps({"arguments": sys.argv[1:], "devices": devices}), flush=True)
for own_session in (False, True):
    subprocess.Popen(["sleep", "600"], start_new_session=own_session)

if (nodes := int(flags.get("--nnodes", 1))) > 1:
    meeting = flags.get("--dist-init-addr") or f"{flags['--master-addr']}:{flags['--master-port']}"
    host, port = meeting.split(":")
    if flags["--node-rank"] != "0":
        while (link := socket.socket()).connect_ex((host, int(port))):
            time.sleep(0.1)
        link.sendall(flags["--node-rank"].encode())
        time.sleep(600)
    listener = socket.create_server((host, int(port)))
    for _ in range(nodes - 1):
        link, (peer, _) = listener.accept()
        print(f"met rank {link.recv(9).decode()} from {peer}", flush=True)

address = sys.argv[sys.argv.index("--host") :][:4]
os.execv(sys.executable, [sys.executable, "-m", "workers.serving.simulator", *address])
