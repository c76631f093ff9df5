"""Runs on a twin, and the gate's part in them. The simulator in virtual time stands for the server."""

import json
import shlex
import socket

import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

import tokenstorm
from orchestrator.reports.publish import publish
from orchestrator.scenario.schema import TwinKeys
from orchestrator.store.manifest import MANIFEST, read_manifest
from orchestrator.store.twin import Bound
from orchestrator.twin.gains import Asking
from orchestrator.twin.replay import replay
from orchestrator.twin.traffic import Traffic
from tests.support.folders import codes
from tests.support.twins import exact_twin, saved
from tests.support.virtual import engine

FLAGS = {"max_batch": 8, "step_ms": 20}
TRAFFIC = "dataset={input_tokens: 100, output_tokens: 20}", "load.requests=120"


@pytest.fixture(autouse=True)
def no_socket(monkeypatch):
    monkeypatch.setattr(
        socket.socket, "__init__", lambda *_, **__: pytest.fail("it opened a socket")
    )


@pytest.fixture
def predict(tmp_path):
    def predict(*keys, twin=None, name="predicted"):
        path = saved(twin or exact_twin(**FLAGS), tmp_path / "twin")
        return tokenstorm.run(path, *TRAFFIC, *keys, f"output.dir={tmp_path / name}")

    return predict


def test_a_prediction_is_marked_everywhere_and_has_intervals(predict, tmp_path):
    result = predict("load.rate=8", "slo.ttft_ms=2000")
    summary, folder = result.summary, tmp_path / "predicted"
    assert (summary["predicted"], summary["simulated"]) == (True, False)
    assert result.text.strip().startswith("PREDICTED")
    assert "PREDICTED" in (folder / "report.html").read_text()
    assert json.loads((folder / "manifest.json").read_text())["predicted"]
    assert pq.read_schema(folder / "requests.parquet").metadata[b"predicted"] == b"true"
    for metric in ("ttft", "tpot", "itl", "e2e"):
        for column, (low, high) in summary["prediction"]["latency_ms"][metric].items():
            assert low * 1.04 < summary["latency_ms"][metric][column] < high / 1.04
    assert (
        summary["intervals_ms"]["tpot"]["p50"] == summary["prediction"]["latency_ms"]["tpot"]["p50"]
    )
    words = shlex.split(summary["prediction"]["confirm"]["command"])
    assert {"target.url=http://calibrated:8000", "load.rate=8"} < set(words)
    assert not any(word.startswith("twin") for word in words)
    with pytest.raises(tokenstorm.InputError, match="it is a prediction"):
        tokenstorm.accept(result)


def test_compare_shows_the_error_and_never_a_regression(predict, run_virtual):
    predicted = predict("load.rate=8")
    for step_ms, verdict, code in ((20.4, "confirmed", 0), (30, "not_confirmed", 4)):
        real = run_virtual(None, engine(**FLAGS | {"step_ms": step_ms}), *TRAFFIC, "load.rate=8")
        for both in (predicted, real), (real, predicted):
            compared = tokenstorm.compare(*both)
            assert (compared.summary["verdict"], compared.exit_code) == (verdict, code)
        error = compared.table.set_index("measure")["error"]["tpot.p50"]
        assert error == pytest.approx(20 / step_ms - 1, abs=0.02)
    assert (
        "workloads differ"
        in tokenstorm.compare(predicted, run_virtual(None, "load.requests=9")).text
    )


def test_a_prediction_is_no_baseline_for_a_measurement(predict, run_virtual, tmp_path):
    predict("load.rate=8", name="nights/1")
    real = run_virtual(None, engine(**FLAGS), *TRAFFIC, "load.rate=8")
    real._folder.write_json(
        MANIFEST, replace(manifest := read_manifest(real._folder), start_ns=2**62)
    )
    assert not manifest.predicted
    compared = tokenstorm.compare(tmp_path / "nights", real)
    assert (compared.exit_code, compared.summary["baselines"]) == (4, [])


def test_where_the_twins_error_decides_the_slo_it_is_inconclusive(predict):
    folder = predict("load.concurrency=1", "load.requests=40", "slo.attainment=0.9")._folder
    scenario = read_manifest(folder).scenario
    results = []
    for scenario.slo.tpot_ms in (19, 20.3, 22):
        slo = publish(folder, scenario.slo).slo
        results.append((slo.result, slo.reason))
    assert results == [("fail", None), ("inconclusive", "twin_error"), ("pass", None)]


def test_a_question_beyond_the_probes_says_so_and_has_a_wider_interval(predict):
    keys = "load.concurrency=32", "load.requests=200"
    within, beyond = predict(*keys), predict(*keys, "twin.max_streams=32", name="beyond")
    errors = [each.summary["prediction"]["speed_error"] for each in (within, beyond)]
    assert errors == pytest.approx([0.04, 0.28], abs=0.01)
    assert ["beyond_probes" in codes(each.summary) for each in (within, beyond)] == [False, True]


def test_a_limit_that_was_never_reached_widens_the_hopeful_end(predict):
    twin = exact_twin(**FLAGS)
    twin = replace(twin, model=replace(twin.model, max_streams=Bound(8, reached=False)))
    summary = predict("load.concurrency=32", "load.requests=300", twin=twin).summary
    low, high = summary["prediction"]["throughput"]["requests_per_s"]
    assert high > 2 * summary["throughput"]["requests_per_s"] > 2 * low
    assert "never reached the server's limit on the batch" in str(summary["findings"])


def test_the_hopeful_end_is_rid_of_a_kv_bound_however_small(predict):
    twin, keys = (
        exact_twin(**FLAGS | {"max_batch": 32}),
        ("load.concurrency=32", "load.requests=800"),
    )
    true = predict(*keys, twin=twin).summary["throughput"]["requests_per_s"]
    twin = replace(twin, model=replace(twin.model, kv_tokens=Bound(400, reached=False)))
    summary = predict(*keys, twin=twin, name="bounded").summary
    low, high = summary["prediction"]["throughput"]["requests_per_s"]
    assert 4 * low < true < high


@pytest.mark.parametrize(
    ("scheduling", "prompt", "output", "true_kv"),
    [("mixed", 820, 8, 3280), ("prefill_first", 200, 600, 2850)],
)
def test_at_the_brim_of_the_kv_cache_the_slow_end_has_less_room(
    scheduling, prompt, output, true_kv
):
    """The twin's cache holds four of these requests, and the server's does not."""
    flags, traffic = FLAGS | {"scheduling": scheduling}, Traffic.of(0, [prompt] * 40, output)
    twin, server = (exact_twin(**flags, kv_tokens=kv) for kv in (3400, true_kv))
    own, _, slow = Asking(twin, TwinKeys(), traffic).ends(gaps=False)
    real = replay(traffic, server.model.settings())
    assert 1.05 * own.last_s.max() < real.last_s.max() < slow.last_s.max()


def test_beside_a_real_run_it_says_what_each_remedy_gains(run_virtual):
    keys = *TRAFFIC, "load.rate=22", "slo.ttft_ms=200"
    folder = run_virtual(None, engine(**FLAGS), *keys)._folder

    def diagnosed(twin):
        folder.write_json(MANIFEST, replace(read_manifest(folder), twin=twin))
        return publish(folder)

    summary = diagnosed(exact_twin(**FLAGS))
    cause = summary.diagnosis.causes[0]
    raised = run_virtual(None, engine(**FLAGS | {"max_batch": 16}), *keys).summary
    gain = cause.gains[0].figures["ttft_p99_ms"]
    assert (summary.predicted, cause.code) == (False, "batch_full")
    assert [each.change for each in cause.gains] == ["a batch limit of 16", "2 replicas"]
    assert gain.then == pytest.approx(raised["latency_ms"]["ttft"]["p99"], rel=0.02)
    summary = diagnosed(exact_twin(**FLAGS | {"max_batch": 64}))
    assert (summary.diagnosis.causes[0].gains, "twin_disagrees" in codes(summary)) == ([], True)


def test_a_twin_knows_a_full_kv_cache_from_a_full_batch_though_all_lengths_are_alike(predict):
    keys = "load.rate=30", "slo.ttft_ms=200"
    for kv_tokens, code in ((650, "kv_full"), (1050, "batch_full")):
        causes = predict(*keys, f"twin.kv_tokens={kv_tokens}", name=code).summary["diagnosis"][
            "causes"
        ]
        assert (causes[0]["code"], causes[0]["rival"]) == (code, None)


def test_a_replica_can_be_lost_on_the_way(predict):
    event = "events=[{at: 3, action: kill, replica: 1}]"
    summary = predict("load.rate=12", "twin.replicas=2", event).summary
    assert 0 < summary["events"][0]["failed"] == summary["requests"]["truncated"] <= 8


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        (["twin.path=nowhere"], "has no twin.json"),
        (["target.model=other"], "says nothing of other"),
        (["target.api=embeddings"], "no use for target.api"),
        (["dataset.images.count=1"], "no use for dataset.images"),
        (["search.demand=[1, 2]"], "needs search.over=replicas"),
        (["twin.path=null", "twin.replicas=2"], "twin.path is missing"),
    ],
)
def test_what_a_twin_cannot_know_is_refused(predict, keys, told):
    with pytest.raises(tokenstorm.InputError, match=told):
        predict(*keys)


def test_an_unfit_twin_and_rows_with_no_length_predict_nothing(predict, tmp_path):
    with pytest.raises(tokenstorm.InputError, match=r"predicts nothing\. It is a pool"):
        predict(twin=replace(exact_twin(), problems=["It is a pool."]))
    with pytest.raises(tokenstorm.InputError, match="no length for the answer"):
        tokenstorm.run(saved(exact_twin(), tmp_path), f"output.dir={tmp_path}/r", prompts=["Why?"])
