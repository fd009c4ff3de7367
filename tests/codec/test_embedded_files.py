import asyncio
import sys

import pytest
from msgspec.structs import replace

from onceward.errors import BadInput, Unavailable
from onceward.store.protocol import OutboxEvent
from onceward.transport.deadfile import DeadFile
from onceward.transport.message import DeadLetter, Mark, Message, is_full
from onceward.transport.outboxfile import FilePublisher

WRITER = """
import asyncio, pathlib, sys
from onceward.transport.deadfile import DeadFile
from onceward.transport.message import DeadLetter, Mark, Message, is_full

async def main():
    dead = DeadFile(pathlib.Path(sys.argv[1]))
    for n in range(20):
        for topic in ("shared", sys.argv[2]):
            await dead.put([DeadLetter(Message(topic, 0, n, b"x" * 20_000), "conflict", "", n)])

asyncio.run(main())
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "file.jsonl"


def letter(offset, at_ms=1):
    message = Message("t", 0, offset, bytes(range(256)), (("a", b"\xff"), ("a", None)), b"", 5)
    return DeadLetter(message, "not_cloudevent", "why\nnot", at_ms)


def events(*numbers):
    return [OutboxEvent("a", "receipt", b'{"id":%d}' % number) for number in numbers]


def lines(*numbers):
    return b"".join(event.value + b"\n" for event in events(*numbers))


async def test_a_letter_is_kept_exactly_and_once(path):
    assert await DeadFile(path).page(limit=9) == []
    await DeadFile(path).put([letter(1), letter(1)])
    await DeadFile(path).put([letter(1, at_ms=2)])
    (kept,) = await DeadFile(path).page(limit=9)
    assert replace(kept.message, headers=tuple(kept.message.headers)) == letter(1).message
    assert (kept.reason, kept.at_ms) == ("why\nnot", 1)
    assert await DeadFile(path).get([kept.id, "absent"]) == [kept]
    assert path.stat().st_mode & 0o777 == 0o600


async def test_pages_leave_out_redriven_letters_until_they_fail_again(path):
    dead = DeadFile(path)
    await dead.put([letter(number) for number in range(4)])
    first, second = await dead.page(limit=2)
    await DeadFile(path).mark([second.id], mark := Mark("redriven", "ops", "fixed", 7))
    assert [each.message.offset for each in await dead.page(after=first.id, limit=9)] == [2, 3]
    assert [each.mark for each in await dead.page(limit=2, marked=True)] == [None, mark]
    await dead.put([letter(1, at_ms=2)])
    assert len(await dead.page(limit=9)) == 4
    with pytest.raises(BadInput, match="absent"):
        await dead.page(after="absent", limit=9)


async def test_a_dismissed_letter_stays_so_when_its_file_is_run_again(path):
    dead = DeadFile(path)
    await dead.put([letter(1)])
    (kept,) = await dead.page(limit=9)
    await dead.mark([kept.id], mark := Mark("dismissed", "ops", "a test event", 7))
    await dead.put([letter(1, at_ms=9)])
    assert await DeadFile(path).page(limit=9) == []
    assert await DeadFile(path).get([kept.id]) == [replace(kept, mark=mark)]


async def test_a_letter_and_its_redrive_are_read_as_format_1_wrote_them(path):
    path.parent.mkdir()
    path.write_text(
        '{"type":"letter","letter":{"message":{"topic":"t","partition":0,"offset":1,"value":"eA==",'
        '"headers":[],"key":null,"timestamp_ms":null},"code":"refused","reason":"no","at_ms":1,'
        '"id":"a1","redriven":false}}\n'
        '{"type":"redriven","id":"a1","by":"ops","why":"fixed","at_ms":7}\n'
    )
    (kept,) = await DeadFile(path).get(["a1"])
    assert (kept.message.value, kept.mark) == (b"x", Mark("redriven", "ops", "fixed", 7))


async def test_a_torn_or_removed_file_takes_letters_again(path):
    dead = DeadFile(path)
    await dead.put([letter(1), letter(2)])
    path.write_bytes(path.read_bytes()[:-9])
    assert len(await dead.page(limit=9)) == 1
    await dead.put([letter(2)])
    assert len(await dead.page(limit=9)) == 2
    path.unlink()
    await dead.put([letter(2)])
    assert len(await dead.page(limit=9)) == 1


async def test_processes_share_a_dead_letter_file(path):
    writers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", WRITER, path, name)
        for name in "abc"
    ]
    assert [await writer.wait() for writer in writers] == [0, 0, 0]
    assert len(await DeadFile(path).page(limit=999)) == 80 == path.read_bytes().count(b"\n")


async def test_no_letter_is_lost_to_a_removal_while_other_processes_write(path):
    writers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", WRITER, path, name)
        for name in "ab"
    ]
    dead = DeadFile(path)
    async with asyncio.timeout(120):
        while any(writer.returncode is None for writer in writers):
            await dead.put([letter(0)])
            assert await dead.remove(lambda it: it.message.topic == "t") == 1
    assert len(await dead.page(limit=999)) == 60


async def test_a_file_that_cannot_be_used_is_unavailable(path):
    path.mkdir(parents=True)
    with pytest.raises(Unavailable, match=r"file\.jsonl"):
        await DeadFile(path).put([letter(1)])


async def test_a_batch_offered_again_is_neither_written_nor_reported_again(path):
    seen = []
    first = FilePublisher(path, lambda event: seen.append(event.value in path.read_bytes()))
    assert await first.open() is None
    await first.publish(events(1, 2), "c2")
    second = FilePublisher(path, seen.append)
    assert await second.open() == "c2"
    await second.publish(events(1, 2, 3), "c3")
    assert (path.read_bytes(), seen) == (lines(1, 2, 3), [True, True, *events(3)])
    with pytest.raises(Unavailable, match="newer"):
        await first.publish(events(4), "c4")


@pytest.mark.parametrize("written", range(len(lines(2, 3, 4)) + 1))
async def test_a_kill_at_any_byte_leaves_each_event_once(path, written):
    killed = FilePublisher(path)
    await killed.open()
    await killed.publish(events(1), "c1")
    with path.open("ab") as file:
        file.write(lines(2, 3, 4)[:written])
    seen = []
    publisher = FilePublisher(path, seen.append)
    assert await publisher.open() == "c1"
    await publisher.publish(events(2), "c2")
    await publisher.publish(events(3, 4, 5), "c5")
    assert (path.read_bytes(), seen) == (lines(1, 2, 3, 4, 5), events(2, 3, 4, 5))


async def test_a_lost_cursor_repeats_no_line(path):
    publisher = FilePublisher(path)
    await publisher.open()
    await publisher.publish(events(1, 2), "c2")
    path.with_name("file.jsonl.cursor").write_bytes(b"")
    assert await publisher.open() is None
    await publisher.publish(events(2, 3), "c3")
    assert path.read_bytes() == lines(1, 2, 3)


async def test_a_page_of_large_letters_ends_early_and_says_so(path):
    large = [
        replace(it := letter(n), message=replace(it.message, value=b"x" * 3_000_000))
        for n in range(5)
    ]
    await (dead := DeadFile(path)).put(large)
    first = await dead.page(limit=9)
    rest = await dead.page(after=first[-1].id, limit=9)
    assert (len(first), is_full(first, 9), len(rest), is_full(rest, 9)) == (3, True, 2, False)
