"""Sends an OpenTelemetry span for each request. It is imported only when traces are asked for."""

import logging
import os
import threading
import time
from importlib.metadata import version
from typing import Any

from aiohttp import web
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from yarl import URL

from app.http.record import Record
from llm.errors import LoadError, first_line

log = logging.getLogger(__name__)

_LAST_EXPORT_SECONDS = 2
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
# These quote a malformed tracestate or baggage header, which is the client's text.
_QUOTING_LOGGERS = ("opentelemetry.trace.span", "opentelemetry.baggage", "opentelemetry.util.re")


class Tracer:
    """Makes each span once its request has ended. A thread sends them, from a bounded queue."""

    def __init__(self, endpoint: str) -> None:
        ours = Resource({"service.name": "hotslot", "service.version": version("hotslot")})
        resource = Resource.create().merge(ours).merge(OTELResourceDetector().detect())
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        except (ValueError, OSError) as error:
            raise LoadError(f"cannot set up traces: {first_line(error)}") from error
        self._tracer = self._provider.get_tracer("hotslot")
        for name in _QUOTING_LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)

    def trace(self, request: web.Request, record: Record) -> None:
        elapsed = time.perf_counter() - record.arrived
        ended = time.time_ns()
        span = self._tracer.start_span(
            "llm_request" if record.parameters else record.route,
            context=propagate.extract(request.headers),
            kind=SpanKind.SERVER,
            attributes=_attributes(record, elapsed),
            start_time=ended - round(elapsed * 1e9),
        )
        if record.failure and (record.status or 0) >= 500:
            span.set_status(StatusCode.ERROR, record.failure.reason)
        if (context := span.get_span_context()).is_valid:
            record.trace_id = format_trace_id(context.trace_id)
        span.end(ended)

    def close(self) -> None:
        """Sends the last spans. The SDK's own limit would let a dead collector hold the exit."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_SECONDS)
        if closing.is_alive():
            log.warning("The collector did not take the last traces in time")


def _exporter(endpoint: str) -> SpanExporter:
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "grpc").strip().lower()
    if protocol == "grpc":
        return over_grpc.OTLPSpanExporter(endpoint)
    if protocol != "http/protobuf":
        raise ValueError(f"the OTLP protocol is {protocol!r}; use grpc or http/protobuf")
    if (url := URL(endpoint)).scheme not in ("http", "https"):
        raise ValueError("with http/protobuf, otlp-traces-endpoint starts with http:// or https://")
    return over_http.OTLPSpanExporter(str(url / "v1/traces") if url.path == "/" else endpoint)


def _attributes(record: Record, elapsed: float) -> dict[str, Any]:
    """Has vLLM's names, and beside them the newer ones of the conventions for generative AI."""
    counts, failure, timing = record.counts, record.failure, record.timing
    seconds = {name: milliseconds / 1000 for name, milliseconds in record.milliseconds.items()}
    attributes = {
        "http.route": record.route,
        "http.response.status_code": record.status,
        "error.type": (failure.code or str(record.status)) if failure else None,
        "hotslot.reason": failure.reason if failure else None,
        "gen_ai.request.id": record.id,
        "gen_ai.request.model": record.model,
        "gen_ai.response.model": record.model,
        "gen_ai.response.finish_reasons": record.finish_reasons or None,
        "gen_ai.usage.prompt_tokens": counts.get("prompt_tokens"),
        "gen_ai.usage.input_tokens": counts.get("prompt_tokens"),
        "gen_ai.usage.cache_read.input_tokens": counts.get("cached_tokens"),
        "gen_ai.usage.completion_tokens": counts.get("completion_tokens"),
        "gen_ai.usage.output_tokens": counts.get("completion_tokens"),
        "gen_ai.latency.time_in_queue": seconds.get("slot_ms"),
        "gen_ai.latency.time_to_first_token": seconds.get("first_token_ms"),
        "gen_ai.latency.time_in_model_prefill": timing.prefill_seconds if timing else None,
        "gen_ai.latency.time_in_model_decode": timing.decode_seconds if timing else None,
        "gen_ai.latency.e2e": elapsed,
    }
    for name, value in record.parameters.items():
        if value is not None and abs(value) < 2**63:  # OTLP has no larger integer.
            attributes[f"gen_ai.request.{name}"] = value
    return {name: value for name, value in attributes.items() if value is not None}
