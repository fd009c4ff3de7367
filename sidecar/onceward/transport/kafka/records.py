"""Turns what a fetch brought into records, where aiokafka would fail or take too much memory.

It would decompress a producer's batch whole. Here a batch is decompressed as it is read, and cut
into small plain batches for aiokafka's parser.

It would also raise at every fetch on two things, stopping the partition for good. One is a header
name that is not UTF-8, which brokers accept from any producer. The bytes that do not decode are
spelled out, as `\xff`, and the record is judged like any other. The other is a transaction's
marker that compaction has emptied, which is passed over like any empty batch.
"""

import gzip
import io
from collections.abc import Iterator
from functools import partial
from typing import Any

import cramjam
from aiokafka.errors import CorruptRecordException, UnsupportedCodecError
from aiokafka.record.default_records import DefaultRecordBatch, _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import decode_varint_py, encode_varint_py

from onceward.transport.message import OVERSIZED

_LENGTH = slice(8, 12)
_MAGIC = 16
_FLAGS, _CODEC = 22, 0b111
_RECORD_COUNT = slice(57, 61)
_FIRST_MAGIC_WITH_HEADERS = 2
_PIECE_BYTES = 256 << 10
_HEAD_BYTES = 21
"""Enough for a record's length, flags, time and offset."""


class Batches:
    """What one fetch brought from one partition. It stands in for `MemoryRecords`.

    A record that decompresses to more than `largest` bytes gets the header `OVERSIZED`, and has
    its whole batch, still compressed, as its value.
    """

    def __init__(self, data: bytes, largest: int) -> None:
        self._largest = largest
        self._batches = MemoryRecords(data)
        self._rest = memoryview(data)
        self.has_next = self._batches.has_next
        self.size_in_bytes = self._batches.size_in_bytes

    def next_batch(self) -> Any:
        batch = self._batches.next_batch()
        end = _LENGTH.stop + int.from_bytes(self._rest[_LENGTH])
        data, self._rest = self._rest[:end], self._rest[end:]
        if data[_MAGIC] < _FIRST_MAGIC_WITH_HEADERS:
            return batch
        if batch.is_control_batch and any(data[_RECORD_COUNT]):
            return batch
        return _Batch(batch, data, self._largest)


class _Batch:
    is_control_batch = False

    def __init__(self, batch: Any, data: memoryview, largest: int) -> None:
        self._largest = largest
        self._batch = batch
        self._data = data
        # All that the fetcher reads. `__getattr__` would cost more than parsing a small batch.
        self.validate_crc, self.is_transactional = batch.validate_crc, batch.is_transactional
        self.base_offset, self.next_offset = batch.base_offset, batch.next_offset
        self.producer_id = batch.producer_id

    def __iter__(self) -> Iterator[Any]:
        if not self._data[_FLAGS] & _CODEC:
            yield from _parse(self._batch, self._data)
            return
        header = bytearray(self._data[: _RECORD_COUNT.start])
        header[_FLAGS] &= ~_CODEC
        for count, records in _pieces(self._data, self._largest):
            plain = b"".join([header, count.to_bytes(4), records])
            yield from _parse(DefaultRecordBatch(plain), plain)


def _parse(batch: Any, data: bytes | memoryview) -> Iterator[Any]:
    try:
        yield from batch
    except (UnicodeDecodeError, CorruptRecordException):
        # From the start, in Python. aiokafka passes over the offsets that it has handed out.
        again = _DefaultRecordBatchPy(data)
        again._buffer = _Lenient(again._buffer)
        yield from again


def _pieces(batch: memoryview, largest: int) -> Iterator[tuple[int, bytes | bytearray]]:
    """Runs of a compressed batch's records, each with their number."""
    chunks = decompress(batch[_FLAGS] & _CODEC, batch[_RECORD_COUNT.stop :])
    left, buffer = int.from_bytes(batch[_RECORD_COUNT]), bytearray()

    def fill(size: int) -> bool:
        while len(buffer) < size and (chunk := next(chunks, None)) is not None:
            buffer.extend(chunk)
        return len(buffer) >= size

    while left and fill(_PIECE_BYTES + _HEAD_BYTES):
        count = end = 0
        while count < left and end < _PIECE_BYTES:
            length, start = decode_varint_py(buffer, end)
            if length > largest:
                break
            count, end = count + 1, start + length
        if count:
            fill(end)
            yield count, buffer[:end]
        else:
            count, end = 1, start + length
            yield count, _stand_in(buffer[start:_HEAD_BYTES], length, batch)
            while end > len(buffer) > 0:
                end -= len(buffer)
                buffer.clear()
                fill(1)
        del buffer[:end]
        left -= count
    if left:
        yield left, buffer


def _stand_in(head: bytearray, length: int, batch: memoryview) -> bytes:
    """A record with the time and the offset that are in `head`, no key, and one header."""
    _, end = decode_varint_py(head, decode_varint_py(head, 1)[1])
    header = _sized(OVERSIZED.encode()) + _sized(b"%d" % length)
    return _sized(b"".join([head[:end], _varint(-1), _sized(batch), _varint(1), header]))


def _sized(data: bytes | memoryview) -> bytes:
    return _varint(len(data)) + data


def _varint(number: int) -> bytes:
    written = bytearray()
    encode_varint_py(number, written.append)
    return bytes(written)


class _Lenient(bytearray):
    """A buffer whose slices always decode. The parser decodes nothing but header names."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Lenient(found) if isinstance(index, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "backslashreplace") -> str:
        return super().decode(encoding, errors)


_CHUNK_BYTES = 256 << 10
_XERIAL = b"\x82SNAPPY\x00"
_INDEPENDENT, _BLOCK_SUMS, _SIZED = 0x20, 0x10, 0x08  # The flags of an LZ4 frame.


def decompress(codec: int, data: memoryview) -> Iterator[bytes]:
    """A chunk at a time, since thirty kilobytes of a batch can stand for a gigabyte."""
    match codec:
        case 1:
            return iter(partial(gzip.GzipFile(fileobj=io.BytesIO(data)).read, _CHUNK_BYTES), b"")
        case 2:
            return _snappy(data)
        case 3:
            return _lz4(data)
        case 4:
            from zstandard import ZstdDecompressor

            reader = ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True)
            return iter(partial(reader.read, _CHUNK_BYTES), b"")
    raise UnsupportedCodecError(f"no codec has the number {codec}")


def _snappy(data: memoryview) -> Iterator[bytes]:
    """Java's client writes blocks. Others write one, which grows at most 22 times."""
    if data[: len(_XERIAL)] != _XERIAL:
        yield bytes(cramjam.snappy.decompress_raw(data))
        return
    data = data[16:]
    while data:
        end = 4 + int.from_bytes(data[:4])
        yield bytes(cramjam.snappy.decompress_raw(data[4:end]))
        data = data[end:]


def _lz4(data: memoryview) -> Iterator[bytes]:
    flags = data[4]
    if not flags & _INDEPENDENT:  # Apache Kafka refuses such a frame, but another broker may not.
        yield bytes(cramjam.lz4.decompress(data))
        return
    output = bytearray(1 << 8 + 2 * (data[5] >> 4 & 7))
    data = data[15 if flags & _SIZED else 7 :]
    while word := int.from_bytes(data[:4], "little"):
        is_stored, size = divmod(word, 1 << 31)
        block, data = data[4 : 4 + size], data[size + (8 if flags & _BLOCK_SUMS else 4) :]
        if not is_stored:
            block = memoryview(output)[
                : cramjam.lz4.decompress_block_into(block, output, len(output))
            ]
        yield bytes(block)
