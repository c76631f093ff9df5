"""A row for each request with its latencies, by the same definitions as the summary's figures."""

import pandas as pd

from orchestrator.columns.digest import digest
from orchestrator.columns.rows import Metric, Rows
from orchestrator.reducer.reduce import setting_of
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest
from orchestrator.store.sources import read_requests
from orchestrator.store.upgrade import upgraded_records

_LATENCIES: tuple[Metric, ...] = (
    "ttft",
    "tpot",
    "e2e",
    "max_itl",
    "ttft_from_due",
    "e2e_from_due",
    "send_lag",
)
_FIRST = ["request_id", "status", "warmup"]
_LAST = [
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "conversation",
    "turn",
    "dataset",
    "stage",
    "url",
    "canary",
    "check",
    "chain",
    "error",
]


def request_table(folder: Folder) -> pd.DataFrame:
    setting, records = setting_of(read_manifest(folder)), upgraded_records(read_requests(folder))
    rows = Rows(digest(records, setting).requests.__getitem__, setting.labels, setting.closed_loop)
    times = {"due_s": rows.due_s} | {f"{name}_ms": rows[name] for name in _LATENCIES}
    own = records.select(["request_index", *_FIRST, *_LAST]).to_pandas().set_index("request_index")
    table = own.join(pd.DataFrame(times, index=rows.request_index))
    return table[[*_FIRST, *times, *_LAST]]  # type: ignore[no-any-return]
