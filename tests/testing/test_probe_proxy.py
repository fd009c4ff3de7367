"""The probe's proxy is not noticed by a client, until it strikes."""

import asyncio
import gzip
import ssl
from contextlib import asynccontextmanager

import httpx2
import pytest
import trustme

from onceward.testing.probe import proxy as proxy_module
from onceward.testing.probe.proxy import Proxy, Upstream
from onceward.testing.probe.redaction import Secrets
from tests.handlers.servers.running import Scripted


@asynccontextmanager
async def through(url):
    proxy = Proxy(Upstream(url, Secrets([])), None, "", late=60, timeout=60)
    async with (
        proxy.serving() as base,
        httpx2.AsyncClient(base_url=base, trust_env=False) as client,
    ):
        yield proxy, client


async def test_chunked_and_compressed_bodies_pass_unchanged_on_one_connection():
    packed = gzip.compress(b"cents=1200")

    async def chunks():
        yield packed[:5]
        yield packed[5:]

    with Scripted(lambda _: (201, packed, {"content-encoding": "gzip"})) as provider:
        async with through(f"{provider.url}/v2/") as (_, client):
            headers = {"content-encoding": "gzip", "expect": "100-continue"}
            replies = [await client.post("a%2Fb?q=%20", content=chunks(), headers=headers)]
            replies.append(await client.post("empty"))

    assert [(it.status_code, it.text) for it in replies] == [(201, "cents=1200")] * 2
    assert len({id(it.extensions["network_stream"]) for it in replies}) == 1
    first, second = provider.requests
    assert (first.target, first.body, second.body) == ("/v2/a%2Fb?q=%20", packed, b"")
    assert first.headers["host"] == f"127.0.0.1:{provider.port}"


async def test_a_reply_is_passed_on_while_it_streams():
    seen = asyncio.Event()

    async def stream(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\none\n\r\n")
        await seen.wait()
        writer.write(b"4\r\ntwo\n\r\n0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(stream, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with through(url) as (_, client), client.stream("GET", "/events") as reply:
            lines = [(line, seen.set())[0] async for line in reply.aiter_lines()]
    assert lines == ["one", "two"]


async def test_a_redirect_within_the_upstream_comes_back_through_the_proxy():
    def answer(request):
        return (
            (307, b"", {"location": f"{provider.url}/new"}) if request.path == "/old" else (200, {})
        )

    with Scripted(answer) as provider:
        async with through(provider.url) as (proxy, client):
            await client.post("/old", follow_redirects=True)
    assert [(it.path, it.status) for it in proxy.sent] == [("/old", 307), ("/new", 200)]


@pytest.mark.parametrize(("trusted", "status"), [(True, 200), (False, 502)])
async def test_an_https_upstream_must_have_a_trusted_certificate(
    tmp_path, monkeypatch, trusted, status
):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with Scripted(tls=tls) as provider:
        async with through(provider.url) as (proxy, client):
            assert (await client.post("/charges")).status_code == status
    assert (len(provider.requests), "certificate" in proxy.error) == (trusted, not trusted)


async def test_nothing_is_forwarded_to_another_server(monkeypatch):
    with Scripted() as other, Scripted(lambda _: (307, b"", {"location": other.url})) as provider:
        monkeypatch.setenv("HTTP_PROXY", other.url)
        async with through(provider.url) as (_, client):
            reply = await client.post("/charges", headers={"host": f"127.0.0.1:{other.port}"})
            assert reply.headers["location"] == other.url
            async with httpx2.AsyncClient(proxy=str(client.base_url), trust_env=False) as mistaken:
                assert (await mistaken.post(other.url)).status_code == 400
    assert (len(provider.requests), other.requests) == (1, [])


async def test_a_body_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(proxy_module, "MAX_BODY", 10)
    with Scripted() as provider:
        async with through(provider.url) as (proxy, client):
            assert (await client.post("/files", content=b"x" * 11)).status_code == 413
    assert (provider.requests, "body is over" in proxy.error) == ([], True)
