"""A real three-node Ray cluster whose nodes share no network, disk, process table or clock."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil
import pytest

import tokenstorm
from tests.support.programs import (
    ENV,
    FINE,
    ROOT,
    cli,
    living,
    need_root,
    program,
    started,
    wait_for,
)

STEADY = ["load.rate=20", "load.arrivals=constant", "dataset.output_tokens=4", "cluster.clients=2"]


class Cluster:
    def __init__(self, work):
        self.work, self.local = work, work / "local"  # each node has its own `local`
        self.env = ENV | {"VENV": sys.prefix, "WORK": str(work)}
        self.url = None

    def command(self, *words):
        return [ROOT / "scripts/namespace-cluster", *map(str, words)]

    def do(self, *words, check=True):
        return subprocess.run(
            self.command(*words),
            env=self.env,
            cwd=self.work / "job",
            check=check,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=200,
        )

    def disk(self, node):
        return self.work / "state" / node

    def submit(self, *settings, flags=()):
        job = [
            "ray",
            "job",
            "submit",
            "--address=http://127.0.0.1:8265",
            "--working-dir=.",
            *flags,
            "--",
        ]
        return self.do(
            "exec", "head", *job, "python", "-m", "orchestrator", "run", *settings, check=False
        )

    @contextmanager
    def driver(self, name, *settings):
        """A driver that joins from the head, once its load has been flowing for a while."""
        words = [
            "python",
            "-m",
            "orchestrator",
            "run",
            "cluster.address=auto",
            f"output.dir={self.local}/{name}",
        ]
        command = self.command("exec", "head", *words, *settings)
        with started(
            command, self.work / f"{name}.log", env=self.env, cwd=self.work / "job"
        ) as process:
            self.await_load(name)
            yield process

    def await_load(self, name):
        wait_for(lambda: list(self.disk("head").glob(f"{name}/shards/*")))
        time.sleep(3)

    def served(self, name):
        run_id = json.loads((self.disk("head") / name / "manifest.json").read_text())["run_id"]
        log = pd.read_json(self.work / "served.jsonl", lines=True, dtype=False, precise_float=True)
        return log[log["request_id"].str.fullmatch(rf"{run_id}-\d+")]

    def kept_all_before(self, name, fault_at):
        served, records = self.served(name), tokenstorm.load(self.disk("head") / name).records
        early = set(served["request_id"][served["ended"] <= fault_at - 2])
        return early and early <= set(records["request_id"][records["status"] == "ok"])

    def processes(self, node, *words):
        first = psutil.Process(int((self.work / f"state/{node}.pid").read_text()))
        return [
            p
            for p in living(first.children(recursive=True))
            if any(w in " ".join(p.cmdline()) for w in words)
        ]


@pytest.fixture(scope="module")
def cluster():
    need_root()
    for name in ("cc", "ip", "nft", "unshare"):
        program(name)
    made = Cluster(Path(tempfile.mkdtemp(prefix="c", dir="/tmp")))
    for part in ("orchestrator", "workers", "conf"):
        shutil.copytree(ROOT / part, made.work / "job" / part)
    (made.work / "engine/bin").mkdir(parents=True)
    (engine := made.work / "engine/bin/vllm").write_text(
        f"#!/bin/sh\nPYTHONPATH={ROOT} exec {sys.executable} "
        f'{ROOT}/tests/support/fake_engine.py "$@"\n'
    )
    engine.chmod(0o755)
    try:
        made.do("up")
        server = [
            "python",
            "-m",
            "tests.support.logging_server",
            "10.77.0.254",
            made.work / "served.jsonl",
        ]
        with started(
            made.command("exec", "switch", *server), env=made.env, cwd=ROOT, stdout=subprocess.PIPE
        ) as process:
            made.url = f"target.url={process.stdout.readline().decode().strip()}"
            yield made
    finally:
        made.do("down")
        shutil.rmtree(made.work)


def test_a_submitted_job_loads_from_both_workers_on_one_timeline(cluster):
    (cluster.disk("head") / "prompts.jsonl").write_text(
        "".join(f'{{"prompt": "p {n}"}}\n' for n in range(60))
    )
    job = cluster.submit(
        cluster.url, *STEADY, f"dataset.path={cluster.local}/prompts.jsonl", "output.dir=here"
    )
    name = "home/tokenstorm/here"  # not the job's own folder, which Ray throws away
    assert f"Results: {cluster.local}/{name}" in job.stdout
    assert "\r" not in job.stdout

    result = tokenstorm.load(cluster.disk("head") / name)
    assert (job.returncode == 0) == (result.exit_code == 0)
    both = result.records.merge(cluster.served(name), on="request_id")
    assert len(both) == len(cluster.served(name)) == result.summary["requests"]["ok"] == 60
    assert dict(both["from"].value_counts()) == {"10.77.0.2": 30, "10.77.0.3": 30}
    for _, own in both.groupby("from"):  # their clocks are 90 s ahead and 45 s behind
        assert (own["arrived"] - own["due_ns"] / 1e9).abs().median() < 0.02
        assert (own["first"] - own["first_token_ns"] / 1e9).abs().median() < 0.02
    assert set(both["clock"]) == {"kernel"}
    clients = json.loads((cluster.disk("head") / name / "manifest.json").read_text())["clients"]
    assert {c["node"]: round(c["clock_offset_ns"] / 1e9) for c in clients} == {"w1": 90, "w2": -45}
    assert all(len(c["clock_readings"]) >= 2 and c["clock_uncertainty_ns"] > 0 for c in clients)


def test_a_request_that_cannot_be_met_fails_the_job_and_says_what_there_is(cluster):
    job = cluster.submit(
        cluster.url,
        "load.rate=1",
        "cluster.clients=3",
        "cluster.labels.role=client",
        "cluster.wait=1",
    )
    assert job.returncode != 0
    assert "no room for 3 clients of 1 CPU each on nodes labelled role=client" in job.stdout
    assert "w2 (2 CPUs, 8 H100 GPUs, role=gpu)" in job.stdout


def test_a_stopped_job_keeps_its_records(cluster):
    settings = [cluster.url, *STEADY, "load.duration=100", f"output.dir={cluster.local}/stopped"]
    cluster.submit(*settings, flags=["--no-wait", "--submission-id=stopped"])
    cluster.await_load("stopped")
    cluster.do("exec", "head", "ray", "job", "stop", "--address=http://127.0.0.1:8265", "stopped")
    stopped_at = time.time()
    wait_for(lambda: not cluster.processes("head", "orchestrator"))
    served = cluster.served("stopped")
    assert served["arrived"].max() < stopped_at + 3
    assert cluster.kept_all_before("stopped", served["ended"].max())
    assert tokenstorm.load(cluster.disk("head") / "stopped").summary["state"] == "interrupted"


def engine(cluster, gpus, replicas):
    return [
        *(
            "serve.engine=vllm serve.model=big "
            f"serve.venv={cluster.work}/engine serve.accelerator=H100"
        ).split(),
        *(
            f"serve.gpus={gpus} serve.replicas={replicas} load.rate=10 dataset.output_tokens=4"
        ).split(),
        "tokenizer.mode=none",
    ]


@pytest.mark.parametrize(("gpus", "replicas"), [(8, 1), (4, 2)])
def test_replicas_get_their_own_gpus_and_the_clients_stay_away(cluster, gpus, replicas):
    name = f"served-{replicas}"
    words = [
        "cluster.address=10.77.0.1:6379",
        "cluster.clients=2",
        "load.requests=10",
        f"output.dir={cluster.local}/{name}",
    ]
    done = cluster.do(
        "exec",
        "head",
        "python",
        "-m",
        "orchestrator",
        "run",
        *engine(cluster, gpus, replicas),
        *words,
        check=False,
    )
    assert done.returncode in FINE, done.stdout
    folder, devices = cluster.disk("head") / name, []
    for replica in range(replicas):
        log = (folder / f"logs/server-{replica}.log").read_text()
        told = json.loads(log.partition("engine: ")[2].partition("\n")[0])
        assert told["arguments"][:4] + told["arguments"][-2:] == [
            "serve",
            "big",
            "--host",
            "10.77.0.3",
            "--tensor-parallel-size",
            str(gpus),
        ]
        devices.append(told["devices"].split(","))
    assert ([len(each) for each in devices], sorted(d for each in devices for d in each)) == (
        [gpus] * replicas,
        list("01234567"),
    )
    result = tokenstorm.load(folder)
    assert (result.records["url"].nunique(), result.summary["gpus"]["count"]) == (replicas, 8)
    assert {
        client["node"] for client in json.loads((folder / "manifest.json").read_text())["clients"]
    } == {"w1"}
    assert not cluster.processes("w2", "simulator", "sleep 600", "watchdog")


def test_a_killed_driver_stops_the_load_and_report_recovers_the_run(cluster):
    with cluster.driver("orphaned", cluster.url, *STEADY, "load.duration=100") as outer:
        (driver,) = [p for p in outer.children(recursive=True) if p.cmdline()[0] == "python"]
        driver.kill()
        killed_at = time.time()
        wait_for(
            lambda: (
                not cluster.processes("w1", "ClientActor") + cluster.processes("w2", "ClientActor")
            )
        )
    assert cluster.served("orphaned")["arrived"].max() < killed_at + 15
    with next(cluster.disk("head").glob("orphaned/shards/*")).open("ab") as shard:
        shard.write(b"\xff\xff\xff\xff\x40\x01\x00\x00half a message")
    report = cli("report", cluster.disk("head") / "orphaned")
    assert (report.returncode, "incomplete" in report.stdout) == (4, True)
    assert cluster.kept_all_before("orphaned", killed_at)


def test_a_partition_and_a_stepping_clock(cluster):
    with cluster.driver("parted", cluster.url, *STEADY, "load.duration=21") as driver:
        cluster.do("shift", "w2", -40)
        cluster.do("cut", "w1")
        cut_at = time.time()
        try:
            wait_for(lambda: "Lost client" in (cluster.work / "parted.log").read_text())
            assert time.time() - cut_at < 15
            assert driver.wait(90) == 4
        finally:
            cluster.do("heal", "w1")
    served, result = cluster.served("parted"), tokenstorm.load(cluster.disk("head") / "parted")
    last = served.groupby("from")["arrived"].max() - cut_at
    assert last["10.77.0.2"] < 15 < last["10.77.0.3"]  # the cut-off client stopped by itself
    assert cluster.kept_all_before("parted", cut_at)
    assert result.summary["requests"]["lost"] == 420 - len(result.records) > 0

    both = result.records.merge(served, on="request_id")
    assert (both["first"] - both["first_token_ns"] / 1e9).abs().max() < 1  # the step was 5 s
    assert "wall clock stepped" in " ".join(result.summary["validity"]["warnings"])


def test_a_killed_node(cluster):
    cluster.do("kill", "w1")  # whatever the partition left of it
    settings = [
        cluster.url,
        *STEADY,
        "load.duration=7",
        "cluster.clients=3",
        "cluster.labels.role=!client",
    ]
    with cluster.driver("killed", *settings) as driver:
        cluster.do("kill", "w2")
        killed_at = time.time()
        assert driver.wait(90) == 4
    result = tokenstorm.load(cluster.disk("head") / "killed")
    assert cluster.kept_all_before("killed", killed_at)
    assert result.summary["requests"]["lost"] == 140 - len(result.records) > 0
    assert result.records["due_ns"].max() - result.summary["start_ns"] > 6.8e9  # the head's went on
