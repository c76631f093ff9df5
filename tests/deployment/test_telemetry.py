"""The servers' metrics, GPU readings and exported spans."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from orchestrator.deployment.metrics import read_metrics
from tests.support.folders import codes, warned
from tests.support.programs import FIXTURES, free_port
from tests.support.server import DONE, token, usage
from workers.serving.gpus import Gpus, Memory


def metrics(text):
    return {name: value for _, name, value in read_metrics(text)}


def test_recorded_metrics():
    vllm, llama = (
        metrics((FIXTURES / f"captures/{name}-metrics.http").read_text())
        for name in ("vllm", "llamacpp")
    )
    assert vllm.keys() == {
        "received_tokens",
        "computed_prompt_tokens",
        "running",
        "waiting",
        "kv_cache_use",
        "prompt_tokens",
        "output_tokens",
        "cache_hit_tokens",
        "cache_query_tokens",
        "preemptions",
    }
    assert llama.keys() == {"running", "waiting", "uncached_prompt_tokens", "output_tokens"}


def test_engines_add_up_and_shares_do_not():
    text = 'sglang:num_running_reqs{dp="0"} 3\nsglang:num_running_reqs{dp="1",m="a b}"} 4e0 17\n'
    text += (
        'sglang:token_usage{dp="0"} 0.25\nsglang:token_usage{dp="1"} 0.75\n'
        "tgi_queue_size 2\ntgi_batch_current_size NaN"
    )
    assert metrics(text) == {"running": 7, "kv_cache_use": 0.5, "waiting": 2}


@given(st.text('{}="\\, a1.e#', max_size=15))
def test_a_broken_line_spoils_no_other(rest):
    assert metrics(f"vllm:num_requests_running{rest}\ntgi_queue_size 2")["waiting"] == 2


def test_server_and_gpu_figures(serve, run):
    def page(_):
        done = len([exchange for exchange in server.seen if exchange.written])
        lines = [f"vllm:generation_tokens_total {1000 + 5 * done}", "vllm:num_requests_waiting 3"]
        lines += [
            f"vllm:prefix_cache_hits_total {4 * done}",
            f"vllm:prefix_cache_queries_total {16 * done}",
        ]
        for gpu in "ab":
            lines += [
                f'DCGM_FI_DEV_POWER_USAGE{{UUID="{gpu}"}} 300',
                f'DCGM_FI_DEV_GPU_UTIL{{UUID="{gpu}"}} 80',
            ]
        return "\n".join(lines)

    server = serve(routes={"/metrics": page})
    settings = [
        f"telemetry.metrics_urls={server.url}",
        "telemetry.interval=0.2",
        "telemetry.price_per_gpu_hour=3.6",
    ]
    result = run(server, *settings, "load.rate=40", "load.requests=20")
    figures, gpus, rate = (
        result.summary["server"],
        result.summary["gpus"],
        result.summary["throughput"]["output_tokens_per_s"],
    )
    assert (figures["waiting"]["mean"], figures["prefix_cache_hit_share"]) == (3, 0.25)
    assert (figures["output_tokens"], figures["our_output_tokens"]) == (100, 80)
    assert "server_counts_differ" in codes(result.summary)
    assert (gpus["count"], gpus["utilization"]["mean"]) == (2, pytest.approx(0.8))
    assert gpus["joules_per_output_token"] == pytest.approx(600 / rate)
    assert gpus["cost_per_million_output_tokens"] == pytest.approx(2000 / rate)
    times = pd.read_parquet(Path(result.dir) / "telemetry.parquet")["time_ns"]
    assert (
        times.min() < result.records["sent_ns"].min() < result.records["end_ns"].max() < times.max()
    )


@pytest.fixture
def nvml(monkeypatch):
    """Three GPUs, of which the first is broken. Their memory is as read from an H100."""
    uuids = {1: "GPU-d957-7d04", 2: "GPU-d9aa-58ed"}
    memory = {
        1: SimpleNamespace(total=85_520_809_984, free=54_366_765_056, used=31_154_044_928),
        2: SimpleNamespace(
            total=85_520_809_984, free=54_366_765_056, used=30_650_728_448, reserved=503_316_480
        ),
    }
    fake = SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID={uuid: handle for handle, uuid in uuids.items()}.__getitem__,
        nvmlDeviceGetUUID=uuids.__getitem__,
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=50 * handle),
        nvmlMemory_v2=2,
        nvmlDeviceGetMemoryInfo=lambda _, version=1: memory[version],
        nvmlDeviceGetPowerUsage={}.__getitem__,
    )
    monkeypatch.setattr("workers.serving.gpus.pynvml", fake)


@pytest.mark.parametrize("device", ["1", "GPU-d957-7d04", "GPU-d95"])
def test_nvml_reads_the_servers_own_gpus_as_nvidia_smi_and_cuda_do(nvml, device):
    assert Gpus(device).sample() == [
        ("GPU-d957-7d04", "gpu_utilization", 0.5),
        ("GPU-d957-7d04", "gpu_memory_bytes", 30_650_728_448),  # nvidia-smi said 29,231 MiB
    ]
    assert Gpus(device).memory() == [
        Memory(device, 85_017_493_504, 54_366_765_056)
    ]  # cudaMemGetInfo


@pytest.mark.parametrize("device", ["GPU-d9", "GPU-ffff", "7"])
def test_a_device_that_is_not_one_gpu_is_not_read(nvml, device):
    with pytest.raises(OSError, match="NVML"):
        Gpus(device)


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(
                span
                for each in batch.resource_spans
                for scope in each.scope_spans
                for span in scope.spans
            )
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_spans_arrive_over_otlp_and_leave_out_what_is_unknown(collector, serve, run):
    async def handler(exchange):
        if exchange.index % 4 == 1:  # only a hang-up or a time limit ends these
            return await exchange.reader.read()
        if exchange.index % 4 == 0:
            return exchange.reply(500, "no")
        return exchange.reply(200, token("a", "stop") + token("b", "stop", 1) + usage(16, 2) + DONE)

    (url, spans), server = collector, serve(handler)
    settings = [
        f"telemetry.otlp_endpoint={url}",
        "telemetry.trace_share=0.6",
        "target.n=2",
        "target.model=m",
    ]
    result = run(
        server,
        *settings,
        "load.cancel={fraction: 0.3, after: 0}",
        "target.check=false",
        "target.timeouts.first_token=1",
        "load.rate=500",
        "load.requests=100",
    )
    sent = {e.headers["traceparent"] for e in server.load if "traceparent" in e.headers}
    assert sent == {f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01" for span in spans}
    assert 35 < len(spans) == result.records["trace_id"].count() < 85
    assert {request["trace_id"] for request in result.summary["slowest"]} & {
        span.trace_id.hex() for span in spans
    }

    by_status = {}
    for span in spans:
        attributes = {each.key: each.value for each in span.attributes}
        by_status[attributes["tokenstorm.status"].string_value] = span, attributes
        assert (span.name, span.end_time_unix_nano > span.start_time_unix_nano) == ("chat m", True)
    assert by_status["ok"][1]["gen_ai.usage.output_tokens"].int_value == 2
    assert by_status["ok"][1]["gen_ai.request.choice.count"].int_value == 2
    assert not [
        key
        for key in by_status["cancelled"][1]
        if "usage" in key or "gen_ai.response" in key or "error" in key
    ]
    # A response's head may come before the hang-up.
    with_status = [s for s in spans if any("status_code" in each.key for each in s.attributes)]
    traced = result.records[result.records["trace_id"].notna()]
    assert len(with_status) == traced["http_status"].count() < len(spans)
    assert (by_status["http_error"][0].status.code, by_status["cancelled"][0].status.code) == (2, 0)


def test_telemetry_that_is_down_is_only_a_warning(serve, run, monkeypatch):
    monkeypatch.setattr("orchestrator.run.spans._TIMEOUT_S", 0.1)  # or it tries again for seconds
    down = f"127.0.0.1:{free_port()}"
    summary = run(
        serve(),
        f"telemetry.otlp_endpoint={down}",
        f"telemetry.metrics_urls={down}",
        "load.requests=2",
    ).summary
    assert (summary["requests"]["ok"], summary["server"]) == (2, None)
    assert warned(summary, "Spans were not exported")
    assert warned(summary, "scrapes of")


def test_the_ranks_of_one_engine_count_once():
    lines = [
        f'sglang:num_running_reqs{{dp_rank="{dp}",tp_rank="{tp}",priority="{priority}"}} {count}'
        for dp, count in enumerate((10, 3))
        for tp in range(4)
        for priority in ("", "1")
    ]
    assert metrics("\n".join(lines)) == {"running": 13}


@pytest.mark.parametrize(
    ("series", "rate", "length"),
    [
        (
            {
                "vllm:spec_decode_num_%s_total": {
                    "drafts": 2,
                    "draft_tokens": 8,
                    "accepted_tokens": 3,
                }
            },
            3 / 8,
            2.5,
        ),
        ({"sglang:%s_total": {"spec_verify_calls": 2, "generation_tokens": 4}}, None, 2),
        ({"trtllm_spec_decode_num_%s_tokens_total": {"draft": 4, "accepted": 1}}, 0.25, None),
    ],
)
def test_speculation_and_the_balance_of_replicas(series, rate, length, serve, run):
    ((pattern, each),) = series.items()

    def replica(weight):
        def page(_):
            counts = {pattern % name: n for name, n in each.items()}
            if "sglang" not in pattern:
                counts["trtllm_generation_tokens_total"] = 4
            return "\n".join(f"{k} {n * weight * len(server.load)}" for k, n in counts.items())

        server = serve(routes={"/metrics": page})
        return server.url

    urls = [replica(1), replica(3)]
    found = run(urls, "load.requests=4", f"telemetry.metrics_urls={json.dumps(urls)}").summary[
        "server"
    ]
    assert found["speculation"] == {"acceptance_rate": rate, "acceptance_length": length}
    assert ([r["output_tokens"] for r in found["replicas"].values()], found["imbalance"]) == (
        [8, 24],
        1.5,
    )


def test_sglangs_queues_for_transfer_count_as_waiting():
    names = "queue", "prefill_bootstrap_queue", "decode_prealloc_queue", "decode_transfer_queue"
    lines = [f'sglang:num_{name}_reqs{{tp_rank="{rank}"}} 2' for name in names for rank in (0, 1)]
    assert read_metrics("\n".join(lines)) == [(None, "waiting", 8)]
