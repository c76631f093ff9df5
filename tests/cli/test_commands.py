"""The program as a user meets it."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

import tokenstorm
from orchestrator.cli.main import main
from orchestrator.console import waiting
from tests.support.programs import (
    ENV,
    TOKENSTORM,
    cli,
    expect_exit,
    free_port,
    living,
    need_root,
    program,
    started,
    wait_for,
)


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Like `cli`, but in this process, which saves seconds of imports."""

    def command(*arguments):
        capfd.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["tokenstorm", *map(str, arguments)])
            patch.setattr("orchestrator.cli.main.ending_signals", list)  # they stay pytest's
            patch.chdir(tmp_path)
            try:
                code = main()
            except SystemExit as leaving:
                code = leaving.code
        return subprocess.CompletedProcess(arguments, code, *capfd.readouterr())

    return command


def test_the_demo_stays_on_loopback_and_leaves_nothing_behind(tmp_path):
    tracing = [
        program("strace"),
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,sendto",
        "-o",
        tmp_path / "trace",
    ]
    if os.geteuid() == 0:  # so that a regression here is only seen, and reaches nobody
        tracing = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *tracing]
    for name in ("workers", "random", "yaml"):  # as a user's folder may hold
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    # One slow answer, whose figures a few milliseconds of our lag do not move.
    keys = (
        "load={concurrency: 1, requests: 1}",
        "dataset.output_tokens=1",
        "serve.args=[--prefill-ms, 2]",
    )
    options = {"prefix": tracing, "cwd": tmp_path, "env": {"TEST_MARK": str(tmp_path)}}
    done = expect_exit(0, lambda: cli("demo", *keys, **options), tmp_path / "runs")
    assert ("SIMULATED" in done.stdout, "Starting Ray..." in done.stderr) == (True, True)
    addresses = set(
        re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    )
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert [
        p
        for p in living(psutil.process_iter(["environ"]))
        if (p.info["environ"] or {}).get("TEST_MARK") == str(tmp_path)
    ] == []
    assert json.loads(next(tmp_path.glob("runs/*/summary.json")).read_text())["simulated"]


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("orchestrator.cli.main", "ray pandas pyarrow numpy aiohttp omegaconf"),
        (
            "workers.client.actor, workers.serving.actor, workers.serving.simulator",
            "orchestrator pandas transformers",
        ),
    ],
)
def test_what_is_never_imported(module, heavy):
    script = f"import sys, {module}; print(*set(sys.modules) & set({heavy.split()}))"
    assert (
        subprocess.run(
            [sys.executable, "-c", script], env=ENV, capture_output=True, text=True, check=True
        ).stdout.split()
        == []
    )


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["run"], 2, "target.url="),
        (["run", "load.rat=1"], 2, "Did you mean load.rate?"),
        (["run", "missing.yaml"], 2, "cannot read the scenario missing.yaml"),
        (
            ["run", "--url", "x", "--request-rate=5"],
            2,
            "For --url, write target.url=VALUE. For --request-rate, write load.rate=",
        ),
        (
            [
                "run",
                "target={url: 'localhost:1', check: false}",
                "load.rate=15",
                "cluster.clients=9999",
            ],
            2,
            "that this machine has memory for",
        ),
        (
            ["run", "target.url=localhost:1", "dataset.path=missing.jsonl"],
            2,
            "missing.jsonl does not exist",
        ),
        (["run", "target.url=localhost:1"], 5, "Connection refused"),
        (["report", "."], 2, "not a run folder"),
        (["simulate", "--port", "99999"], 2, "from 0 to 65535"),
    ],
)
def test_bad_input_gets_a_message(arguments, code, message, command, tmp_path):
    done = command(*arguments)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr
    assert not list(tmp_path.iterdir())


def test_the_program_exits_with_the_errors_code_and_no_traceback(tmp_path):
    done = cli("run", "target.url=localhost:1", cwd=tmp_path)
    assert (done.returncode, "Connection refused" in done.stderr) == (5, True), done.stderr
    assert "Traceback" not in done.stderr


def test_a_dry_run_prints_a_scenario_and_sends_nothing(serve, command):
    server = serve()
    done = command(
        "run", f"target.url={server.url}", "--dry-run", "load.rate=5", "load.duration=2m"
    )
    assert yaml.safe_load(done.stdout)["load"]["duration"] == 120
    assert ("open loop, 5 requests/s for 120 s" in done.stdout, server.connections) == (True, 0)


def test_a_run_is_never_overwritten_and_report_rebuilds_it(run_virtual, command):
    folder = Path(run_virtual(None, "load.rate=50", "load.requests=20").dir)
    before = (folder / "summary.json").read_bytes()
    again = command("run", "target.url=localhost:1", f"output.dir={folder}")
    assert (again.returncode, "already holds a run" in again.stderr) == (2, True)
    for name in ("summary.json", "requests.parquet"):
        (folder / name).unlink()
    assert command("report", folder).returncode == 0
    assert (folder / "summary.json").read_bytes() == before
    strict = command("report", folder, "slo.ttft_ms=1")
    assert (strict.returncode, "SLO MISSED" in strict.stdout) == (3, True)


def test_ctrl_c_at_a_terminal_keeps_what_finished(serve, tmp_path):
    async def handler(exchange):
        if "probe" not in exchange.id and exchange.index == 1:
            return exchange.reply(500, "\x1b]0;owned\x07")
        return await exchange.stream(1000 if exchange.id.endswith("-2") else 1, gap_s=0.1)

    server, (screen, terminal) = serve(handler), pty.openpty()
    command = [
        *TOKENSTORM,
        "run",
        f"target.url={server.url}",
        "load.rate=40",
        "load.duration=100",
        f"output.dir={tmp_path}",
    ]
    os.system(f"stty -F {os.ttyname(terminal)} cols 120 rows 40")
    with started(command, stdout=terminal, stderr=terminal, start_new_session=True) as process:
        os.close(terminal)
        live, written = rb"/s offered, .*? \d+ in flight.*?TTFT.*?p50 \d.*?1 HTTP 500", b""
        while len(server.load) <= 40 or not re.search(live, written, re.S):
            written += os.read(screen, 65536)
        os.killpg(process.pid, signal.SIGINT)
        with suppress(OSError):  # which is how a terminal says that its last writer has gone
            while True:
                written += os.read(screen, 65536)
        assert process.wait(60) == 130
    os.close(screen)
    shown = written.decode()
    assert ("interrupted" in shown, "Traceback" in shown, "\x1b]" in shown) == (True, False, False)
    counts = tokenstorm.load(tmp_path).summary["requests"]
    assert counts["ok"] >= 20
    assert counts["unfinished"] >= 1
    assert counts["unsent"] > 1000


def test_the_python_api_against_the_simulate_command(resources, tmp_path):
    port = free_port()
    with started([*TOKENSTORM, "simulate", "--port", port], stdout=subprocess.PIPE) as simulator:
        assert f"127.0.0.1:{port}" in simulator.stdout.readline().decode()
        scenario = {"target": {"url": f"localhost:{port}"}, "dataset": {"output_tokens": 2}}
        result = tokenstorm.run(scenario, "load.requests=3", f"output.dir={tmp_path}")
    assert (result.summary["simulated"], result.summary["requests"]["ok"]) == (True, 3)
    assert (len(result.records), str(result.records["first_token_ns"].dtype)) == (3, "Int64")
    with pytest.raises(tokenstorm.InputError):
        tokenstorm.run({"lode": {}})


@pytest.mark.slow
def test_a_low_limit_on_open_files_is_raised_and_running_out_of_ports_is_our_fault(tmp_path):
    need_root()
    # Ray's own connections are made by the time that the load starts, so the range shrinks then.
    script = f"""ip link set lo up; ulimit -Sn 64
      (until [ -d {tmp_path}/shards ]; do sleep 0.1; done
       echo 40000 40001 >/proc/sys/net/ipv4/ip_local_port_range) &
      exec "$@" """
    settings = [
        "load={concurrency: 100, requests: 800}",  # a counted run opens all its streams at once
        "serve.args=[--step-ms, 100]",
        "target.keepalive=false",
        "dataset={input_tokens: 4, output_tokens: 20}",
    ]
    done = cli(
        "demo",
        *settings,
        f"output.dir={tmp_path}",
        prefix=["unshare", "--net", "bash", "-c", script, "bash"],
    )
    summary = tokenstorm.load(tmp_path).summary
    assert (summary["streams"]["open"]["max"], summary["requests"]["connect_error"]) == (100, 0)
    assert (done.returncode, "no source port is left" in done.stdout) == (4, True)


def test_a_job_on_kubernetes_must_say_where_results_go(command, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    done = command("run", "target.url=localhost:1")
    assert (done.returncode, "set output.dir" in done.stderr) == (2, True)


def test_an_import_that_the_users_own_file_hides_names_it(tmp_path):
    (tmp_path / "workers.py").write_text("")
    command = [sys.executable, "-c", "import tokenstorm"]
    done = subprocess.run(command, cwd=tmp_path, env=ENV, capture_output=True, text=True)
    assert f"{tmp_path}/workers.py hides" in done.stderr


def test_a_ray_that_lacks_a_name_that_we_patch_is_refused():
    script = """import ray._private.node, tokenstorm
del ray._private.node.Node.start_api_server
ray.init = None
tokenstorm.run({"serve": {"engine": "simulator"}})"""
    done = subprocess.run([sys.executable, "-c", script], env=ENV, capture_output=True, text=True)
    assert re.search(r"InputError: Ray \S+ lacks start_api_server", done.stderr)


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_a_run_and_a_hangup_keeps_its_results(serve, tmp_path):
    server, scratch = serve(), tempfile.TemporaryDirectory(dir="/tmp", prefix="t")
    keys = [
        f"target.url={server.url}",
        "load={concurrency: 1, duration: 100}",  # so that a request is sent only when the last is over
        "dataset.output_tokens=2",
    ]
    command = [*TOKENSTORM, "run", *keys, f"output.dir={tmp_path}"]
    options = {"stdout": subprocess.PIPE, "env": ENV | {"TMPDIR": scratch.name}}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # undoes nohup
    with scratch, started(command, start_new_session=True, **options) as process:
        process.stdout.close()
        wait_for(lambda: len(server.load) > 20)
        os.killpg(process.pid, signal.SIGHUP)
        assert (process.wait(60), os.listdir(scratch.name)) == (130, [])
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["requests"]["ok"] >= 20, summary["requests"]["lost"]) == (True, 0)
    assert (tmp_path / "report.html").exists()


def test_a_long_wait_says_what_it_is_for(capfd):
    with waiting("Outer"), waiting("Inner"):
        assert wait_for(lambda: capfd.readouterr().err).startswith("Inner...")


def test_the_python_api_says_that_it_leaves_a_sweep_out(capsys):
    given = {"target": {"url": "127.0.0.1:1"}, "sweep": {"grid": {"load.rate": [1, 2]}}}
    with pytest.raises(tokenstorm.TargetError):
        tokenstorm.run(given, "tokenizer.mode=none")
    assert "without the scenario's sweep" in capsys.readouterr().err
