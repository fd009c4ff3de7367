"""aiosmtpd, filing a copy of each message in pymap as a mail provider does."""

import imaplib
import sys
from contextlib import contextmanager
from pathlib import Path

from aiosmtpd.controller import Controller

from tests.handlers.servers.running import program
from tests.support.ports import free_port

USER, PASSWORD = "agent@example.com", "mail-password"


class Mail:
    def __init__(self):
        self.smtp_port, self.imap_port = free_port(), free_port()
        self.envelopes = []
        self.reset()

    def reset(self):
        self.files_copies = True
        self.refusals = {}
        """SMTP replies, by recipient or for "DATA". Each is given once."""
        self.failure = None
        """The reply to the next message, given after that has been delivered."""
        self.copies = lambda content: [content]

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refusals:
            return self.refusals.pop(address)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if "DATA" in self.refusals:
            return self.refusals.pop("DATA")
        self.envelopes.append(envelope)
        if self.files_copies:
            with imaplib.IMAP4("127.0.0.1", self.imap_port) as imap:
                imap.login(USER, PASSWORD)
                for copy in self.copies(envelope.content):
                    assert imap.append("INBOX", None, None, copy)[0] == "OK"
        reply, self.failure = self.failure, None
        return reply or "250 OK"


@contextmanager
def mail_servers(folder, certificate):
    mail = Mail()
    pymap = [Path(sys.executable).with_name("pymap"), "--host", "127.0.0.1"]
    pymap += ["--cert", certificate, "--key", certificate]
    pymap += ["--port", mail.imap_port, "--no-service", "managesieve", "--no-service", "admin"]
    pymap += ["dict", "--demo-user", USER, "--demo-password", PASSWORD]
    smtp = Controller(mail, "127.0.0.1", mail.smtp_port, ready_timeout=60, server_hostname="test")
    with program(pymap, mail.imap_port, folder):
        smtp.start()
        try:
            yield mail
        finally:
            smtp.stop()
