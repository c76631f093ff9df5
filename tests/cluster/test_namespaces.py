"""A real three-node Ray cluster whose nodes share no network, disk, process table or clock."""

import json
import re
import time

import pytest

import tokenstorm
from tests.support.cluster import three_nodes
from tests.support.folders import codes
from tests.support.installed import install
from tests.support.programs import (
    cli,
    command_of,
    expect_exit,
    wait_for,
)

STEADY = ["load.rate=20", "load.arrivals=constant", "dataset.output_tokens=4", "cluster.clients=2"]


@pytest.fixture(scope="module")
def cluster():
    with three_nodes() as made:
        yield made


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
    assert [c["transport"] for c in clients] == ["compiled"] * 2  # from the job's sources
    assert {c["node"]: round(c["clock_offset_ns"] / 1e9) for c in clients} == {"w1": 90, "w2": -45}
    assert {shard.name[:6] for shard in cluster.folder(name).glob("shards/*")} == {"driver"}
    assert all(len(c["clock_readings"]) >= 2 and c["clock_uncertainty_ns"] > 0 for c in clients)


def test_a_job_has_a_verdict_for_each_tenant_by_the_users_check_and_key(cluster):
    """The module is only in the job's folder, and each node checks its own answers."""
    (cluster.work / "job/mine.py").write_text(
        "def even(row, answer):\n    return bool(answer) and row['n'] % 2 == 0\n"
    )
    (cluster.work / "job/rows.jsonl").write_text(
        "".join(f'{{"prompt": "p {n}", "n": {n}, "max_tokens": 4}}\n' for n in range(60))
    )
    (cluster.disk("head") / "key").write_text("canary-key\n")  # no other node has it
    slo = "slo: {e2e_ms: 20000, attainment: 0.8}"
    job = cluster.submit(
        cluster.url,
        f"target.api_key_command=[cat, {cluster.local}/key]",
        f"dataset.mix.chat={{rate: 20, output_tokens: 4, {slo}}}",
        f"dataset.mix.sums={{rate: 20, path: rows.jsonl, check: 'mine:even', {slo}}}",
        "load={duration: 3, arrivals: constant}",
        "cluster.clients=2",
        f"output.dir={cluster.output('shared-tenants')}",
    )
    assert "chat: SLO met; sums: SLO MISSED" in job.stdout, job.stdout
    assert job.returncode != 0
    result = tokenstorm.load(folder := cluster.folder("shared-tenants"))
    sums = result.records.query("dataset == 'sums'")
    assert list(sums["check"]) == [["passed", "cut_off"][row % 2] for row in sums["source_row"]]
    assert (len(sums), result.summary["tenants"]["sums"]["attainment"]) == (60, 0.5)
    assert len(cluster.served("shared-tenants")) == 120
    logs = [*folder.rglob("*"), *(cluster.work / "state").rglob("*.log")]
    assert not [path for path in logs if path.is_file() and b"canary-key" in path.read_bytes()]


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
        "dataset.input_tokens=10000",  # 300 ms of prefill, beside which a little lag is harmless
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
    command = (
        "exec",
        "head",
        "python",
        "-m",
        "orchestrator",
        "run",
        *engine(cluster, gpus, replicas),
    )
    folder, devices = cluster.folder(name), []
    expect_exit(0, lambda: cluster.do(*command, *words, check=False), folder)
    for replica in range(replicas):
        log = (folder / f"logs/server-{replica}.log").read_text()
        told = json.loads(log.partition("engine: ")[2].partition("\n")[0])
        assert told["arguments"][:4] + told["arguments"][-3:-1] == [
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


def shaped(cluster, name, *settings):
    common = (
        f"serve.model=big serve.venv={cluster.work}/engine tokenizer.mode=none cluster.clients=1"
    )
    load = "load.rate=10 dataset.input_tokens=50 dataset.output_tokens=4"
    return [*common.split(), *load.split(), *settings, f"output.dir={cluster.output(name)}"]


def nothing_left(cluster):
    names = "simulator", "sleep 600", "watchdog", "_engine", "vllm-router", "vllm::router"
    return not cluster.processes("w1", *names) + cluster.processes("w2", *names)


def runs_in_one_job(cluster, runs):
    """With a proxy on every node that leads nowhere. Each gives its `Result`, or its error."""
    plan, told = cluster.work / "plan.json", cluster.work / "outcomes.json"
    plan.write_text(
        json.dumps({n: [*shaped(cluster, f"shared-{n}"), *own] for n, own in runs.items()})
    )
    proxy = dict.fromkeys(("http_proxy", "HTTP_PROXY"), "http://127.0.0.1:9")
    flags = [f"--runtime-env-json={json.dumps({'env_vars': proxy})}"]
    job = cluster.submit(plan, told, flags=flags, program=["job_of_runs.py"])
    assert job.returncode == 0, job.stdout
    outcomes = json.loads(told.read_text()).items()
    return {name: each.get("error") or tokenstorm.load(each["dir"]) for name, each in outcomes}


POOLS = "serve.prefill.gpus=8", "serve.decode={gpus: 4, replicas: 2}"
MISTAKES = {
    "pip install nixl": POOLS,
    "invalid choice: 'round-robin'": ["serve.router.policy=round-robin"],
    "unrecognized arguments: --nope": ["serve.router.args=[--nope]"],
    "pip install sglang-router": ["serve.router.kind=sglang"],
    "need its own router": [*POOLS, "serve.router.kind=sglang"],
    "takes none into a pool": [*POOLS, "events=[{at: 1, action: add}]"],
    "may not include --config": ["serve.args=[--config, engine.yaml]"],
    "Download them on this node": ["serve.model=org/name"],
    "--attn-dp-size": ["serve={engine: sglang, nodes: 2, args: [--dp-size, 2]}"],
    "serve.prefill.args": [*POOLS, "serve.args=[-pp, 2]"],
    "w1 cannot reach w2 at 10.77.0.3": ["serve={gpus: 16, nodes: 2}"],
}


def test_mistakes_in_a_deployment_are_refused_before_any_engine_starts(cluster):
    venv, firewall = cluster.work / "mistaken", "add table ip ports; add chain ip ports in "
    firewall += "{ type filter hook input priority 0; }; add rule ip ports in ip saddr 10.77.0.2 "
    installed = install(venv)
    cluster.do("exec", "w2", "nft", f"{firewall} tcp dport 20000-32767 reject")
    try:
        told = runs_in_one_job(
            cluster, {n: [installed, *own] for n, own in enumerate(MISTAKES.values())}
        )
    finally:
        cluster.do("exec", "w2", "nft", "delete table ip ports")
    for words, error in zip(MISTAKES, told.values(), strict=True):
        assert words in error
    assert not (venv / "starts").exists()
    assert nothing_left(cluster)


def test_deployments_that_a_real_engine_would_trip_over_work(cluster):
    def log(name, server="0"):
        return (cluster.folder(f"shared-{name}") / f"logs/server-{server}.log").read_text()

    def env(*which):
        return json.loads(log(*which).partition("engine: ")[2].partition("\n")[0])["env"]

    mooncake = "serve.flags.kv-transfer-config={kv_connector: MooncakeConnector}"
    runs = {
        "wide": ["serve={gpus: 16, nodes: 2, env: {COMPILING_S: 21}}", "target.reset_cache=true"],
        "split": [*POOLS, mooncake, "serve.flags.api-key=canary-9"],
        "unsplit": [*POOLS, mooncake, "serve.router.args=[--kv-connector, nixl]"],
        "ranks": [
            "serve={engine: sglang, nodes: 2, flags: {attn-dp-size: 16}}",
            "telemetry.profile=true",
            "target.reset_cache=true",
        ],
        "starved": ["serve.env.OUT_OF_MEMORY=1"],
    }
    common = install(cluster.work / "strict"), "load.requests=12"
    told = runs_in_one_job(cluster, {name: [*common, *own] for name, own in runs.items()})
    assert "first error, on line 2: ERROR [core.py:1] torch.OutOfMemoryError" in told.pop("starved")
    assert {
        name: isinstance(result, str) or result.summary["requests"]["ok"]
        for name, result in told.items()
    } == dict.fromkeys(told, 12), told
    wide, split, unsplit, ranks = (result.summary for result in told.values())

    (first,) = json.loads((cluster.folder("shared-wide") / "manifest.json").read_text())["servers"]
    (second,) = first["ranks"]
    assert {first["node"], second["node"]} == {"w1", "w2"}
    assert [len(rank["devices"].split(",")) for rank in (first, second)] == [8, 8]
    assert f"met rank 1 from {second['url'][7:16]}" in log("wide")
    assert (wide["gpus"]["count"], wide["latency_ms"]["ttft"]["max"] < 21_000) == (16, True)
    assert "called /reset_prefix_cache?reset_external=true" in log("wide")
    for rank, entry in (("0", first), ("0-rank-1", second)):
        assert env("wide", rank).items() >= {
            ("GLOO_SOCKET_IFNAME", "eth0"),
            ("VLLM_HOST_IP", entry["url"][7:16]),
            ("VLLM_ENGINE_READY_TIMEOUT_S", "1800"),
        }

    server, gpus = split["server"], split["gpus"]
    written = [(each["role"], each["output_tokens"]) for each in server["replicas"].values()]
    assert sorted(written) == [("decode", 24), ("decode", 24), ("prefill", 12)]
    assert (server["prompt_tokens"], server["output_tokens"]) == (split["tokens"]["input"], 48)
    per_gpu = gpus["output_tokens_per_s_per_decode_gpu"], gpus["output_tokens_per_s_per_gpu"]
    assert (gpus["count"], per_gpu[0] / per_gpu[1]) == (16, pytest.approx(2))
    assert ["little_transferred" in codes(each) for each in (split, unsplit)] == [False, True]
    files = [path for path in cluster.folder("shared-split").rglob("*") if path.is_file()]
    assert not [path for path in files if b"canary-9" in path.read_bytes()]

    assert re.findall(r"called /(\w+)", log("ranks"))[1:] == [
        "flush_cache",
        "start_profile",
        "stop_profile",
    ]
    assert (ranks["gpus"]["count"], len(ranks["server"]["replicas"])) == (16, 2)
    assert env("ranks")["SGLANG_HOST_IP"] != env("ranks", "0-rank-1")["SGLANG_HOST_IP"]
    assert nothing_left(cluster)


def test_one_dead_rank_is_a_dead_replica(cluster):
    shape = "serve.engine=sglang", "serve.gpus=16", "serve.nodes=2", "load.duration=100"
    cluster.submit(*shaped(cluster, "rank", *shape), flags=["--no-wait"])
    cluster.await_load("rank")
    found = cluster.processes("w1", "--node-rank 1") + cluster.processes("w2", "--node-rank 1")
    next(each for each in found if "fake_engine" in "".join(command_of(each).split()[:2])).kill()
    wait_for((cluster.folder("rank") / "report.html").exists)
    summary = tokenstorm.load(cluster.folder("rank")).summary
    assert summary["state"] == "target_died"
    assert "server 0, rank 1" in summary["state_detail"]
    wait_for(lambda: nothing_left(cluster))


def test_a_shape_that_the_cluster_cannot_hold_starts_nothing(cluster):
    shape = "serve.engine=vllm", "serve.gpus=24", "serve.nodes=3", "cluster.wait=1"
    job = cluster.submit(*shaped(cluster, "huge", *shape))
    assert "no room for 1 replica of 8 GPUs on each of 3 nodes" in job.stdout
    assert nothing_left(cluster)


def test_collectors_write_to_shared_storage_and_a_dead_one_loses_only_its_last_seconds(cluster):
    settings = [cluster.url, *STEADY, "load.duration=7", f"output.dir={cluster.output('shared')}"]
    cluster.submit(*settings, flags=["--no-wait"])
    cluster.await_load("shared")
    (collector,) = cluster.processes("w1", "ray::Collector")
    collector.kill()
    killed_at = time.time()
    wait_for((cluster.folder("shared") / "requests.parquet").exists)

    result, served = tokenstorm.load(cluster.folder("shared")), cluster.served("shared")
    assert sorted(shard.name[:9] for shard in cluster.folder("shared").glob("shards/*")) == [
        "node-0000",
        "node-0001",
    ]
    assert cluster.kept_all_before("shared", killed_at)
    assert served["arrived"][served["from"] == "10.77.0.2"].max() < killed_at + 3
    assert result.records["client"].value_counts().max() == 70  # the other node's, whole
    assert result.summary["requests"]["lost"] == 140 - len(result.records) > 0
    (finding,) = [each for each in result.summary["findings"] if each["code"] == "client_lost"]
    assert (result.exit_code, "on w1: the node's collector died" in finding["message"]) == (4, True)


def test_a_large_run_is_reduced_on_the_clients_nodes(cluster):
    program = (
        "from orchestrator.reducer import pool; pool.LEAST_BYTES = 0\n"
        "import runpy; runpy.run_module('orchestrator', run_name='__main__')"
    )
    settings = [
        cluster.url,
        *STEADY,
        "load.requests=20",
        f"output.dir={cluster.output('shared-2')}",
    ]
    words = "python", "-c", program, "run", "cluster.address=auto", *settings
    said = cluster.do("exec", "head", *words, check=False).stdout
    assert "Reducing on 2 nodes, with 2 workers.\n" in said
    assert "its work goes to" not in said
    summary = (file := cluster.folder("shared-2") / "summary.json").read_text()
    file.unlink()
    # Outside a job it joins no cluster. Another machine's BLAS could differ in a fit's last digit.
    cluster.do("exec", "head", "python", "-m", "orchestrator", "report", file.parent, check=False)
    assert file.read_text() == summary


def test_a_killed_driver_stops_the_load_and_report_recovers_the_run(cluster):
    with cluster.driver("orphaned", cluster.url, *STEADY, "load.duration=100") as outer:
        (driver,) = [
            p for p in outer.children(recursive=True) if command_of(p).startswith("python ")
        ]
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
