"""Clients that send half a request, or read no answer."""

import asyncio
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, suppress

import httpx2
import pytest
import uvicorn
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from onceward.app import serving
from onceward.app.serving import Limits, config_of, listen
from tests.api.desk import new_order, open_desk
from tests.support.ports import free_port
from tests.support.sidecars import environment

HALF_A_HEAD = b"GET /healthz HTTP/1.1\r\nHo"
HALF_A_BODY = b"POST /v1/actions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 300000\r\n\r\n{"


def get(path):
    return b"GET %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path.encode()


def connect(port, sent):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", port))
    with suppress(ConnectionError):
        client.sendall(sent)
    return client


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class Site:
    """/large answers with a megabyte, /held once released, and /early before it has the body."""

    def __init__(self):
        self.limits = Limits(max_waiters=0)
        self.released = asyncio.Event()
        self.clients = ExitStack()

    async def app(self, scope, receive, send):
        if scope["path"] == "/held":
            await self.released.wait()
        with suppress(ClientDisconnect):
            if scope["path"] != "/early":
                await Request(scope, receive).body()
            await Response(b"x" * (2**20 if scope["path"] == "/large" else 1))(scope, receive, send)

    async def connect(self, sent):
        return self.clients.enter_context(await asyncio.to_thread(connect, self.port, sent))

    async def status(self, client):
        return int((await asyncio.to_thread(client.recv, 12))[9:])

    def has(self, client):
        return any(it.client == client.getsockname() for it in self.open)

    @asynccontextmanager
    async def serving(self):
        server, listener = (
            uvicorn.Server(config_of(self.app, self.limits)),
            listen(("127.0.0.1", 0)),
        )
        self.port, self.open = listener.getsockname()[1], server.server_state.connections
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            with self.clients:
                yield self
        finally:
            self.released.set()
            server.should_exit = True
            await task
        assert not self.limits.awaited and not self.limits.at_work


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["console's loop", "sidecar's loop"])
def run(request, caplog):
    async def served(test):
        async with Site().serving() as site:
            await test(site)

    yield lambda test: request.param(served(test))
    assert not [it for it in caplog.get_records("call") if it.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("wait", "sent"),
    [
        ("head", b""),
        ("head", HALF_A_HEAD),
        ("head", get("/") + HALF_A_HEAD),
        ("head", HALF_A_BODY.replace(b"/v1/actions", b"/early")),
        ("body", HALF_A_BODY),
        ("read", get("/large")),
    ],
    ids=["nothing", "head", "second head", "ignored body", "body", "unread answer"],
)
def test_each_wait_for_a_client_ends_even_if_it_trickles(run, monkeypatch, wait, sent):
    deadlines = dict.fromkeys(serving.DEADLINES_S, 600) | {wait: 0.1}
    monkeypatch.setattr(serving, "DEADLINES_S", deadlines)

    async def test(site):
        client = await site.connect(sent)
        await site.connect(get("/held"))  # Once this is at work, the first has been accepted.
        await until(lambda: any(it.scope["path"] == "/held" for it in site.limits.at_work))

        def trickle():
            with suppress(ConnectionError):
                client.send(b"o" if sent else b"")
            return not site.has(client)

        await until(trickle)
        assert len(site.open) == 1

    run(test)


def test_at_the_cap_requests_are_refused_and_probes_are_answered(run):
    async def test(site):
        site.limits.max_requests, site.limits.max_connections = 10, 12
        held = [await site.connect(get("/held")) for _ in range(10)]
        await until(lambda: len(site.limits.at_work) == 10)
        halves = [await site.connect(HALF_A_HEAD) for _ in range(10)]
        paths = ("/", "/healthz", "/readyz", "/metrics")
        answers = [await site.status(await site.connect(get(path))) for path in paths]
        assert answers == [429, 200, 200, 200]
        await until(lambda: len(site.open) <= 12)
        assert not any(map(site.has, halves[:-1]))
        site.released.set()
        assert await site.status(held[-1]) == 200

    run(test)


@pytest.mark.parametrize("sent", [get("/large"), HALF_A_BODY + b" " * 290_000], ids=["out", "in"])
def test_the_longest_wait_ends_when_all_of_them_hold_too_many_bytes(run, monkeypatch, sent):
    monkeypatch.setattr(serving, "DEADLINES_S", dict.fromkeys(serving.DEADLINES_S, 600))
    monkeypatch.setattr(serving, "MAX_HELD_BYTES", 2**20)

    async def test(site):
        quiet = await site.connect(b"")
        clients = [await site.connect(sent) for _ in range(8)]
        await until(lambda: site.has(clients[-1]) and not any(map(site.has, clients[:3])))
        assert site.has(quiet)

    run(test)


def flood(stack, process, port, sent):
    """More connections than the process has files."""
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (500, 500))
    for _ in range(60):
        for _ in range(10):
            stack.enter_context(connect(port, sent))
        with connect(port, get("/healthz")) as probe:
            yield probe.recv(12)[9:]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="prlimit")
def test_a_sidecar_and_a_console_go_on_under_more_half_requests_than_files(tmp_path):
    with open_desk(tmp_path, max_waiters=1) as desk, ExitStack() as stack:
        for sent in (HALF_A_HEAD, HALF_A_BODY):
            with ExitStack() as halves:
                assert set(flood(halves, desk.sidecar.process, desk.sidecar.port, sent)) == {b"200"}
                order = new_order()
                assert desk.propose("shop.lookup", order, wait=60).json()["state"] == "succeeded"
                assert desk.effects(order) == 1

        port = free_port()
        settings = {"embedded": True, "data_dir": tmp_path / "data", "http": f"127.0.0.1:{port}"}
        command = [sys.executable, "-m", "onceward", "console"]
        console = subprocess.Popen(command, env=environment(settings), stdout=subprocess.PIPE)
        stack.enter_context(console)
        stack.callback(console.kill)
        assert b"/console/" in console.stdout.readline()
        assert set(flood(stack, console, port, HALF_A_HEAD)) == {b"404"}
        page = httpx2.get(f"http://127.0.0.1:{port}/", follow_redirects=True, trust_env=False)
        assert "Sign in" in page.text


def test_few_files_lower_the_limits(monkeypatch):
    monkeypatch.setattr(serving.os, "sysconf", lambda _: 1024)
    few = Limits(1000)
    assert few.max_waiters < few.max_requests < few.max_connections < 1024 - 300


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_the_wildcard_takes_both_families_or_the_one_that_there_is(monkeypatch, has_ipv6):
    if has_ipv6:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6")
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    with listen(("::", 0)) as listener:  # Nothing is served on it.
        assert listener.family == (socket.AF_INET6 if has_ipv6 else socket.AF_INET)
        for host in ["127.0.0.1", "::1"][: 1 + has_ipv6]:
            socket.create_connection((host, listener.getsockname()[1]), 5).close()
