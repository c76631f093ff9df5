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

import psutil
import pytest
import yaml

import tokenstorm
from orchestrator.console import waiting
from tests.support.programs import (
    ENV,
    TOKENSTORM,
    cli,
    fine,
    free_port,
    living,
    need_root,
    program,
    started,
    wait_for,
)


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
    done = cli(
        "demo", "load.duration=2", prefix=tracing, cwd=tmp_path, env={"TEST_MARK": str(tmp_path)}
    )
    assert fine(done.returncode, tmp_path), done.stdout + done.stderr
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
        (["demo", "cluster.clients=9999"], 2, "that this machine has memory for"),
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
def test_bad_input_gets_a_message_and_no_traceback(arguments, code, message, tmp_path):
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (
        code,
        True,
        False,
    ), done.stderr
    assert not list(tmp_path.iterdir())


def test_a_dry_run_prints_a_scenario_and_sends_nothing(serve):
    server = serve()
    done = cli("run", f"target.url={server.url}", "--dry-run", "load.rate=5", "load.duration=2m")
    assert yaml.safe_load(done.stdout)["load"]["duration"] == 120
    assert ("open loop, 5 requests/s for 120 s" in done.stdout, server.connections) == (True, 0)


def test_a_run_is_never_overwritten_and_report_rebuilds_it(serve, run, tmp_path):
    server = serve()
    result = run(server, "load.rate=50", "load.requests=20", f"output.dir={tmp_path}")
    before = (tmp_path / "summary.json").read_bytes()
    again = cli("run", f"target.url={server.url}", f"output.dir={tmp_path}")
    assert (again.returncode, "already holds a run" in again.stderr) == (2, True)
    for name in ("summary.json", "requests.parquet"):
        (tmp_path / name).unlink()
    assert cli("report", tmp_path).returncode == result.exit_code
    assert (tmp_path / "summary.json").read_bytes() == before
    strict = cli("report", tmp_path, "slo.ttft_ms=1")
    assert (strict.returncode, "SLO MISSED" in strict.stdout) == (result.exit_code or 3, True)


def test_ctrl_c_at_a_terminal_keeps_what_finished(serve, tmp_path):
    async def handler(exchange):
        if "probe" not in exchange.id and exchange.index == 1:
            return exchange.reply(500, "\x1b]0;owned\x07")
        return await exchange.stream(1000 if exchange.id.endswith("-2") else 4, gap_s=0.05)

    server, (screen, terminal) = serve(handler), pty.openpty()
    command = [
        *TOKENSTORM,
        "run",
        f"target.url={server.url}",
        "load.rate=20",
        "load.duration=100",
        f"output.dir={tmp_path}",
    ]
    os.system(f"stty -F {os.ttyname(terminal)} cols 120 rows 40")
    with started(command, stdout=terminal, stderr=terminal, start_new_session=True) as process:
        wait_for(lambda: len(server.load) > 40)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    os.close(terminal)
    shown = ""
    with suppress(OSError):
        while True:
            shown += os.read(screen, 65536).decode()
    assert re.search(r"/s offered, .* \d+ in flight.*TTFT.*p50 \d.*1 HTTP 500", shown, re.S)
    assert ("interrupted" in shown, "Traceback" in shown, "\x1b]" in shown) == (True, False, False)
    counts = tokenstorm.load(tmp_path).summary["requests"]
    assert counts["ok"] >= 20
    assert counts["unfinished"] >= 1
    assert counts["unsent"] > 1000


def test_the_python_api_and_a_saturated_simulator(resources, tmp_path):
    port = free_port()
    with started(
        [*TOKENSTORM, "simulate", "--port", port, "--max-batch", 2], stdout=subprocess.PIPE
    ) as simulator:
        assert f"127.0.0.1:{port}" in simulator.stdout.readline().decode()
        scenario = {
            "target": {"url": f"localhost:{port}"},
            "dataset": {"input_tokens": 10, "output_tokens": 10},
        }
        light, heavy = (
            tokenstorm.run(
                scenario,
                f"load.rate={rate}",
                "load.arrivals=constant",
                "load.duration=2",
                f"output.dir={tmp_path}/{rate}",
            )
            for rate in (5, 40)  # two sequences at 10 steps of 10 ms serve about 19 a second
        )
    assert (light.summary["simulated"], light.summary["queue_growth_ms_per_s"]) == (True, None)
    assert heavy.summary["queue_growth_ms_per_s"] > 500
    assert (len(light.records), str(light.records["first_token_ns"].dtype)) == (10, "Int64")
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
        "load.concurrency=100",
        "load.duration=4",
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


def test_a_job_on_kubernetes_must_say_where_results_go(tmp_path):
    job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    done = cli("run", "target.url=localhost:1", env=job, cwd=tmp_path)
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


def test_a_closed_pipe_does_not_end_a_run_and_a_hangup_keeps_its_results(serve, tmp_path):
    server, scratch = serve(), tempfile.TemporaryDirectory(dir="/tmp", prefix="t")
    keys = [
        f"target.url={server.url}",
        "load.rate=20",
        "load.duration=100",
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
