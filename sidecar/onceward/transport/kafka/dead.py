"""Dead letters on a Kafka topic.

Everything is on partition 0, and a letter's id is its offset. A letter is the original record
with our headers after its own. The last header says what kind of record it is, so an input that
itself carries our headers is still kept exactly.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import get_args

import msgspec

from onceward.errors import BadInput, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.configs import MAX_RECORD_BYTES
from onceward.transport.kafka.producer import BATCH_BYTES, KafkaRecord, Producer
from onceward.transport.kafka.reader import read_partition
from onceward.transport.message import DeadLetter, Mark, MarkKind, Message, is_full, size_of

KIND = "onceward-dead-kind"
_LETTER_HEADERS = ("onceward-dead-code", "onceward-dead-reason", "onceward-dead-origin", KIND)
_MAX_REASON_CHARS = 8000
_MARK_KINDS = {it.encode(): it for it in get_args(MarkKind)}


class _Note(msgspec.Struct):
    by: str
    why: str
    at_ms: int


class _Origin(msgspec.Struct, omit_defaults=True):
    topic: str
    partition: int
    offset: int
    timestamp_ms: int | None
    at_ms: int
    parts: list[int] = []
    """For a record too large to keep whole: the offsets of its pieces."""


class DeadTopic:
    """`DeadLetters` on the dead topic. An input that is redelivered can be kept twice."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._topic = settings.topics.dead
        self._producer = Producer(settings)
        self._marks: dict[str, Mark] = {}
        self._marks_read_to = 0

    async def put(self, letters: Sequence[DeadLetter]) -> None:
        try:
            small: list[KafkaRecord] = []
            for letter in letters:
                if size_of(letter.message) <= BATCH_BYTES:
                    small.append(_record(letter))
                else:
                    await self._send(small)
                    small = []
                    await self._put_large(letter)
            await self._send(small)
        except BadInput as error:  # The topic's limit is tiny. Wait for a person to raise it.
            raise Unavailable(str(error)) from None

    async def page(
        self, *, after: str | None = None, limit: int, marked: bool = False
    ) -> list[DeadLetter]:
        offset = -1 if after is None else _offset(after)
        if offset is None:
            raise BadInput("not_found", "A dead letter's id is a number. Take one from the list.")
        await self._read_marks()
        letters: list[DeadLetter] = []
        async with aclosing(self._read(offset + 1, self._marks_read_to)) as records:
            async for record in records:
                if is_full(letters, limit):
                    break
                wanted = marked or str(record.offset) not in self._marks
                if wanted and (letter := await self._letter(record)):
                    letters.append(letter)
        return letters

    async def get(self, ids: Sequence[str]) -> list[DeadLetter]:
        await self._read_marks()
        offsets = {it for it in map(_offset, ids) if it is not None and it < self._marks_read_to}
        if not offsets:
            return []
        found = [
            it async for it in self._read(min(offsets), max(offsets) + 1) if it.offset in offsets
        ]
        return [letter for it in found if (letter := await self._letter(it))]

    async def mark(self, ids: Sequence[str], mark: Mark) -> None:
        note = msgspec.json.encode(_Note(mark.by, mark.why, mark.at_ms))
        await self._send([(id.encode(), note, [(KIND, mark.kind.encode())]) for id in ids])

    async def close(self) -> None:
        await self._producer.close()

    async def _send(self, records: Sequence[KafkaRecord]) -> int:
        return await self._producer.send(self._topic, records, partition=0)

    async def _put_large(self, letter: DeadLetter) -> None:
        """No limit fits every input: the one on the actions topic counts compressed bytes."""
        message = letter.message
        if size_of(message) < MAX_RECORD_BYTES:
            try:
                await self._send([_record(letter)])
            except BadInput:
                pass
            else:
                return
        packed = msgspec.msgpack.encode((message.key, message.value, message.headers))
        parts = [
            await self._send([(None, packed[at : at + BATCH_BYTES], [(KIND, b"part")])])
            for at in range(0, len(packed), BATCH_BYTES)
        ]
        await self._send([(None, None, _headers(letter, parts))])

    async def _read(self, start: int, end: int | None) -> AsyncGenerator[Message, None]:
        async with aclosing(read_partition(self._settings, self._topic, 0, start, end)) as batches:
            async for batch in batches:
                for record in batch:
                    yield record

    async def _read_marks(self) -> None:
        async for record in self._read(self._marks_read_to, None):
            if record.offset < self._marks_read_to:  # A call that overlaps this one is ahead.
                continue
            self._marks_read_to = record.offset + 1
            if record.key and (kind := _MARK_KINDS.get(_kind(record) or b"")):
                with suppress(msgspec.DecodeError, ValueError):  # Someone else wrote it.
                    note = msgspec.json.decode(record.value or b"", type=_Note)
                    self._marks[record.key.decode()] = Mark(kind, note.by, note.why, note.at_ms)

    async def _letter(self, record: Message) -> DeadLetter | None:
        """None for a mark, a piece, or a record that someone else wrote."""
        ours = dict(record.headers[-len(_LETTER_HEADERS) :])
        if tuple(ours) != _LETTER_HEADERS or ours[KIND] != b"letter":
            return None
        code, reason, described, _ = (value or b"" for value in ours.values())
        try:
            origin = msgspec.json.decode(described, type=_Origin)
        except msgspec.DecodeError:
            return None
        key, value, headers = record.key, record.value, record.headers[: -len(_LETTER_HEADERS)]
        if origin.parts:
            offsets = set(origin.parts)
            stretch = self._read(origin.parts[0], record.offset)
            parts = [part.value or b"" async for part in stretch if part.offset in offsets]
            if len(parts) < len(offsets):  # Someone deleted the start of the topic.
                return None
            key, value, headers = msgspec.msgpack.decode(b"".join(parts), type=KafkaRecord)
        place = origin.topic, origin.partition, origin.offset
        return DeadLetter(
            Message(*place, value, tuple(headers), key, origin.timestamp_ms),
            code.decode(errors="replace"),
            reason.decode(errors="replace"),
            origin.at_ms,
            id=str(record.offset),
            mark=self._marks.get(str(record.offset)),
        )


def _offset(letter_id: str) -> int | None:
    valid = letter_id.isascii() and letter_id.isdigit() and len(letter_id) <= 18
    return int(letter_id) if valid else None


def _kind(record: Message) -> bytes | None:
    return record.headers[-1][1] if record.headers and record.headers[-1][0] == KIND else None


def _record(letter: DeadLetter) -> KafkaRecord:
    message = letter.message
    return message.key, message.value, [*message.headers, *_headers(letter, [])]


def _headers(letter: DeadLetter, parts: list[int]) -> list[tuple[str, bytes | None]]:
    m = letter.message
    topic = m.topic.encode(errors="backslashreplace").decode()
    origin = _Origin(topic, m.partition, m.offset, m.timestamp_ms, letter.at_ms, parts)
    # A reason may quote the input, which can be huge or hold half a surrogate pair.
    reason = letter.reason[:_MAX_REASON_CHARS].encode(errors="backslashreplace")
    values = letter.code.encode(), reason, msgspec.json.encode(origin), b"letter"
    return list(zip(_LETTER_HEADERS, values, strict=True))
