"""Builds and runs referee.c, the server that logs the true timings."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import trustme

from tests.support.programs import free_port, program, started, wait_for


@dataclass
class Referee:
    url: str
    truth: pd.DataFrame = field(default_factory=pd.DataFrame)  # filled in once it has stopped
    gaps_ms: dict[str, float] = field(default_factory=dict)


@contextmanager
def referee(
    folder: Path,
    ttft_ms: float = 100,
    itl_ms: float = 20,
    slots: int = 0,
    *,
    env: dict[str, str] | None = None,  # see the top of referee.c
    pin: tuple[str, ...] = (),
    most_s: int = 600,
    tls: bool = False,  # its authority is then ca.pem
) -> Iterator[Referee]:
    built, log = folder / "referee", folder / "truth.csv"
    source = Path(__file__).with_suffix(".c")
    flags = ["-DTLS", "-lssl", "-lcrypto"] if tls else []
    subprocess.run(["cc", "-O2", "-o", built, source, *flags], check=True)
    if tls:
        authority, own = trustme.CA(), folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        env = {**(env or {}), "REFEREE_PEM": str(own)}
    command = [*pin, built, *map(str, (0, ttft_ms, itl_ms, slots, log, most_s))]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})
    ) as server:
        assert server.stdout is not None
        running = Referee(f"http{'s' * tls}://127.0.0.1:{int(server.stdout.readline())}")
        try:
            yield running
        finally:
            server.terminate()
        running.gaps_ms = json.loads(server.stdout.read())
    truth = pd.read_csv(log)
    running.truth = truth.assign(ttft_ms=(truth["first_ns"] - truth["arrived_ns"]) / 1e6)


_NGINX = """
daemon off; master_process off; pid {home}/pid; error_log {home}/nginx.log;
worker_rlimit_nofile 20000;
events {{ worker_connections 16000; }}
http {{
  access_log off;
  client_body_temp_path {home}; proxy_temp_path {home}; fastcgi_temp_path {home};
  uwsgi_temp_path {home}; scgi_temp_path {home};
  upstream referee {{ server {upstream}; keepalive 4000; }}
  limit_req_zone $server_port zone=all:1m rate={per_s}r/s;
  limit_req zone=all burst={burst} nodelay;
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://referee; proxy_buffering off;
      proxy_http_version 1.1; proxy_set_header Connection "";
    }}
  }}
}}
"""


@contextmanager
def behind_rate_limit(folder: Path, url: str, per_s: int, burst: int) -> Iterator[str]:
    """The URL of an nginx that refuses what is over the limit, with its default status of 503."""
    port, config, upstream = free_port(), folder / "nginx.conf", url.partition("//")[2]
    config.write_text(
        _NGINX.format(home=folder, port=port, upstream=upstream, per_s=per_s, burst=burst)
    )
    with started([program("nginx"), "-e", folder / "nginx.log", "-c", config]):
        wait_for((folder / "pid").exists)
        yield f"http://127.0.0.1:{port}"
