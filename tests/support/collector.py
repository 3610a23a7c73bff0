"""An OpenTelemetry collector on loopback, which keeps what it is sent over gRPC or HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.server import wait_until


def attributes_of(holder):
    def plain(value):
        kind = value.WhichOneof("value")
        held = getattr(value, kind)
        return list(map(plain, held.values)) if kind == "array_value" else held

    return {each.key: plain(each.value) for each in holder.attributes}


class Collector:
    def __init__(self):
        self.exports, self.headers = [], {}

    def Export(self, request, context):
        self.headers = dict(context.invocation_metadata())
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    @property
    def spans(self):
        groups = (group for export in list(self.exports) for group in export.resource_spans)
        return [span for group in groups for scope in group.scope_spans for span in scope.spans]

    def span_of(self, reply):
        wanted = reply.headers["X-Request-Id"]
        [span] = wait_until(
            lambda: [s for s in self.spans if attributes_of(s)["gen_ai.request.id"] == wanted]
        )
        return span


@contextmanager
def grpc_collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None).wait()


@contextmanager
def http_collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if is_found := self.path == "/v1/traces":
                collector.exports.append(
                    trace_service_pb2.ExportTraceServiceRequest.FromString(body)
                )
            self.send_response(200 if is_found else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()
