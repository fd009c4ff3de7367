"""OpenTelemetry traces: one for each action, however many sidecars work on it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from structlog.contextvars import bound_contextvars

from onceward.core.change import Change
from onceward.core.history import history_of
from onceward.core.identity import digest
from onceward.core.record import Record
from onceward.core.states import State
from onceward.errors import missing_extra
from onceward.runtime.telemetry import Observer

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
except ImportError:
    raise missing_extra("otel", "otlp_endpoint") from None

_CLIENT_CALLS = ("send", "lookup")
_BAD_ENDINGS = (State.FAILED, State.UNKNOWN, State.STALLED, State.UNVERIFIABLE)
_EVENT_DETAILS = ("step", "send", "outcome", "matches", "attempt", "code")
_NAMES = {"key": "onceward.external_key"}


class Tracing(Observer):
    """Spans hold ids and names. They never hold a key, a payload, a result or an error's text."""

    def __init__(self, provider: TracerProvider, ratio: float = 1) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("onceward")
        self._ratio = ratio

    @classmethod
    def exporting_to(cls, endpoint: str, namespace: str, ratio: float) -> "Tracing":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
        resource = Resource.create({"service.name": "onceward", "service.namespace": namespace})
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        return cls(provider, ratio)

    def close(self, timeout_s: float) -> None:
        """Send what is left, but do not wait long for a collector that is down."""
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(timeout_s)

    @contextmanager
    def span(self, name: str, record: Record, **attributes: Any) -> Iterator[object]:
        root = self._root(record)
        nested = trace.get_current_span().get_span_context().trace_id == root.trace_id
        named = {_NAMES.get(it, f"onceward.{it}"): value for it, value in attributes.items()}
        with self._tracer.start_as_current_span(
            name,
            None if nested and name != "attempt" else _under(root),
            trace.SpanKind.CLIENT if name in _CLIENT_CALLS else trace.SpanKind.INTERNAL,
            _about(record) | named,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            ids = span.get_span_context()
            with bound_contextvars(trace_id=f"{ids.trace_id:032x}", span_id=f"{ids.span_id:016x}"):
                try:
                    yield span
                except Exception as error:
                    span.set_status(trace.StatusCode.ERROR, type(error).__name__)
                    raise

    def committed(self, change: Change) -> None:
        if change.before is None:
            self._mark("admit", change.record, trace.SpanKind.CONSUMER).end()
        for record, alarm in change.announced:
            ended = record.terminal and not alarm
            name = "receipt" if ended else "alarm" if alarm else "state"
            span = self._mark(name, record, trace.SpanKind.PRODUCER)
            span.set_attribute("onceward.state", record.state.value)
            if alarm or record.state in _BAD_ENDINGS:
                span.set_status(trace.StatusCode.ERROR, alarm or record.state.value)
            if ended and span.is_recording():
                for entry in history_of(record):
                    shown = {it: entry.detail[it] for it in _EVENT_DETAILS if entry.detail.get(it)}
                    span.add_event(entry.what, shown, entry.at_ms * 1_000_000)
            span.end()

    def _mark(self, name: str, record: Record, kind: trace.SpanKind) -> trace.Span:
        return self._tracer.start_span(name, _under(self._root(record)), kind, _about(record))

    def _root(self, record: Record) -> trace.SpanContext:
        """The event's span. Without one, every sidecar derives the same from the action's id."""
        if record.traceparent:
            _, trace_id, span_id, flags = (int(it, 16) for it in record.traceparent.split("-"))
            if trace_id and span_id:
                return trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(flags))
        ids = digest("trace", record.id)
        sampled = trace.TraceFlags(int(ids[48:56], 16) < self._ratio * 2**32)
        return trace.SpanContext(int(ids[:32], 16), int(ids[32:48], 16), True, sampled)


def _under(root: trace.SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(root), Context())


def _about(record: Record) -> dict[str, Any]:
    return {"onceward.action": record.id, "onceward.type": record.type}
