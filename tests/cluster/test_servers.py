"""Serving actors on the embedded Ray."""

import json
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from orchestrator.cluster.placement import Node
from orchestrator.deployment.engines import layout
from orchestrator.deployment.servers import Servers
from orchestrator.errors import InputError, TargetError
from orchestrator.scenario.read import build, read_settings
from tests.support.programs import ROOT, TOKENSTORM, command_of, living, started, wait_for
from workers.serving.network import free_port

FAKE = [
    sys.executable,
    str(ROOT / "tests/support/fake_engine.py"),
    "--host",
    "{host}",
    "--port",
    "{port}",
]


def engine(*arguments):
    return [
        "serve.engine=command",
        f"serve.command={json.dumps(arguments)}",
        f"serve.env.PYTHONPATH={ROOT}",
    ]


def command_for(*settings):
    return layout(build(read_settings(None, settings)), None).ranks[0].arguments


def test_engine_commands():
    address = ["--host", "{host}", "--port", "{port}"]
    assert command_for(
        "serve.engine=sglang", "serve.model=m", "serve.gpus=4", "serve.args=[--x, 1.10]"
    ) == [
        "sglang",
        "serve",
        "--model-path",
        "m",
        *address,
        "--tensor-parallel-size",
        "4",
        "--enable-metrics",
        "--enable-cache-report",
        "--incremental-streaming-output",
        "--x",
        "1.10",
    ]
    assert "--enable-prompt-tokens-details" in command_for("serve.engine=vllm", "serve.model=m")


@pytest.mark.parametrize(
    ("gpus", "arguments", "tensor", "counted"),
    [
        (8, "-dp, 2", "4", 8),
        (8, "--data_parallel_size=2, -pp, 2", "2", 8),
        (8, "--dp-size, 8, --enable-dp-attention", "8", 8),
        (8, "-dp, 16, -dpl, 8", "1", 8),
        (8, "-tp, 4, -dp, 2", None, 8),
        ("null", "-tp, 4, -dp, 2", None, 8),
        (0, "-tp, 2", None, 0),
    ],
)
def test_every_gpu_that_is_counted_works(gpus, arguments, tensor, counted):
    settings = ["serve={engine: vllm, model: m}", f"serve.gpus={gpus}", f"serve.args=[{arguments}]"]
    made = layout(build(read_settings(None, settings)), None)
    following = dict(pairwise(made.ranks[0].arguments))
    assert (following.get("--tensor-parallel-size"), made.gpus) == (tensor, counted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--port=1", "--port"),
        ("-tp, 2", "serve.gpus is 8, but .* takes 2"),
        ("-dp, 3", "a multiple of 3"),
        ("--distributed-executor-backend, ray", "Use mp"),
        ("--distributed_executor_backend=ray", "Use mp"),
    ],
)
def test_arguments_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        command_for("serve={engine: vllm, model: m, gpus: 8}", f"serve.args=[{arguments}]")


def test_a_command_whose_address_would_not_be_ours_is_refused():
    with pytest.raises(InputError, match="may not include --port"):
        command_for(*engine(*FAKE), "serve.flags.port=9999")
    with pytest.raises(InputError, match="separate arguments"):
        command_for(*engine(" ".join(FAKE)))
    assert command_for(*engine("x", "-p", "{port}"), "serve.flags.port=1")[-2:] == ["--port", "1"]


def test_a_servers_port_is_not_one_that_an_outgoing_connection_could_take():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    assert not [port for _ in range(20) if first <= (port := free_port("127.0.0.1")) <= last]


@pytest.mark.slow
def test_a_port_that_is_taken_all_the_same_is_tried_again(run, tmp_path):
    script = f"""if mkdir {tmp_path}/once; then echo "bind: Address already in use"; exit 1; fi
      exec "$@" """
    result = run(None, *engine("sh", "-c", script, "sh", *FAKE), "load.requests=2")
    assert result.summary["requests"]["ok"] == 2


def test_a_server_that_fails_to_start_is_reported_with_its_log_and_without_its_secrets(
    run, tmp_path
):
    script = "import sys; print('args:', sys.argv); sys.exit('CUDA out of memory; $(no shell)')"
    with pytest.raises(TargetError) as failure:
        run(
            None,
            *engine(sys.executable, "-c", script, "{port}"),
            "serve.args=[--api-key, canary-1]",
        )
    assert "exited with status 1" in str(failure.value)
    assert "CUDA out of memory; $(no shell)" in str(failure.value)
    log = (tmp_path / "run-0/logs/server-0.log").read_text()
    assert "'--api-key', '***'" in log
    assert "canary-1" not in log + str(failure.value)


def test_a_missing_engine_and_missing_gpus(run):
    with pytest.raises(InputError, match="no-such-engine is not in the PATH"):
        run(None, *engine("no-such-engine", "{port}"))
    with pytest.raises(TargetError, match="cannot run no-such-engine"):
        run(None, *engine("no-such-engine", "{port}"), "serve.check=false")
    with pytest.raises(InputError, match="no room for 2 replicas of 64 H100 GPUs"):
        run(
            None,
            *engine("x", "{port}"),
            "serve.gpus=64",
            "serve.replicas=2",
            "serve.accelerator=H100",
            "cluster.wait=0",
        )


def test_a_server_that_dies_under_load(run, tmp_path):
    dying = f"""(until [ -d {tmp_path}/run-0/shards ]; do sleep 0.1; done; kill -ALRM $$) &
      exec "$@" """
    result = run(None, *engine("sh", "-c", dying, "sh", *FAKE), "load.rate=10", "load.duration=100")
    assert (result.exit_code, result.summary["state"]) == (5, "target_died")
    assert "killed by signal 14" in result.summary["state_detail"]
    assert "Simulating an LLM server at http://127.0.0.1:" in result.summary["state_detail"]
    assert (Path(result.dir) / "logs/server-0.log").exists()


def family(driver):
    """The driver's descendants, and the server's, which have left its family."""
    members = [p for p in psutil.process_iter() if p.pid != driver.pid and marked(p, driver)]
    return {f"{command_of(p)} #{p.pid}": p for p in living(members)}


def marked(process, driver):
    try:
        return process.environ().get("TEST_MARK") == driver.mark
    except psutil.Error:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["driver", "ray::ServerActor", "raylet/raylet"])
def test_no_server_outlives_a_sigkill(victim, tmp_path):
    settings = [*engine(*FAKE), "load.rate=5", "load.duration=100", f"output.dir={tmp_path}/run"]
    with started(
        ["env", f"TEST_MARK={tmp_path}", *TOKENSTORM, "run", *settings], tmp_path / "log"
    ) as driver:
        driver.mark = str(tmp_path)
        wait_for(lambda: (tmp_path / "run/shards").exists())
        ours = [
            p
            for name, p in family(driver).items()
            if any(w in name for w in ("simulator", "sleep 600", "watchdog"))
        ]
        assert len(ours) == 4
        under = driver.children(recursive=True)
        (
            driver
            if victim == "driver"
            else next(p for p in under if victim in command_of(p).split(" ")[0])
        ).kill()
        wait_for(lambda: not living(ours), 60)
        if victim == "ray::ServerActor":
            assert driver.wait(60) == 5
        for leftover in living(under):  # Ray's own agents would take a minute to notice
            with suppress(psutil.NoSuchProcess):
                leftover.kill()


@pytest.mark.parametrize(
    ("setting", "on_gpu_node", "on_cpu_node"),
    [
        ("serve.args=[]", 1, 0),
        ("serve.gpus=0", 0, 0),
        ("serve.accelerator=H100", 1, 1),  # an autoscaler may have yet to add the node
        ("serve.args=[-ngl, 0]", 0, 0),
        ("serve.args=[--device, none]", 0, 0),
        ("serve.args=[--tensor-split, '3,1']", 2, 0),
    ],
)
def test_llamacpp_gets_a_gpu_where_there_is_one(setting, on_gpu_node, on_cpu_node, monkeypatch):
    scenario = build(read_settings(None, ["serve={engine: llamacpp, model: m.gguf}", setting]))
    for gpus, wanted in ((8, on_gpu_node), (0, on_cpu_node)):
        cluster = [Node("id", "node", "127.0.0.1", {"GPU": gpus}, {})]
        monkeypatch.setattr("orchestrator.deployment.servers.nodes", cluster.copy)
        assert Servers(scenario).gpus == wanted
