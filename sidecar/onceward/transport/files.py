"""Events from a file: JSON Lines, a JSON array or pretty-printed objects.

The text is cut into entries before any is parsed, so that a broken one spoils no other.
"""

import asyncio
import codecs
import re
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import nullcontext, suppress
from difflib import get_close_matches
from functools import partial
from io import FileIO
from pathlib import Path
from select import select
from typing import BinaryIO, NamedTuple

from msgspec import Struct

from onceward.core import jsonvalue
from onceward.core.text import detect_encoding
from onceward.errors import BadInput, SetupError
from onceward.transport.cloudevents import STRUCTURED, complete
from onceward.transport.message import Message

MAX_KEPT_CHARS = 1024 * 1024
"""An entry is cut off here, so memory stays small whatever the file holds."""

_CHUNK_BYTES = 64 * 1024
_KEEP_BYTES = "onceward.keep_bytes"
_KEPT_BYTE = re.compile("([\udc00-\udcff])")
_BLANKS = re.compile("[ \t\ufeff]*")  # Joining files leaves a BOM at the start of a line.
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_UP_TO_BRACKET = re.compile(r'(?:[^"{}\[\]\r\n]++|"(?:[^"\\\r\n]++|\\[^\r\n])*+")*+')
_IN_STRING = re.compile(r'[^"\\\r\n]*')
_BARE_WORD = re.compile(r'[^",\]\r\n]*')
_LINE_END = ("\r", "\n", "")


def _keep_bytes(error: UnicodeError) -> tuple[str, int]:
    """Like `surrogateescape`, which cannot carry the bytes below 128 that UTF-16 errors have."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_KEEP_BYTES, _keep_bytes)


class FileEntry(NamedTuple):
    line: int
    indent: int
    text: str
    encoding: str
    unclosed_array: bool = False

    def original(self) -> bytes:
        """The bytes as they are in the file."""
        parts = _KEPT_BYTE.split(self.text)
        return b"".join(
            bytes([ord(part) - 0xDC00]) if index % 2 else part.encode(self.encoding)
            for index, part in enumerate(parts)
        )

    def undecodable_line(self) -> int | None:
        found = _KEPT_BYTE.search(self.text)
        if found is None:
            return None
        return self.line + len(re.findall(r"\r\n?|\n", self.text[: found.start()]))


def split_entries(read: Callable[[int], bytes]) -> Iterator[FileEntry]:
    """Each line, pretty-printed object or element of a leading array, with its first line.

    `read` gives up to so many bytes, and none only at the end.
    """
    text = _Text(read)
    first = True
    while ahead := text.skip_space():
        if first and ahead == "[":
            yield from _elements(text)
            continue
        line, indent = text.begin()
        if ahead != "{" or _scan(text, nests_after="[" if first else ""):
            text.take(_REST_OF_LINE)
        first = False
        yield FileEntry(line, indent, text.end(), text.encoding)


def _elements(text: "_Text") -> Iterator[FileEntry]:
    opening = FileEntry(text.line, text.indent, "[", text.encoding, unclosed_array=True)
    text.step()
    while ahead := text.skip_space():
        if ahead in ",]":
            text.step()
            if ahead == "]":
                return
            continue
        line, indent = text.begin()
        if ahead in "{[":
            _scan(text, nests_after="[:")
        elif ahead == '"':
            _skip_string(text)
        else:
            text.take(_BARE_WORD)
        yield FileEntry(line, indent, text.end(), text.encoding)
    yield opening


def _scan(text: "_Text", *, nests_after: str) -> bool:
    """Move past one bracketed value. False if it is cut short by the next entry or the end.

    Only layout can tell a cut-off entry from one that goes on: a line that opens an object and is
    indented no deeper than the entry starts the next one, unless the entry nests without indenting.
    """
    indent, depth, flat = text.indent, 0, False
    while True:
        text.take(_UP_TO_BRACKET)
        ahead = text.peek()
        if ahead == '"':
            _skip_string(text)
        elif ahead in _LINE_END:
            last = text.last
            ahead = text.skip_space()
            if not ahead:
                return False
            if text.indent <= indent:
                flat = flat or ahead == '"' or (ahead == "{" and last in nests_after)
                if not flat and ahead not in "}],":
                    return False
        else:
            text.step()
            depth += 1 if ahead in "{[" else -1
            if depth == 0:
                return True


def _skip_string(text: "_Text") -> None:
    """Move past a string that spans two chunks, or is still open at the end of its line."""
    text.step()
    while True:
        text.take(_IN_STRING)
        if text.peek() in _LINE_END or text.step() == '"':
            return
        if text.peek() not in _LINE_END:
            text.step()


class _Text:
    """A cursor over decoded text that counts lines and keeps what it passes after `begin`."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        head = b""
        while len(head) < 4 and (more := self._read(4 - len(head))):
            head += more
        self.encoding = detect_encoding(head)
        self.line = 1
        self.indent = 0
        self.last = ""  # The last character passed that is not white space.
        self._decoder = codecs.getincrementaldecoder(self.encoding)(_KEEP_BYTES)
        self._chunk = self._decoder.decode(head)
        self._at = 0
        self._ended = False
        self._kept: list[str] = []
        self._room = 0

    def peek(self) -> str:
        """The next character, or nothing at the end."""
        while self._at == len(self._chunk):
            if self._ended:
                return ""
            data = self._read(_CHUNK_BYTES)
            self._ended = not data
            self._chunk, self._at = self._decoder.decode(data, self._ended), 0
        return self._chunk[self._at]

    def step(self) -> str:
        return self._pass(self._at + 1)

    def take(self, run: re.Pattern[str]) -> int:
        """Move past a run of characters, across chunks. Returns its length."""
        length = 0
        while self.peek() and (match := run.match(self._chunk, self._at)):
            length += len(self._pass(match.end()))
            if self._at < len(self._chunk):
                break
        return length

    def skip_space(self) -> str:
        """Move past white space and line ends, and peek."""
        self.take(_BLANKS)
        while (ahead := self.peek()) in ("\r", "\n"):
            if self.step() == "\r" and self.peek() == "\n":
                self.step()
            self.line += 1
            if self.peek() == "\ufeff":
                self.step()
            self.indent = self.take(_BLANKS)
        return ahead

    def begin(self) -> tuple[int, int]:
        self._kept, self._room = [], MAX_KEPT_CHARS
        return self.line, self.indent

    def end(self) -> str:
        entry = "".join(self._kept)
        cut_off = not self._room
        self._room = 0
        return entry if cut_off else entry.rstrip(" \t\r\n")

    def _pass(self, end: int) -> str:
        passed = self._chunk[self._at : end]
        self._at = end
        self.last = passed.rstrip()[-1:] or self.last
        if self._room and passed:
            self._kept.append(passed[: self._room])
            self._room -= len(self._kept[-1])
        return passed


FILE_SOURCE = "/onceward/file"
"""The `source` of short forms. It leaves out the file's name, so a renamed file repeats nothing."""

SHORT_MEMBERS = {
    *("type", "data", "id", "source", "time", "actionkey", "actionscope", "actionversion"),
    *("supersedes", "notbefore", "expirytime", "correlationid", "actionbelief", "traceparent"),
    *("signer", "signature"),
}
"""Those that a short form may have over HTTP, and the two of a signed control event."""

_HEADERS = (("content-type", STRUCTURED.encode()),)
_PACKED = ("\x1f\udc8b", "PK\x03\x04")  # How gzip and zip files start.


class BadLine(Struct, frozen=True, gc=False):
    """An entry that is no event, with its bytes as they are in the file."""

    name: str
    line: int
    code: str
    reason: str
    raw: bytes

    @property
    def message(self) -> Message:
        """The entry as a dead letter holds it."""
        return Message(self.name, 0, self.line, self.raw)

    def __str__(self) -> str:
        return f"{self.name}, line {self.line}: {self.reason}"


def read_events(
    path: Path | BinaryIO, name: str | None = None, on_pause: Callable[[], None] = lambda: None
) -> Iterator[Message | BadLine]:
    """Each entry in turn, as a structured-mode message whose offset is the line it starts on.

    `name` is the messages' topic, by default the path. The path `-` is standard input. An
    unreadable file is a `SetupError`. `on_pause` is called before each wait for a pipe's writer.
    """
    if path == Path("-"):
        # Unbuffered: Python cannot exit while a thread waits in the buffer of standard input.
        path, name = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), name or "stdin"
    name = name or (str(path) if isinstance(path, Path) else "input")
    try:
        with path.open("rb", buffering=0) if isinstance(path, Path) else nullcontext(path) as file:
            yield from _read(partial(_some_bytes, file, on_pause), name)
    except OSError as error:
        raise SetupError(f"cannot read {name}: {error.strerror or error}") from None


def _some_bytes(file: BinaryIO, on_pause: Callable[[], None], size: int) -> bytes:
    if isinstance(file, FileIO) and not select([file], [], [], 0)[0]:
        on_pause()
        select([file], [], [])
    return file.read(size)


def _read(read: Callable[[int], bytes], name: str) -> Iterator[Message | BadLine]:
    broken: FileEntry | None = None
    for index, entry in enumerate(split_entries(read)):
        if index == 0 and entry.text.startswith(_PACKED):
            reason = "the file is a gzip or zip archive; unpack it first"
            yield BadLine(name, entry.line, "not_cloudevent", reason, entry.original())
            return
        if broken and entry.indent <= broken.indent:
            broken = None
        try:
            if broken:
                # After a stray bracket, an object from inside a payload could pass for an event.
                raise _not_event(f"this is inside the broken entry of line {broken.line}")
            item: Message | BadLine = Message(name, 0, entry.line, _event(entry), _HEADERS)
        except BadInput as error:
            if not broken and ("\n" in entry.text or "\r" in entry.text):
                broken = entry
            item = BadLine(name, entry.line, error.code, str(error), entry.original())
        yield item


def _event(entry: FileEntry) -> bytes:
    if entry.unclosed_array:
        raise _not_event("the array that starts here is never closed; is the file cut short?")
    if len(entry.text) >= MAX_KEPT_CHARS:
        raise BadInput(
            "too_large",
            f"the entry has over {MAX_KEPT_CHARS} characters, of which only the start is kept; "
            f"a payload may have {jsonvalue.MAX_BYTES} bytes",
        )
    if (line := entry.undecodable_line()) is not None:
        raise _not_event(
            f"line {line} has bytes that are not {entry.encoding.upper()}; save the file as UTF-8"
        )
    text = entry.text.replace("\r\n", "\n").replace("\r", "\n").encode()
    try:
        envelope = jsonvalue.loads(text, max_depth=jsonvalue.MAX_DEPTH + 1, keep_scale=True)
    except BadInput as error:
        if error.code == "too_deep":
            raise
        reason = re.sub(
            r"(?<= at line )\d{1,9}", lambda at: str(int(at[0]) + entry.line - 1), str(error)
        )
        raise _not_event(reason) from None
    names = {name.lower() for name in envelope} if isinstance(envelope, dict) else set()
    if "type" not in names:
        raise _not_event('an event is a JSON object such as {"type": "...", "data": {...}}')
    if "specversion" not in names:
        # A misspelt `notbefore` must not pass as an extension.
        if unknown := names - SHORT_MEMBERS:
            raise BadInput("invalid_payload", _unknown_member(min(unknown)[:60]))
        return jsonvalue.dumps(complete(envelope, FILE_SOURCE))
    return jsonvalue.dumps(envelope) if b"\n" in text else text


def _unknown_member(name: str) -> str:
    close = get_close_matches(name, SHORT_MEMBERS, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "the payload goes in 'data'"
    return f"the member {name!r} is unknown; {hint}"


def _not_event(reason: str) -> BadInput:
    return BadInput("not_cloudevent", reason)


Chunk = list[Message | BadLine]

_MAX_ENTRIES = 256
_MAX_BYTES = 2 << 20


class _Abandoned(Exception):
    """Nobody takes the chunks any more."""


async def read_chunks(path: Path | BinaryIO, name: str | None = None) -> AsyncGenerator[Chunk]:
    """As `read_events`, in lists that take little memory, however large each entry is.

    Nothing is held back while a pipe's writer pauses. An empty list then marks the pause.
    """
    loop = asyncio.get_running_loop()
    ready: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue()
    room, abandoned = threading.Semaphore(), threading.Event()

    def hand_over(item: Chunk | Exception | None) -> None:
        room.acquire()
        if abandoned.is_set():
            room.release()
            raise _Abandoned
        loop.call_soon_threadsafe(ready.put_nowait, item)

    def read() -> None:
        chunk: Chunk = []
        size = 0

        def flush() -> None:
            nonlocal chunk, size
            if chunk:
                hand_over(chunk)
                chunk, size = [], 0

        def pause() -> None:
            flush()
            hand_over([])

        failure = None
        with suppress(_Abandoned, RuntimeError):  # The latter if the loop has closed meanwhile.
            try:
                for entry in read_events(path, name, pause):
                    chunk.append(entry)
                    size += len(entry.raw if isinstance(entry, BadLine) else entry.value or b"")
                    if len(chunk) == _MAX_ENTRIES or size >= _MAX_BYTES:
                        flush()
            except Exception as error:
                failure = error
            flush()
            hand_over(failure)

    # A daemon, since nothing can wake a thread that waits for a pipe.
    threading.Thread(target=read, name="input", daemon=True).start()
    try:
        while (item := await ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            room.release()
            yield item
    finally:
        abandoned.set()
        room.release()
