"""Exports a span for each traced request, after the run and from its record.

The names follow OpenTelemetry's conventions for generative AI clients. What a record does not know,
its span leaves out.
"""

import logging
from importlib import import_module
from itertools import islice
from typing import Any

from yarl import URL

from orchestrator.errors import InputError
from orchestrator.scenario.endpoints import parse_url
from orchestrator.scenario.schema import Telemetry
from orchestrator.scenario.secrets import mask_url
from orchestrator.scenario.tenants import target_of
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import Manifest
from orchestrator.store.sources import Sources
from workers.dialects import DIALECTS
from workers.model.record import FAILURES, trace_ids
from workers.model.target import Json

_SPANS_AT_ONCE = 512
_TIMEOUT_S = 5
_GRPC_PORT = 4317


def check_tracing(keys: Telemetry) -> None:
    if keys.otlp_endpoint is None:
        return
    parse_url(keys.otlp_endpoint.removeprefix("grpc://"), "telemetry.otlp_endpoint")
    try:
        import_module("opentelemetry.exporter.otlp.proto.http")
    except ImportError:
        raise InputError("telemetry.otlp_endpoint needs tokenstorm's [otel] extra.") from None


def export_spans(keys: Telemetry, folder: Folder, manifest: Manifest) -> list[str]:
    """Returns a warning if they could not all be sent."""
    if (endpoint := keys.otlp_endpoint) is None:
        return []
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # its retries name the URL
    exporter, tables = _exporter(endpoint), Sources(folder, manifest).tables()
    traced = (t.drop_columns("chunk_offset_ns").filter(t["trace_id"].is_valid()) for t in tables)
    spans = (_span(manifest, record) for table in traced for record in table.to_pylist())
    try:
        while batch := list(islice(spans, _SPANS_AT_ONCE)):
            if exporter.export(batch).name != "SUCCESS":
                raise ConnectionError
    except OSError:
        return [f"Spans were not exported: {mask_url(endpoint)} did not take them."]
    finally:
        exporter.shutdown()
    return []


def _exporter(endpoint: str) -> Any:
    url = parse_url(endpoint.removeprefix("grpc://"), "telemetry.otlp_endpoint")
    if endpoint.startswith("grpc://") or url.port == _GRPC_PORT:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(str(url.origin()), timeout=_TIMEOUT_S)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    url = url if url.path != "/" else url.with_path("/v1/traces", keep_query=True)
    return over_http.OTLPSpanExporter(str(url), timeout=_TIMEOUT_S)


def _span(manifest: Manifest, record: Json) -> Any:
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

    target, url = target_of(manifest.scenario, record["dataset"] or ""), URL(record["url"])
    dialect = DIALECTS[target.api]
    model = next(d.model for d in manifest.datasets if d.name == record["dataset"])
    failed, first_ns = record["status"] in FAILURES, record["first_token_ns"]
    attributes = {
        "gen_ai.operation.name": dialect.operation,
        "gen_ai.provider.name": dialect.provider,
        "gen_ai.request.model": model,
        "gen_ai.request.max_tokens": record["planned_output_tokens"],
        "gen_ai.request.choice.count": target.n if target.n > 1 else None,
        "gen_ai.response.finish_reasons": record["finish_reason"] and [record["finish_reason"]],
        "gen_ai.response.time_to_first_chunk": first_ns and (first_ns - record["sent_ns"]) / 1e9,
        "server.address": url.host,
        "server.port": url.port,
        "http.response.status_code": record["http_status"],
        "error.type": record["status"] if failed else None,
        "tokenstorm.status": record["status"],
        "tokenstorm.request_id": record["request_id"],
    }
    if record["token_count_source"] in ("server", "tokenizer"):
        attributes["gen_ai.usage.input_tokens"] = record["input_tokens"]
        attributes["gen_ai.usage.output_tokens"] = record["output_tokens"]
    trace_id, span_id = (int(part, 16) for part in trace_ids(record["request_id"]) or ())
    return ReadableSpan(
        f"{dialect.operation} {model or ''}".strip(),
        trace.SpanContext(trace_id, span_id, False, trace.TraceFlags(trace.TraceFlags.SAMPLED)),
        resource=Resource({"service.name": "tokenstorm", "tokenstorm.run_id": manifest.run_id}),
        attributes={name: value for name, value in attributes.items() if value is not None},
        kind=trace.SpanKind.CLIENT,
        status=trace.Status(trace.StatusCode.ERROR, record["error"]) if failed else trace.Status(),
        start_time=record["started_ns"],
        end_time=record["end_ns"],
        instrumentation_scope=InstrumentationScope("tokenstorm"),
    )
