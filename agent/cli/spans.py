"""Export a run's spans to the collector that OpenTelemetry's variables name."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from agent.common.errors import missing_extra
from agent.common.text import printable

FLUSH_SECONDS = 1.5


def _has_a_collector() -> bool:
    """Read OpenTelemetry's variables, and warn of what they ask for that Stayer cannot do."""

    def setting(*names: str) -> str:
        return next(filter(None, (os.environ.get(f"OTEL_{name}") for name in names)), "").lower()

    exporters = set(setting("TRACES_EXPORTER").replace(",", " ").split())
    endpoint = setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    protocol = setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
    is_wanted = "otlp" in exporters if exporters else bool(endpoint)
    unknown = exporters - {"otlp", "none"}
    if is_wanted and protocol not in ("", "http/protobuf"):
        unknown, is_wanted = {*unknown, protocol}, False
    if unknown:
        names = printable(", ".join(sorted(unknown)))
        print(f"Warning: spans go only by OTLP as http/protobuf, not by {names}.", file=sys.stderr)
    return is_wanted


@contextmanager
def exporting_spans() -> Iterator[None]:
    """Export spans if the OpenTelemetry variables name a collector. The library never does."""
    if not _has_a_collector():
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
    resource = Resource.create()  # from the variables
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "stayer"}))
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
