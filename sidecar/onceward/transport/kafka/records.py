"""Lets aiokafka read two things on which it raises at every fetch, stopping the partition for good.

One is a header name that is not UTF-8, which brokers accept from any producer. The bytes that do
not decode are spelled out, as `\\xff`, and the record is judged like any other. The other is a
transaction's marker that compaction has emptied, which is passed over like any empty batch.
"""

from collections.abc import Iterator
from typing import Any

from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

_LENGTH = slice(8, 12)
_MAGIC = 16
_RECORD_COUNT = slice(57, 61)
_FIRST_MAGIC_WITH_HEADERS = 2


class Batches:
    """What one fetch brought from one partition. It stands in for `MemoryRecords`."""

    def __init__(self, data: bytes) -> None:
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
        return _Batch(batch, data)


class _Batch:
    is_control_batch = False

    def __init__(self, batch: Any, data: memoryview) -> None:
        self._batch = batch
        self._data = data
        # All that the fetcher reads. `__getattr__` would cost more than parsing a small batch.
        self.validate_crc, self.is_transactional = batch.validate_crc, batch.is_transactional
        self.base_offset, self.next_offset = batch.base_offset, batch.next_offset
        self.producer_id = batch.producer_id

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._batch
        except (UnicodeDecodeError, CorruptRecordException):
            # From the start, in Python. aiokafka passes over the offsets that it has handed out.
            again = iter(_DefaultRecordBatchPy(self._data))  # `iter` decompresses the buffer.
            again._buffer = _Lenient(again._buffer)
            yield from again


class _Lenient(bytearray):
    """A buffer whose slices always decode. The parser decodes nothing but header names."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Lenient(found) if isinstance(index, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "backslashreplace") -> str:
        return super().decode(encoding, errors)
