"""Run folders made by hand, so that the right figures are known."""

from array import array

from orchestrator.reports.publish import publish
from orchestrator.run.manifest import MANIFEST, ClientEntry, DatasetEntry, Manifest
from orchestrator.scenario.read import build, read_settings
from orchestrator.scenario.secrets import masked
from orchestrator.storage import Folder
from workers.records import SHARD_HEADER, Record, encode, to_batch

START_NS = 1_800_000_000 * 10**9


def ns(ms):
    return round(ms * 1e6)


def record(chunks_ms, due_ms=0, lag_ms=0, wait_ms=0, end_ms=None, **fields):
    """A request whose chunks came `chunks_ms` after it was sent."""
    due_ns = START_NS + ns(due_ms)
    sent_ns = due_ns + ns(wait_ms) + ns(lag_ms)
    offsets = array("q", map(ns, chunks_ms))
    times = {"started_ns": sent_ns, "sent_ns": sent_ns, "chunk_offset_ns": offsets}
    times["end_ns"] = sent_ns + (ns(end_ms) if end_ms else offsets[-1])
    if offsets:
        times |= {"first_token_ns": sent_ns + offsets[0], "last_token_ns": sent_ns + offsets[-1]}
        times |= {"input_tokens": 10, "output_tokens": len(offsets), "token_count_source": "server"}
    known = {"request_id": "r", "request_index": 0, "client": 0, "warmup": False, "status": "ok"}
    return Record(due_ns=due_ns, ready_ns=due_ns + ns(wait_ms), **known | times | fields)


def write_run(path, records, /, *overrides, per_shard=10**9, **manifest):
    folder = Folder.at(str(path))
    clients = 1 + max((each.client for each in records), default=0)
    for index, each in enumerate(records):
        each.request_index, each.request_id = index, f"r-{index}"
    for client in range(clients):
        own = [each for each in records if each.client == client]
        for at in range(0, len(own), per_shard):
            message = encode(to_batch(own[at : at + per_shard]))
            folder.write(f"shards/client-{client}-{at}.arrow", SHARD_HEADER + message)
    defaults = {
        "run_id": "r",
        "state": "complete",
        "scenario": masked(build(read_settings(None, overrides))),
        "start_ns": START_NS,
        "datasets": [DatasetEntry(None, "file", "m", 1, False, None)],
        "clients": [ClientEntry(client, "node", 1) for client in range(clients)],
    }
    folder.write_json(MANIFEST, Manifest(**defaults | manifest))
    return folder


def summary_of(path, records, /, *overrides, **manifest):
    return publish(write_run(path, records, *overrides, **manifest))


def warned(summary, words):
    return any(words in warning for warning in summary["validity"]["warnings"])
