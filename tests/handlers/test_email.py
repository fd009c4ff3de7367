"""The `email` handler, against aiosmtpd and pymap."""

import email
import email.policy
import socketserver
import threading

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from onceward.errors import BadInput
from tests.handlers import cases
from tests.handlers.proxy import Proxy
from tests.support.ports import free_port

pytestmark = pytest.mark.servers


@pytest.fixture
def case(mail):
    return cases.email(mail)


def last_message(mail):
    return email.message_from_bytes(mail.envelopes[-1].content, policy=email.policy.default)


@pytest.mark.parametrize(
    "subject", ["=?utf-8?q?Hi=0D=0ABcc:_other@example.org?=", "Grüße 😀 " * 40 + ".", "Bcc: a@b"]
)
async def test_text_arrives_as_written_and_adds_no_header_or_recipient(case, mail, subject):
    text = "Hi\n.\nMAIL FROM:<a@example.org>\nRCPT TO:<other@example.org>\n\nBcc: x\né" + "y" * 2000
    payload = case.fresh(
        subject=subject, text=text, html="<p>Hi</p>", in_reply_to="<1@example.org>"
    )
    action = await case.run(payload)
    got = last_message(mail)
    assert mail.envelopes[-1].rcpt_tos == [payload["to"]]
    assert (got["Subject"], got.get_body("plain").get_content()) == (subject, text)
    assert got["Message-ID"] == action.result["message_id"]
    assert got["Message-ID"] == f"<{action.effects[0]['key']}@example.com>"
    usual = {"Content-Type", "MIME-Version", "From", "To", "Subject", "Date", "Message-ID"}
    assert set(got) == usual | {"In-Reply-To", "References"}


@pytest.mark.parametrize(
    "wrong",
    [
        {"to": "a@example.org, b@example.org"},
        {"to": "a@example.org>\r\nRCPT TO:<b@example.org"},
        {"to": "a@example.org\n"},
        {"to": "a%example.net@example.org"},
        {"to": "=?utf-8?q?b=40example.net=2C?=@example.org"},
        {"subject": "Hi\r\nBcc: b@example.org"},
        {"subject": "Hi\u2028Bcc: b@example.org"},
        {"in_reply_to": "<1@x>\nBcc: b@example.org"},
        {"bcc": "b@example.org"},
    ],
)
async def test_what_could_add_a_header_or_recipient_is_refused(case, wrong):
    with pytest.raises(BadInput, match=next(iter(wrong))):
        await case.run(case.fresh(**wrong))


async def test_a_recipient_outside_the_allowed_domains_gets_nothing(case):
    case.section["allowed_domains"] = ["Example.org"]
    outside = case.fresh(to="a@notexample.org")
    assert ((await case.run(outside)).state, case.count(outside)) == ("failed", 0)
    assert (await case.run(case.fresh())).state == "succeeded"


async def test_without_a_copy_a_lost_reply_is_unknown_and_never_sent_again(case, mail):
    mail.files_copies = False
    case.proxy.lose_reply()
    payload = case.fresh()
    action = await case.run(payload)
    assert (action.state, case.count(payload)) == ("unknown", 1)
    assert "proves nothing" in action.reason


@pytest.mark.parametrize(
    ("at", "reply", "state", "sends"),
    [
        ("to", "450 try later", "succeeded", 2),
        ("to", "550 no such user", "failed", 1),
        ("to", b"550 Empf\xe4nger unbekannt", "failed", 1),
        ("to", "530 log in first", "succeeded", 2),
        ("copy@example.com", "550 no such user", "succeeded", 2),
        ("DATA", "451 try later", "succeeded", 2),
        ("DATA", "554 spam", "failed", 1),
    ],
)
async def test_a_refusal_is_temporary_or_final_by_its_code(case, mail, at, reply, state, sends):
    case.section["copy_to"] = "copy@example.com"
    payload = case.fresh()
    mail.refusals[payload.get(at, at)] = reply
    action = await case.run(payload)
    assert (action.state, action.effects[0]["sends"]) == (state, sends)
    assert case.count(payload) == (state == "succeeded")


@pytest.mark.parametrize("security", ["tls", "starttls"])
async def test_the_password_goes_only_to_a_server_that_is_trusted(
    case, mail, certificate, security
):
    logins = []
    server = Controller(
        mail,
        "127.0.0.1",
        free_port(),
        ready_timeout=60,
        server_hostname="test",
        authenticator=lambda *it: logins.append(it[-1].password) or AuthResult(success=True),
        auth_require_tls=False,
        **{"ssl_context" if security == "tls" else "tls_context": certificate.context},
    )
    login = {"username": "agent", "password": "smtp-password"}
    case.section["smtp"] |= {"port": server.port, "security": security, **login}
    server.start()
    try:
        action = await case.run(case.fresh(), max_attempts=1)
        assert (action.state, action.effects[0]["state"], logins) == ("failed", "not_applied", [])
        case.section["smtp"]["ca_file"] = certificate.ca_file
        assert ((await case.run(case.fresh())).state, logins) == ("succeeded", [b"smtp-password"])
    finally:
        server.stop()


@pytest.mark.parametrize("security", ["tls", "starttls"])
async def test_a_copy_is_looked_for_only_on_a_server_that_is_trusted(
    case, mail, certificate, security
):
    with Proxy(mail.imap_port, b"", certificate.context if security == "tls" else None) as front:
        case.section["imap"] |= {"port": front.port, "security": security}
        case.proxy.lose_reply()
        action = await case.run(case.fresh(), backoff=300)
        assert (action.state, b"LOGIN" in front.sent) == ("unknown", False)
        assert "CERTIFICATE_VERIFY_FAILED" in action.reason

        case.section["imap"]["ca_file"] = certificate.ca_file
        case.proxy.lose_reply()
        action = await case.run(payload := case.fresh())
        assert (action.state, case.count(payload)) == ("succeeded", 1)
        # The proxy is the end of `tls`, and only a bystander of `starttls`.
        assert (b"LOGIN" in front.sent) == (security == "tls")


async def test_a_wrong_mailbox_and_an_oversized_answer_are_no_evidence(case):
    class Boastful(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"* OK hello\r\n")
            self.rfile.readline()
            self.wfile.write(b"* CAPABILITY {9000000000}\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Boastful) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            for change, cause in (
                ({"mailbox": "No such"}, "correct imap.mailbox"),
                ({"port": server.server_address[1]}, "more than 1000000 bytes"),
            ):
                case.section["imap"] |= change
                case.proxy.lose_reply()
                action = await case.run(case.fresh(), backoff=300)
                assert action.state == "unknown"
                assert cause in action.reason
        finally:
            server.shutdown()
