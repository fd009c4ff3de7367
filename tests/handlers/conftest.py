"""The providers' servers, each behind a `proxy`. Programs are started once and shared."""

import ssl
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from tests.handlers import cases
from tests.handlers.proxy import Proxy
from tests.handlers.servers.mail import mail_servers
from tests.handlers.servers.running import Scripted, node, npm_project, program
from tests.handlers.servers.twilio_stand_in import TwilioStandIn
from tests.support.ports import free_port

SERVERS = Path(__file__).with_name("servers")


def _behind(proxy, port, **more):
    return SimpleNamespace(proxy=proxy, direct=f"http://127.0.0.1:{port}", **more)


@pytest.fixture(scope="package")
def certificate(tmp_path_factory):
    """A server's own for 127.0.0.1, as a context and a file, and the file that a client trusts."""
    authority, folder = trustme.CA(), tmp_path_factory.mktemp("tls")
    issued, context = authority.issue_cert("127.0.0.1"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issued.configure_cert(context)
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return SimpleNamespace(context=context, file=folder / "server.pem", ca_file=folder / "ca.pem")


@pytest.fixture(scope="package")
def roundup(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("roundup")
    command = [sys.executable, SERVERS / "roundup_main.py", port]
    with Proxy(port, b"/issue HTTP/1.1") as proxy, program([*command, proxy.url], port, folder):
        yield _behind(proxy, port, folder=folder)


@pytest.fixture(scope="package")
def stripe(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("stripe")
    command = [sys.executable, SERVERS / "stripe_main.py", port]
    with program(command, port, folder), Proxy(port, b"POST /v1/") as proxy:
        yield _behind(proxy, port)


@pytest.fixture(scope="package")
def radicale(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("radicale")
    command = [sys.executable, "-m", "radicale", "--config", "", "--hosts", f"127.0.0.1:{port}"]
    command += ["--auth-type", "none", "--storage-filesystem-folder", folder / "data"]
    with program(command, port, folder), Proxy(port, b"PUT /") as proxy:
        yield _behind(proxy, port)


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("agent")
    built = npm_project(cases.EXAMPLE, "remote-typescript", "build")
    env = {"PORT": str(port), "AGENT_TOKEN": cases.AGENT_TOKEN}
    command = [node(), built / "dist/agent.js"]
    with program(command, port, folder, env), Proxy(port, b"/send HTTP/1.1") as proxy:
        yield _behind(proxy, port, ledger=folder / "ledger.jsonl")


@pytest.fixture(scope="package")
def _mail(tmp_path_factory, certificate):
    with (
        mail_servers(tmp_path_factory.mktemp("mail"), certificate.file) as servers,
        Proxy(servers.smtp_port, b"\r\n.\r\n") as servers.proxy,
    ):
        yield servers


@pytest.fixture
def mail(_mail):
    _mail.reset()
    return _mail


@pytest.fixture
def twilio():
    with TwilioStandIn() as server, Proxy(server.port, b"POST /") as server.proxy:
        yield server


@pytest.fixture
def scripted():
    with Scripted() as server, Proxy(server.port, b"POST /") as server.proxy:
        yield server


@pytest.fixture
def bystander():
    """A server that no configuration names, and that must therefore hear nothing."""
    with Scripted() as server:
        yield server
    assert not server.requests
