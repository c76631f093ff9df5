"""Real nginx between the clients and two servers."""

from statistics import median

import pytest

from tests.support.folders import warned
from tests.support.programs import free_port, get, program, started, wait_for

CONFIG = """
daemon off; master_process off; pid {home}/pid; error_log {home}/log;
events {{}}
http {{
  access_log off;
  client_body_temp_path {home}; proxy_temp_path {home}; fastcgi_temp_path {home};
  uwsgi_temp_path {home}; scgi_temp_path {home};
  upstream both {{ server 127.0.0.1:{quick} weight=3; server 127.0.0.1:{slow}; }}
  server {{
    listen 127.0.0.1:{port};
    proxy_http_version 1.1;
    add_header X-Backend $upstream_addr;
    location = /ready {{ return 200; }}
    location /live/ {{ proxy_pass http://both/; proxy_buffering off; }}
    location /buffered/ {{ proxy_pass http://both/; proxy_buffering on; gzip on; gzip_types *; }}
  }}
}}
"""


@pytest.fixture
def nginx(serve, tmp_path):
    quick, slow = (
        serve(lambda e, s=first_s: e.stream(first_s=s, gap_s=0.02)) for first_s in (0.02, 0.3)
    )
    port = free_port()
    (tmp_path / "nginx.conf").write_text(
        CONFIG.format(home=tmp_path, port=port, quick=quick.port, slow=slow.port)
    )
    with started([program("nginx"), "-e", tmp_path / "log", "-c", tmp_path / "nginx.conf"]):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/ready"))
        yield f"http://127.0.0.1:{port}", quick, slow


def test_an_uneven_router_shows(nginx, run):
    url, quick, slow = nginx
    settings = [
        "target.group_by_header=x-backend",
        "dataset.output_tokens=10",
        "load.rate=20",
        "load.requests=20",
    ]
    summary = run(f"{url}/live", *settings).summary
    groups = {
        int(name.rpartition(":")[2]): group for name, group in summary["groups"]["header"].items()
    }
    assert {port: group["ok"] for port, group in groups.items()} == {
        s.port: len(s.load) for s in (quick, slow)
    }
    for server in (quick, slow):
        true_ms = median(1000 * (each.written[0] - each.arrived) for each in server.load)
        assert groups[server.port]["latency_ms"]["ttft"]["p50"] > true_ms - 1
    quick_ms, slow_ms = (groups[s.port]["latency_ms"]["ttft"]["p50"] for s in (quick, slow))
    assert quick_ms < slow_ms
    assert not warned(summary, "buffers the stream")


def test_buffering_is_noticed(nginx, run):
    settings = [
        "dataset.output_tokens=10",
        "load.rate=20",
        "load.requests=8",
        "target.headers.Accept-Encoding=gzip",
    ]
    summary = run(f"{nginx[0]}/buffered", *settings).summary
    assert summary["tokens"]["output"] == 80
    assert warned(summary, "buffers the stream")
