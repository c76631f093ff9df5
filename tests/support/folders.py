"""Run folders made by hand, so that the right figures are known."""

import zlib
from array import array
from functools import cache

import msgspec
import pyarrow as pa

from orchestrator.reducer.reduce import analyse
from orchestrator.reducer.summarise import summarise
from orchestrator.reports.publish import publish
from orchestrator.scenario.read import build, read_settings
from orchestrator.scenario.secrets import masked
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, ClientEntry, DatasetEntry, Manifest
from workers.model.record import SHARD_HEADER, Record, encode, to_batch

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


def manifest_of(records, /, *overrides, **given):
    for index, each in enumerate(records):
        each.request_index, each.request_id = index, f"r-{index}"
    clients = 1 + max((each.client for each in records), default=0)
    defaults = {
        "run_id": "r",
        "state": "complete",
        "scenario": _scenario(overrides),
        "start_ns": START_NS,
        "datasets": [DatasetEntry(None, "file", "m", 1, False, None)],
        "clients": [ClientEntry(client, "node", 1) for client in range(clients)],
    }
    return Manifest(**defaults | given)


@cache
def _scenario(overrides):
    return masked(build(read_settings(None, overrides)))


def write_run(path, records, /, *overrides, per_shard=10**9, **given):
    folder, manifest = Folder.at(str(path)), manifest_of(records, *overrides, **given)
    for client in {each.client for each in records}:
        own = [each for each in records if each.client == client]
        for at in range(0, len(own), per_shard):
            data = SHARD_HEADER + encode(to_batch(own[at : at + per_shard]))
            folder.write(f"shards/client-{client}-{at}.arrow", data)
            manifest.shards[f"client-{client}-{at}.arrow"] = zlib.crc32(data)
    folder.write_json(MANIFEST, manifest)
    return folder


def analysis_of(records, /, *overrides, **given):
    """With no folder, for tests that need many runs."""
    manifest = manifest_of(records, *overrides, **given)
    return analyse(manifest, [pa.Table.from_batches([to_batch(records)])])


def judged(records, /, *overrides, **given):
    return summarise(analysis_of(records, *overrides, **given))


def as_json(summary):
    return msgspec.json.decode(msgspec.json.encode(summary))


def codes(summary):
    return {finding["code"] for finding in as_json(summary)["findings"]}


def summary_of(path, records, /, *overrides, **manifest):
    return publish(write_run(path, records, *overrides, **manifest))


def warned(summary, words):
    return any(words in warning for warning in as_json(summary)["validity"]["warnings"])
