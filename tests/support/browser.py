"""A report.html in a real browser with no network."""

import os
import re
import subprocess

from tests.support.programs import program


def browse(folder, tmp_path):
    """The page once its scripts have run, and what they wrote to the console."""
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    )
    flags += "--disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
    command = [
        program("chromium"),
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/browser",
    ]
    if os.geteuid() == 0:
        command = ["unshare", "--net", *command, "--no-sandbox"]
    done = subprocess.run(
        [*command, f"file://{folder}/report.html"],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    body = re.sub(r"<script.*?</script>", "", done.stdout, flags=re.S)
    return body, [
        line for line in done.stderr.splitlines() if ":CONSOLE" in line and "chrome://" not in line
    ]


def check(folder, tmp_path, charts):
    body, console = browse(folder, tmp_path)
    assert console == []
    places = body.split('<div class="chart')[2:] if charts else []
    drawn = [place for place in places if re.search(r'class="(js-line|point)"', place)]
    assert len(drawn) == body.count('class="chart"') + body.count('class="chart ') == charts
    assert "<img" not in re.sub(r'"[^"]*"', "", body)
    assert not re.search(r"<a [^>]*x\.invalid", body)
    return body
