"""A bench for sweeps and searches, on which a simulated server stands in for Ray and the real one."""

import zlib

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from orchestrator.columns.digest import Setting, digest
from orchestrator.columns.goodness import worst_ratio_to_limit
from orchestrator.columns.rows import Labels, Rows
from orchestrator.reducer.reduce import analyse, reduce_run
from orchestrator.reducer.summarise import summarise
from orchestrator.reports.series import publish_series
from orchestrator.scenario.secrets import masked
from orchestrator.store.manifest import MANIFEST
from orchestrator.store.sources import write_requests
from orchestrator.study.series import Runner
from tests.support.folders import START_NS, manifest_of, record
from tests.support.queues import arrivals_s
from tests.support.servers import slots
from workers.client.counters import Counters
from workers.model.assignment import USUAL_DRAIN_S
from workers.model.record import SCHEMA, SHARD_HEADER, encode, to_batch

_ROUND_S = 0.75


def queue_bench(count, first_s, service_s, ran=None):
    """It serves `count / service_s` requests a second."""
    return bench_for(slots(count, first_s, service_s), ran)


def bench_for(answer, ran=None, *, files=True):
    """`ran` collects each point's scenario and the seconds for which it sent."""

    def run(scenario, folder, stop_rule):
        load, seed = scenario.load, scenario.seed
        count = load.requests or 20 + round(2 * load.rate * load.duration)
        due_s = np.arange(count) / load.rate
        if load.arrivals != "constant":
            due_s = arrivals_s(seed, load.rate, count, load.burstiness or 1)
        due_s = due_s[due_s < (load.duration or np.inf)]
        times = due_s, *answer(due_s, seed)
        halt_s, why = _halt(scenario, stop_rule, *times)
        drain_s = USUAL_DRAIN_S if load.drain is None else load.drain
        batch = _batch(halt_s if why else (load.duration or np.inf) + drain_s, *times)
        manifest = manifest_of([], scenario=masked(scenario), gpus=scenario.telemetry.gpus)
        manifest = replace(
            manifest, stop_ns=load.duration and START_NS + round(load.duration * 1e9)
        )
        if why:
            manifest = replace(manifest, state=why.state, state_detail=why.detail)
            halted_ns = START_NS + round(halt_s * 1e9)
            manifest = replace(manifest, stop_reason=why.stop_reason, halted_ns=halted_ns)
        if ran is not None:
            ran.append((scenario, min(halt_s, load.duration or np.inf)))
        if not files:
            return summarise(analyse(manifest, [pa.Table.from_batches([batch])]))
        folder.write("shards/0.arrow", data := SHARD_HEADER + encode(batch))
        manifest.shards["0.arrow"] = zlib.crc32(data)
        folder.write_json(MANIFEST, manifest)
        write_requests(folder, manifest)
        return reduce_run(folder)[1]

    return Runner(run, lambda _: 1, lambda _: None, publish_series)


def _halt(scenario, stop_rule, due_s, first_s, end_s, tokens):
    """When the stop rule ends the point, and why, given the counts that a driver would have."""
    good = _good(scenario.slo.limits, _batch(np.inf, due_s, first_s, end_s, tokens))
    first_s, end_s = np.fmax(first_s, due_s), np.fmax(end_s, due_s)
    rounds_s = np.arange(_ROUND_S, end_s.max(initial=0) if stop_rule else 0, _ROUND_S)
    counts = (np.sort(at).searchsorted(rounds_s) for at in (due_s, first_s, end_s, end_s[~good]))
    for at_s, started, answered, ended, missed in zip(rounds_s, *counts, strict=True):
        counters = Counters(
            planned=started, started=started, waiting=started - answered, ended=ended, missed=missed
        )
        if why := stop_rule(at_s, counters):
            return at_s, why
    return np.inf, None


def _good(limits, batch):
    setting = Setting(START_NS, (0, np.inf), False, Labels())
    columns = digest(pa.Table.from_batches([batch]), setting).requests
    return worst_ratio_to_limit(Rows(columns.__getitem__, setting.labels, False), limits) <= 1


def _batch(over_s, due_s, first_s, end_s, tokens):
    """Each answer has two chunks, its first and its last."""
    due_s, first_s, end_s, tokens = (
        each[due_s < over_s] for each in (due_s, first_s, end_s, tokens)
    )
    refused, began, ok = np.isnan(end_s), first_s <= over_s, end_s <= over_s
    end_s = np.where(refused, due_s + 0.001, np.fmin(end_s, over_s))

    def ns(times_s, known=None):
        values = START_NS + (np.nan_to_num(times_s) * 1e9).astype(np.int64)
        return pa.array(values, mask=None if known is None else ~known)

    offsets_s = np.column_stack([first_s - due_s, end_s - due_s])[np.column_stack([began, ok])]
    bounds = np.r_[0, (began * 1 + ok).cumsum()].astype(np.int32)
    columns = dict.fromkeys(("due_ns", "ready_ns", "started_ns", "sent_ns"), ns(due_s)) | {
        "request_index": np.arange(len(due_s)),
        "request_id": [f"r-{index}" for index in range(len(due_s))],
        "status": np.where(ok, "ok", np.where(refused, "http_error", "unfinished")).tolist(),
        "http_status": np.where(refused, 429, 200),
        "first_token_ns": ns(first_s, began),
        "last_token_ns": ns(np.where(ok, end_s, first_s), began),
        "end_ns": ns(end_s),
        "output_tokens": np.where(ok, tokens, began),
        "chunk_offset_ns": pa.ListArray.from_arrays(bounds, (offsets_s * 1e9).astype(np.int64)),
    }
    usual = to_batch([record([1, 2])]).take(np.zeros(len(due_s), int))
    return pa.record_batch([columns.get(name, usual[name]) for name in SCHEMA.names], schema=SCHEMA)
