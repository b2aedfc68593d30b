"""Exports OpenTelemetry spans. The SDK queues them, and sends them in batches from a thread of its own."""

import logging
import math
import os
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from monoserve import __version__
from monoserve.core.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_FLUSH_S = 2
_WARN_AGAIN_S = 60


class Spans:
    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
        try:
            from opentelemetry.sdk.resources import SERVICE_NAME, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace import SpanKind, StatusCode
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            exporter = _exporter(endpoint)
        except ImportError as error:
            cure = "install monoserve[otel]"
            raise StartupError(f"--otlp-traces-endpoint needs OpenTelemetry's SDK ({error}); {cure}") from None
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [_RareWarnings(logging.WARNING)], False
        logging.getLogger("opentelemetry.trace.span").disabled = True  # it quotes a client's malformed `tracestate`
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "monoserve"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("monoserve", __version__)
        self._propagator, self._kind, self._failed = TraceContextTextMapPropagator(), SpanKind.SERVER, StatusCode.ERROR

    def add(
        self, name: str, headers: Mapping[str, str], seconds: float, attributes: Mapping[str, str | float], error: str
    ) -> None:
        """Queues a span that ends now, under the trace that a request's `headers` name. An `error` marks it as failed.

        It never waits for the collector: a full queue drops its oldest span.
        """
        end, parent = time.time_ns(), self._propagator.extract(headers)
        span = self._tracer.start_span(name, parent, self._kind, attributes, start_time=end - int(seconds * 1e9))
        if error:
            span.set_status(self._failed, error)
        span.end(end)

    def close(self) -> None:
        """Sends the queued spans, but does not wait long. The SDK itself would wait 30 s for a dead collector."""
        (flushing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        flushing.join(_FLUSH_S)
        if flushing.is_alive():
            log.warning("The last spans are dropped, since the collector has not taken them in %d s", _FLUSH_S)


def _exporter(endpoint: str) -> "SpanExporter":
    protocol = os.getenv(_PROTOCOL) or "grpc"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    if protocol != "http/protobuf":
        raise StartupError(f"{_PROTOCOL} cannot be {protocol!r}; choose grpc or http/protobuf")
    if not endpoint.startswith(("http://", "https://")):
        example = "http://localhost:4318/v1/traces"
        raise StartupError(f"with {_PROTOCOL}={protocol}, --otlp-traces-endpoint must be a URL such as {example}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(endpoint)


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK's warning of a malformed header quotes it, and most hold the collector's key."""
    record.msg, record.args = "An entry of OTEL_EXPORTER_OTLP_HEADERS is not name=value, so it is not sent", ()
    return True


class _RareWarnings(logging.Handler):
    """Passes on one warning a minute. While a collector is down, the SDK warns of every retry and lost span."""

    _quiet_until = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARN_AGAIN_S
            log.warning("Spans may be lost (--otlp-traces-endpoint): %s", record.getMessage())
