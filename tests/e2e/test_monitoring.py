"""Traces, the metrics of finished choices, and the dashboard that reads them."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.collector import attributes_of, grpc_collector, http_collector
from tests.support.server import CHAT, DEADLINE, Server, chat_body, user

DASHBOARD = Path(__file__).parents[2] / "configs/grafana-dashboard.json"
KEY = "secret-0123456789"
TRACE, PARENT = "4a" * 16, "5b" * 8
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


def traced_server(model, endpoint, *flags, **variables):
    flags = "--otlp-traces-endpoint", endpoint, "--graph-queue-size", 4, *flags
    environment = {"HOTSLOT_API_KEY": KEY} | variables
    return Server(model, *flags, environment=environment, headers={"X-Api-Key": KEY})


@pytest.fixture(scope="module")
def collector():
    with grpc_collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced(tiny, collector):
    flags = "--log-format", "json", "--log-level", "DEBUG"
    flags += "--logits-processor", "tests.support.hooks:scripted"
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_SERVICE_NAME": "ours"}
    variables["OTEL_EXPORTER_OTLP_HEADERS"] = "team=a"
    with traced_server(tiny, collector.url, *flags, **variables) as server:
        yield server
        assert not re.search("secret|Traceback", server.log)
        assert "secret" not in str(collector.exports)


def test_a_span_continues_the_callers_trace(traced, collector, stream):
    body = chat_body(messages=user("a secret"), stream=stream, top_p=0.5, ignore_eos=True)
    reply = traced.request(CHAT, body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    span = collector.span_of(reply)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert (span.name, span.kind) == ("llm_request", span.SPAN_KIND_SERVER)
    found = {name.removeprefix("gen_ai."): value for name, value in attributes_of(span).items()}
    expected = {
        "response.model": traced.name,
        "request.max_tokens": 8,
        "request.temperature": 0,
        "request.top_p": 0.5,
        "response.finish_reasons": ["length"],
        "usage.prompt_tokens": traced.prompt_tokens(body["messages"]),
        "usage.completion_tokens": 8,
    }
    assert found.items() >= expected.items()
    phases = found["latency.time_in_model_prefill"], found["latency.time_in_model_decode"]
    assert 0 < min(phases) < sum(phases) < found["latency.e2e"]
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert seconds == pytest.approx(found["latency.e2e"], abs=1e-6)
    lines = map(json.loads, traced.log.splitlines())
    assert [line["trace_id"] for line in lines if line.get("id") == found["request.id"]] == [TRACE]


def test_the_standard_variables_are_read(traced, collector):
    collector.span_of(traced.chat())
    assert attributes_of(collector.exports[-1].resource_spans[0].resource)["service.name"] == "ours"
    assert collector.headers["team"] == "a"


def test_a_refusal_has_a_span_that_is_no_error(traced, collector):
    refused = collector.span_of(traced.chat(model="secret"))
    assert attributes_of(refused)["error.type"] == "model_not_found"
    assert refused.status.code == refused.status.STATUS_CODE_UNSET
    keyless = collector.span_of(traced.request("/v1/models", headers={"X-Api-Key": "secret"}))
    assert (keyless.name, attributes_of(keyless)["error.type"]) == ("/v1/models", "invalid_api_key")


def test_malformed_headers_and_huge_numbers_lose_no_span(traced, collector):
    body = chat_body(top_k=10**30)
    for parent in ("secret", f"00-{TRACE}-{PARENT}-01"):
        headers = {"traceparent": parent, "tracestate": "secret", "baggage": "secret"}
        assert collector.span_of(traced.request(CHAT, body, headers=headers))
    assert not re.search("secret|Traceback", traced.log)


def test_polls_and_unsampled_traces_have_no_span_and_debug_logs_polls(traced, collector):
    unsampled = "6c" * 16
    traced.request(CHAT, chat_body(), headers={"traceparent": f"00-{unsampled}-{PARENT}-00"})
    poll = traced.request("/health").headers["X-Request-Id"]
    collector.span_of(traced.chat())  # Spans are sent in order.
    assert unsampled not in {span.trace_id.hex() for span in collector.spans}
    assert poll not in str(collector.exports)
    assert re.search(f'"level": "DEBUG".*{poll}', traced.log)


def test_the_last_spans_are_sent_at_the_exit_over_http(small):
    variables = {PROTOCOL: "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "1000000"}
    hook = "--logits-processor", "tests.support.hooks:scripted"
    with (
        http_collector() as collector,
        traced_server(small, collector.url, *hook, **variables) as server,
    ):
        assert server.chat(messages=user("RAISE"), ignore_eos=True).error(500)
        server.process.terminate()
        assert server.process.wait(DEADLINE) == 0
        [span] = collector.spans
        assert span.status.code == span.status.STATUS_CODE_ERROR
        resource = collector.exports[0].resource_spans[0].resource
        assert attributes_of(resource)["service.name"] == "hotslot"


@pytest.mark.parametrize(
    "protocol", ["grpc", pytest.param("http/protobuf", marks=pytest.mark.slow)]
)
def test_a_collector_that_never_answers_holds_neither_requests_nor_the_exit(small, protocol):
    variables = {PROTOCOL: protocol, "OTEL_BSP_SCHEDULE_DELAY": "1"}
    variables["OTEL_EXPORTER_OTLP_TRACES_TIMEOUT"] = str(10 * DEADLINE)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(DEADLINE)
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with traced_server(small, endpoint, **variables) as server:
            assert server.chat().status == 200
            with silent.accept()[0]:
                assert server.chat().status == 200
                server.process.terminate()
                assert server.process.wait(DEADLINE) == 0
            assert "did not take the last traces" in server.log


def test_without_the_extra_the_command_loads_and_the_flag_says_what_to_install():
    code = "import sys; sys.modules['opentelemetry'] = None; import app.cli; app.cli.main()"
    flags = ["--port", "0", "--otlp-traces-endpoint", "http://127.0.0.1:1"]
    command = [sys.executable, "-c", code, "serve", *flags]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    [line] = ran.stderr.splitlines()
    assert (ran.returncode, "pip install '.[otel]'" in line) == (1, True)


def test_each_choice_counts_with_its_whole_prompt(traced):
    expected = {
        "request_prompt_tokens_count": 4,
        "request_prompt_tokens_sum": 2 * 3 + 2 * 5,
        "request_generation_tokens_count": 4,
        "request_generation_tokens_sum": 4 * 6,
        "request_prefill_time_seconds_count": 4,
        "request_decode_time_seconds_count": 4,
    }

    def read():
        return {name: traced.metric(name) for name in expected}

    before, cut = read(), traced.metric("request_success_total", finished_reason="length")
    body = {"prompt": [[5] * 3, [6] * 5], "n": 2, "max_tokens": 6, "ignore_eos": True}
    assert traced.request("/v1/completions", body).status == 200
    assert traced.request("/tokenize", {"prompt": "Hi"}).status == 200
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert traced.metric("request_success_total", finished_reason="length") == cut + 4
    stopped = traced.metric("request_success_total", finished_reason="stop")
    assert traced.chat(messages=user("SAY.")).json["choices"][0]["finish_reason"] == "stop"
    assert traced.metric("request_success_total", finished_reason="stop") == stopped + 1


def test_each_metric_and_label_of_the_dashboard_exists(traced):
    assert traced.chat().status == 200
    assert traced.chat(n=0).status == 400
    families = text_string_to_metric_families(traced.request("/metrics").text)
    served = [sample for family in families for sample in family.samples]
    dashboard = json.loads(DASHBOARD.read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [(target["expr"], target["legendFormat"]) for target in targets]
    queries += [(each["query"], "") for each in dashboard["templating"]["list"][1:]]
    for query, legend in queries:
        names = re.findall(r"\b(?:hotslot|process)_\w+", query)
        grouped = re.findall(r"by \((.*?)\)", query) + re.findall(r", (\w+)\)$", query)
        matchers = re.findall(r'(\w+)=~?"(.*?)"', query)
        labels = {*re.findall(r"\w+", " ".join(grouped)), *re.findall(r"{{(\w+)}}", legend)}
        labels = (labels | {label for label, _ in matchers}) - {"instance"}  # Prometheus adds it.
        fixed = [(label, value) for label, value in matchers if "$" not in value]
        assert names, query
        for name in names:
            assert any(
                sample.name == name
                and labels <= sample.labels.keys()
                and all(re.fullmatch(value, sample.labels[label]) for label, value in fixed)
                for sample in served
            ), query
