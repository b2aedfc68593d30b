"""Spans, as an OTLP receiver gets them. The receiver is the protocol's official service definition, on loopback."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as wire
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.servers import command_server, wait_until

pytestmark = pytest.mark.interop

TRACE, PARENT, SECRET = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7", "zebra"
SAMPLING = {"temperature": 0.5, "top_p": 0.75, "ignore_eos": True}
BODIES = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 16},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 16},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 16},
    "/v1/messages": {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 16},
}


@contextmanager
def grpc_receiver(exports):
    class Receiver(service.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return wire.ExportTraceServiceResponse()

    service.add_TraceServiceServicer_to_server(Receiver(), receiver := grpc.server(ThreadPoolExecutor(1)))
    port = receiver.add_insecure_port("127.0.0.1:0")
    receiver.start()
    try:
        yield port
    finally:
        receiver.stop(0).wait()


@contextmanager
def http_receiver(exports):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            exports.append(
                wire.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever).start()
        try:
            yield receiver.server_port
        finally:
            receiver.shutdown()


RECEIVERS = {"grpc": grpc_receiver, "http/protobuf": http_receiver}


@contextmanager
def tracing_server(tiny, protocol, port, log, **variables):
    endpoint = f"127.0.0.1:{port}" if protocol == "grpc" else f"http://127.0.0.1:{port}/v1/traces"
    if protocol != "grpc":  # which is the default
        variables["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = protocol
    flags = [
        "--device=cpu",
        "--served-model-name=m",
        "--num-gpu-blocks-override=16",
        "--otlp-traces-endpoint",
        endpoint,
    ]
    with log.open("w") as file, command_server(tiny, *flags, env=os.environ | variables, stderr=file) as server:
        yield server


def attributes_of(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


@pytest.mark.parametrize("protocol", RECEIVERS)
def test_a_requests_span_is_under_its_callers_trace(tiny, tmp_path, protocol):
    exports, log, usages = [], tmp_path / "log", {}
    traced = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=value"}
    never = {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}  # so only the shutdown can send them
    with RECEIVERS[protocol](exports) as port, tracing_server(tiny, protocol, port, log, **never) as server:
        for route, body in BODIES.items():
            usages[route] = server.post(route, body | SAMPLING, traced | {"X-Request-Id": route})["usage"]
        for name, headers in {
            "unsampled": {"traceparent": f"00-{TRACE}-{PARENT}-00"},
            "malformed": {"traceparent": SECRET},
            "bad state": traced | {"tracestate": SECRET},
        }.items():
            body = BODIES["/v1/completions"] | SAMPLING | {"stream": True, "n": 2}
            server.post("/v1/completions", body, headers | {"X-Request-Id": name})
        server.post("/pause")
        with server.open("/v1/completions", body, {"X-Request-Id": "cut short"}) as response:
            server.process.terminate()
            assert b"shutting down" in response.read()
        assert server.process.wait(60) == 0
    [[resource]] = [export.resource_spans for export in exports]
    assert attributes_of(resource.resource)["service.name"] == "monoserve"
    spans = {attributes_of(span)["gen_ai.request.id"]: span for span in resource.scope_spans[0].spans}
    assert spans.keys() == {*BODIES, "malformed", "bad state", "cut short"}
    for route, usage in usages.items():
        span, found = spans[route], attributes_of(spans[route])
        assert (span.name, span.kind, span.status.code) == ("llm_request", Span.SPAN_KIND_SERVER, 0)
        assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "vendor=value")
        assert (
            found.items()
            >= {
                "http.route": route,
                "gen_ai.response.model": "m",
                "gen_ai.request.temperature": 0.5,
                "gen_ai.request.top_p": 0.75,
                "gen_ai.request.max_tokens": 16,
                "gen_ai.usage.prompt_tokens": usage.get("prompt_tokens") or usage["input_tokens"],
                "gen_ai.usage.completion_tokens": 16,
            }.items()
        )
        queue, first, whole = (found[f"gen_ai.latency.{n}"] for n in ("time_in_queue", "time_to_first_token", "e2e"))
        assert 0 < queue < first < first + found["gen_ai.latency.time_in_model_decode"] < whole
        assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 == pytest.approx(whole)
    assert spans["malformed"].trace_id.hex() != TRACE and not spans["malformed"].parent_span_id
    assert attributes_of(spans["malformed"])["gen_ai.usage.completion_tokens"] == 32
    assert spans["cut short"].status.code == Status.STATUS_CODE_ERROR
    assert SECRET not in str(exports) + log.read_text()


@pytest.mark.parametrize("protocol", RECEIVERS)
def test_a_collector_that_never_answers_holds_nothing_up(tiny, tmp_path, protocol):
    log, hour = tmp_path / "log", "3600"
    eager = {"OTEL_BSP_MAX_QUEUE_SIZE": "2", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": hour}
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        tracing_server(tiny, protocol, silent.getsockname()[1], log, **eager) as server,
    ):
        for _ in range(30):
            server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})
        wait_until(lambda: "Spans may be lost" in log.read_text())
        server.process.terminate()
        assert server.process.wait(20) == 0
    warnings = [line for line in log.read_text().splitlines() if " INFO " not in line]
    assert len(warnings) == 2 and "The last spans are dropped" in warnings[1]
