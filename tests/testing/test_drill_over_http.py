"""The drill against a provider on a real socket, with the clients that handlers really use."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from onceward import NotApplied, Rejected, effect, resource
from onceward.testing import DrillFailed, drill
from tests.testing.bank import SAMPLE, Bank, Order, handler_of


@pytest.fixture
def bank():
    bank = Bank()

    class Requests(BaseHTTPRequestHandler):
        def do_POST(self):
            order = Order.model_validate_json(self.rfile.read(int(self.headers["content-length"])))
            self.answer(bank.book(self.path[1:], order))

        def do_GET(self):
            self.answer(bank.search(self.path[1:]))

        def answer(self, value):
            body = json.dumps(value).encode()
            self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))

    with ThreadingHTTPServer(("127.0.0.1", 0), Requests) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        bank.url = f"http://127.0.0.1:{server.server_port}/"
        yield bank
        server.shutdown()


def with_httpx(url, careless, **terms):
    refusal = httpx2.TimeoutException if careless else httpx2.ConnectError

    @resource
    async def client():
        async with httpx2.AsyncClient(base_url=url, trust_env=False, verify=False) as opened:
            yield opened

    @effect(**terms)
    async def charge(key: str, order: Order) -> dict[str, int]:
        try:
            return (await client().post(key, json=order.model_dump())).json()
        except refusal as error:
            raise NotApplied("no answer") from error

    @charge.lookup
    async def find(key: str, order: Order) -> list[dict]:
        return (await client().get(key)).json()

    return handler_of(charge)


def with_urllib(url, careless, **terms):
    refusal = TimeoutError if careless else ConnectionRefusedError

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @effect(**terms)
    def charge(key: str, order: Order) -> dict:
        try:
            with opener.open(url + key, order.model_dump_json().encode()) as response:
                return json.load(response)
        except refusal as error:
            raise NotApplied("no answer") from error

    @charge.lookup
    def find(key: str, order: Order) -> list[dict]:
        with opener.open(url + key) as response:
            return json.load(response)

    return handler_of(charge)


@pytest.mark.parametrize("client", [with_httpx, with_urllib])
async def test_a_careful_effect_passes(bank, client):
    pay = client(bank.url, False, timeout=30, settle=300)
    report = await drill(pay, SAMPLE, count=bank.count, compare=True)
    assert {path.onceward.verdict for path in report.paths} == {"effect"}
    assert report["charge:read-reset"].without.verdict == "duplicate"


@pytest.mark.parametrize("client", [with_httpx, with_urllib])
async def test_an_effect_that_takes_a_timeout_for_a_refusal_is_named(bank, client):
    with pytest.raises(DrillFailed, match="false_refusal: 'charge' raised NotApplied"):
        await drill(client(bank.url, True, timeout=30, settle=300), SAMPLE, count=bank.count)


async def test_in_real_time_a_lost_request_is_sent_again_only_after_settle(bank):
    pay = with_httpx(bank.url, False, timeout=2, settle=0.5)
    report = await drill(pay, SAMPLE, count=bank.count, real_time=True)
    assert report["charge:request-lost"].seconds > 2.5
    assert len(bank.ledger) == len(report.paths)


def reads_an_id(answer):
    return {"id": answer.raise_for_status().json()["id"]}


def reads_a_list(answer):
    return answer.raise_for_status().json()


def refuses_an_error_body(answer):
    if "error" in answer.raise_for_status().json():
        raise Rejected("the body says so")
    return answer.json()


def refuses_any_error(answer):
    if answer.is_error:
        raise NotApplied("it failed")
    return reads_an_id(answer)


@pytest.mark.parametrize(
    ("result", "matches", "failed"),
    [
        (reads_an_id, reads_a_list, {}),
        (refuses_an_error_body, reads_a_list, {}),
        (lambda it: it.raise_for_status() and {}, reads_a_list, {}),
        (reads_a_list, reads_a_list, {"odd-answer": "false_success"}),
        (lambda it: {}, reads_a_list, {"error-before": "false_success"}),
        (refuses_any_error, reads_a_list, {"error-after": "false_refusal"}),
        (
            reads_an_id,
            lambda it: [] if it.is_error else it.json(),
            {"reply-lost": "lookup_guesses"},
        ),
        (
            reads_an_id,
            lambda it: [one for one in reads_a_list(it) if "id" in one],
            {"reply-lost": "lookup_guesses"},
        ),
        (
            reads_an_id,
            lambda it: [reads_a_list(it)] if "error" in it.text else it.json(),
            {"reply-lost": "lookup_guesses"},
        ),
    ],
)
async def test_what_is_made_of_an_odd_answer_is_judged(bank, result, matches, failed):
    @resource
    def client():
        with httpx2.Client(base_url=bank.url, trust_env=False, verify=False) as opened:
            yield opened

    @effect(timeout=30, settle=30)
    def charge(key: str, order: Order) -> dict:
        return result(client().post(key, json=order.model_dump()))

    @charge.lookup
    def find(key: str, order: Order) -> list[dict]:
        client().get("first-page")
        return matches(client().get(key))

    only = [f"charge:{it}" for it in ("reply-lost", "error-before", "error-after", "odd-answer")]
    try:
        report = await drill(handler_of(charge), SAMPLE, count=bank.count, only=only)
    except DrillFailed as failure:
        report = failure.report
    found = {it.name[7:]: it.mistakes[0].code for it in report.paths if not it.passed}
    assert found == failed
