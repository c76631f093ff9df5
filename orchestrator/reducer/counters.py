"""The servers' counters: whose each is, and by how much it rose."""

import numpy as np
import pandas as pd

from orchestrator.reducer.analysis import Analysis
from orchestrator.store.manifest import ServerEntry

_MOST_RESTARTS = 2  # of one server in one run, unless its events cause more


def mixed_sources(run: Analysis, telemetry: pd.DataFrame) -> list[str]:
    """A restart is rare, and takes a counter back to near 0. Other falls are another server's count."""
    ours = run.requests.total(lambda r: r.input_tokens) + run.requests.total(
        lambda r: r.output_tokens
    )
    counters = telemetry[telemetry["metric"].isin(("prompt_tokens", "output_tokens"))]
    mixed = set()
    for (source, _), rows in counters.sort_values("time_ns").groupby(["source", "metric"]):
        values = rows["value"].to_numpy()
        falls = np.flatnonzero(np.diff(values) < 0)
        from_0 = values[falls + 1] <= np.minimum(values[falls] / 2, ours)
        if len(falls) > max(_MOST_RESTARTS, len(run.manifest.events)) or not from_0.all():
            mixed.add(str(source))
    return sorted(mixed)


def with_added_replicas_from_0(run: Analysis, telemetry: pd.DataFrame) -> pd.DataFrame:
    """A replica that an event added may have served requests before its first scrape."""
    added_ns = [event.at_ns for event in run.manifest.events if event.action == "add"]
    if not added_ns:
        return telemetry
    firsts = telemetry.groupby(["source", "metric"], as_index=False)["time_ns"].min()
    new = firsts[firsts.groupby("source")["time_ns"].transform("min") >= min(added_ns)]
    return pd.concat(
        [telemetry, new.assign(time_ns=new["time_ns"] - 1, value=0.0)], ignore_index=True
    )


def with_new_counters_from_0(telemetry: pd.DataFrame) -> pd.DataFrame:
    """SGLang has a counter only from its first event, so one that a good scrape lacked was 0."""
    firsts = telemetry.groupby(["source", "metric"], as_index=False)["time_ns"].min()
    scraped_ns = firsts.groupby("source")["time_ns"].transform("min")
    new = firsts.assign(time_ns=scraped_ns, value=0.0)[firsts["time_ns"] > scraped_ns]
    return pd.concat([telemetry, new], ignore_index=True) if len(new) else telemetry


def server_of(run: Analysis, source: str) -> ServerEntry | None:
    for server in run.manifest.servers:
        if any(source.startswith(f"{each.url}/") for each in (server, *server.ranks)):
            return server
    return None


def role_of(run: Analysis, source: str) -> str | None:
    return server.role if (server := server_of(run, source)) else None


def increase(telemetry: pd.DataFrame, metric: str) -> float | None:
    rows = telemetry[telemetry["metric"] == metric].sort_values("time_ns")
    steps = rows.groupby("source")["value"].diff()
    if steps.isna().all():
        return None
    return float(steps.mask(steps < 0, rows["value"]).sum())  # a restart begins again from 0
