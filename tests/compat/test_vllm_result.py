"""The figures of `bench-serve`, from records made by hand."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from orchestrator.compat import vllm_flags
from orchestrator.compat.vllm_result import Wanted, _peak_tokens_per_s, result_of, result_text
from orchestrator.reducer.summarise import summarise
from tests.support.folders import START_NS, analysis_of, ns, record
from workers.model.record import to_batch


def result(records, line="", counters=None):
    """The saved file, and the printed text with single spaces. `counters` rose by those amounts."""
    flags, run = vllm_flags.parse(line.split())[0], analysis_of(records)
    if counters:
        rows = [(START_NS + at, "s", k, at * n) for k, n in counters.items() for at in (0, 1)]
        run.telemetry = pd.DataFrame(rows, columns=["time_ns", "source", "metric", "value"])
    table = to_batch(records).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    found = result_of(flags, Wanted(flags), table, summarise(run), "m")
    return json.loads(json.dumps(found)), " ".join(result_text(found, Wanted(flags)).split())


def test_a_chunk_counts_for_its_requests_tokens_a_chunk():
    offsets_ms = [[100, 200, 1100], [300], [400], []]
    records = pd.DataFrame(
        {
            "sent_ns": 0,
            "chunk_offset_ns": [np.array(each, np.int64) * 10**6 for each in offsets_ms],
            "output_tokens": pd.array([12, 2, None, 50], "Int64"),
        }
    )
    assert _peak_tokens_per_s(records, 0) == 4 + 4 + 2 + 1
    assert _peak_tokens_per_s(records[:0], 0) == 0


def test_a_servers_own_times_are_listed_in_seconds():
    records = [record([90], server_queue_ns=ns(12.5), server_prefill_ns=ns(70)), record([90])]
    saved = result(records, "--save-detailed")[0]
    assert (saved["server_queue_times"], saved["server_ttfts"]) == ([0.0125, None], [0.07, None])


def test_what_a_run_does_not_have_is_left_out():
    saved, text = result([record([90])], "--save-detailed")
    assert [key for key in saved if key.startswith(("server_", "spec_")) or "sequence" in key] == []
    assert "Speculative" not in text


def test_acceptance_is_in_percent():
    counters = {"drafts": 2, "drafted_tokens": 8, "accepted_tokens": 3}
    saved, text = result([record([90])], counters=counters)
    assert [saved[f"spec_decode_acceptance_{name}"] for name in ("rate", "length")] == [37.5, 2.5]
    assert "Acceptance rate (%): 37.50 Acceptance length: 2.50" in text


@pytest.mark.parametrize("backend", ["openai-embeddings", "vllm-rerank"])
def test_the_inputs_of_successful_requests_are_counted(backend):
    records = [record([500], inputs=4), record([], end_ms=100, inputs=3, status="http_error")]
    saved, text = result(records, f"--backend {backend}")
    assert (saved["total_input_sequences"], saved["input_sequence_throughput"]) == (4, 8)
    assert "Input throughput (inputs/s): 8.00" in text


def test_the_real_time_factor_of_a_transcription_is_unknown_and_not_0():
    assert result([record([90])], "--backend openai-audio")[0]["rtfx"] is None
