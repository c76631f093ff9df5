"""Made-up runs with chosen faults. With none, 400 requests come in 10 s and take 160 ms each."""

import numpy as np

from orchestrator.store.manifest import CanaryCounts, ClientEntry
from tests.support.folders import START_NS, record
from tests.support.queues import slotted
from workers.model.assignment import Stage

SECONDS = 10
SLO = "slo={ttft_ms: 500, attainment: 0.9}"


def made_up(
    *,
    count=400,
    ttft_ms=100,
    refused=0.0,
    failed=0.0,
    empty=0.0,
    filtered=0.0,
    slow=0.0,
    hung=0.0,
    late=0.0,
    lag_ms=0,
    canaries=None,
    overloaded=False,
    staged=False,
    tenants=False,
    lost=False,
    ending="complete",
    seed=0,
):
    """Records, and the fields of their manifest. The floats are shares of the requests.

    `canaries` is the share of them that are wrong. With `tenants`, only the dataset `rare` is slow.
    """
    rng, due_s = np.random.default_rng(seed), np.arange(count) * SECONDS / max(1, count)
    waits_s = (
        slotted(due_s, 1, 1.5 * SECONDS / count) - due_s if overloaded and count else 0 * due_s
    )
    shares = {"refused": refused, "failed": failed, "empty": empty, "filtered": filtered}
    shares |= {"slow": slow, "hung": hung}
    # Multiples of the golden ratio spread each fate evenly over the run.
    places = np.cumsum(list(shares.values())).searchsorted((np.arange(count) + 1) * 0.618034 % 1)
    records = []
    for n, (due, wait, place) in enumerate(zip(due_s, waits_s, places, strict=True)):
        fate = [*shares, "good"][place]
        first_ms = ttft_ms * rng.uniform(0.99, 1.01) + 1000 * wait + 900 * (fate == "slow")
        chunks_ms = first_ms + 20 * np.arange(4)
        fields = {
            "good": {},
            "slow": {},
            "refused": {"end_ms": 1, "status": "http_error", "http_status": 429, "error": "busy"},
            "failed": {"end_ms": 1, "status": "http_error", "http_status": 500, "error": "broken"},
            "empty": {"end_ms": 5, "input_tokens": 10, "output_tokens": 0, "finish_reason": "stop"},
            "filtered": {"finish_reason": "content_filter"},
            "hung": {"end_ms": 1000 * (2 * SECONDS - due), "status": "unfinished"},
        }[fate] | {"client": n % 2, "planned_output_tokens": 4}
        if canaries is not None and fate == "good" and n % 10 == 3:
            fields["canary"] = "wrong" if rng.random() < canaries else "right"
        if tenants:
            fields["dataset"] = "rare" if fate == "slow" or n % 10 == 0 else "common"
        if staged:
            fields["stage"] = 1 + int(due >= SECONDS / 2)
        chunks_ms = [] if "end_ms" in fields else chunks_ms[: 2 if fate == "filtered" else 4]
        records.append(record(chunks_ms, 1000 * due, lag_ms * (rng.random() < late), **fields))

    manifest = {"state": ending, "stop_ns": START_NS + SECONDS * 10**9}
    manifest["clients"] = [
        ClientEntry(0, "a", 1),
        ClientEntry(1, "b", 1, lost="killed" * lost or None),
    ]
    if ending in ("clearly_failed", "out_of_time"):
        manifest |= {"state": "cut_short", "stop_reason": ending}
    if ending not in ("complete", "running", "interrupted"):
        manifest["state_detail"] = "some words"
    if canaries is not None:
        manifest["idle_canaries"] = CanaryCounts(before=30)
    if staged:
        rate, half_s = count / SECONDS, SECONDS / 2
        stages = [Stage(0, half_s, rate, rate, 1), Stage(half_s, SECONDS, rate, rate, 2)]
        manifest |= {"stages": stages, "steady": False}
    return records, manifest
