"""The `email` handler, against aiosmtpd and pymap."""

import email
import email.policy
import re
import socketserver
import threading

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import SMTP, AuthResult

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
    assert not re.search(rb"(?<!\r)\n", mail.envelopes[-1].content)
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
        ("to", "554 5.7.1 Relay access denied", "succeeded", 2),
        ("to", "550 5.7.54 Not from here", "succeeded", 2),
        ("to", "550 relay not permitted", "succeeded", 2),
        ("to", "550 5.1.0 Sender address rejected", "succeeded", 2),
        ("to", "550 5.1.1 User unknown in relay recipient table", "failed", 1),
        ("to", "550 <author@example.org> is unknown", "failed", 1),
        ("DATA", "451 4.7.1 Come back in a minute", "succeeded", 2),
        ("DATA", "451 Greylisted for 60 seconds", "succeeded", 2),
        ("DATA", "452 4.3.1 Out of disk", "succeeded", 2),
        ("DATA", "554 5.7.1 Looks like spam", "failed", 1),
        ("copy@example.com", "550 no such user", "succeeded", 2),
        ("DATA", "451 try later", "succeeded", 2),
        ("DATA", "554 spam", "failed", 1),
    ],
)
async def test_a_refusal_is_temporary_or_final_by_its_code(case, mail, at, reply, state, sends):
    case.section["copy_to"] = "copy@example.com"
    payload = case.fresh(to="author@example.org")
    before = case.count(payload)
    mail.refusals[payload.get(at, at)] = reply
    action = await case.run(payload)
    assert (action.state, action.effects[0]["sends"]) == (state, sends)
    assert case.count(payload) - before == (state == "succeeded")


@pytest.mark.parametrize("files_copies", [True, False])
@pytest.mark.parametrize(
    "reply",
    [
        "451 4.3.0 Please try again later",
        "451 4.4.2 Lost the next server",
        "421 4.4.1 No answer",
        "450 4.4.0 Upstream error",
        "451 The upstream timed out, try again later",
        "554 5.4.7 The next server took too long",
    ],
)
async def test_a_servers_own_failure_after_the_content_is_no_refusal(
    case, mail, reply, files_copies
):
    mail.failure, mail.files_copies = reply, files_copies
    action = await case.run(payload := case.fresh(), backoff=300)
    assert (action.state, case.count(payload)) == ("succeeded" if files_copies else "unknown", 1)


@pytest.mark.parametrize("reply", ["451 4.3.0 Queue error", "554 5.7.1 Access denied"])
async def test_a_refusal_of_the_data_command_is_tried_again(case, monkeypatch, reply):
    replies, take = [reply], SMTP.smtp_DATA

    async def refuse_once(server, argument):
        await (server.push(replies.pop()) if replies else take(server, argument))

    monkeypatch.setattr(SMTP, "smtp_DATA", refuse_once)
    action = await case.run(payload := case.fresh())
    assert (action.state, action.effects[0]["sends"], case.count(payload)) == ("succeeded", 2, 1)


@pytest.mark.parametrize(("year", "effect"), [(b" 20", "applied"), (b" 19", "duplicate")])
async def test_two_copies_are_a_duplicate_only_if_their_dates_differ(case, mail, year, effect):
    mail.copies = lambda it: [it, re.sub(rb" 20(?=\d\d \d\d:)", year, it)]
    case.proxy.lose_reply()
    assert (await case.run(case.fresh())).effects[0]["state"] == effect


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
        assert (action.state, action.effects[0]["state"], logins) == ("stalled", "not_applied", [])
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
