"""An empty or filtered answer has the status "ok", and is not a good request."""

from itertools import compress

import pytest

from tests.support.folders import START_NS, judged, ns, record
from tests.support.rows import rows_of


@pytest.mark.parametrize("answer", ["empty", "filtered"])
def test_a_quick_non_answer_is_a_miss_and_no_latency(answer):
    records = [record([400, 420, 440], due_ms=50 * n) for n in range(100)]
    records += [record([5, 6], due_ms=20 * n, answer=answer) for n in range(300)]
    summary = judged(records, "slo.ttft_ms=500")
    assert (summary.slo.attainment, summary.exit_code, summary.requests.ok) == (0.25, 3, 400)
    medians = [summary.latency_ms.figure(name, "p50") for name in ("ttft", "e2e", "tpot", "itl")]
    assert medians == [400, 440, 20, 20]


def test_records_with_no_answer_column_are_judged_by_their_other_columns():
    whole = {"chunks_ms": [], "end_ms": 5, "last_token_ns": START_NS + ns(5)}
    cases = [
        ("answered", record([5], finish_reason="stop")),
        ("answered", record([5], finish_reason="tool_calls")),
        ("answered", record(**whole, output_tokens=9, finish_reason="length")),
        ("answered", record(**whole, output_tokens=0)),  # an embedding
        ("empty", record(**whole, output_tokens=0, finish_reason="stop")),
        ("empty", record([], end_ms=5, output_tokens=9, finish_reason="length")),
        ("empty", record([], end_ms=5)),
        ("filtered", record([5], finish_reason="content_filter")),
        ("filtered", record([], end_ms=5, output_tokens=0, finish_reason="SAFETY")),
        (None, record([5], status="truncated", finish_reason="content_filter")),
        (None, record([], end_ms=5, status="timeout")),
    ]
    rows, names = rows_of([each for _, each in cases])[0], ("answered", "empty", "filtered")
    masks = zip(rows.answered, rows.empty, rows.filtered, strict=True)
    assert [list(compress(names, each)) for each in masks] == [[n] if n else [] for n, _ in cases]
