"""Drives scripts/namespace-cluster, with a server that logs what it was sent."""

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

import tokenstorm
from tests.support.programs import (
    ENV,
    ROOT,
    command_of,
    need_root,
    program,
    started,
    wait_for,
)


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

    def output(self, name):
        """Folders whose names start with `shared` are on storage that every node has."""
        return self.work / name if name.startswith("shared") else self.local / name

    def folder(self, name):
        return self.work / name if name.startswith("shared") else self.disk("head") / name

    def submit(self, *settings, flags=(), program=("-m", "orchestrator", "run")):
        job = [
            "ray",
            "job",
            "submit",
            "--address=http://127.0.0.1:8265",
            "--working-dir=.",
            *flags,
            "--",
        ]
        return self.do("exec", "head", *job, "python", *program, *settings, check=False)

    @contextmanager
    def driver(self, name, *settings):
        """A driver that joins from the head, once its load has been flowing for a while."""
        words = [
            "python",
            "-m",
            "orchestrator",
            "run",
            "cluster.address=auto",
            f"output.dir={self.output(name)}",
        ]
        command = self.command("exec", "head", *words, *settings)
        with started(
            command, self.work / f"{name}.log", env=self.env, cwd=self.work / "job"
        ) as process:
            self.await_load(name)
            yield process

    def await_load(self, name):
        wait_for(lambda: list(self.folder(name).glob("shards/*")))
        time.sleep(3)

    def served(self, name):
        run_id = json.loads((self.folder(name) / "manifest.json").read_text())["run_id"]
        log = pd.read_json(self.work / "served.jsonl", lines=True, dtype=False, precise_float=True)
        return log[log["request_id"].str.fullmatch(rf"{run_id}-\d+")]

    def kept_all_before(self, name, fault_at):
        served, records = self.served(name), tokenstorm.load(self.folder(name)).records
        early = set(served["request_id"][served["ended"] <= fault_at - 2])
        return early and early <= set(records["request_id"][records["status"] == "ok"])

    def processes(self, node, *words):
        first = psutil.Process(int((self.work / f"state/{node}.pid").read_text()))
        return [p for p in first.children(recursive=True) if any(w in command_of(p) for w in words)]


@contextmanager
def three_nodes():
    need_root()
    for name in ("cc", "ip", "nft", "unshare"):
        program(name)
    made = Cluster(Path(tempfile.mkdtemp(prefix="c", dir="/tmp")))
    for part in ("orchestrator", "tokenstorm", "workers", "conf"):
        shutil.copytree(
            ROOT / part, made.work / "job" / part, ignore=shutil.ignore_patterns("*.so")
        )
    shutil.copy(ROOT / "hatch_build.py", made.work / "job")
    shutil.copy(ROOT / "tests/support/job_of_runs.py", made.work / "job")
    (made.work / "engine/bin").mkdir(parents=True)
    (engine := made.work / "engine/bin/vllm").write_text(
        f"#!/bin/sh\nPYTHONPATH={ROOT} exec {sys.executable} "
        f'{ROOT}/tests/support/fake_engine.py "$@"\n'
    )
    engine.chmod(0o755)
    shutil.copy(engine, engine.with_name("sglang"))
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
