"""Whether one request was good: it ended well, gave a right answer, and was within every limit.

A client counts by this rule while the run goes on. It leaves our own delay out, so that a slow
client never ends a run early, and it has not yet seen any check of the answer. The reducer applies
the same rule to whole columns (orchestrator/columns/goodness.py), and a property test keeps the two equal.
"""

import numpy as np

from workers.model import pace
from workers.model.record import Record
from workers.model.said import BAD_OUTCOMES


def is_judged(record: Record) -> bool:
    """Whether it counts toward the SLO. A request that got a leaked code is no canary itself."""
    excused = record.warmup or record.status == "cancelled" or record.stale_key
    return not excused and record.canary in (None, "leaked")


def is_answered(record: Record) -> bool:
    return record.status == "ok" and record.answer not in ("empty", "filtered")


def is_good(record: Record, limits_ms: dict[str, float], tpots_ms: list[float]) -> bool:
    """`tpots_ms` are the record's, from `pace.tpots_ms`."""
    if not is_answered(record) or (record.sample_check or record.check) in BAD_OUTCOMES:
        return False
    own_lag_ns = (record.started_ns or 0) - record.ready_ns + record.connect_lag_ns
    first_ns, last_ns = record.first_token_ns, record.last_token_ns
    offsets_ns = np.frombuffer(record.chunk_offset_ns or b"", np.int64)
    if record.merged_chunk and first_ns is not None and last_ns is not None:
        late, slack_ns = np.array(record.merged_chunk), np.array(record.merged_slack_ns)
        first_ns -= int(slack_ns[late == 0].sum())
        last_ns -= int(slack_ns[late == len(offsets_ns) - 1].sum())
        if "tpot_ms" in limits_ms or "max_itl_ms" in limits_ms:
            bounds = np.array([0]), np.array([len(offsets_ns) - 1])
            offsets_ns = pace.respaced_ns(offsets_ns, late, slack_ns, *bounds)
            tpots_ms = pace.tpots_ms(record, offsets_ns)
    took_ms = {
        "ttft_ms": ((first_ns or record.end_ns) - record.due_ns - own_lag_ns) / 1e6,
        "e2e_ms": ((last_ns or record.end_ns) - record.due_ns - own_lag_ns) / 1e6,
        "tpot_ms": max(tpots_ms, default=0),
        "max_itl_ms": pace.longest_gap_ms(record, offsets_ns) if "max_itl_ms" in limits_ms else 0,
    }
    return all(took_ms[name] <= limit_ms for name, limit_ms in limits_ms.items())
