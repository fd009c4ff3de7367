"""Dead letters in a JSON Lines file, for embedded mode."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.errors import BadInput, Unavailable
from onceward.transport.linefile import LineFile, with_lock
from onceward.transport.message import DeadLetter, Mark, MarkKind, is_full


class _Kept(Struct, tag="letter"):
    letter: DeadLetter


class _Redriven(Struct, tag="redriven"):
    id: str
    by: str
    why: str
    at_ms: int


class _Dismissed(_Redriven, tag="dismissed"):
    pass


class _Place(NamedTuple):
    offset: int
    at_ms: int
    mark: Mark | None = None


_decode = msgspec.json.Decoder(_Kept | _Redriven | _Dismissed).decode


class DeadFile:
    """Implements `DeadLetters`. A letter's bytes are in base64; a mark is a line of its own.

    A message refused twice for one code is one letter. If it is refused again after its redrive,
    that letter is listed again. One that was dismissed stays so.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, _Place] = {}
        self._read_to = 0
        self._last_line = (0, b"")

    async def put(self, letters: Sequence[DeadLetter]) -> None:
        def work(file: LineFile) -> None:
            self._catch_up(file)
            lines: dict[str, bytes] = {}
            for letter in map(_identified, letters):
                place = self._places.get(letter.id)
                redriven = place and place.mark and place.mark.kind == "redriven"
                if place is None or (redriven and place.at_ms != letter.at_ms):
                    lines.setdefault(letter.id, msgspec.json.encode(_Kept(letter)))
            file.append(list(lines.values()))

        if letters:
            await with_lock(self._path, work)

    async def page(
        self, *, after: str | None = None, limit: int, marked: bool = False
    ) -> list[DeadLetter]:
        def work(file: LineFile) -> list[DeadLetter]:
            self._catch_up(file)
            ids = iter(self._places)
            if after is not None:
                if after not in self._places:
                    raise BadInput("not_found", f"no dead letter has the id {after[:60]!r}")
                ids = islice(dropwhile(after.__ne__, ids), 1, None)
            letters: list[DeadLetter] = []
            for each in (it for it in ids if marked or not self._places[it].mark):
                if is_full(letters, limit):
                    break
                letters.append(self._letter(file, each))
            return letters

        return await with_lock(self._path, work) if self._path.exists() else []

    async def get(self, ids: Sequence[str]) -> list[DeadLetter]:
        def work(file: LineFile) -> list[DeadLetter]:
            self._catch_up(file)
            return [self._letter(file, id) for id in ids if id in self._places]

        return await with_lock(self._path, work) if self._path.exists() else []

    async def mark(self, ids: Sequence[str], mark: Mark) -> None:
        entry = _Dismissed if mark.kind == "dismissed" else _Redriven
        marks = [entry(id, _text(mark.by), _text(mark.why), mark.at_ms) for id in ids]
        if lines := [msgspec.json.encode(it) for it in marks]:
            await with_lock(self._path, lambda file: file.append(lines))

    async def remove(self, unwanted: Callable[[DeadLetter], bool]) -> int:
        """Take out these letters with their marks, and count them."""

        def work(file: LineFile) -> int:
            self._catch_up(file)
            ids = {each for each in self._places if unwanted(self._letter(file, each))}
            file.remove({at for at, line in file.lines(0) if line.strip() and _id_in(line) in ids})
            return len(ids)

        return await with_lock(self._path, work) if self._path.exists() else 0

    def _catch_up(self, file: LineFile) -> None:
        """Index what any process has added since the last call."""
        if self._read_to and next(file.lines(self._last_line[0]), None) != self._last_line:
            self._places, self._read_to = {}, 0  # Someone emptied or replaced the file.
        for offset, line in file.lines(self._read_to):
            self._last_line = (offset, line)
            if not line.strip():
                continue
            try:
                entry = _decode(line)
            except (msgspec.DecodeError, ValueError):
                self._read_to = 0
                raise Unavailable(
                    f"{self._path} is damaged in the line at byte {offset}; "
                    "remove that line or move the file away"
                ) from None
            if isinstance(entry, _Kept):
                self._places[entry.letter.id] = _Place(offset, entry.letter.at_ms)
            elif entry.id in self._places:
                kind: MarkKind = "dismissed" if isinstance(entry, _Dismissed) else "redriven"
                mark = Mark(kind, entry.by, entry.why, entry.at_ms)
                self._places[entry.id] = self._places[entry.id]._replace(mark=mark)
        self._read_to = file.size

    def _letter(self, file: LineFile, letter_id: str) -> DeadLetter:
        place = self._places[letter_id]
        _, line = next(file.lines(place.offset))
        return replace(msgspec.json.decode(line, type=_Kept).letter, mark=place.mark)


def _id_in(line: bytes) -> str:
    entry = _decode(line)
    return entry.letter.id if isinstance(entry, _Kept) else entry.id


def _identified(letter: DeadLetter) -> DeadLetter:
    message = replace(
        letter.message,
        topic=_text(letter.message.topic),
        headers=tuple((_text(name), value) for name, value in letter.message.headers),
    )
    digest = sha256(msgspec.json.encode((replace(message, timestamp_ms=None), letter.code)))
    letter_id = digest.hexdigest()[:16]
    return replace(letter, message=message, reason=_text(letter.reason), id=letter_id)


def _text(text: str) -> str:
    """A file name or an argument may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
