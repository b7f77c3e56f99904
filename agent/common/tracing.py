"""Record spans by OpenTelemetry's GenAI conventions, through the application's tracer provider.

The conventions' Python constants are deprecated, so their names are written out.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agent.common.text import as_text

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURING = ("true", "span_only", "span_and_event")

_agent_id: ContextVar[str | None] = ContextVar("agent_id", default=None)


class Span:
    """Wraps a span, and does nothing unless the application has set up a tracer provider."""

    def __init__(self, span: Any = None) -> None:
        self._span = span if span and span.is_recording() else None

    def set(self, attributes: Mapping[str, object]) -> None:
        if self._span:
            self._span.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def set_content(self, name: str, content: Callable[[], object]) -> None:
        """Record a prompt or a result, but only if the application has asked for them."""
        if self._span and os.environ.get(CAPTURE, "").lower() in _CAPTURING:
            self._span.set_attribute(name, as_text(content()))

    def fail(self, kind: str) -> None:
        """Mark the span as failed. It gets no message, which could hold a prompt or a result."""
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", kind)
            self._span.set_status(StatusCode.ERROR)


@contextmanager
def span(
    operation: str, target: str, attributes: Mapping[str, object], *, agent_id: str | None = None
) -> Iterator[Span]:
    """Open a span. Each has its agent's id, since a kill loses the unfinished spans above it."""
    if "opentelemetry.trace" not in sys.modules:  # so nothing has set a provider up
        yield Span()
        return
    from opentelemetry import trace

    token = _agent_id.set(agent_id := agent_id or _agent_id.get())
    with trace.get_tracer("stayer").start_as_current_span(
        f"{operation} {target}",
        kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        own = Span(current)
        own.set({"gen_ai.operation.name": operation, **attributes})
        own.set({"gen_ai.agent.id": agent_id, "gen_ai.conversation.id": agent_id})
        try:
            yield own
        except Exception as error:
            own.fail(getattr(error, "reason", None) or type(error).__name__)
            raise
        finally:
            _agent_id.reset(token)
