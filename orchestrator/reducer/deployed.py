"""Whether the servers that we started did what their layout says."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.console import first_of
from orchestrator.findings import Finding
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.counters import increase, role_of, server_of
from orchestrator.scenario.tenants import have_one_engine

_SIGNS_OF_WORK = ("prompt_tokens", "uncached_prompt_tokens", "output_tokens")


def deployment_findings(run: Analysis, telemetry: pd.DataFrame) -> Iterator[Finding]:
    served, servers = run.requests.count(lambda r: r.where("status", "ok")), run.manifest.servers
    servers = servers[: len(run.scenario.serve.roles)]
    if not served or len(servers) < 2 or not have_one_engine(run.scenario):
        return
    owners = {source: server_of(run, source) for source in telemetry["source"].unique()}
    idle = []
    for number, server in enumerate(servers):
        own = telemetry[telemetry["source"].isin([s for s in owners if owners[s] is server])]
        counts = [increase(own, name) for name in _SIGNS_OF_WORK]
        idle += [number] * (0 in counts and not any(counts))
    if idle and served >= len(servers):
        yield Finding(
            "replica_idle",
            f"Replica {first_of(idle, 8)} of {len(servers)} served nothing, and the figures per GPU "
            "count its GPUs all the same.",
            "Check the router's policy and its log, or send more sessions at once.",
            figures=("gpus", "throughput"),
        )
    if not run.scenario.serve.split or run.scenario.serve.engine == "sglang":
        return  # SGLang's decode pool cannot read a prompt, so an answer proves a transfer
    decoding = telemetry[telemetry["source"].map(lambda source: role_of(run, source)) == "decode"]
    received, computed = (
        increase(decoding, f"{n}_tokens") for n in ("received", "computed_prompt")
    )
    if received is None and computed is None:
        message = "The decode pool's metrics do not say whether it received any KV cache."
        yield Finding("transfer_unchecked", message, figures=("server",))
    elif (computed or 0) > (received or 0):
        yield Finding(
            "little_transferred",
            f"The decode pool received the KV cache of {received or 0:,.0f} prompt tokens, and read "
            f"{computed:,.0f} again itself. So these figures are not those of a split deployment.",
            "Check --kv-transfer-config on both pools, and look for transfer errors in their logs.",
            figures=("latency_ms", "throughput", "gpus"),
        )
