"""Email over SMTP, with a Message-ID by which a copy is found again over IMAP."""

import asyncio
import imaplib
import re
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from email import message_from_bytes
from email.header import Header
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from email.utils import formataddr, formatdate
from typing import Any, Literal, Self

import aiosmtplib
from pydantic import BaseModel, Field, model_validator

from onceward import Handler, NotApplied, Rejected, Secret, effect
from onceward_handlers.common.actions import Fixed, Names
from onceward_handlers.common.config import (
    Address,
    CaFile,
    Closed,
    Line,
    Reference,
    Seconds,
    Text,
    Timeout,
    is_loopback,
)
from onceward_handlers.common.outcomes import Ambiguous

_QUOTABLE = r"^[ !#-\[\]-~]+$"
_MAX_IMAP_BYTES = 1_000_000

# These match a reply's code and text, which may begin with an enhanced status code (RFC 3463).
_ABOUT_US = re.compile(
    r"53\d|5\d\d 5\.([357]\.|1\.[78]\b)"
    r"|5\d\d (?!5\.(1\.[1-9]|2\.)).*\b(relay|auth|log ?in|sender|helo|client host)",
    re.IGNORECASE | re.DOTALL,
)
"""Before the content: a refusal of our login, host or sender, which servers hold until RCPT."""
_DEFERRED = re.compile(
    r"4\d\d 4\.([12567]\.|3\.[12]\b)|45[02] (?!4\.)|53\d"
    r"|4\d\d (.*gr[ae]y-?list|(please )?try (again )?later\W*$)",
    re.IGNORECASE | re.DOTALL,
)
"""After the content: the server chose not to take it yet, as in greylisting or over a quota."""
_REFUSED = re.compile(r"5\d\d (?!5\.4\.[127]\b)")
"""After the content: a refusal for good, unless it says that the next server gave no answer."""


class Server(Closed):
    host: str = Field(pattern=r"^[A-Za-z0-9.:_-]+$")
    port: int = Field(ge=1, le=65535)
    security: Literal["tls", "starttls", "none"] = "tls"
    insecure: bool = False
    ca_file: CaFile | None = None
    username: str | None = Field(default=None, pattern=_QUOTABLE)
    password: Secret | None = None

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password go together")
        if self.security == "none" and not (self.insecure or is_loopback(self.host)):
            raise ValueError("security is none; use tls or starttls, or set insecure: true")
        return self

    def tls(self) -> ssl.SSLContext | None:
        return None if self.security == "none" else ssl.create_default_context(cafile=self.ca_file)


class Mailbox(Server):
    username: str = Field(pattern=_QUOTABLE)
    password: Secret
    mailbox: str = Field(pattern=_QUOTABLE)

    @model_validator(mode="after")
    def _check_password(self) -> Self:
        """Or the mistake would first show after a lost reply, when the lookup is needed."""
        password = self.password.get_secret_value()
        if not (password.isascii() and password.isprintable()):
            raise ValueError("the password must be one line of ASCII, as IMAP's LOGIN requires")
        return self


class Config(Fixed):
    smtp: Server
    imap: Mailbox | None = None
    sender: Address
    sender_name: Line = ""
    copy_to: Address | None = None
    allowed_domains: Names = Field(default=[])
    timeout: Timeout = 60
    settle: Seconds = 300


class Message(Closed):
    reference: Reference
    to: Address = Field(description="One recipient.")
    subject: Line = Field(min_length=1, max_length=500)
    text: Text
    html: Text | None = None
    in_reply_to: str | None = Field(
        default=None,
        pattern=r"^<[!-;=?-~]{3,250}>$",
        description="The Message-ID that this answers, in angle brackets.",
    )


class Sent(BaseModel):
    message_id: str


def build(section: Any) -> Iterator[Handler]:
    config = Config.model_validate(section)
    domain, smtp_tls = config.sender.rpartition("@")[2], config.smtp.tls()
    allowed = {name.lower() for name in config.allowed_domains}

    def sent(key: str) -> Sent:
        return Sent(message_id=f"<{key}@{domain}>")

    @effect(provider="email", timeout=config.timeout, settle=config.settle)
    async def message(key: str, request: Message) -> Sent | None:
        """Send one email to one recipient."""
        if allowed and request.to.rpartition("@")[2].lower() not in allowed:
            raise Rejected("the recipient is in none of allowed_domains")
        await _submit(config, smtp_tls, request.to, _compose(config, request, sent(key)))
        return sent(key)

    if imap := config.imap:
        # A server can take a message and file no copy, or file it late.
        @message.lookup(proves_absence=False)
        def find_copies(key: str, request: Message) -> list[Sent]:
            return [sent(key)] * _count_sends(imap, sent(key).message_id, config.timeout)

    yield config.declare("email.message.send", message, Message)


def _compose(config: Config, request: Message, sent: Sent) -> bytes:
    mail: MIMEText | MIMEMultipart = MIMEText(request.text, "plain", "utf-8")
    if request.html:
        mail = MIMEMultipart("alternative", None, [mail, MIMEText(request.html, "html", "utf-8")])
    mail["From"] = formataddr((config.sender_name, config.sender))
    mail["To"] = request.to
    # Text that looks like an encoded word is encoded too, or a reader would decode it.
    plain = request.subject.isascii() and "=?" not in request.subject
    mail["Subject"] = Header(
        request.subject, None if plain else "utf-8", header_name="Subject"
    ).encode()
    mail["Date"] = formatdate(usegmt=True)
    mail["Message-ID"] = sent.message_id
    if request.in_reply_to:
        mail["In-Reply-To"] = mail["References"] = request.in_reply_to
    return mail.as_bytes(policy=mail.policy.clone(linesep="\r\n"))


async def _submit(config: Config, tls: ssl.SSLContext | None, to: str, content: bytes) -> None:
    server = config.smtp
    smtp = aiosmtplib.SMTP(
        hostname=server.host,
        port=server.port,
        username=server.username,
        password=server.password.get_secret_value() if server.password else None,
        local_hostname=config.sender.rpartition("@")[2],
        use_tls=server.security == "tls",
        start_tls=server.security == "starttls",
        tls_context=tls,
        timeout=None,
    )
    with closing(smtp):
        await _open_envelope(smtp, config, to)
        # The client's own `data` does not tell a reply to DATA from one to the final dot.
        assert smtp.protocol
        lines = content.removesuffix(b"\r\n") + b"\r\n"
        smtp.protocol.write(lines.replace(b"\n.", b"\n..") + b".\r\n")
        _require_taken(await smtp.protocol.read_response())
        with suppress(aiosmtplib.SMTPException, OSError):  # The message is the server's by now.
            await smtp.quit(timeout=0.25)


async def _open_envelope(smtp: aiosmtplib.SMTP, config: Config, to: str) -> None:
    """No part of the message has left yet, so every failure here proves that none was sent."""
    try:
        async with asyncio.timeout(config.timeout / 2):
            await smtp.connect()
            await smtp.mail(config.sender)
            for recipient in dict.fromkeys(filter(None, [to, config.copy_to])):
                await smtp.rcpt(recipient)
            if (reply := await smtp.execute_command(b"DATA")).code != 354:
                raise aiosmtplib.SMTPDataError(reply.code, reply.message)
    except (aiosmtplib.SMTPException, OSError) as error:
        if isinstance(error, aiosmtplib.SMTPRecipientRefused) and error.recipient == to:
            words = f"{error.code} {error.message}".replace(to, "")
            if error.code >= 500 and not _ABOUT_US.match(words):
                raise Rejected(f"SMTP {error.code}: {error.message}") from None
        raise NotApplied(f"before the message was sent: {str(error) or 'no answer'}") from None


def _require_taken(reply: aiosmtplib.SMTPResponse) -> None:
    """A relay that reports a failure of its own may have passed the message on before it."""
    if reply.code == 250:
        return
    words, reason = f"{reply.code} {reply.message}", f"SMTP {reply.code}: {reply.message}"
    if _DEFERRED.match(words):
        raise NotApplied(reason)
    raise Rejected(reason) if _REFUSED.match(words) else Ambiguous(reason)


class _Bounded(imaplib.IMAP4):
    """imaplib bounds a line, but neither a literal nor the number of lines."""

    _left = _MAX_IMAP_BYTES

    def read(self, size: int) -> bytes:
        self._spend(size)
        return super().read(size)

    def readline(self) -> bytes:
        line = super().readline()
        self._spend(len(line))
        return line

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(f"the IMAP server sent more than {_MAX_IMAP_BYTES} bytes")


class _BoundedTls(_Bounded, imaplib.IMAP4_SSL):
    pass


def _count_sends(box: Mailbox, message_id: str, timeout: float) -> int:
    """One send can leave several copies, such as the server's and `copy_to`. They share a Date."""
    imap: imaplib.IMAP4
    if box.security == "tls":
        imap = _BoundedTls(box.host, box.port, ssl_context=box.tls(), timeout=timeout)
    else:
        imap = _Bounded(box.host, box.port, timeout)
    try:
        if box.security == "starttls":
            imap.starttls(box.tls())
        imap.login(f'"{box.username}"', box.password.get_secret_value())
        if imap.select(f'"{box.mailbox}"', readonly=True)[0] != "OK":
            raise ValueError(f"cannot open the mailbox {box.mailbox}; correct imap.mailbox")
        status, lines = imap.search(None, "HEADER", "Message-ID", f'"{message_id}"')
        if status != "OK":
            raise ValueError("the IMAP server refused the search")
        if not (numbers := b" ".join(filter(None, lines)).decode().split()):
            return 0
        _, parts = imap.fetch(",".join(numbers), "(BODY.PEEK[HEADER.FIELDS (MESSAGE-ID DATE)])")
        copies = [message_from_bytes(part[1]) for part in parts if isinstance(part, tuple)]
        return len({it["Date"] for it in copies if message_id in it.get("Message-ID", "")})
    finally:
        with suppress(OSError):
            imap.shutdown()
