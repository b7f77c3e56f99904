"""Export spans if the OpenTelemetry variables name a collector. The library never does this."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from agent.errors import missing_extra

FLUSH_SECONDS = 1.5
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@contextmanager
def exporting_spans() -> Iterator[None]:
    is_off = os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    if is_off or not any(map(os.environ.get, _ENDPOINTS)):
        yield
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ModuleNotFoundError:  # the variable may be meant for another program
        print(f"Warning: {missing_extra('Sending spans', 'otel')}", file=sys.stderr)
        yield
        return
    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "stayer"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # With a dead collector, the SDK's own shutdown blocks for ten seconds whatever its timeout.
        (flushing := Thread(target=provider.shutdown, daemon=True)).start()
        flushing.join(FLUSH_SECONDS)
        if flushing.is_alive():
            print("Warning: the collector has not taken the last spans.", file=sys.stderr)
