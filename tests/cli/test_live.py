"""The dashboard in a terminal, and the same figures in a real Prometheus."""

import fcntl
import json
import os
import pty
import re
import struct
import termios
from contextlib import suppress
from urllib.parse import quote

import pyte
import pytest

from tests.support.programs import ENV, ROOT, TOKENSTORM, free_port, get, program, started, wait_for

LOAD = [
    "run",
    "serve.engine=simulator",
    "dataset.output_tokens=8",
    "slo.ttft_ms=9000",
    "load.canaries=0.1",
    "serve.args=[--step-ms, 1]",
]
LOAD += ["load.rate=20", "load.arrivals=constant"]


@pytest.mark.slow
@pytest.mark.parametrize("columns", [80, 160])
def test_the_dashboard_fits_and_leaves_nothing_behind(columns, tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 100, columns, 0, 0))
    stream, seen = pyte.ByteStream(screen := pyte.Screen(columns, 100)), ""
    env = {k: v for k, v in ENV.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with (
        started([*TOKENSTORM, *LOAD, "load.duration=7"], cwd=tmp_path, env=env, **ends),
        suppress(OSError),
    ):
        os.close(theirs)
        while data := os.read(ours, 1 << 16):
            stream.feed(data)
            now = "\n".join(line.rstrip() for line in screen.display).rstrip()
            seen = now if "headroom" in now and "draining" not in now else seen
    os.close(ours)
    print(seen)
    lines = seen[seen.rindex("\n", 0, seen.index("/s offered")) :].strip().splitlines()
    assert len(lines) == (9 if columns == 80 else 5)
    assert float(re.search(r"([\d.]+)/s offered", seen)[1]) == pytest.approx(20, rel=0.3)
    assert re.search(r"TTFT +p50 [\d.,]+ +p90", seen)
    assert "headroom" not in now


@pytest.mark.slow
def test_prometheus_scrapes_it_and_answers_every_query_of_the_grafana_dashboard(tmp_path):
    ours, theirs = free_port(), free_port()
    job = {
        "job_name": "t",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}],
    }
    (tmp_path / "p.yml").write_text(json.dumps({"scrape_configs": [job]}))
    prometheus = [program("prometheus"), "--config.file=p.yml", "--storage.tsdb.path=data"]

    def values(query):
        page = get(f"http://127.0.0.1:{theirs}/api/v1/query?query={quote(query)}")
        return (
            [float(each["value"][1]) for each in json.loads(page)["data"]["result"]] if page else []
        )

    with (
        started([*prometheus, f"--web.listen-address=127.0.0.1:{theirs}"], cwd=tmp_path),
        started(
            [*TOKENSTORM, *LOAD, "load.duration=100", f"telemetry.listen={ours}"], cwd=tmp_path
        ) as driver,
    ):
        wait_for(lambda: sum(values("tokenstorm_requests_ok_total")) > 200)
        assert values("rate(tokenstorm_requests_sent_total[6s])") == [pytest.approx(20, rel=0.3)]
        panels = json.loads((ROOT / "conf/grafana.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        # The simulator makes no errors.
        assert [q for q in queries if not values(q)] == [q for q in queries if "errors" in q]
        driver.terminate()
        driver.wait(60)
