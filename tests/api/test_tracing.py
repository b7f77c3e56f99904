"""Spans, from the real SDK's exporter to a collector on loopback."""

import socket
import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from scripted import Raw, Say, call, done, error

APPLICATION = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from agent import Agent

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=2)))

def fail(text: str):
    raise ValueError(text)

with trace.get_tracer("app").start_as_current_span("request"):
    Agent(tools=[fail]).chat("Is it private?")
"""


@pytest.fixture
def collector(servers, monkeypatch):
    collector = servers()
    collector.pages["/v1/traces"] = Raw(200, "")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.root)
    return collector


def spans(collector):
    """In the order of their starts, each with its parent's name and its attributes."""
    batches = (ExportTraceServiceRequest.FromString(data) for data in collector.posted)
    scopes = (scope for b in batches for one in b.resource_spans for scope in one.scope_spans)
    found = sorted(
        (s for scope in scopes for s in scope.spans), key=lambda s: s.start_time_unix_nano
    )
    names = {span.span_id: span.name for span in found}
    return [
        {"name": span.name, "parent": names.get(span.parent_span_id), "kind": span.kind}
        | {one.key: one.value.string_value or one.value.int_value for one in span.attributes}
        for span in found
    ]


def test_a_run_from_the_command_line(lab, server, collector):
    first = call("mark", text="private") + call("run_command", command="echo private; exit 1")
    server.will(Say(calls=first.calls, tokens=(70, 7)), error(401, "private"), done("private"))
    assert lab.cli(*lab.one_task(), "--yes").code == 3
    run, task, asked, marked, command, refused = found = spans(collector)
    assert [(one["name"], one["parent"]) for one in found] == [
        ("invoke_agent a", None),
        ("run_task t", "invoke_agent a"),
        ("chat scripted", "run_task t"),
        ("execute_tool mark", "run_task t"),
        ("execute_tool run_command", "run_task t"),
        ("chat scripted", "run_task t"),
    ]
    assert all(one["gen_ai.agent.id"] == "a" and one["gen_ai.operation.name"] for one in found)
    assert (asked["gen_ai.usage.input_tokens"], asked["gen_ai.usage.output_tokens"]) == (70, 7)
    assert (asked["kind"], asked["gen_ai.provider.name"], run["stayer.reason"]) == (
        3,
        "openai",
        "login",
    )
    assert "usage" not in str([run, task]) and marked["gen_ai.tool.call.id"] == "c00000001"
    assert [one.get("error.type") for one in (marked, command, refused)] == [None, "error", "login"]
    assert b"private" not in b"".join(collector.posted)
    collector.posted.clear()
    assert lab.cli("--resume", "a").code == 0
    assert "execute_tool mark" not in [one["name"] for one in spans(collector)]


@pytest.mark.slow
@pytest.mark.parametrize("capture", ["", "true"])
def test_an_applications_provider_and_content_only_if_asked(
    server, collector, monkeypatch, capture
):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", capture)
    server.will(call("fail", text="private"), Say("It is private."))
    subprocess.run([sys.executable, "-c", APPLICATION], check=True)
    _, run, _, asked, failed, _ = spans(collector)
    assert run["parent"] == "request" and failed["error.type"] == "error"
    assert (b"private" in b"".join(collector.posted)) == bool(capture)
    assert not capture or "private" in failed["gen_ai.tool.call.result"]
    assert not capture or "Is it private?" in asked["gen_ai.input.messages"]


def test_a_collector_that_never_answers_is_left_behind(lab, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")  # so that waiting for it would fail
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        ran = lab.cli("--goal", "G", "--mock-delay", "0")
    assert ran.code == 0 and "has not taken the last spans" in ran.err


@pytest.mark.parametrize(
    ("variables", "service", "warning"),
    [
        ({}, b"stayer", ""),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=lab-7"}, b"lab-7", ""),
        ({"OTEL_SDK_DISABLED": "true"}, None, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, None, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, None, "not by zipkin"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, None, "not by grpc"),
    ],
)
@pytest.mark.slow
def test_opentelemetrys_own_variables(lab, collector, monkeypatch, variables, service, warning):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    said = lab.cli("--goal", "G", "--mock-delay", "0").err
    assert warning in said if warning else "spans" not in said
    batches = map(ExportTraceServiceRequest.FromString, collector.posted)
    given = (a for b in batches for one in b.resource_spans for a in one.resource.attributes)
    names = {one.value.string_value.encode() for one in given if one.key == "service.name"}
    assert names == ({service} if service else set())
