"""Run folders on a real S3 server, and on disks and stores that fail."""

import json
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
from pyarrow import fs

import tokenstorm
from orchestrator.errors import InputError, StorageError
from orchestrator.store.folder import Folder
from tests.support.programs import cli, free_port, need_root, program, started, wait_for


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The server's process, and a function from a path to its URI."""
    home, port = tmp_path_factory.mktemp("s3"), free_port()
    identity = {
        "name": "t",
        "credentials": [{"accessKey": "me", "secretKey": "canary-1"}],
        "actions": ["Admin"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"-{part}.port{kind}={free_port()}"
        for part in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    options = (
        f"-ip=127.0.0.1 -ip.bind=127.0.0.1 -dir={home} "
        "-master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=16"
    )
    options += (
        f" -volume.max=50 -volume.minFreeSpace=1MiB -s3 -s3.config={home}/s3.json "
        f"-s3.port={port} -s3.port.grpc={free_port()} -s3.port.iceberg=0"
    )

    def uri(path):
        return f"s3://me:canary-1@bucket/{path}?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"

    def ready():
        try:
            store, _ = fs.FileSystem.from_uri(uri("") + "&allow_bucket_creation=true")
            store.create_dir("bucket")
            Folder.at(uri("data")).write("prompts.jsonl", b'{"prompt": "one"}\n{"prompt": "two"}\n')
        except (OSError, StorageError):
            return False
        return True

    command = [program("weed"), "server", *options.split(), *ports]
    with started(command, home / "log", cwd=home) as process:
        wait_for(ready)
        yield process, uri


@pytest.mark.slow
def test_a_run_from_and_to_s3_and_a_report_from_it(s3, serve, run):
    _, uri = s3
    server = serve()
    result = run(
        server,
        f"dataset.path={uri('data/prompts.jsonl')}",
        "load.rate=20",
        "load.requests=30",
        f"output.dir={uri('a')}",
    )
    assert {exchange.prompt.split()[-1] for exchange in server.load} == {"one", "two"}
    folder = Folder.at(uri("a"))
    assert b"canary-1" not in folder.read("manifest.json") + folder.read("summary.json")
    folder.remove("summary.json")
    folder.remove("requests.parquet")

    report = cli("report", uri("a"))
    assert report.returncode == result.exit_code
    assert "canary-1" not in report.stdout + report.stderr
    again = tokenstorm.load(uri("a"))
    assert (again.summary, len(again.records)) == (json.loads(json.dumps(result.summary)), 30)
    with pytest.raises(InputError, match="already holds a run"):
        run(server, f"output.dir={uri('a')}")


@pytest.mark.slow
def test_a_store_that_goes_away_for_a_while_loses_nothing(s3, serve, run):
    process, uri = s3

    def outage():
        wait_for(lambda: len(server.load) > 5)
        process.suspend()
        time.sleep(6)
        process.resume()

    server = serve()
    (thread := threading.Thread(target=outage)).start()
    result = run(server, "load.rate=20", "load.requests=100", f"output.dir={uri('b')}")
    thread.join()
    assert list(result.records["request_index"]) == list(range(100))
    assert result.summary["state"] == "complete"


def test_a_full_disk_ends_the_run_and_loses_nothing(serve, run, tmp_path):
    need_root()
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48k", "small", disk], check=True)
    try:
        server = serve()
        with pytest.raises(StorageError, match="No space left on device") as failure:
            run(server, "load.rate=200", "load.duration=100", f"output.dir={disk}/run")
        shutil.copytree(disk / "run", tmp_path / "whole")
    finally:
        subprocess.run(["umount", disk], check=True)
    rescue = Path(re.search(r"from (\S+), then", str(failure.value))[1])
    shutil.copytree(rescue, tmp_path / "whole", dirs_exist_ok=True)
    shutil.rmtree(rescue)
    result = tokenstorm.load(tmp_path / "whole")
    assert {exchange.id for exchange in server.load} <= set(result.records["request_id"])
    assert result.records["request_id"].is_unique
    assert (result.exit_code, len(result.records) < 10_000) == (4, True)
