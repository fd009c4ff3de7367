import http.server
import threading

import pytest
import structlog
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from onceward import handler
from onceward.observe.tracing import Tracing
from tests.audit.conftest import Office
from tests.observe.scenarios import watched

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


def trace(sidecar, ratio=1):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    sidecar.node.engine.observer.add(Tracing(provider, ratio))
    return exporter.get_finished_spans


async def test_one_trace_leads_from_the_event_through_sends_and_lookups_to_the_receipt():
    async with watched() as sidecar:
        finished = trace(sidecar)
        action = await sidecar.do("pay", "private-ref", TRACED, fate="reply_lost")
        assert sidecar.events[-1]["traceparent"] == TRACED["traceparent"]
    spans = sorted((it for it in finished() if it.name != "state"), key=lambda it: it.start_time)
    assert [it.name for it in spans] == ["admit", "attempt", "send", "lookup", "attempt", "receipt"]
    assert {f"{it.context.trace_id:032x}" for it in finished()} == {TRACE}
    _, attempt, send, *_, receipt = spans
    assert f"{attempt.parent.span_id:016x}" == PARENT
    assert send.parent.span_id == attempt.context.span_id
    assert send.attributes["onceward.external_key"] == action.effects[0]["key"]
    assert {"step": "pay", "send": 1, "outcome": "ambiguous"} in [
        dict(it.attributes) for it in receipt.events
    ]
    assert not any("private-ref" in it.to_json() for it in finished())


@pytest.mark.parametrize("attributes", [{}, {"traceparent": f"00-{'0' * 32}-{PARENT}-01"}])
async def test_without_a_usable_traceparent_each_action_has_a_trace_of_its_own(attributes):
    async with watched() as sidecar:
        finished = trace(sidecar)
        for ref in "ab":
            await sidecar.do("pay", ref, attributes, fate="reply_lost")
    pairs = {(it.attributes["onceward.action"], it.context.trace_id) for it in finished()}
    assert len(pairs) == len({trace_id for _, trace_id in pairs}) == 2


async def test_what_is_not_sampled_is_not_exported():
    async with watched() as sidecar:
        finished = trace(sidecar, ratio=0)
        await sidecar.do("pay", "a")
        await sidecar.do("pay", "b", {"traceparent": f"00-{TRACE}-{PARENT}-00"})
    assert finished() == ()


async def test_a_handlers_logs_carry_the_ids():
    @handler("log.ids", key="n")
    async def log_ids(ctx, payload: dict) -> dict:
        return structlog.contextvars.merge_contextvars(None, "info", {})

    async with watched(log_ids) as sidecar:
        finished = trace(sidecar)
        action = await sidecar.run(await sidecar.submit(log_ids, {"n": 1}, **TRACED))
    attempt = next(it for it in finished() if it.name == "attempt")
    assert action.result == {"trace_id": TRACE, "span_id": f"{attempt.context.span_id:016x}"}


async def test_a_sidecar_sends_its_spans_to_a_collector_before_it_stops(tmp_path):
    received = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        try:
            async with Office(tmp_path).open(otlp_endpoint=endpoint, shutdown_timeout=600) as it:
                await it.run("pay", "a", attributes=TRACED)
        finally:
            server.shutdown()
    assert {path for path, _ in received} == {"/v1/traces"}
    assert any(bytes.fromhex(TRACE) in body and b"receipt" in body for _, body in received)
